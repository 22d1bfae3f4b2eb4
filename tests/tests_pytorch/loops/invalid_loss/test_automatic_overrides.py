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

from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loops.invalid_loss.automatic import _Overrides
from tests_pytorch.helpers.ranks import create_test_trainer


@pytest.mark.parametrize(
    ("method", "field"),
    [("backward", "backward"), ("on_after_backward", "after_backward"), ("optimizer_step", "optimizer_step")],
)
def test_method_replaced_on_instance_is_detected(method, field):
    trainer = create_test_trainer(1)
    model = BoringModel()
    trainer.strategy.connect(model)
    assert not any(_Overrides.from_trainer(trainer))
    setattr(model, method, lambda *args: None)
    assert [name for name, is_replaced in _Overrides.from_trainer(trainer)._asdict().items() if is_replaced] == [field]
