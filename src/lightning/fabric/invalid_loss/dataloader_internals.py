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
"""The private names of torch's and torchdata's ``DataLoader`` iterators that are needed to inspect their workers."""

import traceback
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter


def _get_active_workers(iterator: Any) -> list[BaseProcess]:
    """Returns the worker processes of ``iterator`` by worker ID, or an empty list if it has shut them down."""
    return [] if getattr(iterator, "_shutdown", True) else list(iterator._workers)


def _find_iterator_in_traceback(error: BaseException) -> Any | None:
    """Returns the ``DataLoader`` iterator whose constructor has raised ``error``, or ``None``."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        instance = frame.f_locals.get("self")
        if isinstance(instance, _BaseDataLoaderIter) and hasattr(instance, "_workers"):
            return instance
    return None
