"""Measures the guard's overhead in time, collectives, host reads and memory, against upstream in the same run."""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import torch

from benchmarks.attribution import print_profiles
from benchmarks.checkpoints import time_checkpoints
from benchmarks.common import Hardware, print_table
from benchmarks.interleave import Measurement, measure_arms
from benchmarks.memory import compare_peak_memory, run_soak_test
from benchmarks.models import build_mlp
from benchmarks.workloads import ARMS, WORKLOADS, Arm, Workload

MIN_ROUNDS = 7  # fewer have no 95% interval


def _format_distribution(values: list[float], digits: int) -> str:
    """Formats the median of `values`, half the width of its 95% confidence interval, and the quartiles."""
    low, median, high = statistics.quantiles(values, n=4)
    ordered = sorted(values)
    rank_offset = round(0.98 * len(values) ** 0.5)
    margin = (ordered[len(values) // 2 + rank_offset] - ordered[len(values) // 2 - rank_offset]) / 2
    return f"{median:.{digits}f} ± {margin:.{digits}f} ({low:.2f} to {high:.2f})"


def _compute_time_ratios(arm: Measurement, base: Measurement) -> list[float]:
    return [seconds / base_seconds for seconds, base_seconds in zip(arm.seconds, base.seconds)]


def time_steps(hardware: Hardware, workloads: dict[str, Workload], arms: dict[str, Arm]) -> None:
    for title, workload in workloads.items():
        machine = hardware.with_parallelism(workload.parallelism)
        applicable = {name: arm for name, arm in arms.items() if arm.is_applicable(workload)}
        results = machine.run(partial(measure_arms, machine, workload, applicable))
        rows = [
            [
                name,
                f"{statistics.median(result.seconds) * 1e3:.2f}",
                arms[name].baseline,
                _format_distribution(_compute_time_ratios(result, results[arms[name].baseline]), 3),
                f"{result.collectives:g}",
                f"{result.host_reads:g}",
                f"{result.invalid_fraction:.1%}",
            ]
            for name, result in results.items()
        ]
        header = ["arm", "ms", "against", "ratio ± 95% (quartiles)", "collectives", "host reads", "invalid or skipped"]
        print_table(f"{title}: per batch", header, rows)


def measure_scaling(hardware: Hardware) -> None:
    base = Workload(partial(build_mlp, 10, 16), rounds=60, batches_per_time_slice=10)
    cases = {
        "20 tensors, 2 ranks": (base, 2),
        "200 tensors": (replace(base, build=partial(build_mlp, 100, 16), rounds=40), 2),
        "8 synced values": (replace(base, synced_values=8, rounds=30), 2),
        "80 synced values": (replace(base, synced_values=80, rounds=10), 2),
        "accumulation 10": (replace(base, accumulate=10), 2),
        "4 ranks": (replace(base, rounds=40), 4),
        "8 ranks": (replace(base, rounds=30), 8),
    }
    rows = []
    for title, (workload, ranks) in cases.items():
        machine = replace(hardware, ranks=ranks)
        arms = {name: ARMS[name] for name in ("upstream", "default")}
        upstream, fork = machine.run(partial(measure_arms, machine, workload, arms)).values()
        added = _format_distribution([(new - old) * 1e3 for new, old in zip(fork.seconds, upstream.seconds)], 2)
        counts = [f"{upstream.collectives:g} / {fork.collectives:g}", f"{upstream.host_reads:g} / {fork.host_reads:g}"]
        rows.append([title, f"{statistics.median(upstream.seconds) * 1e3:.2f}", added, *counts])
    header = ["case", "upstream ms", "added ms ± 95% (quartiles)", "collectives", "host reads"]
    print_table("growth: per batch, upstream / default", header, rows)


def main() -> None:
    parts = ["time", "profile", "growth", "checkpoints", "memory", "soak"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backend", choices=["gloo", "nccl"], help="by default nccl if every rank has a GPU")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), help="by default all that suit the device")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS), help="their baselines are added")
    parser.add_argument("--rounds", type=int, help="overrides each workload's number of rounds")
    args = parser.parse_args()
    gpu_count = torch.cuda.device_count() if args.device == "cuda" else 0
    if args.device == "cuda" and not gpu_count:
        parser.error("--device cuda needs a GPU, and a build of torch with CUDA")
    if args.ranks < 1:
        parser.error("--ranks must be at least 1")
    if args.rounds is not None and args.rounds < MIN_ROUNDS:
        parser.error(f"--rounds must be at least {MIN_ROUNDS}")
    hardware = Hardware(args.device, args.ranks, args.backend or ("nccl" if gpu_count >= args.ranks else "gloo"))
    applicable = [name for name, workload in WORKLOADS.items() if gpu_count or not workload.needs_gpu]
    if inapplicable := set(args.workloads or ()).difference(applicable):
        parser.error(f"{', '.join(sorted(inapplicable))} can only run with --device cuda")
    workloads = {name: WORKLOADS[name] for name in args.workloads or applicable}
    if args.rounds is not None:
        workloads = {name: replace(workload, rounds=args.rounds) for name, workload in workloads.items()}
    selected_arms = {"upstream", *args.arms, *(ARMS[name].baseline for name in args.arms)}
    arms = {name: arm for name, arm in ARMS.items() if name in selected_arms}

    print(f"{hardware}, torch {torch.__version__}")
    if "time" in args.parts:
        time_steps(hardware, workloads, arms)
    if "profile" in args.parts:
        print_profiles(hardware, workloads)
    if "growth" in args.parts:
        measure_scaling(replace(hardware, backend="gloo") if gpu_count < 8 else hardware)
    if "checkpoints" in args.parts:
        time_checkpoints(hardware)
    if "memory" in args.parts:
        compare_peak_memory(
            hardware, {name: workload for name, workload in workloads.items() if workload.is_large}, arms
        )
    if "soak" in args.parts:
        run_soak_test(hardware)


if __name__ == "__main__":
    main()
