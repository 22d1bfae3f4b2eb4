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
import pytest
import torch

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel


def log_and_read(create_value, after_log=lambda value: None):
    class Model(BoringModel):
        def training_step(self, batch, batch_idx):
            value = create_value()
            self.log("value", value)
            after_log(value)
            return super().training_step(batch, batch_idx)

    trainer = Trainer(accelerator="cpu", fast_dev_run=True, enable_progress_bar=False, enable_model_summary=False)
    trainer.fit(Model())
    return trainer.callback_metrics["value"]


@pytest.mark.parametrize("value", [2, 2.0, torch.tensor([2.0]), torch.nn.Parameter(torch.tensor(2.0))])
def test_plain_values_and_subclasses_are_logged(value):
    assert torch.equal(log_and_read(lambda: value), torch.tensor(2.0))


def test_the_logged_tensor_is_a_copy_without_a_graph():
    value = log_and_read(lambda: torch.ones((), requires_grad=True) * 2, after_log=lambda tensor: tensor.mul_(3))
    assert value == 2
    assert not value.requires_grad


@pytest.mark.parametrize(("value", "cause"), [({"a": {"b": 1.0}}, "nested"), ("text", "`str`"), ([1.0], "`list`")])
def test_other_values_are_still_checked(value, cause):
    with pytest.raises(ValueError, match=cause):
        log_and_read(lambda: value)
