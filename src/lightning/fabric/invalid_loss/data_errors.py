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
"""Represents the errors of data loading as values, and reports unreadable samples to all ranks."""

import builtins
import inspect
import logging
import operator
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.history import _History
from lightning.fabric.invalid_loss.hooks import _GuardContext, _GuardHook
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import _RankMessages, _select_messages
from lightning.fabric.utilities.exceptions import MisconfigurationException

log = logging.getLogger(__name__)

_CatchTypes = tuple[type[Exception], ...]
_SampleIndex = int | str

_UNREADABLE_REASON = "unreadable"
_SAMPLE_ERRORS_KEY = "samples"  # the key of a `_SampleErrorReport` among a rank's messages
_MAX_LISTED_SAMPLES = 100
_MAX_LISTED_INDICES = 32
_MAX_ERROR_LENGTH = 300
_RESUMABLE_CODE_FLAGS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_EXCEPTION_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # Python 3.11 and later
# The run cannot continue after these, so they propagate even if `catch` has a base class such as `RuntimeError`.
_FATAL_ERRORS = (
    InvalidLossError,
    MisconfigurationException,
    StopIteration,
    getattr(torch.distributed, "DistError", StopIteration),  # absent from a build without `torch.distributed`
    getattr(torch, "AcceleratorError", StopIteration),
)


def _should_catch(error: Exception, catch_types: _CatchTypes) -> bool:
    """Returns whether ``error`` is an instance of ``catch_types`` and is not fatal."""
    return isinstance(error, catch_types) and not isinstance(error, _FATAL_ERRORS)


def _format_error(error: BaseException) -> str:
    """Returns the type of ``error`` and the first line of its message, truncated to ``_MAX_ERROR_LENGTH``."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")[:_MAX_ERROR_LENGTH]


def _normalize_index(index: Any) -> _SampleIndex:
    """Returns ``index`` as an ``int``, or else as a ``str``. A sampler may yield keys of any type."""
    try:
        return operator.index(index)
    except TypeError:
        return str(index)


def _format_indices(indices: Sequence[Any]) -> str:
    """Returns a phrase such as ``sample 3`` or ``samples 3, 7``. A long list is truncated."""
    text = ", ".join(repr(_normalize_index(index)) for index in indices[:_MAX_LISTED_INDICES])
    if len(indices) > _MAX_LISTED_INDICES:
        text += f" and {len(indices) - _MAX_LISTED_INDICES} more"
    return f"sample {text}" if len(indices) == 1 else f"samples {text}"


class _OriginalTraceback(Exception):
    """The ``__cause__`` of a re-raised :class:`_CapturedException`. Its message is the original traceback."""


class _CapturedException:
    """A picklable record of a caught exception. It holds no frames, which would keep their tensors alive.

    Args:
        error: The exception that is being handled.
        catch_types: The policy's ``catch``, of which ``error`` is an instance.

    Attributes:
        summary: The exception's type and the first line of its message.

    """

    def __init__(self, error: Exception, catch_types: _CatchTypes) -> None:
        self.summary = _format_error(error)
        self._type_name = type(error).__qualname__
        self._traceback = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        self._type_index = next(index for index, cls in enumerate(catch_types) if isinstance(error, cls))
        self._error: Any = error
        _clear_tracebacks(error)

    def log_once(self, logged_types: set[str], rank: int, location: str) -> None:
        """Logs the traceback unless the exception's type is in ``logged_types``, and adds it to that set."""
        if self._type_name not in logged_types:
            logged_types.add(self._type_name)
            log.warning(
                f"Rank {rank} caught an exception in {location}, so that batch is invalid. Further exceptions of this"
                f" type are counted, but not logged.\n{self._traceback}"
            )

    def reraise(self, catch_types: _CatchTypes) -> None:
        """Raises the exception, or an instance of its class in ``catch_types`` if a worker could not pickle it."""
        cls = catch_types[self._type_index]
        error = self._error
        self._error = None  # The new traceback refers to this object, which would be a reference cycle.
        try:
            raise error or cls.__new__(cls, self.summary) from _OriginalTraceback(f"\n{self._traceback.rstrip()}")
        finally:
            del error

    def __getstate__(self) -> dict[str, Any]:
        with suppress(Exception):
            pickle.loads(pickle.dumps(self._error))  # noqa: S301
            return vars(self)
        return {**vars(self), "_error": None}


