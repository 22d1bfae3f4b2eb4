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
"""Records the position of this rank's training loaders, and restores it in new loaders."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.resume import diagnostics, resharding, samplers, streams
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES, CombinedLoader, _ModeIterator
from lightning.pytorch.utilities.rng_state import (
    _derive_seed,
    _deserialize_rng_state,
    _get_rng_state,
    _preserve_rng_state,
    _seed_host_rngs,
    _serialize_rng_state,
    _set_rng_state,
)

_MAX_PREFETCH_COUNT = 3


class _DataLoaderTracker:
    """Tracks the loaders from one call of ``train_dataloader``. ``CombinedLoader`` reads its batches through it.

    A loader without a length is prefetched, so its current state is ahead of the batch that is being trained on.

    Attributes:
        rng_states: The RNG state at each point that determines an order: ``"request"`` before ``train_dataloader``,
            ``"first iter"`` and ``"iter"`` before the first and the latest ``iter``, and ``"loader <index>"`` before
            the first batch of each loader.
        has_begun: Whether an epoch has started with the latest iterator.
        is_prefetched: Whether a loader has a state or is a replayable stream, and one has no length. It is known from
            the first read on.
        should_copy_states: Whether to copy the states of prefetched loaders before each read.
        is_rebuilt_on_reload: Whether these loaders share no object that has a state with those of the previous call.
        resharded: This rank's share of the current epoch, if a run with another layout has drawn its order.
        before_first_read: Is set while a position is being restored, and is called before a prefetch.

    """

    def __init__(self) -> None:
        self.loaders: list[Any] = []
        self.rng_states = {"request": _get_rng_state()}
        self.has_begun = False
        self.is_prefetched = False
        self.should_copy_states = False
        self.is_rebuilt_on_reload = False
        self.resharded: resharding._ReshardedEpoch | None = None
        self.before_first_read: Callable[[], None] | None = None
        self._stream_descriptions: list[dict[str, Any] | None] = []
        self._is_first_read = True
        self._read_count = 0
        self._end_index = sys.maxsize  # of the read that has raised `StopIteration`
        self._states_before_read: dict[int, list] = {}
        self._rng_states_before_read: dict[int, dict[str, Any]] = {}

    @property
    def has_iterator(self) -> bool:
        return "iter" in self.rng_states

    def on_iter(self, combined_loader: CombinedLoader) -> None:
        """Called before ``combined_loader`` creates the iterators of its loaders."""
        self._is_first_read = True
        self._end_index = sys.maxsize
        if self.before_first_read is not None:
            return
        self.loaders = combined_loader.flattened
        self.has_begun = False
        self.resharded = None
        self._stream_descriptions = list(map(streams._describe_stream, self.loaders))
        self._read_count = 0
        self._states_before_read = {}
        self._rng_states_before_read = {}
        if "iter" in self.rng_states:
            self.rng_states.setdefault("first iter", self.rng_states["iter"])
        self.rng_states = {key: state for key, state in self.rng_states.items() if key in ("request", "first iter")}
        self._record_rng_state("iter")

    def read_batch(self, iterator: _ModeIterator) -> Any:
        """Returns ``next(iterator)``."""
        if self._is_first_read:
            self._prepare_first_read(iterator)
        if not self.is_prefetched:
            return next(iterator)
        read_index = self._read_count
        self._read_count += 1
        saved_rng_state = self._rng_states_before_read.get(read_index)
        if self.should_copy_states:
            self._copy_states(read_index)
        try:
            if saved_rng_state is None:
                return next(iterator)
            with _preserve_rng_state():  # the interrupted run had prefetched this batch before it saved
                _set_rng_state(saved_rng_state)
                return next(iterator)
        except StopIteration:
            self._end_index = min(self._end_index, read_index)
            raise

    def is_state_ahead(self, batch_count: int) -> bool:
        """Returns whether the loaders have been read past ``batch_count`` batches without a copy of their states."""
        batch_count = self._clamp_batch_count(batch_count)
        is_read_ahead = self._read_count > batch_count and bool(_get_stateful_loaders(self.loaders))
        return is_read_ahead and batch_count not in self._states_before_read

    def has_unrepeated_read(self, batch_count: int) -> bool:
        """Returns whether a restored position is at a prefetch that this run has not made yet."""
        return batch_count in self._rng_states_before_read and self._read_count <= batch_count

    def mark_exhausted(self, batch_count: int) -> None:
        """Records that the loaders' current states are those after the end of a pass of ``batch_count`` batches."""
        self._end_index = batch_count
        self._read_count = batch_count + 1
        self._states_before_read = {}

    def state_dict(self, batch_count: int, current_states: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the position after ``batch_count`` batches, given the result of each loader's ``state_dict``."""
        batch_count = self._clamp_batch_count(batch_count)
        read_ahead = {index: state for index, state in self._rng_states_before_read.items() if index >= batch_count}
        if self.resharded is None:
            order = resharding._describe_order(self.loaders, self.rng_states)
        else:
            order = self.resharded.order
        return {
            "batches": batch_count,
            "has_begun": self.has_begun,
            "loaders": _describe_loaders(self.loaders),
            "states": self._states_before_read.get(batch_count, current_states),
            "seeds": [int(sampler.seed) for sampler in samplers._get_distributed_samplers(self.loaders)],
            "random": {key: _serialize_rng_state(state) for key, state in self.rng_states.items()},
            "read_ahead": {index: _serialize_rng_state(state) for index, state in read_ahead.items()},
            "is_exhausted": self._end_index == batch_count and self.is_state_ahead(batch_count),
            "is_disposable": self.is_rebuilt_on_reload or not _get_stateful_objects(self.loaders),
            "has_stateless_stream": any(map(_is_stateless_stream, self.loaders)),
            "order": order,
            "streams": self._stream_descriptions,
        }

    def load_state_dict(self, state: dict[str, Any], loaders: list[Any]) -> None:
        """Restores the records of this object. :class:`_PositionRestorer` restores the position of ``loaders``."""
        self.loaders = loaders
        self.has_begun = state["has_begun"]
        self.is_rebuilt_on_reload = state.get("is_disposable", False)
        self.rng_states = {key: _deserialize_rng_state(text) for key, text in state["random"].items()}
        self._read_count = state["batches"]
        self._stream_descriptions = state.get("streams", [])
        self._rng_states_before_read = {
            index: _deserialize_rng_state(text) for index, text in state["read_ahead"].items()
        }

    def _clamp_batch_count(self, batch_count: int) -> int:
        """Returns how many of the epoch's ``batch_count`` batches came from the loaders, and not from padding."""
        return min(batch_count, self._end_index) if self.has_begun else 0

    def _prepare_first_read(self, mode_iterator: _ModeIterator) -> None:
        self._is_first_read = False
        has_position = bool(_get_stateful_loaders(self.loaders)) or any(self._stream_descriptions)
        self.is_prefetched = has_position and None in map(sized_len, self.loaders)
        if self.before_first_read is not None:
            self.before_first_read()
        for index, iterator in enumerate(mode_iterator.iterators):
            mode_iterator.iterators[index] = self._read_first_batch(mode_iterator.iterators, index, iterator)

    def _read_first_batch(self, iterators: list[Iterator], index: int, iterator: Iterator) -> Iterator:
        """Replaces ``iterators[index]`` for one batch, to record the RNG state from which its sampler draws."""
        iterators[index] = iterator
        self._record_rng_state(f"loader {index}")
        with suppress(StopIteration):
            yield next(iterator)

    def _record_rng_state(self, key: str) -> None:
        self.rng_states.setdefault(key, _get_rng_state(generators=samplers._get_generators(self.loaders)))

    def _copy_states(self, read_index: int) -> None:
        self._rng_states_before_read.setdefault(read_index, _get_rng_state())
        states = [loader.state_dict() for loader in _get_stateful_loaders(self.loaders)]
        self._states_before_read[read_index] = deepcopy(states)
        self._states_before_read.pop(read_index - _MAX_PREFETCH_COUNT, None)
        self._rng_states_before_read.pop(read_index - _MAX_PREFETCH_COUNT, None)


class _PositionRestorer:
    """Creates the iterator of new loaders at a saved position.

    Args:
        fetcher: The fetcher, set up with the new loaders.
        tracker: The tracker of the new loaders.
        state: A result of :meth:`_DataLoaderTracker.state_dict`.
        is_epoch_finished: Whether this iterator will yield no batch. The next epoch's order still depends on it.
        has_datamodule_state: Whether the program has restored a state of its ``LightningDataModule``.
        resharded: This rank's share of the saved epoch, if the number of ranks or the batch size has changed in it.

    Attributes:
        generators: The generators of the loaders, with ``None`` in place of those that are left to the program.
        is_same_data: Whether the saved position is valid for these loaders.

    """

    def __init__(
        self,
        fetcher: _DataFetcher,
        tracker: _DataLoaderTracker,
        state: dict[str, Any],
        is_epoch_finished: bool,
        has_datamodule_state: bool,
        resharded: resharding._ReshardedEpoch | None,
    ) -> None:
        self._fetcher = fetcher
        self._combined_loader = fetcher.combined_loader
        self._loaders = fetcher.combined_loader.flattened
        self._tracker = tracker
        self._state = state
        self._batch_count = state["batches"]
        self._is_epoch_finished = is_epoch_finished
        self._is_mid_epoch = (self._batch_count > 0 or resharded is not None) and not is_epoch_finished
        self.is_same_data = resharded is not None or state["loaders"] == _describe_loaders(self._loaders)
        self._is_left_to_datamodule = has_datamodule_state and self._is_mid_epoch
        # A new epoch may have other data, which the states need not fit.
        self._loader_states = state["states"] if self.is_same_data or not is_epoch_finished else []
        self._worker_hooks: list[samplers._WorkerHooks] = []
        self._has_isolated_read_used_rng = False
        self._has_discarded_batches = False
        self._samplers = {
            index: samplers._FastForwardSampler(loader, self._get_position(loader) if self.is_same_data else 0)
            for index, loader in enumerate(self._loaders)
            if samplers._should_fast_forward(loader) and not self._is_left_to_datamodule
        }
        if resharded is not None:
            tracker.resharded = resharded
            self._samplers[0] = samplers._FastForwardSampler(
                self._loaders[0], self._batch_count, resharded.batch_sampler
            )
            self._loader_states = [{} for _ in _get_stateful_loaders(self._loaders)]  # which are not loaded
        self._stream_reasons: dict[int, str] = {}
        self._replayed_streams = self._select_replayed_streams()
        self.generators: list[torch.Generator | None] = [
            None if self._is_restarted(index) else generator
            for index, loader in enumerate(self._loaders)
            for generator in samplers._get_generators([loader])
        ]

    def create_iterator(self, epoch: int, program_seed: int) -> None:
        """Calls ``iter`` on the fetcher, so that its next batch is the one after the saved position in ``epoch``.

        What cannot continue from that position gets a new seed, which depends on ``program_seed`` and the position.

        Raises:
            RuntimeError: If the number of stateful loaders has changed in mid-epoch.

        """
        tracker = self._tracker
        tracker.load_state_dict(self._state, self._loaders)
        for sampler, seed in zip(samplers._get_distributed_samplers(self._loaders), self._state["seeds"]):
            sampler.seed = seed
        for loader in self._loaders:
            _set_sampler_epoch(loader, epoch)
        for index in self._replayed_streams:
            self._loaders[index].dataset.set_epoch(self._state["streams"][index]["epoch"])
        if len(self._loader_states) != len(_get_stateful_loaders(self._loaders)):
            self._combined_loader._load_state_dicts(self._loader_states)  # raises Lightning's error
        new_seed = _derive_seed(program_seed, epoch, self._batch_count, self._state["random"]["iter"])
        is_restarted = [self._is_restarted(index) for index in range(len(self._loaders))]

        def prepare_first_read() -> None:
            self._draw_orders()
            self._discard_stream_batches()
            if any(is_restarted):
                _seed_host_rngs(new_seed + 1)

        with ExitStack() as stack:
            tracker.before_first_read = prepare_first_read
            stack.callback(setattr, tracker, "before_first_read", None)
            self._install_proxies(stack, new_seed)
            self._start_persistent_workers()
            self._load_loader_states()
            _set_rng_state(tracker.rng_states["iter"], generators=self.generators)
            if all(is_restarted):
                _seed_host_rngs(new_seed)
            self._start_fetcher()
            self._draw_orders()
            self._discard_stream_batches()  # a fetcher with a length, or for `dataloader_iter`, has not prefetched
        if self._is_epoch_finished:
            self._finish_pass()
        mode_iterator = self._combined_loader._iterator
        assert mode_iterator is not None
        mode_iterator._idx += self._batch_count
        for index, loader in enumerate(self._loaders):
            if self._is_mid_epoch and _draws_seed_in_first_read(loader):
                iterator = mode_iterator.iterators[index]
                mode_iterator.iterators[index] = chain(self._read_isolated(iterator, new_seed), iterator)

    def get_inexact_reasons(self) -> list[str]:
        """Returns why the samples may differ from an uninterrupted run's. Call it after the first batch."""
        reasons: list[str | None] = []
        if self._is_left_to_datamodule and not all(isinstance(loader, _Stateful) for loader in self._loaders):
            reasons.append(diagnostics._DATAMODULE_HAS_STATE)
        elif not self.is_same_data and (self._state["states"] or not self._is_epoch_finished):
            reasons.append(diagnostics._DATA_HAS_CHANGED)
        elif self._is_mid_epoch:
            for index, loader in enumerate(self._loaders):
                has_cycled = self._get_position(loader) < self._batch_count
                is_fast_forwarded = index in self._samplers or index in self._replayed_streams
                reason = self._stream_reasons.get(index)
                reasons.append(reason or diagnostics._check_loader(loader, is_fast_forwarded, has_cycled))
        if self._has_isolated_read_used_rng:
            reasons.append(diagnostics._FIRST_READ_USES_RNG)
        if any(hooks.has_used_rng for hooks in self._worker_hooks):
            reasons.append(diagnostics._WORKERS_USE_RNG)
        return list(filter(None, reasons))

    def _is_restarted(self, index: int) -> bool:
        """Returns whether the loader at ``index`` starts a new pass in mid-epoch, or finds its position by itself."""
        is_fast_forwarded = index in self._samplers or index in self._replayed_streams
        return self._is_mid_epoch and not is_fast_forwarded and not isinstance(self._loaders[index], _Stateful)

    def _select_replayed_streams(self) -> list[int]:
        """Returns the indices of the streams to read up to the position, and records why the others are left out."""
        if not self._is_mid_epoch or not self.is_same_data or self._is_left_to_datamodule:
            return []
        indices = []
        for index, (saved, loader) in enumerate(zip(self._state.get("streams", ()), self._loaders)):
            if saved is None or not streams._is_replayable_stream(loader):
                continue
            if reason := streams._find_stream_change(saved, loader):
                self._stream_reasons[index] = reason
            else:
                indices.append(index)
        return indices

    def _discard_stream_batches(self) -> None:
        """Reads each replayed stream up to the saved position. Later calls do nothing."""
        if self._has_discarded_batches:
            return
        self._has_discarded_batches = True
        mode_iterator = self._combined_loader._iterator
        assert mode_iterator is not None
        for index in self._replayed_streams:
            is_complete = streams._discard_batches(mode_iterator.iterators[index], self._batch_count)
            if not is_complete and self._combined_loader._mode == "max_size_cycle" and len(self._loaders) > 1:
                self._stream_reasons[index] = diagnostics._STREAM_HAS_CYCLED

    def _get_position(self, loader: Any) -> int:
        """Returns how many batches ``loader`` had yielded in its latest pass."""
        length = sized_len(loader)
        is_cycled = self._combined_loader._mode == "max_size_cycle" and len(self._loaders) > 1
        if self._batch_count and length and is_cycled:
            return (self._batch_count - 1) % length + 1
        return self._batch_count

    def _install_proxies(self, stack: ExitStack, new_seed: int) -> None:
        """Wraps the samplers and the workers' functions until ``stack`` is closed."""
        for index, loader in enumerate(self._loaders):
            if not isinstance(loader, DataLoader) or not loader.num_workers:
                continue
            has_earlier_passes = self._is_epoch_finished or "first iter" in self._tracker.rng_states
            # The workers of a replayed stream repeat the random draws of the discarded batches.
            has_skipped_draws = self._is_mid_epoch and index not in self._replayed_streams
            if not (has_skipped_draws or (loader.persistent_workers and has_earlier_passes)):
                continue
            # The state of a stream may be an offset into an order that depends on the workers' seeds.
            keeps_seeds = isinstance(loader, _Stateful) and not samplers._is_map_style(loader)
            hooks = samplers._WorkerHooks(loader, None if keeps_seeds else new_seed)
            self._worker_hooks.append(hooks)
            stack.enter_context(
                samplers._override_loader_attributes(
                    loader, worker_init_fn=hooks.init_worker, collate_fn=hooks.collate_samples
                )
            )
        for sampler in self._samplers.values():
            attribute = samplers._get_sampler_attribute(sampler.loader)
            stack.enter_context(samplers._override_loader_attributes(sampler.loader, **{attribute: sampler}))

    def _start_persistent_workers(self) -> None:
        """Repeats the first ``iter``. Only that one draws a seed for persistent workers, which shifts the order."""
        rng_state = self._tracker.rng_states.get("first iter")
        if rng_state is None or not any(sampler.loader.persistent_workers for sampler in self._samplers.values()):
            return
        _set_rng_state(rng_state, generators=self.generators)
        for sampler in self._samplers.values():
            sampler.is_disabled = True
        iter(self._combined_loader)
        for sampler in self._samplers.values():
            sampler.is_disabled = False

    def _load_loader_states(self) -> None:
        fast_forwarded = {id(sampler.loader) for sampler in self._samplers.values()}
        for loader, state in zip(_get_stateful_loaders(self._loaders), self._loader_states):
            if id(loader) not in fast_forwarded:
                loader.load_state_dict(deepcopy(state))

    def _start_fetcher(self) -> None:
        if not self._is_epoch_finished or (self._loader_states and not self._state.get("is_exhausted")):
            iter(self._fetcher)
        elif self._loader_states or any(_has_persistent_workers(loader) for loader in self._loaders):
            _DataFetcher.__iter__(self._fetcher)  # does not prefetch
        else:
            _set_up_without_iterators(self._fetcher)

    def _draw_orders(self) -> None:
        for index, sampler in self._samplers.items():
            rng_state = self._tracker.rng_states.get(f"loader {index}")
            if rng_state is not None and not sampler.has_drawn_order:
                _set_rng_state(rng_state, generators=self.generators)
                sampler.draw_order()

    def _read_isolated(self, iterator: Iterator, seed: int) -> Iterator:
        """Yields the first batch of ``iterator``, whose draw of the workers' seed must not shift the global RNG."""
        with _preserve_rng_state():
            _seed_host_rngs(seed)
            torch.empty((), dtype=torch.int64, device="cpu").random_()  # the draw that `DataLoader` makes
            expected_rng_state = _serialize_rng_state(_get_rng_state())
            _seed_host_rngs(seed)
            batches = list(islice(iterator, 1))
            self._has_isolated_read_used_rng |= _serialize_rng_state(_get_rng_state()) != expected_rng_state
        yield from batches

    def _finish_pass(self) -> None:
        """Reads the end of a finished pass, because a loader may apply its state, or start a new epoch, only then."""
        if _get_stateful_loaders(self._loaders) and self._tracker.has_unrepeated_read(self._batch_count):
            next(self._combined_loader, None)
        if not self._loader_states:
            return
        is_exhausted = self._state.get("is_exhausted", False)
        if is_exhausted:
            should_read = not all(map(samplers._has_torchdata_state, _get_stateful_loaders(self._loaders)))
        else:
            should_read = not self._samplers and list(map(sized_len, self._loaders)) == [self._batch_count]
        if should_read and next(self._combined_loader, None) is not None:
            self._load_loader_states()  # that batch belongs to the next epoch
        if is_exhausted:
            self._tracker.mark_exhausted(self._batch_count)


def _exhaust_stateful_loaders(combined_loader: CombinedLoader, batch_count: int) -> None:
    """Reads the end of each stateful loader that has yielded all of its ``batch_count`` batches.

    Lightning stops reading at ``len(loader)``. A loader such as LitData's discards a restored position only at the end
    of its iterator, and would otherwise start the next epoch from that position again.

    """
    if combined_loader._iterator is None:
        return
    for loader, iterator in zip(combined_loader.flattened, combined_loader._iterator.iterators):
        if not isinstance(loader, _Stateful) or samplers._has_torchdata_state(loader):
            continue
        if sized_len(loader) == batch_count:
            with _preserve_rng_state(), suppress(StopIteration):
                state = deepcopy(loader.state_dict())
                next(iterator)
                loader.load_state_dict(state)  # the loader continues past its length, into the next epoch's batches


def _set_up_without_iterators(fetcher: _DataFetcher) -> None:
    """Gives ``fetcher`` its length. ``iter`` would prefetch batches, which a stream such as a queue would lose."""
    combined_loader = fetcher.combined_loader
    iterator_class = _SUPPORTED_MODES[combined_loader._mode]["iterator"]
    combined_loader._iterator = iterator_class(combined_loader.flattened, combined_loader._limits)
    fetcher.iterator = combined_loader
    fetcher.reset()


def _has_shared_state(loaders: list[Any], other_loaders: list[Any]) -> bool:
    """Returns whether an object that carries a state from one epoch to the next belongs to both lists."""
    object_ids = {id(stateful) for stateful in _get_stateful_objects(loaders)}
    return any(id(stateful) in object_ids for stateful in _get_stateful_objects(other_loaders))


def _get_stateful_objects(loaders: list[Any]) -> list[Any]:
    datasets = [getattr(loader, "dataset", None) for loader in _get_stateful_loaders(loaders)]
    return [
        *_get_stateful_loaders(loaders),
        *(dataset for dataset in datasets if isinstance(dataset, _Stateful)),
        *filter(_has_persistent_workers, loaders),
        *samplers._get_generators(loaders),
    ]


def _get_stateful_loaders(loaders: list[Any]) -> list[_Stateful]:
    return [loader for loader in loaders if isinstance(loader, _Stateful)]


def _has_persistent_workers(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False)


def _draws_seed_in_first_read(loader: Any) -> bool:
    """Returns whether ``loader`` is a stateful ``DataLoader`` that creates PyTorch's iterator only when it is read."""
    if not isinstance(loader, DataLoader) or not isinstance(loader, _Stateful) or sized_len(loader) is None:
        return False
    return loader.generator is None and inspect.isgeneratorfunction(type(loader).__iter__)


def _is_stateless_stream(loader: Any) -> bool:
    has_position = samplers._is_map_style(loader) or streams._is_replayable_stream(loader)
    return not (has_position or isinstance(loader, (_Stateful, list, tuple)))


def _describe_loaders(loaders: list[Any]) -> list[list]:
    """Returns the properties that must be unchanged for a saved position to be valid."""
    descriptions = []
    for loader in loaders:
        description: list[Any] = [sized_len(loader)]
        if isinstance(loader, _Stateful):
            description += [type(loader).__name__, getattr(loader, "num_workers", 0)]
        descriptions.append(description)
    return descriptions
