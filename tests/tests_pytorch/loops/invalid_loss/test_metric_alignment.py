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
"""Many kinds of metric exclude an invalid batch, also on a rank that has had no valid one."""

import math

import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader
from torchmetrics.detection.mean_ap import MeanAveragePrecision
from torchmetrics.retrieval import RetrievalMAP
from torchmetrics.wrappers import ClasswiseWrapper, MetricTracker, MinMaxMetric, Running

from lightning.pytorch import Callback
from lightning.pytorch.loops.invalid_loss.metrics import _MetricSnapshot
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, fit_schedule
from tests_pytorch.helpers.ranks import run_on_ranks

POLICY = InvalidLossPolicy(evaluation=True, catch=(RuntimeError,))


class ListStateMetric(tm.Metric):
    """Has lists of several dtypes and dimensions. Those without a reduction are gathered entry by entry."""

    full_state_update = False

    def __init__(self):
        super().__init__()
        for name, reduction in {"flags": "cat", "cubes": "cat", "sums": "cat", "entries": None}.items():
            self.add_state(name, [], reduction)

    def update(self, scores, labels):
        self.flags.append(labels > 0)
        self.cubes.append(scores.double()[:, :, None])
        self.sums.append(labels.sum())
        self.entries.append(scores.sum())

    def compute(self):
        states = [getattr(self, name) for name in self._defaults]
        states = [torch.stack(state) if state is self.entries else tm.utilities.dim_zero_cat(state) for state in states]
        return torch.stack([value for state in states for value in (state.double().sum(), state.double().mean())])


def create_metrics():
    classes = {"task": "multiclass", "num_classes": 3}
    pair = [tm.Precision(**classes, average="macro"), tm.Recall(**classes, average="macro")]  # one compute group
    return nn.ModuleDict({
        "accuracy": tm.Accuracy(**classes),
        "auroc": tm.AUROC(**classes),
        "collection": tm.MetricCollection(pair),
        "classwise": ClasswiseWrapper(tm.Accuracy(**classes, average=None)),
        "tracker": MetricTracker(tm.Accuracy(**classes)),
        "collects": ListStateMetric(),
        "retrieval": RetrievalMAP(),
        "variance": tm.ExplainedVariance(multioutput="raw_values"),  # whose states grow from scalars to vectors
    })


def update_metrics(metrics, method, rank, index, is_invalid=False):
    generator = torch.Generator().manual_seed(100 * rank + index)
    scores = torch.rand(6, 3, generator=generator).softmax(1)
    labels = torch.randperm(6, generator=generator) % 3
    device = metrics["accuracy"].device
    scores = scores.to(device)
    labels = labels.to(device)
    arguments = {
        "retrieval": (scores[:, 0], labels > 0, torch.full_like(labels, 100 * rank + index)),
        "variance": (scores, scores.flip(0)),
    }
    for name, metric in metrics.items():
        getattr(metric, method)(*arguments.get(name, (scores, labels)))
    if is_invalid:  # a label is out of range
        getattr(metrics["accuracy" if index % 2 else "collection"], method)(labels, torch.arange(6, device=device))


def compute_metrics(metrics):
    return {name: metric.compute() for name, metric in metrics.items()}


