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
"""Restores what Lightning's own callbacks leave out of their ``state_dict``, and calls the hooks that they need."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import lightning.pytorch as pl
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    Callback,
    Checkpoint,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden

_CallbackT = TypeVar("_CallbackT", bound=Callback)

_MONITORING_CALLBACKS = (EarlyStopping, ModelCheckpoint)
_MID_EPOCH_HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_epoch_start",
    "on_validation_batch_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_exception",
)


def _select_callbacks(callbacks: Iterable[Any], callback_class: type[_CallbackT]) -> list[_CallbackT]:
    """Returns the instances of ``callback_class``.

    It leaves out a ``Mock(spec=callback_class)``, which passes ``isinstance`` but lacks the instance attributes.

    """
    return [callback for callback in callbacks if issubclass(type(callback), callback_class)]


def _is_resumable_at_epoch_end(callback: Callback) -> bool:
    """Returns whether ``callback`` acts at the end of a validation or an epoch, and needs only logged values there."""
    return isinstance(
        callback, (EarlyStopping, ModelCheckpoint, pl.callbacks.ModelPruning, pl.callbacks.WeightAveraging)
    )


def _is_user_hook(callback: Callback, hook_name: str) -> bool:
    """Returns whether ``callback`` implements ``hook_name`` with code from outside Lightning's callbacks."""
    if isinstance(callback, pl.callbacks.ProgressBar) or not is_overridden(hook_name, callback, Callback):
        return False
    return not getattr(getattr(callback, hook_name), "__module__", "").startswith(pl.callbacks.__name__)


def _get_user_hook_owners(trainer: "pl.Trainer", hook_name: str) -> list[Any]:
    """Returns the module, if it overrides ``hook_name``, and the callbacks in which that hook is user code."""
    module = trainer.lightning_module
    is_in_module = hasattr(pl.LightningModule, hook_name) and is_overridden(hook_name, module, pl.LightningModule)
    owners = [callback for callback in trainer.callbacks if _is_user_hook(callback, hook_name)]
    return [module, *owners] if is_in_module else owners


def _can_save_mid_epoch(trainer: "pl.Trainer") -> bool:
    """Returns whether a callback, a user hook or SLURM can save or stop the run before an epoch's last batch."""
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        return True
    validates_mid_epoch = trainer.enable_validation and (
        trainer._val_check_time_interval is not None
        or isinstance(trainer.val_check_interval, int)
        or trainer.val_check_interval != 1.0
    )
    for saver in _select_callbacks(trainer.callbacks, ModelCheckpoint):
        has_interval = saver._every_n_train_steps or saver._train_time_interval is not None
        if has_interval or saver.save_on_exception or validates_mid_epoch:
            return True
    for callback in trainer.callbacks:
        if isinstance(callback, (Checkpoint, pl.callbacks.Timer)) and not isinstance(callback, ModelCheckpoint):
            return True
    if validates_mid_epoch and trainer.early_stopping_callbacks:
        return True
    return any(_get_user_hook_owners(trainer, hook_name) for hook_name in _MID_EPOCH_HOOKS)


def _has_epoch_end_checks(trainer: "pl.Trainer") -> bool:
    """Returns whether one of Lightning's callbacks monitors a value, or saves at the end of an epoch."""
    savers = _select_callbacks(trainer.callbacks, ModelCheckpoint)
    return bool(trainer.early_stopping_callbacks) or any(saver.monitor or saver._every_n_epochs for saver in savers)


def _restart_epoch(trainer: "pl.Trainer", is_closed: bool) -> None:
    """Calls ``on_train_epoch_start`` for an epoch that continues.

    Args:
        trainer: The resumed trainer.
        is_closed: Whether ``on_train_epoch_end`` has been called for this epoch. If not, the hook is called only for
            the callbacks that configure the ``Trainer`` in it.

    """
    module = trainer.lightning_module
    for callback in trainer.callbacks:
        if isinstance(callback, pl.callbacks.StochasticWeightAveraging):
            # In its last epoch, this hook resets the statistics that the earlier batches have accumulated.
            norm_layers = nn.ModuleList(_get_norm_layers(module).values())
            statistics = {name: buffer.clone() for name, buffer in norm_layers.named_buffers()}
            _call_callback(trainer, callback, "on_train_epoch_start")
            norm_layers.load_state_dict(statistics, strict=False)
        elif isinstance(callback, BaseFinetuning):
            continue  # it has already unfrozen the layers and scaled the learning rates of this epoch
        elif is_closed or isinstance(callback, GradientAccumulationScheduler):
            _call_callback(trainer, callback, "on_train_epoch_start")
    if is_closed:
        call._call_lightning_module_hook(trainer, "on_train_epoch_start")


