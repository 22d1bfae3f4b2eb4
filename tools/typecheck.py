"""Runs mypy on our own source, which has to lie in an assembled tree to find its imports."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.assemble import assemble_distribution, read_source_modules
from tools.common import write_tree
from tools.project import get_fork_version
from tools.pull_requests import read_pull_requests
from tools.series import apply_to_pinned_wheel


def check_types(root: Path) -> int:
    """Checks the fork, and then each pull request that has modules of its own. Returns mypy's highest exit code."""
    with tempfile.TemporaryDirectory() as directory:
        write_tree(assemble_distribution(root, "lightning", get_fork_version(root)), Path(directory))
        scripts = [str(root / name) for name in ("tools", "benchmarks", "examples")]
        exit_codes = [
            _run_mypy(root, Path(directory), [*read_source_modules(root, {}), *scripts], root / ".mypy_cache")
        ]
    for pull_request in read_pull_requests(root):
        if modules := list(read_source_modules(pull_request.directory, {})):
            with tempfile.TemporaryDirectory() as directory:
                apply_to_pinned_wheel(pull_request, Path(directory))
                cache_directory = root / ".mypy_cache" / pull_request.name
                exit_codes.append(_run_mypy(root, Path(directory, "src"), modules, cache_directory))
    return max(exit_codes)


def _run_mypy(root: Path, source_directory: Path, paths: list[str], cache_directory: Path) -> int:
    options = [f"--config-file={root / 'pyproject.toml'}", f"--cache-dir={cache_directory}"]
    environment = {**os.environ, "MYPYPATH": str(source_directory)}
    command = [sys.executable, "-m", "mypy", *options, *paths]
    return subprocess.run(command, cwd=source_directory, env=environment).returncode
