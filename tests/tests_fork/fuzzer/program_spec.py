"""The registry of program variants, and the selection of variants from a seed."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

VARIANTS: dict[str, "ProgramVariant"] = {}


@dataclass(frozen=True)
class ProgramVariant:
    apply: Callable
    weight: float
    claims: frozenset[str]
    excludes: frozenset[str]
    distributed: bool | None

    def conflicts_with(self, other: "ProgramVariant") -> bool:
        return bool(self.claims & (other.claims | other.excludes) or self.excludes & other.claims)


def register_variant(
    claims: str = "", excludes: str = "", weight: float = 1, distributed: bool | None = None
) -> Callable:
    """Returns a decorator that registers a function which modifies a `Program`.

    The function receives the program and a `random.Random`. Its name seeds both that generator and its selection, so
    renaming it changes the program of a seed.

    Args:
        claims: Space-separated components that no other variant may claim. A variant also claims its own name.
        excludes: Space-separated components that no variant of the program may claim.
        weight: The relative frequency with which the variant is selected.
        distributed: `True` if it requires several ranks, `False` if it requires one, and `None` if either works.

    """

    def register(function: Callable) -> Callable:
        name = function.__name__
        assert name not in VARIANTS
        VARIANTS[name] = ProgramVariant(
            function, weight, frozenset([name, *claims.split()]), frozenset(excludes.split()), distributed
        )
        return function

    return register


@dataclass(frozen=True)
class ProgramSpec:
    """Determines a program. Adding or removing a variant does not change the random values of the others."""

    seed: int
    world_size: int
    variants: tuple[str, ...]

    @classmethod
    def from_seed(cls, seed: int, rank_counts: tuple[int, ...] = (1, 2)) -> "ProgramSpec":
        world_size = random.Random(f"{seed} ranks").choice(rank_counts)
        count = random.Random(f"{seed} count").randint(3, 9)
        selected: list[str] = []
        for name in sorted(
            VARIANTS, key=lambda name: random.Random(f"{seed} has {name}").expovariate(VARIANTS[name].weight)
        ):
            is_applicable = VARIANTS[name].distributed in (None, world_size > 1)
            if (
                len(selected) < count
                and is_applicable
                and not any(VARIANTS[name].conflicts_with(VARIANTS[other]) for other in selected)
            ):
                selected.append(name)
        return cls(seed, world_size, tuple(sorted(selected)))

    def with_variants(self, variants) -> "ProgramSpec":
        return replace(self, variants=tuple(sorted(variants)))

    def __str__(self) -> str:
        return f"{self.seed} {self.seed + 1} --ranks {self.world_size} --variants {','.join(self.variants) or 'none'}"
