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
"""A resumed run does the work that was pending when the checkpoint was saved, and repeats none."""

from datetime import timedelta

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.resuming import (
    ROWS,
    HookCallback,
    Job,
    RowDataset,
    StochasticModel,
    ValidatingModel,
    assert_resumes_exactly,
    create_shuffled_loader,
)


def create_plateau_model_class(interval="epoch", monitor="error"):
    class Plateau(ValidatingModel):
        def training_step(self, batch):
            self.log("loss", loss := self.compute_loss(batch), on_step=True, on_epoch=True, batch_size=3)
            return loss

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.9)
            config = {"scheduler": scheduler, "monitor": monitor, "interval": interval}
            return {"optimizer": optimizer, "lr_scheduler": config}

    return Plateau


@pytest.mark.parametrize(
    "limit", [{}, pytest.param({"max_steps": 10}, marks=pytest.mark.slow)], ids=["epochs", "steps"]
)
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_no_validation_is_lost_or_repeated(tmp_path, hook, limit):
    job = Job(tmp_path, module=create_plateau_model_class(), options={"val_check_interval": 2, **limit})
    job.assert_resumes(hook, [1, 2] if hook == "on_train_epoch_end" else [1, 2, 3, 4])


@pytest.mark.parametrize("hook", ["on_train_start", "on_validation_start", "on_validation_batch_end"])
def test_other_hooks(tmp_path, hook):
    job = Job(tmp_path, module=ValidatingModel, options={"val_check_interval": 3, "check_val_every_n_epoch": None})
    uninterrupted = job.fit(save_in=hook)
    for path, completed_event_counts in list(uninterrupted[0].saved_after.items())[:5]:
        [result] = job.fit(path)
        assert [event[:2] for event in result.events] == [
            event[:2] for event in uninterrupted[0].events[completed_event_counts:]
        ]
        assert hook == "on_train_start" or result.state == uninterrupted[0].state


def test_a_scheduler_that_monitors_each_step(tmp_path):
    Job(tmp_path, module=create_plateau_model_class("step", "loss_step")).assert_resumes(numbers=[2, 4])


def test_a_scheduler_that_monitors_the_mean_of_an_epoch(tmp_path):
    job = Job(tmp_path, module=create_plateau_model_class(monitor="loss_epoch"))
    job.assert_resumes(numbers=[2, 4])
    checkpoint_callback = lambda: [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
    uninterrupted = job.fit(callbacks=checkpoint_callback())
    assert_resumes_exactly(job.fit(tmp_path / "epoch=1.ckpt"), uninterrupted, [10])


@pytest.mark.parametrize(
    "policy", [None, InvalidLossPolicy(bad_samples="drop", catch=(OSError,))], ids=["plain", "loader_copy"]
)
@pytest.mark.slow
@pytest.mark.parametrize("sanity", [0, 2])
def test_persistent_workers_of_the_validation(tmp_path, sanity, policy):
    class Persistent(ValidatingModel):
        def val_dataloader(self):
            return [DataLoader(ROWS[:4], 2, num_workers=1, persistent_workers=True) for _ in range(2)]

    options = {"num_sanity_val_steps": sanity, "invalid_loss_strategy": policy}
    Job(tmp_path, module=Persistent, options=options).assert_resumes(numbers=[2, 6])


@pytest.mark.parametrize("saved_by", ["callback", "user"])
@pytest.mark.parametrize("limit", [{}, {"max_steps": 12}], ids=["epochs", "steps"])
def test_epoch_interrupted_by_max_steps_continues(tmp_path, saved_by, limit):
    job = Job(tmp_path, module=ValidatingModel, options=limit)

    def save(trainer):
        torch.rand(1)
        trainer.save_checkpoint(tmp_path / "user.ckpt")

    [first] = job.fit(max_steps=6, callbacks=[ModelCheckpoint(tmp_path, "callback")], after=save)
    assert_resumes_exactly(job.fit(tmp_path / f"{saved_by}.ckpt"), job.fit(), [len(first.events)])


def test_a_save_after_fit_keeps_the_position_of_a_stateful_loader(tmp_path):
    cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    job = Job(tmp_path, lambda _: create_shuffled_loader(cls=cls))
    job.fit(max_steps=6, after=lambda trainer: trainer.save_checkpoint(tmp_path / "end.ckpt"))
    assert_resumes_exactly(job.fit(tmp_path / "end.ckpt"), job.fit(), [6])


@pytest.mark.parametrize("module", [StochasticModel, ValidatingModel])
def test_epoch_interrupted_by_should_stop_continues(tmp_path, module):
    job = Job(tmp_path, module=module)
    stop = HookCallback("on_train_batch_end", lambda t, n: setattr(t, "should_stop", n == 2))
    job.fit(callbacks=[stop, ModelCheckpoint(tmp_path, "stopped")])
    [result] = job.fit(tmp_path / "stopped.ckpt")
    [uninterrupted] = job.fit()
    assert result.events[:2] == uninterrupted.events[2:4]
    assert (
        (result.state == uninterrupted.state)
        if module is StochasticModel
        else ("added a validation" in result.inexact_resume_warnings[0])
    )


def test_a_schedule_of_accumulation(tmp_path):
    job = Job(tmp_path, callbacks=lambda: [GradientAccumulationScheduler({1: 2})])
    job.assert_resumes(numbers=[2, 6, 8])


def test_the_saved_step_is_not_saved_again_in_the_next_window(tmp_path):
    checkpoint_callback = lambda: [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)]
    job = Job(tmp_path, options={"accumulate_grad_batches": 2, "max_epochs": 1}, callbacks=checkpoint_callback)
    job.fit()
    job.fit(tmp_path / "step=1.ckpt")
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["step=1", "step=2", "step=2-v1"]


