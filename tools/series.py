"""Tests the pull requests without the rest of the fork."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.assemble import get_module_name
from tools.common import ForkError, write_tree
from tools.pull_requests import PullRequest, read_pull_requests
from tools.upstream import load_pinned_wheel

_PYTEST_OPTIONS = ["-q", "--color=no", "--disable-warnings", "--tb=short", "--show-capture=no"]


def run_series_tests(root: Path, only: str | None = None) -> list[str]:
    """Tests each pull request by itself on the pinned wheel. Returns a summary line for each."""
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(_verify_on_pinned_wheel, read_pull_requests(root, only)))


def apply_to_pinned_wheel(pull_request: PullRequest, directory: Path) -> list[str]:
    """Fills `directory` like a checkout of the pinned release with `pull_request`. Returns the commit's paths."""
    write_tree(load_pinned_wheel(pull_request.root, "lightning").files, directory / "src")
    return pull_request.apply(directory)


def verify_commit(name: str, checkout: Path, paths: list[str]) -> str:
    """Imports the modules and runs the tests among `paths`, on the source in `checkout`. Returns a summary line.

    Raises:
        ForkError: If there is no test, or if an import or a test fails.
    """
    modules = [get_module_name(path.removeprefix("src/")) for path in paths if path.startswith("src/")]
    tests = [path for path in paths if Path(path).name.startswith("test_")]
    if not tests:
        raise ForkError(f"The pull request `{name}` has no test. Add one.")
    _run_python(checkout, ["-c", f"import {', '.join(modules)}"], f"The commit `{name}` does not import")
    output = _run_python(checkout, ["-m", "pytest", *_PYTEST_OPTIONS, *tests], f"The tests of the commit `{name}` fail")
    return f"{name}: {output.splitlines()[-1]}"


def _verify_on_pinned_wheel(pull_request: PullRequest) -> str:
    with tempfile.TemporaryDirectory() as directory:
        paths = apply_to_pinned_wheel(pull_request, Path(directory))
        return verify_commit(pull_request.name, Path(directory), paths)


def _run_python(checkout: Path, arguments: list[str], error_message: str) -> str:
    # -S leaves out the import hook through which an editable install would serve the fork's modules.
    search_path = [str(checkout / "src"), *(path for path in sys.path if path.endswith("-packages"))]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}
    command = [sys.executable, "-S", *arguments]
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise ForkError(f"{error_message}:\n{result.stdout}{result.stderr}")
    return result.stdout
