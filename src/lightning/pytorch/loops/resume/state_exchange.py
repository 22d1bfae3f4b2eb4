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
"""Sends each rank's resume state to rank 0 through the process group's store.

A collective would block rank 0, and with it the checkpoint, whenever another rank does not take part in a save.

"""

import io
import logging
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from lightning.fabric.utilities.store_internals import _get_default_store

log = logging.getLogger(__name__)

_MAX_TIMEOUT = timedelta(seconds=10)
_RECEIVE_INTERVAL_SECONDS = 0.002
_CHUNK_SIZE = 4 * 2**20  # `TCPStore` rejects values over 8 MiB


class _StateExchange:
    """The store holds at most one state of each rank: the receiver or the sender's next call deletes it."""

    def __init__(self) -> None:
        self._sent_keys: list[str] = []

    def gather_states(self, state: dict[str, Any], save_id: str, group_timeout: timedelta | None) -> list[Any]:
        """Returns the state of each rank on rank 0, and only the local one on the other ranks, which do not wait.

        Args:
            state: The state of this rank.
            save_id: Identifies the position of the run. A state that was sent with another value is never received.
            group_timeout: The timeout of the process group. The other ranks may be waiting in a barrier meanwhile.

        Returns:
            A list with ``None`` for each rank whose state has not arrived.

        """
        rank = torch.distributed.get_rank()
        states: list[Any] = [None] * torch.distributed.get_world_size()
        states[rank] = state
        key_prefix = f"lightning/resume/{save_id}"
        try:
            if rank == 0:
                timeout = _MAX_TIMEOUT if group_timeout is None else min(_MAX_TIMEOUT, group_timeout / 3)
                _receive_states(key_prefix, states, timeout.total_seconds())
            else:
                self._send_state(f"{key_prefix}/{rank}", state)
        except torch.distributed.DistError as error:
            log.warning(f"The ranks' resume states could not be exchanged, so this checkpoint lacks some: {error}")
        return states

    def _send_state(self, key: str, state: dict[str, Any]) -> None:
        store = _get_default_store()
        buffer = io.BytesIO()
        # Not `torch.save`: a program can replace that name, to observe or suppress the writes of checkpoints.
        torch.serialization.save(state, buffer)
        payload = buffer.getvalue()
        chunks = [payload[start : start + _CHUNK_SIZE] for start in range(0, len(payload), _CHUNK_SIZE)]
        keys = _get_state_keys(key, len(chunks))
        for stale_key in self._sent_keys:
            if stale_key not in keys:  # rank 0 may be reading the others, which are overwritten instead
                store.delete_key(stale_key)
        self._sent_keys = keys
        for chunk_key, value in zip(keys, [*chunks, str(len(chunks))]):
            store.set(chunk_key, value)


def _receive_states(key_prefix: str, states: list[Any], timeout_seconds: float) -> None:
    """Fills ``states`` until it is complete, or no state has arrived for ``timeout_seconds``."""
    store = _get_default_store()
    missing_ranks = list(range(1, len(states)))
    deadline = time.monotonic() + timeout_seconds
    while True:
        arrived_ranks = {rank for rank in missing_ranks if store.check([f"{key_prefix}/{rank}"])}
        for rank in arrived_ranks:
            states[rank] = _take_state(f"{key_prefix}/{rank}")
            deadline = time.monotonic() + timeout_seconds
        missing_ranks = [rank for rank in missing_ranks if rank not in arrived_ranks]
        if not missing_ranks or time.monotonic() > deadline:
            return
        time.sleep(_RECEIVE_INTERVAL_SECONDS)


def _take_state(key: str) -> dict[str, Any] | None:
    """Returns the state under ``key`` and deletes it, or returns ``None`` if it was being overwritten."""
    store = _get_default_store()
    keys = _get_state_keys(key, int(store.get(key)))
    if not store.check(keys):
        return None
    payload = b"".join(store.get(chunk_key) for chunk_key in keys[:-1])
    for used_key in keys:
        store.delete_key(used_key)
    with suppress(RuntimeError):  # the chunks belong to two saves at the same position
        return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=False)
    return None


def _get_state_keys(key: str, chunk_count: int) -> list[str]:
    """Returns the keys of the chunks, followed by ``key``, which holds their number and is written last."""
    return [*(f"{key}/{index}" for index in range(chunk_count)), key]
