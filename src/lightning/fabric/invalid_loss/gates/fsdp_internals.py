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
"""All uses of the private attributes of ``FullyShardedDataParallel`` and of FSDP2.

A *unit* is a ``FullyShardedDataParallel`` wrapper, and a *group* is an ``FSDPParamGroup`` of FSDP2. Compare this file
with ``_flat_param.py`` and ``_fully_shard/`` in ``torch/distributed/fsdp`` when a new version of PyTorch is to be
supported.

"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

_WRAPPER_ATTRIBUTES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_UNIT_ATTRIBUTES = ("_flat_param", "_sync_gradients", "process_group", "cpu_offload", "compute_device")
_FLAT_PARAMETER_ATTRIBUTES = ("_params", "_fqns", "_shard_param_infos")
_SHARD_INFO_ATTRIBUTES = ("in_shard", "offset_in_shard", "numel_in_shard")
_GROUP_ATTRIBUTES = ("fsdp_params", "mesh_info", "reduce_grads", "all_reduce_grads", "_partial_reduce_output")
_FSDP_PARAM_ATTRIBUTES = ("sharded_param", "_unsharded_param", "unsharded_accumulated_grad")


def _get_units(model: Module) -> dict[str, Any]:
    """Returns the FSDP wrappers in ``model``, by their qualified names."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    return {name: module for name, module in model.named_modules() if isinstance(module, FullyShardedDataParallel)}


def _find_missing_fsdp_attribute(units: Sequence[Any]) -> str | None:
    """Returns an attribute of ``units`` that this module needs and this version of PyTorch lacks, or ``None``."""
    for unit in units:
        for name in _UNIT_ATTRIBUTES:
            # Not `hasattr(unit, name)`, which a wrapper forwards to its module.
            if name not in vars(unit) and not hasattr(type(unit), name):
                return f"FullyShardedDataParallel.{name}"
        flat_parameter = unit._flat_param
        if flat_parameter is None:
            continue
        for name in _FLAT_PARAMETER_ATTRIBUTES:
            if not hasattr(flat_parameter, name):
                return f"FlatParameter.{name}"
        for name in _SHARD_INFO_ATTRIBUTES:
            if not all(hasattr(info, name) for info in flat_parameter._shard_param_infos):
                return f"_ShardParamInfo.{name}"
    return None


def _has_parameters(unit: Any) -> bool:
    """Returns whether ``unit`` manages parameters of its own."""
    return unit._flat_param is not None


def _get_flat_parameter(unit: Any) -> Tensor:
    """Returns the tensor that replaces the parameters of ``unit`` in graphs."""
    return unit._flat_param


def _get_optimized_parameters(unit: Any) -> list[Tensor]:
    """Returns the parameters of ``unit`` as optimizers hold them, which depends on ``use_orig_params``."""
    return list(unit._flat_param._params or [unit._flat_param])


def _get_named_shards(prefix: str, unit: Any) -> dict[str, Tensor]:
    """Returns this rank's shards of the parameters of the ``unit`` at ``prefix``, by their names before wrapping."""
    flat_parameter = unit._flat_param
    # `_local_shard` is set just before the unit is first unsharded.
    local_shard = getattr(flat_parameter, "_local_shard", flat_parameter).detach()
    originals = flat_parameter._params or [flat_parameter] * len(flat_parameter._fqns)
    shards: dict[str, Tensor] = {}
    for name, info, original in zip(flat_parameter._fqns, flat_parameter._shard_param_infos, originals):
        if info.in_shard:
            shard = local_shard[info.offset_in_shard : info.offset_in_shard + info.numel_in_shard]
            shards[_get_unwrapped_name(f"{prefix}.{name}")] = Parameter(shard, original.requires_grad)
    return shards


def _reshard_unit(unit: Any) -> None:
    """Frees the unsharded parameters of ``unit``, which a forward pass may have left allocated."""
    from torch.distributed.fsdp import _runtime_utils

    if hasattr(unit._flat_param, "_local_shard") and unit._handle.uses_sharded_strategy:
        _runtime_utils._reshard(unit, unit._handle, True)


def _get_unwrapped_name(name: str) -> str:
    """Returns the qualified ``name`` without the components that FSDP and activation checkpointing have inserted."""
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPER_ATTRIBUTES)


def _get_unit_world_size(unit: Any) -> int:
    """Returns the number of ranks over which the gradients of ``unit`` are averaged."""
    inter_node_group = vars(unit).get("_inter_node_pg")
    node_count = 1 if inter_node_group is None else inter_node_group.size()
    return unit.process_group.size() * node_count


def _is_unit_sync_enabled(unit: Any) -> bool:
    """Returns whether backward reduces the gradients of ``unit``, which is false under ``no_sync``."""
    return unit._sync_gradients


def _is_offloaded(unit: Any) -> bool:
    """Returns whether ``unit`` keeps its parameters and gradients on the host."""
    return bool(unit.cpu_offload.offload_params)


def _get_host_gradient(unit: Any) -> Tensor | None:
    """Returns the buffer that becomes the gradient of an offloaded ``unit``, or ``None`` before its first forward pass.

    FSDP assigns it after every backward pass, even one that has not used the unit.

    """
    return getattr(unit._flat_param, "_cpu_grad", None)


