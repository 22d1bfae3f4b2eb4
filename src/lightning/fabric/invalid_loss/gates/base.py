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
"""The public gates: the base class, and the gate for a strategy that averages gradients by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning.fabric.invalid_loss.autograd import (
    _create_dummy_loss,
    _GradientHooks,
    _has_reentrant_checkpoint,
    _ZeroingGradientHooks,
)
from lightning.fabric.invalid_loss.grad_scaler_internals import _LossScale
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import Slot, _LossStatus, _StepOutput
from lightning.fabric.invalid_loss.tensor_ops import _get_gradients, _scale_tensors


class GradientGate:
    """Turns a strategy's plain mean of gradients into a weighted mean over the valid microbatches.

    The strategy reduces gradients as usual. The gate excludes the gradient of an invalid microbatch from that mean, and
    rescales the result. Every rank calls :meth:`start_backward` and :meth:`finish_backward` for each backward pass,
    whether or not its microbatch is valid. This base class supports a single process.

    Args:
        module: The model, without the strategy's wrapper.
        ranks: The processes that train it.

    Attributes:
        overlaps_vote: Whether the status all-reduce of ``ranks`` may be in flight during backward.
        votes_on_gradients: Whether the ranks may hold different gradients after the reduction, so that the gradient
            norm must be all-reduced.

    Raises:
        ValueError: If this class itself is instantiated for several processes.

    """

    overlaps_vote = True
    votes_on_gradients = False
    # The loss scale of a strategy that scales the loss by itself.
    _loss_scale: _LossScale | None = None
    # Whether each rank holds only a shard of the parameters or their gradients.
    _is_sharded = False
    # Whether the strategy reduces the gradients in autograd hooks that wait for every parameter, as DDP does.
    _reduces_in_hooks = False
    # Whether the strategy supports a backward pass that reaches no parameter, provided that all ranks run one.
    _supports_empty_backward = False

    def __init__(self, module: Module, ranks: RankGroup) -> None:
        if type(self) is GradientGate and ranks.world_size > 1:
            raise ValueError(
                f"`GradientGate` supports a single process, but got `ranks.world_size={ranks.world_size}`. Use"
                " `DataParallelGate` for several."
            )
        self.module = module
        self.ranks = ranks
        self.gradient_hooks = _GradientHooks()
        self._reduced_ids = set(map(id, module.parameters()))

    def unsupported(self, policy: Any, optimizers: Sequence[Any]) -> str | None:
        """Returns the name of a feature that prevents applying ``policy`` to ``optimizers``, or ``None``."""
        if self.ranks.device.type in ("xla", "lazy", "meta"):
            return f"`{self.ranks.device.type}` devices, which do not run eagerly"
        if any(hasattr(parameter, "_in_backward_optimizers") for parameter in self.module.parameters()):
            return "an optimizer that runs during backward"
        for parameter in self.module.parameters():
            hooks = getattr(parameter, "_post_accumulate_grad_hooks", None)
            if hooks and not all(map(self._is_strategy_hook, hooks.values())):
                return "`register_post_accumulate_grad_hook`, which can run an optimizer during backward"
        return self._get_unsupported_mode()

    def needs_graph(self) -> str | None:
        """Returns the name of a layer or strategy whose collectives a rank without a graph would miss, or ``None``."""
        return None

    @property
    def syncs_backward(self) -> bool:
        """Whether the next backward pass reduces gradients."""
        return True

    def reduces(self, parameter: Tensor) -> bool:
        """Returns whether the gradient of ``parameter`` is averaged over the ranks."""
        return id(parameter) in self._reduced_ids

    def prepare_forward(self) -> None:
        """Runs the collectives at the start of the next forward pass in advance, so that the pass omits them."""

    def skip_forward(self, started: bool = False) -> None:
        """Runs the collectives around a forward pass that this rank skips, or has aborted if ``started`` is true."""

    def start_backward(self, slot: Slot, tensor: Tensor) -> Tensor:
        """Returns the tensor to call backward on. ``tensor`` is the weighted loss, or a zero with the same graph."""
        return tensor

    def finish_backward(self, slot: Slot) -> None:
        """Completes this rank's part of the gradient reduction, after backward has returned or raised."""

    def gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Returns the tensors in which this rank holds the reduced gradients of ``parameters``."""
        return _get_gradients(parameters)

    def rescale(self, parameters: Sequence[Tensor], factor: float) -> None:
        """Multiplies the reduced gradients of ``parameters`` by ``factor``."""
        _scale_tensors(self.gradients(parameters), factor)

    def skip_update(self, optimizer: Any, nonfinite: bool) -> None:
        """Called instead of the step of ``optimizer``. ``nonfinite`` is true if NaN may have been reduced."""

    def release(self) -> None:
        """Drops the reference to the strategy's wrapper at the end of the run."""

    # The methods below are not public. Their defaults suit a strategy that replicates the model and keeps no state.

    def _get_unsupported_mode(self) -> str | None:
        """Returns the name of an active unsupported mode that a program can enable at any time, or ``None``."""
        return None

    def _check_loss(self, step_output: _StepOutput, excludes: bool) -> Slot:
        """Returns this rank's microbatch with its loss status. ``excludes`` must be the same on every rank."""
        status = _LossStatus(step_output)
        if status.valid is not True and (torch.is_anomaly_enabled() or type(step_output.loss) is not Tensor):
            status.resolve()
        return Slot(status, step_output.loss, excludes)

    def _exclude_gradients(self, slot: Slot, parameters: Sequence[Tensor]) -> None:
        """Registers hooks that exclude the gradients of ``slot`` if it is invalid. Backward may have started."""
        self.gradient_hooks.intercept_gradients(parameters, slot.must_drop)

    def _is_strategy_hook(self, hook: Callable) -> bool:
        """Returns whether the post-accumulate-grad ``hook`` is part of the strategy's reduction."""
        return False

    def _get_parameters(self) -> list[Tensor]:
        """Returns the parameters as optimizers hold them, even while the model holds substitutes."""
        return list(self.module.parameters())

    def _get_named_weights(self) -> dict[str, Tensor]:
        """Returns the tensors in which this rank holds the parameters, by name. This makes no collective."""
        return dict(self.module.named_parameters())

    def _get_substitutes(self) -> list[tuple[Tensor, Tensor]]:
        """Returns each parameter that does not appear in graphs, paired with the tensor that appears instead."""
        return []

    def _has_ignored_parameters(self) -> bool:
        """Returns whether the user has excluded some parameters from the strategy's reduction."""
        return False

    def _get_engine(self) -> Any | None:
        """Returns the DeepSpeed engine, which runs backward and ends accumulation windows by itself, or ``None``."""
        return None

    def _owns_optimizer(self, optimizer: Any) -> bool:
        """Returns whether ``optimizer`` is the strategy's own wrapper, which steps all parameters of the model."""
        return False

    def _get_inner_optimizer(self, optimizer: Any) -> Any:
        """Returns the optimizer that takes step hooks: the one inside the strategy's wrapper, or else ``optimizer``."""
        return optimizer

    @property
    def _is_recording(self) -> bool:
        """Whether the strategy records the next backward pass as the pattern for all later ones."""
        return False

    def _sync_until_recorded(self) -> None:
        """Overrides ``no_sync`` for the next backward pass, if the strategy has yet to record a static graph."""

    def _cancels_backward(self) -> bool:
        """Returns whether the started backward pass must not run, because it would be recorded as the static graph."""
        return False

    def _is_reducing(self) -> bool:
        """Returns whether a reduction has started and still waits for gradients."""
        return False

    def _find_unused_parameters(self) -> list[str] | None:
        """Returns the names of the parameters that a started reduction waits for, or ``None`` if none is waiting."""
        return None

    def _reset_failed_reduction(self) -> None:
        """Discards a reduction that an exception in backward has interrupted. Every rank must call this."""

    def _record_backward(self, window: object, parameters: Sequence[Tensor]) -> None:
        """Called after a backward pass, with an object that identifies the accumulation window of ``parameters``."""

    def _describe_lost_gradients(self, parameters: Sequence[Tensor]) -> str | None:
        """Returns the cause if offloading has let a backward pass overwrite the gradients of an earlier one."""
        return None

    def _discard_gradients(self) -> None:
        """Clears the gradients that the strategy keeps outside ``parameter.grad``, which ``zero_grad`` misses."""

    def _broadcast_buffers(self, source_rank: int) -> None:
        """Copies the buffers from ``source_rank``, if the strategy keeps them equal. Every rank must call this."""


