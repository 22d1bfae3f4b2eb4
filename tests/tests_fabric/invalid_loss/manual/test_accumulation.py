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
"""A window belongs to gradients: it is reweighted once, ends when they are cleared, and is freed with them."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn

from lightning.fabric.utilities import InvalidLossError
from tests_fabric.helpers.fabric_loop import launch_fabric
from tests_fabric.helpers.fault_schedules import FaultSchedule, Net, both_strategies, create_sgd, flatten_parameters
from tests_fabric.helpers.ranks import run_on_ranks

CLEAR_FUNCTIONS = {
    "to None": lambda parameter: setattr(parameter, "grad", None),
    "in place": lambda parameter: parameter.grad is None or parameter.grad.zero_(),
    "through data": lambda parameter: parameter.grad is None or parameter.grad.data.zero_(),
    "with new zeros": lambda parameter: setattr(parameter, "grad", torch.zeros_like(parameter)),
}


def flatten_gradients(module):
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


@pytest.mark.parametrize("world_size", [1, 2])
def test_gradient_that_several_optimizers_hold_is_reweighted_once(world_size):
    schedule = FaultSchedule("never_skip", world_size=world_size, is_weighted=True)
    microbatches = [(rank, index) for rank in range(world_size) for index in range(3) if (rank, index) != (0, 1)]

    def job():
        fabric = launch_fabric(schedule)
        net = schedule.build()
        model, first = fabric.setup(net, create_sgd(net.parameters()))
        others = fabric.setup_optimizers(create_sgd(net.parameters()), create_sgd(net.head.parameters()))
        for index in range(3):
            batch = schedule.get_batch(fabric.global_rank, index)
            loss = model(batch) / 3 if (fabric.global_rank, index) in microbatches else None
            fabric.backward(loss, loss_weight=len(batch))
        return flatten_gradients(net), len([first, *others])

    net = schedule.build()
    net(torch.cat([schedule.get_batch(*microbatch) for microbatch in microbatches])).backward()
    for result, _ in run_on_ranks(world_size, job):
        torch.testing.assert_close(result, flatten_gradients(net))


def test_every_optimizer_that_holds_a_gradient_of_an_invalid_window_skips():
    fabric = launch_fabric(FaultSchedule("skip_if_any", world_size=1))
    net = Net()
    model, *optimizers = fabric.setup(net, create_sgd(net.parameters()), create_sgd(net.head.parameters()))
    for scale in (1, math.nan):
        fabric.backward(model(torch.ones(2, 3)) * scale)
    for optimizer in optimizers:
        optimizer.step()
    assert [optimizer.step_was_skipped for optimizer in optimizers] == [True, True]


def test_manually_cleared_gradients_end_their_window():
    """The first backward call, which may be invalid or give a gradient of zero, is discarded."""
    cases = [
        (strategy, clear, scale, is_synced)
        for strategy in ("skip_if_any", "never_skip")
        for clear in CLEAR_FUNCTIONS.values()
        for scale in (1, 0, math.nan)
        for is_synced in (True, False)
    ]

    def train(world_size, strategy, clear, scale, is_synced):
        schedule = FaultSchedule(strategy, world_size=world_size)
        fabric = launch_fabric(schedule)
        net = schedule.build()
        model, optimizer = fabric.setup(net, create_sgd(net.parameters()))
        with fabric.no_backward_sync(model, enabled=not is_synced):
            fabric.backward(model(schedule.get_batch(0, 0)) * scale, loss_weight=5)
        for parameter in net.parameters():
            clear(parameter)
        fabric.backward(model(schedule.get_batch(0, 1)), loss_weight=3)
        optimizer.step()
        return flatten_parameters(net)

    reference = FaultSchedule().build()
    reference(FaultSchedule().get_batch(0, 1)).backward()
    create_sgd(reference.parameters()).step()
    for world_size in (1, 2):
        for results in run_on_ranks(world_size, lambda: [train(world_size, *case) for case in cases]):
            torch.testing.assert_close(results, [flatten_parameters(reference)] * len(cases))


@pytest.mark.parametrize(("first", "factor"), [(0, 1), (math.nan, 2)])
def test_window_continues_after_a_backward_call_without_a_gradient(first, factor):
    fabric = launch_fabric(FaultSchedule("never_skip", world_size=1))
    net = nn.Linear(1, 1, bias=False)
    model, optimizer = fabric.setup(net, create_sgd(net.parameters()))
    for value in (first, 2.0):
        fabric.backward(model(torch.tensor([value], dtype=torch.float32)).sum() / 2)
    assert net.weight.grad.item() == factor
    optimizer.step()


def test_parameter_that_no_valid_microbatch_reaches_gets_no_gradient():
    fabric = launch_fabric(FaultSchedule("never_skip", world_size=1))
    net = Net()
    model, _ = fabric.setup(net, create_sgd(net.parameters()))
    fabric.backward(None)
    fabric.backward(model.stem.weight.sum())
    assert [name for name, parameter in net.named_parameters() if parameter.grad is not None] == ["stem.weight"]


@both_strategies
@pytest.mark.parametrize("world_size", [1, 2])
def test_plain_tensor_in_an_optimizer_is_trained(strategy, world_size):
    def job():
        schedule = FaultSchedule(strategy, world_size=world_size)
        fabric = launch_fabric(schedule)
        net = schedule.build()
        log_alpha = torch.zeros(1, requires_grad=True)
        model, model_optimizer = fabric.setup(net, create_sgd(net.parameters()))
        optimizer = fabric.setup_optimizers(torch.optim.SGD([log_alpha], lr=0.1))
        for index in range(4):
            fabric.backward(model(schedule.get_batch(0, index)))
            fabric.backward((log_alpha - 1).square().sum() * (math.nan if index == 2 else 1))
            for any_optimizer in (model_optimizer, optimizer):
                any_optimizer.step()
                any_optimizer.zero_grad()
        return log_alpha.item(), fabric.invalid_loss_stats.skipped_updates

    assert run_on_ranks(world_size, job) == [(pytest.approx(1 - 0.8**3), 1)] * world_size


@pytest.mark.parametrize("world_size", [1, 2])
def test_dropped_model_is_freed_and_does_not_make_the_next_one_dead(world_size):
    schedule = FaultSchedule(
        "never_skip", world_size=world_size, net=lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    )

    def train_fold(fabric, diverges):
        net = schedule.build()
        model, optimizer = fabric.setup(net, create_sgd(net.parameters()))
        for scale in (1, math.nan, 1):
            fabric.backward(model(schedule.get_batch(0, 0)).sum() * scale)
            optimizer.step()
        if diverges:
            net[0].weight.data.fill_(math.nan)
            with pytest.raises(InvalidLossError, match="dead"):
                fabric.backward(model(schedule.get_batch(0, 0)).sum())
        return [weakref.ref(item) for item in (net[0].weight, net[1], optimizer.optimizer)]

    def job():
        fabric = launch_fabric(schedule)
        references = [item for diverges in (True, False) for item in train_fold(fabric, diverges)]
        gc.collect()
        return [item() is None for item in references]

    assert run_on_ranks(world_size, job) == [[True] * 6] * world_size
