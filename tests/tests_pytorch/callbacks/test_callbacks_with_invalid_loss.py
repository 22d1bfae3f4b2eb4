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
from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    SpikeDetection,
    StochasticWeightAveraging,
    WeightAveraging,
)
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    Net,
    assert_matches_reference,
    both_strategies,
    compute_reference,
    distribute_faults,
    fit_schedule,
)
from tests_pytorch.helpers.ranks import assert_all_raise, run_on_ranks


@pytest.mark.parametrize("fault", ["none", "none_batch", "zero_weight", "constant"])
@pytest.mark.parametrize("finite_only", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_spike_detection_ignores_missing_loss(fault, finite_only):
    assert_matches_reference(
        FaultSchedule("never_skip", distribute_faults(fault)),
        callbacks=SpikeDetection(atol=100, finite_only=finite_only),
    )


def test_spike_on_one_rank_stops_the_rank_without_a_loss_too():
    schedule = FaultSchedule("never_skip", {(0, 3): "none", (1, 3): "inf"})
    assert_all_raise(
        2, lambda: fit_schedule(schedule, callbacks=SpikeDetection(atol=100)), "TrainingSpikeException", "batch 3"
    )


def test_weight_averaging_excludes_skipped_steps():
    schedule = FaultSchedule(None, {(1, 0): "none", (0, 2): "nan_input"}, batch_count=5)
    results = run_on_ranks(2, lambda: fit_schedule(schedule, callbacks=WeightAveraging()))
    mean = torch.stack([compute_reference(replace(schedule, batch_count=count)).weights for count in (2, 4, 5)]).mean(0)
    for result in results:
        torch.testing.assert_close(result.weights, mean)


@both_strategies
@pytest.mark.parametrize("fault", ["none_batch", "nan_input"])
def test_swa_and_its_pass_for_batchnorm(strategy, fault):
    def net():
        model = Net()
        model.body = nn.BatchNorm1d(5)
        return model

    class Model(FaultyModel):
        def on_train_end(self):
            self.observations = (int(self.net.body.num_batches_tracked), self.net.body.running_var.isfinite().all())

    schedule = FaultSchedule(strategy, {(0, 1): fault}, epoch_count=3, net=net)
    result = run_on_ranks(
        2, lambda: fit_schedule(schedule, Model, callbacks=StochasticWeightAveraging(0.01, swa_epoch_start=2))
    )[0]
    assert result.weights.isfinite().all()
    assert result.observations == (5, True)
    assert result.stats[0] == 4


def test_gradient_accumulation_scheduler():
    class Model(FaultyModel):
        def on_train_batch_start(self, batch, batch_idx):
            self.observations.append(self.global_step)

    schedule = FaultSchedule(None, {(1, 1): "none"}, epoch_count=2)
    for result in run_on_ranks(
        2, lambda: fit_schedule(schedule, Model, callbacks=GradientAccumulationScheduler({0: 3, 1: 2}))
    ):
        assert result.observations == [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert_matches_reference(
        replace(schedule, strategy="never_skip", window_size=4),
        callbacks=GradientAccumulationScheduler({0: 4}),
        accumulate_grad_batches=1,
    )
