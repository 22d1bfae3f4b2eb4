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
import pytest
from tests_fabric.helpers.fault_schedules import both_strategies, distribute_faults

from tests_pytorch.helpers.faulty_model import FaultSchedule, FaultyModel, assert_weights_match_reference
from tests_pytorch.helpers.ranks import assert_all_raise


@both_strategies
@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_optimizer_step_uses_only_valid_batches(strategy, world_size):
    faults = {
        **distribute_faults("none"),
        (world_size - 1, 1): "nan_input",
        (0, 7): "none_batch",
        (1, 9): "nan_gradient",
    }
    assert_weights_match_reference(
        FaultSchedule(strategy, faults, world_size, batch_count=13, window_size=2, clip_threshold=0.5)
    )


def test_optimizer_that_holds_only_some_of_the_parameters():
    def optimizer(parameters):
        return FaultSchedule.optimizer(list(parameters)[2:])

    assert_weights_match_reference(FaultSchedule("never_skip", distribute_faults("none"), optimizer=optimizer))


def test_every_rank_raises():
    schedule = FaultSchedule("raise", {(1, 3): "inf"})
    assert_all_raise(
        2, lambda: schedule.create_trainer().fit(FaultyModel(schedule)), "InvalidLossError", "batch 3: rank 1: inf"
    )


def test_settings_must_be_the_same_on_every_rank():
    class Model(FaultyModel):
        def on_fit_start(self):
            self.invalid_loss_strategy = "off" if self.global_rank else "never_skip"

    schedule = FaultSchedule("never_skip")
    assert_all_raise(
        2, lambda: schedule.create_trainer().fit(Model(schedule)), "MisconfigurationException", "differ between ranks"
    )
