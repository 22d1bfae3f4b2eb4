"""Measures how `DivergenceRollback` recovers from a learning rate that is too high, and its cost in a healthy run."""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

import lightning.pytorch as fork
from benchmarks import ROOT
from benchmarks.common import Hardware, import_upstream, print_table
from benchmarks.divergence_tasks import AnnealedVAE, Collapsing, Diffusion, MoCo
from benchmarks.plot import plot_divergence
from benchmarks.tasks import Characters, Forecast, MostlyZero, SmallBatches, Task
from benchmarks.workloads import WORKLOADS
from lightning.pytorch.callbacks import DivergenceRollback, ModelCheckpoint
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError

ARMS = ("no guard", "clipping", "spike_sigma", "rollback")
CHECKPOINTING_ARM = "rollback and saves"  # Saves every 30 steps, and each save runs a check.
DIVERGING_SCENARIOS = ("a burst of learning rate", "a rate that grows too high", "too high from the start")
RESULTS_PATH = ROOT / "build" / "divergence_results.json"
ONE_DEVICE = Hardware(ranks=1, parallelism="none")


def _compute_cosine_factor(index: int, batches: int) -> float:
    """Returns the learning rate's factor, which warms up for an eighth of the run and decays to 0.1."""
    return min(1, 8 * (index + 1) / batches) * (0.55 + 0.45 * math.cos(math.pi * index / batches))


SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "clean": _compute_cosine_factor,
    "a burst of learning rate": lambda index, batches: (
        _compute_cosine_factor(index, batches) * (200 if 640 <= index < 650 else 1)
    ),
    "a rate that grows too high": lambda index, batches: (
        _compute_cosine_factor(index, batches) * (1 + 59 * min(1, index / 800) ** 2)
    ),
    "too high from the start": lambda index, batches: _compute_cosine_factor(index, batches) * 60,
    # The rate jumps from zero to twice the usual peak, shortly before a check.
    "warm restarts": lambda index, _: 1 + math.cos(math.pi * (index % 190) / 190),
    "a change of task": _compute_cosine_factor,
}


def run_training(task: Task, scenario: str, arm: str, seed: int) -> dict[str, Any]:
    """Trains ``task`` once, and returns its results. The arms "no guard" and "clipping" run on upstream."""
    package = fork if arm in ("spike_sigma", "rollback", CHECKPOINTING_ARM) else import_upstream()
    losses: list[float] = []
    step_calls: list[int] = []

    def create_batch(index: int) -> Any:
        is_other_task = scenario == "a change of task" and 590 <= index < 1090
        return task.create_batch(random.Random(f"data {seed} {index}"), is_other_task)

    class Module(package.LightningModule):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.net, self.optimizer = task.build()

        def train_dataloader(self) -> Any:
            return map(create_batch, range(task.batches))

        def configure_optimizers(self) -> Any:
            return self.optimizer

        def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
            # Indexed by batch, so that an arm that skips optimizer steps gets the same rates.
            factor = SCHEDULES[scenario](batch_idx, task.batches)
            self.optimizer.param_groups[0]["lr"] = self.optimizer.defaults["lr"] * factor

        def training_step(self, batch: Any, batch_idx: int) -> Any:
            step_calls.append(batch_idx)
            return task.compute_loss(self.net, batch)[0]

        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            losses.append(outputs["loss"].item())

    trainer_options_by_arm: dict[str, dict[str, Any]] = {
        "clipping": {"gradient_clip_val": 1.0},
        "spike_sigma": {"invalid_loss_strategy": InvalidLossPolicy("never_skip", spike_sigma=6)},
        "rollback": {"callbacks": [DivergenceRollback()]},
        CHECKPOINTING_ARM: {
            "callbacks": [DivergenceRollback(), ModelCheckpoint(every_n_train_steps=30)],
            "enable_checkpointing": True,
        },
    }
    torch.manual_seed(seed)
    module = Module()
    trainer = ONE_DEVICE.create_trainer(
        package, limit_train_batches=task.batches, **trainer_options_by_arm.get(arm, {})
    )
    with suppress(InvalidLossError):  # The table marks the run as stopped.
        trainer.fit(module)
    with torch.no_grad():
        quality = task.evaluate(module.net.eval())
    return {
        "quality": quality,
        "finished": len(losses) == task.batches,
        "rollbacks": trainer.invalid_loss_stats.rollbacks if package is fork else 0,
        "reruns": len(step_calls) - len(losses),
        "batches": len(losses),
        "curve": [statistics.fmean(losses[start : start + 20]) for start in range(0, len(losses) - 19, 20)],
    }


