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
"""Makes the workers of a ``DataLoader`` survive a signal to their rank's process group, and exit with their rank.

torchrun sends ``SIGTERM`` to that whole group, and the rank needs more batches to finish its accumulation window.

"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch.utilities.multiprocessing_internals import _add_fork_server_preload

_MethodResult = TypeVar("_MethodResult")
_PRELOAD_MODULE = f"{__name__.rpartition('.')[0]}.fork_server_preload"
_MAX_WRAPPER_DEPTH = 4
_MAX_SEARCHED_LENGTH = 64  # a longer collection holds samples


def _may_start_workers(method: Callable[[Any], _MethodResult]) -> Callable[[Any], _MethodResult]:
    """Decorates ``__iter__`` and ``__next__`` of ``CombinedLoader``. Some loaders start workers only in the latter."""

    def call_with_worker_setup(combined: Any) -> _MethodResult:
        if method.__name__ == "__iter__":
            combined._worker_loaders = _find_worker_loaders(combined.flattened)
        if not combined._worker_loaders:
            return method(combined)
        with _wrap_worker_init_fns(combined._worker_loaders):
            return method(combined)

    @wraps(method)
    def wrapper(combined: Any) -> _MethodResult:
        if combined._recovery is None:
            return call_with_worker_setup(combined)
        return combined._recovery.read(call_with_worker_setup, combined, is_start=method.__name__ == "__iter__")

    return wrapper


@contextmanager
def _isolate_worker_groups(loaders: Iterable) -> Iterator[None]:
    """Applies to the workers that ``loaders`` start inside this context, without a ``CombinedLoader``."""
    with _wrap_worker_init_fns(_find_worker_loaders(loaders)):
        yield


def _find_worker_loaders(loaders: Iterable) -> list[DataLoader]:
    """Returns each ``DataLoader`` with workers that is among ``loaders``, or that one of them wraps."""
    if sys.platform != "linux":
        return []
    found: list[DataLoader] = []
    visited_ids: set[int] = set()
    candidates = list(loaders)
    for _ in range(_MAX_WRAPPER_DEPTH + 1):
        unvisited = {id(candidate): candidate for candidate in candidates if id(candidate) not in visited_ids}
        visited_ids.update(unvisited)
        found += filter(_has_workers, unvisited.values())
        candidates = [member for candidate in unvisited.values() for member in _get_wrapped_objects(candidate)]
    return found


def _has_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and "worker_init_fn" in vars(loader) and getattr(loader, "num_workers", 0) > 0


def _get_wrapped_objects(wrapper: Any) -> Iterable:
    """Returns the elements of a short built-in collection, or the attributes of any other iterable."""
    if type(wrapper) in (list, tuple, dict):
        if len(wrapper) > _MAX_SEARCHED_LENGTH:
            return ()
        return wrapper.values() if isinstance(wrapper, dict) else wrapper
    if _has_workers(wrapper) or isinstance(wrapper, nn.Module) or not hasattr(type(wrapper), "__iter__"):
        return ()
    return getattr(wrapper, "__dict__", {}).values()


@contextmanager
def _wrap_worker_init_fns(loaders: list[DataLoader]) -> Iterator[None]:
    """Wraps each ``worker_init_fn`` inside this context. An iterator reads that attribute when it is created."""
    if loaders:
        _add_fork_server_preload(_PRELOAD_MODULE)
    replacements = []
    for loader in loaders:
        original_fn = loader.worker_init_fn
        wrapped_fn = partial(_init_rank_worker, original_fn, os.getpid())
        vars(loader)["worker_init_fn"] = wrapped_fn
        replacements.append((loader, original_fn, wrapped_fn))
    try:
        yield
    finally:
        for loader, original_fn, wrapped_fn in replacements:
            if loader.worker_init_fn is wrapped_fn:
                vars(loader)["worker_init_fn"] = original_fn


def _init_rank_worker(worker_init_fn: Callable[[int], None] | None, rank_pid: int, worker_id: int) -> None:
    if worker_init_fn is not None:
        worker_init_fn(worker_id)  # first, because it may call `os.setsid`, which fails in a group's leader
    rank = multiprocessing.parent_process()
    if rank is None or rank.pid != rank_pid:  # a subclass of `DataLoader` may call this in the rank itself
        return
    _leave_process_group()
    threading.Thread(target=_exit_with_rank, args=(rank,), daemon=True).start()


def _leave_process_group() -> bool:
    """Makes this process the leader of a new process group, unless it has a terminal. Returns whether it did."""
    if os.getpgrp() == os.getpid() or _has_terminal():
        return False
    os.setpgid(0, 0)
    return True


def _has_terminal() -> bool:
    """Only a terminal's foreground group receives Ctrl+C and may read from it. The ranks of torchrun have none."""
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _exit_with_rank(rank: BaseProcess) -> None:
    """Kills this worker when ``rank`` has exited. torch checks only between batches, and watches the fork server."""
    rank.join()
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)  # includes the worker's own subprocesses
    os.kill(os.getpid(), signal.SIGKILL)
