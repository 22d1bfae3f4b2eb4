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
"""Checks whether a checkpoint is complete, without loading its tensors or running any code that it names."""

import io
import os
import pickle
import zipfile
from dataclasses import dataclass
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

_ZIP_SIGNATURE = b"PK\x03\x04"
# The magic number at the start of a file of `torch.save(_use_new_zipfile_serialization=False)`.
_LEGACY_MAGIC_NUMBER = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_HEADER_SIZE = 32

_SHARD_INDEX_NAME = ".metadata"
_SHARD_EXTENSION = ".distcp"
_DEEPSPEED_DIRECTORY_NAME = "checkpoint"
_DEEPSPEED_SHARD_SUFFIX = "_states.pt"
_DISTRIBUTED_MARKER_NAME = "meta.pt"
_DEEPSPEED_MARKER_NAME = "latest"
# A directory's marker is written after its other files, and removed before them.
_MARKER_NAMES = (_DISTRIBUTED_MARKER_NAME, _DEEPSPEED_MARKER_NAME)


class _IncompleteCheckpointError(Exception):
    """The storage answered, and what it holds is truncated, damaged or missing a part."""


@dataclass(frozen=True)
class _CheckpointSummary:
    """What is known of a complete checkpoint.

    Attributes:
        global_step: The saved step, or ``None`` if the format is unknown.
        is_weights_only: Whether the ``Trainer`` saved it without the state that ``fit`` needs.

    """

    global_step: int | None = None
    is_weights_only: bool = False


class _InertObject:
    """Replaces every class and function that a pickle names, and keeps the state that it is given."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore_call(self, *args: Any) -> None:
        pass

    __call__ = __setitem__ = append = extend = _ignore_call


class _InertUnpickler(pickle.Unpickler):
    """Reads the built-in containers, numbers and strings of a pickle, and imports nothing."""

    def find_class(self, module: str, name: str) -> type:
        return _InertObject

    def persistent_load(self, persistent_id: Any) -> None:
        return None


def _inspect_checkpoint(path: str, allow_unknown_format: bool) -> _CheckpointSummary:
    """Checks the structure of the file or sharded directory at ``path``.

    Args:
        path: A local path or an fsspec URL.
        allow_unknown_format: Whether what neither ``torch.save`` nor a built-in strategy wrote counts as complete.

    Raises:
        _IncompleteCheckpointError: If the checkpoint is incomplete, or does not exist.
        OSError: If the storage cannot be read. The file systems of fsspec can raise other types.

    """
    filesystem, name = url_to_fs(path)
    try:
        if filesystem.info(name)["type"] == "directory":
            return _inspect_directory(filesystem, name, allow_unknown_format)
        return _inspect_file(filesystem, name, allow_unknown_format)
    except FileNotFoundError as error:
        raise _IncompleteCheckpointError(f"a file is missing: {error}") from error


def _list_names(directory: str) -> list[str]:
    """Returns the names in a local or remote directory, bypassing fsspec's cache. A missing directory is empty.

    Unlike ``exists`` and ``find`` of fsspec, this raises if the storage cannot be reached.

    """
    filesystem, name = url_to_fs(directory)
    filesystem.invalidate_cache(name)
    try:
        paths = filesystem.ls(name, detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(os.path.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != name)


def _get_modification_time(path: str) -> float:
    """Returns when a file or a directory's marker was written, as a POSIX timestamp, or 0 if that is unknown."""
    filesystem, name = url_to_fs(path)
    names = [name]
    if filesystem.isdir(name):
        names = [f"{name}/{marker_name}" for marker_name in _MARKER_NAMES] + names
    for candidate_name in names:
        try:
            return filesystem.modified(candidate_name).timestamp()
        except (FileNotFoundError, IsADirectoryError, KeyError, NotImplementedError):
            continue  # an object store has no time for a directory, and some file systems have none at all
    return 0.0


def _inspect_file(filesystem: AbstractFileSystem, name: str, allow_unknown_format: bool) -> _CheckpointSummary:
    base_name = os.path.basename(name)
    with filesystem.open(name, "rb") as file:
        header = file.read(_HEADER_SIZE)
        if header.startswith(_ZIP_SIGNATURE):
            return _inspect_archive(file, base_name)
    if _ZIP_SIGNATURE.startswith(header):
        raise _IncompleteCheckpointError(f"{base_name} has only {len(header)} bytes")
    if not allow_unknown_format and _LEGACY_MAGIC_NUMBER not in header:
        raise _IncompleteCheckpointError(f"{base_name} does not start like a file of `torch.save`")
    return _CheckpointSummary()


