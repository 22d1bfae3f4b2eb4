# Copyright Lightning AI.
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
import logging
from unittest import mock

import pytest

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.direct_call import _get_untraced_module


class RecordingProfiler(PassThroughProfiler):
    def __init__(self):
        super().__init__()
        self.names = []

    def start(self, action_name):
        self.names.append(action_name)


def _create_trainer(model=None, **options):
    trainer = Trainer(accelerator="cpu", barebones="profiler" not in options, logger=False, **options)
    trainer.strategy.connect(model or BoringModel())
    return trainer


def _call_each_hook_kind(trainer):
    call._call_callback_hooks(trainer, "on_train_start")
    call._call_lightning_module_hook(trainer, "on_train_start")
    call._call_strategy_hook(trainer, "on_train_start")


def test_current_fx_name_is_equal_for_direct_and_profiled_calls(tmp_path):
    def fit(profiler):
        recorded_names = []

        class RecordingCallback(Callback):
            def on_before_backward(self, trainer, pl_module, loss):
                recorded_names.append(("callback", pl_module._current_fx_name))

        class Model(BoringModel):
            on_after_backward = None

            def training_step(self, batch, batch_idx):
                recorded_names.append((batch_idx, self._current_fx_name))
                return super().training_step(batch, batch_idx)

            def optimizer_step(self, *args):
                super().optimizer_step(*args)
                recorded_names.append(("after nested hooks", self._current_fx_name))

        model = Model()
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(
            default_root_dir=tmp_path,
            accelerator="cpu",
            max_steps=1,
            callbacks=RecordingCallback(),
            profiler=profiler,
            **options,
        )
        trainer.fit(model)
        assert (_get_untraced_module(trainer) is model) == (profiler is None)
        return recorded_names

    expected = [(0, "training_step"), ("callback", "on_before_backward"), ("after nested hooks", "optimizer_step")]
    assert fit(None) == fit(RecordingProfiler()) == expected


def test_a_subclass_of_the_default_profiler_sees_every_call():
    trainer = _create_trainer(profiler=RecordingProfiler(), enable_checkpointing=False, enable_progress_bar=False)
    _call_each_hook_kind(trainer)
    assert [name.split("]")[0] for name in trainer.profiler.names] == ["[Callback", "[LightningModule", "[Strategy"]


@pytest.mark.parametrize("method", ["start", "stop", "profile"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_replaced_method_of_the_default_profiler_sees_every_call(method, on_class):
    trainer = _create_trainer(callbacks=Callback())
    with mock.patch.object(PassThroughProfiler if on_class else trainer.profiler, method) as replacement:
        _call_each_hook_kind(trainer)
    assert replacement.call_count == 3
    assert _get_untraced_module(trainer) is trainer.lightning_module


def test_the_debug_log_sees_every_call(caplog):
    trainer = _create_trainer()
    with caplog.at_level(logging.DEBUG, logger=call.log.name), mock.patch.object(call.log, "handle") as handle:
        _call_each_hook_kind(trainer)
    assert handle.call_count == 3


class SetattrModel(BoringModel):
    def __setattr__(self, name, value):
        if name == "_current_fx_name":
            vars(self).setdefault("names", []).append(value)
        super().__setattr__(name, value)


class PropertyModel(BoringModel):
    @property
    def _current_fx_name(self):
        return self.names[-1]

    @_current_fx_name.setter
    def _current_fx_name(self, value):
        vars(self).setdefault("names", []).append(value)


@pytest.mark.parametrize("cls", [SetattrModel, PropertyModel])
def test_a_module_that_intercepts_the_name_sees_every_call(cls):
    model = cls()
    _call_each_hook_kind(_create_trainer(model))
    assert model.names == [None, *["on_train_start", None] * 3]
