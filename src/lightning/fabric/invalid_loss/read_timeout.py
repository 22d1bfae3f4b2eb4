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
"""Interrupts a call of the dataset that takes longer than ``read_timeout``."""

import logging
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from lightning.fabric.invalid_loss.data_errors import _format_indices
from lightning.fabric.utilities.exceptions import MisconfigurationException

log = logging.getLogger(__name__)

# A call's deadline, and the indices that it reads. The identity of the tuple identifies the call.
_Read = tuple[float, Sequence[Any]]


class _ReadInterrupt(BaseException):
    """Raised inside a blocked read. It is no ``Exception``, because a client's retry loop would catch that."""


class _ReadWatchdog:
    """Enforces a timeout on calls in the main thread.

    A call only stores its deadline. A background thread sends ``SIGURG`` to the main thread when that has passed, and
    again after each further ``timeout``. This needs no system call per sample, and leaves ``SIGALRM`` and its timer to
    the program. The default action for ``SIGURG`` is to ignore it, so a late signal is harmless.

    Args:
        timeout: The policy's ``read_timeout``, in seconds.

    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._thread: threading.Thread | None = None
        self._previous_handler: Any = None
        self._current_read: _Read | None = None
        self._overdue_read: _Read | None = None
        self._last_warning: str | None = None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Installs the signal handler inside this context, which must enclose each :meth:`call`.

        Raises:
            MisconfigurationException: If the handler cannot be installed.

        """
        _check_read_timeout_support()
        if self._thread is None or not self._thread.is_alive():  # A forked process has no copy of the thread.
            self._start_thread()
        self._previous_handler = signal.signal(signal.SIGURG, self._handle_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGURG, self._previous_handler)

    def call(
        self, read_fn: Callable[[Any], Any], request: Any, indices: Sequence[Any], extra_seconds: float = 0.0
    ) -> Any:
        """Returns ``read_fn(request)``, which reads the samples at ``indices``.

        Raises:
            TimeoutError: If the call takes longer than the timeout plus ``extra_seconds``.

        """
        try:
            try:
                self._current_read = (time.monotonic() + self._timeout + extra_seconds, indices)
                return read_fn(request)
            finally:
                self._current_read = None
        except _ReadInterrupt as interrupt:
            self._current_read = None  # The interrupt may have been raised in the `finally` clause.
            cause = f"exceeded `read_timeout={self._timeout}` in {interrupt}"
        self._warn_once(f"Reading {_format_indices(indices)} {cause}, and was interrupted.")
        raise TimeoutError(f"the read {cause}")

    def _handle_signal(self, signum: int, frame: FrameType | None) -> None:
        if self._current_read is not None and self._current_read is self._overdue_read:
            raise _ReadInterrupt("the dataset" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}")
        if callable(self._previous_handler):
            self._previous_handler(signum, frame)

    def _start_thread(self) -> None:
        """Starts the background thread, which exits when this object is freed."""
        stop_event = threading.Event()
        weakref.finalize(self, stop_event.set)
        self._thread = threading.Thread(
            target=_run_watchdog, args=(weakref.ref(self), stop_event), name="read_timeout", daemon=True
        )
        self._thread.start()

    def interrupt_if_overdue(self) -> float:
        """Signals the main thread if its call has passed the deadline. Returns the seconds until the next check."""
        read = self._current_read
        if read is None:
            return self._timeout
        deadline, indices = read
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds > 0:
            return min(remaining_seconds, self._timeout)
        if read is self._overdue_read:
            self._warn_once(
                f"Reading {_format_indices(indices)} has exceeded `read_timeout={self._timeout}`, and has not stopped"
                " after an interrupt. It is blocked in native code or catches `BaseException`. Set a timeout in the"
                " library that does the reading."
            )
        self._overdue_read = read
        main_thread_id = threading.main_thread().ident
        assert main_thread_id is not None
        signal.pthread_kill(main_thread_id, signal.SIGURG)
        return self._timeout

    def _warn_once(self, message: str) -> None:
        """Logs ``message`` unless it repeats the previous one, as it does for each retry of a sample."""
        if message != self._last_warning:
            self._last_warning = message
            log.warning(message)


def _run_watchdog(watchdog_ref: "weakref.ref[_ReadWatchdog]", stop_event: threading.Event) -> None:
    """The background thread's loop. It holds no reference to the watchdog while it waits."""
    delay_seconds = 0.0
    while not stop_event.wait(min(delay_seconds, threading.TIMEOUT_MAX)):
        watchdog = watchdog_ref()
        if watchdog is None:
            return
        delay_seconds = watchdog.interrupt_if_overdue()
        del watchdog


def _check_read_timeout_support() -> None:
    """Raises ``MisconfigurationException`` unless a signal can interrupt a read in the current thread."""
    thread = threading.current_thread()
    if thread is not threading.main_thread():
        raise MisconfigurationException(
            f"`read_timeout` cannot interrupt a read in the thread {thread.name!r}, because Python handles signals only"
            " in the main thread. Give the `DataLoader` `num_workers` of at least 1, or set `read_timeout=None`."
        )
    if signal.getsignal(signal.SIGURG) is None:
        raise MisconfigurationException(
            "`read_timeout` needs `SIGURG`, but native code has installed a handler for it that Python cannot"
            " restore. Set `read_timeout=None`, and a timeout in the library that does the reading."
        )
