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
"""Reads and writes the resume state's entry in a checkpoint, whose checksum shows the edits of a program."""

import zlib
from collections import deque
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import lightning.pytorch as pl

_CHECKPOINT_KEY = "resume"
_RESUME_FORMAT_VERSION = 1


def _write_entry(trainer: "pl.Trainer", checkpoint: dict[str, Any], rank_states: list[dict[str, Any] | None]) -> None:
    """Stores ``rank_states`` in ``checkpoint``, with the format's version and the checksum of the position."""
    fit_loop = trainer.fit_loop
    # The progress is taken from the loops, so that an edit in `on_save_checkpoint` is detected too.
    progress_state = fit_loop.epoch_loop.state_dict(prefix="epoch_loop.")
    progress_state["epoch_progress"] = fit_loop.epoch_progress.state_dict()
    checkpoint["loops"][_CHECKPOINT_KEY] = {
        "version": _RESUME_FORMAT_VERSION,
        "ranks": rank_states,
        "checksum": _compute_position_checksum(progress_state, _get_loop_entry(checkpoint, "fit_loop")),
    }


def _get_rank_states(checkpoint: dict[str, Any]) -> list[dict[str, Any] | None]:
    """Returns the resume state of each rank, or an empty list if ``checkpoint`` has none in a known format."""
    entry = _get_loop_entry(checkpoint, _CHECKPOINT_KEY)
    return entry["ranks"] if entry and entry["version"] <= _RESUME_FORMAT_VERSION else []


def _get_expected_checksum(checkpoint: dict[str, Any]) -> int:
    """Returns the stored checksum of ``checkpoint``, or that of its current content if it has none."""
    checksum = _get_loop_entry(checkpoint, _CHECKPOINT_KEY).get("checksum")
    return _compute_checkpoint_checksum(checkpoint) if checksum is None else checksum


def _is_edited(checkpoint: dict[str, Any], expected_checksum: int | None) -> bool:
    """Returns whether the progress or a loader state in ``checkpoint`` no longer matches ``expected_checksum``."""
    return expected_checksum not in (None, _compute_checkpoint_checksum(checkpoint))


def _compute_checkpoint_checksum(checkpoint: dict[str, Any]) -> int:
    fit_loop_state = _get_loop_entry(checkpoint, "fit_loop")
    return _compute_position_checksum(fit_loop_state, fit_loop_state)


def _compute_position_checksum(progress_state: Mapping[str, Any], fit_loop_state: Mapping[str, Any]) -> int:
    """Returns a checksum that is unchanged by saving and loading.

    Args:
        progress_state: A ``state_dict`` of the fit loop, from which the progress trackers are taken.
        fit_loop_state: A ``state_dict`` of the fit loop, from which the loader states are taken.

    """
    progress = {key: value for key, value in progress_state.items() if key.endswith("progress")}
    return _compute_checksum([progress, _get_loader_states(fit_loop_state)])


def _compute_checksum(value: Any) -> int:
    return zlib.crc32(repr(_to_builtin_types(value)).encode())


def _get_loop_entry(checkpoint: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Returns ``checkpoint["loops"][key]``, or an empty dictionary if the program has removed or replaced it."""
    loops = checkpoint.get("loops")
    if not isinstance(loops, Mapping):
        return {}
    return loops.get(key) or {}


def _get_loader_states(fit_loop_state: Mapping[str, Any]) -> list[dict[str, Any]]:
    return (fit_loop_state.get("state_dict") or {}).get("combined_loader") or []


def _to_builtin_types(value: Any) -> Any:
    """Returns ``value`` as nested lists of primitive values. An object of an unknown type becomes its type's name."""
    if value is None or isinstance(value, (int, float, str, bytes)):
        return value
    if isinstance(value, Mapping):
        return sorted(map(_to_builtin_types, value.items()), key=lambda item: repr(item[0]))
    if isinstance(value, (set, frozenset)):
        return sorted(map(_to_builtin_types, value), key=repr)
    if isinstance(value, (list, tuple, deque)):
        return [_to_builtin_types(item) for item in value]
    if is_dataclass(value):
        return _to_builtin_types(getattr(value, "__dict__", None))
    if hasattr(value, "tolist") and str(getattr(value, "dtype", "")) != "object":  # tensors and NumPy arrays
        return value.tolist()
    return type(value).__name__
