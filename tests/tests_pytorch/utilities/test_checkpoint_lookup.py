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
"""`ckpt_path="last"` and SLURM's automatic resume take the newest complete checkpoint."""

import errno
import io
import os
import pickle
import shutil
from fractions import Fraction
from unittest import mock

import pytest
import torch
from tests_fabric.helpers.bucket import register_bucket

from lightning.fabric.utilities.atomic_write import _create_temporary_path
from lightning.fabric.utilities.checkpoint_inspection import _inspect_checkpoint
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.ranks import TIMEOUT, run_on_ranks
from tests_pytorch.helpers.step_counter import StepCounterModel, create_trainer, fit_from_last, truncate_file


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    monkeypatch.setattr("lightning.fabric.utilities.storage_errors._RETRY_DELAYS_SECONDS", (0, 0))


@pytest.fixture(params=["local", "bucket"])
def dirpath(request, tmp_path):
    register_bucket(tmp_path)
    return str(tmp_path / "run") if request.param == "local" else "bucket://run"


def train(dirpath, max_epochs, **options):
    return fit_from_last([ModelCheckpoint(dirpath, **({"save_last": True} | options))], max_epochs)


def damage_pickle(path):
    path.write_bytes(path.read_bytes().replace(b"global_step", b"\0" * 11))


@pytest.mark.parametrize(
    "damage_file",
    [truncate_file, damage_pickle, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(b"\0" * 5000)],
)
def test_damaged_last_checkpoint_is_skipped(tmp_path, dirpath, damage_file):
    train(dirpath, 2)
    damage_file(tmp_path / "run" / "last.ckpt")
    with pytest.warns(UserWarning, match="last.ckpt is incomplete"):
        assert train(dirpath, 3) == 4


def test_run_starts_from_step_zero_if_nothing_is_complete(tmp_path):
    train(tmp_path, 1, save_top_k=0)
    truncate_file(tmp_path / "last.ckpt")
    with pytest.warns(UserWarning, match="last.ckpt is incomplete"):
        assert train(tmp_path, 2) == 0


@pytest.mark.parametrize("filename", [None, "{epoch:03d}/{score:.2f}", "model[1]", "{val/loss:.1e}-{step}"])
def test_top_k_file_is_found_without_save_last(dirpath, filename):
    train(dirpath, 2, save_last=None, filename=filename)
    assert train(dirpath, 3, save_last=None, filename=filename) == 4


def test_newer_top_k_file_wins_and_unrelated_files_are_ignored(tmp_path):
    train(tmp_path / "other", 3)
    train(tmp_path / "run", 1)
    shutil.copy(tmp_path / "other" / "last.ckpt", tmp_path / "run" / "pretrained.ckpt")
    assert train(tmp_path / "run", 2) == 2
    shutil.copy(tmp_path / "other" / "epoch=2-step=6.ckpt", tmp_path / "run")
    assert train(tmp_path / "run", 4) == 6


def test_modification_times_of_a_copied_directory_do_not_select_an_earlier_step(tmp_path):
    train(tmp_path, 3, save_top_k=-1)
    (tmp_path / "epoch=0-step=2.ckpt").touch()
    assert train(tmp_path, 4) == 6


def test_later_steps_of_an_abandoned_run_are_not_selected(tmp_path):
    train(tmp_path, 4, save_top_k=-1)
    trainer = create_trainer([ModelCheckpoint(tmp_path, save_last=True, save_top_k=-1)], max_epochs=2)
    trainer.fit(StepCounterModel(), ckpt_path=tmp_path / "epoch=0-step=2.ckpt")
    assert train(tmp_path, 5) == 4


def test_top_k_file_without_training_state_is_not_selected(tmp_path):
    def create_callbacks():
        return [
            ModelCheckpoint(tmp_path, save_last=True, every_n_epochs=2),
            ModelCheckpoint(tmp_path, save_weights_only=True),
        ]

    fit_from_last(create_callbacks(), 3)
    assert fit_from_last(create_callbacks(), 4) == 4


