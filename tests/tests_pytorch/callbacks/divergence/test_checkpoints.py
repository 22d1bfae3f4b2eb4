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
"""A diverged run keeps a healthy checkpoint, for every caller of `save_checkpoint` and every way to end."""

import math
import os
import signal
from copy import deepcopy
from datetime import timedelta

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import (
    Callback,
    DivergenceRollback,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.plugins import TorchCheckpointIO
from tests_pytorch.helpers.divergence import Classifier, create_samples, fit_classifier, get_rollback_count
from tests_pytorch.helpers.faults import flatten_parameters
from tests_pytorch.helpers.ranks import assert_all_raise, collect_rank_results, run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:The run has diverged", "ignore:Invalid loss in")


def create_callback(**options):
    return DivergenceRollback(every_n_steps=40, **options)


def compute_checkpoint_loss(path):
    module = Classifier()
    module.load_state_dict(torch.load(path, map_location="cpu")["state_dict"])
    return module.compute_test_loss()


def compute_checkpoint_losses(directory):
    return {path.name: compute_checkpoint_loss(path) for path in directory.glob("*.ckpt")}


def assert_checkpoints_healthy(directory):
    losses = compute_checkpoint_losses(directory)
    assert losses
    assert all(loss < 0.5 for loss in losses.values()), losses


class SaveEveryBatch(Callback):
    """Saves only the weights, under one name, after every batch."""

    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(self.path, weights_only=True)


class ValidatingClassifier(Classifier):
    def val_dataloader(self):
        return DataLoader([create_samples(64, 500)], batch_size=None)

    def validation_step(self, batch):
        self.log("val", self.loss(batch))


@pytest.mark.parametrize(
    ("spike_step", "spike_value"), [(130, 20.0), (139, 1.0)], ids=["in mid-epoch", "in the last update"]
)
def test_early_stopping_saves_healthy_weights(tmp_path, spike_step, spike_value):
    callbacks = EarlyStopping("val", patience=1), ModelCheckpoint(tmp_path), create_callback()
    module = fit_classifier(
        ValidatingClassifier, 20, *callbacks, attributes={"spike_steps": (spike_step,), "spike_value": spike_value}
    )
    assert (module.global_step, get_rollback_count(module)) == (140, 1)
    assert module.trainer.callback_metrics["val"] < 0.5
    assert_checkpoints_healthy(tmp_path)


def test_an_early_divergence_does_not_replace_a_file_by_untrained_weights(tmp_path):
    module = fit_classifier(
        Classifier, 6, ModelCheckpoint(tmp_path), DivergenceRollback(), attributes={"spike_steps": (110,)}
    )
    assert get_rollback_count(module) == 1
    assert_checkpoints_healthy(tmp_path)


def test_the_model_is_checked_when_the_run_stops_without_a_save():
    class EarlyStopClassifier(Classifier):
        spike_steps = (130,)

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.total_batch_index == 133

    assert fit_classifier(EarlyStopClassifier, 20, create_callback()).compute_test_loss() < 0.5


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("saver", ["steps", "time", "an earlier callback"])
def test_no_checkpoint_has_damaged_weights(tmp_path, world_size, saver):
    """The spike outlasts `max_rollbacks` saves, and two of three saves by time come in mid-window."""

    class MaxWeightClassifier(Classifier):
        spike_steps = range(130, 142)

        def on_save_checkpoint(self, checkpoint):
            self.max_weight = max(getattr(self, "max_weight", 0), float(flatten_parameters(self).abs().max()))

    def job():
        callback = {
            "steps": ModelCheckpoint(tmp_path, every_n_train_steps=1),
            "time": ModelCheckpoint(tmp_path, train_time_interval=timedelta(0)),
            "an earlier callback": SaveEveryBatch(tmp_path / "own.ckpt"),
        }[saver]
        module = fit_classifier(
            MaxWeightClassifier,
            8,
            callback,
            rollback_callback := DivergenceRollback(20),
            world_size=world_size,
            accumulate_grad_batches=2,
        )
        return module.max_weight, rollback_callback.lr_scale, flatten_parameters(module)

    results = run_on_ranks(world_size, job)
    for max_weight, lr_scale, weights in results:
        assert (max_weight < 5, lr_scale) == (True, 1)
        assert torch.equal(weights, results[0][2])
    assert max(compute_checkpoint_losses(tmp_path).values()) < 0.6


def test_an_earlier_callback_saves_before_the_first_high_loss_is_known(tmp_path):
    def save(trainer, *_):
        if trainer.global_step == 132:
            trainer.save_checkpoint(tmp_path / "own.ckpt")

    module = fit_classifier(
        Classifier,
        7,
        LambdaCallback(on_train_batch_end=save),
        create_callback(),
        attributes={"spike_steps": (130, 131)},
    )
    assert get_rollback_count(module) == 1
    assert_checkpoints_healthy(tmp_path)


def test_rollback_inside_an_accumulation_window_undoes_that_window(tmp_path):
    class SavesInMidWindow(Classifier):
        spike_steps = (129,)

        def on_train_batch_end(self, *_):
            if self.total_batch_index == 79:
                self.snapshot_weights = flatten_parameters(self)
            if self.total_batch_index == 130:
                self.trainer.save_checkpoint(tmp_path / "own.ckpt")

    with pytest.warns(UserWarning, match="undoes 25 optimizer steps and the current accumulation window"):
        module = fit_classifier(SavesInMidWindow, 7, DivergenceRollback(20), accumulate_grad_batches=2, max_steps=66)
    assert torch.equal(flatten_parameters(module), module.snapshot_weights)
    assert_checkpoints_healthy(tmp_path)


def test_divergence_detected_after_a_save_saves_the_snapshot(tmp_path):
    """The last update before the save has a normal norm, so only the next loss reveals the damage."""

    class NegatedWeightClassifier(Classifier):
        def on_train_batch_end(self, *_):
            if self.total_batch_index == 130:
                self.net[2].weight.data.neg_()
                self.trainer.save_checkpoint(tmp_path / "own.ckpt")

    with pytest.warns(UserWarning, match="at step 132.*The latest checkpoint may be damaged.*healthy-step=80.ckpt"):
        fit_classifier(NegatedWeightClassifier, 8, create_callback(), default_root_dir=tmp_path)
    assert compute_checkpoint_loss(tmp_path / "healthy-step=80.ckpt") < 0.5


@pytest.mark.parametrize("world_size", [1, 2])
def test_sigterm_saves_healthy_weights(tmp_path, world_size):
    class Preempted(Classifier):
        spike_steps = (130,)

        def on_train_batch_start(self, batch, batch_idx):
            super().on_train_batch_start(batch, batch_idx)
            if self.total_batch_index == 133 and self.global_rank == world_size - 1:
                os.kill(os.getpid(), signal.SIGTERM)

    results = collect_rank_results(
        world_size,
        lambda: fit_classifier(Preempted, 8, OnExceptionCheckpoint(tmp_path), create_callback(), world_size=world_size),
    )
    assert [result.name for result in results] == ["SIGTERMException"] * world_size
    assert_checkpoints_healthy(tmp_path)


@pytest.mark.parametrize("spike_steps", [(), (130,)])
@pytest.mark.parametrize("cause", ["an exception", "a save inside a batch"])
def test_unchecked_save_backs_up_the_previous_checkpoint(tmp_path, cause, spike_steps):
    path = tmp_path / "on_exception.ckpt"

    class Interrupted(Classifier):
        def on_train_epoch_end(self):
            if self.current_epoch == 5:
                self.trainer.save_checkpoint(path)

        def on_train_batch_end(self, *_):
            if cause == "an exception" and self.total_batch_index == 133:
                raise ValueError("the user's own")

        def on_before_backward(self, loss):
            if self.total_batch_index == 134:
                self.trainer.save_checkpoint(path)
                raise ValueError("the user's own")

    savers = [OnExceptionCheckpoint(tmp_path)] if cause == "an exception" else []
    job = lambda: fit_classifier(Interrupted, 8, *savers, create_callback(), attributes={"spike_steps": spike_steps})
    assert_all_raise(1, job, "ValueError", "the user's own")
    assert torch.load(path, map_location="cpu")["global_step"] == 134
    assert [name for name, loss in compute_checkpoint_losses(tmp_path).items() if loss < 0.5] == [
        "earlier-on_exception.ckpt" if spike_steps else "on_exception.ckpt"
    ]


def test_failed_comparison_saves_the_snapshot(tmp_path):
    class HookDependentClassifier(Classifier):
        spike_steps = (130,)

        def on_train_batch_start(self, batch, batch_idx):
            super().on_train_batch_start(batch, batch_idx)
            self.pending = batch

        def training_step(self, batch, batch_idx):
            return self.loss(vars(self).pop("pending"))

    with pytest.warns(UserWarning, match="inconclusive.*KeyError.*saved as .*healthy-step=80.ckpt"):
        module = fit_classifier(HookDependentClassifier, 8, ModelCheckpoint(tmp_path), create_callback())
    assert torch.equal(flatten_parameters(module), flatten_parameters(fit_classifier(HookDependentClassifier, 8)))
    assert compute_checkpoint_loss(tmp_path / "healthy-step=80.ckpt") < 0.5


def test_damaged_teacher_saves_the_snapshot(tmp_path):
    class DistillationClassifier(Classifier):
        spike_steps = (125,)

        def __init__(self):
            super().__init__()
            self.teacher = deepcopy(self.net).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + 10 * torch.nn.functional.cross_entropy(self.teacher(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            self.teacher.load_state_dict(self.net.state_dict())

    with pytest.warns(UserWarning, match="inconclusive.*no optimizer trains.*healthy-step=80.ckpt"):
        module = fit_classifier(DistillationClassifier, 7, ModelCheckpoint(tmp_path), create_callback())
    assert get_rollback_count(module) == 0
    module.load_state_dict(torch.load(tmp_path / "healthy-step=80.ckpt", map_location="cpu")["state_dict"])
    assert module.compute_test_loss() < 0.5


@pytest.mark.parametrize("strategy", [None, "off"])
def test_nan_in_manual_optimization(tmp_path, strategy):
    class NaNWeightClassifier(Classifier):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            if self.total_batch_index == 130:
                self.net[0].bias.data.fill_(math.nan)

    assert (
        fit_classifier(
            NaNWeightClassifier, 7, ModelCheckpoint(tmp_path), create_callback(), invalid_loss_strategy=strategy
        ).compute_test_loss()
        < 0.5
    )
    assert_checkpoints_healthy(tmp_path)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_snapshot_that_cannot_be_written_does_not_hide_the_divergence(world_size):
    class FullDisk(TorchCheckpointIO):
        def save_checkpoint(self, *_, **__):
            raise OSError("No space left on device")

    options = {"world_size": world_size, "attributes": {"spike_steps": (50,)}, "plugins": FullDisk()}
    job = lambda: fit_classifier(Classifier, 3, create_callback(max_rollbacks=0), **options)
    assert_all_raise(
        world_size, job, "InvalidLossError", "has diverged at step 60", "could not be saved", "No space left"
    )
