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
"""The evaluation loop's entry points for handling invalid batches and uneven inputs in validation and test."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.gates import DistributedRankGroup, GradientGate, RankGroup
from lightning.fabric.utilities.distributed import _distributed_is_initialized
from lightning.pytorch.loops.invalid_loss.evaluation.guard import _BATCH_DROPPING_OPTIONS, _EvaluationGuard
from lightning.pytorch.loops.invalid_loss.evaluation.lockstep import _LockstepGuard
from lightning.pytorch.loops.invalid_loss.uneven_inputs import _all_reduce_max
from lightning.pytorch.utilities.batch_tracking import _check_evaluation_loaders, _MissingBatch, _UnreadableBatch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

__all__ = [
    "_EvaluationGuard",
    "_create_guard",
    "_finish_epoch",
    "_guard_evaluation_step",
    "_is_covered_by_policy",
    "_prepare_data",
]


def _is_covered_by_policy(trainer: "pl.Trainer") -> bool:
    """Returns whether the user has set ``InvalidLossPolicy(evaluation=True)``."""
    policy = trainer._invalid_loss_connector.get_chosen_policy()
    return policy is not None and policy.evaluation


def _prepare_data(loop: Any) -> None:
    """Checks the dataloaders of ``loop``, and makes a rank without batches run the loop's hooks with the others."""
    trainer = loop.trainer
    _check_evaluation_loaders(trainer, loop._combined_loader.flattened)
    if _is_covered_by_policy(trainer) and trainer.world_size > 1 and loop._max_batches:
        nonempty_flags = _all_reduce_max(trainer, *(int(count > 0) for count in loop._max_batches))
        loop._max_batches = [count or flag for count, flag in zip(loop._max_batches, nonempty_flags)]


def _create_guard(loop: Any) -> _EvaluationGuard | None:
    """Starts one run of the evaluation loop, and returns its guard, or ``None`` if it needs none.

    Raises:
        MisconfigurationException: If the policy drops evaluation batches, and the strategy does not support that.

    """
    trainer = loop.trainer
    strategy = trainer.strategy
    trainer._training_guard.on_evaluation_start()
    loop._results.batch_log = None
    policy = trainer._invalid_loss_connector.get_chosen_policy()
    if policy is None or trainer._invalid_loss_connector.is_suspended:
        return None

    gate = strategy.invalid_loss_gate(strategy.model)
    ranks = _get_evaluation_ranks(trainer, gate)
    option = policy._find_active_option(_BATCH_DROPPING_OPTIONS)
    if ranks is None and option:
        raise MisconfigurationException(
            f"`InvalidLossPolicy({option}={getattr(policy, option)!r})` does not work with `{type(strategy).__name__}`,"
            f" whose ranks cannot exchange evaluation results. Remove `{option}` from the policy."
        )
    if ranks is None or (ranks.world_size == 1 and not option):
        return None

    needs_lockstep = option and gate is not None and gate._is_sharded and trainer.world_size > 1
    guard_class = _LockstepGuard if needs_lockstep else _EvaluationGuard
    guard = guard_class(loop, policy, ranks, gate)
    loop._results.batch_log = guard
    return guard


def _guard_evaluation_step(method: Callable[..., None]) -> Callable[..., None]:
    """Decorates the loop's ``_evaluation_step``, so that the loop's guard runs each batch if there is one."""

    @wraps(method)
    def wrapper(loop: Any, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        def run_step() -> None:
            method(loop, batch, batch_idx, dataloader_idx, dataloader_iter)

        if loop._guard is None:
            return batch.raise_if_failed() if isinstance(batch, _MissingBatch) else run_step()
        if isinstance(batch, _UnreadableBatch) and batch.fatal_error:
            raise StopIteration  # All ranks raise the error together in `finish_batches`.
        loop._guard.batch_idx = batch_idx
        tracker = loop._combined_loader._batch_tracker
        if tracker is not None and dataloader_iter is None:
            tracker.advance()
        return loop._guard.run_batch(run_step, batch, dataloader_idx, uses_dataloader_iter=dataloader_iter is not None)

    return wrapper


def _finish_epoch(loop: Any) -> None:
    """Ends one run of the evaluation loop, and passes its logged tensors to the training guard."""
    if loop._guard is not None:
        loop._guard.finish_epoch()
    logged_values = [metric.value for metric in loop._results.values() if metric.is_tensor and not metric.has_reset]
    loop.trainer._training_guard.on_evaluation_epoch_end(logged_values)


def _get_evaluation_ranks(trainer: "pl.Trainer", gate: GradientGate | None) -> RankGroup | None:
    """Returns the group of all ranks, or ``None`` if the strategy's collectives are not available through one."""
    device = trainer.strategy.root_device
    if trainer.world_size == 1:
        return RankGroup(device)
    if gate is not None:
        ranks = gate.ranks
    else:
        ranks = DistributedRankGroup(device) if _distributed_is_initialized() else RankGroup(device)
    return ranks if ranks.world_size == trainer.world_size and device.type != "xla" else None
