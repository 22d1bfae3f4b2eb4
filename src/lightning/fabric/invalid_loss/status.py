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
"""The status of a loss, from one microbatch on one rank to the result that all ranks share.

Each rank checks its own loss (:class:`_LossStatus`). The ranks sum a few numbers about it (:class:`_StatusReduction`),
and all-gather their full :class:`_RankStatus` only if the sums show something unusual. That gives the
:class:`_BatchResult`, whose counts add up to the :class:`_AccumulationWindow` that decides on the optimizer step.

"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning.fabric.invalid_loss.device_transfer import (
    _move_to_device,
    _Number,
    _stack_on_device,
    _start_collective_read,
    _start_host_read,
)
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.tensor_ops import _get_local_tensor

_REASON_DESCRIPTIONS = {
    "none": "there was no batch or no loss",
    "nan": "the loss was NaN",
    "inf": "the loss was infinite",
    "disconnected": "the loss was not computed from any parameter",
    "zero_weight": "`loss_weight` was 0",
    "bad_weight": "`loss_weight` was not a finite number of at least 0",
    "exception": "an exception was raised",
    "unreadable": "a loader could read none of its samples for the batch",
    "spike": "the loss was far above the recent ones",
    "nonfinite_gradient": "a gradient that was not finite although the losses were, or too large to be squared",
    "gradient_spike": "a gradient whose norm was far above the recent ones",
}
"""The reasons for which a microbatch or a gradient can be invalid, with their descriptions for messages.

Every reason needs an entry here, which also gives it an index in collectives. The tuples below are all the groups of
reasons that other modules test for.

