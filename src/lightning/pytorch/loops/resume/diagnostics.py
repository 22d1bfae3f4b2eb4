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
"""Finds the reasons why a resume is not exact. Each reason is one clause of the warning."""

from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import is_pruned

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.tensor_ops import _get_local_tensor, _get_optimizer_parameters
from lightning.fabric.utilities.types import _Stateful
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.loops.resume import callbacks, logged_values, samplers
from lightning.pytorch.utilities import datasets_internals
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.shutdown import _is_rank_local_save
from lightning.pytorch.utilities.types import LRSchedulerConfig


class _Phase(str, Enum):
    """The position in the loops at which a checkpoint was saved. The values are part of the checkpoint's format."""

    IN_BATCH = "in batch"
    BATCH_END = "batch end"
    IN_VALIDATION = "in validation"
    VALIDATION_END = "validation end"
    BETWEEN_BATCHES = "between batches"
    EPOCH_END = "epoch end"
    BETWEEN_EPOCHS = "between epochs"


_AFTER_STEP = (_Phase.BATCH_END, _Phase.IN_VALIDATION, _Phase.VALIDATION_END)  # `on_advance_end` has not finished
_AFTER_EPOCH = (_Phase.EPOCH_END, _Phase.BETWEEN_EPOCHS)

_WITHOUT_STATE = (
    "The random numbers and the order of the samples may differ, and in mid-epoch a loader without a state starts from"
    " its beginning"
)
_RANK_STATE_IS_MISSING = (
    "rank 0 saved alone, or the state of another rank did not arrive in time. Such a rank has no saved random state,"
    " and takes the loader states of rank 0"
)
_DATA_HAS_CHANGED = "the training data has changed, so it starts from its beginning unless it has a state that fits"
_DATAMODULE_HAS_STATE = (
    "the `LightningDataModule` has a saved state, so its loaders are not fast-forwarded. Unless that state restores"
    " their position, the epoch starts from its first sample. torchdata's `StatefulDataLoader` saves a position"
)
_EPOCH_IS_ABANDONED = (
    "the `LightningDataModule` changes its saved state in each call of `train_dataloader`, so it cannot return the"
    " loaders of the stopped epoch again. The rest of that epoch is left out. To continue such an epoch, select its"
    " data by `trainer.current_epoch`"
)
_WORKERS_USE_RNG = (
    "the loader's workers draw random numbers, such as for augmentation, and their generators are not saved. The"
    " sampler's order is not affected"
)
_STREAM_HAS_CYCLED = "a shorter stream had started over within the epoch, and starts from its beginning again"
_SHUFFLE_BUFFER_IS_LOST = (
    "the state of a Hugging Face `IterableDataset` lacks the rows in its shuffle buffer, so this epoch leaves those"
    " out. In a plain `DataLoader`, that dataset resumes exactly"
)
_FIRST_READ_USES_RNG = "the loader draws random numbers both when it starts and for its batches, so those are new"
_WEIGHTS_ARE_SWAPPED = "the checkpoint was saved in a validation, for which a hook had swapped the weights"
_PREFETCHED_BATCH_IS_LOST = (
    "a loader without a length had been read one batch ahead, and that batch is skipped. Its earlier state is kept"
    " only while the `Trainer` has a callback that can save in mid-epoch, such as `OnExceptionCheckpoint`"
)
_REASONS_IF_RANKS_DIFFER = {
    "buffers": "the buffers differed between ranks, and only those of rank 0 are saved",
    "plateaus": (
        "the state of a `ReduceLROnPlateau` differed between ranks, and only that of rank 0 is saved. Log its monitored"
        " value with `sync_dist=True`"
    ),
}


def _warn_inexact(reasons: list[str], is_mid_epoch: bool) -> None:
    position = " that ended before the epoch ended" if is_mid_epoch else ""  # users filter by upstream's wording
    rank_zero_warn(
        f"You're resuming from a checkpoint{position}, and that is not exact: {'; '.join(dict.fromkeys(reasons))}.",
        category=PossibleUserWarning,
    )


