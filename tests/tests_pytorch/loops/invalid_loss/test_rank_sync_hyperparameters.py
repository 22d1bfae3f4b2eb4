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
"""A rank that misses `on_train_batch_start` gets the hyperparameters that the hook has set on the other ranks."""

from collections import namedtuple
from types import MappingProxyType

import pytest
import torch

from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, compute_reference, fit_schedule
from tests_pytorch.helpers.ranks import run_on_ranks

Bounds = namedtuple("Bounds", "lower upper")


class NestedSGD(torch.optim.SGD):
    """Takes its learning rate from the entry `schedule` of each parameter group, through `read_lr`."""

    def __init__(self, parameters, schedule, read_lr):
        parameters = list(parameters)
        super().__init__([{"params": part, "schedule": schedule} for part in (parameters[:2], parameters[2:])])
        self.read_lr = read_lr

    def step(self, closure=None):
        loss = closure and closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter -= float(self.read_lr(group["schedule"])) * parameter.grad
        return loss


def create_tensor(value):
    return torch.tensor(value, dtype=torch.float64)


# each case creates the entry from a learning rate, and reads the rate back
CASES = {
    "tuple_of_tensors": (lambda lr: (create_tensor(lr), 0.9), lambda schedule: schedule[0]),
    "vector": (lambda lr: create_tensor([0.9, lr]), lambda schedule: schedule[1]),
    "dict": (lambda lr: {"name": "warmup", "rates": [None, lr]}, lambda schedule: schedule["rates"][1]),
    "named_tuple": (lambda lr: Bounds(0.0, create_tensor(lr)), lambda schedule: schedule.upper),
    "immutable_mapping": (lambda lr: MappingProxyType({"lr": lr}), lambda schedule: schedule["lr"]),
    "string": (str, float),
}


def assert_matches_reference(create_optimizer, update_groups):
    class Model(FaultyModel):
        def configure_optimizers(self):
            return create_optimizer(self.parameters())

        def on_train_batch_start(self, batch, batch_idx):
            update_groups(self.trainer.optimizers[0].param_groups, batch_idx)

    def create_reference_optimizer(parameters):
        optimizers.append(create_optimizer(parameters))
        return optimizers[0]

    optimizers = []
    schedule = FaultSchedule(
        "never_skip", {(0, 1): "none_batch", (1, 3): "none_batch"}, optimizer=create_reference_optimizer
    )
    results = run_on_ranks(2, lambda: fit_schedule(schedule, Model))
    reference = compute_reference(schedule, lambda net, batch_idx: update_groups(optimizers[0].param_groups, batch_idx))
    for result in results:
        torch.testing.assert_close(result.weights, reference.weights, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("create_schedule", "read_lr"), CASES.values(), ids=CASES)
def test_replaced_hyperparameters(create_schedule, read_lr):
    def update_groups(groups, batch_idx):
        for group_index, group in enumerate(groups):  # the groups share one value at first
            group["schedule"] = create_schedule(0.01 * (1 + batch_idx + group_index))

    assert_matches_reference(lambda parameters: NestedSGD(parameters, create_schedule(0.0), read_lr), update_groups)


def test_tensor_betas_that_are_written_in_place():
    def update_groups(groups, batch_idx):
        groups[0]["lr"] = 0.01
        groups[0]["betas"][0].fill_(0.9 - 0.1 * batch_idx)

    assert_matches_reference(
        lambda parameters: torch.optim.Adam(parameters, betas=(create_tensor(0.9), create_tensor(0.99))), update_groups
    )
