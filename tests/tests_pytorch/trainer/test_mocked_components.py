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
"""A program's own unit tests can pass the ``Trainer`` the mocks that work on upstream."""

from unittest.mock import Mock

import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger


def create_trainer(directory, **options):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", default_root_dir=directory, limit_train_batches=2, **defaults | options)


def fit_and_resume(directory, **options):
    """Trains one epoch, resumes from its last batch for a second epoch, and returns the resumed trainer."""

    class SavingModel(BoringModel):
        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint(directory / "saved.ckpt")

    create_trainer(directory, max_epochs=1, limit_val_batches=1, **options).fit(SavingModel())
    trainer = create_trainer(directory, max_epochs=2, limit_val_batches=1, **options)
    trainer.fit(BoringModel(), ckpt_path=directory / "saved.ckpt")
    return trainer


@pytest.mark.parametrize("callback_class", [EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint])
def test_run_with_mock_callback_resumes(tmp_path, callback_class):
    callback = Mock(spec=callback_class, state_key="mock")
    callback.state_dict.return_value = {}
    assert fit_and_resume(tmp_path, callbacks=[callback]).global_step == 4
    assert callback.on_train_batch_end.call_count == 4


def test_run_with_mock_csv_logger_resumes(tmp_path):
    logger = Mock(spec=CSVLogger)
    assert fit_and_resume(tmp_path, logger=[logger], enable_checkpointing=False).global_step == 4
    assert logger.finalize.call_count == 2


def test_replaced_checkpoint_is_saved_unchanged(tmp_path):
    trainer = create_trainer(tmp_path, fast_dev_run=True)
    trainer.fit(BoringModel())
    checkpoint = Mock()
    trainer._checkpoint_connector.dump_checkpoint = Mock(return_value=checkpoint)
    trainer.strategy.save_checkpoint = Mock()
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    trainer.strategy.save_checkpoint.assert_called_once_with(checkpoint, tmp_path / "saved.ckpt", storage_options=None)
