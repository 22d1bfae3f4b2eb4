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
"""A checkpoint is withheld only if there is evidence that training is damaged."""

import math
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tests_fabric.helpers.fabric_loop import launch_fabric

from lightning.fabric.invalid_loss.health_check import _has_nonfinite_input
from lightning.fabric.utilities import InvalidLossError
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, ManualFaultyModel, Net, fit_schedule
from tests_pytorch.helpers.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Invalid loss in")


class NanInputSchedule(FaultSchedule):
    """Has NaN in the batches of the last rank from index 3 on."""

    def get_batch(self, rank, index):
        return super().get_batch(rank, index) * (math.nan if rank == self.world_size - 1 and index >= 3 else 1)


class SharedMeanNet(Net):
    """Spreads one rank's NaN input to the losses of all ranks, as `SyncBatchNorm` does."""

    def forward(self, x):
        mean = x.mean()
        torch.distributed.all_reduce(mean)
        return super().forward(x - mean)


def list_files(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"image": [torch.ones(2), (torch.tensor([-math.inf]),)]}, True),
        (UserDict(target=np.array([math.nan])), True),
        (SimpleNamespace(nested=SimpleNamespace(weight=math.nan)), True),
        (torch.tensor([math.nan]).to_sparse(), True),
        ([torch.ones(2), np.array(["text"]), "text", None, 1.0, torch.arange(2)], False),
        (torch.ones(1, requires_grad=True) * math.nan, False),
    ],
)
def test_has_nonfinite_input(batch, expected):
    assert _has_nonfinite_input(batch) is expected


@pytest.mark.parametrize("model_class", [FaultyModel, ManualFaultyModel])
@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_nan_inputs_withhold_no_checkpoint(model_class, strategy, tmp_path):
    schedule = NanInputSchedule(strategy, world_size=1, epoch_count=2)
    fit_schedule(schedule, model_class, callbacks=[ModelCheckpoint(tmp_path)], enable_checkpointing=True)
    assert list_files(tmp_path) == ["epoch=1-step=6.ckpt"]


@pytest.mark.parametrize("model_class", [FaultyModel, ManualFaultyModel])
def test_nan_input_of_one_rank_explains_the_losses_of_all(model_class, tmp_path):
    schedule = NanInputSchedule("skip_if_any", epoch_count=2, net=SharedMeanNet)
    run_on_ranks(
        2,
        lambda: (
            fit_schedule(schedule, model_class, callbacks=[ModelCheckpoint(tmp_path)], enable_checkpointing=True).steps
        ),
    )
    assert list_files(tmp_path) == ["epoch=1-step=6.ckpt"]


def test_nan_inputs_withhold_no_checkpoint_in_fabric(tmp_path):
    schedule = NanInputSchedule("never_skip", world_size=1, batch_count=8)
    fabric = launch_fabric(schedule)
    net = schedule.build()
    model, optimizer = fabric.setup(net, schedule.optimizer(net.parameters()))
    for index in range(schedule.batch_count):
        fabric.backward(model(schedule.get_batch(0, index)))
        optimizer.step()
        optimizer.zero_grad()
        fabric.save(tmp_path / "model.ckpt", {"model": model, "index": index})
    assert list_files(tmp_path) == ["model.ckpt"]
    assert torch.load(tmp_path / "model.ckpt")["index"] == 7


def test_error_after_nan_inputs_names_the_inputs_and_not_the_learning_rate():
    with pytest.raises(InvalidLossError, match="inputs of rank 0 held NaN") as error:
        fit_schedule(NanInputSchedule(InvalidLossPolicy(max_consecutive_skips=2), world_size=1))
    assert "learning rate" not in str(error.value)


@pytest.mark.parametrize(
    ("create_callback", "batch_count", "expected_files"),
    [
        (OnExceptionCheckpoint, 9, ["on_exception.ckpt"]),
        (
            lambda path: ModelCheckpoint(path, "only", save_on_exception=True, save_last=True),
            9,
            ["last.ckpt", "only.ckpt"],
        ),
        (lambda path: ModelCheckpoint(path, "only", enable_version_counter=False), 5, ["only.ckpt"]),
    ],
)
def test_only_checkpoint_of_a_suspect_model_has_its_usual_name(create_callback, batch_count, expected_files, tmp_path):
    faults = {(0, index): "nan_from_head" for index in range(1, batch_count)}
    schedule = FaultSchedule(InvalidLossPolicy(max_consecutive_skips=5), faults, world_size=1, batch_count=batch_count)
    options = {"callbacks": [create_callback(tmp_path)], "enable_checkpointing": True}
    if batch_count > 6:
        with pytest.raises(InvalidLossError, match="weights are the likely cause"):
            fit_schedule(schedule, **options)
    else:
        fit_schedule(schedule, **options)
    assert list_files(tmp_path) == expected_files


@pytest.mark.parametrize("buffer_name", ["running_mean", "loss_running_var"])
def test_nan_in_a_buffer_named_like_a_norm_statistic_withholds_no_checkpoint(buffer_name, tmp_path):
    class Model(FaultyModel):
        def on_train_epoch_end(self):
            self.register_buffer(buffer_name, torch.tensor(math.nan))

    schedule = FaultSchedule("never_skip", world_size=1, batch_count=1, epoch_count=2)
    fit_schedule(schedule, Model, callbacks=[ModelCheckpoint(tmp_path)], enable_checkpointing=True)
    assert list_files(tmp_path) == ["epoch=1-step=2.ckpt"]
