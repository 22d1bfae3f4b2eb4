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
"""A model whose weights equal its `global_step`, so that a checkpoint which mixes two steps is detected."""

import os

import torch
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from tests_pytorch.helpers.ranks import QUIET_OPTIONS, TIMEOUT

BATCH_COUNT = 2


class StepCounterModel(LightningModule):
    """Adds 1 to every weight in each step, and logs a "score" that is lowest in the first epoch."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4, bias=False)
        torch.nn.init.zeros_(self.layer.weight)
        self.start_step = None

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        return DataLoader(torch.ones(BATCH_COUNT, 4))

    def on_train_start(self):
        self.start_step = self.global_step

    def training_step(self, batch, batch_idx):
        output = self.layer(batch)
        assert output.unique().tolist() == [4 * self.global_step], "the weights are from another step"
        self.log("score", float(self.current_epoch))
        return -output.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0, momentum=1e-30)  # FSDP cannot load an optimizer without state


def create_trainer(callbacks, max_epochs=2, **options):
    defaults = {
        **QUIET_OPTIONS,
        "accelerator": "cpu",
        "enable_checkpointing": bool(callbacks),
        "use_distributed_sampler": False,
    }
    return Trainer(callbacks=callbacks, max_epochs=max_epochs, **(defaults | options))


def create_fsdp2_options(is_sharded=True):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=is_sharded, timeout=TIMEOUT)
    return {"strategy": strategy, "devices": 2}


def fit_from_last(callbacks, max_epochs=2, **options):
    """Returns the step at which training started, or `None` if nothing was left to train."""
    model = StepCounterModel()
    create_trainer(callbacks, max_epochs, **options).fit(model, ckpt_path="last")
    return model.start_step


def read_step(path):
    return torch.load(path / "meta.pt" if path.is_dir() else path, weights_only=True)["global_step"]


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)
