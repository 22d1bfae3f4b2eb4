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
"""A small training run with faults at given positions, and its reference result in plain PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import nn

both_strategies = pytest.mark.parametrize("strategy", ["skip_if_any", "never_skip"])

REASONS = {
    "none": "none",
    "none_after_forward": "none",
    "none_in_dict": "none",
    "none_batch": "none",
    "nan_input": "nan",
    "nan_without_graph": "nan",
    "nan_leaf": "nan",
    "nan_from_head": "nan",
    "inf": "inf",
    "minus_inf": "inf",
    "constant": "disconnected",
    "leaf": "disconnected",
    "sum_of_leaf": "disconnected",
    "zero_weight": "zero_weight",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(3, 5)
        self.body = nn.Linear(5, 5)
        self.head = nn.Linear(5, 1)

    def apply_body(self, hidden):
        return self.body(hidden)

    def forward(self, x):
        x = x.to(self.stem.weight.dtype)
        return (self.head(self.apply_body(self.stem(x).sin())).squeeze(1) - x.sum(1)).square().mean()


class BatchNormNet(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.BatchNorm1d(5)


def create_sgd(parameters):
    """Returns an optimizer that exposes a wrongly scaled gradient, and through momentum a step on zero gradients."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.8, weight_decay=0.05)


@dataclass
class FaultSchedule:
    """A training run. `faults` maps (rank, batch index) to a key of `REASONS`, "nan_gradient" or a subclass's fault."""

    strategy: str | None = None
    faults: dict = field(default_factory=dict)
    world_size: int = 2
    batch_count: int = 6
    window_size: int = 1
    epoch_count: int = 1
    clip_threshold: float | None = None
    is_weighted: bool = False
    net: Callable[[], nn.Module] = Net
    optimizer: Callable = create_sgd
    dtype: torch.dtype = torch.float64
    ddp: dict | None = None

    def get_batch(self, rank, index):
        row_count = 2 + (5 * rank + 3 * index) % 6 if self.is_weighted else 3
        return torch.randn(row_count, 3, generator=torch.Generator().manual_seed(97 * index + rank)).to(self.dtype)

    def build(self):
        torch.manual_seed(1)
        return self.net().to(self.dtype)


def compute_faulty_loss(net, batch, fault):
    """Returns the loss of `net` on `batch`, with `fault` injected. `None` means no fault."""
    bias = net.head.bias
    return {
        None: lambda: net(batch),
        "none": lambda: None,
        "none_in_dict": lambda: None,
        "none_after_forward": lambda: (net(batch), None)[1],
        "nan_input": lambda: net(batch * math.nan),
        "nan_without_graph": lambda: torch.tensor(math.nan),
        "nan_leaf": lambda: torch.tensor(math.nan, requires_grad=True),
        "nan_from_head": lambda: bias.sum() * math.nan,
        "inf": lambda: net(batch) * math.inf,
        "minus_inf": lambda: net(batch) - math.inf,
        "constant": lambda: torch.tensor(0.0),
        "leaf": lambda: torch.tensor(0.0, requires_grad=True),
        "sum_of_leaf": lambda: torch.zeros(2, requires_grad=True).sum(),
        "zero_weight": lambda: net(batch) / 0,
        "nan_gradient": lambda: net(batch) + (bias * 0).sqrt().sum(),
    }[fault]()


@dataclass
class TrainingResult:
    weights: torch.Tensor
    steps: int
    lr: float
    stats: tuple
    observations: Any = None
    metrics: Any = None


def flatten_parameters(module):
    """Returns all parameters of `module` as one float64 vector on the CPU."""
    parts = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in module.parameters()]
    return torch.cat([part.detach().flatten() for part in parts]).cpu().double()


def compute_reference(schedule, before_batch=lambda net, index: None):
    """Returns the result of training in one process on only the valid batches."""
    net = schedule.build()
    optimizer = schedule.optimizer(net.parameters())
    step_count = 0
    invalid_count = 0
    skipped_count = 0
    reweighted_count = 0
    for window_start in [*range(0, schedule.batch_count, schedule.window_size)] * schedule.epoch_count:
        before_batch(net, window_start)
        indices = range(schedule.batch_count)[window_start : window_start + schedule.window_size]
        faults = {(rank, i): schedule.faults.get((rank, i)) for i in indices for rank in range(schedule.world_size)}
        valid_batches = [schedule.get_batch(*position) for position, fault in faults.items() if fault is None]
        window_invalid_count = sum(fault not in (None, "nan_gradient", "absent") for fault in faults.values())
        has_invalid_gradient = not {"nan_gradient", "raises_in_backward"}.isdisjoint(faults.values())
        invalid_count += window_invalid_count
        if not valid_batches or has_invalid_gradient or (window_invalid_count and schedule.strategy != "never_skip"):
            skipped_count += 1
            continue
        optimizer.zero_grad()
        mean_loss = sum(net(batch) * len(batch) for batch in valid_batches) / sum(map(len, valid_batches))
        (mean_loss * len(indices) / schedule.window_size).backward()
        if schedule.clip_threshold is not None:
            nn.utils.clip_grad_norm_(net.parameters(), schedule.clip_threshold)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.95
        step_count += 1
        reweighted_count += window_invalid_count > 0
    return TrainingResult(
        flatten_parameters(net),
        step_count,
        optimizer.param_groups[0]["lr"],
        (invalid_count, skipped_count, reweighted_count),
    )


def assert_results_match(results, reference, tolerance=1e-10):
    """Asserts that each rank's result matches `reference`, with equal weights on all ranks. Returns `results`."""
    for result in results:
        torch.testing.assert_close(result.weights, reference.weights, rtol=0, atol=tolerance)
        assert torch.equal(result.weights, results[0].weights)
        assert (result.steps, result.stats) == (reference.steps, reference.stats)
        assert result.lr == pytest.approx(reference.lr, rel=1e-12)
    return results


def distribute_faults(fault):
    """Returns `fault` at the first microbatch of rank 0, at one of rank 1, and at one batch of both ranks."""
    return dict.fromkeys([(0, 0), (1, 3), (0, 4), (1, 4)], fault)
