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
"""The settings for invalid losses."""

import math
import signal
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from lightning.fabric.utilities.enums import LightningEnum
from lightning.fabric.utilities.exceptions import MisconfigurationException

_AUTOMATIC_ONLY_OPTIONS = ("catch", "uneven_inputs", "spike_sigma")
_TRAINER_ONLY_OPTIONS = ("catch", "uneven_inputs", "evaluation")


class InvalidLossStrategy(LightningEnum):
    """What happens to an optimizer step whose accumulation window has a microbatch without a usable loss.

    Attributes:
        SKIP_IF_ANY: Every rank skips the optimizer step.
        NEVER_SKIP: The optimizer step uses the mean gradient of the valid microbatches, if there are any.
        RAISE: Every rank raises :class:`~lightning.fabric.utilities.InvalidLossError`.
        OFF: Losses are not checked.

    """

    SKIP_IF_ANY = "skip_if_any"
    NEVER_SKIP = "never_skip"
    RAISE = "raise"
    OFF = "off"


@dataclass(frozen=True)
class InvalidLossPolicy:
    """An invalid-loss strategy with its options. Every ``invalid_loss_strategy`` setting takes one.

    Args:
        strategy: An :class:`InvalidLossStrategy`, or its name.
        max_consecutive_skips: The number of consecutive optimizer steps that may be skipped before every rank raises
            :class:`InvalidLossError`. ``None`` means no limit.
        catch: The exception types that make a microbatch invalid instead of ending the run. Requires the ``Trainer``
            with automatic optimization.
        uneven_inputs: With ``"pad"``, a rank that runs out of batches waits for the others to finish the epoch.
            Requires the ``Trainer`` with automatic optimization.
        evaluation: Whether validation and test leave out invalid microbatches and non-finite logged values. Requires
            the ``Trainer``.
        spike_sigma: A loss or a gradient norm is rejected if it exceeds the mean of the recent ones by more than this
            many standard deviations. Not supported in manual optimization.
        max_invalid_fraction: The fraction of a rank's last 100 microbatches that may be invalid before every rank
            raises :class:`InvalidLossError`. ``None`` means no limit.
        bad_samples: What happens to a sample for which a map-style dataset raises. ``"drop"`` leaves it out of its
            batch, and ``"replace"`` substitutes another sample. The ``Trainer``'s validation and test always drop it.
            Fabric and manual optimization support only ``"replace"``.
        outage_seconds: The number of seconds for which ``bad_samples`` retries during a storage outage.
        read_timeout: The seconds after which ``bad_samples`` interrupts a call of the dataset, and treats it as failed.
            ``None`` means no limit. An interrupted client library may be left in any state.

    Raises:
        MisconfigurationException: If a field has a bad value, ``"off"`` is combined with an option, or ``read_timeout``
            is set without ``bad_samples`` or on Windows.

    Example::

        policy = InvalidLossPolicy("never_skip", max_consecutive_skips=20)

    """

    strategy: str = "skip_if_any"
    _: KW_ONLY
    max_consecutive_skips: int | None = 100
    catch: tuple[type[Exception], ...] = ()
    uneven_inputs: Literal["pad"] | None = None
    evaluation: bool = False
    spike_sigma: float | None = None
    max_invalid_fraction: float | None = None
    bad_samples: Literal["drop", "replace"] | None = None
    outage_seconds: float = 300
    read_timeout: float | None = None  # An older pickle lacks the attribute, and gets this default from the class.

    def __post_init__(self) -> None:
        choices = [choice.value for choice in InvalidLossStrategy]
        if not (isinstance(self.strategy, str) and self.strategy.lower() in choices):
            raise MisconfigurationException(
                f"`invalid_loss_strategy` is {self.strategy!r}. Choose one of {', '.join(map(repr, choices))}."
            )
        for name, rule in _FIELD_RULES.items():
            if not rule.is_valid(getattr(self, name)):
                raise MisconfigurationException(f"`{name}` is {getattr(self, name)!r}. Use {rule.remedy}.")
        object.__setattr__(self, "strategy", self.strategy.lower())
        object.__setattr__(self, "catch", tuple(self.catch))
        if self.strategy == "off" and (options := self._get_active_options()):
            raise MisconfigurationException(f"`{options[0]}` does nothing under 'off'. Choose another strategy.")
        if self.read_timeout is not None:
            self._check_read_timeout()

    def _check_read_timeout(self) -> None:
        if self.bad_samples is None:
            raise MisconfigurationException(
                f"`read_timeout={self.read_timeout}` needs `bad_samples`, which handles the sample whose read has timed"
                " out. Set `bad_samples` to 'drop' or 'replace', or set `read_timeout=None`."
            )
        if not hasattr(signal, "SIGURG"):
            raise MisconfigurationException(
                f"`read_timeout={self.read_timeout}` interrupts a read with `SIGURG`, which this platform lacks. Set"
                " `read_timeout=None`, and a timeout in the library that does the reading."
            )

    def _format(self) -> str:
        """Returns the strategy, the limit and the active options as text."""
        names = ["max_consecutive_skips", *self._get_active_options()]
        options = ", ".join(f"`{name}` {getattr(self, name)!r}" for name in names)
        return f"`invalid_loss_strategy` {self.strategy!r}, {options}"

    def _get_active_options(self) -> list[str]:
        """Returns the names of the fields after ``max_consecutive_skips`` that differ from their defaults."""
        return [field.name for field in fields(self)[2:] if getattr(self, field.name) != field.default]

    def _find_active_option(self, names: tuple[str, ...]) -> str | None:
        """Returns the first active option among ``names``, if there is one."""
        return next((name for name in self._get_active_options() if name in names), None)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_positive_or_none(value: Any) -> bool:
    return value is None or (_is_number(value) and 0 < value < math.inf)


