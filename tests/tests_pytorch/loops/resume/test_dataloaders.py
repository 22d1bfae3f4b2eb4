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
"""Each kind of loader resumes with the samples that an uninterrupted run gets."""

import multiprocessing
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities import CombinedLoader, InvalidLossPolicy
from tests_pytorch.helpers.ranks import create_test_trainer
from tests_pytorch.helpers.resuming import (
    ROWS,
    HookCallback,
    Job,
    RowDataset,
    StochasticModel,
    assert_resumes_exactly,
    create_shuffled_loader,
)

WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 1, "persistent_workers": True}
CHECKPOINT_NUMBERS = [2, 4, 6]  # in the first epoch, at its end, and in the second


def create_generator():
    return torch.Generator().manual_seed(torch.initial_seed())


def create_weighted_sampler(**options):
    return WeightedRandomSampler(torch.arange(1.0, 13), 12, **options)


def create_stateful_loader(*args, **options):
    return create_shuffled_loader(
        *args, cls=pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader, **options
    )


class Stream:
    """Yields different rows in each epoch, with added noise."""

    def __init__(self, rank, size=4):
        self.rank = rank
        self.size = size
        self.epoch = 0
        self.position = 0

    def __iter__(self):
        while self.position < self.size:
            index = 30 * self.rank + 8 * self.epoch + self.position
            self.position = self.position + 1
            yield torch.tensor([index]), ROWS[index : index + 1] + torch.rand(())
        self.epoch = self.epoch + 1
        self.position = 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class LazyRestoreLoader:
    """Has a length, and applies a loaded state only when its first batch is read."""

    position = 0
    start = 0

    def __init__(self, rank):
        self.batches = list(DataLoader(RowDataset(), 3, generator=torch.Generator()))

    def __len__(self):
        return 4

    def __iter__(self):
        self.position = self.start
        self.start = 0
        for batch in self.batches[self.position :]:
            self.position += 1
            yield batch

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class Stateless(IterableDataset):
    def __iter__(self):
        return (RowDataset()[index] for index in range(12))


class Prefetching(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class ReversedSampler:
    def __len__(self):
        return 12

    def __iter__(self):
        return reversed(range(12))


LOADERS = {
    "augmented": lambda _: create_shuffled_loader(dataset=RowDataset(noise=True)),
    "own generator": lambda _: create_shuffled_loader(generator=create_generator()),
    "with replacement": lambda _: create_shuffled_loader(
        sampler=RandomSampler(range(12), True, generator=create_generator())
    ),
    "subset": lambda _: create_shuffled_loader(sampler=SubsetRandomSampler(range(1, 12))),
    "weighted": lambda _: create_shuffled_loader(sampler=create_weighted_sampler()),
    "list of batches": lambda _: DataLoader(RowDataset(), batch_sampler=[[0, 1], [5], [2, 3], [7, 8]]),
    "workers": partial(create_shuffled_loader, **WORKERS),
    "persistent workers": partial(create_shuffled_loader, **PERSISTENT),
    "stateful": create_stateful_loader,
    "stateful with workers": partial(create_stateful_loader, **WORKERS),
    "stateful and persistent": partial(create_stateful_loader, **PERSISTENT),
    "stateful and weighted": lambda _: create_stateful_loader(sampler=create_weighted_sampler()),
    "stream": Stream,
    "late state": LazyRestoreLoader,
    "two loaders": lambda _: {
        "a": create_shuffled_loader(dataset=RowDataset(noise=True)),
        "b": create_shuffled_loader(),
    },
    "loader and stream": lambda rank: CombinedLoader({"a": Stream(rank), "b": create_shuffled_loader()}, "max_size"),
}


@pytest.mark.parametrize("name", LOADERS)
def test_one_process(tmp_path, name):
    Job(tmp_path, LOADERS[name]).assert_resumes(numbers=CHECKPOINT_NUMBERS)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADERS)
