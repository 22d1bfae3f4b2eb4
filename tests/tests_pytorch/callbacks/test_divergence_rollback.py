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
import gc
import math
import pickle
import random
import warnings
from functools import partial

import pytest
import torch
from tests_fabric.helpers.sync_counter import SyncCounter
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import DivergenceRollback, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.callbacks.divergence.host_copies import _HostCopy
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from tests_pytorch.helpers.divergence import (
    SURVIVING_STEPS,
    LearningRateSpikeMixin,
    assert_weights_match,
    compute_weight_history,
    create_adam,
    create_callback,
    create_schedule,
)
from tests_pytorch.helpers.faults import FaultyModel, ManualFaultyModel, Net, fit_schedule, flatten_parameters
from tests_pytorch.helpers.ranks import ListLogger, assert_all_raise, run_on_ranks

create_single_rank_schedule = partial(create_schedule, world_size=1)
pytestmark = pytest.mark.filterwarnings("ignore:The run has diverged", "ignore:Invalid loss in")


def get_full_rate_steps(*ranges):
    return {update: 1.0 for part in ranges for update in part}


class SpikingModel(LearningRateSpikeMixin, FaultyModel):
    def on_train_end(self):
        self.observations.append(self.trainer.invalid_loss_stats.rollbacks)


class ManualModel(SpikingModel, ManualFaultyModel):
    pass


class HealthyModel(SpikingModel):
    spike_steps = ()


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_rollback_restores_weights_and_keeps_global_step_and_lr(world_size):
    cases = [
        (create_schedule(world_size=world_size), SpikingModel),
        (create_schedule("off", world_size=world_size), SpikingModel),
        (create_schedule("never_skip", world_size=world_size, batch_count=48, window_size=2), SpikingModel),
        (create_schedule(world_size=world_size), ManualModel),
        (create_schedule("never_skip", world_size=world_size), ManualModel),
    ]
    by_rank = run_on_ranks(world_size, lambda: [fit_schedule(*case, callbacks=[create_callback()]) for case in cases])
    for (schedule, _), *results in zip(cases, *by_rank):
        assert_weights_match([result.weights for result in results], schedule)
        for result in results:
            assert (result.steps, result.observations, result.lr) == (24, [2], pytest.approx(0.02 * 0.95**24))


def test_warning_counts_the_undone_steps():
    with pytest.warns(UserWarning, match="has diverged") as caught:
        fit_schedule(create_single_rank_schedule(), SpikingModel, callbacks=[create_callback()])
    first, second = (str(warning.message) for warning in caught if "has diverged" in str(warning.message))
    assert "at step 16: its loss is" in first
    assert "snapshot of step 8, which undoes 8 optimizer steps. The learning rate is unchanged" in first
    assert "snapshot of step 8, which undoes 4 optimizer steps. The learning rate is now 0.5 times" in second


def test_first_rollback_to_a_later_snapshot_keeps_the_lr():
    schedule = create_single_rank_schedule(batch_count=36)
    model_cls = type("DivergesTwice", (SpikingModel,), {"spike_steps": (13, 29)})
    result = fit_schedule(schedule, model_cls, callbacks=[create_callback()])
    assert_weights_match([result.weights], schedule, get_full_rate_steps(range(8), range(16, 24), range(32, 36)))


@pytest.mark.parametrize("where", ["hook", "step", "scheduler"])
def test_lr_scale_applies_when_other_code_sets_the_lr(where):
    def get_lr_factor(update):
        return 0.95**update * (1e3 if update in SpikingModel.spike_steps else 1)

    class SetsLearningRate(HealthyModel):
        def configure_optimizers(self):
            optimizer = create_adam(self.parameters())
            scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer, get_lr_factor if where == "scheduler" else lambda _: 1
            )
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def on_train_batch_start(self, batch, batch_idx):
            if where == "hook":
                self.optimizers().param_groups[0]["lr"] = 0.02 * get_lr_factor(batch_idx)

        def training_step(self, batch, batch_idx):
            if where == "step":
                self.optimizers().param_groups[0]["lr"] = 0.02 * get_lr_factor(batch_idx)
            return self.net(batch)

    assert_weights_match(
        [fit_schedule(create_single_rank_schedule(), SetsLearningRate, callbacks=[create_callback()]).weights],
        create_single_rank_schedule(),
    )


