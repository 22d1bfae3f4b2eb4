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
"""Sharded strategies replace a checkpoint safely, locally and on remote storage."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from tests_fabric.helpers.bucket import register_bucket

from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.fabric.utilities import sharded_checkpoints, storage_errors
from lightning.fabric.utilities.checkpoint_inspection import _IncompleteCheckpointError, _inspect_checkpoint
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from tests_pytorch.helpers.cpu_fsdp import CpuFSDPStrategy
from tests_pytorch.helpers.deepspeed import create_cpu_strategy, import_deepspeed
from tests_pytorch.helpers.ranks import TIMEOUT, run_on_ranks
from tests_pytorch.helpers.sharding import needs_cpu_fsdp2
from tests_pytorch.helpers.step_counter import create_fsdp2_options, fit_from_last, read_step, truncate_file

pytestmark = needs_cpu_fsdp2


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    monkeypatch.setattr(storage_errors, "_RETRY_DELAYS_SECONDS", (0, 0))


class FabricJob:
    """Saves and loads an FSDP2 model whose weights all equal the saved step."""

    def __init__(self, is_sharded=True):
        from torch.distributed.fsdp import fully_shard

        def shard_model(model, mesh):
            return fully_shard(model, mesh=mesh["data_parallel"])

        strategy = ModelParallelStrategy(shard_model, 2, 1, save_distributed_checkpoint=is_sharded, timeout=TIMEOUT)
        self.fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
        self.fabric.launch()
        self.model = self.fabric.setup_module(torch.nn.Linear(4, 4, bias=False))

    def save_step(self, path, step):
        torch.nn.init.constant_(self.model.weight, step)
        self.fabric.save(path, {"model": self.model, "global_step": step})

    def load_step(self, path):
        torch.nn.init.constant_(self.model.weight, -1)
        step = self.fabric.load(path, {"model": self.model})["global_step"]
        assert self.model.weight.full_tensor().unique().tolist() == [step]
        return step


@pytest.mark.parametrize("is_sharded", [True, False])
def test_fabric_replaces_a_checkpoint_and_keeps_it_after_a_failed_write(tmp_path, is_sharded):
    torch_save = torch.save

    def save_or_fail(value, destination, *args, **options):
        torch_save(value, destination, *args, **options)
        if isinstance(value, dict) and value.get("global_step") == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    def job():
        register_bucket(tmp_path)
        fabric_job = FabricJob(is_sharded)
        steps = []
        for path in (tmp_path / "local" / "last.ckpt", "bucket://remote/last.ckpt"):
            fabric_job.save_step(path, 1)
            fabric_job.save_step(path, 2)
            with mock.patch("torch.save", save_or_fail), pytest.raises(OSError, match="rank 0.*No space"):
                fabric_job.save_step(path, 3)
            steps.append(fabric_job.load_step(path))
        return steps

    assert run_on_ranks(2, job) == [[2, 2], [2, 2]]
    assert os.listdir(tmp_path / "local") == os.listdir(tmp_path / "remote") == ["last.ckpt"]


def test_existing_directory_keeps_its_other_files_and_its_link(tmp_path):
    directory = tmp_path / "volume"
    directory.mkdir(mode=0o700)
    (directory / "config.json").write_text("{}")
    (directory / "__7_0.distcp").write_text("shard of a larger job")
    (tmp_path / "link").symlink_to(directory)

    def job():
        fabric_job = FabricJob()
        fabric_job.save_step(tmp_path / "link", 1)
        unsupported = OSError(errno.ENOSYS, "Function not implemented")
        with mock.patch("os.replace", side_effect=unsupported), mock.patch("os.link", side_effect=unsupported):
            fabric_job.save_step(tmp_path / "link", 2)
            fabric_job.save_step(tmp_path / "new", 3)
        return fabric_job.load_step(directory), fabric_job.load_step(tmp_path / "new")

    assert run_on_ranks(2, job) == [(2, 3), (2, 3)]
    assert sorted(os.listdir(tmp_path)) == ["link", "new", "volume"]
    assert sorted(os.listdir(directory)) == [".metadata", "__0_0.distcp", "__1_0.distcp", "config.json", "meta.pt"]
    assert directory.stat().st_mode & 0o777 == 0o700


def test_file_and_directory_replace_each_other(tmp_path):
    def job():
        fabric_job = FabricJob()
        steps = []
        for step, is_sharded in enumerate([True, False, True]):
            fabric_job.fabric.strategy._save_distributed_checkpoint = is_sharded
            fabric_job.save_step(tmp_path / "last.ckpt", step)
            steps.append(fabric_job.load_step(tmp_path / "last.ckpt"))
            assert os.listdir(tmp_path) == ["last.ckpt"]
            fabric_job.fabric.barrier()
        return steps

    assert run_on_ranks(2, job) == [[0, 1, 2], [0, 1, 2]]


def test_nodes_with_their_own_disks_each_publish_their_shards(tmp_path):
    """Relative paths and different working directories stand for disks that the nodes do not share."""

    def job():
        node_directory = tmp_path / f"node-{os.environ['LOCAL_RANK']}"
        (node_directory / "run").mkdir(parents=True)
        os.chdir(node_directory)
        register_bucket(tmp_path)
        fabric_job = FabricJob()
        with (
            mock.patch.object(ModelParallelStrategy, "local_rank", 0),
            mock.patch("tempfile.mkdtemp", return_value="run"),
            mock.patch.object(sharded_checkpoints._StagingArea, "remove"),
        ):
            fabric_job.save_step("bucket://remote", 1)
            shutil.rmtree("run/staged.ckpt")
            step = fabric_job.load_step("bucket://remote")
            with mock.patch.object(sharded_checkpoints, "_resolve_local_path", side_effect=str):
                fabric_job.save_step("run/last.ckpt", 2)
        return step, sorted(os.listdir("run/last.ckpt"))

    assert run_on_ranks(2, job) == [(1, [".metadata", "__0_0.distcp", "meta.pt"]), (1, ["__1_0.distcp"])]


def test_checkpoint_that_upstream_saved_for_a_url_still_loads(tmp_path):
    def job():
        os.chdir(tmp_path)
        register_bucket(tmp_path / "bucket")
        fabric_job = FabricJob()
        fabric_job.save_step(Path("bucket://run/last.ckpt"), 1)
        return fabric_job.load_step("bucket://run/last.ckpt")

    assert run_on_ranks(2, job) == [1, 1]


@pytest.mark.slow
def test_damaged_directories_are_detected_and_skipped(tmp_path):
    def job(max_epochs):
        callbacks = [ModelCheckpoint(tmp_path / "run", save_last=True, save_top_k=-1)]
        return fit_from_last(callbacks, max_epochs, **create_fsdp2_options())

    run_on_ranks(2, lambda: job(2))
    last_path = tmp_path / "run" / "last.ckpt"
    for index, name in enumerate(sorted(os.listdir(last_path))):
        for damage_file in (truncate_file, os.remove):
            copy_path = shutil.copytree(last_path, tmp_path / f"{index}-{damage_file.__name__}")
            damage_file(copy_path / name)
            with pytest.raises(_IncompleteCheckpointError):
                _inspect_checkpoint(str(copy_path), allow_unknown_format=False)

    # Upstream, when killed before the metadata, leaves the shards of step 4 with the metadata of step 2.
    shutil.copy2(tmp_path / "run" / "epoch=0-step=2.ckpt" / "meta.pt", last_path)
    assert read_step(last_path) == 2
    assert run_on_ranks(2, lambda: job(3)) == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["local", "bucket"])
@pytest.mark.parametrize("strategy_name", ["FSDP sharded", "FSDP full", "DeepSpeed"])
def test_trainer_resumes_from_last(tmp_path, strategy_name, storage):
    if strategy_name == "DeepSpeed":
        import_deepspeed()

    def job(max_epochs):
        register_bucket(tmp_path)
        if strategy_name == "DeepSpeed":
            config = {"zero_allow_untested_optimizer": True}
            strategy = create_cpu_strategy(DeepSpeedStrategy, 2, config)
        else:
            strategy = CpuFSDPStrategy(state_dict_type=strategy_name.split()[1], timeout=TIMEOUT)
        dirpath = tmp_path / "run" if storage == "local" else "bucket://run"
        return fit_from_last([ModelCheckpoint(dirpath, save_last=True)], max_epochs, strategy=strategy, devices=2)

    run_on_ranks(2, lambda: job(2))
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    last_path = tmp_path / "run" / "last.ckpt"
    truncate_file(max(last_path.rglob("*.pt")) if last_path.is_dir() else last_path)
    assert run_on_ranks(2, lambda: job(3)) == [4, 4]
