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
import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from tests_fabric.helpers.sync_counter import SyncCounter
from torch.utils.checkpoint import checkpoint

from lightning.pytorch.plugins import MixedPrecision
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    Net,
    assert_matches_reference,
    both_strategies,
    create_sgd,
    distribute_faults,
    fit_schedule,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import ListLogger, assert_all_raise, run_on_ranks


class Manual(FaultyModel):
    automatic_optimization = False

    def train_on_batch(self, optimizer, batch, batch_idx):
        loss = self.compute_loss(batch, batch_idx)
        self.manual_backward(loss)
        optimizer.step()
        return {"loss": None if loss is None else loss.detach()}

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        output = self.train_on_batch(optimizer, batch, batch_idx)
        if not optimizer.step_was_skipped:
            self.lr_schedulers().step()
        return output


@both_strategies
@pytest.mark.parametrize("fault", ["none", "nan_input", "nan_from_head", "constant", "nan_gradient"])
def test_one_backward(strategy, fault):
    assert_matches_reference(FaultSchedule(strategy, distribute_faults(fault)), Manual)


@both_strategies
@pytest.mark.parametrize("world_size", [1, 3])
def test_retain_graph_in_a_closure(strategy, world_size):
    class Model(Manual):
        def train_on_batch(self, optimizer, batch, batch_idx):
            def closure():
                loss = self.compute_loss(batch, batch_idx)
                self.manual_backward(None if loss is None else loss / 4, retain_graph=True)
                self.manual_backward(None if loss is None else loss * 3 / 4)

            optimizer.step(closure)
            self.log("after", 1.0)
            assert self._current_fx_name == "training_step"

    assert_matches_reference(
        FaultSchedule(strategy, {(0, 0): "none", (world_size - 1, 2): "inf"}, world_size=world_size),
        Model,
        profiler="simple",
    )


class NetWithUnusedLayer(Net):
    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Linear(1, 1)

    def apply_body(self, hidden):
        return checkpoint(self.body, hidden, use_reentrant=True)


@pytest.mark.parametrize(("net", "option"), [(NetWithUnusedLayer, "find_unused_parameters"), (Net, "static_graph")])
@pytest.mark.parametrize("faults", [distribute_faults("none"), {(0, 0): "inf", (1, 0): "none", (1, 1): "nan_input"}])
def test_ddp_options(net, option, faults):
    assert_matches_reference(FaultSchedule("never_skip", faults, net=net, ddp={option: True}), Manual)


@both_strategies
def test_grad_scaler(strategy):
    class Model(Manual):
        def on_train_end(self):
            assert self.trainer.precision_plugin.scaler.get_scale() == 512

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=512.0))
    assert_matches_reference(
        FaultSchedule(strategy, distribute_faults("nan_input"), dtype=torch.float32),
        Model,
        tolerance=3e-3,
        plugins=plugin,
    )


@both_strategies
def test_no_sync(strategy):
    """The window is reweighted as a whole, whether its invalid microbatch was synced or not."""

    class Model(Manual):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            ends_window = batch_idx % 2 == 1
            with nullcontext() if ends_window else self.trainer.strategy.block_backward_sync(), SyncCounter() as costs:
                self.manual_backward(self.compute_loss(batch, batch_idx))
            assert ends_window or not costs.collectives
            if ends_window:
                optimizer.step()
                optimizer.zero_grad()

    schedule = FaultSchedule(strategy, {(0, 0): "nan_input", (1, 5): "none"})
    results = run_on_ranks(2, lambda: fit_schedule(schedule, Model))
    net = schedule.build()
    optimizer = create_sgd(net.parameters())
    windows = [
        dict.fromkeys([(1, 0), (0, 1), (1, 1)], 2 / 3),
        dict.fromkeys([(0, 2), (1, 2), (0, 3), (1, 3)], 0.5),
        dict.fromkeys([(0, 4), (1, 4), (0, 5)], 2 / 3),
    ]
    for factors in windows if strategy == "never_skip" else windows[1:2]:
        optimizer.zero_grad()
        sum(net(schedule.get_batch(*microbatch)) * factor for microbatch, factor in factors.items()).backward()
        optimizer.step()
    for result in results:
        torch.testing.assert_close(result.weights, flatten_parameters(net))
        assert result.stats == ((2, 0, 2) if strategy == "never_skip" else (2, 2, 0))


def test_step_right_after_no_sync_is_skipped_on_every_rank():
    class Model(Manual):
        def train_on_batch(self, optimizer, batch, batch_idx):
            with optimizer.toggle_model(sync_grad=False):
                super().train_on_batch(optimizer, batch, batch_idx)

    schedule = FaultSchedule("skip_if_any", {(0, 1): "none", (1, 3): "nan_gradient"})
    assert [(r.steps, r.stats) for r in run_on_ranks(2, lambda: fit_schedule(schedule, Model))] == [(4, (1, 2, 0))] * 2


