"""The hatchling hooks that build both distributions."""

import shutil
import sys
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # hatchling loads this file by its path

from tools.assemble import assemble_distribution, get_editable_directory, get_patched_files, write_editable  # noqa: E402
from tools.common import ForkError, Tree, write_tree  # noqa: E402
from tools.editable import to_standalone  # noqa: E402
from tools.upstream import PIN, PROJECTS, get_fork_dependencies, load_pinned_wheel, normalize_requirement  # noqa: E402


@contextmanager
def _exit_on_fork_error() -> Generator[None, None, None]:
    try:
        yield
    except ForkError as error:
        raise SystemExit(f"error: {error}") from None


class UpstreamMetadata(MetadataHookInterface):
    """Copies the extras from upstream's wheel, and checks the dependencies against it."""

    def update(self, metadata: dict) -> None:
        with _exit_on_fork_error():
            wheel = load_pinned_wheel(ROOT, metadata["name"])
            expected = get_fork_dependencies(wheel)
            if sorted(map(normalize_requirement, metadata["dependencies"])) != expected:
                raise ForkError(f"The dependencies in {PROJECTS[wheel.name]} must be upstream's: {expected}")
        metadata["optional-dependencies"] = wheel.extras


class ForkBuild(BuildHookInterface):
    """Fills a wheel with the assembled tree, and the sdist of `pytorch-lightning` with the shared sources."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = Path(tempfile.mkdtemp())
        if self.target_name == "sdist":
            for shared in ("LICENSE", PIN, "patches", "src", "tools"):
                build_data["force_include"][str(ROOT / shared)] = shared
            return
        name = self.metadata.core.name
        with _exit_on_fork_error():
            if version == "editable":
                write_editable(ROOT, name, self.metadata.version)
                build_data["force_include_editable"] = self._stage_files("files", self._get_editable_files(name))
            else:
                build_data["force_include"] = self._stage_files(
                    "files", assemble_distribution(ROOT, name, self.metadata.version)
                )
            build_data["extra_metadata"] = self._stage_files("metadata", self._get_license_files(name))

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)

    def _stage_files(self, directory: str, tree: Tree) -> dict[str, str]:
        write_tree(tree, self._scratch / directory)
        return {str(self._scratch / directory / path): path for path in sorted(tree)}

    @staticmethod
    def _get_editable_files(name: str) -> Tree:
        packages = {directory: f"lightning.{directory}" for directory in ("fabric", "pytorch")}
        if name != "lightning":
            packages = {directory: to_standalone(package.encode()).decode() for directory, package in packages.items()}
        finder = f"_editable_{name.replace('-', '_')}"
        source = ROOT / "src" / "lightning"
        calls = [
            f"{finder}.install({package!r}, {str(source / directory)!r})" for directory, package in packages.items()
        ]
        install = "; ".join([f"import {finder}", *calls])
        return {
            f"{finder}.py": (ROOT / "tools" / "editable.py").read_bytes(),
            f"{finder}.pth": f"{get_editable_directory(ROOT, name)}\n{install}\n".encode(),
        }

    @staticmethod
    def _get_license_files(name: str) -> Tree:
        wheel = load_pinned_wheel(ROOT, name)
        lines = [f"This is a fork of {name} {wheel.version}. It changes the version and these files:", ""]
        changes = "\n".join([*lines, *sorted(get_patched_files(ROOT, name)), ""])
        return {"LICENSE": wheel.licence, "NOTICE": changes.encode()}


def get_metadata_hook() -> type[MetadataHookInterface]:
    return UpstreamMetadata


def get_build_hook() -> type[BuildHookInterface]:
    return ForkBuild
