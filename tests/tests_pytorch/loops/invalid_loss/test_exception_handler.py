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
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.utilities import CombinedLoader, InvalidLossPolicy
from tests_pytorch.helpers.fault_injection import (
    EXCEPTIONS,
    FailInBackward,
    FaultInjectionModel,
    assert_policy_matches_reference,
)
from tests_pytorch.helpers.faults import FaultSchedule, both_strategies, distribute_faults, fit_schedule
from tests_pytorch.helpers.ranks import assert_all_raise, collect_rank_results, run_on_ranks

CATCH = (OSError, MemoryError)
POLICY = InvalidLossPolicy("never_skip", catch=CATCH)


class EventRecordingModel(FaultInjectionModel):
    def on_invalid_loss(self, batch, batch_idx, event):
        self.observations.append((batch_idx, event.reasons, event.exceptions))


@pytest.mark.parametrize(
    ("fault", "summary"),
    zip(
        EXCEPTIONS,
        [
            "UnreadableFileError: 3.png is truncated",
            "OSError: cannot collate",
            "MemoryError: in transfer",
            "OSError: in the step",
            "MemoryError: in backward",
        ],
    ),
)
def test_exception_in_each_stage_of_a_batch(fault, summary):
    schedule = FaultSchedule(
        "never_skip", distribute_faults(fault), batch_count=9, window_size=2, ddp={"bucket_cap_mb": 1e-5}
    )
    for result in assert_policy_matches_reference(schedule, EventRecordingModel, catch=CATCH):
        assert result.observations[1] == (3, {1: "exception"}, {1: summary})


def test_exception_of_a_worker():
    model_cls = type("Model", (EventRecordingModel,), {"worker_count": 2})
    for result in assert_policy_matches_reference(
        FaultSchedule("skip_if_any", distribute_faults("unreadable")), model_cls, catch=CATCH
    ):
        assert result.observations[1][2][1].endswith("UnreadableFileError: 3.png is truncated")


@pytest.mark.parametrize("index", [0, 2])
def test_backward_that_raises_after_the_last_gradient(index):
    class Model(FaultInjectionModel):
        def compute_loss(self, batch, index):
            return self.net(FailInBackward.apply(batch.requires_grad_()) if self.get_fault(index) else batch)

    assert_policy_matches_reference(FaultSchedule("never_skip", {(1, index): "raises_in_backward"}), Model, catch=CATCH)


@both_strategies
def test_combined_loaders_stay_aligned(strategy):
    class Model(FaultInjectionModel):
        def train_dataloader(self):
            return CombinedLoader({"data": super().train_dataloader(), "index": range(self.schedule.batch_count)})

        def training_step(self, batch, batch_idx):
            assert batch["index"] == batch_idx
            return super().training_step(batch["data"], batch_idx)

    assert_policy_matches_reference(FaultSchedule(strategy, distribute_faults("unreadable")), Model, catch=CATCH)


@pytest.mark.parametrize("fault", ["unreadable", "raises"])
def test_dataloader_iter(fault):
    class Model(EventRecordingModel):
        def training_step(self, dataloader_iter):
            batch, batch_idx, _ = next(dataloader_iter)
            return super().training_step(batch.to(self.device), batch_idx)

    results = assert_policy_matches_reference(FaultSchedule("never_skip", distribute_faults(fault)), Model, catch=CATCH)
    assert [note[0] for note in results[0].observations] == [0, 3, 4]


def test_generator_that_raised_is_exhausted():
    class Generator(IterableDataset):
        def __init__(self, model):
            self.model = model

        def __iter__(self):
            for index in range(6):
                if self.model.get_fault(index):
                    raise OSError
                yield self.model.schedule.get_batch(self.model.global_rank, index)

    class Model(FaultInjectionModel):
        def train_dataloader(self):
            return DataLoader(Generator(self), batch_size=None)

    faults = {(0, 2): "unreadable", **{(0, index): "absent" for index in (3, 4, 5)}}
    assert_policy_matches_reference(
        FaultSchedule("never_skip", faults, window_size=2), Model, catch=CATCH, uneven_inputs="pad"
    )


