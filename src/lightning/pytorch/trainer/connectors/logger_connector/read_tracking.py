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
"""A dictionary of metrics that reports which names the program reads."""

from collections.abc import Callable, Iterator, MutableMapping
from functools import wraps
from typing import Any


class _MappingMethods(MutableMapping[str, Any]):
    """Provides ``get``, ``items``, ``pop`` and the like in terms of ``__getitem__`` and the other basic methods.

    Type checkers treat ``dict`` as a subclass of ``MutableMapping``, so they reject that as a direct base before it.

    """


class _ReadTrackingDict(_MappingMethods, dict[str, Any]):
    """Has the entries of ``metrics``, and passes every modification on to it.

    It is a ``dict`` because ``Trainer.callback_metrics`` is one. ``_MappingMethods`` comes first among the bases, so
    that no built-in method of ``dict`` bypasses the methods below.

    Args:
        metrics: The trainer's own dictionary.
        on_read: Called with the name of each value that is read.

    """

    def __init__(self, metrics: dict[str, Any], on_read: Callable[[str], None]) -> None:
        dict.__init__(self, metrics)
        self._metrics = metrics
        self._on_read = on_read

    def __getitem__(self, name: str) -> Any:
        self._on_read(name)
        return dict.__getitem__(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        dict.__setitem__(self, name, value)
        self._metrics[name] = value

    def __delitem__(self, name: str) -> None:
        dict.__delitem__(self, name)
        self._metrics.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return dict.__iter__(self)

    def __len__(self) -> int:
        return dict.__len__(self)

    def __contains__(self, name: object) -> bool:
        return dict.__contains__(self, name)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


def _track_metric_reads(get_metrics: Callable[[Any], dict[str, Any]]) -> Callable[[Any], dict[str, Any]]:
    """Decorates a property of the logger connector, so that ``_BatchLog`` learns which metrics the program reads."""

    @wraps(get_metrics)
    def wrapper(connector: Any) -> dict[str, Any]:
        metrics = get_metrics(connector)
        trainer = connector.trainer
        batch_log = trainer.fit_loop.epoch_loop._results.batch_log
        if batch_log is None or not trainer.training or not batch_log.get_unreduced_keys():
            return metrics
        return _ReadTrackingDict(metrics, batch_log.on_metric_read)

    return wrapper
