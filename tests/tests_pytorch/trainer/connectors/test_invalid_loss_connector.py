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
import logging
import math
import pickle
from copy import deepcopy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook

from lightning.fabric import Fabric
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceXLAStrategy, Strategy, XLAStrategy
from lightning.pytorch.strategies.single_device import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import InvalidLossPolicy, InvalidLossStats, InvalidLossStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    assert_matches_reference,
    assert_results_match,
    both_strategies,
    compute_reference,
    fit_schedule,
    get_training_result,
)
from tests_pytorch.helpers.ranks import TIMEOUT, assert_all_raise, create_test_trainer, run_on_ranks


def capture_info_messages(job):
    """Returns the result of `job`, and the log messages about invalid losses that it emitted."""
    handler = logging.Handler()
    lines = []
    handler.emit = lambda record: lines.append(record.getMessage())
    with mock.patch.object(logging.getLogger("lightning.pytorch"), "handlers", [handler]):
        return job(), [line for line in lines if line.startswith("Invalid losses")]


@pytest.mark.parametrize("value", ["never_skip", "Never_SKIP", InvalidLossStrategy.NEVER_SKIP])
@pytest.mark.parametrize("target", ["class", "instance", "property", "hook"])
def test_ways_to_set_the_strategy(value, target):
    def assign(self):
        self.invalid_loss_strategy = value

    body = {"class": {"invalid_loss_strategy": value}, "property": {"invalid_loss_strategy": property(lambda _: value)}}
    schedule = FaultSchedule(None, {(0, 1): "none"}, world_size=1, window_size=2)
    model = type("Model", (FaultyModel,), {**body, "hook": {"on_fit_start": assign}}.get(target, {}))(schedule)
    if target == "instance":
        assign(model)
    trainer = schedule.create_trainer()
    trainer.fit(model)
    assert_results_match(
        [get_training_result(trainer, model)], compute_reference(replace(schedule, strategy="never_skip"))
    )


def test_defaults():
    model = LightningModule()
    assert (model.invalid_loss_strategy, model.max_consecutive_skips) == ("skip_if_any", 100)


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        *(("invalid_loss_strategy", value, "'never_skip'") for value in ("skip", "", False, 1)),
        *(("max_consecutive_skips", value, "`None`") for value in (-1, 2.5, True, "3")),
    ],
)
def test_invalid_setting_raises(name, value, remedy):
    model = BoringModel()
    model.invalid_loss_strategy = "skip_if_any"
    setattr(model, name, value)
    with pytest.raises(MisconfigurationException, match=f"`{name}` is {value!r}.*{remedy}"):
        create_test_trainer(1).fit(model)


@pytest.mark.parametrize(
    ("name", "values", "expected_message"),
    [
        ("invalid_loss_strategy", ["off", "never_skip"], "differ between ranks"),
        ("invalid_loss_strategy", [None, "skip_if_any"], "unset"),
        ("invalid_loss_strategy", ["raise", "rise"], "On rank 1"),
        ("max_consecutive_skips", [5, None], "differ between ranks"),
    ],
)
def test_settings_that_differ_between_ranks(name, values, expected_message):
    class Model(FaultyModel):
        def setup(self, stage):
            self.invalid_loss_strategy = "raise"
            setattr(self, name, values[self.global_rank])

    assert_all_raise(
        2, lambda: fit_schedule(FaultSchedule(), Model), "MisconfigurationException", name, expected_message
    )


def test_setting_changed_too_late_warns():
    class Model(FaultyModel):
        def on_train_start(self):
            self.invalid_loss_strategy = "off"

    with pytest.warns(UserWarning, match="changed during `fit`"):
        fit_schedule(FaultSchedule(world_size=1), Model)


class UnwrappedStrategy(DDPStrategy):
    """Reduces gradients in its own way, as the strategies for DeepSpeed, XLA and Horovod do."""

    def configure_ddp(self):
        pass

    def post_backward(self, closure_loss):
        for parameter in self.model.parameters():
            self.reduce(parameter.grad)


class ThirdParty(SingleDeviceStrategy):
    invalid_loss_gate = Strategy.invalid_loss_gate


class LocalSGD(FaultyModel):
    def on_fit_start(self):
        state = post_localSGD_hook.PostLocalSGDState(None, None, start_localSGD_iter=100)
        self.trainer.model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)


class StepsInBackward(FaultyModel):
    def setup(self, stage):
        from torch.distributed.optim import _apply_optimizer_in_backward

        _apply_optimizer_in_backward(torch.optim.SGD, self.parameters(), {"lr": 0.1})