def _call_and_capture(
    function: Callable[..., Any], catch_types: _CatchTypes, *args: Any
) -> tuple[Any, _CapturedException | None]:
    """Returns ``function(*args)`` and ``None``, or ``None`` and the exception if it is one of ``catch_types``."""
    try:
        return function(*args), None
    except Exception as error:
        if not _should_catch(error, catch_types):
            raise
        return None, _CapturedException(error, catch_types)


def _clear_tracebacks(error: Exception) -> None:
    """Removes the tracebacks of ``error``, which is being handled, and of the exceptions that are chained to it.

    Clearing the frames is not enough. Each frame refers to its callers, and so to the loop that holds the captured
    exception. That reference cycle would leave a dataloader's iterator to the garbage collector, and a collected
    iterator cannot signal its workers to stop, so it waits five seconds for each.

    """
    handler_frame = error.__traceback__ and error.__traceback__.tb_frame
    caller_frames = {frame for frame, _ in traceback.walk_stack(handler_frame)} - {handler_frame}
    chain: list[BaseException] = [error]
    for exception in chain:
        trace = exception.__traceback__
        if trace is not None and trace.tb_frame in caller_frames:
            continue  # The program was handling this exception when it called the `Trainer`.
        for frame, _ in traceback.walk_tb(trace):
            if not frame.f_code.co_flags & _RESUMABLE_CODE_FLAGS:  # Clearing a generator's frame would close it.
                with suppress(RuntimeError):  # The frame is still executing.
                    frame.clear()
        exception.__traceback__ = None
        members = exception.exceptions if isinstance(exception, _EXCEPTION_GROUP) else ()
        linked = (exception.__cause__, exception.__context__, *members)
        chain += [other for other in linked if other is not None and other not in chain]


class _FetchResult:
    """Describes how one batch was loaded. It is sent with the batch from the process that loaded it.

    Attributes:
        indices: The dataset indices of the samples in the batch, in order.
        unreadable: The index and the error of each sample that was dropped or replaced.
        dropped_count: How many of those samples were dropped.
        fatal_error: Why the dataset cannot be read any more, or ``None``.
        exception: The exception from ``catch`` because of which there is no batch, or ``None``.
        is_iterator_error: Whether an iterator raised the exception, and may therefore end early.
        truncation_cause: The exception directly after which a stream ended. Such a result belongs to no batch.

    """

    # Class attributes replace `__init__`, whose call would be measurable for a cheap batch.
    indices: list[Any] = []
    unreadable: Sequence[tuple[_SampleIndex, str]] = ()
    dropped_count = 0
    fatal_error: str | None = None
    exception: Any = None
    is_iterator_error = False
    truncation_cause: str | None = None

    @property
    def requested_count(self) -> int:
        """The number of samples that the sampler requested."""
        return len(self.indices) + self.dropped_count

    @property
    def is_batch_missing(self) -> bool:
        """Whether no batch could be loaded."""
        if self.fatal_error is not None or self.exception is not None:
            return True
        return bool(self.unreadable) and not self.indices


class _UnreadableSample(NamedTuple):
    loader_name: str
    sample_index: _SampleIndex
    error: str


class _SampleErrorReport(NamedTuple):
    """The contents of one rank's :class:`_SampleErrorLog`, as sent to the other ranks."""

    dp_rank: int
    unreadable: list[_UnreadableSample]
    batch_fraction: float
    fatal_error: str | None


