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
"""The public types around ``LightningModule.invalid_loss_strategy``."""

from dataclasses import dataclass

from lightning.fabric.utilities.enums import LightningEnum


class InvalidLossStrategy(LightningEnum):
    """What happens to an optimizer step for which some batch, on some rank, had no usable loss.

    Attributes:
        SKIP_IF_ANY: Every rank skips the update.
        NEVER_SKIP: The update uses the mean gradient of the valid batches.
        RAISE: Every rank raises :class:`~lightning.pytorch.utilities.exceptions.InvalidLossError`.
        OFF: Losses are not checked.

    """

    SKIP_IF_ANY = "skip_if_any"
    NEVER_SKIP = "never_skip"
    RAISE = "raise"
    OFF = "off"


@dataclass(frozen=True)
class InvalidLossEvent:
    """What was wrong with a batch. It is the same on every rank.

    Attributes:
        reasons: Maps each global rank without a usable loss to ``"none"``, ``"nan"``, ``"inf"``, ``"zero_weight"`` or
            ``"disconnected"``.
        nonfinite_gradient: Whether the gradient of the valid losses held NaN or infinity.

    """

    reasons: dict[int, str]
    nonfinite_gradient: bool = False


@dataclass
class InvalidLossStats:
    """Counts of what went wrong so far. They are the same on every rank.

    Attributes:
        invalid_batches: The batches without a usable loss, summed over ranks.
        skipped_updates: The optimizer steps that were skipped.
        reweighted_updates: The optimizer steps that were applied despite an invalid batch.

    """

    invalid_batches: int = 0
    skipped_updates: int = 0
    reweighted_updates: int = 0
