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
"""The interface through which optional features take part in the batches of a guarded run."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lightning.fabric.invalid_loss.device_transfer import _stack_on_device
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.history import _History
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import (
    _BatchResult,
    _OptimizerStepResult,
    _RankMessages,
    _StatusReduction,
    _StepOutput,
)


class _GuardContext(NamedTuple):
    """What the hooks know about one ``fit``, or about the lifetime of one ``Fabric``.

    Attributes:
        policy: The settings.
        strict: Whether the user chose a strategy. If not, a program that works without the guard keeps its behavior.
        ranks: The processes of the run.
        history: The counts and the persistent state.
        get_gates: Returns a gate for each model.
        format_location: Returns the position of the current batch, for messages.

    """

    policy: InvalidLossPolicy
    strict: bool
    ranks: RankGroup
    history: _History
    get_gates: Callable[[], list[GradientGate]]
    format_location: Callable[[], str]

    @property
    def is_sharded(self) -> bool:
        """Whether any model of the run is sharded."""
        return any([gate._is_sharded for gate in self.get_gates()])  # noqa: C419  a list is faster

    def is_true_on_any_rank(self, flag: bool) -> bool:
        """Returns whether ``flag`` is true on any rank. Every rank must call this.

        Unlike an all-gather of objects, it leaves gloo's thread nothing to free when the run ends.

        """
        flags = _stack_on_device([float(flag)], self.ranks.device)
        self.ranks.all_reduce(flags)()
        return bool(flags.item())

    def get_persistent_state(self, key: str, default: Any) -> Any:
        """Returns the mutable value that checkpoints store under ``key``, after setting it to ``default`` if absent."""
        return self.history.persistent_state.setdefault(key, default)


class _LimitExceededError(Exception):
    """Raised by a hook when skipping has not helped. Unlike ``InvalidLossError``, a rollback may still recover."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause, advice)
        self.cause = cause
        self.advice = advice


class _GuardHook:
    """The base class of the features that a guard calls. The methods are listed in the order of their calls.

    A hook gets the run's context and not the guard, and only its overridden methods are called.

    All ranks call the methods that take a result, messages or a persistent state at the same point. So these may make
    collectives, and may end the run by raising ``InvalidLossError`` or ``_LimitExceededError`` on every rank. The other
    hooks are still called then.

    ``Fabric`` has no batches or epochs. It calls :meth:`adjust_step_output`, the two methods for backward messages and
    the three for results, and treats each backward call as a batch.

    """

    def __init__(self, context: _GuardContext) -> None:
        self.context = context

    def on_batch_start(self) -> None:
        """Called before ``on_train_batch_start``."""

    def on_missing_batch(self) -> None:
        """Called in place of ``on_train_batch_start`` on a rank that runs automatic optimization without a batch."""

    def on_before_forward(self) -> None:
        """Called before ``training_step``, which an optimizer may evaluate several times for one batch."""

    def adjust_step_output(self, step_output: _StepOutput) -> _StepOutput:
        """Returns the loss, the weight and the threshold that are to be checked in place of ``step_output``.

        Every loop calls this before backward: once for each ``training_step`` of automatic optimization, and once for
        each backward call of manual optimization or ``Fabric``.

        """
        return step_output

    def get_backward_messages(self) -> Mapping[str, Any]:
        """Returns messages for the other ranks before a backward call of ``Fabric`` or of manual optimization."""
        return {}

    def on_backward_messages(self, messages: _RankMessages) -> None:
        """Called after that backward call, with the ``messages`` of each rank. Empty if nothing was gathered."""

    def get_messages(self) -> Mapping[str, Any]:
        """Returns messages for the other ranks, which get them in the batch's result at the cost of an all-gather."""
        return {}

    def on_before_backward(self, reduction: _StatusReduction) -> None:
        """Called before a backward pass with which the status all-reduce ``reduction`` overlaps."""

    def on_loss_result(self, result: _BatchResult) -> None:
        """Called for each checked loss. A batch of manual optimization can have several, and a cancelled one none."""

    def on_batch_result(self, result: _BatchResult) -> None:
        """Called once per batch. In automatic optimization, that is between backward and the optimizer step."""

    def on_invalid_closure_rerun(self, result: _BatchResult) -> None:
        """Called when an optimizer has evaluated its closure again for a batch whose ``result`` is invalid."""

    def on_optimizer_step_result(self, result: _OptimizerStepResult) -> None:
        """Called after an optimizer step has been applied or skipped."""

    def on_step_end(self) -> None:
        """Called before ``on_train_batch_end``."""

    def on_batch_end(self) -> None:
        """Called after ``on_train_batch_end``."""

    def on_rollback(self, persistent_state: dict[str, Any]) -> None:
        """Called between two optimizer steps when earlier weights were restored, with the state of their time."""

    def on_epoch_end(self) -> None:
        """Called before ``on_train_epoch_end``."""

    def teardown(self) -> None:
        """Called last. After an exception, the ranks may be at different points, so this must make no collective."""


class _HookRegistry(dict[str, list[_GuardHook]]):
    """Maps the name of each method of :class:`_GuardHook` to the hooks that override it, in their order."""

    def __init__(self) -> None:
        super().__init__({name: [] for name in vars(_GuardHook) if not name.startswith("_")})

    def register(self, *hooks: _GuardHook) -> None:
        """Appends ``hooks``. Every rank must register the same ones in the same order."""
        for name, overriding_hooks in self.items():
            overriding_hooks += [hook for hook in hooks if getattr(type(hook), name) is not getattr(_GuardHook, name)]
