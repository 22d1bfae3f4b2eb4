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
"""Flags and barriers with a timeout, for ranks that may be anywhere in their loops or may have exited."""

import time

import torch

from lightning.fabric.utilities.store_internals import _get_default_store

_POLL_INTERVAL_SECONDS = 0.02


class _StoreChannel:
    """Communicates through the default process group's store, so that no call can be matched with a collective.

    The store raises ``RuntimeError`` once the rank that hosts it has exited. Every method treats that as a timeout.

    Args:
        run_id: Equal on all ranks, and unique to this run. The store outlives a run, and under torchrun the ranks too.

    """

    def __init__(self, run_id: str) -> None:
        self._prefix = f"lightning/{run_id}/"

    def set_flag(self, name: str) -> None:
        """Sets a flag for all ranks."""
        self._add(name, 1)

    def has_flag(self, name: str) -> bool:
        """Returns whether any rank has set the flag."""
        return bool(self._add(name, 0))

    def wait_for_flag(self, name: str, timeout: float) -> bool:
        """Returns whether any rank sets the flag within ``timeout`` seconds."""
        return self._wait_for_count(name, 1, timeout)

    def try_barrier(self, name: str, timeout: float) -> bool:
        """Returns whether all ranks arrive before one of them has waited for ``timeout`` seconds.

        All callers get the same result. Each rank may call this once per ``name``.

        """
        if self._add(name, 1) is None:
            return False
        is_complete = self._wait_for_count(name, torch.distributed.get_world_size(), timeout)
        # The first rank that finishes waiting decides for all, so that a late rank cannot pass alone.
        result = _get_default_store().compare_set(
            f"{self._prefix}{name}/result", "", "complete" if is_complete else "late"
        )
        return result == b"complete"

    def _wait_for_count(self, name: str, expected_count: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while (count := self._add(name, 0)) is not None:
            if count >= expected_count:
                return True
            if time.monotonic() >= deadline:
                break
            time.sleep(_get_poll_interval())
        return False

    def _add(self, name: str, amount: int) -> int | None:
        """Adds ``amount`` to a counter. Returns the sum, or ``None`` if the store is unreachable."""
        if not torch.distributed.is_initialized():
            return None
        try:
            return _get_default_store().add(self._prefix + name, amount)
        except RuntimeError:
            return None


def _get_poll_interval() -> float:
    """Returns the seconds between a rank's requests that keep all ranks together below 2,000 requests per second."""
    return max(_POLL_INTERVAL_SECONDS, torch.distributed.get_world_size() / 2000)
