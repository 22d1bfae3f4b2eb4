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
import torch

from lightning.pytorch.callbacks import InvalidBatchRecorder
from lightning.pytorch.callbacks.invalid_batches.sample_search import _BatchSamples, _find_failing_samples
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, fit_schedule


def test_failing_samples_are_found_in_batches_of_the_same_shape():
    shapes = set()

    def is_failing(batch):
        shapes.add(batch["x"].shape)
        return bool(batch["x"].sqrt().sum().isnan())

    samples = _BatchSamples({"x": torch.tensor([1.0, -1, 2, 3, 4, 5, -2, 6])})
    assert _find_failing_samples(samples, is_failing, suspects=[]) == [1, 6]
    assert shapes == {(8,)}


def test_replay_of_a_record_names_the_samples(tmp_path):
    class OverflowingSchedule(FaultSchedule):
        def get_batch(self, rank, index):
            batch = super().get_batch(rank, index)
            batch[1] *= 1e200 if index == 2 else 1
            return batch

    schedule = OverflowingSchedule("skip_if_any", world_size=1)
    fit_schedule(schedule, callbacks=InvalidBatchRecorder(tmp_path))
    (path,) = tmp_path.glob("*.pt")
    explanation = InvalidBatchRecorder.explain(path, FaultyModel(schedule))
    assert (explanation.batch_idx, explanation.samples, explanation.phase) == (2, [1], "forward")
