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
"""Asserts the exact number of collectives and host reads in a batch without faults."""

from collections import Counter
from unittest import mock

import pytest
import torch
from tests_fabric.helpers.sync_counter import SyncCounter
from torch import nn

from lightning.fabric.invalid_loss.gates import GradientGate
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, Net, fit_schedule
from tests_pytorch.helpers.ranks import run_on_ranks


def measure_sync_counts(schedule, values=0, **log_options):
    """Returns the collectives and host reads of rank 0 in its fifth batch."""

    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            for index in range(values):
                self.log(f"value{index}", batch.mean(), **log_options)
            return super().training_step(batch, batch_idx)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 4:
                self.counter = SyncCounter().__enter__()
            elif batch_idx == 5:
                self.counter.__exit__(None, None, None)
                self.observations = (self.counter.collectives, self.counter.host_reads, self.counter.sizes)

    return run_on_ranks(schedule.world_size, lambda: fit_schedule(schedule, Model))[0].observations


def create_deep_net(layers):
    def build_net():
        net = Net()
        net.body = nn.Sequential(*(nn.Linear(5, 5) for _ in range(layers)))
        return net

    return build_net


@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize("layers", [2, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_one_status_all_reduce_and_three_host_reads(world_size, layers, is_weighted):
    collectives, reads, sizes = measure_sync_counts(
        FaultSchedule("never_skip", world_size=world_size, net=create_deep_net(layers), is_weighted=is_weighted)
    )
    assert collectives["all_reduce"] == 1
    assert sizes["all_reduce"] == 48
    assert set(collectives) <= {"all_reduce", "broadcast"}
    assert reads - collectives["broadcast"] == 3  # the loss, the reduced status and the gradient


def test_off_adds_nothing():
    """The all-reduce replaces upstream's broadcast for `SIGTERM`, so that any rank may receive the signal."""
    assert measure_sync_counts(FaultSchedule("off"))[:2] == (Counter(all_reduce=1), 1)


def test_accumulating_batch_does_not_read_the_gradient():
    collectives, reads, _ = measure_sync_counts(FaultSchedule(window_size=2))
    assert (collectives["all_reduce"], reads - collectives["broadcast"]) == (1, 2)


@pytest.mark.parametrize(
    ("values", "options", "all_reduces", "expected_reads"),
    [
        (8, {"sync_dist": True, "on_epoch": True}, 2, 3),
        (80, {"sync_dist": True, "on_epoch": True}, 2, 3),
        (80, {"sync_dist": True, "on_step": False, "on_epoch": True}, 1, 3),
        (80, {"sync_dist": True, "reduce_fx": "max"}, 2, 3),
        (80, {"sync_dist": True, "filter_infinite": True}, 2, 4),
        (80, {"filter_infinite": True, "on_epoch": True}, 1, 4),
    ],
)
def test_logged_values(values, options, all_reduces, expected_reads):
    collectives, reads, _ = measure_sync_counts(FaultSchedule(), values, **options)
    reads -= collectives.pop("broadcast", 0)
    assert (collectives, reads) == ({"all_reduce": all_reduces}, expected_reads)


def test_no_rank_blocks_between_forward_and_backward(tmp_path):
    """Rank 1 delays its step until rank 0 has begun backward, so a blocking status all-reduce would deadlock."""

    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            self.index = batch_idx
            if self.global_rank == 1 and batch_idx == 3:
                self.store.wait(["backward"])
            self.log("value", 1.0, sync_dist=True)
            return super().training_step(batch, batch_idx)

        def on_train_start(self):
            self.store = torch.distributed.FileStore(str(tmp_path / "store"), 2)

        def on_before_backward(self, loss):
            if self.global_rank == 0 and self.index == 3:
                self.store.set("backward", "begun")

    assert run_on_ranks(2, lambda: fit_schedule(FaultSchedule("never_skip", is_weighted=True), Model))[0].steps == 6


def test_clipping_norm_is_reused_for_gradient_check():
    def count_gradient_passes(**options):
        with mock.patch.object(GradientGate, "gradients", autospec=True, side_effect=GradientGate.gradients) as spy:
            assert fit_schedule(
                FaultSchedule(None, {(0, 1): "nan_gradient"}, world_size=1, clip_threshold=0.5), **options
            ).stats == (
                0,
                1,
                0,
            )
        return spy.call_count

    assert count_gradient_passes() == 1  # the skipped step zeroes the gradients
    assert count_gradient_passes(gradient_clip_algorithm="value") == 7


def test_of_all_options_only_the_spike_filter_adds_a_collective():
    options = {"catch": (OSError,), "uneven_inputs": "pad", "evaluation": True, "max_invalid_fraction": 0.5}
    assert measure_sync_counts(FaultSchedule(InvalidLossPolicy(**options)))[0] == {"all_reduce": 1}
    assert measure_sync_counts(FaultSchedule(InvalidLossPolicy(spike_sigma=6, **options)))[0] == {"all_reduce": 2}