def test_checkpoint_restores_lr_scale_and_rollback_count(tmp_path):
    schedule = create_single_rank_schedule()
    trainer = schedule.create_trainer(callbacks=[callback := create_callback()])
    trainer.fit(SpikingModel(schedule))
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks
    assert pickle.loads(pickle.dumps(callback)).lr_scale == 0.5

    schedule.get_batch = lambda rank, index: create_single_rank_schedule().get_batch(rank, index + 24)
    trainer = schedule.create_trainer(callbacks=[create_callback()], max_epochs=2)
    model = HealthyModel(schedule)
    trainer.fit(model, ckpt_path=tmp_path / "run.ckpt", weights_only=True)
    assert model.observations == [2]
    assert_weights_match(
        [flatten_parameters(model)],
        create_single_rank_schedule(),
        {**SURVIVING_STEPS, **dict.fromkeys(range(24, 48), 0.5)},
    )

    assert_weights_match(
        [fit_schedule(create_single_rank_schedule(), HealthyModel, callbacks=[callback]).weights],
        create_single_rank_schedule(),
        get_full_rate_steps(range(24)),
    )


class NaNOptimizerStateModel(HealthyModel):
    """After update 14, the optimizer's state is NaN, which the next update passes on to the weights."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx + 1 == 14 * self.schedule.window_size:
            self.trainer.optimizers[0].state[self.net.head.bias]["exp_avg"].fill_(math.nan)


@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_nonfinite_weights_are_rolled_back_immediately_with_their_average(strategy):
    schedule = create_schedule(strategy, batch_count=48, window_size=2)
    results = run_on_ranks(
        2,
        lambda: fit_schedule(
            schedule, NaNOptimizerStateModel, callbacks=[WeightAveraging(), create_callback(every_n_steps=6)]
        ),
    )
    # Update 15 writes NaN and the next is skipped, so the schedule is one step behind the data from there on.
    history = compute_weight_history(
        schedule, {**get_full_rate_steps(range(6)), **dict.fromkeys(range(16, 24), 1 / 0.95)}
    )
    for result in results:
        torch.testing.assert_close(result.weights, torch.stack(history).mean(0), rtol=0, atol=1e-8)
        assert result.observations == [1]


def test_nonfinite_weights_after_the_last_step_are_rolled_back():
    class NaNAfterLastStep(HealthyModel):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 13:
                self.net.head.bias.data.fill_(math.nan)

    schedule = create_single_rank_schedule("never_skip", batch_count=14)
    assert_weights_match(
        [fit_schedule(schedule, NaNAfterLastStep, callbacks=[create_callback()]).weights],
        schedule,
        get_full_rate_steps(range(8)),
    )


def test_no_snapshot_has_nonfinite_optimizer_state():
    schedule = create_single_rank_schedule("off", batch_count=21)
    nan_callback_cls = type(
        "NaNCallback",
        (Callback,),
        {"on_train_batch_end": lambda _, __, model, *args: NaNOptimizerStateModel.on_train_batch_end(model, *args)},
    )
    result = fit_schedule(schedule, HealthyModel, callbacks=[nan_callback_cls(), create_callback(every_n_steps=7)])
    assert_weights_match([result.weights], schedule, get_full_rate_steps(range(14, 21)))


@pytest.mark.parametrize("limit", [{"max_consecutive_skips": 2}, {"max_invalid_fraction": 0.02}])
def test_exceeded_limit_rolls_back_only_for_damaged_weights(limit):
    options = {"callbacks": [create_callback(every_n_steps=8)], "invalid_loss_strategy": InvalidLossPolicy(**limit)}
    schedule = create_schedule(faults={(rank, index): "nan_input" for rank in range(2) for index in range(17, 24)})
    job = lambda: fit_schedule(schedule, HealthyModel, **options)
    assert_all_raise(2, job, "InvalidLossError", "batch 19", next(iter(limit)), "found no damage to the weights")

    model_cls = type("Overflows", (SpikingModel,), {"spike_steps": (16,), "spike_value": 1e200})
    result = fit_schedule(
        create_single_rank_schedule(faults={(0, 20): "none"}), model_cls, logger=(logger := ListLogger()), **options
    )
    assert (result.observations, result.stats[1]) == ([1], 4)  # The rollback has reset the limit's count.
    assert set(logger.get_column("invalid_loss/rollbacks").values()) == {1}
    assert_weights_match(
        [result.weights],
        create_single_rank_schedule(),
        {**get_full_rate_steps(range(8)), **dict.fromkeys(range(21, 24), 0.95**-4)},
    )


@pytest.mark.filterwarnings("ignore:.*as a new level")
def test_rollback_restores_the_spike_threshold():
    class LossSpikeModel(SpikingModel):
        spike_steps = (65,)

        def compute_loss(self, batch, index):
            return self.net(batch) + 1e3 * (index == 82)

        def on_invalid_loss(self, batch, batch_idx, event):
            self.observations.append(batch_idx)

    policy = InvalidLossPolicy(spike_sigma=20)
    result = fit_schedule(
        create_single_rank_schedule(batch_count=90),
        LossSpikeModel,
        callbacks=[create_callback(every_n_steps=20)],
        invalid_loss_strategy=policy,
    )
    assert result.observations[-2:] == [82, 1]


def test_exceeding_max_rollbacks_saves_the_snapshot_without_overwriting(tmp_path):
    (tmp_path / "healthy-step=8.ckpt").write_text("of an earlier run")
    path = tmp_path / "healthy-step=8-v1.ckpt"
    model_cls = type("RepeatedlyDiverging", (SpikingModel,), {"spike_steps": (13, 17, 21)})
    job = lambda: fit_schedule(
        create_schedule(), model_cls, callbacks=[create_callback(max_rollbacks=2)], default_root_dir=tmp_path
    )
    assert_all_raise(2, job, "InvalidLossError", "`max_rollbacks=2`", f" {path} ")
    checkpoint = torch.load(path, map_location="cpu")
    (model := SpikingModel(create_schedule())).load_state_dict(checkpoint["state_dict"])
    assert_weights_match([flatten_parameters(model)], create_schedule(), get_full_rate_steps(range(8)))
    assert (checkpoint["global_step"], checkpoint["callbacks"]["DivergenceRollback"]["lr_scale"]) == (24, 0.5)


def test_error_names_a_nonfinite_tensor_missing_from_the_snapshot():
    class AddsParameter(HealthyModel):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 9:
                self.adapter = nn.Parameter(torch.tensor(math.nan))
                self.trainer.optimizers[0].param_groups[0]["params"].append(self.adapter)

    with pytest.raises(InvalidLossError, match="cannot restore `adapter`"):
        fit_schedule(create_single_rank_schedule("off"), AddsParameter, callbacks=[create_callback()])


def test_rollback_restores_the_loss_scale():
    class FullPrecisionLossModel(SpikingModel):
        def compute_loss(self, batch, index):
            with torch.autocast("cpu", enabled=False):
                return self.net(batch)

    schedule = create_single_rank_schedule(dtype=torch.float32)
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=3)
    result = fit_schedule(
        schedule,
        FullPrecisionLossModel,
        callbacks=[create_callback()],
        plugins=MixedPrecision("16-mixed", "cpu", scaler),
    )
    assert_weights_match([result.weights], schedule, tolerance=1e-6)
    assert scaler.get_scale() == 2 ** (len(SURVIVING_STEPS) // 3)


@pytest.mark.slow
def test_rollback_restores_the_state_of_a_wrapped_optimizer():
    schedule = create_schedule(
        optimizer=lambda parameters: ZeroRedundancyOptimizer(list(parameters), torch.optim.Adam, **create_adam.keywords)
    )
    assert_weights_match(
        run_on_ranks(2, lambda: fit_schedule(schedule, SpikingModel, callbacks=[create_callback()]).weights),
        create_schedule(),
    )


def test_rollback_restores_stochastic_weight_averaging():
    class LateDivergenceModel(HealthyModel):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 13:
                self.net.head.bias.data.fill_(1e6)

    swa = StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)
    with pytest.warns(UserWarning, match="SWA is currently only supported every epoch"):
        result = fit_schedule(
            create_single_rank_schedule(batch_count=2, epoch_count=12),
            LateDivergenceModel,
            callbacks=[swa, create_callback()],
        )
    assert (result.observations, int(swa.n_averaged)) == ([1], 9)
    assert result.weights.abs().max() < 2


class StatefulNet(Net):
    """Its forward pass writes all kinds of state, and draws from every generator."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)
        self.teacher = nn.Linear(5, 5).requires_grad_(False)
        self.register_buffer("mask", torch.tensor([-math.inf]).expand(3), persistent=False)
        self.register_buffer("center", torch.zeros(5))
        self.python = random.Random(0)
        self.numpy = pytest.importorskip("numpy").random.default_rng(0)
        self.generator = torch.Generator().manual_seed(0)
        self.step_calls = {"all": []}
        self.counter = torch.zeros(())

    def apply_body(self, hidden):
        self.teacher.weight.data.lerp_(self.body.weight.data, 0.1)
        self.teacher.bias.data = 0.9 * self.teacher.bias.data + 0.1 * self.body.bias.data
        self.center = 0.9 * self.center + 0.1 * hidden.detach().mean(0)
        self.step_calls["all"].append(1)
        self.counter += 1
        noise = torch.rand((), generator=self.generator) + random.random() + self.counter / len(self.step_calls["all"])
        noise += self.python.random() + self.numpy.random()
        return (
            self.body(nn.functional.dropout(self.norm(hidden), 0.1)) + self.teacher(hidden - self.center) + noise / 99
        )


