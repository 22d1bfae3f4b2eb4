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
"""User code whose annotations name something that is not defined at run time."""

import functools
import sys
from typing import TYPE_CHECKING

import pytest
import torch
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning.fabric import Fabric
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from lightning.pytorch.utilities.data import _update_dataloader
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from tests_pytorch.helpers.ranks import create_test_trainer

if TYPE_CHECKING:
    from decimal import Decimal as Undefined

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs lazy annotations")


def test_module_trains_and_loads(tmp_path):
    class Model(BoringModel):
        def __init__(self, width: Undefined = 3):
            super().__init__()
            self.save_hyperparameters()

        @override
        def training_step(self, batch: Undefined, batch_idx: int):
            return super().training_step(batch, batch_idx)

        @torch.no_grad()
        @torch.inference_mode()
        def validation_step(self, batch: Undefined, batch_idx: int, dataloader_idx: int = 0):
            self.log("batch_idx", float(batch_idx))

    trainer = create_test_trainer(1, limit_train_batches=2, limit_val_batches=2)
    trainer.fit(Model(width=5))
    assert trainer.global_step == 2
    assert trainer.callback_metrics["batch_idx"] == 0.5
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    assert Model.load_from_checkpoint(tmp_path / "model.ckpt").hparams == {"width": 5}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs `annotation_format` in `getfullargspec`")
def test_hook_that_is_not_a_function():
    def training_step(self, batch: Undefined, batch_idx: int, scale: int): ...

    assert is_param_in_hook_signature(functools.partial(training_step, scale=2), "batch_idx", explicit=True)


def test_dataloader_and_trainer_subclasses():
    class Loader(DataLoader):
        def __init__(self, dataset: Undefined, **kwargs):
            super().__init__(dataset, **kwargs)

    class CustomTrainer(Trainer):
        def __init__(self, epoch_count: Undefined):
            super().__init__(max_epochs=epoch_count, accelerator="cpu", logger=False)

    dataset = RandomDataset(1, 4)
    assert len(_update_dataloader(Loader(dataset), sampler=[0, 1])) == 2
    assert CustomTrainer(2).max_epochs == 2


def test_fabric_launch_callbacks_and_dataloaders():
    class Callback:
        def on_event(self, value: Undefined):
            values.append(value)

    class Loader(DataLoader):
        def __init__(self, dataset: Undefined, **kwargs):
            super().__init__(dataset, **kwargs)

    def run_program(fabric: Undefined):
        loader = fabric.setup_dataloaders(Loader(RandomDataset(1, 4)))
        fabric.call("on_event", value=len(loader), unused=None)

    values = []
    Fabric(accelerator="cpu", callbacks=[Callback()]).launch(run_program)
    assert values == [4]
