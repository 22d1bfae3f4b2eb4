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
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    assert_matches_reference,
    both_strategies,
    fit_schedule,
)
from tests_pytorch.helpers.ranks import ListLogger, collect_rank_results, run_on_ranks

REDUCTIONS = {"mean": lambda values: sum(values) / len(values), "sum": sum, "min": min, "max": max}
SYNCED = {"on_step": True, "on_epoch": True, "sync_dist": True}


def get_logged_value(rank, index):
    return 10.0 * rank - index


def fit_with_logger(schedule, model_cls, **options):
    def run_rank():
        logger = ListLogger()
        return fit_schedule(schedule, model_cls, logger=logger, **options), logger

    return run_on_ranks(schedule.world_size, run_rank)


class LoggingModel(FaultyModel):
    """Calls `log_values` after the point at which a rank without a loss returns."""

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch, batch_idx)
        if loss is not None:
            self.log_values(loss.detach() * 0 + get_logged_value(self.global_rank, batch_idx), batch_idx)
        return loss


@pytest.mark.parametrize("fault", ["none", "none_batch", "nan_input"])
@pytest.mark.parametrize("copies", [pytest.param(1, marks=pytest.mark.slow), 8])
def test_each_value_is_reduced_over_the_ranks_that_have_one(fault, copies):
    class Model(LoggingModel):
        def log_values(self, value, index):
            calls = [(name, copy) for name in REDUCTIONS for copy in range(copies)]
            for name, copy in calls[:: -1 if self.global_rank else 1]:
                self.log(f"{name}{copy}", value + copy, reduce_fx=name, batch_size=1, **SYNCED)

    faults = dict.fromkeys([(0, 0), (1, 2), (0, 3), (1, 3), (2, 3), (2, 5)], fault)
    for _, logger in fit_with_logger(FaultSchedule("never_skip", faults, world_size=3), Model):
        for name, reduce in REDUCTIONS.items():
            for copy in range(copies):
                rows = [
                    [get_logged_value(rank, i) + copy for rank in range(3) if (rank, i) not in faults] for i in range(6)
                ]
                steps = {index: reduce(row) for index, row in enumerate(rows) if row}
                assert logger.get_column(f"{name}{copy}_step") == pytest.approx(steps)
                assert logger.get_column(f"{name}{copy}_epoch") == pytest.approx({5: reduce(sum(rows, []))})


def test_names_that_a_rank_never_logs():
    class Model(LoggingModel):
        def log_values(self, value, index):
            self.log(f"rank{self.global_rank}", value, batch_size=index + 1, **SYNCED)
            if (self.global_rank, index) == (1, 4):
                self.log("late", value, on_step=False, on_epoch=True, sync_dist=True)

    faults = {(0, index): "none" for index in range(6)}
    for result, _ in fit_with_logger(FaultSchedule("never_skip", faults, world_size=3, epoch_count=2), Model):
        assert set(result.metrics) == {"late", *(f"rank{r}{end}" for r in (1, 2) for end in ("", "_step", "_epoch"))}
        assert (result.metrics["late"], result.metrics["rank2_step"]) == (6, 15)
        assert result.metrics["rank1_epoch"] == pytest.approx(
            sum(get_logged_value(1, i) * (i + 1) for i in range(6)) / 21
        )


@pytest.mark.parametrize("name", REDUCTIONS)
def test_nan_of_a_valid_microbatch_and_finite_value_of_an_invalid_one_are_kept(name):
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            self.log("value", math.nan if (self.global_rank, batch_idx) == (1, 2) else 2.0, reduce_fx=name, **SYNCED)
            return super().training_step(batch, batch_idx)

    for _, logger in fit_with_logger(FaultSchedule(None, {(0, 1): "inf"}, batch_count=3), Model):
        steps = logger.get_column("value_step")
        assert steps[1] == REDUCTIONS[name]([2, 2])
        assert math.isnan(steps[2])


class ReadingModel(LoggingModel):
    """Logs two synced values. Rank 1 alone then reads the metric `read_name`, which must not communicate."""

    read_name = "value"

    def read_metric(self):
        return self.trainer.callback_metrics.get(self.read_name)

    def log_values(self, value, index):
        self.log("value", value, sync_dist=True, prog_bar=True)
        self.log("other", value, sync_dist=True)
        if self.global_rank == 1:
            self.observations.append(float(self.read_metric() or -1))


