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
"""The hooks, checks and logged values at the end of an epoch or a run are those of an uninterrupted run."""

import csv

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from tests_pytorch.helpers.ranks import ListLogger, create_test_trainer, run_on_ranks
from tests_pytorch.helpers.resuming import HookCallback

pytestmark = pytest.mark.usefixtures("use_temporary_directory")


@pytest.fixture
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class LoggingModule(LightningModule):
    """Has four batches per epoch. All values that it logs rise with the step."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(1, 2)
        self.mean = MeanMetric()
        self.validation_count = 0

    def train_dataloader(self):
        return DataLoader(torch.arange(8.0)[:, None], 2)

    def val_dataloader(self):
        return DataLoader(range(2))

    def forward(self, batch):
        return self.layer(batch)

    def training_step(self, batch):
        value = float(self.global_step + self.global_rank)
        self.mean.update(value)
        self.log("rising", value, on_step=True, on_epoch=True, sync_dist=True)
        self.log("negative", -value, on_step=False, on_epoch=True, reduce_fx=max)
        self.log("metric", self.mean, on_step=False, on_epoch=True)
        return self(batch).sin().mean()

    def validation_step(self, batch, batch_idx):
        self.validation_count += batch_idx
        self.log("val", float(self.global_step))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(ckpt_path=None, callbacks=(), module=None, world_size=1, **options):
    has_checkpoints = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {"max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": has_checkpoints, **options}
    trainer = create_test_trainer(world_size, callbacks=list(callbacks), **options)
    trainer.fit(module or LoggingModule(), ckpt_path=ckpt_path, weights_only=False)
    return trainer


def save_in(hook_name, call_number):
    """Returns a callback that writes `saved.ckpt` in that call of the hook."""
    return HookCallback(
        hook_name, lambda trainer, number: number == call_number and trainer.save_checkpoint("saved.ckpt")
    )


def get_weights(trainer):
    return {name: value.tolist() for name, value in trainer.lightning_module.state_dict().items()}


SAVE_POINTS = [
    ("on_train_batch_end", 6),
    ("on_train_batch_end", 8),
    ("on_validation_batch_end", 3),
    ("on_validation_end", 2),
    ("on_train_epoch_end", 2),
]


@pytest.mark.parametrize(("hook_name", "call_number"), SAVE_POINTS)
@pytest.mark.parametrize(("monitor", "at_epoch_end"), [("val", True), ("val", False), ("rising_epoch", True)])
def test_each_check_is_made_exactly_once(hook_name, call_number, monitor, at_epoch_end):
    def get_checks(ckpt_path=None, *extra_callbacks):
        stopping = EarlyStopping(monitor, patience=9, check_on_train_epoch_end=at_epoch_end)
        saver = ModelCheckpoint("best", monitor=monitor, save_top_k=-1, save_on_train_epoch_end=at_epoch_end)
        fit(ckpt_path, [*extra_callbacks, stopping, saver])
        return stopping.wait_count, sorted(map(float, saver.best_k_models.values()))

    expected = get_checks(None, save_in(hook_name, call_number))
    assert get_checks("saved.ckpt") == expected


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 8}, {"max_epochs": 3}])
@pytest.mark.parametrize("trigger", [{}, {"every_n_train_steps": 8}], ids=["epoch", "step"])
def test_later_model_checkpoint_makes_its_check(limit, trigger):
    def get_checks(ckpt_path=None):
        stopping = EarlyStopping("val", patience=9)
        periodic = ModelCheckpoint(".", "{step}", save_top_k=-1, **trigger)
        best = ModelCheckpoint("best", monitor="val", save_top_k=-1)
        fit(ckpt_path, [stopping, periodic, best], **limit)
        return stopping.wait_count, sorted(map(float, best.best_k_models.values()))

    expected = get_checks()
    assert get_checks("step=8.ckpt") == expected


def test_checkpoint_without_resume_state_skips_check_of_missing_value():
    fit(None, [save_in("on_train_batch_end", 2)], val_check_interval=2)
    checkpoint = torch.load("saved.ckpt", weights_only=True)
    del checkpoint["loops"]["resume"]
    torch.save(checkpoint, "saved.ckpt")
    stopping = EarlyStopping("rising_step", patience=9)
    fit("saved.ckpt", [stopping], val_check_interval=2)
    assert stopping.wait_count == 4


@pytest.mark.parametrize(
    ("world_size", "hook_name", "call_number"),
    [(1, *save_point) for save_point in SAVE_POINTS[:4]] + [(2, *save_point) for save_point in SAVE_POINTS[:2]],
)
def test_epoch_values_cover_all_batches(world_size, hook_name, call_number):
    def get_epoch_values(ckpt_path=None, *callbacks):
        logger = ListLogger()
        fit(ckpt_path, callbacks, world_size=world_size, logger=logger)
        return {name: list(logger.get_column(name).values())[-2:] for name in ("rising_epoch", "negative", "metric")}

    def compare_runs():
        return get_epoch_values(None, save_in(hook_name, call_number)), get_epoch_values("saved.ckpt")

    expected, actual = run_on_ranks(world_size, compare_runs)[0]
    assert actual == expected
    assert actual["negative"] == [-4, -8]


def test_resumed_run_can_log_with_other_arguments():
    class ChangedModule(LoggingModule):
        def training_step(self, batch):
            self.log("rising", float(self.global_step), on_step=False, on_epoch=True, reduce_fx="sum")
            return self(batch).mean()

    fit(None, [save_in("on_train_batch_end", 2)])
    assert fit("saved.ckpt", module=ChangedModule(), max_epochs=1).callback_metrics["rising"] == 2 + 3


def test_large_metric_state_is_not_saved():
    class CollectingModule(LoggingModule):
        def __init__(self):
            super().__init__()
            self.values = CatMetric()

        def training_step(self, batch):
            self.values.update(torch.zeros(2**18))
            self.log("values", self.values, on_step=False, on_epoch=True, logger=False)
            return self(batch).mean()

    fit(None, [save_in("on_train_batch_end", 2)], CollectingModule(), max_epochs=1)
    with pytest.warns(UserWarning, match="logged as 'values' has more than 1 MiB"):
        fit("saved.ckpt", module=CollectingModule(), max_epochs=1)


class ReducingModule(LoggingModule):
    def __init__(self):
        super().__init__()
        self.hook_calls = []

    def on_train_epoch_start(self):
        self.hook_calls.append(("start", self.current_epoch))
        self.losses = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"])

    def on_train_epoch_end(self):
        self.hook_calls.append(("end", self.current_epoch))
        self.log("reduced", torch.stack(self.losses).mean())


def test_epoch_that_max_steps_has_closed_starts_again():
    fit(module=ReducingModule(), max_steps=6).save_checkpoint("saved.ckpt")
    trainer = fit("saved.ckpt", module=ReducingModule(), max_epochs=2)
    assert trainer.lightning_module.hook_calls == [("start", 1), ("end", 1)]
    assert trainer.callback_metrics["rising_epoch"] == 5.5
    assert get_weights(trainer) == get_weights(fit(max_epochs=2))


def test_hook_that_needs_lost_outputs_does_not_prevent_resume():
    expected = fit(None, [save_in("on_validation_batch_end", 3)], ReducingModule())
    with pytest.warns(UserWarning, match="`on_train_epoch_end` of `ReducingModule` has raised `AttributeError"):
        trainer = fit("saved.ckpt", [EarlyStopping("reduced", patience=9)], ReducingModule())
    assert get_weights(trainer) == get_weights(expected)


def test_interrupted_validation_at_max_steps_is_repeated():
    fit(None, [save_in("on_validation_batch_start", 1)], max_steps=2, val_check_interval=2)
    trainer = fit("saved.ckpt", max_steps=2, val_check_interval=2)
    assert (trainer.global_step, trainer.lightning_module.validation_count) == (2, 1)


@pytest.mark.parametrize("val_check_interval", [1.0, 2])
def test_early_stopped_run_stays_ended_only_under_last(val_check_interval):
    def get_final_step(ckpt_path, **options):
        callbacks = [EarlyStopping("val", patience=1), ModelCheckpoint(".", save_last=True)]
        return fit(ckpt_path, callbacks, max_epochs=5, val_check_interval=val_check_interval, **options).global_step

    stopped_step = get_final_step(None)
    assert stopped_step == (8 if val_check_interval == 1.0 else 4)
    assert get_final_step("last") == stopped_step
    assert get_final_step("last", min_epochs=3) == 12
    assert get_final_step("last.ckpt") > 12


class NormModule(LoggingModule):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)

    def forward(self, batch):
        return self.norm(self.layer(batch))


@pytest.mark.parametrize(
    ("create_callback", "module_class", "hook_name", "call_number"),
    [
        (lambda: EMAWeightAveraging(decay=0.8), LoggingModule, "on_train_epoch_end", 3),
        (lambda: EMAWeightAveraging(decay=0.8), LoggingModule, "on_train_end", 1),
        (lambda: StochasticWeightAveraging(0.01, 2), LoggingModule, "on_train_epoch_end", 3),
        (lambda: StochasticWeightAveraging(0.01, 2), NormModule, "on_train_epoch_end", 4),
        (lambda: StochasticWeightAveraging(0.01, 2), NormModule, "on_train_batch_end", 14),
    ],
)
def test_average_is_applied_at_end_of_resumed_run(create_callback, module_class, hook_name, call_number):
    expected = fit(None, [create_callback(), save_in(hook_name, call_number)], module_class())
    assert get_weights(fit("saved.ckpt", [create_callback()], module_class())) == get_weights(expected)


def test_checkpoint_after_training_keeps_unaveraged_weights():
    trainer = fit(None, [EMAWeightAveraging(decay=0.8)], max_epochs=2)
    averaged_weights = get_weights(trainer)
    trainer.save_checkpoint("saved.ckpt")
    trainer.predict(dataloaders=DataLoader(torch.ones(1, 1)), ckpt_path="saved.ckpt")
    assert get_weights(trainer) == averaged_weights
    expected = fit(None, [EMAWeightAveraging(decay=0.8)])
    assert get_weights(fit("saved.ckpt", [EMAWeightAveraging(decay=0.8)])) == get_weights(expected)


def test_csv_logger_keeps_rows_only_in_resumed_run(recwarn):
    def get_logged_steps(ckpt_path, max_epochs):
        logger = CSVLogger(".", version=0)
        logger.log_hyperparams({"max_epochs": max_epochs})  # creates the writer before `fit`
        fit(ckpt_path, [ModelCheckpoint("run", save_last=True)], logger=logger, max_epochs=max_epochs)
        with open(logger.experiment.metrics_file_path, newline="") as file:
            return [float(row["rising_step"]) for row in csv.DictReader(file) if row["rising_step"]]

    assert get_logged_steps(None, 1) == list(range(4))
    assert get_logged_steps("last", 2) == list(range(8))
    assert not [warning for warning in recwarn if "will be deleted" in str(warning.message)]
    with pytest.warns(UserWarning, match="will be deleted"):
        assert get_logged_steps(None, 1) == list(range(4))
