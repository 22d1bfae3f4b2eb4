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
"""Proxies for a loader's dataset that load, collate and handle errors in the process in which the dataset runs."""

import operator
import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    get_worker_info,
)

from lightning.fabric.invalid_loss.data_errors import (
    _call_and_capture,
    _CapturedException,
    _CatchTypes,
    _FetchResult,
    _normalize_index,
    _should_catch,
)
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.fabric.invalid_loss.read_timeout import _ReadWatchdog
from lightning.fabric.invalid_loss.sample_retry import _BadSampleError, _RetryingReader, _UnreadableDatasetError
from lightning.fabric.invalid_loss.worker_monitor import _SharedIndices
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful

_MAX_REPLACEMENT_DRAWS = 100
_MAX_BULK_ATTEMPTS = 50


class _MapDatasetProxy:
    """Replaces a loader's map-style dataset and ``collate_fn``. Each item is a batch and its :class:`_FetchResult`.

    A *bulk read* is one call of the dataset for a whole batch: ``__getitems__``, or ``__getitem__`` with a list.

    Args:
        loader: The user's loader.
        policy: Has the options ``bad_samples``, ``outage_seconds``, ``read_timeout`` and ``catch``.
        readable_indices: The indices of recent batches that were read without an error. The proxy updates it.
        shared_indices: Where a worker stores the indices that it is reading, or ``None`` if that is not needed.

    """

    def __init__(
        self,
        loader: DataLoader,
        policy: InvalidLossPolicy,
        readable_indices: deque[list[Any]],
        shared_indices: _SharedIndices | None = None,
    ) -> None:
        self.dataset: Any = loader.dataset
        self._collate_fn = loader.collate_fn
        self._policy = policy
        self._readable_indices = readable_indices
        self._sampler_indices = _get_sampler_indices(loader)
        # Torch's own seed may differ between the ranks that share a batch.
        self._seed = os.environ.get("PL_GLOBAL_SEED", "0")
        self._is_unbatched = loader.batch_sampler is None and not isinstance(loader.sampler, BatchSampler)
        self._shared_indices = shared_indices
        self._watchdog = None if policy.read_timeout is None else _ReadWatchdog(policy.read_timeout)
        self._is_monitored = self._shared_indices is not None or self._watchdog is not None
        self._get_sample = partial(operator.getitem, self.dataset)
        self._get_batch = None
        if loader.batch_sampler is None:
            if not self._is_unbatched:
                self._get_batch = self._get_sample
        elif getattr(self.dataset, "__getitems__", None) and not (
            self._is_monitored and _is_plain_subset(self.dataset)
        ):
            self._get_batch = partial(_call_method, self.dataset, "__getitems__")
        _forward_state_methods(self, self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> tuple[Any, _FetchResult]:
        """Called by a loader with ``batch_size=None``, whose sampler yields an index or a list of them."""
        return self.__getitems__([index] if self._is_unbatched else index)

    def __getitems__(self, request: Any) -> tuple[Any, _FetchResult]:
        result = _FetchResult()
        load_fn = self._load_monitored_batch if self._is_monitored else self._load_batch
        batch, exception = _call_and_capture(load_fn, self._policy.catch, request, result)
        if exception is not None:
            result.exception = exception
        return batch, result

    def _load_monitored_batch(self, request: Any, result: _FetchResult) -> Any:
        """Calls :meth:`_load_batch` with the watchdog active, and then clears the shared indices."""
        try:
            with nullcontext() if self._watchdog is None else self._watchdog.activate():
                batch = self._load_batch(request, result)
        except Exception:  # `SystemExit` ends the worker, so the indices must remain.
            self._share_indices([])
            raise
        self._share_indices([])
        return batch

    def _load_batch(self, request: Any, result: _FetchResult) -> Any:
        """Returns the collated batch for the indices in ``request``, or ``None``, and fills in ``result``."""
        dataset = self.dataset
        indices = [*request]
        result.indices = indices
        samples: Any = []
        try:
            if self._get_batch is not None:
                samples = self._call_dataset(
                    self._get_batch, request if hasattr(request, "__len__") else indices, indices
                )
            elif self._is_monitored:
                self._read_monitored_samples(indices, samples)
            else:
                for index in indices:
                    samples.append(dataset[index])
        except Exception:
            if self._policy.bad_samples is None:
                raise
        else:
            self._readable_indices.append(indices)
            return self._collate_samples(samples, indices)

        try:
            if self._get_batch is None:
                samples = self._retry_failed_samples(result, samples)
            else:
                samples = self._retry_bulk_read(result)
        except _UnreadableDatasetError as error:
            result.fatal_error = str(error)  # It is raised later, on all ranks together.
        return None if result.is_batch_missing else self._collate_samples(samples, result.indices)

    def _read_monitored_samples(self, indices: list[Any], samples: list[Any]) -> None:
        """Appends the samples at ``indices`` to ``samples``. It is faster than :meth:`_call_dataset` for each one."""
        record = None if self._shared_indices is None else self._shared_indices.write(indices)
        for position, index in enumerate(indices):
            if record is not None:
                record.position = position
            if self._watchdog is None:
                samples.append(self.dataset[index])
            else:
                samples.append(self._watchdog.call(self._get_sample, index, (index,)))

    def _call_dataset(
        self, read_fn: Callable[[Any], Any], request: Any, indices: Sequence[Any], extra_seconds: float = 0.0
    ) -> Any:
        """Returns ``read_fn(request)``, which reads ``indices``. ``extra_seconds`` extends ``read_timeout``."""
        if self._shared_indices is not None:
            self._shared_indices.write(indices)
        if self._watchdog is None:
            return read_fn(request)
        return self._watchdog.call(read_fn, request, indices, extra_seconds)

    def _collate_samples(self, samples: Any, indices: list[Any]) -> Any:
        self._share_indices(indices)
        return self._collate_fn(samples[0] if self._is_unbatched else samples)

    def _share_indices(self, indices: list[Any]) -> None:
        if self._shared_indices is not None:
            self._shared_indices.write(indices)

    def _retry_failed_samples(self, result: _FetchResult, loaded_samples: list[Any]) -> list[Any]:
        """Reads the samples after ``loaded_samples`` one by one, drops or replaces bad ones, and updates ``result``.

        Returns:
            The samples of the batch.

        Raises:
            _UnreadableDatasetError: If an outage does not end in time, or no replacement is readable.

        """
        batch_indices = result.indices
        samples_by_position = dict(enumerate(zip(batch_indices, loaded_samples)))
        if loaded_samples:
            self._readable_indices.append(batch_indices[: len(loaded_samples)])
        reader = self._create_retrying_reader(batch_indices)
        bad_positions = []
        for position in range(len(loaded_samples), len(batch_indices)):
            index = batch_indices[position]
            try:
                samples_by_position[position] = (index, reader.read_sample(index, batch_indices))
            except _BadSampleError as error:
                bad_positions.append(position)
                result.unreadable = [*result.unreadable, (_normalize_index(index), str(error))]
        if self._policy.bad_samples == "replace":
            for position in bad_positions:
                kept_indices = [index for index, _ in samples_by_position.values()]
                samples_by_position[position] = self._read_replacement(reader, batch_indices[position], kept_indices)
        entries = [samples_by_position[position] for position in sorted(samples_by_position)]
        result.dropped_count += len(batch_indices) - len(entries)
        result.indices = [index for index, _ in entries]
        return [sample for _, sample in entries]

    def _create_retrying_reader(self, batch_indices: list[Any]) -> _RetryingReader:
        has_integer_indices = bool(batch_indices) and isinstance(_normalize_index(batch_indices[0]), int)
        all_indices = range(sized_len(self.dataset) or 0) if has_integer_indices else ()
        search_indices = all_indices if self._sampler_indices is None else self._sampler_indices
        return _RetryingReader(
            self._read_single,
            self._readable_indices,
            search_indices=search_indices,
            dataset_indices=all_indices or search_indices,
            outage_seconds=self._policy.outage_seconds,
        )

    def _retry_bulk_read(self, result: _FetchResult) -> Any:
        """Finds the bad samples by single reads, and returns a bulk read of the others, or ``None`` if there are none.

        If reads fail at random, a bulk read of a large batch rarely succeeds. A list of samples is then assembled from
        the single reads. Only the dataset can build any other type of batch, so that gets many attempts.

        A healthy bulk read may be slower than ``read_timeout``, so each attempt also gets the time of the single reads.

        """
        assert self._get_batch is not None
        for remaining_attempts in reversed(range(_MAX_BULK_ATTEMPTS)):
            start_time = time.monotonic()
            single_reads = self._retry_failed_samples(result, [])
            extra_seconds = time.monotonic() - start_time
            if not single_reads:
                break
            try:
                return self._call_dataset(self._get_batch, list(result.indices), result.indices, extra_seconds)
            except Exception:
                if self._is_bulk_read_a_sample_list(single_reads, result.indices):
                    return [sample for (sample,) in single_reads]
                if not remaining_attempts:
                    raise  # Each sample is readable by itself, so the error is not that of a sample.
        return None

    def _is_bulk_read_a_sample_list(self, single_reads: list[Any], indices: list[Any]) -> bool:
        """Also reads two indices in bulk, because a list with one item could be a batch with one column."""
        assert self._get_batch is not None
        if all(type(single_read) is list and len(single_read) == 1 for single_read in single_reads):
            first_indices = indices[:2]
            with suppress(Exception):
                return len(self._call_dataset(self._get_batch, first_indices, first_indices)) == len(first_indices)
        return False

    def _read_single(self, index: Any) -> Any:
        """Returns the sample at ``index``, or a bulk read of that one index if batches are read in bulk."""
        if self._get_batch is None:
            return self._call_dataset(self._get_sample, index, (index,))
        return self._call_dataset(self._get_batch, [index], (index,))

    def _read_replacement(self, reader: _RetryingReader, bad_index: Any, kept_indices: list[Any]) -> tuple[Any, Any]:
        """Returns the index and the sample that replace ``bad_index`` in a batch that has ``kept_indices``."""
        for candidate in self._draw_replacement_indices(reader, bad_index, kept_indices):
            with suppress(_BadSampleError):  # A bad candidate is counted when the sampler requests it.
                return candidate, reader.read_sample(candidate, kept_indices)
        raise _UnreadableDatasetError(
            f"no readable sample was found to replace sample {_normalize_index(bad_index)!r}. Fix the dataset's code or"
            " files."
        )

    def _draw_replacement_indices(self, reader: _RetryingReader, bad_index: Any, kept_indices: list[Any]) -> Iterator:
        """Yields indices of the sampler, of the batch, and then of recent batches. The global RNG is not used."""
        generator = random.Random(f"{self._seed} {_normalize_index(bad_index)}")
        if self._sampler_indices is not None:
            excluded = {_normalize_index(index) for index in (bad_index, *kept_indices)}
            for _ in range(_MAX_REPLACEMENT_DRAWS):
                candidate = self._sampler_indices[generator.randrange(len(self._sampler_indices))]
                if _normalize_index(candidate) not in excluded:
                    yield candidate
        for indices in (kept_indices, reader.get_known_indices()):
            yield from generator.sample(indices, len(indices))


def _is_plain_subset(dataset: Any) -> bool:
    """Returns whether ``dataset`` is a ``Subset``, possibly nested, whose ``__getitems__`` only loops over samples."""
    while isinstance(dataset, Subset):
        cls = type(dataset)
        if cls.__getitem__ is not Subset.__getitem__ or cls.__getitems__ is not Subset.__getitems__:
            return False
        dataset = dataset.dataset
    return not callable(getattr(dataset, "__getitems__", None))


def _get_sampler_indices(loader: DataLoader) -> Sequence[Any] | None:
    """Returns all indices that the sampler of ``loader`` may yield, or ``None`` for a custom sampler.

    A replacement must be one of them, because a sampler may exclude a validation split or group samples by shape.

    """
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = getattr(sampler, "__wrapped__", sampler)  # A resumed run wraps the sampler to fast-forward it.
    if isinstance(sampler, BatchSampler) and _is_from_pytorch(type(sampler)):
        sampler = sampler.sampler
    elif loader.batch_sampler is not None:
        return None
    if isinstance(sampler, (list, tuple, range)):
        return sampler
    if not _is_from_pytorch(type(sampler)):
        return None
    if isinstance(sampler, SubsetRandomSampler):
        return sampler.indices
    source = sampler.dataset if isinstance(sampler, DistributedSampler) else getattr(sampler, "data_source", None)
    length = None if source is None else sized_len(source)
    return range(length) if length else None


def _is_from_pytorch(definition: Any) -> bool:
    """Returns whether torch or torchdata defines the class or function ``definition``."""
    return definition.__module__.startswith(("torch.utils.data.", "torchdata.stateful_dataloader."))


class _StreamEnd:
    """Marks that a stream ended directly after an exception, as a generator always does. ``cause`` summarizes it."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


class _CatchingIterator:
    """Yields a :class:`_CapturedException` for an item that fails, and a :class:`_StreamEnd` if no item follows it.

    Args:
        iterable: The stream.
        catch_types: The exceptions to catch.
        batch_size: The number of items per batch. Either marker is repeated to fill the rest of its batch.

    """

    def __init__(self, iterable: Iterable, catch_types: _CatchTypes, batch_size: int = 1) -> None:
        # If `iter` fails in a worker, the loader has failed, and not a batch.
        iterator, exception = _call_and_capture(iter, catch_types if get_worker_info() is None else (), iterable)
        self.iterator: Iterator = iterator if exception is None else iter([exception])
        self._catch_types = catch_types
        self._batch_size = batch_size
        self._item_count = 0
        self._marker: _CapturedException | _StreamEnd | None = None

    def __iter__(self) -> Iterator:
        return self

    def __next__(self) -> Any:
        is_filling_batch = self._marker is not None and self._item_count % self._batch_size
        item = self._marker if is_filling_batch else self._read_item()
        self._item_count += 1
        return item

    def _read_item(self) -> Any:
        previous_marker = self._marker
        self._marker = None
        try:
            item = next(self.iterator)
            if not isinstance(item, _CapturedException):
                return item
            self._marker = item
        except StopIteration:
            if not isinstance(previous_marker, _CapturedException):
                raise
            self._marker = _StreamEnd(previous_marker.summary)
        except Exception as error:
            if not _should_catch(error, self._catch_types):
                raise
            self._marker = _CapturedException(error, self._catch_types)
        return self._marker


class _IterableDatasetProxy(IterableDataset):
    """Replaces the ``IterableDataset`` of ``loader``. :meth:`collate_samples` replaces its ``collate_fn``."""

    def __init__(self, loader: DataLoader, catch_types: _CatchTypes) -> None:
        self.dataset: Any = loader.dataset
        self._collate_fn = loader.collate_fn
        self._catch_types = catch_types
        self._batch_size = loader.batch_size
        _forward_state_methods(self, self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        catching_iterator = _CatchingIterator(self.dataset, self._catch_types, self._batch_size or 1)
        _forward_state_methods(catching_iterator, catching_iterator.iterator)
        return catching_iterator

    def collate_samples(self, samples: Any) -> tuple[Any, _FetchResult]:
        """Returns the collated batch, or ``None`` if a sample or the ``collate_fn`` has failed, and its result."""
        last_sample = samples if self._batch_size is None else samples[-1]
        if isinstance(last_sample, (_CapturedException, _StreamEnd)):
            return _attach_fetch_result(last_sample)
        result = _FetchResult()
        batch, result.exception = _call_and_capture(self._collate_fn, self._catch_types, samples)
        return batch, result


def _attach_fetch_result(item: Any) -> tuple[Any, _FetchResult]:
    """Converts an ``item`` of a :class:`_CatchingIterator` to a batch, or ``None`` for a marker, and its result."""
    result = _FetchResult()
    if isinstance(item, _CapturedException):
        result.exception = item
    elif isinstance(item, _StreamEnd):
        result.truncation_cause = item.cause
    else:
        return item, result
    result.is_iterator_error = True
    return None, result


def _forward_state_methods(proxy: Any, original: Any) -> None:
    """Gives ``proxy`` the state methods of ``original``, if it has them. A ``StatefulDataLoader`` looks for them."""
    if isinstance(original, _Stateful):
        proxy.state_dict = partial(_call_method, original, "state_dict")
        proxy.load_state_dict = partial(_call_method, original, "load_state_dict")


def _call_method(instance: Any, method_name: str, *args: Any) -> Any:
    """Replaces a bound method, which is pickled by its function's name. A decorator may have changed that name."""
    return getattr(instance, method_name)(*args)
