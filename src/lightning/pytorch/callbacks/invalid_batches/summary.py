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
"""Summarizes the log of lost data, and infers which samples are bad."""

import itertools
import math
from array import array
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning.fabric.invalid_loss.data_errors import _SampleIndex
from lightning.fabric.invalid_loss.status import _GRADIENT_REASONS, _INCONCLUSIVE_REASONS
from lightning.pytorch.callbacks.invalid_batches.lost_data_log import _read_log_lines

_STAGES = ("train", "validate", "test")
_MAX_FALSE_DISCOVERY_RATE = 0.2
_MIN_INT64 = -(2**63)
_MAX_PRINTED_SUSPECTS = 10
_MAX_PRINTED_ERROR_LENGTH = 60


@dataclass(frozen=True, repr=False)
class LostDataSummary:
    """The invalid batches and unreadable samples in the JSON Lines files of a directory. It prints as a short table.

    Attributes:
        dirpath: The directory.
        counts: The number of lines for each ``(stage, reason)``.
        errors: The first error for each ``(stage, reason)`` that has one.
        suspects: For each ``(stage, dataloader_idx)`` that has suspect samples, maps their ``base_indices`` to their
            sample IDs, which are ``None`` if the dataset has no ``get_sample_id``. A single loader has the index 0.
        malformed_line_count: The number of lines that could not be parsed, such as one cut off by a full disk.

    """

    dirpath: str
    counts: dict[tuple[str, str], int]
    errors: dict[tuple[str, str], str]
    suspects: dict[tuple[str, int], dict[int | str, int | str | None]]
    malformed_line_count: int

    @property
    def suspect_indices(self) -> list[int | str]:
        """The sorted ``base_indices`` of the suspect training samples. With several loaders, those of the first."""
        return self.get_suspect_indices("train")

    def get_suspect_indices(self, stage: str, dataloader_idx: int = 0) -> list[int | str]:
        """Returns the sorted ``base_indices`` of the suspect samples of one loader.

        Raises:
            ValueError: If ``stage`` is not ``"train"``, ``"validate"`` or ``"test"``.

        """
        if stage not in _STAGES:
            raise ValueError(f"`stage={stage!r}` is not a stage. Pass one of {', '.join(map(repr, _STAGES))}.")
        return list(self.suspects.get((stage, dataloader_idx), ()))

    def __repr__(self) -> str:
        if self.counts:
            lines = [*self._format_table(), *self._format_suspects()]
        else:
            lines = [f"No invalid batch or unreadable sample is logged in {self.dirpath}."]
        if self.malformed_line_count:
            lines.append(f"Malformed lines that were skipped: {self.malformed_line_count}")
        return "\n".join(lines)

    def _format_table(self) -> list[str]:
        """Returns a header, and one row for each stage and reason."""
        rows = [("stage", "reason", "count", "first error")]
        for (stage, reason), count in self.counts.items():
            error = self.errors.get((stage, reason), "").partition("\n")[0]
            if len(error) > _MAX_PRINTED_ERROR_LENGTH:
                error = error[:_MAX_PRINTED_ERROR_LENGTH] + "..."
            rows.append((stage, reason, str(count), error))
        stage_width, reason_width, count_width, _ = (max(map(len, column)) for column in zip(*rows))
        return [
            f"{stage:<{stage_width}}  {reason:<{reason_width}}  {count:>{count_width}}  {error}".rstrip()
            for stage, reason, count, error in rows
        ]

    def _format_suspects(self) -> list[str]:
        """Returns one line for each loader that has suspect samples."""
        if not self.suspects:
            return [
                "No suspect sample. Identifying one in an invalid batch takes several shuffled epochs, or `explain`."
            ]
        lines = []
        for (stage, dataloader_idx), sample_ids in self.suspects.items():
            names = [
                repr(index) if sample_id is None else f"{index!r} ({sample_id})"
                for index, sample_id in itertools.islice(sample_ids.items(), _MAX_PRINTED_SUSPECTS)
            ]
            if len(sample_ids) > len(names):
                names.append(f"and {len(sample_ids) - len(names)} more")
            loader = f"{stage}, loader {dataloader_idx}" if dataloader_idx else stage
            lines.append(f"Suspect indices ({loader}): {', '.join(names)}")
        return lines


