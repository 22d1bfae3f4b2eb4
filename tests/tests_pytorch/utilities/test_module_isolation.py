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
import warnings
from types import SimpleNamespace

import pytest
import torch

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.module_isolation import (
    _disable_side_effects,
    _isolate_rerun,
    _override_attributes,
    _preserve_module_attributes,
    _preserve_module_state,
)


def test_preserve_module_state_restores_tensors_gradients_and_containers():
    module = torch.nn.BatchNorm1d(1)
    module.history = []
    with _preserve_module_state(module, copy_parameters=True):
        module(torch.tensor([[1.0], [3.0]])).sum().backward()
        module.weight.data.zero_()
        module.history.append(1)
    assert (module.running_mean.item(), module.weight.item(), module.weight.grad, module.history) == (0, 1, None, [])


def test_preserve_module_attributes_restores_attributes_without_copying_tensors():
    module = torch.nn.BatchNorm1d(1)
    module.history = [0]
    buffer_address = module.running_mean.data_ptr()
    with _preserve_module_attributes(module):
        assert module.running_mean.data_ptr() == buffer_address
        module.history.append(1)
        module.new_attribute = 1
    assert module.history == [0]
    assert not hasattr(module, "new_attribute")


def test_override_attributes_reverts_after_an_exception():
    target = SimpleNamespace(existing=1)
    with pytest.raises(ZeroDivisionError), _override_attributes(target, existing=0, added=2):
        target.added / target.existing
    assert vars(target) == {"existing": 1}


def test_side_effects_are_disabled_in_nested_lightning_modules():
    module = LightningModule()
    module.inner = LightningModule()
    losses = []
    with _disable_side_effects(module, losses.append):
        module.inner.clip_gradients(None)
        module.inner.manual_backward(1.0)
    assert losses == [1.0]
    assert "manual_backward" not in vars(module.inner)


def test_isolate_rerun_restores_the_rng_state_and_suppresses_warnings(recwarn):
    with _isolate_rerun(torch.device("cpu"), enable_grad=False):
        assert not torch.is_grad_enabled()
        warnings.warn("from the step")
        first_draw = torch.rand(3)
    assert torch.equal(torch.rand(3), first_draw)
    assert not recwarn