def _get_host_gradient_version(unit: Any) -> int:
    """Returns a number that changes when FSDP copies a gradient of ``unit`` to the host."""
    gradient = _get_host_gradient(unit)
    return 0 if gradient is None else gradient._version


def _is_gradient_overwritten(unit: Any) -> bool:
    """Returns whether backward overwrites the gradient of ``unit``, because FSDP cannot accumulate across devices."""
    return _is_offloaded(unit) and _is_unit_sync_enabled(unit) and unit.compute_device != torch.device("cpu")


def _get_fully_sharded_modules(model: Module) -> list[Any]:
    """Returns the modules of ``model`` that ``fully_shard`` has been applied to."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:  # A program that has not imported `FSDPModule` has no instance of it.
        return []
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def _get_replicated_parameters(model: Module) -> list[Tensor]:
    """Returns the parameters of ``model`` that DDP averages, in its wrapper or through ``replicate``."""
    composable_ddp = getattr(sys.modules.get("torch.distributed._composable.replicate"), "DDP", DistributedDataParallel)
    modules = [module for module in model.modules() if isinstance(module, (DistributedDataParallel, composable_ddp))]
    return [parameter for module in modules for parameter in module.parameters()]


def _find_missing_fsdp2_attribute(modules: Sequence[Any]) -> str | None:
    """Returns an attribute of FSDP2 that this module needs and this version of PyTorch lacks, or ``None``."""
    for module in modules:
        if not hasattr(module, "_get_fsdp_state"):
            return "FSDPModule._get_fsdp_state"
        if not any(hasattr(module._get_fsdp_state(), name) for name in ("_fsdp_param_groups", "_fsdp_param_group")):
            return "FSDPState._fsdp_param_groups"
    for group in _get_parameter_groups(modules):
        for name in _GROUP_ATTRIBUTES:
            if not hasattr(group, name):
                return f"FSDPParamGroup.{name}"
        if not hasattr(group.mesh_info, "mesh"):
            return "FSDPMeshInfo.mesh"
        if not group.fsdp_params:
            continue
        parameter = group.fsdp_params[0]
        # Some attributes are only declared until the first forward pass sets them.
        declared_names = getattr(type(parameter), "__annotations__", ())
        for name in _FSDP_PARAM_ATTRIBUTES:
            if name not in declared_names and not hasattr(parameter, name):
                return f"FSDPParam.{name}"
    return None


def _get_parameter_groups(modules: Sequence[Any]) -> list[Any]:
    """Returns the groups of parameters in ``modules`` that are all-gathered and reduced together, each one once."""
    groups_by_id = {}
    for state in _get_states(modules):
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        groups_by_id.update({id(group): group for group in groups if group is not None})
    return list(groups_by_id.values())


def _get_states(modules: Sequence[Any]) -> list[Any]:
    """Returns the ``FSDPState`` of each module."""
    return [module._get_fsdp_state() for module in modules]


def _has_manual_finalization(states: Sequence[Any]) -> bool:
    """Returns whether ``set_manual_backward_finalization(True)``, which is new in torch 2.16, applies to any state."""
    return True in [getattr(state._state_ctx, "manual_backward_finalization", False) for state in states]


def _abort_forward(modules: Sequence[Any]) -> None:
    """Ends a forward pass that has raised. Unlike ``reset_iter_state``, this keeps the accumulated gradients."""
    for group in _get_parameter_groups(modules):
        group.wait_for_unshard()  # Or else the next forward pass would use the prefetched parameters.
        group._training_state = type(group._training_state).IDLE
    for state in _get_states(modules):
        state._training_state = type(state._training_state).IDLE
        state._state_ctx.iter_forward_root = None
        getattr(state, "_modules_to_run_forward", set()).clear()


def _get_group_ranks(group: Any) -> list[int]:
    """Returns the global ranks over which the gradients of ``group`` are averaged."""
    return group.mesh_info.mesh.mesh.flatten().tolist()


def _get_sharded_parameters(groups: Sequence[Any]) -> list[Tensor]:
    """Returns the parameters of ``groups`` as optimizers hold them."""
    return [parameter.sharded_param for group in groups for parameter in group.fsdp_params]


def _get_unsharded_pairs(groups: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    """Returns each shard that has had a forward pass, with the unsharded parameter that replaces it in graphs."""
    return [
        (parameter.sharded_param, parameter._unsharded_param)
        for group in groups
        for parameter in group.fsdp_params
        if hasattr(parameter, "_unsharded_param")
    ]


def _is_group_sync_enabled(group: Any) -> bool:
    """Returns whether backward reduces the gradients of ``group`` over all its ranks."""
    return group.reduce_grads and group.all_reduce_grads


def _discard_unreduced_gradients(group: Any) -> None:
    """Clears the gradients that ``group`` has accumulated without gradient sync, which ``zero_grad`` misses."""
    group._partial_reduce_output = None
    for parameter in group.fsdp_params:
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None
        # From PyTorch 2.15 on, this is a read-only view of the gradient above.
        if parameter.unsharded_accumulated_grad is not None:
            parameter.unsharded_accumulated_grad = None
