"""Sets a strategy or a policy on the fork only. It must not affect a program without invalid batches."""

import torch

from tests_fork.fuzzer.program_spec import register_variant

# These variants behave differently from upstream by design once a strategy is set.
_INCOMPATIBLE_VARIANTS = "add_conflicting_attributes use_half_precision_deepspeed"


@register_variant(weight=12, claims="setting", excludes=_INCOMPATIBLE_VARIANTS)
def set_strategy(program, rng):
    if program.is_fork:
        program.options["invalid_loss_strategy"] = rng.choice(["never_skip", "never_skip", "skip_if_any", "raise"])


@register_variant(weight=8, claims="setting", excludes=_INCOMPATIBLE_VARIANTS)
def set_recommended_policy(program, rng):
    if not program.is_fork:
        return
    options = {"bad_samples": "replace", "max_invalid_fraction": 0.2}
    if not any(name in program.variants for name in ("use_fabric_loop", *_MANUAL_VARIANTS)):
        options.update(catch=(torch.cuda.OutOfMemoryError,), uneven_inputs="pad", evaluation=True)
    if "use_unsized_data" in program.variants:
        del options["bad_samples"]
    program.options["invalid_loss_strategy"] = program.pl.utilities.InvalidLossPolicy("never_skip", **options)


_MANUAL_VARIANTS = ("use_manual_optimization", "use_two_optimizers", "switch_optimization")