class _ResultCache:
    """Trains each case once for every seed. Arms other than ``arms`` keep their earlier results, if any."""

    def __init__(self, arms: list[str]) -> None:
        self._arms = arms
        self._recomputed_keys = set[str]()
        self._results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}

    def get_results(self, task: Task, scenario: str, arm: str, seeds: range = range(3)) -> list[dict[str, Any]]:
        """Returns one result for each of ``seeds``, and trains the runs unless they are cached."""
        key = f"{task.name}, {scenario}, {arm}, {seeds}"
        if key not in self._results or (arm in self._arms and key not in self._recomputed_keys):
            self._results[key] = [ONE_DEVICE.run(partial(run_training, task, scenario, arm, seed)) for seed in seeds]
            self._recomputed_keys.add(key)
            RESULTS_PATH.write_text(json.dumps(self._results))
        return self._results[key]


def _format_quality(result: dict[str, Any], format_spec: str) -> str:
    quality = format(result["quality"], format_spec)
    return quality if result["finished"] else f"{quality} (stopped)"


def report_recovery(cache: _ResultCache) -> None:
    """Prints and plots each arm's results in the diverging scenarios."""
    task = Characters()
    rows = []
    clean_results = cache.get_results(task, "clean", "no guard")
    diverging_cases = [(scenario, arm) for scenario in DIVERGING_SCENARIOS for arm in (*ARMS, CHECKPOINTING_ARM)]
    for scenario, arm in [("clean", "no guard"), *diverging_cases]:
        results = cache.get_results(task, scenario, arm)
        ratio = sum(result["quality"] for result in results) / sum(result["quality"] for result in clean_results)
        qualities = ", ".join(_format_quality(result, ".3f") for result in results)
        rows.append([
            scenario,
            arm,
            qualities,
            f"{ratio:.3f}",
            ", ".join(str(result["rollbacks"]) for result in results),
        ])
    print_table(task.name, ["scenario", "arm", task.quality, "against clean", "rollbacks"], rows)
    curves = {
        scenario: {arm: [result["curve"] for result in cache.get_results(task, scenario, arm)] for arm in ARMS}
        for scenario in DIVERGING_SCENARIOS
    }
    plot_divergence(curves, [result["curve"] for result in clean_results], ROOT / "docs" / "divergence.png")


def report_new_tasks(cache: _ResultCache) -> None:
    """Prints the results on tasks that were not used to tune the callback."""
    spike_cases = [
        ("clean", "no guard"),
        (DIVERGING_SCENARIOS[0], "no guard"),
        (DIVERGING_SCENARIOS[0], CHECKPOINTING_ARM),
    ]
    collapse_cases = [
        (scenario, arm) for scenario in ("clean", "warm restarts") for arm in ("no guard", CHECKPOINTING_ARM)
    ]
    rows = []
    for task, cases in [
        (Diffusion(), spike_cases),
        (AnnealedVAE(), spike_cases),
        (MoCo(), spike_cases),
        (Collapsing(), collapse_cases),
    ]:
        for scenario, arm in cases:
            results = cache.get_results(task, scenario, arm, range(3, 6))
            qualities = ", ".join(_format_quality(result, ".3g") for result in results)
            rollbacks = ", ".join(str(result["rollbacks"]) for result in results)
            rows.append([task.name, scenario, arm, task.quality, qualities, rollbacks])
    print_table("Divergence on new tasks", ["task", "scenario", "arm", "measure", "result", "rollbacks"], rows)