@pytest.mark.parametrize(
    ("world_size", "base"), [(1, HealthyModel), pytest.param(2, HealthyModel, marks=pytest.mark.slow), (1, ManualModel)]
)
def test_healthy_run_is_bitwise_unchanged(world_size, base):
    class LoggingModel(base):
        spike_steps = ()

        def __init__(self, schedule):
            super().__init__(schedule)
            self.mean = MeanMetric()
            self.all = CatMetric()

        def train_dataloader(self):
            return DataLoader([{"x": batch} for batch in super().train_dataloader()], batch_size=None)

        def compute_loss(self, batch, index):
            loss = self.net(batch.pop("x"))
            self.mean(loss.detach())
            self.all.update(loss.detach())
            self.log_dict({"loss": loss, "mean": self.mean}, on_epoch=True, sync_dist=True, batch_size=1)
            self.logger.log_metrics({"direct": index})
            return loss

        def on_train_end(self):
            super().on_train_end()
            self.losses = self.all.compute()

    def train(*callbacks):
        random.seed(0)
        schedule = create_schedule(world_size=world_size, net=StatefulNet, batch_count=12)
        trainer = schedule.create_trainer(callbacks=list(callbacks), logger=ListLogger())
        model = LoggingModel(schedule)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*DivergenceRollback")
            trainer.fit(model)
        state = [value.tolist() for value in (*model.state_dict().values(), model.losses, torch.rand(1))]
        return state, trainer.logger.rows, model.all._update_count, random.random(), model.observations

    for without_callback, with_callback in run_on_ranks(
        world_size, lambda: (train(), train(create_callback(every_n_steps=3)))
    ):
        assert with_callback == without_callback


