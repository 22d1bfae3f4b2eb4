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
"""The log of lost data: one JSON line for each invalid batch and each unreadable sample."""

import bisect
import inspect
import json
import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fsspec.core import url_to_fs
from torch.utils.data import ConcatDataset, StackDataset, Subset

from lightning.fabric.invalid_loss.data_errors import _normalize_index, _SampleIndex
from lightning.fabric.utilities.atomic_write import _create_directory
from lightning.pytorch.utilities.batch_tracking import _BatchLocation

log = logging.getLogger(__name__)

_LOG_FILE_NAME = "lost-v1-rank={}.jsonl"  # the version changes only if an existing key changes its meaning
_LOG_FILE_PATTERN = re.compile(_LOG_FILE_NAME.replace(".", r"\.").format(r"\d+"))
_READ_CHUNK_BYTES = 2**16
_REQUIRED_KEYS = frozenset({"stage", "epoch", "reason", "error", "indices", "base_indices"})


class _LostDataLog:
    """Appends to the file of one rank. It opens the file for each line, so that a killed process loses none."""

    def __init__(self) -> None:
        self._has_reported_write_error = False
        self._has_reported_sample_id_error = False

    def append(
        self,
        directory: str,
        location: _BatchLocation,
        stage: str,
        global_step: int,
        rank: int,
        reason: str,
        error: str | None,
    ) -> None:
        """Writes the line for the batch or sample at ``location``. Logs the first failed write, and never raises."""
        line = {
            "stage": stage,
            "epoch": location.epoch,
            "global_step": global_step,
            "batch_idx": location.batch_idx,
            "rank": rank,
            "reason": reason,
            "error": error,
            "indices": location.indices,
            "base_indices": _get_base_indices(location.dataset, location.indices),
            "sample_ids": self._get_sample_ids(location),
        }
        if location.dataloader_idx is not None:
            line["dataloader_idx"] = location.dataloader_idx
        path = posixpath.join(directory, _LOG_FILE_NAME.format(rank))
        try:
            _create_directory(directory)
            filesystem, name = url_to_fs(path)
            with filesystem.open(name, "ab" if filesystem.exists(name) else "wb") as file:
                file.write(f"{json.dumps(line)}\n".encode())
        except Exception as write_error:
            if not self._has_reported_write_error:
                log.warning(
                    f"`InvalidBatchRecorder` could not append to {path}: {write_error!r}. Training continues, and"
                    " further failures are not reported. Check that `dirpath` is writable and supports appending."
                )
            self._has_reported_write_error = True

    def _get_sample_ids(self, location: _BatchLocation) -> list[_SampleIndex | None] | None:
        """Returns the ID of each sample at ``location``, or ``None`` if none has one. Logs the first exception."""
        sample_ids: list[_SampleIndex | None] = []
        for index in location.indices or ():
            try:
                sample_id = _find_sample_id(location.dataset, index)
                sample_ids.append(None if sample_id is None else _normalize_index(sample_id))
            except Exception as error:
                sample_ids.append(None)
                if not self._has_reported_sample_id_error:
                    log.warning(
                        f"`get_sample_id` raised {error!r} for index {index!r} of the loader's dataset. Such samples"
                        " are logged without an ID, and further errors are not reported."
                    )
                self._has_reported_sample_id_error = True
        return sample_ids if any(sample_id is not None for sample_id in sample_ids) else None


def _read_log_lines(directory: str) -> Iterator[dict[str, Any] | None]:
    """Yields the parsed lines of all ranks in ``directory``, if it exists, and ``None`` for each malformed line."""
    filesystem, name = url_to_fs(directory)
    if not filesystem.exists(name):
        return
    if filesystem.isfile(name):
        raise NotADirectoryError(f"{directory} is a file. Pass the `dirpath` of the `InvalidBatchRecorder`.")
    for path in sorted(filesystem.ls(name, detail=False)):
        if not _LOG_FILE_PATTERN.fullmatch(posixpath.basename(path)):
            continue
        with filesystem.open(path, "rb") as file:
            remainder = b""
            while chunk := file.read(_READ_CHUNK_BYTES):
                *texts, remainder = (remainder + chunk).split(b"\n")
                yield from _parse_lines(texts)
            if remainder:
                yield from _parse_lines([remainder])


def _parse_lines(texts: list[bytes]) -> list[dict[str, Any] | None]:
    """Returns the parsed line for each of ``texts``, or ``None`` for one that is malformed."""
    try:
        lines = json.loads(b"[" + b",".join(texts) + b"]")  # one call is about twice as fast as one for each line
    except ValueError:
        lines = []
    if len(lines) == len(texts):
        return [line if isinstance(line, dict) and line.keys() >= _REQUIRED_KEYS else None for line in lines]
    if len(texts) == 1:
        return [None]
    return [line for text in texts for line in _parse_lines([text])]


def _find_sample_id(dataset: Any, index: Any) -> Any:
    """Returns the ID of ``dataset[index]`` from the outermost ``get_sample_id``, or ``None``."""
    is_wrapper = isinstance(dataset, (Subset, ConcatDataset, StackDataset))
    # A wrapper whose `__getattr__` forwards to the inner dataset would pass it an unmapped index.
    if inspect.getattr_static(dataset, "get_sample_id", None) or (not is_wrapper and hasattr(dataset, "get_sample_id")):
        return dataset.get_sample_id(index)
    if not is_wrapper or not isinstance(index, int):  # a subclass with custom keys has an unknown mapping
        return None
    if isinstance(dataset, Subset):
        return _find_sample_id(dataset.dataset, _normalize_index(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        index %= len(dataset)
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        offset = dataset.cumulative_sizes[part - 1] if part else 0
        return _find_sample_id(dataset.datasets[part], index - offset)
    for member in dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets:
        if (sample_id := _find_sample_id(member, index)) is not None:
            return sample_id
    return None


def _get_base_indices(dataset: Any, indices: Sequence[Any] | None) -> list[_SampleIndex] | None:
    """Maps ``indices`` through all ``Subset`` layers of ``dataset``. Returns ``None`` if that is not possible."""
    if indices is None:
        return None
    while isinstance(dataset, Subset):
        try:
            indices = [dataset.indices[index] for index in indices]
        except (TypeError, IndexError):  # a subclass with custom keys
            return None
        dataset = dataset.dataset
    return [_normalize_index(index) for index in indices]
