"""Attributes a batch's time to the fork's functions, for overheads that are below the noise of whole steps.

`cProfile` slows Python code more than kernels, so the fractions are too high on a small model. On a GPU, they show
where the host blocks, not what the device does.
"""

import cProfile
import pstats
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import lightning
from benchmarks import ROOT
from benchmarks.common import Hardware, print_table
from benchmarks.workloads import ARMS, Workload, fit_workload

Function = tuple[str, int, str]  # file, line and name

_SOURCE = ROOT / "src"
_FORK_FILES = tuple(f"/{path.relative_to(_SOURCE).as_posix()}" for path in _SOURCE.rglob("*.py"))
_CALLERS_OF_LIBRARIES = (str(Path(lightning.__file__).parent), str(ROOT / "benchmarks"))
_WARMUP_BATCHES = 3
_SHOWN_FUNCTION_COUNT = 12


def _is_fork_function(function: Function) -> bool:
    return Path(function[0]).as_posix().endswith(_FORK_FILES)


def _attribute_seconds(stats: dict[Function, Any]) -> Counter[Function]:
    """Returns the seconds spent in each of the fork's functions, including its library calls.

    Time in torch and the standard library is attributed to the nearest caller in Lightning or in the benchmark. A
    function with several callers is split by the time under each.

    """
    owners_by_function: dict[Function, dict[Function, float]] = {}

    def get_owners(function: Function) -> dict[Function, float]:
        if _is_fork_function(function) or function[0].startswith(_CALLERS_OF_LIBRARIES):
            return {function: 1.0}
        if function not in owners_by_function:
            owners_by_function[function] = {}  # ends a recursion
            fractions: dict[Function, float] = defaultdict(float)
            for caller, (*_, seconds) in stats[function][4].items():
                for owner, fraction in get_owners(caller).items():
                    fractions[owner] += fraction * seconds
            total = sum(fractions.values())
            owners_by_function[function] = {owner: fraction / total for owner, fraction in fractions.items() if total}
        return owners_by_function[function]

    seconds_by_function: Any = Counter()
    for function, (_, _, seconds, _, callers) in stats.items():
        if function in get_owners(function):
            seconds_by_function[function] += seconds
            continue
        for caller, (_, _, seconds_under_caller, _) in callers.items():
            for owner, fraction in get_owners(caller).items():
                seconds_by_function[owner] += fraction * seconds_under_caller
    return Counter({
        function: seconds for function, seconds in seconds_by_function.items() if _is_fork_function(function)
    })


def _profile_rows(hardware: Hardware, workload: Workload) -> list[list[str]]:
    arm = ARMS["default"]
    profiler = cProfile.Profile()
    batches = max(1, workload.rounds * workload.batches_per_time_slice // 3)

    def toggle_profiler(trainer: Any, module: Any, batch: Any, index: int) -> None:
        if index == _WARMUP_BATCHES:
            profiler.enable()
        elif index == _WARMUP_BATCHES + batches:
            profiler.disable()

    callback = arm.package.callbacks.LambdaCallback(on_train_batch_start=toggle_profiler)
    fit_workload(hardware, workload, arm, limit_train_batches=_WARMUP_BATCHES + batches + 1, callbacks=callback)
    stats: Any = pstats.Stats(profiler)
    fork_seconds = _attribute_seconds(stats.stats)

    def format_row(name: str, calls: int, seconds: float) -> list[str]:
        return [name, f"{calls / batches:.1f}", f"{seconds / batches * 1e3:.3f}", f"{seconds / stats.total_tt:.1%}"]

    rows = [
        format_row("the whole batch", stats.total_calls, stats.total_tt),
        format_row(
            "all of the fork's modules",
            sum(stats.stats[function][1] for function in fork_seconds),
            sum(fork_seconds.values()),
        ),
    ]
    for function, seconds in fork_seconds.most_common(_SHOWN_FUNCTION_COUNT):
        rows.append(format_row(f"`{Path(function[0]).name}:{function[2]}`", stats.stats[function][1], seconds))
    return rows


def print_profiles(hardware: Hardware, workloads: dict[str, Workload]) -> None:
    for title, workload in workloads.items():
        machine = hardware.with_parallelism(workload.parallelism)
        rows = machine.run(partial(_profile_rows, machine, workload))
        header = ["function, with the library calls that it makes", "calls", "ms", "share"]
        print_table(f"{title}: profile of the default, per batch on rank 0", header, rows)
