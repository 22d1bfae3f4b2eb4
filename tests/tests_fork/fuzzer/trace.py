"""Records a program's events as built-in values, which can be pickled and compared between fork and upstream."""

import dataclasses
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch


def to_builtin(value: Any) -> Any:
    """Returns a copy of `value` in built-in types.

    It omits tensor identity and graph, as hooks get copies of outputs.

    """
    if isinstance(value, torch.Tensor):
        local = value.to_local() if hasattr(value, "to_local") else value
        numbers = local.detach().to_dense().flatten().tolist()
        return {"tensor": f"{value.dtype} {list(value.shape)}", "values": numbers}
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str):
        return value.replace(os.getcwd(), ".")
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if isinstance(value, Mapping):
        return {to_builtin(str(key)): to_builtin(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_builtin(item) for item in value]
    if dataclasses.is_dataclass(value):
        return to_builtin(vars(value))
    return f"<{type(value).__name__}>"


@dataclasses.dataclass
class Trace:
    """One rank's ordered events, and the metadata from which `compare` derives its tolerances."""

    events: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    warnings: set[str] = dataclasses.field(default_factory=set)
    is_finite: bool = True
    discard_reason: str = ""  # the documented difference that this program triggers
    has_uneven_batch_sizes: bool = False
    synced_before_backward: set[str] = dataclasses.field(default_factory=set)
    synced_in_manual_step: set[str] = dataclasses.field(default_factory=set)
    synced_means: set[str] = dataclasses.field(default_factory=set)

    def add(self, label: str, value: Any = None) -> None:
        self.events.append((label, to_builtin(value)))

    def __deepcopy__(self, memo: dict) -> "Trace":
        return self

    @contextmanager
    def catch_warnings(self) -> Iterator[None]:
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.warnings.add(to_builtin(record.getMessage()))
        for name in ("lightning", "lightning.fabric", "lightning.pytorch"):
            logger = logging.getLogger(name)
            logger.handlers = [handler]
            logger.propagate = False
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", ResourceWarning)  # its timing depends on the garbage collector
            yield
        self.warnings.update(to_builtin(f"{warning.category.__name__}: {warning.message}") for warning in caught)
