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
from lightning.pytorch.plugins import MixedPrecision


def fit_with_clipping(is_fused, **trainer_options):
    class Model(BoringModel):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, fused=is_fused)

    torch.manual_seed(0)
    model = Model()
    trainer = Trainer(accelerator="cpu", max_steps=3, gradient_clip_val=0.01, barebones=True, **trainer_options)
    trainer.fit(model)
    return model.layer.weight


def test_fused_optimizer_is_clipped_without_a_scaler():
    expected = fit_with_clipping(is_fused=False, precision="bf16-mixed")
    torch.testing.assert_close(fit_with_clipping(is_fused=True, precision="bf16-mixed"), expected)


def test_fused_optimizer_is_not_clipped_with_scaled_gradients():
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        fit_with_clipping(is_fused=True, plugins=precision)