@dataclass
class _EpochEntries:
    """One entry for each sample of each invalid batch in an epoch, as parallel arrays to keep a long log small."""

    encoded_indices: array = field(default_factory=lambda: array("q"))
    group_numbers: array = field(default_factory=lambda: array("q"))


class _SuspectFinder:
    """Infers the bad samples of one loader from its lines.

    A line that is about a single sample makes it a suspect. Any other line defines a *group* of samples, at least one
    of which caused the failure: an invalid batch, or all batches of an accumulation window with a bad gradient. A bad
    sample is in such a group in every epoch, but a good one only by chance. So a sample is also a suspect if it recurs
    in more epochs than chance explains, and in more than any other sample of one of its groups.

    """

    def __init__(self) -> None:
        self._direct_suspects: set[_SampleIndex] = set()
        self._sample_ids: dict[_SampleIndex, Any] = {}
        self._key_codes: defaultdict[_SampleIndex, int] = defaultdict(itertools.count(_MIN_INT64).__next__)
        self._group_counter = itertools.count()
        self._window_numbers: defaultdict[tuple[int, int], int] = defaultdict(self._group_counter.__next__)
        self._entries_by_epoch: defaultdict[int, _EpochEntries] = defaultdict(_EpochEntries)
        self._max_loader_index = 0

    def add_line(self, line: dict[str, Any]) -> None:
        """Adds the evidence in a parsed ``line``. A line without indices, or about a masked batch, has none."""
        base_indices = line["base_indices"]
        reason = line["reason"]
        if not base_indices or reason == "zero_weight":
            return
        if sample_ids := line.get("sample_ids"):
            self._sample_ids.update(zip(base_indices, sample_ids))
        if len(base_indices) == 1 and reason not in _INCONCLUSIVE_REASONS:
            self._direct_suspects.add(base_indices[0])
            return
        if reason in _GRADIENT_REASONS and "global_step" in line:
            group_number = self._window_numbers[line["epoch"], line["global_step"]]
        else:
            group_number = next(self._group_counter)
        entries = self._entries_by_epoch[line["epoch"]]
        entries.encoded_indices.extend(self._encode_indices(base_indices))
        entries.group_numbers.extend(array("q", [group_number]) * len(base_indices))
        with suppress(TypeError):  # string keys do not bound the dataset's length
            self._max_loader_index = max(self._max_loader_index, *line["indices"])

    def find_suspects(self) -> dict[_SampleIndex, Any]:
        """Returns the sample ID of each suspect, or ``None``, sorted by its index."""
        indices = self._direct_suspects.union(self._find_recurring_samples())
        sorted_indices = sorted(indices, key=lambda index: (isinstance(index, str), index))
        return {index: self._sample_ids.get(index) for index in sorted_indices}

    def _encode_indices(self, indices: list[_SampleIndex]) -> array:
        """Returns ``indices`` as 64-bit integers. A string or a larger integer gets a code from ``_MIN_INT64`` on."""
        try:
            return array("q", indices)
        except (TypeError, OverflowError):
            if len(indices) == 1:
                return array("q", [self._key_codes[indices[0]]])
            return array("q", [self._encode_indices([index])[0] for index in indices])

    def _find_recurring_samples(self) -> list[_SampleIndex]:
        """Returns the indices of the samples that their recurrence in groups makes suspects."""
        epochs = list(self._entries_by_epoch.values())
        if len(epochs) < 2:
            return []
        # For each entry, `samples` has the position of its index in `distinct_indices`.
        encoded_indices = torch.cat([_view_as_tensor(entries.encoded_indices) for entries in epochs])
        distinct_indices, samples = encoded_indices.unique(return_inverse=True)
        epoch_counts = torch.zeros_like(distinct_indices)
        for epoch_samples in samples.split([len(entries.encoded_indices) for entries in epochs]):
            # Indexed assignment counts a sample once, even if a resumed run has logged its batch twice.
            epoch_counts[epoch_samples] += 1
        dataset_length = max(len(epoch_counts), self._max_loader_index + 1)  # a lower bound
        min_epoch_count = _find_significant_epoch_count(epoch_counts, len(epochs), dataset_length)
        if min_epoch_count is None:
            return []

        groups = torch.cat([_view_as_tensor(entries.group_numbers) for entries in epochs])
        is_significant = epoch_counts[samples] >= min_epoch_count
        samples = samples[is_significant]
        groups = groups[is_significant]
        counts = epoch_counts[samples]
        is_most_frequent = counts == _reduce_by_group(counts, groups, "amax")
        samples = samples[is_most_frequent]
        groups = groups[is_most_frequent]
        has_no_tie = _reduce_by_group(samples, groups, "amin") == _reduce_by_group(samples, groups, "amax")
        keys_by_code = {code: key for key, code in self._key_codes.items()}
        return [keys_by_code.get(code, code) for code in distinct_indices[samples[has_no_tie].unique()].tolist()]


