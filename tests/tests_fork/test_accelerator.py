"""The guard on the simulated accelerator, under DDP's real reducer and NCCL's rules."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.fabric import Fabric
from lightning.fabric.invalid_loss.device_transfer import _stack_on_device
from lightning.fabric.invalid_loss.status import _LossStatus, _StepOutput
from lightning.fabric.invalid_loss.tensor_ops import _compute_squared_norm
from lightning.fabric.strategies import SingleDeviceStrategy
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from tests_fork.simulated import DEVICE, NAME, device_log
from tests_fork.simulated.plugins import SimulatedAccelerator
from tests_fork.simulated.ranks import run_on_device
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    Net,
    assert_results_match,
    both_strategies,
    compute_reference,
    fit_schedule,
)
from tests_pytorch.helpers.random_schedules import DDP_OPTIONS, draw_schedule
from tests_pytorch.helpers.ranks import run_on_ranks

SCHEDULE_COUNT = 6


class LoggingModel(FaultyModel):
    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        if self.get_fault(batch_idx) is None:
            self.log("three", batch.new_full((), 3.0), sync_dist=True, on_epoch=True, batch_size=len(batch))
        return output


def assert_matches_reference_on_device(schedule, model_cls=FaultyModel, tolerance=1e-10, options=dict):
    results = run_on_device(schedule.world_size, lambda: fit_schedule(schedule, model_cls, **options()))
    return assert_results_match(results, run_on_ranks(1, lambda: compute_reference(schedule))[0], tolerance)


@pytest.mark.parametrize("float64", [True, False], ids=["float64", "no_float64"])
@pytest.mark.parametrize("world_size", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_random_schedules_match_one_process(world_size, float64):
    dtype = torch.float64 if float64 else torch.float32
    schedules = [
        replace(draw_schedule(random.Random(f"{seed} {dtype}"), world_size), dtype=dtype)
        for seed in range(SCHEDULE_COUNT)
    ]
    results = run_on_device(
        world_size, lambda: [fit_schedule(schedule, LoggingModel) for schedule in schedules], float64
    )
    (references,) = run_on_ranks(1, lambda: [compute_reference(schedule) for schedule in schedules])
    for schedule, reference, *rank_results in zip(schedules, references, *results):
        try:
            assert_results_match(rank_results, reference, 1e-10 if float64 else 1e-5)
            if len(schedule.faults) < world_size * schedule.batch_count:
                assert [result.metrics["three_epoch"] for result in rank_results] == pytest.approx([3.0] * world_size)
        except AssertionError as error:
            raise AssertionError(schedule) from error


class BatchNormNet(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)

    def apply_body(self, hidden):
        return self.norm(self.body(hidden))


class HostSyncRecorder(FaultyModel):
    """Records each batch's host synchronizations, and those between its forward and backward pass."""

    def __init__(self, schedule, synced, is_weighted):
        super().__init__(schedule)
        self.synced = synced
        self.is_weighted = is_weighted
        self.syncs_before_backward = []

    def train_dataloader(self):  # otherwise the batch transfer would count as a host synchronization
        return DataLoader([batch.to(self.device) for batch in super().train_dataloader()], batch_size=None)

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch, batch_idx)
        self.log("loss", loss, sync_dist=self.synced)
        self.syncs_before_backward = []
        start = len(device_log.host_syncs)
        loss.register_hook(lambda _: self.syncs_before_backward.extend(device_log.host_syncs[start:]))
        return {"loss": loss, "loss_weight": batch.gt(-1).sum()} if self.is_weighted else loss

    def on_train_batch_end(self, *_):
        self.observations.append((list(device_log.host_syncs), self.syncs_before_backward))
        device_log.host_syncs.clear()


