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
"""Decorators that isolate the trial runs of the ``Tuner`` from the ``fit`` around them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import lightning.pytorch as pl


def _suspend_guard(run_trial: Callable[..., None]) -> Callable[..., None]:
    """Turns invalid-loss handling off during ``run_trial``, even if a callback calls it in the middle of ``fit``."""

    @wraps(run_trial)
    def wrapper(trainer: "pl.Trainer", *args: Any) -> None:
        with trainer._invalid_loss_connector.suspend():
            run_trial(trainer, *args)

    return wrapper


def _preserve_loaded_checkpoint(on_fit_start: Callable[..., None]) -> Callable[..., None]:
    """Keeps the checkpoint that ``fit`` resumes from, while a finder's ``on_fit_start`` restores one of its own.

    The weights are loaded before that hook, but the optimizers and the loops after it.

    """

    @wraps(on_fit_start)
    def wrapper(self: Any, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        connector = trainer._checkpoint_connector
        checkpoint = connector._loaded_checkpoint
        checkpoint_path = connector._ckpt_path
        on_fit_start(self, trainer, pl_module)
        if checkpoint:
            connector._loaded_checkpoint = checkpoint
            connector._ckpt_path = checkpoint_path

    return wrapper
