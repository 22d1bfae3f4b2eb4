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
import warnings

import pytest
import torch
from tests_fabric.helpers.fabric_loop import launch_fabric
from torch import nn

from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.fault_injection import FaultInjectionModel, assert_policy_matches_reference
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, both_strategies, fit_schedule
from tests_pytorch.helpers.ranks import assert_all_raise, run_on_ranks


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(()))


def create_scripted_model(loss, norm=lambda rank, index: 1.0):
    """A model whose losses and gradients are given. Around both there is noise with a standard deviation of 0.1."""

    def compute(value, rank, index):
        noise = 0.1 * (-1) ** index
        return loss(rank, index) + noise + (norm(rank, index) + noise) * (value - value.detach())

    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            return compute(self.net.value, self.global_rank, self.trainer.fit_loop.total_batch_idx)

        def on_invalid_loss(self, batch, batch_idx, event):
            self.observations.append((self.trainer.fit_loop.total_batch_idx, event.reasons or event.gradient_spike))

    Model.compute = staticmethod(compute)
    return Model


def fit_and_get_events(model_cls, batches, world_size=1, **options):
    policy = InvalidLossPolicy("never_skip", spike_sigma=6)
    schedule = FaultSchedule(world_size=world_size, batch_count=batches, net=Scalar)
    first, *others = run_on_ranks(
        world_size, lambda: fit_schedule(schedule, model_cls, invalid_loss_strategy=policy, **options).observations
    )
    assert all(other == first for other in others)
    return first


@both_strategies
def test_a_spike_is_an_invalid_slot(strategy):
    schedule = FaultSchedule(
        strategy, {(0, 26): "spike", (1, 27): "spike", (1, 30): "spike"}, batch_count=34, window_size=2
    )
    assert_policy_matches_reference(schedule, spike_sigma=1000)


@pytest.mark.parametrize("world_size", [1, 2])
def test_threshold_and_warm_up(world_size):
    losses = {5: 1e8, 40: 5.4, 45: 1e8, 46: 5.7, 48: -50.0}  # a spike in the warm-up hides none either
    model_cls = create_scripted_model(lambda rank, index: losses.get(index, 5.0) if rank == 0 else 5.0)
    assert fit_and_get_events(model_cls, 50, world_size) == [(45, {0: "spike"}), (46, {0: "spike"})]


def test_gradient_is_checked_before_clipping():
    model_cls = create_scripted_model(
        lambda rank, index: 5.0, lambda rank, index: 100.0 if (rank, index) == (1, 30) else 1.0
    )
    assert fit_and_get_events(model_cls, 34, world_size=2, gradient_clip_val=0.01) == [(30, True)]


@pytest.mark.slow
@pytest.mark.parametrize("what", ["loss", "norm", "both", "loss of one rank"])
def test_lasting_change_of_level_is_accepted(what):
    def level(shifts):
        return lambda rank, index: 100.0 if shifts and index >= 30 and (rank or "one" not in what) else 1.0

    found = fit_and_get_events(
        create_scripted_model(level(what != "norm"), level(what in ("norm", "both"))), 70, world_size=2
    )
    assert [index for index, _ in found] == list(range(30, 30 + len(found)))
    assert 5 <= len(found) <= 10


@pytest.mark.parametrize("what", ["loss", "gradient norm"])
def test_a_level_that_alternates_is_accepted_and_named(what):
    def level(shifts):
        return lambda rank, index: 8.0 if shifts and index >= 30 and index % 4 else 1.0

    with pytest.warns(UserWarning, match="as a new level") as caught:
        result = fit_schedule(
            FaultSchedule(world_size=1, batch_count=70, net=Scalar),
            create_scripted_model(level(what == "loss"), level(True)),
            invalid_loss_strategy=InvalidLossPolicy(spike_sigma=6),
        )
    assert [index for index, _ in result.observations] == [i for i in range(30, 47) if i % 4][
        : 13 if what == "loss" else 12
    ]
    (message,) = (str(warning.message) for warning in caught if "new level" in str(warning.message))
    assert f"accepts a {what} of about 7.9" in message


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_loss_that_is_mostly_zero(world_size):
    def loss(rank, index):
        size = 1e3 if index == 70 else 1 + index % 7 if (index + rank) % 6 == 0 else 0
        return size - 0.1 * (-1) ** index  # without the noise

    assert fit_and_get_events(create_scripted_model(loss), 80, world_size) == [
        (70, dict.fromkeys(range(world_size), "spike"))
    ]


def test_level_is_in_checkpoints(tmp_path):
    model_cls = create_scripted_model(lambda rank, index: 1e3 if index == 30 else 5.0)
    policy = InvalidLossPolicy(spike_sigma=6)
    schedule = FaultSchedule(world_size=1, batch_count=30, net=Scalar)
    trainer = schedule.create_trainer(invalid_loss_strategy=policy)
    trainer.fit(model_cls(schedule))
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    trainer = schedule.create_trainer(invalid_loss_strategy=policy, max_epochs=2)
    model = model_cls(schedule)
    trainer.fit(model, ckpt_path=tmp_path / "run.ckpt", weights_only=True)
    assert model.observations == [(30, {0: "spike"})]


def test_fabric_with_two_losses_and_a_checkpoint():
    compute = create_scripted_model(
        lambda rank, index: 1e3 if (rank, index) == (1, 32) else 5.0, lambda _, i: 1 + 99 * (i == 34)
    )

    def train(indices, resume):
        fabric = launch_fabric(FaultSchedule(), invalid_loss_strategy=InvalidLossPolicy("never_skip", spike_sigma=6))
        nets = [nn.Linear(1, 1, bias=False) for _ in range(2)]
        pairs = [fabric.setup(net, torch.optim.SGD(net.parameters(), 0.0)) for net in nets]
        assert not resume or fabric.load("run.ckpt") == {}
        for index in indices:
            for (model, optimizer), offset in zip(pairs, (0, 1e4)):
                fabric.backward(compute.compute(model(torch.ones(1)).sum(), fabric.global_rank, index) + offset)
                optimizer.step()
                optimizer.zero_grad()
        fabric.save("run.ckpt", {})
        stats = fabric.invalid_loss_stats
        return dict(stats.by_reason), stats.skipped_updates

    assert (
        run_on_ranks(2, lambda: [train(range(30), False), train(range(30, 36), True)])
        == [[({}, 0), ({"spike": 2}, 2)]] * 2
    )


@pytest.mark.slow
def test_max_invalid_fraction():
    schedule = FaultSchedule("never_skip", {(1, index): "none" for index in (0, 1, 50, 100, 101)}, batch_count=103)
    assert_policy_matches_reference(schedule, max_invalid_fraction=0.03)
    policy = InvalidLossPolicy("never_skip", max_invalid_fraction=0.02)
    job = lambda: fit_schedule(schedule, FaultInjectionModel, invalid_loss_strategy=policy)
    assert_all_raise(2, job, "InvalidLossError", "batch 50", "rank 1 had 3 invalid", "max_invalid_fraction=0.02")


@pytest.mark.slow
def test_rank_that_is_always_invalid_gets_a_warning():
    def job():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit_schedule(FaultSchedule("never_skip", {(1, index): "none" for index in range(1, 103)}, batch_count=103))
        return [str(warning.message) for warning in caught if "in a row" in str(warning.message)]

    (message,), _ = run_on_ranks(2, job)
    assert "100 batches in a row were invalid on rank 1" in message