def _is_exception_tuple(value: Any) -> bool:
    if not isinstance(value, (tuple, list)):
        return False
    return all(isinstance(item, type) and issubclass(item, Exception) for item in value)


class _FieldRule(NamedTuple):
    """How one field of :class:`InvalidLossPolicy` is validated, and read from YAML or the environment.

    Attributes:
        is_valid: Tests a value.
        remedy: Describes the values that pass, for the error message.
        is_numeric: Whether a string is converted to a number, because YAML reads ``1e3`` as a string.
        is_disabled_by_false: Whether YAML's ``false`` and ``off`` turn the option off.

    """

    is_valid: Callable[[Any], bool]
    remedy: str
    is_numeric: bool = False
    is_disabled_by_false: bool = False


# Every field but `strategy` needs an entry.
_FIELD_RULES = {
    "max_consecutive_skips": _FieldRule(
        lambda value: value is None or (_is_number(value) and value >= 0 and isinstance(value, Integral)),
        "an integer from 0, or `None` for no limit",
        is_numeric=True,
    ),
    "catch": _FieldRule(
        _is_exception_tuple, "a tuple of `Exception` subclasses, such as `(OSError,)`", is_disabled_by_false=True
    ),
    "uneven_inputs": _FieldRule(lambda value: value in (None, "pad"), "'pad' or `None`", is_disabled_by_false=True),
    "evaluation": _FieldRule(lambda value: isinstance(value, bool), "`True` or `False`"),
    "spike_sigma": _FieldRule(
        _is_positive_or_none, "a positive number, or `None`", is_numeric=True, is_disabled_by_false=True
    ),
    "max_invalid_fraction": _FieldRule(
        lambda value: value is None or (_is_number(value) and 0 <= value <= 1),
        "a number from 0 to 1, or `None`",
        is_numeric=True,
        is_disabled_by_false=True,
    ),
    "bad_samples": _FieldRule(
        lambda value: value in (None, "drop", "replace"), "'drop', 'replace' or `None`", is_disabled_by_false=True
    ),
    "outage_seconds": _FieldRule(
        lambda value: _is_number(value) and value >= 0, "a number of at least 0", is_numeric=True
    ),
    "read_timeout": _FieldRule(
        _is_positive_or_none, "a positive number of seconds, or `None`", is_numeric=True, is_disabled_by_false=True
    ),
}


def _convert_to_policy(value: InvalidLossPolicy | str, max_consecutive_skips: Any = 100) -> InvalidLossPolicy:
    """Returns ``value`` if it is a policy, and else one with that strategy and ``max_consecutive_skips``."""
    if isinstance(value, InvalidLossPolicy):
        return value
    return InvalidLossPolicy(value, max_consecutive_skips=max_consecutive_skips)
