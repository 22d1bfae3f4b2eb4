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
"""With no strategy set, a program that trains on upstream also trains on the fork, and the guard is active."""

import math
import os
import warnings
from dataclasses import replace

import pytest
import torch
from tests_fabric.helpers.fault_schedules import BatchNormNet
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loops.invalid_loss import skipped_collectives
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    ManualFaultyModel,
    Net,
    assert_matches_reference,
    compute_reference,
    fit_schedule,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import ListLogger, RankError, collect_rank_results, run_on_ranks


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class MaskedLossModel(FaultyModel):
    """A second task, whose loss is NaN and has a zero gradient where it has no labels."""

    def compute_loss(self, batch, index):
        labels = torch.full((len(batch),), -100 if self.get_fault(index) == "masked" else 1, device=batch.device)
        loss = self.net(batch) + cross_entropy(self.net.stem(batch), labels)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss


def create_masked_schedule(world_size, **options):
    """One batch of each window is masked on the last rank."""
    faults = {(world_size - 1, index): "masked" for index in range(0, 12, 2)}
    return FaultSchedule(None, faults, world_size, batch_count=12, window_size=2, **options)


def compute_reference_without_first_windows(schedule):
    net = schedule.build()
    optimizer = schedule.optimizer(net.parameters())
    for first in range(6, 12, 2):
        optimizer.zero_grad()
        for rank, index in [(rank, index) for rank in range(schedule.world_size) for index in (first, first + 1)]:
            batch = schedule.get_batch(rank, index)
            second = 0 if (rank, index) in schedule.faults else cross_entropy(net.stem(batch), torch.ones(3).long())
            ((net(batch) + second) / 2 / schedule.world_size).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.95
    return flatten_parameters(net)


@pytest.mark.parametrize("world_size", [1, 2])
def test_masked_losses_are_accepted_after_three_skipped_steps(world_size):
    def job():
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            result = fit_schedule(create_masked_schedule(world_size), MaskedLossModel, logger=(logger := ListLogger()))
        return result, logger.rows, sum("From now on such batches count" in str(one.message) for one in caught_warnings)

    results = run_on_ranks(world_size, job)
    for result, rows, _ in results:
        torch.testing.assert_close(
            result.weights,
            compute_reference_without_first_windows(create_masked_schedule(world_size)),
            rtol=0,
            atol=1e-10,
        )
        assert (result.steps, result.stats) == (3, (3, 3, 0))
        assert all(math.isfinite(value) for row in (*rows, result.metrics) for value in row.values())
    assert results[0][2] == 1


def test_resumed_run_still_accepts_masked_losses():
    schedule = create_masked_schedule(1)
    first = schedule.create_trainer()
    first.fit(MaskedLossModel(schedule))
    first.save_checkpoint("first.ckpt")
    second = schedule.create_trainer(max_epochs=2)
    second.fit(MaskedLossModel(schedule), ckpt_path="first.ckpt")
    assert (second.global_step, second.invalid_loss_stats.skipped_updates) == (9, 3)


def test_masked_loss_with_nan_gradient_is_skipped():
    class Model(MaskedLossModel):
        def compute_loss(self, batch, index):
            return super().compute_loss(batch * (math.nan if index == 9 else 1), index)

    result = fit_schedule(create_masked_schedule(1), Model)
    assert (result.steps, result.stats[1]) == (2, 4)
    assert result.weights.isfinite().all()


def test_explicit_strategy_never_accepts_masked_loss():
    assert fit_schedule(replace(create_masked_schedule(1), strategy="skip_if_any"), MaskedLossModel).stats == (6, 6, 0)


@pytest.mark.parametrize("model_cls", [FaultyModel, ManualFaultyModel])
@pytest.mark.parametrize("world_size", [1, 2])
def test_nan_batch_is_skipped_and_buffers_are_unchanged(model_cls, world_size):
    class CenteringNet(BatchNormNet):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, x):
            self.centre.lerp_(x.mean(0), 0.1)
            return super().forward(x)

    class Model(model_cls):
        def on_train_end(self):
            self.observations = [bool(buffer.isfinite().all()) for buffer in self.buffers()]

    for result in assert_matches_reference(
        FaultSchedule(None, {(world_size - 1, 2): "nan_input"}, world_size, net=CenteringNet), Model
    ):
        assert result.observations == [True] * 4


def test_ranks_of_manual_optimization_may_make_different_calls():
    class Model(ManualFaultyModel):
        def training_step(self, batch, batch_idx):
            with self.trainer.model.no_sync():
                for _ in range(self.global_rank):
                    self.manual_backward(self.net(batch))
            self.manual_backward(self.net(batch))
            self.optimizers().step()
            self.optimizers().zero_grad()

    for unset, off in run_on_ranks(
        2, lambda: [fit_schedule(FaultSchedule(strategy), Model).weights for strategy in (None, "off")]
    ):
        assert torch.equal(unset, off)


class AllGatherModel(FaultyModel):
    def training_step(self, batch, batch_idx):
        if self.get_fault(batch_idx):
            return None
        self.all_gather(batch)
        return self.net(batch)


