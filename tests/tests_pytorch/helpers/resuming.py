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
"""A job whose final weights depend on every sample, on the order of the samples, and on every random number."""

import os
import random
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Callback, Checkpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks

ROWS = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))


class RowDataset:
    def __init__(self, size=12, noise=False, nan=(), corrupt=()):
        self.size = size
        self.noise = noise
        self.nan = nan
        self.corrupt = corrupt
        self.read = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        if index in self.corrupt:
            raise OSError("truncated")
        row = ROWS[index] * (float("nan") if index in self.nan else 1)
        return index, row + torch.rand(()) * random.random() if self.noise else row


def create_shuffled_loader(rank=0, dataset=None, cls=DataLoader, **options):
    return cls(dataset or RowDataset(), 3, shuffle="sampler" not in options, **options)


class StochasticModel(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))
        self.events = []

    def forward(self, rows):
        return rows @ self.weight

    def compute_loss(self, batch):
        parts = batch if isinstance(batch, dict) else {"only": batch}
        parts = [part for part in parts.values() if part is not None]
        self.events.append(("train", self.current_epoch, [indices.tolist() for indices, _ in parts]))
        rows = torch.dropout(torch.cat([rows for _, rows in parts]), 0.2, True)
        return (self(rows) - random.random() - np.random.rand()).pow(2).mean()

    def training_step(self, batch):
        return self.compute_loss(batch)

    def on_train_start(self):
        torch.rand(2)  # between the first `iter` and the first batch

    def on_train_epoch_start(self):
        torch.rand(3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class ValidatingModel(StochasticModel):
    def val_dataloader(self):
        return DataLoader(ROWS[:6], 2)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("error", (batch @ self.weight + torch.randn((), device=self.device)).abs().mean())

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.events.append(("validate", self.current_epoch))


class HookCallback(Callback):
    """Calls `action(trainer, number)` in one hook, except in the sanity check."""

    def __init__(self, hook, action):
        self.action = action
        self.calls = 0
        setattr(self, hook, self.call)

    def call(self, trainer, *_, **__):
        if not trainer.sanity_checking:
            self.calls += 1
            self.action(trainer, self.calls)


def create_sigterm_callback(hook, number, ranks=None):
    def send(trainer, calls):
        if calls == number and (ranks is None or trainer.global_rank in ranks):
            os.kill(os.getpid(), signal.SIGTERM)

    return HookCallback(hook, send)


@dataclass
class JobResult:
    events: list
    state: dict
    warnings: list
    read: list | None
    saved_after: dict  # the number of events that precede each checkpoint
    exit_code: Any = None

    @property
    def inexact_resume_warnings(self):
        return [text for text in self.warnings if "not exact" in text or "not resumable" in text]


@dataclass
class Job:
    """Runs and resumes a fit. `data` receives the rank. Each start and each rank has different seeds."""

    directory: Any
    data: Callable = create_shuffled_loader
    module: type = StochasticModel
    world_size: int = 1
    options: dict = field(default_factory=dict)
    callbacks: Callable = list
    trainer: Callable = create_test_trainer
    launch: Callable = run_on_ranks
    weights_only: bool = True

    def fit(self, path=None, save_in=None, callbacks=(), after=None, **options):
        def job():
            module = self.module()
            saved_after = {}

            def save(trainer, number):
                trainer.save_checkpoint(name := self.directory / f"{path.stem if path else ''}_{number}.ckpt")
                saved_after[name] = len(module.events)

            all_callbacks = [*self.callbacks(), *callbacks, *([HookCallback(save_in, save)] if save_in else [])]
            settings = {"max_epochs": 3, "use_distributed_sampler": True, **self.options, **options}
            has_checkpoint_callback = any(isinstance(callback, Checkpoint) for callback in all_callbacks)
            trainer = self.trainer(
                self.world_size, callbacks=all_callbacks, enable_checkpointing=has_checkpoint_callback, **settings
            )
            module.train_dataloader = lambda: self.data(trainer.global_rank)
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(trainer.global_rank + (10 * len(path.stem) if path else 0))
            exit_code = None
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    trainer.fit(module, ckpt_path=path, weights_only=self.weights_only)
                except SIGTERMException as stop:
                    exit_code = stop.code
            if after is not None:
                after(trainer)
            state = {
                "weights": [getattr(p, "to_local", p.detach)().flatten().tolist() for p in module.parameters()],
                "steps": (trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped),
                "epoch": trainer.current_epoch,
                "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
                "stats": (trainer.invalid_loss_stats, trainer.invalid_loss_stats.dropped_samples),
            }
            read = getattr(getattr(trainer.train_dataloader, "dataset", None), "read", None)
            return JobResult(
                module.events, state, [str(warning.message) for warning in caught], read, saved_after, exit_code
            )

        def run_or_get_skip_reason():
            try:
                return job()
            except pytest.skip.Exception as skipped:  # the data needs a library that is missing
                return skipped.msg

        results = self.launch(self.world_size, run_or_get_skip_reason)
        return pytest.skip(results[0]) if isinstance(results[0], str) else results

    def assert_resumes(self, hook="on_train_batch_end", numbers=None):
        """Resumes from each checkpoint that `hook` has saved, or from those with these `numbers`."""
        uninterrupted = self.fit(save_in=hook)
        paths = list(uninterrupted[0].saved_after)
        assert len(paths) > 1
        for path in [paths[number - 1] for number in numbers] if numbers else paths[:-1]:
            resumed = self.fit(path)
            assert_resumes_exactly(resumed, uninterrupted, [result.saved_after[path] for result in uninterrupted])
        return resumed

    def stop(self, *callbacks, path=None):
        """Returns each rank's result at the point where `SIGTERM` stopped it, and the checkpoint's path."""
        stopped = self.fit(path, callbacks=[*callbacks, OnExceptionCheckpoint(self.directory)])
        assert [result.exit_code for result in stopped] == [143] * self.world_size
        return stopped, self.directory / "on_exception.ckpt"

    def assert_resumes_after_sigterm(self, *callbacks):
        uninterrupted = self.fit()
        (stopped, path) = self.stop(*callbacks)
        assert_resumes_exactly(self.fit(path), uninterrupted, [len(result.events) for result in stopped])
        return stopped


def assert_resumes_exactly(resumed, uninterrupted, completed_event_counts):
    for result, expected, count in zip(resumed, uninterrupted, completed_event_counts):
        assert result.events == expected.events[count:], f"after {count}: {result.events} != {expected.events[count:]}"
        assert result.state == expected.state, f"after {count}: {result.state} != {expected.state}"
        assert not result.inexact_resume_warnings, result.inexact_resume_warnings