def _warn_between_hooks(clauses: list[str]) -> None:
    rank_zero_warn(f"The checkpoint was saved between hooks: {'; '.join(clauses)}.", category=PossibleUserWarning)


def _format_resharding_reason(repeated_sample_count: int, is_shared_order: bool) -> str:
    cause = "the rest of the epoch is split into other batches, for this number of ranks and this batch size"
    if is_shared_order:
        return f"{cause}. That leaves out no sample, and repeats {repeated_sample_count}"
    return (
        f"{cause}. The saved ranks had drawn different sample orders, so this epoch repeats some samples and leaves out"
        " others, as every epoch of such a run does. Pass the same seed to `seed_everything` on every rank"
    )


def _check_rank_states(rank_states: list[dict[str, Any] | None]) -> list[str]:
    """Returns the reasons that the ranks have saved, and those that follow from comparing their states."""
    available_states = [state for state in rank_states if state is not None]
    reasons = [reason for state in available_states for reason in state["doubts"]]
    if len(available_states) < len(rank_states):
        reasons.append(_RANK_STATE_IS_MISSING)
    for key, reason in _REASONS_IF_RANKS_DIFFER.items():
        if len({state.get(key) for state in available_states}) > 1:
            reasons.append(reason)
    return reasons


def _check_loader(loader: Any, is_fast_forwarded: bool, has_cycled: bool) -> str | None:
    """Returns why the rest of the epoch of ``loader`` may differ from an uninterrupted run's, if it may."""
    name = f"`{type(loader).__name__}`"
    loader_samplers = samplers._get_samplers(loader)
    if getattr(loader, "num_workers", 0) and not getattr(loader, "in_order", True):
        return f"{name} has `in_order=False`, so some batches of this epoch may be repeated and others left out"
    if is_fast_forwarded:
        if has_cycled and hasattr(loader_samplers[-1], "generator"):
            return f"a shorter {name} had started over within the epoch, and the order of that pass is not saved"
        return None
    if isinstance(loader, _Stateful):
        dataset = getattr(loader, "dataset", None)
        if datasets_internals._is_hugging_face_stream(dataset) and datasets_internals._has_shuffle_buffer(dataset):
            return _SHUFFLE_BUFFER_IS_LOST
        if samplers._has_unsaved_generator(loader) and samplers._has_torchdata_state(loader):
            return f"the state of {name} lacks its sampler's generator, so the order of this epoch may differ"
        return None
    if custom_samplers := [sampler for sampler in loader_samplers if not samplers._is_standard(sampler)]:
        return (
            f"`{type(custom_samplers[0]).__name__}` is a custom sampler, which is not fast-forwarded. Unless it"
            " restores its position, it starts from its beginning. torchdata's `StatefulDataLoader` can fast-forward it"
        )
    return (
        f"{name} has no state and cannot be fast-forwarded, so it starts from its beginning. Give it `state_dict` and"
        " `load_state_dict`, or use torchdata's `StatefulDataLoader`"
    )


def _check_capture_point(trainer: "pl.Trainer", phase: _Phase, is_last_batch: bool, is_in_window: bool) -> list[str]:
    """Returns what a checkpoint that is saved now, in ``phase``, cannot restore."""
    module = trainer.lightning_module
    reasons = []
    if phase == _Phase.IN_BATCH or (phase == _Phase.BETWEEN_BATCHES and _is_rank_local_save(trainer)):
        reasons.append(
            "the checkpoint was saved in the middle of a batch. That batch gets other random numbers, a loader with a"
            " state skips it, and gradients that were being accumulated are lost"
        )
    elif is_in_window and (module.automatic_optimization or any(p.grad is not None for p in module.parameters())):
        reasons.append("the checkpoint was saved between two optimizer steps, without the accumulated gradients")
    if trainer.should_stop and trainer.enable_validation and not is_last_batch and phase != _Phase.BATCH_END:
        reasons.append("the run was stopped in mid-epoch, which may have added a validation and its random numbers")
    if any(isinstance(callback, pl.callbacks.ModelPruning) for callback in trainer.callbacks) and is_pruned(module):
        reasons.append("`ModelPruning` does not restore its masks, so the pruned weights are trained again")
    return reasons


