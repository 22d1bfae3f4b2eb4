# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""Runs a fault schedule with the `Trainer`, and compares the weights and counts with plain PyTorch."""

from dataclasses import astuple

from tests_fabric.helpers.fault_schedules import (
    REASONS,
    Net,
    TrainingResult,
    assert_results_match,
    both_strategies,
    compute_reference,
    create_sgd,
    distribute_faults,
    flatten_parameters,
)

from tests_pytorch.helpers.faulty_model import FaultSchedule, FaultyModel
from tests_pytorch.helpers.ranks import run_on_ranks

__all__ = [
    "REASONS",
    "FaultyModel",
    "ManualFaultyModel",
    "Net",
    "FaultSchedule",
    "TrainingResult",
    "assert_results_match",
    "both_strategies",
    "compute_reference",
]
__all__ += [
    "fit_schedule",
    "flatten_parameters",
    "get_training_result",
    "create_sgd",
    "distribute_faults",
    "assert_matches_reference",
]


class ManualFaultyModel(FaultyModel):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.compute_loss(batch, batch_idx))
        optimizer.step()
        if not optimizer.step_was_skipped:
            self.lr_schedulers().step()


def get_training_result(trainer, model):
    lr = trainer.optimizers[0].param_groups[0]["lr"]
    stats = astuple(trainer.invalid_loss_stats)
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return TrainingResult(flatten_parameters(model.net), trainer.global_step, lr, stats, model.observations, metrics)


def fit_schedule(schedule, model_cls=FaultyModel, **options):
    trainer = schedule.create_trainer(**options)
    model = model_cls(schedule)
    trainer.fit(model)
    return get_training_result(trainer, model)


def assert_matches_reference(schedule, model_cls=FaultyModel, tolerance=1e-10, **options):
    """Fits on real ranks, compares each of them with the reference, and returns their results."""
    results = run_on_ranks(schedule.world_size, lambda: fit_schedule(schedule, model_cls, **options))
    return assert_results_match(results, run_on_ranks(1, lambda: compute_reference(schedule))[0], tolerance)
