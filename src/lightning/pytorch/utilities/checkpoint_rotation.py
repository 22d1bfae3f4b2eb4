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
"""Removes checkpoints and updates the link to the last one, only after their successor has been written."""

import os
import posixpath
from collections.abc import Callable
from functools import partial
from typing import Any

from fsspec.core import url_to_fs

import lightning.pytorch as pl
from lightning.fabric.utilities.atomic_write import _create_temporary_path, _rename_if_supported
from lightning.fabric.utilities.checkpoint_leftovers import _remove_leftovers, _remove_path
from lightning.fabric.utilities.storage_errors import _mark_as_write_error
from lightning.fabric.utilities.types import _PATH


def _run_after_pending_writes(checkpoint_io: Any, operation: Callable[[], None]) -> None:
    """Queues ``operation`` behind the writes of an ``AsyncCheckpointIO``, or runs it now if there is no queue.

    A queued operation is dropped if an earlier one has failed. Its own error is raised by the next save or teardown.

    """
    plugin = _find_active_async_plugin(checkpoint_io)
    if plugin is None:
        operation()
        return

    def run_unless_failed() -> None:
        if plugin._error is not None:
            return
        try:
            operation()
        except Exception as error:
            _mark_as_write_error(error)
            plugin._error = error

    plugin._executor.submit(run_unless_failed)


def _remove_after_pending_writes(self: "pl.plugins.AsyncCheckpointIO", *args: Any, **kwargs: Any) -> None:
    """Removes a checkpoint once the pending writes have succeeded. If one of them fails, the checkpoint is kept."""
    assert self.checkpoint_io is not None
    _run_after_pending_writes(self, partial(self.checkpoint_io.remove_checkpoint, *args, **kwargs))


def _is_last_checkpoint_due(callback: "pl.callbacks.ModelCheckpoint", trainer: "pl.Trainer") -> bool:
    """Whether ``save_last=True`` saves at the end of this epoch or validation although no top-k file was written."""
    if not callback.save_last or (callback.save_last == "link" and callback.save_top_k != 0):
        return False
    if callback._defer_save_until_validation:  # a save by steps or time has been waiting for the monitored value
        return True
    return callback._every_n_epochs >= 1 and (trainer.current_epoch + 1) % callback._every_n_epochs == 0


def _save_final_state(callback: "pl.callbacks.ModelCheckpoint", trainer: "pl.Trainer") -> None:
    """Saves the last checkpoint when training ends, for a callback that keeps no top-k file and counts epochs.

    ``ModelCheckpoint.on_train_end`` does that only if nothing was saved before. The final state can differ from that of
    the last epoch that was due, for example by a weight average.

    """
    counts_epochs = callback._every_n_epochs >= 1
    if callback.save_top_k == 0 and counts_epochs and callback._last_checkpoint_saved:
        callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))


def _should_remove_remote_checkpoint(path: str, dirpath: _PATH | None, resume_path: _PATH | None) -> bool:
    """Whether the URL ``path`` is inside ``dirpath``, and is not the checkpoint that the run has resumed from."""
    protocol, name = _normalize_url(path)
    if resume_path is not None and _normalize_url(resume_path) == (protocol, name):
        return False
    directory_protocol, directory_name = _normalize_url(dirpath or "")
    return protocol == directory_protocol and name.startswith(f"{directory_name.rstrip('/')}/")


def _replace_link(trainer: "pl.Trainer", target_path: str, link_path: str) -> bool:
    """Points ``link_path`` to ``target_path`` with one rename, once the pending writes have succeeded.

    Returns:
        ``False`` if the file system has no symbolic links. The pending writes are complete then, so that the caller can
        copy the target.

    """
    if os.path.abspath(target_path) == os.path.abspath(link_path):
        return True
    checkpoint_io = trainer.strategy._checkpoint_io
    probe_path = _create_temporary_path(link_path)
    try:
        os.symlink(target_path, probe_path)
    except OSError:
        if (plugin := _find_active_async_plugin(checkpoint_io)) is not None:
            plugin.teardown()
        return False
    _remove_path(probe_path)
    _run_after_pending_writes(checkpoint_io, partial(_write_link, target_path, link_path))
    return True


def _advance_last_link(callback: "pl.callbacks.ModelCheckpoint", trainer: "pl.Trainer") -> None:
    """Points the link of ``save_last="link"`` to the newest file, before its current target is removed."""
    has_link = callback.save_last == "link" and trainer.is_global_zero and os.path.islink(callback.last_model_path)
    if has_link and callback._last_checkpoint_saved:
        _replace_link(trainer, callback._last_checkpoint_saved, callback.last_model_path)


def _remove_last_link(callback: "pl.callbacks.ModelCheckpoint", trainer: "pl.Trainer") -> None:
    """Removes a link that ``save_last="link"`` has made, because a write through it would replace a top-k file.

    Such a link is relative, and points to a checkpoint in ``dirpath``. Any other link is the user's, and is kept.

    """
    link_path = callback.last_model_path
    if not trainer.is_global_zero or not os.path.islink(link_path):
        return
    target_path = os.readlink(link_path)
    is_in_dirpath = not os.path.isabs(target_path) and not target_path.startswith(os.pardir)
    if is_in_dirpath and target_path.endswith(callback.FILE_EXTENSION):
        _run_after_pending_writes(trainer.strategy._checkpoint_io, partial(_remove_link, link_path))


def _find_active_async_plugin(checkpoint_io: Any) -> Any:
    """Returns the ``AsyncCheckpointIO`` that is or is wrapped by ``checkpoint_io``, if it has started its thread."""
    while isinstance(checkpoint_io, pl.plugins.io.wrapper._WrappingCheckpointIO):
        if isinstance(checkpoint_io, pl.plugins.AsyncCheckpointIO) and checkpoint_io._executor is not None:
            return checkpoint_io
        checkpoint_io = checkpoint_io.checkpoint_io
    return None


def _normalize_url(url: _PATH) -> tuple[Any, str]:
    filesystem, name = url_to_fs(str(url))
    return filesystem.protocol, posixpath.normpath(name)


def _write_link(target_path: str, link_path: str) -> None:
    relative_target = os.path.relpath(target_path, os.path.dirname(link_path))
    temporary_path = _create_temporary_path(link_path)
    if os.path.isdir(link_path) and not os.path.islink(link_path):
        _remove_path(link_path)
    os.symlink(relative_target, temporary_path)
    if not _rename_if_supported(temporary_path, link_path):
        _remove_path(temporary_path)
        _remove_path(link_path)
        os.symlink(relative_target, link_path)
    _remove_leftovers(link_path)


def _remove_link(path: str) -> None:
    if os.path.islink(path):
        os.remove(path)
