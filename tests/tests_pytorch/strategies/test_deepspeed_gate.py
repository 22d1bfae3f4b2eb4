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
"""Each test runs many cases on the same two ranks, because starting them costs more than training."""

import math
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from itertools import product

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.fabric import Fabric
from lightning.fabric.invalid_loss.gates import deepspeed_internals
from lightning.fabric.strategies import DeepSpeedStrategy as FabricDeepSpeedStrategy
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from tests_pytorch.helpers.deepspeed import DeepSpeedModel as Model
from tests_pytorch.helpers.deepspeed import create_cpu_strategy, gather_full_weights, import_deepspeed
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    Net,
    TrainingResult,
    assert_results_match,
    compute_reference,
    distribute_faults,
)
from tests_pytorch.helpers.ranks import run_on_ranks

TOLERANCES = {"32-true": 2e-6, "16-mixed": 6e-3, "bf16-mixed": 2e-2}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # DeepSpeed calls deprecated collectives
create_float32_schedule = partial(FaultSchedule, dtype=torch.float32)


@pytest.fixture(autouse=True)
def deepspeed():
    return import_deepspeed()


@dataclass
class EngineConfig:
    stage: int
    precision: str = "32-true"
    options: dict = field(default_factory=dict)

    def create_strategy(self, base=DeepSpeedStrategy, **config):
        options = {"initial_scale_power": 6, "hysteresis": 1, **self.options}
        return create_cpu_strategy(base, self.stage, **{**options, "config": {**options.get("config", {}), **config}})

    def create_trainer(self, schedule, **options):
        return schedule.create_trainer(
            accelerator="cpu", strategy=self.create_strategy(), precision=self.precision, **options
        )


STAGES = [EngineConfig(stage) for stage in range(4)]
FP16 = [EngineConfig(stage, "16-mixed") for stage in (1, 2, 3)]
# without ZeRO, DeepSpeed 0.20 divides the gradient by a loss scale that it has not applied
HALF_PRECISION = [
    EngineConfig(0, "16-mixed", {"loss_scale": 1}),
    *FP16,
    *(EngineConfig(stage, "bf16-mixed") for stage in range(4)),
]
OFFLOAD_AND_OPTIONS = [
    EngineConfig(2, options={"offload_optimizer": True}),
    EngineConfig(3, options={"offload_optimizer": True}),
    EngineConfig(2, "16-mixed", {"offload_optimizer": True}),
    EngineConfig(1, options={"overlap_comm": False}),
    *(EngineConfig(stage, "bf16-mixed", {"config": {"data_types": {"grad_accum_dtype": "fp32"}}}) for stage in (1, 2)),
]


def fit(engine_config, schedule, model_cls=Model, ckpt_path=None, **options):
    trainer = engine_config.create_trainer(schedule, **options)
    model = model_cls(schedule)
    trainer.fit(model, ckpt_path=ckpt_path)
    engine = trainer.strategy.model
    lr = trainer.optimizers[0].param_groups[0]["lr"]
    observations = {"steps": engine.global_steps, "overflows": engine.skipped_steps}
    observations["scale"] = deepspeed_internals._get_loss_scale(engine)
    return TrainingResult(
        gather_full_weights(model), trainer.global_step, lr, astuple(trainer.invalid_loss_stats), observations
    )


def assert_cases_match(cases, train=fit, reference=compute_reference):
    """Compares each case, an engine config and a schedule, with the reference. Returns the results of rank 0."""
    ranks = run_on_ranks(2, lambda: [train(*case) for case in cases])
    references = run_on_ranks(1, lambda: [reference(case[1]) for case in cases])[0]
    for case, expected_result, *results in zip(cases, references, *ranks):
        try:
            assert_results_match(results, expected_result, TOLERANCES[case[0].precision])
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from error
    return ranks[0]


def test_never_skip():
    faults = {**distribute_faults("nan_input"), (0, 5): "inf", (1, 5): "nan_input", (1, 6): "zero_weight"}
    schedule = create_float32_schedule("never_skip", faults, batch_count=8, window_size=2, is_weighted=True)
    cases = [(engine_config, schedule) for engine_config in STAGES + HALF_PRECISION + OFFLOAD_AND_OPTIONS]
    cases += [
        (engine_config, replace(schedule, clip_threshold=0.3, window_size=1))
        for engine_config in [STAGES[0], *OFFLOAD_AND_OPTIONS[:2]]
    ]
    assert_cases_match(cases)


@pytest.mark.slow
def test_skipped_step_does_not_change_engine_state():
    """If the skipped steps had reached the engine, the loss scale would have decreased, or grown after three steps."""
    faults = {(0, 0): "nan_input", (1, 5): "inf"}
    growing = [replace(engine_config, options={"loss_scale_window": 3}) for engine_config in FP16]
    cases = [
        (engine_config, create_float32_schedule(None, faults, batch_count=8, window_size=2))
        for engine_config in STAGES[::2] + growing[::2]
    ]
    for result in assert_cases_match(cases):
        assert result.observations in [{"steps": 2, "overflows": 0, "scale": scale} for scale in (None, 64)]


