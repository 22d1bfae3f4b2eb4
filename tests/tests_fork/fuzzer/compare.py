"""Finds the first difference between two traces that the README does not list.

Hooks receive copies of step outputs, which `trace.to_builtin` ignores. The fork also warns if it disables the guard or
cannot resume exactly. `_get_tolerance` defines the other allowed differences.
"""

import math
from itertools import zip_longest
from typing import Any

from tests_fork.fuzzer.trace import Trace

EARLY_READ = "metrics before backward"
# The hooks that run inside a manual training step after its backward call has started.
MANUAL_STEP_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


def _get_tolerance(label: str, name: str, upstream: Trace, world_size: int) -> float:
    """Returns the relative error that is allowed in a logged value."""
    if world_size == 1:
        return 0
    base_name = name.removesuffix("_step").removesuffix("_epoch")
    if label == EARLY_READ and base_name in upstream.synced_before_backward:
        return math.inf  # it is reduced only after backward, so until then even its dtype is the last step's
    if label.removeprefix("metrics in ") in MANUAL_STEP_HOOKS and base_name in upstream.synced_in_manual_step:
        return math.inf  # it is reduced when the step returns
    if upstream.has_uneven_batch_sizes and name in upstream.synced_means:
        return 0.2  # upstream rounds the ranks' mean number of samples down, and that is at least 5 here
    return 1e-6 if world_size > 2 else 0  # the last bit of a sum depends on its order


def _find_value_difference(actual: Any, expected: Any, tolerance: float, path: str) -> str | None:
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            extra = sorted(actual.keys() - expected.keys())
            missing = sorted(expected.keys() - actual.keys())
            return f"{path}: the fork adds {extra} and lacks {missing}"
        comparisons = [(actual[key], expected[key], f"{path}[{key!r}]") for key in expected]
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        comparisons = [(*pair, f"{path}[{index}]") for index, pair in enumerate(zip(actual, expected))]
    else:
        is_equal = repr(actual) == repr(expected)
        if not is_equal and tolerance and isinstance(actual, float) and isinstance(expected, float):
            is_equal = math.isclose(actual, expected, rel_tol=tolerance, abs_tol=min(tolerance, 1e-6))
        return None if is_equal else f"{path}: {actual!r:.200} on the fork, {expected!r:.200} on upstream"
    for actual_item, expected_item, item_path in comparisons:
        if difference := _find_value_difference(actual_item, expected_item, tolerance, item_path):
            return difference
    return None


def find_first_difference(fork: Trace, upstream: Trace, world_size: int) -> str | None:
    """Returns a description of the first difference between `fork` and `upstream`, or `None`."""
    events = zip_longest(fork.events, upstream.events, fillvalue=("the end", None))
    for position, ((label, actual), (expected_label, expected)) in enumerate(events):
        if label != expected_label:
            return f"event {position} is '{label}' on the fork, and '{expected_label}' on upstream"
        if actual == expected:
            continue
        location = f"event {position}, {label}"
        if label.startswith("metrics") and actual.keys() == expected.keys():
            comparisons = []
            for name, value in expected.items():
                # After an epoch, the unsuffixed name of a value with `on_step=True` refers to its epoch value.
                resolved_name = f"{name}_epoch" if expected.get(f"{name}_epoch") == value else name
                if (tolerance := _get_tolerance(label, resolved_name, upstream, world_size)) < math.inf:
                    comparisons.append((actual[name], value, tolerance, f"{location}[{name!r}]"))
        else:
            comparisons = [(actual, expected, 1e-6 if world_size > 2 and "checkpoint" in label else 0, location)]
        if difference := next(filter(None, (_find_value_difference(*comparison) for comparison in comparisons)), None):
            return difference
    for warning in sorted(fork.warnings ^ upstream.warnings):
        if "invalid losses are not fully handled" in warning or "You're resuming from a checkpoint" in warning:
            continue
        return f"only {'the fork' if warning in fork.warnings else 'upstream'} warns: {warning:.300}"
    return None
