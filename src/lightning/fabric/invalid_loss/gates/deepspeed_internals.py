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
"""All uses of the private attributes of DeepSpeed.

Each of DeepSpeed's optimizer wrappers stores its gradients differently, and has an accessor class here. Attributes that
only some versions have are read with a default.

"""

from collections.abc import Iterable
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch.nn import Parameter
from typing_extensions import override

from lightning.fabric.invalid_loss.tensor_ops import _get_dense_values, _get_gradients, _scale_tensors, _zero_tensors

_ENGINE_ATTRIBUTES = ("micro_steps", "skipped_steps", "losses", "basic_optimizer", "dp_world_size", "_step_applied")
_STAGE_3_PARTITIONS_ATTRIBUTE = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"


class _GradientAccessor:
    """Reads, scales and discards an engine's gradients. Without ZeRO, they are those of the model's parameters.

    Attributes:
        required_attributes: The attributes of the optimizer wrapper that this class uses.
        offload_attributes: The further ones that it uses with optimizer offload.

    """

    required_attributes: tuple[str, ...] = ()
    offload_attributes: tuple[str, ...] = ()

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.optimizer = engine.optimizer

    @property
    def is_offloaded(self) -> bool:
        """Whether the optimizer keeps its gradients on the host."""
        return False

    def get_gradients(self) -> list[Tensor]:
        """Returns the gradients that this rank's step will use. Call it after a window's last backward pass."""
        return _get_gradients(self.engine.module.parameters())

    def scale_gradients(self, factor: float) -> None:
        """Multiplies the gradients by ``factor``."""
        _scale_tensors(self.get_gradients(), factor)

    def discard_gradients(self) -> None:
        """Resets the wrapper as its step would, without changing the weights, their state or the loss scale."""
        self.engine.zero_grad()


class _Bf16GradientAccessor(_GradientAccessor):
    """For ``BF16_Optimizer``, which accumulates and reduces unpartitioned float32 copies of the gradients."""

    required_attributes = ("fp32_groups_gradients_flat",)

    @override
    def get_gradients(self) -> list[Tensor]:
        return list(self.optimizer.fp32_groups_gradients_flat)

    @override
    def discard_gradients(self) -> None:
        self.optimizer.zero_grad()


class _Stage2GradientAccessor(_GradientAccessor):
    """For ZeRO 1 and 2, in which a rank holds a partition of each parameter group."""

    required_attributes: tuple[str, ...] = ("averaged_gradients", "micro_step_id", "cpu_offload")
    offload_attributes: tuple[str, ...] = (
        "single_partition_of_fp32_groups",
        "norm_for_param_grads",
        "reset_cpu_buffers",
        "_offload_accumulated_param_ids",
        "_offload_partition_only_param_ids",
        "_offload_unpublished_param_ids",
    )

    @property
    @override
    def is_offloaded(self) -> bool:
        return bool(self.optimizer.cpu_offload)

    @override
    def get_gradients(self) -> list[Tensor]:
        if not self.is_offloaded:
            groups = self.optimizer.averaged_gradients.values()
            return [_get_dense_values(gradient) for group in groups for gradient in group or ()]
        from deepspeed.accelerator import get_accelerator

        get_accelerator().synchronize()  # The copies to the host are asynchronous.
        return _get_gradients(self._get_master_weights())

    @override
    def scale_gradients(self, factor: float) -> None:
        super().scale_gradients(factor)
        if self.is_offloaded:  # Clipping uses the norms that were computed before the copy to the host.
            norms = self.optimizer.norm_for_param_grads
            norms.update({key: norm * factor for key, norm in norms.items()})

    @override
    def discard_gradients(self) -> None:
        optimizer = self.optimizer
        if self.is_offloaded:
            self._clear_offloaded_gradients()
            optimizer._offload_accumulated_param_ids.clear()
            optimizer._offload_partition_only_param_ids.clear()
            optimizer._offload_unpublished_param_ids.clear()
        optimizer.zero_grad()
        optimizer.micro_step_id = -1
        if hasattr(optimizer, "_release_preflattened_grad_buffers"):
            optimizer._release_preflattened_grad_buffers()
        for gradients_by_group in (optimizer.averaged_gradients, getattr(optimizer, "all_grad_tensors", {})):
            gradients_by_group.update(dict.fromkeys(gradients_by_group, None))

    def _get_master_weights(self) -> Iterable[Tensor]:
        return self.optimizer.single_partition_of_fp32_groups

    def _clear_offloaded_gradients(self) -> None:
        _zero_tensors(self.get_gradients())  # A parameter that the next window does not use would keep its NaN.
        self.optimizer.reset_cpu_buffers()


