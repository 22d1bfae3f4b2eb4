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
"""A checkpoint is saved when it is due, retried after an error, and removed only after its successor is complete."""

import os
import threading
from datetime import timedelta

import pytest
import torch
from tests_fabric.helpers.bucket import register_bucket

from lightning.fabric import Fabric
from lightning.fabric.utilities import storage_errors
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.ranks import TIMEOUT, run_on_ranks
from tests_pytorch.helpers.step_counter import StepCounterModel, create_trainer, fit_from_last, read_step


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    monkeypatch.setattr(storage_errors, "_RETRY_DELAYS_SECONDS", (0, 0, 0))


class FailingCheckpointIO(TorchCheckpointIO):
    """Fails the first `failure_count` writes from `first_step` on, after it has taken the weights out."""

    def __init__(self, failure_count, first_step=4, error_type=OSError):
        self.failure_count = failure_count
        self.first_step = first_step
        self.error_type = error_type
        self.attempt_count = 0

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if checkpoint["global_step"] >= self.first_step:
            self.attempt_count += 1
            if self.attempt_count <= self.failure_count:
                checkpoint.pop("state_dict")
                raise self.error_type("write failed")
        super().save_checkpoint(checkpoint, path, storage_options)


parametrize_plugin_wrapper = pytest.mark.parametrize(
    "wrap_plugin", [lambda plugin: plugin, AsyncCheckpointIO], ids=["synchronous", "asynchronous"]
)


@parametrize_plugin_wrapper
def test_transient_write_error_is_retried_with_the_whole_checkpoint(tmp_path, wrap_plugin):
    fit_from_last([ModelCheckpoint(tmp_path)], plugins=[wrap_plugin(FailingCheckpointIO(3))])
    assert os.listdir(tmp_path) == ["epoch=1-step=4.ckpt"]
    assert "state_dict" in torch.load(tmp_path / "epoch=1-step=4.ckpt")


@parametrize_plugin_wrapper
@pytest.mark.parametrize(("error_type", "attempt_count"), [(OSError, 4), (TypeError, 1)])
def test_failed_write_raises_and_removes_nothing(tmp_path, wrap_plugin, error_type, attempt_count):
    plugin = FailingCheckpointIO(100, error_type=error_type)
    with pytest.raises(error_type, match="write failed"):
        fit_from_last([ModelCheckpoint(tmp_path)], plugins=[wrap_plugin(plugin)])
    assert plugin.attempt_count == attempt_count
    assert os.listdir(tmp_path) == ["epoch=0-step=2.ckpt"]


def test_failed_write_raises_on_all_ranks_of_a_trainer(tmp_path):
    def job():
        options = {"devices": 2, "strategy": DDPStrategy(timeout=TIMEOUT), "plugins": [FailingCheckpointIO(4)]}
        trainer = create_trainer([ModelCheckpoint(tmp_path)], **options)
        with pytest.raises(OSError, match="write failed"):
            trainer.fit(StepCounterModel())
        trainer.save_checkpoint(tmp_path / "next.ckpt")
        return read_step(tmp_path / "next.ckpt")

    assert run_on_ranks(2, job) == [4, 4]


def test_failed_write_raises_on_all_ranks_of_fabric(tmp_path):
    def job():
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=[FailingCheckpointIO(5)])
        fabric.launch()
        state = {"global_step": 4, "state_dict": {}}
        with pytest.raises(OSError, match="write failed"):
            fabric.save(tmp_path / "last.ckpt", state)
        fabric.save(tmp_path / "last.ckpt", state)
        return read_step(tmp_path / "last.ckpt")

    assert run_on_ranks(2, job) == [4, 4]


def test_link_and_its_target_remain_while_an_asynchronous_write_is_pending(tmp_path):
    may_write = threading.Event()
    is_blocked = threading.Event()
    linked_steps = []

    class BlockingCheckpointIO(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["global_step"] == 4:
                is_blocked.set()
                may_write.wait(60)
            super().save_checkpoint(checkpoint, path, storage_options)

    def read_link(*args):
        is_blocked.wait(60)
        try:
            linked_steps.append(read_step(tmp_path / "last.ckpt"))
        finally:
            may_write.set()

    callbacks = [ModelCheckpoint(tmp_path, save_last="link"), LambdaCallback(on_train_end=read_link)]
    fit_from_last(callbacks, plugins=[AsyncCheckpointIO(BlockingCheckpointIO())])
    assert linked_steps == [2]
    assert sorted(os.listdir(tmp_path)) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert os.readlink(tmp_path / "last.ckpt") == "epoch=1-step=4.ckpt"


def test_link_is_advanced_before_its_target_is_removed(tmp_path):
    linked_steps = []

    class ObservedCheckpointIO(TorchCheckpointIO):
        def remove_checkpoint(self, path):
            super().remove_checkpoint(path)
            linked_steps.append(read_step(tmp_path / "last.ckpt"))

    fit_from_last([ModelCheckpoint(tmp_path, save_last="link")], 3, plugins=[ObservedCheckpointIO()])
    assert linked_steps == [4, 6]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_best_checkpoint_is_not_overwritten_through_the_last_link(tmp_path, save_last):
    fit_from_last([ModelCheckpoint(tmp_path, monitor="score", mode="max", save_last="link")], 2)
    callback = ModelCheckpoint(tmp_path, monitor="score", mode="max", save_last=save_last)
    callback.check_monitor_top_k = lambda *args: False
    fit_from_last([callback], 3)
    assert read_step(tmp_path / "epoch=1-step=4.ckpt") == 4
    assert read_step(tmp_path / "last.ckpt") == 6


@pytest.mark.parametrize(
    ("options", "expected_step"),
    [({"monitor": "score"}, 10), ({"save_top_k": 0}, 10), ({"monitor": "score", "every_n_epochs": 2}, 8)],
)
def test_last_checkpoint_follows_the_schedule_without_improvement(tmp_path, options, expected_step):
    steps = []
    observer = LambdaCallback(on_train_end=lambda *args: steps.append(read_step(tmp_path / "last.ckpt")))
    fit_from_last([observer, ModelCheckpoint(tmp_path, save_last=True, **options)], 5)
    assert steps == [expected_step]


def test_callback_without_top_k_files_also_saves_the_final_state(tmp_path):
    fit_from_last([ModelCheckpoint(tmp_path, save_last=True, save_top_k=0, every_n_epochs=2)], 3)
    assert read_step(tmp_path / "last.ckpt") == 6


def test_remote_checkpoint_that_was_resumed_from_is_kept(tmp_path):
    register_bucket(tmp_path)
    fit_from_last([ModelCheckpoint("bucket://run")], 1)
    fit_from_last([ModelCheckpoint("bucket://run")], 3)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=0-step=2.ckpt", "epoch=2-step=6.ckpt"]


def test_remote_checkpoint_of_another_directory_is_kept(tmp_path):
    register_bucket(tmp_path)
    fit_from_last([ModelCheckpoint("bucket://run-1", save_last=True)], 1)
    create_trainer([ModelCheckpoint("bucket://run")]).fit(StepCounterModel(), ckpt_path="bucket://run-1/last.ckpt")
    assert (tmp_path / "run-1" / "epoch=0-step=2.ckpt").exists()


def test_time_interval_saves_in_manual_optimization(tmp_path):
    class ManualModel(StepCounterModel):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    callback = ModelCheckpoint(tmp_path, train_time_interval=timedelta(0), save_top_k=-1)
    create_trainer([callback]).fit(ManualModel())
    assert sorted(map(read_step, tmp_path.iterdir())) == [1, 2, 3, 4]
