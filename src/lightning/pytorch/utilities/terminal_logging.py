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
"""Keeps Lightning's log messages visible in a terminal that also shows a progress bar.

A ``logging.StreamHandler`` writes at the cursor, which is at the end of the bar. The message then continues the bar's
line, and if a ``RichProgressBar`` is several lines high, its next refresh erases as many lines of the message.

"""

import logging
import os
import shutil
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks.progress import RichProgressBar, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

_PACKAGE_NAMES = ("lightning.pytorch", "lightning.fabric")
# These estimate the height of a `RichProgressBar` that another process draws.
_STANDARD_METRIC_NAMES = ("v_num", "skipped", "reweighted")
_WIDTH_WITHOUT_METRICS = 70
_MIN_METRICS_WIDTH = 15


@contextmanager
def _log_above_progress_bar(trainer: "pl.Trainer") -> Iterator[None]:
    """Routes Lightning's log records around the progress bar of ``trainer``, for handlers that write to a terminal."""
    with ExitStack() as stack:
        if isinstance(trainer.progress_bar_callback, (RichProgressBar, TQDMProgressBar)):
            for handler in _find_terminal_handlers():
                record_filter = partial(_filter_record, trainer, os.getpid(), handler)
                handler.addFilter(record_filter)
                stack.callback(handler.removeFilter, record_filter)
        yield


def _find_terminal_handlers() -> set[logging.StreamHandler]:
    """Returns the handlers that receive Lightning's records and write to a terminal, including the root logger's."""
    handlers: set[logging.StreamHandler] = set()
    for name in _PACKAGE_NAMES:
        logger: logging.Logger | None = logging.getLogger(name)
        while logger is not None:
            handlers.update(handler for handler in logger.handlers if isinstance(handler, logging.StreamHandler))
            logger = logger.parent if logger.propagate else None
    return {handler for handler in handlers if _is_terminal(handler.stream)}


def _is_terminal(stream: Any) -> bool:
    try:
        return stream.isatty() is True
    except (AttributeError, ValueError):  # the stream has no such method, or is closed
        return False


def _filter_record(
    trainer: "pl.Trainer", trainer_pid: int, handler: logging.StreamHandler, record: logging.LogRecord
) -> bool:
    """Writes a record of Lightning's around the progress bar. Returns whether ``handler`` still has to emit it."""
    if not record.name.startswith(_PACKAGE_NAMES):
        return True
    bar = trainer.progress_bar_callback
    draws_bar = trainer.is_global_zero and os.getpid() == trainer_pid  # a forked loader worker inherits this filter
    try:
        message = handler.format(record)
        if not draws_bar:
            # The process that draws the bar cannot know of this message, so leave it blank lines to erase.
            padding = _estimate_rich_bar_height(trainer, bar) - 1 if isinstance(bar, RichProgressBar) else 0
            handler.stream.write(f"\n{message}\n" + "\n" * padding)
            handler.flush()
        elif not isinstance(bar, RichProgressBar):
            Tqdm.write(message, file=handler.stream)
        elif bar.progress is not None and bar.progress.console.is_terminal:
            # `print` would break long lines, and with them the paths that a user copies.
            bar.progress.console.out(message, highlight=False)
        else:
            return True
    except Exception:
        handler.handleError(record)
    return False


def _estimate_rich_bar_height(trainer: "pl.Trainer", bar: RichProgressBar) -> int:
    """Returns a generous estimate of the lines that ``bar`` takes, with its wrapped metrics and a validation row."""
    # The public `progress_bar_metrics` could make a collective.
    names = [*_STANDARD_METRIC_NAMES, *trainer._logger_connector._progress_bar_metrics]
    text = bar.theme.metrics_text_delimiter.join(f"{name}: -00.000" for name in names)
    width = max(_MIN_METRICS_WIDTH, shutil.get_terminal_size().columns - _WIDTH_WITHOUT_METRICS)
    return sum(len(textwrap.wrap(line, width)) for line in text.splitlines()) + 1