def _reduce_by_group(values: Tensor, groups: Tensor, reduction: str) -> Tensor:
    """Returns for each of ``values`` the ``reduction`` of all values that have the same entry in ``groups``."""
    results = values.new_zeros(int(groups.max()) + 1)
    return results.scatter_reduce_(0, groups, values, reduction, include_self=False)[groups]


def _view_as_tensor(numbers: array) -> Tensor:
    return torch.frombuffer(numbers, dtype=torch.int64)


def _find_significant_epoch_count(epoch_counts: Tensor, num_epochs: int, dataset_length: int) -> int | None:
    """Returns the lowest epoch count, of at least 2, that few samples would reach by chance, or ``None``.

    By chance, a sample's count is binomial. A count qualifies if the number of samples that are expected to reach it is
    at most ``_MAX_FALSE_DISCOVERY_RATE`` times the number that do.

    Args:
        epoch_counts: For each logged sample, the number of epochs in which it is in a group.
        num_epochs: The number of epochs that have any group.
        dataset_length: The number of samples that could have been logged.

    """
    probability = int(epoch_counts.sum()) / (num_epochs * dataset_length)
    if probability >= 1:
        return None
    histogram = epoch_counts.bincount(minlength=num_epochs + 1).tolist()
    significant_count = None
    observed = 0
    expected = 0.0
    for count in range(num_epochs, 1, -1):
        observed += histogram[count]
        expected += dataset_length * _compute_binomial_probability(count, num_epochs, probability)
        if observed and expected <= _MAX_FALSE_DISCOVERY_RATE * observed:
            significant_count = count
    return significant_count


def _compute_binomial_probability(successes: int, trials: int, probability: float) -> float:
    """Returns the binomial probability mass. It is computed from logarithms, which cannot overflow."""
    failures = trials - successes
    log_combinations = math.lgamma(trials + 1) - math.lgamma(successes + 1) - math.lgamma(failures + 1)
    return math.exp(log_combinations + successes * math.log(probability) + failures * math.log1p(-probability))


def _summarize_log(directory: str) -> LostDataSummary:
    """Returns the summary of all ranks' files in ``directory``, which are read once, line by line."""
    counts: Counter[tuple[str, str]] = Counter()
    errors: dict[tuple[str, str], str] = {}
    finders: defaultdict[tuple[str, int], _SuspectFinder] = defaultdict(_SuspectFinder)
    malformed_line_count = 0
    for line in _read_log_lines(directory):
        if line is None:
            malformed_line_count += 1
            continue
        key = (line["stage"], line["reason"])
        counts[key] += 1
        if line["error"]:
            errors.setdefault(key, line["error"])
        finders[line["stage"], line.get("dataloader_idx", 0)].add_line(line)

    sorted_counts = dict(sorted(counts.items(), key=lambda item: (_STAGES.index(item[0][0]), -item[1])))
    suspects = {}
    for loader in sorted(finders, key=lambda loader: (_STAGES.index(loader[0]), loader[1])):
        if sample_ids := finders[loader].find_suspects():
            suspects[loader] = sample_ids
    return LostDataSummary(directory, sorted_counts, errors, suspects, malformed_line_count)
