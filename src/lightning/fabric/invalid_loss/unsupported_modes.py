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
"""Detects an unsupported mode of the strategy's wrapper that a program switches on after the guard was created."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import override

from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.hooks import _GuardHook
from lightning.fabric.invalid_loss.settings import _create_unsupported_error
from lightning.fabric.invalid_loss.status import _BatchResult, _RankMessages, _select_messages

_UNSUPPORTED_MODE_KEY = "unsupported_mode"


class _UnsupportedModeCheck(_GuardHook):
    """Reports the mode in the status all-reduce, so all ranks react in the same batch, even if only one enabled it.

    With a strategy set, every rank raises ``InvalidLossError`` before the optimizer step.

    Attributes:
        unsupported_reason: The mode that a rank has reported while no strategy is set, or ``None``.

    """

    unsupported_reason: str | None = None

    @override
    def get_messages(self) -> Mapping[str, Any]:
        if self.unsupported_reason is None:
            for gate in self.context.get_gates():
                if mode := gate._get_unsupported_mode():
                    return {_UNSUPPORTED_MODE_KEY: mode}
        return {}

    @override
    def get_backward_messages(self) -> Mapping[str, Any]:
        return self.get_messages()

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        if result.messages:
            self.on_backward_messages(result.messages)

    @override
    def on_backward_messages(self, messages: _RankMessages) -> None:
        if not messages:
            return
        mode = next(iter(_select_messages(messages, _UNSUPPORTED_MODE_KEY).values()), None)
        if mode is None:
            return
        if self.context.strict:
            raise InvalidLossError(str(_create_unsupported_error(self.context.policy, mode)))
        self.unsupported_reason = mode
