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
"""When the callback reruns `training_step`, and that a rerun changes no state."""

import math
import warnings
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric

from lightning.pytorch.callbacks import DivergenceRollback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from tests_pytorch.helpers.divergence import (
    Classifier,
    ManualClassifier,
    WeightedLossClassifier,
    create_classifier_callback,
    create_samples,
    fit_classifier,
)
from tests_pytorch.helpers.faults import flatten_parameters
from tests_pytorch.helpers.ranks import ListLogger, run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:The run has diverged", "ignore:Invalid loss in")


@pytest.mark.parametrize("module_cls", [Classifier, ManualClassifier])
def test_no_rerun_while_the_loss_decreases(tmp_path, module_cls):
    module = fit_classifier(module_cls, 8, create_classifier_callback(), ModelCheckpoint(tmp_path))
    assert next(module.step_calls) == 160


def test_invalid_batch_at_a_check_causes_no_rerun():
    class BadBatches(Classifier):
        def loss(self, batch):
            return super().loss(batch) * (math.nan if self.total_batch_index % 10 == 9 else 1)

    assert (
        next(
            fit_classifier(BadBatches, 4, create_classifier_callback(), invalid_loss_strategy="skip_if_any").step_calls
        )
        == 80
    )


@pytest.mark.parametrize(("world_size", "window_size"), [(1, 1), (1, 3), pytest.param(2, 3, marks=pytest.mark.slow)])
def test_rerun_preserves_the_module_state(world_size, window_size):
    class StatefulClassifier(WeightedLossClassifier):
        def __init__(self):
            super().__init__()
            self.net.insert(1, nn.BatchNorm1d(24))
            self.net.insert(2, nn.Dropout(0.1))
            self.teacher = deepcopy(self.net[0]).requires_grad_(False)
            self.table = nn.Embedding(3, 2, max_norm=0.5)
            self.mean = MeanMetric()
            self.all = CatMetric()
            self.seen = []
            self.steps = 0

        def train_dataloader(self):
            return DataLoader([{"pair": pair} for pair in super().train_dataloader()], batch_size=None)

        def val_dataloader(self):
            return DataLoader([create_samples(4, 0)], batch_size=None)

        def validation_step(self, batch):
            self.log("val", self.loss(batch), batch_size=4, sync_dist=True)

        def training_step(self, batch, batch_idx):
            pair = batch.pop("pair")
            loss = super().training_step(pair, batch_idx) - self.table(pair[1]).mean() / 100
            self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.1)
            self.mean(loss.detach())
            self.all.update(loss.detach())
            self.seen.append(batch_idx)
            self.steps += 1
            self.log_dict({"loss": loss, "mean": self.mean}, on_epoch=True, sync_dist=True, batch_size=48)
            return loss

        def on_train_end(self):
            self.losses = self.all.compute()

    def train(*callbacks):
        options = {"accumulate_grad_batches": window_size, "val_check_interval": 7, "logger": ListLogger()}
        module = fit_classifier(StatefulClassifier, 7, *callbacks, world_size=world_size, **options)
        tensors = [value.tolist() for value in (*module.state_dict().values(), module.losses, torch.rand(1))]
        return (tensors, module.logger.rows, module.seen, module.steps), next(module.step_calls)

    for (without_callback, batch_count), (with_callback, step_calls) in run_on_ranks(
        world_size, lambda: (train(), train(DivergenceRollback(10)))
    ):
        assert with_callback == without_callback
        assert batch_count < step_calls <= batch_count + 5 * 3  # a few comparisons, until the new level is normal


def test_manual_rerun_stops_at_the_last_backward():
    class SchedulingClassifier(ManualClassifier, WeightedLossClassifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=140)
            return optimizer

        def training_step(self, batch, batch_idx):
            for half in (slice(24), slice(24, None)):
                super().training_step([part[half] for part in batch], batch_idx)
            self.scheduler.step()

    without_callback = fit_classifier(SchedulingClassifier, 7)
    with_callback = fit_classifier(SchedulingClassifier, 7, create_classifier_callback())
    assert next(with_callback.step_calls) > next(without_callback.step_calls)
    assert with_callback.scheduler.last_epoch == 140
    assert torch.equal(flatten_parameters(with_callback), flatten_parameters(without_callback))


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_failed_rerun_causes_no_rollback(world_size):
    class RunsOutOfMemory(WeightedLossClassifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.has_free_memory = True

        def training_step(self, batch, batch_idx):
            if not self.has_free_memory and self.global_rank == world_size - 1:
                raise RuntimeError("out of memory")
            self.has_free_memory = False
            return super().training_step(batch, batch_idx)

    def job():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with_callback = fit_classifier(RunsOutOfMemory, 6, create_classifier_callback(), world_size=world_size)
        return (
            flatten_parameters(with_callback),
            flatten_parameters(fit_classifier(RunsOutOfMemory, 6, world_size=world_size)),
            [str(warning.message) for warning in caught],
        )

    results = run_on_ranks(world_size, job)
    assert all(torch.equal(with_callback, without_callback) for with_callback, without_callback, _ in results)
    assert any("so training continues" in text and "RuntimeError: out of memory" in text for text in results[0][2])


def test_growing_loss_scale_causes_no_rerun():
    class FullPrecisionLossClassifier(ManualClassifier):
        def loss(self, batch):
            with torch.autocast("cpu", enabled=False):
                return super().loss(batch)

    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=5)
    module = fit_classifier(
        FullPrecisionLossClassifier, 4, create_classifier_callback(), plugins=MixedPrecision("16-mixed", "cpu", scaler)
    )
    assert (scaler.get_scale(), next(module.step_calls)) == (2**16, 80)
