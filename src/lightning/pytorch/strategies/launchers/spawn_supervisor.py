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
"""Gives the ranks of the spawn and fork launchers the signal handling and the grace period that other ranks have."""

import ctypes
import multiprocessing
import multiprocessing.connection
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from torch.multiprocessing import ProcessContext

import lightning.pytorch as pl
from lightning.fabric.strategies.launchers.grace_period import _GRACE_PERIOD
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.shutdown import _shut_down_rank

_FAILURE_DETECTION_SECONDS = 5
_SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


class _SpawnSupervisor:
    """Wraps the function that each rank runs, and waits for the ranks in their parent process.

    Lightning calls the ``on_exception`` hooks in that parent, but only a rank has the state that a checkpoint needs.

    """

    def __init__(self, function: Callable, trainer: "pl.Trainer | None") -> None:
        self._function = function
        self._trainer = trainer
        self._grace_deadline = multiprocessing.RawValue(ctypes.c_double, 0.0)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs in a rank. Calls every ``on_exception`` hook after a signal, and those that save after an error."""
        trainer = self._trainer
        if trainer is None:
            return self._function(*args, **kwargs)
        _GRACE_PERIOD.deadline = self._grace_deadline
        # A forked rank inherits the processes of an earlier launch, and would pass signals on to them.
        getattr(trainer.strategy.launcher, "procs", []).clear()
        try:
            return self._function(*args, **kwargs)
        except SIGTERMException as exception:
            _shut_down_rank(trainer, exception, pl.trainer.call._interrupt.__wrapped__)
            raise
        except BaseException as exception:
            _shut_down_rank(trainer, exception, _call_checkpoint_callbacks)
            raise

    def wait_for_ranks(self, context: ProcessContext) -> None:
        """Returns when all ranks have exited, or when one has failed and the others may be killed.

        Raises:
            SIGTERMException: If the ranks have stopped because of a signal.

        """
        processes = context.processes
        with _forward_sigterm(processes):
            running = list(processes)
            while running and not any(process.exitcode for process in processes):
                running = _wait_for_exit(running, timeout=None)
            first_failures = {process.sentinel: index for index, process in enumerate(processes) if process.exitcode}
            if first_failures:  # `context.join` reports one error, and the later ones are usually consequences
                context.sentinels = first_failures
            min_deadline = time.monotonic() + _FAILURE_DETECTION_SECONDS
            while running and time.monotonic() < max(min_deadline, self._grace_deadline.value):
                running = _wait_for_exit(running, timeout=0.1)
        exit_codes = {process.exitcode for process in processes}
        if _SIGTERM_EXIT_CODE in exit_codes and exit_codes <= {_SIGTERM_EXIT_CODE, 0}:
            raise SIGTERMException


def _call_checkpoint_callbacks(trainer: "pl.Trainer", exception: BaseException) -> None:
    trainer.state.status = TrainerStatus.INTERRUPTED
    for callback in trainer.checkpoint_callbacks:
        callback.on_exception(trainer, trainer.lightning_module, exception)


def _wait_for_exit(processes: list[BaseProcess], timeout: float | None) -> list[BaseProcess]:
    """Waits until one of ``processes`` exits, for at most ``timeout`` seconds. Returns those that still run."""
    multiprocessing.connection.wait([process.sentinel for process in processes], timeout)
    return [process for process in processes if process.is_alive()]


@contextmanager
def _forward_sigterm(processes: Sequence[BaseProcess]) -> Iterator[None]:
    """Passes ``SIGTERM`` on to ``processes``, and to the program's own handler. By default it would kill the parent."""
    previous_handler = signal.getsignal(signal.SIGTERM)
    if previous_handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_sigterm(signum: int, frame: Any) -> None:
        for process in processes:
            process.terminate()
        if callable(previous_handler):
            previous_handler(signum, frame)

    signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
