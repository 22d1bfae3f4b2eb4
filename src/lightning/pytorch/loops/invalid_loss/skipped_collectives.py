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
"""Raises an error instead of hanging when a rank returns from its step before a collective that the others make."""

import itertools
from datetime import timedelta

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.rank_group import DistributedRankGroup
from lightning.fabric.utilities.store_internals import _get_default_store

_TIMEOUT = timedelta(seconds=10)
# Keeps the store keys of successive distributed fits apart.
_fit_indices = itertools.count()


class _SkippedCollectiveCheck:
    """Counts each step's collectives by process group, and raises on a rank that skips some which the others make.

    The other members of a group may be inside the collective by then. So the ranks synchronize through the store,
    whose operations cannot be matched with that collective.

    """

    def __init__(self, trainer: "pl.Trainer", guard: _InvalidLossGuard) -> None:
        self._trainer = trainer
        self._guard = guard
        self._ranks = guard.ranks
        self._fit_index = next(_fit_indices) if isinstance(guard.ranks, DistributedRankGroup) else 0
        # These three are keyed by the name and the size of the process group.
        self._counts_at_start: dict[tuple[str, int], int] = {}
        self._step_counts: dict[tuple[str, int], int] = {}
        self._expected_counts: dict[tuple[str, int], int] = {}  # The minimum over the steps that ran to their end.
        self._is_skip_confirmed = False

    def start_step(self) -> None:
        """Starts to count the collectives of a step."""
        self._counts_at_start = self._ranks.count_collectives_by_group()
        self._step_counts = dict.fromkeys(self._counts_at_start, 0)
        self._is_skip_confirmed = False

    def end_step(self) -> None:
        """Stores the number of collectives since :meth:`start_step`."""
        counts = self._ranks.count_collectives_by_group()
        self._step_counts = {group: count - self._counts_at_start.get(group, 0) for group, count in counts.items()}

    def expect_more_collectives(self, count: int) -> None:
        """Raises the expected number of collectives on the default group by ``count``, until a step makes fewer."""
        if self._expected_counts:
            default_group = next(iter(self._expected_counts))
            self._expected_counts[default_group] += count

    def record_complete_step(self) -> None:
        """Lowers the expected counts to those of a step that has run to its end."""
        for group, count in self._step_counts.items():
            if count < self._expected_counts.setdefault(group, count):
                self._expected_counts[group] = count
                # Release a rank that waits under this key: it has skipped no collective after all.
                _get_default_store().set(self._format_group_key(group), "")

    def check_all_ranks_skipped(self, error_message: str | None = None) -> None:
        """Checks that a rank without a graph leaves no other rank waiting in a collective.

        Args:
            error_message: The message for a model that needs a graph on every rank, in place of the guard's.

        Raises:
            InvalidLossError: If this rank has skipped a collective, and the others have not within the timeout.

        """
        if self._is_skip_confirmed:
            return
        if self._guard.get_gates()[0].needs_graph():
            self._check_all_ranks_lack_graph(error_message)
        else:
            self._check_skipped_collectives()
        self._is_skip_confirmed = True

    def _check_all_ranks_lack_graph(self, error_message: str | None) -> None:
        """Raises unless no rank has a graph, for a model whose forward or backward pass makes collectives."""
        gate = self._guard.get_gates()[0]
        world_size = self._ranks.world_size
        if isinstance(self._ranks, DistributedRankGroup) and (error_message or gate._supports_empty_backward):
            global_count = sum(count for (_, size), count in self._step_counts.items() if size == world_size)
            if _wait_for_ranks({self._format_key(f"graph/{global_count}"): world_size}):
                return
        if error_message is not None:
            raise self._guard.report_error(error_message)
        self._guard.check_graph_not_needed()

    def _check_skipped_collectives(self) -> None:
        """Raises if this rank has made fewer collectives than expected in a group, and its other members have not."""
        groups = [group for group, count in self._step_counts.items() if count < self._expected_counts.get(group, 0)]
        if groups and not _wait_for_ranks({self._format_group_key(group): group[1] for group in groups}):
            actual_count = sum(self._step_counts[group] for group in groups)
            expected_count = sum(self._expected_counts[group] for group in groups)
            raise self._guard.report_error(
                f"rank {self._ranks.rank} returned no loss from `training_step` after {actual_count} collectives, but a"
                f" complete step makes {expected_count}, such as an `all_gather` in the loss. The other ranks did not"
                f" return early within {_TIMEOUT.seconds} seconds, so they are blocked in a collective that this rank"
                " skipped. Make every collective on every rank: set `invalid_loss_strategy`, run the complete step on"
                " placeholder data, and return a `loss_weight` of 0."
            )

    def _format_group_key(self, group: tuple[str, int]) -> str:
        """Returns a store key that the members of ``group`` share if they have left this step at the same point."""
        return self._format_key(f"collectives/{group[0]}/{self._step_counts[group]}")

    def _format_key(self, suffix: str) -> str:
        return f"invalid_loss/{self._fit_index}/{self._trainer.fit_loop.total_batch_idx}/{suffix}"


def _wait_for_ranks(rank_counts: dict[str, int]) -> bool:
    """Enters a store barrier for each key, and returns whether ``rank_counts[key]`` ranks did within the timeout."""
    store = _get_default_store()
    for key, rank_count in rank_counts.items():
        if store.add(f"{key}/count", 1) % rank_count == 0:
            store.set(key, "")
    try:
        store.wait(list(rank_counts), _TIMEOUT)
    except RuntimeError:
        return False
    return True
