"""Precision plugins and strategies."""

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from tests_fork.fuzzer.program_spec import register_variant
from tests_fork.fuzzer.variants.sharding import set_data_parallel_mesh

if HAS_FSDP2 := torch.__version__ >= "2.7":  # the first version in which it runs on the CPU
    from torch.distributed.fsdp import fully_shard


@register_variant(weight=2, claims="precision", excludes="sharding")
def use_builtin_precision(program, rng):
    program.options["precision"] = rng.choice(["bf16-mixed", "64-true", "bf16-true"])


@register_variant(weight=2, claims="precision scaler", excludes="sharding optimizer_step call_closure_twice")
def use_grad_scaler(program, rng):
    scaler = lambda: torch.amp.GradScaler("cpu", init_scale=16.0, growth_interval=3)
    program.precision = lambda: program.pl.plugins.MixedPrecision("16-mixed", "cpu", scaler())


@register_variant(weight=3, claims="precision", excludes="sharding")
def use_custom_precision(program, rng):
    base = program.pl.plugins.Precision

    class StaticScale(base):
        scaler = 8.0

        def pre_backward(self, tensor, module):
            return super().pre_backward(tensor * self.scaler, module)

        def post_backward(self, tensor, module):
            for parameter in module.parameters():
                if parameter.grad is not None:
                    parameter.grad.div_(self.scaler)
            return super().post_backward(tensor, module)

    class CustomStepPrecision(base):
        def optimizer_step(self, optimizer, model, closure, **kwargs):
            loss = closure()
            optimizer.step(lambda: loss)
            return loss

    class CustomBackwardPrecision(base):
        def backward(self, tensor, model, optimizer, *args, **kwargs):
            program.trace.add("plugin's backward", tensor)
            model.backward(tensor * 0.5)

    class CallsNoHooks(base):
        def pre_backward(self, tensor, module):
            return tensor

        def post_backward(self, tensor, module):
            return tensor.detach()

    program.precision = rng.choice([StaticScale, CustomStepPrecision, CustomBackwardPrecision, CallsNoHooks])


@register_variant(weight=2)
def record_strategy_hooks(program, rng):
    def create_traced_method(name):
        def method(self, *args, **kwargs):
            program.trace.add(f"strategy's {name}")
            return getattr(super(mixin, self), name)(*args, **kwargs)

        return method

    names = ["training_step", "pre_backward", "backward", "post_backward", "optimizer_step", "on_train_batch_start"]
    mixin = type("Watches", (), {name: create_traced_method(name) for name in rng.sample(names, 3)})
    program.strategy_mixins.append(mixin)


@register_variant(weight=2, excludes="vary_batch_sizes")
def override_reduce(program, rng):
    class DoublingReduceMixin:
        def reduce(self, tensor, *args, **kwargs):
            return super().reduce(tensor, *args, **kwargs) * 2

    program.strategy_mixins.append(DoublingReduceMixin)


@register_variant(claims="strategy_backward", excludes="manual scaler")
def override_strategy_backward(program, rng):
    class DirectBackwardMixin:
        def backward(self, closure_loss, optimizer, *args, **kwargs):
            self.lightning_module.backward(closure_loss)
            return closure_loss.detach()

    program.strategy_mixins.append(DirectBackwardMixin)


@register_variant(distributed=True, claims="wrapper", excludes="sharding changing_graph add_single_rank_parameter")
def use_strategy_without_ddp(program, rng):
    class ManualAllReduceMixin:
        def configure_ddp(self):
            pass

        def post_backward(self, closure_loss):
            for parameter in self.lightning_module.parameters():
                if parameter.grad is not None:
                    torch.distributed.all_reduce(parameter.grad.div_(self.world_size))

    program.strategy_mixins.append(ManualAllReduceMixin)


@register_variant(distributed=True, claims="wrapper", excludes="sharding")
def add_communication_hook(program, rng):
    hook = rng.choice([default_hooks.allreduce_hook, default_hooks.fp16_compress_hook])

    class CommHookMixin:
        def configure_ddp(self):
            super().configure_ddp()
            self.model.register_comm_hook(None, hook)

    program.strategy_mixins.append(CommHookMixin)


if HAS_FSDP2:

    @register_variant(weight=4, distributed=True, claims="sharding")
    def use_fsdp2(program, rng):
        should_reshard = rng.random() < 0.5
        set_data_parallel_mesh(program)

        @program.add_module_mixin
        class FullyShardMixin:
            is_sharded = False

            def configure_model(self):
                for layer in () if self.is_sharded else (self.first, self.middle, self.last):
                    if list(layer.parameters()):
                        fully_shard(layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=should_reshard)
                self.is_sharded = True
