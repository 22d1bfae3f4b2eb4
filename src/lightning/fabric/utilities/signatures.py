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
"""The part of :mod:`inspect` that Lightning uses on user code, made safe for undefined names in annotations.

Since Python 3.14, an annotation may use a name that is imported only under ``TYPE_CHECKING``, and :mod:`inspect` raises
``NameError`` for it. The functions keep their standard names, so that a module can import this one as ``inspect``.

"""

import inspect
import sys
from collections.abc import Callable
from inspect import Parameter, _ParameterKind, currentframe, getargvalues
from types import FunctionType
from typing import Any

__all__ = ["Parameter", "_ParameterKind", "currentframe", "getargvalues", "getfullargspec", "signature"]

_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _SIGNATURE_OPTIONS["annotation_format"] = Format.FORWARDREF


def signature(function: Callable) -> inspect.Signature:
    """Returns :func:`inspect.signature`, with a ``ForwardRef`` for each annotation that cannot be evaluated."""
    return inspect.signature(function, **_SIGNATURE_OPTIONS)


def getfullargspec(function: Callable) -> inspect.FullArgSpec:
    """Returns :func:`inspect.getfullargspec`. Its ``annotations`` may be empty, or hold a ``ForwardRef``."""
    if sys.version_info >= (3, 15):
        return inspect.getfullargspec(function, **_SIGNATURE_OPTIONS)
    if sys.version_info >= (3, 14) and isinstance(function, FunctionType):  # 3.14 has no `annotation_format` here
        return inspect.getfullargspec(_copy_without_annotations(function))
    return inspect.getfullargspec(function)


def _copy_without_annotations(function: FunctionType) -> FunctionType:
    duplicate = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    vars(duplicate).update(vars(function))
    return duplicate
