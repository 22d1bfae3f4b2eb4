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
"""DDP's broadcast of the buffers after an invalid microbatch. `num_batches_tracked` identifies their source rank."""

import pytest
from tests_fabric.helpers.fabric_loop import fit_fabric
from tests_fabric.helpers.fault_schedules import BatchNormNet

from lightning.pytorch import Callback
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, ManualFaultyModel
from tests_pytorch.helpers.ranks import run_on_ranks


def record_batch_counts(schedule, model_cls=FaultyModel):
    counts = []

    class CountRecorder(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            counts.append(int(module.net.body.num_batches_tracked))

    schedule.create_trainer(callbacks=[CountRecorder()]).fit(model_cls(schedule))
    return counts


def test_a_rollback_does_not_undo_the_broadcast():
    schedule = FaultSchedule(
        "never_skip", {(1, 0): "nan_input", (1, 1): "nan_input", (1, 2): "inf"}, batch_count=3, net=BatchNormNet
    )
    assert run_on_ranks(2, lambda: record_batch_counts(schedule)) == [[1, 2, 3], [0, 1, 2]]


@pytest.mark.parametrize("model_cls", [FaultyModel, ManualFaultyModel])
def test_callbacks_see_the_buffers_of_a_valid_rank(model_cls):
    schedule = FaultSchedule("never_skip", {(0, 1): "nan_input"}, batch_count=2, net=BatchNormNet)
    assert run_on_ranks(2, lambda: record_batch_counts(schedule, model_cls)) == [[1, 2], [1, 2]]


def test_fabric_broadcasts_from_a_rank_that_was_valid_before_the_synced_backward():
    schedule = FaultSchedule(
        "never_skip",
        dict.fromkeys([(0, 0), (0, 1), (1, 1)], "nan_input"),
        batch_count=2,
        window_size=2,
        net=BatchNormNet,
    )
    for result in run_on_ranks(2, lambda: fit_fabric(schedule)):
        assert result.observations["body.num_batches_tracked"] == 1
