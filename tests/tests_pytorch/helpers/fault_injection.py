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
"""Injects the faults that only the options of `InvalidLossPolicy` handle: exceptions, spikes and missing batches."""

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.faults import FaultyModel, assert_matches_reference

EXCEPTIONS = ("unreadable", "bad_collate", "bad_transfer", "raises", "raises_in_backward")


class UnreadableFileError(OSError):
    def __init__(self, path, cause):  # a dataloader cannot rebuild this from a worker's message
        super().__init__(f"{path} is {cause}")


class FailInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise MemoryError("in backward")


class FaultyFileDataset(Dataset):
    def __init__(self, schedule, rank):
        self.schedule = schedule
        self.rank = rank

    def __len__(self):
        return sum(
            self.schedule.faults.get((self.rank, index)) != "absent" for index in range(self.schedule.batch_count)
        )

    def __getitem__(self, index):
        fault = self.schedule.faults.get((self.rank, index))
        if fault == "unreadable":
            raise UnreadableFileError(f"{index}.png", "truncated")
        return fault, None if fault == "none_batch" else self.schedule.get_batch(self.rank, index)


class FaultyFileStream(IterableDataset):
    """An iterable dataset that, unlike a generator, continues after an exception."""

    def __init__(self, files):
        self.files = files

    def __iter__(self):
        return map(self.files.__getitem__, range(len(self.files)))


def collate_or_raise(sample):
    if sample[0] == "bad_collate":
        raise OSError("cannot collate")
    return sample[1]


class FaultInjectionModel(FaultyModel):
    is_stream = False
    worker_count = 0

    def train_dataloader(self):
        files = FaultyFileDataset(self.schedule, self.global_rank)
        dataset = FaultyFileStream(files) if self.is_stream else files
        return DataLoader(dataset, batch_size=None, collate_fn=collate_or_raise, num_workers=self.worker_count)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training and self.get_fault(self.trainer.fit_loop.batch_idx + 1) == "bad_transfer":
            raise MemoryError("in transfer")
        return batch

    def compute_loss(self, batch, index):
        fault = self.get_fault(index)
        if fault == "raises":
            self.net(batch * torch.nan)
            raise OSError("in the step")
        if fault == "raises_in_backward":  # when the head has its gradient, and the stem has not
            with self.net.stem.register_forward_hook(lambda layer, inputs, output: FailInBackward.apply(output)):
                return self.net(batch)
        return self.net(batch) * 1e9 if fault == "spike" else super().compute_loss(batch, index)


def assert_policy_matches_reference(schedule, model_cls=FaultInjectionModel, trainer=None, **fields):
    policy = InvalidLossPolicy(schedule.strategy, **fields)
    return assert_matches_reference(schedule, model_cls, invalid_loss_strategy=policy, **(trainer or {}))
