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
"""Runs a fault schedule with unreadable samples in the `Trainer`."""

from tests_fabric.helpers import unreadable_samples

from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel


class UnreadableSampleSchedule(unreadable_samples.UnreadableSampleSchedule, FaultSchedule):
    def create_policy(self, **fields):
        return InvalidLossPolicy(self.strategy, bad_samples=self.mode, **fields)


class UnreadableSampleModel(FaultyModel):
    worker_count = 0

    def train_dataloader(self):
        return self.schedule.create_loader(getattr(self, "dp_rank", self.global_rank), num_workers=self.worker_count)

    def on_train_end(self):
        assert self.trainer.invalid_loss_stats.dropped_samples == self.schedule.count_dropped_samples()
