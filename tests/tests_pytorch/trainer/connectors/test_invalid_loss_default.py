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

from lightning.pytorch.demos.boring_classes import BoringModel
from tests_pytorch.helpers.ranks import create_test_trainer


@pytest.mark.parametrize(("setting", "is_guard_active"), [(None, True), ("off", False)])
def test_guard_is_active_unless_strategy_is_off(setting, is_guard_active):
    class Model(BoringModel):
        def training_step(self, batch, batch_idx):
            return self.step(batch) * (math.nan if batch_idx == 1 else 1)

    model = Model()
    create_test_trainer(1, limit_train_batches=3, limit_val_batches=0, invalid_loss_strategy=setting).fit(model)
    assert model.invalid_loss_strategy == "skip_if_any"
    assert model.layer.weight.isfinite().all().item() is is_guard_active
