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
"""Reads a run's weights, optimizers, loss scale and progress, whichever strategy and loop it uses."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.gates import DistributedRankGroup, RankGroup, deepspeed_internals, fsdp_internals
from lightning.fabric.invalid_loss.grad_scaler_internals import _get_enabled_scaler
from lightning.fabric.invalid_loss.tensor_ops import _get_local_tensor, _get_optimizer_parameters
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature


class _StrategyAdapter:
    """The adapter for strategies in which every rank holds the whole model: a single device and DDP.

    Attributes:
        is_sharded: Whether every forward pass makes collectives to gather parameters.

    """

    is_sharded = False

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.trainer = trainer
        self.strategy = trainer.strategy
        self.module = trainer.lightning_module
        rank_group_class = DistributedRankGroup if trainer.world_size > 1 else RankGroup
        self._rank_group = rank_group_class(self.strategy.root_device)

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's ``value``, in rank order. Every rank must call this."""
        return self._rank_group.all_gather_object(value)

    def gather_first_nonempty(self, value: str | None) -> str | None:
        """Returns the non-empty ``value`` of the lowest rank that has one. Every rank must call this."""
        return next(filter(None, self.all_gather(value)), None)

    def get_unsupported_reason(self) -> str | None:
        """Describes the first feature that prevents a rollback and its remedy, or returns ``None``."""
        if is_param_in_hook_signature(self.module.training_step, "dataloader_iter", explicit=True):
            return (
                "`training_step(dataloader_iter)`, because it cannot rerun such a step on the same batch. Use"
                " `training_step(batch)`"
            )
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if is_lazy(tensor) or tensor.is_meta:
                return f"`{name}`, which is uninitialized. Initialize it before training, for example in `setup`"
            if tensor.requires_grad and not _is_plain_tensor(tensor):
                return (
                    f"`{name}`, which is a trainable `{type(tensor).__name__}`. Freeze it, train a plain"
                    " `torch.Tensor` instead"
                )
        for optimizer in self.get_optimizers():
            if not isinstance(optimizer, Optimizer) or not hasattr(optimizer, "state"):
                return (
                    f"`{type(optimizer).__name__}`, whose state it cannot copy. Use a `torch.optim.Optimizer` with a"
                    " `state` attribute"
                )
        return None

    def get_local_shard(self, parameter: Tensor) -> Tensor:
        """Returns the tensor in which this rank holds ``parameter`` after :meth:`expose_shards`."""
        return parameter.detach()

    def get_optimized_tensors(self) -> list[Tensor]:
        """Returns the tensors that the optimizers update: parameters or their master weights."""
        return [tensor for optimizer in self.get_optimizers() for tensor in _get_optimizer_parameters(optimizer)]

    def get_optimizers(self) -> list[Any]:
        """Returns the optimizers that hold the learning rates, without Lightning's wrapper."""
        return [
            optimizer.optimizer if isinstance(optimizer, pl.core.optimizer.LightningOptimizer) else optimizer
            for optimizer in self.strategy.optimizers
        ]

    def unscale_loss(self, loss: Tensor) -> Tensor:
        """Divides the ``loss`` of ``on_before_backward`` by the loss scale, without a device synchronization."""
        scaler = _get_enabled_scaler(self.strategy.precision_plugin)
        if scaler is None:
            return loss
        return loss / scaler.scale(torch.ones((), device=loss.device))

    def get_loss_scale_state(self) -> Any:
        """Returns the state of the loss scaler, or ``None`` if the run has none."""
        scaler = _get_enabled_scaler(self.strategy.precision_plugin)
        return None if scaler is None else scaler.state_dict()

    def set_loss_scale_state(self, state: Any) -> None:
        """Loads a ``state`` from :meth:`get_loss_scale_state`."""
        scaler = _get_enabled_scaler(self.strategy.precision_plugin)
        if scaler is not None:
            scaler.load_state_dict(state)

    def run_training_step(self, *args: Any) -> Any:
        """Calls ``training_step`` without DDP's wrapper, which would broadcast buffers and expect a backward pass."""
        with self.strategy.precision_plugin.train_step_context():
            return self.module.training_step(*args)

    def reshard_parameters(self) -> None:
        """Frees the full parameters that a forward pass has gathered, which would hide a change to the shards."""

    def expose_shards(self) -> None:
        """Makes the module's parameters the objects that the optimizers hold."""
        self.reshard_parameters()

    def abort_forward(self) -> None:
        """Resets the strategy's state after an exception in a forward pass."""

    def is_at_step_boundary(self, has_stepped: bool) -> bool:
        """Returns whether no gradient is being accumulated, given whether the last batch counted an optimizer step."""
        return has_stepped


