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
"""Distinguishes diverged weights from harder data, by rerunning batches with the current and the snapshots' weights."""

import math
from collections import UserDict
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from lightning.pytorch.callbacks.divergence.host_copies import _HostCopy
from lightning.pytorch.callbacks.divergence.monitors import (
    _SUSPECT_MARGIN_FRACTION,
    _compute_loss_margin,
    _read_mean_losses,
)
from lightning.pytorch.callbacks.divergence.snapshot import _TrainingSnapshot, _TrainingState
from lightning.pytorch.utilities.module_isolation import (
    _call_closure_only,
    _disable_side_effects,
    _do_nothing,
    _get_step_arguments,
    _get_step_loss,
    _isolate_rerun,
    _override_attributes,
    _preserve_module_attributes,
    _StopRerun,
)
from lightning.pytorch.utilities.nested_arrays import _clone_as_leaf


class _RetainedBatch:
    """A batch that is kept for a rerun. Only its outermost container is copied, because a step may pop from it.

    Attributes:
        sequence_number: The number of earlier batches in this ``fit``. It is equal on all ranks.
        backward_count: The number of ``manual_backward`` calls in its step.

    """

    def __init__(self, data: Any, batch_idx: int, sequence_number: int) -> None:
        self.data = copy(data) if isinstance(data, (dict, list, UserDict)) else data
        self.batch_idx = batch_idx
        self.sequence_number = sequence_number
        self.backward_count = 0


@dataclass(frozen=True)
class _LossIncrease:
    """The losses of the current weights and of a snapshot on one batch.

    Attributes:
        margin_fraction: The difference of the losses divided by the margin, so that divergence begins above 1.

    """

    margin_fraction: float
    current_loss: float
    snapshot_loss: float

    @property
    def exceeds_margin(self) -> bool:
        return self.margin_fraction > 1

    @property
    def exceeds_half_margin(self) -> bool:
        return self.margin_fraction > 1 / 2

    @property
    def is_suspect(self) -> bool:
        return self.margin_fraction > _SUSPECT_MARGIN_FRACTION


class _ComparisonError(Exception):
    """The losses could not be compared. All ranks raise this together, with the same message."""


def _find_smallest_loss_increase(
    state: _TrainingState,
    snapshots: list[_TrainingSnapshot],
    batches: list[_RetainedBatch],
    first_loss: float | None,
    margin_multipliers: dict[_TrainingSnapshot, float],
) -> _LossIncrease:
    """Compares the current weights with the better snapshot. Every rank must call this, and gets the same result.

    Diverged weights have a higher loss on every batch, while a model that has adapted to other data does not. So the
    smallest increase counts, and the first batch without a suspect increase ends the comparison.

    Args:
        state: The current state of the model.
        snapshots: The snapshots to compare with, oldest first.
        batches: This rank's batches, latest first.
        first_loss: The magnitude of the loss before training.
        margin_multipliers: The factor that widens the margin, for each snapshot.

    Raises:
        _ComparisonError: If a rerun raises on any rank, or no batch gives a snapshot a finite loss.

    """
    training_modes = snapshots[-1].training_modes
    numbers_by_rank = state.adapter.all_gather([batch.sequence_number for batch in batches])
    increases: list[_LossIncrease] = []
    for batch in batches:
        if not all(batch.sequence_number in numbers for numbers in numbers_by_rank):
            continue  # The step may make collectives, so all ranks must rerun the same batch.
        current_losses = _gather_rerun_losses(state, batch, training_modes)
        increase_by_snapshot: dict[_TrainingSnapshot, _LossIncrease] = {}
        for snapshot in snapshots:
            snapshot_losses = _gather_rerun_losses(state, batch, training_modes, snapshot)
            increase = _compute_loss_increase(current_losses, snapshot_losses, first_loss, margin_multipliers[snapshot])
            if increase is not None:
                increase_by_snapshot[snapshot] = increase
        if not increase_by_snapshot:
            continue
        best_snapshot, increase = max(increase_by_snapshot.items(), key=lambda item: item[1].margin_fraction)
        snapshots = [best_snapshot]
        increases.append(increase)
        if not increase.is_suspect:
            break
    if not increases:
        raise _ComparisonError("no snapshot has a finite loss on a recent batch that all ranks have kept")
    return min(increases, key=lambda increase: increase.margin_fraction)


def _compute_loss_increase(
    current_losses: list[float], snapshot_losses: list[float], first_loss: float | None, margin_multiplier: float
) -> _LossIncrease | None:
    """Compares the means over the ranks on which the snapshot's loss is finite. Returns ``None`` if there are none."""
    ranks = [rank for rank, loss in enumerate(snapshot_losses) if math.isfinite(loss)]
    if not ranks:
        return None
    current_loss = sum(current_losses[rank] for rank in ranks) / len(ranks)
    snapshot_loss = sum(snapshot_losses[rank] for rank in ranks) / len(ranks)
    margin = margin_multiplier * _compute_loss_margin(snapshot_loss, first_loss)
    margin_fraction = (current_loss - snapshot_loss) / margin if math.isfinite(current_loss) else math.inf
    return _LossIncrease(margin_fraction, current_loss, snapshot_loss)