"""

_NONFINITE_REASONS = ("nan", "inf")
"""The loss is NaN or infinite."""

_NO_CONTRIBUTION_REASONS = ("zero_weight", "disconnected")
"""The microbatch contributes no gradient by design, so it is no sign of damaged weights."""

_GRADIENT_REASONS = ("nonfinite_gradient", "gradient_spike")
"""The gradient of a whole accumulation window was rejected, and not one microbatch."""

_INCONCLUSIVE_REASONS = (*_GRADIENT_REASONS, "spike")
"""The cause may be the model, so even a batch of one sample does not show that this sample is bad."""

_UNRECORDED_REASONS = ("zero_weight", "unreadable")
"""There is no failure to replay, so ``InvalidBatchRecorder`` lists the batch without writing a record."""
_PADDED_REASON = "absent"
"""The reason of a rank that has nothing to train on. That is not an error, and skips no optimizer step."""

_MASKED_KEY = "masked"
"""The message key of a rank whose loss was non-finite although its gradient was finite, as with fully masked labels."""
_NONFINITE_INPUT_KEY = "nonfinite_input"
"""The message key of a rank whose loss was non-finite, and whose batch held NaN or infinity."""

_EMPTY_MAPPING: Mapping = MappingProxyType({})
_RankMessages = Sequence[Mapping[str, Any]]


class _StepOutput(NamedTuple):
    """What one rank's forward pass has produced for one batch.

    Attributes:
        loss: The loss, if there is one.
        has_graph: Whether backward may lead from the loss to a parameter.
        weight: The number of samples or tokens that the loss is a mean of. ``None`` counts as 1.
        reason: Why the microbatch is invalid whatever its loss is.
        spike_threshold: A loss above this is a spike.

    """

    loss: Tensor | None
    has_graph: bool = True
    weight: Any = None
    reason: str | None = None
    spike_threshold: float = math.inf


class _LossStatus:
    """Whether a microbatch is valid, and its weight.

    The status of a loss on an accelerator is computed there, so that backward can be queued behind the forward pass. A
    copy is sent to the host meanwhile, and only :attr:`reason` and :meth:`resolve` wait for it.

    Attributes:
        valid: Whether the microbatch is valid. A tensor until the host has read it.
        weight: The microbatch's weight, or 0 if it is invalid.
        loss: The loss as one number.
        has_weight: Whether the user has given a weight.

    """

    def __init__(self, step_output: _StepOutput) -> None:
        if step_output.reason is not None:
            step_output = _StepOutput(None, reason=step_output.reason)
        loss = step_output.loss
        # The reason that applies if the values of the loss and the weight give none.
        self._fallback_reason = step_output.reason
        if loss is None:
            self._fallback_reason = step_output.reason or "none"
        elif not step_output.has_graph:
            self._fallback_reason = "disconnected"
        self.valid: bool | Tensor
        self.has_weight = step_output.weight is not None
        self.weight = _convert_weight(step_output.weight) if self.has_weight else 1.0
        self.loss: _Number = 0.0 if loss is None else _reduce_to_scalar(loss)
        self._given_weight = self.weight
        self._read_host_copy: Callable[[], list[float]] | None = None
        if isinstance(self.loss, Tensor) and self._fallback_reason is None and _check_weight(self.weight) is None:
            self._check_on_device(self.loss, step_output.spike_threshold)
        else:
            value = float(self.loss)
            self._check_on_host(value, float(self.weight), value <= step_output.spike_threshold)

    @classmethod
    def from_reason(cls, reason: str | None) -> "_LossStatus":
        """Returns the status of a microbatch that is invalid for ``reason``, or valid if that is ``None``."""
        return cls(_StepOutput(None, reason=reason) if reason else _StepOutput(torch.zeros((), device="cpu")))

    @property
    def reason(self) -> str | None:
        """Why the microbatch is invalid, or ``None`` if it is valid. This can wait for the forward pass."""
        if self._read_host_copy is not None:
            loss, valid, *weight = self._read_host_copy()
            self._check_on_host(loss, weight[0] if weight else float(self._given_weight), bool(valid))
            self._read_host_copy = None
        return self._reason

    def resolve(self) -> bool:
        """Reads the status on the host, and returns whether the microbatch is valid."""
        return self.valid is True or self.reason is None

    def _check_on_device(self, loss: Tensor, spike_threshold: float) -> None:
        """Sets :attr:`valid` and :attr:`weight` to tensors, and starts their copy to the host."""
        valid = loss.abs() < math.inf
        if spike_threshold < math.inf:
            valid &= loss <= spike_threshold
        if isinstance(self.weight, Tensor):
            weight = _move_to_device(self.weight, loss.device).to(loss.dtype)
            valid &= (weight > 0) & (weight < math.inf)
            values = [loss, valid.to(loss.dtype), weight]
            self.weight = weight.where(valid, 0.0)
        else:
            flag = valid.to(loss.dtype)
            values = [loss, flag]
            self.weight = flag if self.weight == 1 else flag * self.weight
        self.valid = valid
        self._read_host_copy = _start_host_read(torch.stack(values))

    def _check_on_host(self, loss: float, weight: float, is_accepted: bool) -> None:
        """Determines the reason, and sets all attributes to Python numbers.

        Args:
            loss: The loss as one number.
            weight: The weight that the user has given.
            is_accepted: The result of the comparison with the spike threshold, or the device's result of all checks.
                The device compares in the precision of the loss and backward has used its result, so the host must
                not compare again. A rejection that ``loss`` and ``weight`` do not explain is therefore a spike.

        """
        reason = _check_weight(weight)
        if reason is None and not math.isfinite(loss):
            reason = "nan" if math.isnan(loss) else "inf"
        self._reason = reason or self._fallback_reason or (None if is_accepted else "spike")
        self.valid = self._reason is None
        self.loss = loss
        self.weight = weight if self.valid else 0.0


@dataclass
class Slot:
    """A microbatch, as a :class:`~lightning.fabric.invalid_loss.gates.GradientGate` sees it in a backward pass.

    Attributes:
        verdict: Whether the microbatch is valid, and its weight.
        loss: The loss with its graph, if there is one.
        excludes: Whether the gradient of an invalid microbatch must be excluded. If not, its window is discarded.
        may_fail: Whether a valid microbatch may still turn out to be invalid during backward.
        accumulates: Whether the loop knows that another backward pass comes before the optimizer step.
        runs_as_it_is: Whether backward starts from the unchanged loss, and keeps its gradient even if that is invalid.
        has_share: Whether the gradient must stay because it holds this rank's share of another rank's valid loss.

    """

    verdict: _LossStatus
    loss: Tensor | None
    excludes: bool = True
    may_fail: bool = False
    accumulates: bool = False
    runs_as_it_is: bool = False
    has_share: bool = False

    @property
    def known_valid(self) -> bool | None:
        """Whether the microbatch is valid, or ``None`` if the answer would make the host wait for the device."""
        return None if isinstance(self.verdict.valid, Tensor) else self.verdict.valid

    @property
    def may_drop(self) -> bool:
        """Whether :meth:`must_drop` can be true. This never waits."""
        valid = self.verdict.valid
        return not self.runs_as_it_is and (self.excludes if isinstance(valid, Tensor) else not valid)

    def is_valid(self) -> bool:
        """Returns whether the microbatch is valid. Before backward, this would wait for the forward pass."""
        return self.verdict.resolve()

    def must_drop(self) -> bool:
        """Returns whether a gradient that arrives at a parameter must be excluded. Call it inside backward."""
        return self.may_drop and not self.is_valid() and not self.has_share

    def _invalidate(self, reason: str) -> None:
        """Makes the microbatch invalid for a ``reason`` that the check of its loss could not show."""
        self.verdict = _LossStatus.from_reason(reason)


class _AccumulationWindow(NamedTuple):
    """The counts of the microbatches that have gone into one optimizer step so far.

    Attributes:
        microbatch_count: The number of all microbatches.
        invalid_count: The number of invalid ones.
        weight: The sum of the weights of the valid ones.
        padded_count: The number of those that are neither, because a rank had no batch left.
        has_partial_gradients: Whether the gradient holds a part of a backward pass that must not be applied.

    """

    microbatch_count: int = 0
    invalid_count: int = 0
    weight: float = 0.0
    padded_count: int = 0
    has_partial_gradients: bool = False

    @property
    def valid_count(self) -> int:
        """The number of valid microbatches."""
        return self.microbatch_count - self.invalid_count - self.padded_count

    @property
    def is_all_padded(self) -> bool:
        """Whether there is nothing to apply although nothing was invalid."""
        return 0 < self.microbatch_count == self.padded_count

    def merge(self, other: "_AccumulationWindow") -> "_AccumulationWindow":
        """Returns a window with the microbatches of this one and of ``other``."""
        return _AccumulationWindow(
            self.microbatch_count + other.microbatch_count,
            self.invalid_count + other.invalid_count,
            self.weight + other.weight,
            self.padded_count + other.padded_count,
            self.has_partial_gradients or other.has_partial_gradients,
        )

    def should_apply(self, strategy: str) -> bool:
        """Returns whether ``strategy`` applies the optimizer step for these microbatches."""
        if self.has_partial_gradients or (self.microbatch_count and not self.valid_count):
            return False
        return not self.invalid_count or strategy == "never_skip"

    def get_gradient_scale(self) -> float:
        """Returns the factor from the mean of ``gradient * weight`` to the weighted mean of the valid gradients.

        The loop divides each loss by the accumulation and the strategy averages over the ranks, so backward leaves
        that mean over all microbatches, to which an invalid one adds zero. With two ranks, two batches per window and
        one invalid microbatch, that is ``(g1 + g2 + g3) / 4``, and the factor is ``4 / 3``.

        """
        return self.microbatch_count / self.weight if self.weight else 1.0


class _GradientScales(NamedTuple):
    """The factors that gradients carry, relative to the mean of ``gradient * weight`` over their microbatches.

    During backward, both are the reciprocal of the guard's weight normalizer. At the end of the accumulation window,
    the gradients are multiplied by the ratio of the exact factors to those.

    Attributes:
        reduced: The factor of the gradients that the strategy averages over the ranks.
        unreduced: The factor of the gradients that stay local, for which only this rank's microbatches count.

    """

    reduced: float
    unreduced: float


@dataclass
class _GradientAccumulation:
    """What has gone into some gradients since they were last cleared.

    Attributes:
        global_window: The microbatches of all ranks.
        local_window: This rank's microbatches, which count for the parameters that are not reduced.
        scales: The current factors of the gradients, or ``None`` while there are no gradients.

    """

    global_window: _AccumulationWindow = _AccumulationWindow()
    local_window: _AccumulationWindow = _AccumulationWindow()
    scales: _GradientScales | None = None

    def add(self, global_window: _AccumulationWindow, local_window: _AccumulationWindow) -> None:
        """Counts the microbatches of one more backward pass."""
        self.global_window = self.global_window.merge(global_window)
        self.local_window = self.local_window.merge(local_window)

    def get_exact_scales(self) -> _GradientScales:
        """Returns the :attr:`scales` with which the gradients are the weighted mean of the valid microbatches."""
        return _GradientScales(self.global_window.get_gradient_scale(), self.local_window.get_gradient_scale())


class _StatusVector(NamedTuple):
    """One rank's input to the status all-reduce, or the sum over all ranks.

    Attributes:
        valid: Whether the microbatch is valid.
        weight: Its weight.
        undecided: Whether it looks valid, but backward can still invalidate it.
        has_messages: Whether the rank has messages for the others.
        unreduced: Whether the rank trains parameters whose gradients are not averaged.
        skip_parity: The number of its skipped steps modulo 2, which reveals a rank that has decided differently.

    """

    valid: _Number
    weight: _Number
    undecided: _Number = 0
    has_messages: _Number = 0
    unreduced: _Number = 0
    skip_parity: _Number = 0


class _StatusReduction:
    """A pending status all-reduce. All ranks start them in the same order, but each may wait at a different point.

    Args:
        ranks: The processes of the run.
        vector: This rank's input.
        messages: This rank's messages at the start, which are all-gathered later if any rank has some.

    """

    def __init__(self, ranks: RankGroup, vector: _StatusVector, messages: Mapping[str, Any]) -> None:
        self.messages = messages
        self._totals: Any = vector
        self._read_totals: Callable[[], list[float]] | None = None
        if ranks.world_size > 1:
            tensor = _stack_on_device(vector, ranks.device)
            self._read_totals = _start_collective_read(ranks.all_reduce(tensor), tensor)

    def wait(self) -> Any:
        """Returns the sum of all ranks' vectors, as a :class:`_StatusVector` of Python numbers."""
        if self._read_totals is not None:
            self._totals = _StatusVector(*self._read_totals())
            self._read_totals = None
        return self._totals


