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
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from lightning.fabric.invalid_loss.gates import fsdp_internals
from lightning.pytorch.plugins import FSDPPrecision
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from tests_pytorch.helpers.cpu_fsdp import FSDP, simulate_cpu_offload
from tests_pytorch.helpers.faults import FaultSchedule, Net, assert_results_match, compute_reference
from tests_pytorch.helpers.ranks import run_on_ranks
from tests_pytorch.helpers.sharded_policy_cases import (
    assert_detects_nonfinite_weights,
    assert_evaluation_stays_in_sync,
    assert_resumes,
    create_policy_cases,
)
from tests_pytorch.helpers.sharding import (
    MIXED_FAULTS,
    NAN_FAULTS,
    WEIGHTED_SCHEDULE,
    Case,
    ManualModel,
    PartlyFrozenNet,
    ReentrantCheckpointNet,
    RepeatedLayerNet,
    ShardedModel,
    TiedWeightsNet,
    assert_cases_match_reference,
    needs_cpu_sharding,
)

pytestmark = needs_cpu_sharding


class SyncsEveryBatch(ShardedModel):
    def on_train_start(self):
        self.trainer.strategy.block_backward_sync = nullcontext


class ClippingModel(ShardedModel):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.trainer.model.clip_grad_norm_(gradient_clip_val)


class SelfWrappingModel(ShardedModel):
    def configure_model(self):
        self.net = FullyShardedDataParallel(self.net, device_id=torch.device("cpu"), use_orig_params=True)


class SelfWrappingManualModel(SelfWrappingModel, ManualModel):
    """FSDP does not finish a backward pass that runs inside the forward pass of its root."""


class Float64Precision(FSDPPrecision):
    """Leaves the batches in float64, in which the reference is exact."""

    def __init__(self):
        super().__init__("32-true")
        self._desired_input_dtype = torch.float64


def create_case(schedule, model_cls=ShardedModel, world_size=2, tolerance=1e-10, **options):
    return Case(
        schedule,
        FSDP(options, world_size),
        model_cls,
        tolerance=tolerance,
        options=lambda: {"plugins": Float64Precision()},
    )


@pytest.mark.filterwarnings("ignore:The `NO_SHARD` sharding strategy:FutureWarning")
def test_sharding_strategies():
    cases = {}
    for sharding, use_orig_params in product(["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"], [True, False]):
        options = {"sharding_strategy": sharding, "use_orig_params": use_orig_params}
        cases[f"{options}"] = create_case(WEIGHTED_SCHEDULE, **options)
        if use_orig_params == (sharding == "FULL_SHARD"):
            cases[f"{options}, synced"] = create_case(
                replace(WEIGHTED_SCHEDULE, window_size=3), SyncsEveryBatch, **options
            )
    cases["unset"] = create_case(FaultSchedule(None, {(1, 0): "nan_input"}, batch_count=4, window_size=2))
    assert_cases_match_reference(cases)


@pytest.mark.slow
def test_hybrid_sharding():
    schedule = replace(
        WEIGHTED_SCHEDULE, world_size=4, faults={**MIXED_FAULTS, (2, 1): "nan_input", (3, 3): "none_batch"}
    )
    assert_cases_match_reference({
        sharding: create_case(
            schedule, world_size=4, sharding_strategy=sharding, device_mesh=(2, 2), use_orig_params=use_orig_params
        )
        for sharding, use_orig_params in [("HYBRID_SHARD", True), ("_HYBRID_SHARD_ZERO2", False)]
    })


@pytest.mark.slow
def test_models_and_options():
    class NanGradient(ShardedModel):
        def compute_loss(self, batch, index):
            loss = self.net(batch)
            return loss + (loss * 0).sqrt() if self.get_fault(index) else loss

    schedule = FaultSchedule("never_skip", NAN_FAULTS, window_size=2)
    bf16 = MixedPrecision(torch.bfloat16, torch.bfloat16, cast_forward_inputs=True)
    cases = {
        "NaN gradient": create_case(FaultSchedule(None, {(1, 2): "nan_gradient"}), NanGradient),
        "clipping": Case(
            replace(schedule, clip_threshold=0.5, dtype=torch.float32), FSDP(), ClippingModel, tolerance=1e-5
        ),
        "bf16": create_case(WEIGHTED_SCHEDULE, tolerance=0.01, mixed_precision=bf16),
        "reentrant checkpoint": create_case(replace(schedule, net=ReentrantCheckpointNet)),
        "checkpoint policy": create_case(schedule, activation_checkpointing_policy={Net}),
        "frozen unit": create_case(replace(schedule, net=PartlyFrozenNet), use_orig_params=False),
        "partly frozen unit": create_case(replace(schedule, net=PartlyFrozenNet), auto_wrap_policy=None),
        "tied": create_case(replace(schedule, net=TiedWeightsNet), auto_wrap_policy=None),
        "repeated": create_case(replace(schedule, net=RepeatedLayerNet)),
        "manual": create_case(
            FaultSchedule("never_skip", {**NAN_FAULTS, (0, 4): "none_batch"}), SelfWrappingManualModel
        ),
    }
    assert_cases_match_reference({
        **cases,
        **{name: replace(case, tolerance=1e-5) for name, case in create_policy_cases(FSDP()).items()},
    })


