"""Runs an elastic scenario on the fork. Each segment has its own forked ranks."""

import logging
import math
import os
import signal
import tempfile
import warnings
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tests_fork.fault_fuzzer.interruptions import SimulatedKill
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks


@dataclass
class RankRecord:
    """What one rank has done in one segment. An interrupted segment's record ends at its last checkpoint."""

    batches: dict = field(default_factory=dict)  # the samples, by epoch and batch index
    trained_samples: list = field(default_factory=list)  # the samples in the gradient of each optimizer step
    validated_epochs: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    counts: dict | None = None  # set if the segment has finished the job


class _FaultyDataset(Dataset):
    def __init__(self, scenario):
        self.scenario = scenario

    def __len__(self):
        return self.scenario.sample_count

    def __getitem__(self, index):
        if index in self.scenario.unreadable_samples:
            raise OSError(f"sample {index} is unreadable")
        return index, math.nan if index in self.scenario.nan_samples else 1.0


class _ElasticModule(LightningModule):
    """Has one weight per sample, so the gradient's nonzero elements identify the samples of an optimizer step."""

    def __init__(self, scenario, segment):
        super().__init__()
        self.scenario = scenario
        self.segment = segment
        self.weights = torch.nn.Parameter(torch.zeros(scenario.sample_count))
        self.record = RankRecord()
        self.saved_record = RankRecord()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        optimizer.register_step_post_hook(self._record_step)
        return optimizer

    def _record_step(self, *_):
        self.record.trained_samples.append(set(self.weights.grad.nonzero().flatten().tolist()))
        self.record.weights = self.weights.tolist()

    def train_dataloader(self):
        scenario = self.scenario
        dataset = _FaultyDataset(scenario)
        sampler_options = {
            "shuffled": {"shuffle": True},
            "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(torch.initial_seed())},
            "subset": {"sampler": SubsetRandomSampler(range(len(dataset)))},
            "distributed": {"sampler": DistributedSampler(dataset, self.trainer.world_size, self.global_rank)},
        }
        loader_class = StatefulDataLoader if scenario.sampler == "stateful" else DataLoader
        return loader_class(
            dataset,
            self.segment.batch_size,
            num_workers=scenario.worker_count,
            drop_last=scenario.drop_last,
            **sampler_options.get(scenario.sampler, {}),
        )

    def val_dataloader(self):
        return DataLoader(range(6))

    def training_step(self, batch, batch_idx):
        indices, inputs = batch
        self.record.batches[self.current_epoch, batch_idx] = indices.tolist()
        return (self.weights[indices] * inputs.float()).mean()

    def on_invalid_loss(self, batch, batch_idx, event):
        # `training_step` is not called if every sample of the batch was dropped.
        self.record.batches.setdefault((self.current_epoch, batch_idx), [])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self._is_interruption_due("sigterm"):
            self._send_sigterm()
        if self._is_interruption_due("kill"):
            raise SimulatedKill

    def validation_step(self, batch):
        if self._is_interruption_due("sigterm_in_validation"):
            self._send_sigterm()

    def on_validation_epoch_end(self):
        self.record.validated_epochs.append(self.current_epoch)

    def on_save_checkpoint(self, checkpoint):
        self.saved_record = deepcopy(self.record)

    def _is_interruption_due(self, interruption):
        return self.segment.interruption == interruption and len(self.record.batches) >= self.segment.batch_count

    def _send_sigterm(self):
        if self.global_rank == self.segment.signalled_rank:
            os.kill(os.getpid(), signal.SIGTERM)


def _fit_rank(scenario, segment_index, directory):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    seed_everything(scenario.seed + segment_index)
    segment = scenario.segments[segment_index]
    checkpoint = ModelCheckpoint(
        directory,
        every_n_train_steps=scenario.save_interval,
        save_top_k=0,
        save_last=True,
        save_on_exception=segment.interruption != "kill",
    )
    trainer = create_test_trainer(
        segment.world_size,
        invalid_loss_strategy=InvalidLossPolicy(**scenario.policy) if scenario.policy else None,
        max_epochs=scenario.epoch_count,
        accumulate_grad_batches=segment.accumulation,
        limit_train_batches=scenario.limit_train_batches,
        val_check_interval=scenario.val_check_interval,
        num_sanity_val_steps=0,
        use_distributed_sampler=True,
        enable_checkpointing=True,
        callbacks=checkpoint,
    )
    module = _ElasticModule(scenario, segment)
    with suppress(SIGTERMException, SimulatedKill):
        trainer.fit(module, ckpt_path="last")
        stats = trainer.invalid_loss_stats
        counter_names = ("invalid_batches", "skipped_updates", "dropped_samples")
        module.record.counts = {name: getattr(stats, name) for name in counter_names}
        return module.record
    return module.saved_record


def run_elastic_scenario(scenario):
    """Returns each segment that has run, with the `RankRecord` of each of its ranks."""
    results = []
    with tempfile.TemporaryDirectory() as directory:
        for index, segment in enumerate(scenario.segments):
            records = run_on_ranks(segment.world_size, partial(_fit_rank, scenario, index, directory))
            results.append((segment, records))
            if records[0].counts is not None:
                break
    return results
