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
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import InvalidBatchRecorder
from lightning.pytorch.callbacks.invalid_batches.explain import Explanation
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.ranks import create_test_trainer

FORMAT_2_DIRECTORY = Path(__file__).parent / "format_2"


class NormModel(LightningModule):
    """A sample of zeros makes its gradient NaN. It wrote the files in `format_2`, on batches of three."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1, bias=False)

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().sqrt().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def create_dataset(bad_index, value=math.nan):
    return {index: torch.full((2,), value if index == bad_index else index + 1.0) for index in range(24)}


def fit_and_explain(loader, output_directory, **options):
    create_test_trainer(1, callbacks=InvalidBatchRecorder(output_directory), **options).fit(NormModel(), loader)
    (path,) = output_directory.glob("*.pt")
    return InvalidBatchRecorder.explain(path, NormModel())


def test_indices_of_a_shuffled_batch(tmp_path):
    with pytest.warns(UserWarning, match="To find the cause, pass a file that the recorder writes"):
        explanation = fit_and_explain(DataLoader(create_dataset(17), 8, shuffle=True, num_workers=1), tmp_path)
    assert (explanation.indices, explanation.notes) == ([17], ())
    assert "  indices:   17 of the dataset\n" in repr(explanation)


def test_indices_of_an_earlier_batch_of_the_window(tmp_path):
    assert fit_and_explain(DataLoader(create_dataset(9, 0.0), 4), tmp_path, accumulate_grad_batches=6).indices == [9]


@pytest.mark.parametrize("mode", ["drop", "replace"])
def test_indices_with_prefetching_and_an_unreadable_sample(mode, tmp_path):
    dataset = create_dataset(10)
    batches = (list(range(start, start + 4)) for start in range(0, 24, 4))
    del dataset[8]
    policy = InvalidLossPolicy(bad_samples=mode, uneven_inputs="pad")
    explanation = fit_and_explain(DataLoader(dataset, batch_sampler=batches), tmp_path, invalid_loss_strategy=policy)
    assert set(explanation.indices) == {10}


@pytest.mark.parametrize(
    ("collate", "indices", "note"),
    [
        (torch.stack, [5], "keeps the samples in order"),
        (lambda rows: torch.stack(rows[1:]), [], "indices [4, 5, 6, 7]"),
    ],
)
def test_indices_with_a_custom_collate_fn(collate, indices, note, tmp_path):
    explanation = fit_and_explain(DataLoader(create_dataset(5), 4, collate_fn=collate), tmp_path)
    assert explanation.indices == indices
    assert note in explanation.notes[0]


def test_loader_without_indices(tmp_path):
    explanation = fit_and_explain(iter(DataLoader(create_dataset(5), 4)), tmp_path)
    assert (explanation.samples, explanation.indices) == ([1], [])


@pytest.mark.parametrize(("name", "expected"), [("loss", (2, [2], "input")), ("gradient", (0, [1], "backward"))])
def test_records_of_format_2(name, expected):
    path = FORMAT_2_DIRECTORY / f"{name}.pt"
    assert InvalidBatchRecorder.load(path)["format_version"] == 2
    explanation = InvalidBatchRecorder.explain(path, NormModel())
    assert (explanation.batch_idx, explanation.samples, explanation.phase, explanation.indices) == (*expected, [])


def test_explanation_pickled_without_indices_loads():
    expected = Explanation(3, [1], "input", None, None, "the batch holds NaN.")
    old_explanation = Explanation(**vars(expected))
    del vars(old_explanation)["indices"]
    explanation = pickle.loads(pickle.dumps(old_explanation))
    assert explanation == expected
    assert repr(explanation) == repr(expected)
