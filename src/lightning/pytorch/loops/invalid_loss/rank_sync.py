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
"""The hooks that keep the ranks consistent in their buffers, signals and hyperparameters."""

from collections.abc import Callable, Mapping
from copy import copy
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.hooks import _GuardContext
from lightning.fabric.invalid_loss.introspection import _is_user_override
from lightning.fabric.invalid_loss.status import _BatchResult, _OptimizerStepResult
from lightning.pytorch.loops.invalid_loss.base import _TrainerHook

_SIGTERM_KEY = "sigterm"
_HYPERPARAMETERS_KEY = "hyperparameters"
_MAX_TENSOR_NUMEL = 4096  # A larger tensor in a parameter group is optimizer state, which may be sharded.


class _BufferBroadcast(_TrainerHook):
    """Broadcasts the buffers from the first rank that had a valid microbatch in the accumulation window.

    DDP broadcasts from rank 0, whose buffers lack the window's updates if they were rolled back.

    """

    _source_rank: int | None = None
    _has_window_ended = False

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        if not result.has_invalid_or_padded:
            self._source_rank = 0
            return
        valid_ranks = set(range(self.context.ranks.dp_world_size)).difference(result.reasons, result.padded_ranks)
        if self._source_rank is not None:
            valid_ranks.add(self._source_rank)
        self._source_rank = min(valid_ranks, default=None)

    @override
    def on_optimizer_step_result(self, result: _OptimizerStepResult) -> None:
        self._has_window_ended = True

    @override
    def on_step_end(self) -> None:
        # Callbacks average the buffers in `on_train_batch_end`.
        if self._has_window_ended and self._source_rank:
            self.context.get_gates()[0]._broadcast_buffers(self._source_rank)

    @override
    def on_batch_end(self) -> None:
        if self._has_window_ended:
            self.on_step_end()  # Broadcast again, because the user's hooks may have written buffers.
            self._source_rank = None
            self._has_window_ended = False


class _SigtermSync(_TrainerHook):
    """Sends a rank's ``SIGTERM`` to the others in the status all-reduce, which saves a blocking collective per batch.

    Attributes:
        has_status_reductions: Whether each batch has a status all-reduce. With a user's epoch loop, this is false
            until the first one.

    """

    def __init__(self, trainer: "pl.Trainer", context: _GuardContext) -> None:
        super().__init__(trainer, context)
        self.has_status_reductions = not _is_user_override(trainer.fit_loop.epoch_loop, "run", "advance")
        self._preemption = trainer._signal_connector.preemption

    @override
    def get_messages(self) -> Mapping[str, Any]:
        return {_SIGTERM_KEY: True} if self.trainer.received_sigterm and not self._preemption.is_agreed else {}

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        self.has_status_reductions = True
        self._preemption.on_signal_reduced(bool(result.messages and result.select_messages(_SIGTERM_KEY)))

    def sync_after_last_batch(self) -> None:
        """Exchanges a signal that has arrived after the last batch's all-reduce. Every rank must call this."""
        if self.has_status_reductions:
            self._preemption.on_signal_reduced(self.context.is_true_on_any_rank(self.trainer.received_sigterm))
            self.trainer.strategy.barrier()  # The process may exit soon, and the backend must be done by then.


class _HyperparameterSync(_TrainerHook):
    """Gives a rank that has missed ``on_train_batch_start`` the hyperparameters that it set on the other ranks.

    The values in the optimizer's parameter groups are copied between backward and the optimizer step. A hook that
    counts its calls lags on a rank that has missed one. So after the first miss, whenever the hook changes a
    hyperparameter on any rank, all ranks copy from the one with the fewest misses.

    """

    _miss_count = 0
    _has_missed = False
    _has_any_missed = False
    _fingerprints_before_hook: Any = None

    @staticmethod
    def is_needed(trainer: "pl.Trainer") -> bool:
        """Returns whether user code overrides ``on_train_batch_start``."""
        owners = (trainer.lightning_module, trainer.strategy, *trainer.callbacks)
        return any(_is_user_override(owner, "on_train_batch_start") for owner in owners)

    @override
    def on_batch_start(self) -> None:
        self._has_missed = False
        if self._has_any_missed:
            self._fingerprints_before_hook = self._encode_groups(_get_fingerprint)

    @override
    def on_missing_batch(self) -> None:
        self._has_missed = True
        self._miss_count += 1

    @override
    def get_messages(self) -> Mapping[str, Any]:
        return {_HYPERPARAMETERS_KEY: True} if self._has_missed or self._has_hook_changed_values() else {}

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        if not (result.messages and result.select_messages(_HYPERPARAMETERS_KEY)):
            return
        self._has_any_missed = True
        ranks = self.context.ranks
        local_payload = ((self._has_missed, self._miss_count), self._encode_groups(_copy_to_host))
        misses_by_rank, groups_by_rank = zip(*ranks.all_gather_object(local_payload))
        source_rank = misses_by_rank.index(min(misses_by_rank))
        if source_rank == ranks.rank:
            return
        decoder = _HyperparameterDecoder(ranks.device)
        for group, source_values in zip(self._get_groups(), groups_by_rank[source_rank]):
            for name, source_value in source_values.items():
                group[name] = decoder.decode(source_value, group.get(name))

    def _has_hook_changed_values(self) -> bool:
        if not self._has_any_missed or not self.trainer.lightning_module.automatic_optimization:
            return False
        return self._fingerprints_before_hook != self._encode_groups(_get_fingerprint)

    def _get_groups(self) -> list[dict[str, Any]]:
        return getattr(self.trainer.optimizers[0], "param_groups", [])

    def _encode_groups(self, encode_tensor: Callable[[Tensor], Any]) -> list[dict[str, Any]]:
        """Returns the hyperparameters of each parameter group, with ``encode_tensor`` applied to every tensor."""
        return [
            {
                name: _encode_hyperparameter(value, encode_tensor)
                for name, value in group.items()
                if name not in ("params", "param_names") and _is_hyperparameter(value)
            }
            for group in self._get_groups()
        ]