class _RankStatus(NamedTuple):
    """The full status of one rank's microbatch, which is all-gathered only if the all-reduce does not suffice.

    Attributes:
        dp_rank: The data-parallel rank.
        reason: Why the microbatch is invalid, if it is.
        weight: Its weight, or 0 if it is invalid.
        loss: Its loss.
        detail: More about the reason, such as the text of an exception.
        has_partial_gradients: Whether it has left gradients that must not be applied.
        messages: What the rank's hooks have to tell the other ranks.

    """

    dp_rank: int
    reason: str | None = None
    weight: float = 0.0
    loss: float = 0.0
    detail: str | None = None
    has_partial_gradients: bool = False
    messages: Mapping[str, Any] = {}


class _BatchResult(NamedTuple):
    """The status of a batch on all ranks. The fields up to ``messages`` are the same on every rank.

    Attributes:
        global_window: The microbatches of all ranks.
        reasons: The reason of each invalid microbatch, by data-parallel rank.
        details: More about those reasons, where there is more.
        padded_ranks: The data-parallel ranks that had no batch left.
        messages: The messages of each rank. Empty if nothing was all-gathered.
        local_window: This rank's microbatch.
        reason: Why that is invalid or padded, if it is.
        loss: Its loss.

    """

    global_window: _AccumulationWindow
    reasons: Mapping[int, str] = _EMPTY_MAPPING
    details: Mapping[int, str] = _EMPTY_MAPPING
    padded_ranks: frozenset[int] = frozenset()
    messages: _RankMessages = ()
    local_window: _AccumulationWindow = _AccumulationWindow()
    reason: str | None = None
    loss: float = 0.0

    @classmethod
    def from_statuses(
        cls, statuses: Sequence[_RankStatus], local_status: _RankStatus, dp_world_size: int
    ) -> "_BatchResult":
        """Combines the ranks' statuses. Ranks with the same batch share a microbatch, which must be valid on all.

        Args:
            statuses: The status of each rank.
            local_status: This rank's status.
            dp_world_size: The number of data-parallel ranks.

        """
        status_by_dp_rank: dict[int, _RankStatus] = {}
        for status in statuses:
            previous = status_by_dp_rank.get(status.dp_rank)
            if previous is None or (status.reason and not previous.reason):
                status_by_dp_rank[status.dp_rank] = status
        padded_ranks = frozenset(rank for rank, status in status_by_dp_rank.items() if status.reason == _PADDED_REASON)
        invalid_statuses = [
            status for _, status in sorted(status_by_dp_rank.items()) if status.reason not in (None, _PADDED_REASON)
        ]
        shared_status = status_by_dp_rank.get(local_status.dp_rank)
        reason = _PADDED_REASON if shared_status is None else shared_status.reason
        return cls(
            global_window=_AccumulationWindow(
                microbatch_count=dp_world_size,
                invalid_count=len(invalid_statuses),
                weight=sum(status.weight for status in status_by_dp_rank.values()),
                padded_count=len(padded_ranks),
                has_partial_gradients=any(status.has_partial_gradients for status in statuses),
            ),
            reasons={status.dp_rank: str(status.reason) for status in invalid_statuses},
            details={status.dp_rank: status.detail for status in invalid_statuses if status.detail},
            padded_ranks=padded_ranks,
            messages=[status.messages for status in statuses],
            local_window=_AccumulationWindow(
                microbatch_count=1,
                invalid_count=reason not in (None, _PADDED_REASON),
                weight=0.0 if reason else local_status.weight,
                padded_count=reason == _PADDED_REASON,
            ),
            reason=reason,
            loss=local_status.loss,
        )

    @property
    def has_invalid_or_padded(self) -> bool:
        """Whether any microbatch is invalid or padded, so that the ranks may have run different code."""
        return bool(self.reasons or self.padded_ranks)

    def select_messages(self, key: str) -> dict[int, Any]:
        """Returns the messages with this ``key``, by rank."""
        return _select_messages(self.messages, key)

    def get_unexplained_ranks(self) -> list[int]:
        """Returns the ranks with a non-finite loss that neither masked labels nor non-finite inputs explain."""
        if self.select_messages(_NONFINITE_INPUT_KEY):  # A collective in the model spreads one rank's NaN to all.
            return []
        masked_ranks = self.select_messages(_MASKED_KEY).values()
        return [
            rank for rank, reason in self.reasons.items() if reason in _NONFINITE_REASONS and rank not in masked_ranks
        ]

    def is_unexplained_on_all_ranks(self) -> bool:
        """Returns whether every rank with a batch has such a loss, which points to the weights and not to the data."""
        rank_count = self.global_window.microbatch_count - len(self.padded_ranks)
        return bool(self.reasons) and len(self.get_unexplained_ranks()) == rank_count


