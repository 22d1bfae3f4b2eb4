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
"""Makes ``LightningCLI`` parse ``invalid_loss_strategy`` in the same way as its environment variable.

jsonargparse has no public way to see one argument's value before its type is checked, or a config's text.

"""

from contextlib import suppress
from functools import partial
from typing import Any, get_args

import yaml

from lightning.fabric.invalid_loss.settings import _SETTING_NAME, _check_no_missing_values, _normalize_setting


class _InvalidLossParserMixin:
    """Must precede jsonargparse's ``ArgumentParser`` among the bases of ``LightningArgumentParser``."""

    def add_class_arguments(self: Any, *args: Any, **kwargs: Any) -> list[str]:
        """Adds arguments from a class and returns their names, as in jsonargparse."""
        added_names = super().add_class_arguments(*args, **kwargs)  # type: ignore[misc]
        for action in self._actions:
            hint = getattr(action, "_typehint", None)
            if action.dest.rpartition(".")[2] == _SETTING_NAME and str in (hint, *get_args(hint)):
                action._check_type_ = partial(_check_setting, action)
        return added_names

    def _load_config_parser_mode(self, content: str, *args: Any, **kwargs: Any) -> Any:
        if _SETTING_NAME in content:
            try:
                _check_no_missing_values(content, is_whole_config=True)
            except ValueError as error:
                raise TypeError(str(error)) from error  # jsonargparse reports this type as a usage error.
        return super()._load_config_parser_mode(content, *args, **kwargs)  # type: ignore[misc]


def _check_setting(action: Any, value: Any, cfg: Any = None, **kwargs: Any) -> Any:
    """Returns ``value``, from a file or the command line, after normalizing it and checking its type.

    ``cfg`` holds the arguments that were parsed before it.

    Raises:
        TypeError: If ``value`` has a key without a value, or does not match the type of ``action``.

    """
    from jsonargparse import Namespace
    from jsonargparse._typehints import NestedArg

    if isinstance(value, NestedArg):  # as in `--trainer.invalid_loss_strategy.spike_sigma=6`
        value = {value.key: _parse_yaml_value(value.val)}
    elif isinstance(value, Namespace):
        value = value.as_dict()
    elif type(value) is str:
        try:
            _check_no_missing_values(value)
        except ValueError as error:
            raise TypeError(f'Parser key "{action.dest}": {error}') from error
        value = _parse_yaml_value(value)
    if isinstance(value, dict) and cfg and isinstance(name := cfg.get(action.dest), str):
        value = {"strategy": name, **value}  # jsonargparse adds options to a mapping, but drops a name for them
    return type(action)._check_type_(action, _normalize_setting(value), cfg=cfg, **kwargs)


def _parse_yaml_value(text: str) -> Any:
    """Returns the YAML value of ``text``, or ``text`` itself if it is blank or not valid YAML."""
    with suppress(yaml.YAMLError):
        return yaml.safe_load(text) if text.strip() else text
    return text
