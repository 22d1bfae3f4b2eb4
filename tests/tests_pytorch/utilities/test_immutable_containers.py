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
"""Batches and optimizer state in immutable containers."""

import builtins
import math
from collections import namedtuple
from types import MappingProxyType

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.fabric.invalid_loss.dummy_batch import _shallow_copy
from lightning.pytorch.callbacks import DivergenceRollback, InvalidBatchRecorder
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, fit_schedule

Batch = namedtuple("Batch", "inputs")
needs_frozendict = pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="needs Python 3.15")


@pytest.mark.parametrize(
    "create_batch",
    [
        Batch,
        lambda inputs: MappingProxyType({0: inputs}),
        pytest.param(lambda inputs: builtins.frozendict({0: inputs}), marks=needs_frozendict),
    ],
)
def test_dummy_batch_keeps_entries_that_the_step_removes(create_batch):
    batch = create_batch([torch.ones(1)])
    dummy_batch = _shallow_copy(batch)
    batch[0].pop()
    assert type(dummy_batch) is type(batch)
    assert dummy_batch[0] == [torch.ones(1)]


@needs_frozendict
def test_frozendict_batch_is_recorded_and_explained(tmp_path):
    class Model(FaultyModel):
        def train_dataloader(self):
            inputs = self.schedule.get_batch(0, 0)
            inputs[1, 0] = math.nan
            return DataLoader([builtins.frozendict(inputs=inputs)], batch_size=None)

        def training_step(self, batch, batch_idx):
            return builtins.frozendict(loss=self.net(batch["inputs"]))

    schedule = FaultSchedule("never_skip", world_size=1)
    fit_schedule(schedule, Model, callbacks=[InvalidBatchRecorder(tmp_path)])
    (path,) = tmp_path.glob("*.pt")
    explanation = InvalidBatchRecorder.explain(path, Model(schedule))
    assert (explanation.phase, explanation.samples) == ("input", [1])


@needs_frozendict
def test_rollback_finds_nonfinite_optimizer_state_in_a_frozendict():
    class Model(FaultyModel):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            statistic = torch.tensor(math.nan if batch_idx == 5 else 1.0)
            self.trainer.optimizers[0].state[self.net.head.bias]["statistics"] = builtins.frozendict(mean=statistic)

    with pytest.warns(UserWarning, match=r"\['statistics'\]` is no longer finite"):
        fit_schedule(FaultSchedule(world_size=1, batch_count=7), Model, callbacks=[DivergenceRollback(every_n_steps=1)])
