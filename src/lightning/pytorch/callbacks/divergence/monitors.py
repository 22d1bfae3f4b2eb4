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
"""The inexpensive signs of divergence: an increase of the training loss, and an unusually large weight update."""

import math
from collections import deque
from statistics import median, median_low

import torch
from torch import Tensor

from lightning.fabric.invalid_loss.tensor_ops import _get_local_tensor
from lightning.pytorch.callbacks.divergence.snapshot import _get_real_parts, _TrainingState

# A loss has diverged from a baseline if it is higher by both of these fractions. The second one gives a baseline near
# zero a minimum margin, because a warm restart can multiply such a loss by a hundred without harm.
_MARGIN_FRACTION_OF_LOSS = 0.25
_MARGIN_FRACTION_OF_FIRST_LOSS = 0.1
# An increase by more than this fraction of the margin is suspect, and needs a comparison with the snapshots.
_SUSPECT_MARGIN_FRACTION = 1 / 3

# A steep increase shows in the latest loss, and a gradual one in the median of many.
_MEDIAN_WINDOW_SIZES = (1, 4, 16, 64)
_THRESHOLD_STANDARD_DEVIATIONS = 6
_MIN_CONSECUTIVE_NONFINITE_LOSSES = 3  # Fewer are attributed to bad batches.
_FIRST_LOSS_SAMPLE_COUNT = 5  # The very first loss may be a spike.

# These two limit the sample, so that the cost of an optimizer step does not grow with the model.
_SAMPLED_WEIGHT_COUNT = 16
_SAMPLED_VALUES_PER_WEIGHT = 256
_LARGE_UPDATE_FACTOR = 4  # Relative to the largest update so far.
_WARMUP_UPDATE_COUNT = 16  # These updates may have any norm, because they are too few to give a baseline.
_MAX_RESET_NORM_GROWTH = 1.25


def _compute_loss_margin(loss: float, first_loss: float | None) -> float:
    """Returns the increase over ``loss`` that counts as divergence, before any multiplier. It is never zero."""
    margin = max(_MARGIN_FRACTION_OF_LOSS * abs(loss), _MARGIN_FRACTION_OF_FIRST_LOSS * (first_loss or 0.0))
    return margin or 1.0


def _read_mean_losses(losses_by_batch: list[list[Tensor]]) -> list[float | None]:
    """Returns the mean of each batch's losses, or ``None`` for a batch without any. This takes one host read."""
    losses = [_get_local_tensor(loss).float().mean() for batch_losses in losses_by_batch for loss in batch_losses]
    if not losses:
        return [None] * len(losses_by_batch)
    values = iter(torch.stack([loss.to(losses[0].device) for loss in losses]).tolist())
    means: list[float | None] = []
    for batch_losses in losses_by_batch:
        total = sum(next(values) for _ in batch_losses)
        means.append(total / len(batch_losses) if batch_losses else None)
    return means