def test_weights_in_memory_are_not_replaced_by_an_older_best_checkpoint(tmp_path):
    model = StepCounterModel()
    trainer = create_trainer([ModelCheckpoint(tmp_path, monitor="score")])
    trainer.fit(model)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, ckpt_path="last")
    assert model.start_step == 4


def test_backup_replaces_a_checkpoint_that_was_being_overwritten(tmp_path, dirpath):
    train(dirpath, 2, save_top_k=0)
    last_path = tmp_path / "run" / "last.ckpt"
    shutil.copy(last_path, _create_temporary_path(str(last_path)))
    truncate_file(last_path)
    assert train(dirpath, 3, save_top_k=0) == 4
    assert os.listdir(tmp_path / "run") == ["last.ckpt"]


def test_remote_exception_checkpoint_is_found(tmp_path):
    register_bucket(tmp_path)
    train(tmp_path, 1)
    (tmp_path / "run").mkdir()
    shutil.copy(tmp_path / "last.ckpt", tmp_path / "run" / "on_exception.ckpt")
    assert fit_from_last([OnExceptionCheckpoint("bucket://run")], default_root_dir=tmp_path / "other") == 2


def test_checkpoint_that_weights_only_refuses_raises(tmp_path):
    train(tmp_path, 1)
    torch.save(torch.load(tmp_path / "last.ckpt") | {"custom": Fraction(1, 3)}, tmp_path / "last.ckpt")
    trainer = create_trainer([ModelCheckpoint(tmp_path, save_last=True)])
    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        trainer.fit(StepCounterModel(), ckpt_path="last", weights_only=True)


@pytest.mark.parametrize("hook_name", ["setup", "on_load_checkpoint", "on_fit_start"])
def test_failure_before_the_restore_saves_no_newer_checkpoint_of_step_zero(tmp_path, hook_name):
    def create_callbacks():
        return [ModelCheckpoint(tmp_path, save_last=True), OnExceptionCheckpoint(tmp_path)]

    fit_from_last(create_callbacks(), 1)
    with (
        mock.patch.object(StepCounterModel, hook_name, side_effect=ConnectionError("unreachable")),
        pytest.raises(ConnectionError, match="unreachable"),
    ):
        fit_from_last(create_callbacks(), 2)
    assert fit_from_last(create_callbacks(), 2) == 2


def test_implied_last_does_not_resume_from_the_top_k_file_of_a_finished_run(tmp_path):
    for _ in range(2):
        model = StepCounterModel()
        create_trainer([ModelCheckpoint(tmp_path), OnExceptionCheckpoint(tmp_path)]).fit(model)
        assert model.start_step == 0


def test_inspection_runs_no_code_of_the_checkpoint(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"global_step": 3, "custom": DirectoryCreator()}, tmp_path / "last.ckpt")
    assert _inspect_checkpoint(str(tmp_path / "last.ckpt"), allow_unknown_format=False).global_step == 3
    assert not (tmp_path / "created").exists()


def test_legacy_serialization_counts_as_complete(tmp_path):
    train(tmp_path, 1, save_top_k=0)
    torch.save(torch.load(tmp_path / "last.ckpt"), tmp_path / "last.ckpt", _use_new_zipfile_serialization=False)
    model = StepCounterModel()
    create_trainer([ModelCheckpoint(tmp_path, save_last=True)]).fit(model, ckpt_path="last", weights_only=False)
    assert model.start_step == 2


