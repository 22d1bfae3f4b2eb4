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
"""Resuming from a checkpoint that has only upstream's entries."""

import pytest
import torch

from lightning.pytorch.callbacks import ModelCheckpoint
from tests_pytorch.helpers.resuming import Job, RowDataset, StochasticModel, ValidatingModel, create_shuffled_loader


def remove_resume_state(path):
    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["loops"]["resume"]
    torch.save(checkpoint, path)
    return path


def create_stateful_loader(_, shuffle=True):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(RowDataset(24), 3, shuffle)


def test_workers_get_the_order_of_the_resumed_epoch(tmp_path):
    job = Job(tmp_path, lambda _: create_shuffled_loader(num_workers=1), world_size=2)
    uninterrupted = job.fit(callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    for result, expected in zip(job.fit(remove_resume_state(tmp_path / "epoch=0.ckpt")), uninterrupted):
        assert result.events == expected.events[2:] != expected.events[:4]


def test_estimated_stepping_batches_keeps_loader_position(tmp_path):
    class EstimatingModel(StochasticModel):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 8
            return super().configure_optimizers()

    job = Job(tmp_path, create_stateful_loader, EstimatingModel, options={"max_epochs": 1})
    [uninterrupted] = job.fit(save_in="on_train_batch_end")
    assert job.fit(remove_resume_state(tmp_path / "_3.ckpt"))[0].events == uninterrupted.events[3:]


def test_a_loader_with_positional_arguments_takes_the_distributed_sampler(tmp_path):
    results = Job(tmp_path, lambda rank: create_stateful_loader(rank, False), world_size=2).fit(max_epochs=1)
    batches = [indices for result in results for _, _, [indices] in result.events]
    assert {len(indices) for indices in batches} == {3}
    assert sorted(sum(batches, [])) == list(range(24))


def test_a_finished_epoch_is_not_entered_again_under_max_steps(tmp_path):
    class EpochEndModel(StochasticModel):
        def on_train_epoch_end(self):
            self.events.append(("end", self.current_epoch))

    job = Job(tmp_path, module=EpochEndModel, options={"max_steps": 12})
    [uninterrupted] = job.fit(callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    [result] = job.fit(remove_resume_state(tmp_path / "epoch=0.ckpt"))
    assert [event[:2] for event in result.events] == [event[:2] for event in uninterrupted.events[5:]]


def test_the_validation_after_the_saved_batch_is_run(tmp_path):
    job = Job(tmp_path, module=ValidatingModel, options={"val_check_interval": 2})
    [uninterrupted] = job.fit(save_in="on_train_batch_end")
    [result] = job.fit(remove_resume_state(tmp_path / "_2.ckpt"))
    assert [event[:2] for event in result.events] == [event[:2] for event in uninterrupted.events[2:]]
    assert result.state["steps"] == uninterrupted.state["steps"]
