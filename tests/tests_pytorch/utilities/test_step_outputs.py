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
import gc
import os
import random
import sys
import weakref
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field, make_dataclass
from datetime import timedelta
from enum import Enum
from types import MappingProxyType
from unittest import mock

import numpy as np
import pytest
import torch

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities import AttributeDict
from lightning.pytorch.utilities.step_outputs import _copy_step_outputs
from tests_pytorch.helpers.ranks import run_on_ranks

Pair = namedtuple("Pair", "value other")


@dataclass(frozen=True)
class Frozen:
    value: torch.Tensor
    derived: int = field(init=False, default=3)


class NeedsArguments(OrderedDict):
    def __init__(self, value):
        super().__init__(value=value)


class SelfNamespaceDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda t: [t], lambda c: c[0]),
        (lambda t: (1, t), lambda c: c[1]),
        (lambda t: deque([t], maxlen=2), lambda c: c[c.maxlen - 2]),
        (lambda t: {t}, lambda c: next(iter(c))),
        (lambda t: frozenset([t]), lambda c: next(iter(c))),
        (lambda t: MappingProxyType({"value": [t]}), lambda c: c["value"][0]),
        (lambda t: Pair(t, 1), lambda c: c.value),
        (lambda t: torch.return_types.max((t, t)), lambda c: c.values),
        (lambda t: defaultdict(list, value=t), lambda c: c["missing"] or c["value"]),
        (lambda t: AttributeDict(value=t), lambda c: c.value),
        (lambda t: SelfNamespaceDict(value=t), lambda c: c.value),
        (lambda t: UserDict(value=t), lambda c: c["value"]),
        (NeedsArguments, lambda c: c["value"]),
        (Frozen, lambda c: c.value),
        (make_dataclass("Slotted", ["value"], slots=True), lambda c: c.value),
    ],
)
def test_containers_keep_their_type(wrap, unwrap):
    tensor = torch.ones(2, requires_grad=True) * 2
    original = wrap(tensor)
    copy = _copy_step_outputs(original)
    assert type(copy) is type(original)
    assert unwrap(original) is tensor
    assert unwrap(copy).tolist() == [2, 2]
    assert not unwrap(copy).requires_grad
    assert unwrap(copy).data_ptr() != tensor.data_ptr()


def test_arrays_are_copied_and_other_objects_shared():
    original = {"array": np.ones(2), "module": torch.nn.Linear(1, 1), "object": object(), "class": Frozen}
    copy = _copy_step_outputs(original)
    original["array"] += 1
    assert copy["array"].tolist() == [1, 1]
    assert all(copy[key] is original[key] for key in ("module", "object", "class"))


def test_shared_and_cyclic_references():
    tensor = torch.ones(1)
    items = []
    original = (items, tensor, tensor)
    items.append(original)
    copy = _copy_step_outputs(original)
    assert copy[0][0] is copy
    assert copy[1] is copy[2]
    assert copy[1] is not tensor


def test_objects_that_a_copy_would_change_are_shared(tmp_path):
    class FinalizingDict(dict):
        def __del__(self): ...

    np.zeros(4).tofile(tmp_path / "file")
    member = Enum("Choice", {"one": ([],)}, type=tuple).one
    for value in (FinalizingDict(), member, mock.Mock(spec=dict), np.ma.masked, np.memmap(tmp_path / "file", mode="r")):
        assert _copy_step_outputs([value])[0] is value


@pytest.mark.parametrize(
    ("base", "create"),
    [
        (dict, lambda cls: cls()),
        (list, lambda cls: cls()),
        (Frozen, lambda cls: cls(1)),
        (np.ndarray, lambda cls: np.ones(2).view(cls)),
        (torch.Tensor, lambda cls: torch.ones(2).as_subclass(cls)),
        (torch.nn.Parameter, lambda cls: cls(torch.ones(2))),
    ],
)
def test_attributes_and_slots_are_kept(base, create):
    class Parent(base):
        __slots__ = ("__private", "unset")

    class Child(Parent):
        pass

    original = create(Child)
    tensor = torch.ones(1, requires_grad=True) * 2
    original._Parent__private = tensor
    original.extra = [tensor]
    original.itself = original
    copy = _copy_step_outputs(original)
    assert type(copy) is Child
    assert copy.itself is copy is not original
    assert copy._Parent__private is copy.extra[0]
    assert copy.extra[0].tolist() == [2]
    assert not copy.extra[0].requires_grad
    assert not hasattr(copy, "unset")


