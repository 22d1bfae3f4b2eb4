"""Runs a scenario on the fork, on one of its ranks."""

import math
import multiprocessing
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch.optim.lr_scheduler import ExponentialLR
from torch.optim.swa_utils import get_ema_avg_fn

from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError, SIGTERMException
from tests_fork.fault_fuzzer.data import create_training_loader, create_validation_loader
from tests_fork.fault_fuzzer.interruptions import Interrupter, SimulatedKill
from tests_fork.fault_fuzzer.metrics import build_metrics
from tests_fork.fault_fuzzer.model import LR_DECAY, Net, build_optimizer, clone_tensors, copy_training_state
from tests_fork.fault_fuzzer.run_result import COUNTER_NAMES, RunResult
from tests_pytorch.helpers.ranks import create_test_trainer

TIMEOUT = timedelta(seconds=10)
WORKER_TIMEOUT = timedelta(seconds=120)  # a worker may import torch anew, or be replaced


def get_timeout(scenario):
    return WORKER_TIMEOUT if scenario.worker_count else TIMEOUT


def _fail_in_backward(gradient):
    raise OSError("in backward")


def _compute_faulty_loss(net, batch, fault, metrics=()):
    if fault in ("none", "none_batch"):
        return None
    loss, outputs, targets = net(*batch)
    for metric in metrics:
        metric.update(outputs.detach(), targets)
    if fault in ("raises", "raises_on_nan"):
        raise OSError("in the step")
    if fault == "raises_in_backward":
        outputs.register_hook(_fail_in_backward)
    if fault == "nan_gradient":
        return loss + (outputs - outputs.detach()).sqrt().sum()
    return None if fault == "none_after_forward" else loss * {"nan_loss": math.nan, "inf_loss": math.inf}.get(fault, 1)


def _get_loss_weight(scenario, batch, fault):
    if not scenario.is_weighted or batch is None:
        return None
    return 0 if fault == "zero_weight" else len(batch[0])


def _is_window_end(scenario, index):
    return (index + 1) % scenario.window_size == 0 or index + 1 == max(scenario.lengths)


def _build_recording_optimizer(scenario, net, result):
    optimizer = build_optimizer(scenario, net)
    optimizer.register_step_post_hook(lambda *_: result.trained_samples.append(net.get_samples_in_gradient()))
    return optimizer


def _corrupt_weights(net):
    net.head.bias.detach().fill_(math.nan)


def _get_checkpoint_directory(scenario):
    return Path(f"seed-{scenario.seed}")


class _AutomaticModule(LightningModule):
    def __init__(self, scenario, result):
        super().__init__()
        self.scenario = scenario
        self.result = result
        self.net = Net(scenario)
        self.metrics = build_metrics(scenario)

    def configure_optimizers(self):
        optimizer = _build_recording_optimizer(self.scenario, self.net, self.result)
        return [optimizer], [{"scheduler": ExponentialLR(optimizer, LR_DECAY), "interval": "step"}]

    def train_dataloader(self):
        return create_training_loader(self.scenario, self.global_rank)

    def val_dataloader(self):
        return create_validation_loader(self.scenario, self.global_rank)

    def training_step(self, batch, batch_idx):
        fault = self.scenario.faults.get((self.global_rank, batch_idx))
        loss = _compute_faulty_loss(self.net, batch, fault, self.metrics.values())
        weight = _get_loss_weight(self.scenario, batch, fault)
        return loss if weight is None else {"loss": loss, "loss_weight": weight}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.result.has_saved |= any(_get_checkpoint_directory(self.scenario).glob("*.ckpt"))
        if self.scenario.corrupt_weights_after == (self.current_epoch, batch_idx):
            _corrupt_weights(self.net)

    def validation_step(self, batch, batch_idx):
        loss = _compute_faulty_loss(self.net, batch, self.scenario.validation_faults.get((self.global_rank, batch_idx)))
        self.log("validation", loss, batch_size=len(batch[0]), sync_dist=True)

    def on_train_epoch_end(self):
        self.result.states.append(copy_training_state(self.net, self.trainer.optimizers[0]))
        self.result.metrics.append({name: float(metric.compute()) for name, metric in self.metrics.items()})
        for metric in self.metrics.values():
            metric.reset()
        if self.scenario.validation_faults is not None:
            self.result.validation.append(float(self.trainer.callback_metrics.get("validation", math.nan)))


class _ManualModule(_AutomaticModule):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        scenario = self.scenario
        optimizer = self.optimizers()
        is_window_end = _is_window_end(scenario, batch_idx)
        with optimizer.toggle_model(sync_grad=is_window_end) if scenario.no_sync else nullcontext():
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(None if loss is None else loss / scenario.window_size)
        if is_window_end:
            if scenario.clip_threshold is not None:
                self.clip_gradients(optimizer, scenario.clip_threshold)
            optimizer.step()
            optimizer.zero_grad()
            if not optimizer.step_was_skipped:
                self.lr_schedulers().step()


