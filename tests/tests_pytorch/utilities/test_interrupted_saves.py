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
"""Kills a job at seeded random points inside its saves. Every restart must resume from the newest complete one."""

import os
import random
import signal
import sys
import tempfile
from contextlib import suppress

import pytest
from tests_fabric.helpers.bucket import register_bucket

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from tests_pytorch.helpers.ranks import RankError, collect_rank_results
from tests_pytorch.helpers.sharding import needs_cpu_fsdp2
from tests_pytorch.helpers.step_counter import BATCH_COUNT, create_fsdp2_options, fit_from_last, read_step

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs its signals and limits")]

SEEDS = range(int(os.environ.get("PL_TEST_KILL_SEED_COUNT", "1")))
KILL_COUNT = 5
MUTATION_EVENTS = ("open", "os.rename", "os.remove", "os.link", "os.symlink", "os.rmdir")


def install_kill_hook(directory, event_index, byte_limit):
    """Kills the process at a change inside `directory`. With `byte_limit`, the kill comes in the middle of a write."""
    import resource

    event_count = 0

    def count_event(event, arguments):
        nonlocal event_count
        if event not in MUTATION_EVENTS or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        # `shutil.rmtree` passes names that are relative to a descriptor
        if not str(arguments[0]).startswith(str(directory)) and event not in ("os.remove", "os.symlink"):
            return
        event_count += 1
        if event == "open" and byte_limit and event_count == event_index:
            resource.setrlimit(resource.RLIMIT_FSIZE, (byte_limit, byte_limit))
        elif event_count >= event_index:
            os.kill(os.getpid(), signal.SIGKILL)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.addaudithook(count_event)


def get_newest_loadable_step(directory):
    steps = [0]
    for path in directory.glob("*.ckpt"):
        with suppress(Exception):
            steps.append(read_step(path))
    return max(steps)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("storage", ["local", "bucket"])
@pytest.mark.parametrize(
    ("layout", "is_asynchronous"),
    [
        ("one file", False),
        ("one file", True),
        pytest.param("FSDP2 shards", False, marks=needs_cpu_fsdp2),
        pytest.param("FSDP2 one file", True, marks=needs_cpu_fsdp2),
    ],
)
def test_killed_job_resumes_from_the_newest_complete_checkpoint(tmp_path, seed, storage, layout, is_asynchronous):
    generator = random.Random(f"{seed} {storage} {layout} {is_asynchronous}")
    world_size = 1 if layout == "one file" else 2
    storage_directory = tmp_path / "storage"
    storage_directory.mkdir()
    (tmp_path / "tmp").mkdir()
    (tmp_path / "saved").mkdir()
    start_step_file = tmp_path / "start_step"
    checkpoint_options = generator.choice([
        {"save_last": True},
        {"save_last": True, "save_top_k": 0},
        {"save_last": True, "monitor": "score"},
        {"save_last": "link"} if storage == "local" else {"filename": "model"},
    ])

    def record_save(global_step):
        os.makedirs(tmp_path / "saved" / str(global_step), exist_ok=True)

    class RecordingCheckpointIO(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path, storage_options)
            record_save(checkpoint["global_step"])

    class RecordingCheckpoint(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            if not is_asynchronous:
                record_save(trainer.global_step)

    class KillScheduler(Callback):
        def __init__(self, rank=None, event_index=None, byte_limit=None):
            self.rank = rank
            self.kill_point = (event_index, byte_limit)

        def on_train_start(self, trainer, module):
            if trainer.is_global_zero:
                start_step_file.write_text(str(trainer.global_step))
            if trainer.global_rank == self.rank:
                install_kill_hook(storage_directory, *self.kill_point)

    def run_job(kill_scheduler, max_epochs):
        def job():
            tempfile.tempdir = str(tmp_path / "tmp")
            register_bucket(storage_directory, has_rename=False)
            dirpath = storage_directory / "run" if storage == "local" else "bucket://run"
            options = {} if world_size == 1 else create_fsdp2_options(layout == "FSDP2 shards")
            if is_asynchronous:
                options["plugins"] = [AsyncCheckpointIO(RecordingCheckpointIO())]
            fit_from_last([RecordingCheckpoint(dirpath, **checkpoint_options), kill_scheduler], max_epochs, **options)

        saved_steps = [int(name) for name in os.listdir(tmp_path / "saved")]
        newest_step = max([get_newest_loadable_step(storage_directory / "run"), *saved_steps])
        start_step_file.unlink(missing_ok=True)
        results = collect_rank_results(world_size, job)
        assert start_step_file.exists(), results
        # The interrupted save may have got far enough to count.
        assert int(start_step_file.read_text()) in (newest_step, newest_step + BATCH_COUNT), checkpoint_options
        assert not any(isinstance(result, RankError) and result.name == "AssertionError" for result in results), results
        return results

    for _ in range(KILL_COUNT):
        rank = generator.choice([0, 0, 1]) if (layout, storage) == ("FSDP2 shards", "local") else 0
        event_index = generator.randint(1, 60 if layout == "FSDP2 shards" and rank == 0 else 14)
        byte_limit = generator.choice([None, generator.randint(1, 1000)])
        results = run_job(KillScheduler(rank, event_index, byte_limit), max_epochs=10_000)
        assert results[rank].name == "died", results
    last_epoch = max(int(name) for name in ["0", *os.listdir(tmp_path / "saved")]) // BATCH_COUNT
    assert run_job(KillScheduler(), max_epochs=last_epoch + 3) == [None] * world_size
    assert not list((storage_directory / "run").glob(".last.ckpt.*")), "a leftover of last.ckpt was not removed"
