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

from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection


def log_score(results, value):
    results.log("training_step", "score", value, on_step=True, on_epoch=True, batch_size=1)
    return results["training_step.score"]


def test_logging_on_the_same_device_copies_nothing():
    results = _ResultCollection(training=True)
    meta = log_score(results, torch.tensor(1.0)).meta
    metric = log_score(results, torch.tensor(3.0))
    assert metric.meta is meta
    assert metric.compute() == 2


def test_all_state_follows_a_value_to_another_device():
    results = _ResultCollection(training=True)
    log_score(results, torch.tensor(1.0))
    metric = log_score(results, torch.tensor(3.0, device="meta"))
    assert all(state.is_meta for state in (metric.value, metric.cumulated_batch_size, *metric._defaults.values()))


def test_step_value_on_another_device_is_moved():
    metric = log_score(_ResultCollection(training=True), torch.tensor(1.0, device="meta"))
    metric._forward_cache = torch.tensor(1.0)
    assert metric.to(torch.device("meta"))._forward_cache.is_meta
