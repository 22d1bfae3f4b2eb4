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
"""Derives the state of this rank, and the progress of its loops, from the states in a checkpoint."""

from copy import deepcopy
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops.progress import _ProcessedTracker
from lightning.pytorch.loops.resume import logged_values
from lightning.pytorch.loops.resume.diagnostics import _AFTER_EPOCH, _Phase
from lightning.pytorch.loops.resume.recorder import _is_epoch_finished
from lightning.pytorch.loops.resume.resharding import _is_shared_order
from lightning.pytorch.utilities.rng_state import _get_rng_state, _serialize_rng_state

_RANK_LOCAL_KEYS = ("random", "data", "monitored", "monitored_dtypes", "logged")


def _has_global_order(state: dict[str, Any], world_size: int) -> bool:
    """Returns whether ``state`` describes one order of the samples that all ``world_size`` ranks have shared."""
    order = state["data"].get("order")
    return order is not None and (world_size == 1 or order["replica_count"] > 1)


def _create_rank_states(trainer: "pl.Trainer", shared_state: dict[str, Any], saved_states: list[Any]) -> list[Any]:
    """Returns a state for each rank of this run, from those of a run on another number of ranks.

    Each rank keeps the RNG state that the program has given it, so that no two ranks or workers draw alike.

    """
    rng_state = _serialize_rng_state(_get_rng_state(trainer.strategy.root_device))
    saved_data = shared_state["data"]
    data = {**saved_data, "random": {"request": saved_data["random"]["request"], "iter": rng_state}}
    if not _is_epoch_finished(shared_state):
        data["loaders"] = []  # so the data counts as changed, unless the epoch can be sharded anew
        orders = [state["data"]["order"] for state in saved_states if state and state["data"].get("order")]
        data["order"] = {**saved_data["order"], "is_resharded": True, "is_shared": _is_shared_order(orders)}
    elif any(length is not None for length, *_ in saved_data["loaders"]):
        data["loaders"] = []  # even at an equal length, a saved state is a position in a shard of another size
    states = (saved_states + [None] * trainer.world_size)[: trainer.world_size]
    local_state = states[trainer.global_rank] or {"logged": {}}
    states[trainer.global_rank] = {**local_state, "random": rng_state, "data": data}
    return states


def _combine_rank_states(
    trainer: "pl.Trainer", shared_state: dict[str, Any], rank_states: list[Any], program_rng_state: dict[str, Any]
) -> dict[str, Any]:
    """Combines the position of rank 0, which the loops' progress has too, with the data of this rank.

    A rank whose state is missing in ``rank_states`` continues with ``program_rng_state``.

    """
    local_state = rank_states[trainer.global_rank] or {"random": _serialize_rng_state(program_rng_state)}
    state = {**shared_state, **{key: local_state[key] for key in _RANK_LOCAL_KEYS if key in local_state}}
    state["logged"] = logged_values._align_results_states(
        state.get("logged", {}), [rank_state.get("logged", {}) for rank_state in filter(None, rank_states)]
    )
    has_called_end_hooks = trainer.fit_loop.epoch_progress.current.processed > state["epoch"]
    state.setdefault("is_closed", state["phase"] == _Phase.BETWEEN_BATCHES and has_called_end_hooks)
    return state


def _restore_progress(trainer: "pl.Trainer", state: dict[str, Any]) -> None:
    """Sets the progress to one of two cases: an epoch is about to start, or the next batch of an epoch is."""
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    is_epoch_open = state["phase"] not in _AFTER_EPOCH
    finished_count = state["epochs_done"]
    started_count = finished_count + is_epoch_open
    fit_loop.epoch_progress.total = _ProcessedTracker(
        ready=started_count, started=started_count, processed=finished_count, completed=finished_count
    )
    fit_loop.epoch_progress.current = deepcopy(fit_loop.epoch_progress.total)
    batch_progress = epoch_loop.batch_progress
    unfinished_count = batch_progress.current.ready - batch_progress.current.processed
    for tracker in (batch_progress.total, batch_progress.current):
        tracker.completed = tracker.ready - unfinished_count
        tracker.reset_on_restart()
    batch_progress.is_last_batch = state["is_last_batch"]
    if state["phase"] == _Phase.IN_VALIDATION:
        validation_progress = epoch_loop.val_loop.batch_progress
        validation_progress.total.increment_by(-validation_progress.current.completed)
        validation_progress.reset_on_run()
    fit_loop._combined_loader_states_to_load = []
    fit_loop._restarting = is_epoch_open
    epoch_loop._restarting = is_epoch_open


def _is_fit_done(trainer: "pl.Trainer") -> bool:
    """Returns the same as ``_FitLoop.done`` for loaders that have batches, without its messages."""
    fit_loop = trainer.fit_loop
    epoch_count = fit_loop.epoch_progress.current.processed
    has_reached_max_epochs = fit_loop.max_epochs is not None and 0 <= fit_loop.max_epochs <= epoch_count
    has_reached_max_steps = 0 <= trainer.max_steps <= trainer.global_step
    return has_reached_max_epochs or has_reached_max_steps or (trainer.should_stop and fit_loop._can_stop_early)
