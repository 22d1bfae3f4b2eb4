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
"""Stores the counts in Fabric's checkpoints, and keeps a damaged model from replacing a good checkpoint."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lightning.fabric.invalid_loss.health_check import _is_existing_path
from lightning.fabric.utilities.types import _PATH, _Stateful

# The keys under which the counts are saved, each with an entry that distinguishes it from a user's key of that name.
_MARKER_BY_CHECKPOINT_KEY = {"invalid_loss": "consecutive_skips", "invalid_loss_details": "by_reason"}


def _save_checkpoint(fabric: Any, path: _PATH, state: dict[str, Any], filter: dict | None) -> None:
    """Implements ``Fabric.save`` with a strategy set. A suspect model goes to ``<path>.suspect`` if ``path`` exists.

    Raises:
        InvalidLossError: On every rank, if the model is dead. Nothing is written then.

    """
    fabric_guard = fabric._invalid_loss_guard
    strategy = fabric.strategy
    if _can_hold_counts(state):
        state = {**fabric_guard.history.state_dict(), **state}
    if fabric_guard.loop is None:
        strategy.save_checkpoint(path=path, state=state, filter=filter)
        fabric.barrier()
        return
    fabric_guard.loop.initialize_new_models()
    health = fabric_guard.loop.guard.health
    if not health.is_checkpoint_dead():
        if health.is_suspect and _is_existing_path(path):
            path = f"{str(path).rstrip('/')}.suspect"
            health.register_suspect_path(path)
        strategy.save_checkpoint(path=path, state=state, filter=filter)
        health.record_save(path, is_dead=False)
    elif not health.context.is_sharded:
        # The other ranks do not know yet, and an optimizer may gather its state from all ranks.
        strategy._convert_stateful_objects_in_state(state, filter=filter or {})
    fabric.barrier()
    fabric_guard.check_model()


def _restore_counts(fabric: Any, remainder: Any) -> None:
    """Removes the counts from the ``remainder`` that ``Fabric.load`` returns, and restores them if there is a guard."""
    counts = _pop_counts(remainder) if isinstance(remainder, dict) else {}
    if (fabric_guard := fabric._invalid_loss_guard) is None:
        return
    if counts:
        fabric_guard.history.load_state_dict(counts)
    if fabric_guard.loop is not None:
        fabric_guard.loop.guard.health.reset_loss_history()


def _load_raw_checkpoint(fabric: Any, path: _PATH, target: Any, strict: bool, weights_only: bool | None) -> None:
    """Implements ``Fabric.load_raw``, also for a bare state dict to which an earlier release has added the counts."""
    module = target.module if isinstance(target, DistributedDataParallel) else target
    with ExitStack() as stack:
        if isinstance(module, Module):
            stack.enter_context(module._register_load_state_dict_pre_hook(_discard_counts))
        fabric._strategy.load_checkpoint(path=path, state=target, strict=strict, weights_only=weights_only)


def _discard_counts(state: dict[str, Any], *_: Any) -> None:
    _pop_counts(state)


def _pop_counts(state: dict[str, Any]) -> dict[str, Any]:
    """Removes the entries with the counts from ``state``, and returns them."""
    return {
        key: state.pop(key)
        for key, marker in _MARKER_BY_CHECKPOINT_KEY.items()
        if isinstance(state.get(key), dict) and marker in state[key]
    }


def _can_hold_counts(state: dict[str, Any]) -> bool:
    """Returns whether ``state`` collects objects or state dicts by name. A bare state dict must not gain a key."""
    values = list(state.values())
    if not values or any(isinstance(value, _Stateful) for value in values):
        return True
    return any(map(_is_mapping_with_tensors, values)) and not any(isinstance(value, Tensor) for value in values)


def _is_mapping_with_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(entry, Tensor) for entry in value.values())
