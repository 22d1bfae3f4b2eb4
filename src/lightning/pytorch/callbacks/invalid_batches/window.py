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
"""Buffers the batches of the current accumulation window, since a bad gradient is detected only at its end."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch.utilities.batch_tracking import _BatchLocation
from lightning.pytorch.utilities.nested_arrays import _copy_nested, _count_array_bytes

_MAX_LOCATION_COUNT = 1024  # in manual optimization, a window is unbounded if no optimizer steps


@dataclass
class _BufferedBatch:
    """A batch as ``training_step`` received it.

    Attributes:
        rng_state: The state of the global RNGs before the step. It has no entries if no hook ran for the batch.
        indices: The dataset indices of its samples, if they are known.
        batch: A copy of the batch, or ``None`` if there is none or it exceeds ``max_bytes``.
        byte_count: The size that counts towards ``max_bytes``.

    """

    batch_idx: int
    rng_state: dict[str, Any] = field(default_factory=lambda: {"rng_states": {}, "host_rng_states": {}})
    indices: list[int | str] | None = None
    batch: Any = None
    byte_count: int = 0

    def get_record_fields(self) -> dict[str, Any]:
        """Returns the keys that describe this batch in a record."""
        return {"batch_idx": self.batch_idx, "batch": self.batch, "indices": self.indices, **self.rng_state}


class _WindowBuffer:
    """The batches of one accumulation window that are not known to be invalid.

    Attributes:
        batches: Their copies, oldest first. It stays empty once ``max_records`` is reached.
        locations: Their locations, for the log of lost data.
        evicted_count: The number of batches that were removed from ``batches`` to stay within ``max_bytes``.

    """

    def __init__(self) -> None:
        self.batches: list[_BufferedBatch] = []
        self.locations: deque[_BatchLocation] = deque(maxlen=_MAX_LOCATION_COUNT)
        self.evicted_count = 0
        self._window_id: tuple[int, int] | None = None

    def clear(self) -> None:
        """Releases all batches and locations."""
        self.batches.clear()
        self.locations.clear()
        self.evicted_count = 0

    def enter_window(self, window_id: tuple[int, int]) -> None:
        """Clears the buffer if ``window_id`` differs from that of the previous call."""
        if window_id != self._window_id:
            self._window_id = window_id
            self.clear()

    def store_copy(self, batch: Any, max_bytes: int) -> None:
        """Copies ``batch`` into the newest entry, and evicts the oldest entries while the total exceeds ``max_bytes``.

        The copy is needed because the step may modify the batch in place.

        """
        newest = self.batches[-1]
        try:
            batch_bytes = _count_array_bytes(batch)
            newest.byte_count = batch_bytes + _count_array_bytes(newest.rng_state["rng_states"])
            while len(self.batches) > 1 and sum(entry.byte_count for entry in self.batches) > max_bytes:
                del self.batches[0]
                self.evicted_count += 1
            if batch_bytes <= max_bytes:
                newest.batch = _copy_nested(batch)
        except Exception:  # a class that cannot be copied must not end the run
            newest.batch = batch