class GAN(Manual):
    """The stem generates, and the rest discriminates. Faults affect the discriminator's loss."""

    should_toggle = True

    def configure_optimizers(self):
        net = self.net
        return create_sgd([*net.body.parameters(), *net.head.parameters()]), create_sgd(net.stem.parameters())

    def training_step(self, batch, batch_idx):
        losses = (lambda: self.compute_loss(batch, batch_idx), lambda: self.net(batch) / 2)
        for optimizer, loss in zip(self.optimizers(), losses):
            with self.toggled_optimizer(optimizer) if self.should_toggle else nullcontext():
                if not self.should_toggle:
                    optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()
                optimizer.zero_grad()


@both_strategies
@pytest.mark.parametrize("should_toggle", [True, False])
def test_gan(strategy, should_toggle):
    schedule = FaultSchedule(
        strategy, {(0, 0): "none", (1, 2): "nan_input"}, batch_count=4, ddp={"find_unused_parameters": True}
    )
    results = run_on_ranks(2, lambda: fit_schedule(schedule, type("Model", (GAN,), {"should_toggle": should_toggle})))
    reference = GAN(schedule)
    net = reference.net
    optimizers = reference.configure_optimizers()
    for index in range(schedule.batch_count):
        valid = [rank for rank in range(2) if (rank, index) not in schedule.faults]
        for optimizer, ranks, scale in zip(optimizers, (valid, [0, 1]), (1, 0.5)):
            if len(ranks) == 2 or strategy == "never_skip":
                net.zero_grad()
                (sum(net(schedule.get_batch(rank, index)) for rank in ranks) * scale / len(ranks)).backward()
                optimizer.step()
    for result in results:
        torch.testing.assert_close(result.weights, flatten_parameters(net))
        assert result.steps == (8 if strategy == "never_skip" else 6)


def test_one_optimizer_that_is_always_skipped_reaches_the_limit():
    schedule = FaultSchedule("skip_if_any", {(0, i): "none" for i in range(6)}, ddp={"find_unused_parameters": True})
    model_cls = type("Model", (GAN,), {"max_consecutive_skips": 2})
    assert_all_raise(
        2, lambda: fit_schedule(schedule, model_cls), "InvalidLossError", "batch 2", "max_consecutive_skips", "rank 0"
    )


def test_limit_of_zero_names_the_rank():
    schedule = FaultSchedule("skip_if_any", {(1, 0): "inf"})
    model_cls = type("Model", (Manual,), {"max_consecutive_skips": 0})
    assert_all_raise(2, lambda: fit_schedule(schedule, model_cls), "InvalidLossError", "batch 0", "rank 1: inf")


def test_step_in_a_later_hook_is_skipped_too():
    class Model(Manual):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.compute_loss(batch, batch_idx))

        def on_train_batch_end(self, *_):
            self.optimizers().step()
            self.observations.append(self.optimizers().step_was_skipped)

    schedule = FaultSchedule("skip_if_any", {(0, 1): "none"}, batch_count=3)
    assert [r.observations for r in run_on_ranks(2, lambda: fit_schedule(schedule, Model, profiler="simple"))] == [
        [False, True, False]
    ] * 2


def test_backward_during_validation_is_not_guarded():
    class Model(Manual):
        def val_dataloader(self):
            return torch.full((1, 2, 3), math.nan)

        def validation_step(self, batch):
            with torch.enable_grad():
                self.manual_backward(self.net(batch))
            self.observations.append(self.net.head.bias.grad.isnan().item())

    assert assert_matches_reference(FaultSchedule("raise", world_size=1), Model)[0].observations == [True, True]


def test_step_without_a_backward_call_is_applied():
    class Model(Manual):
        def train_on_batch(self, optimizer, batch, batch_idx):
            optimizer.step()

    assert [result.steps for result in run_on_ranks(2, lambda: fit_schedule(FaultSchedule("skip_if_any"), Model))] == [
        6,
        6,
    ]


@pytest.mark.parametrize("variant", ["returns", "only steps", "has no batch", "goes on to the next optimizer"])
def test_error_names_the_rank_that_omits_a_backward_call(variant):
    class Model(GAN):
        def training_step(self, batch, batch_idx):
            if (self.global_rank, batch_idx) != (1, 2):
                super().training_step(batch, batch_idx)
            elif variant == "only steps":
                self.optimizers()[0].step()
            elif variant == "goes on to the next optimizer":
                with self.toggled_optimizer(self.optimizers()[1]):
                    self.manual_backward(self.net(batch))

    faults = {(1, 2): "none_batch"} if variant == "has no batch" else {}
    schedule = FaultSchedule("never_skip", faults, world_size=3, ddp={"find_unused_parameters": True})
    assert_all_raise(
        3, lambda: fit_schedule(schedule, Model), "InvalidLossError", "rank 1 left out", "manual_backward(None)"
    )


