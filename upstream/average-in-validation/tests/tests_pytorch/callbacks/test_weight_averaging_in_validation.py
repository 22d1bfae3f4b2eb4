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
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.demos.boring_classes import BoringModel


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_validation_end"])
def test_checkpoint_equals_the_one_before_validation(hook, tmp_path):
    class Model(BoringModel):
        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint(tmp_path / "expected.ckpt")

    model = Model()
    setattr(model, hook, lambda *_: trainer.save_checkpoint(tmp_path / "actual.ckpt"))
    trainer = Trainer(
        default_root_dir=tmp_path,
        accelerator="cpu",
        max_epochs=1,
        limit_train_batches=3,
        limit_val_batches=1,
        num_sanity_val_steps=0,
        callbacks=WeightAveraging(),
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model)

    expected = torch.load(tmp_path / "expected.ckpt", weights_only=True)
    actual = torch.load(tmp_path / "actual.ckpt", weights_only=True)
    assert not torch.allclose(expected["state_dict"]["layer.weight"], expected["current_model_state"]["layer.weight"])
    torch.testing.assert_close(actual["state_dict"], expected["state_dict"])
    torch.testing.assert_close(actual["current_model_state"], expected["current_model_state"])
