# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""The errors, warnings and refusals of ``invalid_loss_strategy``, and collectives in ``training_step``."""

import math
import re
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torchmetrics import MeanMetric

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel, ManualOptimBoringModel
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.invalid_loss_connector import _verify_equal_on_all_ranks
from lightning.pytorch.utilities import InvalidLossError, InvalidLossStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.loops.optimization.test_invalid_loss_conformance import (
    FaultInjectionModel,
    Scenario,
    assert_matches_reference,
    distribute_faults,
    fit_on_ranks,
)

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")


def fit_one_device(model, invalid_loss_strategy="never_skip", **trainer_kwargs):
    model.invalid_loss_strategy = invalid_loss_strategy
    trainer = Trainer(
        accelerator="cpu", barebones=True, max_epochs=1, limit_train_batches=2, limit_val_batches=0, **trainer_kwargs
    )
    trainer.fit(model)
    return trainer


class FixedOutputModel(BoringModel):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def training_step(self, batch, batch_idx):
        return self.output


class DataLoaderIterModel(BoringModel):
    def training_step(self, dataloader_iter):
        return self.step(next(dataloader_iter)[0])


class LBFGSModel(BoringModel):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class RepeatedClosureModel(BoringModel):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        optimizer.step(optimizer_closure)


class ExtraLayerModel(BoringModel):
    def __init__(self, layer):
        super().__init__()
        self.extra = layer


def test_default_is_off():
    assert BoringModel().invalid_loss_strategy == InvalidLossStrategy.OFF


@pytest.mark.parametrize("value", ["skip_if_any", "NEVER_SKIP", InvalidLossStrategy.NEVER_SKIP])
def test_skipped_step_warns(value):
    with pytest.warns(UserWarning, match="Skipped an optimizer step .* rank 0, batch 1: the loss is None. .* far: 2"):
        trainer = fit_one_device(FixedOutputModel(None), value)
    assert trainer.global_step == 0


@pytest.mark.parametrize("value", ["skip", True, None])
def test_invalid_strategy_raises(value):
    with pytest.raises(MisconfigurationException, match=f"must be one of .*never_skip.*, got {value!r}"):
        fit_one_device(BoringModel(), value)


@pytest.mark.parametrize("value", [-1, 1.5, True])
def test_invalid_max_consecutive_skips_raises(value):
    model = BoringModel()
    model.max_consecutive_skips = value
    with pytest.raises(MisconfigurationException, match=f"must be an integer >= 0 or `None`, got {value}"):
        fit_one_device(model)


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (None, "is None"),
        ({"loss": None}, "is None"),
        (torch.tensor(math.nan), "is nan"),
        (torch.tensor(0.0, requires_grad=True), "does not depend on a parameter"),
    ],
)
def test_error_names_the_reason(output, reason):
    with pytest.raises(InvalidLossError, match=f"in epoch 0 at step 0: rank 0, batch 0: the loss {reason}"):
        fit_one_device(FixedOutputModel(output), "raise")


def test_error_for_nonfinite_gradient():
    model = BoringModel()
    model.layer.bias.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(InvalidLossError, match="a gradient is not finite"):
        fit_one_device(model, "raise")


class HalfPrecisionModel(BoringModel):
    """Gives each weight the gradient ``gradient``, in every batch but those in ``invalid_batch_indices``."""

    def __init__(self, gradient, invalid_batch_indices=()):
        super().__init__()
        self.invalid_batch_indices = invalid_batch_indices
        self.layer.weight.register_hook(lambda zeros: zeros + gradient)

    def training_step(self, batch, batch_idx):
        return None if batch_idx in self.invalid_batch_indices else self.layer.weight[0, 0] * 0


def test_finite_gradients_whose_norm_overflows_are_applied():
    assert fit_one_device(HalfPrecisionModel(40_000), precision="16-true").global_step == 2


def test_gradients_that_overflow_when_rescaled_are_skipped():
    model = HalfPrecisionModel(40_000, invalid_batch_indices=[0])
    assert fit_one_device(model, precision="16-true", accumulate_grad_batches=2).global_step == 0
    assert model.layer.weight.isfinite().all()


def test_custom_function_may_hide_the_parameters():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, inputs):
            ctx.recompute = lambda: layer(inputs.detach())
            return ctx.recompute()

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                ctx.recompute().backward(gradient)
            return None, None

    class Model(BoringModel):
        def training_step(self, batch, batch_idx):
            return Recompute.apply(self.layer, batch.requires_grad_()).sum()

    assert fit_one_device(Model()).global_step == 2


