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
"""The event for one invalid batch, the statistics of a run, and their checkpoint format."""

from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, astuple, dataclass, field, fields
from typing import Any

from lightning.fabric.invalid_loss.exceptions import InvalidLossError

__all__ = ["InvalidLossError", "InvalidLossEvent", "InvalidLossStats"]


@dataclass(frozen=True)
class InvalidLossEvent:
    """The argument of ``on_invalid_loss``, which describes an invalid loss or gradient. It is equal on all ranks.

    Attributes:
        reasons: Maps each rank without a usable loss to its reason, such as ``"none"``, ``"nan"`` or ``"inf"``.
        nonfinite_gradient: Whether the gradient of the valid losses held NaN or infinity.
        exceptions: Maps each rank whose reason is ``"exception"`` to that exception's type and message.
        gradient_spike: Whether the gradient norm exceeded the threshold that ``spike_sigma`` sets.

    """

    reasons: dict[int, str]
    nonfinite_gradient: bool = False
    exceptions: dict[int, str] = field(default_factory=dict)
    gradient_spike: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state)  # type: ignore[misc]  # An older pickle lacks the fields that were added since.


@dataclass(eq=False, repr=False)
class InvalidLossStats:
    """The counts of invalid microbatches and their effects since the start of the run. They are equal on all ranks.

    ``==`` and ``repr`` cover all counts. The first three are the dataclass's fields, which ``astuple`` returns.

    Attributes:
        invalid_batches: The training microbatches without a usable loss, summed over ranks.
        skipped_updates: The optimizer steps that were skipped.
        reweighted_updates: The optimizer steps that were applied despite an invalid microbatch.
        by_reason: The number of invalid microbatches for each reason.
        by_rank: The number of invalid microbatches for each data-parallel rank.
        invalid_evaluation_batches: The validation and test microbatches that were fully or partly excluded, summed
            over ranks.
        broken_streams: The streams that a caught exception has ended, in training and evaluation, summed over ranks.
        lost_batches: The batches that those streams never yielded. Only loaders with a length are counted.
        dropped_samples: How often a sample could not be read, and was dropped or replaced, summed over ranks.
        rollbacks: How often ``DivergenceRollback`` has restored a snapshot.

    """

    invalid_batches: int = 0
    skipped_updates: int = 0
    reweighted_updates: int = 0

    def __post_init__(self) -> None:
        self.by_reason: Counter[str] = Counter()
        self.by_rank: Counter[int] = Counter()
        self.invalid_evaluation_batches = 0
        self.broken_streams = 0
        self.lost_batches = 0
        self.dropped_samples = 0
        self.rollbacks = 0

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, InvalidLossStats) else NotImplemented

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}={count!r}" for name, count in vars(self).items())
        return f"{type(self).__name__}({counts})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__()  # type: ignore[misc]  # An older pickle lacks the counts that were added since.
        vars(self).update(state)


class _History:
    """The guard's state that outlives a run and is stored in checkpoints.

    Attributes:
        stats: The public counts.
        consecutive_skips: The number of consecutive skipped steps, by the index of the optimizer.
        persistent_state: The state of the hooks, as built-in types. Checkpoints store it under ``"memory"``.
        has_ended_unhealthy: Whether the last run ended with a dead or suspect model. This is not saved.

    """

    has_ended_unhealthy = False

    def __init__(self) -> None:
        self.stats = InvalidLossStats()
        self.consecutive_skips: dict[int, int] = {}
        self.persistent_state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        """Returns the checkpoint entries as built-in types. An entry whose values are all zero or empty is omitted."""
        stats = self.stats
        state = {}
        if any(astuple(stats)):
            state["invalid_loss"] = {**asdict(stats), "consecutive_skips": dict(self.consecutive_skips)}
        details = {
            "by_reason": dict(stats.by_reason),
            "by_rank": dict(stats.by_rank),
            "invalid_evaluation_batches": stats.invalid_evaluation_batches,
            "broken_streams": stats.broken_streams,
            "lost_batches": stats.lost_batches,
            "dropped_samples": stats.dropped_samples,
            "rollbacks": stats.rollbacks,
            "memory": {name: deepcopy(value) for name, value in self.persistent_state.items() if value},
        }
        if any(details.values()):
            state["invalid_loss_details"] = details
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the state by the entries in ``state_dict``. A missing entry counts as zero or empty."""
        counts = state_dict.get("invalid_loss", {})
        details = state_dict.get("invalid_loss_details", {})
        self.stats = InvalidLossStats(**{field.name: counts.get(field.name, 0) for field in fields(InvalidLossStats)})
        self.stats.by_reason.update(details.get("by_reason", {}))
        self.stats.by_rank.update(details.get("by_rank", {}))
        self.stats.invalid_evaluation_batches = details.get("invalid_evaluation_batches", 0)
        self.stats.broken_streams = details.get("broken_streams", 0)
        self.stats.lost_batches = details.get("lost_batches", 0)
        self.stats.dropped_samples = details.get("dropped_samples", 0)
        self.stats.rollbacks = details.get("rollbacks", 0)
        self.consecutive_skips.clear()  # In place, because a running guard references this dictionary.
        self.consecutive_skips.update(counts.get("consecutive_skips", {}))
        self.persistent_state = deepcopy(details.get("memory", {}))
        invalid_fractions = self.persistent_state.get("invalid_slots", {})
        for rank, fractions in invalid_fractions.items():
            if isinstance(fractions, str):  # An older checkpoint has one character per microbatch, "x" if invalid.
                invalid_fractions[rank] = [float(character == "x") for character in fractions]
