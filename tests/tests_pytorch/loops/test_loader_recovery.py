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
"""A signal to every process, as systemd sends it, also kills the workers of each `DataLoader`."""

import multiprocessing
import os
import signal
import sys

import pytest
from torch.utils.data import DataLoader, _utils

from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.ranks import collect_rank_results, create_test_trainer
from tests_pytorch.helpers.resuming import (
    ROWS,
    HookCallback,
    Job,
    RowDataset,
    StochasticModel,
    ValidatingModel,
    create_shuffled_loader,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


def kill_workers():
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal.SIGKILL)  # torch exits quietly for a `SIGTERM` from the worker's parent
        worker.join()


def signal_all_processes(hook, call_number):
    def send(trainer, call_count):
        if call_count == call_number:
            os.kill(os.getpid(), signal.SIGTERM)
            kill_workers()

    return HookCallback(hook, send)


@pytest.fixture(autouse=True)
def shorten_worker_timeout(monkeypatch):
    """torch waits five seconds for a batch before it checks its workers."""
    monkeypatch.setattr(_utils, "MP_STATUS_CHECK_INTERVAL", 0.2)
    iterator_class = sys.modules[DataLoader.__module__]._MultiProcessingDataLoaderIter
    monkeypatch.setattr(iterator_class._try_get_data, "__defaults__", (0.2,))


def create_loader(loader_class=DataLoader, **options):
    return create_shuffled_loader(
        dataset=RowDataset(60), cls=loader_class, num_workers=1, multiprocessing_context="fork", **options
    )


def create_stateful_loader(_):
    return create_loader(pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader)


@pytest.mark.parametrize(
    ("data", "world_size", "policy"),
    [
        pytest.param(lambda _: create_loader(), 1, None, id="plain"),
        pytest.param(lambda _: create_loader(persistent_workers=True), 2, "off", id="persistent"),
        pytest.param(
            lambda _: create_loader(persistent_workers=True), 2, InvalidLossPolicy(bad_samples="drop"), id="policy"
        ),
        pytest.param(create_stateful_loader, 1, None, id="stateful", marks=pytest.mark.slow),
    ],
)
def test_window_is_finished_with_new_workers_and_resumes_exactly(tmp_path, data, world_size, policy):
    options = {"accumulate_grad_batches": 5, "max_epochs": 3, "invalid_loss_strategy": policy}
    job = Job(tmp_path, data, world_size=world_size, options=options)
    epoch_length = 20 // world_size
    stopped = job.assert_resumes_after_sigterm(signal_all_processes("on_train_batch_start", epoch_length + 1))
    assert [len(result.events) for result in stopped] == [epoch_length + 5] * world_size


@pytest.mark.parametrize("world_size", [1, 2])
def test_dead_validation_workers_stop_the_run_before_the_validation(tmp_path, world_size):
    class PersistentValidation(ValidatingModel):
        def val_dataloader(self):
            return DataLoader(ROWS[:12], 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork")

    job = Job(tmp_path, lambda _: create_shuffled_loader(), PersistentValidation, world_size)
    stopped = job.assert_resumes_after_sigterm(signal_all_processes("on_train_batch_end", 8 // world_size))
    assert all(result.events[-1][0] == "train" for result in stopped)


def test_dead_worker_without_a_signal_is_still_an_error():
    callback = HookCallback("on_train_batch_start", lambda _, call_count: call_count == 2 and kill_workers())
    [result] = collect_rank_results(
        1, lambda: create_test_trainer(1, callbacks=[callback]).fit(StochasticModel(), create_loader())
    )
    assert result.name == "RuntimeError"
    assert "DataLoader worker" in result.message
