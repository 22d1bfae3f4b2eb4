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
"""A loop written with Fabric, compared with the same single-process reference as the `Trainer`."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.utilities import InvalidLossPolicy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from tests_fabric.helpers.fabric_loop import LossFunction, assert_fabric_matches_reference, fit_fabric, launch_fabric
from tests_fabric.helpers.fault_schedules import (
    BatchNormNet,
    FaultSchedule,
    Net,
    both_strategies,
    create_sgd,
    distribute_faults,
    flatten_parameters,
)
from tests_fabric.helpers.ranks import assert_all_raise, run_on_ranks
from tests_fabric.helpers.sync_counter import SyncCounter


def set_up_fabric(schedule, **options):
    fabric = launch_fabric(schedule, **options)
    net = schedule.build()
    return fabric, *fabric.setup(net, schedule.optimizer(net.parameters()))


@pytest.mark.parametrize("fault", ["none", "nan_input"])
@pytest.mark.parametrize("ddp", [{"static_graph": True}, {"find_unused_parameters": True}])
def test_ddp_options(ddp, fault):
    assert_fabric_matches_reference(
        FaultSchedule("never_skip", distribute_faults(fault), batch_count=8, window_size=2, ddp=ddp, net=BatchNormNet)
    )


def test_norm_statistics_come_from_a_valid_rank():
    schedule = FaultSchedule(
        "never_skip", {(0, index): "nan_input" for index in range(3)}, batch_count=3, net=BatchNormNet
    )
    first, second = (result.observations for result in assert_fabric_matches_reference(schedule))
    torch.testing.assert_close(first, second)
    assert first["body.num_batches_tracked"] == 3
    assert first["body.running_var"].isfinite().all()


@both_strategies
@pytest.mark.parametrize("clip_threshold", [None, 0.5])
def test_only_an_overflow_lowers_the_loss_scale(strategy, clip_threshold):
    faults = {**distribute_faults("nan_input"), (1, 7): "nan_gradient"}
    schedule = FaultSchedule(
        strategy, faults, batch_count=12, window_size=2, clip_threshold=clip_threshold, dtype=torch.float32
    )

    def job():
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=512.0))
        return fit_fabric(schedule, plugins=plugin), plugin.scaler.get_scale()

    reference = run_on_ranks(2, lambda: fit_fabric(schedule))[0]
    for result, scale in run_on_ranks(2, job):
        torch.testing.assert_close(result.weights, reference.weights, rtol=0, atol=3e-3)
        assert (result.stats, scale) == (reference.stats, 256)


@both_strategies
@pytest.mark.parametrize("clear_mode", ["optimizer before", "model before", "optimizer after"])
def test_gan(strategy, clear_mode):
    """Each of the two losses fails on one rank and on all, with and without a forward pass."""
    faults = {(0, 0, 0): "none", (1, 1, 1): "none", (1, 2, 0): "nan", (0, 3, 1): "nan"}
    faults.update(dict.fromkeys([(0, 4, 0), (1, 4, 0), (0, 5, 1), (1, 5, 1)], "none"))
    schedule = FaultSchedule(strategy)

    def build_models():
        torch.manual_seed(0)
        return [nn.Linear(3, 1).double(), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()]

    def compute_loss(critic, generator, rank, index, model_index):
        fake = generator(schedule.get_batch(rank, index))
        return critic(fake).sin().mean() if model_index else critic(fake.detach()).cos().mean()

    def job():
        fabric = launch_fabric(schedule)
        models, optimizers = zip(*(fabric.setup(net, create_sgd(net.parameters())) for net in build_models()))
        for index in range(7):
            for model_index, (model, optimizer) in enumerate(zip(models, optimizers)):
                if clear_mode != "optimizer after":
                    (model if clear_mode == "model before" else optimizer).zero_grad()
                fault = faults.get((fabric.global_rank, index, model_index))
                loss = None if fault == "none" else compute_loss(*models, fabric.global_rank, index, model_index)
                fabric.backward(loss * math.nan if fault == "nan" else loss)
                optimizer.step()
                for other in optimizers[: model_index + 1] if clear_mode == "optimizer after" else ():
                    other.zero_grad()
        return flatten_parameters(nn.ModuleList(models))

    nets = build_models()
    optimizers = [create_sgd(net.parameters()) for net in nets]
    for index in range(7):
        for model_index, optimizer in enumerate(optimizers):
            ranks = [rank for rank in range(2) if (rank, index, model_index) not in faults]
            if len(ranks) == 2 or (ranks and strategy == "never_skip"):
                optimizer.zero_grad()
                torch.stack([compute_loss(*nets, rank, index, model_index) for rank in ranks]).mean().backward()
                optimizer.step()
    for weights in run_on_ranks(2, job):
        torch.testing.assert_close(weights, flatten_parameters(nn.ModuleList(nets)))


@both_strategies
def test_two_optimizers_share_one_backward_pass(strategy):
    schedule = FaultSchedule(strategy, distribute_faults("none"), is_weighted=True)

    def job():
        fabric = launch_fabric(schedule)
        net = schedule.build()
        model = fabric.setup_module(net)
        optimizers = fabric.setup_optimizers(*(create_sgd(layer.parameters()) for layer in net.children()))
        for index in range(schedule.batch_count):
            fabric.backward(
                LossFunction(schedule, fabric, model)(index),
                loss_weight=len(schedule.get_batch(fabric.global_rank, index)),
            )
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
                optimizer.param_groups[0]["lr"] *= 1 if optimizer.step_was_skipped else 0.95
        return flatten_parameters(net)

    torch.testing.assert_close(
        run_on_ranks(2, job), [result.weights for result in assert_fabric_matches_reference(schedule)]
    )


def test_step_with_closure_is_skipped_and_calls_on_invalid_loss():
    class Callback:
        def on_invalid_loss(self, event):
            events.append((event.reasons, event.nonfinite_gradient))

    events = []
    schedule = FaultSchedule("skip_if_any", {(1, 1): "inf", (0, 2): "nan_gradient"}, batch_count=4)

    def job():
        fabric, model, optimizer = set_up_fabric(schedule, callbacks=Callback())
        changed_and_skipped = []
        for index in range(schedule.batch_count):
            before = flatten_parameters(model)
            optimizer.zero_grad()
            optimizer.step(lambda: fabric.backward(LossFunction(schedule, fabric, model)(index)))
            changed_and_skipped.append((not torch.equal(before, flatten_parameters(model)), optimizer.step_was_skipped))
        return changed_and_skipped, events

    changed_and_skipped = [(True, False), (False, True), (False, True), (True, False)]
    assert run_on_ranks(2, job) == [(changed_and_skipped, [({1: "inf"}, False), ({}, True)])] * 2


def test_gradient_caching_is_not_an_invalid_loss():
    def job():
        schedule = FaultSchedule("raise")
        fabric, model, optimizer = set_up_fabric(schedule)
        batch = schedule.get_batch(fabric.global_rank, 0)
        with torch.no_grad():
            cached = model(batch).repeat(2)
        fabric.backward(cached.requires_grad_().sum() / 2)
        fabric.backward(model(batch) * cached.grad.sum())
        optimizer.step()
        return flatten_parameters(model)

    torch.testing.assert_close(
        run_on_ranks(2, job)[0], assert_fabric_matches_reference(FaultSchedule("raise", batch_count=1))[0].weights
    )


@pytest.mark.parametrize("omitted_index", [1, 3])
@pytest.mark.parametrize("runs_forward", [True, False])
def test_error_names_the_rank_that_omits_a_backward_call(omitted_index, runs_forward):
    def job():
        schedule = FaultSchedule("never_skip", world_size=3, net=BatchNormNet)
        fabric, model, optimizer = set_up_fabric(schedule)
        for index in range(4):
            is_omitted = (fabric.global_rank, index) == (1, omitted_index)
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                loss = model(schedule.get_batch(0, index)) if runs_forward or not is_omitted else None
                if not is_omitted:
                    fabric.backward(loss)
            if index % 2:
                optimizer.step()

    assert_all_raise(3, job, "InvalidLossError", "rank 1 left out", "fabric.backward(None)")


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [
        ("raise", "rank 1: inf"),
        (InvalidLossPolicy(max_consecutive_skips=1), "2 optimizer steps in a row"),
        (InvalidLossPolicy("never_skip", max_invalid_fraction=0.01), "rank 1 had 2"),
    ],
)
def test_exceeded_limit_raises_on_every_rank(setting, phrase):
    schedule = FaultSchedule(setting, {(1, 1): "inf", (1, 2): "inf"})
    assert_all_raise(2, lambda: fit_fabric(schedule), "InvalidLossError", phrase)


@pytest.mark.parametrize(("fault", "phrase"), [("raw", "stepped directly"), ("dead", "`head.bias` is no longer")])
def test_raw_step_and_dead_model_raise_on_every_rank(fault, phrase):
    def job():
        schedule = FaultSchedule("skip_if_any", {(0, 1): "inf"})
        fabric, model, optimizer = set_up_fabric(schedule)
        for index in range(2):
            fabric.backward(LossFunction(schedule, fabric, model)(index))
            (optimizer.optimizer if fault == "raw" else optimizer).step()
            model.head.bias.data.mul_(math.nan if fault == "dead" else 1)

    assert_all_raise(2, job, "InvalidLossError", phrase)


def test_clean_step_has_sync_points_at_the_reducing_backward_and_the_optimizer_step():
    def job():
        schedule = FaultSchedule("never_skip")
        fabric, model, optimizer = set_up_fabric(schedule)
        for index in range(2):
            with SyncCounter() as costs:
                with fabric.no_backward_sync(model):
                    fabric.backward(model(schedule.get_batch(0, index)), loss_weight=2 + fabric.global_rank)
                fabric.backward(model(schedule.get_batch(0, index)), loss_weight=3)
                optimizer.step()
        return costs.collectives

    assert run_on_ranks(2, job) == [{"all_reduce": 2}] * 2


@pytest.mark.parametrize("setting", [None, "off"])
def test_unset_is_unprotected(setting):
    result = fit_fabric(FaultSchedule(setting, {(0, 1): "nan_input"}, world_size=1))
    assert result.weights.isnan().all()
    assert result.stats == (0, 0, 0)
    with pytest.raises(MisconfigurationException, match="invalid_loss_strategy"):
        Fabric(accelerator="cpu", invalid_loss_strategy=setting).backward(None)


@pytest.mark.parametrize("option", [{"catch": (OSError,)}, {"uneven_inputs": "pad"}, {"evaluation": True}])
def test_trainer_only_options_are_rejected(option):
    with pytest.raises(MisconfigurationException, match=f"{next(iter(option))}.*needs the loops"):
        Fabric(accelerator="cpu", invalid_loss_strategy=InvalidLossPolicy(**option))


def test_output_gets_a_backward_hook_only_if_the_precision_needs_fabric_backward():
    fabric = Fabric(accelerator="cpu", invalid_loss_strategy="never_skip")
    assert fabric.setup(nn.Linear(1, 1))(torch.ones(1))._backward_hooks is None

    fabric = Fabric(accelerator="cpu", precision="bf16-mixed", invalid_loss_strategy="never_skip")
    with pytest.raises(RuntimeError, match="requires you to call `fabric.backward"):
        fabric.setup(nn.Linear(1, 1))(torch.ones(1)).sum().backward()


def test_copy_of_a_model_is_not_linked_to_the_guard():
    fabric = pickle.loads(pickle.dumps(Fabric(accelerator="cpu", invalid_loss_strategy="raise")))
    model = fabric.setup(nn.Linear(1, 1))
    assert copy.deepcopy(model)._invalid_loss_link is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_of_fabric_in_mid_run_keeps_the_counts(duplicate):
    fabric = Fabric(accelerator="cpu", invalid_loss_strategy="skip_if_any")
    net = Net()
    _, optimizer = fabric.setup(net, create_sgd(net.parameters()))
    fabric.backward(None)
    optimizer.step()
    assert duplicate(fabric).invalid_loss_stats.skipped_updates == 1