def test_pending_hooks_warn(tmp_path):
    class EpochEndModel(StochasticModel):
        def on_train_batch_end(self, *_):
            pass

        def on_train_epoch_end(self):
            self.events.append(("end", self.events[-1][1]))

    job = Job(tmp_path, module=EpochEndModel)
    [uninterrupted] = job.fit(save_in="on_train_batch_end")
    [result] = job.fit(tmp_path / "_4.ckpt")
    assert result.events == uninterrupted.events[5:]
    [warning_message] = [text for text in result.warnings if "between hooks" in text]
    assert "`on_train_batch_end` of `EpochEndModel` had not finished" in warning_message
    assert "`on_train_epoch_end` of `EpochEndModel` is not called for epoch 0" in warning_message


@pytest.mark.parametrize(
    ("hook", "window_size", "expected_message"),
    [("on_train_batch_end", 2, "between two optimizer steps"), ("on_after_backward", 1, "in the middle of a batch")],
)
def test_save_with_accumulated_gradients_warns(tmp_path, hook, window_size, expected_message):
    job = Job(tmp_path, options={"accumulate_grad_batches": window_size})
    [uninterrupted] = job.fit(save_in=hook)
    [result] = job.fit(tmp_path / "_7.ckpt")
    [warning_message] = result.inexact_resume_warnings
    assert expected_message in warning_message
    assert result.events[0] == uninterrupted.events[7 if window_size > 1 else 6]


@pytest.mark.parametrize("broadcast", [False, True])
def test_rank_local_buffers_warn(tmp_path, broadcast):
    class BufferModel(StochasticModel):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, rows):
            self.total += rows.mean()
            return super().forward(rows) + self.total

    job = Job(tmp_path, module=BufferModel, world_size=2, options={"ddp": {"broadcast_buffers": broadcast}})
    uninterrupted = job.fit(save_in="on_train_batch_end")
    resumed = job.fit(tmp_path / "_3.ckpt")
    if broadcast:
        assert_resumes_exactly(resumed, uninterrupted, [3, 3])
    else:
        assert "the buffers differed" in resumed[0].inexact_resume_warnings[0]


def test_changed_world_size_warns(tmp_path):
    Job(tmp_path, world_size=2).fit(save_in="on_train_epoch_end")
    [result] = Job(tmp_path).fit(tmp_path / "_1.ckpt")
    [warning_message] = result.inexact_resume_warnings
    assert "another number of ranks (2)" in warning_message
    assert len(result.events) == 8


