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
import dataclasses
import math
import pickle
import signal

import pytest

from lightning.fabric.utilities import InvalidLossPolicy, InvalidLossStats
from lightning.fabric.utilities.exceptions import MisconfigurationException


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_consecutive_skips", [-1, 1.5, True]),
        ("catch", [OSError, ("OSError",), (KeyboardInterrupt,), (OSError(),), None]),
        ("uneven_inputs", ["join", True]),
        ("evaluation", [1, "yes", None]),
        ("spike_sigma", [0, -1, math.nan, math.inf, True, "6"]),
        ("read_timeout", [0, -1, math.nan, math.inf, True, "60"]),
        ("max_invalid_fraction", [-0.1, 5, math.nan, False]),
    ],
)
def test_bad_field_is_refused_at_once(name, values):
    for value in values:
        with pytest.raises(MisconfigurationException, match=f"`{name}` is .*Use "):
            InvalidLossPolicy(**{name: value})


def test_off_takes_no_option():
    with pytest.raises(MisconfigurationException, match="`spike_sigma` does nothing under 'off'"):
        InvalidLossPolicy("off", spike_sigma=6)


def test_policy_is_a_frozen_value_with_one_positional_field():
    policy = InvalidLossPolicy("Never_Skip", catch=[OSError])
    assert {pickle.loads(pickle.dumps(policy))} == {InvalidLossPolicy("never_skip", catch=(OSError,))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.strategy = "off"
    with pytest.raises(TypeError):
        InvalidLossPolicy("raise", 3)


def test_read_timeout_requires_bad_samples_and_sigurg(monkeypatch):
    with pytest.raises(MisconfigurationException, match="`read_timeout=60` needs `bad_samples`"):
        InvalidLossPolicy(read_timeout=60)
    monkeypatch.delattr(signal, "SIGURG", raising=False)
    with pytest.raises(MisconfigurationException, match="`SIGURG`, which this platform lacks"):
        InvalidLossPolicy(bad_samples="drop", read_timeout=60)


def test_policy_pickled_without_read_timeout_loads():
    old_policy = InvalidLossPolicy(bad_samples="drop")
    del vars(old_policy)["read_timeout"]
    content = pickle.dumps(old_policy)
    assert b"read_timeout" not in content
    policy = pickle.loads(content)
    assert {policy, dataclasses.replace(policy)} == {InvalidLossPolicy(bad_samples="drop", read_timeout=None)}


def test_stats_unpack_to_three_counts():
    assert dataclasses.astuple(InvalidLossStats(1, 2, 3)) == (1, 2, 3)
