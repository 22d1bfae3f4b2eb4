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
"""Rollbacks of sharded models. A test runs many cases on one pair of ranks, whose start costs more than training."""

from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from torch.distributed.fsdp import MixedPrecision
from torch.utils.data import DataLoader

from lightning.fabric.invalid_loss.gates import deepspeed_internals
from lightning.pytorch.callbacks.divergence_rollback import _check_before_save
from lightning.pytorch.strategies import DeepSpeedStrategy
from tests_pytorch.helpers.cpu_fsdp import FSDP
from tests_pytorch.helpers.deepspeed import create_cpu_strategy, gather_full_weights, import_deepspeed
from tests_pytorch.helpers.divergence import (
    SURVIVING_STEPS,
    LearningRateSpikeMixin,
    assert_weights_match,
    create_callback,
    create_schedule,
)
from tests_pytorch.helpers.faults import FaultyModel, ManualFaultyModel
from tests_pytorch.helpers.ranks import assert_all_raise, run_on_ranks
from tests_pytorch.helpers.sharding import (
    FSDP2,
    Case,
    EvenNet,
    ManualModel,
    PartlyFrozenNet,
    ShardedModel,
    needs_cpu_fsdp2,
    needs_cpu_sharding,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # DeepSpeed calls deprecated collectives


class SpikingShardedModel(LearningRateSpikeMixin, ShardedModel):
    pass


class SpikingManualModel(LearningRateSpikeMixin, ManualModel):
    pass


def assert_rollbacks_match_reference(cases):
    results = run_on_ranks(2, lambda: [case.fit(callbacks=[create_callback()]).weights for case in cases])
    for case, *weights in zip(cases, *results):
        assert_weights_match(
            weights, replace(case.schedule, world_size=2 // case.layout.group_size), tolerance=case.tolerance
        )


@pytest.mark.slow
@needs_cpu_fsdp2
def test_fsdp2():
    assert_rollbacks_match_reference([
        Case(create_schedule(), FSDP2(), SpikingShardedModel),
        Case(
            create_schedule("never_skip", batch_count=48, window_size=2),
            FSDP2(options={"reshard_after_forward": False}),
            SpikingShardedModel,
        ),
        Case(create_schedule("never_skip"), FSDP2(), SpikingManualModel),
        Case(create_schedule(net=EvenNet), FSDP2(data=1, tensor=2), SpikingShardedModel),
    ])


@pytest.mark.slow
@needs_cpu_sharding
def test_fsdp_strategy():
    layouts = [
        FSDP(),
        FSDP({"sharding_strategy": "NO_SHARD"}),
        FSDP({"use_orig_params": False, "sharding_strategy": "SHARD_GRAD_OP"}),
        FSDP({"auto_wrap_policy": None, "mixed_precision": MixedPrecision(param_dtype=torch.float32)}),
    ]
    assert_rollbacks_match_reference([
        Case(create_schedule(), layout, SpikingShardedModel, tolerance=1e-6) for layout in layouts
    ])


@pytest.mark.slow
@needs_cpu_fsdp2
def test_sharded_snapshot_is_saved_and_resumes(tmp_path):
    class RepeatedlyDiverging(SpikingShardedModel):
        spike_steps = (13, 17, 21)

    case = Case(create_schedule(), FSDP2(), RepeatedlyDiverging)
    path = tmp_path / "healthy-step=8.ckpt"
    job = lambda: case.fit(callbacks=[create_callback(max_rollbacks=2)], default_root_dir=tmp_path)
    assert_all_raise(2, job, "InvalidLossError", str(path))
    weights = run_on_ranks(2, lambda: case.fit(path, max_steps=24).weights)
    assert_weights_match(weights, case.schedule, dict.fromkeys(range(8), 1.0))


class LossJumpMixin:
    """Gives a healthy run a sudden loss increase, and a check after every batch. The increase causes a rerun,
    which fails inside the layers if `should_fail` is set."""

    spike_steps = ()
    should_fail = False

    def on_train_start(self):
        self.step_calls = count()
        self.net.body.register_forward_pre_hook(self.fail_in_rerun)

    def fail_in_rerun(self, *_):
        if self.should_fail and not torch.is_grad_enabled():
            raise RuntimeError("needs a graph")

    def compute_loss(self, batch, index):
        next(self.step_calls)
        return super().compute_loss(batch, index) + 1e3 * (self.global_step >= 9)

    def on_train_batch_end(self, *_):
        _check_before_save(self.trainer, "unused.ckpt")

    def on_train_end(self):
        self.observations.append(next(self.step_calls) > self.schedule.batch_count)


def create_loss_jump_model(base, should_fail):
    return type("LossJumpModel", (LossJumpMixin, base), {"should_fail": should_fail})


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts",
    [
        pytest.param([FSDP2(), FSDP2(options={"reshard_after_forward": False})], marks=needs_cpu_fsdp2),
        pytest.param([FSDP(), FSDP({"sharding_strategy": "SHARD_GRAD_OP"})], marks=needs_cpu_sharding),
    ],
    ids=["FSDP2", "FSDP"],
)
def test_rerun_changes_nothing_even_if_it_fails(layouts):
    schedule = create_schedule(window_size=2, net=PartlyFrozenNet)
    cases = [
        Case(schedule, layout, create_loss_jump_model(ShardedModel, should_fail))
        for layout in layouts
        for should_fail in (False, True)
    ]
    for results in run_on_ranks(2, lambda: [(case.fit(), case.fit(callbacks=[create_callback()])) for case in cases]):
        for without_callback, with_callback in results:
            assert torch.equal(with_callback.weights, without_callback.weights)
            assert (without_callback.observations, with_callback.observations) == ([False], [True])


@needs_cpu_fsdp2
def test_an_in_place_operation_under_vmap():
    class VmapModel(SpikingShardedModel):
        def compute_loss(self, batch, index):
            torch.vmap(lambda row: row.clone().add_(1))(batch)
            return super().compute_loss(batch, index)

    assert_rollbacks_match_reference([Case(create_schedule(), FSDP2(), VmapModel)])


class DeepSpeedModel(LearningRateSpikeMixin, FaultyModel):
    spike_value = 100  # what half precision can hold

    def compute_loss(self, batch, index):
        return self.net(batch) * self.schedule.window_size  # both Lightning and DeepSpeed divide by it


class ManualDeepSpeedModel(DeepSpeedModel, ManualFaultyModel):
    pass


class SurvivingStepsModel(DeepSpeedModel):
    """Half precision is too coarse for the reference, so this takes its updates on DeepSpeed itself."""

    def train_dataloader(self):
        return DataLoader(
            [self.schedule.get_batch(self.global_rank, index) for index in SURVIVING_STEPS], batch_size=None
        )

    def on_train_batch_start(self, batch, batch_idx):
        update, factor = list(SURVIVING_STEPS.items())[batch_idx]
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.02 * 0.95**update * factor


def fit_deepspeed(schedule, stage, precision="32-true", model_cls=DeepSpeedModel, use_callback=True, **options):
    strategy = create_cpu_strategy(DeepSpeedStrategy, stage, initial_scale_power=0, loss_scale_window=4, **options)
    callbacks = [create_callback()] if use_callback and model_cls is not SurvivingStepsModel else []
    trainer = schedule.create_trainer(accelerator="cpu", strategy=strategy, precision=precision, callbacks=callbacks)
    trainer.fit(model := model_cls(schedule))
    return gather_full_weights(model), deepspeed_internals._get_loss_scale(strategy.model)


@pytest.mark.slow
def test_deepspeed():
    import_deepspeed()
    schedule = create_schedule(dtype=torch.float32)
    cases = [*((schedule, stage) for stage in range(4)), (replace(schedule, batch_count=48, window_size=2), 2)]
    cases += [(schedule, 3, "32-true", ManualDeepSpeedModel)]
    results = run_on_ranks(2, lambda: [fit_deepspeed(*case)[0] for case in cases])
    for (schedule, *_), *weights in zip(cases, *results):
        assert_weights_match(weights, schedule, tolerance=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "options"), [("16-mixed", {"offload_optimizer": True}), ("bf16-mixed", {})])
def test_deepspeed_with_master_weights_and_a_loss_scale(precision, options):
    import_deepspeed()
    train = partial(fit_deepspeed, create_schedule(dtype=torch.float32), precision=precision, **options)
    job = lambda: [[train(stage, model_cls=cls) for cls in (DeepSpeedModel, SurvivingStepsModel)] for stage in (1, 3)]
    for (weights, scale), (expected_weights, expected_scale) in run_on_ranks(2, job)[1]:
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-6)
        assert scale == expected_scale


@pytest.mark.slow
def test_rerun_changes_nothing_on_deepspeed():
    import_deepspeed()
    train = partial(fit_deepspeed, create_schedule(dtype=torch.float32, window_size=2))
    cases = [(2, False), (3, False), (3, True)]
    job = lambda: [
        [
            train(stage, model_cls=create_loss_jump_model(DeepSpeedModel, should_fail), use_callback=use_callback)[0]
            for use_callback in (False, True)
        ]
        for stage, should_fail in cases
    ]
    for without_callback, with_callback in run_on_ranks(2, job)[0]:
        assert torch.equal(with_callback, without_callback)
