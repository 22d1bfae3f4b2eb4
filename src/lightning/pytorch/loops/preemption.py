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
"""Decides where the loops stop after ``SIGTERM`` or SLURM's requeue signal."""

import logging
import time
import uuid
from contextlib import nullcontext, suppress
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

import lightning.pytorch as pl
from lightning.fabric.utilities.distributed import _distributed_is_initialized
from lightning.fabric.utilities.seed import _collect_rng_states
from lightning.pytorch.loops.loader_recovery import _WorkerDeathMonitor
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_prefixed_message, rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.shutdown import _can_save_on_exception
from lightning.pytorch.utilities.store_barrier import _get_poll_interval, _StoreChannel

log = logging.getLogger(__name__)

_BARRIER_TIMEOUT_SECONDS = 3
_MAX_BARRIER_ATTEMPTS = 2  # a rank that was inside a step's collective misses the first attempt
_FINISH_TIMEOUT_SECONDS = 10
_SIGNAL_FLAG = "signal"

# The checkpoint key of a validation that the resumed run has to repeat, and its values
_PENDING_VALIDATION_KEY = "pending_validation"
_INTERRUPTED = "interrupted"
_POSTPONED = "postponed"


class _ValidationPostponed(BaseException):
    """Leaves a validation that runs inside an accumulation window."""


