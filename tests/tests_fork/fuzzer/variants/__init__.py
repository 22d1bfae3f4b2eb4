"""Each variant adds one behaviour of real programs. Importing a module of this package registers its variants.

To add one, write a function under `@register_variant` that modifies the `Program`. It must keep losses and gradients
finite, use only the `rng` that it is given, and access Lightning only through `program.pl`.
"""

from tests_fork.fuzzer.variants import (
    deepspeed,
    fabric,
    logs,
    loops,
    models,
    observers,
    optimizers,
    options,
    plugins,
    runs,
    settings,
    sharding,
    steps,
)

__all__ = [
    "deepspeed",
    "fabric",
    "logs",
    "loops",
    "models",
    "optimizers",
    "options",
    "plugins",
    "runs",
    "settings",
    "sharding",
    "steps",
    "observers",
]
