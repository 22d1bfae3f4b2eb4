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
"""In Fabric and in manual optimization, a placeholder is a missing loss even if a number scales it."""

import pytest
import torch
from tests_fabric.helpers.fabric_loop import launch_fabric

from lightning.fabric.invalid_loss.manual.reachability import _is_placeholder
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    ManualFaultyModel,
    compute_reference,
    fit_schedule,
    flatten_parameters,
)

pytestmark = pytest.mark.filterwarnings("ignore:Invalid loss in")

SCALINGS = {
    "divide": lambda loss: loss / 2,
    "multiply": lambda loss: loss * 0.5,
    "left_factor": lambda loss: torch.mul(0.5, loss),
    "chain": lambda loss: (0 + loss.double().mean() * 4) / 8,
    "stack": lambda loss: torch.stack([loss, loss]).sum() / 4,
}


def compute_loss(schedule, net, index, placeholder_value):
    if (0, index) in schedule.faults:
        return torch.tensor(placeholder_value, requires_grad=True)
    return net(schedule.get_batch(0, index))


@pytest.fixture
def schedule():
    return FaultSchedule("never_skip", {(0, 1): "leaf"}, world_size=1, batch_count=2, window_size=2)


@pytest.mark.parametrize("placeholder_value", [0.0, 1.0])
@pytest.mark.parametrize("scale", SCALINGS.values(), ids=SCALINGS)
def test_scaled_placeholder_does_not_dilute_the_mean_in_fabric(schedule, scale, placeholder_value):
    fabric = launch_fabric(schedule)
    net = schedule.build()
    model, optimizer = fabric.setup(net, schedule.optimizer(net.parameters()))
    for index in range(schedule.batch_count):
        fabric.backward(scale(compute_loss(schedule, model, index, placeholder_value)))
    optimizer.step()
    torch.testing.assert_close(flatten_parameters(net), compute_reference(schedule).weights)
    assert fabric.invalid_loss_stats.by_reason == {"disconnected": 1}


def test_scaled_placeholder_does_not_dilute_the_mean_in_manual_optimization(schedule):
    class Model(ManualFaultyModel):
        def training_step(self, batch, batch_idx):
            self.manual_backward(compute_loss(schedule, self.net, batch_idx, 0.0) * 0.5)
            if batch_idx == 1:
                self.optimizers().step()

    schedule.create_trainer = FaultSchedule(world_size=1).create_trainer
    torch.testing.assert_close(fit_schedule(schedule, Model).weights, compute_reference(schedule).weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int8, torch.int64])
def test_product_with_another_tensor_is_no_placeholder(dtype):
    scalar = torch.zeros((), requires_grad=True)
    factor = torch.tensor(2, dtype=dtype)
    for loss in (scalar * factor, factor * scalar, scalar / factor, scalar * scalar, scalar * factor * 0.5):
        assert not _is_placeholder(loss)


def test_scalar_without_an_optimizer_gets_its_gradient(schedule):
    fabric = launch_fabric(schedule)
    net = schedule.build()
    model, _ = fabric.setup(net, schedule.optimizer(net.parameters()))
    scalar = torch.zeros((), dtype=torch.float64, requires_grad=True)
    loss = model(schedule.get_batch(0, 0))
    fabric.backward(loss)
    fabric.backward(scalar * loss.detach())
    assert scalar.grad == loss
    assert fabric.invalid_loss_stats.invalid_batches == 0


def test_tensor_that_the_program_trains_is_no_placeholder():
    in_optimizer = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([in_optimizer], lr=0.1)
    assert not _is_placeholder(optimizer.param_groups[0]["params"][0] * 0.5)

    updated_by_hand = torch.zeros(1, requires_grad=True)
    assert not _is_placeholder((updated_by_hand - 1).square())

    cached_embeddings = torch.ones(4, requires_grad=True)
    assert not _is_placeholder(cached_embeddings.sum() * 0)
