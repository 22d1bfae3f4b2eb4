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
import pickle
import re
import sys
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning.pytorch.callbacks import InvalidBatchRecorder

RECORD_PATHS = [
    Path(__file__).parent / name for name in ("format_1/record.pt", "format_2/loss.pt", "format_3/record.pt")
]
Pair = namedtuple("Pair", "inputs weight")


@dataclass
class Batch:
    pair: Pair


def save_record(path, batch):
    torch.save({"format_version": 4, "batch": batch}, path)
    return path


@pytest.mark.parametrize("source_path", RECORD_PATHS, ids=lambda path: path.parent.name)
def test_classes_named_in_the_error_load_the_whole_record(source_path, tmp_path):
    original = InvalidBatchRecorder.load(source_path)
    path = tmp_path / "record.pt"
    torch.save({**original, "batch": Batch(Pair(original["batch"], 2))}, path)
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False") as error:
        InvalidBatchRecorder.load(path)
    names = re.search(r"with torch.serialization.safe_globals\(\[(.*)\]\):", str(error.value))[1].split(", ")
    assert names == [f"{__name__}.Batch", f"{__name__}.Pair"]

    with torch.serialization.safe_globals([Batch, Pair]):
        record = InvalidBatchRecorder.load(path)
    assert record.keys() == original.keys()
    torch.testing.assert_close(record["batch"].pair.inputs, original["batch"], equal_nan=True)
    torch.testing.assert_close(record["state_dict"], original["state_dict"])
    assert InvalidBatchRecorder.load(path, weights_only=False)["batch"].pair.weight == 2


def test_error_lists_only_classes_that_are_not_allowed_yet(tmp_path):
    path = save_record(tmp_path / "record.pt", Batch(Pair(frozenset([1]), 2)))
    expected = re.escape(f"safe_globals([{__name__}.Batch])")
    with torch.serialization.safe_globals([Pair]), pytest.raises(pickle.UnpicklingError, match=expected):
        InvalidBatchRecorder.load(path)


def test_errors_lead_to_the_classes_of_a_numpy_batch(tmp_path):
    path = save_record(tmp_path / "record.pt", np.ones(2, dtype=np.float32))
    with pytest.raises(pickle.UnpicklingError, match="numpy.dtypes.Float32DType") as error:
        InvalidBatchRecorder.load(path)
    names = re.search(r"safe_globals\(\[(.*)\]\)", str(error.value))[1].split(", ")
    allowed = [getattr(sys.modules[module], name) for module, _, name in (name.rpartition(".") for name in names)]
    with torch.serialization.safe_globals(allowed):
        with pytest.raises(pickle.UnpicklingError, match="The error above names it") as error:
            InvalidBatchRecorder.load(path)
        assert "Float32DType" in str(error.value.__cause__)
        with torch.serialization.safe_globals([np.dtypes.Float32DType]):
            assert InvalidBatchRecorder.load(path)["batch"].tolist() == [1, 1]


def test_loading_an_immutable_container_keeps_the_allowed_classes(tmp_path):
    path = save_record(tmp_path / "record.pt", frozenset([1]))
    assert InvalidBatchRecorder.load(path)["batch"] == frozenset([1])
    assert frozenset not in torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([frozenset]):
        InvalidBatchRecorder.load(path)
        assert frozenset in torch.serialization.get_safe_globals()
