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
"""Wraps the model in a new ``DistributedDataParallel`` when a finetuning callback has unfrozen parameters."""

from collections.abc import Generator
from contextlib import contextmanager

import torch
from torch.nn.parallel import DistributedDataParallel

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.gates.ddp_internals import (
    _get_comm_hook_states,
    _get_reduced_parameter_ids,
    _transfer_hooks,
)
from lightning.fabric.invalid_loss.rank_group import DistributedRankGroup
from lightning.fabric.strategies.frozen_parameters import _get_unreduced_parameters


def _rewrap_after_unfreezing(trainer: "pl.Trainer") -> None:
    """Makes DDP reduce the parameters that have been unfrozen, if the trainer has a finetuning callback.

    Every rank calls this before an epoch's first batch, which is after ``on_train_epoch_start`` and after a resume has
    restored what was frozen. With such a callback, it makes one all-gather.

    """
    strategy = trainer.strategy
    ddp = strategy.model
    if not isinstance(strategy, pl.strategies.DDPStrategy) or not isinstance(ddp, DistributedDataParallel):
        return
    is_finetuning = any(isinstance(callback, pl.callbacks.BaseFinetuning) for callback in trainer.callbacks)
    if not is_finetuning or trainer.world_size == 1:
        return
    unfrozen_names = [name for name, parameter in _get_unreduced_parameters(ddp).items() if parameter.requires_grad]
    names_by_rank = DistributedRankGroup(strategy.root_device).all_gather_object(unfrozen_names)
    # DDP needs the same parameters on every rank. Where they differ, its forward pass warns about them.
    if not unfrozen_names or any(names != unfrozen_names for names in names_by_rank):
        return

    with _preserve_buffers(ddp), _unfreeze_reduced_parameters(ddp):
        strategy.model = ddp.module
        strategy.configure_ddp()
        _get_reduced_parameter_ids(strategy.model)  # records them before any is frozen again
    strategy._pl_static_graph_delay_done = False
    assert isinstance(strategy.model, DistributedDataParallel)
    _transfer_hooks(ddp, strategy.model)
    _restart_gradient_compression(strategy.model)


@contextmanager
def _preserve_buffers(ddp: DistributedDataParallel) -> Generator[None, None, None]:
    """Undoes a new wrapper's broadcast of the buffers, if the program keeps them local to each rank."""
    buffers = [] if ddp.broadcast_buffers else list(ddp.module.buffers())
    saved_values = [buffer.clone() for buffer in buffers]
    yield
    with torch.no_grad():
        for buffer, saved_value in zip(buffers, saved_values):
            buffer.copy_(saved_value)


@contextmanager
def _unfreeze_reduced_parameters(ddp: DistributedDataParallel) -> Generator[None, None, None]:
    """Makes a new wrapper go on reducing the parameters that are frozen for now, if it can leave them unused."""
    reduced_ids = _get_reduced_parameter_ids(ddp) if ddp.find_unused_parameters else set()
    frozen = [
        parameter
        for parameter in ddp.module.parameters()
        if id(parameter) in reduced_ids and not parameter.requires_grad
    ]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def _restart_gradient_compression(ddp: DistributedDataParallel) -> None:
    """Clears PowerSGD's per-bucket state, and delays compression until the new wrapper has rebuilt its buckets."""
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

    for state in _get_comm_hook_states(ddp):
        if isinstance(state, PowerSGDState):
            state.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + 2)
            state.error_dict.clear()
            state.p_memory_dict.clear()
            state.q_memory_dict.clear()
