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
"""Validates ``LightningModule.invalid_loss_strategy`` before the first batch."""

from typing import Optional

import torch
from torch import nn

import lightning.pytorch as pl
from lightning.pytorch.loops.optimization.invalid_loss import _InvalidLossGuard
from lightning.pytorch.plugins.precision import TransformerEnginePrecision, XLAPrecision
from lightning.pytorch.utilities.enums import InvalidLossStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature


def _create_invalid_loss_guard(trainer: "pl.Trainer") -> Optional[_InvalidLossGuard]:
    """Returns the guard for the module's setting, or ``None`` for ``"off"``. Call it after ``Strategy.setup``.

    Raises:
        MisconfigurationException: If a value is invalid or differs between ranks, or if the run is not supported.

    """
    value = trainer.lightning_module.invalid_loss_strategy
    choices = [member.value for member in InvalidLossStrategy]
    if not isinstance(value, str) or value.lower() not in choices:
        raise MisconfigurationException(f"`invalid_loss_strategy` must be one of {choices}, got {value!r}.")
    loss_strategy = InvalidLossStrategy(value.lower())
    if loss_strategy == InvalidLossStrategy.OFF:
        return None
    limit = trainer.lightning_module.max_consecutive_skips
    if limit is not None and (type(limit) is not int or limit < 0):
        raise MisconfigurationException(f"`max_consecutive_skips` must be an integer >= 0 or `None`, got {limit!r}.")
    setting = f"`invalid_loss_strategy={loss_strategy.value!r}`"
    reason = _get_unsupported_reason(trainer)
    if reason is not None:
        raise MisconfigurationException(f"{setting} does not support {reason}. Set `invalid_loss_strategy='off'`.")
    if trainer.world_size > 1:
        _verify_equal_on_all_ranks(trainer, f"{setting} and `max_consecutive_skips={limit}`")
    return _InvalidLossGuard(trainer, loss_strategy, limit)


def _get_unsupported_reason(trainer: "pl.Trainer") -> Optional[str]:
    model = trainer.lightning_module
    gradient_sync = trainer.strategy._create_gradient_sync()
    if gradient_sync is None or trainer.strategy.handles_gradient_accumulation:
        return f"`{type(trainer.strategy).__name__}`"
    if isinstance(trainer.precision_plugin, (TransformerEnginePrecision, XLAPrecision)):
        return f"`{type(trainer.precision_plugin).__name__}`"
    if not model.automatic_optimization:
        return "manual optimization"
    if is_param_in_hook_signature(model.training_step, "dataloader_iter", explicit=True):
        return "`training_step(dataloader_iter)`"
    if isinstance(trainer.optimizers[0], torch.optim.LBFGS):
        return "the `LBFGS` optimizer"
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) and trainer.world_size > 1:
            return f"`SyncBatchNorm` (module {name!r})"
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
            return f"sparse gradients (module {name!r})"
    for name, buffer in model.named_buffers():
        if nn.parameter.is_lazy(buffer):
            return f"the uninitialized buffer {name!r}"
    return gradient_sync.get_unsupported_reason()


def _verify_equal_on_all_ranks(trainer: "pl.Trainer", settings: str) -> None:
    # A rank with the value "off" makes no additional collective, so compare through the store. On such a rank, the
    # barrier at the start of `Trainer._run_stage` matches the barrier below.
    store = torch.distributed.distributed_c10d._get_default_store()
    keys = [f"{settings}/{rank}" for rank in range(trainer.world_size)]
    store.add(keys[trainer.global_rank], 1)  # unlike `set`, this waits until the store has the key
    trainer.strategy.barrier("invalid_loss_strategy")
    are_equal = store.check(keys)
    if are_equal:
        trainer.strategy.barrier("invalid_loss_strategy")  # all ranks have checked
    store.delete_key(keys[trainer.global_rank])  # or a later `fit` would find it
    if not are_equal:
        raise MisconfigurationException(
            f"Rank {trainer.global_rank} has {settings}, but other ranks differ. Set the same values on all ranks."
        )
