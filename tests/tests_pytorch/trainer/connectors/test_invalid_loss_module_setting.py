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
import torch
from tests_fabric.helpers.fault_schedules import both_strategies, compute_reference, flatten_parameters

from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from tests_pytorch.helpers.faulty_model import FaultSchedule, FaultyModel, assert_weights_match_reference


@both_strategies
@pytest.mark.parametrize("fault", ["none", "none_in_dict", "none_batch", "nan_input", "constant", "nan_gradient"])
def test_optimizer_step_uses_only_valid_batches(strategy, fault):
    faults = dict.fromkeys([(0, 0), (0, 4), (0, 5)], fault)
    assert_weights_match_reference(
        FaultSchedule(strategy, faults, world_size=1, batch_count=9, window_size=2, clip_threshold=0.5)
    )


def test_raise_keeps_weights_of_last_valid_step():
    schedule = FaultSchedule("RAISE", {(0, 2): "inf"}, world_size=1)
    model = FaultyModel(schedule)
    with pytest.raises(InvalidLossError, match="epoch 0, batch 2: rank 0: inf"):
        schedule.create_trainer().fit(model)
    torch.testing.assert_close(
        flatten_parameters(model.net), compute_reference(FaultSchedule(world_size=1, batch_count=2)).weights
    )


def test_off_checks_nothing():
    schedule = FaultSchedule("off", {(0, 2): "nan_input"}, world_size=1)
    schedule.create_trainer().fit(model := FaultyModel(schedule))
    assert flatten_parameters(model.net).isnan().all()


def test_consecutive_skip_limit_raises():
    schedule = FaultSchedule("skip_if_any", {(0, index): "nan_input" for index in range(1, 6)}, world_size=1)
    model = FaultyModel(schedule)
    model.max_consecutive_skips = 2
    with pytest.raises(InvalidLossError, match="batch 3: 3 optimizer steps in a row"):
        schedule.create_trainer().fit(model)


@pytest.mark.parametrize(("fault", "scale"), [("nan_input", 512), ("nan_gradient", 256)])
def test_only_an_overflow_lowers_the_loss_scale(fault, scale):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=512.0))
    schedule = FaultSchedule("skip_if_any", {(0, 1): fault}, world_size=1, batch_count=3, dtype=torch.float32)
    trainer = schedule.create_trainer(plugins=plugin)
    trainer.fit(FaultyModel(schedule))
    assert (trainer.global_step, plugin.scaler.get_scale()) == (2, scale)


def test_unknown_strategy_raises():
    schedule = FaultSchedule("ignore", world_size=1)
    with pytest.raises(MisconfigurationException, match="'ignore'. Choose one of"):
        schedule.create_trainer().fit(FaultyModel(schedule))


def test_strategy_without_a_gate_raises():
    class StrategyWithoutGate(SingleDeviceStrategy):
        def invalid_loss_gate(self, model):
            return None

    schedule = FaultSchedule("never_skip", world_size=1)
    with pytest.raises(MisconfigurationException, match="does not work with `StrategyWithoutGate`"):
        schedule.create_trainer(strategy=StrategyWithoutGate()).fit(FaultyModel(schedule))
