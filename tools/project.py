"""The two `pyproject.toml` files, as the maintainer's commands need them."""

from pathlib import Path
from typing import Any

import tomlkit

from tools.assemble import get_editable_directory, write_editable
from tools.upstream import PROJECTS


def read_toml(file: Path) -> Any:
    return tomlkit.parse(file.read_text("utf-8"))


def get_fork_version(root: Path, name: str = "lightning") -> str:
    return str(read_toml(root / PROJECTS[name])["project"]["version"])


def refresh_editable_installs(root: Path) -> None:
    for name in PROJECTS:
        if get_editable_directory(root, name).exists():
            write_editable(root, name, get_fork_version(root, name))
