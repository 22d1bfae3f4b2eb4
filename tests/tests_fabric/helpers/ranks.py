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
"""Runs a function on real gloo ranks. They are forked, because spawning would import torch again on each."""

import gc
import io
import multiprocessing.forkserver
import os
import pickle
import secrets
import socket
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch._dynamo  # the first optimizer would import it on every rank

from lightning.fabric.utilities import registry

TIMEOUT = timedelta(seconds=20)


@dataclass
class RankError:
    """The exception that a rank raised, in a form that can be pickled."""

    name: str
    message: str
    trace: str


def find_free_port():
    """Returns an unused port below the ephemeral range, from which another test's ranks could take it meanwhile."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 15000 + secrets.randbelow(15000)))
            return probe.getsockname()[1]


class _HostPickler(pickle.Pickler):
    def reducer_override(self, value):
        on_device = isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta")
        return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL) if on_device else NotImplemented


def _rank_main(job, environment, working_directory, pipe):
    gc.freeze()  # otherwise the first full collection copies every page of the parent
    registry.entry_points = lambda **_: []  # each `Trainer` would scan all installed packages
    multiprocessing.forkserver._forkserver.__init__()  # a server that an earlier test started is not this rank's child
    os.chdir(working_directory)
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        result = job()
    except BaseException as error:
        result = RankError(type(error).__name__, str(error), traceback.format_exc())
    message = io.BytesIO()
    _HostPickler(message).dump(result)
    pipe.send_bytes(message.getvalue())
    if not isinstance(result, RankError):  # a failed rank exits immediately, as it would in production
        time.sleep(600)
    os._exit(0)


def collect_rank_results(world_size, job, timeout_seconds=90):
    """Returns each rank's return value of `job`, or a `RankError`. Fails the test if a rank exceeds the timeout."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")
    context = multiprocessing.get_context("fork")
    shared_environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "NODE_RANK": "0",
        "WORLD_SIZE": str(world_size),
    }
    shared_environment["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]  # loopback
    pending_ranks = {}
    processes = []
    results = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as working_directory:
        try:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                environment = {**shared_environment, "LOCAL_RANK": str(rank)}
                processes.append(context.Process(target=_rank_main, args=(job, environment, working_directory, sender)))
                processes[-1].start()
                sender.close()
                pending_ranks[receiver] = rank
            deadline = time.monotonic() + timeout_seconds
            while pending_ranks:
                ready = wait(pending_ranks, timeout=max(0, deadline - time.monotonic()))
                assert ready, f"ranks {list(pending_ranks.values())} timed out; the other ranks returned {results}"
                for receiver in ready:
                    rank = pending_ranks.pop(receiver)
                    try:
                        results[rank] = pickle.loads(receiver.recv_bytes())
                    except EOFError:
                        results[rank] = RankError("died", "", "")
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(world_size)]


def run_on_ranks(world_size, job):
    """Returns each rank's return value of `job`. Fails the test if a rank raises."""
    results = collect_rank_results(world_size, job)
    traces = [f"rank {rank}: {r.name}\n{r.trace}" for rank, r in enumerate(results) if isinstance(r, RankError)]
    assert not traces, "\n".join(traces)
    return results


def assert_all_raise(world_size, job, name, *phrases):
    """Asserts that `job` raises an exception of type `name` on every rank, with all `phrases` in its message."""
    for result in collect_rank_results(world_size, job):
        assert isinstance(result, RankError), "a rank did not raise"
        assert result.name == name, result.trace
        for phrase in phrases:
            assert phrase in result.message