class _SampleErrorLog:
    """Collects the errors of this rank's loaders until they are sent to the other ranks. It is false while empty.

    Args:
        bad_samples: The policy's option of that name.

    Attributes:
        unreadable: The samples that were dropped or replaced.
        batch_fraction: The sum, over training batches, of the fraction of samples that were unreadable.
        fatal_error: Why a dataset cannot be read any more, or ``None``.

    """

    def __init__(self, bad_samples: str | None) -> None:
        self.unreadable: list[_UnreadableSample] = []
        self.batch_fraction = 0.0
        self.fatal_error: str | None = None
        self._action = "replaces" if bad_samples == "replace" else "drops"
        self._logged_samples: set[tuple[str, _SampleIndex]] = set()

    def __bool__(self) -> bool:
        return bool(self.unreadable or self.batch_fraction or self.fatal_error)

    def add_errors(self, result: _FetchResult, loader_name: str, rank: int) -> None:
        """Stores the errors in ``result``, and logs the first occurrence of up to ``_MAX_LISTED_SAMPLES`` samples."""
        if result.fatal_error is not None and self.fatal_error is None:
            self.fatal_error = f"on rank {rank}, in {loader_name}, {result.fatal_error}"
            # Log it now, because the collective after which all ranks raise may never complete.
            log.error(_format_fatal_error(self.fatal_error))
        for index, error in result.unreadable:
            self.unreadable.append(_UnreadableSample(loader_name, index, error))
            if (loader_name, index) in self._logged_samples or len(self._logged_samples) >= _MAX_LISTED_SAMPLES:
                continue
            self._logged_samples.add((loader_name, index))
            message = f"Rank {rank} cannot read sample {index!r} of {loader_name}, and {self._action} it: `{error}`."
            if len(self._logged_samples) == _MAX_LISTED_SAMPLES:
                message += " Further samples are counted, but not logged."
            log.warning(message)

    def pop_report(self, ranks: RankGroup) -> _SampleErrorReport:
        """Returns the errors and clears the log. Of the ranks that share a batch, only the first reports samples."""
        if ranks.is_replica_leader:
            report = _SampleErrorReport(ranks.dp_rank, self.unreadable, self.batch_fraction, self.fatal_error)
        else:
            report = _SampleErrorReport(ranks.dp_rank, [], 0.0, self.fatal_error)
        self.unreadable = []
        self.batch_fraction = 0.0
        self.fatal_error = None
        return report


class _SampleErrorHook(_GuardHook):
    """Sends this rank's sample errors to all ranks, which count them and raise together for a fatal one.

    Args:
        context: The run's context.
        get_error_log: Returns the log of the current training loaders, or ``None`` if there is none.

    """

    def __init__(self, context: _GuardContext, get_error_log: Callable[[], _SampleErrorLog | None]) -> None:
        super().__init__(context)
        self._get_error_log = get_error_log

    @override
    def get_backward_messages(self) -> Mapping[str, Any]:
        error_log = self._get_error_log()
        return {_SAMPLE_ERRORS_KEY: error_log.pop_report(self.context.ranks)} if error_log else {}

    @override
    def on_backward_messages(self, messages: _RankMessages) -> None:
        if not messages:
            return
        reports = _select_messages(messages, _SAMPLE_ERRORS_KEY).values()
        _count_unreadable_samples(self.context.history, [sample for report in reports for sample in report.unreadable])
        for report in reports:
            if report.fatal_error:
                raise InvalidLossError(report.fatal_error)


def _format_fatal_error(fatal_error: str | None) -> str:
    """Returns the ``fatal_error`` of a :class:`_SampleErrorLog` as a complete message."""
    return f"Data loading failed: {fatal_error}"


def _count_unreadable_samples(history: _History, samples: Sequence[_UnreadableSample]) -> None:
    """Adds ``samples`` to ``dropped_samples``, and stores the first distinct ones for the closing summary."""
    history.stats.dropped_samples += len(samples)
    stored_samples = history.persistent_state.setdefault("unreadable_samples", [])
    for sample in samples:
        if len(stored_samples) >= _MAX_LISTED_SAMPLES:
            break
        if all(sample[:2] != tuple(stored[:2]) for stored in stored_samples):
            stored_samples.append(list(sample))


def _format_unreadable_samples(samples: Sequence[Sequence]) -> str:
    """Returns the indices of ``samples``, grouped by loader and exception type, with each group's first error."""
    groups: dict[tuple[str, str], list[Sequence]] = {}
    for loader_name, index, error in samples[:_MAX_LISTED_SAMPLES]:
        error_type = error.partition(":")[0]
        groups.setdefault((loader_name, error_type), []).append((index, error))
    parts = []
    for (loader_name, _), group in groups.items():
        indices = ", ".join(repr(index) for index, _ in group)
        prefix = "such as " if len(group) > 1 else ""
        first_error = group[0][1]
        parts.append(f"{indices} of {loader_name} ({prefix}`{first_error}`)")
    suffix = f". These are the first {_MAX_LISTED_SAMPLES}" if len(samples) >= _MAX_LISTED_SAMPLES else ""
    return "; ".join(parts) + suffix


def _summarize_unreadable_samples(history: _History) -> list[str]:
    """Returns the closing summary's lines about unreadable samples."""
    count = history.stats.dropped_samples
    if not count:
        return []
    samples = _format_unreadable_samples(history.persistent_state.get("unreadable_samples", []))
    return [f"Unreadable samples were dropped or replaced {count} times. Their indices: {samples}."]