class _Preemption:
    """Carries a signal from its handler to a point where all ranks can stop and save.

    A handler only records the signal. In training, the other ranks learn of it from a collective that every batch
    makes anyway. Validation has no such collective, so there they learn of it from the process group's store.

    Attributes:
        channel: Connects the ranks of the current call of ``fit``, ``validate``, ``test`` or ``predict``, if there are
            several.
        is_agreed: Whether every rank is known to stop at the next opportunity.
        is_requeue_requested: Whether this rank has received SLURM's requeue signal.
        is_rank_local_save: Whether a save must not wait for the other ranks.
        can_rank_zero_save: Whether rank 0, which may have callbacks of its own, may save after an exception.
        worker_deaths: Defers the error for a ``DataLoader`` worker that the signal has killed.

    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._pending_validation: str | None = None
        self._is_validation_due = False
        self._reset()

    def _reset(self) -> None:
        self.channel: _StoreChannel | None = None
        self.is_agreed = False
        self.is_requeue_requested = False
        self.is_rank_local_save = False
        self.can_rank_zero_save = False
        self.worker_deaths = _WorkerDeathMonitor()
        self._has_reduced_signal = False
        self._barrier_attempts: dict[str, int] = {}
        self._last_poll_time = time.monotonic()
        self._rng_fingerprint: str | None = None
        self._finish_deadline: float | None = None

    def on_stage_start(self) -> None:
        """Resets the state when the signal handlers are registered. Every rank must call this."""
        self._reset()
        trainer = self._trainer
        if _distributed_is_initialized() and 1 < trainer.world_size == torch.distributed.get_world_size():
            local_values = (uuid.uuid4().hex, _can_save_on_exception(trainer))
            run_id, self.can_rank_zero_save = trainer.strategy.broadcast(local_values)
            self.channel = _StoreChannel(run_id)

    def stop_if_signalled(self) -> None:
        """Raises ``SIGTERMException`` if this rank may stop for a signal, at a point outside any window."""
        stops_alone = self.channel is None or self._trainer.state.fn != TrainerFn.FITTING
        if self.is_agreed or (stops_alone and self._trainer.received_sigterm):
            raise SIGTERMException

    def on_requeue_signal(self, signum: int) -> None:
        """Handles SLURM's requeue signal like ``SIGTERM``. The job is requeued after the loops have stopped."""
        log.info(rank_prefixed_message(f"Received the requeue signal: {signum}", self._trainer.local_rank))
        self.is_requeue_requested = True
        self._trainer._signal_connector.received_sigterm = True
        self.worker_deaths.install()

    def _mark_agreed(self) -> None:
        """Records that all ranks have learned of a signal at this same point."""
        self.is_agreed = True
        self._trainer._signal_connector.received_sigterm = True

    def state_dict(self) -> dict[str, str]:
        """Returns the entries to add to the epoch loop's state."""
        return {} if self._pending_validation is None else {_PENDING_VALIDATION_KEY: self._pending_validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads those entries from the epoch loop's state."""
        self._pending_validation = state_dict.get(_PENDING_VALIDATION_KEY)

    # Training

    def on_signal_reduced(self, has_any_rank_received: bool) -> None:
        """Takes the result of a collective that tells all ranks whether any of them has received a signal."""
        self._has_reduced_signal = True
        if has_any_rank_received:
            self._mark_agreed()

    def should_stop_before_batch(self, signal_count: float) -> bool:
        """Returns whether an unprotected run stops now, given the number of ranks that have received a signal."""
        self.on_signal_reduced(signal_count > 0)
        return self.is_agreed and self.should_stop_after_batch()

    def should_stop_after_batch(self) -> bool:
        """Returns whether a signal ends training now."""
        return self._trainer.received_sigterm and not self._needs_agreement() and not self._is_in_window()

    def should_stop_after_epoch(self) -> bool:
        """Returns whether a signal ends training now. It waits for ``on_train_end`` if nothing else is left."""
        trainer = self._trainer
        if not trainer.received_sigterm or (self._needs_agreement() and not self._try_to_agree("epoch end")):
            return False
        epoch_count = trainer.fit_loop.epoch_progress.current.processed
        is_done = trainer.max_epochs == epoch_count or 0 <= trainer.max_steps <= trainer.global_step
        return not (is_done and _has_train_end_hook(trainer))  # a resumed run would not call it

    def stop_for_loader_error(self) -> None:
        """Raises ``SIGTERMException`` if all ranks can stop in place of reading the next batch."""
        trainer = self._trainer
        if trainer.state.stage != RunningStage.TRAINING:
            can_stop = self._leave_evaluation()
        else:
            can_stop = not self._is_in_window() and self._try_to_agree("training batch")
        if can_stop:
            raise SIGTERMException

    def _needs_agreement(self) -> bool:
        """Returns whether other ranks may not know of the signal, which also holds before a run's first batch."""
        # A strategy with its own backend has no channel. Only a reduction shows that it and the loop carry the signal.
        return not self.is_agreed and (self.channel is not None or self._has_reduced_signal)

    def _is_in_window(self) -> bool:
        """Returns whether training must continue. In manual optimization, an epoch's end also ends the window."""
        fit_loop = self._trainer.fit_loop
        return fit_loop._resume.is_in_window() and not fit_loop.epoch_loop.batch_progress.is_last_batch

    def _try_to_agree(self, location: str, extra_seconds: float = 0.0) -> bool:
        """Returns whether all ranks arrive at ``location`` after the current training batch, within a timeout."""
        if self.channel is None:
            return True
        name = f"{location}/{self._trainer.fit_loop.total_batch_idx}"
        attempt = self._barrier_attempts.get(name, 0) + 1
        self._barrier_attempts[name] = attempt
        if attempt > _MAX_BARRIER_ATTEMPTS:
            return False
        self.channel.set_flag(_SIGNAL_FLAG)
        if not self.channel.try_barrier(f"{name}/{attempt}", _BARRIER_TIMEOUT_SECONDS + extra_seconds):
            return False
        self._mark_agreed()
        return True

    # Evaluation

    def should_validate(self, is_due: bool) -> bool:
        """Returns whether to validate after this batch: if that ``is_due``, or a signal has cut a validation short."""
        self._is_validation_due = is_due
        return is_due or (self._pending_validation is not None and not self._is_in_window())

    def run_validation(self) -> None:
        """Runs the validation loop inside ``fit``.

        Raises:
            SIGTERMException: If the run stops before or during the validation, which a resumed run then repeats.

        """
        if self._pending_validation is not None and self.should_stop_after_batch():
            raise SIGTERMException
        # A postponed validation has already drawn its loader's seed, at the batch where it was due.
        is_repetition = self._pending_validation == _POSTPONED and not self._is_validation_due
        self._pending_validation = None
        self._rng_fingerprint = None
        self._finish_deadline = None
        self._last_poll_time = time.monotonic()
        with suppress(_ValidationPostponed), isolate_rng() if is_repetition else nullcontext():
            self._trainer.fit_loop.epoch_loop.val_loop.run()

    def should_stop_evaluation(self, is_last_batch: bool) -> bool:
        """Returns whether a signal ends the evaluation or prediction loop after the current batch."""
        if is_last_batch:
            return False
        now = time.monotonic()
        elapsed_seconds = now - self._last_poll_time
        has_signal = self._trainer.received_sigterm
        if not has_signal and self.channel is not None and self._trainer.state.fn == TrainerFn.FITTING:
            if elapsed_seconds < _get_poll_interval():
                return False
            has_signal = self.channel.has_flag(_SIGNAL_FLAG)
        self._last_poll_time = now
        if not has_signal:
            return False
        if self._finish_deadline is not None and now < self._finish_deadline:
            return False
        if self._rng_fingerprint is None and self._is_validating_in_window():
            self._rng_fingerprint = _get_rng_fingerprint()  # the next batch shows whether validating changes it
            return False
        # Another rank may have just started a batch, which takes about as long as this rank's did.
        return self._leave_evaluation(extra_seconds=elapsed_seconds)

    def _leave_evaluation(self, extra_seconds: float = 0.0) -> bool:
        """Returns whether this rank may stop the run in the middle of an evaluation loop.

        Raises:
            _ValidationPostponed: If all ranks leave the validation to finish their accumulation window first.

        """
        trainer = self._trainer
        if trainer.state.fn != TrainerFn.FITTING:
            return True
        if not self._try_to_agree("validation" if self._finish_deadline is None else "finish deadline", extra_seconds):
            return False
        if trainer.sanity_checking:
            return True
        if self._is_in_window():
            self._postpone_validation()
            return False
        if trainer.strategy.reduce_boolean_decision(trainer.fit_loop._resume.has_other_weights(), all=False):
            _call_validation_end_hooks(trainer)  # they swap the trained weights back in
        self._pending_validation = _INTERRUPTED
        return True

    def _is_validating_in_window(self) -> bool:
        trainer = self._trainer
        return trainer.state.fn == TrainerFn.FITTING and trainer.validating and self._is_in_window()

    def _postpone_validation(self) -> None:
        """Moves the validation to the end of the accumulation window, because a checkpoint holds no gradients.

        That would change the random numbers of later training batches if the rest of the validation draws some. Such
        a validation first gets a few seconds to finish, and this method returns. Every rank must call it.

        Raises:
            _ValidationPostponed: To leave the validation.

        """
        trainer = self._trainer
        if self._finish_deadline is None:
            has_several_loaders = trainer.fit_loop.epoch_loop.val_loop.num_dataloaders > 1  # each draws a seed
            has_drawn = self._rng_fingerprint != _get_rng_fingerprint()
            if trainer.strategy.reduce_boolean_decision(has_several_loaders or has_drawn, all=False):
                self._finish_deadline = time.monotonic() + _FINISH_TIMEOUT_SECONDS
                return
        rank_zero_warn(
            f"A signal has interrupted the validation after training batch {trainer.fit_loop.batch_idx}, in the middle"
            " of an accumulation window. The resumed run validates at the end of that window instead. If the"
            " validation draws random numbers or controls training, the weights will differ from an uninterrupted"
            " run's. To avoid that, make `val_check_interval` a multiple of `accumulate_grad_batches`."
        )
        _call_validation_end_hooks(trainer)
        self._pending_validation = _POSTPONED
        raise _ValidationPostponed


def _get_rng_fingerprint() -> str:
    """Returns a value that changes whenever a global random number generator is used."""
    return repr(apply_to_collection(_collect_rng_states(), Tensor, Tensor.tolist))


def _call_validation_end_hooks(trainer: "pl.Trainer") -> None:
    """Lets the hooks undo what they did for an unfinished validation, and discards its logged values.

    ``ModelCheckpoint`` and ``EarlyStopping`` are not called, because they would take those values for a result.

    """
    val_loop = trainer.fit_loop.epoch_loop.val_loop
    connector = trainer._logger_connector
    callback_metrics = dict(connector._callback_metrics)
    connector.epoch_end_reached()
    for hook_name in ("on_validation_epoch_end", "on_validation_end"):
        pl.trainer.call._call_callback_hooks(trainer, hook_name, monitoring_callbacks=False)
        pl.trainer.call._call_lightning_module_hook(trainer, hook_name)
    pl.trainer.call._call_strategy_hook(trainer, "on_validation_end")
    val_loop._on_evaluation_model_train()
    val_loop._logged_outputs = []
    connector.reset_results()
    connector._callback_metrics.clear()
    connector._callback_metrics.update(callback_metrics)


def _has_train_end_hook(trainer: "pl.Trainer") -> bool:
    """Returns whether the module, a user's callback or a weight average implements ``on_train_end``."""
    if is_overridden("on_train_end", trainer.lightning_module, pl.LightningModule):
        return True
    for callback in trainer.callbacks:
        if isinstance(callback, (pl.callbacks.WeightAveraging, pl.callbacks.StochasticWeightAveraging)):
            return True
        is_built_in = getattr(callback.on_train_end, "__module__", "").startswith(pl.callbacks.__name__)
        if not is_built_in and not isinstance(callback, pl.callbacks.ProgressBar):
            return True
    return False
