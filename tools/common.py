"""The error type, file trees in memory, and git."""

import subprocess
from pathlib import Path

Tree = dict[str, bytes]
"""File contents by their POSIX path."""


class ForkError(Exception):
    """A failure whose message gives the cause and the remedy."""


def write_tree(tree: Tree, directory: Path) -> None:
    for name, content in tree.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def run_git(repository: Path, *args: str) -> str:
    """Runs git in a repository and returns what it printed."""
    result = subprocess.run(["git", "-C", str(repository), *args], capture_output=True)
    if result.returncode:
        output = (result.stderr or result.stdout).decode(errors="replace").strip()
        raise ForkError(f"`git {' '.join(args)}` failed in {repository}: {output}")
    return result.stdout.decode()
