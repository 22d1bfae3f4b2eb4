"""DeepSpeed, whose accumulation windows span epochs and whose optimizers do not expose `parameter.grad`."""

import warnings

from tests_fork.fuzzer.program_spec import register_variant
from tests_pytorch.helpers.deepspeed import HAS_DEEPSPEED, create_cpu_strategy, import_deepspeed

_FAIL_ON_UPSTREAM = "script backward run_backward_in_step"
register_deepspeed_variant = (
    register_variant(distributed=True, claims="sharding", excludes=_FAIL_ON_UPSTREAM)
    if HAS_DEEPSPEED
    else lambda function: function
)


def _configure_deepspeed(program, rng, stage, **options):
    library = import_deepspeed()
    # An earlier program may have destroyed the process group that these two refer to.
    library.comm.comm.cdb = None
    library.utils.groups._WORLD_GROUP = None
    base = program.pl.strategies.DeepSpeedStrategy
    config = {"gradient_clipping": rng.choice([0.0, 0.1])}

    def create_strategy():
        warnings.filterwarnings("ignore", module=r"torch\.jit\.")  # a lazy import warns once per process
        return create_cpu_strategy(base, stage, config=config, mixins=program.strategy_mixins, **options)

    def check_window(module, batch, batch_idx):
        size = module.trainer.accumulate_grad_batches
        if program.has_explicit_strategy and batch_idx % size == 0 and module.trainer.model.micro_steps % size:
            program.trace.discard_reason = "the loop clears the gradients in the middle of the engine's window"

    program.strategy = create_strategy
    program.add_hook("on_train_batch_start", check_window)


@register_deepspeed_variant
def use_deepspeed(program, rng):
    _configure_deepspeed(program, rng, rng.randint(0, 3))


@register_deepspeed_variant
def use_half_precision_deepspeed(program, rng):
    """The larger scale overflows in the first steps."""
    program.options["precision"] = rng.choice(["16-mixed", "bf16-mixed"])
    _configure_deepspeed(
        program, rng, rng.randint(0, 3), initial_scale_power=rng.choice([4, 18]), hysteresis=1, loss_scale_window=2
    )


@register_deepspeed_variant
def use_deepspeed_offload(program, rng):
    _configure_deepspeed(program, rng, rng.randint(2, 3), offload_optimizer=True)
