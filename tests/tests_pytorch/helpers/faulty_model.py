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
"""A `LightningModule` that injects the faults of a schedule."""

import pytest
import torch
from tests_fabric.helpers import fault_schedules
from tests_fabric.helpers.fault_schedules import compute_faulty_loss, compute_reference, flatten_parameters
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks


class FaultSchedule(fault_schedules.FaultSchedule):
    def create_trainer(self, **options):
        schedule_options = {
            "max_epochs": self.epoch_count,
            "accumulate_grad_batches": self.window_size,
            "gradient_clip_val": self.clip_threshold,
        }
        return create_test_trainer(self.world_size, self.ddp, **{**schedule_options, **options})


class FaultyModel(LightningModule):
    def __init__(self, schedule):
        super().__init__()
        self.schedule = schedule
        self.net = schedule.build()
        self.observations = []
        if schedule.strategy is not None:
            self.invalid_loss_strategy = schedule.strategy

    def get_fault(self, index):
        return self.schedule.faults.get((self.global_rank, index))

    def train_dataloader(self):
        indices = range(self.schedule.batch_count)
        batches = [
            None if self.get_fault(i) == "none_batch" else self.schedule.get_batch(self.global_rank, i) for i in indices
        ]
        return DataLoader(batches, batch_size=None)

    def configure_optimizers(self):
        optimizer = self.schedule.optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def compute_loss(self, batch, index):
        return compute_faulty_loss(self.net, batch, self.get_fault(index))

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch, batch_idx)
        fault = self.get_fault(batch_idx)
        if fault == "zero_weight" or (self.schedule.is_weighted and loss is not None):
            return {"loss": loss, "loss_weight": 0 if fault == "zero_weight" else len(batch)}
        return {"loss": None} if fault == "none_in_dict" else loss


def assert_weights_match_reference(schedule, model_cls=FaultyModel):
    """Fits on real ranks, and compares the weights, the step count and the learning rate of each with the reference."""

    def job():
        trainer = schedule.create_trainer()
        model = model_cls(schedule)
        trainer.fit(model)
        return flatten_parameters(model.net), trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]

    (reference,) = run_on_ranks(1, lambda: compute_reference(schedule))
    for weights, step_count, lr in run_on_ranks(schedule.world_size, job):
        torch.testing.assert_close(weights, reference.weights, rtol=0, atol=1e-10)
        assert (step_count, lr) == (reference.steps, pytest.approx(reference.lr))