@pytest.mark.slow
def test_nonfinite_gradient():
    schedule = create_float32_schedule(
        None, {(1, 0): "nan_gradient", (0, 3): "nan_gradient"}, window_size=2, clip_threshold=0.5
    )
    engine_configs = [STAGES[1], STAGES[3], HALF_PRECISION[4], *OFFLOAD_AND_OPTIONS[:2]]
    for result in assert_cases_match([(engine_config, schedule) for engine_config in engine_configs]):
        assert (result.observations["steps"], result.observations["overflows"]) == (1, 0)


@pytest.mark.slow
def test_overflow():
    schedule = create_float32_schedule("raise", {(1, 1): "nan_gradient", (0, 3): "nan_gradient"})
    engine_configs = [*FP16[::2], OFFLOAD_AND_OPTIONS[2]]
    for result in assert_cases_match([(engine_config, schedule) for engine_config in engine_configs]):
        assert result.observations == {"steps": 4, "overflows": 2, "scale": 16}

    def job():
        unset = fit(engine_configs[2], replace(schedule, strategy=None))
        collapsing = create_float32_schedule(
            InvalidLossPolicy(max_consecutive_skips=2), {(0, i): "nan_gradient" for i in range(6)}
        )
        with pytest.raises(InvalidLossError, match="3 optimizer steps in a row.*loss scale to 8"):
            fit(engine_configs[2], collapsing)
        return unset

    for result in run_on_ranks(2, job):  # Without a strategy, DeepSpeed handles an overflow by itself.
        assert (result.steps, result.stats, result.observations) == (
            6,
            (0, 0, 0),
            {"steps": 6, "overflows": 2, "scale": 16},
        )


@pytest.mark.slow
def test_accumulation_window_spans_epochs():
    """Two epochs of five batches are five windows, of which the loop counts four."""

    class Unscheduled(Model):
        def configure_optimizers(self):
            return self.schedule.optimizer(self.parameters())

    def compute_window_reference(schedule):
        net = schedule.build()
        microbatches = [(rank, index) for index in [*range(5)] * 2 for rank in range(2)]
        optimizer = schedule.optimizer(net.parameters())
        for window in (microbatches[first : first + 4] for first in range(0, 20, 4)):
            valid_batches = [
                schedule.get_batch(*microbatch) for microbatch in window if microbatch not in schedule.faults
            ]
            if len(valid_batches) == 4 or schedule.strategy == "never_skip":
                optimizer.zero_grad()
                net(torch.cat(valid_batches)).backward()
                optimizer.step()
        steps, stats = (4, (2, 0, 2)) if schedule.strategy == "never_skip" else (2, (2, 2, 0))
        return TrainingResult(
            torch.nn.utils.parameters_to_vector(net.parameters()).detach().double(), steps, 0.05, stats
        )

    schedules = [
        create_float32_schedule(
            "never_skip", {(1, 4): "nan_input"}, batch_count=5, window_size=2, epoch_count=2, is_weighted=True
        ),
        create_float32_schedule("skip_if_any", {(0, 1): "nan_input"}, batch_count=5, window_size=2, epoch_count=2),
    ]
    assert_cases_match(
        [*product(STAGES[1::2], schedules[:1]), (STAGES[2], schedules[1])],
        partial(fit, model_cls=Unscheduled),
        compute_window_reference,
    )
    (scheduled, _) = run_on_ranks(2, lambda: fit(EngineConfig(2), replace(schedules[1], strategy=None)))
    assert (scheduled.steps, scheduled.observations["steps"], scheduled.lr) == (2, 3, pytest.approx(0.05 * 0.95**2))


@pytest.mark.slow
def test_rank_without_a_batch():
    class Failing(Model):
        def __getitem__(self, index):
            if self.get_fault(index):
                raise OSError("unreadable")
            return self.schedule.get_batch(self.global_rank, index)

        def train_dataloader(self):
            return DataLoader(torch.utils.data.Subset(self, range(self.schedule.batch_count)), batch_size=None)

    class Short(Failing):
        def train_dataloader(self):
            indices = [index for index in range(self.schedule.batch_count) if not self.get_fault(index)]
            return DataLoader(torch.utils.data.Subset(self, indices), batch_size=None)

    def train(engine_config, schedule, model_cls, options):
        result = fit(engine_config, replace(schedule, strategy=InvalidLossPolicy("never_skip", **options)), model_cls)
        if model_cls is Short:  # Padded microbatches are not counted.
            assert result.stats == (0, 0, 0)
            result.stats = (3, 0, 2)
        return result

    schedule = create_float32_schedule(
        "never_skip", dict.fromkeys([(1, 3), (1, 4), (1, 5)], "none_batch"), window_size=2
    )
    kinds = [(Model, {}), (Failing, {"catch": (OSError,)}), (Short, {"uneven_inputs": "pad"})]
    assert_cases_match([(engine_config, schedule, *kind) for engine_config, kind in zip(STAGES[1:], kinds)], train)


