"""Logged values reach the progress bar and the loggers without draining the simulated accelerator's queue."""

import math
import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.trainer.connectors.logger_connector.host_transfer import _create_scalar
from tests_fork.simulated import DEVICE, device_log
from tests_fork.simulated.ranks import run_on_device
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel
from tests_pytorch.helpers.ranks import ListLogger, run_on_ranks

BATCH_COUNT = 8


class LatestValue(Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("value", torch.tensor(0.0), dist_reduce_fx="max")

    def update(self, value):
        self.value = value

    def compute(self):
        return self.value.clone()


class LoggingModel(FaultyModel):
    """Logs each kind of value, and records the blocking operations of each batch in `observations`."""

    def __init__(self, schedule):
        super().__init__(schedule)
        self.latest = LatestValue()

    def train_dataloader(self):
        return DataLoader([batch.to(self.device) for batch in super().train_dataloader()], batch_size=None)

    def val_dataloader(self):
        return self.train_dataloader()

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch, batch_idx)
        self.log("loss", loss, prog_bar=True, on_epoch=True, batch_size=1)
        self.log("synced", loss, prog_bar=True, sync_dist=True)
        self.log("number", 0.1 * batch_idx, prog_bar=True)
        self.log("filtered", loss, prog_bar=True, filter_infinite=True)
        self.log("not_in_bar", loss)
        batch_value = self.latest(loss.detach())
        self.log("metric", self.latest, prog_bar=True)
        if batch_idx == 1:
            batch_value *= 100
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", batch.sum(), prog_bar=True, on_step=True, batch_size=1)

    def on_train_batch_end(self, *_):
        self.observations.append(list(device_log.host_syncs))
        device_log.host_syncs.clear()

    on_validation_batch_end = on_train_batch_end


def fit_with_progress_bar(schedule, bar_class=TQDMProgressBar):
    """Returns the blocking operations of each batch, each set of values that the bar got, and the logger's rows."""
    displayed = []

    class RecordingBar(bar_class):
        def get_metrics(self, trainer, module):
            displayed.append(dict(trainer.progress_bar_metrics))
            return super().get_metrics(trainer, module)

    model = LoggingModel(schedule)
    logger = ListLogger()
    options = {"callbacks": [RecordingBar()], "enable_progress_bar": True, "num_sanity_val_steps": 0}
    trainer = schedule.create_trainer(logger=logger, **options)
    trainer.fit(model)
    return model.observations, [*displayed, trainer.progress_bar_metrics], logger.rows


@pytest.mark.parametrize(("world_size", "strategy", "limit"), [(1, "off", 0), (1, None, 1), (2, "never_skip", 1)])
def test_logging_adds_no_blocking_operation(world_size, strategy, limit):
    schedule = FaultSchedule(strategy, {}, world_size, batch_count=BATCH_COUNT, window_size=2, dtype=torch.float32)
    for waits_by_batch, _, _ in run_on_device(world_size, lambda: fit_with_progress_bar(schedule)):
        assert len(waits_by_batch[4] + waits_by_batch[5]) == limit, waits_by_batch[4:6]
        assert waits_by_batch[BATCH_COUNT + 4] == []  # a validation batch


@pytest.mark.parametrize("bar_class", [TQDMProgressBar, RichProgressBar])
@pytest.mark.parametrize(("world_size", "strategy"), [(1, "off"), (1, None), (2, "never_skip")])
def test_bar_and_logger_get_the_same_values_as_on_the_cpu(world_size, strategy, bar_class):
    schedule = FaultSchedule(strategy, {(0, 5): "nan_input"}, world_size, batch_count=BATCH_COUNT, dtype=torch.float32)
    _, expected_displayed, expected_rows = run_on_ranks(world_size, lambda: fit_with_progress_bar(schedule, bar_class))[
        0
    ]
    _, displayed, rows = run_on_device(world_size, lambda: fit_with_progress_bar(schedule, bar_class))[0]
    assert len(displayed) == len(expected_displayed) > BATCH_COUNT
    for actual, expected in zip(displayed + rows, expected_displayed + expected_rows, strict=True):
        assert actual == pytest.approx(expected, rel=1e-5, nan_ok=True)


def test_pending_progress_bar_values_are_pickled_as_numbers():
    class PicklingModel(LoggingModel):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                self.restored = pickle.loads(pickle.dumps(self.trainer._logger_connector._progress_bar_metrics))

    def fit_and_get_restored_values():
        schedule = FaultSchedule(None, {}, 1, batch_count=4, dtype=torch.float32)
        model = PicklingModel(schedule)
        schedule.create_trainer(limit_val_batches=0).fit(model)
        return model.restored

    assert run_on_device(1, fit_and_get_restored_values)[0]["number"] == pytest.approx(0.2)


def test_number_is_rounded_on_the_device_as_on_the_host():
    numbers = [0.1, 3, True, 1e40, -1e40, 10**20, math.inf]

    def create_scalars():
        scalars = [_create_scalar(number, torch.device(DEVICE), torch.float32) for number in numbers]
        return list(device_log.host_syncs), [scalar.item() for scalar in scalars]

    expected = [torch.tensor(number, dtype=torch.float32).item() for number in numbers]
    assert run_on_device(1, create_scalars) == [([], expected)]
