"""The fuzzer detects each kind of injected difference, and continues after a worker fails."""

import os
import time
import warnings

import pytest

from tests_fork.fuzzer.compare import EARLY_READ, find_first_difference
from tests_fork.fuzzer.program_spec import VARIANTS, ProgramSpec, ProgramVariant
from tests_fork.fuzzer.search import Fuzzer
from tests_fork.fuzzer.trace import Trace
from tests_fork.fuzzer.workers import WorkerError, WorkerPool

INJECTED_DIFFERENCES = {
    "weights": lambda module: module.last.bias.data.add_(1e-6),
    "metrics": lambda module: module.log("extra", 1.0),
    "warns": lambda module: warnings.warn("injected"),
    "ZeroDivisionError": lambda module: 1 / 0,
    "exited": lambda module: os._exit(1),
    "hang": lambda module: time.sleep(60),
}


@pytest.fixture
def inject_difference(monkeypatch):
    def add_variant(name, hook, action, on_fork=True):
        def apply(program, rng):
            if ("+" in program.pl.__version__) == on_fork:
                program.add_hook(hook, action)

        monkeypatch.setitem(VARIANTS, name, ProgramVariant(apply, 1, frozenset(), frozenset(), None))

    return add_variant


@pytest.mark.slow
def test_injected_differences_are_detected(inject_difference):
    for name, action in INJECTED_DIFFERENCES.items():
        inject_difference(name, "on_train_end" if name == "weights" else "on_train_epoch_end", action)
    inject_difference("checkpoint", "on_save_checkpoint", lambda module, checkpoint: checkpoint.update(extra=1))
    inject_difference("broken", "on_train_start", INJECTED_DIFFERENCES["ZeroDivisionError"], on_fork=False)

    with Fuzzer() as fuzzer:
        for name in [*INJECTED_DIFFERENCES.keys() - {"hang"}, "checkpoint"]:
            result = fuzzer.compare_program(
                ProgramSpec(0, 1, ("add_model_checkpoint", name) if name == "checkpoint" else (name,))
            )
            assert result.kind == "different"
            assert name in result.summary
        assert fuzzer.compare_program(ProgramSpec(0, 2, ("broken",))).kind == "discarded"
        assert fuzzer.compare_program(ProgramSpec(0, 2, ("accumulate_gradients", "record_module_hooks"))).kind == "same"
        assert fuzzer.shrink(
            fuzzer.compare_program(ProgramSpec(0, 1, ("clip_gradients", "add_scheduler", "warns")))
        ).spec.variants == ("warns",)

    with pytest.raises(WorkerError, match="timed out"):
        WorkerPool(upstream=False, world_size=1, timeout_seconds=0.3).run(ProgramSpec(0, 1, ("hang",)))


@pytest.mark.parametrize(
    ("label", "name", "value", "world_size", "is_allowed"),
    [
        (EARLY_READ, "loss", 5.0, 2, True),
        (EARLY_READ, "loss", 5.0, 1, False),
        (EARLY_READ, "other", 5.0, 2, False),
        ("metrics", "loss", 5.0, 2, False),
        ("metrics", "loss", 1 + 1e-7, 3, True),
        ("metrics", "loss", 1 + 1e-7, 2, False),
        ("metrics", "loss_epoch", 0.95, 2, True),
        ("metrics", "loss_step", 0.95, 2, False),
        ("weights", "loss", 1 + 1e-7, 3, False),
    ],
)
def test_tolerances_apply_only_to_documented_differences(label, name, value, world_size, is_allowed):
    metadata = {"synced_before_backward": {"loss"}, "synced_means": {"loss_epoch"}, "has_uneven_batch_sizes": True}
    fork, upstream = (Trace([(label, {name: number})], **metadata) for number in (value, 1.0))
    assert (find_first_difference(fork, upstream, world_size) is None) == is_allowed
