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
import pytest

from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.hooks import _GuardHook, _HookRegistry
from tests_fabric.helpers.fault_schedules import FaultSchedule
from tests_fabric.helpers.minimal_loop import MinimalLoop


class ResultRecorder(_GuardHook):
    def __init__(self):
        self.events = []

    def on_loss_result(self, result):
        self.events.append(("loss", result.reason))

    def on_batch_result(self, result):
        self.events.append(("batch", result.reason))

    def on_optimizer_step_result(self, result):
        self.events.append(("step", result.is_skipped))


def test_registry_lists_hook_only_for_overridden_methods():
    hook = ResultRecorder()
    registry = _HookRegistry()
    registry.register(hook)
    method_names = {name for name, hooks in registry.items() if hooks == [hook]}
    assert method_names == {"on_loss_result", "on_batch_result", "on_optimizer_step_result"}


def test_hooks_receive_results_in_order():
    loop = MinimalLoop(FaultSchedule("skip_if_any", {(0, 1): "none"}, world_size=1, batch_count=2))
    recorder = ResultRecorder()
    loop.guard.hooks.register(recorder)
    loop.run()
    assert recorder.events[:3] == [("loss", None), ("batch", None), ("step", False)]
    assert recorder.events[3:] == [("loss", "none"), ("batch", "none"), ("step", True)]


def test_hook_error_skips_step_and_later_hooks_still_run():
    class FailingHook(_GuardHook):
        def on_batch_result(self, result):
            raise InvalidLossError("the hook has failed")

    loop = MinimalLoop(FaultSchedule("skip_if_any", world_size=1, batch_count=2))
    recorder = ResultRecorder()
    loop.guard.hooks.register(FailingHook(None), recorder)
    with pytest.raises(InvalidLossError, match="Invalid loss in batch 0: the hook has failed"):
        loop.run()
    assert recorder.events == [("loss", None), ("batch", None), ("step", True)]
