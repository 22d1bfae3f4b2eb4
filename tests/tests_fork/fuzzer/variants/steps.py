"""The loss, the step's output, the backward pass and manual optimization."""

from collections import namedtuple
from dataclasses import dataclass

import torch

from tests_fork.fuzzer.program_spec import register_variant


@register_variant(weight=3, claims="output")
def return_nested_output(program, rng):
    pair = namedtuple("Pair", "left right")

    @dataclass
    class Extra:
        rows: torch.Tensor

    weight = rng.choice([0, -1, "heavy", torch.ones(2)])
    key = "weight" if program.has_explicit_strategy else "loss_weight"  # an ordinary key while the strategy is unset

    @program.add_module_mixin
    class NestedOutputMixin:
        def create_output(self, loss, batch):
            tagged = batch * 2
            nested = [batch[0]]
            tagged.origin = "camera"
            for _ in range(5):
                nested = [nested]
            extras = {"pair": pair(batch[0], None), "extra": Extra(batch.t()), "wide": batch[0, :1].expand(9)}
            return {"loss": loss, key: weight, "tagged": tagged, "nested": nested, **extras}

    def record_outputs(module, outputs, *_):
        program.trace.add("outputs", [outputs, getattr(outputs["tagged"], "origin", None), outputs["wide"].stride()])

    program.add_hook("on_train_batch_end", record_outputs)


@register_variant(weight=2)
def return_unusual_loss(program, rng):
    transform = rng.choice([
        lambda loss, index: loss.reshape(1),
        lambda loss, index: loss.double(),
        lambda loss, index: loss * (index % 2),
        lambda loss, index: loss - 1e30,
        lambda loss, index: loss * 1e-30,
    ])

    @program.add_module_mixin
    class LossTransformMixin:
        def compute_loss(self, batch, index):
            return transform(super().compute_loss(batch, index), index)


@register_variant(weight=0.5, claims="clipping", excludes="manual sharding precision optimizer backward optimizer_step")
def enlarge_gradients(program, rng):
    """Each gradient element is finite, but the gradient norm overflows."""
    program.options.update(gradient_clip_val=0.1, gradient_clip_algorithm="value")

    @program.add_module_mixin
    class LossScalingMixin:
        def compute_loss(self, batch, index):
            return super().compute_loss(batch, index) * 1e25


@register_variant(distributed=True, excludes="sharding retry")
def compute_loss_across_ranks(program, rng):
    @program.add_module_mixin
    class AllGatherLossMixin:
        def compute_loss(self, batch, index):
            gathered = self.all_gather(self.last.bias * batch.mean(), sync_grads=True)
            return super().compute_loss(batch, index) + gathered.square().mean()


@register_variant(excludes="sharding")
def add_gradient_penalty(program, rng):
    @program.add_module_mixin
    class GradientPenaltyMixin:
        def compute_loss(self, batch, index):
            inputs = batch.detach().requires_grad_()
            (input_gradient,) = torch.autograd.grad(self.first(inputs).sin().sum(), inputs, create_graph=True)
            return super().compute_loss(batch, index) + input_gradient.square().mean()


@register_variant(weight=3, claims="backward keeps_tensors", excludes="manual")
def run_two_stage_backward(program, rng):
    second_stage_location = rng.choice(["tensor hook", "backward", "on_after_backward", "on_before_optimizer_step"])
    misses_hook = {"override_optimizer_step", "accumulate_gradients", "schedule_accumulation"}.intersection(
        program.variants
    )
    is_mixed = "add_conditional_parameter" in program.variants
    if (
        second_stage_location == "on_before_optimizer_step"
        and program.has_explicit_strategy
        and (misses_hook or is_mixed)
    ):
        second_stage_location = "on_after_backward"  # as docs/limits.md asks

    def check_last_batch(module, *_):
        if program.has_explicit_strategy and second_stage_location.startswith("on_") and module.pending is not None:
            program.trace.discard_reason = "the second stage is in a hook that is not called, so a loss has no gradient"

    program.add_hook("on_train_batch_end", check_last_batch)

    @program.add_module_mixin
    class TwoStageBackwardMixin:
        pending = None

        def compute_loss(self, batch, index):
            loss = super().compute_loss(batch, index)
            leaf = loss.detach().requires_grad_()
            self.pending = (loss, leaf)
            if second_stage_location == "tensor hook":
                leaf.register_hook(loss.backward)
            return leaf * 1

        def run_second_stage(self, *_):
            (loss, leaf) = self.pending
            self.pending = None
            loss.backward(leaf.grad)

    if second_stage_location == "backward":

        @program.add_module_mixin
        class SecondStageMixin:
            def backward(self, loss, *args, **kwargs):
                super().backward(loss, *args, **kwargs)
                self.run_second_stage()

    elif second_stage_location != "tensor hook":
        program.add_hook(second_stage_location, lambda module, *_: module.run_second_stage())


