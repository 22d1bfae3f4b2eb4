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
"""Parses ``invalid_loss_strategy`` from YAML and the environment, and compares it across the ranks."""

import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from enum import Enum
from pkgutil import resolve_name
from typing import Any

import yaml

from lightning.fabric.invalid_loss.policy import _FIELD_RULES, InvalidLossPolicy, InvalidLossStrategy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_info

__all__ = ["InvalidLossStrategy"]  # Pickles look it up in this module.

_SETTING_NAME = "invalid_loss_strategy"
_ENVIRONMENT_VARIABLE = "LT_INVALID_LOSS_STRATEGY"

_Setting = InvalidLossPolicy | str | None


def _resolve_setting(setting: _Setting, validate: Callable[[InvalidLossPolicy], None] | None = None) -> _Setting:
    """Returns the argument of a ``Trainer`` or ``Fabric``, or else the value of the environment variable.

    Args:
        setting: The argument.
        validate: Raises for a policy that the caller does not support.

    Raises:
        MisconfigurationException: If the variable is needed, and its value is invalid.

    """
    text = textwrap.dedent(os.environ.get(_ENVIRONMENT_VARIABLE, "")).strip()
    if setting is not None or not text:
        return setting
    try:
        if (setting := _parse_setting(text)) is None:
            return None
        policy = InvalidLossPolicy(setting) if isinstance(setting, str) else setting
        if validate is not None:
            validate(policy)
    except Exception as error:
        raise MisconfigurationException(
            f"The environment variable `{_ENVIRONMENT_VARIABLE}={text}` cannot be used: {str(error).rstrip('.')}. It"
            " takes a name, such as `never_skip`, or a YAML mapping, such as"
            " `{strategy: never_skip, bad_samples: replace}`."
        ) from error
    rank_zero_info(f"Using `{_ENVIRONMENT_VARIABLE}={text}` from the environment as `invalid_loss_strategy`.")
    return setting


def _parse_setting(text: str) -> _Setting:
    """Returns the name of a strategy or the policy that the YAML ``text`` holds."""
    value = _normalize_setting(yaml.safe_load(text))
    if not isinstance(value, dict):
        return value if value is None or isinstance(value, str) else text
    field_names = [field.name for field in fields(InvalidLossPolicy)]
    if unknown_keys := [key for key in value if key not in field_names]:
        raise ValueError(f"{unknown_keys[0]!r} is not one of the keys {', '.join(field_names)}")
    _check_no_missing_values(text)
    if isinstance(value.get("catch"), list):
        value["catch"] = [resolve_name(str(path)) for path in value["catch"]]
    return InvalidLossPolicy(**value)


def _normalize_setting(value: Any) -> Any:
    """Corrects the types in a name or a mapping that YAML has loaded. An unknown value is left for the policy."""
    if isinstance(value, dict):
        return {key: _normalize_field(key, item) for key, item in value.items()}
    # "none" is left to be rejected, because it may mean "off".
    return None if value == "None" else _normalize_field("strategy", value)


def _normalize_field(name: str, value: Any) -> Any:
    """Returns the ``value`` of the policy's field ``name`` with the type that the field takes."""
    if name == "strategy":
        if isinstance(value, bool):  # YAML reads `off` as `False`.
            return "on" if value else "off"
        return value.value if isinstance(value, Enum) else value  # A program's default has to be saved as YAML.
    if (rule := _FIELD_RULES.get(name)) is None:
        return value
    if (isinstance(value, str) and value.lower() == "none") or (value is False and rule.is_disabled_by_false):
        value = None
    if name == "catch":
        paths = [] if value is None else [value] if isinstance(value, str) else value
        if isinstance(paths, list):
            return [f"builtins.{path}" if isinstance(path, str) and "." not in path else path for path in paths]
    if rule.is_numeric and isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if name == "max_consecutive_skips" and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _check_no_missing_values(text: str, is_whole_config: bool = False) -> None:
    """Inspects the text, because YAML loads a key without a value as ``null``, which would turn the option off.

    Args:
        text: The setting, or a config that holds it at any depth.
        is_whole_config: Whether ``text`` is such a config.

    Raises:
        ValueError: If the setting or one of its keys has no value.

    """
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:  # The caller that loads the text reports this, or knows its format.
        return
    for path in _find_keys_without_value(root):
        if not is_whole_config or _SETTING_NAME in path.split("."):
            raise ValueError(f"`{path}` has no value. Give it one after a colon and a space, or remove the key.")


def _find_keys_without_value(node: Any) -> Iterator[str]:
    """Yields the dotted path of each key below the YAML ``node`` that has no value."""
    for key, item in node.value if isinstance(node, yaml.MappingNode) else ():
        if item.value == "":
            yield str(key.value)
        yield from (f"{key.value}.{path}" for path in _find_keys_without_value(item))


def _check_same_settings(descriptions: Sequence[str]) -> None:
    """Raises ``MisconfigurationException`` unless the ``descriptions`` of all ranks' settings are equal."""
    for rank, description in enumerate(descriptions):
        if description != descriptions[0]:
            raise MisconfigurationException(
                f"The settings for invalid losses differ between ranks: rank 0 has {descriptions[0]}, but rank {rank}"
                f" has {description}. Use the same values on every rank."
            )


def _create_unsupported_error(policy: InvalidLossPolicy, unsupported_reason: str) -> MisconfigurationException:
    """Returns the error for a setup that ``policy`` does not support."""
    return MisconfigurationException(
        f"`invalid_loss_strategy={policy.strategy!r}` does not work with {unsupported_reason}. Train without that"
        " feature, or set `invalid_loss_strategy='off'` to train without protection."
    )
