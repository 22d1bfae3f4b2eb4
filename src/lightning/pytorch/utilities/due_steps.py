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
"""Schedules actions every n steps, in a run whose ``global_step`` may jump over the multiples of n."""

import lightning.pytorch as pl


def _get_batch_steps(trainer: "pl.Trainer") -> range:
    """Returns the values of ``global_step`` that a step interval has to check after the current batch.

    That is only the current value, until one of several optimizers has skipped a step. From then on, it is every value
    that ``global_step`` has reached in the batch.

    """
    last_step = trainer.global_step
    first_step = getattr(trainer._training_guard, "first_step_after_skips", None)
    if not isinstance(first_step, int):
        first_step = last_step
    return range(min(first_step, last_step), last_step + 1)


def _is_interval_due(trainer: "pl.Trainer", every_n_steps: int) -> bool:
    """Returns whether the current batch has reached a multiple of ``every_n_steps``."""
    return any(step % every_n_steps == 0 for step in _get_batch_steps(trainer))
