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
"""Detects a ``LightningDataModule`` that advances to other data in each call of ``train_dataloader``."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops.resume.checkpoint_entry import _compute_checksum


class _DataModuleTracker:
    """Compares the state of the ``LightningDataModule`` around each call of ``train_dataloader``."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.trainer = trainer
        self._checksum_before_call: int | None = None
        self._checksum_after_call: int | None = None

    def call_train_dataloader(self, call_hook: Callable[[], Any]) -> Any:
        """Returns the result of ``call_hook``, and records its effect on the state."""
        self._checksum_before_call = self._compute_state_checksum()
        loaders = call_hook()
        self._checksum_after_call = self._compute_state_checksum()
        return loaders

    def points_to_next_data(self) -> bool:
        """Returns whether the last call has changed the state, and the batches since then have not.

        Such a state is a counter of shards and not a position in the epoch, so a run that loads it cannot get the
        current loaders again.

        """
        if self._checksum_before_call in (None, self._checksum_after_call):
            return False
        return self._compute_state_checksum() == self._checksum_after_call

    def _compute_state_checksum(self) -> int | None:
        """Returns ``None`` if the loaders are never reloaded, or if there is no state."""
        datamodule = self.trainer.datamodule
        if datamodule is None or not self.trainer.reload_dataloaders_every_n_epochs:
            return None
        try:
            return _compute_checksum(datamodule.state_dict())
        except Exception:  # the method may read attributes that the program sets only during training
            return None
