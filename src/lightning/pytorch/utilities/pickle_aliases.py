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
"""Keeps pickles of earlier releases loadable after the private names in them have moved."""

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Maps each removed module to its pickled names, and each of those to its current location as "module:name".
_MOVED_NAMES = {
    # A `torchmetrics.Metric` refers to these once its states have been padded.
    "lightning.pytorch.loops.invalid_loss.metrics.alignment": {
        "_gather_without_fillers": "lightning.pytorch.loops.invalid_loss.metric_alignment:_gather_without_padding",
        "_sync_without_fillers": "lightning.pytorch.loops.invalid_loss.metric_alignment:_sync_without_padding",
    },
    # `InvalidBatchRecorder` held instances of these. It held `_Place` only during a `fit`.
    "lightning.pytorch.callbacks.invalid_batches.lost": {"_LostList": f"{__name__}:_DiscardedState"},
    "lightning.pytorch.utilities.sample_feed": {"_Place": f"{__name__}:_DiscardedState"},
}


class _DiscardedState:
    """Is unpickled instead of a removed class, whose instances the ``__setstate__`` of their owner discards."""

    def __new__(cls, *_: Any) -> "_DiscardedState":
        return super().__new__(cls)


def _register_pickle_aliases() -> None:
    """Adds a stub for each module in ``_MOVED_NAMES`` to ``sys.modules``, where ``pickle`` looks it up."""
    for module_name in _MOVED_NAMES:
        stub = ModuleType(module_name)
        vars(stub)["__getattr__"] = partial(_resolve_moved_name, module_name)
        sys.modules[module_name] = stub


def _resolve_moved_name(module_name: str, name: str) -> Any:
    """Imports and returns the object that was ``name`` in ``module_name``.

    Raises:
        AttributeError: If no pickle can contain ``name``.

    """
    if name not in _MOVED_NAMES[module_name]:
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    return resolve_name(_MOVED_NAMES[module_name][name])
