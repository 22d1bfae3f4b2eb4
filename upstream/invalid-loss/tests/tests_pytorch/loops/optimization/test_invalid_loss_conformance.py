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
"""Compares ``invalid_loss_strategy`` on real ranks with a single-process loop that never sees an invalid batch."""

import math
import os
import sys
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # the first optimizer would import it on every forked rank
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")
both_strategies = pytest.mark.parametrize("strategy", ["skip_if_any", "never_skip"])


@dataclass
class Scenario:
    strategy: str
    faults: dict  # the kind of fault, by rank and batch index
    world_size: int = 2
    batch_count: int = 8
    accumulate_grad_batches: int = 1
    gradient_clip_val: float = 0.0
    ddp_kwargs: dict = field(default_factory=dict)


def distribute_faults(kind):
    """Returns faults in the first batch, in a later one, and in one batch on both ranks."""
    return dict.fromkeys([(0, 0), (1, 2), (0, 6), (1, 6)], kind)


def create_batch(rank, batch_idx):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(100 * rank + batch_idx))


class Network(nn.Module):
    def __init__(self, has_unused_layer):
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.BatchNorm1d(3)
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))
        self.unused_layer = nn.Linear(1, 1) if has_unused_layer else None

    def forward(self, batch):
        return (self.layers(self.norm(batch)) - batch).square().mean()


def create_optimizer(network):
    """Momentum, weight decay and the schedule distinguish a skipped step from one with zero gradients."""
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)


class FaultInjectionModel(LightningModule):
    def __init__(self, scenario):
        super().__init__()
        self.scenario = scenario
        self.invalid_loss_strategy = scenario.strategy
        self.network = Network(has_unused_layer="find_unused_parameters" in scenario.ddp_kwargs)

    def configure_optimizers(self):
        optimizer, scheduler = create_optimizer(self.network)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def get_fault(self, batch_idx):
        return self.scenario.faults.get((self.global_rank, batch_idx))

    def train_dataloader(self):
        indices = range(self.scenario.batch_count)
        batches = [None if self.get_fault(i) == "none_batch" else create_batch(self.global_rank, i) for i in indices]
        return DataLoader(batches, batch_size=None)

    def compute_loss(self, batch):
        return self.network(batch)

    def training_step(self, batch, batch_idx):
        fault = self.get_fault(batch_idx)
        if fault == "early_none":
            return None
        loss = self.compute_loss(batch * math.nan if fault == "nan_input" else batch)
        if fault == "late_none":
            return None
        if fault == "infinite":
            return {"loss": loss * math.inf}
        if fault == "no_graph":
            return loss.detach()
        if fault == "no_parameter":
            return torch.ones(2, requires_grad=True).sum()
        if fault == "nan_gradient":
            return loss + (loss - loss.detach()).sqrt()
        return loss


def fit(model, **trainer_kwargs):
    """Trains ``model``, and returns the final state and the exception of this rank."""
    scenario = model.scenario
    ddp = DDPStrategy(timeout=timedelta(seconds=60), **scenario.ddp_kwargs)
    trainer = Trainer(
        accelerator="cpu",
        devices=scenario.world_size,
        strategy=ddp if scenario.world_size > 1 else "auto",
        max_epochs=1,
        accumulate_grad_batches=scenario.accumulate_grad_batches,
        gradient_clip_val=scenario.gradient_clip_val,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **trainer_kwargs,
    )
    error = None
    try:
        trainer.fit(model)
    except Exception as exception:
        error = f"{type(exception).__name__}: {exception}"
    return {
        "error": error,
        "parameters": dict(model.network.named_parameters()),
        "buffers": dict(model.network.named_buffers()),
        "global_step": trainer.global_step,
        "lr": trainer.optimizers[0].param_groups[0]["lr"],
        "metrics": dict(trainer.callback_metrics),
    }


