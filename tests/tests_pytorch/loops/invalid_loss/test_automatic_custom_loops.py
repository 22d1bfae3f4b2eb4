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
"""Programs that override a part of the training loop, and get an invalid loss there."""

import copy
import math
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.loops.optimization import _AutomaticOptimization
from lightning.pytorch.plugins import Precision
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    ManualFaultyModel,
    Net,
    assert_matches_reference,
    assert_results_match,
    both_strategies,
    compute_reference,
    create_sgd,
    fit_schedule,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import assert_all_raise, run_on_ranks

MIXED = {(0, 0): "nan_input", (1, 2): "nan_gradient", (0, 4): "inf"}


class TwoStageBackwardModel(FaultyModel):
    """The loss reaches the head at once if `with_head` says so, and the other layers in the hook `second_stage`."""

    second_stage = "on_after_backward"
    with_head = False

    def training_step(self, batch, batch_idx):
        net = self.net
        self.hidden = None
        if self.get_fault(batch_idx) == "none":
            return None
        self.hidden = net.body(net.stem(batch).sin()) if self.with_head else net(batch)
        self.leaf = self.hidden.detach().requires_grad_()
        loss = (net.head(self.leaf).squeeze(1) - batch.sum(1)).square().mean() if self.with_head else self.leaf
        return {"loss": loss * (math.nan if self.get_fault(batch_idx) else 1), "loss_weight": len(batch)}

    def run_second_stage(self, hook):
        if hook == self.second_stage and self.hidden is not None:
            self.hidden.backward(self.leaf.grad)

    def on_after_backward(self):
        self.run_second_stage("on_after_backward")

    def on_before_optimizer_step(self, optimizer):
        self.run_second_stage("on_before_optimizer_step")


@pytest.mark.parametrize("with_head", [False, True])
@pytest.mark.parametrize("world_size", [1, 3])
def test_backward_in_two_stages_is_exact(with_head, world_size):
    faults = {(0, 1): "nan_input", (world_size - 1, 1): "none", (world_size - 1, 4): "nan_input"}
    model_cls = type("Model", (TwoStageBackwardModel,), {"with_head": with_head})
    assert_matches_reference(
        FaultSchedule("never_skip", faults, world_size=world_size, window_size=2, is_weighted=True), model_cls
    )


@pytest.mark.parametrize("is_weighted", [False, True])
def test_second_stage_of_invalid_microbatch_keeps_ranks_equal(is_weighted):
    """That rank has reweighted the window by the time its hook runs the second stage, and the others have not."""
    faults = {(index % 3, index): "nan_input" for index in range(1, 12, 2)}
    assert_matches_reference(
        FaultSchedule("never_skip", faults, world_size=3, batch_count=12, window_size=2, is_weighted=is_weighted),
        TwoStageBackwardModel,
    )


@pytest.mark.parametrize("strategy", [None, "never_skip"])
def test_first_stage_that_reaches_a_parameter_of_one_rank(strategy):
    class Model(TwoStageBackwardModel):
        _ddp_params_and_buffers_to_ignore = ["probe", ".probe"]

        def setup(self, stage):
            self.probe = torch.nn.Parameter(torch.ones(()), requires_grad=self.global_rank == 0)

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)["loss"]
            return loss + self.probe.square()

    assert_matches_reference(FaultSchedule(strategy, {(0, 1): "nan_input", (1, 3): "nan_input"}), Model)


def test_second_stage_that_raises_leaves_no_hook_on_the_model():
    class Model(FaultyModel):
        def on_after_backward(self):
            if self.trainer.fit_loop.batch_idx == 1:
                raise OSError

    schedule = FaultSchedule("never_skip", {(0, 0): "nan_input"}, world_size=1, window_size=2)
    trainer = schedule.create_trainer()
    model = Model(schedule)
    with pytest.raises(OSError):  # noqa: PT011
        trainer.fit(model)
    model.zero_grad()
    model.net.head.bias.sum().backward()
    assert model.net.head.bias.grad == 1


