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
"""Detects methods that user code has overridden."""

from typing import Any

_LIGHTNING_PACKAGES = ("lightning.fabric.", "lightning.pytorch.")


def _is_user_override(owner: Any, *method_names: str) -> bool:
    """Returns whether a subclass or an attribute from outside Lightning defines any of these methods of ``owner``."""
    for name in method_names:
        if hasattr(owner, name):
            module_name = getattr(getattr(owner, name), "__module__", None) or ""
            if not module_name.startswith(_LIGHTNING_PACKAGES):
                return True
    return False
