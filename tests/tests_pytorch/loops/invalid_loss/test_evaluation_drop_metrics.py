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
"""The logger gets the counts of dropped batches and samples beside the results of an evaluation."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.ranks import ListLogger, create_test_trainer, run_on_ranks

POLICY = InvalidLossPolicy("never_skip", evaluation=True, bad_samples="drop")


class MeanModel(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return (batch * self.weight).mean()

    def validation_step(self, batch):
        self.log("mean", batch.mean(), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def create_loader(nan_indices=(), unreadable_indices=()):
    dataset = {index: torch.tensor(math.nan if index in nan_indices else 1.0) for index in range(8)}
    for index in unreadable_indices:
        del dataset[index]
    return DataLoader(dataset, batch_size=2, sampler=range(8))


def get_logged_counts(logger):
    rows = [row for row in logger.rows if "mean" in row]
    return [{key: value for key, value in row.items() if key.startswith("invalid_loss/")} for row in rows]


@pytest.mark.parametrize("world_size", [1, 2])
def test_counts_of_all_ranks_are_in_the_row_of_the_result(world_size):
    def test_rank():
        trainer = create_test_trainer(world_size, logger=ListLogger(), invalid_loss_strategy=POLICY)
        results = trainer.test(MeanModel(), create_loader([0, 2], [7]), verbose=False)
        trainer.test(MeanModel(), create_loader(), verbose=False)
        return results, get_logged_counts(trainer.logger)

    results, counts = run_on_ranks(world_size, test_rank)[0]
    assert results == [{"mean": 1.0}]
    expected = {"invalid_loss/test_dropped_batches": 2 * world_size, "invalid_loss/test_dropped_samples": world_size}
    assert counts == [expected, {}]


def test_each_validation_counts_neither_training_nor_earlier_validations():
    trainer = create_test_trainer(1, logger=ListLogger(), invalid_loss_strategy=POLICY, max_epochs=2)
    trainer.fit(MeanModel(), create_loader([4], [1]), create_loader([0]))
    assert get_logged_counts(trainer.logger) == [{"invalid_loss/val_dropped_batches": 1}] * 2


def test_stream_that_an_exception_ends_is_counted():
    def generate_batches():
        yield torch.ones(2)
        raise OSError("connection lost")

    policy = InvalidLossPolicy(evaluation=True, catch=(OSError,))
    trainer = create_test_trainer(1, logger=ListLogger(), invalid_loss_strategy=policy)
    trainer.test(MeanModel(), generate_batches(), verbose=False)
    (counts,) = get_logged_counts(trainer.logger)
    assert counts["invalid_loss/test_broken_streams"] == 1
