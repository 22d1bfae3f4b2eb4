"""The result of a run on one rank, for both the fork and the reference."""

from dataclasses import dataclass, field

COUNTER_NAMES = (
    "invalid_batches",
    "skipped_updates",
    "reweighted_updates",
    "invalid_evaluation_batches",
    "broken_streams",
    "lost_batches",
    "dropped_samples",
)


@dataclass
class RunResult:
    error: str | None = None  # why the run ended early
    trained_samples: list = field(default_factory=list)  # the samples of each applied update
    counts: dict = field(default_factory=lambda: dict.fromkeys(COUNTER_NAMES, 0))
    states: list = field(default_factory=list)  # one entry per epoch, as in `metrics` and `validation`
    metrics: list = field(default_factory=list)
    validation: list = field(default_factory=list)
    average: dict | None = None
    files: dict = field(default_factory=dict)  # the bytes of each checkpoint that remains
    has_saved: bool = False
    leaked_worker_count: int = 0

    def __deepcopy__(self, memo):
        return self  # `WeightAveraging` copies the module that holds this