class _Stage3GradientAccessor(_Stage2GradientAccessor):
    """For ZeRO 3, in which a rank holds a partition of each parameter."""

    required_attributes = (
        "averaged_gradients",
        "offload_optimizer",
        "_pre_step",
        "_partition_all_parameters",
        _STAGE_3_PARTITIONS_ATTRIBUTE,
    )
    offload_attributes = ("fp32_partitioned_groups_flat", "norm_for_param_grads", "reset_cpu_buffers")

    @property
    @override
    def is_offloaded(self) -> bool:
        return bool(self.optimizer.offload_optimizer)

    @override
    def discard_gradients(self) -> None:
        optimizer = self.optimizer
        optimizer._pre_step()
        optimizer._partition_all_parameters()
        if self.is_offloaded:
            self._clear_offloaded_gradients()
        optimizer.zero_grad()
        optimizer.averaged_gradients = {}
        _zero_tensors(list(getattr(optimizer, _STAGE_3_PARTITIONS_ATTRIBUTE).values()))

    @override
    def _get_master_weights(self) -> Iterable[Tensor]:
        return self.optimizer.fp32_partitioned_groups_flat


# Keyed by the exact class, because subclasses such as those of ZenFlow and SuperOffload step differently.
_GRADIENT_ACCESSORS = {
    "FP16_Optimizer": _GradientAccessor,
    "FP16_UnfusedOptimizer": _GradientAccessor,
    "BF16_Optimizer": _Bf16GradientAccessor,
    "DeepSpeedZeroOptimizer": _Stage2GradientAccessor,
    "DeepSpeedZeroOptimizer_Stage3": _Stage3GradientAccessor,
}


def _get_deepspeed_version() -> str:
    import deepspeed

    return deepspeed.__version__


def _has_optimizer(engine: Any) -> bool:
    """Returns false for an ``engine`` that was set up for inference, and has at most a placeholder optimizer."""
    return type(engine.optimizer).__name__ not in ("NoneType", "DummyOptim", "DeepSpeedZeRoOffload")


def _create_gradient_accessor(engine: Any) -> _GradientAccessor:
    """Returns the accessor for the optimizer wrapper of ``engine``."""
    accessor_class = _GRADIENT_ACCESSORS.get(type(engine.optimizer).__name__, _GradientAccessor)
    return accessor_class(engine)


