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
"""Which non-finite values count as damage, buffers and metrics beyond the budget, and layers that initialize lazily."""

import math
from unittest import mock

import pytest
import torch
from torch import nn
from torchmetrics import SumMetric

from lightning.fabric.invalid_loss import snapshot
from lightning.fabric.invalid_loss.buffer_rollback import _BufferRollback
from lightning.fabric.utilities import InvalidLossError
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, ManualFaultyModel, Net, fit_schedule
from tests_pytorch.helpers.ranks import assert_all_raise, run_on_ranks
from tests_pytorch.loops.invalid_loss.test_running_state import (
    ScaledBatchSchedule,
    all_loops,
    assert_state_matches_reference,
    train_in_loop,
)

pytestmark = pytest.mark.filterwarnings("ignore:Invalid loss in")


class WindowTracker(Net):
    """Resets `extreme` to `reset_value` in every second batch, and counts its batches."""

    def __init__(self, initial_value, reset_value):
        super().__init__()
        self.reset_value = reset_value
        self.register_buffer("extreme", torch.tensor(initial_value))
        self.register_buffer("batch_count", torch.tensor(0))

    def forward(self, x):
        self.batch_count += 1
        self.extreme.fill_(1.0 if self.batch_count % 2 else self.reset_value)
        return super().forward(x)


@all_loops
@pytest.mark.filterwarnings("error:.*stopped being finite")
@pytest.mark.parametrize(
    ("initial_value", "reset_value"), [(math.inf, math.inf), (0.0, math.inf), (0.0, -math.inf), (math.nan, math.nan)]
)
def test_reset_to_a_nonfinite_value_restores_nothing(loop, initial_value, reset_value):
    schedule = ScaledBatchSchedule("never_skip", world_size=1, net=lambda: WindowTracker(initial_value, reset_value))
    assert train_in_loop(loop, schedule)["batch_count"] == schedule.batch_count


def test_reset_to_infinity_on_a_valid_rank_is_kept_when_another_rank_is_invalid():
    options = {"net": lambda: WindowTracker(math.inf, math.inf), "ddp": {"broadcast_buffers": False}}
    schedule = ScaledBatchSchedule("never_skip", {(1, 3): math.nan}, **options)
    assert run_on_ranks(2, lambda: train_in_loop("automatic", schedule))[0]["batch_count"] == schedule.batch_count


def test_new_nan_under_a_valid_loss_is_repaired_in_a_buffer_that_may_hold_infinity():
    schedule = ScaledBatchSchedule(
        "never_skip", world_size=1, batch_count=2, net=lambda: WindowTracker(math.inf, math.nan)
    )
    with pytest.warns(UserWarning, match="`net.extreme` stopped being finite"):
        assert train_in_loop("automatic", schedule)["extreme"] == 1


def test_lazy_norm_layer_keeps_its_statistics_after_a_later_invalid_batch():
    def create_net():
        net = Net()
        net.body = nn.LazyBatchNorm1d()
        return net

    schedule = ScaledBatchSchedule(None, {(0, 3): math.nan}, world_size=1, net=create_net)
    assert train_in_loop("automatic", schedule)["body.num_batches_tracked"] == 5


class MemoryBank(Net):
    """Writes one row per batch, and reads all rows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.ones(100, 3))
        self.register_buffer("row_index", torch.tensor(0))

    def forward(self, x):
        loss = super().forward(x + 0 * self.bank.sum())
        self.bank[self.row_index] = x.mean(0)
        self.row_index += 1
        return loss


@all_loops
def test_memory_bank_beyond_the_budget_survives_a_nan_batch(loop, monkeypatch):
    monkeypatch.setattr(snapshot, "_BUDGET_BYTES", 1024)
    with pytest.warns(UserWarning, match="`bank` exceeds the snapshot budget"):
        assert_state_matches_reference(
            loop, ScaledBatchSchedule("never_skip", {(0, 3): math.nan}, world_size=1, net=MemoryBank)
        )


def test_metric_beyond_the_budget_survives_a_nan_batch(monkeypatch):
    monkeypatch.setattr(snapshot, "_BUDGET_BYTES", 1024)

    class Model(FaultyModel):
        def on_train_start(self):
            self.metric = SumMetric()
            self.metric.add_state("row_sums", torch.ones(1000), "sum")

        def training_step(self, batch, batch_idx):
            self.metric.row_sums[batch_idx] += math.nan if self.get_fault(batch_idx) else 1
            return super().training_step(batch, batch_idx)

        def on_train_end(self):
            self.observations = self.metric.row_sums[:6].tolist()

    with pytest.warns(UserWarning, match="`row_sums` exceeds the snapshot budget"):
        assert fit_schedule(FaultSchedule(None, {(0, 3): "nan_input"}, world_size=1), Model).observations == [
            2,
            2,
            2,
            1,
            2,
            2,
        ]


class DataDependentScale(nn.Module):
    """Takes `scale` and `shift` from its first batch, and records that in a plain attribute."""

    def __init__(self, kind):
        super().__init__()
        self.is_initialized = False
        for name in ("scale", "shift"):
            if kind == "buffer":
                self.register_buffer(name, torch.ones(5))
            else:
                self.register_parameter(name, nn.Parameter(torch.ones(5), requires_grad=kind == "trainable"))

    def forward(self, x):
        if not self.is_initialized:
            self.is_initialized = True
            self.scale.data.copy_(1 / x.std(0))
            self.shift.data.copy_(x.mean(0))
        return (x - self.shift) * self.scale


def create_initializing_schedule(strategy, kind, world_size=1):
    def create_net():
        net = Net()
        net.body = DataDependentScale(kind)
        return net

    return ScaledBatchSchedule(
        strategy, {(world_size - 1, 0): math.nan}, world_size=world_size, batch_count=2, net=create_net
    )


@pytest.mark.parametrize("kind", ["trainable", "frozen", "buffer"])
@pytest.mark.parametrize(
    ("loop", "strategy"),
    [
        ("automatic", None),
        ("manual", None),
        ("automatic", "never_skip"),
        ("manual", "never_skip"),
        ("fabric", "never_skip"),
    ],
)
def test_initialization_from_an_invalid_batch_raises(loop, strategy, kind):
    with pytest.raises(InvalidLossError, match=r"body.scale` is no longer finite \(also `.*body.shift`\).*initializes"):
        train_in_loop(loop, create_initializing_schedule(strategy, kind))


@pytest.mark.parametrize(("model_class", "strategy"), [(FaultyModel, None), (ManualFaultyModel, "never_skip")])
def test_initialization_from_an_invalid_batch_on_one_rank_raises_on_all(model_class, strategy):
    schedule = create_initializing_schedule(strategy, "trainable", world_size=2)
    schedule.faults = {(1, 0): "nan_input"}
    schedule.get_batch = FaultSchedule().get_batch
    assert_all_raise(2, lambda: fit_schedule(schedule, model_class), "InvalidLossError", "batch 0", "`net.body.scale`")


@pytest.mark.parametrize("value", [-math.inf, math.nan, torch.finfo(torch.float64).min])
def test_constant_mask_is_inspected_at_most_once(value):
    def create_net():
        net = Net().double()
        net.register_buffer("mask", torch.full((2,), value, dtype=torch.float64))
        return net

    repair = _BufferRollback._repair_after_valid_batch
    with mock.patch.object(_BufferRollback, repair.__name__, autospec=True, side_effect=repair) as repair_mock:
        fit_schedule(FaultSchedule(world_size=1, net=create_net))
    assert repair_mock.call_count <= 1
