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
"""Retries failed storage operations, and raises a failed write of rank 0 on all ranks."""

import logging
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any, TypeVar

import torch

from lightning.fabric.strategies.launchers.grace_period import _GRACE_PERIOD
from lightning.fabric.utilities.store_internals import _get_default_store

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_Method = TypeVar("_Method", bound=Callable[..., Any])

_RETRY_DELAYS_SECONDS = (0.5, 1.5, 4.0)
# The clients of object stores raise types of their own, so every type that is not listed here is retried.
_PERMANENT_ERROR_TYPES = (
    AssertionError,
    AttributeError,
    ImportError,
    IsADirectoryError,
    LookupError,
    NotImplementedError,
    TypeError,
    ValueError,
    pickle.PickleError,
)
_WRITE_ERROR_ATTRIBUTE = "_is_checkpoint_write_error"
_MESSAGE_KEY = "lightning/checkpoint_write_error/message"
_READER_COUNT_KEY = "lightning/checkpoint_write_error/reader_count"
_READER_TIMEOUT_SECONDS = 10


class _CheckpointStorageError(OSError):
    """Reports on one rank that a save or a download has failed, possibly on another rank."""


def _is_transient_error(error: Exception) -> bool:
    """Whether a retry can help. It cannot for an error whose write has used up its retries already."""
    return not isinstance(error, _PERMANENT_ERROR_TYPES) and not hasattr(error, _WRITE_ERROR_ATTRIBUTE)


def _call_with_retries(
    operation: Callable[[], _Result],
    description: str,
    should_retry: Callable[[Exception], bool] = _is_transient_error,
) -> _Result:
    """Returns the result of ``operation``. Raises its error if it is permanent, or after the last retry."""
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            return operation()
        except Exception as error:
            if not should_retry(error):
                raise
            log.warning(f"{description} failed with {error!r}. Retrying in {delay} seconds.")
        time.sleep(delay)
    return operation()


@_GRACE_PERIOD.extend()
def _save_with_retries(checkpoint_io: Any, *args: Any, **kwargs: Any) -> None:
    """Calls ``checkpoint_io.save_checkpoint`` with the given arguments, and retries it after a transient error."""
    checkpoint = args[0] if args else kwargs.get("checkpoint")
    entries = dict(checkpoint) if isinstance(checkpoint, dict) else None

    def save_checkpoint() -> None:
        try:
            checkpoint_io.save_checkpoint(*args, **kwargs)
        except Exception:
            if isinstance(checkpoint, dict) and entries is not None:  # the plugin may have popped or replaced some
                checkpoint.update(entries)
            raise

    try:
        _call_with_retries(save_checkpoint, "Writing a checkpoint")
    except Exception as error:
        _mark_as_write_error(error)
        raise


def _mark_as_write_error(error: BaseException) -> None:
    """Records that ``error`` is final, and came from the part of a save that only the writing rank runs."""
    vars(error)[_WRITE_ERROR_ATTRIBUTE] = True


@contextmanager
def _propagate_write_error(strategy: Any) -> Iterator[None]:
    """Wraps a save that ends with a barrier, so that all ranks raise if the write of rank 0 fails.

    The message goes through the process group's store. A collective in its place would break programs in which rank 0
    saves alone while the other ranks call ``barrier``.

    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()) or strategy.world_size == 1:
        yield
        return
    try:
        with _GRACE_PERIOD.extend():  # a sharded save does not go through `_save_with_retries`
            yield
    except Exception as error:
        if strategy.is_global_zero and hasattr(error, _WRITE_ERROR_ATTRIBUTE):
            with suppress(RuntimeError):  # a rank that has exited must not hide the write error
                _send_write_error(strategy, error)
        raise
    if not strategy.is_global_zero and (message := _receive_write_error()) is not None:
        raise _CheckpointStorageError(f"Rank 0 could not write the checkpoint: {message}")


def _propagate_fabric_write_error(save: _Method) -> _Method:
    """Decorates ``Fabric.save`` with :func:`_propagate_write_error`."""

    @wraps(save)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        with _propagate_write_error(self):
            save(self, *args, **kwargs)

    return wrapper  # type: ignore[return-value]


def _send_write_error(strategy: Any, error: Exception) -> None:
    """Joins the barrier that ends the save, and waits until the other ranks have read the message."""
    store = _get_default_store()
    store.set(_MESSAGE_KEY, f"{type(error).__name__}: {error}")
    strategy.barrier()
    deadline = time.monotonic() + _READER_TIMEOUT_SECONDS
    while store.add(_READER_COUNT_KEY, 0) < strategy.world_size - 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    store.delete_key(_MESSAGE_KEY)
    store.delete_key(_READER_COUNT_KEY)


def _receive_write_error() -> str | None:
    message = None
    # Rank 0 may host the store and have exited. After an error, it waits for the readers first.
    with suppress(RuntimeError):
        store = _get_default_store()
        if store.check([_MESSAGE_KEY]):
            message = store.get(_MESSAGE_KEY).decode()
            store.add(_READER_COUNT_KEY, 1)
    return message
