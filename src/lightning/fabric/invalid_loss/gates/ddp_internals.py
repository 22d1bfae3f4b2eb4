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
"""All uses of the private attributes of ``DistributedDataParallel``.

Compare this file with ``torch/nn/parallel/distributed.py`` when a new version of PyTorch is to be supported.

"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

_REDUCED_PARAMETER_IDS: WeakKeyDictionary[Module, set[int]] = WeakKeyDictionary()


def _get_reduced_parameter_ids(ddp: Module | None) -> set[int]:
    """Returns the ``id`` of each parameter that ``ddp`` averages, or an empty set if it is no DDP wrapper.

    DDP selects the parameters in its constructor, so make the first call before any is frozen or unfrozen.

    """
    if not isinstance(ddp, DistributedDataParallel):
        return set()
    if ddp not in _REDUCED_PARAMETER_IDS:
        # DDP's reducer builds names in this way, so a parameter of the root module is ignored only as ".name".
        _REDUCED_PARAMETER_IDS[ddp] = {
            id(parameter)
            for prefix, module in ddp.module.named_modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and f"{prefix}.{name}" not in ddp.parameters_to_ignore
        }
    return _REDUCED_PARAMETER_IDS[ddp]


def _get_unsupported_reduction(ddp: DistributedDataParallel) -> str | None:
    """Returns the name of a feature with which ``ddp`` does not just average gradients in buckets, or ``None``."""
    hook_name = ddp._get_ddp_logging_data().get("comm_hook", "")
    if "post_localSGD" in hook_name:
        return "post-localSGD"
    if "hook_then_optimizer" in hook_name or "hook_with_zero" in hook_name:
        return "an optimizer that runs during backward"
    if ddp._delay_all_reduce_params:
        return "DDP's `delay_all_reduce_named_params`"
    if ddp.mixed_precision is not None:
        return "DDP's own `mixed_precision`"
    if ddp._use_python_reducer:
        return "DDP's Python reducer"
    return None


def _get_comm_hook_states(ddp: DistributedDataParallel) -> list[Any]:
    """Returns the state object of each communication hook."""
    return [state for _, state in ddp._comm_hooks]


def _rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Runs the next forward pass's bucket rebuild, a collective that is due once DDP knows the gradient order."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def _should_broadcast_buffers(ddp: DistributedDataParallel) -> bool:
    """Returns whether the next forward pass broadcasts the buffers, unless a user's buffer hook controls that."""
    return ddp.will_sync_module_buffers() and "buffer_hook" not in vars(ddp)


@torch.no_grad()
def _broadcast_buffers(ddp: DistributedDataParallel, source_rank: int) -> None:
    """Broadcasts the buffers from ``source_rank``. Every rank must call this."""
    ddp._assign_modules_buffers()
    if ddp.modules_buffers:
        # Writing through `data` keeps the version counter, which a graph that has saved a buffer checks.
        buffers = [buffer.data for buffer in ddp.modules_buffers]
        ddp._distributed_broadcast_coalesced(buffers, ddp.broadcast_bucket_size, source_rank)


def _broadcast_buffers_early(ddp: DistributedDataParallel) -> None:
    """Runs the next forward pass's buffer broadcast now, and disables it for that pass."""
    _broadcast_buffers(ddp, 0)
    ddp.require_forward_param_sync = False  # The forward pass sets it again.


def _is_reducing(ddp: DistributedDataParallel) -> bool:
    """Returns whether the reducer has received some gradients and waits for the others."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def _begin_forward(ddp: DistributedDataParallel) -> None:
    """Runs the part of DDP's forward that precedes the model's, which broadcasts buffers and rebuilds buckets."""
    ddp._pre_forward(None)


def _end_forward(ddp: DistributedDataParallel) -> None:
    """Runs the part of DDP's forward that follows the model's, which prepares the reducer for backward."""
    ddp._post_forward(None)


def _expect_gradients_from(ddp: DistributedDataParallel, output: Tensor) -> None:
    """Makes DDP reduce in the next backward pass, and repeats the search for unused parameters from ``output``."""
    ddp.reducer.prepare_for_backward([output])


def _reset_reducer(ddp: DistributedDataParallel) -> bool:
    """Discards an unfinished reduction. Returns false for a static graph, whose reducer cannot be reset."""
    if ddp.static_graph:
        return False
    ddp.reducer._reset_state()
    ddp._has_rebuilt_buckets = False
    return True


def _flush_first_static_iteration(ddp: DistributedDataParallel) -> None:
    """Starts the delayed all-reduce of a static graph's first iteration, if backward did not pass DDP's sink."""
    if not ddp._static_graph_delay_allreduce_enqueued:
        ddp._static_graph_delay_allreduce_enqueued = True
        ddp.reducer._delay_all_reduce()


def _transfer_hooks(previous: DistributedDataParallel, current: DistributedDataParallel) -> None:
    """Removes the autograd hooks of a replaced wrapper, and gives its communication hook and mode to the new one."""
    previous._remove_autograd_hooks()
    if not current._comm_hooks:
        for hook, state in previous._comm_hooks:
            current.register_comm_hook(state, hook)
    if getattr(previous, "require_manual_backward_finalization", False):  # new in torch 2.16
        setattr(current, "require_manual_backward_finalization", True)
