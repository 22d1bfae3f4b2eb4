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
import json
import pickle
import random
import time
from collections import deque

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    get_worker_info,
)
from torch.utils.data.datapipes.map import SequenceWrapper

from lightning.fabric.invalid_loss import sample_retry
from lightning.fabric.invalid_loss.dataloader import _LoaderWrapper
from lightning.fabric.invalid_loss.dataset_proxies import _MapDatasetProxy
from lightning.fabric.utilities import InvalidLossPolicy
from lightning.fabric.utilities.exceptions import MisconfigurationException


class IndexDataset(Dataset):
    def __init__(self, corrupt=(), length=24):
        self.corrupt = set(corrupt)
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.corrupt:
            json.loads("{")
        return index


class FakeClock:
    """Replaces the `time` module. It advances only in `sleep`."""

    def __init__(self):
        self.sleep_durations = []

    def monotonic(self):
        return sum(self.sleep_durations)

    def sleep(self, seconds):
        self.sleep_durations.append(seconds)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(sample_retry, "time", clock := FakeClock())
    return clock


class OutageDataset(IndexDataset):
    """All reads raise `error` for `seconds`, from the first read of `trigger_index`."""

    def __init__(self, clock, trigger_index, seconds, error=OSError, **options):
        super().__init__(**options)
        self.clock = clock
        self.trigger_index = trigger_index
        self.seconds = seconds
        self.error = error
        self.outage_start = None

    def __getitem__(self, index):
        if self.outage_start is None and index == self.trigger_index:
            self.outage_start = self.clock.monotonic()
        if self.outage_start is not None and self.clock.monotonic() < self.outage_start + self.seconds:
            raise self.error("storage unavailable")
        return super().__getitem__(index)


def create_wrapper(loader, bad_samples="drop", **options):
    return _LoaderWrapper(loader, InvalidLossPolicy(bad_samples=bad_samples, **options))


def read_epoch(wrapper):
    """Returns the batches as lists, and the indices that were reported as unreadable."""
    batches = []
    unreadable = []
    for batch, result in wrapper:
        assert result.fatal_error is None
        batches.append(None if batch is None else torch.as_tensor(batch).reshape(-1).tolist())
        assert result.indices == (batches[-1] or [])
        unreadable += [index for index, _ in result.unreadable]
    return batches, unreadable


def read_loader(loader, bad_samples="drop"):
    return read_epoch(create_wrapper(loader, bad_samples))


def get_fatal_error(loader, outage_seconds=300):
    return next(
        result.fatal_error for _, result in create_wrapper(loader, outage_seconds=outage_seconds) if result.fatal_error
    )


class BulkDataset(IndexDataset):
    """Returns a collated batch."""

    def __getitems__(self, indices):
        return torch.tensor([IndexDataset.__getitem__(self, index) for index in indices])


class ListIndexDataset(BulkDataset):
    __getitem__ = BulkDataset.__getitems__


def create_batch_sampler():
    return BatchSampler(SequentialSampler(range(12)), 4, drop_last=False)


LOADER_FACTORIES = {
    "plain": lambda bad: DataLoader(IndexDataset(bad, 12), 4),
    "workers": lambda bad: DataLoader(IndexDataset(bad, 12), 4, num_workers=2, multiprocessing_context="fork"),
    "subset": lambda bad: DataLoader(Subset(IndexDataset(bad), range(12)), 4),
    "getitems": lambda bad: DataLoader(BulkDataset(bad, 12), 4, collate_fn=torch.clone),
    "batch sampler": lambda bad: DataLoader(IndexDataset(bad, 12), batch_sampler=list(create_batch_sampler())),
    "lists as indices": lambda bad: DataLoader(ListIndexDataset(bad, 12), None, sampler=create_batch_sampler()),
}


