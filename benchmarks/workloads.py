"""The workloads that are timed, and the guard configurations ("arms") that run them."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lightning.fabric as fork_fabric
import lightning.pytorch as fork
from benchmarks import ROOT
from benchmarks.common import Hardware, Parallelism, import_upstream, import_upstream_fabric
from benchmarks.models import build_cnn, build_distilgpt2, build_gpt, build_mlp, build_resnet50, build_small_model

_SGD = partial(torch.optim.SGD, lr=1e-4, momentum=0.9)


@dataclass(frozen=True)
class Workload:
    build: Callable[[], tuple[nn.Module, Tensor]]
    rounds: int
    batches_per_time_slice: int
    synced_values: int = 0
    has_progress_bar_metrics: bool = (
        False  # logs the loss and a float, and reads them after every batch as a progress bar does
    )
    accumulate: int = 1
    optimizer: Callable = _SGD
    scheduler: Callable | None = None  # steps with every update
    parallelism: Parallelism = "ddp"
    precision: str = "32-true"
    needs_gpu: bool = False
    is_large: bool = False  # enough for the peak memory to show a copy of the gradients


_SMALL = partial(
    Workload, build_small_model, scheduler=partial(torch.optim.lr_scheduler.StepLR, step_size=1000, gamma=0.9)
)
_ON_GPU = partial(Workload, rounds=15, parallelism="none", precision="bf16-mixed", needs_gpu=True, is_large=True)
_ADAMW = partial(torch.optim.AdamW, lr=1e-6)
_GPT2 = partial(build_gpt, 768, 12, rows=8)

WORKLOADS = {
    "small, one device": _SMALL(rounds=400, batches_per_time_slice=10, parallelism="none"),
    "small, loss in the progress bar": _SMALL(
        rounds=400, batches_per_time_slice=10, parallelism="none", has_progress_bar_metrics=True
    ),
    "small": _SMALL(rounds=160, batches_per_time_slice=5),
    "small, 8 synced values": _SMALL(rounds=70, batches_per_time_slice=5, synced_values=8),
    "tiny": Workload(partial(build_mlp, 8), rounds=800, batches_per_time_slice=5),
    "tiny, 8 synced values": Workload(partial(build_mlp, 8), rounds=150, batches_per_time_slice=5, synced_values=8),
    "3M with BatchNorm": Workload(build_cnn, rounds=200, batches_per_time_slice=1, is_large=True),
    "distilgpt2": Workload(
        build_distilgpt2,
        rounds=40,
        batches_per_time_slice=1,
        optimizer=partial(_ADAMW, fused=True),
        is_large=True,
    ),
    "small, FSDP2": _SMALL(rounds=80, batches_per_time_slice=3, parallelism="fsdp2"),
    "8M, FSDP2": Workload(
        partial(build_mlp, 8, 1024), rounds=100, batches_per_time_slice=1, parallelism="fsdp2", is_large=True
    ),
    "GPT-2": _ON_GPU(_GPT2, batches_per_time_slice=8, optimizer=partial(_ADAMW, fused=True)),
    "GPT-2, loss in the progress bar": _ON_GPU(
        _GPT2, batches_per_time_slice=8, optimizer=partial(_ADAMW, fused=True), has_progress_bar_metrics=True
    ),
    "GPT-2, DDP": _ON_GPU(_GPT2, batches_per_time_slice=8, optimizer=partial(_ADAMW, fused=True), parallelism="ddp"),
    "GPT-2, not fused": _ON_GPU(_GPT2, batches_per_time_slice=8, optimizer=_ADAMW),
    "GPT-2, 32 rows": _ON_GPU(
        partial(_GPT2, rows=32), rounds=9, batches_per_time_slice=4, optimizer=partial(_ADAMW, fused=True)
    ),
    "ResNet-50": _ON_GPU(build_resnet50, batches_per_time_slice=8),
    "ResNet-50, loss in the progress bar": _ON_GPU(
        build_resnet50, batches_per_time_slice=8, has_progress_bar_metrics=True
    ),
    "ResNet-50, fused": _ON_GPU(build_resnet50, batches_per_time_slice=8, optimizer=partial(_SGD, fused=True)),
    "1B": _ON_GPU(
        partial(build_gpt, 2048, 18, rows=4), rounds=9, batches_per_time_slice=4, optimizer=partial(_ADAMW, fused=True)
    ),
}


@dataclass(frozen=True)
class Arm:
    """One program that is timed on a workload."""

    is_fork: bool
    strategy: str | None = None
    weighted: bool = False
    manual_check: str | None = None
    fault_every: int = 0  # on the last rank
    has_all_options: bool = False
    loop: Literal["automatic", "manual", "validation", "fabric"] = "automatic"
    is_plain_torch: bool = False  # the lower bound, without Lightning
    create_callback: Callable[[], Any] | None = None

    @property
    def is_fabric(self) -> bool:
        return self.loop == "fabric"

    @property
    def package(self) -> Any:
        if self.is_fabric:
            return fork_fabric if self.is_fork else import_upstream_fabric()
        return fork if self.is_fork else import_upstream()

    @property
    def baseline(self) -> str:
        """The name of the arm that this one is compared with."""
        if self.fault_every:
            return "default"
        return "upstream" if self.loop == "automatic" else f"upstream, {self.loop}"

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for the `Trainer` or for `Fabric`."""
        if self.has_all_options:
            policy = fork.utilities.InvalidLossPolicy(
                self.strategy or "skip_if_any",
                catch=(OSError,),
                uneven_inputs="pad",
                evaluation=True,
                spike_sigma=10,
                max_invalid_fraction=0.5,
            )
            return {"invalid_loss_strategy": policy}
        return {"invalid_loss_strategy": self.strategy} if self.is_fabric and self.strategy else {}

    def is_applicable(self, workload: Workload) -> bool:
        if self.manual_check:
            return workload.parallelism == "ddp"
        if self.is_plain_torch or self.loop in ("manual", "validation"):
            return not workload.synced_values and workload.accumulate == 1
        if self.is_fabric:  # it has no `log` that syncs
            return not workload.synced_values and workload.accumulate == 1 and workload.parallelism != "fsdp2"
        # with one rank, no valid batch is left to reweight
        return not (workload.parallelism == "none" and self.fault_every and self.strategy == "never_skip")


