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

import pytest
import torch
from torchmetrics import MeanAbsoluteError, Metric, MetricCollection, MinMetric, SpearmanCorrCoef
from torchmetrics.wrappers import MinMaxMetric

from lightning.pytorch.callbacks import EarlyStopping
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, assert_matches_reference, fit_schedule
from tests_pytorch.helpers.ranks import run_on_ranks


def create_metrics():
    pair = {"first": MeanAbsoluteError(), "second": MeanAbsoluteError()}  # they form one compute group
    return {**pair, "list": SpearmanCorrCoef(), "wrapper": MinMaxMetric(MeanAbsoluteError())}


def create_inputs(rank, index):
    return torch.tensor([rank + index, 1.0, -index]), torch.tensor([0.0, 2.0, 1.0])


@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_end"])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_complete_state_of_metrics_is_restored(hook, method):
    class Model(FaultyModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            all_metrics = create_metrics()
            self.wrapper = all_metrics.pop("wrapper")
            self.collection = MetricCollection(all_metrics)
            self.smallest = MinMetric()  # starts at infinity, and this batch leaves it there

        def update_metrics(self, index):
            predictions, target = (tensor.to(self.device) for tensor in create_inputs(self.global_rank, index))
            predictions = predictions * (math.nan if self.get_fault(index) else 1)
            getattr(self.collection, method)(predictions, target)
            self.wrapper.update(predictions, target)

        def training_step(self, batch, batch_idx):
            if hook == "training_step":
                self.update_metrics(batch_idx)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if hook == "on_train_batch_end":
                self.update_metrics(batch_idx)

        def on_train_end(self):
            self.observations = {**self.collection.compute(), "wrapper": self.wrapper.compute()["raw"]}

    schedule = FaultSchedule(None, {(0, 0): "nan_input", (1, 3): "nan_input"})
    reference = create_metrics()
    for microbatch in [
        (rank, index) for rank in range(2) for index in range(6) if (rank, index) not in schedule.faults
    ]:
        for metric in reference.values():
            metric.update(*create_inputs(*microbatch))
    values = {name: metric.compute() for name, metric in reference.items()}
    for result in run_on_ranks(2, lambda: fit_schedule(schedule, Model)):
        torch.testing.assert_close(result.observations, {**values, "wrapper": values["wrapper"]["raw"]})


@pytest.mark.parametrize("fault", ["nan_input", "none"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_monitor_reads_nan_after_an_epoch_without_a_valid_batch(fault, world_size):
    class Model(FaultyModel):
        def get_fault(self, index):
            return fault if self.current_epoch == 1 else None

        def training_step(self, batch, batch_idx):
            if (loss := super().training_step(batch, batch_idx)) is not None:
                self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

    schedule = FaultSchedule("skip_if_any", world_size=world_size, epoch_count=4)
    for result in run_on_ranks(
        world_size, lambda: fit_schedule(schedule, Model, callbacks=EarlyStopping("loss", patience=9))
    ):
        assert math.isnan(result.metrics["loss"])
        assert result.steps == 6


@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_metric_with_a_buffer_is_never_a_dictionary_key(strategy):
    """Its hash changes with its state, and its `==` builds another metric."""

    class Model(FaultyModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.criterion = MeanAbsoluteError()
            self.criterion.register_buffer("task_weights", torch.ones(2))

        def training_step(self, batch, batch_idx):
            loss = self.compute_loss(batch, batch_idx)
            self.criterion(loss.detach() * 0 + 2, torch.zeros(()))
            return loss

        def on_train_end(self):
            self.observations = float(self.criterion.compute())

    assert (
        assert_matches_reference(FaultSchedule(strategy, {(0, 1): "nan_input"}, world_size=1), Model)[0].observations
        == 2
    )


def test_rank_without_data_is_excluded_from_a_mean_state():
    class BatchMean(Metric):
        def __init__(self):
            super().__init__()
            self.add_state("mean", torch.tensor(0.0), dist_reduce_fx="mean")

        def update(self, value):
            self.mean += value

        def compute(self):
            return self.mean

    class Model(FaultyModel):
        def on_train_start(self):
            self.metric = BatchMean().to(self.device)

        def training_step(self, batch, batch_idx):
            self.metric.update(math.nan if self.get_fault(batch_idx) else 4.0 + 2 * self.global_rank)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.observations.append(float(self.metric.compute()))
            self.metric.reset()

    faults = {(1, 1): "nan_input", (0, 3): "nan_input", (1, 3): "nan_input"}
    for result in run_on_ranks(2, lambda: fit_schedule(FaultSchedule(None, faults, batch_count=5), Model)):
        assert result.observations == [5, 4, 5, 0, 5]
