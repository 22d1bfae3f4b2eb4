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
"""Saving on an exception needs every rank of a sharded model. Where it cannot work, the exception must still show."""

from datetime import timedelta

import pytest

from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from tests_pytorch.helpers.faults import FaultSchedule
from tests_pytorch.helpers.ranks import collect_rank_results
from tests_pytorch.helpers.sharding import Case, ShardedModel, needs_cpu_fsdp2

pytestmark = needs_cpu_fsdp2


def fail_on(ranks, strategy, saver):
    class Model(ShardedModel):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2 and self.global_rank in ranks:
                raise OSError("preempted")
            return super().training_step(batch, batch_idx)

    def job():
        sharding = ModelParallelStrategy(2, 1, timeout=timedelta(seconds=5))
        Case(FaultSchedule(strategy), model_cls=Model).fit(
            strategy=sharding, callbacks=[saver], enable_checkpointing=True
        )

    return collect_rank_results(2, job)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "strategy"), [(0, None), (1, "never_skip")])
def test_a_rank_that_raises_alone_lives_to_name_its_exception(rank, strategy, tmp_path):
    result = fail_on([rank], strategy, OnExceptionCheckpoint(tmp_path))[rank]
    assert "OSError: preempted" in result.trace, result.name


def test_ranks_that_raise_together_save(tmp_path):
    results = fail_on([0, 1], "never_skip", ModelCheckpoint(tmp_path, save_on_exception=True, save_last=True))
    assert [result.message for result in results] == ["preempted"] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=0-step=2.ckpt", "last.ckpt"]
