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
import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

from lightning.fabric.invalid_loss.autograd import _create_zero_with_graph, _GradientHooks, _has_path_to_parameter
from lightning.fabric.invalid_loss.device_transfer import _stack_on_device
from lightning.fabric.invalid_loss.status import (
    _PADDED_REASON,
    _AccumulationWindow,
    _BatchResult,
    _LossStatus,
    _RankStatus,
    _StepOutput,
)
from lightning.fabric.invalid_loss.tensor_ops import _compute_squared_norm
from lightning.fabric.utilities import InvalidLossStrategy


@pytest.mark.parametrize(
    ("loss", "weight", "reason"),
    [
        (1.0, 3, None),
        (math.nan, 3, "nan"),
        (-math.inf, 3, "inf"),
        ([math.inf, -math.inf], 3, "inf"),
        ([3e38, 3e38], 3, None),
        (math.nan, 0, "zero_weight"),
        (1.0, -1, "bad_weight"),
        (1.0, "3", "bad_weight"),
    ],
)
def test_loss_status(loss, weight, reason):
    status = _LossStatus(_StepOutput(torch.tensor(loss), weight=weight))
    assert status.reason == reason
    assert status.weight == (0 if reason else weight)


def test_numbers_and_tensors_keep_their_order():
    assert _stack_on_device([1, torch.tensor(2.0), 3, torch.tensor(4)], torch.device("cpu")).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(("device", "non_blocking"), [("mps", False), ("cuda", True)])
@pytest.mark.parametrize("number", [1.0, torch.tensor(1.0)])
def test_copies_from_the_host_block_only_on_mps(device, non_blocking, number):
    """MPS would read the source after it has been freed. The copies are only recorded, so no device is needed."""
    copies = []

    class CopyRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to and isinstance(args[1], torch.device):
                copies.append((args[1].type, kwargs["non_blocking"]))
                return args[0]
            return function(*args, **(kwargs or {}))

    with CopyRecorder():
        _stack_on_device([number], torch.device(device), torch.float32)
    assert set(copies) == {(device, non_blocking)}


def test_finite_gradients_whose_sum_overflows():
    large = torch.full((4,), 6e4, dtype=torch.float16)
    assert _compute_squared_norm([large, torch.empty(0)], large.device) == 4 * large[0].item() ** 2
    assert _compute_squared_norm([large, torch.tensor([math.nan])], large.device).isnan()


def test_backward_runs_without_leaving_a_gradient():
    weight = torch.nn.Parameter(torch.ones(2))
    hooks = _GradientHooks()
    hooks.intercept_gradients([weight], should_drop=lambda: True)
    _create_zero_with_graph((weight * math.nan).sum()).backward()
    assert (hooks.call_counts, weight.grad) == ({id(weight): 1}, None)
    hooks.remove()
    weight.sum().backward()
    assert weight.grad.tolist() == [1, 1]


def test_loss_without_a_parameter():
    plain = torch.ones(2, requires_grad=True)
    assert _has_path_to_parameter(torch.nn.Parameter(torch.ones(2)).sum(), lambda leaf: leaf is not plain)
    assert not _has_path_to_parameter(plain.sum(), lambda _: False)
    assert _has_path_to_parameter(plain.sum(), lambda leaf: leaf is plain)


@pytest.mark.parametrize(
    ("strategy", "invalid", "applied"),
    [
        ("skip_if_any", 0, True),
        ("skip_if_any", 1, False),
        ("raise", 1, False),
        ("never_skip", 3, True),
        ("never_skip", 4, False),
    ],
)
def test_window_decides_by_strategy(strategy, invalid, applied):
    assert _AccumulationWindow(4, invalid, 4 - invalid).should_apply(InvalidLossStrategy(strategy)) is applied


def test_gradient_scale():
    assert _AccumulationWindow(4, 0, 4).get_gradient_scale() == 1
    assert _AccumulationWindow(4, 1, 3).get_gradient_scale() == 4 / 3
    assert 32 * _AccumulationWindow(2, 0, 48).get_gradient_scale() == 4 / 3


def test_shared_microbatch_is_valid_only_if_valid_on_all_its_ranks():
    statuses = [
        _RankStatus(0, weight=3),
        _RankStatus(0, weight=3),
        _RankStatus(1, weight=5),
        _RankStatus(1, "inf"),
        _RankStatus(2, _PADDED_REASON),
    ]
    result = _BatchResult.from_statuses(statuses, local_status=statuses[2], dp_world_size=3)
    assert (result.global_window, result.local_window) == (
        _AccumulationWindow(3, 1, 3, 1),
        _AccumulationWindow(1, 1, 0),
    )
    assert (result.reasons, result.padded_ranks, result.reason) == ({1: "inf"}, {2}, "inf")
