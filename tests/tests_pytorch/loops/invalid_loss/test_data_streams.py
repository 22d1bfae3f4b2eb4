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
import itertools
import os
import signal
import time
import warnings
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning.fabric.invalid_loss.dataloader import _LoaderWrapper
from lightning.fabric.invalid_loss.monitors import _summarize_truncated_streams
from lightning.pytorch.utilities import InvalidLossPolicy, InvalidLossStats
from tests_pytorch.helpers.fault_injection import FaultInjectionModel
from tests_pytorch.helpers.faults import FaultSchedule, assert_results_match, compute_reference, get_training_result
from tests_pytorch.helpers.ranks import assert_all_raise, run_on_ranks

POLICY = InvalidLossPolicy("never_skip", catch=(OSError,), evaluation=True)


def read_sample(index):
    if index == 2:
        raise OSError("unreadable")
    return index


def iterate_shard(indices):
    for index in indices:
        yield read_sample(index)


class Stream(IterableDataset):
    def __init__(self, open_stream):
        self.open_stream = open_stream

    def __iter__(self):
        return self.open_stream()


class SizedStream(Stream):
    def __init__(self, open_stream, length):
        self.open_stream = open_stream
        self.length = length

    def __len__(self):
        return self.length


class TruncatedStreamModel(FaultInjectionModel):
    """A fault of `"unreadable"` ends the rank's generator."""

    is_sized = True

    def iterate_batches(self):
        for index in range(self.schedule.batch_count + 1):
            if self.get_fault(index) == "unreadable":
                raise OSError("unreadable")
            if index < self.schedule.batch_count:
                yield self.schedule.get_batch(self.global_rank, index)

    def train_dataloader(self):
        dataset = (
            SizedStream(self.iterate_batches, self.schedule.batch_count)
            if self.is_sized
            else Stream(self.iterate_batches)
        )
        return DataLoader(dataset, batch_size=None)

    def val_dataloader(self):
        return [0]

    def validation_step(self, batch):
        self.observations.append(self.current_epoch)


def create_truncated_schedule(*positions, batch_count=6, **options):
    faults = {}
    for rank, position in enumerate(positions):
        if position is not None:
            faults |= {(rank, index): "absent" for index in range(position, batch_count)} | {
                (rank, position): "unreadable"
            }
    return FaultSchedule("never_skip", faults, world_size=len(positions), batch_count=batch_count, **options)


def fit_and_capture_warnings(schedule, model_cls, policy=POLICY):
    trainer = schedule.create_trainer(invalid_loss_strategy=policy, num_sanity_val_steps=0)
    model = model_cls(schedule)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model)
    stats = trainer.invalid_loss_stats
    messages = " ".join(str(warning.message) for warning in caught)
    return get_training_result(trainer, model), (stats.broken_streams, stats.lost_batches), messages


@pytest.mark.parametrize(
    ("positions", "is_sized", "is_padded", "batch_count", "counts"),
    [
        ((2,), True, False, 4, (1, 3)),
        ((None, 1), True, False, 6, (1, 4)),
        ((0, None), False, False, 6, (1, 0)),
        ((2, 2), True, True, 4, (2, 6)),
        ((None, 5), True, False, 6, (0, 0)),
    ],
)
def test_truncated_epoch_is_validated_and_counted(positions, is_sized, is_padded, batch_count, counts):
    schedule = create_truncated_schedule(*positions, window_size=2, epoch_count=2)
    model_cls = type("Model", (TruncatedStreamModel,), {"is_sized": is_sized})
    policy = replace(POLICY, uneven_inputs="pad" if is_padded else None)
    results, totals, messages = zip(
        *run_on_ranks(schedule.world_size, lambda: fit_and_capture_warnings(schedule, model_cls, policy))
    )
    assert_results_match(results, compute_reference(replace(schedule, batch_count=batch_count)))
    assert [result.observations for result in results] == [[0, 1]] * schedule.world_size
    assert set(totals) == {(2 * counts[0], 2 * counts[1])}
    assert ("a stream ended directly after `OSError: unreadable`" in messages[0]) == any(counts)
    assert (f"ended {counts[1] // max(counts[0], 1)} batches early" in messages[0]) == bool(counts[1])
    assert "times out" not in messages[0]


@pytest.mark.parametrize(("window_size", "batch_count"), [(1, 3), (2, 3), (1, 1), (2, 1)])
def test_stream_raises_at_the_position_where_the_others_end(window_size, batch_count):
    schedule = create_truncated_schedule(
        None, batch_count, batch_count=batch_count, window_size=window_size, epoch_count=2
    )
    results = run_on_ranks(
        2, lambda: fit_and_capture_warnings(schedule, type("Model", (TruncatedStreamModel,), {"is_sized": False}))[0]
    )
    assert_results_match(
        results,
        compute_reference(
            replace(schedule, batch_count=batch_count + 1, faults={**schedule.faults, (0, batch_count): "absent"})
        ),
    )


def test_generator_that_yields_its_exception_is_not_closed():
    def iterate_results():
        for index in range(5):
            try:
                result = read_sample(index)
            except OSError as error:
                result = error
            yield result

    def unwrap_result(result):
        if isinstance(result, OSError):
            raise OSError("no sample") from result
        return result

    stream = _LoaderWrapper(Stream(lambda: map(unwrap_result, iterate_results())), InvalidLossPolicy(catch=(OSError,)))
    assert [item for item, _ in stream] == [0, 1, None, 3, 4]


def test_truncation_raises_with_max_invalid_fraction():
    run_rank = lambda: fit_and_capture_warnings(
        create_truncated_schedule(None, 2), TruncatedStreamModel, replace(POLICY, max_invalid_fraction=0.9)
    )
    assert_all_raise(2, run_rank, "InvalidLossError", "on rank 1", "unreadable", "3 batches", "max_invalid_fraction")


