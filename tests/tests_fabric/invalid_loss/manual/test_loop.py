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
"""Fabric programs that were not written for the guard give the same results with a strategy set."""

import pytest
import torch
from torch import nn

from lightning.fabric.utilities import InvalidLossError, InvalidLossPolicy
from tests_fabric.helpers import fabric_loop
from tests_fabric.helpers.fabric_loop import assert_fabric_matches_reference, launch_fabric
from tests_fabric.helpers.fault_schedules import FaultSchedule, Net, compute_reference, flatten_parameters
from tests_fabric.helpers.ranks import assert_all_raise, run_on_ranks


def set_up_fabric(schedule):
    fabric = launch_fabric(schedule)
    net = schedule.build()
    return fabric, *fabric.setup(net, schedule.optimizer(net.parameters()))


def assert_unchanged(program, world_size=2, **options):
    def job():
        schedules = [
            FaultSchedule(strategy, world_size=world_size, **options) for strategy in ("never_skip", "raise", None)
        ]
        return [program(schedule, *set_up_fabric(schedule)) for schedule in schedules]

    for *protected, unprotected in run_on_ranks(world_size, job):
        torch.testing.assert_close(protected, [unprotected] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("shape", [(), (1,), (3,)])
@pytest.mark.parametrize("is_before_step", [False, True])
def test_tensor_with_an_unmanaged_optimizer_is_trained(world_size, shape, is_before_step):
    def program(schedule, fabric, model, optimizer):
        log_alpha = torch.zeros(shape, requires_grad=True)
        alpha_optimizer = torch.optim.SGD([log_alpha], 0.1)
        for index in range(4):
            optimizer.zero_grad()
            fabric.backward(loss := model(schedule.get_batch(fabric.global_rank, index)))
            if not is_before_step:
                optimizer.step()
            alpha_optimizer.zero_grad()
            fabric.backward(-(log_alpha * (loss.item() - 1)).mean())
            alpha_optimizer.step()
            if is_before_step:
                optimizer.step()
        assert log_alpha.all()
        return flatten_parameters(model), log_alpha.detach()

    assert_unchanged(program, world_size)


@pytest.mark.parametrize("no_sync", [False, True])
def test_loss_that_reaches_no_parameter_on_one_rank_is_excluded(no_sync, monkeypatch):
    monkeypatch.setattr(
        fabric_loop.LossFunction, "get_fault", lambda self, index: self.schedule.faults.get((self.rank, index))
    )
    faults = {(1, 2): "sum_of_leaf", (0, 5): "sum_of_leaf"}
    assert_fabric_matches_reference(
        FaultSchedule("never_skip", faults, window_size=2, is_weighted=True), no_sync=no_sync
    )


@pytest.mark.parametrize("window_size", [1, 2])
def test_buffers_are_broadcast_when_ddp_would(window_size):
    class Centred(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, x):
            return super().forward(x - self.centre)

    def program(schedule, fabric, model, optimizer):
        for index in range(6):
            batch = schedule.get_batch(fabric.global_rank, index)
            ends_window = (index + 1) % window_size == 0
            with fabric.no_backward_sync(model, enabled=not ends_window):
                fabric.backward(model(batch))
            if ends_window:
                optimizer.step()
                optimizer.zero_grad()
            model.centre.lerp_(batch.mean(0), 0.5)
        return flatten_parameters(model), model.centre

    assert_unchanged(program, net=Centred)


@pytest.mark.parametrize("mask", [lambda grad, kept: grad.mul_(kept), lambda grad, kept: grad.masked_fill_(~kept, 0)])
def test_a_mask_in_mid_window_keeps_the_weighted_mean(mask):
    schedule = FaultSchedule("never_skip", world_size=1, is_weighted=True)
    fabric, model, _ = set_up_fabric(schedule)
    reference = schedule.build()
    batches = [schedule.get_batch(0, index) for index in range(3)]
    masks = [torch.arange(p.numel()).view_as(p) % 3 == 1 for p in reference.parameters()]
    for batch in batches:
        fabric.backward(model(batch) / 3, loss_weight=len(batch))
        for parameter, kept in zip(model.parameters(), masks):
            mask(parameter.grad, kept)
    reference(torch.cat(batches)).backward()
    for parameter, reference_parameter, kept in zip(model.parameters(), reference.parameters(), masks):
        torch.testing.assert_close(parameter.grad, reference_parameter.grad * kept)


def train_on_chunks(schedule, fabric, model, optimizer, **options):
    for index in range(3):
        chunks = schedule.get_batch(fabric.global_rank, index).chunk(1 + 2 * ((index + fabric.global_rank) % 2))
        for chunk_count, chunk in enumerate(chunks, 1):
            with fabric.no_backward_sync(model, enabled=chunk_count < len(chunks)):
                fabric.backward(model(chunk) / len(chunks), **options)
        optimizer.step()
        optimizer.zero_grad()
    return flatten_parameters(model)


def test_ranks_may_make_different_numbers_of_unsynced_calls():
    assert_unchanged(train_on_chunks)


def test_weights_need_the_same_calls_on_every_rank():
    schedule = FaultSchedule("never_skip")

    def job():
        return train_on_chunks(schedule, *set_up_fabric(schedule), loss_weight=2)

    assert_all_raise(2, job, "InvalidLossError", "different numbers of backward calls, [1, 3]")


@pytest.mark.parametrize("layer", ["stem", "head"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_none_after_an_exception_in_backward_skips_that_update(world_size, layer):
    schedule = FaultSchedule("never_skip", {(world_size - 1, 2): "raises_in_backward"}, world_size)

    def job():
        def raise_memory_error(gradient):
            hooks.pop().remove()
            raise MemoryError

        fabric, model, optimizer = set_up_fabric(schedule)
        for index in range(schedule.batch_count):
            failing_weights = [getattr(model, layer).weight] if (fabric.global_rank, index) in schedule.faults else []
            hooks = [weight.register_hook(raise_memory_error) for weight in failing_weights]
            optimizer.zero_grad()
            try:
                fabric.backward(model(schedule.get_batch(fabric.global_rank, index)))
            except MemoryError:
                fabric.backward(None)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 1 if optimizer.step_was_skipped else 0.95
        return flatten_parameters(model)

    for weights in run_on_ranks(world_size, job):
        torch.testing.assert_close(weights, compute_reference(schedule).weights, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("interval", "is_stopped"), [(8, False), (4, True)])
def test_max_invalid_fraction_counts_backward_calls(interval, is_stopped):
    fabric = launch_fabric(FaultSchedule(InvalidLossPolicy("never_skip", max_invalid_fraction=0.2), world_size=1))
    net = nn.Linear(1, 1)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.01))
    try:
        for index in range(160):
            optimizer.zero_grad()
            fabric.backward(model(torch.tensor([1.0 if index % interval else torch.nan])).sum())
            optimizer.step()
    except InvalidLossError as error:
        assert "max_invalid_fraction" in str(error)  # noqa: PT017
        assert "No rank has had a finite loss" not in str(error)  # noqa: PT017
    assert (index < 159) == is_stopped
