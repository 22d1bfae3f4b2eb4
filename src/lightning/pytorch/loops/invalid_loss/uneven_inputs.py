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
"""Handles ranks that have different numbers of batches: pads the shorter ones, or warns that the run will hang."""

import math
import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from typing_extensions import Self, override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.hooks import _GuardContext
from lightning.fabric.invalid_loss.status import _PADDED_REASON, _BatchResult, _RankStatus, _StatusReduction
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import _distributed_is_initialized
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.loops.invalid_loss.base import _TrainerHook
from lightning.pytorch.utilities.batch_tracking import _get_failed_streams, _MissingBatch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

_STREAM_ERROR_KEY = "failed stream"
_LAST_BATCH_KEY = "last batch"
_MAX_LISTED_RANKS = 8


class _PaddingBatch(_MissingBatch):
    """The placeholder that a rank gets after its last batch, while other ranks still have batches."""

    reason = _PADDED_REASON


def _is_padding_enabled(trainer: "pl.Trainer") -> bool:
    policy = trainer._invalid_loss_connector.get_chosen_policy()
    return policy is not None and policy.uneven_inputs == "pad"


def _all_reduce_max(trainer: "pl.Trainer", *values: int) -> list[int]:
    """Returns the maximum over all ranks of each of ``values``. Every rank must call this."""
    if trainer.world_size == 1:
        return list(values)
    tensor = torch.tensor(values, device=trainer.strategy.root_device)
    if _distributed_is_initialized():
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
        return tensor.tolist()
    return trainer.strategy.all_gather(tensor).cpu().reshape(-1, len(values)).amax(0).tolist()


