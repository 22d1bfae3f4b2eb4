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
"""Implements ``LightningModule.invalid_loss_strategy`` for automatic optimization."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Parameter
from torch.nn.utils import get_total_norm

import lightning.pytorch as pl
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.enums import InvalidLossStrategy
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


class _SkipOptimizerStep(BaseException):
    """Exits ``optimizer.step`` from its closure. An ``except Exception`` in user code must not catch it."""


class _InvalidLossGuard:
    """Keeps invalid losses out of the gradients, and decides whether each optimizer step is applied.

    A microbatch is one batch on one rank, and an accumulation window is all microbatches of one optimizer step. Each
    rank checks its own loss, and runs backward on a placeholder instead of an invalid one. All ranks know the number of
    invalid microbatches in the window, so they make the same decision at its end.

    """

    def __init__(
        self, trainer: "pl.Trainer", loss_strategy: InvalidLossStrategy, max_consecutive_skips: Optional[int]
    ) -> None:
        gradient_sync = trainer.strategy._create_gradient_sync()
        assert gradient_sync is not None
        modules = trainer.lightning_module.modules()
        self._trainer = trainer
        self._gradient_sync = gradient_sync
        self._loss_strategy = loss_strategy
        self._max_consecutive_skips = max_consecutive_skips
        self._norm_layers = [module for module in modules if getattr(module, "track_running_stats", False)]
        self._consecutive_skips = 0
        self._affected_step_count = 0
        # the values that are reduced at the end of the current epoch
        self._epoch_values: set[str] = set()
        # whether the current microbatch has called `all_gather(sync_grads=True)`
        self._has_collective_in_backward = False
        # the current accumulation window: the counts are global, the reasons local
        self._total_count = 0
        self._invalid_count = 0
        self._invalid_reasons: list[str] = []

    @property
    def step_was_skipped(self) -> bool:
        """Whether the most recent optimizer step was skipped."""
        return self._consecutive_skips > 0

    def run_training_step(self, kwargs: OrderedDict, batch_idx: int) -> ClosureResult:
        """Runs ``training_step``, and replaces ``closure_loss`` in the result if the loss is invalid."""
        trainer = self._trainer
        if batch_idx == 0:
            self._start_epoch()
        snapshot = [(buffer, buffer.clone()) for layer in self._norm_layers for buffer in layer.buffers()]
        if batch_idx % trainer.accumulate_grad_batches == 0 or self._total_count == 0:
            self._total_count = 0
            self._invalid_count = 0
            self._invalid_reasons = []

        output = None
        if kwargs["batch"] is None:
            self._gradient_sync.run_empty_forward()
        else:
            output = call._call_strategy_hook(trainer, "training_step", *kwargs.values())
            trainer.strategy.post_training_step()
        if isinstance(output, Mapping) and "loss" in output and output["loss"] is None:
            output = None
        result = ClosureResult.from_training_step_output(output, trainer.accumulate_grad_batches)

        parameters = set(trainer.precision_plugin.main_params(trainer.optimizers[0]))
        reason = _get_invalid_reason(result.closure_loss, parameters)
        invalid_count = self._sync_ranks(is_invalid=reason is not None, has_batch=kwargs["batch"] is not None)
        self._has_collective_in_backward = False
        self._total_count += trainer.world_size
        self._invalid_count += invalid_count
        if reason is not None:
            self._invalid_reasons.append(f"batch {batch_idx}: the loss {reason}")
        if reason is not None or invalid_count == trainer.world_size:
            result.closure_loss = self._gradient_sync.create_placeholder_loss()
            _restore_buffers(snapshot)
        return result

    def run_optimizer_step(self, step_fn: Callable[[Callable[[], Tensor]], None], closure: Closure) -> None:
        """Calls ``step_fn`` with a closure that interrupts it if the optimizer step must be skipped."""
        model = self._trainer.lightning_module
        hook_name = model._current_fx_name
        try:
            step_fn(partial(self._run_closure, closure))
        except _SkipOptimizerStep:
            model._current_fx_name = hook_name
            model.zero_grad()

    def check_collective(self, description: str, group: Optional[Any], sync_grads: bool, at_epoch_end: bool) -> None:
        """Raises ``InvalidLossError`` on all ranks if a rank has left ``training_step`` before this collective.

        For a value that is reduced ``at_epoch_end``, the ranks need to agree only on its first occurrence in the epoch.

        """
        if self._trainer.world_size == 1 or self._trainer.lightning_module._current_fx_name != "training_step":
            return
        if at_epoch_end:
            if description in self._epoch_values:
                return
            self._epoch_values.add(description)
        self._has_collective_in_backward |= sync_grads
        if group in (None, torch.distributed.group.WORLD):
            self._sync_ranks(collective=description)

    def _start_epoch(self) -> None:
        self._epoch_values.clear()
        # A hook such as `on_train_start` may have changed the model since the validation of the settings.
        reason = self._gradient_sync.get_unsupported_reason()
        if reason is not None:
            raise MisconfigurationException(f"`invalid_loss_strategy` does not support {reason}. Set it to 'off'.")

    def _sync_ranks(self, collective: Optional[str] = None, is_invalid: bool = False, has_batch: bool = True) -> int:
        """Returns the number of ranks whose microbatch is invalid.

        Each rank calls this before a ``collective`` in ``training_step``, and once after the step. So the call of a
        rank that returned early matches that of the ranks which would otherwise wait for it indefinitely.

        """
        world_size = self._trainer.world_size
        collective_count, invalid_count, backward_collective_count = self._gradient_sync.count_ranks(
            collective is not None, is_invalid, self._has_collective_in_backward
        )
        if 0 < collective_count < world_size:
            exit_cause = "left `training_step`" if has_batch else "had a `None` batch and did not run `training_step`"
            locations = self._gather_messages([f"called {collective}" if collective else exit_cause])
            raise InvalidLossError(
                f"A rank missed a collective in batch {self._trainer.fit_loop.batch_idx}: {locations}. Make the call"
                " on all ranks before `training_step` can return, and let the dataloader yield an empty batch instead"
                " of `None`. Or log the value without `sync_dist=True`."
            )
        # The placeholder loss lacks the collective of `all_gather(sync_grads=True)`, so all ranks must leave it out.
        return world_size if invalid_count and backward_collective_count else invalid_count

    def _run_closure(self, closure: Closure) -> Tensor:
        if closure._result is not None:
            raise MisconfigurationException("`invalid_loss_strategy` requires one closure call per optimizer step.")
        loss = closure()
        if not self._finalize_gradients():
            self._consecutive_skips += 1
            if self._max_consecutive_skips is not None and self._consecutive_skips > self._max_consecutive_skips:
                summary = f"Exceeded `max_consecutive_skips={self._max_consecutive_skips}`"
                raise InvalidLossError(self._format_causes(summary))
            raise _SkipOptimizerStep
        self._consecutive_skips = 0
        # For `None`, `MixedPrecision` would skip the optimizer step on this rank only.
        return torch.zeros((), device=self._trainer.strategy.root_device) if loss is None else loss

    def _finalize_gradients(self) -> bool:
        """Rescales the gradients to the mean over the valid microbatches, and returns whether to apply them."""
        trainer = self._trainer
        optimizer = trainer.optimizers[0]
        parameters = trainer.precision_plugin.main_params(optimizer)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None and parameter.numel()]
        valid_count = self._total_count - self._invalid_count
        if 0 < valid_count < self._total_count:
            for gradient in gradients:
                gradient.mul_(self._total_count / valid_count)
        # Unlike the 2-norm, the largest magnitude cannot overflow.
        (nonfinite_count,) = self._gradient_sync.count_ranks(not get_total_norm(gradients, math.inf).isfinite())
        if self._invalid_count == 0 and nonfinite_count == 0:
            return True

        required_count = 1 if self._loss_strategy == InvalidLossStrategy.NEVER_SKIP else self._total_count
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if valid_count >= required_count and nonfinite_count > 0 and scaler is not None and scaler.is_enabled():
            # An overflow is expected with loss scaling. The scaler must see it to reduce the scale.
            scaler.unscale_(optimizer)
            scaler.update()
            return False
        if self._loss_strategy == InvalidLossStrategy.RAISE:
            raise InvalidLossError(self._format_causes("Stopped by `invalid_loss_strategy='raise'`"))

        should_apply = valid_count >= required_count and nonfinite_count == 0
        self._affected_step_count += 1
        if self._affected_step_count.bit_count() == 1:  # a power of two
            message = self._format_causes(
                "Reweighted an optimizer step" if should_apply else "Skipped an optimizer step"
            )
            rank_zero_warn(f"{message} Steps with an invalid loss or gradient so far: {self._affected_step_count}.")
        return should_apply

    def _format_causes(self, summary: str) -> str:
        """Returns a message that lists the invalid losses of the accumulation window. Call it on all ranks."""
        trainer = self._trainer
        cause = self._gather_messages(self._invalid_reasons) or "a gradient is not finite"
        return f"{summary} in epoch {trainer.current_epoch} at step {trainer.global_step}: {cause}."

    def _gather_messages(self, local_messages: list[str]) -> str:
        """Returns the messages of all ranks as one string. Call it on all ranks."""
        messages = []
        for rank in range(self._trainer.world_size):
            for message in self._trainer.strategy.broadcast(local_messages, src=rank):
                messages.append(f"rank {rank}, {message}")
        return "; ".join(messages)


def _get_invalid_reason(loss: Optional[Tensor], parameters: set[Parameter]) -> Optional[str]:
    """Returns why ``loss`` is invalid, or ``None`` if it is valid. This synchronizes with the device."""
    if loss is None:
        return "is None"
    if not loss.isfinite().all():
        return f"is {loss.tolist()}"
    if not _has_path_to_parameter(loss, parameters):
        return "does not depend on a parameter of the optimizer"
    return None


def _has_path_to_parameter(loss: Tensor, parameters: set[Parameter]) -> bool:
    """Searches the graph of ``loss`` breadth-first, which usually ends after a few nodes, at the last layer."""
    nodes = [loss.grad_fn]
    visited = set()
    for node in nodes:
        if node is None or node in visited:
            continue
        # A custom function, such as a reentrant activation checkpoint, may reach parameters only during backward. DDP
        # adds one that does not.
        is_custom = isinstance(node, BackwardCFunction) and node.name() != "_DDPSinkBackward"
        if is_custom or getattr(node, "variable", None) in parameters:
            return True
        visited.add(node)
        nodes.extend(next_node for next_node, _ in node.next_functions)
    return False


@torch.no_grad()
def _restore_buffers(snapshot: list[tuple[Tensor, Tensor]]) -> None:
    for buffer, saved_value in snapshot:
        buffer.copy_(saved_value)
