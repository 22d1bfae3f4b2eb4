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
"""Stages the checkpoints of FSDP, model parallelism and DeepSpeed, which write local paths in place.

The strategy saves to a temporary path, and the result then replaces the destination. A directory's marker file is
removed first and written last, and a complete copy exists meanwhile. So no directory with a marker mixes two steps.

"""

import inspect
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import torch
from fsspec.core import url_to_fs

from lightning.fabric.utilities.atomic_write import (
    _READ_ONLY_ERRNOS,
    _commit_local_file,
    _copy_permissions,
    _create_directory,
    _create_temporary_path,
    _rename_if_supported,
    _resolve_local_path,
    _sync_path,
    _warn_about_overwrite,
)
from lightning.fabric.utilities.checkpoint_inspection import (
    _DEEPSPEED_DIRECTORY_NAME,
    _DEEPSPEED_SHARD_SUFFIX,
    _DISTRIBUTED_MARKER_NAME,
    _MARKER_NAMES,
    _SHARD_EXTENSION,
    _SHARD_INDEX_NAME,
    _list_names,
)
from lightning.fabric.utilities.checkpoint_leftovers import _remove_leftovers, _remove_path, _write_checkpoint_file
from lightning.fabric.utilities.storage_errors import (
    _call_with_retries,
    _CheckpointStorageError,
    _Method,
    _Result,
    _save_with_retries,
)
from lightning.fabric.utilities.types import _PATH

_Strategy = TypeVar("_Strategy")


@dataclass(frozen=True)
class _StagingArea:
    """Where the strategy writes or reads a checkpoint. Rank 0 creates it, and all ranks use the same paths.

    Attributes:
        path: The local path that the strategy is given.
        probe_path: An empty file. A node that does not see it does not share this directory with rank 0.
        local_path: The resolved path of the checkpoint, or ``None`` if it is remote.
        private_directory: The directory in ``TMPDIR`` that holds both paths, unless they are beside ``local_path``.

    """

    path: str
    probe_path: str
    local_path: str | None
    private_directory: str | None = None

    def is_managed_by(self, strategy: Any) -> bool:
        """Whether this rank moves the staged files. That is one rank for each file system that holds some."""
        return strategy.is_global_zero or (strategy.local_rank == 0 and not os.path.exists(self.probe_path))

    def remove(self) -> None:
        for path in filter(None, (self.path, self.probe_path, self.private_directory)):
            with suppress(OSError):
                _remove_path(path)


def _stage_checkpoints(strategy_class: type[_Strategy]) -> type[_Strategy]:
    """Decorates a sharded strategy of Fabric or the ``Trainer``, so that its saves and loads are staged."""
    members = vars(strategy_class)
    is_trainer_strategy = "filepath" in inspect.signature(members["save_checkpoint"]).parameters
    stage_save = _stage_trainer_save if is_trainer_strategy else _stage_save
    strategy_class.save_checkpoint = stage_save(members["save_checkpoint"])
    strategy_class.load_checkpoint = _stage_load(members["load_checkpoint"])
    return strategy_class


def _stage_save(save_checkpoint: _Method) -> _Method:
    """Decorates a sharded strategy's ``save_checkpoint``, so that it replaces a local or remote path safely."""

    @wraps(save_checkpoint)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        path, save = _bind_path_argument(save_checkpoint, self, *args, **kwargs)
        if _has_background_writer(self):
            save(path)
            return
        path = str(self.broadcast(path)).rstrip("/")
        if not _saves_single_file(self):
            _save_directory(self, path, save)
        elif os.path.isdir(path) and not _is_sharded_directory(path):
            save(path)  # raises `IsADirectoryError`
        else:
            description = f"Writing the checkpoint {path}"
            _call_with_retries(partial(_save_file, self, path, save), description, _is_raised_on_all_ranks)

    return wrapper  # type: ignore[return-value]


def _stage_trainer_save(save_checkpoint: _Method) -> _Method:
    """Like :func:`_stage_save`, for a strategy of the ``Trainer`` that leaves a single file to its ``CheckpointIO``."""
    save_staged = _stage_save(save_checkpoint)

    @wraps(save_checkpoint)
    def wrapper(self: Any, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None) -> None:
        if storage_options is not None:
            save_checkpoint(self, checkpoint, filepath, storage_options)  # raises `TypeError`
        elif not _saves_single_file(self):
            save_staged(self, checkpoint, filepath)
        elif not _is_url(filepath):
            if self.is_global_zero:
                _move_directory_aside(str(filepath))
            save_checkpoint(self, checkpoint, filepath)
        elif self.is_global_zero:  # the strategy would turn the URL into a local `Path`
            _save_with_retries(self.checkpoint_io, checkpoint, filepath, storage_options=None)

    return wrapper  # type: ignore[return-value]


