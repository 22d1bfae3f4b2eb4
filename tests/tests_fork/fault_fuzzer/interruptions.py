"""Interrupts a run at `scenario.interruptions`. The reference ignores them, because resuming must be exact."""

import multiprocessing
import os
import signal

from lightning.pytorch.callbacks import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException


class SimulatedKill(BaseException):
    """Stops all ranks immediately after a checkpoint is saved."""


class Interrupter(Callback):
    """Is reused across restarts, so that each interruption happens once."""

    def __init__(self, scenario):
        self.pending = dict(scenario.interruptions)
        self.path = f"interrupted-{scenario.seed}"

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        interruption_kind, rank = self.pending.pop((trainer.current_epoch, batch_idx), (None, None))
        if interruption_kind == "kill":
            trainer.save_checkpoint(self.path)
            raise SimulatedKill
        if rank != trainer.global_rank:
            return
        if interruption_kind == "sigterm_group":
            os.killpg(os.getpid(), signal.SIGTERM)  # each rank leads a session
        else:
            os.kill(os.getpid(), signal.SIGTERM)
        if interruption_kind == "sigterm_all":
            for worker in multiprocessing.active_children():
                worker.terminate()

    def on_exception(self, trainer, module, exception):
        if isinstance(exception, SIGTERMException):
            trainer.save_checkpoint(self.path)
