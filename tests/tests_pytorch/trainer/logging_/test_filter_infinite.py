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
import math

import pytest
import torch

from lightning.fabric import Fabric
from lightning.pytorch.demos.boring_classes import BoringModel
from tests_pytorch.helpers.ranks import ListLogger, create_test_trainer, run_on_ranks

NAN = math.nan
INF = math.inf
VALUES = [[1.0, NAN, -INF, 4.0], [3.0, 8.0, NAN, INF]]  # by rank and batch
REDUCTIONS = {"mean": lambda values: sum(values) / len(values), "sum": sum, "min": min, "max": max}


def select_finite(values):
    return [value for value in values if math.isfinite(value)]


@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_end", "validation_step"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_step_epoch_and_ranks(hook, world_size):
    def log_values(self, *args):
        options = {"on_step": True, "on_epoch": True, "sync_dist": True, "filter_infinite": True}
        for name in REDUCTIONS:
            self.log(name, VALUES[self.global_rank][args[-1]], reduce_fx=name, **options)
        self.log_dict({"never": NAN}, **options)
        return getattr(BoringModel, hook)(self, *args)

    def run_rank():
        trainer = create_test_trainer(
            world_size, logger=ListLogger(), limit_train_batches=4, limit_val_batches=4, num_sanity_val_steps=0
        )
        trainer.fit(type("Model", (BoringModel,), {hook: log_values})())
        return trainer.logger, list(trainer.callback_metrics)

    for logger, names in run_on_ranks(world_size, run_rank):
        for name, reduce in REDUCTIONS.items():
            steps = {
                step: reduce(kept) for step, row in enumerate(zip(*VALUES[:world_size])) if (kept := select_finite(row))
            }
            assert logger.get_column(f"{name}_step") == steps
            assert list(logger.get_column(f"{name}_epoch").values()) == [
                reduce(select_finite(sum(VALUES[:world_size], [])))
            ]
        assert not [name for name in (*names, *(key for row in logger.rows for key in row)) if "never" in name]


def test_epoch_hook_and_batch_sizes():
    class Model(BoringModel):
        def test_step(self, batch, batch_idx):
            value = VALUES[self.global_rank][batch_idx]
            size = batch_idx + 1
            self.log("weighted", value, batch_size=size, sync_dist=True, filter_infinite=True)

        def on_test_epoch_end(self):
            self.log("once", [INF, 5.0][self.global_rank], sync_dist=True, filter_infinite=True)

    for (metrics,) in run_on_ranks(
        2, lambda: create_test_trainer(2, limit_test_batches=4).test(Model(), verbose=False)
    ):
        assert metrics == {"weighted": pytest.approx((1 + 4 * 4 + 3 + 8 * 2) / 8), "once": 5}


def test_nonfinite_value_does_not_replace_a_finite_one_in_the_same_step():
    class Model(BoringModel):
        def training_step(self, batch, batch_idx):
            for value in (batch_idx + 1.0, NAN):
                self.log("value", value, filter_infinite=True, prog_bar=True)
            return super().training_step(batch, batch_idx)

    trainer = create_test_trainer(1, logger=ListLogger(), limit_train_batches=2)
    trainer.fit(Model())
    assert trainer.logger.get_column("value") == {0: 1, 1: 2}
    assert trainer.progress_bar_metrics == {"value": 2}


def test_log_dict_works_with_an_overridden_log_that_lacks_the_argument():
    class Model(BoringModel):
        def log(self, name, value, **options):
            self.options = options

    model = Model()
    model.log_dict({"value": 1.0})
    assert "filter_infinite" not in model.options


def test_under_fabric():
    logger = ListLogger()
    model = Fabric(accelerator="cpu", loggers=logger).setup(BoringModel())
    model.log("dropped", torch.tensor(NAN), filter_infinite=True)
    model.log_dict({"dropped": INF, "kept": 1.0}, filter_infinite=True)
    assert logger.rows == [{"kept": 1.0, "step": None}]