def test_batch_that_is_missing_on_every_rank():
    results = run_on_ranks(
        2, lambda: fit_schedule(FaultSchedule("skip_if_any", {(0, 1): "none_batch", (1, 1): "none_batch"}), Manual)
    )
    assert [(result.steps, result.stats) for result in results] == [(5, (2, 0, 0))] * 2


@pytest.mark.parametrize(("fault", "phrase"), [("inf", "rank 1: inf"), ("nan_gradient", "gradient")])
def test_error_is_raised_even_if_the_step_catches_it(fault, phrase):
    class Model(Manual):
        def train_on_batch(self, optimizer, batch, batch_idx):
            for call in (lambda: self.manual_backward(self.compute_loss(batch, batch_idx)), optimizer.step):
                try:
                    call()
                except RuntimeError:
                    assert self.global_step == 2

    assert_all_raise(
        2, lambda: fit_schedule(FaultSchedule("raise", {(1, 2): fault}), Model), "InvalidLossError", "batch 2", phrase
    )


def test_raw_optimizer_cannot_be_skipped():
    class Model(Manual):
        def train_on_batch(self, optimizer, batch, batch_idx):
            super().train_on_batch(optimizer.optimizer, batch, batch_idx)

    schedule = FaultSchedule("skip_if_any", {(0, 2): "inf"})
    assert_all_raise(2, lambda: fit_schedule(schedule, Model), "InvalidLossError", "batch 2", "use_pl_optimizer")


def test_logging_hook_and_outputs():
    class Model(Manual):
        def train_on_batch(self, optimizer, batch, batch_idx):
            if self.get_fault(batch_idx) != "none":
                self.log("before", math.nan if self.get_fault(batch_idx) else self.global_rank + 1.0, sync_dist=True)
            output = super().train_on_batch(optimizer, batch, batch_idx)
            self.observations.append(float(self.trainer.callback_metrics["before"]))
            if output["loss"] is not None:
                self.log("after", output["loss"] * 0 + self.global_rank, sync_dist=True, on_epoch=True)
            return output

        def on_invalid_loss(self, batch, batch_idx, event):
            self.observations.append(event.reasons)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert (outputs == {}) == (self.get_fault(batch_idx) == "none")

    def job():
        logger = ListLogger()
        return fit_schedule(
            FaultSchedule("never_skip", {(0, 0): "none", (1, 2): "nan_input"}, batch_count=3), Model, logger=logger
        ), logger

    for result, logger in run_on_ranks(2, job):
        assert result.observations == [2, {0: "none"}, 1.5, 1, {1: "nan"}]
        assert logger.get_column("after_step") == {0: 1, 1: 0.5, 2: 0}
        assert logger.get_column("after_epoch") == {2: 0.5}


@pytest.mark.parametrize(("fault", "expected"), [("none", 1), ("nan_input", 1.5)])
def test_on_after_backward_reads_the_reduced_value(fault, expected):
    class Model(Manual):
        def train_on_batch(self, optimizer, batch, batch_idx):
            if self.get_fault(batch_idx) != "none":
                self.log("value", 10 * batch_idx + self.global_rank + 1.0, sync_dist=True)
            return super().train_on_batch(optimizer, batch, batch_idx)

        def on_after_backward(self):
            self.observations.append(float(self.trainer.callback_metrics["value"]))

    for result in assert_matches_reference(FaultSchedule("never_skip", {(1, 1): fault}, batch_count=3), Model):
        assert result.observations == [1.5, 10 + expected, 21.5]


def test_clean_batch_has_sync_points_at_backward_step_and_batch_end():
    class Model(Manual):
        def on_train_batch_start(self, *_):
            self.costs = SyncCounter().__enter__()

        def on_train_batch_end(self, *_):
            self.costs.close()
            self.observations = (self.costs.collectives, self.costs.sizes)

    assert assert_matches_reference(FaultSchedule("never_skip"), Model)[0].observations == (
        {"all_reduce": 3},
        {"all_reduce": 240},
    )


@pytest.mark.parametrize("strategy", [None, "off"])
def test_a_missing_loss_needs_a_strategy_and_a_nan_does_not(strategy):
    schedule = FaultSchedule(strategy, {(0, 1): "nan_input"}, world_size=1)
    assert run_on_ranks(1, lambda: fit_schedule(schedule, Manual))[0].weights.isnan().all() == (strategy == "off")
    schedule = replace(schedule, faults={(0, 1): "none"})
    assert_all_raise(1, lambda: fit_schedule(schedule, Manual), "MisconfigurationException", "invalid_loss_strategy")
