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
"""Parameters that are unfrozen after DDP has wrapped the model."""

import warnings
from dataclasses import replace

import pytest
import torch
from tests_fabric.helpers.fabric_loop import launch_fabric
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    ManualFaultyModel,
    assert_results_match,
    compute_reference,
    fit_schedule,
    flatten_parameters,
    get_training_result,
)
from tests_pytorch.helpers.ranks import run_on_ranks


class StemFinetuning(BaseFinetuning):
    """Unfreezes the stem in epoch 1. The optimizer holds it from the start."""

    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.net.stem)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(pl_module.net.stem)


def compute_rewrap_reference(schedule):
    started_epochs = []

    def set_requires_grad(net, batch_idx):
        if batch_idx == 0:
            started_epochs.append(len(started_epochs))
        net.stem.requires_grad_(started_epochs[-1] >= 1)

    return compute_reference(schedule, set_requires_grad)


def record_warnings(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught if "does not reduce" in str(warning.message)]


FAULTS = {(1, 0): "none", (0, 3): "nan_input"}
CASES = {
    "unset": (FaultSchedule(window_size=2), FaultyModel),
    "off": (FaultSchedule("off", window_size=2), FaultyModel),
    "skip_if_any": (FaultSchedule("skip_if_any", FAULTS, window_size=2), FaultyModel),
    "never_skip": (FaultSchedule("never_skip", FAULTS, window_size=2, is_weighted=True), FaultyModel),
    "bucket_view": (FaultSchedule("never_skip", FAULTS, ddp={"gradient_as_bucket_view": True}), FaultyModel),
    "find_unused": (FaultSchedule("never_skip", FAULTS, ddp={"find_unused_parameters": True}), FaultyModel),
    "static_graph": (FaultSchedule("never_skip", {(0, 3): "nan_input"}, ddp={"static_graph": True}), FaultyModel),
    "manual": (FaultSchedule("never_skip", FAULTS), ManualFaultyModel),
    "manual_unset": (FaultSchedule(), ManualFaultyModel),
    "manual_static_graph": (FaultSchedule("off", ddp={"static_graph": True}), ManualFaultyModel),
}


@pytest.mark.parametrize(("schedule", "model_class"), CASES.values(), ids=CASES)
def test_unfrozen_parameters_get_the_mean_gradient(schedule, model_class):
    schedule = replace(schedule, epoch_count=3)

    def job():
        results = []
        assert not record_warnings(
            lambda: results.append(fit_schedule(schedule, model_class, callbacks=[StemFinetuning()]))
        )
        return results[0]

    assert_results_match(run_on_ranks(2, job), compute_rewrap_reference(schedule))


@pytest.mark.parametrize("strategy", [None, "off"])
def test_unfrozen_parameters_are_reduced_after_a_resume_in_mid_epoch(tmp_path, strategy):
    schedule = FaultSchedule(strategy, epoch_count=2)

    def job():
        checkpoint = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=8)
        fit_schedule(schedule, callbacks=[StemFinetuning(), checkpoint], enable_checkpointing=True)
        trainer = schedule.create_trainer(callbacks=[StemFinetuning()])
        model = FaultyModel(schedule)
        trainer.fit(model, ckpt_path=tmp_path / "step=8.ckpt")
        return get_training_result(trainer, model)

    assert_results_match(run_on_ranks(2, job), compute_rewrap_reference(schedule))


def test_new_wrapper_keeps_local_buffers_and_temporarily_frozen_parameters():
    class Model(FaultyModel):
        def setup(self, stage):
            self.register_buffer("rank_buffer", torch.zeros(()))

        def on_train_start(self):
            self.rank_buffer.fill_(self.global_rank)

        def on_train_batch_start(self, batch, batch_idx):
            self.net.head.requires_grad_(batch_idx < 5)  # frozen when epoch 1 starts

    def job():
        schedule = FaultSchedule(epoch_count=2, ddp={"broadcast_buffers": False, "find_unused_parameters": True})
        model = Model(schedule)
        schedule.create_trainer(callbacks=[StemFinetuning()]).fit(model)
        return flatten_parameters(model.net), model.rank_buffer.item()

    weights, buffer_values = zip(*run_on_ranks(2, job))
    assert torch.equal(*weights)
    assert buffer_values == (0, 1)


def test_new_wrapper_keeps_the_communication_hook():
    class Model(FaultyModel):
        def on_fit_start(self):
            self.hook_state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
            self.trainer.strategy.model.register_comm_hook(self.hook_state, powerSGD_hook.powerSGD_hook)

    def job():
        schedule = FaultSchedule(epoch_count=2)
        model = Model(schedule)
        schedule.create_trainer(callbacks=[StemFinetuning()]).fit(model)
        return flatten_parameters(model.net), model.hook_state.iter

    weights, hook_call_counts = zip(*run_on_ranks(2, job))
    assert torch.equal(*weights)
    assert hook_call_counts == (12, 12)


@pytest.mark.parametrize("strategy", [None, "off"])
def test_parameter_that_other_code_unfreezes_is_named_once(strategy):
    class Model(FaultyModel):
        def setup(self, stage):
            self.net.stem.requires_grad_(False)
            self.net.body.requires_grad_(False)
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, ["net.stem.bias"])

        def on_train_batch_start(self, batch, batch_idx):
            self.net.stem.requires_grad_(batch_idx >= 2)

    (message,) = run_on_ranks(2, lambda: record_warnings(lambda: fit_schedule(FaultSchedule(strategy), Model)))[0]
    assert "the gradients of `net.stem.weight`, which had" in message


def test_parameter_that_one_rank_unfreezes_is_named():
    class RankZeroFinetuning(StemFinetuning):
        def finetune_function(self, pl_module, epoch, optimizer):
            if pl_module.global_rank == 0:
                super().finetune_function(pl_module, epoch, optimizer)

    (message,) = run_on_ranks(
        2, lambda: record_warnings(lambda: fit_schedule(FaultSchedule(epoch_count=2), callbacks=[RankZeroFinetuning()]))
    )[0]
    assert "`net.stem.weight`, `net.stem.bias`" in message


def test_fabric_names_an_unfrozen_parameter():
    def train():
        schedule = FaultSchedule()
        net = schedule.build()
        net.head.bias.requires_grad_(False)
        model = launch_fabric(schedule).setup(net)
        net.requires_grad_(True)
        model(schedule.get_batch(0, 0))

    (message,) = run_on_ranks(2, lambda: record_warnings(train))[0]
    assert "`head.bias`" in message