class DataParallelGate(GradientGate):
    """The gate of a strategy that keeps a whole model on each rank, and averages ``parameter.grad`` itself.

    A rank with an invalid microbatch still runs backward, and each trainable parameter receives a zero gradient. So the
    strategy's hooks fire and its collectives match, even if that rank has no loss. Lightning then rescales the mean.

    A strategy that averages in its ``backward`` or ``post_backward`` uses this class unchanged. Any other overrides
    :meth:`synchronize`. The further public members are ``module``, ``ranks``, :meth:`unsupported`, :meth:`needs_graph`,
    :meth:`skip_update` and :attr:`syncs_backward`.

    Args:
        module: The model, without the strategy's wrapper.
        ranks: The processes that train it.

    Example::

        class MyStrategy(ParallelStrategy):
            def invalid_loss_gate(self, model):
                return DataParallelGate(model, DistributedRankGroup(self.root_device))

    """

    # The strategy may have communicators of its own, and NCCL allows only one to be active at a time.
    overlaps_vote = False
    # Nothing verifies that the strategy has averaged the gradients by the time that their norm is checked.
    votes_on_gradients = True

    def __init__(self, module: Module, ranks: RankGroup) -> None:
        super().__init__(module, ranks)
        self.gradient_hooks = _ZeroingGradientHooks(torch.zeros_like)

    def synchronize(self) -> None:
        """Finishes averaging the gradients, so that no collective reads or writes them any more.

        Every rank calls this after backward, also if the step is going to be skipped. Automatic optimization omits the
        call in batches that only accumulate. Other loops omit it while :attr:`syncs_backward` is false.

        """

    @override
    def needs_graph(self) -> str | None:
        if self.ranks.world_size <= 1:
            return None
        for module in self.module.modules():
            if module.training and type(module).__name__.endswith("SyncBatchNorm"):
                return "`SyncBatchNorm`"
            is_sparse = getattr(module, "sparse", False) is True
            if is_sparse and any(parameter.requires_grad for parameter in module.parameters()):
                return "a layer with sparse gradients"
        return None

    @override
    def reduces(self, parameter: Tensor) -> bool:
        return True

    @override
    def start_backward(self, slot: Slot, tensor: Tensor) -> Tensor:
        if slot.may_fail or not slot.known_valid:
            self._exclude_gradients(slot, ())
        # The zeros are sent in the same backward pass, because the strategy may reduce as soon as that returns. A
        # reentrant checkpoint runs a nested backward pass, so its parameters would be reached twice.
        if slot.known_valid is False and not self.needs_graph() and not _has_reentrant_checkpoint(tensor):
            parameters = self._get_trainable_parameters()
            if parameters:
                return tensor + _create_dummy_loss(parameters).to(tensor)
        return tensor

    @override
    def finish_backward(self, slot: Slot) -> None:
        if not slot.is_valid() and not self.needs_graph():
            # Parameters are unreached if backward has raised, or if the status was unknown in `start_backward`.
            call_counts = self.gradient_hooks.call_counts
            unreached = [parameter for parameter in self._get_trainable_parameters() if not call_counts[id(parameter)]]
            if unreached:
                _create_dummy_loss(unreached).backward()
        if self.syncs_backward and not slot.accumulates:
            self.synchronize()

    @override
    def _exclude_gradients(self, slot: Slot, parameters: Sequence[Tensor]) -> None:
        self.gradient_hooks.intercept_gradients(self._get_trainable_parameters(), slot.must_drop)

    @override
    def _is_strategy_hook(self, hook: Callable) -> bool:
        return True

    def _get_trainable_parameters(self) -> list[Tensor]:
        return [
            parameter for parameter in self.module.parameters() if parameter.requires_grad and not is_lazy(parameter)
        ]
