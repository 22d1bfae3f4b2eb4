"""Runs the parity fuzzer on a few seeds. `make fuzz` runs more."""

import pytest

from tests_fork.fuzzer.program_spec import VARIANTS, ProgramSpec
from tests_fork.fuzzer.search import Fuzzer

SEED_COUNT = 25


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_clean_programs_behave_as_on_upstream(world_size):
    """Takes the first seeds, and then those with a variant that has not been compared yet."""
    untested_variants = {name for name, variant in VARIANTS.items() if variant.distributed in (None, world_size > 1)}
    differences = []
    with Fuzzer(timeout_seconds=30) as fuzzer:
        for seed in range(1000):
            spec = ProgramSpec.from_seed(seed, (world_size,))
            if seed < SEED_COUNT or untested_variants.intersection(spec.variants):
                result = fuzzer.compare_program(spec)
                if result.kind != "discarded":
                    untested_variants.difference_update(spec.variants)
                if result.kind == "different":
                    differences.append(result)
            if seed >= SEED_COUNT and not untested_variants:
                break
    assert not differences, "\n".join(map(str, differences))
    assert not untested_variants, "every program with these variants fails on upstream"


@pytest.mark.slow
def test_rare_combinations():
    """Reads of the metrics after something has cleared them, or in a manual step, which few seeds draw."""
    with Fuzzer(timeout_seconds=30) as fuzzer:
        for spec in (
            ProgramSpec(3115, 2, ("evaluate_in_mid_fit", "log_synced_loss", "read_metrics")),
            ProgramSpec(75872, 2, ("log_synced_loss", "use_manual_optimization", "read_metrics", "set_strategy")),
            ProgramSpec(1589, 1, ("fit_twice", "log_metric_objects", "read_metrics")),
        ):
            result = fuzzer.compare_program(spec)
            assert result.kind == "same", result