def fit_on_ranks(model, **trainer_kwargs):
    """Returns the result of ``fit`` for each rank. They are forked, because each spawned rank would import torch."""
    world_size = model.scenario.world_size
    if world_size == 1:
        return [fit(model, **trainer_kwargs)]
    port = find_free_network_port()

    def run_rank(rank, output_directory):
        os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        torch.save(fit(model, **trainer_kwargs), Path(output_directory, str(rank)))

    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.start_processes(run_rank, (directory,), world_size, start_method="fork")
        return [torch.load(Path(directory, str(rank)), weights_only=True) for rank in range(world_size)]


def compute_reference(scenario, batch_count):
    network = Network(has_unused_layer="find_unused_parameters" in scenario.ddp_kwargs)
    optimizer, scheduler = create_optimizer(network)
    window_size = scenario.accumulate_grad_batches
    for start in range(0, batch_count, window_size):
        indices = range(start, min(start + window_size, batch_count))
        window = [(rank, batch_idx) for batch_idx in indices for rank in range(scenario.world_size)]
        faults = [scenario.faults.get(microbatch) for microbatch in window]
        losses = []
        for (rank, batch_idx), fault in zip(window, faults):
            if fault in (None, "nan_gradient"):
                # DDP keeps the statistics of rank 0.
                network.norm.track_running_stats = rank == 0
                losses.append(network(create_batch(rank, batch_idx)))
        if not losses or "nan_gradient" in faults or (any(faults) and scenario.strategy != "never_skip"):
            continue
        optimizer.zero_grad()
        # Lightning gives the short window at the end of an epoch proportionally less weight.
        (torch.stack(losses).mean() * len(indices) / window_size).backward()
        if scenario.gradient_clip_val:
            nn.utils.clip_grad_norm_(network.parameters(), scenario.gradient_clip_val)
        optimizer.step()
        scheduler.step()
    return network, scheduler


def assert_matches_reference(results, scenario):
    network, scheduler = compute_reference(scenario, scenario.batch_count)
    for result in results:
        assert result["error"] is None
        assert result["global_step"] == scheduler.last_epoch
        assert result["lr"] == pytest.approx(scheduler.get_last_lr()[0])
        torch.testing.assert_close(result["parameters"], dict(network.named_parameters()))
        assert all(buffer.isfinite().all() for buffer in result["buffers"].values())
    # If a window has no valid batch on rank 0, it is unspecified whether the statistics of another rank are used.
    if scenario.accumulate_grad_batches > 1:
        torch.testing.assert_close(results[0]["buffers"], dict(network.named_buffers()))


@both_strategies
@pytest.mark.parametrize(("world_size", "accumulate_grad_batches"), [(1, 3), (2, 1), (2, 3)])
@pytest.mark.parametrize(
    "kind",
    ["early_none", "late_none", "none_batch", "nan_input", "infinite", "no_graph", "no_parameter", "nan_gradient"],
)
def test_invalid_batches_are_left_out(kind, world_size, accumulate_grad_batches, strategy):
    scenario = Scenario(strategy, distribute_faults(kind), world_size, 11, accumulate_grad_batches)
    assert_matches_reference(fit_on_ranks(FaultInjectionModel(scenario)), scenario)


def test_gradients_are_rescaled_before_clipping():
    faults = {(0, 1): "nan_input", (1, 1): "early_none", (2, 4): "infinite"}
    scenario = Scenario("never_skip", faults, world_size=3, accumulate_grad_batches=2, gradient_clip_val=0.5)
    assert_matches_reference(fit_on_ranks(FaultInjectionModel(scenario)), scenario)


