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
"""A rank may leave its step before a collective if all members of that process group do."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lightning.pytorch.loops.invalid_loss import skipped_collectives
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, assert_matches_reference, fit_schedule
from tests_pytorch.helpers.ranks import collect_rank_results


class SubgroupModel(FaultyModel):
    """Ranks 0 and 1 reduce on their subgroup before training, and in each step that has a loss."""

    reduces_globally = False

    def on_train_start(self):
        self.subgroup = dist.new_group([0, 1])
        self.reduce_on_subgroup()

    def reduce_on_subgroup(self):
        if self.global_rank < 2:
            dist.all_reduce(torch.ones(1, device=self.device), group=self.subgroup)

    def training_step(self, batch, batch_idx):
        if self.get_fault(batch_idx) is None:
            self.reduce_on_subgroup()
            if self.reduces_globally:
                self.all_gather(batch)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("invalid_ranks", "reduces_globally"), [((0, 1, 2), True), ((0, 1, 2), False), ((0, 1), False)]
)
def test_all_members_of_a_group_may_skip_its_collective(invalid_ranks, reduces_globally):
    schedule = FaultSchedule("never_skip", {(rank, 2): "none" for rank in invalid_ranks}, world_size=3, batch_count=4)
    assert_matches_reference(schedule, type("Model", (SubgroupModel,), {"reduces_globally": reduces_globally}))


def test_one_member_that_skips_a_subgroup_collective_raises_also_in_a_second_fit(monkeypatch):
    monkeypatch.setattr(skipped_collectives, "_TIMEOUT", timedelta(seconds=2))

    def fit_twice():
        fit_schedule(FaultSchedule("never_skip", {(0, 2): "none", (1, 2): "none"}, batch_count=4), SubgroupModel)
        fit_schedule(FaultSchedule("never_skip", {(1, 2): "none"}, batch_count=4), SubgroupModel)

    assert "after 0 collectives, but a complete step makes 1" in collect_rank_results(2, fit_twice)[1].message
