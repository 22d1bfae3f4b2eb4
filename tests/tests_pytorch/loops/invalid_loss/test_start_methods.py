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
"""`bad_samples` and `catch` with workers that receive the dataset through pickle."""

import json

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning.pytorch.callbacks import InvalidBatchRecorder
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.ranks import create_test_trainer

pytestmark = pytest.mark.slow


class DecodeError(Exception):
    """Cannot be unpickled, because its constructor takes other arguments than it stores."""

    def __init__(self, index, reason):
        super().__init__(f"sample {index} is {reason}")


class PartlyCorruptDataset(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 3:
            raise DecodeError(index, "truncated")
        return torch.full((32,), float(index))


class PartlyCorruptStream(IterableDataset):
    def __iter__(self):
        return map(PartlyCorruptDataset().__getitem__, range(6))


class RecordingModel(BoringModel):
    def __init__(self):
        super().__init__()
        self.trained_indices = []

    def training_step(self, batch, batch_idx):
        self.trained_indices += batch[:, 0].int().tolist()
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("start_method", "dataset_class", "options", "expected_indices"),
    [
        ("forkserver", PartlyCorruptDataset, {"bad_samples": "drop"}, [0, 1, 2, 4, 5]),
        ("spawn", PartlyCorruptDataset, {"catch": (DecodeError,)}, [0, 1, 4, 5]),
        ("forkserver", PartlyCorruptStream, {"catch": (DecodeError,)}, [0, 1, 4, 5]),
    ],
    ids=["bad_samples", "catch", "catch_in_stream"],
)
def test_failed_read_costs_only_its_samples(tmp_path, start_method, dataset_class, options, expected_indices):
    loader = DataLoader(
        dataset_class(), 2, num_workers=1, multiprocessing_context=start_method, persistent_workers=True
    )
    policy = InvalidLossPolicy("never_skip", **options)
    callbacks = [InvalidBatchRecorder(tmp_path)]
    model = RecordingModel()
    create_test_trainer(1, max_epochs=2, limit_val_batches=0, invalid_loss_strategy=policy, callbacks=callbacks).fit(
        model, loader
    )
    assert model.trained_indices == 2 * expected_indices
    lines = (tmp_path / "lost-v1-rank=0.jsonl").read_text().splitlines()
    assert ["sample 3 is truncated" in json.loads(line)["error"] for line in lines] == [True, True]
