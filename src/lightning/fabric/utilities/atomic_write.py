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
"""Writes a file under a temporary name in its own directory, and then renames it.

fsspec's transactions stage a local file in ``TMPDIR``. On a cluster that is another file system, from which the file is
copied over its predecessor, so a kill or a full disk destroys both. Several other file systems ignore transactions.

"""

import errno
import glob
import io
import os
import re
import secrets
import shutil
import stat
import string
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning.fabric.utilities.types import _PATH

_ContentWriter = Callable[[BinaryIO], object]
"""Writes the whole content of a file to its argument. It may be called more than once."""

# Earlier releases left out the destination's name.
_TEMPORARY_NAME_PATTERN = re.compile(r"\.(?:(?P<destination>.+)\.)?[a-z0-9]{12,32}\.unfinished")
_MAX_DESTINATION_NAME_BYTES = 220
# On these stores an object appears only when its upload is complete, and a rename would copy it.
_ATOMIC_UPLOAD_PROTOCOLS = frozenset({"s3", "gs", "gcs", "abfs"})
_UNSUPPORTED_ERRNOS = frozenset({errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL})
_READ_ONLY_ERRNOS = frozenset({errno.EACCES, errno.EPERM, errno.EROFS})
# EBUSY is the error for a file that is a mount point, as in a container.
_RENAME_REFUSED_ERRNOS = _UNSUPPORTED_ERRNOS | _READ_ONLY_ERRNOS | {errno.EXDEV, errno.EBUSY, errno.EEXIST}


def _write_atomically(path: _PATH, write_content: _ContentWriter) -> None:
    """Calls ``write_content`` to create the file at a local path or an fsspec URL, whose directory must exist.

    A local file is written without a copy in memory. It is synced, keeps its mode, and is written through a symbolic
    link. Where the file system refuses the rename, the file is overwritten with a warning, and a complete copy is kept
    until that has succeeded.

    Raises:
        OSError: If the write fails. The file systems of fsspec can raise other types.

    """
    if (local_path := _resolve_local_path(path)) is not None:
        _write_local_file(local_path, write_content)
        return
    content = _write_to_memory(write_content)
    filesystem, name = url_to_fs(str(path))
    if _has_atomic_uploads(filesystem):
        filesystem.pipe_file(name, content)
    else:
        _write_remote_file(filesystem, name, content)


def _create_directory(path: str) -> None:
    """Creates a local or remote directory with its parents, if it does not exist."""
    filesystem, name = url_to_fs(path)
    try:
        filesystem.makedirs(name, exist_ok=True)
    except OSError:
        # An object store needs no directories, and may forbid what it takes for creating a bucket.
        if isinstance(filesystem, LocalFileSystem):
            raise


def _resolve_local_path(path: _PATH) -> str | None:
    """Returns the absolute path without symbolic links, or ``None`` if ``path`` is on another fsspec file system."""
    filesystem, name = url_to_fs(str(path))
    return os.path.realpath(name) if type(filesystem) is LocalFileSystem else None


def _create_temporary_path(destination: str) -> str:
    """Returns a unique hidden path in the directory of ``destination``, without creating a file."""
    name = os.path.basename(destination)
    short_name = os.fsencode(name)[:_MAX_DESTINATION_NAME_BYTES].decode(errors="ignore")
    # No digits: `hpc_save_path` reads all digits after "ckpt_" in any file name as a version.
    token = "".join(secrets.choice(string.ascii_lowercase) for _ in range(12))
    return f"{destination.removesuffix(name)}.{short_name}.{token}.unfinished"


def _get_destination_name(name: str) -> str | None:
    """Returns the file name that the temporary file ``name`` was written for.

    The result is empty for a temporary file of an earlier release, and ``None`` if ``name`` is not temporary.

    """
    match = _TEMPORARY_NAME_PATTERN.fullmatch(name)
    return None if match is None else match["destination"] or ""