def test_pending_second_stage_does_not_defer_synced_values():
    class Model(TwoStageBackwardModel):
        second_stage = "on_before_optimizer_step"

        def training_step(self, batch, batch_idx):
            self.log("value", batch_idx + float(self.global_rank), sync_dist=True)
            return super().training_step(batch, batch_idx)

        def on_after_backward(self):
            self.observations.append(float(self.trainer.callback_metrics["value"]))

    assert [result.observations for result in assert_matches_reference(FaultSchedule(batch_count=3), Model)] == [
        [0.5, 1.5, 2.5]
    ] * 2


def test_second_stage_in_the_optimizers_step():
    model_cls = type("Model", (TwoStageBackwardModel,), {"second_stage": "on_before_optimizer_step"})
    assert_matches_reference(FaultSchedule(clip_threshold=0.3), model_cls)


class MasterWeights(torch.optim.SGD):
    def __init__(self, parameters):
        self.pairs = [(parameter, parameter.detach().clone()) for parameter in parameters]
        super().__init__([master for _, master in self.pairs], **create_sgd([torch.zeros(1)]).defaults)

    def zero_grad(self):
        for parameter, _ in self.pairs:
            parameter.grad = None

    def step(self, closure):
        closure()
        for parameter, master in self.pairs:
            master.grad = parameter.grad
        super().step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master)


def create_perturbing_optimizer(through_data):
    class PerturbingOptimizer(torch.optim.SGD):
        """Like SAM, computes the gradient at perturbed weights."""

        def __init__(self, parameters):
            super().__init__(parameters, **create_sgd([torch.zeros(1)]).defaults)

        @torch.no_grad()
        def move(self, distance):
            for parameter in self.param_groups[0]["params"]:
                (parameter.data if through_data else parameter).add_(distance)

        def step(self, closure):
            self.move(0.25)
            closure()
            self.move(-0.25)
            super().step()

    return PerturbingOptimizer


@both_strategies
def test_master_weights(strategy):
    schedule = FaultSchedule(strategy, MIXED, is_weighted=True)
    assert_results_match(
        run_on_ranks(2, lambda: fit_schedule(replace(schedule, optimizer=MasterWeights))), compute_reference(schedule)
    )


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("strategy", [None, "skip_if_any"])
def test_skipped_step_restores_perturbed_weights(through_data, strategy):
    class Model(FaultyModel):
        def on_train_batch_start(self, batch, batch_idx):
            self.before = flatten_parameters(self)

        def on_train_batch_end(self, *_):
            self.observations.append(torch.equal(self.before, flatten_parameters(self)))

    for result in run_on_ranks(
        2,
        lambda: fit_schedule(
            FaultSchedule(strategy, MIXED, optimizer=create_perturbing_optimizer(through_data)), Model
        ),
    ):
        assert result.observations == [True, False, True, False, True, False]


def test_gradient_of_second_closure_call_is_checked():
    class TwoClosureCallsOptimizer(create_perturbing_optimizer(False)):
        def step(self, closure):
            closure()
            super().step(closure)

    class Model(FaultyModel):
        def get_fault(self, index):
            return "nan_gradient" if index == 4 and self.observations.count(index) == 2 else None

        def training_step(self, batch, batch_idx):
            self.observations.append(batch_idx)
            return self.compute_loss(batch, batch_idx)

    skipped, shorter = (
        fit_schedule(FaultSchedule(world_size=1, batch_count=count, optimizer=TwoClosureCallsOptimizer), Model)
        for count in (5, 4)
    )
    assert torch.equal(skipped.weights, shorter.weights)
    assert skipped.stats == (0, 1, 0)


class PlainPlugin(Precision):
    def optimizer_step(self, optimizer, model, closure, **kwargs):
        return optimizer.step(closure)


@pytest.mark.parametrize("step_method", ["with closure", "after closure", "plugin"])
@both_strategies
def test_raw_optimizer(step_method, strategy):
    class Model(FaultyModel):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            if step_method == "after closure":
                closure()
            optimizer.optimizer.step(closure=closure if step_method == "with closure" else None)

    if step_method == "plugin":
        assert_matches_reference(FaultSchedule(strategy, MIXED), plugins=PlainPlugin())
    else:
        assert_matches_reference(FaultSchedule(strategy, MIXED), Model)