def _create_callbacks(scenario):
    if averaging := scenario.averaging:
        options = {} if averaging["decay"] is None else {"avg_fn": get_ema_avg_fn(averaging["decay"])}
        yield WeightAveraging(use_buffers=averaging["use_buffers"], **options)
    if scenario.checkpoints:
        yield ModelCheckpoint(_get_checkpoint_directory(scenario), **scenario.checkpoints)


def _fit_trainer(scenario, result):
    interrupter = Interrupter(scenario)
    path = None
    while True:
        with suppress(SIGTERMException, SimulatedKill):
            return _start_trainer(scenario, result, interrupter, path)
        path = interrupter.path


def _start_trainer(scenario, result, interrupter, path):
    is_automatic = scenario.loop == "automatic"
    module = (_AutomaticModule if is_automatic else _ManualModule)(scenario, result)
    trainer = create_test_trainer(
        scenario.world_size,
        {"timeout": get_timeout(scenario), **scenario.ddp} if scenario.world_size > 1 else None,
        invalid_loss_strategy=InvalidLossPolicy(**scenario.policy) if scenario.has_explicit_strategy else None,
        max_epochs=scenario.epoch_count,
        callbacks=[*_create_callbacks(scenario), interrupter],
        enable_checkpointing=bool(scenario.checkpoints),
        limit_val_batches=0 if scenario.validation_faults is None else None,
        num_sanity_val_steps=0,
        **(
            {"accumulate_grad_batches": scenario.window_size, "gradient_clip_val": scenario.clip_threshold}
            if is_automatic
            else {}
        ),
    )
    trainer.fit(module, ckpt_path=path)
    if scenario.averaging:  # `WeightAveraging` has copied the average into the model
        result.average = clone_tensors([*module.net.named_parameters(), *module.net.named_buffers()])
    return trainer.invalid_loss_stats


def _fit_fabric(scenario, result):
    strategy = DDPStrategy(timeout=get_timeout(scenario), **scenario.ddp) if scenario.world_size > 1 else "auto"
    policy = InvalidLossPolicy(**scenario.policy)
    fabric = Fabric(accelerator="cpu", devices=scenario.world_size, strategy=strategy, invalid_loss_strategy=policy)
    fabric.launch()
    net = Net(scenario)
    model, optimizer = fabric.setup(net, _build_recording_optimizer(scenario, net, result))
    scheduler = ExponentialLR(optimizer, LR_DECAY)
    loader = create_training_loader(scenario, fabric.global_rank)
    if "bad_samples" in scenario.policy:
        loader = fabric.setup_dataloaders(loader, use_distributed_sampler=False)
    for epoch in range(scenario.epoch_count):
        for index, batch in enumerate(loader):
            fault = scenario.faults.get((fabric.global_rank, index))
            is_window_end = _is_window_end(scenario, index)
            with fabric.no_backward_sync(model, enabled=scenario.no_sync and not is_window_end):
                loss = _compute_faulty_loss(model, batch, fault)
                weight = _get_loss_weight(scenario, batch, fault)
                fabric.backward(None if loss is None else loss / scenario.window_size, loss_weight=weight)
            if not is_window_end:
                continue
            if scenario.clip_threshold is not None:
                fabric.clip_gradients(model, optimizer, max_norm=scenario.clip_threshold)
            optimizer.step()
            optimizer.zero_grad()
            if not optimizer.step_was_skipped:
                scheduler.step()
            if scenario.corrupt_weights_after == (epoch, index):
                _corrupt_weights(net)
            if scenario.checkpoints:
                state = {"model": model, "optimizer": optimizer, "global_step": len(result.trained_samples)}
                fabric.save(_get_checkpoint_directory(scenario) / "whole.ckpt", state)
                fabric.save(_get_checkpoint_directory(scenario) / "bare.ckpt", model.state_dict())
                result.has_saved = True
        result.states.append(copy_training_state(net, optimizer))
        result.metrics.append({})
    return fabric.invalid_loss_stats


def run_scenario(scenario):
    result = RunResult()
    earlier_workers = set(multiprocessing.active_children())
    try:
        stats = (_fit_fabric if scenario.loop == "fabric" else _fit_trainer)(scenario, result)
        result.counts = {name: getattr(stats, name) for name in COUNTER_NAMES}
    except InvalidLossError as error:
        result.error = str(error)
    result.leaked_worker_count = len(set(multiprocessing.active_children()) - earlier_workers)
    if scenario.world_size == 1 or torch.distributed.get_rank() == 0:
        result.files = {path.name: path.read_bytes() for path in _get_checkpoint_directory(scenario).glob("*")}
    return result
