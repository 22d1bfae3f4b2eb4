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
"""Strategies that average gradients by themselves, and use only the public gate API."""

import math
from dataclasses import astuple, replace
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from lightning.fabric import Fabric, strategies
from lightning.fabric.invalid_loss.gates import DataParallelGate, DistributedRankGroup, GradientGate, RankGroup
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    ManualFaultyModel,
    Net,
    TrainingResult,
    assert_results_match,
    compute_reference,
    distribute_faults,
    fit_schedule,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import TIMEOUT, assert_all_raise, run_on_ranks

CPU = torch.device("cpu")


def average_gradients(module):
    for parameter in module.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


class HookReducer:
    """Like Horovod, takes each gradient in a hook after `backward_count` calls, and averages in `synchronize`."""

    def __init__(self, module, backward_count):
        self.parameters = list(module.parameters())
        self.backward_count = backward_count
        self.call_counts = dict.fromkeys(self.parameters, 0)
        self.pending_gradients = {}
        for parameter in self.parameters:
            parameter.register_post_accumulate_grad_hook(self.on_gradient)

    def on_gradient(self, parameter):
        self.call_counts[parameter] += 1
        assert self.call_counts[parameter] <= self.backward_count
        if self.call_counts[parameter] == self.backward_count:
            self.pending_gradients[parameter] = parameter.grad.clone()
            parameter.grad.fill_(math.nan)

    def synchronize(self):
        assert len(set(self.call_counts.values())) == 1, "a hook has not fired"
        for parameter in self.parameters:
            gradient = self.pending_gradients.pop(parameter, parameter.grad)
            dist.all_reduce(gradient)
            parameter.grad.copy_(gradient / dist.get_world_size())
        self.call_counts = dict.fromkeys(self.parameters, 0)


class ObjectRankGroup(RankGroup):
    def all_gather_object(self, value):
        values = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values


class HookGate(DataParallelGate):
    def __init__(self, model, strategy):
        super().__init__(model, ObjectRankGroup(CPU, dist.get_rank(), dist.get_world_size()))
        self.strategy = strategy

    def synchronize(self):
        self.strategy.reducer.synchronize()

    @property
    def syncs_backward(self):
        return self.strategy.is_sync_enabled


class PostBackwardStrategy(DDPStrategy):
    def configure_ddp(self):
        pass

    def post_backward(self, closure_loss):
        average_gradients(self.model)

    def invalid_loss_gate(self, model):
        return DataParallelGate(model, DistributedRankGroup(CPU))


class HookStrategy(DDPStrategy):
    is_sync_enabled = True

    def configure_ddp(self):
        self.reducer = HookReducer(self.model, self.lightning_module.trainer.accumulate_grad_batches)

    def invalid_loss_gate(self, model):
        return HookGate(model, self)


class FabricPostBackwardStrategy(strategies.DDPStrategy):
    def setup_module(self, module):
        self.module = module
        return module

    def backward(self, tensor, module, *args, **kwargs):
        super().backward(tensor, module, *args, **kwargs)
        if self.is_sync_enabled:
            average_gradients(self.module)

    def invalid_loss_gate(self, model):
        return DataParallelGate(model, DistributedRankGroup(CPU))


class FabricHookStrategy(strategies.DDPStrategy):
    def setup_module(self, module):
        self.reducer = HookReducer(module, backward_count=2)
        return module

    def invalid_loss_gate(self, model):
        return HookGate(model, self)


class Checkpointed(Net):
    def apply_body(self, hidden):
        return checkpoint(self.body, hidden, use_reentrant=True)


def assert_cases_match(cases, train):
    """Trains each case, a strategy class and a schedule, on the same two ranks, and compares it with the reference."""
    ranks = run_on_ranks(2, lambda: [train(*case) for case in cases])
    for reference, *results in zip(
        run_on_ranks(1, lambda: [compute_reference(schedule) for _, schedule in cases])[0], *ranks
    ):
        assert_results_match(results, reference)


def train(strategy_cls, schedule, model_cls=FaultyModel):
    return fit_schedule(schedule, model_cls, accelerator="cpu", strategy=strategy_cls(timeout=TIMEOUT))


@pytest.mark.slow
@pytest.mark.parametrize("strategy_cls", [PostBackwardStrategy, HookStrategy])
def test_trainer(strategy_cls):
    faults = ["none", "none_batch", "nan_input", "nan_leaf", "nan_from_head", "constant", "leaf", "zero_weight"]
    schedules = [
        FaultSchedule(
            "never_skip", distribute_faults(fault), batch_count=7, window_size=2, is_weighted=True, clip_threshold=0.5
        )
        for fault in faults
    ]
    schedules += [
        FaultSchedule(None, distribute_faults(fault), window_size=2, batch_count=8)
        for fault in ("none", "nan_gradient")
    ]
    schedules += [
        FaultSchedule("never_skip", distribute_faults(fault), net=Checkpointed) for fault in ("nan_input", "none")
    ]
    assert_cases_match([(strategy_cls, schedule) for schedule in schedules], train)


