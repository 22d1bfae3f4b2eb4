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
"""Each rank's data position is restored from a sharded checkpoint."""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

from lightning.pytorch.strategies import DeepSpeedStrategy
from tests_pytorch.helpers.cpu_fsdp import FSDP
from tests_pytorch.helpers.deepspeed import create_cpu_strategy, import_deepspeed
from tests_pytorch.helpers.ranks import create_test_trainer
from tests_pytorch.helpers.resuming import Job, StochasticModel
from tests_pytorch.helpers.sharding import FSDP2, needs_cpu_fsdp2, needs_cpu_sharding


class ShardedLayerModel(StochasticModel):
    def __init__(self):
        super().__init__()
        del self.weight
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))

    def forward(self, rows):
        return self.net(rows)

    def configure_model(self):
        if self.device_mesh is not None:
            fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_end(self, outputs, *_):
        self.events.append(("loss", outputs["loss"].item()))


def assert_resumes(directory, strategy):
    job = Job(
        directory,
        module=ShardedLayerModel,
        world_size=2,
        trainer=lambda n, **more: create_test_trainer(n, strategy=strategy(), **more),
    )
    uninterrupted = job.fit(save_in="on_train_batch_end")
    for result, expected in zip(job.fit(directory / "_3.ckpt"), uninterrupted):
        assert result.events == expected.events[6:]
        assert not result.inexact_resume_warnings


@needs_cpu_fsdp2
def test_fsdp2(tmp_path):
    assert_resumes(tmp_path, FSDP2().create_strategy)


@needs_cpu_sharding
def test_fsdp(tmp_path):
    assert_resumes(tmp_path, FSDP().create_strategy)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed(tmp_path, stage):
    import_deepspeed()
    assert_resumes(tmp_path, lambda: create_cpu_strategy(DeepSpeedStrategy, stage))