class HookAfterAccumulation(FaultyModel):
    def setup(self, stage):
        if self.global_rank == 1:  # the other rank must follow
            self.net.head.bias.register_post_accumulate_grad_hook(lambda parameter: None)


class Subgroup(DDPStrategy):
    def configure_ddp(self):
        self._ddp_kwargs["process_group"] = torch.distributed.new_subgroups(1)[0]
        super().configure_ddp()


@pytest.mark.parametrize(
    ("world_size", "model_cls", "strategy", "cause"),
    [
        (2, FaultyModel, lambda: UnwrappedStrategy(timeout=TIMEOUT), "`UnwrappedStrategy`"),
        (2, FaultyModel, lambda: Subgroup(timeout=TIMEOUT), "subset of the ranks"),
        (2, LocalSGD, lambda: DDPStrategy(timeout=TIMEOUT), "post-localSGD"),
        (1, FaultyModel, ThirdParty, "`ThirdParty`"),
        (1, StepsInBackward, SingleDeviceStrategy, "during backward"),
        (2, HookAfterAccumulation, lambda: DDPStrategy(timeout=TIMEOUT), "register_post_accumulate_grad_hook"),
    ],
)
def test_unsupported_configuration(world_size, model_cls, strategy, cause):
    def job(value):
        schedule = FaultSchedule(value, world_size=world_size)
        on_cpu = {"accelerator": "cpu", "devices": world_size}
        return lambda: capture_info_messages(lambda: fit_schedule(schedule, model_cls, strategy=strategy(), **on_cpu))

    (unset, lines) = run_on_ranks(world_size, job(None))[0]
    (off, no_lines) = run_on_ranks(world_size, job("off"))[0]
    assert_results_match([unset], off, tolerance=0)
    assert [cause in line for line in lines] == [True]
    assert not no_lines
    assert_all_raise(world_size, job("skip_if_any"), "MisconfigurationException", cause, "invalid_loss_strategy='off'")


@pytest.mark.parametrize(
    ("strategy_cls", "cause"), [(XLAStrategy, "`OnCpu`"), (SingleDeviceXLAStrategy, "`xla` devices")]
)
def test_xla_is_unsupported(strategy_cls, cause):
    """A run on the CPU, inside a process group, takes its gate from the XLA strategy, which needs a TPU to run."""

    class OnCpu(DDPStrategy):
        def invalid_loss_gate(self, model):
            xla = object.__new__(strategy_cls)
            with mock.patch.object(strategy_cls, "root_device", torch.device("xla", 0)):
                return xla.invalid_loss_gate(self.lightning_module)  # XLA does not wrap it

    def job(value):
        schedule = FaultSchedule(value, {(0, 1): "nan_input"}, world_size=1)
        return lambda: capture_info_messages(lambda: fit_schedule(schedule, strategy=OnCpu(timeout=TIMEOUT)))

    ((result, lines),) = run_on_ranks(1, job(None))
    assert result.weights.isnan().all()
    assert [cause in line for line in lines] == [True]
    assert_all_raise(1, job("skip_if_any"), "MisconfigurationException", cause)


