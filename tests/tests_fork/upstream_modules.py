"""Keeps the real, unpatched release in memory beside the fork, so that a forked process can switch to it at once."""

import functools
import importlib
import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from tools.common import write_tree
from tools.upstream import load_pinned_wheel

ROOT = Path(__file__).parents[2]


def _replace_modules(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    replaced = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "lightning"}
    sys.modules.update(modules)
    return replaced


@functools.cache
def import_upstream() -> dict[str, ModuleType]:
    """Returns the modules of the unpatched release. `sys.modules` keeps those of the fork."""
    wheel = load_pinned_wheel(ROOT, "lightning")
    directory = ROOT / "build" / "released" / wheel.sha256
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            write_tree(wheel.files, Path(temporary_directory, "tree"))
            with suppress(OSError):  # another process was faster
                Path(temporary_directory, "tree").rename(directory)

    importlib.import_module("lightning.pytorch")
    loggers = [logging.getLogger(name) for name in ("lightning", "lightning.fabric", "lightning.pytorch")]
    handlers = [list(logger.handlers) for logger in loggers]
    fork_modules = _replace_modules({})
    sys.path.insert(0, str(directory))
    try:
        assert importlib.import_module("lightning.pytorch").__version__ == wheel.version
    finally:
        sys.path.remove(str(directory))
        upstream = _replace_modules(fork_modules)
        for logger, original_handlers in zip(loggers, handlers):
            logger.handlers = original_handlers
    return upstream


def switch_to_upstream() -> ModuleType:
    """Makes `lightning` the release for the rest of this process, and returns its `lightning.pytorch`."""
    _replace_modules(import_upstream())
    return sys.modules["lightning.pytorch"]