def _gather_rerun_losses(
    state: _TrainingState,
    batch: _RetainedBatch,
    training_modes: dict[Module, bool],
    snapshot: _TrainingSnapshot | None = None,
) -> list[float]:
    """Returns every rank's result of :func:`_compute_rerun_loss`, or raises ``_ComparisonError`` on every rank."""
    local_result: float | str
    try:
        local_result = _compute_rerun_loss(state, batch, training_modes, snapshot)
    except Exception as error:
        local_result = f"rerunning `training_step` raised {type(error).__name__}: {error}"
    results = state.adapter.all_gather(local_result)
    for result in results:
        if isinstance(result, str):
            raise _ComparisonError(result)
    return results


def _compute_rerun_loss(
    state: _TrainingState,
    batch: _RetainedBatch,
    training_modes: dict[Module, bool],
    snapshot: _TrainingSnapshot | None,
) -> float:
    """Returns this rank's loss on ``batch``, or NaN if the step has none. Raises whatever the step raises.

    Args:
        state: The state of the model. Its weights, buffers, metrics and attributes are restored afterwards.
        batch: The batch to rerun.
        training_modes: Each submodule's mode in training. The current modes differ when validation is about to start.
        snapshot: The source of the trained weights, or ``None`` for the current ones.

    """
    adapter = state.adapter
    with ExitStack() as exit_stack:
        # The step may need a graph, for a gradient penalty. A sharded model would then expect a backward pass.
        exit_stack.enter_context(_isolate_rerun(adapter.strategy.root_device, enable_grad=not adapter.is_sharded))
        adapter.reshard_parameters()
        _preserve_training_state(state, exit_stack)
        exit_stack.callback(setattr, adapter.trainer.state, "stage", adapter.trainer.state.stage)
        adapter.trainer.training = True
        for submodule in adapter.module.modules():
            submodule.training = training_modes.get(submodule, submodule.training)
        if snapshot is not None:
            snapshot.restore_tensors(state.trained_weights)
        (loss,) = _read_mean_losses([_rerun_training_step(state, batch, exit_stack)])
    return math.nan if loss is None else loss


def _rerun_training_step(state: _TrainingState, batch: _RetainedBatch, exit_stack: ExitStack) -> list[Tensor]:
    """Runs ``training_step`` without logging, backward passes or optimizer steps, and returns its losses.

    Those stay disabled until ``exit_stack`` closes.

    """
    adapter = state.adapter
    module = adapter.module
    training_step = module.training_step
    losses: list[Any] = []
    errors: list[Exception] = []

    def record_backward(loss: Tensor | None, *_: Any, **__: Any) -> None:
        losses.append(loss)
        if len(losses) >= batch.backward_count:
            raise _StopRerun  # The code after the last `manual_backward` must not run twice.

    def run_and_capture_error(*args: Any) -> None:
        """Keeps exceptions out of the strategy's wrapper, which has to finish its forward pass."""
        try:
            with suppress(_StopRerun):
                output = training_step(*args)
                if module.automatic_optimization:
                    losses.append(_get_step_loss(output))
        except Exception as error:
            errors.append(error)

    exit_stack.enter_context(_disable_side_effects(module, record_backward, zero_grad=_do_nothing))
    for optimizer in (*adapter.strategy._lightning_optimizers, *adapter.strategy.optimizers, *state.get_optimizers()):
        exit_stack.enter_context(_override_attributes(optimizer, step=_call_closure_only, zero_grad=_do_nothing))
    for config in adapter.trainer.lr_scheduler_configs:
        exit_stack.enter_context(_override_attributes(config.scheduler, step=_do_nothing))
    exit_stack.enter_context(_override_attributes(module, training_step=run_and_capture_error))

    data = apply_to_collection(batch.data, Tensor, _clone_as_leaf, allow_frozen=True)
    adapter.run_training_step(*_get_step_arguments(training_step, data, batch.batch_idx))
    if errors:
        adapter.abort_forward()
        raise errors.pop()
    return [loss.detach() for loss in losses if loss is not None]


def _preserve_training_state(state: _TrainingState, exit_stack: ExitStack) -> None:
    """Makes ``exit_stack`` restore what the submodules hold directly. State inside other objects is not restored."""
    adapter = state.adapter
    metrics = [submodule for submodule in adapter.module.modules() if isinstance(submodule, Metric)]
    metric_tensors = [value for metric in metrics for value in vars(metric).values() if isinstance(value, Tensor)]
    for tensor in (*state.get_tensors().values(), *metric_tensors):
        exit_stack.callback(_HostCopy(tensor).write_to, tensor)
    for buffer in adapter.module.buffers():
        exit_stack.callback(setattr, buffer, "data", buffer.data)
    for parameter in adapter.module.parameters():
        exit_stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        if not adapter.is_sharded:  # A sharded strategy reassigns `grad` and `data` itself.
            exit_stack.callback(setattr, parameter, "grad", parameter.grad)
            exit_stack.callback(setattr, parameter, "data", parameter.data)
            parameter.grad = None
    exit_stack.enter_context(_preserve_module_attributes(adapter.module))
    exit_stack.callback(adapter.reshard_parameters)
