"""Arguments of the `Trainer` and of DDP, Lightning's own callbacks, and the data."""

import torch
from torch.utils.data import DataLoader, IterableDataset

from tests_fork.fuzzer.program_spec import register_variant


@register_variant(weight=8, claims="accumulation", excludes="manual")
def accumulate_gradients(program, rng):
    program.options["accumulate_grad_batches"] = rng.randint(2, 4)


@register_variant(claims="accumulation", excludes="manual")
def schedule_accumulation(program, rng):
    schedule = {0: rng.randint(1, 3), 1: rng.randint(1, 3)}
    program.callbacks.append(lambda: program.pl.callbacks.GradientAccumulationScheduler(schedule))


@register_variant(weight=3, claims="clipping", excludes="manual sharding")
def clip_gradients(program, rng):
    program.options.update(gradient_clip_val=0.1, gradient_clip_algorithm=rng.choice(["norm", "norm", "value"]))


@register_variant(weight=3)
def add_validation(program, rng):
    program.enable_validation()
    program.options["num_sanity_val_steps"] = rng.randint(0, 1)
    program.options.update(rng.choice([{}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}]))


@register_variant(weight=2)
def set_limits(program, rng):
    program.options.update(rng.choice([{"max_steps": 3}, {"limit_train_batches": 3}, {"log_every_n_steps": 2}]))


@register_variant()
def reload_dataloaders(program, rng):
    program.options["reload_dataloaders_every_n_epochs"] = 1


@register_variant(weight=0.2)
def detect_anomaly(program, rng):
    program.options["detect_anomaly"] = True


@register_variant(weight=0.5, distributed=False)
def add_progress_bar(program, rng):
    """Under DDP only rank 0 has one, and upstream hangs if it is the first to read a synced epoch value."""
    program.options["enable_progress_bar"] = True


@register_variant(excludes="sharding keeps_tensors")
def average_weights(program, rng):
    callbacks = program.pl.callbacks
    program.callbacks.append(lambda: callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7)))


@register_variant(weight=3, distributed=True, excludes="sharding")
def set_ddp_options(program, rng):
    choices = {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5, "broadcast_buffers": False}
    choices["find_unused_parameters"] = True
    program.ddp.update(rng.sample(sorted(choices.items()), 2))


@register_variant(distributed=True, excludes="sharding accumulation changing_graph backward manual")
def use_static_graph(program, rng):
    program.ddp["static_graph"] = True


@register_variant(weight=2)
def vary_batch_sizes(program, rng):
    program.get_batch_size = lambda rank, index: 5 + (3 * rank + index) % 4
    program.trace.has_uneven_batch_sizes = True


@register_variant()
def use_unsized_data(program, rng):
    class Stream(IterableDataset):
        def __init__(self, batches):
            self.batches = batches

        def __iter__(self):
            return iter(self.batches)

    @program.add_module_mixin
    class IterableDataMixin:
        def train_dataloader(self):
            return DataLoader(Stream(self.get_train_batches()), batch_size=None)
