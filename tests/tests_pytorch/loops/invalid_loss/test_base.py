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
from unittest import mock

from lightning.pytorch import Callback
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loops.invalid_loss.base import _NoOpTrainingGuard
from tests_pytorch.helpers.ranks import create_test_trainer


def test_loops_call_the_guard_in_order():
    guard = mock.Mock(wraps=_NoOpTrainingGuard(), has_missing_batch=False)

    class GuardInstaller(Callback):
        def on_train_start(self, trainer, pl_module):
            trainer._training_guard = guard

    trainer = create_test_trainer(1, limit_train_batches=1, limit_val_batches=0, callbacks=GuardInstaller())
    trainer.fit(BoringModel())
    order = ["load_batch", "start_batch", "optimizer_step", "training_step", "on_after_backward", "on_closure_end"]
    order += ["on_before_clipping", "on_before_update", "on_step_end", "on_batch_end", "on_train_end"]
    assert [name for name, _, _ in guard.method_calls if name in order] == order
    assert trainer.global_step == 1