class _OptimizerStepResult(NamedTuple):
    """The result of an optimizer step, which is the same on every rank.

    Attributes:
        optimizer_index: The index of the optimizer.
        window: The microbatches that went into the step.
        is_skipped: Whether the step did not happen.
        has_overflowed: Whether the gradient was too large for the loss scale.
        gradient_reason: Why the gradient of the valid microbatches was rejected, if it was.
        consecutive_skips: How many steps in a row the optimizer has now lost.
        is_counted: ``False`` if there was nothing to apply, or if the run ends here.

    """

    optimizer_index: int
    window: _AccumulationWindow
    is_skipped: bool
    has_overflowed: bool
    gradient_reason: str | None
    consecutive_skips: int
    is_counted: bool


def _select_messages(messages: _RankMessages, key: str) -> dict[int, Any]:
    """Returns the ``messages`` with this ``key``, by rank."""
    return {rank: rank_messages[key] for rank, rank_messages in enumerate(messages) if key in rank_messages}


def _reduce_to_scalar(loss: Tensor) -> _Number:
    """Returns one number that is NaN or infinite if any element of ``loss`` is. It stays on an accelerator."""
    loss = _get_local_tensor(loss)
    if loss.dtype.is_complex:
        loss = loss.detach().abs()
    if loss.numel() != 1:
        loss = loss.detach().float() if not loss.is_floating_point() else loss.detach()
        nonfinite_value = torch.where(loss.isnan().any(), math.nan, math.inf)
        loss = loss.mean().nan_to_num().where(loss.isfinite().all(), nonfinite_value)
    if loss.is_cpu:
        return loss.item()
    return loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32))


def _convert_weight(weight: Any) -> _Number:
    """Returns ``weight`` as a float or as a scalar on an accelerator, or NaN if it is not one number."""
    try:
        if isinstance(weight, Tensor):
            weight = _get_local_tensor(weight).detach().reshape(())
            return float(weight) if weight.is_cpu else weight
        return math.nan if isinstance(weight, str) else float(weight)
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def _check_weight(weight: _Number) -> str | None:
    """Returns the reason for which ``weight`` is invalid, or ``None`` if it is valid or still on the device."""
    if isinstance(weight, Tensor) or 0 < weight < math.inf:
        return None
    return "zero_weight" if weight == 0 else "bad_weight"
