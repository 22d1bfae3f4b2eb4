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
"""Finds the newest complete checkpoint for ``ckpt_path="last"`` and for SLURM's automatic resume."""

import operator
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.atomic_write import _get_destination_name, _resolve_local_path
from lightning.fabric.utilities.checkpoint_inspection import (
    _CheckpointSummary,
    _get_modification_time,
    _IncompleteCheckpointError,
    _inspect_checkpoint,
    _list_names,
)
from lightning.fabric.utilities.checkpoint_leftovers import _is_backup
from lightning.fabric.utilities.storage_errors import _call_with_retries, _is_transient_error
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

_HPC_NAME_PATTERN = re.compile(r"hpc_ckpt_(\d+)\.ckpt")
_TEMPLATE_FIELD_PATTERN = re.compile(r"\{([^:}]*)[^}]*\}")
_FORMATTED_NUMBER_PATTERN = r" *[-+]?(?:[\d.,_%]+(?:e[-+]\d+)?|inf|nan) *"


@dataclass
class _ResumeRequest:
    """What the current run of a ``Trainer`` resumes from.

    Attributes:
        path: The checkpoint, once the ranks have agreed on it.
        is_search_result: Whether a search has been made, and the ranks have yet to agree on its result.

    """

    path: _PATH | None = None
    is_search_result: bool = False


@dataclass(frozen=True)
class _Candidate:
    """A path that may hold the checkpoint to resume from.

    Attributes:
        is_top_k: Whether it is named by a callback's ``filename``. The others are named "last", or were saved after an
            exception.

    """

    path: _PATH
    is_top_k: bool
    modification_time: float


