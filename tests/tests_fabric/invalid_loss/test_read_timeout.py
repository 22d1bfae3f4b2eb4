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
import gc
import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning.fabric.invalid_loss import sample_retry
from lightning.fabric.invalid_loss.dataloader import _LoaderWrapper
from lightning.fabric.utilities import InvalidLossPolicy
from lightning.fabric.utilities.exceptions import MisconfigurationException

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGURG"), reason="needs SIGURG")

READ_TIMEOUT = 0.05
BLOCK_SECONDS = 20  # A read that is not interrupted then succeeds, which fails its test.


def block_in_sleep():
    time.sleep(BLOCK_SECONDS)


def block_on_lock():
    threading.Event().wait(BLOCK_SECONDS)


def block_in_busy_loop():
    deadline = time.monotonic() + BLOCK_SECONDS
    while time.monotonic() < deadline:
        pass


def block_in_retry_loop():
    for _ in range(BLOCK_SECONDS):
        with suppress(Exception):
            time.sleep(1)


def swallow_first_interrupt():
    with suppress(BaseException):
        block_in_sleep()
    block_in_sleep()


class CallbackDataset:
    """Calls `callbacks[index]`, if there is one, before it returns `index`."""

    def __init__(self, callbacks, length=8):
        self.callbacks = callbacks
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.callbacks:
            self.callbacks[index]()
        return index


class BulkDataset(CallbackDataset):
    def __getitems__(self, indices):
        return torch.tensor([self[index] for index in indices])


def create_wrapper(loader, read_timeout=READ_TIMEOUT, **options):
    return _LoaderWrapper(loader, InvalidLossPolicy(bad_samples="drop", read_timeout=read_timeout, **options))


def read_epoch(loader, **options):
    """Returns the samples that were loaded, and the error of each index that was dropped."""
    samples = []
    errors = {}
    for batch, result in create_wrapper(loader, **options):
        assert result.fatal_error is None
        samples += [] if batch is None else batch.tolist()
        errors.update(result.unreadable)
    return samples, errors


@pytest.fixture
def log_capture(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.fabric"), "handlers", [caplog.handler])
    return caplog


@pytest.mark.parametrize("block", [block_in_sleep, block_on_lock, block_in_busy_loop, block_in_retry_loop])
def test_blocked_read_is_dropped(block, log_capture):
    samples, errors = read_epoch(DataLoader(CallbackDataset({5: block}), 4))
    assert samples == [0, 1, 2, 3, 4, 6, 7]
    assert list(errors) == [5]
    assert errors[5].startswith("TimeoutError: the read exceeded `read_timeout=0.05` in ")
    assert "Reading sample 5 exceeded `read_timeout=0.05`" in log_capture.text


def test_ignored_interrupt_is_logged_and_repeated(log_capture):
    assert list(read_epoch(DataLoader(CallbackDataset({2: swallow_first_interrupt}), 4))[1]) == [2]
    assert "Reading sample 2 has exceeded `read_timeout=0.05`, and has not stopped" in log_capture.text


def test_read_that_blocks_once_is_retried():
    durations = [0, BLOCK_SECONDS]
    dataset = CallbackDataset({3: lambda: time.sleep(durations.pop())})
    assert read_epoch(DataLoader(dataset, 4), read_timeout=0.3) == (list(range(8)), {})
    assert not durations


@pytest.mark.parametrize(
    "create_dataset",
    [lambda callbacks: Subset(Subset(CallbackDataset(callbacks), range(8)), range(8)), BulkDataset],
    ids=["subset", "bulk"],
)
def test_only_the_blocked_sample_of_a_slow_batch_is_dropped(create_dataset):
    """The samples of each batch together take longer than the timeout."""
    callbacks = dict.fromkeys(range(8), lambda: time.sleep(0.06))
    callbacks[6] = block_in_sleep
    samples, errors = read_epoch(
        DataLoader(create_dataset(callbacks), 4, collate_fn=torch.as_tensor), read_timeout=0.15
    )
    assert samples == [0, 1, 2, 3, 4, 5, 7]
    assert list(errors) == [6]


def test_blocked_storage_is_an_outage():
    loader = DataLoader(CallbackDataset(dict.fromkeys(range(2), block_in_sleep), length=2), 2)
    _, result = next(iter(create_wrapper(loader, outage_seconds=0)))
    assert "`outage_seconds=0`. Sample 0 fails with `TimeoutError" in result.fatal_error


def test_blocked_first_samples_are_no_outage_if_one_timeout_ends_the_search(monkeypatch):
    monkeypatch.setattr(sample_retry, "_SEARCH_TIMEOUT_SECONDS", 0)
    loader = DataLoader(CallbackDataset(dict.fromkeys(range(2), block_in_sleep), length=100), 50)
    assert list(read_epoch(loader, outage_seconds=10)[1]) == [0, 1]


def test_collate_fn_and_the_consumer_are_not_interrupted():
    def collate_slowly(samples):
        time.sleep(3 * READ_TIMEOUT)
        return samples

    batches = []
    for batch, _ in create_wrapper(DataLoader(range(4), 2, collate_fn=collate_slowly)):
        time.sleep(3 * READ_TIMEOUT)
        batches.append(batch)
    assert batches == [[0, 1], [2, 3]]


def test_the_programs_handler_and_timer_are_preserved():
    received_signals = []

    def handle_signal(signum, frame):
        received_signals.append(signum)

    previous_handler = signal.signal(signal.SIGURG, handle_signal)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, 1000)
    try:
        dataset = CallbackDataset({0: block_in_sleep, 7: lambda: os.kill(os.getpid(), signal.SIGURG)})
        assert list(read_epoch(DataLoader(dataset, 4), read_timeout=0.2)[1]) == [0]
        assert received_signals == [signal.SIGURG]
        assert signal.getsignal(signal.SIGURG) is handle_signal
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 0
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGURG, previous_handler)


@pytest.mark.parametrize(("read_timeout", "expected_count"), [(None, 0), (1000, 1)])
def test_thread_runs_only_while_a_loader_with_the_option_is_read(read_timeout, expected_count):
    existing_threads = set(threading.enumerate())
    iterator = iter(create_wrapper(DataLoader(range(4)), read_timeout))
    next(iterator)
    new_threads = set(threading.enumerate()) - existing_threads
    assert len(new_threads) == expected_count
    del iterator
    gc.collect()
    for thread in new_threads:
        thread.join(BLOCK_SECONDS)
        assert not thread.is_alive()


def test_reading_outside_the_main_thread_is_rejected():
    with ThreadPoolExecutor(1) as executor, pytest.raises(MisconfigurationException, match="main thread.*num_workers"):
        executor.submit(read_epoch, DataLoader(range(4))).result()


def test_native_signal_handler_is_rejected(monkeypatch):
    monkeypatch.setattr(signal, "getsignal", lambda signum: None)
    with pytest.raises(MisconfigurationException, match="native code has installed a handler"):
        read_epoch(DataLoader(range(4)))
