"""Forked ranks that run programs sequentially, on either the fork or upstream."""

import contextlib
import functools
import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait

import torch
from lightning_utilities.core.rank_zero import WarningCache

import lightning.pytorch
from tests_fork.fuzzer.program import Program
from tests_fork.fuzzer.program_spec import ProgramSpec
from tests_fork.fuzzer.trace import Trace
from tests_fork.upstream_modules import import_upstream, switch_to_upstream
from tests_pytorch.helpers.deepspeed import HAS_DEEPSPEED, import_deepspeed
from tests_pytorch.helpers.ranks import find_free_port


class WorkerError(Exception):
    """A rank raised an exception, exited or timed out."""

    def __init__(self, summary: str, details: str = "", is_unsupported: bool = False) -> None:
        super().__init__(summary)
        self.details = details
        self.is_unsupported = is_unsupported


def _is_fit_in_progress(program: Program) -> bool:
    labels = [label for label, _ in program.trace.events if label in ("loss", "weights")]
    return labels[-1:] == ["loss"]


def _run_worker(upstream: bool, rank: int, world_size: int, pipe: Connection, parent_pipe: Connection) -> None:
    parent_pipe.close()
    gc.freeze()  # otherwise the first full collection copies every page of the parent
    torch.set_num_threads(1)
    os.environ.update(MASTER_ADDR="127.0.0.1", NODE_RANK="0", LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]  # loopback
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(null_descriptor, stream)
    pl = switch_to_upstream() if upstream else lightning.pytorch
    registry = sys.modules["lightning.fabric.utilities.registry"]
    registry.entry_points = functools.cache(registry.entry_points)  # each `Trainer` would scan all installed packages
    modules = [module for name, module in sys.modules.items() if name.startswith("lightning.")]
    caches = [value for module in modules for value in vars(module).values() if type(value) is WarningCache]
    linear = torch.nn.functional.linear
    with contextlib.suppress(EOFError):
        while True:
            spec, directory, port = pipe.recv()
            # The process group is reused, unless a program has destroyed it.
            os.environ["MASTER_PORT"] = str(port)
            os.chdir(directory)
            for cache in caches:
                cache.clear()
            torch.nn.functional.linear = linear  # ZeRO 3 permanently replaces it with one that rounds differently
            program = Program(spec, pl)
            try:
                pipe.send(program.run(rank == 0))
            except BaseException as error:
                name = type(error).__name__
                is_unsupported_at_start = "epoch 0, batch 0: `invalid_loss_strategy` cannot protect" in str(error)
                is_unsupported = (
                    is_unsupported_at_start or name == "MisconfigurationException" and not _is_fit_in_progress(program)
                )
                pipe.send((f"rank {rank} raises {name}: {error!s:.300}", traceback.format_exc(), is_unsupported))
    os._exit(0)


class WorkerPool:
    """Starts its rank processes lazily, and restarts them after a `WorkerError`."""

    def __init__(self, upstream: bool, world_size: int, timeout_seconds: float) -> None:
        self.upstream = upstream
        self.world_size = world_size
        self.timeout_seconds = timeout_seconds
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.Process] = []

    def _start(self) -> None:
        import_upstream()
        if HAS_DEEPSPEED and self.world_size > 1:
            import_deepspeed()
        context = multiprocessing.get_context("fork")
        for rank in range(self.world_size):
            parent_pipe, child_pipe = context.Pipe()
            process = context.Process(
                target=_run_worker, args=(self.upstream, rank, self.world_size, child_pipe, parent_pipe)
            )
            process.start()
            child_pipe.close()
            self._pipes.append(parent_pipe)
            self._processes.append(process)

    def stop(self) -> None:
        for process, pipe in zip(self._processes, self._pipes):
            process.kill()
            process.join()
            pipe.close()
        self._pipes = []
        self._processes = []

    def run(self, spec: ProgramSpec) -> list[Trace]:
        """Returns each rank's trace, or raises a `WorkerError`."""
        if not self._processes:
            self._start()
        with tempfile.TemporaryDirectory() as directory:
            task = (spec, directory, find_free_port())
            try:
                for pipe in self._pipes:
                    pipe.send(task)
                return self._receive_traces()
            except BaseException:
                self.stop()
                raise

    def _receive_traces(self) -> list[Trace]:
        deadline = time.monotonic() + self.timeout_seconds
        traces = {}
        while pending_pipes := [pipe for pipe in self._pipes if pipe not in traces]:
            ready = wait(pending_pipes, max(0, deadline - time.monotonic()))
            if not ready:
                raise WorkerError(f"ranks {[self._pipes.index(pipe) for pipe in pending_pipes]} timed out")
            for pipe in ready:
                try:
                    traces[pipe] = pipe.recv()
                except EOFError:
                    raise WorkerError(f"rank {self._pipes.index(pipe)} exited unexpectedly") from None
                if not isinstance(traces[pipe], Trace):
                    raise WorkerError(*traces[pipe])
        return [traces[pipe] for pipe in self._pipes]
