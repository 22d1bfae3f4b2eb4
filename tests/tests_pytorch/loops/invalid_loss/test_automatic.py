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
import warnings
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from lightning.pytorch.callbacks import LambdaCallback
from tests_pytorch.helpers.faults import (
    REASONS,
    FaultSchedule,
    FaultyModel,
    assert_matches_reference,
    assert_results_match,
    both_strategies,
    compute_reference,
    distribute_faults,
    fit_schedule,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import assert_all_raise, collect_rank_results, run_on_ranks


class HookRecordingModel(FaultyModel):
    def on_invalid_loss(self, batch, batch_idx, event):
        self.observations.append((batch_idx, event.reasons, event.nonfinite_gradient))


@both_strategies
@pytest.mark.parametrize("fault", REASONS)
def test_each_invalid_loss_reason(strategy, fault):
    reason = REASONS[fault]
    for result in assert_matches_reference(
        FaultSchedule(strategy, distribute_faults(fault), batch_count=9, window_size=2), HookRecordingModel
    ):
        assert result.observations == [
            (0, {0: reason}, False),
            (3, {1: reason}, False),
            (4, {0: reason, 1: reason}, False),
        ]


def test_mean_of_three_valid_microbatches_matches_hand_computed_value():
    class Scalar(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.value = torch.nn.Parameter(torch.zeros(()))

    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            return self.net.value * [[1, math.nan], [2, 9]][self.global_rank][batch_idx]

    schedule = FaultSchedule(
        "never_skip", batch_count=2, window_size=2, net=Scalar, optimizer=lambda p: torch.optim.SGD(p, lr=1)
    )
    assert [result.weights.item() for result in run_on_ranks(2, lambda: fit_schedule(schedule, Model))] == [-4, -4]


@both_strategies
@pytest.mark.parametrize("world_size", [1, 3])
def test_world_sizes_with_clipping(strategy, world_size):
    faults = {(0, 0): "none_batch", (world_size - 1, 4): "inf", (0, 6): "none"}
    assert_matches_reference(
        FaultSchedule(
            strategy, faults, world_size=world_size, batch_count=10, window_size=3, clip_threshold=0.5, epoch_count=2
        )
    )


@both_strategies
def test_nonfinite_gradient_with_finite_loss(strategy):
    schedule = FaultSchedule(strategy, {(1, 0): "nan_gradient", (0, 3): "nan_gradient", (1, 3): "none"}, window_size=2)
    for result in assert_matches_reference(schedule, HookRecordingModel):
        assert result.observations == [(1, {}, True), (3, {1: "none"}, strategy == "never_skip")]


def test_gradient_is_checked_after_user_hook_repairs_it():
    class Model(FaultyModel):
        def on_before_optimizer_step(self, optimizer):
            self.net.head.bias.grad.nan_to_num_(0)

    for result in run_on_ranks(2, lambda: fit_schedule(FaultSchedule(None, {(0, 1): "nan_gradient"}), Model)):
        assert (result.steps, result.stats) == (6, (0, 0, 0))
        assert result.weights.isfinite().all()


def test_finite_gradient_whose_square_overflows_is_skipped():
    class Model(FaultyModel):
        def on_before_optimizer_step(self, optimizer):
            self.net.body.weight.grad.fill_(1e308)

    assert fit_schedule(FaultSchedule(world_size=1, batch_count=1), Model).steps == 0


def test_loss_with_several_elements():
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            return torch.stack([self.net(batch), self.compute_loss(batch, batch_idx)])

        def backward(self, loss):
            loss.backward(torch.full_like(loss, 0.5))

    assert_matches_reference(FaultSchedule("never_skip", distribute_faults("inf")), Model)


def test_skipped_step_changes_no_state():
    class Model(FaultyModel):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            try:
                optimizer.step(closure)
            except Exception:
                self.observations.append("swallowed")
            self.observations.append(f"after step {batch_idx}")

        def on_before_optimizer_step(self, optimizer):
            self.observations.append("before step")

        def on_train_batch_start(self, batch, batch_idx):
            self.before = deepcopy(self.trainer.optimizers[0].state_dict())

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert self.optimizers().step_was_skipped == (batch_idx in (1, 2))
            if self.optimizers().step_was_skipped:
                torch.testing.assert_close(self.trainer.optimizers[0].state_dict()["state"], self.before["state"])

    schedule = FaultSchedule(
        None, {(1, 1): "nan_input", (0, 2): "nan_gradient"}, batch_count=4, optimizer=torch.optim.AdamW
    )
    for result in assert_matches_reference(schedule, Model):
        assert result.observations == ["before step", "after step 0", "before step", "before step", "after step 3"]


def test_module_that_clears_gradients_after_its_own_step():
    class Model(FaultyModel):
        def optimizer_zero_grad(self, *_):
            pass

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            closure()
            optimizer.step()
            optimizer.zero_grad()

    assert_matches_reference(FaultSchedule(None, {(1, 1): "nan_gradient", (0, 3): "none"}), Model)


def test_max_steps_counts_applied_steps_and_batch_counters_advance():
    class Model(FaultyModel):
        def val_dataloader(self):
            return [0]

        def validation_step(self, batch):
            self.observations.append((self.trainer.fit_loop.total_batch_idx, self.global_step))

        def configure_optimizers(self):
            optimizer = self.schedule.optimizer(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    schedule = FaultSchedule(None, {(0, 1): "none", (1, 3): "inf"}, batch_count=4, epoch_count=9)
    for result in run_on_ranks(
        2, lambda: fit_schedule(schedule, Model, max_steps=3, val_check_interval=2, num_sanity_val_steps=0)
    ):
        assert (result.steps, result.lr, result.observations) == (3, 0.025, [(1, 1), (3, 2)])


def test_hooks_and_outputs_on_the_invalid_rank():
    def job():
        calls = []

        def record_call(name):
            return lambda *_: calls.append(name)

        hooks = {name: record_call(name) for name in ("on_train_batch_start", "on_before_backward", "on_invalid_loss")}
        callback = LambdaCallback(on_train_batch_end=lambda _, __, outputs, *___: calls.append(outputs), **hooks)
        faults = {(0, 0): "none_in_dict", (0, 1): "none_batch", (0, 2): "nan_input"}
        fit_schedule(FaultSchedule("never_skip", faults, batch_count=3), callbacks=callback)
        return calls

    invalid, valid = run_on_ranks(2, job)
    start = ["on_train_batch_start"]
    rest = ["on_before_backward", "on_invalid_loss"]
    assert invalid[:-1] == [*start, *rest, {}, *rest, None, *start, *rest]
    assert invalid[-1]["loss"].isnan()
    assert valid[3]["loss"] == FaultSchedule().build()(FaultSchedule().get_batch(1, 0))  # not reweighted


@pytest.mark.parametrize(("fault", "expected_message"), [("inf", "rank 1: inf"), ("nan_gradient", "gradient")])
def test_raise_changes_no_weight(fault, expected_message):
    schedule = FaultSchedule("raise", {(1, 3): fault}, window_size=2)

    def job():
        model = HookRecordingModel(schedule)
        with pytest.raises(
            RuntimeError, match=f"epoch 0, batch 3: .*{expected_message}.*'never_skip'"
        ) as caught_warnings:
            schedule.create_trainer().fit(model)
        return caught_warnings.typename, flatten_parameters(model), len(model.observations)

    for name, weights, events in run_on_ranks(2, job):
        assert (name, events) == ("InvalidLossError", 1)
        torch.testing.assert_close(weights, compute_reference(replace(schedule, batch_count=2)).weights)


@pytest.mark.parametrize("limit", [0, 2])
def test_consecutive_skips(limit):
    model_cls = type("Limited", (FaultyModel,), {"max_consecutive_skips": limit})
    assert_matches_reference(
        FaultSchedule(None, {(0, i): "none" for i in (*range(limit), *range(limit + 1, 2 * limit + 1))}), model_cls
    )
    over_limit_schedule = FaultSchedule(None, {(1, i): "inf" for i in range(limit + 1)})
    expected_messages = (f"max_consecutive_skips={limit}", "rank 1: inf", f"batch {limit}")
    assert_all_raise(2, lambda: fit_schedule(over_limit_schedule, model_cls), "InvalidLossError", *expected_messages)


def test_no_limit_and_one_warning():
    model_cls = type("Unlimited", (FaultyModel,), {"max_consecutive_skips": None})
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        result = fit_schedule(
            FaultSchedule(None, {(0, i): "inf" for i in range(1, 120)}, world_size=1, batch_count=120), model_cls
        )
    assert result.stats == (119, 119, 0)
    (message,) = (str(warning.message) for warning in caught_warnings if "Invalid loss" in str(warning.message))
    assert "batch 1: rank 0: inf" in message


@pytest.mark.parametrize("fault", ["none", "none_batch"])
def test_default_strategy_keeps_upstream_handling_of_none_in_one_process(fault):
    unset, off = (
        fit_schedule(FaultSchedule(strategy, {(0, 1): fault}, world_size=1, window_size=3))
        for strategy in (None, "off")
    )
    assert_results_match([unset], off, tolerance=0)
    assert unset.steps == 2


def test_off_neither_checks_nor_allows_none():
    assert run_on_ranks(2, lambda: fit_schedule(FaultSchedule("off", {(1, 1): "nan_input"})))[0].weights.isnan().all()
    assert (
        "is not supported"
        in collect_rank_results(2, lambda: fit_schedule(FaultSchedule("off", {(1, 1): "none"})))[1].message
    )


def test_ranks_that_disagree_about_a_gradient_raise():
    class Model(FaultyModel):
        def on_before_optimizer_step(self, optimizer):
            self.net.head.bias.grad.mul_(math.nan if self.global_rank else 1)

    assert_all_raise(2, lambda: fit_schedule(FaultSchedule(), Model), "InvalidLossError", "no longer agree")


def test_anomaly_detection_stops_a_run_only_while_the_strategy_is_unset():
    schedule = FaultSchedule("never_skip", {(0, 1): "nan_input"}, world_size=1)
    assert_matches_reference(schedule, detect_anomaly=True)
    assert_all_raise(
        1, lambda: fit_schedule(replace(schedule, strategy=None), detect_anomaly=True), "RuntimeError", "returned nan"
    )


@both_strategies
@pytest.mark.parametrize("fault", ["none", "nan_input"])
def test_lbfgs_is_checked_on_first_closure_call(strategy, fault):
    def create_lbfgs(parameters):
        return torch.optim.LBFGS(parameters, lr=0.1, max_iter=3, tolerance_change=0)

    schedule = FaultSchedule(strategy, {(1, 1): fault}, batch_count=3, optimizer=create_lbfgs)
    results = run_on_ranks(2, lambda: fit_schedule(schedule))
    net = schedule.build()
    optimizer = create_lbfgs(net.parameters())
    for index, ranks in enumerate([(0, 1), (0,) if strategy == "never_skip" else (), (0, 1)]):

        def closure():
            optimizer.zero_grad()
            loss = torch.stack([net(schedule.get_batch(rank, index)) for rank in ranks]).mean()
            loss.backward()
            return loss

        if ranks:
            optimizer.step(closure)
            optimizer.param_groups[0]["lr"] *= 0.95
    for result in results:
        torch.testing.assert_close(result.weights, flatten_parameters(net))


@pytest.mark.parametrize("fault", ["none", "nan_input"])
@pytest.mark.parametrize(("world_size", "line_search"), [(2, None), (2, "strong_wolfe"), (3, "strong_wolfe")])
def test_lbfgs_uses_mean_loss_of_valid_ranks(fault, world_size, line_search):
    """With their local losses, the ranks would stop after different numbers of closure calls."""

    def create_lbfgs(parameters):
        return torch.optim.LBFGS(parameters, lr=0.2, max_iter=8, tolerance_change=0.05, line_search_fn=line_search)

    schedule = FaultSchedule(
        "never_skip", {(1, 0): fault}, world_size=world_size, batch_count=1, is_weighted=True, optimizer=create_lbfgs
    )
    results = run_on_ranks(world_size, lambda: fit_schedule(schedule))
    net = schedule.build()
    batch = torch.cat([schedule.get_batch(rank, 0) for rank in range(world_size) if rank != 1])

    def closure():
        net.zero_grad()
        loss = net(batch)
        loss.backward()
        return loss

    create_lbfgs(net.parameters()).step(closure)
    for result in results:
        torch.testing.assert_close(result.weights, flatten_parameters(net))


def test_none_in_a_later_evaluation_is_an_error():
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            self.observations.append(None)
            return self.net(batch) if len(self.observations) == 1 else None

    schedule = FaultSchedule("skip_if_any", world_size=1, optimizer=torch.optim.LBFGS)
    assert_all_raise(1, lambda: fit_schedule(schedule, Model), "InvalidLossError", "evaluated its closure again")


@both_strategies
def test_dataloader_iter(strategy):
    class Model(HookRecordingModel):
        def training_step(self, dataloader_iter):
            batch, batch_idx, _ = next(dataloader_iter)
            return super().training_step(batch if batch is None else batch.to(self.device), batch_idx)

    assert [
        entry[0]
        for entry in assert_matches_reference(FaultSchedule(strategy, distribute_faults("none")), Model)[0].observations
    ] == [0, 3, 4]


def test_epoch_that_ends_in_the_middle_of_a_window():
    class Model(FaultyModel):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) == (0, 1) else None

        def get_fault(self, index):
            return "none" if (self.current_epoch, self.global_rank) == (0, 1) else None

    for result in run_on_ranks(2, lambda: fit_schedule(FaultSchedule(window_size=3, epoch_count=2), Model)):
        assert (result.steps, result.stats) == (2, (1, 0, 0))  # the next epoch starts with a clean window


@both_strategies
@pytest.mark.parametrize("world_size", [1, 3])
def test_loss_weight_gives_the_gradient_of_one_large_batch(strategy, world_size):
    faults = {(0, 0): "zero_weight", (world_size - 1, 5): "nan_input"}
    assert_matches_reference(
        FaultSchedule(strategy, faults, world_size=world_size, batch_count=11, window_size=2, is_weighted=True)
    )


@pytest.mark.parametrize("first_weighted", [(0, 0), (0, 1), (2, 3)])
def test_loss_weight_defaults_to_one(first_weighted):
    class Rows(FaultSchedule):
        def get_batch(self, rank, index):
            batch = super().get_batch(rank, index)
            return batch if index >= first_weighted[rank] else batch[:1]

    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            loss = self.net(batch)
            return {"loss": loss, "loss_weight": torch.tensor([len(batch)])} if len(batch) > 1 else loss

    assert_matches_reference(Rows("skip_if_any", window_size=2, is_weighted=True), Model)


def test_single_nan_samples_can_be_dropped():
    class Dirty(FaultyModel):
        def training_step(self, batch, batch_idx):
            batch = torch.cat([batch, batch.new_full((batch_idx, 3), math.nan)])
            batch = batch[batch.isfinite().all(1)]
            return {"loss": self.net(batch), "loss_weight": len(batch)}

    assert_matches_reference(FaultSchedule("never_skip", is_weighted=True), Dirty)


def test_loss_weight_is_an_ordinary_key_while_the_strategy_is_unset():
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            return {"loss": self.net(batch), "loss_weight": -batch_idx}

    assert_matches_reference(FaultSchedule(), Model)


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, "3", torch.ones(2)])
def test_invalid_loss_weight_raises_on_every_rank(weight):
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            return {"loss": self.net(batch), "loss_weight": weight if (self.global_rank, batch_idx) == (1, 2) else 1}

    assert_all_raise(
        2,
        lambda: fit_schedule(FaultSchedule("never_skip"), Model),
        "InvalidLossError",
        "rank 1",
        "batch 2",
        "loss_weight",
    )