@pytest.mark.parametrize(
    ("world_size", "device", "limit"), [(1, {}, 1), (1, {"float64": False}, 1), (2, {}, 1), (2, {"streams": False}, 3)]
)
def test_host_sync_count_in_clean_accumulation_window(world_size, device, limit):
    settings = [
        (None, False),
        ("skip_if_any", False),
        ("skip_if_any", True),
        ("never_skip", False),
        ("never_skip", True),
    ]
    cases = [(strategy, synced, is_weighted) for strategy, is_weighted in settings for synced in (False, True)]

    def record_host_syncs(strategy, synced, is_weighted):
        faults = {(0, 9): "nan_input"}  # shows that the guard is active
        schedule = FaultSchedule(
            strategy, faults, world_size, batch_count=10, window_size=2, net=BatchNormNet, dtype=torch.float32
        )
        trainer = schedule.create_trainer(log_every_n_steps=50)
        model = HostSyncRecorder(schedule, synced, is_weighted)
        trainer.fit(model)
        assert trainer.invalid_loss_stats.invalid_batches == 1
        return model.observations

    violations = {}
    for rank_results in run_on_device(world_size, lambda: [record_host_syncs(*case) for case in cases], **device):
        for case, observations in zip(cases, rank_results):
            for window_start in (4, 6):
                host_syncs, syncs_before_backward = (
                    observations[window_start][kind] + observations[window_start + 1][kind] for kind in (0, 1)
                )
                if syncs_before_backward or len(host_syncs) > limit:
                    violations["strategy={} synced={} weighted={}".format(*case)] = {
                        "all": host_syncs,
                        "before backward": syncs_before_backward,
                    }
    assert not violations, "\n".join(f"{case}: {host_syncs}" for case, host_syncs in violations.items())


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_first_loss_on_the_cpu_leaves_the_scaler_on_the_device(world_size):
    class ScaleDeviceRecorder(FaultyModel):
        def on_train_end(self):
            self.observations.append(str(self.trainer.precision_plugin.scaler._scale.device))

    options = lambda: {"plugins": MixedPrecision("16-mixed", NAME, torch.amp.GradScaler(NAME, init_scale=256.0))}
    for fault in ("nan_without_graph", "nan_leaf", "none"):
        schedule = FaultSchedule("never_skip", {(0, 0): fault}, world_size, batch_count=3, dtype=torch.float32)
        assert [
            result.observations
            for result in assert_matches_reference_on_device(schedule, ScaleDeviceRecorder, 1e-5, options)
        ] == [[DEVICE]] * world_size


class UnusedLayerNet(Net):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2)


@both_strategies
@pytest.mark.parametrize("net", [pytest.param(Net, marks=pytest.mark.slow), UnusedLayerNet])
def test_a_missing_loss_when_ddp_leaves_out_unused_buckets(strategy, net):
    ddp = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True, "bucket_cap_mb": 1e-5}
    faults = {(1, 0): "none", (0, 2): "none_batch", (1, 4): "none_after_forward"}
    assert_matches_reference_on_device(FaultSchedule(strategy, faults, net=net, ddp=ddp))


@both_strategies
@pytest.mark.parametrize("ddp", DDP_OPTIONS[:3], ids=["plain", "find_unused", "bucket_view"])
def test_a_missing_loss_does_not_race_with_zeroing_in_place(strategy, ddp):
    class ZeroesInPlace(FaultyModel):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    assert_matches_reference_on_device(
        FaultSchedule(strategy, {(1, 2): "none", (0, 4): "none_batch"}, ddp=ddp), ZeroesInPlace
    )


def test_device_to_host_copies_complete_before_a_cpu_group_reads_them():
    def job():
        host = torch.device("cpu")
        three = torch.full((), 3.0, device=DEVICE)
        status = _LossStatus(_StepOutput(torch.tensor(1.0, device=DEVICE), weight=three))
        numbers = _stack_on_device([1, three, status.weight], host).tolist()
        return numbers, _compute_squared_norm([three, three + 1], host).sqrt().item()

    assert run_on_device(1, job) == [([1.0, 3.0, 3.0], 5.0)]


def _record_syncs_before_backward(loss, syncs_before_backward):
    start = len(device_log.host_syncs)
    loss.register_hook(lambda _: syncs_before_backward.append(device_log.host_syncs[start:]))
    return loss


@pytest.mark.parametrize("loop", ["fabric", "manual"])
def test_manual_loop_on_one_device_has_no_host_sync_before_backward(loop):
    class Manual(LightningModule):
        automatic_optimization = False

        def __init__(self, syncs_before_backward):
            super().__init__()
            self.net = nn.Linear(2, 1)
            self.syncs_before_backward = syncs_before_backward

        def training_step(self, batch, batch_idx):
            self.manual_backward(_record_syncs_before_backward(self.net(batch).sum(), self.syncs_before_backward))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def job(strategy):
        syncs_before_backward = []
        batches = [torch.full((1, 2), value, device=DEVICE) for value in [1.0] * 7 + [torch.nan]]
        module = Manual(syncs_before_backward)
        if loop == "manual":
            trainer = FaultSchedule(strategy, world_size=1, dtype=torch.float32).create_trainer(
                invalid_loss_strategy=strategy
            )
            trainer.fit(module, DataLoader(batches, batch_size=None))
            return syncs_before_backward, trainer.invalid_loss_stats.invalid_batches
        one_device = SingleDeviceStrategy(DEVICE)
        fabric = Fabric(accelerator=SimulatedAccelerator(), strategy=one_device, invalid_loss_strategy=strategy)
        model, optimizer = fabric.setup(module.net, module.configure_optimizers())
        for index, batch in enumerate(batches):
            fabric.backward(_record_syncs_before_backward(model(batch).sum(), syncs_before_backward))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return syncs_before_backward, fabric.invalid_loss_stats.invalid_batches

    for syncs_before_backward, invalid in run_on_device(1, lambda: [job("skip_if_any"), job("never_skip")])[0]:
        assert (syncs_before_backward[4:7], invalid) == ([[], [], []], 1)
