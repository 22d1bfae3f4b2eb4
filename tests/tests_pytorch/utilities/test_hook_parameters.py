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
import functools
import inspect
from unittest import mock

import pytest

from lightning.pytorch.utilities.hook_parameters import _get_positional_parameters
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature


class Hooks:
    def plain(self, batch, batch_idx=0):
        local = batch
        return local, batch_idx

    def every_kind(self, batch, /, batch_idx, *rest, key, **others): ...

    def captured(self, batch, *rest):
        return lambda: (batch, rest)

    def only_varargs(*args): ...

    def declared(self, *args): ...

    declared.__signature__ = inspect.signature(plain)
    bound_in_part = functools.partialmethod(plain, None)

    @functools.wraps(plain)
    def wrapped(self, *args, **kwargs): ...

    @staticmethod
    def static(batch, batch_idx): ...

    @classmethod
    def of_class(cls, batch): ...

    def __call__(self, batch): ...


@pytest.mark.parametrize("owner", [Hooks, Hooks()])
@pytest.mark.parametrize(
    "name",
    ["plain", "every_kind", "captured", "only_varargs", "declared", "bound_in_part", "wrapped", "static", "of_class"],
)
def test_methods_agree_with_inspect(owner, name):
    hook = getattr(owner, name)
    names, varargs = _get_positional_parameters(hook)
    assert (list(names), varargs) == inspect.getfullargspec(hook)[:2]


@pytest.mark.parametrize("hook", [Hooks(), functools.partial(Hooks().plain, None), mock.Mock(), len])
def test_other_callables_agree_with_inspect(hook):
    assert _get_positional_parameters(hook) == inspect.getfullargspec(hook)[:2]


def test_a_method_is_not_inspected():
    with mock.patch("inspect.getfullargspec") as getfullargspec:
        assert is_param_in_hook_signature(Hooks().plain, "batch_idx")
        assert not is_param_in_hook_signature(Hooks().plain, "local")
    getfullargspec.assert_not_called()
