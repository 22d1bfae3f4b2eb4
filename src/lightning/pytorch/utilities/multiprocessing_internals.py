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
"""The private name under which ``multiprocessing`` keeps the modules that its fork server preloads."""

import multiprocessing.forkserver
from typing import Any


def _add_fork_server_preload(module_name: str) -> None:
    """Makes the next fork server import ``module_name`` too. The public setter would replace the program's list."""
    server: Any = multiprocessing.forkserver._forkserver
    if module_name not in server._preload_modules:
        server._preload_modules = [*server._preload_modules, module_name]
