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
"""Guards the patch `direct-hook-calls` through an upgrade.

From upstream's #22200 on, a callback ends the epoch by returning -1 from `on_train_batch_start`. A profiler makes the
hooks take upstream's path, which is the reference on any release.
"""

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.demos.boring_classes import BoringModel


class EndEpoch(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        return -1 if batch_idx == 1 else None


def count_optimizer_steps(profiler):
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        limit_train_batches=3,
        limit_val_batches=0,
        callbacks=[EndEpoch(), Callback()],
        profiler=profiler,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(BoringModel())
    return trainer.global_step


def test_return_value_has_the_same_effect_on_direct_calls():
    assert count_optimizer_steps(profiler=None) == count_optimizer_steps(profiler="simple")
