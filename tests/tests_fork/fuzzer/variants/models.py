"""The layers, the parameters and the module's own attributes."""

import copy

import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests_fork.fuzzer.program_spec import register_variant


@register_variant(weight=4, claims="middle")
def add_stateful_layer(program, rng):
    program.create_middle_layer = rng.choice([
        lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Tanh()),
        lambda: nn.BatchNorm1d(5, momentum=None),
        lambda: nn.Dropout(0.3),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)),
    ])


@register_variant(excludes="sharding")
def add_unusual_tensors(program, rng):
    """Adds an empty parameter, a frozen parameter and an infinite buffer, all of which are valid."""

    @program.add_module_mixin
    class UnusualTensorsMixin:
        def __init__(self):
            super().__init__()
            self.empty = nn.Parameter(torch.zeros(0))
            self.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
            self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

        def compute_loss(self, batch, index):
            return super().compute_loss(batch, index) + self.empty.sum() + (self.frozen + self.mask).softmax(0)[1]


@register_variant(claims="changing_graph", excludes="sharding")
def add_conditional_parameter(program, rng):
    program.ddp["find_unused_parameters"] = True
    offset = rng.randint(0, 1)

    @program.add_module_mixin
    class ConditionalParameterMixin:
        def __init__(self):
            super().__init__()
            self.expert = nn.Parameter(torch.ones(()))

        def compute_loss(self, batch, index):
            loss = super().compute_loss(batch, index)
            return loss * self.expert if (index + offset * self.global_rank) % 2 else loss


@register_variant(distributed=True, excludes="sharding")
def add_single_rank_parameter(program, rng):
    owner = rng.randrange(program.world_size)

    @program.add_module_mixin
    class RankLocalParameterMixin:
        _ddp_params_and_buffers_to_ignore = ["probe.weight", "probe.bias"]

        def __init__(self):
            super().__init__()
            self.probe = nn.Linear(4, 1)

        def setup(self, stage):
            self.probe.requires_grad_(self.global_rank == owner)
            super().setup(stage)

        def compute_loss(self, batch, index):
            return super().compute_loss(batch, index) + (
                self.probe(batch).square().mean() if self.global_rank == owner else 0
            )


@register_variant(excludes="sharding")
def checkpoint_activations(program, rng):
    reentrant = rng.random() < 0.5

    @program.add_module_mixin
    class ActivationCheckpointMixin:
        def compute_features(self, batch):
            if not torch.is_grad_enabled():
                return super().compute_features(batch)
            return checkpoint(super().compute_features, batch.detach().requires_grad_(), use_reentrant=reentrant)


@register_variant(excludes="sharding")
def add_gradient_hooks(program, rng):
    kind = rng.choice(["scale", "note", "accumulated"])

    def register(module):
        weight = module.last.weight
        if kind == "accumulated":
            weight.register_post_accumulate_grad_hook(lambda weight: program.trace.add("accumulated", weight.grad))
        else:
            weight.register_hook(lambda grad: grad / 2 if kind == "scale" else program.trace.add("gradient", grad))

    program.add_hook(rng.choice(["on_fit_start", "on_train_epoch_start"]), register)


@register_variant(claims="changing_graph", excludes="sharding")
def freeze_layer_during_fit(program, rng):
    program.ddp["find_unused_parameters"] = True
    program.add_hook("on_train_epoch_start", lambda module: module.first.requires_grad_(module.current_epoch != 1))


@register_variant(distributed=True, claims="changing_graph", excludes="sharding")
def rewrap_model(program, rng):
    def unfreeze(module):
        if module.current_epoch == 1:
            module.first.requires_grad_(True)
            module.trainer.strategy.model = module
            module.trainer.strategy.configure_ddp()

    program.add_hook("setup", lambda module, stage: module.first.requires_grad_(False))
    program.add_hook("on_train_epoch_start", unfreeze)


@register_variant(excludes="sharding keeps_tensors")
def copy_module(program, rng):
    hook = rng.choice(["on_train_start", "on_train_epoch_end", "on_train_batch_end"])
    program.add_hook(hook, lambda module, *_: program.trace.add("copy", copy.deepcopy(module).state_dict()))


@register_variant()
def add_conflicting_attributes(program, rng):
    """Defines module attributes whose names the fork also uses."""
    attributes = {
        "max_consecutive_skips": rng.choice([0, -1, "all", 2.5]),
        "scaler": 3.0,
        "invalid_loss_stats": [],
        "step_was_skipped": True,
    }
    program.add_module_mixin(type("Names", (), dict(rng.sample(sorted(attributes.items()), 2))))


@register_variant(weight=2, excludes="sharding keeps_tensors average_weights copy_module")
def use_metric_as_loss(program, rng):
    class Criterion(torchmetrics.MeanSquaredError):
        def __init__(self):
            super().__init__(sync_on_compute=False)
            self.register_buffer("scale", torch.full((), 0.5))

    @program.add_module_mixin
    class MetricMixin:
        def __init__(self):
            super().__init__()
            self.criterion = Criterion()

        def compute_loss(self, batch, index):
            return super().compute_loss(batch, index) + self.criterion.scale * self.criterion(self(batch), batch[:, 1])


@register_variant(weight=2, excludes="sharding")
def write_buffer_after_step(program, rng):
    @program.add_module_mixin
    class CenteringMixin:
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(4))

        def compute_features(self, batch):
            return super().compute_features(batch - self.centre)

    def update(module, *_):
        module.centre.add_(0.01 * (1 + module.global_rank))

    program.add_hook(rng.choice(["on_train_batch_end", "on_train_batch_start", "on_train_epoch_end"]), update)


@register_variant(excludes="sharding")
def apply_sparsity_mask(program, rng):
    def mask(module):
        for parameter in module.parameters():
            if parameter.grad is not None:
                parameter.grad.view(-1)[::2] = 0

    program.add_hook("on_after_backward", mask)
