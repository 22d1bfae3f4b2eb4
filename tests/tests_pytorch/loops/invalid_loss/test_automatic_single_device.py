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
from torch import nn

from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    Net,
    assert_results_match,
    both_strategies,
    compute_reference,
    fit_schedule,
    flatten_parameters,
)

LOSSES = ["none", "none_batch", "nan_input", "inf"]


def create_faulty_schedule(strategy, fault, **options):
    """Injects `fault` into the first batch, and into every batch of the last accumulation window."""
    return FaultSchedule(
        strategy,
        dict.fromkeys([(0, 0), (0, 4), (0, 5)], fault),
        world_size=1,
        window_size=2,
        clip_threshold=0.5,
        **options,
    )


@pytest.mark.parametrize("fault", LOSSES)
def test_raise_keeps_weights_of_last_valid_step(fault):
    schedule = FaultSchedule("raise", {(0, 2): fault}, world_size=1)
    model = FaultyModel(schedule)
    with pytest.raises(InvalidLossError, match="epoch 0, batch 2: rank 0"):
        schedule.create_trainer().fit(model)
    torch.testing.assert_close(
        flatten_parameters(model.net), compute_reference(FaultSchedule(world_size=1, batch_count=2)).weights
    )


def test_trainer_setting_overrides_module_setting():
    with pytest.raises(InvalidLossError, match="batch 2: rank 0: nan"):
        fit_schedule(FaultSchedule("off", {(0, 2): "nan_input"}, world_size=1), invalid_loss_strategy="raise")


def test_unknown_strategy_raises():
    with pytest.raises(MisconfigurationException, match="'ignore'. Choose one of"):
        FaultSchedule(world_size=1).create_trainer(invalid_loss_strategy="ignore")


@pytest.mark.parametrize("fault", LOSSES)
def test_skipped_step_changes_no_state(fault):
    schedule = create_faulty_schedule("skip_if_any", fault)
    assert_results_match([fit_schedule(schedule)], compute_reference(schedule))


def test_consecutive_skip_limit_raises():
    schedule = FaultSchedule("skip_if_any", {(0, index): "nan_input" for index in range(1, 6)}, world_size=1)
    with pytest.raises(InvalidLossError, match="batch 3: 3 optimizer steps in a row"):
        fit_schedule(schedule, type("Model", (FaultyModel,), {"max_consecutive_skips": 2}))


def test_gradient_of_finite_loss_is_checked():
    schedule = create_faulty_schedule("skip_if_any", "nan_gradient")
    assert_results_match([fit_schedule(schedule)], compute_reference(schedule))


def test_hook_gets_the_event_in_callbacks_and_then_in_the_module():
    calls = []

    class Model(FaultyModel):
        def on_invalid_loss(self, batch, batch_idx, event):
            calls.append(("module", batch_idx, event.reasons, event.nonfinite_gradient))

    callback = LambdaCallback(on_invalid_loss=lambda *args: calls.append(("callback", args[3])))
    fit_schedule(
        FaultSchedule("skip_if_any", {(0, 1): "inf", (0, 3): "nan_gradient"}, world_size=1), Model, callbacks=callback
    )
    assert calls == [("callback", 1), ("module", 1, {0: "inf"}, False), ("callback", 3), ("module", 3, {}, True)]


def test_norm_statistics_are_those_of_the_valid_batches():
    class BatchNormNet(Net):
        def __init__(self):
            super().__init__()
            self.body = nn.BatchNorm1d(5)

    schedule = FaultSchedule("skip_if_any", {(0, 1): "nan_input", (0, 5): "inf"}, world_size=1, net=BatchNormNet)
    nets = []
    model = FaultyModel(schedule)
    schedule.create_trainer().fit(model)
    compute_reference(schedule, before_batch=lambda net, index: nets.append(net))
    torch.testing.assert_close(model.net.state_dict(), nets[0].state_dict())


@pytest.mark.parametrize("fault", [*LOSSES, "constant", "nan_gradient"])
def test_never_skip_applies_the_mean_of_the_valid_batches(fault):
    schedule = create_faulty_schedule("never_skip", fault)
    assert_results_match([fit_schedule(schedule)], compute_reference(schedule))


@both_strategies
@pytest.mark.parametrize("fault", [*LOSSES, "constant", "zero_weight", "nan_gradient"])
def test_optimizer_step_uses_only_valid_batches(strategy, fault):
    schedule = create_faulty_schedule(strategy, fault, is_weighted=True)
    assert_results_match([fit_schedule(schedule)], compute_reference(schedule))