def report_false_rollbacks(cache: _ResultCache) -> None:
    """Prints the numbers of reruns and rollbacks in healthy runs."""
    tuning_tasks = (Characters(), SmallBatches(), Forecast())
    held_out_tasks = (Diffusion(), AnnealedVAE(), MoCo(), MostlyZero())
    rows = []
    for group, tasks, seeds in [
        ("chose the margins", tuning_tasks, range(3)),
        ("new seeds", tuning_tasks, range(3, 6)),
        ("new tasks", held_out_tasks, range(3, 6)),
    ]:
        for task in tasks:
            scenarios = ["clean", "warm restarts", *(["a change of task"] if isinstance(task, Characters) else [])]
            for scenario in scenarios:
                results = cache.get_results(task, scenario, CHECKPOINTING_ARM, seeds)
                totals = [sum(result[key] for result in results) for key in ("batches", "reruns", "rollbacks")]
                rows.append([group, task.name, scenario, *map(str, totals)])
    print_table("False rollbacks", ["runs", "task", "scenario", "batches", "reruns", "rollbacks"], rows)


def _measure_overhead(batches: int) -> list[float]:
    """Returns the callback's CPU time divided by all other CPU time, for each snapshot interval."""
    workload = WORKLOADS["distilgpt2"]
    hook_times = [0.0]
    interval_ends = []

    class TimedRollback(DivergenceRollback):
        def on_train_epoch_start(self, *args: Any) -> None:
            interval_ends.append(time.process_time())
            self._call_timed(super().on_train_epoch_start, *args)

        def on_train_batch_start(self, *args: Any) -> None:
            self._call_timed(super().on_train_batch_start, *args)

        def on_before_optimizer_step(self, *args: Any) -> None:
            self._call_timed(super().on_before_optimizer_step, *args)

        def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
            self._call_timed(super().on_train_batch_end, trainer, *args)
            if trainer.global_step % self.every_n_steps == 0:
                interval_ends.append(time.process_time())
                hook_times.append(0.0)

        def _call_timed(self, hook: Callable, *args: Any) -> None:
            start = time.process_time()
            hook(*args)
            hook_times[-1] += time.process_time() - start

    class Module(fork.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net, self.batch = workload.build()

        def train_dataloader(self) -> Any:
            return (self.batch for _ in range(batches))

        def configure_optimizers(self) -> Any:
            return workload.optimizer(self.parameters())

        def training_step(self, batch: Any) -> Any:
            return self.net(batch)

    ONE_DEVICE.create_trainer(fork, callbacks=[TimedRollback()]).fit(Module())
    return [
        hook_time / (end - start - hook_time)
        for hook_time, start, end in zip(hook_times, interval_ends, interval_ends[1:])
    ]


def report_overhead(_: _ResultCache) -> None:
    """Prints the time that the callback adds to a healthy run."""
    overheads = ONE_DEVICE.run(partial(_measure_overhead, 301))
    rows = [
        [f"{100 * index + 1} to {100 * index + 100}", f"{overhead:.2%}"] for index, overhead in enumerate(overheads)
    ]
    print_table("distilgpt2", ["optimizer steps", "added time"], rows)


def main() -> None:
    parts = {
        "recovery": report_recovery,
        "new-tasks": report_new_tasks,
        "false-rollbacks": report_false_rollbacks,
        "cost": report_overhead,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=list(parts), default=list(parts))
    arms = (*ARMS, CHECKPOINTING_ARM)
    parser.add_argument("--arms", nargs="*", choices=arms, default=arms, help="the others keep their last results")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cache = _ResultCache(list(options.arms))
    for name in options.parts:
        parts[name](cache)


if __name__ == "__main__":
    main()
