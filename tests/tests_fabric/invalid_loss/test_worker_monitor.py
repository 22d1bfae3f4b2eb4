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
import multiprocessing
import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lightning.fabric import Fabric
from lightning.fabric.invalid_loss.worker_monitor import _append_to_message
from lightning.fabric.utilities import InvalidLossPolicy
from tests_fabric.helpers.ranks import run_on_ranks

WAIT_SECONDS = 30


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


class CrashingDataset:
    """Calls `crash_fn` when it reads `crash_index`."""

    def __init__(self, crash_index, crash_fn=crash):
        self.crash_index = crash_index
        self.crash_fn = crash_fn

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == self.crash_index:
            self.crash_fn()
        return 0


class CrashingBulkDataset(CrashingDataset):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def setup_loader(dataset, loader_cls=DataLoader, **options):
    fabric = Fabric(accelerator="cpu", invalid_loss_strategy=InvalidLossPolicy(bad_samples="replace"))
    options = {"batch_size": 3, "num_workers": 2, "multiprocessing_context": "fork", **options}
    return fabric.setup_dataloaders(loader_cls(dataset, **options))


def get_error_message(function):
    """Runs `function` in a process of its own, because torch's `SIGCHLD` handler outlives a loader."""

    def run_rank():
        signal_handling._SIGCHLD_handler_set = False  # An earlier `Trainer` may have removed the handler.
        with pytest.raises((RuntimeError, OSError, EOFError)) as raised:
            function()
        # A worker that crashes can hold the lock of the result queue, and the other workers then never exit.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for worker in multiprocessing.active_children():
            worker.kill()
        return str(raised.value)

    return run_on_ranks(1, run_rank)[0]


@pytest.mark.parametrize(
    ("dataset", "options", "expected"),
    [
        (CrashingDataset(4), {}, "Worker 1 of loader 0 was killed by signal 9 (Killed) while reading sample 4."),
        (Subset(CrashingDataset(7), range(5, 12)), {}, "while reading sample 2."),
        (CrashingDataset("b"), {"sampler": ["a", "b"]}, "while reading sample 'b'."),
        (CrashingDataset(4), {"sampler": torch.arange(6)}, "while reading sample 4."),
        (CrashingBulkDataset(4), {}, "while reading or collating samples 3, 4, 5."),
        (range(3), {"collate_fn": lambda samples: crash()}, "while reading or collating samples 0, 1, 2."),
        (range(3), {"worker_init_fn": lambda worker_id: crash(), "num_workers": 1}, "outside the dataset"),
        (CrashingDataset(4, lambda: sys.exit(3)), {}, "exited with code 3 while reading sample 4."),
        (CrashingDataset(4), {"sampler": range(20_000), "batch_size": 20_000}, "too many indices to record"),
    ],
    ids=["plain", "subset", "string_key", "tensor_key", "bulk", "collate_fn", "worker_init_fn", "exit", "large_batch"],
)
def test_error_names_the_samples_of_the_dead_worker(dataset, options, expected):
    message = get_error_message(lambda: list(setup_loader(dataset, **options)))
    assert expected in message
    assert message.count("of loader 0") == 1


def test_error_raised_in_the_programs_loop_names_the_sample():
    def iterate():
        has_received_batch = multiprocessing.get_context("fork").Event()
        dataset = CrashingDataset(4, lambda: has_received_batch.wait() and crash())
        for _ in setup_loader(dataset):
            has_received_batch.set()
            time.sleep(WAIT_SECONDS)

    assert "while reading sample 4." in get_error_message(iterate)


def test_error_raised_by_iter_names_the_sample():
    reset = _MultiProcessingDataLoaderIter._reset

    def reset_slowly(*args, **kwargs):
        reset(*args, **kwargs)
        time.sleep(WAIT_SECONDS)

    def iterate():
        with mock.patch.object(_MultiProcessingDataLoaderIter, "_reset", reset_slowly):
            list(setup_loader(CrashingDataset(0)))

    assert "while reading sample 0." in get_error_message(iterate)


def test_connection_error_before_the_exit_code_names_the_sample():
    def iterate():
        has_failed = multiprocessing.get_context("fork").Event()

        def raise_connection_error(iterator):
            has_failed.set()
            raise ConnectionResetError(104, "Connection reset by peer")

        dataset = CrashingDataset(1, lambda: has_failed.wait() and (time.sleep(0.1) or crash()))
        with mock.patch.object(_MultiProcessingDataLoaderIter, "_get_data", raise_connection_error):
            list(setup_loader(dataset))

    message = get_error_message(iterate)
    assert message.startswith("[Errno 104]")
    assert "while reading sample 1." in message


@pytest.mark.parametrize("is_stateful", [False, True])
@pytest.mark.parametrize("persistent_workers", [False, True])
def test_crash_in_a_later_epoch_names_the_sample(persistent_workers, is_stateful):
    loader_cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader if is_stateful else DataLoader

    def iterate():
        is_second_epoch = multiprocessing.get_context("fork").Event()
        dataset = CrashingDataset(7, lambda: is_second_epoch.is_set() and crash())
        loader = setup_loader(dataset, loader_cls, persistent_workers=persistent_workers)
        list(loader)
        is_second_epoch.set()
        list(loader)

    assert "while reading sample 7." in get_error_message(iterate)


def test_sigterm_is_not_attributed_to_a_sample():
    dataset = CrashingDataset(4, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert "sample" not in get_error_message(lambda: list(setup_loader(dataset)))


@pytest.mark.parametrize("error", [EOFError(), RuntimeError("cause"), OSError("cause"), OSError(2, "cause", "path")])
def test_text_is_appended_once_to_any_error(error):
    _append_to_message(error, "Details.")
    _append_to_message(error, "Details.")
    assert str(error).count("Details.") == 1
