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
import math
import random
import statistics

import pytest

from lightning.fabric.invalid_loss.spike_detection import _Baseline, _GradientNormBaseline


def find_spikes(baseline, values, new_levels=None):
    """Records `values` in `baseline`, and returns the indices of the spikes."""
    spike_indices = []
    for index, value in enumerate(values):
        is_spike = value > baseline.get_threshold()
        if is_spike:
            new_level = baseline.update(None, [value, 0.0])
            spike_indices.append(index)
        else:
            new_level = baseline.update([value, 0.0], None)
        if new_level is not None and new_levels is not None:
            new_levels.append(new_level)
    return spike_indices


def generate_noise(count):
    generator = random.Random(0)
    return [generator.gauss(1, 0.1) for _ in range(count)]


def test_long_tail_is_included_in_deviation():
    baseline = _Baseline({}, 6)
    values = generate_noise(199)  # The last value updates the estimate.
    values[100::20] = [1.5, 1.6, 1.7, 1.8, 1.9]  # Each is below the threshold that the previous one has raised.
    assert find_spikes(baseline, values) == []
    assert baseline.get_threshold() == pytest.approx(
        statistics.mean(values[-128:]) + 6 * statistics.pstdev(values[-128:])
    )


def test_values_accepted_under_higher_threshold_do_not_mask_later_spikes():
    values = [30 * (value - 0.5) for value in generate_noise(40)] + generate_noise(300)
    values[45::15] = [12] * len(values[45::15])
    assert set(range(180, 340, 15)) <= set(find_spikes(_Baseline({}, 6), values))


@pytest.mark.parametrize("spike_value", [1.9, 1e8])
@pytest.mark.parametrize("first_index", [0, 23])
def test_spike_during_warmup_does_not_mask_later_spikes(spike_value, first_index):
    later_indices = [24, 127, 150, 200]
    values = [
        spike_value if index in (first_index, *later_indices) else value
        for index, value in enumerate(generate_noise(201))
    ]
    assert find_spikes(_Baseline({}, 6), values) == later_indices


def test_baseline_recovers_after_level_shift_to_burst():
    baseline = _Baseline({}, 6)
    find_spikes(baseline, generate_noise(50) + [1e6] * 8)
    assert baseline.reset_to_recent(8) == 1e6 < baseline.get_threshold()
    assert find_spikes(baseline, [*generate_noise(40), 3]) == [40]


@pytest.mark.parametrize(("baseline_value", "level_value"), [(1, 3), (1, 9), (-1, 2)])
@pytest.mark.parametrize("pattern", ["00001", "0111", "0" * 30 + "1" * 7])
def test_recurring_level_is_accepted_above_one_tenth_of_history(baseline_value, level_value, pattern):
    level_indices = [index for index in range(100, 500) if pattern[index % len(pattern)] == "1"]
    values = [
        (level_value if index in level_indices else baseline_value) + (value - 1) / 4
        for index, value in enumerate(generate_noise(500))
    ]
    baseline = _Baseline({}, 6)
    new_levels = []
    assert find_spikes(baseline, values, new_levels) == level_indices[:13]
    assert new_levels == [pytest.approx(level_value, abs=0.05)]
    assert baseline.get_threshold() < 4 * level_value


@pytest.mark.parametrize(("spike_value", "interval"), [(3, 11), (11, 5)], ids=["too rare", "too large"])
def test_rare_or_extreme_recurring_values_stay_rejected(spike_value, interval):
    values = generate_noise(500)
    values[30::interval] = [spike_value] * len(values[30::interval])
    assert find_spikes(_Baseline({}, 6), values) == list(range(30, 500, interval))


def test_recurring_level_is_weighted_by_fraction_of_microbatches():
    baseline = _Baseline({}, 6)
    find_spikes(baseline, generate_noise(50))
    assert not any(baseline.update([value, 0.01, 15 / 16], [3.0, 0.0, 1 / 16]) for value in generate_noise(200))
    assert baseline.get_threshold() < 2
    assert [baseline.update([value, 0.01, 1 / 2], [3.0, 0.0, 1 / 2]) for value in generate_noise(20)].count(3.0) == 1


@pytest.mark.parametrize("spike_index", [30, 60, 100])
def test_decreasing_trend_does_not_mask_spike(spike_index):
    values = [value * (0.03 + 4.3 * math.exp(-index / 13)) for index, value in enumerate(generate_noise(110))]
    values[spike_index] *= 25
    assert find_spikes(_Baseline({}, 6), values) == [spike_index]


def test_long_tail_of_positive_values_raises_threshold():
    generator = random.Random(0)
    tail = [min(generator.lognormvariate(-4, 1.5), 1) for _ in range(1000)]
    tail[100::100] = [10] * 9
    spikes, shifted = (set(find_spikes(_Baseline({}, 6), [value - shift for value in tail])) for shift in (0, 1))
    assert spikes >= set(range(100, 1000, 100))
    assert len(spikes) - 9 < (len(shifted) - 9) / 2


def test_gradient_norm_may_grow_fourfold_per_step():
    values = [*generate_noise(40), 3, 8, 20, 20, 20, 100]
    assert find_spikes(_GradientNormBaseline({}, 6), values) == [45]


@pytest.mark.parametrize("optional_keys", [{}, {"unjudged": 24}])
def test_state_without_recurring_levels_still_loads(optional_keys):
    entries = [[value, 0.0] for value in generate_noise(30)]
    state = {"entries": entries, "recent": entries[-8:], "batches": 30, "center": 1.0, "deviation": 0.1}
    baseline = _Baseline({**state, **optional_keys}, 6)
    assert baseline.get_threshold() == pytest.approx(1.6)
    assert find_spikes(baseline, [1.7, 1.1, 1.0, 5.0]) == [0, 3]
