"""Draws the results of `benchmarks.training`."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.garbage import ARMS

_STYLES = {
    "upstream": ("#555555", "x", ":"),
    "0 * sum(parameters)": ("#D55E00", "^", "--"),
    "skip_if_any": ("#0072B2", "s", "-"),
    "never_skip": ("#009E73", "o", "-"),
}
_GARBAGE_STYLES = dict(zip(ARMS, _STYLES.values()))


def plot_training(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    accuracy, used, text = figure.subplots(1, 3)
    rates = sorted({run["rate"] for run in results["digits"]})
    for axes, key, title in [(accuracy, "quality", "test accuracy (%)"), (used, "used", "valid batches used (%)")]:
        for arm, (color, marker, line) in _STYLES.items():
            seeds = [[r[key] for r in results["digits"] if (r["arm"], r["rate"]) == (arm, rate)] for rate in rates]
            x = [100 * rate for rate in rates]
            axes.plot(x, list(map(statistics.mean, seeds)), color=color, marker=marker, linestyle=line, label=arm)
            axes.fill_between(x, list(map(min, seeds)), list(map(max, seeds)), color=color, alpha=0.15, linewidth=0)
        axes.set(title=f"Digits CNN: {title}", xlabel="corrupted batches (%)", ylim=(-3, 103))

    arms = ["clean", *_STYLES]
    for row, arm in enumerate(arms):
        losses = [run["quality"] for run in results["distilgpt2"] if run["arm"] == arm]
        color, marker, _ = _STYLES.get(arm, ("black", "d", ""))
        text.scatter(losses, [row] * len(losses), color=color, marker=marker)
    text.set(title="distilgpt2, 20% masked batches", xlabel="test loss per token, each seed (lower is better)")
    text.set_yticks(range(len(arms)), ["clean data", *_STYLES])
    text.invert_yaxis()

    for axes in (accuracy, used, text):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(*accuracy.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def plot_garbage(results: dict[Any, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(12, 2.8), layout="constrained")
    for axes, (task, runs) in zip(figure.subplots(1, len(results), sharey=True), results.items()):
        for row, arm in enumerate(["clean", *ARMS]):
            qualities = [run["quality"] for run in runs if run["arm"] == arm and (run["rate"] or arm == "clean")]
            color, marker, _ = _GARBAGE_STYLES.get(arm, ("black", "d", ""))
            axes.scatter(qualities, [row] * len(qualities), color=color, marker=marker)
        axes.set(title=f"{task.name}, {task.rates[0]:.0%} of the batches", xlabel=f"{task.quality}, each seed")
        axes.set_yticks(range(len(ARMS) + 1), ["clean data", *ARMS])
        axes.set_ylim(len(ARMS) + 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def plot_divergence(curves: dict[str, dict[str, list[list[float]]]], clean: list[list[float]], path: Path) -> None:
    """Each run is a list of mean losses over 20 batches."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True)
    for axes, (scenario, arms) in zip(panels, curves.items()):
        styles = [("black", "", "-"), *_STYLES.values()]
        for (arm, runs), (color, _, line) in zip({"clean run": clean, **arms}.items(), styles):
            for seed, losses in enumerate(runs):
                batches = range(20, 20 * len(losses) + 1, 20)
                axes.plot(batches, losses, color=color, linestyle=line, linewidth=1, label=None if seed else arm)
        axes.set(title=scenario.capitalize(), xlabel="batch", yscale="log", ylim=(1.3, 100))
        axes.set_yticks([1.5, 2, 3, 5, 10, 30, 100], ["1.5", "2", "3", "5", "10", "30", "100"])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("training loss, each seed")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