def _sync_path(path: str) -> None:
    """Flushes a local file or directory to the device, unless the file system does not support that."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    except PermissionError:  # a directory on Windows, or a path without read permission
        return
    try:
        _sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _rename_if_supported(source: str, destination: str) -> bool:
    """Renames a local path, and syncs its directory. Returns ``False`` if the file system refuses the rename."""
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno in _RENAME_REFUSED_ERRNOS:
            return False
        raise
    _sync_path(os.path.dirname(destination))
    return True


def _copy_permissions(source: str, destination: str) -> None:
    """Gives ``destination`` the mode and the group of ``source``, if that exists and the file system permits it."""
    with suppress(OSError):
        status = os.stat(source)
        os.chmod(destination, stat.S_IMODE(status.st_mode))
        if hasattr(os, "chown"):
            os.chown(destination, -1, status.st_gid)


def _commit_local_file(source: str, destination: str) -> None:
    """Moves the complete and synced file ``source`` to ``destination``.

    If ``destination`` has to be overwritten in place and that fails, ``source`` is kept.

    """
    try:
        if _rename_if_supported(source, destination):
            return
    except OSError:
        _remove_local_file(source)
        raise
    _warn_about_overwrite(destination, os.path.exists(destination))
    shutil.copyfile(source, destination)
    _sync_path(destination)
    _remove_local_file(source)


def _write_to_memory(write_content: _ContentWriter) -> bytes:
    """Returns the content as bytes, for a destination that must not receive anything if ``write_content`` raises."""
    buffer = io.BytesIO()
    write_content(buffer)
    return buffer.getvalue()


def _write_local_file(path: str, write_content: _ContentWriter) -> None:
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a named pipe must not be replaced
        content = _write_to_memory(write_content)
        with open(path, "wb") as file:
            file.write(content)
        return
    temporary_path = _write_temporary_file(path, write_content)
    try:
        _commit_local_file(temporary_path, path)
    except FileNotFoundError:
        # Another process that writes the same path has removed the temporary file as a leftover.
        _commit_local_file(_write_temporary_file(path, write_content), path)


def _write_temporary_file(destination: str, write_content: _ContentWriter) -> str:
    """Writes and syncs the content with the permissions of ``destination``, and returns the temporary path."""
    descriptor, path = _open_temporary_file(destination)
    try:
        with open(descriptor, "wb") as file:
            _copy_permissions(destination, path)
            write_content(file)
            file.flush()
            _sync_descriptor(descriptor)
    except BaseException:
        _remove_local_file(path)
        raise
    return path


def _open_temporary_file(destination: str) -> tuple[int, str]:
    """Creates a file beside ``destination``, or in ``TMPDIR`` if only ``destination`` itself is writable."""
    path = _create_temporary_path(destination)
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666), path
    except OSError as error:
        if error.errno not in _READ_ONLY_ERRNOS or not os.access(destination, os.W_OK):
            raise OSError(error.errno, error.strerror, destination) from error
    return tempfile.mkstemp(suffix=f"-{os.path.basename(destination)}")


def _write_remote_file(filesystem: AbstractFileSystem, name: str, content: bytes) -> None:
    temporary_name = _create_temporary_path(name)
    try:
        _upload_content(filesystem, temporary_name, content)
    except BaseException:
        with suppress(Exception):
            filesystem.rm_file(temporary_name)
        raise
    # From here on a failure keeps the temporary file, because `mv` may be a copy that has truncated its destination.
    if _move_if_supported(filesystem, temporary_name, name):
        return
    _warn_about_overwrite(name, filesystem.exists(name))
    _upload_content(filesystem, name, content)
    with suppress(Exception):
        filesystem.rm_file(temporary_name)


def _upload_content(filesystem: AbstractFileSystem, name: str, content: bytes) -> None:
    with filesystem.open(name, "wb") as file:
        file.write(content)


def _move_if_supported(filesystem: AbstractFileSystem, source: str, destination: str) -> bool:
    if glob.has_magic(source):  # `mv` would expand it as a pattern
        return False
    try:
        filesystem.mv(source, destination)
    except (NotImplementedError, PermissionError, FileExistsError):
        return False
    except OSError as error:
        if error.errno in _RENAME_REFUSED_ERRNOS:
            return False
        raise
    return not filesystem.exists(source)  # WebHDFS does not raise when it refuses to replace a file


def _has_atomic_uploads(filesystem: AbstractFileSystem) -> bool:
    if isinstance(filesystem, CachingFileSystem):  # uploads when the file is closed, and `mv` would bypass its cache
        return True
    protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
    return not _ATOMIC_UPLOAD_PROTOCOLS.isdisjoint(protocols)


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


def _remove_local_file(path: str) -> None:
    with suppress(OSError):
        os.remove(path)


def _warn_about_overwrite(path: str, has_predecessor: bool) -> None:
    if has_predecessor:
        rank_zero_warn(
            f"{path} is overwritten in place, because its file system or directory does not permit replacing it by a"
            " rename. An interrupted write can leave it incomplete. To avoid that, save to a writable directory on a"
            " file system with renames, or use the bucket's URL in place of its mount point."
        )
