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
"""Makes the ranks of a ``Trainer`` agree on the checkpoint to resume from, and on whether a save has failed."""

from functools import wraps
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.storage_errors import _Method, _propagate_write_error
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.utilities.checkpoint_lookup import _get_resume_request
from lightning.pytorch.utilities.checkpoint_rotation import _find_active_async_plugin
from lightning.pytorch.utilities.shutdown import _is_rank_local_save


def _propagate_trainer_write_error(save_checkpoint: _Method) -> _Method:
    """Decorates ``Trainer.save_checkpoint``, so that all ranks raise if the write of rank 0 fails."""

    @wraps(save_checkpoint)
    def wrapper(self: "pl.Trainer", *args: Any, **kwargs: Any) -> None:
        if _is_rank_local_save(self):
            save_checkpoint(self, *args, **kwargs)
            return
        with _propagate_write_error(self.strategy):
            save_checkpoint(self, *args, **kwargs)

    return wrapper  # type: ignore[return-value]


def _wait_for_pending_writes(trainer: "pl.Trainer") -> None:
    """Ends the thread of an ``AsyncCheckpointIO``, which the teardown of some strategies leaves running."""
    if (plugin := _find_active_async_plugin(trainer.strategy._checkpoint_io)) is not None:
        plugin.teardown()


def _agree_on_resume_path(trainer: "pl.Trainer", path: _PATH | None) -> _PATH | None:
    """Returns and records the path to resume from. If it is the result of a search, that is rank 0's ``path``.

    The ranks search before they are connected. They can disagree because of cached listings, or because rank 0 was
    still writing when another rank searched.

    """
    request = _get_resume_request(trainer)
    if request.is_search_result:
        request.is_search_result = False
        path = trainer.strategy.broadcast(path)
    request.path = path
    return path
