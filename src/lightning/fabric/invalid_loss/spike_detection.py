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
"""Detects finite losses and gradient norms that far exceed the recent ones, for ``spike_sigma``.

The *baseline* is the center and the standard deviation of the recent values. A value above the *threshold* is a spike,
and is *rejected*. Rejected values that persist or recur form a new *level*, which is then accepted.

- The baseline covers the last ``_HISTORY_LENGTH`` accepted batches. There is no threshold before ``_WARMUP_BATCHES``
  batches and ``_LEVEL_SHIFT_BATCHES`` entries. An entry is a batch with a nonzero loss, or for the gradient norm, an
  optimizer step.
- ``_LEVEL_SHIFT_BATCHES`` consecutive spikes on any rank become the new baseline. For the gradient norm, they must span
  at least two optimizer steps.
- While the values decrease, the threshold is at most about ``_OUTLIER_RATIO`` times the latest ones.
- The threshold of the gradient norm is at least ``_MAX_NORM_GROWTH`` times the largest of the latest norms.

"""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from typing_extensions import override

from lightning.fabric.invalid_loss.device_transfer import _stack_on_device, _start_host_read
from lightning.fabric.invalid_loss.hooks import _GuardContext, _GuardHook
from lightning.fabric.invalid_loss.status import _BatchResult, _OptimizerStepResult, _StepOutput
from lightning.fabric.utilities.rank_zero import rank_zero_warn

_HISTORY_LENGTH = 128
_WARMUP_BATCHES = 24
# One entry changes a full history little, so the baseline is then estimated only at this interval.
_ESTIMATE_INTERVAL = 8
# The entries from the warmup are excluded from the baseline as far as this many others remain.
_MIN_BASELINE_ENTRIES = 40
# This many consecutive batches with a spike become the new baseline.
_LEVEL_SHIFT_BATCHES = 8
# A level that fills more batches of the history is accepted, unless it is `_OUTLIER_RATIO` times the baseline.
_RECURRING_LEVEL_BATCHES = _HISTORY_LENGTH / 10
_OUTLIER_RATIO = 10
# A value within this many standard deviations is part of a level, independently of `spike_sigma`.
_LEVEL_WIDTH_SIGMAS = 6
# A healthy gradient norm can grow by this factor from one optimizer step to the next.
_MAX_NORM_GROWTH = 4
# Values are clamped to this magnitude, whose square still fits into float32.
_MAX_MAGNITUDE = 1e15

_BatchMoments = list[float]
"""The mean and the variance over some microbatches of one batch, and optionally their fraction of that batch."""


