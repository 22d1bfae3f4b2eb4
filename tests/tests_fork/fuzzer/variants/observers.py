"""Variants that only observe. Overriding a hook or reading a metric can still change the code path."""

import inspect

from tests_fork.fuzzer.compare import EARLY_READ
from tests_fork.fuzzer.program_spec import register_variant

BEFORE_BACKWARD = ["on_train_batch_start", "step", "on_before_zero_grad", "on_before_backward"]
AFTER_BACKWARD = ["on_after_backward", "on_before_optimizer_step", "on_train_batch_end"]
AROUND_BATCHES = ["on_train_start", "on_train_epoch_start", "on_train_epoch_end"]
_MODULE_HOOKS = [
    *(hook for hook in BEFORE_BACKWARD + AFTER_BACKWARD + AROUND_BATCHES if hook != "step"),
    *("setup", "on_fit_start", "on_train_end", "on_fit_end", "teardown", "on_load_checkpoint"),
    *("on_before_batch_transfer", "on_after_batch_transfer", "on_validation_start", "on_validation_model_zero_grad"),
]


def _record_hook_call(program, label, module, arguments):
    trainer = module.trainer
    state = {"arguments": arguments, "step": trainer.global_step, "epoch": trainer.current_epoch}
    if label.endswith(tuple(AFTER_BACKWARD)):
        state["gradients"] = [parameter.grad for parameter in module.parameters()]
        state["lr"] = [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers]
    program.trace.add(label, state)


@register_variant(weight=10)
def record_module_hooks(program, rng):
    for hook in _MODULE_HOOKS:
        # What is in a checkpoint is compared at the end, without its version.
        record_call = lambda module, *args, hook=hook: _record_hook_call(
            program, hook, module, "checkpoint" in hook or args
        )
        program.add_hook(hook, record_call)


@register_variant(weight=10)
def record_callback_hooks(program, rng):
    def create_hook(hook):
        def method(self, trainer, pl_module, *args, **kwargs):
            _record_hook_call(program, f"callback's {hook}", pl_module, "checkpoint" in hook or [args, kwargs])

        return method

    callbacks = program.pl.callbacks
    hooks = inspect.signature(callbacks.LambdaCallback).parameters
    program.callbacks.append(type("Watcher", (callbacks.Callback,), {hook: create_hook(hook) for hook in hooks}))


@register_variant(weight=5)
def read_metrics(program, rng):
    source = rng.choice(["callback_metrics", "callback_metrics", "logged_metrics", "progress_bar_metrics"])
    for hook in rng.sample(BEFORE_BACKWARD + AFTER_BACKWARD + AROUND_BATCHES, 3):
        label = EARLY_READ if hook in BEFORE_BACKWARD else f"metrics in {hook}"
        program.add_hook(
            hook, lambda module, *_, label=label: program.trace.add(label, getattr(module.trainer, source))
        )


@register_variant(weight=5, excludes="pass_iterator_to_step")  # the callback does not support it
def add_divergence_rollback(program, rng):
    """Adds the callback on the fork only, so a rerun of a step appears as a difference in the trace."""
    losses = []

    def discard_if_it_diverges(module, loss, index):
        if value := abs(loss.item()):
            losses.append(value)
            if value > 10 * losses[0]:
                program.trace.discard_reason = "its loss grows tenfold"

    program.add_hook("on_train_start", lambda _: losses.clear())
    program.add_hook("step", discard_if_it_diverges)
    if callback := getattr(program.pl.callbacks, "DivergenceRollback", None):
        every_n_steps = rng.choice([1, 2, 3, 100])
        program.callbacks.append(lambda: callback(every_n_steps))
