"""Optimizers, schedulers, and overrides of `optimizer_step`."""

import torch
from torch.optim import SGD

from tests_fork.fuzzer.program_spec import register_variant


@register_variant(weight=3, claims="optimizer")
def use_builtin_optimizer(program, rng):
    program.optimizer = rng.choice([
        lambda parameters: torch.optim.AdamW(parameters, 0.01),
        lambda parameters: torch.optim.Adam(parameters, 0.01, foreach=True),
        lambda parameters: torch.optim.RMSprop([{"params": parameters[:1], "lr": 0.02}, {"params": parameters[1:]}]),
        lambda parameters: SGD(parameters[2:], 0.05),
    ])


@register_variant(claims="optimizer", excludes="manual sharding scaler")
def use_lbfgs(program, rng):
    # With a tolerance or a line search, the ranks would evaluate the closure unequally often.
    line_search = rng.choice([None, "strong_wolfe"]) if program.world_size == 1 else None
    options = {"max_iter": 2, "tolerance_grad": -1, "tolerance_change": -1, "line_search_fn": line_search}
    program.optimizer = lambda parameters: torch.optim.LBFGS(parameters, 0.1, **options)


@register_variant(claims="optimizer", excludes="manual")
def call_closure_twice(program, rng):
    class TwoClosureCallsSGD(SGD):
        def step(self, closure):
            first = closure()
            program.trace.add("closure", first)
            super().step(closure)
            return first

    program.optimizer = lambda parameters: TwoClosureCallsSGD(parameters, 0.05, 0.5)


@register_variant(weight=2, claims="optimizer", excludes="manual sharding scaler")
def use_sam_optimizer(program, rng):
    """Perturbs the weights between two closure calls, or before the only one."""
    should_perturb_first = rng.random() < 0.5

    class SharpnessAwareSGD(SGD):
        def step(self, closure):
            loss = None if should_perturb_first else closure()
            perturbations = [(p, 0.05 * p.grad.sign()) for p in self.param_groups[0]["params"] if p.grad is not None]
            for parameter, perturbation in perturbations:
                parameter.data.add_(perturbation)
            perturbed_loss = closure()
            for parameter, perturbation in perturbations:
                parameter.data.sub_(perturbation)
            super().step()
            return perturbed_loss if loss is None else loss

    program.optimizer = lambda parameters: SharpnessAwareSGD(parameters, 0.05)


@register_variant(weight=2, claims="optimizer", excludes="sharding scaler")
def use_master_weights(program, rng):
    class MasterWeightsSGD(SGD):
        def __init__(self, parameters):
            self.model_parameters = parameters
            super().__init__([parameter.detach().to(torch.float64, copy=True) for parameter in parameters], 0.05, 0.5)

        def zero_grad(self, set_to_none=True):
            for parameter in self.model_parameters:
                parameter.grad = None

        def step(self, closure=None):
            loss = closure and closure()
            pairs = list(zip(self.model_parameters, self.param_groups[0]["params"]))
            for parameter, master in pairs:
                master.grad = None if parameter.grad is None else parameter.grad.double()
            super().step()
            for parameter, master in pairs:
                parameter.data.copy_(master)
            return loss

    program.optimizer = MasterWeightsSGD


@register_variant(claims="optimizer")
def add_conflicting_optimizer_attributes(program, rng):
    as_property = rng.random() < 0.5

    class NameCollisionSGD(SGD):
        step_was_skipped = property(lambda self: "mine") if as_property else "mine"
        scaler = 2.0
        skipped = 7

    program.optimizer = lambda parameters: NameCollisionSGD(parameters, 0.05)
    program.add_hook(
        "on_train_batch_end", lambda module, *_: program.trace.add("name", module.optimizers().step_was_skipped)
    )


@register_variant(claims="optimizer", excludes="manual")
def catch_errors_in_optimizer(program, rng):
    class CatchAllSGD(SGD):
        def step(self, closure=None):
            try:
                return super().step(closure)
            except BaseException as error:
                program.trace.add("caught", error)
                raise
            finally:
                program.trace.add("stepped")

    program.optimizer = lambda parameters: CatchAllSGD(parameters, 0.05)


@register_variant(weight=4, claims="optimizer_step", excludes="manual")
def override_optimizer_step(program, rng):
    kind = rng.choice(["raw", "raw after closure", "closure first", "every other", "two steps", "warm-up", "by hand"])

    @program.add_module_mixin
    class OptimizerStepMixin:
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            if kind == "warm-up":
                optimizer.param_groups[0]["lr"] = 0.01 * min(self.global_step + 1, 4)
            if kind in ("raw", "warm-up", "two steps") or (kind == "every other" and batch_idx % 2):
                for _ in range(1 + (kind == "two steps")):
                    (optimizer.optimizer if kind == "raw" else optimizer).step(closure=closure)
                return
            loss = closure()
            if kind == "by hand":
                for parameter in self.parameters():
                    if parameter.grad is not None:
                        parameter.data.sub_(parameter.grad.sign() / 100)
            elif kind != "every other":
                (optimizer if kind == "closure first" else optimizer.optimizer).step(closure=lambda: loss)


@register_variant(
    weight=2,
    claims="optimizer_step retry",
    excludes="manual sharding accumulation middle use_static_graph add_unusual_tensors",
)
def retry_on_one_rank(program, rng):
    """DDP broadcasts buffers in each forward pass, so a model with buffers cannot do this."""
    location = (rng.randrange(program.world_size), rng.randrange(3))
    program.ddp["broadcast_buffers"] = False

    @program.add_module_mixin
    class RetryMixin:
        has_failed = False

        def training_step(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == location and not self.has_failed:
                self.has_failed = True
                raise MemoryError
            return super().training_step(batch, batch_idx)

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            try:
                optimizer.step(closure=closure)
            except MemoryError:
                optimizer.step(closure=closure)


@register_variant(excludes="manual sharding scheduler")
def replace_optimizer(program, rng):
    def replace(module):
        if module.current_epoch == 1:
            module.trainer.optimizers = [torch.optim.Adagrad(module.parameters(), 0.05)]

    program.add_hook("on_train_epoch_start", replace)


@register_variant(weight=4, claims="scheduler")
def add_scheduler(program, rng):
    config = {"interval": rng.choice(["step", "step", "epoch"]), "frequency": rng.choice([1, 1, 2, 3])}
    program.scheduler = lambda optimizer: {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), **config}
    if rng.random() < 0.3:

        @program.add_module_mixin
        class StepsScheduler:
            def lr_scheduler_step(self, scheduler, metric):
                program.trace.add("scheduler", self.global_step)
                scheduler.step()