@pytest.mark.slow
def test_spikes():
    """The loss scale doubles at every other step, which is no spike."""

    class Spiking(Model):
        def training_step(self, batch, batch_idx):
            loss = self.net(self.schedule.get_batch(0, 0))
            if self.get_fault(batch_idx) == "nan_gradient":
                return loss + 20 * (loss - loss.detach())
            return loss + 100 if self.get_fault(batch_idx) else loss

    policy = InvalidLossPolicy("never_skip", spike_sigma=6)
    schedule = create_float32_schedule(policy, {(0, 27): "inf", (1, 29): "nan_gradient"}, batch_count=31)
    schedule.optimizer = partial(torch.optim.SGD, lr=1e-3)
    engine_configs = [EngineConfig(3), EngineConfig(2, "16-mixed", {"initial_scale_power": 1, "loss_scale_window": 4})]
    for results in run_on_ranks(2, lambda: [fit(engine_config, schedule, Spiking) for engine_config in engine_configs]):
        assert [(result.steps, result.stats) for result in results] == [(30, (1, 1, 1))] * 2


@pytest.mark.slow
def test_dead_model():
    schedule = create_float32_schedule("skip_if_any", optimizer=partial(torch.optim.SGD, lr=math.inf))

    def job():
        for engine_config in STAGES[2:]:
            with pytest.raises(InvalidLossError, match="the model is dead: `net.stem.weight`"):
                fit(engine_config, schedule)

    run_on_ranks(2, job)


@pytest.mark.slow
def test_resume(tmp_path):
    def train(engine_config, schedule):
        class Saving(Model):
            def on_train_end(self):
                self.trainer.save_checkpoint(tmp_path / str(engine_config.stage))

        fit(engine_config, replace(schedule, epoch_count=1), Saving)
        return fit(engine_config, schedule, ckpt_path=tmp_path / str(engine_config.stage))

    schedule = create_float32_schedule(
        "never_skip", {**distribute_faults("nan_input"), (0, 5): "inf", (1, 5): "inf"}, window_size=2, epoch_count=2
    )
    assert_cases_match([(STAGES[3], schedule)], train)


