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
"""Imported only by a fork server, which it moves out of the rank's process group.

A ``DataLoader`` worker exits when its fork server does. The server itself exits after its last client.

"""

import os
from contextlib import suppress

from lightning.pytorch.utilities.worker_groups import _leave_process_group

_SERVER_PID = os.getpid()
_RANK_PROCESS_GROUP = os.getpgrp()


def _rejoin_rank_process_group() -> None:
    """Returns a child of the server to the rank's group, because the program's other processes start here too."""
    if os.getppid() == _SERVER_PID:
        with suppress(PermissionError):  # the group has no members left
            os.setpgid(0, _RANK_PROCESS_GROUP)


if _leave_process_group():
    os.register_at_fork(after_in_child=_rejoin_rank_process_group)