class _ShardedAdapter(_StrategyAdapter):
    """The adapter for FSDP2 and tensor parallelism."""

    is_sharded = True

    @override
    def run_training_step(self, *args: Any) -> Any:
        return self.strategy.training_step(*args)

    @override
    def reshard_parameters(self) -> None:
        for module in fsdp_internals._get_fully_sharded_modules(self.module):
            module.reshard()

    @override
    def abort_forward(self) -> None:
        fsdp_internals._abort_forward(fsdp_internals._get_fully_sharded_modules(self.module))


class _FSDPAdapter(_ShardedAdapter):
    """The adapter for ``FSDPStrategy``."""

    @override
    def get_unsupported_reason(self) -> str | None:
        if name := fsdp_internals._find_missing_fsdp_attribute(self._get_units()):
            return f"PyTorch {torch.__version__}, whose FSDP has no `{name}`. Use a version that the manual lists"
        return super().get_unsupported_reason()

    @override
    def reshard_parameters(self) -> None:
        for unit in self._get_units():
            fsdp_internals._reshard_unit(unit)

    def _get_units(self) -> list[Any]:
        """Returns the FSDP units that have parameters."""
        assert self.strategy.model is not None
        units = fsdp_internals._get_units(self.strategy.model)
        return [unit for unit in units.values() if fsdp_internals._has_parameters(unit)]


class _DeepSpeedAdapter(_ShardedAdapter):
    """The adapter for ``DeepSpeedStrategy``, at every ZeRO stage."""

    @property
    def _engine(self) -> Any:
        return self.strategy.model

    @override
    def get_unsupported_reason(self) -> str | None:
        feature = deepspeed_internals._get_unsupported_feature(self._engine, self.trainer.world_size)
        if getattr(self._engine.optimizer, "zero_hpz_partition_size", 1) > 1:
            feature = "DeepSpeed's `zero_hpz_partition_size`"
        if any(getattr(parameter, "nvme_swapper", None) is not None for parameter in self.module.parameters()):
            feature = "DeepSpeed's parameter offload to NVMe"
        if feature:
            return f"{feature}. Train without that feature"
        return super().get_unsupported_reason()

    @override
    def get_local_shard(self, parameter: Tensor) -> Tensor:
        return deepspeed_internals._get_local_weight(parameter).detach()

    @override
    def get_optimized_tensors(self) -> list[Tensor]:
        # ZeRO 3 puts its master weights into the optimizer's parameter groups only during the step.
        master_weights = list(getattr(self._engine.optimizer, "fp32_partitioned_groups_flat", ()))
        return master_weights or super().get_optimized_tensors()

    @override
    def get_optimizers(self) -> list[Any]:
        return [self._engine.basic_optimizer]

    @override
    def get_loss_scale_state(self) -> Any:
        return deepspeed_internals._get_loss_scale(self._engine)

    @override
    def set_loss_scale_state(self, state: Any) -> None:
        if state is not None:
            deepspeed_internals._get_loss_scale_owner(self._engine.optimizer).cur_scale = state

    @override
    def reshard_parameters(self) -> None:
        if hasattr(self._engine.optimizer, "empty_partition_cache"):
            self._engine.optimizer.empty_partition_cache()

    @override
    def expose_shards(self) -> None:
        """Does nothing: the shards are always accessible, so ZeRO 3 can keep its small parameters gathered."""

    @override
    def is_at_step_boundary(self, has_stepped: bool) -> bool:
        return not deepspeed_internals._is_in_mid_window(self._engine)


