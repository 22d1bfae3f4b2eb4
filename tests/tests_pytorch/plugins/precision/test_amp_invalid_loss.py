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
from functools import partial

import pytest
import torch

from lightning.pytorch.plugins import MixedPrecision
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    assert_matches_reference,
    both_strategies,
    create_sgd,
    distribute_faults,
    fit_schedule,
)
from tests_pytorch.helpers.ranks import get_accelerator_name, run_on_ranks

fused = partial(torch.optim.SGD, lr=0.05, momentum=0.8, weight_decay=0.05, fused=True)


def create_fp16_options(scale=512.0):
    device = get_accelerator_name()
    return MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=scale))


class ScaleRecordingModel(FaultyModel):
    def on_train_end(self):
        self.observations = self.trainer.precision_plugin.scaler.get_scale()


@both_strategies
@pytest.mark.parametrize("fault", ["none", "none_batch", "nan_input"])
@pytest.mark.parametrize(
    ("optimizer", "clip_threshold"), [(create_sgd, 0.5), pytest.param(fused, None, marks=pytest.mark.slow)]
)
def test_invalid_batch_does_not_change_loss_scale(strategy, fault, optimizer, clip_threshold):
    schedule = FaultSchedule(
        strategy,
        distribute_faults(fault),
        batch_count=10,
        window_size=2,
        clip_threshold=clip_threshold,
        optimizer=optimizer,
        dtype=torch.float32,
    )
    assert [
        result.observations
        for result in assert_matches_reference(
            schedule, ScaleRecordingModel, tolerance=2e-3, plugins=create_fp16_options()
        )
    ] == [512, 512]


@pytest.mark.parametrize("factor", [1e-6, 3e4])
def test_loss_weights_do_not_change_loss_scale(factor):
    class Model(ScaleRecordingModel):
        def training_step(self, batch, batch_idx):
            loss = self.compute_loss(batch, batch_idx)
            return {"loss": loss, "loss_weight": len(batch) * factor}

    schedule = FaultSchedule(
        "never_skip", {(0, 0): "none", (1, 0): "inf", (1, 1): "none"}, is_weighted=True, dtype=torch.float32
    )
    assert [
        result.observations
        for result in assert_matches_reference(schedule, Model, tolerance=2e-3, plugins=create_fp16_options())
    ] == [512, 512]


def test_overflow_is_handled_by_the_scaler():
    off, protected = (
        run_on_ranks(
            2,
            lambda: fit_schedule(
                FaultSchedule(strategy, dtype=torch.float32), ScaleRecordingModel, plugins=create_fp16_options(2.0**17)
            ),
        )[0]
        for strategy in ("off", None)
    )
    assert protected.observations == off.observations < 2.0**17
    assert (protected.steps, protected.stats) == (6, (0, 0, 0))
    assert torch.equal(protected.weights, off.weights)


@both_strategies
@pytest.mark.parametrize(("optimizer", "clip_threshold"), [(create_sgd, 0.5), (fused, None)])
def test_bf16(strategy, optimizer, clip_threshold):
    faults = {**distribute_faults("nan_input"), (0, 7): "nan_gradient"}
    schedule = FaultSchedule(
        strategy,
        faults,
        batch_count=10,
        window_size=2,
        clip_threshold=clip_threshold,
        optimizer=optimizer,
        dtype=torch.float32,
    )
    assert_matches_reference(schedule, tolerance=5e-3, precision="bf16-mixed")


@pytest.mark.parametrize("strategy", ["raise", "never_skip"])
@pytest.mark.parametrize("optimizer", [create_sgd, fused])
def test_overflow_is_a_skipped_update_once_the_strategy_is_set(strategy, optimizer):
    schedule = FaultSchedule(
        strategy, {(1, 0): "nan_gradient", (0, 3): "nan_gradient"}, optimizer=optimizer, dtype=torch.float32
    )
    assert [
        result.observations
        for result in assert_matches_reference(
            schedule, ScaleRecordingModel, tolerance=2e-3, plugins=create_fp16_options()
        )
    ] == [128, 128]


@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_collapsing_scale_is_an_error(strategy):
    schedule = FaultSchedule(
        strategy, {(0, index): "nan_gradient" for index in range(6)}, world_size=1, dtype=torch.float32
    )
    with pytest.raises(RuntimeError, match="4 optimizer steps in a row.*overflow.*loss scale to 32"):
        fit_schedule(
            schedule, type("Limited", (FaultyModel,), {"max_consecutive_skips": 3}), plugins=create_fp16_options()
        )


@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_gradient_that_a_hook_makes_nonfinite_after_unscaling(strategy):
    class Model(ScaleRecordingModel):
        def compute_loss(self, batch, index):
            return self.net(batch)

        def on_before_optimizer_step(self, optimizer):
            self.net.head.bias.grad.mul_(torch.nan if self.trainer.fit_loop.batch_idx == 2 else 1)

    schedule = FaultSchedule(strategy, {(0, 2): "nan_gradient"}, dtype=torch.float32)
    assert [
        result.observations
        for result in assert_matches_reference(schedule, Model, tolerance=2e-3, plugins=create_fp16_options())
    ] == [512, 512]
