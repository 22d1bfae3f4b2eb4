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
r"""
Divergence Rollback
^^^^^^^^^^^^^^^^^^^

Rolls a diverged run back to a healthy snapshot of its weights.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.callbacks.divergence.checkpoints import _back_up_checkpoint
from lightning.pytorch.callbacks.divergence.controller import _RollbackController
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.types import STEP_OUTPUT

# The attribute names in pickles of earlier releases, and their current names.
_RENAMED_ATTRIBUTES = {
    "_run": "_controller",
    "_interrupted_run": "_interrupted_controller",
    "_moved_aside": "_backed_up_paths",
}


class DivergenceRollback(Callback):
    """Restores a snapshot when the weights are not finite, or their loss is much higher than the snapshot's.

    A snapshot holds this rank's shard of the weights, buffers, optimizer state, loss scale and weight averages, in host
    memory. There are two: the latest one, and an older one that later steps have confirmed as healthy. All ranks roll
    back to the older one together. The data position, ``global_step``, schedulers and loggers are not rolled back.

    The callback monitors the losses that training computes anyway. It checks them every ``every_n_steps``, and before
    every save, validation and end of an epoch. Only after an increase does it rerun ``training_step``, to test whether
    a snapshot's trained weights have a lower loss on the same recent batches.

    Args:
        every_n_steps: The number of optimizer steps, skipped ones included, from one snapshot to the next.
        max_rollbacks: The maximum number of rollbacks to one snapshot. If the run diverges again after those, the
            snapshot is saved as a checkpoint, and every rank raises ``InvalidLossError``.
        lr_factor: Multiplies the learning rate at each rollback to the same snapshot except the first, in addition to
            any scheduler. It must be 1 for an optimizer whose step size is not proportional to ``lr``, such as
            Adafactor or Rprop.

    Attributes:
        lr_scale: The product of all applications of ``lr_factor`` so far. Checkpoints hold it.

    Raises:
        MisconfigurationException:
            If an argument is out of range or, before the first batch, if the run has state that cannot be restored.

    Example::

        trainer = Trainer(callbacks=[DivergenceRollback()])

    """

    def __init__(self, every_n_steps: int = 100, max_rollbacks: int = 3, lr_factor: float = 0.5) -> None:
        for name, value, minimum in (("every_n_steps", every_n_steps, 1), ("max_rollbacks", max_rollbacks, 0)):
            if type(value) is not int or value < minimum:
                raise MisconfigurationException(f"`{name}` must be an integer of at least {minimum}, but is {value!r}.")
        if not isinstance(lr_factor, (int, float)) or not 0 < lr_factor <= 1:
            raise MisconfigurationException(f"`lr_factor` must be above 0 and at most 1, but is {lr_factor!r}.")
        self.every_n_steps = every_n_steps
        self.max_rollbacks = max_rollbacks
        self.lr_factor = lr_factor
        self.lr_scale = 1.0
        self._first_loss: float | None = None
        self._controller: _RollbackController | None = None
        self._interrupted_controller: _RollbackController | None = None  # Checks the saves that follow an exception.
        self._backed_up_paths: set[str] = set()

    @override
    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:  # A checkpoint is loaded after this hook.
            self.lr_scale = 1.0
            self._first_loss = None

    @override
    def on_train_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        self._controller = _RollbackController(self, trainer)
        self._interrupted_controller = None
        self._backed_up_paths = set()
        if trainer.fit_loop.restarting:  # A resume in mid-epoch does not call `on_train_epoch_start`.
            self._controller.on_epoch_start()

    @override
    def on_train_epoch_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if self._controller is not None:
            self._controller.on_epoch_start()  # This follows every `on_train_start`, which may still set weights.

    @override
    def on_train_batch_start(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", batch: Any, batch_idx: int
    ) -> None:
        if self._controller is not None:
            self._controller.on_batch_start(batch, batch_idx)

    @override
    def on_before_backward(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", loss: Tensor) -> None:
        if self._controller is not None:
            self._controller.on_before_backward(loss)

    @override
    def on_before_optimizer_step(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", optimizer: Optimizer
    ) -> None:
        if self._controller is not None:
            self._controller.on_before_optimizer_step()

    @override
    def on_train_batch_end(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        if self._controller is not None:
            self._controller.on_batch_end(outputs)

    @override
    def on_validation_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if self._controller is not None:
            self._controller.check_new_batches()

    @override
    def on_train_epoch_end(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if self._controller is not None:
            self._controller.check_new_batches()  # This hook is also called when the run stops early.

    @override
    def on_train_end(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        self._release_controller()

    @override
    def on_exception(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", exception: BaseException) -> None:
        if self._controller is not None:
            self._controller.on_exception(exception)
            self._interrupted_controller = self._controller
        self._release_controller()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"lr_scale": self.lr_scale, "first_loss": self._first_loss}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.lr_scale = state_dict["lr_scale"]
        self._first_loss = state_dict["first_loss"]

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the `Trainer` needs no snapshots.
        return {**vars(self), "_controller": None, "_interrupted_controller": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({_RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()})

    def _release_controller(self) -> None:
        controller = self._controller
        self._controller = None
        if controller is not None:
            controller.teardown()

    def _on_before_save(self, trainer: "pl.Trainer", path: _PATH) -> None:
        """Checks the weights. If only a local check is possible and fails, backs up the checkpoint at ``path`` once."""
        controller = self._controller or self._interrupted_controller
        if controller is None or controller.check_before_save(can_run_collectives=not trainer.interrupted):
            self._backed_up_paths.discard(str(path))
        elif trainer.is_global_zero and str(path) not in self._backed_up_paths:
            self._backed_up_paths.add(str(path))
            _back_up_checkpoint(path)


def _check_before_save(trainer: "pl.Trainer", path: _PATH) -> None:
    """Has each ``DivergenceRollback`` check the weights before they are saved to ``path``.

    ``Trainer.save_checkpoint`` calls this, because no callback hook precedes every save.

    """
    for callback in trainer.callbacks:
        if isinstance(callback, DivergenceRollback):
            callback._on_before_save(trainer, path)
