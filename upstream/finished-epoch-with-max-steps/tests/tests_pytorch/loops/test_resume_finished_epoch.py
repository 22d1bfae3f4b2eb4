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

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel


class EpochEndRecorder(BoringModel):
    def __init__(self):
        super().__init__()
        self.epoch_ends = []

    def on_train_epoch_end(self):
        self.epoch_ends.append((self.current_epoch, self.global_step))


@pytest.mark.parametrize("limit_val_batches", [0, 1])
def test_finished_epoch_is_not_ended_again_with_max_steps(limit_val_batches, tmp_path):
    def fit(ckpt_path=None):
        model = EpochEndRecorder()
        trainer = Trainer(
            default_root_dir=tmp_path,
            accelerator="cpu",
            max_steps=6,
            limit_train_batches=2,
            limit_val_batches=limit_val_batches,
            callbacks=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
            logger=False,
        )
        trainer.fit(model, ckpt_path=ckpt_path)
        return model.epoch_ends

    assert fit() == [(0, 2), (1, 4), (2, 6)]
    assert fit(ckpt_path=tmp_path / "epoch=0.ckpt") == [(1, 4), (2, 6)]