@pytest.mark.slow
@pytest.mark.parametrize("change", ["harder", "another task", "another task for a while", "bad batches"])
def test_data_shift_causes_no_rollback(change):
    flipped = {"another task": range(50, 120), "another task for a while": range(42, 59)}.get(change, ())

    class DataShiftModel(HealthyModel):
        def configure_optimizers(self):
            return create_adam(self.parameters(), lr=0.05)

        def compute_loss(self, batch, index):
            if change == "bad batches":
                return super().compute_loss(batch, index)
            net = self.net
            x = batch * (30 if change == "harder" and index >= 50 else 1)
            target = x.sum(1) + 5 * (index in flipped)
            return (net.head(net.body(net.stem(x).sin())).squeeze(1) - target).square().mean()

    faults = {(0, 0): "nan_input", (1, 10): "none", (1, 19): "none_batch", (0, 39): "inf", (1, 39): "nan_input"}
    schedule = (
        create_schedule("never_skip", faults, batch_count=80)
        if change == "bad batches"
        else create_single_rank_schedule(batch_count=80)
    )
    assert (
        run_on_ranks(
            schedule.world_size,
            lambda: fit_schedule(schedule, DataShiftModel, callbacks=[create_callback(every_n_steps=20)]).observations,
        )
        == [[0]] * schedule.world_size
    )