def test_resumed_run_skips_in_a_later_epoch(tmp_path):
    class Model(BoringModel):
        invalid_loss_strategy = "skip_if_any"

        def training_step(self, batch, batch_idx):
            return None if batch_idx == self.current_epoch else self.step(batch)

    options = {"accelerator": "cpu", "barebones": True, "limit_train_batches": 4, "limit_val_batches": 0}
    trainer = Trainer(max_epochs=1, accumulate_grad_batches=2, **options)
    trainer.fit(Model())
    trainer.save_checkpoint(tmp_path / "first.ckpt")
    trainer = Trainer(max_epochs=3, accumulate_grad_batches=2, **options)
    trainer.fit(Model(), ckpt_path=tmp_path / "first.ckpt")
    assert trainer.global_step == 3


def test_mapping_without_loss_still_raises():
    with pytest.raises(MisconfigurationException, match="the 'loss' key needs to be present"):
        fit_one_device(FixedOutputModel({"accuracy": 1.0}))


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (ManualOptimBoringModel, "does not support manual optimization"),
        (DataLoaderIterModel, "does not support `training_step(dataloader_iter)`"),
        (LBFGSModel, "does not support the `LBFGS` optimizer"),
        (lambda: ExtraLayerModel(nn.Embedding(2, 2, sparse=True)), "does not support sparse gradients"),
        (lambda: ExtraLayerModel(nn.LazyBatchNorm1d()), "does not support the uninitialized buffer"),
        (RepeatedClosureModel, "requires one closure call per optimizer step"),
    ],
)
def test_unsupported_model_raises(create_model, message):
    with pytest.raises(MisconfigurationException, match=re.escape(message)):
        fit_one_device(create_model())


def test_unsupported_strategy_raises():
    class CustomStrategy(SingleDeviceStrategy):
        def _create_gradient_sync(self):
            return super(SingleDeviceStrategy, self)._create_gradient_sync()

    with pytest.raises(MisconfigurationException, match="does not support `CustomStrategy`"):
        fit_one_device(BoringModel(), strategy=CustomStrategy())


def test_unsupported_precision_raises():
    # `XLAPrecision` cannot be instantiated without XLA.
    target = "lightning.pytorch.trainer.connectors.invalid_loss_connector.XLAPrecision"
    with mock.patch(target, Precision), pytest.raises(MisconfigurationException, match="does not support `Precision`"):
        fit_one_device(BoringModel())


@requires_fork
@pytest.mark.parametrize(
    ("ddp_kwargs", "reason"),
    [
        ({"static_graph": True}, "`DDPStrategy(static_graph=...)`"),
        ({"find_unused_parameters": True}, "`find_unused_parameters=True` together with gradient hooks"),
        (
            {
                "ddp_comm_state": PostLocalSGDState(None, None, 1),
                "ddp_comm_hook": post_localSGD_hook,
                "model_averaging_period": 2,
            },
            "post-local SGD",
        ),
    ],
)
def test_unsupported_ddp_option_raises(ddp_kwargs, reason):
    model = FaultInjectionModel(Scenario("never_skip", {}, ddp_kwargs=ddp_kwargs))
    model.network.norm.bias.register_hook(torch.clone)
    for result in fit_on_ranks(model):
        assert f"does not support {reason}" in result["error"]


@requires_fork
def test_gradient_hook_from_a_start_hook_raises():
    class Model(FaultInjectionModel):
        def on_train_start(self):
            self.network.norm.bias.register_hook(torch.clone)

    for result in fit_on_ranks(Model(Scenario("never_skip", {}, ddp_kwargs={"find_unused_parameters": True}))):
        assert "together with gradient hooks" in result["error"]


@requires_fork
def test_sync_batchnorm_raises():
    class Model(FaultInjectionModel):
        def on_fit_start(self):
            # DDP refuses to wrap this layer on the CPU.
            self.sync_norm = nn.SyncBatchNorm(1)

    for result in fit_on_ranks(Model(Scenario("never_skip", {}))):
        assert "does not support `SyncBatchNorm`" in result["error"]


@requires_fork
@pytest.mark.parametrize("other_value", ["off", "skip_if_any"])
def test_strategy_that_differs_between_ranks_raises(other_value):
    class Model(FaultInjectionModel):
        def setup(self, stage):
            if self.global_rank == 1:
                self.invalid_loss_strategy = other_value

    results = fit_on_ranks(Model(Scenario("never_skip", {})))
    assert "but other ranks differ" in results[0]["error"]
    assert results[1]["error"] is not None