def _check_schedulers(trainer: "pl.Trainer", phase: _Phase, is_last_batch: bool, has_stepped: bool) -> list[str]:
    """Returns why a ``ReduceLROnPlateau`` would step differently after a checkpoint that is saved now."""
    reasons = []
    for config in _get_plateau_configs(trainer):
        if config.interval == "step":
            if phase in _AFTER_STEP and not has_stepped and not trainer.fit_loop._should_accumulate():
                reasons.append(f"the scheduler that monitors {config.monitor!r} steps for a skipped optimizer step")
        elif is_last_batch and phase == _Phase.BATCH_END and logged_values._awaits_epoch_end(trainer, config.monitor):
            reasons.append(f"a scheduler monitors {config.monitor!r}, which the skipped `on_train_epoch_end` logs")
    return reasons


def _check_unfinished_hooks(trainer: "pl.Trainer", phase: _Phase, is_final_batch: bool) -> list[str]:
    """Returns a clause for each user hook that a resume from ``phase`` skips, or calls without the epoch's batches.

    These are no reasons for an inexact resume: most such hooks only log.

    """
    module = trainer.lightning_module
    clauses = []
    hook_name = {_Phase.BATCH_END: "on_train_batch_end", _Phase.VALIDATION_END: "on_validation_end"}.get(phase)
    if hook_name is not None and is_overridden(hook_name, module, pl.LightningModule):
        clauses.append(f"`{hook_name}` of `{type(module).__name__}` had not finished, and is not called again")
    if is_final_batch and (owners := callbacks._get_user_hook_owners(trainer, "on_train_epoch_end")):
        names = ", ".join(f"`{type(owner).__name__}`" for owner in owners)
        action = "is not called for" if phase == _Phase.BATCH_END else "is called without having seen the batches of"
        clauses.append(
            f"`on_train_epoch_end` of {names} {action} epoch {trainer.current_epoch}, whose last batch was done"
        )
    return clauses


def _get_plateau_configs(trainer: "pl.Trainer") -> list[LRSchedulerConfig]:
    """Returns the configuration of each ``ReduceLROnPlateau`` that Lightning steps."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau and is_automatic]


def _format_plateau_bests(trainer: "pl.Trainer") -> str:
    return repr([getattr(config.scheduler, "best", None) for config in _get_plateau_configs(trainer)])


def _sample_weights(trainer: "pl.Trainer") -> Tensor | None:
    """Returns a copy of a few weights, or ``None`` if no user hook could swap the weights for a validation."""
    hook_names = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
    if not any(callbacks._get_user_hook_owners(trainer, hook_name) for hook_name in hook_names):
        return None
    weights = (weight for optimizer in trainer.optimizers for weight in _get_optimizer_parameters(optimizer))
    if trainable_weights := [weight for weight in weights if weight.requires_grad and not is_lazy(weight)]:
        with suppress(RuntimeError):  # not every tensor type can be sliced
            return _get_local_tensor(trainable_weights[-1].detach()).flatten()[:16].clone()
    return None


def _compute_buffer_checksum(trainer: "pl.Trainer") -> str | None:
    """Returns a checksum of this rank's buffers, or ``None`` if DDP is going to replace them with those of rank 0."""
    model = trainer.strategy.model
    module = trainer.lightning_module
    if not isinstance(model, DistributedDataParallel):
        return None
    layers: Iterable[nn.Module] = module.modules()
    if model.broadcast_buffers and module.automatic_optimization:
        averaged_models = [
            callback._average_model
            for callback in trainer.callbacks
            if isinstance(callback, pl.callbacks.WeightAveraging)
        ]
        if not averaged_models:
            return None
        # A validation spends that broadcast on the average. Training does not read the statistics of a norm layer.
        all_layers = nn.ModuleList([module, *filter(None, averaged_models)]).modules()
        layers = [layer for layer in all_layers if not getattr(layer, "track_running_stats", False)]
    buffers = (buffer for layer in layers for buffer in layer.buffers(recurse=False))
    with suppress(RuntimeError):  # not every tensor type has a sum
        return repr(float(sum(buffer.sum().abs().cpu().double() for buffer in buffers)))
    return None