def _call_callback(trainer: "pl.Trainer", callback: Callback, hook_name: str) -> None:
    """Calls one hook of one callback, in which ``self.log`` works as usual."""
    module = trainer.lightning_module
    outer_hook_name = module._current_fx_name
    module._current_fx_name = hook_name
    try:
        getattr(callback, hook_name)(trainer, module)
    finally:
        module._current_fx_name = outer_hook_name


def _apply_weight_averages(trainer: "pl.Trainer") -> None:
    """Copies the averaged weights into the module, for a finished run in which ``on_train_end`` is not called."""
    for callback in trainer.callbacks:
        if isinstance(callback, pl.callbacks.StochasticWeightAveraging):
            # With norm layers, an additional epoch has applied the average before the checkpoint was saved.
            has_statistics_epoch = callback._model_contains_batch_norm and callback._max_epochs != -1
            if not has_statistics_epoch:
                _call_callback(trainer, callback, "on_train_end")
        elif isinstance(callback, pl.callbacks.WeightAveraging):
            _call_callback(trainer, callback, "on_train_end")


def _get_triggered_early_stoppings(callbacks: Iterable[Callback]) -> list[EarlyStopping]:
    early_stoppings = _select_callbacks(callbacks, EarlyStopping)
    return [callback for callback in early_stoppings if callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED]


def _get_deferred_checkpoints(trainer: "pl.Trainer") -> list[str]:
    """Returns the ``state_key`` of each ``ModelCheckpoint`` whose save is waiting for a validation."""
    savers = _select_callbacks(trainer.callbacks, ModelCheckpoint)
    return [saver.state_key for saver in savers if saver._defer_save_until_validation]


def _restore_checkpoint_triggers(trainer: "pl.Trainer", deferred_keys: list[str]) -> None:
    """Keeps each ``ModelCheckpoint`` from saving the current step twice, and from dropping a deferred save."""
    for callback in _select_callbacks(trainer.callbacks, ModelCheckpoint):
        if callback.state_key in deferred_keys:
            callback._defer_save_until_validation = True
        elif callback._every_n_train_steps and trainer.global_step % callback._every_n_train_steps == 0:
            callback._last_global_step_saved = trainer.global_step


class _FrozenLayers:
    """Repeats the changes that a finetuning callback has made to ``requires_grad`` and ``track_running_stats``.

    Args:
        module: The module, before the ``setup`` hooks of this ``fit``.

    """

    def __init__(self, module: nn.Module) -> None:
        self._frozen_before_setup = _get_frozen_names(module)
        self._frozen_after_setup: list[str] = []

    def on_setup_end(self, trainer: "pl.Trainer") -> None:
        if _has_finetuning_callback(trainer):
            self._frozen_after_setup = _get_frozen_names(trainer.lightning_module)

    def state_dict(self, trainer: "pl.Trainer") -> dict[str, Any]:
        if not _has_finetuning_callback(trainer):
            return {"frozen": None}
        return {
            "frozen": _get_frozen_names(trainer.lightning_module),
            "frozen_before_setup": self._frozen_before_setup,
            "frozen_after_setup": self._frozen_after_setup,
        }

    def load_state_dict(self, trainer: "pl.Trainer", state: dict[str, Any]) -> None:
        """Freezes exactly the saved names, except for those that the program sets differently than in the saved run."""
        if state.get("frozen") is None or not _has_finetuning_callback(trainer):
            return
        frozen_names = set(state["frozen"])
        kept_names: set[str] = set()
        if "frozen_after_setup" in state:
            kept_names = set(self._frozen_after_setup).symmetric_difference(state["frozen_after_setup"])
            kept_names |= set(self._frozen_before_setup).difference(state["frozen_before_setup"])
        for name, parameter in trainer.lightning_module.named_parameters():
            if name not in kept_names:
                parameter.requires_grad_(name not in frozen_names)
        for name, layer in _get_norm_layers(trainer.lightning_module).items():
            if name not in kept_names:
                layer.track_running_stats = name not in frozen_names


def _has_finetuning_callback(trainer: "pl.Trainer") -> bool:
    return any(isinstance(callback, BaseFinetuning) for callback in trainer.callbacks)


def _get_frozen_names(module: nn.Module) -> list[str]:
    """Returns the names of the parameters that get no gradient, and of the norm layers that track no statistics."""
    parameter_names = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    return parameter_names + [name for name, layer in _get_norm_layers(module).items() if not layer.track_running_stats]


def _get_norm_layers(module: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}
