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
"""The object that replaces a module's ``Trainer`` during a replay."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import lightning.pytorch as pl
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.core.optimizer import LightningOptimizer, _configure_optimizers
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerState, TrainerStatus
from lightning.pytorch.utilities.module_isolation import _call_closure_only, _do_nothing


class _TrainerStub:
    """Exposes the counters and the rank of a record. It logs nothing, steps no optimizer and makes no collective.

    It is also its own ``strategy``. An attribute that the record lacks, such as ``datamodule``, is read from the
    module's real trainer, or else from one with default settings.

    """

    training = True
    validating = False
    testing = False
    predicting = False
    evaluating = False
    sanity_checking = False
    progress_bar_callback = None
    barrier = staticmethod(_do_nothing)

    def __init__(self, record: dict[str, Any], module: "pl.LightningModule", device: torch.device) -> None:
        self._fallback_trainer = module._trainer
        vars(self).update(record.get("trainer", {}))
        self.lightning_module = module
        self.model = module
        self.strategy = self
        self.root_device = device
        self.precision = record["precision"]
        self.current_epoch = record["epoch"]
        self.global_step = record["global_step"]
        self.global_rank = record.get("global_rank", record["rank"])  # before format 4, `rank` was the global one
        self.world_size = record["world_size"]
        self.is_global_zero = self.global_rank == 0
        self.state = TrainerState(TrainerStatus.RUNNING, TrainerFn.FITTING, RunningStage.TRAINING)
        self.logger = DummyLogger()
        self.loggers = [self.logger]

    def __getattr__(self, name: str) -> Any:
        if self._fallback_trainer is None:
            self._fallback_trainer = pl.Trainer(
                accelerator="cpu", devices=1, barebones=True, plugins=LightningEnvironment()
            )
        return getattr(self._fallback_trainer, name)

    @cached_property
    def _optimizers_and_schedulers(self) -> tuple[list, list]:
        """The result of ``configure_optimizers``, with copies of the optimizers that update no parameter."""
        configuration: Any = self.lightning_module.configure_optimizers()
        optimizers, schedulers, _ = _configure_optimizers(configuration)
        optimizers = [copy(optimizer) for optimizer in optimizers]
        for optimizer in optimizers:
            optimizer.step = _call_closure_only
        return optimizers, [entry["scheduler"] if isinstance(entry, dict) else entry for entry in schedulers]

    @property
    def optimizers(self) -> list:
        return self._optimizers_and_schedulers[0]

    @property
    def lr_scheduler_configs(self) -> list:
        return [SimpleNamespace(scheduler=scheduler) for scheduler in self._optimizers_and_schedulers[1]]

    @property
    def _lightning_optimizers(self) -> list[LightningOptimizer]:
        strategy: Any = self
        return [LightningOptimizer._to_lightning_optimizer(optimizer, strategy) for optimizer in self.optimizers]

    def optimizer_step(self, optimizer: Any, closure: Callable, **_: Any) -> Any:
        """Returns the result of ``closure``, without stepping ``optimizer``."""
        return closure()

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Returns the result that the collective would have if every rank contributed ``tensor``."""
        if self.world_size == 1:
            return tensor
        return torch.stack([tensor if sync_grads else tensor.detach()] * self.world_size)

    def reduce(self, value: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Returns the result that the collective would have if every rank contributed ``value``."""
        return value * self.world_size if "sum" in str(reduce_op).lower() else value

    def broadcast(self, value: Any, src: int = 0) -> Any:
        """Returns ``value``."""
        return value
