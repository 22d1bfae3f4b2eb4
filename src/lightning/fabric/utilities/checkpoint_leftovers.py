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
"""Writes a checkpoint file, and removes the temporary files of interrupted saves that hold no needed checkpoint."""

import glob
import logging
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

import torch
from fsspec.core import url_to_fs

from lightning.fabric.utilities.atomic_write import (
    _ContentWriter,
    _get_destination_name,
    _resolve_local_path,
    _write_atomically,
)
from lightning.fabric.utilities.checkpoint_inspection import (
    _get_modification_time,
    _IncompleteCheckpointError,
    _inspect_checkpoint,
    _list_names,
)
from lightning.fabric.utilities.types import _PATH

log = logging.getLogger(__name__)

# A younger temporary file for another destination may belong to a job that is still writing it.
_LEFTOVER_MIN_AGE_SECONDS = 3600


def _save_checkpoint_file(checkpoint: dict[str, Any], path: _PATH) -> None:
    """Saves ``checkpoint`` with ``torch.save``, through :func:`_write_checkpoint_file`."""

    def write_content(file: BinaryIO) -> None:
        outer_error = sys.exc_info()[1]
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            # After a failed write, older versions of torch raise an internal error when they close the archive.
            write_error = error.__context__
            if write_error is not outer_error and isinstance(write_error, (OSError, KeyboardInterrupt, SystemExit)):
                raise write_error from None
            raise

    _write_checkpoint_file(path, write_content)


def _write_checkpoint_file(path: _PATH, write_content: _ContentWriter) -> None:
    """Writes a checkpoint atomically, and removes what interrupted saves have left in its directory."""
    destination = _resolve_local_path(path) or str(path)
    has_backup = _remove_leftovers(destination)
    _write_atomically(path, write_content)
    if has_backup:
        _remove_leftovers(destination)


def _is_backup(temporary_path: str) -> bool:
    """Whether ``temporary_path`` is a complete checkpoint whose destination is incomplete.

    A save that cannot use one rename leaves such a copy if it is interrupted while it replaces the destination.

    """
    directory, name = os.path.split(temporary_path)
    destination_name = _get_destination_name(name)
    if not destination_name:
        return False
    filesystem, _ = url_to_fs(temporary_path)
    if destination_name not in _list_names(directory) and not filesystem.isdir(temporary_path):
        return False  # nothing was being overwritten, so the file may not have been synced
    return _is_complete(temporary_path) and not _is_complete(os.path.join(directory, destination_name))


def _remove_leftovers(destination: str) -> bool:
    """Removes the temporary files for ``destination``, and the old ones for other paths in its directory.

    Backups are kept. Errors are only logged, because they must not prevent a save.

    Returns:
        Whether a backup of ``destination`` was kept.

    """
    directory, destination_name = os.path.split(destination)
    has_backup = False
    try:
        for name in _list_names(directory):
            if (intended_name := _get_destination_name(name)) is None:
                continue
            path = os.path.join(directory, name)
            if intended_name != destination_name and not _is_old(path):
                continue
            if _is_backup(path):
                has_backup |= intended_name == destination_name
            else:
                _remove_path(path)
    except Exception as error:
        log.debug(f"The temporary files in {directory} could not be removed: {error!r}")
    return has_backup


def _remove_path(path: str) -> None:
    """Removes a local or remote file or directory, if it exists. Follows no link, and expands no pattern."""
    filesystem, name = url_to_fs(path)
    if _resolve_local_path(path) is not None:
        if os.path.isdir(name) and not os.path.islink(name):
            shutil.rmtree(name)
        else:
            Path(name).unlink(missing_ok=True)
        return
    for file_name in filesystem.find(name):
        filesystem.rm_file(file_name)
    if filesystem.isdir(name):  # an object store has no empty directories
        filesystem.rm(glob.escape(name), recursive=True)


def _is_complete(path: str) -> bool:
    try:
        _inspect_checkpoint(path, allow_unknown_format=False)
    except _IncompleteCheckpointError:
        return False
    return True


def _is_old(path: str) -> bool:
    modification_time = _get_modification_time(path)
    return 0 < modification_time < time.time() - _LEFTOVER_MIN_AGE_SECONDS
