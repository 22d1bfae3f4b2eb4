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
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel


class ValidationRecorder(BoringModel):
    def __init__(self):
        super().__init__()
        self.validation_batches = []

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.validation_batches.append((self.global_step, batch_idx))


def test_validation_that_was_due_runs_after_resuming(tmp_path):
    def fit(ckpt_path=None):
        model = ValidationRecorder()
        trainer = Trainer(
            default_root_dir=tmp_path,
            accelerator="cpu",
            max_epochs=1,
            limit_train_batches=6,
            limit_val_batches=2,
            val_check_interval=2,
            num_sanity_val_steps=0,
            callbacks=ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2),
            logger=False,
        )
        trainer.fit(model, ckpt_path=ckpt_path)
        assert trainer.fit_loop.epoch_loop._batches_that_stepped == 6
        return model.validation_batches

    assert fit() == [(2, 0), (2, 1), (4, 0), (4, 1), (6, 0), (6, 1)]
    assert fit(ckpt_path=tmp_path / "step=4.ckpt") == [(4, 0), (4, 1), (6, 0), (6, 1)]
