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
"""A hook of the guard takes effect in each of the three loops."""

import pytest
import torch

from lightning.fabric import Fabric
from lightning.fabric.invalid_loss.hooks import _GuardHook
from lightning.pytorch import LightningModule, Trainer
from tests_pytorch.helpers.ranks import QUIET_OPTIONS


class ThresholdHook(_GuardHook):
    def adjust_step_output(self, step_output):
        return step_output._replace(spike_threshold=10)


class ScalingModule(LightningModule):
    """Its loss is `weight * batch`, so each applied step subtracts `batch` from `weight`."""

    def __init__(self, is_automatic=True):
        super().__init__()
        self.automatic_optimization = is_automatic
        self.weight = torch.nn.Parameter(torch.tensor(5.0))

    def forward(self, batch):
        return self.weight * batch

    def on_train_start(self):
        self.trainer._training_guard.guard.hooks.register(ThresholdHook(None))

    def training_step(self, batch):
        if self.automatic_optimization:
            return self(batch)
        self.optimizers().zero_grad()
        self.manual_backward(self(batch))
        self.optimizers().step()
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


@pytest.mark.parametrize("loop", ["automatic", "manual", "fabric"])
def test_every_loop_lets_hooks_adjust_the_step_output(loop):
    batches = torch.utils.data.DataLoader(torch.tensor([1.0, 100.0, 2.0]), batch_size=None)
    module = ScalingModule(is_automatic=loop == "automatic")
    options = {"accelerator": "cpu", "invalid_loss_strategy": "never_skip"}
    if loop == "fabric":
        runner = Fabric(**options)
        model, optimizer = runner.setup(module, module.configure_optimizers())
        runner._invalid_loss_guard.loop.guard.hooks.register(ThresholdHook(None))
        for batch in batches:
            optimizer.zero_grad()
            runner.backward(model(batch))
            optimizer.step()
    else:
        runner = Trainer(**options, **QUIET_OPTIONS, max_epochs=1)
        runner.fit(module, batches)
    assert module.weight == 5 - 1 - 2
    assert runner.invalid_loss_stats.by_reason == {"spike": 1}