@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_rank_that_returns_before_its_collective_raises(strategy, monkeypatch):
    monkeypatch.setattr(skipped_collectives, "_TIMEOUT", skipped_collectives._TIMEOUT / 10)
    other, returning_rank_result = collect_rank_results(
        2, lambda: fit_schedule(FaultSchedule(strategy, {(1, 2): "none"}), AllGatherModel)
    )
    assert isinstance(other, RankError)
    assert returning_rank_result.name == "InvalidLossError"
    assert "after 0 collectives, but a complete step makes" in returning_rank_result.message
    assert "Timed out" not in other.message


def test_all_ranks_may_return_before_their_collective():
    assert_matches_reference(FaultSchedule(None, {(0, 2): "none", (1, 2): "none"}), AllGatherModel)


def list_saved_files(schedule, model_cls, **options):
    checkpoint_callback = ModelCheckpoint(".", "{step}", **{"save_top_k": -1, **options})
    fit_schedule(schedule, model_cls, callbacks=[checkpoint_callback], enable_checkpointing=True)
    return sorted(os.listdir())


@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_negative_infinity_mask_passes_health_check(strategy):
    class Model(FaultyModel):
        def on_train_batch_start(self, *_):
            self.extra_parameter.data[0] = -math.inf

        def setup(self, stage):
            self.extra_parameter = nn.Parameter(torch.zeros(2))

    assert list_saved_files(FaultSchedule(strategy, {(0, 1): "nan_input"}, world_size=1, epoch_count=2), Model) == [
        "step=10.ckpt",
        "step=5.ckpt",
    ]


@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_finite_validation_clears_suspect_flag(strategy):
    class Model(FaultyModel):
        def val_dataloader(self):
            return DataLoader([self.schedule.get_batch(5, 0)], batch_size=None)

        def validation_step(self, batch):
            self.recall = torch.zeros(()) / 0
            self.log("validation", self.net(batch))

        def setup(self, stage):
            self.register_buffer("recall", torch.zeros(()))

    schedule = FaultSchedule(
        strategy, dict.fromkeys([(0, 3), (0, 4), (0, 5)], "nan_input"), world_size=1, epoch_count=3
    )
    assert list_saved_files(schedule, Model, save_top_k=1) == ["step=9.ckpt"]


class TwoOptimizers(FaultyModel):
    automatic_optimization = False

    def configure_optimizers(self):
        self.other = Net().double()
        return [self.schedule.optimizer(net.parameters()) for net in (self.net, self.other)]

    def training_step(self, batch, batch_idx):
        for optimizer, loss in zip(self.optimizers(), (self.compute_loss(batch, batch_idx), self.other(batch))):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()


@pytest.mark.parametrize("strategy", [None, "skip_if_any"])
def test_checkpoints_stay_due_after_one_of_two_optimizers_has_skipped(strategy):
    schedule = FaultSchedule(strategy, {(0, 2): "nan_input"}, world_size=1, batch_count=9)
    assert list_saved_files(schedule, TwoOptimizers, every_n_train_steps=4) == [
        f"step={step}.ckpt" for step in (13, 17, 4, 9)
    ]


def test_weight_averages_stay_due_after_one_of_two_optimizers_has_skipped():
    class Model(TwoOptimizers):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.other = Net().double()

    average = EMAWeightAveraging(update_every_n_steps=4)
    fit_schedule(FaultSchedule(None, {(0, 0): "nan_input"}, world_size=1, batch_count=9), Model, callbacks=[average])
    assert average._average_model.n_averaged == 5  # the steps with the indices 0, 4, 8, 12 and 16


def test_unused_optimizer_does_not_set_suspect_flag():
    class Model(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            first, second = self.optimizers()
            optimizer, loss = (first, self.net(batch * math.nan)) if self.current_epoch == 0 else (second, None)
            optimizer.zero_grad()
            self.manual_backward(self.other(batch) if loss is None else loss)
            optimizer.step()

    assert "step=12.ckpt" in list_saved_files(
        FaultSchedule("skip_if_any", world_size=1, epoch_count=3), Model, save_top_k=1
    )


def test_the_default_is_skip_if_any():
    schedule = FaultSchedule(
        None, {(0, 1): "inf", (1, 2): "none", (1, 4): "nan_gradient"}, window_size=2, batch_count=8
    )
    assert compute_reference(schedule).steps == 1
    assert_matches_reference(schedule)


@pytest.mark.parametrize("first_write", [0, 8])
def test_buffer_written_through_data_is_restored_exactly(first_write):
    class Model(FaultyModel):
        def setup(self, stage):
            self.register_buffer("bank", torch.zeros(2**18 + 1))

        def compute_loss(self, batch, index):
            if index >= first_write:
                self.bank.data.add_(math.nan if self.get_fault(index) else 1)
            return super().compute_loss(batch, index)

        def on_train_end(self):
            self.observations = self.bank.unique().tolist()

    assert fit_schedule(
        FaultSchedule(None, {(0, 10): "nan_input"}, world_size=1, batch_count=11), Model
    ).observations == [10 - first_write]
