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
"""A loader's workers stop when its iterator is dropped, without waiting for the garbage collector.

The collector closes an iterator's queues before it finalizes the iterator. The workers then never receive the shutdown
message, and their rank blocks for five seconds on each of them while the other ranks wait in a collective.
"""

import builtins
import gc
import multiprocessing
import traceback
from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks

EPOCHS = 2
BATCH_COUNT = 4
CATCH = {"catch": (OSError,), "evaluation": True}


class Samples(Dataset):
    def __init__(self, bad=(1,)):
        self.bad = bad

    def __len__(self):
        return BATCH_COUNT

    def __getitem__(self, index):
        if index in self.bad:
            self.read_missing_file()
        return torch.ones(2)

    def read_missing_file(self):
        raise OSError("unreadable")


class Chained(Samples):
    def read_missing_file(self):
        try:
            super().read_missing_file()
        except OSError as error:
            raise OSError("no sample") from error


class Grouped(Samples):
    def read_missing_file(self):
        errors = []
        try:
            super().read_missing_file()
        except OSError as error:
            errors.append(error)
        raise OSError("no sample") from builtins.ExceptionGroup("all mirrors have failed", errors)


class Stream(IterableDataset):
    def __len__(self):
        return BATCH_COUNT

    def __iter__(self):
        return map(Samples().__getitem__, range(BATCH_COUNT))


class Generator(Stream):
    def __iter__(self):
        yield from super().__iter__()


def create_loader(dataset, **options):
    return DataLoader(dataset, **{"num_workers": 1, **options})


def list_workers():
    return len(multiprocessing.active_children())


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.worker_counts = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        return self.layer(batch[0].to(self.device)).sum()

    def validation_step(self, batch):
        pass

    def on_train_epoch_end(self):
        self.worker_counts.append(list_workers())


class DataloaderIterModel(Model):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


class CatchingDataloaderIterModel(Model):
    def training_step(self, dataloader_iter):
        try:
            return super().training_step(next(dataloader_iter)[0])
        except OSError as error:
            self.seen = type(error), "".join(traceback.format_exception(error))
            return None


PROGRAMS = {
    "map": (Model, lambda: create_loader(Samples()), CATCH),
    "stream": (Model, lambda: create_loader(Stream()), CATCH),
    "generator": (Model, lambda: create_loader(Generator()), CATCH),
    "persistent": (Model, lambda: create_loader(Samples(), persistent_workers=True), CATCH),
    "beside_the_workers": (
        Model,
        lambda: [create_loader(Samples(bad=())), create_loader(Chained(), num_workers=0)],
        CATCH,
    ),
    "step_fetches": (DataloaderIterModel, lambda: create_loader(Samples()), CATCH),
    "step_catches": (CatchingDataloaderIterModel, lambda: create_loader(Samples()), CATCH),
    "bad_samples": (Model, lambda: create_loader(Samples(), persistent_workers=True), {"bad_samples": "replace"}),
}
if hasattr(builtins, "ExceptionGroup"):
    PROGRAMS["group"] = (
        Model,
        lambda: [create_loader(Samples(bad=())), create_loader(Grouped(), num_workers=0)],
        CATCH,
    )


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_bad_data_leaves_no_workers(program):
    model_cls, loader_factory, options = PROGRAMS[program]

    def job():
        gc.disable()
        model = model_cls()
        policy = InvalidLossPolicy("never_skip", **options)
        trainer = create_test_trainer(2, invalid_loss_strategy=policy, max_epochs=EPOCHS, limit_val_batches=0)
        trainer.fit(model, loader_factory())
        return max(model.worker_counts), list_workers()

    for during, after in run_on_ranks(2, job):
        assert during <= 1
        assert after == 0


def test_bad_validation_data_leaves_no_workers():
    def job():
        gc.disable()
        model = Model()
        policy = InvalidLossPolicy("never_skip", **CATCH)
        trainer = create_test_trainer(2, invalid_loss_strategy=policy, max_epochs=EPOCHS)
        trainer.fit(model, create_loader(Samples(bad=()), num_workers=0), create_loader(Samples()))
        return max(model.worker_counts), list_workers(), trainer.invalid_loss_stats.invalid_evaluation_batches

    for during, after, dropped_count in run_on_ranks(2, job):
        assert during <= 1
        assert (after, dropped_count) == (0, 2 * EPOCHS)


FAILURES = {
    "raise": (Samples(), {"strategy": "raise", **CATCH}),
    "broken_stream": (Generator(), {"max_invalid_fraction": 0.9, **CATCH}),
    "outage": (Samples(bad=range(BATCH_COUNT)), {"bad_samples": "drop", "evaluation": True, "outage_seconds": 0.01}),
}


@pytest.mark.parametrize(
    ("entry", "failure"), [*(("fit", name) for name in FAILURES), ("validate", "broken_stream"), ("validate", "outage")]
)
def test_run_that_exceeds_a_limit_leaves_no_workers(entry, failure):
    dataset, options = FAILURES[failure]

    def job():
        gc.disable()
        policy = InvalidLossPolicy(**{"strategy": "never_skip", **options})
        failed = True
        trainer = create_test_trainer(2, invalid_loss_strategy=policy)
        with suppress(InvalidLossError):
            getattr(trainer, entry)(Model(), create_loader(dataset))
            failed = False
        return failed, list_workers()

    assert run_on_ranks(2, job) == [(True, 0)] * 2


@pytest.mark.parametrize("exceeds_limit", [False, True])
def test_fabric_leaves_no_workers(exceeds_limit):
    def train():
        policy = InvalidLossPolicy("never_skip", bad_samples="replace", outage_seconds=0.01)
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", invalid_loss_strategy=policy)
        fabric.launch()
        model = torch.nn.Linear(2, 1)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        samples = Samples(bad=range(BATCH_COUNT) if exceeds_limit else (1,))
        for batch in fabric.setup_dataloaders(create_loader(samples, persistent_workers=True)):
            fabric.backward(model(batch).sum())
            optimizer.step()

    def job():
        gc.disable()
        failed = True
        with suppress(InvalidLossError):
            train()
            failed = False
        return failed, list_workers()

    assert run_on_ranks(2, job) == [(exceeds_limit, 0)] * 2


@pytest.mark.parametrize("num_workers", [0, 1])
def test_dataloader_iter_step_gets_original_traceback(num_workers):
    def job():
        model = CatchingDataloaderIterModel()
        trainer = create_test_trainer(
            1, invalid_loss_strategy=InvalidLossPolicy("never_skip", **CATCH), limit_val_batches=0
        )
        trainer.fit(model, create_loader(Samples(), num_workers=num_workers))
        return model.seen

    ((kind, text),) = run_on_ranks(1, job)
    assert kind is OSError
    assert "in read_missing_file" in text


def test_an_exception_that_the_caller_is_handling_keeps_its_traceback():
    def first_attempt():
        size = 64
        raise MemoryError(size)

    def job():
        trainer = create_test_trainer(
            1, invalid_loss_strategy=InvalidLossPolicy("never_skip", **CATCH), limit_val_batches=0
        )
        try:
            first_attempt()
        except MemoryError as error:
            trainer.fit(Model(), create_loader(Samples(), num_workers=0))
            return [frame.f_locals.get("size") for frame, _ in traceback.walk_tb(error.__traceback__)]

    assert run_on_ranks(1, job) == [[None, 64]]
