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
import sys
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import InvalidBatchRecorder
from tests_pytorch.helpers.ranks import create_test_trainer


class RecurrentModel(LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.rnn = nn.GRU(2, 2, num_layers=2, dropout=dropout)

    def training_step(self, batch):
        return (self.rnn(batch)[0] - 2).log().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("source", ["Inductor", "cuDNN", None])
def test_report_says_when_dropout_masks_differ_from_the_run(source, dropout, tmp_path, monkeypatch):
    compiler_module_name = "torch._inductor.compile_fx"  # real compilation takes half a minute
    if source == "Inductor":
        monkeypatch.setitem(sys.modules, compiler_module_name, ModuleType(compiler_module_name))
    else:
        monkeypatch.delitem(sys.modules, compiler_module_name, raising=False)
    create_test_trainer(1, callbacks=InvalidBatchRecorder(tmp_path)).fit(
        RecurrentModel(dropout), DataLoader(torch.ones(1, 2))
    )
    (path,) = tmp_path.glob("*.pt")
    if source == "cuDNN":
        torch.save({**InvalidBatchRecorder.load(path), "device": "cuda:0"}, path)
    notes = " ".join(InvalidBatchRecorder.explain(path, RecurrentModel(dropout)).notes)
    assert [name for name in ("Inductor", "cuDNN") if name in notes] == ([source] if source and dropout else [])
