"""Draws an elastic scenario: a job whose world size, batch size and accumulation change between restarts."""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

SAMPLER_KINDS = ("sequential", "shuffled", "generator", "subset", "distributed", "stateful")
INTERRUPTION_KINDS = ("sigterm", "sigterm_in_validation", "kill")


class Segment(NamedTuple):
    """One launch of the job. `interruption` takes effect once `batch_count` training batches have run in it."""

    world_size: int
    batch_size: int
    accumulation: int = 1
    interruption: str | None = None
    batch_count: int = 0
    signalled_rank: int = 0


@dataclass
class ElasticScenario:
    """A job on the samples `range(sample_count)`. Its faults are keyed by sample, so they are valid in every layout."""

    seed: int
    segments: tuple
    sample_count: int = 72
    epoch_count: int = 2
    sampler: str = "shuffled"
    worker_count: int = 0
    drop_last: bool = False
    limit_train_batches: int | float = 1.0
    val_check_interval: int | float = 1.0
    save_interval: int = 1
    policy: dict = field(default_factory=dict)  # empty if the strategy is unset
    nan_samples: frozenset = frozenset()
    unreadable_samples: frozenset = frozenset()

    def get_epoch_sample_count(self, segment):
        """Returns how many distinct samples a complete epoch has in the layout of `segment`."""
        rank_sample_count = math.ceil(self.sample_count / segment.world_size)
        round_count = math.floor if self.drop_last else math.ceil
        batch_count = round_count(rank_sample_count / segment.batch_size)
        if isinstance(self.limit_train_batches, int):
            batch_count = min(batch_count, self.limit_train_batches)
        else:
            batch_count = int(batch_count * self.limit_train_batches)
        return min(batch_count * segment.batch_size * segment.world_size, self.sample_count)


def draw_elastic_scenario(seed):
    rng = random.Random(f"elastic {seed}")
    scenario = ElasticScenario(
        seed,
        _draw_segments(rng),
        sample_count=rng.randint(72, 110),
        sampler=rng.choice(SAMPLER_KINDS),
        worker_count=int(rng.random() < 0.15),
        drop_last=rng.random() < 0.3,
        limit_train_batches=rng.choices([1.0, 0.5, rng.randint(4, 8)], [4, 1, 2])[0],
        val_check_interval=rng.choice([1.0, 1.0, 0.5, 2]),
        save_interval=rng.randint(1, 3),
    )
    samples = range(scenario.sample_count)
    scenario.nan_samples = frozenset(rng.sample(samples, rng.randint(0, 2)))
    if rng.random() < 0.7:
        scenario.policy["strategy"] = rng.choice(["never_skip", "skip_if_any"])
        if rng.random() < 0.6:
            scenario.policy["bad_samples"] = rng.choice(["drop", "replace"])
            scenario.unreadable_samples = frozenset(rng.sample(samples, rng.randint(1, 3)))
    return scenario


def _draw_segments(rng):
    """Returns two or three interrupted segments and a final one. Each may keep any part of the previous layout."""
    layout = {}
    segments = []
    interruptions = rng.choices(INTERRUPTION_KINDS, [2, 1, 2], k=rng.randint(2, 3))
    for interruption in [*interruptions, None]:
        for name, (minimum, maximum) in {"world_size": (1, 3), "batch_size": (2, 6), "accumulation": (1, 3)}.items():
            if name not in layout or rng.random() < 0.7:
                layout[name] = rng.randint(minimum, maximum)
        signalled_rank = rng.randrange(layout["world_size"])
        segments.append(
            Segment(**layout, interruption=interruption, batch_count=rng.randint(1, 8), signalled_rank=signalled_rank)
        )
    return tuple(segments)
