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
"""Fault schedules whose batches are collated from a dataset with unreadable samples."""

import json
from dataclasses import dataclass, field

import torch
from torch.utils.data import DataLoader, Dataset

from tests_fabric.helpers.fault_schedules import FaultSchedule

ROWS_PER_BATCH = 8  # exceeds the largest batch size


@dataclass
class UnreadableSampleSchedule(FaultSchedule):
    """A schedule with unreadable samples and storage outages.

    `unreadable` maps (rank, batch index) to row indices, and `outages` maps it to the number of reads that fail from
    that batch on. With `mode="replace"`, leave exactly one row of a batch readable, so that the replacement is known.

    """

    mode: str = "drop"
    unreadable: dict = field(default_factory=dict)
    outages: dict = field(default_factory=dict)

    def get_full_batch(self, rank, index):
        return FaultSchedule.get_batch(self, rank, index)

    def get_batch(self, rank, index):
        full_batch = self.get_full_batch(rank, index)
        unreadable_rows = self.unreadable.get((rank, index), ())
        readable_rows = full_batch[[row for row in range(len(full_batch)) if row not in unreadable_rows]]
        return readable_rows.expand_as(full_batch) if unreadable_rows and self.mode == "replace" else readable_rows

    def create_loader(self, rank, **options):
        indices = [index for index in range(self.batch_count) if self.faults.get((rank, index)) != "absent"]
        sampler = [
            [ROWS_PER_BATCH * index + row for row in range(len(self.get_full_batch(rank, index)))] for index in indices
        ]
        return DataLoader(UnreadableRowDataset(self, rank), batch_sampler=sampler, collate_fn=torch.stack, **options)

    def count_dropped_samples(self):
        return self.epoch_count * sum(map(len, self.unreadable.values()))


class UnreadableRowDataset(Dataset):
    def __init__(self, schedule, rank):
        self.schedule = schedule
        self.rank = rank
        self.outages = dict(schedule.outages)
        self.reads_to_fail = 0

    def __len__(self):
        return ROWS_PER_BATCH * self.schedule.batch_count

    def __getitem__(self, sample_index):
        index, row = divmod(sample_index, ROWS_PER_BATCH)
        self.reads_to_fail += self.outages.pop((self.rank, index), 0)
        if self.reads_to_fail:
            self.reads_to_fail -= 1
            raise OSError("stale file handle")
        if row in self.schedule.unreadable.get((self.rank, index), ()):
            json.loads("{")
        return self.schedule.get_full_batch(self.rank, index)[row]
