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
"""Run as a script, this file is the training program that the tests launch."""

import os
import signal
import socket
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import pytest
import torch

from lightning.pytorch import Trainer
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    TrainingResult,
    assert_results_match,
    compute_reference,
    distribute_faults,
    flatten_parameters,
    get_training_result,
)
from tests_pytorch.helpers.ranks import QUIET_OPTIONS, collect_rank_results, find_free_port, run_on_ranks

SCHEDULE = FaultSchedule("never_skip", distribute_faults("none"))


class ResultWritingModel(FaultyModel):
    def on_train_end(self):
        torch.save(vars(get_training_result(self.trainer, self)), f"rank{self.global_rank}.pt")


def main(strategy, devices, nodes=1):
    options = {"max_epochs": 1, "use_distributed_sampler": False, **QUIET_OPTIONS}
    trainer = Trainer(accelerator="cpu", strategy=strategy, devices=int(devices), num_nodes=int(nodes), **options)
    model = ResultWritingModel(SCHEDULE)
    trainer.fit(model)
    assert astuple(trainer.invalid_loss_stats) == compute_reference(SCHEDULE).stats
    torch.testing.assert_close(flatten_parameters(model), compute_reference(SCHEDULE).weights)


def launch_commands(directory, *commands):
    paths = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    processes = [
        subprocess.Popen([sys.executable, *command], cwd=directory, env=environment, start_new_session=True)
        for command in commands
    ]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    results = [TrainingResult(**torch.load(directory / f"rank{rank}.pt", weights_only=True)) for rank in range(2)]
    assert_results_match(results, run_on_ranks(1, lambda: compute_reference(SCHEDULE))[0])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork", "ddp_notebook"])
def test_lightnings_launchers(strategy, tmp_path):
    launch_commands(tmp_path, [__file__, strategy, "2"])


@pytest.mark.slow
def test_two_torchrun_nodes(tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    launch_commands(tmp_path, *([*torchrun, f"--node-rank={node}", __file__, "ddp", "1", "2"] for node in range(2)))


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_invalid_loss"])
def test_killed_rank_ends_the_others_with_an_error(hook):
    def kill_rank(self, *_):
        if self.global_rank == 1 and self.trainer.fit_loop.batch_idx == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    schedule = FaultSchedule("never_skip", distribute_faults("none"), world_size=3)
    results = collect_rank_results(
        3, lambda: schedule.create_trainer().fit(type("Dying", (FaultyModel,), {hook: kill_rank})(schedule))
    )
    assert results[1].name == "died"
    assert all("gloo" in results[rank].message for rank in (0, 2))


if __name__ == "__main__":
    main(*sys.argv[1:])
