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
"""Resolves the settings for invalid losses, and gives each ``fit`` its guard."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.gates.lookup import _resolve_gate
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.history import _History
from lightning.fabric.invalid_loss.monitors import _format_run_summary
from lightning.fabric.invalid_loss.policy import _AUTOMATIC_ONLY_OPTIONS, InvalidLossPolicy, _convert_to_policy
from lightning.fabric.invalid_loss.settings import _check_same_settings, _create_unsupported_error, _resolve_setting
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.loops.invalid_loss.base import _NoOpTrainingGuard
from lightning.pytorch.loops.invalid_loss.fit import _TrainingGuard
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.terminal_logging import _log_above_progress_bar

_UNSET_DESCRIPTION = "`invalid_loss_strategy` unset"
_DATA_OPTIONS = ("bad_samples", "catch", "uneven_inputs")


class _InvalidLossConnector:
    """Reads the settings from the ``Trainer`` and the module, compares them across the ranks, and creates the guard.

    Attributes:
        setting: The ``Trainer``'s argument, or else the value of the environment variable.
        history: The counts and the persistent state, which outlive a run.
        latest_guard: The guard of the current ``fit``, also while an exception ends that.
        is_suspended: Whether a trial run of the ``Tuner`` is in progress.
        readable_samples: The indices of recent valid batches of each dataset, for a loader that is created again.
        training_data_policy: The chosen policy at the time when the training loader was set up.

    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.trainer = trainer
        self.setting: InvalidLossPolicy | str | None = None
        self.history = _History()
        self.latest_guard: _InvalidLossGuard | None = None
        self.is_suspended = False
        self.readable_samples: dict[tuple, Any] = {}
        self.training_data_policy: InvalidLossPolicy | None = None
        # The policy of the current `fit`, and whether the user chose it.
        self._active_settings: tuple[InvalidLossPolicy, bool] | None = None

    def on_trainer_init(self, setting: InvalidLossPolicy | str | None) -> None:
        """Stores the ``Trainer``'s argument.

        Raises:
            MisconfigurationException: If ``setting``, or the environment variable in its place, is invalid.

        """
        if (setting := _resolve_setting(setting)) is not None:
            _convert_to_policy(setting)
        self.setting = setting

    def get_chosen_policy(self) -> InvalidLossPolicy | None:
        """Returns the policy if the user chose one that is not ``"off"``. An invalid one is reported by ``fit``."""
        try:
            policy, strict = self._active_settings or (self._read_policy(), self._is_strict)
        except MisconfigurationException:
            return None
        return policy if strict and policy.strategy != "off" else None

    @contextmanager
    def protect(self) -> Generator[None, None, None]:
        """Guards a ``fit``. Every rank enters this once the strategy has wrapped the model and has the optimizers."""
        trainer = self.trainer
        if not trainer.training:
            # An evaluation inside a `fit` keeps that guard, and is going to move the parameters.
            trainer._training_guard.reset_parameter_cache()
            yield
            return
        self.latest_guard = None
        try:
            try:
                self._start_guard()
                yield
            finally:
                training_guard = trainer._training_guard
                trainer._training_guard = _NoOpTrainingGuard()
                training_guard.teardown()
        finally:
            self._active_settings = None
            self.readable_samples = {}
            if self.latest_guard is not None:
                for line in _format_run_summary(self.history):
                    rank_zero_info(line)
        self.latest_guard = None

    @contextmanager
    def suspend(self) -> Generator[None, None, None]:
        """Hides the guard of a running ``fit`` from a nested run."""
        training_guard = self.trainer._training_guard
        latest_guard = self.latest_guard
        was_suspended = self.is_suspended
        self.trainer._training_guard = _NoOpTrainingGuard()
        self.latest_guard = None
        self.is_suspended = True
        try:
            yield
        finally:
            self.trainer._training_guard = training_guard
            self.latest_guard = latest_guard
            self.is_suspended = was_suspended

    def on_epoch_end(self) -> None:
        """Warns if the settings have changed since ``fit`` started."""
        if self._active_settings is None or self.is_suspended:
            return
        policy, was_strict = self._active_settings
        try:
            strict = self._is_strict
            has_changed = (self._read_policy(), strict) != self._active_settings and (strict or was_strict)
        except MisconfigurationException:
            has_changed = True
        if has_changed:
            rank_zero_warn(
                "The settings for invalid losses changed during `fit`, but this run continues with"
                f" {_format_settings(policy, was_strict)}. Set them no later than in `on_fit_start`."
            )

    def _start_guard(self) -> None:
        """Compares the settings of all ranks, and creates the guard unless they turn it off.

        Raises:
            MisconfigurationException: On every rank, if the settings are invalid, differ or cannot be supported.

        """
        trainer = self.trainer
        if all(isinstance(optimizer, _MockOptimizer) for optimizer in trainer.optimizers):
            return
        # The error is kept as a value, so that the ranks can exchange it and all raise.
        config_error = None
        try:
            policy = self._read_policy()
        except MisconfigurationException as error:
            policy = InvalidLossPolicy()
            config_error = str(error)
        strict = self._is_strict
        assert trainer.strategy.model is not None
        gate = _resolve_gate(trainer.strategy, trainer.strategy.model, strict)
        if gate is None or config_error:
            unsupported_reason: str | None = f"`{type(trainer.strategy).__name__}`"
        else:
            unsupported_reason = gate.unsupported(policy, trainer.optimizers)

        # This runs under "off" too, or a rank with another setting would wait for the others in vain.
        local_setup = (config_error, _format_settings(policy, strict), unsupported_reason)
        setups = [local_setup] if gate is None else gate.ranks.all_gather_object(local_setup)
        config_errors, descriptions, unsupported_reasons = zip(*setups)
        for rank, message in enumerate(config_errors):
            if message is not None:
                raise MisconfigurationException(f"On rank {rank}, {message}" if len(setups) > 1 else message)
        policy = self._resolve_common_policy(policy, descriptions)
        self._active_settings = (policy, strict)
        if policy.strategy != "off":
            self._create_guard(policy, strict, gate, next(filter(None, unsupported_reasons), None))

    def _resolve_common_policy(self, policy: InvalidLossPolicy, descriptions: Sequence[str]) -> InvalidLossPolicy:
        """Returns the policy for all ranks, given this rank's ``policy`` and the ``descriptions`` of all."""
        if not all(description.startswith(_UNSET_DESCRIPTION) for description in descriptions):
            _check_same_settings(descriptions)
            return policy
        if len(set(descriptions)) > 1:
            policy = InvalidLossPolicy()
        limit = policy.max_consecutive_skips
        module_limit = getattr(self.trainer.lightning_module, "max_consecutive_skips", limit)
        if module_limit is not limit:
            rank_zero_info(
                f"The module's `max_consecutive_skips={module_limit!r}` is ignored, because it is invalid or differs"
                f" between ranks. The limit is {limit}. To change it, set the same integer or `None` on every rank."
            )
        return policy

    def _create_guard(
        self, policy: InvalidLossPolicy, strict: bool, gate: GradientGate | None, unsupported_reason: str | None
    ) -> None:
        """Sets ``Trainer._training_guard``. An unsupported setup raises if ``strict``, and else runs unguarded."""
        trainer = self.trainer
        if not trainer.lightning_module.automatic_optimization and (
            option := policy._find_active_option(_AUTOMATIC_ONLY_OPTIONS)
        ):
            raise MisconfigurationException(
                f"`InvalidLossPolicy({option}=...)` does not work with manual optimization, where Lightning does not"
                " run the optimizers. Turn the option off, or use automatic optimization."
            )
        if unsupported_reason is not None:
            if strict:
                raise _create_unsupported_error(policy, unsupported_reason)
            rank_zero_info(
                f"Invalid losses are not handled in this run, because the guard does not work with"
                f" {unsupported_reason}."
            )
            return
        assert gate is not None
        if policy._find_active_option(_DATA_OPTIONS) and policy != self.training_data_policy:
            trainer.fit_loop._combined_loader = None  # It may have been set up before the policy was chosen.
        training_guard = _TrainingGuard(trainer, policy, gate, self.history, strict)
        trainer._training_guard = training_guard
        self.latest_guard = training_guard.guard

    def _get_setting(self) -> InvalidLossPolicy | str | None:
        """Returns the ``Trainer``'s setting, or else the module's, or ``None`` if the user has chosen neither."""
        module = self.trainer.lightning_module
        if self.setting is not None or module is None:
            return self.setting
        is_overridden = type(module).invalid_loss_strategy is not pl.LightningModule.invalid_loss_strategy
        return module.invalid_loss_strategy if is_overridden else module._invalid_loss_strategy

    @property
    def _is_strict(self) -> bool:
        """Whether the user has chosen a strategy."""
        try:
            return self._get_setting() is not None
        except MisconfigurationException:  # from a property of the module that builds an invalid policy
            return True

    def _read_policy(self) -> InvalidLossPolicy:
        """Returns this rank's current policy. Raises ``MisconfigurationException`` if a chosen one is invalid."""
        limit = getattr(self.trainer.lightning_module, "max_consecutive_skips", InvalidLossPolicy.max_consecutive_skips)
        if (setting := self._get_setting()) is not None:
            return _convert_to_policy(setting, limit)
        try:
            return InvalidLossPolicy(max_consecutive_skips=limit)
        except MisconfigurationException:  # A module that was written for upstream may use the name for anything.
            return InvalidLossPolicy()

    def __getstate__(self) -> dict[str, Any]:
        return {"trainer": self.trainer, "setting": self.setting, "history": self.history}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(state["trainer"])  # type: ignore[misc]
        self.setting = state["setting"]
        self.history = state["history"]


def _format_settings(policy: InvalidLossPolicy, strict: bool) -> str:
    """Returns the settings as text, for comparing them across the ranks and for messages."""
    if strict:
        return policy._format()
    return f"{_UNSET_DESCRIPTION}, `max_consecutive_skips` {policy.max_consecutive_skips!r}"


def _protect_stage(run_stage: Callable[["pl.Trainer"], Any]) -> Callable[["pl.Trainer"], Any]:
    """Decorates ``Trainer._run_stage``, so that the guard lives as long as that call."""

    @wraps(run_stage)
    def wrapper(trainer: "pl.Trainer") -> Any:
        with _log_above_progress_bar(trainer), trainer._invalid_loss_connector.protect():
            return run_stage(trainer)

    return wrapper
