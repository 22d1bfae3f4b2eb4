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
from torch.utils.data import DataLoader

from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import SpikeDetection
from lightning.pytorch.demos.boring_classes import BoringModel


class BatchAsLossModel(BoringModel):
    def training_step(self, batch, batch_idx):
        return None if batch == "skip" else self.layer.weight.sum() * 0 + batch


@pytest.mark.parametrize("skipped_batch", [None, "skip"])
@pytest.mark.parametrize("finite_only", [True, False])
def test_spike_is_detected_after_batch_without_loss(finite_only, skipped_batch, tmp_path):
    callback = SpikeDetection(warmup=1, rtol=1.0, finite_only=finite_only)
    trainer = Trainer(
        default_root_dir=tmp_path,
        accelerator="cpu",
        max_epochs=1,
        limit_val_batches=0,
        callbacks=callback,
        logger=False,
        enable_checkpointing=False,
    )
    with pytest.raises(TrainingSpikeException, match="batch 3"):
        trainer.fit(BatchAsLossModel(), DataLoader([2.0, skipped_batch, 1.0, 100.0], batch_size=None))
    assert callback.running_mean.compute() == torch.tensor(1.5)
