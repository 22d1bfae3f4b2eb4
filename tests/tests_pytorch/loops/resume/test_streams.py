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
"""A Hugging Face stream in a plain `DataLoader` resumes exactly, and nothing is discarded from another stream."""

import io
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks

datasets = pytest.importorskip("datasets")

ROW_COUNT = 48


def create_stream(seed=0, **columns):
    stream = datasets.Dataset.from_dict({"index": range(ROW_COUNT), **columns}).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=seed, buffer_size=8, max_buffer_input_shards=1)


class StreamModel(LightningModule):
    def __init__(self, create_loader):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.create_loader = create_loader
        self.batches = []

    def train_dataloader(self):
        return self.create_loader(self.trainer)

    def on_train_epoch_start(self):
        if hasattr(self.trainer.train_dataloader.dataset, "set_epoch"):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    def training_step(self, batch):
        self.batches.append({name: values.tolist() for name, values in batch.items()} | {"rng": torch.rand(()).item()})
        return self.layer(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class IteratorModel(StreamModel):
    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        return super().training_step(batch)


def fit_stream(directory, create_loader, resumed_step=None, world_size=1, model_class=StreamModel, **options):
    """Trains two epochs with a checkpoint at each step. Returns each rank's batches and its warnings on resuming."""

    def fit_rank():
        torch.manual_seed(resumed_step or 0)
        checkpoint = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = create_test_trainer(
            world_size, max_epochs=2, callbacks=checkpoint, enable_checkpointing=True, **options
        )
        model = model_class(create_loader)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(model, ckpt_path=resumed_step and directory / f"step={resumed_step}.ckpt")
        return model.batches, " ".join(str(item.message) for item in caught if "You're resuming" in str(item.message))

    return run_on_ranks(world_size, fit_rank)


def assert_resumes_exactly(directory, create_loader, steps, **options):
    expected_results = fit_stream(directory, create_loader, **options)
    for step in steps:
        results = fit_stream(directory, create_loader, step, **options)
        assert results == [(batches[step:], "") for batches, _ in expected_results], step
    return expected_results


@pytest.mark.parametrize("num_workers", [0, 2])
def test_stream_with_random_augmentation_resumes_exactly(tmp_path, num_workers):
    def create_loader(trainer):
        return DataLoader(create_stream().map(lambda _: {"noise": torch.rand(()).item()}), 12, num_workers=num_workers)

    assert_resumes_exactly(tmp_path, create_loader, steps=[1, 3, 4, 6])


@pytest.mark.parametrize("model_class", [StreamModel, IteratorModel])
def test_stream_that_is_not_prefetched_resumes_exactly(tmp_path, model_class):
    options = {"limit_train_batches": 3, "model_class": model_class}
    assert_resumes_exactly(tmp_path, lambda _: DataLoader(create_stream(), 12), steps=[2, 4], **options)


def test_each_rank_resumes_its_part_of_a_stream(tmp_path):
    from datasets.distributed import split_dataset_by_node

    def create_loader(trainer):
        return DataLoader(split_dataset_by_node(create_stream(), trainer.global_rank, trainer.world_size), 6)

    assert_resumes_exactly(tmp_path, create_loader, steps=[6], world_size=2)


def test_corrupt_image_costs_one_row(tmp_path):
    image_file = io.BytesIO()
    pytest.importorskip("PIL.Image").new("L", (2, 2)).save(image_file, "PNG")
    images = [{"bytes": b"corrupt" if index == 7 else image_file.getvalue()} for index in range(ROW_COUNT)]

    def decode_image(row):
        try:
            return {"image": datasets.Image().decode_example(row["image"])}
        except OSError:
            return {"image": None}

    def create_loader(trainer):
        stream = create_stream(image=images).cast_column("image", datasets.Image())
        stream = stream.decode(False).map(decode_image).filter(lambda row: row["image"] is not None)
        return DataLoader(stream.remove_columns("image"), 12)

    ((batches, _),) = assert_resumes_exactly(tmp_path, create_loader, steps=[2])
    assert {index for batch in batches[:4] for index in batch["index"]} == set(range(ROW_COUNT)) - {7}


@pytest.mark.parametrize(
    ("create_saved_loader", "create_resumed_loader", "cause"),
    [
        (lambda _: DataLoader(create_stream(None), 12), None, "Pass a constant `seed`"),
        (lambda _: DataLoader(create_stream(), 12), lambda _: DataLoader(create_stream(), 6), "with `batch_size=12`"),
        (lambda _: StatefulDataLoader(create_stream(), 12), None, "shuffle buffer"),
    ],
    ids=["unseeded", "batch_size", "stateful"],
)
def test_inexact_resume_names_its_cause(tmp_path, create_saved_loader, create_resumed_loader, cause):
    fit_stream(tmp_path, create_saved_loader)
    ((_, warning),) = fit_stream(tmp_path, create_resumed_loader or create_saved_loader, resumed_step=2)
    assert cause in warning


def test_nothing_is_discarded_from_another_stream(tmp_path):
    class Queue(IterableDataset):
        def __iter__(self):
            return ({"index": index} for index in range(4))

    fit_stream(tmp_path, lambda _: DataLoader(Queue()))
    ((batches, _),) = fit_stream(tmp_path, lambda _: DataLoader(Queue()), resumed_step=2)
    assert batches[0]["index"] == [0]
