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
"""Where the loops stop after a signal, and how the resumed run continues."""

import logging
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loops import preemption
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks
from tests_pytorch.helpers.resuming import (
    ROWS,
    HookCallback,
    Job,
    RowDataset,
    StochasticModel,
    ValidatingModel,
    assert_resumes_exactly,
    create_shuffled_loader,
    create_sigterm_callback,
)

VALIDATION_BATCH_COUNT = 30


def create_loader(_):
    return create_shuffled_loader(dataset=RowDataset(36))


def get_event_names(result):
    return [event[0] for event in result.events]


class LongValidation(StochasticModel):
    """Draws no random numbers in `validation_step`, and records every validation batch."""

    batch_seconds = 0.0

    def val_dataloader(self):
        return DataLoader(ROWS[: VALIDATION_BATCH_COUNT * self.trainer.world_size])

    def validation_step(self, batch):
        time.sleep(self.batch_seconds)
        if not self.trainer.sanity_checking:
            self.events.append(("validation batch",))
        self.log("error", self(batch).abs().mean())


def count_validation_batches(result):
    return get_event_names(result).count("validation batch")


def assert_same_final_state(job, path):
    resumed = job.fit(path)
    assert [result.state for result in resumed] == [result.state for result in job.fit()]
    return resumed


def test_validation_stops_when_the_module_has_an_epoch_end_hook(tmp_path):
    class EpochEndHook(LongValidation):
        def on_train_epoch_end(self):
            self.events.append(("epoch end",))

    job = Job(tmp_path, module=EpochEndHook, options={"max_epochs": 2})
    [stopped], path = job.stop(create_sigterm_callback("on_validation_batch_start", 1))
    assert count_validation_batches(stopped) == 1
    [resumed] = assert_same_final_state(job, path)
    assert get_event_names(resumed)[: VALIDATION_BATCH_COUNT + 1] == [
        *["validation batch"] * VALIDATION_BATCH_COUNT,
        "epoch end",
    ]


@pytest.mark.parametrize("strategy", [None, "off"])
def test_validation_stops_when_only_one_rank_receives_the_signal(tmp_path, strategy):
    class SlowValidation(LongValidation):
        batch_seconds = 0.03

    options = {"max_epochs": 1, "val_check_interval": 4, "invalid_loss_strategy": strategy}
    job = Job(tmp_path, create_loader, SlowValidation, 2, options)
    stopped, path = job.stop(create_sigterm_callback("on_validation_batch_start", 1, {1}))
    assert all(count_validation_batches(result) < VALIDATION_BATCH_COUNT for result in stopped)
    assert count_validation_batches(assert_same_final_state(job, path)[0]) == VALIDATION_BATCH_COUNT


@pytest.mark.parametrize("strategy", [None, "off"])
@pytest.mark.parametrize("val_check_interval", [4, 1.0])
def test_signal_to_one_rank_before_a_resumed_validation(tmp_path, strategy, val_check_interval):
    options = {"max_epochs": 2, "val_check_interval": val_check_interval, "invalid_loss_strategy": strategy}
    job = Job(tmp_path, create_loader, LongValidation, 2, options)
    _, path = job.stop(create_sigterm_callback("on_validation_batch_start", 1))
    _, path = job.stop(create_sigterm_callback("on_train_start", 1, {0}), path=path)
    assert_same_final_state(job, path)


def test_validation_with_swapped_weights_saves_the_trained_weights(tmp_path):
    class WeightSwappingModel(LongValidation):
        def on_validation_start(self):
            self.trained_weight = self.weight.detach().clone()
            self.weight.data.zero_()

        def on_validation_end(self):
            self.weight.data.copy_(self.trained_weight)

    job = Job(tmp_path, module=WeightSwappingModel)
    best = ModelCheckpoint(tmp_path / "best", monitor="error", save_on_train_epoch_end=False)
    [stopped], path = job.stop(create_sigterm_callback("on_validation_batch_start", 1), best)
    assert count_validation_batches(stopped) == 1
    assert not list(tmp_path.glob("best/*")), "a partial validation was taken for a result"
    assert not assert_same_final_state(job, path)[0].inexact_resume_warnings


@pytest.mark.parametrize("world_size", [1, 2])
def test_mid_window_validation_is_postponed_to_the_resumed_run(tmp_path, world_size):
    options = {"max_epochs": 1, "val_check_interval": 3, "accumulate_grad_batches": 2}
    job = Job(tmp_path, create_loader, LongValidation, world_size, options)
    stopped, path = job.stop(create_sigterm_callback("on_validation_batch_start", 1))
    for result in stopped:
        assert get_event_names(result) == [*["train"] * 3, *["validation batch"] * 2, "train"]
    assert any("in the middle of an accumulation window" in message for message in stopped[0].warnings)
    for result in assert_same_final_state(job, path):
        assert get_event_names(result).index("train") == VALIDATION_BATCH_COUNT