def _stage_load(load_checkpoint: _Method) -> _Method:
    """Decorates a sharded strategy's ``load_checkpoint``, so that each node downloads a remote checkpoint first."""

    @wraps(load_checkpoint)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        path, load = _bind_path_argument(load_checkpoint, self, *args, **kwargs)
        is_plain_path = not _is_url(path) and not str(path).startswith("~")
        uses_checkpoint_io = getattr(self, "load_full_weights", False) and self.zero_stage_3  # DeepSpeed's options
        if is_plain_path or uses_checkpoint_io:
            return load(path)
        path = str(self.broadcast(path))
        if (local_path := _resolve_local_path(path)) is not None and os.path.exists(local_path):
            return load(local_path)
        if _run_on_rank_zero(self, partial(_is_only_at_legacy_path, path)):
            return load(path)
        staging_area = _run_on_rank_zero(self, _create_private_staging_area)
        is_manager = staging_area.is_managed_by(self)
        try:
            _run_on_ranks(self, is_manager, partial(_download, path, staging_area.path))
            result = load(staging_area.path)
            self.barrier()
            return result
        finally:
            if is_manager:
                staging_area.remove()

    return wrapper  # type: ignore[return-value]


def _is_url(path: _PATH) -> bool:
    return "://" in str(path)


def _saves_single_file(strategy: Any) -> bool:
    is_full_fsdp = getattr(strategy, "_state_dict_type", "sharded") != "sharded"
    return is_full_fsdp or not getattr(strategy, "_save_distributed_checkpoint", True)


def _move_directory_aside(path: str) -> None:
    """Renames a local sharded checkpoint that a single file is about to replace, so that it serves as a backup."""
    if _is_sharded_directory(path):
        local_path = os.path.realpath(path)
        if not _rename_if_supported(local_path, _create_temporary_path(local_path)):
            shutil.rmtree(local_path)


