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
"""What a custom autograd function does decides whether an invalid rank keeps its gradient, not what it is called."""

import math

import pytest
import torch

from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    assert_matches_reference,
    create_sgd,
    fit_schedule,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import run_on_ranks


class AllReduceInName(torch.autograd.Function):
    """Also starts a gradient of its own, as the auxiliary loss of a mixture of experts does."""

    @staticmethod
    def forward(ctx, hidden, auxiliary):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert torch.distributed.is_available()
        return gradient, torch.ones((), dtype=gradient.dtype)


@pytest.mark.parametrize("fault", ["nan_input", "inf"])
def test_function_that_does_not_communicate_is_dropped(fault):
    class Model(FaultyModel):
        def on_fit_start(self):
            body = self.net.body
            self.net.apply_body = lambda hidden: AllReduceInName.apply(body(hidden), (hidden * bool(self.bad)).sum())

        def training_step(self, batch, batch_idx):
            self.bad = self.get_fault(batch_idx)
            return super().training_step(batch, batch_idx)

    assert_matches_reference(FaultSchedule("never_skip", {(1, 2): fault}), Model)


def sum_over_ranks(tensor):
    total = tensor.clone()
    torch.distributed.all_reduce(total)
    return total


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        return sum_over_ranks(features)

    @staticmethod
    def backward(ctx, gradient):
        return sum_over_ranks(gradient)


@pytest.mark.parametrize("has_local_nan", [False, True])
def test_gradient_from_another_rank_is_kept_or_skips_the_step(has_local_nan):
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            features = self.net(batch)
            loss = Pool.apply(features).square().mean()
            if self.global_rank == 0:
                return loss
            return loss + features.sum() * math.nan if has_local_nan else loss + math.inf

    schedule = FaultSchedule("never_skip", batch_count=1, net=lambda: torch.nn.Linear(3, 2))
    results = run_on_ranks(2, lambda: fit_schedule(schedule, Model))
    net = schedule.build()
    if not has_local_nan:
        sum(net(schedule.get_batch(rank, 0)) for rank in range(2)).square().mean().backward()
        create_sgd(net.parameters()).step()
    for result in results:
        torch.testing.assert_close(result.weights, flatten_parameters(net))
