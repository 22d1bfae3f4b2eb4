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
"""Starts a ``DataLoader`` in the middle of its sampler's order, without loading the samples before that position."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, get_worker_info

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.utilities.rng_state import _derive_seed, _get_rng_state, _seed_host_rngs, _serialize_rng_state


def _is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _get_sampler_attribute(loader: DataLoader) -> str:
    """Returns the name of the attribute that holds the sampler over which ``loader`` iterates."""
    return "sampler" if getattr(loader, "batch_sampler", None) is None else "batch_sampler"


def _get_samplers(loader: Any) -> list[Any]:
    """Returns the sampler over which ``loader`` iterates, followed by the samplers that it wraps."""
    samplers = []
    sampler = getattr(loader, _get_sampler_attribute(loader), None) if _is_map_style(loader) else None
    while sampler is not None:
        samplers.append(sampler)
        if isinstance(sampler, DistributedSamplerWrapper):
            sampler = sampler.dataset._sampler
        else:
            sampler = getattr(sampler, "sampler", None) if isinstance(sampler, BatchSampler) else None
    return samplers


def _get_generators(loaders: Iterable) -> list[torch.Generator]:
    """Returns the ``generator`` of each loader and sampler that has one."""
    owners = [owner for loader in loaders for owner in (loader, *_get_samplers(loader))]
    return [owner.generator for owner in owners if isinstance(getattr(owner, "generator", None), torch.Generator)]


def _get_distributed_samplers(loaders: Iterable) -> list[DistributedSampler]:
    samplers = [sampler for loader in loaders for sampler in _get_samplers(loader)]
    return [sampler for sampler in samplers if isinstance(sampler, DistributedSampler) and _is_standard(sampler)]


def _get_defining_package(instance: Any, method_name: str) -> str:
    """Returns the top-level package of the class that implements ``method_name`` for ``instance``."""
    owner = next((cls for cls in type(instance).__mro__ if method_name in vars(cls)), type(instance))
    return owner.__module__.partition(".")[0]


def _has_torchdata_state(loader: Any) -> bool:
    return _get_defining_package(loader, "state_dict") == "torchdata"


def _is_standard(iterable: Any) -> bool:
    """Returns whether each pass over a loader or sampler starts at its beginning, and uses only saved RNGs."""
    if type(iterable) is DistributedSamplerWrapper or isinstance(iterable, Sequence):
        return True
    return _get_defining_package(iterable, "__iter__") in ("torch", "torchdata")


def _has_unsaved_generator(loader: Any) -> bool:
    """Returns whether the order depends on a generator that ``StatefulDataLoader`` leaves out of its state."""
    samplers = _get_samplers(loader)
    if not samplers or not hasattr(samplers[-1], "generator") or not _is_standard(samplers[-1]):
        return False
    is_wrapped = any(isinstance(sampler, DistributedSamplerWrapper) for sampler in samplers)
    return is_wrapped or _get_defining_package(samplers[-1], "__iter__") == "torch"


def _should_fast_forward(loader: Any) -> bool:
    """Returns whether ``loader`` reaches its position by skipping indices, instead of by loading a state."""
    samplers = _get_samplers(loader)
    if not samplers or not all(map(_is_standard, [loader, *samplers])):
        return False
    if not isinstance(loader, _Stateful):
        return True
    return _has_unsaved_generator(loader) and _has_torchdata_state(loader) and not isinstance(loader.dataset, _Stateful)


class _FastForwardSampler:
    """A proxy for the sampler of ``loader`` that skips the first ``batch_count`` batches of one pass.

    Args:
        loader: The loader whose sampler is replaced.
        batch_count: The number of batches to skip.
        first_pass: Yields the batches of that pass, in place of the loader's sampler.

    Attributes:
        has_drawn_order: Whether the wrapped sampler has drawn the order of that pass.
        is_disabled: While this is set, passes are empty and do not use the wrapped sampler.

    """

    def __init__(self, loader: DataLoader, batch_count: int, first_pass: Iterable | None = None) -> None:
        self.loader = loader
        self.has_drawn_order = False
        self.is_disabled = False
        self.__wrapped__ = getattr(loader, _get_sampler_attribute(loader))
        self._batch_count = batch_count
        self._first_pass = self.__wrapped__ if first_pass is None else first_pass
        self._indices: Iterator | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator:
        if self.is_disabled:
            return iter(())
        if self.has_drawn_order:  # persistent workers keep this proxy for later epochs
            return iter(self.__wrapped__)
        self._indices = iter(self._first_pass)
        return self._iterate_remaining()

    def draw_order(self) -> None:
        """Makes the wrapped sampler draw its order now, unless starting the workers has done that."""
        if self.has_drawn_order or self._indices is None:
            return
        self.has_drawn_order = True
        first_batch = list(islice(self._indices, 1))  # samplers draw lazily, and `batch_count` may be 0
        self._indices = chain(first_batch, self._indices)
        next(islice(self._indices, self._batch_count, self._batch_count), None)

    def _iterate_remaining(self) -> Iterator:
        self.draw_order()
        yield from self._indices or ()


class _WorkerHooks:
    """Wraps ``worker_init_fn`` and ``collate_fn`` of a loader whose workers had produced batches before the resume.

    The restored RNG state gives new workers the seeds of the old ones, so they would repeat the same random draws.

    Args:
        loader: The loader whose functions are wrapped.
        seed_salt: Is mixed into the workers' seeds. ``None`` keeps the seeds.

    Attributes:
        has_used_rng: Whether a worker has used a global RNG for its first batch, in shared memory.

    """

    def __init__(self, loader: DataLoader, seed_salt: int | None) -> None:
        self.has_used_rng = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()
        self._worker_init_fn: Callable | None = loader.worker_init_fn
        self._collate_fn = loader.collate_fn
        self._seed_salt = seed_salt
        self._initial_rng_state: str | None = None

    def init_worker(self, worker_id: int) -> None:
        worker_info = get_worker_info()
        if self._seed_salt is not None and worker_info is not None:
            # As in PyTorch, `seed - worker_id` is the same in all workers.
            seed = _derive_seed(worker_info.seed - worker_id, self._seed_salt) + worker_id
            object.__setattr__(worker_info, "seed", seed)
            _seed_host_rngs(seed)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)
        self._initial_rng_state = _serialize_rng_state(_get_rng_state())

    def collate_samples(self, samples: Any) -> Any:
        batch = self._collate_fn(samples)
        if self._initial_rng_state is not None and self._initial_rng_state != _serialize_rng_state(_get_rng_state()):
            self.has_used_rng.fill_(True)
        self._initial_rng_state = None
        return batch


@contextmanager
def _override_loader_attributes(loader: DataLoader, **attributes: Any) -> Iterator[None]:
    """Replaces existing attributes of ``loader``. An iterator created in the context keeps the replacements."""
    originals = {name: vars(loader)[name] for name in attributes if name in vars(loader)}
    vars(loader).update({name: attributes[name] for name in originals})
    try:
        yield
    finally:
        vars(loader).update(originals)