def test_from_the_end_of_an_epoch(tmp_path, name):
    Job(tmp_path, LOADERS[name]).assert_resumes("on_train_epoch_end")


@pytest.mark.parametrize(
    "name", ["augmented", "weighted", "persistent workers", "stateful", "stateful and weighted", "stream"]
)
def test_each_rank_has_its_own_position(tmp_path, name):
    Job(tmp_path, LOADERS[name], world_size=2).assert_resumes(numbers=[1, 3])


@pytest.mark.parametrize("name", ["weighted", "persistent workers", "stateful", "stream"])
def test_a_resumed_run_saves_what_the_next_one_needs(tmp_path, name):
    job = Job(tmp_path, LOADERS[name])
    uninterrupted = job.fit()
    path = None
    completed_event_count = 0
    for number in (5, 1, 1, 2):
        [result] = job.fit(path, save_in="on_train_batch_end")
        path = list(result.saved_after)[number - 1]
        completed_event_count += number
    assert_resumes_exactly(job.fit(path), uninterrupted, [completed_event_count])


def test_fast_forwarded_samples_are_not_loaded(tmp_path):
    [result] = Job(tmp_path).assert_resumes(numbers=[6])
    assert result.read == [index for _, _, [indices] in result.events for index in indices]


def test_the_injected_sampler_keeps_its_seed(tmp_path):
    seeds = iter(range(1, 9))

    class ReseedingJob(Job):
        def fit(self, *args, **options):
            seed = next(seeds)
            self.callbacks = lambda: [HookCallback("setup", lambda *_: seed_everything(seed, verbose=False))]
            return super().fit(*args, **options)

    ReseedingJob(tmp_path, world_size=2).assert_resumes(numbers=[3])


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
@pytest.mark.parametrize("every", [1, 2])
def test_reloaded_loaders(tmp_path, hook, every):
    class ReloadingModel(StochasticModel):
        def setup(self, stage):
            self.train_dataloader = lambda: create_shuffled_loader(
                dataset=RowDataset(64), sampler=SubsetRandomSampler(self.choose())
            )

        def choose(self):
            return (torch.randperm(12)[:9] + 12 * self.current_epoch).tolist()

    def data(_):
        raise AssertionError("the module has its own")

    job = Job(tmp_path, data, ReloadingModel, options={"reload_dataloaders_every_n_epochs": every, "max_epochs": 4})
    job.assert_resumes(hook, [2, 3] if hook == "on_train_epoch_end" else [2, 3, 5, 8])


def test_a_step_that_fetches_two_batches(tmp_path):
    class DataloaderIterModel(StochasticModel):
        def training_step(self, dataloader_iter):
            return sum(self.compute_loss([part.to(self.device) for part in next(dataloader_iter)[0]]) for _ in range(2))

    Job(tmp_path, lambda _: create_shuffled_loader(dataset=RowDataset(24)), DataloaderIterModel).assert_resumes(
        numbers=[1, 6]
    )


@pytest.mark.parametrize(
    "loader", [{}, pytest.param(PERSISTENT, marks=pytest.mark.slow)], ids=["in process", "persistent"]
)
@pytest.mark.parametrize(
    "policy",
    [{"bad_samples": "drop"}, {"bad_samples": "replace"}, {"catch": (OSError,)}, {"uneven_inputs": "pad"}],
    ids=str,
)
def test_options_of_the_policy(tmp_path, policy, loader):
    def data(rank):
        if "uneven_inputs" in policy:
            return create_shuffled_loader(dataset=RowDataset(12 - 6 * rank, nan=[4]), **loader)
        return create_shuffled_loader(dataset=RowDataset(nan=[4], corrupt=[7]), **loader)

    options = {"invalid_loss_strategy": InvalidLossPolicy("never_skip", **policy), "use_distributed_sampler": False}
    Job(tmp_path, data, world_size=2, options=options).assert_resumes(numbers=[3, 6])


