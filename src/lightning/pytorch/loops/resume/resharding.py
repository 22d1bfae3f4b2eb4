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
"""Continues an epoch on another number of ranks or with another batch size, without leaving out a sample.

All ranks of a run take turns in one *global order* of the epoch's indices, so they have consumed a prefix of it. A
checkpoint describes how that order was drawn. The resumed run draws it again, shards it over its own ranks, and skips
the accumulation windows that lie wholly inside that prefix.

"""

from copy import copy
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops.resume import samplers
from lightning.pytorch.utilities.rng_state import (
    _deserialize_rng_state,
    _preserve_rng_state,
    _serialize_rng_state,
    _set_rng_state,
)


class _ReshardedEpoch(NamedTuple):
    """The saved epoch as this rank continues it.

    Attributes:
        order: The description of the global order, for the next checkpoint in this epoch.
        batch_sampler: Yields this rank's batches, from the start of the epoch.
        skipped_batch_count: How many of those batches hold only samples that were trained on before the checkpoint.
        repeated_sample_count: How many samples of all ranks are trained on a second time.

    """

    order: dict[str, Any]
    batch_sampler: BatchSampler
    skipped_batch_count: int
    repeated_sample_count: int


class _SamplerChain(NamedTuple):
    """The parts of a loader's batch sampler.

    Attributes:
        batch_sampler: Groups the indices of this rank into batches.
        distributed: Shards the indices of ``source`` over the ranks, if anything does.
        source: Yields the dataset's indices.

    """

    batch_sampler: BatchSampler
    distributed: DistributedSampler | None
    source: Any

    @property
    def replica_count(self) -> int:
        return 1 if self.distributed is None else self.distributed.num_replicas


def _get_sampler_chain(loaders: list[Any]) -> _SamplerChain | None:
    """Returns the samplers of a single map-style loader, or ``None`` if its order cannot be sharded anew."""
    if len(loaders) != 1:
        return None
    (loader,) = loaders
    chain = samplers._get_samplers(loader)
    if len(chain) < 2 or not all(map(samplers._is_standard, [loader, *chain])):
        return None
    if isinstance(loader, _Stateful) and (
        not samplers._has_torchdata_state(loader) or isinstance(loader.dataset, _Stateful)
    ):
        return None
    batch_sampler, sampler, *wrapped_samplers = chain
    if not isinstance(batch_sampler, BatchSampler):
        return None
    if not isinstance(sampler, DistributedSampler):
        return None if wrapped_samplers else _SamplerChain(batch_sampler, None, sampler)
    if not isinstance(sampler, DistributedSamplerWrapper):
        return _SamplerChain(batch_sampler, sampler, SequentialSampler(sampler.dataset))  # type: ignore[arg-type]
    return _SamplerChain(batch_sampler, sampler, wrapped_samplers[0]) if len(wrapped_samplers) == 1 else None


