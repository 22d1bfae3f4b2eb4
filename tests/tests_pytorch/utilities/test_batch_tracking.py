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
"""Reads that block and workers that die in the `Trainer`. The tests in real scripts run this file."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torch.utils.data._utils import signal_handling

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import InvalidBatchRecorder
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

WAIT_SECONDS = 30
DROP_POLICY = InvalidLossPolicy("never_skip", bad_samples="drop")


class FaultyDataset:
    """Blocks at `blocked_index`. At `crash_index`, it kills its process as soon as the file `trigger_path` exists."""

    def __init__(self, blocked_index=None, crash_index=None, trigger_path="."):
        self.blocked_index = blocked_index
        self.crash_index = crash_index
        self.trigger_path = Path(trigger_path)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == self.blocked_index:
            time.sleep(WAIT_SECONDS)
        if index == self.crash_index:
            while not self.trigger_path.exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(32)


def create_trainer(output_directory, **options):
    return Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[InvalidBatchRecorder(output_directory)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def create_forked_loader(dataset):
    return DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork")


def read_entries(output_directory):
    paths = sorted(output_directory.glob("*.jsonl"))
    lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    return [(line["stage"], line["reason"], line["indices"], line["base_indices"]) for line in lines]


def run_in_subprocess(function):
    """Isolates torch's `SIGCHLD` handler, which is installed once per process and removed by the `Trainer`."""
    from tests_pytorch.helpers.ranks import run_on_ranks  # not importable when this file runs as a script

    def run_rank():
        signal_handling._SIGCHLD_handler_set = False
        return function()

    return run_on_ranks(1, run_rank)[0]


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["default", "spawn"])
def test_script_drops_a_blocked_sample_and_names_the_one_that_kills_a_worker(tmp_path, start_method):
    environment = {**os.environ, "LT_INVALID_LOSS_STRATEGY": "{bad_samples: drop, read_timeout: 0.3}"}
    command = [sys.executable, __file__, start_method]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=180)
    assert process.returncode == 1, process.stderr
    assert "Reading sample 1 exceeded `read_timeout=0.3`" in process.stderr
    assert "Worker 0 of `train_dataloader` was killed by signal 9 (Killed) while reading sample 9." in process.stderr
    assert read_entries(tmp_path) == [("train", "unreadable", [1], [5]), ("train", "worker_died", [9], [13])]


def test_training_worker_that_dies_during_validation_is_listed_for_training(tmp_path):
    class Model(BoringModel):
        def validation_step(self, batch, batch_idx):
            (tmp_path / "trigger").touch()
            time.sleep(WAIT_SECONDS)

    def fit():
        trainer = create_trainer(
            tmp_path, invalid_loss_strategy=DROP_POLICY, val_check_interval=1, num_sanity_val_steps=0
        )
        loader = create_forked_loader(FaultyDataset(crash_index=3, trigger_path=tmp_path / "trigger"))
        with pytest.raises(RuntimeError, match="of `train_dataloader` was killed .* while reading sample 3"):
            trainer.fit(Model(), loader)

    run_in_subprocess(fit)
    assert read_entries(tmp_path) == [("train", "worker_died", [3], [3])]


@pytest.mark.parametrize(("method_name", "stage"), [("fit", "validate"), ("validate", "validate"), ("test", "test")])
def test_dead_evaluation_worker_is_listed(tmp_path, method_name, stage):
    """In `fit`, the worker dies in the sanity check."""

    class Model(BoringModel):
        def val_dataloader(self):
            return create_forked_loader(FaultyDataset(crash_index=1))

        test_dataloader = val_dataloader

    def evaluate():
        trainer = create_trainer(tmp_path, invalid_loss_strategy=DROP_POLICY)
        with pytest.raises((RuntimeError, OSError, EOFError), match="while reading sample 1"):
            getattr(trainer, method_name)(Model())

    run_in_subprocess(evaluate)
    assert read_entries(tmp_path) == [(stage, "worker_died", [1], [1])]


def test_worker_that_dies_after_the_jobs_sigterm_is_not_listed(tmp_path):
    class Model(BoringModel):
        def on_train_batch_end(self, *_):
            os.kill(os.getpid(), signal.SIGTERM)
            (tmp_path / "trigger").touch()
            time.sleep(0.5)

    def fit():
        trainer = create_trainer(tmp_path, invalid_loss_strategy=DROP_POLICY, limit_val_batches=0)
        with pytest.raises(SIGTERMException):
            trainer.fit(Model(), create_forked_loader(FaultyDataset(crash_index=3, trigger_path=tmp_path / "trigger")))

    run_in_subprocess(fit)
    assert read_entries(tmp_path) == []


def test_validation_drops_a_blocked_sample(tmp_path):
    trainer = create_trainer(tmp_path, invalid_loss_strategy=InvalidLossPolicy(bad_samples="replace", read_timeout=0.1))
    with pytest.warns(UserWarning, match="5 of `val_dataloader` .*TimeoutError"):
        trainer.validate(BoringModel(), DataLoader(FaultyDataset(blocked_index=5), 4), verbose=False)
    assert read_entries(tmp_path) == [("validate", "unreadable", [5], [5])]


def test_validation_loader_outside_the_main_thread_is_rejected_before_training(tmp_path):
    """The training loader has a worker, in which `read_timeout` works."""

    def fit():
        policy = InvalidLossPolicy(bad_samples="drop", read_timeout=60)
        trainer = create_trainer(tmp_path, invalid_loss_strategy=policy, num_sanity_val_steps=0)
        with ThreadPoolExecutor(1) as executor, pytest.raises(MisconfigurationException, match="main thread"):
            executor.submit(trainer.fit, BoringModel(), create_forked_loader(FaultyDataset())).result()
        return trainer.global_step

    assert run_in_subprocess(fit) == 0


class TriggeringModel(BoringModel):
    def on_train_batch_end(self, *_):
        Path("trigger").touch()


def main(start_method):
    dataset = Subset(FaultyDataset(blocked_index=5, crash_index=13, trigger_path="trigger"), range(4, 16))
    context = None if start_method == "default" else start_method
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context=context)
    create_trainer(".", limit_val_batches=0).fit(TriggeringModel(), loader)


if __name__ == "__main__":
    main(sys.argv[1])
