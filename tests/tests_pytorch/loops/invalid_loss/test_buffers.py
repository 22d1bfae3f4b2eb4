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
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, Net, fit_schedule
from tests_pytorch.helpers.ranks import run_on_ranks


class NormNet(Net):
    def __init__(self, norm=None):
        super().__init__()
        self.norm = norm or nn.BatchNorm1d(5)

    def apply_body(self, hidden):
        return self.body(self.norm(hidden))


class CheckpointedNormNet(NormNet):
    def apply_body(self, hidden):
        return checkpoint(super().apply_body, hidden, use_reentrant=True)


class BufferRecordingModel(FaultyModel):
    def on_train_batch_end(self, *_):
        self.observations.append({name: buffer.clone() for name, buffer in self.net.named_buffers()})


@pytest.mark.parametrize("net", [NormNet, CheckpointedNormNet])
@pytest.mark.parametrize("fault", ["nan_input", pytest.param("inf", marks=pytest.mark.slow), "none_after_forward"])
@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_norm_statistics_are_rolled_back(net, fault, strategy):
    # With `broadcast_buffers`, the invalid rank would get the buffers of the valid one.
    schedule = FaultSchedule(strategy, {(0, 2): fault}, net=net, ddp={"broadcast_buffers": False})
    invalid, valid = (r.observations for r in run_on_ranks(2, lambda: fit_schedule(schedule, BufferRecordingModel)))
    torch.testing.assert_close(invalid[2], invalid[1], rtol=0, atol=0)
    assert valid[2]["norm.num_batches_tracked"] > valid[1]["norm.num_batches_tracked"]
    assert all(buffer.isfinite().all() for buffer in valid[-1].values())


def test_lazy_norm_layer_survives_its_first_batch():
    schedule = FaultSchedule(None, {(0, 0): "nan_input"}, world_size=1, net=lambda: NormNet(nn.LazyBatchNorm1d()))
    last = fit_schedule(schedule, BufferRecordingModel).observations[-1]
    assert last["norm.running_var"].isfinite().all()
    assert last["norm.num_batches_tracked"] == 5


@pytest.mark.parametrize("strategy", [None, "skip_if_any"])
def test_other_buffers_get_their_value_back(strategy):
    class Codebook(Net):
        def __init__(self):
            super().__init__()
            for name, size in {"in_place": 2, "replaced": 2, "calls": 1, "large": 2**17 + 1}.items():
                self.register_buffer(name, torch.zeros(size))
            self.register_buffer("transient", torch.zeros(1), persistent=False)
            self.register_buffer("mask", torch.tensor([-math.inf, 0.0]))

        def forward(self, x):
            for buffer in (self.in_place, self.large, self.transient):
                buffer.add_(x.mean())
            self.replaced = self.replaced + x.mean()
            self.calls += 1
            return super().forward(x)

    before, after = fit_schedule(
        FaultSchedule(strategy, {(0, 1): "nan_input"}, world_size=1, batch_count=2, net=Codebook), BufferRecordingModel
    ).observations
    restored = {name for name in after if torch.equal(before[name], after[name])}
    assert restored == set(after)
    assert after["calls"] == 1
