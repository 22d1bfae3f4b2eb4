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
import pickle
from collections import Counter

import pytest

from lightning.fabric.invalid_loss.history import InvalidLossEvent, InvalidLossStats


@pytest.mark.parametrize("name", vars(InvalidLossStats()))
def test_equality_and_repr_cover_every_count(name):
    stats = InvalidLossStats()
    count = Counter({"nan": 7}) if name.startswith("by_") else 7
    setattr(stats, name, count)
    assert stats != InvalidLossStats()
    assert stats == pickle.loads(pickle.dumps(stats))
    assert f"{name}={count!r}" in repr(stats)


def test_pickle_with_only_three_counts_loads():
    stored = (
        b"clightning.fabric.invalid_loss.history\nInvalidLossStats\n)\x81"
        b"(Vinvalid_batches\nI1\nVskipped_updates\nI2\nVreweighted_updates\nI3\ndb."
    )
    stats = pickle.loads(stored)
    assert stats == InvalidLossStats(1, 2, 3)
    assert repr(stats) == repr(InvalidLossStats(1, 2, 3))


def test_event_pickled_without_exceptions_loads():
    stored = (
        b"clightning.fabric.invalid_loss.history\nInvalidLossEvent\n)\x81"
        b"(Vreasons\n(I1\nVnan\ndVnonfinite_gradient\nI01\ndb."
    )
    event = pickle.loads(stored)
    assert event == InvalidLossEvent({1: "nan"}, nonfinite_gradient=True)
    assert event.exceptions == {}
