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
"""No launcher kills a rank that is writing a checkpoint, and no rank exits before rank 0 has its file."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch

from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from tests_pytorch.helpers.ranks import collect_rank_results, create_test_trainer, find_free_port, run_on_ranks
from tests_pytorch.helpers.resuming import (
    HookCallback,
    StochasticModel,
    create_shuffled_loader,
    create_sigterm_callback,
)


class SlowCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(1)
        super().save_checkpoint(*args, **kwargs)


@pytest.mark.parametrize("cause", ["error", "signal"])
def test_ranks_leave_fit_after_the_asynchronous_write(tmp_path, cause):
    def fit_until_interrupted():
        if cause == "error":
            interruption = HookCallback("on_train_batch_start", lambda _, call_count: 1 / (2 - call_count))
        else:
            interruption = create_sigterm_callback("on_train_batch_start", 1)
        callbacks = [interruption, OnExceptionCheckpoint(tmp_path)]
        plugin = AsyncCheckpointIO(SlowCheckpointIO())
        trainer = create_test_trainer(2, callbacks=callbacks, enable_checkpointing=True, plugins=[plugin])
        with pytest.raises((ZeroDivisionError, SystemExit)):
            trainer.fit(StochasticModel(), create_shuffled_loader())
        return (tmp_path / "on_exception.ckpt").exists()

    assert run_on_ranks(2, fit_until_interrupted) == [True, True]


@pytest.mark.parametrize("owner", ["callback", "callback of rank 0", "datamodule"])
def test_ranks_wait_for_a_save_in_a_custom_hook_of_rank_zero(tmp_path, owner):
    path = tmp_path / "weights.pt"

    def save_on_rank_zero(*_):
        if torch.distributed.get_rank() == 0:
            time.sleep(0.5)
            torch.save({}, path)

    def raise_connection_error(*_):
        if torch.distributed.get_rank() == 0:
            time.sleep(0.2)  # rank 1 raises first
        raise RuntimeError("Connection reset by peer")

    def fit_until_interrupted():
        callbacks = [HookCallback("on_train_batch_start", raise_connection_error)]
        datamodule = LightningDataModule()
        datamodule.train_dataloader = create_shuffled_loader
        if owner == "datamodule":
            datamodule.on_exception = save_on_rank_zero
        elif owner == "callback" or os.environ["LOCAL_RANK"] == "0":
            callbacks.append(LambdaCallback(on_exception=save_on_rank_zero))
        with pytest.raises(RuntimeError, match="by peer"):
            create_test_trainer(2, callbacks=callbacks).fit(StochasticModel(), datamodule=datamodule)
        return path.exists()

    assert run_on_ranks(2, fit_until_interrupted) == [True, True]


def test_rank_does_not_query_the_store_of_an_exited_rank_zero(capfd):
    def raise_on_rank_zero(*_):
        if torch.distributed.get_rank() == 0:
            raise ValueError("the cause")

    def fit_until_interrupted():
        trainer = create_test_trainer(2, callbacks=[HookCallback("on_train_batch_start", raise_on_rank_zero)])
        trainer.fit(StochasticModel(), create_shuffled_loader())

    first_error, second_error = collect_rank_results(2, fit_until_interrupted)
    assert first_error.message == "the cause"
    assert "by peer" in second_error.message
    assert "TCPStore" not in capfd.readouterr().err


SCRIPT = """
import os, signal, sys, time
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

strategy, cause, write_seconds = sys.argv[1:]

class SlowCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(int(write_seconds))
        super().save_checkpoint(*args, **kwargs)

class Model(BoringModel):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx != 2:
            return
        if self.global_rank == 0:
            if cause == "crash":
                time.sleep(600)  # like a rank in an NCCL collective, which does not notice the crash
        elif cause == "error":
            raise ValueError("the cause")
        elif cause == "crash":
            os._exit(3)
        else:
            os.kill(os.getppid(), signal.SIGTERM)
            while not self.trainer.received_sigterm:
                time.sleep(0.01)

if __name__ == "__main__":
    if cause == "crash":
        callback = ModelCheckpoint(".", "saved", every_n_train_steps=2)
    else:
        callback = OnExceptionCheckpoint(".", "saved")
    plugin = AsyncCheckpointIO(SlowCheckpointIO())
    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, logger=False, callbacks=callback, plugins=plugin)
    trainer.fit(Model())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "cause", "write_seconds", "exit_code", "global_step"),
    [
        # The subprocess launcher would kill rank 0 at most ten seconds after rank 1 has exited.
        ("ddp", "error", 12, 1, 2),
        ("ddp", "signal", 12, 143, 3),
        ("ddp", "crash", 12, -signal.SIGKILL, 2),
        ("ddp_spawn", "signal", 1, 143, 3),
        ("ddp_fork", "error", 1, 1, 2),
    ],
)
def test_launcher_lets_rank_zero_finish_its_file(tmp_path, strategy, cause, write_seconds, exit_code, global_step):
    (tmp_path / "job.py").write_text(SCRIPT)
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    environment["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    command = [sys.executable, "job.py", strategy, cause, str(write_seconds)]
    log_path = tmp_path / "job.log"
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdout=log_file, stderr=log_file, start_new_session=True
        )
    try:
        assert process.wait(timeout=240) == exit_code, log_path.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert ("ValueError: the cause" in log_path.read_text()) == (cause == "error")
    assert torch.load(tmp_path / "saved.ckpt", weights_only=True)["global_step"] == global_step