def test_weight_update_without_optimizer_step():
    class Model(FaultyModel):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            closure()
            for parameter in self.parameters():
                parameter.data -= optimizer.param_groups[0]["lr"] * parameter.grad

    schedule = FaultSchedule("never_skip", MIXED, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.05))
    assert_matches_reference(schedule, Model)
    first = replace(schedule, faults={(0, 0): "nan_gradient"})
    assert_all_raise(2, lambda: fit_schedule(first, Model), "InvalidLossError", "cannot protect", "`optimizer.step`")


@pytest.mark.parametrize("method", ["validate", "predict"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_run_inside_a_hook(method, world_size):
    class Model(FaultyModel):
        def validation_step(self, batch):
            pass

        predict_step = validation_step

        def on_train_epoch_end(self):
            trainer = self.trainer
            state = copy.deepcopy(self.trainer.state)
            fx_name = self._current_fx_name
            getattr(trainer, method)(self, [torch.ones(1)])
            trainer.state = state
            self._current_fx_name = fx_name
            self.to(trainer.strategy.root_device)
            if world_size > 1:  # that run has unwrapped the model
                trainer.strategy.configure_ddp()

    assert_matches_reference(
        FaultSchedule(
            "never_skip",
            {**MIXED, (world_size - 1, 2): "none"} if world_size > 1 else {(0, 2): "inf"},
            world_size,
            epoch_count=2,
        ),
        Model,
    )


@both_strategies
def test_switch_to_manual_optimization(strategy):
    class Model(FaultyModel):
        def on_train_epoch_start(self):
            self.automatic_optimization = self.current_epoch != 1

        def training_step(self, batch, batch_idx):
            loss = self.compute_loss(batch, batch_idx)
            if self.automatic_optimization:
                return loss
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            return None if self.optimizers().step_was_skipped else self.lr_schedulers().step()

    schedule = FaultSchedule(strategy, MIXED, epoch_count=3)
    for result in run_on_ranks(2, lambda: fit_schedule(schedule, Model)):
        torch.testing.assert_close(result.weights, compute_reference(schedule).weights)
    schedule = FaultSchedule(None, {(0, 2): "nan_input"}, world_size=1, epoch_count=3)
    torch.testing.assert_close(fit_schedule(schedule, Model).weights, compute_reference(schedule).weights)


def test_switch_to_manual_optimization_while_unset_reduces_synced_values_at_once():
    class Model(FaultyModel):
        def on_train_epoch_start(self):
            self.automatic_optimization = self.current_epoch == 0

        def training_step(self, batch, batch_idx):
            self.log("value", batch_idx + float(self.global_rank), sync_dist=True)
            if not self.automatic_optimization:
                self.observations.append(float(self.trainer.callback_metrics["value"]))
            return self.compute_loss(batch, batch_idx)

    assert [
        result.observations
        for result in run_on_ranks(2, lambda: fit_schedule(FaultSchedule(batch_count=2, epoch_count=2), Model))
    ] == [[0.5, 1.5]] * 2


def test_step_that_switches_to_manual_optimization_while_unset_may_log_on_one_rank():
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            self.automatic_optimization = False
            if self.global_rank == 1:
                self.log("value", batch_idx + 1.0, sync_dist=True)
            return self.compute_loss(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.automatic_optimization = True
            self.observations.append(float(self.trainer.callback_metrics["value"]))

    assert [
        result.observations for result in run_on_ranks(2, lambda: fit_schedule(FaultSchedule(batch_count=2), Model))
    ] == [[1, 2]] * 2


def test_loop_that_bypasses_the_guard():
    class Loop(_AutomaticOptimization):
        def _training_step(self, kwargs):
            return self.output_result_cls.from_training_step_output(
                self.trainer.strategy.training_step(*kwargs.values())
            )

    def job(strategy):
        schedule = FaultSchedule(strategy, world_size=1)
        trainer = schedule.create_trainer()
        trainer.fit_loop.epoch_loop.automatic_optimization = Loop(trainer)
        trainer.fit(FaultyModel(schedule))

    with pytest.warns(UserWarning, match="not fully handled, because a custom optimization loop"):
        job(None)
    with pytest.raises(RuntimeError, match="batch 0.*cannot protect this run"):
        job("raise")


class BatchNormNet(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.BatchNorm1d(5)


@pytest.mark.parametrize("hook", ["training_step", "on_before_backward", "on_invalid_loss"])
def test_interrupt_inside_invalid_microbatch_saves_no_nan(hook, tmp_path):
    def interrupted(self, *args):
        output = getattr(FaultyModel, hook)(self, *args)
        if self.trainer.fit_loop.batch_idx == 2:
            raise LookupError
        return output

    schedule = FaultSchedule(None, {(0, 2): "nan_input"}, 1, net=BatchNormNet)
    model_cls = type("Model", (FaultyModel,), {hook: interrupted})
    with pytest.raises(LookupError):
        fit_schedule(schedule, model_cls, callbacks=OnExceptionCheckpoint(tmp_path), enable_checkpointing=True)
    state = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["state_dict"]
    assert all(value.isfinite().all() for value in state.values())


def test_incomplete_accumulation_window_does_not_break_ddp():
    class Model(FaultyModel):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) == (0, 1) else None

        def get_fault(self, index):
            return super().get_fault(index) if self.current_epoch else None

        def lr_scheduler_step(self, scheduler, metric):
            self.current_epoch and scheduler.step()

    schedule = FaultSchedule(
        "never_skip", {(1, 0): "none", (1, 1): "none"}, window_size=2, ddp={"find_unused_parameters": True}
    )
    assert_results_match(
        run_on_ranks(2, lambda: fit_schedule(schedule, Model, max_epochs=2)), compute_reference(schedule)
    )


@pytest.mark.parametrize(("frequency", "scheduler_steps"), [(1, [0, 1, 3, 4, 6, 7]), (3, [3, 6])])
def test_scheduler_frequency_counts_applied_steps(frequency, scheduler_steps):
    class Model(FaultyModel):
        def configure_optimizers(self):
            optimizers, (config,) = super().configure_optimizers()
            return optimizers, [{**config, "frequency": frequency}]

        def lr_scheduler_step(self, scheduler, metric):
            self.observations.append(self.trainer.fit_loop.batch_idx)

    assert (
        fit_schedule(
            FaultSchedule(None, {(0, 2): "inf", (0, 5): "inf"}, world_size=1, batch_count=8), Model
        ).observations
        == scheduler_steps
    )


@pytest.mark.parametrize("window_size", [1, 2])
def test_buffers_come_from_a_rank_with_a_valid_microbatch(window_size):
    class Model(FaultyModel):
        def on_train_end(self):
            self.observations = self.net.body.running_mean

    schedule = FaultSchedule(
        "never_skip",
        {(0, index): "nan_input" for index in range(4)},
        batch_count=4,
        window_size=window_size,
        net=BatchNormNet,
    )
    single_rank_schedule = replace(schedule, world_size=1, faults={})
    single_rank_schedule.get_batch = lambda rank, index: schedule.get_batch(1, index)
    for result in run_on_ranks(2, lambda: fit_schedule(schedule, Model)):
        torch.testing.assert_close(result.observations, fit_schedule(single_rank_schedule, Model).observations)


@pytest.mark.parametrize("fault", ["weight", "minus_inf", "nan"])
def test_invalid_rank_keeps_gradient_from_cross_rank_loss(fault):
    def compute_contrastive_loss(local_features, gathered):
        return (local_features @ gathered.flatten(0, 1).T).logsumexp(1).mean()

    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            features = self.net(batch)
            loss = compute_contrastive_loss(features, self.all_gather(features, sync_grads=True))
            if self.global_rank == 0:
                return loss
            return {"weight": {"loss": loss, "loss_weight": 0}, "minus_inf": loss - math.inf, "nan": loss * math.nan}[
                fault
            ]

    schedule = FaultSchedule("never_skip", batch_count=1, net=lambda: nn.Linear(3, 2))
    results = run_on_ranks(2, lambda: fit_schedule(schedule, Model))
    net = schedule.build()
    if fault != "nan":  # this sends NaN to the other rank, so the step is skipped
        features = torch.stack([net(schedule.get_batch(rank, 0)) for rank in range(2)])
        compute_contrastive_loss(features[0], features).backward()
        create_sgd(net.parameters()).step()
    for result in results:
        torch.testing.assert_close(result.weights, flatten_parameters(net))


@pytest.mark.parametrize(
    ("faults", "expected_result"),
    [
        ({(0, 0): "inf"}, "will be applied with the valid batches"),
        ({(0, 1): "inf"}, "is applied with the valid batches only"),
        ({(0, 1): "inf", (0, 0): "nan_gradient"}, "The optimizer step is skipped"),
    ],
)
def test_warning_describes_the_result(faults, expected_result):
    with pytest.warns(UserWarning, match=f"Invalid loss in.*{expected_result}.*InvalidBatchRecorder.explain"):
        fit_schedule(FaultSchedule("never_skip", faults, world_size=1, window_size=2))


@pytest.mark.parametrize(("strategy", "batches", "warning_count"), [(None, 19, 1), (None, 20, 0), ("never_skip", 6, 0)])
def test_warning_about_high_skip_rate(strategy, batches, warning_count):
    def job():
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            fit_schedule(FaultSchedule(strategy, {(1, 1): "inf"}, batch_count=batches))
        return [str(warning.message) for warning in caught_warnings if "has lost" in str(warning.message)]

    messages = run_on_ranks(2, job)[0]
    assert ["5% of the optimizer steps (1 of 19)" in message and "never_skip" in message for message in messages] == [
        True
    ] * warning_count


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_progress_bars_show_the_counts(bar):
    from lightning.pytorch import callbacks

    pytest.importorskip("rich") if bar == "RichProgressBar" else None
    bar = getattr(callbacks, bar)()
    shown = []
    recorder = LambdaCallback(
        on_train_batch_end=lambda trainer, module, *_: shown.append(bar.get_metrics(trainer, module))
    )
    schedule = FaultSchedule(
        "never_skip", dict.fromkeys([(0, 1), (0, 2), (0, 3)], "inf"), world_size=1, batch_count=4, window_size=2
    )
    fit_schedule(schedule, callbacks=[bar, recorder], enable_progress_bar=True)
    assert shown == [{}, {"reweighted": "1"}, {"reweighted": "1"}, {"skipped": "1", "reweighted": "1"}]


def test_float8_gradient_is_checked_and_reweighted():
    class Model(FaultyModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.small = nn.Parameter(torch.ones(2).to(torch.float8_e5m2))

        def training_step(self, batch, batch_idx):
            return None if batch_idx % 2 else self.small.float().sum() * (math.inf if batch_idx == 2 else 1)

        def on_before_optimizer_step(self, optimizer):
            self.observations.append(self.small.grad.float().tolist())

    class IdleOptimizer(torch.optim.SGD):
        def step(self, closure):
            closure()

    schedule = FaultSchedule(
        "never_skip",
        world_size=1,
        batch_count=4,
        window_size=2,
        optimizer=lambda parameters: IdleOptimizer(parameters, 0.1),
    )
    result = fit_schedule(schedule, Model)
    assert (result.observations, result.stats) == ([[1, 1]], (3, 1, 1))


def test_backward_inside_training_step_raises_with_explicit_strategy():
    class Model(FaultyModel):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            (loss := self.net(batch)).backward()
            return loss.detach()

        backward = lambda *_: None
        optimizer_zero_grad = lambda *_: None

    assert_matches_reference(FaultSchedule(world_size=1), Model)
    schedule = FaultSchedule("never_skip", world_size=1)
    assert_all_raise(1, lambda: fit_schedule(schedule, Model), "InvalidLossError", "batch 0", "backward by itself")


@pytest.mark.parametrize("strategy", [None, "skip_if_any"])
def test_manual_optimization_with_a_parameter_that_one_rank_trains(strategy):
    class Model(ManualFaultyModel):
        _ddp_params_and_buffers_to_ignore = ["probe", ".probe"]

        def setup(self, stage):
            self.probe = torch.nn.Parameter(torch.ones(()), requires_grad=self.global_rank == 0)

        def compute_loss(self, batch, index):
            return super().compute_loss(batch, index) + self.probe.square()

    schedule = FaultSchedule(strategy, {(1, 0): "nan_input", (0, 3): "nan_input"})
    first, second = run_on_ranks(2, lambda: fit_schedule(schedule, Model))
    assert first.steps == second.steps
    for result in (first, second):
        torch.testing.assert_close(result.weights, compute_reference(schedule).weights)
