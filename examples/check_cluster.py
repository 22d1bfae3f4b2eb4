"""Checks that your hardware trains through bad batches to the same weights as one process does without them.

    python examples/check_cluster.py                                 # every GPU of this machine
    python examples/check_cluster.py --accelerator cpu --devices 2
    torchrun --nproc-per-node 8 examples/check_cluster.py --devices 8
    srun --nodes 2 --ntasks-per-node 8 python examples/check_cluster.py --devices 8 --nodes 2

It prints one row for each kind of fault, and exits with 1 if any of them fails. It reads and writes no files.
"""

import argparse
import logging
import math
import sys
import warnings
from dataclasses import astuple, dataclass
from datetime import timedelta
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning as L
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

BATCH_COUNT = 12
ACCUMULATION = 2
TOLERANCE = 1e-4
FAULTS = ["no fault", "NaN loss", "infinite loss", "weight 0", "NaN gradient", "no loss", "no batch"]


@dataclass
class Case:
    invalid_loss_strategy: str
    fault: str
    world_size: int

    def get_fault(self, rank: int, index: int) -> str | None:
        """Returns the batch's fault: on the last rank, then on rank 0, then on all ranks for a whole optimizer step."""
        is_faulty = (rank, index) in ((self.world_size - 1, 1), (0, 4)) or index in (8, 9)
        return self.fault if is_faulty and self.fault != "no fault" else None


def create_batch(rank: int, index: int) -> Tensor:
    return torch.randn(2 + (rank + index) % 5, 8, generator=torch.Generator().manual_seed(rank * BATCH_COUNT + index))


