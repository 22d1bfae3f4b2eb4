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
"""Counts the collectives that Python code starts, and the values that it reads from tensors."""

from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch

_ALL_REDUCE_FUNCTIONS = ("all_reduce", "all_to_all_single")  # on gloo, the parts of a small sum are exchanged
_COLLECTIVES = (
    *_ALL_REDUCE_FUNCTIONS,
    "all_gather",
    "all_gather_object",
    "barrier",
    "broadcast",
    "broadcast_object_list",
)
_HOST_READ_METHODS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__")


class SyncCounter(ExitStack):
    """Counts calls, and forwards them to the real functions. It misses DDP's collectives, which start in C++."""

    def __enter__(self):
        self.collectives = Counter()
        self.sizes = Counter()
        self.host_reads = 0
        for owner, names in ((torch.distributed, _COLLECTIVES), (torch.Tensor, _HOST_READ_METHODS)):
            for name in names:
                self.enter_context(mock.patch.object(owner, name, self._wrap_with_counter(name, getattr(owner, name))))
        return super().__enter__()

    def _wrap_with_counter(self, name, function):
        is_exchange = name == "all_to_all_single"
        name = "all_reduce" if name in _ALL_REDUCE_FUNCTIONS else name

        def wrapper(*args, **kwargs):
            if name in _HOST_READ_METHODS:
                self.host_reads += 1
            else:
                payloads = [args[0][0]] if is_exchange else args
                self.collectives[name] += 1
                self.sizes[name] += sum(arg.nbytes for arg in payloads if isinstance(arg, torch.Tensor))
            return function(*args, **kwargs)

        return wrapper
