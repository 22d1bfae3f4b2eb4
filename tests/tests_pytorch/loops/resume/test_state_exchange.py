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
"""Rank 0 receives the other ranks' resume states without a collective."""

from datetime import timedelta
from unittest import mock

import torch

from lightning.fabric.utilities.store_internals import _get_default_store
from lightning.pytorch.loops.resume.state_exchange import _StateExchange
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks
from tests_pytorch.helpers.resuming import Job, StochasticModel, assert_resumes_exactly, create_shuffled_loader

SHORT_TIMEOUT = timedelta(seconds=0.3)


def initialize_process_group(world_size):
    create_test_trainer(world_size, limit_train_batches=1).fit(StochasticModel(), create_shuffled_loader())
    return torch.distributed.get_rank()


def test_large_states_reach_only_rank_zero_and_leave_store():
    def exchange_states():
        rank = initialize_process_group(3)
        key_count = _get_default_store().num_keys()
        torch.distributed.barrier()
        states = _StateExchange().gather_states({"values": torch.full((3 * 2**20,), rank)}, "save", None)
        torch.distributed.barrier()
        return [state and int(state["values"].max()) for state in states], _get_default_store().num_keys() - key_count

    assert run_on_ranks(3, exchange_states) == [([0, 1, 2], 0), ([None, 1, None], 0), ([None, None, 2], 0)]


def test_exchange_does_not_call_replaced_torch_save():
    def exchange_states():
        rank = initialize_process_group(2)
        with mock.patch("torch.save") as save_mock:
            states = _StateExchange().gather_states({"rank": rank}, "save", None)
        torch.distributed.barrier()
        return states, save_mock.call_count

    assert run_on_ranks(2, exchange_states) == [([{"rank": 0}, {"rank": 1}], 0), ([None, {"rank": 1}], 0)]


def test_late_states_are_never_received_and_do_not_accumulate():
    def exchange_states():
        rank = initialize_process_group(2)
        exchange = _StateExchange()
        key_count = _get_default_store().num_keys()
        torch.distributed.barrier()
        if rank == 1:
            for step in range(3):
                exchange.gather_states({"step": step}, f"step {step}", None)
        torch.distributed.barrier()
        states = exchange.gather_states({"step": 3}, "step 3", SHORT_TIMEOUT) if rank == 0 else None
        torch.distributed.barrier()
        return states, _get_default_store().num_keys() - key_count

    assert run_on_ranks(2, exchange_states)[0] == ([{"step": 3}, None], 2)


def test_save_on_rank_zero_does_not_disturb_later_saves(tmp_path, monkeypatch):
    def save_twice(trainer):
        with monkeypatch.context() as patch:
            patch.setattr("lightning.pytorch.loops.resume.state_exchange._MAX_TIMEOUT", SHORT_TIMEOUT)
            if trainer.is_global_zero:
                trainer.save_checkpoint(tmp_path / "rank_zero.ckpt")
            else:
                trainer.strategy.barrier()
        trainer.save_checkpoint(tmp_path / "all_ranks.ckpt")

    job = Job(tmp_path, world_size=2)
    job.fit(max_epochs=1, after=save_twice)
    assert_resumes_exactly(job.fit(tmp_path / "all_ranks.ckpt"), job.fit(), [2, 2])
    assert "did not arrive in time" in job.fit(tmp_path / "rank_zero.ckpt")[0].inexact_resume_warnings[0]
