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
"""No save replaces the last healthy checkpoint, and a checkpoint that a message recommends is healthy."""

import math
import os
import re
import signal
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightning.fabric.utilities import InvalidLossError
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    ManualFaultyModel,
    Net,
    fit_schedule,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import collect_rank_results

pytestmark = pytest.mark.filterwarnings("ignore:.*ckpt_path", "ignore:Checkpoint directory")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class ScaledNet(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("note", torch.ones(()))

    def forward(self, x):
        return super().forward(x) * self.scale


def create_corrupting_model(
    value=math.nan, tensor="head.weight", fault_position=(1, 1), after_fault=None, base=FaultyModel
):
    class Model(base):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.current_epoch, batch_idx) == fault_position:
                self.net.state_dict()[tensor].fill_(value)
                if after_fault is not None:
                    after_fault(self.trainer)

    return Model


def raise_preemption(trainer):
    raise OSError("preempted")


def fit_with_checkpoints(
    model_cls, *callbacks, strategy="never_skip", world_size=1, epoch_count=3, faults=None, **options
):
    schedule = FaultSchedule(strategy, faults or {}, world_size, epoch_count=epoch_count, net=ScaledNet)
    return fit_schedule(schedule, model_cls, callbacks=list(callbacks), enable_checkpointing=True, **options)


def load_net(path):
    model = FaultyModel(FaultSchedule(net=ScaledNet))
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return model.net


def is_usable(path):
    return bool(load_net(path)(FaultSchedule().get_batch(0, 0)).isfinite())


def parse_recommended_path(error):
    return re.search(r"last good checkpoint is (\S+)\.(?: |$)", str(error))[1]


def list_files(directory="."):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_an_exception_on_one_rank_is_saved_before_any_collective(failing_rank, tmp_path):
    def fail(trainer):
        if trainer.global_rank == failing_rank:
            trainer.strategy.barrier = sys.exit  # where it would wait for the timeout
            raise_preemption(trainer)

    callback = ModelCheckpoint(tmp_path, save_on_exception=True)
    collect_rank_results(
        2,
        lambda: fit_with_checkpoints(
            create_corrupting_model(1.0, fault_position=(0, 2), after_fault=fail), callback, strategy=None, world_size=2
        ),
    )
    assert list_files() == ["epoch=0-step=3.ckpt"]


def test_collectives_match_when_only_rank_zero_has_a_dead_model(tmp_path):
    def fail(trainer):
        if trainer.global_rank == 1:
            trainer.lightning_module.net.head.weight.data.fill_(1)
        raise_preemption(trainer)

    callbacks = ModelCheckpoint(tmp_path, save_on_exception=True, save_last=True), OnExceptionCheckpoint(tmp_path)
    results = collect_rank_results(
        2, lambda: fit_with_checkpoints(create_corrupting_model(after_fault=fail), *callbacks, world_size=2)
    )
    assert [result.message for result in results] == ["preempted"] * 2
    assert list_files() == ["epoch=0-step=6.ckpt", "last.ckpt"]
    assert all(map(is_usable, list_files()))


@pytest.mark.parametrize(
    ("strategy", "model_cls", "error_class"),
    [
        ("never_skip", create_corrupting_model(), InvalidLossError),
        (InvalidLossPolicy("never_skip", max_consecutive_skips=1), create_corrupting_model(1e200), InvalidLossError),
        (None, create_corrupting_model(after_fault=raise_preemption), OSError),
        (None, create_corrupting_model(), None),
    ],
)
def test_resumed_checkpoint_is_kept_after_the_model_dies(strategy, model_cls, error_class):
    def run(model_cls):
        fit_with_checkpoints(
            model_cls, OnExceptionCheckpoint("."), ModelCheckpoint(".", save_top_k=0), strategy=strategy
        )

    with pytest.raises(OSError, match="preempted"):
        run(create_corrupting_model(0.5, fault_position=(0, 2), after_fault=raise_preemption))
    with pytest.warns(UserWarning, match="dead|diverged") as caught_warnings:
        error = run(model_cls) if error_class is None else pytest.raises(error_class, run, model_cls).value
    assert is_usable("on_exception.ckpt")
    if error_class is not OSError:
        assert os.path.samefile(
            parse_recommended_path(error or [str(w.message) for w in caught_warnings]), "on_exception.ckpt"
        )


