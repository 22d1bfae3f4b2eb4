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
"""Iterates over a shallow copy of the user's loader that has a proxy dataset, so that the original stays unmodified."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, get_worker_info

from lightning.fabric.invalid_loss.data_errors import _FetchResult
from lightning.fabric.invalid_loss.dataloader_internals import _find_iterator_in_traceback
from lightning.fabric.invalid_loss.dataset_proxies import (
    _attach_fetch_result,
    _CatchingIterator,
    _is_from_pytorch,
    _IterableDatasetProxy,
    _MapDatasetProxy,
)
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.fabric.invalid_loss.worker_monitor import _AnnotatingSigchldHandler, _SharedIndices, _WorkerMonitor
from lightning.fabric.utilities.exceptions import MisconfigurationException

_READABLE_BATCH_COUNT = 64


def _get_unsupported_loader_reason(loader: Any) -> str | None:
    """Returns why the samples of ``loader`` cannot be read by index, and the remedy, or ``None`` if they can."""
    name = type(loader).__name__
    if isinstance(loader, IterableDataset) or isinstance(getattr(loader, "dataset", None), IterableDataset):
        return (
            f"this `{name}` reads an `IterableDataset`, whose samples have no indices. Handle errors inside that"
            " dataset, with a `try` around the decoding or with its library's handler, and set `bad_samples=None`"
        )
    if not isinstance(loader, DataLoader):
        return (
            f"`{name}` is not a `DataLoader`. Pass a `DataLoader` over a map-style dataset, or set `bad_samples=None`"
        )
    if isinstance(loader.dataset, MapDataPipe):
        return "its dataset is a `MapDataPipe`. Wrap that in a plain `Dataset`, or set `bad_samples=None`"
    if not _is_loader_copyable(loader):
        return (
            f"`{name}` overrides `__iter__`, `_get_iterator`, `__del__`, `dataset` or `collate_fn`. Use a plain"
            " `DataLoader` or a `StatefulDataLoader` and move that code to its `collate_fn` or sampler, or set"
            " `bad_samples=None`"
        )
    return None


def _check_bad_samples_support(loader: Any) -> None:
    """Raises ``MisconfigurationException`` if the option ``bad_samples`` does not support ``loader``."""
    if reason := _get_unsupported_loader_reason(loader):
        raise MisconfigurationException(f"`InvalidLossPolicy(bad_samples=...)` does not support this loader: {reason}.")


def _is_loader_copyable(loader: Any) -> bool:
    """Returns whether a shallow copy would use the attributes set on it, and could be freed without side effects."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, (IterDataPipe, MapDataPipe)):
        return False
    cls = type(loader)
    has_property = any(isinstance(getattr(cls, name, None), property) for name in ("dataset", "collate_fn"))
    has_default_iterator = _is_from_pytorch(cls.__iter__) and _is_from_pytorch(cls._get_iterator)
    return has_default_iterator and not has_property and not hasattr(cls, "__del__")