def test_sharded_grad_scaler():
    """An invalid batch does not change the scale. An overflow on one rank halves it on both, and skips the step."""

    class Model(ShardedModel):
        def compute_loss(self, batch, index):
            if self.get_fault(index) != "nan_gradient":
                return super().compute_loss(batch, index)
            loss = self.net(batch)
            return loss + 1e37 * (loss - loss.detach())

        def on_train_end(self):
            self.observations.append(self.trainer.precision_plugin.scaler.get_scale())

    def create_trainer_options():
        plugin = FSDPPrecision("32-true")
        plugin.scaler = ShardedGradScaler("cpu", init_scale=1024.0)
        return {"plugins": plugin}

    schedule = FaultSchedule(
        "never_skip", {**NAN_FAULTS, (0, 4): "nan_gradient"}, is_weighted=True, dtype=torch.float32
    )
    case = Case(schedule, FSDP(), Model, tolerance=1e-5, options=create_trainer_options)
    skipping_case = replace(case.with_schedule(strategy="skip_if_any"), layout=FSDP({"use_orig_params": False}))
    for results in assert_cases_match_reference({"never_skip": case, "skip_if_any": skipping_case}).values():
        assert [result.observations for result in results] == [[512], [512]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")  # FSDP's own sharded checkpoints are deprecated
def test_resuming_dead_model_and_evaluation():
    def job():
        assert_resumes(FSDP())
        assert_detects_nonfinite_weights(FSDP())
        assert_evaluation_stays_in_sync(FSDP())

    run_on_ranks(2, job)


def test_cpu_offload():
    """The `Trainer` accumulates under `no_sync`, which is exact, if the whole module is wrapped."""
    cause = "`cpu_offload` keeps only the last"
    schedules = [replace(WEIGHTED_SCHEDULE, window_size=1), WEIGHTED_SCHEDULE]

    def job():
        with simulate_cpu_offload():
            with pytest.raises(InvalidLossError, match=f"batch 1: .*{cause}"):
                create_case(WEIGHTED_SCHEDULE, SyncsEveryBatch, cpu_offload=True).fit()
            with pytest.warns(UserWarning, match=cause) if torch.distributed.get_rank() == 0 else nullcontext():
                unset = create_case(
                    FaultSchedule(batch_count=2, window_size=2), SyncsEveryBatch, cpu_offload=True
                ).fit()
            exact = [create_case(schedule, cpu_offload=True).fit() for schedule in schedules]
        return unset, *exact

    unset, *exact = zip(*run_on_ranks(2, job))
    accumulated_reference, *references = run_on_ranks(
        1, lambda: list(map(compute_reference, [FaultSchedule(batch_count=2, window_size=2), *schedules]))
    )[0]
    assert not torch.allclose(unset[0].weights, accumulated_reference.weights), (
        "FSDP accumulates now, so the error can be removed"
    )
    for results, reference in zip(exact, references):
        assert_results_match(results, reference)


def test_errors_on_every_rank():
    class OverOneRank(ShardedModel):
        def configure_model(self):
            group, _ = torch.distributed.new_subgroups(1)
            self.net = FullyShardedDataParallel(self.net, group, device_id=torch.device("cpu"), use_orig_params=True)

    def job():
        with pytest.raises(InvalidLossError, match="rank 1: inf"):
            create_case(FaultSchedule("raise", {(1, 2): "inf"})).fit()
        with pytest.raises(MisconfigurationException, match="FSDP over a subset of the ranks"):
            create_case(FaultSchedule("never_skip"), OverOneRank).fit()
        with mock.patch.object(fsdp_internals, "_FLAT_PARAMETER_ATTRIBUTES", ("renamed",)):
            with pytest.raises(MisconfigurationException, match="which has no `FlatParameter.renamed`"):
                create_case(FaultSchedule("never_skip")).fit()
            return create_case(FaultSchedule()).fit()

    assert_results_match(run_on_ranks(2, job), run_on_ranks(1, lambda: compute_reference(FaultSchedule()))[0])
