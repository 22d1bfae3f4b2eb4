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
"""What a snapshot copies, and what a rollback restores."""

import gc
import math
from copy import deepcopy

import pytest
import torch
from torch import nn

from lightning.pytorch.callbacks import LambdaCallback, ModelPruning
from lightning.pytorch.callbacks.divergence.host_copies import _HostCopy, _restore_from_host, _save_to_host
from tests_pytorch.helpers.divergence import (
    Classifier,
    ManualClassifier,
    WeightedLossClassifier,
    create_classifier_callback,
    fit_classifier,
    get_rollback_count,
)
from tests_pytorch.helpers.faults import flatten_parameters

pytestmark = pytest.mark.filterwarnings("ignore:The run has diverged", "ignore:Invalid loss in")


def fit_with_pruning(should_rewind, *callbacks, spike_steps=()):
    amount = {0: 0.05, 4: 0.3 if should_rewind else 0.9}.get
    pruning = ModelPruning(
        "l1_unstructured",
        parameter_names=["weight"],
        amount=amount,
        use_lottery_ticket_hypothesis=lambda epoch: should_rewind and epoch == 4,
    )
    return fit_classifier(
        Classifier, 8, *callbacks[:1], pruning, *callbacks[1:], attributes={"spike_steps": spike_steps}
    )


@pytest.mark.parametrize("should_rewind", [pytest.param(False, marks=pytest.mark.slow), True])
def test_pruning_causes_no_rollback(should_rewind):
    without_callback = flatten_parameters(fit_with_pruning(should_rewind))
    for callbacks in ([create_classifier_callback()], [LambdaCallback(), create_classifier_callback()]):
        assert torch.equal(flatten_parameters(fit_with_pruning(should_rewind, *callbacks)), without_callback)


def test_rollback_restores_pruned_weights_and_keeps_their_masks():
    module = fit_with_pruning(False, create_classifier_callback(), spike_steps=(103,))
    weights = torch.cat([module.net[0].weight.flatten(), module.net[2].weight.flatten()])
    assert get_rollback_count(module) == 1
    assert (weights == 0).float().mean() > 0.9
    assert weights.abs().max() < 5


def test_a_buffer_may_hold_nan_while_the_losses_are_finite():
    class NaNBufferClassifier(Classifier):
        def on_train_epoch_end(self):
            self.register_buffer("recall", torch.tensor(math.nan))

    assert (
        get_rollback_count(
            fit_classifier(NaNBufferClassifier, 3, create_classifier_callback(), invalid_loss_strategy="off")
        )
        == 0
    )


def test_rollback_restores_a_buffer_that_makes_the_losses_nan():
    class NaNLossWeightClassifier(WeightedLossClassifier):
        def on_train_epoch_start(self):
            pass

        def training_step(self, batch, batch_idx):
            if self.total_batch_index == 70:
                self.weight.fill_(math.nan)
            return super().training_step(batch, batch_idx)

    module = fit_classifier(NaNLossWeightClassifier, 5, create_classifier_callback(), invalid_loss_strategy="off")
    assert (get_rollback_count(module), module.weight.item()) == (1, 1)


@pytest.mark.parametrize("exclusion", ["frozen", "left out of the optimizer"])
def test_weights_that_never_change_are_not_copied(exclusion):
    class FrozenBaseClassifier(Classifier):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(100, 100).requires_grad_(exclusion != "frozen")

        def configure_optimizers(self):
            return torch.optim.SGD((self if exclusion == "frozen" else self.net).parameters(), 0.1)

        def on_train_epoch_end(self):
            self.copied_count = sum(
                instance.parts[0].numel() for instance in gc.get_objects() if type(instance) is _HostCopy
            )

    gc.collect()
    module = fit_classifier(FrozenBaseClassifier, 2, create_classifier_callback())
    assert module.copied_count == 2 * len(flatten_parameters(module.net))


