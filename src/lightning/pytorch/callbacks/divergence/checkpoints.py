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
"""Writes and preserves checkpoints with healthy weights. No function here overwrites a file."""

import os

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.callbacks.divergence.adapters import _StrategyAdapter
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


def _find_unused_path(directory: _PATH, filename: str) -> str:
    """Returns the path of ``filename`` in ``directory``, with a suffix ``-v1``, ``-v2``, ... if it exists."""
    stem, extension = os.path.splitext(filename)
    path = os.path.join(directory, filename)
    version = 0
    while get_filesystem(path).exists(path):
        version += 1
        path = os.path.join(directory, f"{stem}-v{version}{extension}")
    return path


def _save_healthy_checkpoint(adapter: _StrategyAdapter, step: int) -> str:
    """Saves the current state as ``healthy-step={step}.ckpt`` in the checkpoint directory. Every rank must call this.

    Returns:
        A sentence with the path, or with the error of a failed save. Raising that error would hide the divergence.

    """
    trainer = adapter.trainer
    directory = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    path: str | None = None
    error_message: str | None = None
    if trainer.is_global_zero:
        try:
            path = _find_unused_path(directory, f"healthy-step={step}.ckpt")
        except Exception as error:
            error_message = f"{type(error).__name__}: {error}"
    path = adapter.gather_first_nonempty(path)
    if path is not None:
        try:
            trainer.save_checkpoint(path)
        except Exception as error:
            error_message = f"{type(error).__name__}: {error}"
            trainer.strategy.barrier()  # The ranks that write nothing wait in the barrier at the end of the save.
    error_message = adapter.gather_first_nonempty(error_message)
    if error_message is not None:
        return f"The snapshot of step {step} could not be saved in {directory} ({error_message})."
    return f"The snapshot of step {step} is saved as {path} for you to resume from."


def _back_up_checkpoint(path: _PATH) -> None:
    """Renames an existing checkpoint at ``path`` to ``earlier-<filename>``, and warns. Only rank 0 may call this."""
    filesystem = get_filesystem(path)
    if not filesystem.exists(str(path)):
        return
    directory, filename = os.path.split(path)
    backup_path = _find_unused_path(directory, f"earlier-{filename}")
    filesystem.mv(str(path), backup_path, recursive=True)
    rank_zero_warn(
        f"The run may have diverged, and `DivergenceRollback` cannot check the weights before they are saved as {path}."
        f" The previous checkpoint at that path was renamed to {backup_path} so that you can still resume from it."
    )