class _LossMonitor:
    """Keeps a threshold for the median of the last 1, 4, 16 and 64 losses.

    The thresholds decrease with the losses. Only :meth:`reset_baseline` can increase them.

    Args:
        first_loss: The magnitude of the loss before training, or ``None`` to estimate it from the first losses.
        margin_multiplier: The factor that widens the margin.

    """

    def __init__(self, first_loss: float | None, margin_multiplier: float) -> None:
        self.first_loss = first_loss
        self._margin_multiplier = margin_multiplier
        self._losses: deque[float] = deque(maxlen=_MEDIAN_WINDOW_SIZES[-1])
        self._thresholds = dict.fromkeys(_MEDIAN_WINDOW_SIZES, math.inf)
        self._loss_count = 0
        self._consecutive_nonfinite = 0
        self._should_estimate_first_loss = first_loss is None

    def add_losses(self, losses_by_rank: list[list[float | None]]) -> None:
        """Records each batch's mean over the ranks with a finite loss. All ranks' lists cover the same batches."""
        for batch_losses in zip(*losses_by_rank):
            losses = [loss for loss in batch_losses if loss is not None]
            finite_losses = [loss for loss in losses if math.isfinite(loss)]
            if finite_losses:
                self._add_finite_loss(sum(loss / len(finite_losses) for loss in finite_losses))
            elif losses:
                self._consecutive_nonfinite += 1

    @property
    def is_nonfinite(self) -> bool:
        """Whether too many consecutive batches have had no finite loss on any rank."""
        return self._consecutive_nonfinite >= _MIN_CONSECUTIVE_NONFINITE_LOSSES

    @property
    def has_increased(self) -> bool:
        """Whether the losses are not finite, or the median of a full window exceeds its threshold."""
        if self.is_nonfinite:
            return True
        window_sizes = [size for size in _MEDIAN_WINDOW_SIZES if size <= len(self._losses)]
        return any(self._compute_median(size) > self._thresholds[size] for size in window_sizes)

    def reset_baseline(self) -> None:
        """Makes the current losses the baseline of the thresholds."""
        self._consecutive_nonfinite = 0
        if self._losses:
            self._thresholds = {
                size: self._compute_threshold(size, self._compute_median(size)) for size in _MEDIAN_WINDOW_SIZES
            }

    def _add_finite_loss(self, loss: float) -> None:
        self._consecutive_nonfinite = 0
        if loss == 0:  # The batch had nothing to learn from.
            return
        self._losses.append(loss)
        self._loss_count += 1
        if self._should_estimate_first_loss and self._loss_count <= _FIRST_LOSS_SAMPLE_COUNT:
            self.first_loss = median_low(map(abs, self._losses))
        if self._loss_count in (1, 2, 4, 8) or self._loss_count % 16 == 0:
            baseline = median(self._losses)
            self._thresholds = {
                size: min(threshold, self._compute_threshold(size, baseline))
                for size, threshold in self._thresholds.items()
            }

    def _compute_median(self, window_size: int) -> float:
        return median(list(self._losses)[-window_size:])

    def _compute_threshold(self, window_size: int, baseline: float) -> float:
        """Returns the value above which the median of ``window_size`` losses has increased over ``baseline``."""
        losses = sorted(self._losses)
        # A normal distribution has its 90th percentile at 1.28 standard deviations. A few spikes do not move it.
        standard_deviation = (losses[len(losses) * 9 // 10] - median(losses)) / 1.28
        noise_margin = _THRESHOLD_STANDARD_DEVIATIONS * standard_deviation / math.sqrt(window_size)
        # A few losses predict the next ones poorly.
        small_sample_margin = 0.0
        if len(losses) < _MEDIAN_WINDOW_SIZES[-1]:
            small_sample_margin = max(map(abs, losses)) * (8 / len(losses)) ** 2
        margin = _compute_loss_margin(baseline, self.first_loss)
        suspect_margin = _SUSPECT_MARGIN_FRACTION * self._margin_multiplier * margin
        return baseline + suspect_margin + noise_margin + small_sample_margin


class _UpdateMonitor:
    """Measures the norm of each update on a sample of this rank's trained weights, without a device synchronization.

    Until the next loss is computed, that norm is the only evidence about an update.

    Attributes:
        max_norm: The largest norm up to the last :meth:`accept_updates`.

    """

    def __init__(self, state: _TrainingState) -> None:
        self._state = state
        self._weights: list[Tensor] = []
        self._sample: Tensor | None = None
        self._pending_norms: list[Tensor] = []
        self._accepted_count = 0
        self.max_norm = 0.0

    def reset_sample(self) -> None:
        """Discards the pending norms, and measures the next update from the current weights."""
        self._weights = self._select_weights()
        self._pending_norms = []
        self._sample = self._sample_weights()

    def record_update(self) -> None:
        """Records the distance that the weights have moved since the last sample."""
        previous_sample = self._sample
        self._sample = self._sample_weights()
        if previous_sample is not None and self._sample is not None and previous_sample.shape == self._sample.shape:
            self._pending_norms.append(torch.dist(self._sample, previous_sample))

    def has_large_update(self, last_n: int | None = None) -> bool:
        """Returns whether a pending update, or one of the ``last_n``, is much larger than all before it."""
        norms = self._read_pending_norms()
        earlier_norms = norms[:-last_n] if last_n else []
        latest_norms = norms[len(earlier_norms) :]
        if self._accepted_count + len(earlier_norms) < _WARMUP_UPDATE_COUNT:
            return False
        threshold = _LARGE_UPDATE_FACTOR * max([self.max_norm, *earlier_norms])
        return threshold > 0 and any(norm > threshold for norm in latest_norms)

    def accept_updates(self) -> None:
        """Adds the pending norms to the baseline."""
        norms = self._read_pending_norms()
        self._accepted_count += len(norms)
        self.max_norm = max([self.max_norm, *norms])
        self._pending_norms = []
        if list(map(id, self._select_weights())) != list(map(id, self._weights)):
            self.reset_sample()

    def has_weight_reset(self) -> bool:
        """Returns whether the weights have moved far since the last update without growing, as pruning rewinds them."""
        previous_sample = self._sample
        sample = self._sample_weights()
        if previous_sample is None or sample is None or previous_sample.shape != sample.shape:
            return False
        has_moved = torch.dist(sample, previous_sample) > _LARGE_UPDATE_FACTOR * self.max_norm
        is_bounded = sample.norm() < _MAX_RESET_NORM_GROWTH * previous_sample.norm()
        return bool(has_moved & is_bounded)

    def _select_weights(self) -> list[Tensor]:
        """Returns evenly spaced trained weights, including the first and the last."""
        weights = self._state.get_ordered_trained_weights()
        if not weights:
            return []
        last_index = len(weights) - 1
        indices = {index * last_index // (_SAMPLED_WEIGHT_COUNT - 1) for index in range(_SAMPLED_WEIGHT_COUNT)}
        return [weights[index] for index in sorted(indices)]

    def _read_pending_norms(self) -> list[float]:
        return torch.stack(self._pending_norms).tolist() if self._pending_norms else []

    def _sample_weights(self) -> Tensor | None:
        """Returns evenly spaced values of the selected weights on the first one's device, or ``None`` without any."""
        adapter = self._state.adapter
        parts = [part for weight in self._weights for part in _get_real_parts(adapter.get_local_shard(weight))]
        samples = []
        for part in parts:
            if part.device == parts[0].device:
                stride = (part.numel() // _SAMPLED_VALUES_PER_WEIGHT) | 1
                samples.append(part.as_strided((part.numel() // stride,), (stride,)).float())
        return torch.cat(samples) if samples else None
