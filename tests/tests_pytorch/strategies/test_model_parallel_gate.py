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
import json
import math
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from tests_fabric.helpers.sync_counter import SyncCounter
from torch.distributed import fsdp
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning.fabric.invalid_loss import status
from lightning.fabric.invalid_loss.gates import fsdp_internals
from lightning.pytorch.callbacks import InvalidBatchRecorder
from lightning.pytorch.loops.invalid_loss import skipped_collectives
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from tests_pytorch.helpers.faults import FaultSchedule, assert_results_match, compute_reference, flatten_parameters
from tests_pytorch.helpers.ranks import collect_rank_results, run_on_ranks
from tests_pytorch.helpers.sharded_policy_cases import (
    assert_detects_nonfinite_weights,
    assert_evaluation_stays_in_sync,
    assert_resumes,
    create_policy_cases,
)
from tests_pytorch.helpers.sharding import (
    FSDP2,
    MIXED_FAULTS,
    NAN_FAULTS,
    WEIGHTED_SCHEDULE,
    Case,
    CheckpointedNet,
    EvenNet,
    ManualModel,
    PartlyFrozenNet,
    ReentrantCheckpointNet,
    RepeatedLayerNet,
    ShardedModel,
    TiedWeightsNet,
    assert_cases_match_reference,
    needs_cpu_fsdp2,
)

pytestmark = needs_cpu_fsdp2


class SyncsOncePerWindow(ShardedModel):
    def on_train_batch_start(self, batch, batch_idx):
        self.net.set_requires_gradient_sync((batch_idx + 1) % self.schedule.window_size == 0)


class AllReducesOncePerWindow(ShardedModel):
    def on_train_batch_start(self, batch, batch_idx):
        self.net.set_requires_all_reduce((batch_idx + 1) % self.schedule.window_size == 0)


class InfiniteGradientShard(ShardedModel):
    def on_before_optimizer_step(self, optimizer):
        if (self.global_rank, self.trainer.fit_loop.batch_idx) == (1, 2):
            self.net.body.weight.grad.to_local().fill_(math.inf)


