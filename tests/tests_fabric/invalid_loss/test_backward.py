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

import torch

from lightning.fabric.invalid_loss.backward import _BackwardPass, _ParameterSet
from lightning.fabric.invalid_loss.gates.base import GradientGate
from lightning.fabric.invalid_loss.rank_group import RankGroup
from lightning.fabric.invalid_loss.status import (
    _GradientAccumulation,
    _GradientScales,
    _StepOutput,
)

ONE_RANK = RankGroup(torch.device("cpu"))


def test_gate_excludes_invalid_microbatch_from_accumulated_gradient():
    model = torch.nn.Linear(1, 1, bias=False)
    gate = GradientGate(model, ONE_RANK)
    for value in (2.0, math.nan, 5.0):
        microbatch = gate._check_loss(_StepOutput(model(torch.tensor([value])).sum()), excludes=True)
        backward = _BackwardPass(microbatch, ONE_RANK, [gate], _ParameterSet([model.weight], [gate]))
        backward.start(1.0).backward()
        backward.finish()
        backward.remove_hooks()
    gate.rescale([model.weight], 0.5)
    assert model.weight.grad.item() == 3.5


def test_gradients_are_multiplied_only_by_the_change_of_their_scale():
    reduced = torch.nn.Linear(1, 1, bias=False)
    unreduced = torch.nn.Parameter(torch.ones(1))
    (reduced.weight.sum() + unreduced.sum()).backward()
    parameters = _ParameterSet([reduced.weight, unreduced], [GradientGate(reduced, ONE_RANK)])
    accumulation = _GradientAccumulation()
    for gradient_scales in [(0.5, 0.5), (0.5, 0.5), (2, 1)]:
        parameters.rescale(accumulation, _GradientScales(*gradient_scales))
    assert (reduced.weight.grad.item(), unreduced.grad.item()) == (4, 2)


def test_gate_reports_optimizer_that_runs_during_backward():
    model = torch.nn.Linear(1, 1)
    gate = GradientGate(model, ONE_RANK)
    assert gate.unsupported(None, []) is None
    model.weight.register_post_accumulate_grad_hook(lambda _: None)
    assert "register_post_accumulate_grad_hook" in gate.unsupported(None, [])