@pytest.mark.parametrize("layout", LOADER_FACTORIES)
def test_bad_samples_are_dropped_or_replaced(layout, clock):
    bad = [0, 4, 5, 6, 7, 10]
    assert read_loader(LOADER_FACTORIES[layout](bad)) == ([[1, 2, 3], None, [8, 9, 11]], bad)
    batches, unreadable = read_loader(LOADER_FACTORIES[layout](bad), "replace")
    assert unreadable == bad
    for index, sample in zip(range(12), sum(batches, []), strict=True):
        assert sample not in bad if index in bad else sample == index
    assert not clock.sleep_durations


def test_unbatched_loader():
    assert read_loader(DataLoader(IndexDataset({1}, 3), None)) == ([[0], None, [2]], [1])
    assert read_loader(DataLoader(IndexDataset({1}, 3), None), "replace")[0][1] in ([0], [2])


def test_non_integer_keys():
    loader = DataLoader({"a": 1, "c": 3}, 1, sampler=["b", "a", "c"])
    (batch, result), *_ = create_wrapper(loader, "replace")
    assert (batch.item(), result.indices) in ((1, ["a"]), (3, ["c"]))
    assert result.unreadable == [("b", "KeyError: 'b'")]


def test_replacement_depends_only_on_the_global_seed(monkeypatch):
    def read_with_seed(seed, **options):
        monkeypatch.setenv("PL_GLOBAL_SEED", seed)
        return read_loader(DataLoader(IndexDataset({3, 9, 20}, 40), 8, **options), "replace")[0]

    state = random.getstate()
    assert read_with_seed("1") == read_with_seed("1", num_workers=2) != read_with_seed("2")
    assert all(len(set(batch)) == 8 for batch in read_with_seed("1"))
    assert random.getstate() == state


def test_replacement_is_drawn_from_the_sampler_indices():
    dataset = IndexDataset({2, 5, 7}, 1000)
    batches, _ = read_loader(DataLoader(dataset, 2, sampler=SubsetRandomSampler(range(10))), "replace")
    assert max(sum(batches, [])) < 10
    assert read_loader(DataLoader(dataset, batch_sampler=[[1, 2], [5, 900]]), "replace")[0] == [[1, 1], [900, 900]]


@pytest.mark.parametrize("layout", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(24))])
@pytest.mark.parametrize(("trigger_index", "error"), [(0, OSError), (4, RuntimeError), (14, RuntimeError)])
def test_outage_is_retried_with_backoff_and_drops_no_sample(layout, trigger_index, error, clock):
    batches, unreadable = read_loader(
        DataLoader(layout(OutageDataset(clock, trigger_index, 100, error, corrupt={15})), 4)
    )
    assert (sum(batches, []), unreadable) == ([index for index in range(24) if index != 15], [15])
    assert clock.sleep_durations == sorted(clock.sleep_durations)
    assert clock.sleep_durations[0] < 1 < clock.sleep_durations[-1]
    assert 100 <= clock.monotonic() <= 110


def test_outage_that_ends_between_two_reads_drops_no_sample(clock):
    class BriefOutageDataset(IndexDataset):
        def __getitem__(self, index):
            self.reads = getattr(self, "reads", 0) + 1
            if self.reads in (6, 7):
                raise OSError
            return index

    assert read_loader(DataLoader(BriefOutageDataset(), 24)) == ([list(range(24))], [])


def test_outage_of_one_of_two_storages_drops_no_sample(clock):
    dataset = ConcatDataset([IndexDataset(length=100), OutageDataset(clock, 50, 5, length=100)])
    order = [*range(20), 130, 170, *range(20, 40), 150]
    assert [
        result.unreadable for _, result in create_wrapper(DataLoader(dataset, sampler=order), outage_seconds=9)
    ] == [()] * 43
    assert clock.sleep_durations


def test_outage_longer_than_outage_seconds_is_fatal(clock):
    message = get_fatal_error(DataLoader(OutageDataset(clock, 9, 100), 4), outage_seconds=30)
    assert "`outage_seconds=30`. Sample 9 fails with `OSError: storage unavailable`" in message
    assert clock.monotonic() == pytest.approx(30)


