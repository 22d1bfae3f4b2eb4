"""`FSDPStrategy`, and the `ModelParallelStrategy` configurations that the variant `use_fsdp2` does not cover."""

from contextlib import nullcontext

import torch
from torch import nn

from tests_fork.fuzzer.program import create_subclass
from tests_fork.fuzzer.program_spec import register_variant
from tests_pytorch.helpers.ranks import TIMEOUT


def set_data_parallel_mesh(program):
    """Selects a `ModelParallelStrategy` that has all ranks in its data-parallel dimension."""
    base = program.pl.strategies.ModelParallelStrategy
    program.strategy = lambda: create_subclass(base, program.strategy_mixins)(program.world_size, 1, timeout=TIMEOUT)


if torch.__version__ >= "2.7":  # the first version in which they run on the CPU
    from torch.distributed import fsdp
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
    from torch.distributed.tensor import Replicate, parallel

    @register_variant(weight=3, distributed=True, claims="sharding")
    def use_fsdp1(program, rng):
        pl = program.pl
        options = {
            "sharding_strategy": rng.choice(["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"]),
            "auto_wrap_policy": rng.choice([{nn.Linear}, None]),
            "use_orig_params": rng.random() < 0.7,
        }
        should_always_sync = rng.random() < 0.3
        has_scaler = rng.random() < 0.2

        class CpuFSDPMixin:
            def _setup_model(self, model):
                if not any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules()):
                    fsdp_options = {
                        "device_id": self.root_device,
                        "sharding_strategy": self.sharding_strategy,
                        **self.kwargs,
                    }
                    model = fsdp.FullyShardedDataParallel(model, **fsdp_options)
                return super()._setup_model(model)

            def block_backward_sync(self):
                return nullcontext() if should_always_sync else super().block_backward_sync()

        def create_precision():
            plugin = pl.plugins.FSDPPrecision("32-true")
            plugin.scaler = ShardedGradScaler("cpu", init_scale=16.0, growth_interval=3) if has_scaler else None
            return plugin

        get_mixins = lambda: [CpuFSDPMixin, *program.strategy_mixins]
        program.strategy = lambda: create_subclass(pl.strategies.FSDPStrategy, get_mixins())(timeout=TIMEOUT, **options)
        program.precision = create_precision

        @program.add_module_mixin
        class KeepsShards:
            def state_dict(self, *args, **kwargs):  # the CPU cannot gather a full one
                return {**dict(self.named_parameters()), **dict(self.named_buffers())}

    @register_variant(weight=2, distributed=True, claims="sharding")
    def use_fsdp2_without_sync(program, rng):
        set_data_parallel_mesh(program)

        @program.add_module_mixin
        class SyncsOncePerWindow:
            has_unreduced = False

            def on_train_epoch_start(self):
                if program.has_explicit_strategy and self.has_unreduced:
                    program.trace.discard_reason = (
                        "the gradients of an incomplete accumulation window are added to the next one"
                    )
                super().on_train_epoch_start()

            def on_train_batch_end(self, *args):
                self.has_unreduced = self.trainer.fit_loop._should_accumulate()
                super().on_train_batch_end(*args)

            def configure_model(self):  # `middle` stays unsharded
                for layer in (self.first, self.last):
                    if not isinstance(layer, fsdp.FSDPModule):
                        fsdp.fully_shard(layer, mesh=self.device_mesh["data_parallel"])

            def on_train_batch_start(self, batch, batch_idx):
                for layer in (self.first, self.last):
                    layer.set_requires_gradient_sync(not self.trainer.fit_loop._should_accumulate())
                return super().on_train_batch_start(batch, batch_idx)

    @register_variant(weight=2, distributed=True, claims="sharding")
    def use_tensor_parallelism(program, rng):
        base = program.pl.strategies.ModelParallelStrategy
        create_batches = program.create_batches
        program.strategy = lambda: create_subclass(base, program.strategy_mixins)(
            1, program.world_size, timeout=TIMEOUT
        )
        program.create_batches = lambda rank, count, rows: create_batches(0, count, rows)

        @program.add_module_mixin
        class TensorParallelMixin:
            def configure_model(self):
                if not hasattr(self.first.weight, "to_local"):
                    style = parallel.ColwiseParallel(output_layouts=Replicate())
                    parallel.parallelize_module(self.first, self.device_mesh["tensor_parallel"], style)
