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
"""Finds the names of a hook's parameters quickly enough for a call in every batch."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType

import torch

from lightning.fabric.utilities import signatures

# The attributes through which a function can declare a signature that differs from that of its code object.
_SIGNATURE_ATTRIBUTES = frozenset(("__signature__", "__text_signature__", "__partialmethod__", "_partialmethod"))


def _get_positional_parameters(hook: Callable) -> tuple[Sequence[str], str | None]:
    """Returns the ``args`` and ``varargs`` of :func:`inspect.getfullargspec`, also if an annotation is undefined.

    Nothing is cached, so a hook can be replaced at any time, and none is kept alive.

    """
    if torch.compiler.is_dynamo_compiling():  # `torch.compile` cannot trace reads of a code object.
        return signatures.getfullargspec(hook)[:2]
    function = hook.__func__ if type(hook) is MethodType else hook
    if type(function) is not FunctionType or not _SIGNATURE_ATTRIBUTES.isdisjoint(function.__dict__):
        return signatures.getfullargspec(hook)[:2]
    code = function.__code__
    has_varargs = code.co_flags & inspect.CO_VARARGS
    varargs = code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if has_varargs else None
    return code.co_varnames[: code.co_argcount], varargs