@pytest.mark.parametrize(
    "change", [dict.clear, lambda state: state.update(version=2, world_size=None)], ids=["none", "newer"]
)
def test_unreadable_resume_state_warns(tmp_path, change):
    job = Job(tmp_path)
    path = tmp_path / "_6.ckpt"
    job.fit(save_in="on_train_batch_end")
    checkpoint = torch.load(path, weights_only=True)
    change(checkpoint["loops"]["resume"])
    checkpoint["loops"] = {key: value for key, value in checkpoint["loops"].items() if value}
    torch.save(checkpoint, path)
    [result] = job.fit(path)
    [warning_message] = result.inexact_resume_warnings
    assert "holds no random state" in warning_message
    assert result.state["steps"][0] == 12


def test_a_checkpoint_of_weights_has_no_state(tmp_path):
    Job(tmp_path).fit(after=lambda trainer: trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True))
    assert "resume" not in torch.load(tmp_path / "weights.ckpt", weights_only=True)["loops"]


def test_saving_changes_nothing(tmp_path):
    job = Job(tmp_path, lambda _: create_shuffled_loader(dataset=RowDataset(noise=True)), ValidatingModel, world_size=2)
    assert_resumes_exactly(job.fit(save_in="on_train_batch_end"), job.fit(), [0, 0])


def test_tuner_leaves_no_resume_position(tmp_path):
    def tune_and_save(trainer):
        trainer.lightning_module.lr = 0.1
        trainer.fit_loop.max_epochs = 5
        Tuner(trainer).lr_find(trainer.lightning_module, num_training=3)
        trainer.save_checkpoint(tmp_path / "tuned.ckpt")

    job = Job(tmp_path)
    job.fit(max_epochs=1, after=tune_and_save, max_time=timedelta(hours=1))
    assert [event[1] for event in job.fit(tmp_path / "tuned.ckpt")[0].events] == [1] * 4 + [2] * 4


@pytest.mark.parametrize("sync_dist", [True, False])
def test_scheduler_that_monitors_rank_local_value_warns(tmp_path, sync_dist):
    class LoggingModel(create_plateau_model_class()):
        def validation_step(self, batch):
            self.log("error", (batch @ self.weight).abs().mean(), sync_dist=sync_dist)

    job = Job(tmp_path, module=LoggingModel, world_size=2)
    if sync_dist:
        job.assert_resumes(numbers=[3])
    else:
        job.fit(save_in="on_train_batch_end")
        assert "sync_dist=True" in job.fit(tmp_path / "_3.ckpt")[0].inexact_resume_warnings[0]


def test_a_state_without_its_optional_keys_resumes_exactly(tmp_path):
    job = Job(tmp_path, world_size=2)
    path = tmp_path / "_3.ckpt"
    uninterrupted = job.fit(save_in="on_train_batch_end")
    checkpoint = torch.load(path, weights_only=True)
    for state in checkpoint["loops"]["resume"]["ranks"]:
        del state["frozen"], state["plateaus"]
    torch.save(checkpoint, path)
    assert_resumes_exactly(job.fit(path), uninterrupted, [3, 3])


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("quantity", ["loss", "gradient"])
def test_resume_within_consecutive_spikes(tmp_path, quantity, world_size):
    class Spiking(StochasticModel):
        def training_step(self, batch, batch_idx):
            self.events.append(batch_idx)
            scale = 1000 if batch_idx >= 40 and self.global_rank == world_size - 1 else 1
            loss = (1 + 1e-3 * self.weight.sum()) * (1 + 0.01 * (batch_idx % 5))
            return loss * scale if quantity == "loss" else loss + (scale - 1) * (loss - loss.detach())

    options = {"invalid_loss_strategy": InvalidLossPolicy("never_skip", spike_sigma=6), "max_epochs": 1}
    job = Job(tmp_path, lambda _: DataLoader(range(52 * world_size)), Spiking, world_size, options)
    checkpoint_callback = HookCallback(
        "on_train_batch_end", lambda trainer, n: n == 44 and trainer.save_checkpoint(tmp_path / "44.ckpt")
    )
    expected = job.fit(callbacks=[checkpoint_callback])
    assert any("as a new level" in warning for warning in expected[0].warnings)
    assert_resumes_exactly(job.fit(tmp_path / "44.ckpt"), expected, [44] * world_size)
