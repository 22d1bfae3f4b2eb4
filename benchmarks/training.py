"""Compares the model quality that each way of handling faults reaches on real training tasks."""

import argparse
import json
import math
import random
import statistics
from copy import deepcopy
from functools import partial
from typing import Any

import torch

import lightning.pytorch as fork
from benchmarks import ROOT, garbage
from benchmarks.common import Hardware, import_upstream, print_table
from benchmarks.plot import plot_garbage, plot_training
from benchmarks.tasks import (
    Digits,
    Forecast,
    HugePixels,
    HugePixelsBatchNorm,
    MostlyZero,
    ScrambledText,
    SmallBatches,
    Task,
    Text,
)

ARMS = ("upstream", "0 * sum(parameters)", "nothing set", "skip_if_any", "never_skip")
NON_FINITE = (Digits, Text)
GARBAGE = (HugePixels, HugePixelsBatchNorm, SmallBatches, MostlyZero, Forecast, ScrambledText)
RESULTS = ROOT / "build" / "training.json"


def train(task: Task, arm: str, rate: float, seed: int) -> dict[str, float]:
    """Trains on this rank, and returns the measurements on rank 0. The arm "clean" is upstream without faults."""
    package = fork if arm in ("nothing set", "skip_if_any", "never_skip") else import_upstream()
    errors: list[float] = []
    used_batch_counts: list[int] = []

    def is_faulty(rank: int, index: int) -> bool:
        return random.Random(f"fault {seed} {rank} {index}").random() < rate

    def get_batch(rank: int, index: int) -> Any:
        return task.create_batch(random.Random(f"data {seed} {rank} {index}"), is_faulty(rank, index))

    def get_valid_batches(indices: range) -> list[Any]:
        return [get_batch(rank, i) for i in indices for rank in range(task.ranks) if not is_faulty(rank, i)]

    class Module(package.LightningModule):  # type: ignore[name-defined]
        max_consecutive_skips = None

        def __init__(self) -> None:
            super().__init__()
            self.net, self.optimizer = task.build()
            if package is fork and arm != "nothing set":
                self.invalid_loss_strategy = arm

        def train_dataloader(self) -> Any:
            return (get_batch(self.global_rank, index) for index in range(task.batches))

        def configure_optimizers(self) -> Any:
            return self.optimizer

        def training_step(self, batch: Any, batch_idx: int) -> Any:
            self.window = range(batch_idx + 1 - task.accumulate, batch_idx + 1)
            loss, count = task.compute_loss(self.net, batch)
            if arm == "0 * sum(parameters)" and not loss.isfinite():
                loss = 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum()
            return {"loss": loss, "loss_weight": count}

        def on_before_optimizer_step(self, optimizer: Any) -> None:
            gradient = _flatten_gradients(self.net) if self.global_rank == 0 else None
            if gradient is None or not gradient.isfinite().all():
                return
            valid_batches = get_valid_batches(self.window)
            if valid_batches and len(used_batch_counts) % task.gradient_check_interval == 0:
                errors.append(_compute_relative_error(task, self.net, gradient, valid_batches))
            used_batch_counts.append(len(valid_batches))

    torch.manual_seed(seed)
    module = Module()
    options = {"accumulate_grad_batches": task.accumulate, "limit_train_batches": task.batches}
    Hardware(ranks=task.ranks).create_trainer(package, **options).fit(module)
    if module.global_rank != 0:
        return {}
    with torch.no_grad():
        quality = task.evaluate(module.net.eval())
    used_percentage = 100 * sum(used_batch_counts) / len(get_valid_batches(range(task.batches)))
    return {"quality": quality, "used": used_percentage, "error": statistics.mean(errors) if errors else math.nan}


def _flatten_gradients(net: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in net.parameters() if parameter.grad is not None])


def _compute_relative_error(
    task: Task, net: torch.nn.Module, gradient: torch.Tensor, valid_batches: list[Any]
) -> float:
    """Returns the error of `gradient` relative to that of the mean loss over the window's valid samples."""
    net_copy = deepcopy(net)
    net_copy.zero_grad()
    losses = [task.compute_loss(net_copy, batch) for batch in valid_batches]
    (torch.stack([loss * count for loss, count in losses]).sum() / sum(count for _, count in losses)).backward()
    exact = _flatten_gradients(net_copy)
    return ((gradient - exact).norm() / exact.norm()).item()


def _summarize_runs(runs: list[dict[str, Any]]) -> list[str]:
    errors = [run["error"] for run in runs if not math.isnan(run["error"])]
    return [
        f"{statistics.mean(run['used'] for run in runs):.0f}%",
        f"{statistics.mean(errors):.2g}" if errors else "no finite gradient",
    ]


def _measure_task(task: Task, arms: list[str], previous_results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Runs the cases of a task, and prints the table. Other arms than `arms` keep their earlier results, if any."""
    if isinstance(task, GARBAGE):
        run = garbage.train
        cases = garbage.get_cases(task)
        summarize = garbage.summarize_runs
        columns = list(garbage.COLUMNS)
    else:
        run = train
        cases = [(arm, rate) for rate in task.rates for arm in ARMS]
        summarize = _summarize_runs
        columns = ["valid batches used", "gradient error"]
    results = []
    rows = []
    for arm, rate in [("clean", 0), *cases]:
        runs = [
            previous_run
            for previous_run in previous_results
            if (previous_run["arm"], previous_run["rate"]) == (arm, rate)
        ]
        if arm in arms or not runs:
            jobs = [partial(run, task, arm, rate, seed) for seed in range(task.seeds)]
            runs = [{"arm": arm, "rate": rate, **Hardware(ranks=task.ranks).run(job)} for job in jobs]
        results += runs
        qualities = [run["quality"] for run in runs]
        quality = f"{statistics.mean(qualities):.4g} ({min(qualities):.4g} to {max(qualities):.4g})"
        rows.append([f"{rate:.0%}", arm, quality, *summarize(runs)])
    print_table(f"{task.name}: {task.seeds} seeds", ["faults", "arm", f"{task.quality}: mean (range)", *columns], rows)
    return results


def main() -> None:
    tasks: dict[str, Any] = {task.name: task for task in (*NON_FINITE, *GARBAGE)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=list(tasks), default=list(tasks), help="none: only plot again")
    arms = ["clean", *ARMS, *garbage.ARMS]
    parser.add_argument("--arms", nargs="*", choices=arms, default=arms, help="the others keep their last results")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in options.tasks:
        results[name] = _measure_task(tasks[name](), options.arms, results.get(name, []))
        RESULTS.write_text(json.dumps(results))
    if all(task.name in results for task in NON_FINITE):
        plot_training(results, ROOT / "docs" / "training.png")
    if all(task.name in results for task in GARBAGE):
        plot_garbage({task: results[task.name] for task in GARBAGE if task.rates}, ROOT / "docs" / "garbage.png")


if __name__ == "__main__":
    main()