def _bind_path_argument(method: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[_PATH, Callable[[_PATH], Any]]:
    """Returns the path among the arguments, and a function that calls ``method`` with another path in its place."""
    bound = inspect.signature(method).bind(*args, **kwargs)
    parameter_name = next(name for name in bound.arguments if name.endswith("path"))

    def call_with_path(path: _PATH) -> Any:
        bound.arguments[parameter_name] = path
        return method(*bound.args, **bound.kwargs)

    return bound.arguments[parameter_name], call_with_path


def _has_background_writer(strategy: Any) -> bool:
    """Whether DeepSpeed is configured to go on writing after ``save_checkpoint`` has returned."""
    config = getattr(strategy, "config", None) or {}
    writer_config = config.get("checkpoint", {}).get("writer") or {}
    return bool(config.get("nebula", {}).get("enabled") or config.get("datastates") or writer_config.get("decoupled"))


def _is_sharded_directory(path: str) -> bool:
    return os.path.isfile(os.path.join(path, _DISTRIBUTED_MARKER_NAME))


def _is_raised_on_all_ranks(error: Exception) -> bool:
    return isinstance(error, _CheckpointStorageError)


def _run_on_ranks(strategy: Any, should_run: bool, operation: Callable[[], _Result]) -> _Result | None:
    """Runs ``operation`` on the ranks where ``should_run`` is true. This is a collective.

    Returns:
        The result of rank 0.

    Raises:
        _CheckpointStorageError: On all ranks, if ``operation`` has failed on any.

    """
    result = None
    error = None
    try:
        result = operation() if should_run else None
    except Exception as operation_error:
        error = operation_error
    return _exchange_results(strategy, result, error)


def _run_on_rank_zero(strategy: Any, operation: Callable[[], _Result]) -> _Result:
    return _run_on_ranks(strategy, strategy.is_global_zero, operation)  # type: ignore[return-value]


def _exchange_results(strategy: Any, result: _Result, error: Exception | None) -> _Result:
    message = None if error is None else f"{type(error).__name__}: {error}"
    reports: list[Any] = [(result, message)]
    if torch.distributed.is_initialized():
        reports *= torch.distributed.get_world_size()
        torch.distributed.all_gather_object(reports, (result, message))
    for rank, (_, rank_message) in enumerate(reports):
        if rank_message is not None:
            raise _CheckpointStorageError(f"Checkpoint I/O has failed on rank {rank}: {rank_message}") from error
    return reports[0][0]


def _create_staging_area(destination: str) -> _StagingArea:
    """Returns an area beside a local ``destination``, or in ``TMPDIR`` if its directory is remote or read-only."""
    local_path = _resolve_local_path(destination)
    if local_path is None:
        return _create_private_staging_area()
    os.makedirs(os.path.dirname(local_path), exist_ok=True)
    _remove_leftovers(local_path)
    staging_area = _StagingArea(_create_temporary_path(local_path), _create_temporary_path(local_path), local_path)
    try:
        Path(staging_area.probe_path).write_bytes(b"")
    except OSError as error:
        if error.errno not in _READ_ONLY_ERRNOS or not os.access(local_path, os.W_OK):
            raise
        _warn_about_overwrite(local_path, has_predecessor=True)
        return _create_private_staging_area(local_path)
    return staging_area


def _create_private_staging_area(local_path: str | None = None) -> _StagingArea:
    directory = tempfile.mkdtemp(prefix="lightning-checkpoint-")
    probe_path = os.path.join(directory, "probe")
    Path(probe_path).write_bytes(b"")
    return _StagingArea(os.path.join(directory, "staged.ckpt"), probe_path, local_path, directory)


def _save_to_staging_area(strategy: Any, destination: str, save: Callable[[str], None]) -> tuple[_StagingArea, bool]:
    """Runs the strategy's own save on all ranks. Returns the area, and whether this rank manages it."""
    staging_area = _run_on_rank_zero(strategy, partial(_create_staging_area, destination))
    is_manager = staging_area.is_managed_by(strategy)
    try:
        error = None
        try:
            save(staging_area.path)
        except Exception as save_error:
            # Only rank 0's final `torch.save` is known to come after the save's own collectives. To exchange any other
            # error would pair the exchange with one of those.
            index_path = os.path.join(staging_area.path, _SHARD_INDEX_NAME)
            if not (strategy.is_global_zero and any(map(os.path.isfile, (staging_area.path, index_path)))):
                raise
            error = save_error
        _exchange_results(strategy, None, error)
    except BaseException:
        if is_manager:
            staging_area.remove()
        raise
    return staging_area, is_manager


def _save_file(strategy: Any, destination: str, save: Callable[[str], None]) -> None:
    staging_area, _ = _save_to_staging_area(strategy, destination, save)
    _run_on_rank_zero(strategy, partial(_publish_file, staging_area, destination))


def _publish_file(staging_area: _StagingArea, destination: str) -> None:
    if staging_area.local_path is None:
        try:
            _create_directory(os.path.dirname(destination))
            _write_checkpoint_file(destination, lambda file: file.write(Path(staging_area.path).read_bytes()))
        finally:
            staging_area.remove()
        return
    _sync_path(staging_area.path)
    _move_directory_aside(staging_area.local_path)
    _copy_permissions(staging_area.local_path, staging_area.path)
    _commit_local_file(staging_area.path, staging_area.local_path)
    staging_area.remove()
    _remove_leftovers(staging_area.local_path)


def _save_directory(strategy: Any, destination: str, save: Callable[[str], None]) -> None:
    staging_area, is_manager = _save_to_staging_area(strategy, destination, save)
    if staging_area.local_path is not None:
        has_files = strategy.is_global_zero or (is_manager and os.path.isdir(staging_area.path))
        _run_on_ranks(strategy, has_files, partial(_publish_local_directory, staging_area, staging_area.local_path))
        return
    try:
        if _run_on_rank_zero(strategy, partial(_needs_remote_backup, destination)):
            backup_path = strategy.broadcast(_create_temporary_path(destination))
            _upload_directory(strategy, is_manager, staging_area.path, backup_path)
        _upload_directory(strategy, is_manager, staging_area.path, destination)
    finally:
        if is_manager:
            staging_area.remove()
    _run_on_rank_zero(strategy, partial(_remove_leftovers, destination))


def _publish_local_directory(staging_area: _StagingArea, destination: str) -> None:
    """Moves the staged files to ``destination``. After a failure they are kept, because they may be the only copy."""
    source = staging_area.path
    shard_names, marker_names = _list_staged_files(source)
    if not marker_names and not set(_list_names(destination)).isdisjoint(_MARKER_NAMES):
        raise FileNotFoundError(f"{destination} is not replaced, because the new checkpoint in {source} is incomplete.")
    for name in [*shard_names, *marker_names]:
        _sync_path(os.path.join(source, name))
    _sync_directories(source)
    if os.path.isfile(destination):
        os.remove(destination)
    # An existing directory is not replaced as a whole: it may be a mount point, or hold other files of the user.
    if os.path.exists(destination) or not _rename_if_supported(source, destination):
        _remove_checkpoint_files(destination)
        for names in (shard_names, marker_names):
            for name in names:
                _link_or_copy(os.path.join(source, name), os.path.join(destination, name))
            _sync_directories(destination)
    staging_area.remove()
    _remove_leftovers(destination)


def _list_staged_files(directory: str) -> tuple[list[str], list[str]]:
    """Returns the relative paths of the files other than markers, and those of the markers."""
    names = [path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file()]
    return [name for name in names if name not in _MARKER_NAMES], [name for name in names if name in _MARKER_NAMES]


def _sync_directories(root_directory: str) -> None:
    for directory in (root_directory, os.path.join(root_directory, _DEEPSPEED_DIRECTORY_NAME)):
        if os.path.isdir(directory):
            _sync_path(directory)


def _link_or_copy(source: str, destination: str) -> None:
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    _remove_path(destination)
    try:
        os.link(source, destination)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, destination)
        _sync_path(destination)


