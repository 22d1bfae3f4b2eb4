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
"""Keeps a dead or suspect model out of the checkpoints that Lightning saves by itself."""

import os
from typing import Any, Optional

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.health_check import _ModelHealthCheck
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.utilities.checkpoint_lookup import _is_restore_pending
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.shutdown import _barrier_after_save, _is_rank_local_save

_SUSPECT_FILE = "model.suspect"


def _should_skip_save(trainer: "pl.Trainer", callback: "pl.callbacks.ModelCheckpoint", previous_path: str) -> bool:
    """Returns whether ``callback`` must not save or remove a checkpoint. Every rank must call this.

    A suspect model that would replace a file is saved as ``model.suspect`` instead.

    Args:
        trainer: The trainer to save.
        callback: The callback that is about to save.
        previous_path: Its best or its last checkpoint, whichever it is about to save. Empty if there is none.

    Raises:
        InvalidLossError: If the model is dead and the user has set ``invalid_loss_strategy``, unless the run is ending.

    """
    if (health := _get_health_check(trainer)) is None:
        return False
    if trainer.interrupted:
        if health.is_dead or health.should_protect_checkpoints:
            return True
        return health.is_checkpoint_dead() if _is_rank_local_save(trainer) else bool(health.find_dead_tensors())
    guard: Any = trainer._invalid_loss_connector.latest_guard
    if guard.check_model():
        guard.raise_error()
        return True
    if health.should_protect_checkpoints and (previous_path or not callback._enable_version_counter):
        _save_suspect_model(trainer, health, callback.dirpath or "", callback.save_weights_only)
        return True
    return False


def _save_emergency_checkpoint(
    trainer: "pl.Trainer",
    path: _PATH,
    callback: Optional["pl.callbacks.ModelCheckpoint"] = None,
    is_new_file: bool = False,
) -> bool:
    """Saves a checkpoint after an exception or a signal, when the other ranks may be at any point of the run.

    Args:
        trainer: The trainer to save.
        path: The path of the checkpoint.
        callback: The callback that keeps track of the file, if one does.
        is_new_file: Whether the file replaces none, so that a suspect model may be saved to it.

    Returns:
        Whether this rank has saved to ``path``.

    """
    if _is_restore_pending(trainer):
        return False
    weights_only = callback is not None and callback.save_weights_only
    if (health := _get_health_check(trainer)) is not None:
        if health.context.is_sharded and not health.is_dead:
            # The save starts with this too. If the check's gather came first, it could pair up with the gather of a
            # rank that still trains, and gloo would abort this process before it has shown its exception.
            trainer.strategy.broadcast(path)
        if health.is_dead or health.is_checkpoint_dead():
            rank_zero_warn(
                f"The model is dead: it has non-finite weights or buffers. It is not saved as {path}."
                " Resume from an earlier checkpoint."
            )
            # Only this rank has detected it, so the others make the collectives of a save.
            if not (health.is_dead or health.context.is_sharded):
                checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only)
                if not weights_only:
                    trainer.fit_loop._resume.add_to(checkpoint)
                _barrier_after_save(trainer)
            return False
        if health.should_protect_checkpoints and not is_new_file:
            _save_suspect_model(trainer, health, os.path.dirname(path), weights_only)
            return False
    if callback is None:
        trainer.save_checkpoint(path)
    else:
        callback._save_checkpoint(trainer, str(path))
    return True


def _record_checkpoint_save(trainer: "pl.Trainer", path: _PATH) -> None:
    """Records the health of the checkpoint at ``path``, so that an error message recommends only a healthy one.

    This follows every save, because the user's own can overwrite such a checkpoint.

    """
    if (health := _get_health_check(trainer)) is not None:
        health.record_save(path, health.is_checkpoint_dead())


def _should_keep_exception_checkpoint(trainer: "pl.Trainer") -> bool:
    """Returns whether the file of an ``OnExceptionCheckpoint`` is still needed after a call that has not raised.

    It is if the call was no ``fit``, or if the file may be better than the model that the ``fit`` ended with.

    """
    return trainer.state.fn != "fit" or trainer._invalid_loss_connector.history.has_ended_unhealthy is True


def _save_suspect_model(trainer: "pl.Trainer", health: _ModelHealthCheck, directory: _PATH, weights_only: bool) -> None:
    """Saves the model as ``model.suspect`` in ``directory``, where it replaces no regular checkpoint."""
    path = os.path.join(directory, _SUSPECT_FILE)
    if health.register_suspect_path(path):
        trainer.save_checkpoint(path, weights_only)


def _get_health_check(trainer: "pl.Trainer") -> _ModelHealthCheck | None:
    """Returns the health check of the latest guarded ``fit``, or ``None`` if it has none or its ranks are gone."""
    guard = getattr(getattr(trainer, "_invalid_loss_connector", None), "latest_guard", None)
    return guard.health if isinstance(guard, _InvalidLossGuard) and guard.ranks.is_connected else None
