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
import warnings
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import get_swa_avg_fn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanAbsoluteError

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, Net, get_training_result
from tests_pytorch.helpers.ranks import ListLogger, run_on_ranks

POLICY = InvalidLossPolicy(evaluation=True, catch=(OSError,))


class ValueDataset(Dataset):
    """Yields numbers, `None`, and the strings "fetch" and "step", which name where an exception is raised."""

    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if self.values[index] == "fetch":
            raise OSError("unreadable")
        return self.values[index]


class BatchNormNet(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.BatchNorm1d(5)  # the first forward pass of a validation run broadcasts its buffers


class EvaluationModel(FaultyModel):
    values = ()  # by rank, and then by dataloader

    def __init__(self, schedule):
        super().__init__(schedule)
        self.errors = nn.ModuleList([MeanAbsoluteError() for _ in self.values[0]])

    def val_dataloader(self):
        return [DataLoader(ValueDataset(values), batch_size=None) for values in self.values[self.global_rank]]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        value = torch.tensor(99.0 if batch == "step" else float(batch), device=self.device)
        self.errors[dataloader_idx].update(value, value.new_zeros(()))
        self.log("error", self.errors[dataloader_idx])
        self.log("value", value, sync_dist=True, batch_size=1)
        self.log("largest", value, sync_dist=True, reduce_fx="max")
        if batch == "step":
            raise OSError("in the step")

    test_dataloader = val_dataloader
    test_step = validation_step


def run_evaluation(values, method="fit", model_cls=EvaluationModel, setting=POLICY, **options):
    def run_rank():
        schedule = FaultSchedule(world_size=len(values), batch_count=2, net=BatchNormNet)
        trainer = schedule.create_trainer(invalid_loss_strategy=setting, logger=ListLogger(), **options)
        model = type("Model", (model_cls,), {"values": values})(schedule)
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            output = trainer.fit(model) if method == "fit" else getattr(trainer, method)(model, verbose=False)
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        warning_text = " ".join(str(warning.message) for warning in caught_warnings)
        return metrics, trainer.invalid_loss_stats.invalid_evaluation_batches, warning_text, output, trainer.logger

    return run_on_ranks(len(values), run_rank)


@pytest.mark.parametrize("method", ["fit", "validate", "test"])
@pytest.mark.parametrize(
    ("values", "invalid_count"),
    [
        ([[[None, 1, math.nan, "fetch", 2, "step", 6, math.inf]]], 5),
        ([[[None, 1, math.nan]], [["fetch", 2, "step", 6, math.inf]]], 5),
        ([[[]], [[1, 2]], [["step", 6]]], 1),
    ],
)
def test_invalid_batches_are_excluded_counted_and_reported(values, invalid_count, method):
    results = run_evaluation(values, method)
    for metrics, count, *_ in results:
        assert (metrics, count) == ({"error": 3, "value": 3, "largest": 6}, invalid_count)
    assert f"exclude all or part of {invalid_count} batches" in results[0][2]


def test_several_dataloaders_of_uneven_lengths():
    for _, _, _, output, _ in run_evaluation([[[1], [], [None, 7]], [[2, 3], [5], []]], "validate"):
        assert [row[f"value/dataloader_idx_{index}"] for index, row in enumerate(output)] == [2, 5, 7]
        assert [row[f"error/dataloader_idx_{index}"] for index, row in enumerate(output)] == [2, 5, 7]


@pytest.mark.parametrize("setting", ["never_skip", POLICY])
def test_values_are_reduced_by_name(setting):
    class Model(EvaluationModel):
        def validation_step(self, batch, batch_idx):
            self.log(f"rank {self.global_rank}", float(batch), sync_dist=True, batch_size=1)
            self.log("both", float(batch), on_step=True, sync_dist=True, batch_size=batch)

        def on_validation_epoch_end(self):
            assert self.trainer.callback_metrics["both_epoch"] == 14 / 6
            self.log(f"end {self.global_rank}", 5.0 + self.global_rank, sync_dist=True)

    for metrics, _, _, _, logger in run_evaluation([[[1, 2]], [[3]]], "validate", Model, setting):
        assert [metrics[name] for name in ("rank 0", "rank 1", "end 0", "end 1")] == [1.5, 3, 5, 6]
        assert logger.get_column("both_step") == {0: 2, 1: 2}


def test_nan_is_kept_without_the_evaluation_option():
    ((metrics, count, *_), _) = run_evaluation([[[1]], [[math.nan]]], setting="never_skip")
    assert math.isnan(metrics["value"])
    assert count == 0


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("sync_dist", [False, True])
@pytest.mark.parametrize("fault", ["nan", "raises"])
def test_run_without_a_finite_value_reports_nan(world_size, sync_dist, fault):
    class Model(EvaluationModel):
        def validation_step(self, batch, batch_idx):
            if self.current_epoch and fault == "raises":
                raise OSError
            self.log("value", math.nan if self.current_epoch else 1.0, sync_dist=sync_dist, batch_size=1)

    for metrics, count, *_ in run_evaluation(
        [[[1]]] * world_size, model_cls=Model, max_epochs=5, callbacks=EarlyStopping("value")
    ):
        assert math.isnan(metrics["value"])
        assert count == world_size


def test_rank_without_a_monitored_value_gets_that_of_another_rank(tmp_path):
    class Model(EvaluationModel):
        values = ([[None]], [[1]])

        def validation_step(self, batch, batch_idx):
            self.log("local", -float(self.current_epoch), batch_size=1)

    def run_rank():
        schedule = FaultSchedule(batch_count=1, epoch_count=3)
        callbacks = [EarlyStopping("local", patience=1), ModelCheckpoint(tmp_path, monitor="local")]
        trainer = schedule.create_trainer(invalid_loss_strategy=POLICY, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(model := Model(schedule))
        return get_training_result(trainer, model).steps, float(callbacks[1].best_model_score)

    assert run_on_ranks(2, run_rank) == [(3, -2)] * 2


def test_all_ranks_validate_when_the_interval_has_elapsed_on_one():
    class Model(EvaluationModel):
        values = ([[1]], [[3]])

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.global_rank, batch_idx) in ((1, 1), (0, 3)):
                self.trainer._last_val_time -= 7200

        def on_validation_end(self):
            self.observations.append((self.global_step, float(self.trainer.callback_metrics["value"])))

    def run_rank():
        options = {"val_check_interval": timedelta(hours=1), "num_sanity_val_steps": 0}
        FaultSchedule("never_skip").create_trainer(**options).fit(model := Model(FaultSchedule("never_skip")))
        return model.observations

    assert run_on_ranks(2, run_rank) == [[(3, 2), (5, 2)]] * 2


def test_all_ranks_validate_the_averaged_statistics_that_are_saved(tmp_path):
    class Model(EvaluationModel):
        values = ([[1]], [[None, 1]])

        def validation_step(self, batch, batch_idx):
            self.observations = self.net.body.running_mean.cpu().clone()

    def run_rank():
        averaging = WeightAveraging(avg_fn=get_swa_avg_fn())  # torch's default for a GPU fails on integer buffers
        schedule = FaultSchedule(batch_count=3, net=BatchNormNet)
        callbacks = [averaging, ModelCheckpoint(tmp_path, "saved")]
        trainer = schedule.create_trainer(invalid_loss_strategy=POLICY, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(model := Model(schedule))
        return model.observations

    validated_statistics = run_on_ranks(2, run_rank)
    saved = torch.load(tmp_path / "saved.ckpt", "cpu", weights_only=False)["state_dict"]["net.body.running_mean"]
    torch.testing.assert_close(validated_statistics, [saved] * 2, rtol=0, atol=0)