@pytest.mark.parametrize(
    "read_metric",
    [
        lambda model: model.trainer.callback_metrics["value"],
        lambda model: {**model.trainer.logged_metrics}["value"],
        lambda model: dict(model.trainer.progress_bar_metrics.items())["value"],
    ],
    ids=["callback_metrics", "logged_metrics", "progress_bar_metrics"],
)
def test_value_that_was_read_in_the_step_is_reduced_immediately(read_metric):
    model_cls = type("Model", (ReadingModel,), {"read_metric": read_metric})
    assert assert_matches_reference(FaultSchedule(batch_count=4), model_cls)[1].observations == [
        10,
        4,
        3,
        2,
    ]  # the first is the rank's own


def test_nan_that_was_read_in_the_step_is_excluded_from_the_logs():
    (_, logger), (result, _) = fit_with_logger(
        FaultSchedule("never_skip", {(0, 2): "nan_input"}, batch_count=4), ReadingModel
    )
    assert result.observations == pytest.approx([10, 4, math.nan, 2], nan_ok=True)
    assert logger.get_column("value") == {0: 5, 1: 4, 2: 8, 3: 2}


def test_reading_another_name_lets_a_rank_return_before_it_logs():
    model_cls = type("Model", (ReadingModel,), {"read_name": "val_loss"})
    for _, logger in fit_with_logger(FaultSchedule("never_skip", {(0, 2): "none"}, batch_count=4), model_cls):
        assert logger.get_column("value") == {0: 5, 1: 4, 2: 8, 3: 2}


@pytest.mark.slow
def test_rank_that_returns_before_an_immediate_reduction_raises():
    results = collect_rank_results(
        2, lambda: fit_schedule(FaultSchedule("never_skip", {(0, 1): "none"}, batch_count=4), ReadingModel)
    )
    assert results[0].name == "InvalidLossError"
    assert "collectives" in results[0].message


def test_resumed_run_remembers_which_values_to_reduce_immediately(tmp_path):
    def fit_and_resume():
        trainer = FaultSchedule(batch_count=2).create_trainer()
        trainer.fit(ReadingModel(FaultSchedule(batch_count=2)))
        trainer.save_checkpoint(tmp_path / "first.ckpt")
        model = ReadingModel(FaultSchedule(batch_count=2))
        FaultSchedule(batch_count=2, epoch_count=2).create_trainer().fit(model, ckpt_path=tmp_path / "first.ckpt")
        return model.observations

    assert run_on_ranks(2, fit_and_resume)[1] == [5, 4]


def test_metrics_that_are_modified_in_the_step_stay_modified():
    class Model(LoggingModel):
        def log_values(self, value, index):
            self.log("value", value, sync_dist=True)
            self.trainer.callback_metrics.update(added=value, removed=value)
            del self.trainer.callback_metrics["removed"]
            assert isinstance(self.trainer.callback_metrics, dict)

    assert assert_matches_reference(FaultSchedule(batch_count=2), Model)[0].metrics == {"value": 4, "added": -1}