@pytest.mark.parametrize("limit", [None, 6])
def test_padded_streams_of_different_lengths(tmp_path, limit):
    options = {
        "invalid_loss_strategy": InvalidLossPolicy("never_skip", uneven_inputs="pad"),
        "limit_train_batches": limit,
    }
    Job(tmp_path, lambda rank: Stream(rank, 6 - 3 * rank), world_size=2, options=options).assert_resumes(
        numbers=[1, 4, 6, 8]
    )


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (lambda _: DataLoader(Stateless(), 3), "`DataLoader` has no state and cannot be fast-forwarded"),
        (lambda _: create_shuffled_loader(cls=Prefetching), "`Prefetching` has no state and cannot be fast-forwarded"),
        (lambda _: create_shuffled_loader(sampler=ReversedSampler()), "`ReversedSampler` is a custom sampler"),
        (lambda _: create_shuffled_loader(dataset=RowDataset(noise=True), **WORKERS), "workers draw random numbers"),
        (
            lambda _: {"a": create_shuffled_loader(), "b": create_shuffled_loader(dataset=RowDataset(3))},
            "a shorter `DataLoader` had started over",
        ),
    ],
)
def test_inexact_resume_warns_once(tmp_path, data, expected_message):
    job = Job(tmp_path, data)
    job.fit(save_in="on_train_batch_end")
    [result] = job.fit(tmp_path / "_6.ckpt")
    [warning_message] = result.inexact_resume_warnings
    assert expected_message in warning_message
    assert len(result.events) == 6 or "`DataLoader` has no state" in expected_message


@pytest.mark.parametrize(
    "data",
    [lambda _: DataLoader(Stateless(), 3), lambda _: create_shuffled_loader(dataset=RowDataset(noise=True), **WORKERS)],
)
def test_resume_at_epoch_start_is_exact_with_any_loader(tmp_path, data):
    Job(tmp_path, data).assert_resumes("on_train_epoch_end")


def test_persistent_workers_with_rng_warn_at_epoch_end(tmp_path):
    job = Job(tmp_path, lambda _: create_shuffled_loader(dataset=RowDataset(noise=True), **PERSISTENT))
    [uninterrupted] = job.fit(save_in="on_train_epoch_end")
    [result] = job.fit(tmp_path / "_1.ckpt")
    assert result.events == uninterrupted.events[4:]
    assert "workers draw random numbers" in result.inexact_resume_warnings[0]


def test_changed_data_length_warns(tmp_path):
    Job(tmp_path).fit(save_in="on_train_batch_end")
    [result] = Job(tmp_path, lambda _: create_shuffled_loader(dataset=RowDataset(18))).fit(tmp_path / "_2.ckpt")
    assert "data has changed" in result.inexact_resume_warnings[0]
    assert len(result.events) == 3 * 6 - 2


def test_a_new_epoch_may_have_a_loader_that_the_saved_state_does_not_fit(tmp_path):
    Job(tmp_path, create_stateful_loader).fit(save_in="on_train_epoch_end")
    [result] = Job(tmp_path, partial(create_stateful_loader, **WORKERS)).fit(tmp_path / "_1.ckpt")
    assert "data has changed" in result.inexact_resume_warnings[0]
    assert len(result.events) == 8


def test_loader_is_not_modified(tmp_path):
    loader = create_shuffled_loader(**WORKERS)
    before = dict(vars(loader))
    job = Job(tmp_path, lambda _: loader)

    def check(trainer):
        assert vars(loader) == before

    job.fit(save_in="on_train_batch_end")
    assert len(job.fit(tmp_path / "_2.ckpt", after=check)[0].events) == 10


