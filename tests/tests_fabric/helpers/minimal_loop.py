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
"""A minimal training loop that calls the guard directly, without the `Trainer` or Fabric."""

from contextlib import nullcontext

import torch

from lightning.fabric.invalid_loss.autograd import _has_path_to_parameter
from lightning.fabric.invalid_loss.backward import _BackwardPass
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.guard import _InvalidLossGuard
from lightning.fabric.invalid_loss.history import _History
from lightning.fabric.invalid_loss.hooks import _GuardContext
from lightning.fabric.invalid_loss.optimizer_step import _OptimizerStep
from lightning.fabric.invalid_loss.policy import InvalidLossPolicy
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import _GradientScales, _RankStatus, _StepOutput
from tests_fabric.helpers.fault_schedules import compute_faulty_loss

CPU = torch.device("cpu")


class MinimalLoop:
    def __init__(self, schedule, gate=None, **settings):
        gate = gate or GradientGate(schedule.build(), RankGroup(CPU))
        self.gate = gate
        self.schedule = schedule
        self.net = gate.module
        self.index = 0
        self.optimizer = schedule.optimizer(self.net.parameters())
        policy = InvalidLossPolicy(schedule.strategy, **settings)
        context = _GuardContext(policy, True, gate.ranks, _History(), lambda: [gate], lambda: f"batch {self.index}")
        self.guard = _InvalidLossGuard(context, lambda: [self.optimizer])
        self.guard.health.start()
        self.update = _OptimizerStep(self.guard, 0, self.optimizer, precision=None)

    def run(self, ddp=None):
        """Trains on all batches. Returns, for each accumulation window, whether its optimizer step was applied."""
        applied = []
        for self.index in range(self.schedule.batch_count):
            is_window_end = (self.index + 1) % self.schedule.window_size == 0
            gradient_reason = None
            with nullcontext() if is_window_end or ddp is None else ddp.no_sync():
                batch = self.backward(ddp)
            if is_window_end:
                self.update.run(self.step)
                step_result = self.update.finish()
                gradient_reason = step_result.gradient_reason
                applied.append(not step_result.is_skipped)
                self.optimizer.zero_grad()
            if batch.reasons or gradient_reason:
                self.guard.warn_invalid(batch, gradient_reason, applied[-1] if is_window_end else None)
            self.guard.raise_error()
        return applied

    def backward(self, ddp):
        guard = self.guard
        optimizer_step = self.update
        rank = self.guard.ranks.rank
        batch = self.schedule.get_batch(rank, self.index)
        fault = self.schedule.faults.get((rank, self.index))
        loss = compute_faulty_loss(self.net, batch, fault) if ddp is None else ddp(batch, fault)
        loss = None if loss is None else loss / self.schedule.window_size
        has_graph = _has_path_to_parameter(loss, lambda leaf: isinstance(leaf, torch.nn.Parameter))
        microbatch = self.gate._check_loss(
            _StepOutput(loss, has_graph, len(batch) if self.schedule.is_weighted else None), excludes=True
        )
        gradient_scale = 1 / guard.get_weight_normalizer(microbatch)
        reduction = guard.start_status_reduction(microbatch)
        optimizer_step.parameters.rescale(optimizer_step.accumulation, _GradientScales(gradient_scale, gradient_scale))
        backward = _BackwardPass(microbatch, guard.ranks, [self.gate], optimizer_step.parameters)
        backward.start(gradient_scale).backward()
        backward.finish()
        backward.remove_hooks()
        batch_result = guard.wait_for_status(
            reduction, _RankStatus(rank, microbatch.verdict.reason, microbatch.verdict.weight)
        )
        optimizer_step.accumulation.add(batch_result.global_window, batch_result.local_window)
        guard.publish_result(batch_result)
        return batch_result

    def step(self):
        self.update.close_window()
        self.update.check_gradients(may_differ=False)
        self.update.abort_if_skipped()
        self.optimizer.step()
        self.optimizer.param_groups[0]["lr"] *= 0.95