@pytest.mark.parametrize("world_size", [1, 2])
def test_unsynced_values_of_an_invalid_microbatch(world_size):
    class Model(LoggingModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.mean = MeanMetric(nan_strategy="ignore", sync_on_compute=False)

        def log_values(self, value, index):
            self.log("value", value, on_step=True, on_epoch=True, prog_bar=True)
            if self.get_fault(index):
                self.log("never", value)
            self.mean(value)
            self.log("mean", self.mean, prog_bar=True)
            assert "value" in self.trainer.callback_metrics
            assert "value_step" in self.trainer.progress_bar_metrics

        def on_train_batch_end(self, *_):
            self.observations.append(dict(self.trainer.progress_bar_metrics))
            assert all(value.isfinite() for value in self.trainer.callback_metrics.values())

    schedule = FaultSchedule(
        "skip_if_any", {(0, 0): "nan_input", (0, 2): "nan_input", (0, 4): "none"}, world_size=world_size
    )
    result, logger = fit_with_logger(schedule, Model)[0]
    assert [bar.get("value_step") for bar in result.observations] == [None, -1, -1, -3, -3, -5]
    assert logger.get_column("value_step") == {1: -1, 3: -3, 5: -5}
    assert logger.get_column("value_epoch") == {5: -3}
    assert "never" not in result.metrics


@pytest.mark.parametrize("sync_dist", [False, True])
def test_name_with_only_dropped_values_reads_nan_and_is_not_logged(sync_dist):
    class Model(LoggingModel):
        def log_values(self, value, index):
            self.log("value", value, on_step=True, on_epoch=True, sync_dist=sync_dist)

    for result, logger in fit_with_logger(FaultSchedule(None, {(0, 0): "inf", (1, 0): "inf"}, batch_count=1), Model):
        assert logger.get_column("value_epoch") == {}
        assert {name for name, value in result.metrics.items() if math.isnan(value)} == {"value", "value_epoch"}


@both_strategies
@pytest.mark.parametrize("fault", ["none", "none_batch", "nan_input"])
def test_synced_values_in_the_other_hooks(strategy, fault):
    class Model(FaultyModel):
        def on_train_batch_start(self, batch, batch_idx):
            self.log("start", get_logged_value(self.global_rank, batch_idx), **SYNCED)

        def on_before_backward(self, loss):
            index = self.trainer.fit_loop.batch_idx
            self.log(
                "backward", math.nan if self.get_fault(index) else get_logged_value(self.global_rank, index), **SYNCED
            )

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if outputs:
                self.log("end", outputs["loss"] * 0 + get_logged_value(self.global_rank, batch_idx), **SYNCED)

    for _, logger in fit_with_logger(FaultSchedule(strategy, {(0, 0): fault, (1, 2): fault}, batch_count=3), Model):
        assert logger.get_column("end_step") == logger.get_column("backward_step") == {0: 10, 1: 4, 2: -2}
        assert logger.get_column("start_step") == (
            {0: 10, 1: 4, 2: -2} if fault == "none_batch" else {0: 5, 1: 4, 2: 3}
        )
        assert logger.get_column("end_epoch") == {2: (10 - 1 + 9 - 2) / 4}


def test_sync_dist_group_with_a_subgroup_and_with_the_default_group():
    class Model(LoggingModel):
        def on_train_start(self):
            self.group = [torch.distributed.new_group([rank]) for rank in range(2)][self.global_rank]

        def log_values(self, value, index):
            self.log("own", value, sync_dist=True, sync_dist_group=self.group)
            self.log("world", value, sync_dist=True, sync_dist_group=torch.distributed.group.WORLD)

    results = assert_matches_reference(FaultSchedule(None, {(0, 0): "none"}), Model)
    assert [result.metrics for result in results] == [{"own": -5, "world": 0}, {"own": 5, "world": 0}]


@pytest.mark.parametrize("sync_dist", [False, True])
@pytest.mark.parametrize("every_n_train_steps", [None, 1])
def test_monitors_see_no_nan_and_do_not_hang(sync_dist, every_n_train_steps, tmp_path):
    class Model(LoggingModel):
        def log_values(self, value, index):
            on_step = every_n_train_steps is not None
            self.log("value", value - self.global_step, on_step=on_step, on_epoch=not on_step, sync_dist=sync_dist)

    def run_rank():
        checkpoint = ModelCheckpoint(tmp_path, monitor="value", every_n_train_steps=every_n_train_steps)
        schedule = FaultSchedule("never_skip", {(0, 0): "none", (0, 1): "nan_input"}, batch_count=2, epoch_count=3)
        result = fit_schedule(
            schedule, Model, callbacks=[checkpoint, EarlyStopping("value")], enable_checkpointing=True
        )
        return result.steps, checkpoint.best_model_score

    for steps, best in run_on_ranks(2, run_rank):
        assert steps == 6
        assert best.isfinite()


def test_dataloader_workers():
    class Model(LoggingModel):
        def train_dataloader(self):
            return DataLoader(super().train_dataloader().dataset, batch_size=None, num_workers=2)

        def log_values(self, value, index):
            self.log("value", value, **SYNCED)

    schedule = FaultSchedule("never_skip", {(0, 0): "none_batch", (1, 1): "none"}, batch_count=2, epoch_count=2)
    assert [result.metrics["value_epoch"] for result in assert_matches_reference(schedule, Model)] == [4.5, 4.5]


def test_counters_are_logged_from_the_first_invalid_microbatch_on():
    schedule = FaultSchedule("never_skip", {(0, 2): "none", (0, 4): "inf", (1, 4): "inf"})
    logger = fit_with_logger(schedule, FaultyModel)[0][1]
    assert logger.get_column("invalid_loss/invalid_batches") == {2: 1, 3: 1, 4: 3, 5: 3}
    assert logger.get_column("invalid_loss/skipped_updates") == {2: 0, 3: 0, 4: 1, 5: 1}
    assert logger.get_column("invalid_loss/reweighted_updates")[5] == 1
    assert fit_with_logger(replace(schedule, faults={}), FaultyModel)[0][1].rows == []
