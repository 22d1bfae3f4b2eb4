"""Runs programs on the fork and on upstream, and minimizes the variants of a program that differs."""

from dataclasses import dataclass
from typing import Literal

from tests_fork.fuzzer import variants  # noqa: F401
from tests_fork.fuzzer.compare import find_first_difference
from tests_fork.fuzzer.program_spec import VARIANTS, ProgramSpec
from tests_fork.fuzzer.workers import WorkerError, WorkerPool


@dataclass
class ComparisonResult:
    spec: ProgramSpec
    kind: Literal["same", "discarded", "different"]
    summary: str = ""
    details: str = ""

    def __str__(self) -> str:
        return f'{self.kind}: make fuzz ARGS="{self.spec}"\n    {self.summary}'


class Fuzzer:
    """A context manager that owns the worker pools. `timeout_seconds` limits the duration of each program."""

    def __init__(self, timeout_seconds: float = 15) -> None:
        self._timeout_seconds = timeout_seconds
        self._workers: dict[tuple[bool, int], WorkerPool] = {}
        self._minimal_variant_sets: list[set[str]] = []

    def __enter__(self) -> "Fuzzer":
        return self

    def __exit__(self, *_: object) -> None:
        for workers in self._workers.values():
            workers.stop()

    def _run(self, spec: ProgramSpec, upstream: bool) -> list:
        key = (upstream, spec.world_size)
        return self._workers.setdefault(key, WorkerPool(*key, self._timeout_seconds)).run(spec)

    def compare_program(self, spec: ProgramSpec) -> ComparisonResult:
        try:
            expected = self._run(spec, upstream=True)
        except WorkerError as error:
            return ComparisonResult(spec, "discarded", f"on upstream, {error}", error.details)
        if not all(trace.is_finite for trace in expected):
            return ComparisonResult(spec, "discarded", "on upstream, a loss or a weight is not finite")
        if reason := max(trace.discard_reason for trace in expected):
            return ComparisonResult(spec, "discarded", f"on upstream, {reason}")
        try:
            actual = self._run(spec, upstream=False)
        except WorkerError as error:
            if error.is_unsupported and any("setting" in VARIANTS[name].claims for name in spec.variants):
                return ComparisonResult(spec, "discarded", f"on the fork, {error}")
            return ComparisonResult(spec, "different", f"on the fork, {error}", error.details)
        for rank, traces in enumerate(zip(actual, expected)):
            if difference := find_first_difference(*traces, spec.world_size):
                return ComparisonResult(spec, "different", f"rank {rank}: {difference}")
        return ComparisonResult(spec, "same")

    def shrink(self, result: ComparisonResult) -> ComparisonResult:
        """Removes variants while a difference remains. Earlier minimal variant sets are tried first, to save runs."""
        for variant_set in self._minimal_variant_sets:
            if variant_set <= set(result.spec.variants):
                reduced_result = self.compare_program(result.spec.with_variants(variant_set))
                if reduced_result.kind == "different":
                    return reduced_result
        for name in result.spec.variants:
            reduced_result = self.compare_program(result.spec.with_variants(set(result.spec.variants) - {name}))
            if reduced_result.kind == "different":
                result = reduced_result
        self._minimal_variant_sets.append(set(result.spec.variants))
        return result