@pytest.mark.parametrize("workers", [0, 1])
def test_a_queue_loses_nothing_when_a_run_resumes_between_epochs(tmp_path, workers):
    consumed = multiprocessing.Value("i", 0)
    seen = []

    class Queue(torch.utils.data.IterableDataset):
        def __iter__(self):
            for _ in range(3):
                consumed.value += 1
                yield torch.full((32,), float(consumed.value))

    class Model(BoringModel):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(int(batch[0]))

    path = None
    for epoch_count in (1, 3):
        trainer = create_test_trainer(1, max_epochs=epoch_count, limit_val_batches=0)
        loader = DataLoader(Queue(), None, num_workers=workers, multiprocessing_context="fork" if workers else None)
        trainer.fit(Model(), loader, ckpt_path=path)
        trainer.save_checkpoint(path := tmp_path / "run.ckpt")
    assert seen == list(range(1, 10))


class CopyCountingStream(Stream):
    copy_count = 0

    def state_dict(self):
        self.copy_count += 1
        return super().state_dict()


class WithoutHooks(StochasticModel):
    """Has no hook that could save a checkpoint."""

    on_train_start = LightningModule.on_train_start
    on_train_epoch_start = LightningModule.on_train_epoch_start


def test_stream_state_is_not_copied_when_nothing_can_save():
    stream = CopyCountingStream(0, size=20)
    create_test_trainer(1).fit(WithoutHooks(), stream)
    assert stream.copy_count == 1  # for a save after `fit`


def create_stateful_stream(_):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(Stateless(), 3)


@pytest.mark.parametrize("create_loader", [Stream, create_stateful_stream])
@pytest.mark.parametrize(("limit", "batch_count"), [({"max_epochs": 1}, 4), ({"max_steps": 6}, 6)])
def test_stream_resumes_exactly_without_per_batch_copies(tmp_path, create_loader, limit, batch_count):
    job = Job(tmp_path, create_loader, WithoutHooks)
    checkpoint_callback = ModelCheckpoint(tmp_path, "callback")
    job.fit(
        callbacks=[checkpoint_callback], after=lambda trainer: trainer.save_checkpoint(tmp_path / "user.ckpt"), **limit
    )
    expected = job.fit()
    for name in ("callback", "user"):
        assert_resumes_exactly(job.fit(tmp_path / f"{name}.ckpt"), expected, [batch_count])


def test_lost_prefetched_batch_warns(tmp_path):
    class EarlyStopModel(WithoutHooks):
        def training_step(self, batch):
            self.trainer.should_stop = self.global_step == 1
            return self.compute_loss(batch)

    job = Job(tmp_path, Stream, EarlyStopModel)
    job.fit(after=lambda trainer: trainer.save_checkpoint(tmp_path / "stopped.ckpt"))
    assert "that batch is skipped" in job.fit(tmp_path / "stopped.ckpt")[0].inexact_resume_warnings[0]


class ResetsWhenExhausted(LazyRestoreLoader):
    """Keeps a restored position until its iterator is exhausted, like LitData's loader."""

    def __iter__(self):
        for index in range(self.start, 4):
            self.position = index + 1
            yield self.batches[index]
        self.start = 0


def test_epoch_after_resumed_one_is_complete(tmp_path):
    Job(tmp_path, ResetsWhenExhausted).assert_resumes(numbers=CHECKPOINT_NUMBERS)


@pytest.mark.slow
def test_litdata_resumes_exactly(tmp_path):
    litdata = pytest.importorskip("litdata")
    (tmp_path / "data").mkdir()
    cache = litdata.streaming.Cache(str(tmp_path / "data"), chunk_size=3)
    for index in range(12):
        cache[index] = (index, ROWS[index])
    cache.done()
    cache.merge()

    def create_loader(_):
        return litdata.StreamingDataLoader(litdata.StreamingDataset(str(tmp_path / "data"), shuffle=True), batch_size=3)

    Job(tmp_path, create_loader).assert_resumes(numbers=CHECKPOINT_NUMBERS)


def test_probe_reads_do_not_change_random_numbers(tmp_path):
    options = {"invalid_loss_strategy": InvalidLossPolicy("never_skip", bad_samples="replace"), "max_epochs": 1}
    job = Job(tmp_path, lambda _: DataLoader(RowDataset(24, noise=True, corrupt=[13]), 3), options=options)
    job.assert_resumes(numbers=[3, 4])