def test_a_tuple_of_numbers_has_its_attributes_copied():
    original = type("Tagged", (tuple,), {})((1, 2))
    original.tags = ["a"]
    copy = _copy_step_outputs(original)
    original.tags.clear()
    assert (copy, copy.tags) == ((1, 2), ["a"])


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_tensor_keeps_its_attributes_and_gradient(shape):
    tagged = torch.ones(shape)
    leaf = torch.ones(shape, requires_grad=True)
    tagged.source = "camera"
    (leaf * 3).sum().backward()
    assert _copy_step_outputs({"value": tagged})["value"].source == "camera"
    copy = _copy_step_outputs({"value": leaf})["value"]
    leaf.grad.zero_()
    assert torch.equal(copy.grad, torch.full(shape, 3.0))


def test_a_masked_array_keeps_its_mask():
    original = np.ma.array([1, 2], mask=[True, False])
    copy = _copy_step_outputs(original)
    original[:] = 5
    assert copy.tolist() == [None, 2]


def test_loss_with_atomic_values_is_copied_without_a_traversal():
    original = {"loss": torch.tensor(2.0), "loss_weight": 3}
    with mock.patch("lightning.pytorch.utilities.step_outputs._find_objects_to_copy") as search:
        copy = _copy_step_outputs(original)
    search.assert_not_called()
    original["loss"] += 1
    assert copy == {"loss": 2, "loss_weight": 3}


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {0: v}, lambda v: Pair([v], 1)])
def test_depth_has_no_limit(wrap):
    original = tensor = torch.ones(1)
    for _ in range(2 * sys.getrecursionlimit()):
        original = wrap(original)
    copy = _copy_step_outputs(original)
    while not isinstance(copy, torch.Tensor):
        copy = copy[0]
    assert copy == tensor
    assert copy is not tensor


def _count_storage_bytes(values):
    blocks = {}
    for value in values:
        if isinstance(value, torch.Tensor):
            blocks[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        else:
            owner = value if value.base is None else value.base
            blocks[id(owner)] = owner.nbytes
    return sum(blocks.values())


@pytest.mark.parametrize("library", ["torch", "numpy"])
@pytest.mark.parametrize(
    ("select", "elements"),
    [
        (lambda m: [m[3]], 32),
        (lambda m: [m[:, 3]], 32),
        (lambda m: [m[0], m[-1], m[:, 0], m[:, -1]], 128),
        (lambda m: [m, m.T, m[1:], m.reshape(-1)], 1024),
        (lambda m: [_create_strided_view(m[0, :1] + 0, (1000, 1000), (0, 0))], 1),
        (lambda m: [_create_strided_view(m[:, 0] + 0, (1000, 32), (0, 1))], 32),
        (lambda m: [_create_strided_view(m.reshape(-1)[:100] + 0, (50, 51), (1, 1))], 100),
    ],
)
def test_views_take_only_the_memory_that_they_need(library, select, elements):
    matrix = torch.arange(1024.0).reshape(32, 32)
    views = select(matrix if library == "torch" else matrix.numpy())
    expected = [np.asarray(view).copy() for view in views]
    copies = _copy_step_outputs(views)
    for view in views:
        np.asarray(view)[...] = -1
    assert all(np.array_equal(copy, value) for copy, value in zip(copies, expected))
    assert _count_storage_bytes(copies) == 4 * elements


def _create_strided_view(data, shape, strides):
    if isinstance(data, torch.Tensor):
        return data.as_strided(shape, strides)
    return np.lib.stride_tricks.as_strided(data, shape, [stride * data.itemsize for stride in strides])


def test_random_views_of_one_storage():
    rng = random.Random(0)
    for _ in range(100):
        data = torch.arange(1.0, 257.0)
        bases = [data, data.view(torch.uint8), data.view(torch.float64), data.view(torch.complex64).conj()]
        bases.append(bases[-1].imag)  # negated lazily
        tensors = []
        for base in rng.choices(bases, k=rng.randint(1, 5)):
            shape, strides = zip(*[(rng.randint(0, 9), rng.randint(0, 4)) for _ in range(rng.randint(1, 3))])
            tensors.append(base.as_strided(shape, strides, rng.randint(0, 30)))
        arrays = [tensor.numpy()[::-1] for tensor in tensors if not tensor.is_conj() and not tensor.is_neg()]
        expected = [view.tolist() for view in (*tensors, *arrays)]
        tensors, arrays = _copy_step_outputs([tensors, arrays])
        data.zero_()
        assert [view.tolist() for view in (*tensors, *arrays)] == expected
        assert max(_count_storage_bytes(tensors), _count_storage_bytes(arrays)) <= 1024


def _create_inference_tensor():
    with torch.inference_mode():
        return torch.arange(4.0).unfold(0, 3, 1)


def _create_quantized_tensor():
    return torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, torch.qint8)


