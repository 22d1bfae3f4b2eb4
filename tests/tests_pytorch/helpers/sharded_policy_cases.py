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
"""The options of `InvalidLossPolicy`, for any layout of a sharded model. The assertions run on the ranks."""

import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError
from tests_pytorch.helpers.faults import FaultSchedule, Net, assert_results_match, compute_reference
from tests_pytorch.helpers.sharding import Case, ShardedModel


def _collate(batch):
    if isinstance(batch, str):
        raise OSError(batch)
    return batch


class LoadErrorModel(ShardedModel):
    def train_dataloader(self):
        batches = ["unreadable" if batch is None else batch for batch in self.get_batches()]
        return DataLoader(batches, batch_size=None, collate_fn=_collate)


class UnevenInputsModel(ShardedModel):
    def train_dataloader(self):
        return DataLoader([batch for batch in self.get_batches() if batch is not None], batch_size=None)


class UnevenStreamModel(ShardedModel):
    def train_dataloader(self):
        return (batch for batch in self.get_batches() if batch is not None)


class SpikeModel(ShardedModel):
    def compute_loss(self, batch, index):
        loss = self.net(batch)
        if self.get_fault(index) == "nan_gradient":  # the same loss, and a huge gradient
            return loss + 1e6 * (loss - loss.detach())
        return loss * 1e6 if self.get_fault(index) else loss


def _compute_never_skip_reference(schedule):
    return compute_reference(replace(schedule, strategy="never_skip"))


def _compute_padded_reference(schedule):
    return replace(_compute_never_skip_reference(schedule), stats=(0, 0, 0))


def create_policy_cases(layout, faulty_rank=None, net=Net):
    schedule = FaultSchedule(window_size=2, is_weighted=True, net=net)
    catch = InvalidLossPolicy("never_skip", catch=(OSError,))
    catch_schedule = replace(schedule, strategy=catch, faults=dict.fromkeys([(1, 1), (0, 4)], "none_batch"))
    missing_batches = dict.fromkeys([(0, 3), (0, 4), (0, 5)], "none_batch")
    padding_schedule = replace(schedule, strategy=InvalidLossPolicy(uneven_inputs="pad"), faults=missing_batches)
    spikes = {(1, 26): "inf", (0, 28): "nan_gradient"}
    spike_schedule = replace(
        schedule, strategy=InvalidLossPolicy("never_skip", spike_sigma=50), faults=spikes, batch_count=30
    )
    return {
        "catch": Case(catch_schedule, layout, LoadErrorModel, faulty_rank, reference=_compute_never_skip_reference),
        "padding": Case(padding_schedule, layout, UnevenInputsModel, reference=_compute_padded_reference),
        "padding a stream": Case(padding_schedule, layout, UnevenStreamModel, reference=_compute_padded_reference),
        "spikes": Case(spike_schedule, layout, SpikeModel, faulty_rank, reference=_compute_never_skip_reference),
    }


def assert_resumes(layout):
    """Checks resuming when rank 0's first batch is `None`, so that it needs a dummy batch from another rank."""
    faults = {(1, 1): "nan_input", (0, 2): "inf", (1, 2): "inf"}

    class Model(ShardedModel):
        def get_fault(self, index):
            return "none_batch" if self.global_step and (self.dp_rank, index) == (0, 0) else super().get_fault(index)

    case = Case(FaultSchedule("never_skip", faults, batch_count=4, epoch_count=2), layout, Model)
    uninterrupted = case.fit(reload_dataloaders_every_n_epochs=1)
    case.fit(max_epochs=1, callbacks=[ModelCheckpoint("resume", "first")], enable_checkpointing=True)
    assert uninterrupted.stats == (7, 2, 3)
    assert_results_match([case.fit(ckpt_path="resume/first.ckpt")], uninterrupted)


def assert_detects_nonfinite_weights(layout):
    class Model(ShardedModel):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 2):
                weight = self.net.body.weight.detach()
                (weight.to_local() if hasattr(weight, "to_local") else weight).fill_(math.nan)

    checkpoint_callback = ModelCheckpoint("dead", "{step}", every_n_train_steps=2)
    with pytest.raises(InvalidLossError, match=r"dead: `net\.body\.weight` is no longer finite.*step=2\.ckpt"):
        Case(FaultSchedule("never_skip"), layout, Model).fit(callbacks=[checkpoint_callback], enable_checkpointing=True)
    assert [path.name for path in Path("dead").iterdir()] == ["step=2.ckpt"]


def assert_evaluation_stays_in_sync(layout, faulty_rank=None, net=Net):
    """Of three dataloaders, the first has bad batches, the second is shorter on one rank, and the third empty there."""
    schedule = FaultSchedule(InvalidLossPolicy(evaluation=True, catch=(OSError,)), is_weighted=True, net=net)
    invalid_batches = {(1, 0): None, (0, 2): "unreadable", (1, 2): None, (0, 3): None}
    lengths = [(5, 5), (1, 3), (2, 0)]

    class Model(ShardedModel):
        def configure_model(self):
            super().configure_model()
            self.rows = SumMetric()
            self.outputs = []

        def val_dataloader(self):
            faults = invalid_batches if self.faulty_rank in (None, self.global_rank % layout.group_size) else {}
            batches_by_loader = [
                [schedule.get_batch(self.dp_rank, i) for i in range(length[self.dp_rank])] for length in lengths
            ]
            batches_by_loader[0] = [
                faults.get((self.dp_rank, i), batch) for i, batch in enumerate(batches_by_loader[0])
            ]
            return [DataLoader(batches, batch_size=None, collate_fn=_collate) for batches in batches_by_loader]

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("loss", self.net(batch), on_step=True, on_epoch=True, sync_dist=True)
            self.rows.update(len(batch))
            self.outputs.append((dataloader_idx, batch_idx))

        def on_validation_epoch_end(self):
            self.observations.append(float(self.rows.compute()))

    trainer, model = Case(schedule, layout, Model, faulty_rank).build()
    warns = pytest.warns(UserWarning, match=r"all or part of 4 batches.*2 on rank 1 \(there was no batch")
    with warns if trainer.local_rank == 0 else nullcontext():
        results = trainer.validate(model, verbose=False)

    reference_net = schedule.build()
    row_count = 0
    expected_outputs = []
    for loader, length in enumerate(lengths):
        positions = [(r, i) for r in (0, 1) for i in range(length[r]) if loader or (r, i) not in invalid_batches]
        batches = torch.cat([schedule.get_batch(*position) for position in positions])
        assert results[loader][f"loss_epoch/dataloader_idx_{loader}"] == pytest.approx(
            reference_net(batches).item(), rel=1e-5
        )
        row_count += len(batches)
        expected_outputs += [(loader, i) for r, i in positions if r == model.dp_rank]
    assert (model.observations, model.outputs) == ([row_count * layout.group_size], expected_outputs)
    assert trainer.invalid_loss_stats.invalid_evaluation_batches == 4