def _get_unsupported_feature(engine: Any, world_size: int) -> str | None:
    """Returns what this module does not support in an ``engine`` that has an optimizer, or ``None``."""
    if reason := _check_version(engine):
        return reason
    optimizer = engine.optimizer
    if optimizer is not engine.basic_optimizer and type(optimizer).__name__ not in _GRADIENT_ACCESSORS:
        return f"DeepSpeed's `{type(optimizer).__name__}`"

    sequence_parallel_size = getattr(engine, "sequence_parallel_size", 1)
    if engine.pipeline_parallelism or engine.dp_world_size != world_size or sequence_parallel_size != 1:
        return "DeepSpeed's pipeline, tensor or sequence parallelism"
    inner_class = type(engine.basic_optimizer)
    is_builtin = inner_class.__module__.startswith("deepspeed.")
    if is_builtin and any(keyword in inner_class.__name__ for keyword in ("Onebit", "ZeroOne", "Muon")):
        return f"DeepSpeed's `{inner_class.__name__}`, which changes its state before the step"
    if getattr(optimizer, "swap_optimizer", False):
        return "DeepSpeed's optimizer offload to NVMe"
    if getattr(optimizer, "zeropp_loco_param", None):
        return "DeepSpeed's `zeropp_loco_param`"
    if hasattr(engine, "amp_enabled") and engine.amp_enabled():
        return "DeepSpeed's `amp`"
    if getattr(optimizer, "torch_autocast_gradscaler", None) or getattr(engine, "torch_autocast_z0_gradscaler", None):
        return "DeepSpeed's `torch_autocast` in float16"
    if hasattr(engine, "is_deepcompile_enabled") and engine.is_deepcompile_enabled():
        return "DeepSpeed's `deepcompile`"
    if hasattr(engine, "managed_gradient_accumulation") and not engine.managed_gradient_accumulation():
        return "DeepSpeed's `managed_gradient_accumulation=False`"
    return None


def _check_version(engine: Any) -> str | None:
    """Returns why the installed version of DeepSpeed is unsupported in the configuration of ``engine``, or ``None``."""
    version = _get_deepspeed_version()
    optimizer = engine.optimizer
    accessor = _create_gradient_accessor(engine)
    if type(accessor) is _Stage2GradientAccessor and accessor.is_offloaded and Version(version).release < (0, 20):
        return (
            f"the optimizer offload of ZeRO 1 and 2 in DeepSpeed {version}, which can lose accumulated gradients"
            " (upgrade to DeepSpeed 0.20.3 or newer)"
        )

    requirements = [(engine, _ENGINE_ATTRIBUTES), (optimizer, accessor.required_attributes)]
    if accessor.is_offloaded:
        requirements.append((optimizer, accessor.offload_attributes))
    if engine.fp16_enabled():
        requirements.append((optimizer, ("_update_scale",)))
        requirements.append((_get_loss_scale_owner(optimizer), ("cur_scale",)))
    for owner, names in requirements:
        for name in names:
            if not hasattr(owner, name):
                return f"DeepSpeed {version}, which has no `{type(owner).__name__}.{name}` (0.20.4 is known to work)"
    return None


def _is_in_mid_window(engine: Any) -> bool:
    """Returns whether ``engine`` has accumulated microbatches that no step has used yet."""
    return engine.micro_steps % engine.gradient_accumulation_steps() != 0


def _count_skipped_step(engine: Any) -> None:
    """Counts the batch as ``engine.step`` does, so that the next one starts an accumulation window."""
    engine.micro_steps += 1
    engine.losses = None
    engine._step_applied = False


def _get_loss_scale_owner(optimizer: Any) -> Any:
    """Returns the object that has ``cur_scale``, which depends on the wrapper and the version."""
    return getattr(optimizer, "loss_scale_config", optimizer)


def _get_loss_scale(engine: Any) -> float | None:
    """Returns the current loss scale, or ``None`` if ``engine`` does not use float16."""
    return float(_get_loss_scale_owner(engine.optimizer).cur_scale) if engine.fp16_enabled() else None


def _record_overflow(engine: Any) -> None:
    """Counts an overflow and updates the loss scale, as ``engine.step`` would."""
    engine.skipped_steps += 1
    engine.optimizer._update_scale(True)


def _get_local_weight(parameter: Tensor) -> Tensor:
    """Returns this rank's partition under ZeRO 3, where ``parameter`` is empty between uses, or else ``parameter``."""
    partition = getattr(parameter, "ds_tensor", None)
    if partition is None or not partition.is_floating_point():
        return parameter
    # The padding at the end of the last partitions can be uninitialized memory.
    offset = torch.distributed.get_rank(getattr(parameter, "ds_process_group", None)) * partition.numel()
    total_numel = getattr(parameter, "ds_numel", offset + partition.numel())
    remaining_numel = max(total_numel - offset, 0)
    return Parameter(partition.detach()[:remaining_numel], parameter.requires_grad)