@pytest.mark.filterwarnings("ignore")  # several of these kinds are in beta or deprecated
@pytest.mark.parametrize(
    ("create", "read"),
    [
        (lambda: torch.eye(2).to_sparse().requires_grad_(), torch.Tensor.to_dense),
        (lambda: torch.eye(2).to_sparse_csr(), torch.Tensor.to_dense),
        (lambda: torch.nn.Parameter(torch.eye(2).to_sparse()), torch.Tensor.to_dense),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), lambda t: t.unbind()[1]),
        (lambda: torch.empty(2, 3, device="meta"), lambda t: torch.tensor(t.shape)),
        (_create_quantized_tensor, torch.dequantize),
        (lambda: _create_quantized_tensor().expand(2, 4), torch.dequantize),
        (lambda: _create_quantized_tensor().as_strided((2, 3), (1, 1)), torch.dequantize),
        (
            lambda: torch.quantize_per_channel(torch.eye(2), torch.ones(2), torch.zeros(2).long(), 0, torch.qint8),
            torch.dequantize,
        ),
        (_create_inference_tensor, lambda t: t),
        (lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])), lambda t: t.to_tensor(0)),
    ],
)
def test_every_kind_of_tensor(create, read):
    original = create()
    original.source = "camera"
    copy = _copy_step_outputs(original)
    assert (type(copy), copy.layout, copy.dtype, copy.source) == (
        type(original),
        original.layout,
        original.dtype,
        "camera",
    )
    assert not copy.requires_grad
    assert torch.equal(read(copy), read(original))
    if type(copy) is torch.Tensor and copy.layout == torch.strided and not copy.is_meta:
        assert copy.untyped_storage().data_ptr() != original.untyped_storage().data_ptr()
        assert copy.untyped_storage().nbytes() <= original.untyped_storage().nbytes()


def test_a_distributed_tensor_is_copied_by_one_rank_alone():
    dtensor = pytest.importorskip("torch.distributed.tensor")

    def run_rank():
        rank = int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("gloo", rank=rank, timeout=timedelta(seconds=20))
        mesh = dtensor.init_device_mesh("cpu", (2,))
        shard = torch.tensor([rank + 1.0])
        value = dtensor.DTensor.from_local(shard.expand(1000), mesh, [dtensor.Partial()])
        if rank == 0:
            value = _copy_step_outputs(value)
            shard.zero_()
        return value.to_local().untyped_storage().nbytes(), value.full_tensor().unique().tolist()

    assert run_on_ranks(2, run_rank) == [(4, [3.0])] * 2


@pytest.mark.parametrize("shape", [(), (1000,)])
def test_a_tensor_whose_storage_was_freed_is_not_read(shape):
    original = torch.ones(shape)
    storage = original.untyped_storage()
    storage.resize_(0)  # as FSDP does after backward
    for key in ("value", "loss"):
        assert _copy_step_outputs({key: original})[key].untyped_storage().nbytes() == 0


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("method", ["untyped_storage", "clone"])
def test_a_tensor_that_cannot_be_read_does_not_end_the_run(shape, method):
    """An overwritten output of a CUDA graph raises in these methods. Only CUDA builds of torch can mark one."""
    original = {"value": torch.ones(shape)}
    with mock.patch.object(torch.Tensor, method, side_effect=RuntimeError("overwritten")):
        copy = _copy_step_outputs(original)
    assert copy["value"].data_ptr() == original["value"].data_ptr()


def test_a_subclass_that_raises_when_copied_is_shared():
    class UncopyableTensor(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    original = torch.Tensor._make_wrapper_subclass(UncopyableTensor, (2,))
    assert _copy_step_outputs([original])[0] is original


@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.parametrize("copies", [True, False])
def test_kept_outputs_hold_no_graph_and_no_parameter(automatic, copies, tmp_path):
    kept = []
    activations = []

    class Model(BoringModel):
        automatic_optimization = automatic
        copy_step_outputs = copies

        def training_step(self, batch, batch_idx):
            hidden = self(batch)
            activations.append(weakref.ref(hidden))
            return {"loss": hidden.sum(), "hidden": [hidden], "row": self.layer.weight.detach()[0]}

        def on_train_batch_end(self, outputs, *_):
            kept.append(outputs)

    model = Model()
    Trainer(default_root_dir=tmp_path, accelerator="cpu", limit_train_batches=2, max_epochs=1, barebones=True).fit(
        model
    )
    gc.collect()
    assert [reference() is None for reference in activations] == [copies] * 2
    assert (kept[0]["row"].data_ptr() != model.layer.weight.data_ptr()) is copies


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs `frozendict`")
def test_frozendict_subclass_with_a_cycle():
    class Parts(frozendict):  # noqa: F821
        def __new__(cls, value):
            return super().__new__(cls, value=value, parents=[])

    parts = Parts(torch.ones(2, requires_grad=True) * 2)
    parts["parents"].append(parts)
    parts.label = "auxiliary"
    copy = _copy_step_outputs(parts)
    assert type(copy) is Parts
    assert copy["value"].grad_fn is None
    assert copy["value"].tolist() == [2, 2]
    assert copy["parents"][0] is copy
    assert copy.label == "auxiliary"
