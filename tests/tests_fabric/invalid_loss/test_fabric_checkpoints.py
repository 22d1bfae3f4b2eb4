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
import os

import pytest
import torch

from lightning.fabric.utilities import InvalidLossError
from tests_fabric.helpers.fabric_loop import launch_fabric
from tests_fabric.helpers.fault_schedules import FaultSchedule, flatten_parameters
from tests_fabric.helpers.ranks import run_on_ranks


def set_up_fabric(strategy="never_skip", world_size=1):
    schedule = FaultSchedule(strategy, world_size=world_size)
    fabric = launch_fabric(schedule)
    net = schedule.build()
    model, optimizer = fabric.setup(net, schedule.optimizer(net.parameters()))

    def train_step(factor=1.0):
        fabric.backward(model(schedule.get_batch(0, 0)) * factor)
        optimizer.step()
        optimizer.zero_grad()

    return fabric, model, optimizer, train_step


def test_only_a_collection_of_states_gains_the_counts(tmp_path):
    fabric, model, optimizer, train_step = set_up_fabric()
    train_step(math.nan)
    bare_states = [model.state_dict(), optimizer.state_dict(), {"step": 3}]
    collections = [{"model": model, "loss": torch.ones(1)}, {"model": model.state_dict(), "step": 3}]
    for index, state in enumerate(bare_states + collections):
        fabric.save(tmp_path / "file", state)
        has_counts = index >= len(bare_states)
        assert (torch.load(tmp_path / "file", weights_only=True).keys() != state.keys()) == has_counts
        for strategy in (None, "never_skip"):
            resumed = set_up_fabric(strategy)[0]
            assert resumed.load(tmp_path / "file").keys() == state.keys()
            assert resumed.invalid_loss_stats.skipped_updates == (has_counts and strategy is not None)


def test_user_key_with_the_same_name_keeps_its_value(tmp_path):
    fabric = set_up_fabric()[0]
    fabric.save(tmp_path / "file", {"invalid_loss": 3})
    assert fabric.load(tmp_path / "file") == {"invalid_loss": 3}


def test_a_bare_state_dict_that_has_gained_the_counts_loads(tmp_path):
    fabric, model, _, train_step = set_up_fabric()
    train_step()
    train_step(math.nan)
    torch.save({**fabric._invalid_loss_guard.history.state_dict(), **model.state_dict()}, tmp_path / "file")

    other_fabric, other, *_ = set_up_fabric(None)
    other_fabric.load_raw(tmp_path / "file", other)
    assert torch.equal(flatten_parameters(other), flatten_parameters(model))
    with pytest.raises(RuntimeError, match="Unexpected key"):
        other.load_state_dict(torch.load(tmp_path / "file", weights_only=True))


def test_dead_or_suspect_model_replaces_no_checkpoint():
    def job():
        fabric, model, _, train_step = set_up_fabric(world_size=2)
        train_step()
        fabric.save("run.ckpt", {"model": model})
        saved_weights = flatten_parameters(model)
        train_step()

        model.head.weight.data.fill_(1e200)
        for _ in range(3):
            train_step()
        fabric.save("run.ckpt", {"model": model})

        model.head.weight.data.fill_(math.nan)
        for path in ("run.ckpt", "new.ckpt"):
            with pytest.raises(InvalidLossError, match=r"dead.*last good checkpoint is \S+run\.ckpt\. "):
                fabric.save(path, {"model": model})
        assert sorted(os.listdir()) == ["run.ckpt", "run.ckpt.suspect"]

        fabric.load("run.ckpt", {"model": model})
        assert torch.equal(flatten_parameters(model), saved_weights)
        fabric.save("run.ckpt", {"model": model, "again": True})
        assert fabric.load("run.ckpt", {"model": model}) == {"again": True}

    run_on_ranks(2, job)
