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

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning.fabric.invalid_loss import snapshot as snapshot_module
from lightning.fabric.invalid_loss.snapshot import _IncrementalSnapshot

LARGE_SIZE = 1000
REFRESH_INTERVAL = 10


@pytest.fixture(autouse=True)
def _small_budget(monkeypatch):
    monkeypatch.setattr(snapshot_module, "_BUDGET_BYTES", 1024)
    monkeypatch.setattr(snapshot_module, "_REFRESH_BYTES_PER_BATCH", 4 * LARGE_SIZE // REFRESH_INTERVAL)
    monkeypatch.setattr(snapshot_module, "_CHUNK_ELEMENTS", 300)


class OperationRecorder(TorchDispatchMode):
    """Records the names of the operations that get a view of `tensor`."""

    def __init__(self, tensor):
        super().__init__()
        self.address = tensor.untyped_storage().data_ptr()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(
            torch.is_tensor(leaf) and leaf.untyped_storage().data_ptr() == self.address for leaf in tree_leaves(args)
        ):
            self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def record_operations(snapshot, state, batch_count):
    with OperationRecorder(state["large"]) as recorder:
        for _ in range(batch_count):
            snapshot.take([state])
    return recorder.names


def test_restore_follows_replaced_and_resized_tensors():
    mean = torch.zeros(2)
    state = {"mean": mean, "count": torch.tensor(0), "ready": False}
    snapshot = _IncrementalSnapshot()

    def modify_and_restore():
        snapshot.take([state])
        state["mean"] += 7
        state.update(count=None, ready=True)
        snapshot.restore(state, list(state))
        return state["mean"].tolist(), state["count"].item(), state["ready"]

    with torch.inference_mode():
        snapshot.take([state])
    mean += 1
    assert modify_and_restore() == ([1, 1], 0, False)
    mean.data = torch.full((3,), 2.0)
    state["count"] = state["count"] + 1
    assert modify_and_restore() == ([2, 2, 2], 1, False)
    assert state["mean"] is mean


def test_budget_goes_to_the_smallest_tensors():
    state = {name: torch.zeros(size) for name, size in {"third": 200, "first": 50, "second": 100}.items()}
    snapshot = _IncrementalSnapshot()
    snapshot.take([state])
    assert [name for name in state if snapshot.is_large(state, name)] == ["third"]


def test_late_write_through_data_is_restored_exactly_within_the_budget():
    state = {"table": torch.zeros(200)}
    snapshot = _IncrementalSnapshot()
    for batch_index in range(100):
        snapshot.take([state])
        state["table"].data.add_(batch_index >= 90)
    snapshot.restore(state, ["table"])
    assert state["table"].unique().tolist() == [9]


@pytest.mark.parametrize("has_new_versions", [False, True], ids=["idle", "broadcast"])
def test_constant_large_tensor_is_never_copied(has_new_versions):
    state = {"large": torch.ones(LARGE_SIZE)}
    snapshot = _IncrementalSnapshot()
    operation_names = set()
    for _ in range(3 * REFRESH_INTERVAL):
        operation_names |= record_operations(snapshot, state, 1)
        if has_new_versions:
            state["large"].fill_(1)
    assert "sum" in operation_names
    assert not operation_names & {"_to_copy", "clone", "copy_", "_foreach_copy_"}


@pytest.mark.parametrize("kind", ["expanded", "memory_mapped"])
def test_expanded_or_memory_mapped_tensor_is_not_read(kind, tmp_path):
    torch.save(torch.full((LARGE_SIZE,), math.nan), tmp_path / "table.pt")
    if kind == "expanded":
        state = {"large": torch.full((1,), math.nan).expand(10**12)}
    else:
        state = {"large": torch.load(tmp_path / "table.pt", mmap=True)}
    snapshot = _IncrementalSnapshot()
    assert record_operations(snapshot, state, 3 * REFRESH_INTERVAL) == set()
    assert not snapshot.has_new_nonfinite_values(state, "large")


def test_unchanged_external_storage_is_not_written(tmp_path):
    torch.save(torch.tensor([1.0, math.nan]), tmp_path / "table.pt")
    state = {"table": torch.load(tmp_path / "table.pt", mmap=True)}
    snapshot = _IncrementalSnapshot()
    snapshot.take([state])
    with OperationRecorder(state["table"]) as recorder:
        snapshot.restore(state, ["table"])
    assert "copy_" not in recorder.names


def test_written_large_tensor_is_read_only_at_the_refresh_interval():
    state = {"large": torch.ones(LARGE_SIZE)}
    snapshot = _IncrementalSnapshot()
    read_batches = []
    for batch_index in range(3 * REFRESH_INTERVAL):
        if record_operations(snapshot, state, 1):
            read_batches.append(batch_index)
        state["large"][batch_index] = 5
    assert read_batches == [0, 1, 9, 19, 29]


@pytest.mark.parametrize("get_target", [lambda tensor: tensor, lambda tensor: tensor.data], ids=["direct", "data"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_only_damaged_elements_of_a_large_tensor_get_older_values(get_target, value):
    state = {"large": torch.ones(LARGE_SIZE)}
    snapshot = _IncrementalSnapshot()
    for batch_index in range(5):
        snapshot.take([state])
        get_target(state["large"])[batch_index] = 7
    snapshot.take([state])
    get_target(state["large"])[[0, 4, 900]] = value
    assert snapshot.has_new_nonfinite_values(state, "large")
    with pytest.warns(UserWarning, match="`large` exceeds the snapshot budget.*older copy"):
        snapshot.restore(state, ["large"])
    assert state["large"].tolist() == [7] * 4 + [1] * (LARGE_SIZE - 4)


def test_large_tensor_without_a_copy_gets_zeros_and_keeps_its_mask():
    state = {"large": torch.ones(LARGE_SIZE)}
    state["large"][1] = -math.inf
    snapshot = _IncrementalSnapshot()
    snapshot.take([state])
    assert not snapshot.has_new_nonfinite_values(state, "large")
    state["large"][0] = math.nan
    with pytest.warns(UserWarning, match="become zeros"):
        snapshot.restore(state, ["large"])
    assert state["large"][:3].tolist() == [0, -math.inf, 1]


@pytest.mark.filterwarnings("error")
def test_replaced_large_tensor_is_restored_exactly():
    original = torch.ones(LARGE_SIZE)
    state = {"large": original}
    snapshot = _IncrementalSnapshot()
    snapshot.take([state])
    state["large"] = original * math.nan
    assert snapshot.has_new_nonfinite_values(state, "large")
    snapshot.restore(state, ["large"])
    assert state["large"] is original
