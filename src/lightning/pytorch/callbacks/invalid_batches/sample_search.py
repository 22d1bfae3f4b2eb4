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
"""Identifies the samples that cause a failure, by rerunning the step with some samples replaced by others.

Removing samples instead would change the shapes, and with them the dropout masks, and would break layers such as batch
normalization. A *position* is the index of a sample within its batch.

"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from statistics import median_low
from typing import Any

from lightning.pytorch.utilities.nested_arrays import _copy_nested, _find_arrays, _get_children, _walk_nested

_MAX_PARTITION_TRIALS = 30
_MAX_FILLER_TRIALS = 8
# An outlier exceeds the median by this many median absolute deviations, and by this share of the largest excess.
_OUTLIER_DEVIATIONS = 10
_OUTLIER_MIN_SHARE = 1 / 50


class _BatchSamples:
    """Rearranges the samples of a batch. They lie along the first dimension of its arrays, or in lists of equal length.

    Attributes:
        size: The number of samples.

    """

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        arrays = [array for array in _find_arrays(batch).values() if array.ndim]
        array_lengths = Counter(len(array) for array in arrays)
        fields = [child for _, child in _get_children(batch) or ()]
        field_lengths = {len(field) if type(field) in (list, tuple) else None for field in fields}
        if len(array_lengths) != 1 and len(field_lengths) == 1 and None not in field_lengths:
            # Each field is a list of samples that differ in shape.
            self.size = len(fields[0])
            self._columns = fields
            return
        self.size = max(array_lengths, key=array_lengths.__getitem__, default=0)
        sequences = [
            value
            for _, value, _ in _walk_nested(batch)
            if type(value) in (list, tuple)
            and value is not batch
            and all(array.shape[:1] != (self.size,) for array in _find_arrays(value).values())
        ]
        self._columns = [column for column in (*arrays, *sequences) if len(column) == self.size]

    def keep_only(self, positions: Iterable[int], fillers: Iterable[int] = ()) -> Any:
        """Returns a batch of the same shape that keeps the samples at ``positions``.

        All other positions are filled with the samples at ``fillers``, which default to ``positions``.

        """
        positions = set(positions)
        filler_cycle = cycle(sorted(fillers or positions))
        return self.select([position if position in positions else next(filler_cycle) for position in range(self.size)])

    def replace_samples(self, positions: Iterable[int]) -> Any:
        """Returns a batch of the same shape in which the samples at ``positions`` are replaced by the others."""
        return self.keep_only(set(range(self.size)).difference(positions))

    def select(self, positions: list[int]) -> Any:
        """Returns a batch of the samples at ``positions``, in that order."""
        replacements = {}
        for column in self._columns:
            if type(column) in (list, tuple):
                replacements[id(column)] = type(column)(_copy_nested(column[position]) for position in positions)
            else:
                replacements[id(column)] = column[positions]
        return _copy_nested(self._batch, replacements)

    def map_rows_to_positions(self, row_mask: list[bool]) -> list[int]:
        """Returns the positions for the selected rows of a tensor, or ``[]`` if the row count does not fit the batch.

        The tensor's first dimension may be the batch dimension flattened with later ones.

        """
        if not self.size or len(row_mask) % self.size:
            return []
        return sorted({row * self.size // len(row_mask) for row, is_selected in enumerate(row_mask) if is_selected})


def _find_failing_samples(
    samples: _BatchSamples, is_failing: Callable[[Any], bool], suspects: list[int]
) -> list[int] | None:
    """Returns the positions of the samples that each make the step fail, and without which it passes.

    Args:
        samples: The batch that fails.
        is_failing: Runs the step on a batch, and returns whether it fails.
        suspects: The positions to try first.

    Returns:
        ``[]`` if the failure depends on the other samples too, and ``None`` if the search is inconclusive.

    """
    all_positions = set(range(samples.size))
    candidates = [all_positions - set(suspects)] if suspects else []
    candidates += islice(_generate_partitions(samples.size), _MAX_PARTITION_TRIALS)
    baseline = next((subset for subset in candidates if subset and not is_failing(samples.keep_only(subset))), None)
    if baseline is None:
        return None

    def bisect_positions(positions: list[int]) -> list[int]:
        if not is_failing(samples.keep_only(baseline.union(positions), fillers=baseline)):
            return []
        if len(positions) < 2:
            return positions
        middle = len(positions) // 2
        return bisect_positions(positions[:middle]) + bisect_positions(positions[middle:])

    failing = bisect_positions(sorted(all_positions - baseline))
    passing = all_positions.difference(failing)
    if not failing or (passing != baseline and is_failing(samples.keep_only(passing))):
        return None
    # If a statistic of the whole batch fails, the result depends on the fillers, and no single sample is the cause.
    fillers = [] if suspects else sorted(passing)[:_MAX_FILLER_TRIALS]
    return failing if all(is_failing(samples.keep_only(failing, [filler])) for filler in fillers) else []


def _generate_partitions(size: int) -> Iterator[set[int]]:
    """Yields the positions in each half of a batch of ``size`` samples, then in each quarter, then one by one."""
    for length in dict.fromkeys((size // 2, size // 4, 1)):
        if 0 < length < size:
            yield from (set(range(start, min(start + length, size))) for start in range(0, size, length))


def _find_outlier_samples(samples: _BatchSamples, compute_score: Callable[[Any], float]) -> list[int]:
    """Returns the positions whose score is far above the median. Each sample is scored in a batch of its own copies."""
    scores = [compute_score(samples.keep_only([position])) for position in range(samples.size)]
    if not scores:
        return []
    median = median_low(scores)
    deviation = median_low([abs(score - median) for score in scores])
    margin = max(_OUTLIER_DEVIATIONS * deviation, abs(median), _OUTLIER_MIN_SHARE * (max(scores) - median))
    return [position for position, score in enumerate(scores) if score - median > margin]
