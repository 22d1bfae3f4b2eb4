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
import torch
from tests_fabric.helpers.fault_schedules import BatchNormNet, both_strategies

from tests_pytorch.helpers.faulty_model import FaultSchedule, FaultyModel
from tests_pytorch.helpers.ranks import run_on_ranks


@both_strategies
def test_nan_batch_leaves_the_statistics_as_a_missing_one_does(strategy):
    def statistics(fault):
        schedule = FaultSchedule(strategy, {(0, 0): fault, (1, 3): fault}, net=BatchNormNet)
        schedule.create_trainer().fit(model := FaultyModel(schedule))
        return dict(model.net.named_buffers())

    torch.testing.assert_close(*(run_on_ranks(2, lambda: statistics(fault)) for fault in ("nan_input", "none")))
