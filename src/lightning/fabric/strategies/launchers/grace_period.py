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
"""Keeps a launcher from killing a process that is writing a checkpoint."""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SAVE_TIMEOUT_SECONDS = 600  # a save that waits for a dead rank must not keep the job alive forever
_EXIT_TIMEOUT_SECONDS = 20


class _GracePeriod:
    """The time during which a launcher must not kill this process.

    Attributes:
        deadline: The end of the grace period, on the clock of ``time.monotonic``. A launcher in another process
            replaces it with a value in shared memory.

    """

    def __init__(self) -> None:
        self.deadline = ctypes.c_double(0.0)
        self._lock = threading.RLock()
        self._active_save_count = 0

    @contextmanager
    def extend(self) -> Iterator[None]:
        """Extends the grace period over a save, and over the exit that may follow it. Any thread may call this."""
        self._count_save(1)
        try:
            yield
        finally:
            self._count_save(-1)

    def _count_save(self, increment: int) -> None:
        with self._lock:
            self._active_save_count += increment
            timeout = _SAVE_TIMEOUT_SECONDS if self._active_save_count else _EXIT_TIMEOUT_SECONDS
            self.deadline.value = time.monotonic() + timeout

    def wait(self, min_seconds: float) -> None:
        """Sleeps for ``min_seconds``, in which a rank can detect another's failure, and then until the deadline."""
        time.sleep(min_seconds)
        while time.monotonic() < self.deadline.value:
            time.sleep(0.1)


# One per process, because a launcher kills the process, whichever `Trainer`, plugin or thread is saving in it.
_GRACE_PERIOD = _GracePeriod()