@pytest.mark.parametrize(("value", "saved"), [(0.5, ["hpc_ckpt_1.ckpt"]), (math.nan, [])])
def test_slurm_requeues_but_saves_no_dead_model(value, saved, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")

    def requeue(trainer):
        trainer._signal_connector._slurm_sigusr_handler_fn(signal.SIGTERM, None)
        raise_preemption(trainer)

    with (
        mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as scontrol,
        pytest.raises(OSError, match="preempted"),
    ):
        fit_schedule(
            FaultSchedule(world_size=1),
            create_corrupting_model(value, fault_position=(0, 1), after_fault=requeue),
            plugins=SLURMEnvironment(),
        )
    assert (list_files(), scontrol.call_count) == (saved, 1)


@pytest.mark.parametrize(
    ("base", "options", "policy"),
    [
        (FaultyModel, {}, {"max_consecutive_skips": 12}),
        (ManualFaultyModel, {}, {"max_consecutive_skips": 12}),
        (FaultyModel, {"save_last": "link"}, {"max_invalid_fraction": 0.12}),
        (FaultyModel, {"filename": "only", "enable_version_counter": False}, {"max_consecutive_skips": 12}),
    ],
)
def test_suspect_model_replaces_no_checkpoint(base, options, policy):
    callback = ModelCheckpoint(".", **{"save_last": True, **options})
    strategy = InvalidLossPolicy("never_skip", **policy)
    with pytest.warns(UserWarning, match="may have diverged"), pytest.raises(InvalidLossError) as error:
        fit_with_checkpoints(create_corrupting_model(1e200, base=base), callback, strategy=strategy, epoch_count=9)
    assert all(
        map(is_usable, [parse_recommended_path(error.value), callback.best_model_path, callback.last_model_path])
    )
    assert not is_usable("model.suspect")


@pytest.mark.parametrize("save_top_k", [1, -1])
def test_checkpoint_without_a_later_valid_loss_is_not_recommended(save_top_k):
    class Model(FaultyModel):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure)
            if batch_idx == 2:
                self.net.head.weight.data.fill_(1e200)

    callback = ModelCheckpoint(".", save_top_k=save_top_k, train_time_interval=timedelta(0))
    with pytest.raises(InvalidLossError) as error:
        fit_with_checkpoints(Model, callback, strategy=InvalidLossPolicy("never_skip", max_consecutive_skips=4))
    if save_top_k == 1:
        assert "step=3.ckpt, but no loss has been valid since" in str(error.value)
    else:
        assert parse_recommended_path(error.value).endswith("step=2.ckpt")


def test_bad_data_at_the_end_loses_no_training():
    faults = {(0, index): "nan_input" for index in (3, 4, 5)}
    with pytest.warns(UserWarning, match="model.suspect"):
        result = fit_with_checkpoints(FaultyModel, ModelCheckpoint("."), faults=faults, epoch_count=2)
    assert list_files() == ["epoch=0-step=3.ckpt", "model.suspect"]
    assert torch.equal(flatten_parameters(load_net("model.suspect")), result.weights)


def test_checkpoint_that_the_user_has_overwritten_is_not_recommended():
    callback = ModelCheckpoint(".", save_last=True)
    with pytest.raises(InvalidLossError, match="dead") as error:
        fit_with_checkpoints(
            create_corrupting_model(after_fault=lambda trainer: trainer.save_checkpoint("last.ckpt")), callback
        )
    assert is_usable(parse_recommended_path(error.value))


@pytest.mark.parametrize(
    ("strategy", "tensor", "value", "is_dead"),
    [
        ("never_skip", "note", math.inf, False),
        ("never_skip", "note", -math.inf, False),
        (None, "scale", math.nan, True),
        (None, "note", math.nan, False),
    ],
)
def test_nan_buffer_is_fatal_only_if_the_loss_depends_on_it(strategy, tensor, value, is_dead):
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            fit_with_checkpoints(
                create_corrupting_model(value, tensor),
                ModelCheckpoint("."),
                strategy=strategy,
                faults={(0, 0): "nan_input"},
            )
        except InvalidLossError as error:
            warnings.warn(str(error))
    assert list_files() == ["epoch=0-step=5.ckpt" if is_dead else "epoch=2-step=15.ckpt"]
    assert not is_dead or any(
        f"`net.{tensor}` is no longer finite" in str(warning.message) for warning in caught_warnings
    )