@pytest.mark.parametrize(
    ("stage", "method", "valid_indices"),
    [
        ("train", "forward", [[1, 2]]),
        ("train", "update", [[1, 2], []]),
        ("train", "forward", [[0, 1, 3], [2]]),
        ("validation", "forward", [[], [0, 2]]),
        ("validation", "update", [[1], [], [0, 1, 3]]),
    ],
)
def test_metrics_that_a_hook_computes_exclude_the_batches_that_raised(stage, method, valid_indices):
    class Model(FaultyModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.metrics = create_metrics()

        def start_epoch(self):
            self.metrics["tracker"].increment()

        def update_metric_states(self, index):
            update_metrics(
                self.metrics, method, self.global_rank, index, is_invalid=index not in valid_indices[self.global_rank]
            )

        def end_epoch(self):
            self.observations = compute_metrics(self.metrics)

        def training_step(self, batch, batch_idx):
            self.update_metric_states(batch_idx)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.update_metric_states(batch_idx)

        on_train_epoch_start = start_epoch
        on_validation_epoch_start = start_epoch
        on_train_epoch_end = end_epoch
        on_validation_epoch_end = end_epoch

    def run_rank():
        schedule = FaultSchedule(world_size=len(valid_indices), batch_count=4)
        trainer = schedule.create_trainer(invalid_loss_strategy=POLICY, limit_val_batches=int(stage != "train") * 4)
        model = Model(schedule)
        if stage == "train":
            trainer.fit(model)
        else:
            trainer.validate(model, model.train_dataloader(), verbose=False)
        return model.observations

    def compute_expected():
        metrics = create_metrics()
        metrics["tracker"].increment()
        for rank, indices in enumerate(valid_indices):
            for index in indices:
                update_metrics(metrics, "update", rank, index)
        return compute_metrics(metrics)

    for observations in run_on_ranks(len(valid_indices), run_rank):
        torch.testing.assert_close(observations, compute_expected(), rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_counters_of_wrappers_are_restored(method, value):
    def create_wrappers():
        return nn.ModuleList([Running(tm.MeanAbsoluteError(), window=3), MinMaxMetric(tm.MeanAbsoluteError())])

    def update_wrappers(metrics, number):
        for metric in metrics:
            getattr(metric, method)(torch.tensor([number]), torch.zeros(1))

    class MetricCallback(Callback):
        metrics = None

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            update_wrappers(self.metrics, value if module.get_fault(batch_idx) else batch_idx + 1.0)

    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            update_wrappers(self.metrics, value if self.get_fault(batch_idx) else batch_idx + 1.0)
            self.log("running", self.metrics[0], on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.observations = [metric.compute() for metric in self.metrics]

    schedule = FaultSchedule(None, {(0, 3): "nan_input"}, world_size=1, batch_count=5)
    reference = create_wrappers()
    callback = MetricCallback()
    model = Model(schedule)
    model.metrics = create_wrappers()
    callback.metrics = create_wrappers()
    schedule.create_trainer(callbacks=callback).fit(model)
    for number in (1.0, 2.0, 3.0, 5.0):
        update_wrappers(reference, number)
    expected = [metric.compute() for metric in reference]
    torch.testing.assert_close(model.observations, expected)
    torch.testing.assert_close([metric.compute() for metric in callback.metrics], expected)


def test_every_batch_can_be_computed_when_a_rank_misses_some():
    """Rank 1 has nothing in the first batch, and only a cached value in the third."""

    class Model(FaultyModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.values = tm.CatMetric()

        def training_step(self, batch, batch_idx):
            self.values.update(torch.full((1, 2), 10.0 * self.global_rank + batch_idx, device=self.device))
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.observations.append(self.values.compute()[:, 0].tolist())

    schedule = FaultSchedule(None, {(1, 0): "none_batch", (1, 2): "none_batch"}, batch_count=3)
    for result in run_on_ranks(2, lambda: fit_schedule(schedule, Model)):
        assert result.observations == [[0], [0, 1, 11], [0, 1, 2, 11]]


class MaskMetric(MeanAveragePrecision):
    """Gathers as the real metric does, without the packages that its other methods need."""

    def __init__(self):
        tm.Metric.__init__(self)
        self.iou_type = ("segm",)
        for name in ("detection_mask", "groundtruth_mask", "labels"):
            self.add_state(name, [], None)

    def update(self, number):
        self.detection_mask.append((int(number), b"mask"))
        self.groundtruth_mask.append(())
        self.labels.append(number)

    def compute(self):
        rows = zip(self.detection_mask, self.groundtruth_mask, self.labels, strict=True)
        return sorted((mask[0], int(label)) for mask, _, label in rows)


class RecordMetric(tm.Metric):
    """Has tensors inside its entries, which are gathered, and names, which stay on their rank."""

    def __init__(self):
        super().__init__()
        self.add_state("records", [], None)
        self.add_state("names", [], None)

    def update(self, number):
        self.records.append((number, -number))
        self.names.append(str(int(number)))

    def compute(self):
        return sorted((int(a), int(b)) for record in self.records for a, b in zip(*record)), self.names


@pytest.mark.parametrize("failing_numbers", [{1}, {11}, {0, 1, 2}, {10, 11, 12}])
def test_list_states_with_non_tensor_entries(failing_numbers):
    """Batch `i` of rank `r` has the number `10 * r + i`."""

    class Model(FaultyModel):
        def on_validation_start(self):
            self.masks = MaskMetric().to(self.device)
            self.records = RecordMetric().to(self.device)

        def val_dataloader(self):
            return DataLoader(range(10 * self.global_rank, 10 * self.global_rank + 3))

        def validation_step(self, batch, batch_idx):
            self.masks.update(batch)
            self.records.update(batch)
            if int(batch) in failing_numbers:
                raise RuntimeError

        def on_validation_epoch_end(self):
            self.observations = self.masks.compute(), *self.records.compute()
            self.masks.reset()
            self.records.reset()

    schedule = FaultSchedule(batch_count=1)
    kept = [number for number in (0, 1, 2, 10, 11, 12) if number not in failing_numbers]
    results = run_on_ranks(
        2, lambda: fit_schedule(schedule, Model, invalid_loss_strategy=POLICY, num_sanity_val_steps=0)
    )
    for rank, result in enumerate(results):
        masks, records, names = result.observations
        assert masks == [(number, number) for number in kept]
        assert records == [(number, -number) for number in kept]
        assert names == [str(number) for number in kept if number // 10 == rank]


def test_metric_with_a_custom_sync_is_not_padded():
    class CustomSyncMetric(ListStateMetric):
        def _sync_dist(self, *args, **kwargs):
            self.lengths = [None, None]
            torch.distributed.all_gather_object(self.lengths, len(self.entries))

        def compute(self):
            return self.lengths

    class Model(FaultyModel):
        def on_validation_start(self):
            self.counts = CustomSyncMetric()

        def validation_step(self, batch, batch_idx):
            self.counts.update(torch.ones(1, 1), torch.ones(1))

        def val_dataloader(self):
            return DataLoader(range(1 + self.global_rank))

        def on_validation_epoch_end(self):
            self.observations = self.counts.compute()

    for result in run_on_ranks(
        2, lambda: fit_schedule(FaultSchedule("never_skip", batch_count=1), Model, num_sanity_val_steps=0)
    ):
        assert result.observations == [1, 2]


@pytest.mark.parametrize("world_size", [1, 2])
def test_logged_metric_without_an_update_on_any_rank_reads_nan(world_size):
    class Model(FaultyModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.aurocs = nn.ModuleDict({"fit": tm.AUROC("binary"), "val": tm.AUROC("binary")})

        def update_metric_states(self, name):
            labels = torch.arange(2, device=self.device)
            self.aurocs[name].update(labels / 2, labels)
            self.log(name, self.aurocs[name], on_step=False, on_epoch=True)
            if self.current_epoch:
                raise RuntimeError

        def training_step(self, batch, batch_idx):
            self.update_metric_states("fit")
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.update_metric_states("val")

        def val_dataloader(self):
            return DataLoader([0])

    schedule = FaultSchedule(world_size=world_size, batch_count=1, epoch_count=2)
    for result in run_on_ranks(world_size, lambda: fit_schedule(schedule, Model, invalid_loss_strategy=POLICY)):
        assert math.isnan(result.metrics["fit"])
        assert math.isnan(result.metrics["val"])


def test_clean_batches_copy_neither_an_unmodified_large_state_nor_a_complete_list(monkeypatch):
    copies = []
    batches = []

    class CopyRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(torch.is_tensor(argument) and argument.numel() == 777_777 for argument in tree_flatten(args)[0]):
                copies.append("tensor")
            return func(*args, **kwargs or {})

    class IterationRecorder(list):
        def __iter__(self):
            copies.append("list")
            return super().__iter__()

    class Model(FaultyModel):
        def on_train_start(self):
            self.idle = tm.SumMetric()
            self.growing = tm.CatMetric()
            self.idle.sum_value = torch.zeros(777_777)
            self.growing.value = IterationRecorder([torch.ones(1)])

        def training_step(self, batch, batch_idx):
            self.growing.update(1.0)
            return super().training_step(batch, batch_idx)

    take = _MetricSnapshot.take

    def take_and_record(self):
        copies.clear()  # upstream walks the list too, whenever it hashes the metric
        with CopyRecorder():
            take(self)
        batches.append(set(copies))

    monkeypatch.setattr(_MetricSnapshot, "take", take_and_record)
    fit_schedule(FaultSchedule(world_size=1, batch_count=3, epoch_count=2), Model)
    assert batches == [{"list", "tensor"}, set(), set()] * 2
