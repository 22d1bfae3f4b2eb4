"""Runs many scenarios per launch of forked ranks, and collects the failed checks."""

import logging
import os
import warnings
from dataclasses import dataclass

from tests_fabric.helpers.ranks import RankError, collect_rank_results, run_on_ranks
from tests_fork.fault_fuzzer.checks import CHECKS
from tests_fork.fault_fuzzer.elastic_checks import ELASTIC_CHECKS
from tests_fork.fault_fuzzer.elastic_run import run_elastic_scenario
from tests_fork.fault_fuzzer.elastic_scenario import ElasticScenario
from tests_fork.fault_fuzzer.loops import TIMEOUT, get_timeout, run_scenario
from tests_fork.fault_fuzzer.reference import Reference
from tests_fork.fault_fuzzer.scenario import Scenario


@dataclass
class ScenarioFailure:
    scenario: Scenario | ElasticScenario
    errors: list

    def __str__(self):
        seed = self.scenario.seed
        option = " --elastic" if isinstance(self.scenario, ElasticScenario) else ""
        return "\n  ".join([f'make fuzz-faults ARGS="{seed} {seed + 1}{option}"', str(self.scenario), *self.errors])


def find_failures(scenarios):
    """Returns a `ScenarioFailure` for each scenario that fails a check, raises an unexpected exception or times out."""
    failures = []
    fixed_scenarios = []
    for scenario in scenarios:
        if not isinstance(scenario, ElasticScenario):
            fixed_scenarios.append(scenario)
        elif errors := _collect_elastic_errors(scenario):
            failures.append(ScenarioFailure(scenario, errors))
    for world_size in sorted({scenario.world_size for scenario in fixed_scenarios}):
        failures += _run_scenario_batch([scenario for scenario in fixed_scenarios if scenario.world_size == world_size])
    return failures


def _run_scenario_batch(scenarios):
    timeout_seconds = 2 * TIMEOUT.total_seconds() + 2 * len(scenarios)
    timeout_seconds += sum(get_timeout(scenario).total_seconds() for scenario in scenarios if scenario.worker_count)
    try:
        results = collect_rank_results(scenarios[0].world_size, lambda: _run_without_output(scenarios), timeout_seconds)
        crashes = [f"rank {rank}: {r.name}\n{r.trace}" for rank, r in enumerate(results) if isinstance(r, RankError)]
    except AssertionError as timeout_error:
        crashes = [str(timeout_error)[:200]]
    if not crashes:
        (errors,) = run_on_ranks(1, lambda: [_collect_errors(*pair) for pair in zip(scenarios, zip(*results))])
        return [
            ScenarioFailure(scenario, scenario_errors)
            for scenario, scenario_errors in zip(scenarios, errors)
            if scenario_errors
        ]
    if len(scenarios) == 1:
        return [ScenarioFailure(scenarios[0], crashes)]
    half = len(scenarios) // 2
    failures = _run_scenario_batch(scenarios[:half]) + _run_scenario_batch(scenarios[half:])
    seeds = [scenario.seed for scenario in scenarios]
    return failures or [ScenarioFailure(scenarios[0], [f"only when the seeds {seeds} share their ranks:", *crashes])]


def _run_without_output(scenarios):
    os.setsid()  # as under torchrun
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    return [run_scenario(scenario) for scenario in scenarios]


def _collect_errors(scenario, rank_results):
    return _run_checks(CHECKS, Reference(scenario), rank_results)


def _collect_elastic_errors(scenario):
    try:
        results = run_elastic_scenario(scenario)
    except AssertionError as error:  # a rank has raised an exception or timed out
        return [str(error)]
    return _run_checks(ELASTIC_CHECKS, scenario, results)


def _run_checks(checks, *arguments):
    errors = []
    for check in checks:
        try:
            check(*arguments)
        except Exception as error:  # a checkpoint that does not load can raise anything
            errors.append(f"{check.__name__}: {type(error).__name__}: {error}")
    return errors
