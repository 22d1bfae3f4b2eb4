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
"""The collectives that the guard and the gates use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

# The largest `numel * world_size` for which an all-reduce on gloo is replaced by an all-to-all.
_MAX_ALL_TO_ALL_NUMEL = 1024


class RankGroup:
    """All the processes of a run. This base class supports a single process.

    A strategy that does not communicate through :mod:`torch.distributed` overrides :meth:`all_gather_object`, and for
    speed :meth:`all_reduce`. These two and the arguments are public. The other members may change.

    Args:
        device: The device of the tensors in collectives.
        rank: The global rank of this process.
        world_size: The number of processes.

    Attributes:
        dp_rank: The data-parallel rank. Processes that work on the same microbatch share one.
        dp_world_size: The number of data-parallel ranks.
        is_replica_leader: Whether this process reports the microbatch of its data-parallel rank.

    """

    def __init__(self, device: torch.device, rank: int = 0, world_size: int = 1) -> None:
        self.device = device
        self.rank = rank
        self.world_size = world_size
        self.dp_rank = rank
        self.dp_world_size = world_size
        self.is_replica_leader = True

    def all_reduce(self, tensor: Tensor, maximum: bool = False) -> Callable[[], Any]:
        """Starts an in-place all-reduce of ``tensor``, which takes the sum, or the maximum if ``maximum`` is true.

        Returns:
            The function that waits for the result. It is called before the next call of this method.

        """
        if self.world_size > 1:
            gathered = torch.stack(self.all_gather_object(tensor.cpu()))
            tensor.copy_(gathered.amax(0) if maximum else gathered.sum(0))
        return lambda: None

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's ``value``, in rank order.

        Raises:
            NotImplementedError: If ``world_size`` is above 1 and the subclass does not override this method.

        """
        if self.world_size > 1:
            raise NotImplementedError(
                f"`{type(self).__name__}` has `world_size={self.world_size}`, but does not implement"
                " `all_gather_object`. Override that method, or use `DistributedRankGroup`."
            )
        return [value]

    def count_collectives(self) -> int | None:
        """Returns the number of collectives that this rank has started, or ``None`` if the backend has no counter."""
        return None

    def count_collectives_by_group(self) -> dict[tuple[str, int], int]:
        """Returns that number for each process group, keyed by its name and size. The default group comes first."""
        return {}

    @property
    def is_connected(self) -> bool:
        """Whether collectives are still possible."""
        return True


class DistributedRankGroup(RankGroup):
    """The ranks of the default process group of :mod:`torch.distributed`.

    Args:
        device: The device of the tensors in collectives.

    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.distributed.get_rank(), torch.distributed.get_world_size())
        self._is_gloo = torch.distributed.get_backend() == "gloo"
        self._all_to_all_buffers: tuple[Tensor, ...] | None = None
        # Keeps the latest work alive so that this thread frees it. Gloo's thread would have to wait for the GIL.
        self._work: Any = None

    @override
    def all_reduce(self, tensor: Tensor, maximum: bool = False) -> Callable[[], Any]:
        if maximum or not self._is_gloo or tensor.numel() * self.world_size > _MAX_ALL_TO_ALL_NUMEL:
            operation = torch.distributed.ReduceOp.MAX if maximum else torch.distributed.ReduceOp.SUM
            self._work = torch.distributed.all_reduce(tensor, op=operation, async_op=True)
            return self._work.wait

        # Latency dominates for a small tensor. Gloo's all-reduce traverses its ring twice, and this takes one hop.
        buffers = self._all_to_all_buffers
        if buffers is None or buffers[0].shape[1:] != tensor.shape or buffers[0].dtype != tensor.dtype:
            buffers = tensor.new_empty(2, self.world_size, *tensor.shape).unbind()
            self._all_to_all_buffers = buffers
        send_buffer, receive_buffer = buffers
        send_buffer.copy_(tensor)
        work = torch.distributed.all_to_all_single(receive_buffer, send_buffer, async_op=True)
        assert work is not None
        self._work = work

        def wait_for_sum() -> None:
            work.wait()
            torch.sum(receive_buffer, dim=0, out=tensor)

        return wait_for_sum

    @override
    def all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(values, value)
        return values

    @override
    def count_collectives(self) -> int | None:
        counts = self.count_collectives_by_group()
        return sum(counts.values()) if counts else None

    @override
    def count_collectives_by_group(self) -> dict[tuple[str, int], int]:
        try:
            groups = torch.distributed.distributed_c10d._world.pg_map
            return {(group.group_name, group.size()): group._get_sequence_number_for_group() for group in groups}
        except (AttributeError, RuntimeError):
            return {}

    @property
    @override
    def is_connected(self) -> bool:
        return torch.distributed.is_initialized()
