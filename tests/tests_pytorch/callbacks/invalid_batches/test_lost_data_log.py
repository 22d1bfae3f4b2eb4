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
"""`InvalidBatchRecorder` logs every invalid batch and every unreadable sample."""

import json
import logging
import math
from pathlib import PurePosixPath

import fsspec
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import InvalidBatchRecorder
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_fork.test_docs import execute_snippets, read_snippet
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks


class FileDataset:
    def __init__(self, nan=(), corrupt=(), zero=()):
        self.values = {**dict.fromkeys(nan, math.nan), **dict.fromkeys(zero, 0.0)}
        self.corrupt = corrupt

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index in self.corrupt:
            raise OSError(f"file {index}")
        return torch.tensor(self.values.get(int(index), 1.0))


class Model(LightningModule):
    """A sample of 0 gives a finite loss with an infinite gradient."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return (batch * self.weight).sqrt().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("value", batch.mean())

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def make_trainer(output_directory, world_size=1, policy=None, **options):
    recorder = InvalidBatchRecorder(output_directory, max_records=1)
    return create_test_trainer(world_size, callbacks=[recorder], invalid_loss_strategy=policy, **options)


def read_lines(output_directory, *keys, rank=0):
    lines = [json.loads(line) for line in (output_directory / f"lost-v1-rank={rank}.jsonl").read_text().splitlines()]
    return [tuple(line[key] for key in keys) for line in lines] if keys else lines


def test_line_keys_and_base_indices_through_two_subsets(tmp_path):
    dataset = Subset(Subset(FileDataset(nan=[20], corrupt=[26]), torch.arange(10, 48)), range(8, 20))
    make_trainer(tmp_path, policy=InvalidLossPolicy(bad_samples="drop")).fit(Model(), DataLoader(dataset, 4))
    common = {"stage": "train", "epoch": 0, "rank": 0, "sample_ids": None}
    batch = {"batch_idx": 0, "reason": "nan", "error": None, "indices": [0, 1, 2, 3], "base_indices": [18, 19, 20, 21]}
    sample = {"batch_idx": 2, "reason": "unreadable", "error": "OSError: file 26", "indices": [8], "base_indices": [26]}
    assert read_lines(tmp_path) == [{**common, **batch, "global_step": 0}, {**common, **sample, "global_step": 1}]


def test_nonfinite_gradient_logs_the_valid_batches_of_its_window(tmp_path):
    policy = InvalidLossPolicy("never_skip")
    loader = DataLoader(FileDataset(nan=[0, 14], zero=[12]), 2)
    make_trainer(tmp_path, policy=policy, accumulate_grad_batches=3).fit(Model(), loader)
    gradient = "nonfinite_gradient"
    expected = [("nan", [0, 1]), ("nan", [14, 15]), (gradient, [12, 13]), (gradient, [16, 17])]
    assert read_lines(tmp_path, "reason", "indices") == expected


def test_caught_exception_and_fully_unreadable_batch(tmp_path):
    loader = DataLoader(FileDataset(corrupt=[4, 5]), 2)
    make_trainer(tmp_path / "catch", policy=InvalidLossPolicy(catch=(OSError,))).fit(Model(), loader)
    assert read_lines(tmp_path / "catch", "reason", "error", "indices") == [("exception", "OSError: file 4", [4, 5])]
    make_trainer(tmp_path / "drop", policy=InvalidLossPolicy(bad_samples="drop")).fit(Model(), loader, loader)
    assert read_lines(tmp_path / "drop", "stage", "indices") == [
        (stage, [i]) for stage in ("train", "validate") for i in (4, 5)
    ]


def test_evaluation_with_two_loaders_but_not_the_sanity_check(tmp_path):
    loaders = [DataLoader(Subset(FileDataset(nan=[9]), range(8, 16)), 4), DataLoader(FileDataset(nan=[47]), 24)]
    trainer = make_trainer(tmp_path, policy=InvalidLossPolicy(evaluation=True))
    trainer.fit(Model(), DataLoader(FileDataset(), 24), loaders)
    trainer.test(Model(), loaders, verbose=False)
    expected_per_stage = [("nonfinite", 0, 0, [8, 9, 10, 11]), ("nonfinite", 1, 1, list(range(24, 48)))]
    lines = read_lines(tmp_path, "stage", "reason", "dataloader_idx", "batch_idx", "base_indices")
    assert lines == [(stage, *line) for stage in ("validate", "test") for line in expected_per_stage]


class NamedDataset(FileDataset):
    def get_sample_id(self, index):
        if index == 13:
            raise KeyError(index)
        return PurePosixPath("images", f"{index}.png")


class ForwardingSubset(Subset):
    def __getattr__(self, name):
        return getattr(self.dataset, name)


class NamedSubset(Subset):
    def get_sample_id(self, index):
        return torch.tensor(1000 + index)


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda dataset: dataset, ["images/20.png", "images/21.png"]),
        (lambda dataset: Subset(Subset(dataset, torch.arange(10, 48)), [10, 5]), ["images/20.png", "images/15.png"]),
        (lambda dataset: ForwardingSubset(dataset, [20, 5]), ["images/20.png", "images/5.png"]),
        (lambda dataset: NamedSubset(dataset, [20, 5]), [1000, 1001]),
        (lambda dataset: Subset(ConcatDataset([FileDataset(), dataset]), [68, 47]), ["images/20.png", None]),
        (lambda dataset: Subset(dataset, [13, 20]), [None, "images/20.png"]),
    ],
    ids=["plain", "nested subsets", "forwarding subset", "subset with IDs", "concatenation", "raising"],
)
def test_sample_ids_are_resolved_through_wrappers(wrap, expected, tmp_path):
    make_trainer(tmp_path).fit(Model(), DataLoader(wrap(NamedDataset(nan=[20])), 2))
    assert read_lines(tmp_path, "sample_ids") == [(expected,)]


def test_sample_id_of_an_unreadable_sample_in_a_stack_dataset(tmp_path):
    dataset = StackDataset(label=FileDataset(), image=NamedDataset(corrupt=[5]))
    loader = DataLoader(dataset, 4, collate_fn=lambda samples: torch.stack([sample["image"] for sample in samples]))
    make_trainer(tmp_path, policy=InvalidLossPolicy(bad_samples="drop")).fit(Model(), loader)
    assert read_lines(tmp_path, "sample_ids", "global_step") == [(["images/5.png"], 1)]


def test_masked_and_unreadable_batches_do_not_count_towards_max_records(tmp_path):
    class MaskingModel(Model):
        def training_step(self, batch):
            return {"loss": super().training_step(batch), "loss_weight": (batch != 0).sum()}

    def fit_rank():
        trainer = make_trainer(tmp_path, 2, InvalidLossPolicy("never_skip", bad_samples="drop"))
        dataset = FileDataset(zero=[0, 4], corrupt=[3], nan=[5])
        trainer.fit(MaskingModel(), DataLoader(dataset, sampler=range(trainer.local_rank, 8, 2)))

    run_on_ranks(2, fit_rank)
    assert [path.name for path in tmp_path.glob("*.pt")] == ["epoch=0-step=2-batch=2-rank=1.pt"]
    assert read_lines(tmp_path, "reason", "indices") == [("zero_weight", [0]), ("zero_weight", [4])]
    assert read_lines(tmp_path, "reason", "indices", rank=1) == [("unreadable", [3]), ("nan", [5])]


def test_stream_has_no_indices(tmp_path):
    make_trainer(tmp_path).fit(Model(), iter(DataLoader(FileDataset(nan=[9]), 4)))
    assert read_lines(tmp_path, "batch_idx", "indices", "base_indices") == [(2, None, None)]


def test_each_rank_writes_its_own_file(tmp_path):
    def fit_rank():
        trainer = make_trainer(tmp_path, 2, InvalidLossPolicy("never_skip", bad_samples="drop"))
        trainer.fit(
            Model(), DataLoader(FileDataset(nan=[1, 40], corrupt=[3]), 2, sampler=range(trainer.local_rank, 48, 2))
        )

    run_on_ranks(2, fit_rank)
    assert read_lines(tmp_path, "rank", "reason", "indices") == [(0, "nan", [40, 42])]
    assert read_lines(tmp_path, "rank", "reason", "indices", rank=1) == [(1, "unreadable", [3]), (1, "nan", [1])]


def test_log_on_an_fsspec_file_system():
    make_trainer("memory://lost-list").fit(Model(), DataLoader(FileDataset(nan=[0, 9]), 4))
    assert fsspec.filesystem("memory").cat_file("lost-list/lost-v1-rank=0.jsonl").count(b"\n") == 2


def test_failed_append_warns_once(tmp_path, caplog):
    (tmp_path / "lost-v1-rank=0.jsonl").mkdir()
    logger = logging.getLogger("lightning.pytorch.callbacks.invalid_batches.lost_data_log")
    logger.addHandler(caplog.handler)
    try:
        (trainer := make_trainer(tmp_path)).fit(Model(), DataLoader(FileDataset(nan=[0, 9]), 4))
    finally:
        logger.removeHandler(caplog.handler)
    assert trainer.global_step == 10
    assert len({record for record in caplog.records if "could not append to" in record.getMessage()}) == 1


def test_recipe_removes_exactly_the_bad_samples(tmp_path):
    recipe = read_snippet("docs/diagnosis.md", "def remove_suspects")
    remove_suspects = execute_snippets(recipe)["remove_suspects"]
    dataset = FileDataset(nan=[2, 17], corrupt=[5, 44], zero=[30])
    train_split = Subset(dataset, range(40))
    val_split = Subset(dataset, range(40, 48))

    def count_lost_data(output_directory, train_split, val_split, max_epochs):
        policy = InvalidLossPolicy("never_skip", bad_samples="drop", evaluation=True)
        trainer = make_trainer(output_directory, policy=policy, max_epochs=max_epochs)
        train_loader = DataLoader(train_split, 4, shuffle=True, generator=torch.Generator().manual_seed(0))
        trainer.fit(Model(), train_loader, DataLoader(val_split, 4))
        return sum(InvalidBatchRecorder.summarize(output_directory).counts.values())

    assert len(remove_suspects(train_split, tmp_path / "first")) == 40
    assert count_lost_data(tmp_path / "first", train_split, val_split, max_epochs=5) > 20
    train_split = remove_suspects(train_split, tmp_path / "first")
    val_split = remove_suspects(val_split, tmp_path / "first", "validate")
    assert set(range(48)).difference(train_split.indices, val_split.indices) == {2, 5, 17, 30, 44}
    assert count_lost_data(tmp_path / "second", train_split, val_split, max_epochs=1) == 0
