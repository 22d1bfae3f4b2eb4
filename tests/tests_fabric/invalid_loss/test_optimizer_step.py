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

from lightning.fabric.invalid_loss.optimizer_step import _WeightBackup
from lightning.fabric.invalid_loss.status import _AccumulationWindow
from lightning.fabric.utilities import InvalidLossError
from lightning.fabric.utilities.exceptions import MisconfigurationException
from tests_fabric.helpers.fault_schedules import FaultSchedule, both_strategies, compute_reference, flatten_parameters
from tests_fabric.helpers.minimal_loop import MinimalLoop


@both_strategies
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("fault", ["none", "nan_input", "nan_from_head", "inf", "constant", "nan_gradient"])
def test_optimizer_step_uses_only_valid_batches(strategy, is_weighted, fault):
    faults = dict.fromkeys([(0, 0), (0, 4), (0, 5)], fault)
    schedule = FaultSchedule(strategy, faults, world_size=1, batch_count=8, window_size=2, is_weighted=is_weighted)
    loop = MinimalLoop(schedule)
    reference = compute_reference(schedule)
    assert sum(loop.run()) == reference.steps
    torch.testing.assert_close(flatten_parameters(loop.net), reference.weights, rtol=0, atol=1e-10)


def test_losses_and_gradients_are_checked_and_reported():
    loop = MinimalLoop(
        FaultSchedule("skip_if_any", {(0, 1): "nan_input", (0, 2): "none", (0, 3): "nan_gradient"}, 1, 4)
    )
    with pytest.warns(
        UserWarning, match="batch 1: rank 0: nan.*The optimizer step is skipped. Check the batch"
    ) as caught_warnings:
        assert loop.run() == [True, False, False, False]
    assert len(caught_warnings) == 1
    assert loop.guard.last_cause.endswith("although the losses were, or too large to be squared, in batch 3")


def test_only_consecutive_skips_reach_the_limit():
    schedule = FaultSchedule("skip_if_any", dict.fromkeys([(0, 0), (0, 2), (0, 3)], "none"), world_size=1)
    with pytest.raises(InvalidLossError, match="batch 3: 2 optimizer steps in a row"):
        MinimalLoop(schedule, max_consecutive_skips=1).run()


@pytest.mark.parametrize(("fault", "cause"), [("inf", "rank 0: inf"), ("nan_gradient", "a gradient")])
def test_raise_changes_no_weight(fault, cause):
    loop = MinimalLoop(FaultSchedule("raise", {(0, 2): fault}, world_size=1))
    with pytest.raises(InvalidLossError, match=f"batch 2: {cause}"):
        loop.run()
    torch.testing.assert_close(
        flatten_parameters(loop.net), compute_reference(FaultSchedule(world_size=1, batch_count=2)).weights
    )


def test_weight_normalizer_increases_immediately_and_decays_slowly():
    guard = MinimalLoop(FaultSchedule("never_skip", world_size=1)).guard
    normalizers = []
    for weight in (3, 30000, *[1] * 101):
        guard.update_typical_weight(_AccumulationWindow(1, 0, weight))
        normalizers.append(guard.get_weight_normalizer())
    assert (*normalizers[:3], normalizers[-1]) == (4, 32768, 32768, 1)


def test_invalid_settings_raise():
    with pytest.raises(MisconfigurationException, match="'ignore'. Choose one of 'skip_if_any'"):
        MinimalLoop(FaultSchedule("ignore", world_size=1))
    with pytest.raises(MisconfigurationException, match="`max_consecutive_skips` is -1. Use an integer"):
        MinimalLoop(FaultSchedule("raise", world_size=1), max_consecutive_skips=-1)


@pytest.mark.parametrize(("skipped", "value"), [(True, 1), (False, 2)])
def test_weights_perturbed_before_the_closure_are_restored_after_a_skip(skipped, value):
    weight = torch.nn.Parameter(torch.ones(1))
    backup = _WeightBackup()
    backup.start_step(torch.optim.SGD([weight], lr=0.1))
    weight.data.add_(1)
    backup.start_closure()
    backup.end_closure()
    assert backup.end_step(skipped)
    assert weight.item() == value
