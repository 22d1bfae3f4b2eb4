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
"""Ends an interrupted run: saves, requeues the SLURM job, and keeps each rank alive until rank 0 has its file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.introspection import _is_user_override
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.strategies.launchers.grace_period import _GRACE_PERIOD, _SAVE_TIMEOUT_SECONDS
from lightning.pytorch.utilities.batch_tracking import _report_dead_workers
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.rank_zero import rank_zero_info

_RANK_ZERO_RAISE_TIMEOUT_SECONDS = 5
_RAISED_FLAG = "rank 0 raised"
_SAVED_FLAG = "rank 0 saved"

_InterruptFn = Callable[["pl.Trainer", BaseException], None]


def _with_shutdown(interrupt: _InterruptFn) -> _InterruptFn:
    """Decorates the function that calls the ``on_exception`` hooks."""

    @wraps(interrupt)
    def wrapper(trainer: "pl.Trainer", exception: BaseException) -> None:
        if not isinstance(trainer.strategy.launcher, pl.strategies.launchers._MultiProcessingLauncher):
            _shut_down_rank(trainer, exception, interrupt)
        elif isinstance(exception, SIGTERMException):
            trainer.state.status = pl.trainer.states.TrainerStatus.INTERRUPTED  # the ranks have called the hooks
        else:
            # This is the parent of the ranks. Its model is untrained, and must not replace their checkpoint.
            with _restrict_callbacks(trainer, are_checkpoints=False):
                interrupt(trainer, exception)

    return wrapper


@contextmanager
def _restrict_callbacks(trainer: "pl.Trainer", are_checkpoints: bool) -> Iterator[None]:
    """Limits ``trainer.callbacks`` to the ``Checkpoint`` callbacks, or to all others."""
    callbacks = trainer.callbacks
    trainer.callbacks = [
        callback for callback in callbacks if isinstance(callback, pl.callbacks.Checkpoint) == are_checkpoints
    ]
    try:
        yield
    finally:
        trainer.callbacks = callbacks


def _shut_down_rank(trainer: "pl.Trainer", exception: BaseException, interrupt: _InterruptFn) -> None:
    """Calls ``interrupt``, and returns when the checkpoints are written.

    A launcher kills all ranks soon after the first one has exited with an error, or with 143.

    """
    preemption = trainer._signal_connector.preemption
    is_signal = isinstance(exception, SIGTERMException)
    channel = preemption.channel
    if is_signal:
        rank_zero_info(f"Stopping at `global_step={trainer.global_step}` because of a signal.")
    if channel is not None and trainer.is_global_zero:
        channel.set_flag(_RAISED_FLAG)
    # All ranks leave `fit` together for a signal. Otherwise the other ranks may be anywhere.
    preemption.is_rank_local_save = not is_signal or trainer.state.fn != pl.trainer.states.TrainerFn.FITTING
    try:
        with _GRACE_PERIOD.extend():
            _report_dead_workers(trainer, exception)
            interrupt(trainer, exception)
            if is_signal:
                _requeue_if_requested(trainer)
            trainer.strategy.checkpoint_io.teardown()  # waits for asynchronous writes
    finally:
        preemption.is_rank_local_save = False
        preemption.channel = None
        if channel is not None and trainer.is_global_zero:
            channel.set_flag(_SAVED_FLAG)
    if channel is None or trainer.is_global_zero:
        return
    # Without a save, make no request: rank 0 may have exited with its store, and torch prints a C++ stack trace then.
    is_save_possible = is_signal or preemption.can_rank_zero_save or _can_save_on_exception(trainer)
    if is_save_possible and channel.wait_for_flag(_RAISED_FLAG, _RANK_ZERO_RAISE_TIMEOUT_SECONDS):
        channel.wait_for_flag(_SAVED_FLAG, _SAVE_TIMEOUT_SECONDS)


def _can_save_on_exception(trainer: "pl.Trainer") -> bool:
    """Returns whether this rank may write a checkpoint after an exception, which any user's ``on_exception`` may."""
    if isinstance(trainer.strategy.checkpoint_io, pl.plugins.AsyncCheckpointIO):
        return True
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, pl.callbacks.OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False):
            return True
    owners = [trainer.strategy, trainer.datamodule, *trainer.callbacks]
    return any(_is_user_override(owner, "on_exception") for owner in owners)


def _requeue_if_requested(trainer: "pl.Trainer") -> None:
    """Saves the HPC checkpoint and requeues the job, if any rank has received SLURM's requeue signal."""
    environment = trainer._accelerator_connector.cluster_environment
    if not isinstance(environment, SLURMEnvironment) or not environment.auto_requeue:
        return
    connector = trainer._signal_connector
    is_requested = connector.preemption.is_requeue_requested
    if not _is_rank_local_save(trainer):
        is_requested = trainer.strategy.reduce_boolean_decision(is_requested, all=False)
    if is_requested:
        # Without a frame, the handler does its work at once.
        connector._slurm_sigusr_handler_fn(environment.requeue_signal, None)  # type: ignore[arg-type]


def _is_rank_local_save(trainer: "pl.Trainer") -> bool:
    """Returns whether a save must not wait for the other ranks."""
    return trainer._signal_connector.preemption.is_rank_local_save is True  # a mock has any attribute


def _barrier_after_save(trainer: "pl.Trainer") -> None:
    """Makes the barrier that ends a save, unless the save is rank-local."""
    if not _is_rank_local_save(trainer):
        trainer.strategy.barrier("Trainer.save_checkpoint")