ARMS = {
    "upstream": Arm(False),
    "plain PyTorch": Arm(False, is_plain_torch=True),
    "off": Arm(True, "off"),
    "default": Arm(True),
    "never_skip, weights": Arm(True, "never_skip", weighted=True),
    "every option": Arm(True, "never_skip", has_all_options=True),
    "by hand: flag": Arm(False, manual_check="flag"),
    "by hand: scan": Arm(False, manual_check="scan"),
    "invalid, skipped": Arm(True, fault_every=1),
    "invalid, reweighted": Arm(True, "never_skip", fault_every=1),
    "recorder": Arm(True, create_callback=partial(fork.callbacks.InvalidBatchRecorder, ROOT / "build" / "records")),
    "rollback": Arm(True, create_callback=fork.callbacks.DivergenceRollback),
    "upstream, manual": Arm(False, loop="manual"),
    "manual, default": Arm(True, loop="manual"),
    "manual, never_skip": Arm(True, "never_skip", loop="manual"),
    "upstream, validation": Arm(False, loop="validation"),
    "validation, plain PyTorch": Arm(False, loop="validation", is_plain_torch=True),
    "validation, default": Arm(True, loop="validation"),
    "validation, every option": Arm(True, "never_skip", has_all_options=True, loop="validation"),
    "upstream, fabric": Arm(False, loop="fabric"),
    "fabric, never_skip": Arm(True, "never_skip", loop="fabric"),
}


class _RepeatedBatch:
    """A validation loader that has a length, but does not end within a benchmark."""

    def __init__(self, batch: Tensor) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return 10**9

    def __iter__(self) -> Iterator[Tensor]:
        return itertools.repeat(self.batch, len(self))


def _shard_layers(net: nn.Module, mesh: Any) -> None:
    for unit in (*(layer for layer in net.children() if isinstance(layer, nn.Linear)), net):
        fully_shard(unit, mesh=mesh)


