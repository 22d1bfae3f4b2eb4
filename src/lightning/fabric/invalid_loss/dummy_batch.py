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
"""Provides a dummy batch for a rank that has none, but must run a sharded model together with the other ranks."""

import copy
import io
from collections import UserDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning.fabric.invalid_loss.rank_group import RankGroup


def _shallow_copy(batch: Any) -> Any:
    """Returns a copy of the containers in ``batch``, which a step may modify. Tensors are detached, and share data."""
    if isinstance(batch, Tensor):
        return batch if batch.grad_fn is None else batch.detach().requires_grad_()
    if type(batch) in (list, tuple):
        return type(batch)(map(_shallow_copy, batch))
    with suppress(Exception):  # An object that cannot be copied is shared.
        if isinstance(batch, tuple) and hasattr(batch, "_make"):  # a named tuple
            return batch._make(map(_shallow_copy, batch))
        if isinstance(batch, Mapping) and type(batch).__module__ == "builtins":  # includes the immutable mappings
            return type(batch)({key: _shallow_copy(value) for key, value in batch.items()})  # type: ignore[call-arg]
        duplicate = copy.copy(batch)
        if isinstance(batch, (dict, UserDict)):
            duplicate.update({key: _shallow_copy(value) for key, value in batch.items()})
        return duplicate
    return batch


def _broadcast_first_batch(ranks: RankGroup, batch: Any) -> Any | None:
    """Returns the ``batch`` of the first rank that has a picklable one, or ``None``. Every rank must call this."""
    content = None
    if batch is not None:
        with suppress(Exception):  # Another rank's batch may be picklable.
            buffer = io.BytesIO()
            torch.save(batch, buffer)
            content = buffer.getvalue()
    has_content, devices = zip(*ranks.all_gather_object((content is not None, str(ranks.device))))
    if not any(has_content):
        return None
    source_rank = has_content.index(True)
    content = ranks.all_gather_object(content if ranks.rank == source_rank else None)[source_rank]
    return torch.load(io.BytesIO(content), map_location={devices[source_rank]: str(ranks.device)}, weights_only=False)
