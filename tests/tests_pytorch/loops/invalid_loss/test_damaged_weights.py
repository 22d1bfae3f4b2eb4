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
import math

import pytest

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, fit_schedule
from tests_pytorch.helpers.ranks import assert_all_raise, collect_rank_results

pytestmark = pytest.mark.filterwarnings("ignore:Invalid loss in")
LIMITS = [{"max_consecutive_skips": 4}, {"max_invalid_fraction": 0.04}]


class OverflowingModel(FaultyModel):
    """From the fifth batch on, its weights are finite, and too large for any loss to be."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 4:
            self.net.head.bias.data.fill_(1e200)


@pytest.mark.parametrize("limit", LIMITS)
def test_no_finite_loss_points_to_the_weights(tmp_path, limit):
    options = {"invalid_loss_strategy": InvalidLossPolicy(**limit), "enable_checkpointing": True}
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3)
    for error in collect_rank_results(
        2, lambda: fit_schedule(FaultSchedule(batch_count=12), OverflowingModel, callbacks=[saver], **options)
    ):
        assert "for 5 batches in a row, so the weights are the likely cause" in error.message
        assert f"The last good checkpoint is {tmp_path / 'step=3.ckpt'}" in error.message
        assert "`DivergenceRollback`" in error.message
        assert "hardware" not in error.message


def test_one_bad_rank_points_to_its_data():
    schedule = FaultSchedule(faults={(1, index): "nan_input" for index in range(12)}, batch_count=12)
    job = lambda: fit_schedule(schedule, invalid_loss_strategy=InvalidLossPolicy(max_invalid_fraction=0.04))
    assert_all_raise(2, job, "InvalidLossError", "that rank's data and hardware")


def test_a_run_without_limits_gets_a_warning():
    with pytest.warns(UserWarning, match="100 batches in a row") as caught:
        fit_schedule(
            FaultSchedule(world_size=1, batch_count=105),
            OverflowingModel,
            invalid_loss_strategy=InvalidLossPolicy(max_consecutive_skips=None),
        )
    (message,) = (str(warning.message) for warning in caught if "in a row" in str(warning.message))
    assert "the weights are the likely cause. No good checkpoint was saved" in message


def test_a_dead_model_names_the_callback():
    class NanWeightModel(FaultyModel):
        def on_train_batch_end(self, *_):
            self.net.head.bias.data.fill_(math.nan)

    with pytest.raises(InvalidLossError, match="the model is dead.*`DivergenceRollback`"):
        fit_schedule(FaultSchedule("never_skip", world_size=1), NanWeightModel)
