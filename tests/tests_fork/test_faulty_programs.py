"""Runs the fault fuzzer on a few seeds. `make fuzz-faults` runs more."""

import pytest

from lightning.fabric.invalid_loss.buffer_rollback import _BufferRollback
from lightning.pytorch.loops.invalid_loss.metrics import _MetricSnapshot
from lightning.pytorch.loops.resume import resharding
from tests_fork.fault_fuzzer.elastic_scenario import ElasticScenario, Segment, draw_elastic_scenario
from tests_fork.fault_fuzzer.scenario import Scenario, draw_scenario
from tests_fork.fault_fuzzer.search import find_failures

SEED_COUNT = 12


def test_programs_with_faults_lose_nothing():
    failures = find_failures([draw_scenario(seed) for seed in range(SEED_COUNT)])
    assert not failures, "\n".join(map(str, failures))


@pytest.mark.parametrize("seed", range(3))
def test_programs_that_change_their_layout_lose_nothing(seed):
    failures = find_failures([draw_elastic_scenario(seed)])
    assert not failures, str(failures[0])


def test_broken_resharding_is_detected(monkeypatch):
    segments = (Segment(1, 6, interruption="kill", batch_count=6), Segment(1, 4))
    monkeypatch.setattr(resharding, "_draw_order", lambda order, _: list(range(order["size"])))
    (failure,) = find_failures([ElasticScenario(0, segments, epoch_count=1)])
    assert [error.partition(":")[0] for error in failure.errors] == ["check_coverage", "check_repeats"]


@pytest.mark.slow
def test_signals_that_reach_the_workers_lose_nothing():
    interruptions = {(0, 0): ("sigterm_group", 0), (0, 4): ("sigterm_all", 0)}
    options = {"lengths": (8,), "window_size": 4, "faults": {(0, 1): "nan_input"}, "interruptions": interruptions}
    scenario = Scenario(0, policy={"strategy": "never_skip"}, worker_count=1, start_method="forkserver", **options)
    failures = find_failures([scenario])
    assert not failures, str(failures[0])


@pytest.mark.parametrize(
    ("owner", "method", "fault", "expected_message"),
    [
        (_BufferRollback, "_restore_statistics", "inf_loss", "check_state"),
        (_BufferRollback, "_restore_layers", "nan_input", "check_samples"),
        (_MetricSnapshot, "restore_nonfinite", "nan_input", "metrics"),
    ],
)
def test_broken_rollback_is_detected(monkeypatch, owner, method, fault, expected_message):
    components = {"layers": ("batch_norm", "codebook"), "metrics": ("error",)}
    scenario = Scenario(0, policy={"strategy": "never_skip"}, lengths=(6,), faults={(0, 4): fault}, **components)
    monkeypatch.setattr(owner, method, lambda *_, **__: None)
    (failure,) = find_failures([scenario])
    assert expected_message in failure.errors[0]
