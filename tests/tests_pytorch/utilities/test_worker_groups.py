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
"""torchrun signals a rank's whole process group. The loaders' workers have to outlive that, but not their rank."""

import multiprocessing
import multiprocessing.forkserver
import os
import pty
import signal
import sys
import threading
from functools import partial
from multiprocessing.connection import wait

import pytest
from torch.utils.data import DataLoader

from lightning.pytorch.utilities import CombinedLoader, InvalidLossPolicy
from tests_pytorch.helpers.ranks import run_on_ranks
from tests_pytorch.helpers.resuming import (
    ROWS,
    HookCallback,
    Job,
    RowDataset,
    ValidatingModel,
    assert_resumes_exactly,
    create_shuffled_loader,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there do workers get a group of their own")


def run_in_own_sessions(world_size, job):
    def run_in_new_session():
        os.setsid()
        return job()

    return run_on_ranks(world_size, run_in_new_session)


def create_group_signal_callback(number):
    return HookCallback(
        "on_train_batch_start", lambda _, calls: calls == number and os.killpg(os.getpid(), signal.SIGTERM)
    )


def create_worker_loader(_=None, cls=DataLoader, size=60, **options):
    return create_shuffled_loader(
        dataset=RowDataset(size), cls=cls, num_workers=1, multiprocessing_context="fork", **options
    )


def create_stateful_loader(_):
    return create_worker_loader(cls=pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader)


@pytest.mark.parametrize(
    ("data", "world_size", "policy"),
    [
        (create_worker_loader, 1, None),
        (create_worker_loader, 2, None),
        (create_worker_loader, 1, InvalidLossPolicy(bad_samples="replace", catch=(OSError,))),
        (partial(create_worker_loader, persistent_workers=True), 1, "off"),
        (create_stateful_loader, 1, None),
    ],
    ids=["plain", "two ranks", "policy", "persistent", "stateful"],
)
def test_the_window_is_finished_and_the_run_resumes_exactly(tmp_path, data, world_size, policy):
    options = {"accumulate_grad_batches": 6, "max_epochs": 2, "invalid_loss_strategy": policy}
    job = Job(tmp_path, data, world_size=world_size, options=options, launch=run_in_own_sessions)
    stopped = job.assert_resumes_after_sigterm(create_group_signal_callback(1))
    assert [len(result.events) for result in stopped] == [6] * world_size


class Prefetcher:
    def __init__(self, wrapped):
        self.options = {"loaders": [wrapped]}

    def __iter__(self):
        yield from self.options["loaders"][0]


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["spawn", "forkserver", "running forkserver"])
def test_window_is_finished_under_every_start_method(tmp_path, start_method):
    def create_loader(_):
        if start_method == "running forkserver":
            multiprocessing.forkserver.ensure_running()
        return create_shuffled_loader(
            dataset=RowDataset(60), num_workers=1, multiprocessing_context=start_method.split()[-1]
        )

    options = {"accumulate_grad_batches": 6, "max_epochs": 1}
    [stopped], path = Job(tmp_path, create_loader, options=options, launch=run_in_own_sessions).stop(
        create_group_signal_callback(1)
    )
    assert len(stopped.events) == 6
    job = Job(tmp_path, create_worker_loader, options=options)
    assert_resumes_exactly(job.fit(path), job.fit(), [6])


@pytest.mark.slow
def test_other_children_of_the_fork_server_stay_in_the_ranks_group():
    def get_process_groups():
        has_own_group = read_batches(create_group_loader(method="forkserver"))
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            server_pid = pool.apply(os.getppid)
            return has_own_group, os.getpgid(server_pid) == server_pid, pool.apply(os.getpgrp) == os.getpgrp()

    assert run_in_own_sessions(1, get_process_groups) == [([True] * 2, True, True)]


def test_workers_of_a_wrapped_loader_leave_the_group():
    assert run_in_own_sessions(1, lambda: read_batches(Prefetcher(create_group_loader()))) == [[True] * 2]


def test_a_resumed_run_with_validation_workers_can_be_stopped_again(tmp_path):
    class Persistent(ValidatingModel):
        def val_dataloader(self):
            return [DataLoader(ROWS[:4], 2, num_workers=1, persistent_workers=True) for _ in range(2)]

    options = {"accumulate_grad_batches": 4, "val_check_interval": 3, "max_epochs": 1}
    job = Job(tmp_path, create_worker_loader, Persistent, options=options, launch=run_in_own_sessions)
    path = None
    done = 0
    whole = job.fit()
    for number in (5, 3):
        [stopped], path = job.stop(create_group_signal_callback(number), path=path)
        done += len(stopped.events)
    assert_resumes_exactly(job.fit(path), whole, [done])


class GroupLeaderDataset:
    """Each sample tells whether its worker leads a process group."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return os.getpgrp() == os.getpid()


class LazyLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def read_batches(loaders, mode="min_size"):
    return [batch for batch, _, _ in CombinedLoader(loaders, mode)]


def create_group_loader(cls=DataLoader, method="fork", **options):
    return cls(GroupLeaderDataset(), None, num_workers=1, multiprocessing_context=method, **options)


def test_workers_that_start_with_a_later_batch():
    def job():
        return (
            read_batches(create_group_loader(LazyLoader)),
            read_batches([create_group_loader(), create_group_loader()], "sequential"),
            read_batches([create_group_loader(), range(3)], "max_size_cycle"),
        )

    assert run_in_own_sessions(1, job) == [([True] * 2, [True] * 4, [[True, number] for number in range(3)])]


def test_the_users_own_function_runs_first_and_stays():
    def job():
        own = create_group_loader(worker_init_fn=lambda _: os.setsid())  # which a group's leader may not call
        before = dict(vars(own))
        return read_batches(own), vars(own) == before

    assert run_in_own_sessions(1, job) == [([True] * 2, True)]


def test_in_a_terminal_workers_stay_within_reach_of_ctrl_c():
    def job():
        os.open(os.ttyname(pty.openpty()[1]), os.O_RDWR)  # the first terminal that a session opens becomes its own
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        return read_batches(create_group_loader())

    assert run_in_own_sessions(1, job) == [[False] * 2]


class BlockingDataset(GroupLeaderDataset):
    def __init__(self, sender):
        self.sender = sender

    def __getitem__(self, index):
        self.sender.send("reading")
        threading.Event().wait(120)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_blocked_worker_exits_with_its_rank(start_method):
    def kill_rank():
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)

        def train():
            os.setsid()
            read_batches(DataLoader(BlockingDataset(sender), num_workers=1, multiprocessing_context=start_method))

        rank = context.Process(target=train)
        rank.start()
        sender.close()
        assert receiver.recv() == "reading"
        rank.kill()
        assert wait([receiver], 20)
        with pytest.raises(EOFError):  # the worker held the last copy of `sender`
            receiver.recv()

    run_on_ranks(1, kill_rank)