def test_truncation_raises_with_dataloader_iter():
    class Model(TruncatedStreamModel):
        def training_step(self, dataloader_iter):
            batch, batch_idx, _ = next(dataloader_iter)
            return super().training_step(batch.to(self.device), batch_idx)

    assert_all_raise(
        2,
        lambda: fit_and_capture_warnings(create_truncated_schedule(None, 2), Model),
        "InvalidLossError",
        "dataloader_iter",
    )


def test_truncated_validation_stream_is_counted_or_raises():
    class Model(TruncatedStreamModel):
        def val_dataloader(self):
            return DataLoader(SizedStream(lambda: iterate_shard(range(7) if self.global_rank else range(3, 10)), 7))

    def run_rank():
        with pytest.raises(RuntimeError, match="validation in epoch 0 loses data.*max_invalid_fraction"):
            fit_and_capture_warnings(FaultSchedule(batch_count=1), Model, replace(POLICY, max_invalid_fraction=0.9))
        return fit_and_capture_warnings(FaultSchedule(batch_count=1), Model)[1:]

    (counts, messages), (other_counts, _) = run_on_ranks(2, run_rank)
    assert counts == other_counts == (1, 4)
    assert all(part in messages for part in ("validation in epoch 0", "on rank 1", "4 batches early"))


class RecoveringIterator:
    """Uses a generator for each sample, and continues after an exception."""

    def __init__(self):
        self.indices = iter(range(5))

    def __next__(self):
        return sum(read_sample(index) for index in [next(self.indices)])


class DelegatingIterator:
    def __init__(self):
        self.samples = iterate_shard(range(5))

    def __next__(self):
        return next(self.samples)


def collate_samples(samples):
    return list(iterate_shard(samples))[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_only_a_stream_that_ends_after_an_exception_is_truncated(workers):
    def run_rank():
        loaders = {
            "shards": DataLoader(
                Stream(lambda: itertools.chain(iterate_shard(range(5)), iterate_shard([7]))), num_workers=workers
            ),
            "delegate": DataLoader(Stream(DelegatingIterator), num_workers=workers),
            "reader": DataLoader(Stream(RecoveringIterator), num_workers=workers),
            "collator": DataLoader(Stream(lambda: iter(range(5))), collate_fn=collate_samples, num_workers=workers),
        }
        streams = {
            name: _LoaderWrapper(loader, InvalidLossPolicy(catch=(OSError,))) for name, loader in loaders.items()
        }
        return {name: (sum(1 for _ in stream), stream.truncation_causes) for name, stream in streams.items()}

    expected_causes = ["OSError: unreadable"]
    assert run_on_ranks(1, run_rank) == [
        {"shards": (4, []), "delegate": (3, expected_causes), "reader": (5, []), "collator": (5, [])}
    ]


class FailsToUnpickle:
    def __reduce__(self):
        return read_sample, (2,)


def kill_worker(_):
    assert get_worker_info() is not None
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"collate_fn": kill_worker, "persistent_workers": True}, "DataLoader worker"),
        ({"collate_fn": lambda _: time.sleep(0.3), "timeout": 0.01}, "timed out"),
        ({"collate_fn": lambda _: FailsToUnpickle()}, "unreadable"),
        ({"worker_init_fn": lambda _: read_sample(2)}, "unreadable"),
        ({"sampler": iterate_shard([2]), "num_workers": 0}, "unreadable"),
    ],
    ids=["dead_worker", "timeout", "in_transit", "worker_init_fn", "sampler"],
)
def test_loader_failure_is_never_caught(options, phrase):
    def run_rank():
        stream = _LoaderWrapper(
            DataLoader(range(3), **{"num_workers": 1, **options}), InvalidLossPolicy(catch=(Exception,))
        )
        with pytest.raises((OSError, RuntimeError), match=phrase):
            next(iter(stream))

    run_on_ranks(1, run_rank)


class PartlyCorruptDataset:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor(read_sample(index - 3) + 3)


@pytest.mark.parametrize("interval", [1, 3, 4])
def test_stateful_dataloader_continues_and_resumes(interval):
    loader_cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def read_remaining(state=None):
        loader = loader_cls(PartlyCorruptDataset(), num_workers=2, snapshot_every_n_steps=interval)
        if state is not None:
            loader.load_state_dict(state)
        stream = _LoaderWrapper(loader, InvalidLossPolicy(catch=(OSError,)))
        return zip(*((None if b is None else int(b), loader.state_dict()) for b, _ in stream))

    def run_rank():
        batches, states = read_remaining()
        assert batches == (0, 1, 2, 3, 4, None, 6, 7, 8, 9, 10, 11)
        for position in (5, 6):
            assert next(read_remaining(states[position])) == batches[position + 1 :]

    run_on_ranks(1, run_rank)


def test_exception_in_iter_is_reported_as_a_truncation():
    class Model(TruncatedStreamModel):
        def train_dataloader(self):
            return DataLoader(SizedStream(lambda: read_sample(2), 4))

    ((result, counts, messages),) = run_on_ranks(
        1, lambda: fit_and_capture_warnings(FaultSchedule(world_size=1), Model)
    )
    assert (result.steps, result.observations, counts) == (0, [0], (1, 3))
    assert "a stream ended" in messages


@pytest.mark.parametrize(
    ("lost_batches", "expected"), [(22, "at least 22 batches were never loaded"), (0, "lost batches is unknown")]
)
def test_summary_does_not_report_an_unknown_count_as_zero(lost_batches, expected):
    stats = InvalidLossStats()
    stats.broken_streams = 1
    stats.lost_batches = lost_batches
    assert expected in _summarize_truncated_streams(stats)