def _estimate_baseline(entries: list[_BatchMoments]) -> tuple[float, float, list[_BatchMoments]]:
    """Returns the center and the standard deviation of the level that most ``entries`` form, and the other entries.

    The level starts as the three quarters of the entries that are nearest to the median. It includes the next entry
    while that is no outlier relative to the included ones. So it includes a long tail, but no values beyond a gap.

    """
    means = sorted([entry[0] for entry in entries])
    median = means[len(means) // 2]
    # Each entry with its mean squared distance from the median, nearest first.
    ranked = sorted([(entry[1] + (entry[0] - median) ** 2, entry) for entry in entries])
    initial_count = len(ranked) * 3 // 4
    distance_sum = sum([entry[0] - median for _, entry in ranked[:initial_count]])
    square_sum = sum([square for square, _ in ranked[:initial_count]])
    for count, (square, entry) in enumerate(ranked[initial_count:], initial_count + 1):
        distance_sum = distance_sum + entry[0] - median
        square_sum += square
        center = median + distance_sum / count
        variance = max(square_sum / count - (distance_sum / count) ** 2, 0.0)
        # The lower bounds keep the rounding errors of a constant value from counting as spikes.
        deviation = max(math.sqrt(variance), 1e-4 * abs(center), 1e-12)
        if means[0] > 0:
            # Positive values that vary by as much as their mean have a long tail, as the losses of small batches do.
            deviation *= max(1.0, 1.2 * deviation / center)
        deviation *= max(1.0, _WARMUP_BATCHES / len(ranked))  # An estimate from few entries is uncertain.
        if count == len(ranked) or ranked[count][0] > (_LEVEL_WIDTH_SIGMAS * deviation) ** 2:
            break
    return center, deviation, [entry for _, entry in ranked[count:]]


def _count_batches(entries: list[_BatchMoments]) -> float:
    """Returns the sum of the batch fractions of ``entries``. An entry without a fraction is a whole batch."""
    return sum([entry[2] if len(entry) > 2 else 1.0 for entry in entries])


def _merge_moments(accepted: _BatchMoments | None, rejected: _BatchMoments | None) -> _BatchMoments:
    """Returns the mean and the variance over the ``accepted`` and the ``rejected`` microbatches of one batch."""
    if accepted is None or rejected is None:
        return (accepted or rejected or [])[:2]
    fraction = rejected[2] / (accepted[2] + rejected[2])
    distance = rejected[0] - accepted[0]
    variance = (1 - fraction) * accepted[1] + fraction * rejected[1] + fraction * (1 - fraction) * distance**2
    return [accepted[0] + fraction * distance, variance]


def _compute_moments(power_sums: list[float], center: float, microbatch_count: float) -> _BatchMoments | None:
    """Returns the moments of some of a batch's losses, or ``None`` if there are no such losses.

    Args:
        power_sums: The number of those losses, the sum of their distances from ``center``, and the sum of the squares.
        center: The origin of the distances.
        microbatch_count: The number of microbatches in the batch that were accepted or rejected.

    """
    count, distance_sum, square_sum = power_sums
    if not count:
        return None
    mean_distance = distance_sum / count
    variance = max(square_sum / count - mean_distance**2, 0.0)
    return [center + mean_distance, variance, count / microbatch_count]


class _Baseline:
    """The statistics of one quantity. They exclude spikes, so that one spike does not mask the next.

    Args:
        state: A dictionary of built-in types, which this object updates in place and checkpoints store.
        sigmas: The distance of the threshold from the center, in standard deviations.

    The keys of ``state`` are:

    - ``entries``: The accepted moments in the history.
    - ``refused``: The rejected moments of each batch in the history, or ``None`` for a batch without any.
    - ``recent``: The moments of the last few batches, including their spikes.
    - ``batches``: The total number of batches.
    - ``unjudged``: The number of leading ``entries`` that were accepted without a threshold.
    - ``center``, ``deviation``: The latest estimate.
    - ``since_estimate``: The number of entries since then.
    - ``recurring``: The center and the deviation of the highest recurring level, or ``None``.
    - ``announced``: The center of the last recurring level that :meth:`update` has returned, or ``None``.

    """

    def __init__(self, state: dict[str, Any], sigmas: float) -> None:
        self.state = state
        self._sigmas = sigmas
        if not state:
            state.update(entries=[], recent=[], batches=0, center=0.0, deviation=0.0)
        if "refused" not in state:  # An older checkpoint lacks these keys too.
            state.update(refused=[], recurring=None, announced=None)
            state.setdefault("unjudged", 0)

    @property
    def center(self) -> float:
        """The estimated mean of the accepted values."""
        return self.state["center"]

    @property
    def is_warmed_up(self) -> bool:
        """Whether there are enough values for a threshold."""
        return self.state["batches"] >= _WARMUP_BATCHES and len(self.state["entries"]) >= _LEVEL_SHIFT_BATCHES

    def get_threshold(self) -> float:
        """Returns the value above which the next one is a spike. During the warmup, that is infinity."""
        if not self.is_warmed_up:
            return math.inf
        threshold = self._get_baseline_threshold()
        if self.state["recurring"]:
            center, deviation = self.state["recurring"]
            threshold = max(center + self._sigmas * deviation, threshold)
        return min(threshold, self._get_trend_threshold())

    def update(
        self, accepted: _BatchMoments | None, rejected: _BatchMoments | None, batch_count: int = 1
    ) -> float | None:
        """Records one batch or optimizer step.

        Args:
            accepted: The moments of its values below the threshold, if there are any.
            rejected: The moments of its spikes, if there are any.
            batch_count: The number of batches that it spans.

        Returns:
            The center of a recurring level that has just been accepted, or ``None``.

        """
        state = self.state
        had_threshold = self.is_warmed_up
        state["batches"] += batch_count
        if accepted is None and rejected is None:
            return None
        state["recent"] = [*state["recent"][1 - _LEVEL_SHIFT_BATCHES :], _merge_moments(accepted, rejected)]
        state["refused"] = [*state["refused"][1 - _HISTORY_LENGTH :], rejected]
        if accepted is not None:
            self._append_entry(accepted, had_threshold)
        if rejected is None and state["recurring"] is None and state["since_estimate"]:
            return None
        state["recurring"] = self._find_recurring_level()
        if state["recurring"] is None or rejected is None or rejected[0] > self.get_threshold():
            return None
        center, deviation = state["recurring"]
        if state["announced"] is not None and abs(center - state["announced"]) < _LEVEL_WIDTH_SIGMAS * deviation:
            return None  # A level that fills about a tenth of the batches is accepted and dropped repeatedly.
        state["announced"] = center
        return center

    def reset_to_recent(self, entry_count: int) -> float:
        """Replaces the history by its last ``entry_count`` batches, including spikes, and returns the new center."""
        entries = self.state["recent"][-entry_count:]
        self.state.update(entries=entries, unjudged=len(entries), refused=[], recurring=None, announced=None)
        self._update_estimate()
        return self.center

    def _append_entry(self, accepted: _BatchMoments, had_threshold: bool) -> None:
        """Appends ``accepted`` to the history, and updates the estimate if that is due."""
        state = self.state
        if not had_threshold:
            state["unjudged"] += 1
        if len(state["entries"]) == _HISTORY_LENGTH:  # The oldest entry is about to be dropped.
            state["unjudged"] = max(state["unjudged"] - 1, 0)
        state["entries"] = [*state["entries"][1 - _HISTORY_LENGTH :], accepted[:2]]
        if len(state["entries"]) == _HISTORY_LENGTH:
            state["since_estimate"] = (state.get("since_estimate", 0) + 1) % _ESTIMATE_INTERVAL
        else:
            state["since_estimate"] = 0
        if state["since_estimate"] == 0:
            self._update_estimate()

    def _update_estimate(self) -> None:
        entries = self.state["entries"]
        # A run's first values are far above the later ones, so they count only until there are enough others.
        start = max(min(self.state["unjudged"], len(entries) - _MIN_BASELINE_ENTRIES), 0)
        center, deviation, _ = _estimate_baseline(entries[start:])
        self.state.update(center=center, deviation=deviation)

    def _get_baseline_threshold(self) -> float:
        return self.center + self._sigmas * self.state["deviation"]

    def _find_recurring_level(self) -> list[float] | None:
        """Returns the center and the deviation of the highest level that recurs above the baseline, or ``None``."""
        state = self.state
        lower_bound = self._get_baseline_threshold()
        # Not a multiple of the center, because a loss may be negative or near zero.
        upper_bound = self.center + (_OUTLIER_RATIO - 1) * max(abs(self.center), state["deviation"])
        entries = [*state["entries"], *filter(None, state["refused"])]
        candidates = [
            entry for entry in entries if entry[0] < upper_bound and lower_bound < entry[0] + math.sqrt(entry[1])
        ]
        highest_level = None
        while (batch_count := _count_batches(candidates)) > _RECURRING_LEVEL_BATCHES:
            center, deviation, candidates = _estimate_baseline(candidates)
            is_recurring = batch_count - _count_batches(candidates) > _RECURRING_LEVEL_BATCHES
            if is_recurring and (highest_level is None or center > highest_level[0]):
                highest_level = [center, deviation]
        return highest_level

    def _get_trend_threshold(self) -> float:
        """Returns a threshold from the latest entries only, or infinity unless they are all positive.

        While a value decreases, the baseline's deviation mostly measures that trend, and would mask spikes.

        """
        latest_entries = self.state["entries"][-2 * _LEVEL_SHIFT_BATCHES :]
        means = [entry[0] for entry in latest_entries]
        if min(means) <= 0:
            return math.inf
        max_growth = max(1.0, *(later / earlier for earlier, later in zip(means, means[1:])))
        upper_bounds = sorted([mean + self._sigmas * math.sqrt(variance) for mean, variance in latest_entries[-5:]])
        median_bound = upper_bounds[2]
        return median_bound * max_growth * _OUTLIER_RATIO * max(1.0, self._sigmas / _LEVEL_WIDTH_SIGMAS)


class _GradientNormBaseline(_Baseline):
    """Tolerates a quickly growing gradient norm. A healthy one can grow tenfold within a few important steps."""

    @override
    def get_threshold(self) -> float:
        latest_norms = [entry[0] for entry in self.state["entries"][-_LEVEL_SHIFT_BATCHES:]]
        return max(super().get_threshold(), _MAX_NORM_GROWTH * max(latest_norms, default=0.0))


class _SpikeFilter(_GuardHook):
    """Sets the spike threshold of each loss, and checks each gradient norm.

    The ranks all-reduce the moments of their losses after each batch, so that all of them compute the same thresholds.

    Attributes:
        optimizer_index: The optimizer that the current loss is for. Each optimizer has its own baselines.

    """

    def __init__(self, context: _GuardContext) -> None:
        super().__init__(context)
        self.optimizer_index = 0
        self._read_pending_sums: Callable[[], list[float]] | None = None
        # The optimizers whose gradient norm has been checked for their next step.
        self._checked_optimizers: set[int] = set()

    @property
    def _counters(self) -> dict[str, Any]:
        """The counters that checkpoints hold. They are the same on all ranks.

        ``"batches"`` is the total number of batches. The other entries have a value for each optimizer: that number at
        its latest step, the batch count of each of its consecutive steps with a spiking gradient norm, and the number
        of consecutive loss spikes of each data-parallel rank.

        """
        counters = self.context.get_persistent_state("spike_counters", {})
        if not counters:
            counters.update(batches=0, batches_at_step={}, spiking_steps={}, consecutive_spikes={})
        return counters

    @override
    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        self._apply_pending_sums()
        threshold = self._get_baseline("loss", self.optimizer_index).get_threshold()
        return step_output._replace(spike_threshold=min(step_output.spike_threshold, threshold))

    @override
    def on_loss_result(self, result: _BatchResult) -> None:
        self._apply_pending_sums()
        self._counters["batches"] += 1
        sums = self._compute_local_sums(result, self._count_consecutive_spikes(result))
        ranks = self.context.ranks
        if ranks.world_size == 1:
            self._update_loss_baseline(sums)
            return
        tensor = _stack_on_device(sums, ranks.device)
        wait = ranks.all_reduce(tensor)
        wait()
        self._read_pending_sums = _start_host_read(tensor)
        if tensor.is_cpu:  # Reading it synchronizes with no device.
            self._apply_pending_sums()

    @override
    def on_optimizer_step_result(self, result: _OptimizerStepResult) -> None:
        self._apply_pending_sums()
        self._checked_optimizers.discard(result.optimizer_index)

    @override
    def on_rollback(self, persistent_state: dict[str, Any]) -> None:
        self._apply_pending_sums()
        self.context.history.persistent_state["spikes"] = deepcopy(persistent_state.get("spikes", {}))
        self._counters["consecutive_spikes"].clear()
        self._counters["spiking_steps"].clear()

    def check_gradient_norm(self, optimizer_index: int, norm: float) -> bool:
        """Records the gradient ``norm`` for an optimizer's next step, and returns whether it is a spike.

        If the optimizer evaluates its closure several times, only the first call of a step counts.

        """
        if optimizer_index in self._checked_optimizers:
            return False
        self._checked_optimizers.add(optimizer_index)
        self._apply_pending_sums()
        counters = self._counters
        batch_count = counters["batches"] - counters["batches_at_step"].get(optimizer_index, 0)
        counters["batches_at_step"][optimizer_index] = counters["batches"]
        if not norm > 0:  # There was no gradient, or the user has repaired a NaN.
            return False

        baseline = self._get_baseline("norm", optimizer_index)
        previous_center = baseline.center
        moments = [min(norm, _MAX_MAGNITUDE), 0.0]
        spiking_steps = counters["spiking_steps"].setdefault(optimizer_index, [])
        is_spike = norm > baseline.get_threshold()
        if is_spike:
            new_center = baseline.update(None, moments, batch_count)
            spiking_steps.append(batch_count)
        else:
            new_center = baseline.update(moments, None, batch_count)
            spiking_steps.clear()
        if len(spiking_steps) > 1 and sum(spiking_steps) >= _LEVEL_SHIFT_BATCHES:
            new_center = baseline.reset_to_recent(len(spiking_steps))
        if new_center is None:
            return is_spike
        spiking_steps.clear()
        self._warn_about_new_level("gradient norm", previous_center, new_center)
        return False

    def _count_consecutive_spikes(self, result: _BatchResult) -> dict[int, int]:
        """Updates and returns the counts by data-parallel rank. Each rank counts for all, as only rank 0 is saved."""
        counts = self._counters["consecutive_spikes"].setdefault(self.optimizer_index, {})
        for dp_rank in counts.keys() - result.reasons.keys() - result.padded_ranks:
            del counts[dp_rank]
        for dp_rank, reason in result.reasons.items():
            if reason == "spike":
                counts[dp_rank] = counts.get(dp_rank, 0) + 1
        return counts

    def _compute_local_sums(self, result: _BatchResult, consecutive_spikes: dict[int, int]) -> list[float]:
        """Returns this rank's input to the all-reduce. It is all zeros if the loss is invalid for another reason.

        Returns:
            The three power sums of an accepted loss, those of a rejected loss, 1 if this rank's spikes have lasted long
            enough for a level shift, 1 for the microbatch, and the index of the optimizer.

        """
        if result.reason not in (None, "spike"):
            return [0.0] * 9
        # Distances from the center keep their precision when they are squared.
        distance = result.loss - self._get_baseline("loss", self.optimizer_index).center
        distance = max(-_MAX_MAGNITUDE, min(distance, _MAX_MAGNITUDE))
        ranks = self.context.ranks
        if not ranks.is_replica_leader:
            return [0.0] * 9
        power_sums = [1.0, distance, distance**2]
        zeros = [0.0] * 3
        is_spike = result.reason == "spike"
        # A loss of exactly zero, as a hinge loss gives for a learned batch, says nothing about the other losses.
        accepted_sums = zeros if is_spike or result.loss == 0 else power_sums
        rejected_sums = power_sums if is_spike else zeros
        has_level_shift = consecutive_spikes.get(ranks.dp_rank, 0) >= _LEVEL_SHIFT_BATCHES
        return [*accepted_sums, *rejected_sums, float(has_level_shift), 1.0, self.optimizer_index]

    def _apply_pending_sums(self) -> None:
        """Reads the result of the last all-reduce into the baseline, unless that has been done."""
        read_sums = self._read_pending_sums
        if read_sums is not None:
            self._read_pending_sums = None
            self._update_loss_baseline(read_sums())

    def _update_loss_baseline(self, sums: list[float]) -> None:
        """Records one batch, given the ``sums`` of :meth:`_compute_local_sums` over all ranks."""
        level_shift_count, microbatch_count, optimizer_index_sum = sums[6:]
        if not microbatch_count:
            return
        baseline = self._get_baseline("loss", round(optimizer_index_sum / microbatch_count))
        previous_center = baseline.center
        accepted = _compute_moments(sums[:3], previous_center, microbatch_count)
        rejected = _compute_moments(sums[3:6], previous_center, microbatch_count)
        new_center = baseline.update(accepted, rejected)
        if level_shift_count:
            new_center = baseline.reset_to_recent(_LEVEL_SHIFT_BATCHES)
        if new_center is None:
            return
        self._warn_about_new_level("loss", previous_center, new_center)
        self._counters["consecutive_spikes"].clear()
        # Reset the baselines of the gradient norms, which would reject the same change a second time.
        for key, state in self.context.get_persistent_state("spikes", {}).items():
            if key.startswith("norm"):
                state.clear()

    def _warn_about_new_level(self, quantity: str, previous_center: float, new_center: float) -> None:
        rank_zero_warn(
            f"In {self.context.format_location()}, `spike_sigma` accepts a {quantity} of about {new_center:.3g} as a"
            f" new level, because such values have persisted or recurred. The baseline was {previous_center:.3g}. If"
            " the data has not changed, the run may have diverged: skipping cannot undo that, but the `Trainer`'s"
            " `DivergenceRollback` callback can."
        )

    def _get_baseline(self, quantity: str, optimizer_index: int) -> _Baseline:
        """Returns a view of the stored baseline for ``quantity``, which is ``"loss"`` or ``"norm"``."""
        state = self.context.get_persistent_state("spikes", {}).setdefault(f"{quantity} {optimizer_index}", {})
        baseline_class = _Baseline if quantity == "loss" else _GradientNormBaseline
        return baseline_class(state, float(self.context.policy.spike_sigma or 0))