@pytest.mark.parametrize("fault", ["raises", "raises_in_backward"])
def test_tensors_of_the_failed_step_are_freed_before_the_next_batch(fault):
    class Model(FaultInjectionModel):
        def training_step(self, batch, batch_idx):
            activation = batch + 0
            self.observations.append(weakref.ref(activation))
            return self.compute_loss(activation, batch_idx)

        def on_train_batch_start(self, batch, batch_idx):
            assert all(reference() is None for reference in self.observations)

    def run_rank():
        gc.disable()
        return fit_schedule(FaultSchedule(None, {(1, 1): fault}), Model, invalid_loss_strategy=POLICY).stats[0]

    assert run_on_ranks(2, run_rank) == [1, 1]


def test_throughput_monitor_skips_a_missing_batch():
    schedule = FaultSchedule("never_skip", distribute_faults("unreadable"))
    monitor = ThroughputMonitor(batch_size_fn=len)
    assert_policy_matches_reference(schedule, trainer={"callbacks": monitor}, catch=CATCH)


def test_first_traceback_of_each_kind_is_logged_by_its_rank():
    def run_rank():
        with mock.patch.object(logging.getLogger("lightning.fabric.invalid_loss.data_errors"), "warning") as warning:
            faults = {(1, 0): "raises", (1, 2): "bad_collate", (1, 3): "bad_transfer"}
            fit_schedule(FaultSchedule(None, faults), FaultInjectionModel, invalid_loss_strategy=POLICY)
        return [call.args[0] for call in warning.call_args_list]

    rank_zero_messages, (first, second) = run_on_ranks(2, run_rank)
    assert not rank_zero_messages
    assert all(part in first for part in ("Rank 1", "batch 0", "Traceback", "compute_loss", "OSError: in the step"))
    assert "MemoryError: in transfer" in second


@pytest.mark.parametrize("fault", EXCEPTIONS)
def test_exception_that_is_not_listed_ends_the_run(fault):
    policy = InvalidLossPolicy(catch=(KeyError,))
    (result,) = collect_rank_results(
        1,
        lambda: fit_schedule(
            FaultSchedule(None, {(0, 1): fault}, 1), FaultInjectionModel, invalid_loss_strategy=policy
        ),
    )
    assert result.name in ("UnreadableFileError", "OSError", "MemoryError")


def test_raise_names_the_exception_on_every_rank():
    schedule = FaultSchedule(None, {(1, 2): "raises"})
    policy = InvalidLossPolicy("raise", catch=(Exception,))
    phrase = "rank 1: exception (OSError: in the step)"
    assert_all_raise(
        2, lambda: fit_schedule(schedule, FaultInjectionModel, invalid_loss_strategy=policy), "InvalidLossError", phrase
    )


def test_exception_inside_a_model_with_collectives_is_an_error():
    class Model(FaultInjectionModel):
        def on_train_start(self):
            self.norm = torch.nn.SyncBatchNorm(2, affine=False, track_running_stats=False)

    _, failing_rank_result = collect_rank_results(
        2, lambda: fit_schedule(FaultSchedule(None, {(1, 2): "raises"}), Model, invalid_loss_strategy=POLICY)
    )
    assert failing_rank_result.name == "InvalidLossError"
    assert "`catch` covers only the loading" in failing_rank_result.message


@pytest.mark.parametrize("ranks_with_unused_layer", [(1,), (0, 1)])
def test_unused_parameters_are_named(ranks_with_unused_layer):
    class Model(FaultInjectionModel):
        def compute_loss(self, batch, index):
            skips_layer = index == 2 and self.global_rank in ranks_with_unused_layer
            return self.net.head(self.net.stem(batch)).sum() if skips_layer else self.net(batch)

    run_rank = lambda: fit_schedule(
        FaultSchedule(), Model, invalid_loss_strategy=InvalidLossPolicy(catch=(RuntimeError,))
    )
    assert_all_raise(
        2, run_rank, "InvalidLossError", "`net.body.weight`, `net.body.bias`.", "find_unused_parameters=True"
    )
