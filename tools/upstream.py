"""The pin, and the released wheels that it names."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from tools.common import ForkError, Tree

PIN = "requirements/upstream.txt"
PROJECTS = {"lightning": "pyproject.toml", "pytorch-lightning": "packages/pytorch-lightning/pyproject.toml"}
_PIN_LINE = re.compile(r"^([\w-]+)==(\S+) --hash=sha256:([0-9a-f]{64})$", re.MULTILINE)
# Before this version, `torch.load(weights_only=True)` can execute code from the file (CVE-2025-32434).
MINIMUM_TORCH_VERSION = Version("2.6.0")
_DATA_FILES = ("CHANGELOG.md", "py.typed", "version.info")


@dataclass
class Wheel:
    """One of upstream's wheels, read into memory."""

    name: str
    version: str
    sha256: str
    files: Tree
    licence: bytes
    dependencies: list[str]
    extras: dict[str, list[str]]


def normalize_requirement(requirement: str) -> str:
    """Returns the canonical form of `requirement`, so that two lists can be compared."""
    parsed = Requirement(requirement)
    parsed.name = canonicalize_name(parsed.name)
    return str(parsed)


def get_fork_dependencies(wheel: Wheel) -> list[str]:
    """Returns the dependencies of `wheel`, with the lower bound of torch raised to `MINIMUM_TORCH_VERSION`."""
    requirements = [Requirement(dependency) for dependency in wheel.dependencies]
    for requirement in requirements:
        if requirement.name == "torch":
            lower_bounds = [Version(clause.version) for clause in requirement.specifier if clause.operator == ">="]
            other_clauses = [str(clause) for clause in requirement.specifier if clause.operator != ">="]
            lower_bound = max([MINIMUM_TORCH_VERSION, *lower_bounds])
            requirement.specifier = SpecifierSet(",".join([*other_clauses, f">={lower_bound}"]))
    return sorted(map(str, requirements))


def load_pinned_wheel(root: Path, name: str) -> Wheel:
    """Returns the pinned wheel. A copy under `build/` saves the download, and is verified on every use."""
    pins = {match[1]: match for match in _PIN_LINE.finditer((root / PIN).read_text())}
    if set(pins) != set(PROJECTS) or len({match[2] for match in pins.values()}) != 1:
        raise ForkError(f"{PIN} must pin {' and '.join(PROJECTS)} to one version, each with its SHA-256.")
    requirement, _, version, sha256 = pins[name].group(0, 1, 2, 3)
    cached = root / "build" / "wheels" / f"{sha256}.whl"
    if cached.is_file() and _compute_sha256(cached) == sha256:
        return _read_wheel(cached, name, version)
    with tempfile.TemporaryDirectory() as directory:
        path = _download_wheel(requirement, Path(directory))
        if os.access(root, os.W_OK):
            cached.parent.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copy(path, cached.with_suffix(f".{os.getpid()}")), cached)
        return _read_wheel(path, name, version)


def download_released_wheel(name: str, version: str) -> Wheel:
    """Returns any release from the package index."""
    with tempfile.TemporaryDirectory() as directory:
        return _read_wheel(_download_wheel(f"{name}=={version}", Path(directory)), name, version)


def update_pin(text: str, wheels: dict[str, Wheel]) -> str:
    """Returns the pin file's `text` with the versions and hashes of `wheels`."""
    return _PIN_LINE.sub(lambda m: f"{m[1]}=={wheels[m[1]].version} --hash=sha256:{wheels[m[1]].sha256}", text)


def _compute_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _download_wheel(requirement: str, directory: Path) -> Path:
    (directory / "requirements.txt").write_text(requirement)
    # A hash in the requirement switches on pip's hash checking.
    options = [
        "--no-deps",
        "--only-binary=:all:",
        "--retries=2",
        "-r",
        str(directory / "requirements.txt"),
        "-d",
        str(directory),
    ]
    result = subprocess.run([sys.executable, "-m", "pip", "download", *options], capture_output=True, text=True)
    if result.returncode:
        remedy = (
            f"Its SHA-256 is not the one in {PIN}. Restore that file, or check which index pip uses."
            if "DO NOT MATCH THE HASHES" in result.stderr
            else "Check the version and that pip reaches a package index (`PIP_INDEX_URL`, `PIP_FIND_LINKS`)."
        )
        raise ForkError(f"Could not get upstream's wheel {requirement.split()[0]}. {remedy}\n{result.stderr.strip()}")
    return next(directory.glob("*.whl"))


def _read_wheel(path: Path, name: str, version: str) -> Wheel:
    with zipfile.ZipFile(path) as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    info = {Path(entry).name: content for entry, content in entries.items() if ".dist-info/" in entry}
    # Files are taken by name because upstream's wheel also holds a stray binary file.
    files = {entry: content for entry, content in entries.items() if entry.endswith((".py", *_DATA_FILES))}
    metadata = message_from_bytes(info["METADATA"])
    dependencies = []
    extras: dict[str, list[str]] = {extra: [] for extra in metadata.get_all("Provides-Extra", [])}
    for line in metadata.get_all("Requires-Dist", []):
        if match := re.fullmatch(r'(.*?)(?:;| and) extra == "(.+)"', line):
            extras[match[2]].append(match[1])
        else:
            dependencies.append(normalize_requirement(line))
    return Wheel(name, version, _compute_sha256(path), files, info["LICENSE"], sorted(dependencies), extras)