def test_format_of_a_custom_plugin_counts_as_complete(tmp_path):
    class PickleCheckpointIO(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            with open(path, "wb") as file:
                pickle.dump(checkpoint, file)

        def load_checkpoint(self, path, **options):
            with open(path, "rb") as file:
                return pickle.load(file)

    fit_from_last([ModelCheckpoint(tmp_path, save_last=True)], 1, plugins=[PickleCheckpointIO()])
    assert fit_from_last([ModelCheckpoint(tmp_path, save_last=True)], 2, plugins=[PickleCheckpointIO()]) == 2


@pytest.mark.parametrize("method_name", ["ls", "info", "open"])
def test_unreachable_store_raises(tmp_path, method_name):
    filesystem_class = register_bucket(tmp_path)
    train("bucket://run", 1)
    with (
        mock.patch.object(filesystem_class, method_name, side_effect=ConnectionError("unreachable")),
        pytest.raises(ConnectionError, match="unreachable"),
    ):
        fit_from_last([ModelCheckpoint("bucket://run", save_last=True), OnExceptionCheckpoint("bucket://run")])


def test_failed_remote_read_is_not_taken_for_a_damaged_archive(tmp_path):
    class FailingFile(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 0:
                raise ConnectionError("connection reset")
            return super().read(size)

    filesystem_class = register_bucket(tmp_path)
    train("bucket://run", 1)
    content = (tmp_path / "run" / "last.ckpt").read_bytes()
    with (
        mock.patch.object(filesystem_class, "open", side_effect=lambda *args: FailingFile(content)),
        pytest.raises(ConnectionError, match="connection reset"),
    ):
        train("bucket://run", 2)


def test_unreadable_local_file_is_skipped_unless_it_is_the_only_one(tmp_path):
    def inspect_or_fail(path, allow_unknown_format):
        if path.endswith("last.ckpt"):
            raise OSError(errno.EIO, "Input/output error")
        return _inspect_checkpoint(path, allow_unknown_format)

    train(tmp_path / "two files", 1)
    train(tmp_path / "one file", 1, save_top_k=0)
    with mock.patch("lightning.pytorch.utilities.checkpoint_lookup._inspect_checkpoint", inspect_or_fail):
        with pytest.warns(UserWarning, match="last.ckpt is unreadable"):
            assert train(tmp_path / "two files", 2) == 2
        with pytest.raises(OSError, match="Input/output"):
            train(tmp_path / "one file", 2)


def test_incomplete_hpc_checkpoint_is_skipped(tmp_path, dirpath):
    train(tmp_path / "run", 2, save_top_k=-1)
    for version, name in [(9, "epoch=0-step=2.ckpt"), (10, "epoch=1-step=4.ckpt"), (11, "last.ckpt")]:
        os.rename(tmp_path / "run" / name, tmp_path / "run" / f"hpc_ckpt_{version}.ckpt")
    truncate_file(tmp_path / "run" / "hpc_ckpt_11.ckpt")
    model = StepCounterModel()
    with pytest.warns(UserWarning, match="hpc_ckpt_11.ckpt is incomplete"):
        create_trainer([], max_epochs=3, default_root_dir=dirpath).fit(model, ckpt_path="hpc")
    assert model.start_step == 4


def test_rank_with_a_stale_listing_follows_rank_zero(tmp_path):
    def job():
        filesystem_class = register_bucket(tmp_path)
        if os.environ["LOCAL_RANK"] == "1":
            filesystem_class.ls = lambda *args, **options: []
        callbacks = [ModelCheckpoint("bucket://run", save_last=True)]
        return fit_from_last(callbacks, devices=2, strategy=DDPStrategy(timeout=TIMEOUT))

    run_on_ranks(1, lambda: train(tmp_path / "run", 1))
    assert run_on_ranks(2, job) == [2, 2]


def test_validation_before_fit_keeps_the_exception_checkpoint(tmp_path):
    class InterruptedModel(StepCounterModel):
        def on_train_epoch_end(self):
            raise RuntimeError("interrupted")

        def validation_step(self, batch):
            pass

    with pytest.raises(RuntimeError, match="interrupted"):
        create_trainer([OnExceptionCheckpoint(tmp_path)]).fit(InterruptedModel())
    create_trainer([OnExceptionCheckpoint(tmp_path)]).validate(InterruptedModel(), torch.ones(1, 4))
    assert fit_from_last([OnExceptionCheckpoint(tmp_path)]) == 2
    assert not (tmp_path / "on_exception.ckpt").exists()