def test_new_workers_inherit_the_readable_indices():
    dataset = OutageDataset(time, None, 0.1, RuntimeError)
    wrapper = create_wrapper(DataLoader(dataset, 12, num_workers=1, multiprocessing_context="fork"))
    first_epoch = read_epoch(wrapper)
    dataset.trigger_index = 0
    assert read_epoch(wrapper) == first_epoch


def test_corrupt_files_are_not_treated_as_an_outage(clock):
    assert read_loader(DataLoader(IndexDataset(range(900), 1000), 50))[1] == list(range(900))

    wrapper = create_wrapper(DataLoader(dataset := IndexDataset(), 4))
    read_epoch(wrapper)
    dataset.corrupt = {0, 5}  # includes a sample that was readable, and is used as a probe
    assert read_epoch(wrapper)[1] == [0, 5]
    assert not clock.sleep_durations


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("shard", [range(100), range(900, 1000), range(3, 1000, 10)])
def test_one_corrupt_shard_in_ten_is_not_treated_as_an_outage(shard, shuffle, clock):
    loader = DataLoader(dataset := IndexDataset(length=1000), 20, shuffle, generator=torch.Generator().manual_seed(0))
    wrapper = create_wrapper(loader)
    read_epoch(wrapper)
    dataset.corrupt = set(shard)
    assert sorted(read_epoch(wrapper)[1]) == list(shard)
    assert not clock.sleep_durations


class FlakyDataset(IndexDataset):
    """One read in a hundred fails."""

    def __init__(self, corrupt, length):
        super().__init__(corrupt, length)
        self.generator = random.Random(0)

    def __getitem__(self, index):
        if self.generator.random() < 0.01:
            raise OSError("connection reset")
        return super().__getitem__(index)


class BulkWrapperDataset(IndexDataset):
    """Reads `dataset` in bulk, and returns `build_batch(samples)`."""

    def __init__(self, dataset, build_batch):
        super().__init__(length=len(dataset))
        self.dataset = dataset
        self.build_batch = build_batch

    def __getitems__(self, indices):
        return self.build_batch([self.dataset[index] for index in indices])


@pytest.mark.parametrize(
    "create_loader",
    [
        lambda data: DataLoader(data, 1024),
        lambda data: DataLoader(Subset(Subset(data, range(2048)), range(2048)), 1024),
        lambda data: DataLoader(BulkWrapperDataset(data, list), 1024),
        lambda data: DataLoader(BulkWrapperDataset(data, torch.tensor), 128, collate_fn=torch.clone),
        lambda data: DataLoader(
            BulkWrapperDataset(data, lambda rows: [rows]), 128, collate_fn=lambda columns: columns[0]
        ),
    ],
    ids=["plain", "subsets", "list of samples", "tensor", "list of columns"],
)
def test_transient_errors_drop_no_sample(create_loader, clock):
    batches, unreadable = read_loader(create_loader(FlakyDataset({700}, 2048)))
    assert (sum(batches, []), unreadable) == ([index for index in range(2048) if index != 700], [700])


def decorate_method(method):
    def wrapper(*args):
        return method(*args)

    return wrapper


class DecoratedDataset(BulkDataset):
    __getitem__ = __getitems__ = decorate_method(BulkDataset.__getitems__)

    @decorate_method
    def state_dict(self):
        return {"length": self.length}

    @decorate_method
    def load_state_dict(self, state):
        self.length = state["length"]


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": None, "sampler": create_batch_sampler()}])
def test_proxy_of_a_dataset_with_decorated_methods_is_picklable(options):
    """A worker that is not forked receives a pickled dataset."""
    proxy = _MapDatasetProxy(
        DataLoader(DecoratedDataset({1}), collate_fn=torch.clone, **options),
        InvalidLossPolicy(bad_samples="drop"),
        deque(),
    )
    copy = pickle.loads(pickle.dumps(proxy))
    assert copy.__getitems__([0, 1, 2])[0].tolist() == [0, 2]
    copy.load_state_dict({"length": 3})
    assert copy.state_dict() == {"length": 3}