@pytest.mark.slow
def test_strategies_and_models():
    never_skip = FaultSchedule("never_skip", NAN_FAULTS, window_size=2)
    bf16 = FSDP2(options={"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)})
    nan_gradient = FaultSchedule(None, {(1, 2): "nan_gradient"})
    assert_cases_match_reference({
        "unset": Case(FaultSchedule(None, {(0, 0): "nan_input", (1, 3): "inf"}, clip_threshold=0.5)),
        "skip_if_any": Case(
            replace(WEIGHTED_SCHEDULE, strategy="skip_if_any", batch_count=8), model_cls=SyncsOncePerWindow
        ),
        "one shard": Case(
            FaultSchedule(), model_cls=InfiniteGradientShard, reference=lambda _: compute_reference(nan_gradient)
        ),
        "clipping": Case(FaultSchedule("never_skip", NAN_FAULTS, clip_threshold=0.5)),
        "weights": Case(WEIGHTED_SCHEDULE, FSDP2(options={"reshard_after_forward": True})),
        "no resharding": Case(WEIGHTED_SCHEDULE, FSDP2(options={"reshard_after_forward": False})),
        "no sync": Case(replace(WEIGHTED_SCHEDULE, window_size=3), model_cls=SyncsOncePerWindow),
        "bf16": Case(replace(WEIGHTED_SCHEDULE, dtype=torch.float32), bf16, SyncsOncePerWindow, tolerance=0.01),
        "checkpoint": Case(replace(never_skip, net=CheckpointedNet)),
        "reentrant checkpoint": Case(replace(never_skip, net=ReentrantCheckpointNet)),
        "frozen": Case(replace(never_skip, net=PartlyFrozenNet)),
        "tied": Case(replace(never_skip, net=TiedWeightsNet), FSDP2(root_only=True)),
        "repeated": Case(replace(never_skip, net=RepeatedLayerNet)),
        "manual": Case(FaultSchedule("never_skip", {**NAN_FAULTS, (0, 4): "none_batch"}), model_cls=ManualModel),
        **create_policy_cases(FSDP2()),
    })


@pytest.mark.slow
def test_status_that_stays_on_the_device(monkeypatch):
    """As on an accelerator, where the gate reads the loss status only inside backward."""
    monkeypatch.setattr(status, "_reduce_to_scalar", lambda loss: loss.detach())
    schedule = replace(WEIGHTED_SCHEDULE, window_size=3)
    faults = {(0, 0): "inf", (0, 4): "nan_input"}
    assert_cases_match_reference({
        "never_skip": Case(schedule, model_cls=SyncsOncePerWindow),
        "unset": Case(FaultSchedule(None, {(1, 0): "nan_input"}, window_size=3), model_cls=SyncsOncePerWindow),
        "tensor parallelism": Case(
            replace(schedule, world_size=1, faults=faults, net=EvenNet), FSDP2(1, 2), faulty_rank=1
        ),
    })


def test_unsharded_parameters_get_mean_of_local_valid_microbatches():
    schedule = FaultSchedule("never_skip", {(1, 0): "nan_input", (0, 3): "inf"}, window_size=2, is_weighted=True)

    class Sharded(ShardedModel):
        def configure_model(self):
            fsdp.fully_shard(self.net.body, mesh=self.device_mesh["data_parallel"])

    def compute_reference_weights(rank):
        """Each rank has a stem and a head of its own, and all share the body."""
        nets = [schedule.build(), schedule.build()]
        nets[1].body = nets[0].body
        optimizer = schedule.optimizer(torch.nn.ModuleList(nets).parameters())
        for first in range(0, schedule.batch_count, 2):
            valid_batches = [
                (owner, schedule.get_batch(owner, index))
                for owner in (0, 1)
                for index in (first, first + 1)
                if (owner, index) not in schedule.faults
            ]
            optimizer.zero_grad()
            sum(nets[owner](batch) * len(batch) for owner, batch in valid_batches).backward()
            for owner, net in enumerate(nets):
                for parameter in (*net.stem.parameters(), *net.head.parameters()):
                    parameter.grad /= sum(len(batch) for source, batch in valid_batches if source == owner)
            for parameter in nets[0].body.parameters():
                parameter.grad /= sum(len(batch) for _, batch in valid_batches)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.95
        return flatten_parameters(nets[rank])

    for weights, reference in run_on_ranks(
        2,
        lambda: (
            Case(schedule, model_cls=Sharded).fit().weights,
            compute_reference_weights(torch.distributed.get_rank()),
        ),
    ):
        torch.testing.assert_close(weights, reference, rtol=0, atol=1e-10)


@pytest.mark.slow
def test_tensor_parallelism_in_one_dimension():
    faults = {(0, 0): "inf", (0, 3): "none_batch", (0, 4): "zero_weight"}
    schedule = FaultSchedule("never_skip", faults, world_size=1, window_size=2, is_weighted=True, net=EvenNet)
    layout = FSDP2(1, 2)
    assert_cases_match_reference({
        "leader": Case(schedule, layout, faulty_rank=0),
        "follower": Case(schedule, layout, faulty_rank=1),
        "unset": Case(FaultSchedule(None, {(0, 1): "inf"}, world_size=1, net=EvenNet), layout, faulty_rank=1),
    })


@pytest.mark.slow
def test_four_ranks():
    schedule = replace(WEIGHTED_SCHEDULE, net=EvenNet)
    layout = FSDP2(2, 2)
    hybrid = replace(
        WEIGHTED_SCHEDULE, world_size=4, faults={**MIXED_FAULTS, (2, 1): "nan_input", (3, 3): "none_batch"}
    )
    manual = FaultSchedule("never_skip", {(1, 1): "inf", (0, 2): "none_batch"}, batch_count=4, net=EvenNet)
    whole_run = create_policy_cases(layout, faulty_rank=1, net=EvenNet)
    assert_cases_match_reference({
        "HSDP": Case(hybrid, FSDP2(2, 2, hybrid=True), AllReducesOncePerWindow),
        "2D, follower": Case(schedule, layout, SyncsOncePerWindow, faulty_rank=1),
        "2D, skip_if_any": Case(replace(schedule, strategy="skip_if_any", batch_count=8), layout, faulty_rank=1),
        "2D, manual": Case(manual, layout, ManualModel, faulty_rank=1),
        "2D, catch": whole_run["catch"],
        "2D, padding": whole_run["padding"],
    })


@pytest.mark.slow
def test_events_records_and_evaluation_use_data_parallel_rank():
    class Model(ShardedModel):
        def on_invalid_loss(self, batch, batch_idx, event):
            self.observations.append((batch_idx, event.reasons, batch is None))

    schedule = FaultSchedule("never_skip", {(1, 1): "inf", (1, 2): "none_batch"}, batch_count=3, net=EvenNet)

    def job():
        observations = (
            Case(schedule, FSDP2(2, 2), Model, faulty_rank=1)
            .fit(callbacks=[InvalidBatchRecorder("records")])
            .observations
        )
        assert_evaluation_stays_in_sync(FSDP2(2, 2), faulty_rank=1, net=EvenNet)
        records = {path.name: InvalidBatchRecorder.load(path) for path in Path("records").glob("*.pt")}
        return observations, records, {path.name: path.read_text() for path in Path("records").glob("*.jsonl")}

    for rank, (observations, records, jsonl_files) in enumerate(run_on_ranks(4, job)):
        assert [(record["rank"], record["global_rank"]) for record in records.values()] == [(1, 2), (1, 2)]
        assert jsonl_files.keys() == {"lost-v1-rank=1.jsonl"}
        assert [json.loads(line)["rank"] for line in jsonl_files["lost-v1-rank=1.jsonl"].splitlines()] == [1, 1]
        assert observations == [(1, {1: "inf"}, False), (2, {1: "none"}, rank >= 2)]
        assert records.keys() == {"epoch=0-step=1-batch=1-rank=1.pt", "epoch=0-step=2-batch=2-rank=1.pt"}
        assert torch.equal(records["epoch=0-step=1-batch=1-rank=1.pt"]["batch"], schedule.get_batch(1, 1))
        assert records["epoch=0-step=2-batch=2-rank=1.pt"]["batch"] is None


def test_resuming_dead_model_and_evaluation():
    def job():
        assert_resumes(FSDP2())
        assert_detects_nonfinite_weights(FSDP2())
        assert_evaluation_stays_in_sync(FSDP2())

    run_on_ranks(2, job)


def test_dummy_batch_does_not_affect_metrics_or_logs():
    class Model(ShardedModel):
        def configure_model(self):
            super().configure_model()
            self.rows = SumMetric()

        def get_batches(self):
            return [None if batch is None else {"x": batch} for batch in super().get_batches()]

        def training_step(self, batch, batch_idx):
            x = batch.pop("x")
            self.rows.update(len(x))
            self.log("index", float(batch_idx), on_step=True, on_epoch=True, sync_dist=True, batch_size=1)
            return super().training_step(x, batch_idx)

        def on_train_epoch_end(self):
            self.observations.append(float(self.rows.compute()))

    schedule = FaultSchedule("never_skip", {(1, 1): "none_batch", (1, 2): "none_batch"}, batch_count=3)
    for result in assert_cases_match_reference({"": Case(schedule, model_cls=Model)})[""]:
        assert result.observations == [4 * 3]
        assert result.metrics["index_epoch"] == pytest.approx((0 + 1 + 2 + 0) / 4)


def test_errors_on_every_rank():
    class FetchesInStep(ShardedModel):
        def validation_step(self, dataloader_iter):
            pass

    def job():
        with pytest.raises(InvalidLossError, match="rank 1: inf"):
            Case(FaultSchedule("raise", {(1, 2): "inf"})).fit()
        with pytest.raises(InvalidLossError, match="rank 1 has no batch, and no earlier valid batch"):
            Case(FaultSchedule("never_skip", {(1, 0): "nan_input", (1, 1): "none_batch"})).fit()
        trainer, model = Case(FaultSchedule(InvalidLossPolicy(evaluation=True)), model_cls=FetchesInStep).build()
        with pytest.raises(MisconfigurationException, match="takes `dataloader_iter`"):
            trainer.validate(model, DataLoader([1]))
        with mock.patch.object(fsdp_internals, "_GROUP_ATTRIBUTES", ("renamed",)):
            with pytest.raises(MisconfigurationException, match="which has no `FSDPParamGroup.renamed`"):
                Case(FaultSchedule("never_skip")).fit()
            return Case(FaultSchedule()).fit()

    assert_results_match(run_on_ranks(2, job), run_on_ranks(1, lambda: compute_reference(FaultSchedule()))[0])


def test_batch_missing_on_all_ranks_is_skipped_without_strategy():
    schedule = FaultSchedule(None, dict.fromkeys([(0, 1), (1, 1), (0, 4), (1, 4)], "none_batch"))
    for unset, off in run_on_ranks(2, lambda: [Case(replace(schedule, strategy=s)).fit() for s in (None, "off")]):
        assert torch.equal(unset.weights, off.weights)
        assert (unset.steps, unset.stats) == (4, (0, 0, 0))


class RaisesInValidation(ShardedModel):
    def val_dataloader(self):
        return DataLoader([self.schedule.get_batch(0, 0)], batch_size=None)

    def validation_step(self, batch, batch_idx):
        if self.global_rank == 1:
            raise OSError
        self.net(batch)


@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        (Case(FaultSchedule("never_skip", {(1, 2): "none"})), "NaN loss"),
        (Case(FaultSchedule(None, {(1, 2): "constant"})), "NaN loss"),
        (Case(FaultSchedule(None, {(1, 2): "none_batch"})), "Set `invalid_loss_strategy`"),
        (
            Case(FaultSchedule(InvalidLossPolicy(evaluation=True, catch=(OSError,))), model_cls=RaisesInValidation),
            "`OSError`",
        ),
    ],
)
def test_rank_that_skips_model_collectives_raises_immediately(case, phrase, monkeypatch):
    monkeypatch.setattr(skipped_collectives, "_TIMEOUT", timedelta(seconds=0.1))
    peer, failing_rank = collect_rank_results(2, case.fit)
    assert failing_rank.name == "InvalidLossError"
    assert all(part in failing_rank.message for part in ("ank 1", "sharded model", phrase))
    assert "Connection" in peer.message


def test_single_rank_may_return_none_after_forward():
    schedule = FaultSchedule(
        "never_skip", {(0, 1): "none_after_forward", (0, 2): "none_batch"}, world_size=1, window_size=2
    )
    assert_cases_match_reference({"": Case(schedule, FSDP2(1, 1))})


@pytest.mark.parametrize("layout", [FSDP2(2, 1), FSDP2(1, 2)], ids=["FSDP2", "tensor parallelism"])
def test_collectives_of_a_clean_window(layout):
    class Model(ShardedModel):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx in (2, 4):
                self.observations.append(self.costs.collectives.total())

    def count_collectives(strategy):
        with SyncCounter() as Model.costs:
            before, after = Case(FaultSchedule(strategy, window_size=2, net=EvenNet), layout, Model).fit().observations
        return after - before

    for off, unset, never_skip in run_on_ranks(
        2, lambda: [count_collectives(strategy) for strategy in ("off", None, "never_skip")]
    ):
        assert unset == off + 1
        # In each of the two batches, a tensor-parallel group all-reduces the status of its batch and of its loss.
        tensor_parallel_count = 4 if layout.tensor > 1 else 0
        assert never_skip == off + 1 + tensor_parallel_count