@requires_fork
def test_comparison_of_the_ranks_ignores_earlier_runs():
    class Model(FaultInjectionModel):
        def on_train_start(self):
            for settings in ("first", "second"):
                _verify_equal_on_all_ranks(self.trainer, settings)
            _verify_equal_on_all_ranks(self.trainer, "second" if self.global_rank else "first")

    for result in fit_on_ranks(Model(Scenario("never_skip", {}))):
        assert "but other ranks differ" in result["error"]


class CollectiveModel(FaultInjectionModel):
    def __init__(self, scenario, collective):
        super().__init__(scenario)
        self.collective = collective
        self.metric = MeanMetric()

    def compute_loss(self, batch):
        self.metric(1.0)
        self.collective(self)
        return self.network(batch)


@requires_fork
@pytest.mark.parametrize(
    ("collective", "description"),
    [
        (lambda model: model.log("value", 1.0, sync_dist=True), "`self.log('value', ...)`"),
        (lambda model: model.log("value", model.metric, on_epoch=True), "`self.log('value', ...)`"),
        (lambda model: model.all_gather(1.0), "`self.all_gather(...)`"),
    ],
)
@pytest.mark.parametrize(("kind", "cause"), [("early_none", "left `training_step`"), ("none_batch", "had a `None`")])
def test_return_before_collective_raises_on_all_ranks(kind, cause, collective, description):
    scenario = Scenario("never_skip", {(1, 0): kind})
    locations = f"rank 0, called {description}; rank 1, {cause}"
    for result in fit_on_ranks(CollectiveModel(scenario, collective)):
        assert f"InvalidLossError: A rank missed a collective in batch 0: {locations}" in result["error"]


@requires_fork
def test_rank_may_omit_an_epoch_value_after_its_first_occurrence():
    scenario = Scenario("never_skip", {(1, 2): "early_none", (0, 3): "none_batch", (1, 5): "none_batch"})
    options = {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": 1}
    results = fit_on_ranks(CollectiveModel(scenario, lambda model: model.log("value", 3.0, **options)))
    assert_matches_reference(results, scenario)
    assert results[0]["metrics"]["value"] == results[1]["metrics"]["value"] >= 3.0


@requires_fork
def test_all_ranks_may_return_before_collective():
    scenario = Scenario("never_skip", {(0, 2): "early_none", (1, 2): "none_batch"})
    model = CollectiveModel(scenario, lambda model: model.log("value", 1.0, sync_dist=True))
    assert_matches_reference(fit_on_ranks(model), scenario)


@requires_fork
def test_rank_local_logging_is_no_collective():
    def log_on_rank_zero(model):
        model.log("local", 1.0)
        if model.global_rank == 0:
            model.log("rank_zero", 1.0, sync_dist=True, rank_zero_only=True)

    scenario = Scenario("never_skip", distribute_faults("early_none"))
    assert_matches_reference(fit_on_ranks(CollectiveModel(scenario, log_on_rank_zero)), scenario)


@requires_fork
def test_none_batch_runs_collectives_in_batch_hooks():
    class Model(FaultInjectionModel):
        def on_train_batch_start(self, batch, batch_idx):
            self.log("start", 1.0, sync_dist=True)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("end", 1.0, sync_dist=True)

    scenario = Scenario("never_skip", distribute_faults("none_batch"))
    assert_matches_reference(fit_on_ranks(Model(scenario)), scenario)


@requires_fork
@pytest.mark.filterwarnings("ignore:.*all_gather is deprecated:FutureWarning")
def test_invalid_loss_after_all_gather_with_gradients_invalidates_all_ranks():
    class Model(FaultInjectionModel):
        def compute_loss(self, batch):
            return self.all_gather(self.network(batch), sync_grads=True).mean()

    results = fit_on_ranks(Model(Scenario("never_skip", {(1, 2): "infinite"}, accumulate_grad_batches=2)))
    expected_faults = {(0, 2): "infinite", (1, 2): "infinite"}
    assert_matches_reference(results, Scenario("never_skip", expected_faults, accumulate_grad_batches=2))


@requires_fork
def test_replaced_ddp_wrapper():
    class Model(FaultInjectionModel):
        def on_train_epoch_start(self):
            # as `BaseFinetuning` does
            self.trainer.strategy.model = self
            self.trainer.strategy.configure_ddp()

    scenario = Scenario("never_skip", distribute_faults("none_batch"))
    assert_matches_reference(fit_on_ranks(Model(scenario)), scenario)