@pytest.mark.slow
def test_manual_optimization():
    class Manual(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            self.manual_backward(self.compute_loss(batch, batch_idx))
            optimizer.step()
            if not optimizer.step_was_skipped:
                self.lr_schedulers().step()

    schedules = [
        create_float32_schedule(strategy, distribute_faults("nan_input")) for strategy in ("skip_if_any", "never_skip")
    ]
    assert_cases_match(list(zip(STAGES[2:], schedules)), partial(fit, model_cls=Manual))


def train_with_fabric(engine_config, schedule, steps_engine=False, **config):
    strategy = engine_config.create_strategy(
        FabricDeepSpeedStrategy, gradient_clipping=schedule.clip_threshold or 0.0, **config
    )
    fabric = Fabric(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        precision=engine_config.precision,
        invalid_loss_strategy=schedule.strategy,
    )
    fabric.launch()
    net = schedule.build()
    steps = 0
    model, optimizer = fabric.setup(net, schedule.optimizer(net.parameters()))
    fabric.backward(model(schedule.get_batch(0, 9)))
    optimizer.zero_grad()  # under ZeRO, this by itself would not reach the gradients
    for index in range(schedule.batch_count):
        batch = schedule.get_batch(fabric.global_rank, index)
        fault = schedule.faults.get((fabric.global_rank, index))
        loss = None if fault == "none" else model(batch * math.nan if fault else batch) / schedule.window_size
        fabric.backward(loss, loss_weight=len(batch) if schedule.is_weighted else None)
        if (index + 1) % schedule.window_size == 0:
            (strategy.model if steps_engine else optimizer).step()
            optimizer.zero_grad()
            if not optimizer.step_was_skipped:
                steps += 1
                optimizer.param_groups[0]["lr"] *= 0.95
    return TrainingResult(
        gather_full_weights(net), steps, optimizer.param_groups[0]["lr"], astuple(fabric.invalid_loss_stats)
    )


@pytest.mark.slow
def test_fabric():
    faults = dict.fromkeys([(0, 0), (0, 4), (1, 4), (0, 5), (1, 5)], "nan_input") | {(1, 3): "none"}
    schedule = create_float32_schedule("never_skip", faults, batch_count=8, window_size=2, is_weighted=True)
    cases = [(engine_config, schedule) for engine_config in STAGES[:2] + HALF_PRECISION[2::2]]
    cases += [(engine_config, replace(schedule, clip_threshold=0.5)) for engine_config in STAGES[2:]]
    cases += [
        (EngineConfig(2), replace(schedule, strategy="skip_if_any")),
        (OFFLOAD_AND_OPTIONS[0], replace(schedule, window_size=1)),
    ]
    assert_cases_match(cases, train_with_fabric)


@pytest.mark.slow
def test_errors():
    class StepsEngine(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.compute_loss(batch, batch_idx))
            self.trainer.strategy.model.step()

    def job():
        with pytest.raises(InvalidLossError, match="DeepSpeed needs forward and backward"):
            fit(EngineConfig(2), create_float32_schedule("never_skip", {(0, 1): "none", (1, 1): "none"}))
        with pytest.raises(InvalidLossError, match="batch 1: an optimizer was stepped directly"):
            fit(EngineConfig(2), create_float32_schedule("skip_if_any", {(0, 1): "nan_input"}), StepsEngine)
        with pytest.raises(InvalidLossError, match="engine or optimizer was stepped directly"):
            train_with_fabric(EngineConfig(2), create_float32_schedule("never_skip"), steps_engine=True)
        with pytest.raises(MisconfigurationException, match="`gradient_accumulation_steps`"):
            train_with_fabric(EngineConfig(2), create_float32_schedule("never_skip"), gradient_accumulation_steps=2)

    run_on_ranks(2, job)


@pytest.mark.slow
def test_offload_discards_gradients_of_skipped_window():
    """The first batch after the skip does not use the body, so nothing overwrites its NaN."""

    class Bypass(Net):
        def forward(self, x):
            self.has_body = not any(torch.equal(x, schedule.get_batch(rank, 2)) for rank in (0, 1))
            return super().forward(x)

        def apply_body(self, hidden):
            return self.body(hidden) if self.has_body else hidden

    schedule = create_float32_schedule(
        "skip_if_any", {(1, 0): "nan_gradient"}, batch_count=4, window_size=2, net=Bypass
    )
    assert_cases_match([(EngineConfig(stage, options={"offload_optimizer": True}), schedule) for stage in (1, 2, 3)])


@pytest.mark.slow
def test_offload_is_exact_with_accumulation():
    schedule = create_float32_schedule("never_skip", {(1, 1): "nan_input"}, window_size=3, is_weighted=True)
    engine_configs = [EngineConfig(stage, options={"offload_optimizer": True}) for stage in (1, 2, 3)]
    assert_cases_match(
        list(product(engine_configs, [schedule], [fit, train_with_fabric])),
        lambda engine_config, schedule, train: train(engine_config, schedule),
    )


@pytest.mark.slow
def test_stage_1_and_2_offload_is_unsupported_before_0_20(monkeypatch, deepspeed):
    monkeypatch.setattr(deepspeed, "__version__", "0.19.7")
    stage_1, stage_2, stage_3 = (EngineConfig(stage, options={"offload_optimizer": True}) for stage in (1, 2, 3))
    faulty_schedule = create_float32_schedule("never_skip", {(1, 1): "nan_input"})
    message = r"optimizer offload of ZeRO 1 and 2 in DeepSpeed 0\.19\.7.*upgrade to DeepSpeed 0\.20\.3"

    def job():
        with pytest.raises(MisconfigurationException, match=message):
            fit(stage_1, faulty_schedule)
        with pytest.raises(MisconfigurationException, match=message):
            train_with_fabric(stage_2, faulty_schedule)
        return fit(stage_2, replace(faulty_schedule, strategy=None)).stats

    assert run_on_ranks(2, job) == [(0, 0, 0)] * 2  # Without a strategy, the run is not protected.
    assert_cases_match([(EngineConfig(2), faulty_schedule), (stage_3, faulty_schedule)])


@pytest.mark.slow
def test_unsupported_engine(monkeypatch, deepspeed):
    monkeypatch.setattr(deepspeed_internals._Stage2GradientAccessor, "required_attributes", ("renamed",))
    monkeypatch.delitem(deepspeed_internals._GRADIENT_ACCESSORS, "DeepSpeedZeroOptimizer_Stage3")

    def train(engine_config, schedule):
        with pytest.raises(MisconfigurationException, match=f"{deepspeed.__version__}, which has no `.*renamed`"):
            fit(engine_config, replace(schedule, strategy="never_skip"))
        with pytest.raises(MisconfigurationException, match="DeepSpeed's `DeepSpeedZeroOptimizer_Stage3`"):
            train_with_fabric(EngineConfig(3), replace(schedule, strategy="never_skip"))
        return fit(engine_config, schedule)

    assert_cases_match([(EngineConfig(2), create_float32_schedule())], train)