def _remove_checkpoint_files(directory: str) -> None:
    """Removes the marker, and then the shards, from a local or remote directory. Other files are kept."""
    names = _list_names(directory)
    for name in names:
        if name in _MARKER_NAMES:
            _remove_path(os.path.join(directory, name))
    if names and _resolve_local_path(directory) is not None:
        _sync_path(directory)
    for name in names:
        if name == _SHARD_INDEX_NAME or name.endswith(_SHARD_EXTENSION):
            _remove_path(os.path.join(directory, name))
    deepspeed_directory = os.path.join(directory, _DEEPSPEED_DIRECTORY_NAME)
    for name in _list_names(deepspeed_directory):
        if name.endswith(_DEEPSPEED_SHARD_SUFFIX):
            _remove_path(os.path.join(deepspeed_directory, name))


def _needs_remote_backup(destination: str) -> bool:
    _remove_leftovers(destination)
    return bool(_list_names(destination)) or url_to_fs(destination)[0].isfile(destination)


def _upload_directory(strategy: Any, is_manager: bool, source: str, destination: str) -> None:
    """Replaces the checkpoint at ``destination`` with the files that the nodes have staged. This is a collective."""
    shard_names, marker_names = _list_staged_files(source) if is_manager else ([], [])
    _run_on_rank_zero(strategy, partial(_clear_remote_destination, destination))
    _run_on_ranks(strategy, is_manager, partial(_upload_files, source, shard_names, destination))
    _run_on_rank_zero(strategy, partial(_upload_files, source, marker_names, destination))


def _clear_remote_destination(destination: str) -> None:
    filesystem, name = url_to_fs(destination)
    if filesystem.isfile(name):
        filesystem.rm_file(name)
    _remove_checkpoint_files(destination)


def _upload_files(source: str, names: list[str], destination: str) -> None:
    filesystem, destination_name = url_to_fs(destination)
    for name in names:
        _create_directory(os.path.dirname(f"{destination}/{name}"))
        upload = partial(filesystem.put_file, os.path.join(source, name), f"{destination_name}/{name}")
        _call_with_retries(upload, f"Uploading {destination}/{name}")


def _is_only_at_legacy_path(path: str) -> bool:
    """Whether ``path`` exists only as upstream wrote it, which turns "s3://bucket" into the local "s3:/bucket"."""
    return Path(path).exists() and not url_to_fs(path)[0].exists(path)


def _download(source: str, destination: str) -> None:
    filesystem, source_name = url_to_fs(source)
    filesystem.invalidate_cache()
    if not (file_names := filesystem.find(source_name)):
        raise FileNotFoundError(f"Checkpoint not found: {source}")
    for file_name in file_names:
        local_path = os.path.normpath(os.path.join(destination, os.path.relpath(file_name, source_name)))
        os.makedirs(os.path.dirname(local_path), exist_ok=True)
        _call_with_retries(partial(filesystem.get_file, file_name, local_path), f"Downloading {file_name}")