def test_exception_in_backward():
    class Failing(FaultyModel):
        def compute_loss(self, batch, index):
            hidden = self.net.stem(batch)
            if self.get_fault(index):
                hidden.register_hook(lambda _: 1 / 0)
            return (self.net.head(self.net.body(hidden.sin())).squeeze(1) - batch.sum(1)).square().mean()

    def train_with_catch(strategy_cls, schedule):
        policy = InvalidLossPolicy("never_skip", catch=(ZeroDivisionError,))
        return train(strategy_cls, replace(schedule, strategy=policy), Failing)

    assert_cases_match(
        list(product([PostBackwardStrategy, HookStrategy], [FaultSchedule("skip_if_any", distribute_faults("none"))])),
        train_with_catch,
    )


def test_manual_optimization():
    schedules = [
        FaultSchedule("never_skip", distribute_faults("none")),
        FaultSchedule("skip_if_any", distribute_faults("nan_input")),
    ]
    assert_cases_match(
        list(product([PostBackwardStrategy, HookStrategy], schedules)), lambda *case: train(*case, ManualFaultyModel)
    )


def train_with_fabric(strategy_cls, schedule):
    strategy = strategy_cls(timeout=TIMEOUT)
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, invalid_loss_strategy=schedule.strategy)
    fabric.launch()
    net = schedule.build()
    steps = 0
    model, optimizer = fabric.setup(net, schedule.optimizer(net.parameters()))
    for index in range(schedule.batch_count):
        batch = schedule.get_batch(fabric.global_rank, index)
        fault = schedule.faults.get((fabric.global_rank, index))
        strategy.is_sync_enabled = index % 2 == 1
        loss = None if fault == "none" else net(batch * math.nan if fault else batch) / 2
        fabric.backward(loss, loss_weight=len(batch))
        if strategy.is_sync_enabled:
            fabric.clip_gradients(model, optimizer, max_norm=schedule.clip_threshold)
            optimizer.step()
            optimizer.zero_grad()
            if not optimizer.step_was_skipped:
                steps += 1
                optimizer.param_groups[0]["lr"] *= 0.95
    return TrainingResult(
        flatten_parameters(net), steps, optimizer.param_groups[0]["lr"], astuple(fabric.invalid_loss_stats)
    )


def test_fabric():
    combinations = product(["skip_if_any", "never_skip"], ["none", "nan_input"])
    schedules = [
        FaultSchedule(
            name, distribute_faults(fault), batch_count=8, window_size=2, is_weighted=True, clip_threshold=0.5
        )
        for name, fault in combinations
    ]
    assert_cases_match(list(product([FabricPostBackwardStrategy, FabricHookStrategy], schedules)), train_with_fabric)


def test_sparse_layer_raises_without_graph():
    class Sparse(Net):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(2, 2, sparse=True)

    schedule = FaultSchedule("never_skip", {(0, 0): "none", (1, 0): "none"}, net=Sparse)
    assert_all_raise(
        2, lambda: train(PostBackwardStrategy, schedule), "InvalidLossError", "a layer with sparse gradients"
    )


def test_subclass_that_bypasses_inherited_gate_is_unsupported():
    class Unwrapped(PostBackwardStrategy):
        invalid_loss_gate = DDPStrategy.invalid_loss_gate

    class SyncDisabled(Unwrapped):
        def configure_ddp(self):
            DDPStrategy.configure_ddp(self)
            self.model.require_backward_grad_sync = False

    class Single(SingleDeviceStrategy):
        post_backward = PostBackwardStrategy.post_backward

    class FabricSingle(strategies.SingleDeviceStrategy):
        backward = FabricPostBackwardStrategy.backward

    def job():
        schedule = FaultSchedule(None, {(0, 1): "nan_input"})
        for strategy_cls, world_size in [(Unwrapped, 2), (SyncDisabled, 2), (Single, 1)]:
            result = fit_schedule(replace(schedule, world_size=world_size), accelerator="cpu", strategy=strategy_cls())
            assert result.stats == (0, 0, 0)
            assert result.weights.isnan().all()
            with pytest.raises(MisconfigurationException, match=f"does not work with `{strategy_cls.__name__}`"):
                fit_schedule(
                    replace(schedule, world_size=world_size, strategy="never_skip"),
                    accelerator="cpu",
                    strategy=strategy_cls(),
                )
        with pytest.raises(MisconfigurationException, match="does not work with `FabricSingle`"):
            Fabric(accelerator="cpu", strategy=FabricSingle(), invalid_loss_strategy="never_skip").setup(Net())

    run_on_ranks(2, job)


def test_base_classes_reject_multiple_ranks():
    ranks = RankGroup(CPU, 0, 2)
    with pytest.raises(ValueError, match="Use `DataParallelGate`"):
        GradientGate(Net(), ranks)
    with pytest.raises(NotImplementedError, match="does not implement `all_gather_object`"):
        ranks.all_reduce(torch.ones(1))
