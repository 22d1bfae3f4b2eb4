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
"""Runs seeded fault schedules through all three loops, several per launch of the ranks."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
from tests_fabric.helpers.fabric_loop import fit_fabric

from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.fault_injection import EXCEPTIONS, FaultInjectionModel
from tests_pytorch.helpers.faults import FaultyModel, assert_results_match, compute_reference, fit_schedule
from tests_pytorch.helpers.random_schedules import draw_schedule
from tests_pytorch.helpers.ranks import run_on_ranks
from tests_pytorch.helpers.unreadable_samples import UnreadableSampleModel, UnreadableSampleSchedule

SCHEDULE_COUNT = 15


def create_automatic_case(rng, world_size):
    schedule = draw_schedule(rng, world_size)
    return schedule, lambda: fit_schedule(schedule)


def create_fabric_case(rng, world_size):
    schedule = draw_schedule(rng, world_size)
    no_sync = rng.random() < 0.7
    return schedule, lambda: fit_fabric(schedule, no_sync)


class ManualAccumulationModel(FaultyModel):
    automatic_optimization = False
    no_sync = True

    def get_fault(self, index):
        fault = super().get_fault(index)
        return {"none_batch": "none", "zero_weight": "inf", "sum_of_leaf": "leaf"}.get(fault, fault)

    def training_step(self, batch, batch_idx):
        schedule = self.schedule
        optimizer = self.optimizers()
        loss = self.compute_loss(batch, batch_idx)
        is_window_end = (batch_idx + 1) % schedule.window_size == 0 or batch_idx + 1 == schedule.batch_count
        with optimizer.toggle_model(sync_grad=is_window_end) if self.no_sync else nullcontext():
            self.manual_backward(None if loss is None else loss / schedule.window_size)
        if is_window_end:
            if schedule.clip_threshold is not None:
                self.clip_gradients(optimizer, schedule.clip_threshold)
            optimizer.step()
            self.zero_grad()
            if not optimizer.step_was_skipped:
                self.lr_schedulers().step()


def create_manual_case(rng, world_size):
    schedule = replace(draw_schedule(rng, world_size), is_weighted=False)
    model_cls = type("Model", (ManualAccumulationModel,), {"no_sync": rng.random() < 0.5})
    return schedule, lambda: fit_schedule(schedule, model_cls, accumulate_grad_batches=1, gradient_clip_val=None)


def create_all_options_case(rng, world_size):
    spikes = rng.random() < 0.2
    schedule = draw_schedule(rng, world_size, (*EXCEPTIONS, *["spike"] * 3 * spikes), clean_batch_count=25 * spikes)
    lengths = [schedule.batch_count, *(rng.randint(0, schedule.batch_count) for _ in range(world_size - 1))]
    rng.shuffle(lengths)
    padded_faults = {
        (rank, index): "absent" for rank in range(world_size) for index in range(lengths[rank], schedule.batch_count)
    }
    schedule = replace(schedule, faults={**schedule.faults, **padded_faults})
    options = {"catch": (OSError, MemoryError), "uneven_inputs": "pad", "evaluation": True, "max_invalid_fraction": 0.9}
    policy = InvalidLossPolicy(schedule.strategy, spike_sigma=1e4, **options)
    model_cls = type("Model", (FaultInjectionModel,), {"is_stream": rng.random() < 0.5})
    return schedule, lambda: fit_schedule(schedule, model_cls, invalid_loss_strategy=policy)


def create_bad_samples_case(rng, world_size):
    schedule = UnreadableSampleSchedule(**vars(draw_schedule(rng, world_size)), mode=rng.choice(["drop", "replace"]))
    schedule.faults = {
        position: "none" if fault == "none_batch" else fault for position, fault in schedule.faults.items()
    }
    should_pad = rng.random() < 0.5
    for rank in range(world_size):
        length = rng.randint(1, schedule.batch_count) if should_pad and rank else schedule.batch_count
        schedule.faults.update({(rank, index): "absent" for index in range(length, schedule.batch_count)})
        intact = rng.randrange(length)  # a dataset in which nothing can be read is an error
        for index in {rng.randrange(length) for _ in range(3)} - {intact}:
            rows = range(len(schedule.get_full_batch(rank, index)))
            count = len(rows) - 1 if schedule.mode == "replace" else rng.randint(1, len(rows))
            schedule.unreadable[rank, index] = set(rng.sample(rows, count))
            schedule.faults.update({(rank, index): "none_batch"} if count == len(rows) else {})
    schedule.outages = {(0, rng.randrange(schedule.batch_count)): rng.randint(1, 3)} if rng.random() < 0.3 else {}
    policy = schedule.create_policy(uneven_inputs="pad" if should_pad else None, catch=rng.choice([(), (OSError,)]))
    return schedule, lambda: fit_schedule(schedule, UnreadableSampleModel, invalid_loss_strategy=policy)


@pytest.mark.parametrize(
    "world_size", [1, 2, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "front_end",
    [create_automatic_case, create_manual_case, create_fabric_case, create_all_options_case, create_bad_samples_case],
)
def test_any_schedule_of_faults_matches_one_process(front_end, world_size):
    schedules, jobs = zip(
        *(front_end(random.Random(f"{seed} {world_size}"), world_size) for seed in range(SCHEDULE_COUNT))
    )
    results = run_on_ranks(world_size, lambda: [job() for job in jobs])
    (references,) = run_on_ranks(1, lambda: [compute_reference(schedule) for schedule in schedules])
    for schedule, reference, *rank_results in zip(schedules, references, *results):
        try:
            assert_results_match(rank_results, reference)
        except AssertionError as error:
            raise AssertionError(schedule) from error