def _inspect_archive(file: IO[bytes], base_name: str) -> _CheckpointSummary:
    """Reads the index at the end of the archive, and the pickle that holds everything but the tensors' data."""
    try:
        with zipfile.ZipFile(file) as archive:
            entry = next((entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")), None)
            if entry is None or entry.CRC == 0:  # another format, or `torch.serialization.set_crc32_options(False)`
                return _CheckpointSummary()
            content = archive.read(entry)
    except (zipfile.BadZipFile, EOFError) as error:
        if isinstance(error.__context__, OSError):  # `zipfile` reports a failed read as a damaged archive
            raise error.__context__ from None
        raise _IncompleteCheckpointError(f"{base_name} is truncated or damaged: {error}") from error
    checkpoint = _unpickle_structure(content)
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("global_step"), int):
        return _CheckpointSummary()
    has_training_state = "optimizer_states" in checkpoint or "lr_schedulers" in checkpoint
    return _CheckpointSummary(checkpoint["global_step"], is_weights_only=not has_training_state)


def _unpickle_structure(content: bytes) -> Any:
    """Returns the pickled value with inert objects in it, or ``None`` if it cannot be built from those."""
    try:
        return _InertUnpickler(io.BytesIO(content)).load()
    except Exception:
        return None


def _inspect_directory(filesystem: AbstractFileSystem, name: str, allow_unknown_format: bool) -> _CheckpointSummary:
    sizes = _get_file_sizes(filesystem, name)
    if _DISTRIBUTED_MARKER_NAME in sizes and (_SHARD_INDEX_NAME in sizes or not allow_unknown_format):
        _check_shard_sizes(filesystem.cat_file(f"{name}/{_SHARD_INDEX_NAME}"), sizes)
        return _inspect_file(filesystem, f"{name}/{_DISTRIBUTED_MARKER_NAME}", allow_unknown_format)
    if _DEEPSPEED_DIRECTORY_NAME in sizes and sizes.get(_DEEPSPEED_MARKER_NAME):
        return _inspect_deepspeed_shards(filesystem, f"{name}/{_DEEPSPEED_DIRECTORY_NAME}")
    if allow_unknown_format and sizes:
        return _CheckpointSummary()
    raise _IncompleteCheckpointError(f"the directory has none of the files {_MARKER_NAMES}, which are written last")


def _get_file_sizes(filesystem: AbstractFileSystem, name: str) -> dict[str, int]:
    filesystem.invalidate_cache(name)
    entries = filesystem.ls(name, detail=True)
    return {os.path.basename(entry["name"].rstrip("/")): entry["size"] or 0 for entry in entries}


def _check_shard_sizes(index_content: bytes, sizes: dict[str, int]) -> None:
    """Checks that the files hold every byte range that the index of ``torch.distributed.checkpoint`` lists."""
    if not index_content.endswith(pickle.STOP):
        raise _IncompleteCheckpointError(f"{_SHARD_INDEX_NAME} is truncated")
    index_state = getattr(_unpickle_structure(index_content), "state", None) or {}
    for entry in (index_state.get("storage_data") or {}).values():
        shard_name = entry.state["relative_path"]
        if sizes.get(shard_name, 0) < entry.state["offset"] + entry.state["length"]:
            raise _IncompleteCheckpointError(f"the shard {shard_name} is missing or truncated")


def _inspect_deepspeed_shards(filesystem: AbstractFileSystem, name: str) -> _CheckpointSummary:
    shard_names = [entry for entry in _get_file_sizes(filesystem, name) if entry.endswith(_DEEPSPEED_SHARD_SUFFIX)]
    summaries = [_inspect_file(filesystem, f"{name}/{entry}", allow_unknown_format=True) for entry in shard_names]
    if not summaries:
        raise _IncompleteCheckpointError("the directory has no shards")
    summaries_by_step = {summary.global_step: summary for summary in summaries if summary.global_step is not None}
    if len(summaries_by_step) > 1:
        raise _IncompleteCheckpointError(f"the shards are from the steps {sorted(summaries_by_step)}")
    return next(iter(summaries_by_step.values()), _CheckpointSummary())