def test_rollback_restores_a_frozen_weight_that_has_changed():
    """The teacher follows the student from the start. The first layer is unfrozen in the batch of the spike."""

    class UnfreezingClassifier(Classifier):
        spike_steps = (79,)

        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)
            self.teacher = deepcopy(self.net[2]).requires_grad_(False)

        def on_train_batch_start(self, batch, batch_idx):
            super().on_train_batch_start(batch, batch_idx)
            self.net[0].requires_grad_(self.total_batch_index >= 79)

        def on_train_batch_end(self, *_):
            self.teacher.weight.data.lerp_(self.net[2].weight.data, 0.5)
            if self.total_batch_index == 29:
                self.before = self.teacher.weight.clone()

    module = fit_classifier(UnfreezingClassifier, 4, create_classifier_callback())
    assert get_rollback_count(module) == 1
    assert torch.equal(flatten_parameters(module.net[0]), flatten_parameters(Classifier().net[0]))
    torch.testing.assert_close(module.teacher.weight, module.before, rtol=0, atol=0.02)


def test_rollback_to_the_first_snapshot_removes_a_group_counter():
    class StepCountingSGD(torch.optim.SGD):
        def step(self, closure):
            closure()
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
            super().step()

    class StepCountingClassifier(Classifier):
        def configure_optimizers(self):
            return StepCountingSGD(self.parameters(), 0.01)

        def on_train_epoch_start(self):
            self.trainer.optimizers[0].param_groups[0].setdefault("label", self.current_epoch)

    module = fit_classifier(
        StepCountingClassifier, 2, create_classifier_callback(), attributes={"spike_steps": (10,), "spike_value": 1e4}
    )
    group = module.trainer.optimizers[0].param_groups[0]
    assert (get_rollback_count(module), group["step"], group["label"]) == (1, 20, 0)


class QuantizedTensor(torch.Tensor):
    """Like the 8-bit state of an optimizer, it shares its parts with the result of `to`."""

    @staticmethod
    def __new__(cls, codes, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        tensor.codes = codes
        tensor.scale = scale
        return tensor

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, parts, *_):
        return cls(**parts)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return cls(args[0].codes, args[0].scale)


def test_quantized_state_shares_no_memory_with_its_copy():
    state = {"moment": QuantizedTensor(torch.ones(4, dtype=torch.uint8), torch.ones(1))}
    saved = _save_to_host(state)
    state["moment"].codes.zero_()
    state["moment"].scale.zero_()
    for restored in (_restore_from_host(saved, state), _restore_from_host(saved, {})):
        assert type(restored["moment"]) is QuantizedTensor
        assert (restored["moment"].codes.tolist(), restored["moment"].scale.item()) == ([1] * 4, 1)


def test_steps_of_an_unwrapped_optimizer_are_counted():
    class UnwrappedOptimizerClassifier(ManualClassifier):
        spike_steps = (105,)

        def optimizer(self):
            return self.optimizers(use_pl_optimizer=False)

    with pytest.warns(UserWarning, match="at step 120: .* snapshot of step 60, which undoes 60 optimizer steps"):
        module = fit_classifier(
            UnwrappedOptimizerClassifier, 6, create_classifier_callback(), invalid_loss_strategy="off"
        )
    assert module.compute_test_loss() < 0.5
    assert not module.trainer.optimizers[0]._optimizer_step_post_hooks


def test_the_second_of_two_toggled_optimizers_diverges():
    class TwoOptimizerClassifier(ManualClassifier):
        def __init__(self):
            super().__init__()
            self.other = deepcopy(self.net)

        def configure_optimizers(self):
            return [torch.optim.Adam(net.parameters(), 0.01) for net in (self.net, self.other)]

        def training_step(self, batch, batch_idx):
            self.optimizers()[1].param_groups[0]["lr"] = 20.0 if self.total_batch_index == 70 else 0.01
            for optimizer, net in zip(self.optimizers(), (self.net, self.other)):
                self.toggle_optimizer(optimizer)
                self.manual_backward(nn.functional.cross_entropy(net(batch[0]), batch[1]))
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

    module = fit_classifier(TwoOptimizerClassifier, 5, create_classifier_callback())
    assert get_rollback_count(module) == 1
    assert flatten_parameters(module).abs().max() < 5
    assert all(parameter.requires_grad for parameter in module.parameters())