class _CheckpointValidator:
    """Inspects each checkpoint once, and warns about those that cannot be used."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._allow_unknown_format = _has_custom_format(trainer.strategy)
        self._summaries: dict[str, _CheckpointSummary | None] = {}
        self._read_error: OSError | None = None

    def get_summary(self, path: str) -> _CheckpointSummary | None:
        """Returns ``None`` for an incomplete checkpoint, or a local one that cannot be read.

        The error of a remote store is raised after the retries, because it says nothing about the checkpoint.

        """
        if path not in self._summaries:
            self._summaries[path] = self._inspect(path)
        return self._summaries[path]

    def raise_read_error(self) -> None:
        """Raises if a checkpoint could not be read. It may be complete, so the run must not start from step 0."""
        if self._read_error is not None:
            raise self._read_error

    def _inspect(self, path: str) -> _CheckpointSummary | None:
        inspect = partial(_inspect_checkpoint, path, self._allow_unknown_format)
        try:
            return _call_with_retries(inspect, f"Reading the checkpoint {path}", _should_retry_inspection)
        except _IncompleteCheckpointError as error:
            rank_zero_warn(f"The checkpoint {path} is incomplete, and is skipped: {error}.")
        except OSError as error:
            if _resolve_local_path(path) is None:
                raise
            rank_zero_warn(f"The checkpoint {path} is unreadable, and is skipped: {error}.")
            self._read_error = error
        return None


def _get_resume_request(trainer: "pl.Trainer") -> _ResumeRequest:
    return vars(trainer._checkpoint_connector).setdefault("_resume_request", _ResumeRequest())


def _is_restore_pending(trainer: "pl.Trainer") -> bool:
    """Whether the run has yet to restore its checkpoint. A save now would replace that with an earlier state."""
    if trainer.model is None or trainer._checkpoint_connector._loaded_checkpoint:
        return True
    request = _get_resume_request(trainer)
    return trainer.global_step == 0 and (request.is_search_result or request.path is not None)


def _list_checkpoints(directory: _PATH, is_match: Callable[[str], object]) -> set[str]:
    """Returns the paths whose file name satisfies ``is_match``, and the temporary files for such names.

    A remote path keeps its protocol.

    """
    names = _call_with_retries(partial(_list_names, str(directory)), f"Listing {directory}")
    return {os.path.join(directory, name) for name in names if is_match(_get_destination_name(name) or name)}


def _find_last_checkpoint(
    trainer: "pl.Trainer", last_paths: Iterable[_PATH | None], is_requested: bool
) -> _PATH | None:
    """Returns the newest complete checkpoint of the trainer's callbacks, or ``None`` if there is none.

    That is the most recently written of ``last_paths``, unless a top-k file is at least as recent and has a later step.
    The time alone would mislead in a copied directory, and the step alone after a restart from an earlier checkpoint.

    Args:
        trainer: The trainer whose ``ModelCheckpoint`` callbacks name the top-k files.
        last_paths: The paths that ``save_last`` and ``OnExceptionCheckpoint`` write. They need not exist.
        is_requested: Whether the user passed ``ckpt_path="last"``. An ``OnExceptionCheckpoint`` implies it too.

    Raises:
        OSError: If the storage cannot be reached. The file systems of fsspec can raise other types.

    """
    _get_resume_request(trainer).is_search_result = True
    validator = _CheckpointValidator(trainer)

    def is_usable(candidate: _Candidate) -> bool:
        summary = validator.get_summary(str(candidate.path))
        return summary is not None and not (candidate.is_top_k and summary.is_weights_only)

    def get_step(candidate: _Candidate) -> int:
        summary = validator.get_summary(str(candidate.path))
        return -1 if summary is None or summary.global_step is None else summary.global_step

    candidates = _collect_candidates(last_paths, _list_top_k_checkpoints(trainer, is_requested))
    candidates.sort(key=lambda candidate: (candidate.is_top_k, -candidate.modification_time, str(candidate.path)))
    baseline = next(filter(is_usable, candidates), None)
    if baseline is None:
        validator.raise_read_error()
        return None
    if get_step(baseline) < 0:
        return baseline.path
    recent = [candidate for candidate in candidates if candidate.modification_time >= baseline.modification_time]
    return max(filter(is_usable, recent), key=get_step).path  # the first of equal steps, which is no top-k file


def _find_hpc_version(trainer: "pl.Trainer") -> int | None:
    """Returns the highest ``N`` for which ``hpc_ckpt_N.ckpt`` in ``default_root_dir`` is complete."""
    _get_resume_request(trainer).is_search_result = True
    validator = _CheckpointValidator(trainer)
    paths_by_version = {}
    for path in _list_checkpoints(trainer.default_root_dir, _HPC_NAME_PATTERN.fullmatch):
        if match := _HPC_NAME_PATTERN.fullmatch(os.path.basename(path)):
            paths_by_version[int(match[1])] = path
    for version in sorted(paths_by_version, reverse=True):
        if validator.get_summary(paths_by_version[version]) is not None:
            return version
    validator.raise_read_error()
    return None


def _should_retry_inspection(error: Exception) -> bool:
    return not isinstance(error, _IncompleteCheckpointError) and _is_transient_error(error)


def _has_custom_format(strategy: "pl.strategies.Strategy") -> bool:
    """Whether checkpoints are loaded by code of the user, which may read formats that Lightning does not know."""
    checkpoint_io = strategy._checkpoint_io
    while isinstance(checkpoint_io, pl.plugins.io.wrapper._WrappingCheckpointIO):
        checkpoint_io = checkpoint_io.checkpoint_io
    if checkpoint_io is not None and type(checkpoint_io).load_checkpoint is not TorchCheckpointIO.load_checkpoint:
        return True
    return not type(strategy).load_checkpoint.__module__.startswith(f"{pl.__name__}.")


def _collect_candidates(last_paths: Iterable[_PATH | None], top_k_paths: set[str]) -> list[_Candidate]:
    """Returns the given paths that exist, and the backups that interrupted saves have left for them."""
    is_top_k_by_path: dict[_PATH, bool] = dict.fromkeys(top_k_paths, True)
    for last_path in filter(None, last_paths):
        directory, name = os.path.split(str(last_path))
        for path in _list_checkpoints(directory, partial(operator.eq, _get_destination_name(name) or name)):
            is_top_k_by_path[last_path if path == str(last_path) else path] = False
    return [
        _Candidate(path, is_top_k, _call_with_retries(partial(_get_modification_time, str(path)), f"Reading {path}"))
        for path, is_top_k in is_top_k_by_path.items()
        if _get_destination_name(os.path.basename(path)) is None or _is_backup(str(path))
    ]


def _list_top_k_checkpoints(trainer: "pl.Trainer", is_last_requested: bool) -> set[str]:
    """Returns the files that match the ``filename`` of a ``ModelCheckpoint``.

    A callback without ``save_last`` counts only if the user asked to resume and would otherwise train from step 0. In
    other cases its files can be from an unrelated run, or older than the weights in memory.

    """
    is_new_fit = is_last_requested and trainer.state.fn == "fit" and trainer.global_step == 0
    paths: set[str] = set()
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, pl.callbacks.ModelCheckpoint) or _has_custom_search(callback):
            continue
        if not callback.save_last and not is_new_fit:
            continue
        matches = {str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))}
        for component_pattern in _compile_filename_patterns(callback):
            matches = {path for parent in matches for path in _list_checkpoints(parent, component_pattern.fullmatch)}
        paths |= matches
    return paths


def _has_custom_search(callback: "pl.callbacks.ModelCheckpoint") -> bool:
    search_function = getattr(callback._find_last_checkpoints, "__func__", None)
    return search_function is not pl.callbacks.ModelCheckpoint._find_last_checkpoints


def _compile_filename_patterns(callback: "pl.callbacks.ModelCheckpoint") -> list[re.Pattern[str]]:
    """Returns one pattern for each path component of the names that ``callback`` gives its top-k files."""
    template = callback.filename or f"{{epoch}}{callback.CHECKPOINT_JOIN_CHAR}{{step}}"
    placeholder = "\0"
    prefix = rf"\g<1>{callback.CHECKPOINT_EQUALS_CHAR}" if callback.auto_insert_metric_name else ""
    components = _TEMPLATE_FIELD_PATTERN.sub(prefix + placeholder, template).split("/")
    patterns = [re.escape(component).replace(placeholder, _FORMATTED_NUMBER_PATTERN) for component in components]
    patterns[-1] += rf"(?:{re.escape(callback.CHECKPOINT_JOIN_CHAR)}v\d+)?{re.escape(callback.FILE_EXTENSION)}"
    return [re.compile(pattern) for pattern in patterns]
