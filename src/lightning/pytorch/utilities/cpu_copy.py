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
"""Copies the tensors of a collection to the CPU."""

from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


def _copy_to_cpu(collection: Any) -> Any:
    """Returns ``collection`` with a detached CPU copy in place of each tensor, also of one that is on the CPU."""
    copied = apply_to_collection(collection, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
    if hasattr(collection, "_metadata"):  # a module's `state_dict` has the version of each layer there
        copied._metadata = collection._metadata
    return copied