def _describe_order(loaders: list[Any], rng_states: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    """Returns how the epoch's global order was drawn, or ``None`` if it cannot be drawn again.

    Args:
        loaders: The training loaders.
        rng_states: The RNG states that ``_DataLoaderTracker`` has recorded in this epoch.

    """
    if (chain := _get_sampler_chain(loaders)) is None:
        return None
    distributed = chain.distributed
    order: dict[str, Any] = {
        "size": len(chain.source),
        "source": type(chain.source).__name__,
        "shuffle_seed": None,
        "replica_count": chain.replica_count,
        "batch_size": int(chain.batch_sampler.batch_size),
        "offset": 0,  # the position in the global order at which the first batch starts
        "is_resharded": False,
    }
    if distributed is not None and distributed.shuffle:
        order["shuffle_seed"] = int(distributed.seed + distributed.epoch)
    if not hasattr(chain.source, "generator"):
        return order

    (loader,) = loaders
    # Workers make the sampler draw inside `iter`. Otherwise it draws for the first batch.
    rng_state = rng_states.get("iter" if loader.num_workers else "loader 0")
    if rng_state is None or isinstance(loader, _Stateful):  # torchdata's iterators draw at other points
        return None
    has_new_workers = loader.num_workers > 0 and not (loader.persistent_workers and "first iter" in rng_states)
    source_states = rng_state["generators"][-1:] if chain.source.generator is not None else []
    order["rng_state"] = _serialize_rng_state({**rng_state, "generators": source_states})
    order["follows_worker_seed"] = has_new_workers and loader.generator is chain.source.generator
    order["has_replacement"] = bool(getattr(chain.source, "replacement", False))
    order["dataset_size"] = len(loader.dataset)
    return order


def _is_shared_order(orders: list[dict[str, Any]]) -> bool:
    """Returns whether all ranks have drawn the same order. ``orders`` has their results of :func:`_describe_order`."""
    seeds = set()
    for order in orders:
        generator_state = None
        if "rng_state" in order:
            rng_state = _deserialize_rng_state(order["rng_state"])
            (state_tensor,) = rng_state["generators"] or [rng_state["rng_states"]["cpu"]]
            generator_state = tuple(state_tensor.tolist())
        seeds.add((order["shuffle_seed"], generator_state))
    # An earlier restart in this epoch has given all ranks one order, and has recorded whether they had one before.
    return len(seeds) == 1 and orders[0].get("is_shared", True)


def _reshard_epoch(
    loaders: list[Any], order: dict[str, Any], batch_count: int, window_size: int, max_batch_count: float
) -> _ReshardedEpoch | None:
    """Returns this rank's share of the saved epoch, or ``None`` if ``loaders`` need none or cannot take one.

    Args:
        loaders: The new training loaders.
        order: A result of :func:`_describe_order`.
        batch_count: How many batches of each saved rank had gone into optimizer steps.
        window_size: The number of batches per optimizer step in this run.
        max_batch_count: The number of batches after which this run ends an epoch.

    """
    chain = _get_sampler_chain(loaders)
    if chain is None or len(chain.source) != order["size"]:
        return None
    batch_size = chain.batch_sampler.batch_size
    is_same_layout = (chain.replica_count, batch_size) == (order["replica_count"], order["batch_size"])
    if (is_same_layout and not order["is_resharded"]) or (indices := _draw_order(order, chain.source)) is None:
        return None

    consumed_count = order["offset"] + batch_count * order["batch_size"] * order["replica_count"]
    global_batch_size = batch_size * chain.replica_count
    epoch_batch_count = int(min(len(chain.batch_sampler), max_batch_count))
    skipped_count = max(min(consumed_count // global_batch_size, epoch_batch_count - 1), 0)
    skipped_count -= skipped_count % window_size
    repeated_count = consumed_count - skipped_count * global_batch_size

    # With `limit_train_batches` or `drop_last`, the new epoch can end before the first unseen sample. Its last window
    # must still run, so the order starts at an offset that moves that window onto unseen samples.
    offset = 0
    if consumed_count >= epoch_batch_count * global_batch_size:
        offset = min(repeated_count, len(indices) - epoch_batch_count * global_batch_size)

    # As `DistributedSampler` does, pad with the first indices, or drop the last ones.
    total_size = len(chain.batch_sampler.sampler) * chain.replica_count  # type: ignore[arg-type]
    indices += list(islice(cycle(indices), max(total_size - len(indices), 0)))
    rank = 0 if chain.distributed is None else chain.distributed.rank
    rank_indices = indices[offset + rank : offset + total_size : chain.replica_count]
    batch_sampler = BatchSampler(rank_indices, batch_size, chain.batch_sampler.drop_last)
    layout = {"replica_count": chain.replica_count, "batch_size": batch_size, "offset": offset, "is_resharded": True}
    return _ReshardedEpoch({**order, **layout}, batch_sampler, skipped_count, repeated_count - offset)


def _draw_order(order: dict[str, Any], new_source: Any) -> list[int] | None:
    """Returns the global order that ``order`` describes, or ``None`` if ``new_source`` is another kind of sampler."""
    # Lightning replaces these two samplers with a `DistributedSampler`, so one run may have them and the other not.
    is_replaceable = isinstance(new_source, (SequentialSampler, RandomSampler))
    source: Any
    if is_replaceable and order["source"] == SequentialSampler.__name__:
        source = range(order["size"])
    elif is_replaceable and order["source"] == RandomSampler.__name__:
        source = RandomSampler(range(order["dataset_size"]), order["has_replacement"], order["size"])
    elif order["source"] == type(new_source).__name__:
        source = copy(new_source)
    else:
        return None

    with _preserve_rng_state():
        if "rng_state" in order:
            rng_state = _deserialize_rng_state(order["rng_state"])
            source.generator = torch.Generator() if rng_state["generators"] else None
            _set_rng_state(rng_state, generators=[source.generator])
            if order["follows_worker_seed"]:
                torch.empty((), dtype=torch.int64, device="cpu").random_(generator=source.generator)
        indices = source if isinstance(source, range) else list(source)
    if order["shuffle_seed"] is None:
        return list(indices)
    positions = DistributedSampler(indices, num_replicas=1, rank=0, seed=order["shuffle_seed"])  # type: ignore[arg-type,var-annotated]
    if isinstance(indices, range):  # a lookup of each position would take seconds for millions of samples
        return list(positions)
    return [indices[position] for position in positions]