def create_module(arm: Arm, workload: Workload, net: nn.Module, batch: Tensor, create_optimizer: Callable) -> Any:
    class Module(arm.package.LightningModule):  # type: ignore[name-defined]
        max_consecutive_skips = None

        def __init__(self) -> None:
            super().__init__()
            self.net = net
            if arm.strategy is not None and not arm.has_all_options:
                self.invalid_loss_strategy = arm.strategy

        def train_dataloader(self) -> Iterator[Tensor]:
            return itertools.repeat(batch)

        def configure_optimizers(self) -> Any:
            optimizer = create_optimizer(self.parameters())
            if workload.scheduler is None:
                return optimizer
            return [optimizer], [{"scheduler": workload.scheduler(optimizer), "interval": "step"}]

        def training_step(self, batch: Tensor, batch_idx: int) -> Any:
            loss = self.net(batch)
            if arm.fault_every and batch_idx % arm.fault_every == 0 and self.global_rank == self.trainer.world_size - 1:
                loss = loss * math.nan
            for index in range(workload.synced_values):
                self.log(f"value{index}", loss, sync_dist=True)
            if workload.has_progress_bar_metrics:
                self.log("loss", loss, prog_bar=True)
                self.log("lr", 1e-4, prog_bar=True)
            if arm.manual_check == "flag":
                self.trainer.strategy.barrier()
                if self.all_gather((~loss.isfinite()).float()).any():
                    loss = sum(parameter.sum() for parameter in self.parameters()) * 0
            return {"loss": loss, "loss_weight": 100 + (batch_idx + self.global_rank) % 7} if arm.weighted else loss

        def on_train_batch_end(self, *_: Any) -> None:
            if workload.has_progress_bar_metrics:
                self.shown = self.trainer.progress_bar_metrics

        def configure_model(self) -> None:
            if workload.parallelism == "fsdp2":
                _shard_layers(self.net, self.device_mesh["data_parallel"])

    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch: Tensor, batch_idx: int) -> None:
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()
            if workload.scheduler is not None:
                self.lr_schedulers().step()

    class Validating(Module):
        def val_dataloader(self) -> _RepeatedBatch:
            return _RepeatedBatch(batch)

        def validation_step(self, batch: Tensor, batch_idx: int) -> None:
            self.log("val_loss", self.net(batch), prog_bar=workload.has_progress_bar_metrics, sync_dist=True)

    class Scanning(Module):
        def on_after_backward(self) -> None:
            finite = all(parameter.grad.isfinite().all() for parameter in self.parameters())
            flag = torch.tensor(float(finite), device=self.device)
            torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MIN)
            if not flag:
                self.zero_grad()

    if arm.manual_check == "scan":
        return Scanning()
    return {"automatic": Module, "manual": Manual, "validation": Validating}[arm.loop]()


def fit_workload(hardware: Hardware, workload: Workload, arm: Arm, **options: Any) -> None:
    module = create_module(arm, workload, *workload.build(), workload.optimizer)
    hardware.create_trainer(arm.package, precision=workload.precision, **arm.options, **options).fit(module)


def run_plain_loop(
    arm: Arm, workload: Workload, net: nn.Module, batch: Tensor, create_optimizer: Callable, on_batch_start: Callable
) -> None:
    """Runs the same kernels without Lightning and without reading any value, and never ends.

    An earlier arm has initialized the process group.

    """
    if workload.parallelism == "fsdp2":
        _shard_layers(net, init_device_mesh(batch.device.type, (torch.distributed.get_world_size(),)))
    model = DistributedDataParallel(net) if workload.parallelism == "ddp" and arm.loop != "validation" else net
    optimizer = create_optimizer(net.parameters())
    scheduler = workload.scheduler(optimizer) if workload.scheduler else None
    autocast = torch.autocast(batch.device.type, torch.bfloat16, enabled=workload.precision == "bf16-mixed")
    model.train(arm.loop != "validation")
    torch.set_grad_enabled(model.training)
    while True:
        on_batch_start()
        with autocast:
            loss = model(batch)
        if model.training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if scheduler is not None:
                scheduler.step()


def train_with_fabric(
    fabric: Any, workload: Workload, net: nn.Module, batch: Tensor, create_optimizer: Callable, on_batch_start: Callable
) -> None:
    """Runs a standard Fabric training loop, and never returns."""
    fabric.launch()
    optimizer = create_optimizer(net.parameters())
    scheduler = workload.scheduler(optimizer) if workload.scheduler else None
    model, optimizer = fabric.setup(net, optimizer)
    while True:
        on_batch_start()
        optimizer.zero_grad()
        loss = model(fabric.to_device(batch))
        fabric.backward(loss)
        optimizer.step()
        if workload.has_progress_bar_metrics:
            loss.item()
        if scheduler is not None:
            scheduler.step()