def _is_hyperparameter(value: Any) -> bool:
    """Returns whether ``value`` is a number, a string, ``None``, a small tensor, or a nested collection of those."""
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.layout is torch.strided and value.numel() <= _MAX_TENSOR_NUMEL
    if isinstance(value, dict) or (isinstance(value, Mapping) and type(value).__module__ == "builtins"):
        return all(isinstance(key, (str, int)) and _is_hyperparameter(item) for key, item in value.items())
    if isinstance(value, (tuple, list)):
        return all(map(_is_hyperparameter, value))
    return value is None or isinstance(value, Number) or type(value) is str


def _encode_hyperparameter(value: Any, encode_tensor: Callable[[Tensor], Any]) -> Any:
    """Returns a copy of ``value`` in built-in containers, with ``encode_tensor`` applied to every tensor."""
    if isinstance(value, Tensor):
        return encode_tensor(value)
    if isinstance(value, Mapping):
        return {key: _encode_hyperparameter(item, encode_tensor) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [_encode_hyperparameter(item, encode_tensor) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def _get_fingerprint(tensor: Tensor) -> Any:
    """Returns a value that changes when ``tensor`` is written or replaced, without synchronizing with a device."""
    if tensor.is_cpu:
        return tensor.tolist()
    return id(tensor), tensor._version, tensor  # The reference keeps the `id` from being reused.


class _HostTensor(NamedTuple):
    """A hyperparameter's values in host memory, and whether the original is on the CPU."""

    values: Tensor
    is_cpu: bool


def _copy_to_host(tensor: Tensor) -> _HostTensor:
    return _HostTensor(tensor.detach().to("cpu", copy=True), tensor.is_cpu)


class _HyperparameterDecoder:
    """Turns another rank's encoded hyperparameters into local ones.

    It writes into existing tensors, because a scheduler or a captured graph may refer to them.

    Args:
        device: Where to create a tensor that the other rank holds on its accelerator.

    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._written_values: dict[int, Tensor] = {}

    def decode(self, source: Any, local: Any) -> Any:
        """Returns the value that replaces ``local``, given the other rank's encoded value ``source``."""
        if isinstance(source, _HostTensor):
            return self._decode_tensor(source, local)
        if isinstance(source, dict):
            return self._decode_mapping(source, local if isinstance(local, Mapping) else {})
        if isinstance(source, (tuple, list)):
            has_same_length = isinstance(local, (tuple, list)) and len(local) == len(source)
            return self._decode_sequence(source, local if has_same_length else type(source)([None] * len(source)))
        return source

    def _decode_mapping(self, source: dict, local: Any) -> Mapping:
        items = {key: self.decode(item, local.get(key)) for key, item in source.items()}
        if not isinstance(local, dict):
            return type(local)(items)
        result = copy(local)  # This keeps the type and the attributes of a subclass.
        result.clear()
        result.update(items)
        return result

    def _decode_sequence(self, source: tuple | list, local: Any) -> tuple | list:
        items = list(map(self.decode, source, local))
        return local._make(items) if hasattr(local, "_make") else type(source)(items)

    def _decode_tensor(self, source: _HostTensor, local: Any) -> Tensor:
        values = source.values
        is_compatible = isinstance(local, Tensor) and (local.shape, local.dtype) == (values.shape, values.dtype)
        # Parameter groups share the tensors of the optimizer's defaults, until a hook replaces one.
        if is_compatible and torch.equal(self._written_values.setdefault(id(local), values), values):
            local.detach().copy_(values)
            return local
        return values if source.is_cpu else values.to(self._device)