class _PaddedFetcher(_DataFetcher):
    """Yields padding batches after this rank's last batch, until the rank with the most batches has finished.

    A loader without a length is prefetched by one batch, and an all-reduce before each batch decides whether it is the
    last. For other loaders the length decides. If they end before their length on all ranks, one more padding batch
    closes the accumulation window and the epoch. With ``catch`` but no ``uneven_inputs``, padding starts only after a
    stream has raised.

    Attributes:
        has_global_stream_error: Whether a stream has raised in this epoch, and all ranks have been informed.
        is_globally_exhausted: Whether the last batch was padding on all ranks.

    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        super().__init__()
        self._trainer = trainer
        self._is_padding_enabled = _is_padding_enabled(trainer)
        self._epoch_length: int | None = None  # `None` if the ranks decide before each batch
        self._reset_epoch_state()

    def _reset_epoch_state(self) -> None:
        self.has_global_stream_error = False
        self.is_globally_exhausted = False
        self._prefetched: deque[Any] = deque()
        self._is_exhausted = False
        self._has_reported_lost_batches = False

    @classmethod
    def replace_if_needed(cls, fetcher: _DataFetcher, trainer: "pl.Trainer") -> _DataFetcher:
        """Returns a padded fetcher if the policy has ``uneven_inputs`` or ``catch``, and otherwise ``fetcher``.

        Raises:
            MisconfigurationException: If ``uneven_inputs`` is set and ``training_step`` takes ``dataloader_iter``.

        """
        policy = trainer._invalid_loss_connector.get_chosen_policy()
        if not isinstance(fetcher, _DataLoaderIterDataFetcher):
            return cls(trainer) if policy is not None and (policy.uneven_inputs or policy.catch) else fetcher
        if _is_padding_enabled(trainer):
            raise MisconfigurationException(
                "`uneven_inputs='pad'` does not work with `training_step(dataloader_iter)`, because Lightning cannot"
                " detect when that step runs out of batches. Take a `batch` instead, or set `uneven_inputs=None`."
            )
        return fetcher

    @classmethod
    def is_epoch_truncated(cls, fetcher: _DataFetcher, trainer: "pl.Trainer") -> bool:
        """Returns whether the current batch ends the epoch before the batch that would have triggered validation."""
        validates_by_batch_idx = trainer.check_val_every_n_epoch is not None and trainer.val_check_batch is not None
        is_last_batch = isinstance(fetcher, cls) and fetcher.done
        return is_last_batch and validates_by_batch_idx and fetcher.fetched < trainer.num_training_batches < math.inf

    def sync_epoch_length(self) -> int | float:
        """Returns the number of batches in the epoch, or infinity. Every rank must call this once, after ``iter``."""
        max_length, is_any_length_unknown, is_any_prefetching = _all_reduce_max(
            self._trainer, self.length or 0, self.length is None, self._should_prefetch
        )
        if not self._is_padding_enabled:
            self._epoch_length = None if is_any_prefetching else self.length
            return math.inf if self.length is None else self.length
        self._epoch_length = None if is_any_prefetching else max_length
        return math.inf if is_any_length_unknown else max_length

    def pop_lost_batch_count(self) -> int | None:
        """Returns how many batches before its length this rank's loader has ended.

        The count is returned once per epoch, as soon as it is known. Otherwise the result is ``None``, as it always is
        for several loaders or one without a length.

        """
        loader, *other_loaders = self.combined_loader.flattened
        if self._has_reported_lost_batches or other_loaders or self.length is None or sized_len(loader) is None:
            return None
        loaded_count = self._loaded_count if self._is_exhausted else self.fetched
        self._has_reported_lost_batches = self._is_exhausted or loaded_count == sized_len(loader)
        return self.length - loaded_count if self._has_reported_lost_batches else None

    @override
    def __iter__(self) -> Self:
        super().__iter__()
        self.done &= not self._is_padding_enabled
        if self.length is None:
            self._prefetch_batches(1)
        return self

    @override
    def __next__(self) -> Any:
        remaining_count = self._count_remaining_batches()
        self.done = remaining_count <= 1
        if remaining_count <= 0:
            raise StopIteration
        self.fetched += 1
        return self._prefetched.popleft() if self._prefetched else (_PaddingBatch(), self.fetched - 1, 0)

    @override
    def reset(self) -> None:
        super().reset()
        self._reset_epoch_state()

    @property
    def _should_prefetch(self) -> bool:
        """Whether only reading ahead finds the end. With ``limit_train_batches``, ``length`` is just an upper bound."""
        has_unsized_loader = any(sized_len(iterable) is None for iterable in self.combined_loader.flattened)
        return self.length is None or (self._is_padding_enabled and has_unsized_loader)

    def _count_remaining_batches(self) -> int:
        """Returns how many batches the epoch has left. Any result above 1 only means that there are several."""
        trainer = self._trainer
        is_tuning = trainer._invalid_loss_connector.is_suspended
        if self.is_globally_exhausted:
            return int(not self.done)
        if self._epoch_length is None or (is_tuning and self._is_padding_enabled):
            self._prefetch_batches(2 if self._should_prefetch or is_tuning else 1)
            local_count = len(self._prefetched)
            if local_count == 1 and not self._is_exhausted and self.length is not None:
                local_count = self.length - self.fetched
            return self._reduce_tuning_count(local_count) if is_tuning else _all_reduce_max(trainer, local_count)[0]
        self._prefetch_batches(1)
        if self._prefetched or self.fetched >= self._epoch_length:
            return self._epoch_length - self.fetched
        if not (self._is_padding_enabled or self.has_global_stream_error):
            return 0
        return self._epoch_length - self.fetched if trainer.world_size > 1 else min(self.fetched, 1)

    def _reduce_tuning_count(self, local_count: int) -> int:
        """Returns the minimum of ``local_count`` over all ranks, because no guard handles padding for the ``Tuner``.

        Raises:
            MisconfigurationException: If some ranks have batches in this epoch, and others have none at all.

        """
        max_count, negated_min_count = _all_reduce_max(self._trainer, local_count, -local_count)
        min_count = -negated_min_count
        if max_count and not min_count and not self.fetched:
            raise MisconfigurationException(
                "A trial run of the `Tuner` needs a batch on every rank, also with `uneven_inputs='pad'`, but a rank"
                " has none. Give every rank some data, or tune on fewer devices."
            )
        return min_count

    def _prefetch_batches(self, count: int) -> None:
        """Reads from the loaders until ``count`` batches are queued, or they end or reach ``length``."""
        assert self.iterator is not None
        while len(self._prefetched) < count and not self._is_exhausted:
            self._loaded_count = self.fetched + len(self._prefetched)
            if self.length is not None and self._loaded_count >= self.length:
                return
            self._start_profiler()
            try:
                self._prefetched.append(next(self.iterator))
            except StopIteration:
                self._is_exhausted = True
            finally:
                self._stop_profiler()


class _PaddingHook(_TrainerHook):
    """Updates the global state of the :class:`_PaddedFetcher` from each batch's result.

    Raises:
        MisconfigurationException: If ``uneven_inputs`` is set and a layer makes collectives in its forward pass.

    """

    def __init__(self, trainer: "pl.Trainer", context: _GuardContext) -> None:
        super().__init__(trainer, context)
        if context.policy.uneven_inputs and not context.is_sharded and (layer := context.get_gates()[0].needs_graph()):
            raise MisconfigurationException(
                f"`uneven_inputs='pad'` does not work with {layer}, which needs a batch on every rank. Use ordinary"
                " norm layers, or give every rank the same number of batches."
            )

    @override
    def get_messages(self) -> Mapping[str, Any]:
        fit_loop = self.trainer.fit_loop
        fetcher = fit_loop._data_fetcher
        if not isinstance(fetcher, _PaddedFetcher) or fetcher.has_global_stream_error:
            return {}
        return {_STREAM_ERROR_KEY: True} if _get_failed_streams(fit_loop._combined_loader) else {}

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        fetcher = self.trainer.fit_loop._data_fetcher
        if result.messages and isinstance(fetcher, _PaddedFetcher):
            fetcher.has_global_stream_error |= bool(result.select_messages(_STREAM_ERROR_KEY))
            fetcher.is_globally_exhausted = result.global_window.is_all_padded


class _UnevenInputsWarning(_TrainerHook):
    """Warns about a rank that runs out of batches, before the other ranks block in a collective without it.

    The lengths of the loaders are compared once. Unless they are finite, equal and never reloaded, each rank also sends
    a message with its last batch.

    """

    def __init__(self, trainer: "pl.Trainer", context: _GuardContext) -> None:
        super().__init__(trainer, context)
        self._has_warned = False
        self._has_compared_lengths = False
        self._has_equal_lengths = False
        self._has_batch_in_epoch = False

    @override
    def on_batch_start(self) -> None:
        self._has_batch_in_epoch = True
        if self._has_compared_lengths:
            return
        self._has_compared_lengths = True
        trainer = self.trainer
        lengths = self.context.ranks.all_gather_object(trainer.num_training_batches)
        min_length = min(lengths)
        max_length = max(lengths)
        self._has_equal_lengths = not trainer.reload_dataloaders_every_n_epochs and min_length == max_length < math.inf
        stops_before_data_ends = 0 <= trainer.max_steps <= min_length / trainer.accumulate_grad_batches
        if not stops_before_data_ends:
            self._warn_once([rank for rank, length in enumerate(lengths) if length < max_length])

    @override
    def get_messages(self) -> Mapping[str, Any]:
        fetcher: Any = self.trainer.fit_loop._data_fetcher
        return {_LAST_BATCH_KEY: True} if not self._has_equal_lengths and fetcher.done else {}

    @override
    def on_before_backward(self, reduction: _StatusReduction) -> None:
        """Warns before a last batch in mid-window starts a gradient all-reduce that the other ranks would not enter."""
        ranks = self.context.ranks
        if _LAST_BATCH_KEY not in reduction.messages or self.trainer.fit_loop.epoch_loop._accumulated_batches_reached():
            return
        if reduction.wait().has_messages < ranks.world_size:
            # Enter the all-gather that the other ranks start next, so that they can name this rank too.
            ranks.all_gather_object(_RankStatus(ranks.dp_rank, weight=1.0, messages=reduction.messages))
            self._warn_once([ranks.rank])

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        if result.messages:
            finished_ranks = list(result.select_messages(_LAST_BATCH_KEY))
            if len(finished_ranks) < self.context.ranks.world_size:
                self._warn_once(finished_ranks)

    @override
    def on_epoch_end(self) -> None:
        """Warns on a rank whose epoch was empty, because it had no last batch with which to send a message."""
        fit_loop = self.trainer.fit_loop
        is_done = fit_loop._data_fetcher is not None and fit_loop._data_fetcher.done
        is_empty = not self._has_batch_in_epoch and not fit_loop.epoch_loop.batch_progress.current.ready
        self._has_batch_in_epoch = False
        if is_done and is_empty:
            self._warn_once([self.context.ranks.rank])

    def _warn_once(self, short_ranks: list[int]) -> None:
        """Warns on rank 0 and on ``short_ranks``, unless that list is empty."""
        if short_ranks and not self._has_warned and self.context.ranks.rank in (0, *short_ranks):
            self._has_warned = True
            names = ", ".join(f"rank {rank}" for rank in short_ranks[:_MAX_LISTED_RANKS])
            warnings.warn(
                f"The training data of {names} runs out early, so the ranks with more batches will block until the"
                " process group times out. Give every rank the same number of batches, or pass"
                " `invalid_loss_strategy=InvalidLossPolicy(uneven_inputs='pad')` to the `Trainer`."
            )
