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
import os
import signal

import pytest
from tests_fabric.helpers.sync_counter import SyncCounter

from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, fit_schedule
from tests_pytorch.helpers.ranks import run_on_ranks


def fit_until_sigterm(schedule, ranks, hook, index, model_cls=FaultyModel, **options):
    """Returns the number of batches that each rank had done when it stopped."""

    def send_sigterm(trainer, *_):
        if trainer.global_rank in ranks and trainer.fit_loop.total_batch_idx == index:
            os.kill(os.getpid(), signal.SIGTERM)

    def run_rank():
        trainer = schedule.create_trainer(
            callbacks=[LambdaCallback(**{hook: send_sigterm}), OnExceptionCheckpoint(".")],
            enable_checkpointing=True,
            **options,
        )
        with pytest.raises(SIGTERMException):
            trainer.fit(model_cls(schedule))
        assert trainer.received_sigterm
        assert os.path.exists("on_exception.ckpt")  # which needs all ranks
        return trainer.fit_loop.total_batch_idx + 1

    return run_on_ranks(schedule.world_size, run_rank)


@pytest.mark.parametrize("signalled_ranks", [{0}, {2}, {0, 1, 2}])
@pytest.mark.parametrize(
    ("hook", "index", "batch_count"),
    [
        ("on_train_batch_start", 2, 3),
        ("on_train_batch_end", 2, 4),
        pytest.param("on_train_batch_end", 11, 12, marks=pytest.mark.slow),
    ],
)
def test_all_ranks_stop_after_the_same_batch(signalled_ranks, hook, index, batch_count):
    assert (
        fit_until_sigterm(
            FaultSchedule(None, {(1, 1): "none"}, world_size=3, epoch_count=2), signalled_ranks, hook, index
        )
        == [batch_count] * 3
    )


@pytest.mark.parametrize(
    ("signalled_ranks", "batch_count"), [({0, 1}, 6), pytest.param({1}, 7, marks=pytest.mark.slow)]
)
def test_signal_at_the_end_of_an_epoch_stops_there_if_all_ranks_have_received_it(signalled_ranks, batch_count):
    assert (
        fit_until_sigterm(FaultSchedule(epoch_count=2), signalled_ranks, "on_train_epoch_end", 5) == [batch_count] * 2
    )


def test_signal_to_all_ranks_ends_validation_immediately():
    class Model(FaultyModel):
        def val_dataloader(self):
            return range(5)

        def validation_step(self, batch):
            assert batch == 0

    schedule = FaultSchedule(epoch_count=2)
    assert fit_until_sigterm(schedule, {0, 1}, "on_validation_batch_start", 5, Model, num_sanity_val_steps=0) == [6, 6]


def test_status_all_reduce_replaces_the_collective_for_the_signal():
    def count_collectives(schedule):
        with SyncCounter() as costs:
            fit_schedule(schedule)
        return costs.collectives

    off, protected = (
        run_on_ranks(2, lambda: count_collectives(FaultSchedule(strategy, batch_count=20)))[0]
        for strategy in ("off", None)
    )
    assert protected["broadcast"] == off["broadcast"]
    assert protected["all_reduce"] - off["all_reduce"] == 2  # at the end of the run