def test_dataset_without_a_readable_sample_is_fatal(clock):
    assert "no sample of the dataset can be read. Sample 0 fails with `JSONDecodeError" in get_fatal_error(
        DataLoader(IndexDataset(range(24)), 4)
    )
    assert not clock.sleep_durations
    assert "all 23 others tried" in get_fatal_error(DataLoader(OutageDataset(clock, 0, 1000), 4))
    assert clock.monotonic() == pytest.approx(300)


def test_errors_not_caused_by_a_single_sample_propagate():
    class FailingBulkDataset(IndexDataset):
        def __getitems__(self, indices):
            return [1 // (len(indices) == 1)]

    with pytest.raises(ZeroDivisionError):
        read_loader(DataLoader(FailingBulkDataset(), 4))
    with pytest.raises(ZeroDivisionError):
        read_loader(DataLoader(IndexDataset({1}), 4, collate_fn=lambda samples: 1 // 0))
    with pytest.raises(json.JSONDecodeError):
        read_loader(DataLoader(IndexDataset({1}), 4), bad_samples=None)


def test_loader_and_dataset_are_not_modified():
    def init_worker(worker_id):
        assert type(get_worker_info().dataset) is IndexDataset
        get_worker_info().dataset.corrupt = {get_worker_info().dataset.length - 1}

    options = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True}
    loader = DataLoader(IndexDataset(length=4), 2, worker_init_fn=init_worker, **options)
    original_attributes = dict(vars(loader))
    wrapper = create_wrapper(loader)
    assert read_epoch(wrapper) == read_epoch(wrapper) == ([[0, 1], [2]], [3])
    assert iter(wrapper)._iterator is iter(wrapper)._iterator
    assert vars(loader) == original_attributes
    assert next(iter(loader)).tolist() == [0, 1]


def test_clean_epoch_has_the_same_batches_and_rng_state():
    loader = DataLoader(IndexDataset(), 5, shuffle=True)
    torch.manual_seed(0)
    expected = [batch.tolist() for batch in loader], torch.rand(1)
    torch.manual_seed(0)
    assert (read_loader(loader, "replace")[0], torch.rand(1)) == expected


class StatefulDataset(IndexDataset):
    def state_dict(self):
        return {"length": self.length}

    def load_state_dict(self, state):
        self.corrupt.add(state["length"] - 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_stateful_loader_resumes(workers):
    loader_cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loader = loader_cls(StatefulDataset({1, 9}, 12), 4, **options)
    loader.state_dict()  # creates an iterator
    assert next(iter(create_wrapper(loader)))[0].tolist() == [0, 2, 3]

    resumed = loader_cls(StatefulDataset({1, 9}, 12), 4, **options)
    resumed.load_state_dict(loader.state_dict())
    wrapper = create_wrapper(resumed)
    assert read_epoch(wrapper) == ([[4, 5, 6, 7], [8, 10]], [9, 11])
    assert read_epoch(wrapper)[0][0] == [0, 2, 3]


class CustomIterLoader(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(ChainDataset([])), "reads an `IterableDataset`"),
        (iter([]), "`list_iterator` is not a `DataLoader`"),
        (DataLoader(SequenceWrapper([1])), "`MapDataPipe`"),
        (CustomIterLoader(IndexDataset()), "`CustomIterLoader` overrides `__iter__`"),
        (
            type("FinalizingLoader", (DataLoader,), {"__del__": lambda self: None})(IndexDataset()),
            "`FinalizingLoader` overrides.* `__del__`",
        ),
    ],
)
def test_unsupported_loader_is_rejected(loader, message):
    with pytest.raises(MisconfigurationException, match=f"{message}.* set `bad_samples=None`"):
        create_wrapper(loader)