def test_mid_window_validation_that_draws_random_numbers_is_postponed_after_a_timeout(tmp_path, monkeypatch):
    class RandomValidationModel(LongValidation):
        def on_validation_batch_end(self, *_):
            torch.rand(())

    monkeypatch.setattr(preemption, "_FINISH_TIMEOUT_SECONDS", 0)
    job = Job(
        tmp_path, create_loader, RandomValidationModel, 1, {"val_check_interval": 3, "accumulate_grad_batches": 2}
    )
    [stopped], _ = job.stop(create_sigterm_callback("on_validation_batch_start", 1))
    assert get_event_names(stopped) == [*["train"] * 3, *["validation batch"] * 3, "train"]


def test_manual_optimization_does_not_postpone_a_validation_past_the_end_of_its_epoch(tmp_path):
    class NonSteppingModel(LongValidation):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.compute_loss(batch)

        def on_train_epoch_end(self):
            self.events.append(("epoch end",))

    [stopped], _ = Job(tmp_path, module=NonSteppingModel).stop(create_sigterm_callback("on_validation_batch_start", 1))
    assert get_event_names(stopped) == [*["train"] * 4, "validation batch"]


def test_interrupted_validation_by_time_is_repeated(tmp_path):
    def make_validation_due(trainer, batch_count):
        trainer._last_val_time -= 7200 * (batch_count == 2)

    job = Job(
        tmp_path, create_loader, ValidatingModel, options={"max_epochs": 1, "val_check_interval": timedelta(hours=1)}
    )
    _, path = job.stop(
        HookCallback("on_train_batch_end", make_validation_due), create_sigterm_callback("on_validation_batch_start", 1)
    )
    assert get_event_names(job.fit(path)[0])[:2] == ["validate", "train"]


@pytest.mark.parametrize("stage", ["test", "predict"])
@pytest.mark.parametrize("signal_batch_index", [1, 3])
def test_signal_stops_other_stages_after_the_batch_and_is_logged(stage, signal_batch_index, caplog):
    def run_stage():
        batch_indices = []

        def on_batch_start(trainer, module, batch, batch_idx, *_):
            batch_indices.append(batch_idx)
            if batch_idx == signal_batch_index:
                os.kill(os.getpid(), signal.SIGTERM)

        logger = logging.getLogger("lightning.pytorch")
        logger.setLevel(logging.INFO)
        logger.addHandler(caplog.handler)
        trainer = create_test_trainer(1, callbacks=[LambdaCallback(**{f"on_{stage}_batch_start": on_batch_start})])
        with pytest.raises(SIGTERMException):
            getattr(trainer, stage)(BoringModel(), DataLoader(torch.ones(4, 32)))
        return batch_indices[-1], "Received SIGTERM" in caplog.text

    assert run_on_ranks(1, run_stage) == [(signal_batch_index, True)]


class SlowCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(0.5)
        super().save_checkpoint(*args, **kwargs)


@pytest.mark.parametrize("strategy", [None, "off"])
def test_requeue_signal_to_one_rank_saves_at_the_window_end_and_then_requeues(tmp_path, monkeypatch, strategy):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" $(cd {tmp_path}; ls *.ckpt) >> {tmp_path}/scontrol.log\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def create_slurm_trainer(world_size, **options):
        rank = os.environ["LOCAL_RANK"]
        os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_NODELIST="127.0.0.1")
        os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_ID="7", SLURM_JOB_NAME="job")
        plugins = [SLURMEnvironment(), AsyncCheckpointIO(SlowCheckpointIO())]
        return create_test_trainer(world_size, plugins=plugins, default_root_dir=tmp_path, **options)

    def send_requeue_signal(trainer, batch_count):
        if batch_count == 2 and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    options = {"max_epochs": 2, "accumulate_grad_batches": 4, "invalid_loss_strategy": strategy}
    job = Job(tmp_path, create_loader, world_size=2, options=options, trainer=create_slurm_trainer)
    expected = job.fit()
    stopped = job.fit(callbacks=[HookCallback("on_train_batch_start", send_requeue_signal)])
    assert [(result.exit_code, len(result.events)) for result in stopped] == [(143, 4)] * 2
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7 hpc_ckpt_1.ckpt\n"
    assert_resumes_exactly(job.fit(), expected, [4, 4])
