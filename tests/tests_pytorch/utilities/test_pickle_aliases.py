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
"""Pickles of earlier releases still load."""

import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torchmetrics import MeanMetric

from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loops.invalid_loss import metric_alignment
from lightning.pytorch.loops.invalid_loss.metric_alignment import _gather_without_padding, _sync_without_padding
from lightning.pytorch.utilities.pickle_aliases import _MOVED_NAMES

OLD_ALIGNMENT_MODULE = "lightning.pytorch.loops.invalid_loss.metrics.alignment"


def format_global(module_name, name):
    """Returns the opcode with which pickle protocol 2 refers to a function or a class."""
    return f"c{module_name}\n{name}\n".encode()


def test_module_with_a_padded_metric_loads():
    model = BoringModel()
    model.metric = MeanMetric()
    model.metric.update(torch.tensor([1.0, 3.0]))
    model.metric.dist_sync_fn = _gather_without_padding
    model.metric._sync_dist = partial(_sync_without_padding, model.metric)
    data = pickle.dumps(model, protocol=2)
    old_names = {_gather_without_padding: "_gather_without_fillers", _sync_without_padding: "_sync_without_fillers"}
    for function, old_name in old_names.items():
        reference = format_global(metric_alignment.__name__, function.__name__)
        assert reference in data
        data = data.replace(reference, format_global(OLD_ALIGNMENT_MODULE, old_name))

    metric = pickle.loads(data).metric

    assert metric.dist_sync_fn is _gather_without_padding
    assert metric._sync_dist.func is _sync_without_padding
    assert metric.compute() == 2


def test_other_names_of_a_removed_module_do_not_resolve():
    with pytest.raises(AttributeError, match="_MetricAlignment"):
        pickle.loads(format_global(OLD_ALIGNMENT_MODULE, "_MetricAlignment") + pickle.STOP)


@pytest.mark.slow
def test_moved_names_load_before_lightning_is_imported():
    pickles = [format_global(module, name) + pickle.STOP for module, names in _MOVED_NAMES.items() for name in names]
    script = f"import pickle; assert all(callable(pickle.loads(data)) for data in {pickles})"
    subprocess.run([sys.executable, "-c", script], check=True)
