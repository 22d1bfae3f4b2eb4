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
"""Finds out which samples a ``DataLoader`` worker was reading when it died."""

import ctypes
import marshal
import multiprocessing.connection
import operator
import signal
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from lightning.fabric.invalid_loss.data_errors import _format_indices, _normalize_index, _SampleIndex
from lightning.fabric.invalid_loss.dataloader_internals import _get_active_workers

_WORKER_DIED_REASON = "worker_died"
_ALL_POSITIONS = -1
_DATA_BYTES = 2**16  # per worker, enough for about 13,000 integer indices
_WORKER_EXIT_TIMEOUT_SECONDS = 2.0


class _WorkerRecord(ctypes.Structure):
    """One worker's shared memory: a marshalled list of indices, and the position in it of the current sample."""

    _fields_ = [("position", ctypes.c_int32), ("data", ctypes.c_char * _DATA_BYTES)]


class _SharedIndices:
    """The indices that each of ``worker_count`` workers is reading, in shared memory that outlives the workers."""

    def __init__(self, worker_count: int) -> None:
        shape = (worker_count, ctypes.sizeof(_WorkerRecord))
        self._memory = torch.zeros(shape, dtype=torch.uint8, device="cpu").share_memory_()
        self._local_record: _WorkerRecord | None = None

    def write(self, indices: Sequence[Any]) -> _WorkerRecord:
        """Stores the current worker's ``indices``, or none if they do not fit.

        Returns:
            The worker's record. Setting its ``position`` selects one of the indices, which is cheaper than a write.

        """
        if self._local_record is None:
            worker_info: Any = get_worker_info()
            self._local_record = self._get_record(worker_info.id)
        try:
            data = marshal.dumps([*map(operator.index, indices)])
        except TypeError:
            data = marshal.dumps([*map(_normalize_index, indices)])
        if len(data) > _DATA_BYTES:
            data = marshal.dumps([])
        record = self._local_record
        record.position = _ALL_POSITIONS
        ctypes.memmove(ctypes.addressof(record) + _WorkerRecord.data.offset, data, len(data))
        return record

    def read(self, worker_id: int) -> list[_SampleIndex]:
        """Returns the indices that the worker ``worker_id`` has stored or selected last."""
        record = self._get_record(worker_id)
        try:
            indices = marshal.loads(bytes(record)[_WorkerRecord.data.offset :])  # noqa: S302
        except (EOFError, TypeError, ValueError):  # The worker died before or during a write.
            return []
        return indices if record.position == _ALL_POSITIONS else indices[record.position : record.position + 1]

    def _get_record(self, worker_id: int) -> _WorkerRecord:
        """Returns a view of one row. Writing through it is much faster than through a tensor."""
        return _WorkerRecord.from_address(self._memory[worker_id].data_ptr())


class _WorkerDeath(NamedTuple):
    """A worker that has died.

    Attributes:
        indices: The samples that it was reading. There are several for a bulk read or the ``collate_fn``.
        description: A sentence about the worker, its exit code and those samples.

    """

    indices: list[_SampleIndex]
    description: str


class _WorkerMonitor:
    """Inspects the workers of ``iterator``, which write to ``shared_indices``. It does not keep the iterator alive."""

    def __init__(self, iterator: Any, shared_indices: _SharedIndices) -> None:
        self.iterator_ref = weakref.ref(iterator)
        self._shared_indices = shared_indices

    def wait_for_exit_code(self, error: Exception) -> None:
        """Waits briefly for a worker to exit if the loader's ``error`` may come from a broken connection to it."""
        workers = _get_active_workers(self.iterator_ref())
        if not (workers and (isinstance(error, (OSError, EOFError)) or str(error).startswith("Pin memory thread"))):
            return
        sentinels = [worker.sentinel for worker in workers]
        with suppress(RuntimeError):  # Torch's `SIGCHLD` handler raises when a worker has exited.
            ready_sentinels = multiprocessing.connection.wait(sentinels, _WORKER_EXIT_TIMEOUT_SECONDS)
            for worker in workers:
                if worker.sentinel in ready_sentinels:
                    worker.join(_WORKER_EXIT_TIMEOUT_SECONDS)

    def annotate_error(self, error: BaseException, loader_name: str) -> list[_WorkerDeath]:
        """Appends a description of each dead worker to the message of ``error``, and returns those workers.

        A worker that ``SIGTERM`` has ended is ignored, because that signal comes from a scheduler or a user.

        """
        deaths = []
        for worker_id, worker in enumerate(_get_active_workers(self.iterator_ref())):
            exit_code = worker.exitcode
            if exit_code is None or exit_code == -signal.SIGTERM:
                continue
            indices = self._shared_indices.read(worker_id)
            description = f"Worker {worker_id} of {loader_name} {_describe_death(exit_code, indices)}"
            _append_to_message(error, description)
            deaths.append(_WorkerDeath(indices, description))
        return deaths


def _describe_death(exit_code: int, indices: list[_SampleIndex]) -> str:
    """Returns the predicate of a sentence about a dead worker, followed by the remedy."""
    cause = f"exited with code {exit_code}"
    if exit_code < 0:
        cause = f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    if not indices:
        return f"{cause}, outside the dataset and the `collate_fn` or in a batch with too many indices to record."
    activity = "reading" if len(indices) == 1 else "reading or collating"
    remedy = "Load that data by itself to reproduce the crash, and repair or remove it."
    if exit_code < 0 and exit_code == -signal.SIGKILL:  # Windows has neither.
        remedy = "That usually means that memory ran out. Check the size of that data, and the machine's memory."
    return f"{cause} while {activity} {_format_indices(indices)}. {remedy}"


def _append_to_message(error: BaseException, text: str) -> None:
    """Extends the message of ``error`` in place, because Python 3.10 has no ``add_note``."""
    if text in str(error):
        return
    if isinstance(error, OSError) and error.strerror is not None:
        error.strerror = f"{error.strerror}. {text}"
    else:
        message = str(error).rstrip(". ")
        error.args = (f"{message}. {text}" if message else text,)


class _AnnotatingSigchldHandler:
    """Wraps torch's ``SIGCHLD`` handler, which raises for a dead worker anywhere in the program's own loop.

    Attributes:
        loader_names: The name of the loader of each monitor that annotates those errors.

    """

    def __init__(self, previous_handler: Callable[[int, FrameType | None], Any]) -> None:
        self._previous_handler = previous_handler
        self.loader_names: weakref.WeakKeyDictionary[_WorkerMonitor, str] = weakref.WeakKeyDictionary()

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        try:
            self._previous_handler(signum, frame)
        except RuntimeError as error:
            for monitor, loader_name in list(self.loader_names.items()):
                monitor.annotate_error(error, loader_name)
            raise

    @classmethod
    def register(cls, monitor: _WorkerMonitor, loader_name: str) -> None:
        """Adds ``monitor`` to the current handler, after wrapping that if needed. Like torch's, it stays installed."""
        if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
            return
        handler = signal.getsignal(signal.SIGCHLD)
        if not callable(handler):
            return
        if not isinstance(handler, cls):
            handler = cls(handler)
            signal.signal(signal.SIGCHLD, handler)
        handler.loader_names[monitor] = loader_name