def create_net() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def create_optimizer(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def compute_probe_outputs(net: nn.Module, device: torch.device) -> Tensor:
    """Returns the outputs for fixed inputs, which are compared because the weights may be sharded."""
    with torch.no_grad():
        return net(torch.eye(8, device=device)).cpu()


class Model(L.LightningModule):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.invalid_loss_strategy = case.invalid_loss_strategy
        self.case = case
        self.net = create_net()

    def configure_model(self) -> None:
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            from torch.distributed.fsdp import fully_shard

            assert self.device_mesh is not None
            for module in (self.net[0], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self) -> DataLoader:
        positions = [(self.global_rank, index) for index in range(BATCH_COUNT)]
        batches: Any = [
            None if self.case.get_fault(*position) == "no batch" else create_batch(*position) for position in positions
        ]
        return DataLoader(batches, batch_size=None)

    def forward(self, batch: Tensor) -> Tensor:
        return self.net(batch)

    def training_step(self, batch: Tensor, batch_idx: int) -> dict[str, Any] | None:
        fault = self.case.get_fault(self.global_rank, batch_idx)
        if fault == "no loss":
            return None
        output = self(batch * math.nan if fault == "NaN loss" else batch)
        loss = nn.functional.mse_loss(output, batch)
        if fault == "infinite loss":
            loss = loss * math.inf
        if fault == "NaN gradient":
            loss = loss + (output * 0).sqrt().sum()
        if fault is None:  # a faulty rank leaves out this call
            self.log("rank", float(self.global_rank), sync_dist=True, on_step=False, on_epoch=True, batch_size=1)
        return {"loss": loss, "loss_weight": 0 if fault == "weight 0" else len(batch)}

    def on_train_end(self) -> None:
        wrapper = self.trainer.model if isinstance(self.trainer.strategy, FSDPStrategy) else None
        self.outputs = compute_probe_outputs(wrapper or self, self.device)
        self.logged = float(self.trainer.callback_metrics.get("rank", math.nan))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return create_optimizer(self)


def compute_reference(case: Case) -> tuple[Tensor, tuple[int, int, int], float]:
    """Trains in plain PyTorch on the CPU, and returns the outputs, the three counts and the logged mean."""
    net = create_net()
    optimizer = create_optimizer(net)
    invalid_count = 0
    skipped_count = 0
    reweighted_count = 0
    logged = []
    for window_start in range(0, BATCH_COUNT, ACCUMULATION):
        window = list(product(range(case.world_size), range(window_start, window_start + ACCUMULATION)))
        valid_positions = [position for position in window if case.get_fault(*position) is None]
        logged += [rank for rank, _ in valid_positions]
        fault_count = len(window) - len(valid_positions)
        invalid_count += 0 if case.fault == "NaN gradient" else fault_count
        if not valid_positions or (
            fault_count and (case.invalid_loss_strategy == "skip_if_any" or case.fault == "NaN gradient")
        ):
            skipped_count += 1
            continue
        rows = torch.cat([create_batch(*position) for position in valid_positions])
        optimizer.zero_grad()
        nn.functional.mse_loss(net(rows), rows).backward()
        optimizer.step()
        reweighted_count += fault_count > 0
    return (
        compute_probe_outputs(net, torch.device("cpu")),
        (invalid_count, skipped_count, reweighted_count),
        sum(logged) / len(logged),
    )


def create_trainer(args: argparse.Namespace) -> L.Trainer:
    timeout = timedelta(seconds=args.timeout)
    strategies: dict[str, Any] = {
        "auto": lambda: "auto",
        "ddp": lambda: DDPStrategy(timeout=timeout),
        "fsdp": lambda: FSDPStrategy(auto_wrap_policy={nn.Linear}, timeout=timeout),
        "fsdp2": lambda: ModelParallelStrategy(args.devices * args.nodes, 1, timeout=timeout),
    }
    return L.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        num_nodes=args.nodes,
        strategy=strategies[args.strategy](),
        max_epochs=1,
        accumulate_grad_batches=ACCUMULATION,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def check_case(trainer: L.Trainer, case: Case) -> tuple[float, list[str]]:
    """Returns the largest output error of any rank, and the names of the checks that failed on any rank."""
    model = Model(case)
    trainer.fit(model)
    outputs, counts, logged = compute_reference(case)
    error = (model.outputs - outputs).abs().max().nan_to_num(math.inf).item()
    failed_checks = {
        "weights": error > TOLERANCE,
        "counts": astuple(trainer.invalid_loss_stats) != counts,
        "steps": trainer.global_step != BATCH_COUNT // ACCUMULATION - counts[1],
        "logs": not math.isclose(model.logged, logged, rel_tol=TOLERANCE),
    }
    local_results = torch.tensor([error, *failed_checks.values()], device=trainer.strategy.root_device)
    error, *flags = trainer.strategy.all_gather(local_results).reshape(-1, len(local_results)).amax(0).tolist()
    return error, [name for name, flag in zip(failed_checks, flags) if flag]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", default="auto", help="as for the Trainer")
    parser.add_argument("--devices", type=int, help="per node; by default all")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument(
        "--strategy", choices=["ddp", "fsdp", "fsdp2"], help="by default DDP, if there are several ranks"
    )
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a collective counts as hung")
    args = parser.parse_args()
    if args.devices is None:
        args.devices = L.Trainer(accelerator=args.accelerator, barebones=True).num_devices
    args.strategy = args.strategy or ("ddp" if args.devices * args.nodes > 1 else "auto")
    return args


def main() -> int:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore")  # the faults are injected on purpose
    torch.set_float32_matmul_precision("highest")
    args = parse_arguments()
    # Sharded layers communicate in their forward pass, so no rank may leave it out.
    faults = [fault for fault in FAULTS if fault != "no loss" or not args.strategy.startswith("fsdp")]
    cases = [Case(*choice, args.devices * args.nodes) for choice in product(["skip_if_any", "never_skip"], faults)]

    failure_count = 0
    for case in cases:
        trainer = create_trainer(args)
        show = lambda text: trainer.is_global_zero and print(text, flush=True)
        if case is cases[0]:
            show(f"{type(trainer.strategy).__name__}, {case.world_size} x {trainer.strategy.root_device.type}")
            show(f"{'strategy':<13}{'fault':<15}{'error':>8}  result")
        row = f"{case.invalid_loss_strategy:<13}{case.fault:<15}"
        try:
            error, failed_checks = check_case(trainer, case)
        except Exception as exception:  # the ranks may be out of sync now, so no further case can run
            print(f"{row}{'':>8}  FAIL: {type(exception).__name__} on rank {trainer.global_rank}", flush=True)
            raise
        show(f"{row}{error:>8.0e}  {'FAIL: ' + ', '.join(failed_checks) if failed_checks else 'pass'}")
        failure_count += bool(failed_checks)
    show(f"{len(cases) - failure_count} of {len(cases)} passed")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
