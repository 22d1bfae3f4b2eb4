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
"""The checkpoint and state that remain after a signal or an exception."""

import time

import pytest
import torch

from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, WeightAveraging
from tests_pytorch.helpers.ranks import collect_rank_results, create_test_trainer, run_on_ranks
from tests_pytorch.helpers.resuming import (
    HookCallback,
    Job,
    RowDataset,
    StochasticModel,
    ValidatingModel,
    create_shuffled_loader,
    create_sigterm_callback,
)


def count_training_batches(result):
    return sum(event[0] == "train" for event in result.events)


def create_long_loader(_):
    return create_shuffled_loader(dataset=RowDataset(36))


@pytest.mark.parametrize(("world_size", "strategy"), [(1, None), (1, "off"), (2, None), (2, "off")])
def test_sigterm_waits_for_the_end_of_the_window(tmp_path, world_size, strategy):
    job = Job(
        tmp_path,
        create_long_loader,
        world_size=world_size,
        options={"accumulate_grad_batches": 4, "invalid_loss_strategy": strategy},
    )
    stopped = job.assert_resumes_after_sigterm(create_sigterm_callback("on_train_batch_start", 2, {world_size - 1}))
    assert [count_training_batches(result) for result in stopped] == [4] * world_size


def test_sigterm_waits_for_the_next_step_of_manual_optimization(tmp_path):
    class Manual(StochasticModel):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.compute_loss(batch))
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    [stopped] = Job(tmp_path, create_long_loader, Manual).assert_resumes_after_sigterm(
        create_sigterm_callback("on_train_batch_start", 4)
    )
    assert count_training_batches(stopped) == 6


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("interval", [2, 1.0])
def test_validation_interrupted_by_sigterm_is_repeated(tmp_path, world_size, interval):
    job = Job(tmp_path, create_long_loader, ValidatingModel, world_size, {"val_check_interval": interval})
    for result in job.assert_resumes_after_sigterm(
        create_sigterm_callback("on_validation_batch_start", 5 if world_size == 1 else 3)
    ):
        assert sum(event[0] == "validate" for event in result.events) == 1


def test_short_mid_window_validation_that_draws_random_numbers_is_finished(tmp_path):
    job = Job(
        tmp_path, create_long_loader, ValidatingModel, options={"val_check_interval": 3, "accumulate_grad_batches": 2}
    )
    [stopped] = job.assert_resumes_after_sigterm(create_sigterm_callback("on_validation_batch_start", 1))
    assert [event[0] for event in stopped.events] == ["train"] * 3 + ["validate", "train"]


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_run_that_is_over_is_finished(tmp_path, world_size):
    job = Job(tmp_path, world_size=world_size, callbacks=lambda: [WeightAveraging()])
    stopped = job.assert_resumes_after_sigterm(create_sigterm_callback("on_train_batch_start", 12 // world_size))
    saved = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)
    assert [saved["state_dict"]["weight"].tolist()] == stopped[0].state["weights"]


def raise_on_rank_one(trainer, number):
    if number == 4 and trainer.global_rank == 1:
        raise KeyError("the cause")


@pytest.mark.parametrize("last", [None, True, "link"])
def test_save_after_exception_on_one_rank_does_not_block(tmp_path, last):
    def job():
        checkpoint_callback = ModelCheckpoint(tmp_path, "on_exception", save_on_exception=True, save_last=last)
        callbacks = [
            HookCallback("on_train_batch_start", raise_on_rank_one),
            checkpoint_callback if last else OnExceptionCheckpoint(tmp_path),
        ]
        trainer = create_test_trainer(2, callbacks=callbacks, enable_checkpointing=True, use_distributed_sampler=True)
        trainer.fit(StochasticModel(), create_long_loader(0))

    other, failure = collect_rank_results(2, job)
    assert failure.name == "KeyError", failure.trace
    assert "Timed out" not in other.trace + failure.trace
    again = Job(tmp_path, create_long_loader, world_size=2)
    resumed = again.fit(tmp_path / ("last.ckpt" if last else "on_exception.ckpt"))
    assert [result.events for result in resumed] == [result.events[3:] for result in again.fit()]
    assert "rank 0 saved alone" in resumed[0].inexact_resume_warnings[0]


def test_ranks_that_restart_immediately_find_the_checkpoint(tmp_path):
    class SavesSlowly(StochasticModel):
        def on_save_checkpoint(self, checkpoint):
            time.sleep(self.global_rank == 0)

    def job():
        make = lambda *more: create_test_trainer(
            2, callbacks=[OnExceptionCheckpoint(tmp_path), *more], enable_checkpointing=True
        )
        with pytest.raises(ZeroDivisionError):
            make(HookCallback("on_train_batch_start", lambda _, number: 1 / (3 - number))).fit(
                SavesSlowly(), create_shuffled_loader()
            )
        make().fit(module := StochasticModel(), create_shuffled_loader(), ckpt_path="last")
        return len(module.events)

    assert run_on_ranks(2, job) == [2, 2]