@register_variant(claims="backward zero_grad", excludes="manual precision")
def run_backward_in_step(program, rng):
    if program.has_explicit_strategy and "use_custom_optimization_loop" in program.variants:
        return  # that may clear this gradient, and a loss without one is then invalid

    @program.add_module_mixin
    class BackwardInStepMixin:
        def compute_loss(self, batch, index):
            self.zero_grad()
            loss = super().compute_loss(batch, index)
            loss.backward()
            return loss.detach()

        def backward(self, *args, **kwargs):
            pass

        def optimizer_zero_grad(self, *args):
            pass


@register_variant(weight=2, claims="backward", excludes="manual")
def override_backward(program, rng):
    kind = rng.choice(["retain", "scaled", "inputs", "assigned"])

    @program.add_module_mixin
    class CustomBackwardMixin:
        def backward(self, loss, *args, **kwargs):
            trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
            if kind == "assigned":
                for parameter, grad in zip(trainable, torch.autograd.grad(loss, trainable, allow_unused=True)):
                    parameter.grad = grad if grad is None else grad.clone()
            elif kind == "scaled":
                loss.backward(torch.full_like(loss, 0.5))
            else:
                loss.backward(**({"inputs": trainable} if kind == "inputs" else {"retain_graph": True}))


@register_variant(weight=2, excludes="sharding")
def edit_gradients(program, rng):
    kind = rng.choice(["in place", "replace", "drop", "rank-local noise"])

    def edit(module, *_):
        weight = module.last.weight
        if weight.grad is None or kind == "drop":
            weight.grad = None
        elif kind == "replace":
            weight.grad = weight.grad.sign() / 10
        else:
            weight.grad.add_(0.01 * (1 + module.global_rank * (kind == "rank-local noise")))

    program.add_hook(rng.choice(["on_after_backward", "on_before_optimizer_step"]), edit)


@register_variant(weight=2, claims="zero_grad")
def override_zero_grad(program, rng):
    period = rng.choice([1, 1, 2])

    @program.add_module_mixin
    class CustomZeroGradMixin:
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            if batch_idx % period == 0:
                for parameter in self.parameters():
                    if parameter.grad is not None:
                        parameter.grad.zero_()


@register_variant(claims="clipping", excludes="manual sharding")
def override_clipping(program, rng):
    @program.add_module_mixin
    class CustomClippingMixin:
        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            self.clip_gradients(optimizer, 0.2, "norm")
            torch.nn.utils.clip_grad_value_(self.last.parameters(), 0.05)


@register_variant(weight=3, claims="manual")
def use_manual_optimization(program, rng):
    period = rng.randint(1, 2)
    should_use_raw_optimizer = rng.random() < 0.3
    should_return_loss = rng.random() < 0.5

    @program.add_module_mixin
    class Manual:
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def run_manual_step(self, loss, index):
            self.manual_backward(loss)
            if (index + 1) % period == 0:
                optimizer = self.optimizers(use_pl_optimizer=not should_use_raw_optimizer)
                optimizer.step()
                optimizer.zero_grad()
                if scheduler := self.lr_schedulers():
                    scheduler.step()

        def create_output(self, loss, batch):
            output = super().create_output(loss, batch)
            return output if should_return_loss or isinstance(output, dict) else None


@register_variant(claims="manual optimizer scheduler", excludes="sharding")
def use_two_optimizers(program, rng):
    program.ddp["find_unused_parameters"] = True

    @program.add_module_mixin
    class TwoOptimizersMixin:
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.first, self.last)]

        def run_manual_step(self, loss, index):
            self.manual_backward(loss)
            for optimizer in self.optimizers()[: 1 + index % 2]:
                optimizer.step()
                optimizer.zero_grad()


@register_variant(weight=2, claims="manual")
def switch_optimization(program, rng):
    manual_epoch = rng.randint(0, 1)

    def switch(module):
        module.automatic_optimization = module.current_epoch != manual_epoch

    program.add_hook("on_train_epoch_start", switch)