def _is_plain_tensor(tensor: Tensor) -> bool:
    """Returns whether the local part of ``tensor`` is no subclass. A copy would miss a quantized weight's values."""
    return type(_get_local_tensor(tensor.detach())) is Tensor


def _create_strategy_adapter(trainer: "pl.Trainer") -> _StrategyAdapter | None:
    """Returns the adapter for the strategy of ``trainer``, or ``None`` if it is unknown where that keeps its state."""
    strategy = trainer.strategy
    if strategy.root_device.type in ("xla", "lazy", "meta"):
        return None
    if isinstance(strategy, pl.strategies.DeepSpeedStrategy):
        return _DeepSpeedAdapter(trainer)
    if isinstance(strategy, pl.strategies.FSDPStrategy):
        return _FSDPAdapter(trainer)
    if isinstance(strategy, pl.strategies.ModelParallelStrategy):
        return _ShardedAdapter(trainer)
    if isinstance(strategy, (pl.strategies.SingleDeviceStrategy, pl.strategies.DDPStrategy)):
        is_sharded = bool(fsdp_internals._get_fully_sharded_modules(trainer.lightning_module))
        return _ShardedAdapter(trainer) if is_sharded else _StrategyAdapter(trainer)
    return None


class _TrainingProgress:
    """Counts batches and optimizer steps from Lightning's progress trackers. The counts are equal on all ranks.

    Attributes:
        batch_count: The number of batches that had ended at the last :meth:`update_counts`.
        attempted_steps: The number of optimizer steps up to the last of those batches, skipped ones included.
        is_at_step_boundary: Whether that batch has left no accumulated gradient.

    """

    def __init__(self, adapter: _StrategyAdapter) -> None:
        self._adapter = adapter
        self._trainer = adapter.trainer
        self._hook_handles: list[RemovableHandle] = []
        self._unwrapped_steps = 0
        self._has_stepped = False
        self.batch_count = self._epoch_loop.batch_progress.total.processed
        self.attempted_steps = self._count_attempted_steps()
        self.is_at_step_boundary = True

    @property
    def applied_steps(self) -> int:
        """``global_step``, plus the steps that it omits: those of unwrapped optimizers and of the other loop type."""
        automatic_steps = self._epoch_loop.automatic_optimization.optim_progress.optimizer_steps
        manual_steps = self._epoch_loop.manual_optimization.optim_step_progress.total.completed
        return automatic_steps + manual_steps + self._unwrapped_steps

    @property
    def is_in_batch(self) -> bool:
        """Whether a training batch has started and is not processed yet."""
        current = self._epoch_loop.batch_progress.current
        return current.ready > current.processed

    def update_counts(self) -> bool:
        """Updates the attributes, and returns whether a batch has ended since the last call."""
        batch_count = self._epoch_loop.batch_progress.total.processed
        if batch_count == self.batch_count:
            return False
        self.batch_count = batch_count
        previous_steps = self.attempted_steps
        if self._has_stepped and self._count_attempted_steps() == previous_steps:
            self._unwrapped_steps += 1
        self._has_stepped = False
        self.attempted_steps = self._count_attempted_steps()
        self.is_at_step_boundary = self._adapter.is_at_step_boundary(self.attempted_steps != previous_steps)
        return True

    def register_step_hooks(self) -> None:
        """In manual optimization, hooks the current optimizers to detect steps that bypass Lightning's wrapper."""
        self.remove_step_hooks()
        if not self._adapter.module.automatic_optimization:
            self._hook_handles = [
                optimizer.register_step_post_hook(self._on_optimizer_step)
                for optimizer in self._adapter.get_optimizers()
            ]

    def remove_step_hooks(self) -> None:
        """Removes the hooks of :meth:`register_step_hooks`."""
        while self._hook_handles:
            self._hook_handles.pop().remove()

    @property
    def _epoch_loop(self) -> Any:
        return self._trainer.fit_loop.epoch_loop

    def _count_attempted_steps(self) -> int:
        return self.applied_steps + self._trainer.invalid_loss_stats.skipped_updates

    def _on_optimizer_step(self, *_: Any) -> None:
        self._has_stepped = True
