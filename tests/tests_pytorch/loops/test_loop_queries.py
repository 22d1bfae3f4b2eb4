# Copyright Lightning AI.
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
from unittest import mock

import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage


@pytest.mark.parametrize(
    ("stage", "training"),
    [(RunningStage.TRAINING, True), ("TRAIN", True), (RunningStage.VALIDATING, False), (None, False)],
)
def test_training_accepts_a_member_or_its_string(stage, training):
    trainer = Trainer(accelerator="cpu", barebones=True)
    trainer.state.stage = stage
    assert trainer.training is training


@pytest.mark.parametrize(
    ("by_strategy", "expected"), [(False, [True, False, True, False, False]), (True, [True, False, True, False, True])]
)
def test_should_accumulate_over_an_epoch(by_strategy, expected):
    trainer = Trainer(accelerator="cpu", barebones=True, accumulate_grad_batches=2)
    trainer.fit_loop.max_batches = 5
    loop = trainer.fit_loop.epoch_loop
    results = []
    with mock.patch.object(type(trainer.strategy), "handles_gradient_accumulation", by_strategy):
        for _ in range(5):
            loop.batch_progress.increment_ready()
            results.append(loop._should_accumulate())
    assert results == expected
