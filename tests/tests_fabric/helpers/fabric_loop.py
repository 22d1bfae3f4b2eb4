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
"""Runs a fault schedule in a Fabric training loop."""

from dataclasses import astuple

import torch

from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from tests_fabric.helpers.fault_schedules import (
    TrainingResult,
    assert_results_match,
    compute_faulty_loss,
    compute_reference,
    flatten_parameters,
)
from tests_fabric.helpers.ranks import TIMEOUT, run_on_ranks


def launch_fabric(schedule, **options):
    strategy = DDPStrategy(timeout=TIMEOUT, **(schedule.ddp or {})) if schedule.world_size > 1 else "auto"
    defaults = {"strategy": strategy, "invalid_loss_strategy": schedule.strategy}
    fabric = Fabric(accelerator="cpu", devices=schedule.world_size, **{**defaults, **options})
    fabric.launch()
    return fabric


class LossFunction:
    """Computes the schedule's losses with a network that Fabric has wrapped."""

    def __init__(self, schedule, fabric, net):
        self.schedule = schedule
        self.net = net
        self.rank = fabric.global_rank
        self.device = fabric.device

    def get_fault(self, index):
        fault = self.schedule.faults.get((self.rank, index))
        return {"none_batch": "none", "sum_of_leaf": "leaf"}.get(fault, fault)

    def __call__(self, index):
        return compute_faulty_loss(
            self.net, self.schedule.get_batch(self.rank, index).to(self.device), self.get_fault(index)
        )


def fit_fabric(schedule, no_sync=True, **options):
    fabric = launch_fabric(schedule, **options)
    net = schedule.build()
    step_count = 0
    model, optimizer = fabric.setup(net, schedule.optimizer(net.parameters()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    losses = LossFunction(schedule, fabric, model)
    for index in [*range(schedule.batch_count)] * schedule.epoch_count:
        is_window_end = (index + 1) % schedule.window_size == 0 or index + 1 == schedule.batch_count
        with fabric.no_backward_sync(model, enabled=no_sync and not is_window_end):
            loss = losses(index)
            weight = len(schedule.get_batch(fabric.global_rank, index)) if schedule.is_weighted else None
            weight = 0 if losses.get_fault(index) == "zero_weight" else weight
            fabric.backward(None if loss is None else loss / schedule.window_size, loss_weight=weight)
        if is_window_end:
            if schedule.clip_threshold is not None:
                fabric.clip_gradients(model, optimizer, max_norm=schedule.clip_threshold)
            optimizer.step()
            optimizer.zero_grad()
            if not optimizer.step_was_skipped:
                scheduler.step()
                step_count += 1
    buffers = {name: buffer.clone() for name, buffer in net.named_buffers()}
    return TrainingResult(
        flatten_parameters(net),
        step_count,
        optimizer.param_groups[0]["lr"],
        astuple(fabric.invalid_loss_stats),
        buffers,
    )


def assert_fabric_matches_reference(schedule, tolerance=1e-10, **options):
    results = run_on_ranks(schedule.world_size, lambda: fit_fabric(schedule, **options))
    return assert_results_match(results, run_on_ranks(1, lambda: compute_reference(schedule))[0], tolerance)
