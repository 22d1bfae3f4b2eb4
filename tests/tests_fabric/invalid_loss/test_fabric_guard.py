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
import logging
import math
from dataclasses import astuple, replace
from unittest.mock import Mock

import pytest
import torch

from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy
from lightning.fabric.utilities import InvalidLossError, InvalidLossPolicy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from tests_fabric.helpers.fault_schedules import compute_reference, flatten_parameters
from tests_fabric.helpers.ranks import TIMEOUT, run_on_ranks
from tests_fabric.helpers.unreadable_samples import UnreadableSampleSchedule

SCHEDULE = UnreadableSampleSchedule(
    "never_skip",
    {(0, 2): "nan_input"},
    window_size=2,
    mode="replace",
    unreadable={(0, 0): {0, 1}, (1, 4): {0, 2}},
    outages={(1, 3): 3},
)
SINGLE_RANK_SCHEDULE = replace(SCHEDULE, world_size=1, unreadable={(0, 0): {0, 1}})


def make_fabric(schedule, strategy=None, loggers=None, **fields):
    strategy = strategy or (DDPStrategy(timeout=TIMEOUT) if schedule.world_size > 1 else "auto")
    policy = InvalidLossPolicy(schedule.strategy, bad_samples="replace", **fields)
    return Fabric(
        accelerator="cpu", devices=schedule.world_size, strategy=strategy, loggers=loggers, invalid_loss_strategy=policy
    )


def train(fabric, schedule):
    model = fabric.setup_module(schedule.build())
    optimizer = fabric.setup_optimizers(schedule.optimizer(model.parameters()))
    loader = fabric.setup_dataloaders(schedule.create_loader(fabric.global_rank), use_distributed_sampler=False)
    for index, batch in enumerate(loader):
        is_accumulating = (index + 1) % schedule.window_size > 0
        with fabric.no_backward_sync(model, enabled=is_accumulating):
            fault = schedule.faults.get((fabric.global_rank, index))
            fabric.backward(model(batch * (math.nan if fault else 1)) / schedule.window_size)
        if not is_accumulating:
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.95
    return flatten_parameters(model), astuple(fabric.invalid_loss_stats), fabric.invalid_loss_stats.dropped_samples


def launch_and_train(schedule, *args, **fields):
    fabric = make_fabric(schedule, *args, **fields)
    fabric.launch()
    return train(fabric, schedule)


@pytest.fixture
def get_messages(caplog, monkeypatch):
    gc.collect()  # the summaries of other tests
    caplog.clear()
    for name in ("lightning.fabric", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])
        monkeypatch.setattr(logging.getLogger(name), "propagate", False)
    return lambda: caplog.messages


def test_samples_are_replaced_and_a_permanent_outage_raises():
    def job():
        for index in (0, 2, 3):
            with pytest.raises(InvalidLossError, match="on rank 1, in loader 0, the dataset could not be read for"):
                launch_and_train(replace(SCHEDULE, outages={(1, index): math.inf}), outage_seconds=0)
        with pytest.raises(InvalidLossError, match="rank 0 had .* counting unreadable samples"):
            launch_and_train(SCHEDULE, max_invalid_fraction=0.005)
        return launch_and_train(SCHEDULE)

    reference = compute_reference(SCHEDULE)
    for weights, stats, dropped in run_on_ranks(2, job):
        torch.testing.assert_close(weights, reference.weights, rtol=0, atol=1e-10)
        assert (stats, dropped) == (reference.stats, 4)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 has gaps on the CPU in older versions")
def test_an_outage_ends_a_sharded_run_on_every_rank():
    from torch.distributed.fsdp import fully_shard

    def job():
        strategy = ModelParallelStrategy(lambda net, mesh: fully_shard(net, mesh=mesh["data_parallel"]), 2, 1)
        with pytest.raises(InvalidLossError, match="on rank 1, in loader 0") as raised:
            launch_and_train(replace(SCHEDULE, outages={(1, 2): math.inf}), strategy, outage_seconds=0)
        return str(raised.value)

    assert len(set(run_on_ranks(2, job))) == 1


def test_samples_are_replaced_without_backward():
    fabric = make_fabric(SINGLE_RANK_SCHEDULE, outage_seconds=0)
    assert [len(batch) for batch in fabric.setup_dataloaders(SINGLE_RANK_SCHEDULE.create_loader(0))] == [3] * 6
    assert fabric.invalid_loss_stats.dropped_samples == 2
    with pytest.raises(InvalidLossError, match="in loader 1, the dataset could not be read"):
        list(fabric.setup_dataloaders(replace(SINGLE_RANK_SCHEDULE, outages={(0, 1): math.inf}).create_loader(0)))


def test_samples_after_the_last_backward_pass_are_named(get_messages):
    def evaluate(fabric):
        list(fabric.setup_dataloaders(SCHEDULE.create_loader(fabric.global_rank), use_distributed_sampler=False))

    def job():
        make_fabric(SCHEDULE, outage_seconds=1).launch(evaluate)
        return get_messages()[-1]

    assert (
        "include 2 samples that this rank replaced after the last backward call: 32, 34 of loader 0"
        in run_on_ranks(2, job)[1]
    )


def test_loggers_and_summary(get_messages):
    logger = Mock()
    fabric = make_fabric(SINGLE_RANK_SCHEDULE, loggers=logger)
    with pytest.warns(UserWarning, match="look at the batch that your loop used for that backward call"):
        fabric.launch(train, SINGLE_RANK_SCHEDULE)
    rows = [(call.kwargs["step"], call.kwargs["metrics"]) for call in logger.log_metrics.call_args_list]
    assert rows[0] == (0, {"invalid_loss/dropped_samples": 2})
    counts = {"invalid_batches": 1, "skipped_updates": 0, "reweighted_updates": 1, "dropped_samples": 2}
    assert rows[2:] == [(1, {f"invalid_loss/{name}": count for name, count in counts.items()})]
    summary = get_messages()[-3:]
    assert summary[0] == "Invalid losses: 1 invalid batches, 0 skipped updates, 1 reweighted updates."
    assert "Their indices: 0, 1 of loader 0" in summary[2]

    del fabric
    gc.collect()
    assert get_messages().count(summary[0]) == 1
    launch_and_train(SINGLE_RANK_SCHEDULE)  # without a function, the summary comes when Fabric is freed
    gc.collect()
    assert get_messages()[-3:] == summary
    assert get_messages().count(summary[0]) == 2


def test_dropping_samples_is_rejected():
    with pytest.raises(MisconfigurationException, match="With `Fabric`, use `bad_samples='replace'`"):
        Fabric(invalid_loss_strategy=InvalidLossPolicy(bad_samples="drop"))
