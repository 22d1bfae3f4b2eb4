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
import warnings

import pytest
import torch
from torch import nn

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, Net, fit_schedule
from tests_pytorch.helpers.ranks import assert_all_raise, run_on_ranks


class BatchNormNet(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.BatchNorm1d(5)
        self.mask = nn.Parameter(torch.tensor([-math.inf]), requires_grad=False)


class NaNInjectionModel(FaultyModel):
    tensor = "head.weight"
    fault_position = (1, 2)
    ranks = (0, 1)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure)
        if (epoch, batch_idx) == self.fault_position and self.global_rank in self.ranks:
            self.net.state_dict()[self.tensor].fill_(math.nan)


def create_model_class(**attributes):
    return type("Model", (NaNInjectionModel,), attributes)


@pytest.mark.parametrize(
    ("model_cls", "options"),
    [
        (NaNInjectionModel, {"monitor": "loss"}),
        (NaNInjectionModel, {"every_n_train_steps": 1}),
        (create_model_class(fault_position=(1, 5)), {}),  # no later batch of that epoch has a NaN loss
        # No loss is ever NaN.
        (create_model_class(tensor="body.running_var", fault_position=(1, 5), ranks=(0,)), {"monitor": "loss"}),
    ],
)
def test_all_remaining_checkpoints_are_finite(model_cls, options):
    def run_rank():
        callback = ModelCheckpoint("saved", save_last=True, **options)
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            fit_schedule(
                FaultSchedule(epoch_count=3, net=BatchNormNet), model_cls, callbacks=callback, enable_checkpointing=True
            )
        for path in (callback.best_model_path, callback.last_model_path):
            state = torch.load(path, weights_only=True)["state_dict"]
            assert all(value.isfinite().all() for name, value in state.items() if "mask" not in name)
        return [str(warning.message) for warning in caught_warnings if "dead" in str(warning.message)]

    (message,), _ = run_on_ranks(2, run_rank)
    assert f"`net.{model_cls.tensor}` is no longer finite" in message
    assert "last.ckpt" in message


@pytest.mark.parametrize("fault_position", [(1, 2), (1, 4)])
def test_early_stopping_reads_nan_as_without_the_guard(fault_position):
    model_cls = create_model_class(fault_position=fault_position, max_consecutive_skips=1)

    def run_rank():
        trainer = FaultSchedule(epoch_count=9).create_trainer(callbacks=EarlyStopping("loss", patience=9))
        trainer.fit(model_cls(FaultSchedule()))
        return trainer.current_epoch, trainer.callback_metrics["loss"].isnan().item()

    assert run_on_ranks(2, run_rank) == [(2, True)] * 2


@pytest.mark.parametrize("fault_position", [(1, 2), (1, 5)])
@pytest.mark.parametrize("enable_checkpointing", [False, True])
def test_dead_model_raises_if_a_strategy_is_set(fault_position, enable_checkpointing):
    def run_rank():
        fit_schedule(
            FaultSchedule("never_skip", epoch_count=2),
            create_model_class(fault_position=fault_position),
            enable_checkpointing=enable_checkpointing,
        )

    remedy = "epoch=0-step=6.ckpt" if enable_checkpointing else "No good checkpoint"
    assert_all_raise(2, run_rank, "InvalidLossError", "`net.head.weight` is no longer finite", remedy)


def test_save_on_exception_skips_a_dead_model(tmp_path):
    callback = ModelCheckpoint(tmp_path, save_on_exception=True)
    with pytest.raises(RuntimeError, match="dead"):
        fit_schedule(
            FaultSchedule("raise", world_size=1, epoch_count=2),
            NaNInjectionModel,
            callbacks=callback,
            enable_checkpointing=True,
        )
    assert [path.name for path in tmp_path.iterdir()] == ["epoch=0-step=6.ckpt"]