class ScriptedLossModel(HealthyModel):
    """Its loss is a weight that no gradient moves. That and the rate are given for each interval between two checks."""

    def on_train_start(self):
        self.net.head.bias.data.fill_(1)

    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] = 1e-3 * self.rates[batch_idx // 64]
        self.net.head.bias.data.fill_(self.losses[batch_idx // 64])

    def compute_loss(self, batch, index):
        return self.net.head.bias.detach().sum() + 0 * self.net(batch)


def count_scripted_rollbacks(losses, rates):
    model_cls = type("Scripted", (ScriptedLossModel,), {"losses": losses, "rates": rates})
    return fit_schedule(
        create_single_rank_schedule(batch_count=64 * len(losses)),
        model_cls,
        callbacks=[create_callback(every_n_steps=64)],
    ).observations[0]


@pytest.mark.parametrize(
    ("losses", "expected_rollbacks"),
    [((1.2, 1.2, 1.2), 1), ((1.2, 1.2, 1, 1.2), 0), ((1.1, 1.1, 1.1), 0), ((1.1, 1.2, 1.3), 1)],
    ids=["lasting", "passing", "small", "creeping"],
)
def test_moderate_loss_increase_rolls_back_only_if_it_persists(losses, expected_rollbacks):
    assert count_scripted_rollbacks((1, *losses), [1] * 5) == expected_rollbacks


@pytest.mark.parametrize(
    ("rates", "expected_rollbacks"), [((1, 0.1, 0.1, 1), 0), ((0.1, 0.1, 0.1, 1), 1), ((1, 1, 1, 1), 1)]
)
def test_warm_restart_widens_the_margin(rates, expected_rollbacks):
    assert count_scripted_rollbacks((1, 1, 1, 1.5), rates) == expected_rollbacks


def test_adversarial_optimizers_cause_no_rollback():
    class AdversarialModel(HealthyModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [create_adam(part.parameters(), lr=0.2) for part in (self.net.stem, self.net.head)]

        def on_train_batch_start(self, batch, batch_idx):
            pass

        def training_step(self, batch, batch_idx):
            """The head learns to raise what the stem is to lower."""
            for optimizer, loss_factor in zip(self.optimizers(), (1, -0.1)):
                with optimizer.toggle_model():
                    self.manual_backward(loss_factor * self.net(batch).log1p() + 1)
                    self.clip_gradients(optimizer, 1.0)
                    optimizer.step()
                    optimizer.zero_grad()

    without_callback, with_callback = (
        fit_schedule(create_single_rank_schedule(), AdversarialModel, callbacks=callbacks)
        for callbacks in ([], [create_callback(every_n_steps=8)])
    )
    assert torch.equal(with_callback.weights, without_callback.weights)
    assert with_callback.observations == [0]


def test_collectives_host_reads_and_snapshot_memory():
    """Between snapshots, a batch makes the same collectives and reads as without. There are two copies of the state."""

    class CostCountingModel(HealthyModel):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.observations.append((self.costs.collectives.total(), self.costs.host_reads))
            self.costs.collectives.clear()
            self.costs.host_reads = 0
            if batch_idx == 22:
                self.copied_count = sum(
                    instance.parts[0].numel() for instance in gc.get_objects() if type(instance) is _HostCopy
                )

    def train(*callbacks):
        with SyncCounter() as CostCountingModel.costs:
            create_schedule().create_trainer(callbacks=list(callbacks)).fit(
                model := CostCountingModel(create_schedule())
            )
        return [
            costs for index, costs in enumerate(model.observations[:24]) if index and index % 4 != 3
        ], model.copied_count

    for (without_callback, _), (with_callback, copied_count) in run_on_ranks(
        2, lambda: (train(), train(create_callback()))
    ):
        assert with_callback == without_callback
        assert copied_count == 2 * (
            3 * len(flatten_parameters(Net())) + 6
        )  # weights, two moments, and a count for each tensor


def test_unsupported_configuration_raises():
    class IteratorStepModel(HealthyModel):
        def training_step(self, dataloader_iter):
            raise AssertionError("a batch has begun")

    class LazyNet(Net):
        def __init__(self):
            super().__init__()
            self.stem = nn.LazyLinear(5)

    def create_optimizer_without_lr(parameters):
        optimizer = create_adam(parameters)
        optimizer.param_groups[0]["lr"] = None
        return optimizer

    members = {
        name: value for name, value in vars(SingleDeviceStrategy).items() if name not in ("__init__", "_abc_impl")
    }
    third_party_strategy = type(
        "ThirdParty", (Strategy,), {**members, "_root_device": torch.device("cpu"), "setup": Strategy.setup}
    )()
    third_party_strategy.global_rank = 0
    third_party_strategy.local_rank = 0
    third_party_strategy.world_size = 1
    unscheduled = type(
        "Unscheduled",
        (HealthyModel,),
        {"configure_optimizers": lambda self: create_optimizer_without_lr(self.parameters())},
    )
    for phrase, schedule, model_cls, options in [
        ("dataloader_iter", create_single_rank_schedule(), IteratorStepModel, {}),
        ("`net.stem.weight`, which is uninitialized", create_single_rank_schedule(net=LazyNet), HealthyModel, {}),
        ("no `lr` to lower", create_single_rank_schedule(), unscheduled, {}),
        ("`ThirdParty`", create_single_rank_schedule(), HealthyModel, {"strategy": third_party_strategy}),
    ]:
        with warnings.catch_warnings(), pytest.raises(MisconfigurationException, match=phrase):  # noqa: PT012
            warnings.simplefilter("ignore")
            fit_schedule(schedule, model_cls, callbacks=[create_callback()], **options)


@pytest.mark.parametrize("arguments", [{"every_n_steps": 0}, {"max_rollbacks": -1}, {"lr_factor": 0}, {"lr_factor": 2}])
def test_argument_out_of_range_raises(arguments):
    with pytest.raises(MisconfigurationException, match=next(iter(arguments))):
        DivergenceRollback(**arguments)