class _LoaderWrapper:
    """Yields each batch of ``loader`` together with its :class:`_FetchResult`.

    For a ``DataLoader``, exceptions are caught where the dataset and the ``collate_fn`` run, which may be in a worker.
    An exception that still propagates is a failure of the loader itself. For any other iterable, they are caught
    around ``next``.

    Args:
        loader: The user's loader.
        policy: Has the options ``bad_samples``, ``outage_seconds``, ``read_timeout`` and ``catch``.

    Attributes:
        readable_indices: The indices of recent batches that were read without an error.
        persistent_iterator: The iterator that the next epoch reuses, if the loader has persistent workers.
        worker_monitor: Inspects the latest iterator's workers. It is ``None`` without workers or ``bad_samples``.
        truncation_causes: The exception of each stream, or worker's part of one, that ended directly after it.
        has_iterator_error: Whether a stream has raised in this epoch, and may therefore end early.
        final_batch_count: The number of batches, failed ones included, after which the loader ended in this epoch.
        should_prefetch_after_error: Whether to read one batch ahead once a stream has raised, to detect its end early.

    Raises:
        MisconfigurationException: If ``bad_samples`` is set and does not support ``loader``.

    """

    def __init__(self, loader: Any, policy: InvalidLossPolicy) -> None:
        if policy.bad_samples is not None:
            _check_bad_samples_support(loader)
        self.loader = loader
        self.readable_indices: deque[list[Any]] = deque(maxlen=_READABLE_BATCH_COUNT)
        self.persistent_iterator: Iterator | None = None
        self.worker_monitor: _WorkerMonitor | None = None
        self.should_prefetch_after_error = False
        self._policy = policy
        self.start_epoch()

    def start_epoch(self) -> None:
        """Resets the attributes that describe the current epoch."""
        self.truncation_causes: list[str] = []
        self.has_iterator_error = False
        self.final_batch_count: int | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[tuple[Any, _FetchResult]]:
        if _is_loader_copyable(self.loader):
            return _LoaderIterator(self, self._iterate_over_copy())
        return _LoaderIterator(self, map(_attach_fetch_result, _CatchingIterator(self.loader, self._policy.catch)))

    def iterate_and_annotate_errors(self, loader_name: str) -> Iterator[tuple[Any, _FetchResult]]:
        """Iterates like ``iter``, and adds the samples that a dead worker was reading to the error that it causes.

        This is for a program's own loop. The ``Trainer`` annotates the error when it handles it.

        """
        try:
            iterator = iter(self)
            if self.worker_monitor is not None:
                _AnnotatingSigchldHandler.register(self.worker_monitor, loader_name)
            yield from iterator
        except Exception as error:
            if self.worker_monitor is not None:
                self.worker_monitor.annotate_error(error, loader_name)
            raise

    def wait_for_worker_exit(self, error: Exception) -> None:
        """Lets a dying worker exit before the loader's ``error`` propagates, so that its exit code is known."""
        if self.worker_monitor is not None:
            self.worker_monitor.wait_for_exit_code(error)

    def _iterate_over_copy(self) -> Iterator[tuple[Any, _FetchResult]]:
        """Returns the iterator of a shallow copy of the loader whose dataset is a proxy."""
        loader = self.loader
        # A `StatefulDataLoader` gets its state from its iterator, so the original must hold the copy's iterator.
        is_stateful = hasattr(loader, "next_iter_state")
        if is_stateful and loader._iterator is not self.persistent_iterator:
            self.persistent_iterator = None
            if loader._initial_iter_for_state_dict:  # `state_dict` has created an iterator, which is still unused.
                loader.load_state_dict(loader.state_dict())
        is_monitored = self._policy.bad_samples is not None and loader.num_workers > 0
        shared_indices = _SharedIndices(loader.num_workers) if is_monitored else None
        overrides: dict[str, Any] = {"worker_init_fn": partial(_init_worker, loader.worker_init_fn)}
        if isinstance(loader.dataset, IterableDataset):
            proxy = _IterableDatasetProxy(loader, self._policy.catch)
            overrides["dataset"] = proxy
            overrides["collate_fn"] = proxy.collate_samples
        else:
            overrides["dataset"] = _MapDatasetProxy(loader, self._policy, self.readable_indices, shared_indices)
            overrides["collate_fn"] = tuple  # returns the proxy's items unchanged
        loader_copy = object.__new__(type(loader))
        vars(loader_copy).update(vars(loader), **overrides, _iterator=self.persistent_iterator)
        try:
            iterator = iter(loader_copy)
        except Exception as error:  # A worker can die on its first sample before `iter` returns.
            if shared_indices is not None:
                self._monitor_workers(_find_iterator_in_traceback(error), shared_indices)
                self.wait_for_worker_exit(error)
            raise
        if shared_indices is not None:
            self._monitor_workers(iterator, shared_indices)
        self.persistent_iterator = loader_copy._iterator
        if is_stateful:
            vars(loader).update({name: value for name, value in vars(loader_copy).items() if name not in overrides})
        return iterator

    def _monitor_workers(self, iterator: Any, shared_indices: _SharedIndices) -> None:
        """Sets ``worker_monitor``, unless ``iterator`` has persistent workers, which keep their first shared memory."""
        if iterator is None:
            return
        if self.worker_monitor is None or self.worker_monitor.iterator_ref() is not iterator:
            self.worker_monitor = _WorkerMonitor(iterator, shared_indices)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "persistent_iterator": None, "worker_monitor": None}


class _LoaderIterator:
    """Iterates over a :class:`_LoaderWrapper` in the main process. Unlike a generator, it continues after an error."""

    def __init__(self, wrapper: _LoaderWrapper, iterator: Iterator[Any]) -> None:
        self._wrapper = wrapper
        self._iterator = iterator
        self._batch_count = 0
        self._has_workers = bool(getattr(wrapper.loader, "num_workers", 0))
        self._prefetched: list[tuple[Any, _FetchResult]] = []

    def __iter__(self) -> Iterator[tuple[Any, _FetchResult]]:
        return self

    def __next__(self) -> tuple[Any, _FetchResult]:
        try:
            item = self._prefetched.pop() if self._prefetched else self._fetch_batch()
        except Exception as error:
            self._wrapper.wait_for_worker_exit(error)
            raise
        if self._wrapper.should_prefetch_after_error and self._wrapper.has_iterator_error:
            with suppress(StopIteration):
                self._prefetched.append(self._fetch_batch())
        return item

    def _fetch_batch(self) -> tuple[Any, _FetchResult]:
        """Returns the next batch and its result, and updates the wrapper's description of the epoch."""
        wrapper = self._wrapper
        # A `for` loop would call `iter`, which restarts the iterators of some loaders.
        while (item := next(self._iterator, None)) is not None:
            batch, result = item
            wrapper.has_iterator_error |= result.is_iterator_error
            if result.truncation_cause is not None:
                wrapper.truncation_causes.append(result.truncation_cause)
                continue
            if self._has_workers and result.indices and not result.is_batch_missing:
                wrapper.readable_indices.append(result.indices)  # for the workers of the next epoch
            self._batch_count += 1
            return batch, result
        if wrapper.final_batch_count is None:
            wrapper.final_batch_count = self._batch_count
        raise StopIteration

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": iter(())}


def _init_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Sets ``get_worker_info().dataset`` to the user's dataset in place of the proxy, and calls ``worker_init_fn``."""
    worker_info: Any = get_worker_info()
    object.__setattr__(worker_info, "dataset", worker_info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