def test_guard_is_disabled_without_optimizer():
    class Model(FaultyModel):
        def configure_optimizers(self):
            return None

    schedule = FaultSchedule("raise", {(0, 1): "inf", (0, 2): "none"}, world_size=1)
    trainer = schedule.create_trainer()
    trainer.fit(Model(schedule))
    assert trainer.invalid_loss_stats == InvalidLossStats()


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size", "in mid-run"])
def test_guard_is_disabled_in_tuner(search, tmp_path):
    class Model(BoringModel):
        invalid_loss_strategy = "raise"
        lr = 0.1
        batch_size = 2

        def training_step(self, batch, batch_idx):
            searching = not any(isinstance(callback, ModelCheckpoint) for callback in self.trainer.callbacks)
            return self.step(batch) + (math.inf if searching or self.current_epoch == 2 else 0)

    class Finder(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch == 0:
                self.lr_find(trainer, pl_module)

    callbacks = [Finder(num_training_steps=3, update_attr=False)] if search == "in mid-run" else []
    options = {"default_root_dir": tmp_path, "enable_checkpointing": True, "limit_train_batches": 4, "max_epochs": 3}
    trainer = create_test_trainer(1, callbacks=callbacks, **options)
    model = Model()
    if search == "lr_find":
        Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
    elif search == "scale_batch_size":
        Tuner(trainer).scale_batch_size(model, max_trials=1)
    assert trainer.invalid_loss_stats == InvalidLossStats()
    with pytest.raises(RuntimeError, match="Invalid loss in epoch 2"):
        trainer.fit(model)


def test_summary_line_and_fitting_twice():
    schedule = FaultSchedule("skip_if_any", {(0, 1): "none"}, world_size=1)
    trainer = schedule.create_trainer()
    model = FaultyModel(schedule)
    for epoch_count in (1, 2):
        trainer.fit_loop.max_epochs = epoch_count
        _, lines = capture_info_messages(lambda: trainer.fit(model))
        assert lines == [
            f"Invalid losses: {epoch_count} invalid batches, {epoch_count} skipped updates, 0 reweighted updates."
        ]
    assert trainer.global_step == 10
    assert capture_info_messages(lambda: fit_schedule(FaultSchedule(world_size=1)))[1] == []


@both_strategies
@pytest.mark.parametrize("last_batch", [2, 5])
def test_resume_right_after_a_skip(strategy, last_batch):
    class SaveCallback(FaultyModel):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (0, last_batch):
                self.trainer.save_checkpoint("skipped.ckpt")

    class ResumeCallback(FaultyModel):
        def training_step(self, batch, batch_idx):  # a resumed dataloader starts at its first batch again
            return super().training_step(
                self.schedule.get_batch(self.global_rank, batch_idx).to(self.device), batch_idx
            )

    faults = {(0, 1): "none", (0, last_batch): "none", (1, last_batch): "inf"}
    schedule = FaultSchedule(strategy, faults, epoch_count=2, is_weighted=True)

    def job():
        uninterrupted = fit_schedule(schedule, SaveCallback)
        trainer = schedule.create_trainer()
        model = ResumeCallback(schedule)
        trainer.fit(model, ckpt_path="skipped.ckpt", weights_only=True)
        return uninterrupted, get_training_result(trainer, model)

    uninterrupted, resumed = zip(*run_on_ranks(2, job))
    assert_results_match(resumed, compute_reference(schedule))
    assert torch.equal(resumed[0].weights, uninterrupted[0].weights)


def test_checkpoint_format_and_consecutive_skips(tmp_path, recwarn):
    def saved(schedule):
        trainer = schedule.create_trainer()
        trainer.fit(FaultyModel(schedule))
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        return torch.load(tmp_path / "run.ckpt", weights_only=True)["loops"]["fit_loop"]["epoch_loop.state_dict"]

    assert "invalid_loss" not in saved(FaultSchedule(world_size=1))
    schedule = FaultSchedule(None, {(0, 0): "inf", (0, 4): "inf", (0, 5): "inf"}, world_size=1)
    counts = {"invalid_batches": 3, "skipped_updates": 3, "reweighted_updates": 0, "consecutive_skips": {0: 2}}
    assert saved(schedule)["invalid_loss"] == counts

    model = FaultyModel(schedule)
    model.max_consecutive_skips = 2
    with pytest.raises(RuntimeError, match="epoch 1, batch 0: 3 optimizer steps in a row"):
        schedule.create_trainer(max_epochs=2).fit(model, ckpt_path=tmp_path / "run.ckpt")
    assert not [w for w in recwarn if w.category is PossibleUserWarning and "resuming" in str(w.message)]


def test_module_can_be_pickled_copied_and_scripted():
    model = BoringModel()
    model.invalid_loss_strategy = InvalidLossStrategy.NEVER_SKIP
    trainer = create_test_trainer(1, limit_train_batches=1, limit_val_batches=0)
    trainer.fit(model)
    for copy in (deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert copy.invalid_loss_strategy == "never_skip"
    batch = torch.ones(1, 32)
    if hasattr(torch.jit, "script"):  # which torch 2.16 has removed
        with pytest.deprecated_call(match="to_torchscript"):
            assert torch.equal(model.to_torchscript()(batch), model(batch))


def test_module_under_fabric():
    model = BoringModel()
    model.invalid_loss_strategy = "raise"
    fabric = Fabric(accelerator="cpu")
    wrapped = fabric.setup(model)
    model.manual_backward(wrapped(torch.ones(1, 32)).sum())
    assert model.layer.bias.grad.tolist() == [1, 1]


def test_lightning_cli():
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    class Model(FaultyModel):
        def __init__(self, invalid_loss_strategy: str = "skip_if_any"):
            super().__init__(FaultSchedule(invalid_loss_strategy, {(0, 1): "inf"}, world_size=1))

    def job():
        arguments = ["fit", "--model.invalid_loss_strategy=raise", "--trainer.barebones=true", "--trainer.max_epochs=1"]
        LightningCLI(Model, args=[*arguments, "--trainer.accelerator=cpu"], save_config_callback=None)

    assert_all_raise(1, job, "InvalidLossError", "batch 1")


def test_ddp_with_one_rank():
    assert_matches_reference(
        FaultSchedule("never_skip", {(0, 0): "none", (0, 3): "constant"}, world_size=1, window_size=2, ddp={})
    )


@pytest.mark.parametrize("value", ["never_skip", InvalidLossStrategy.NEVER_SKIP, InvalidLossPolicy("NEVER_SKIP")])
def test_trainer_setting_overrides_module_setting(value):
    schedule = FaultSchedule("never_skip", {(0, 1): "none"}, world_size=1, window_size=2)
    assert_results_match(
        [fit_schedule(replace(schedule, strategy="raise"), invalid_loss_strategy=value)], compute_reference(schedule)
    )
    assert_results_match([fit_schedule(replace(schedule, strategy=value))], compute_reference(schedule))


def test_policy_limit_overrides_module_limit():
    schedule = FaultSchedule(None, {(0, 1): "inf"}, 1)
    model_cls = type("Model", (FaultyModel,), {"max_consecutive_skips": 0})
    assert fit_schedule(schedule, model_cls, invalid_loss_strategy=InvalidLossPolicy()).steps == 5
    with pytest.raises(RuntimeError, match="max_consecutive_skips=0"):
        fit_schedule(schedule, model_cls, invalid_loss_strategy="skip_if_any")  # a name brings no limit


@pytest.mark.parametrize("value", ["often", -1, lambda self: 3])
def test_default_strategy_ignores_unrelated_max_consecutive_skips_attribute(value):
    schedule = FaultSchedule(None, {(0, 1): "inf"}, world_size=1)
    assert_results_match(
        [fit_schedule(schedule, type("Model", (FaultyModel,), {"max_consecutive_skips": value}))],
        compute_reference(schedule),
    )


def test_trainer_constructor_rejects_invalid_value():
    with pytest.raises(MisconfigurationException, match="'nevr_skip'. Choose one of"):
        create_test_trainer(1, invalid_loss_strategy="nevr_skip")


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (["--trainer.invalid_loss_strategy=never_skip"], "never_skip"),
        (['--trainer.invalid_loss_strategy={"strategy": "raise", "spike_sigma": 6}'], {"spike_sigma": 6}),
        (["--trainer.invalid_loss_strategy.strategy=raise"], {}),
        (["--config=config.yaml"], {"catch": (OSError, torch.cuda.OutOfMemoryError), "uneven_inputs": "pad"}),
    ],
)
def test_trainers_argument_in_lightning_cli(argument, expected):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    def job():
        with open("config.yaml", "w") as file:
            catch = "[builtins.OSError, torch.cuda.OutOfMemoryError]"
            file.write(f"trainer:\n  invalid_loss_strategy: {{strategy: raise, catch: {catch}, uneven_inputs: pad}}")
        cli = LightningCLI(BoringModel, args=argument, run=False)
        cli.parser.save(cli.config, "saved.yaml")
        again = LightningCLI(BoringModel, args=["--config=saved.yaml"], run=False)
        return [one.trainer._invalid_loss_connector.setting for one in (cli, again)]

    assert run_on_ranks(1, job) == [
        [expected if isinstance(expected, str) else InvalidLossPolicy("raise", **expected)] * 2
    ]


def test_summary_gives_reasons_and_ranks_across_a_checkpoint():
    def job():
        schedule = FaultSchedule("never_skip", {(1, 0): "none", (1, 1): "inf", (0, 2): "inf"}, batch_count=3)
        trainer = schedule.create_trainer()
        trainer.fit(FaultyModel(schedule))
        trainer.save_checkpoint("run.ckpt")
        with mock.patch("lightning.pytorch.trainer.connectors.invalid_loss_connector.rank_zero_info") as info:
            schedule.create_trainer(max_epochs=2).fit(FaultyModel(schedule), ckpt_path="run.ckpt", weights_only=True)
        return info.call_args.args[0]

    assert run_on_ranks(2, job)[0] == "Invalid batches by reason: 4 inf, 2 none. Worst ranks: 4 on rank 1, 2 on rank 0."
