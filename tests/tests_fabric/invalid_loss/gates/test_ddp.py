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
import os

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from lightning.fabric.invalid_loss.gates.ddp import _DDPGate
from tests_fabric.helpers.fault_schedules import (
    FaultSchedule,
    both_strategies,
    compute_faulty_loss,
    compute_reference,
    distribute_faults,
    flatten_parameters,
)
from tests_fabric.helpers.minimal_loop import CPU, MinimalLoop
from tests_fabric.helpers.ranks import TIMEOUT, assert_all_raise, run_on_ranks


class FaultInjectionModule(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, batch, fault):
        return compute_faulty_loss(self.net, batch, fault)


def create_gate(schedule):
    if not torch.distributed.is_initialized():
        rank = int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("gloo", rank=rank, world_size=schedule.world_size, timeout=TIMEOUT)
    return _DDPGate(DistributedDataParallel(FaultInjectionModule(schedule.build()), **(schedule.ddp or {})), CPU)


def train_with_gate(schedule):
    gate = create_gate(schedule)
    MinimalLoop(schedule, gate).run(gate.ddp)
    return flatten_parameters(gate.module)


@both_strategies
@pytest.mark.parametrize("ddp", [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}])
def test_step_equals_mean_over_valid_microbatches(strategy, ddp):
    faults = ["none", "nan_input", "nan_from_head", "constant", "nan_gradient"]
    schedules = [
        FaultSchedule(strategy, distribute_faults(fault), 3, batch_count=8, window_size=2, is_weighted=True, ddp=ddp)
        for fault in faults
    ]
    references = run_on_ranks(1, lambda: [compute_reference(schedule).weights for schedule in schedules])[0]
    for weights in run_on_ranks(3, lambda: list(map(train_with_gate, schedules))):
        torch.testing.assert_close(weights, references, rtol=0, atol=1e-10)


def test_ranks_with_different_skip_counts_all_raise():
    def job():
        schedule = FaultSchedule("skip_if_any")
        gate = create_gate(schedule)
        loop = MinimalLoop(schedule, gate)
        loop.guard.skipped_step_count = gate.ranks.rank
        loop.run(gate.ddp)

    assert_all_raise(2, job, "InvalidLossError", "no longer agree on which optimizer steps were applied")
