# Copyright Lightning AI.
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
"""Calls hooks without the bookkeeping that only a profiler or a debug log would use.

A training batch makes more than twenty hook calls, and most of the hooks are empty.

"""

import logging
from collections.abc import Callable
from typing import Any, Optional

import torch
from torch.nn import Module

import lightning.pytorch as pl
from lightning.pytorch.profilers import PassThroughProfiler

_log = logging.getLogger("lightning.pytorch.trainer.call")

# A direct call bypasses these methods. A tool or a test that replaces one must still see every call.
_BYPASSED_METHODS = (
    Module.__setattr__,
    PassThroughProfiler.start,
    PassThroughProfiler.stop,
    PassThroughProfiler.profile,
)


def _get_untraced_module(
    trainer: "pl.Trainer", pl_module: Optional["pl.LightningModule"] = None
) -> Optional["pl.LightningModule"]:
    """Returns the module, or ``None`` if a profiler, the debug log or a ``__setattr__`` must observe hook calls."""
    if torch.compiler.is_dynamo_compiling() or _log.isEnabledFor(logging.DEBUG):
        return None
    module = pl_module or trainer.lightning_module
    profiler = trainer.profiler
    profiler_class = type(profiler)
    is_unobserved = (
        profiler_class is PassThroughProfiler
        and (type(module).__setattr__, profiler_class.start, profiler_class.stop, profiler_class.profile)
        == _BYPASSED_METHODS
        and profiler.__dict__.keys().isdisjoint(("start", "stop", "profile"))
        and "_current_fx_name" in module.__dict__
    )
    return module if is_unobserved else None


def _call_directly(module: "pl.LightningModule", hook_name: str, hook: Callable, args: tuple, kwargs: dict) -> Any:
    """Returns the result of ``hook``, during which ``module._current_fx_name`` is ``hook_name``."""
    # Bypass `Module.__setattr__`, which would first check whether the string is a parameter, submodule or buffer.
    previous_name = module._current_fx_name
    module.__dict__["_current_fx_name"] = hook_name
    output = hook(*args, **kwargs)
    module.__dict__["_current_fx_name"] = previous_name
    return output


def _call_callbacks_directly(
    trainer: "pl.Trainer", module: "pl.LightningModule", hook_name: str, args: tuple, kwargs: dict
) -> None:
    """Calls ``hook_name`` on each callback, while ``module._current_fx_name`` is ``hook_name``."""
    previous_name = module._current_fx_name
    module.__dict__["_current_fx_name"] = hook_name
    for callback in trainer.callbacks:
        if callable(hook := getattr(callback, hook_name)):
            hook(trainer, trainer.lightning_module, *args, **kwargs)
    module.__dict__["_current_fx_name"] = previous_name