@pytest.mark.parametrize("kind", ["early_none", "nan_input", "no_parameter"])
@pytest.mark.parametrize(
    "ddp_kwargs",
    [{"find_unused_parameters": True}, {"gradient_as_bucket_view": True}, {"ddp_comm_hook": allreduce_hook}],
    ids=lambda ddp_kwargs: next(iter(ddp_kwargs)),
)
def test_ddp_options(ddp_kwargs, kind):
    faults = {**distribute_faults(kind), (1, 5): kind}  # DDP reduces the gradients only in the odd batches
    scenario = Scenario("never_skip", faults, accumulate_grad_batches=2, ddp_kwargs=ddp_kwargs)
    assert_matches_reference(fit_on_ranks(FaultInjectionModel(scenario)), scenario)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpoint_around_all_parameters(use_reentrant):
    class Model(FaultInjectionModel):
        def compute_loss(self, batch):
            return checkpoint(self.network, batch.requires_grad_(), use_reentrant=use_reentrant)

    scenario = Scenario("never_skip", {(1, 2): "infinite"})
    network, _ = compute_reference(scenario, scenario.batch_count)
    # The recomputation updates the norm statistics a second time, so compare only the parameters.
    for result in fit_on_ranks(Model(scenario)):
        torch.testing.assert_close(result["parameters"], dict(network.named_parameters()))


def test_clean_run_equals_run_without_strategy():
    unguarded = fit_on_ranks(FaultInjectionModel(Scenario("off", {}, accumulate_grad_batches=3)))
    guarded = fit_on_ranks(FaultInjectionModel(Scenario("raise", {}, accumulate_grad_batches=3)))
    assert guarded[0]["global_step"] == 3
    for key in ("parameters", "buffers"):
        torch.testing.assert_close(guarded[0][key], unguarded[0][key], rtol=0, atol=0)


@both_strategies
@pytest.mark.parametrize(("kind", "expected_scale"), [("early_none", 64), ("nan_input", 64), ("nan_gradient", 32)])
def test_only_an_overflow_reduces_the_loss_scale(kind, expected_scale, strategy):
    class Model(FaultInjectionModel):
        def compute_loss(self, batch):
            with torch.autocast("cpu", enabled=False):
                return self.network(batch)

        def on_train_end(self):
            assert self.trainer.precision_plugin.scaler.get_scale() == expected_scale

    scenario = Scenario(strategy, {(1, 3): kind}, accumulate_grad_batches=2)
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    assert_matches_reference(fit_on_ranks(Model(scenario), plugins=precision), scenario)


@pytest.mark.parametrize("world_size", [1, 2])
def test_raise_stops_all_ranks_before_the_optimizer_step(world_size):
    rank = world_size - 1
    scenario = Scenario("raise", {(rank, 5): "infinite"}, world_size)
    network, _ = compute_reference(scenario, batch_count=5)
    for result in fit_on_ranks(FaultInjectionModel(scenario)):
        assert result["error"].startswith("InvalidLossError")
        assert all(part in result["error"].lower() for part in (f"rank {rank}", "batch 5", "inf"))
        torch.testing.assert_close(result["parameters"], dict(network.named_parameters()))


def test_max_consecutive_skips():
    class Model(FaultInjectionModel):
        max_consecutive_skips = 2

    faults = dict.fromkeys([(0, 1), (1, 2), (0, 4), (1, 5)], "nan_input")
    scenario = Scenario("skip_if_any", faults)
    assert_matches_reference(fit_on_ranks(Model(scenario)), scenario)
    for result in fit_on_ranks(Model(Scenario("skip_if_any", {**faults, (1, 6): "nan_input"}))):
        assert result["error"].startswith("InvalidLossError")
        assert "max_consecutive_skips" in result["error"]
        assert result["global_step"] == 2


@both_strategies
@pytest.mark.parametrize("kind", ["late_none", "nan_input"])
def test_collectives_in_training_step(kind, strategy):
    class Model(FaultInjectionModel):
        def compute_loss(self, batch):
            self.log("rank", float(self.global_rank), sync_dist=True)
            assert self.all_gather(self.global_rank).tolist() == [0, 1]
            return self.network(batch)

    scenario = Scenario(strategy, distribute_faults(kind))
    results = fit_on_ranks(Model(scenario))
    assert_matches_reference(results, scenario)
    assert [result["metrics"]["rank"] for result in results] == [0.5, 0.5]
