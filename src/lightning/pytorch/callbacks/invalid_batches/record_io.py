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
"""Serializes, writes and reads record files."""

import builtins
import io
import pickle
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from copy import copy
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import Tensor
from torch.nn import Module, Parameter

from lightning.fabric.utilities.atomic_write import _create_directory, _write_atomically
from lightning.fabric.utilities.checkpoint_inspection import _ZIP_SIGNATURE
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.utilities.nested_arrays import _copy_nested, _count_array_bytes

_FORMAT_VERSION = 4
# `torch.load` allows `set` and `dict` by default, but not their immutable counterparts.
_IMMUTABLE_CONTAINER_TYPES = [
    getattr(builtins, name) for name in ("frozenset", "frozendict") if hasattr(builtins, name)
]


def _serialize_record(record: dict[str, Any], module: Module, max_bytes: int) -> bytes:
    """Returns ``record`` as at most ``max_bytes`` bytes.

    While the record is too large or not picklable, this removes parts of it in place, and notes the reason in
    ``record["omitted"]``: first the frozen parameters of ``module``, then its buffers, then its trainable parameters,
    then the window's batches from the oldest on, then the batch.

    Raises:
        Exception: The error of the last attempt, if the record cannot be serialized without those parts either.

    """
    partial_state_dicts = _generate_partial_state_dicts(module)
    while True:
        try:
            return _serialize_within_limit(record, max_bytes)
        except Exception as error:
            if record["state_dict"] or record["partial_state_dict"]:
                key = "state_dict"
                record[key] = None
                record["partial_state_dict"] = next(partial_state_dicts, None)
            elif record["window"]:
                key = "window"
                record[key] = record[key][1:]
            elif "batch" not in record["omitted"]:
                key = "batch"
                record[key] = None
            else:
                raise
            record["omitted"].setdefault(key, str(error))


def _generate_partial_state_dicts(module: Module) -> Iterator[dict[str, Any]]:
    """Yields the state of ``module`` without its frozen parameters, and then only its trainable parameters."""
    try:
        state = module.state_dict(keep_vars=True)  # its keys need not be the names of `named_parameters`
    except TypeError:  # an override without that argument
        return
    frozen_keys = {key for key, value in state.items() if isinstance(value, Parameter) and not value.requires_grad}
    trainable_keys = {key for key, value in state.items() if isinstance(value, Parameter) and value.requires_grad}
    for omitted_keys in (frozen_keys, state.keys() - trainable_keys):
        partial_state = copy(state)  # keeps `_metadata`, from which layers read the version of their state
        for key, value in state.items():
            if key in omitted_keys:
                del partial_state[key]
            elif isinstance(value, Tensor):
                partial_state[key] = value.detach()
        if partial_state:
            yield partial_state


def _serialize_within_limit(record: dict[str, Any], max_bytes: int) -> bytes:
    """Returns the result of ``torch.save``. Raises ``ValueError`` if it is larger than ``max_bytes``."""
    if _count_array_bytes(record) <= max_bytes:  # avoids serializing weights that cannot fit
        buffer = io.BytesIO()
        # Without the copy, a batch that is a view of a whole dataset would be saved with all of its storage.
        torch.save({**record, "batch": _copy_nested(record["batch"])}, buffer)
        if buffer.tell() <= max_bytes:
            return buffer.getvalue()
    raise ValueError(f"the record would be larger than `max_bytes={max_bytes}`")


def _write_record(path: str, content: bytes) -> None:
    """Writes ``content`` atomically to a local path or an fsspec URL, and creates its directory."""
    _create_directory(posixpath.dirname(path))
    _write_atomically(path, lambda file: file.write(content))


def _read_record(path: _PATH, weights_only: bool) -> dict[str, Any]:
    """Returns the record at a local path or an fsspec URL. Raises what :func:`_decode_record` raises.

    The whole file is read before it is decoded, so that a storage error is not reported as a damaged record.

    """
    filesystem, name = url_to_fs(str(path))
    return _decode_record(filesystem.cat_file(name), str(path), weights_only)


def _decode_record(content: bytes, path: str, weights_only: bool) -> dict[str, Any]:
    """Returns the record in ``content``, with its tensors on the CPU. ``path`` is used only in error messages.

    Raises:
        pickle.UnpicklingError: If ``weights_only`` is set and the record holds a class that is not allowed.
        ValueError: If ``content`` is damaged, or is no record in a known format.

    """
    try:
        with _allow_immutable_containers():
            record = torch.load(io.BytesIO(content), map_location="cpu", weights_only=weights_only)
    except (ImportError, AttributeError, MemoryError):
        raise  # the file is intact, but this process cannot import a class of the batch, or is out of memory
    except Exception as error:
        if weights_only and isinstance(error, pickle.UnpicklingError) and content.startswith(_ZIP_SIGNATURE):
            raise pickle.UnpicklingError(_format_disallowed_globals(content, path)) from error
        raise ValueError(
            f"{path} is not a record of `InvalidBatchRecorder`, or it is truncated or damaged: its {len(content)} bytes"
            " cannot be decoded. If it is a copy, copy it again."
        ) from error
    version = record.get("format_version") if isinstance(record, dict) else None
    if version not in range(1, _FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} is not a record of `InvalidBatchRecorder` in format 1 to {_FORMAT_VERSION}: its `format_version`"
            f" is {version!r}. Check the path, or upgrade Lightning if the version is newer."
        )
    return record


def _allow_immutable_containers() -> AbstractContextManager:
    """Returns a context in which ``torch.load(weights_only=True)`` accepts the built-in immutable containers."""
    # On exit, `safe_globals` also removes a type that the user had allowed.
    allowed_globals = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([cls for cls in _IMMUTABLE_CONTAINER_TYPES if cls not in allowed_globals])


def _format_disallowed_globals(content: bytes, path: str) -> str:
    """Returns the error message for a record that ``weights_only=True`` rejects, with the code that loads it."""
    names = []
    with suppress(pickle.UnpicklingError), _allow_immutable_containers():  # raised for an unsupported pickle opcode
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content)))
    if not names:
        return (
            f"{path} holds an object that `weights_only=True` does not allow. The error above names it: if it is a"
            " class, add it to `torch.serialization.safe_globals`. Otherwise, if you trust the file, pass"
            " `weights_only=False`."
        )
    # NumPy creates the class of a dtype at run time, so the file does not name it.
    numpy_hint = "Also list the class of each array's dtype, such as `numpy.dtypes.Float32DType`. "
    return (
        f"{path} holds classes or functions that `weights_only=True` does not allow, because loading them can run code."
        " If you trust them, import their modules and make the same call inside this block:\n\n"
        f"    with torch.serialization.safe_globals([{', '.join(names)}]):\n\n"
        f"{numpy_hint if 'numpy.dtype' in names else ''}If you trust the whole file, you can pass `weights_only=False`"
        " instead."
    )
