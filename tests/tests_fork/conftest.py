"""Fixtures for the build and the maintainer's commands: a fake upstream with several releases, and a fork of it."""

import zipfile
from pathlib import Path

import pytest

from tools.common import run_git, write_tree
from tools.editable import to_standalone
from tools.patches import Patch, write_series
from tools.pull_requests import MANIFEST
from tools.upstream import PIN, PROJECTS, download_released_wheel

LOOP = "lightning/pytorch/loop.py"
SOURCE = """import lightning.pytorch.other

def start():
    return "a line that is long enough to count as a quotation"

def step():
    return 1

def finish():
    return 2
"""
CHANGELOG = "- Fixed an old bug ([#10](url))\n"
NEW_CHANGELOG_ENTRIES = "- Fixed `step` ([#20](url))\n\n- Fixed a new bug ([#21](url))\n\n"
RELEASES = {
    "1.0": (SOURCE, "tqdm>=1"),
    "1.1": (f"# a new first line\n{SOURCE}", "tqdm>=2"),
    "2.0": (SOURCE.replace("return 1", "return 5"), "tqdm>=1"),
}


def _write_wheel(directory, name, version):
    source, requirement = RELEASES[version]
    files = {"lightning/pytorch/version.info": version, LOOP: source, "lightning/pytorch/other.py": "", "stray": "?"}
    files["lightning/pytorch/CHANGELOG.md"] = CHANGELOG if version == "1.0" else f"{NEW_CHANGELOG_ENTRIES}{CHANGELOG}"
    if name != "lightning":
        files = {
            path.replace("lightning/pytorch", "pytorch_lightning"): to_standalone(text.encode())
            for path, text in files.items()
        }
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Dist: {requirement}\n"
    files[f"{stem}.dist-info/METADATA"] = metadata
    files[f"{stem}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{stem}.dist-info/LICENSE"] = "made up"
    with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as archive:
        for path, content in files.items():
            archive.writestr(zipfile.ZipInfo(path), content)


def _use_index(monkeypatch, directory):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(directory))


@pytest.fixture(scope="session")
def package_index(tmp_path_factory):
    """Returns the directory of wheels, and those of release 1.0."""
    directory = tmp_path_factory.mktemp("index")
    for version in RELEASES:
        for name in PROJECTS:
            _write_wheel(directory, name, version)
    with pytest.MonkeyPatch.context() as monkeypatch:
        _use_index(monkeypatch, directory)
        return directory, [download_released_wheel(name, "1.0") for name in PROJECTS]


@pytest.fixture
def fork(package_index, tmp_path, monkeypatch):
    """Returns the root of a fork with two patches and one module."""
    directory, wheels = package_index
    _use_index(monkeypatch, directory)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@localhost")
    root = tmp_path / "fork"
    files = {PIN: "".join(f"{w.name}==1.0 --hash=sha256:{w.sha256}\n" for w in wheels).encode()}
    files["src/lightning/pytorch/ours.py"] = b"import lightning.pytorch.loop\n"
    files[MANIFEST] = b""
    for wheel in wheels:
        files[PROJECTS[wheel.name]] = b'[project]\nversion = "1.0+invalidloss.3"\ndependencies = ["tqdm>=1"]\n'
        cached = Path(directory, f"{wheel.name.replace('-', '_')}-1.0-py3-none-any.whl")
        files[f"build/wheels/{wheel.sha256}.whl"] = cached.read_bytes()
    write_tree(files, root)
    first = SOURCE.replace("return 1", "return 10")
    trees = [{LOOP: text.encode()} for text in (SOURCE, first, f"{first}\nimport lightning.pytorch.ours\n")]
    topics = ["ten", "import-ours"]
    write_series(root, [Patch.from_trees(t, f"Add {t}\n\nBecause.", *trees[i : i + 2]) for i, t in enumerate(topics)])
    return root


@pytest.fixture
def checkout(tmp_path):
    """Returns a git checkout of the fake release 1.1."""
    directory = tmp_path / "checkout"
    files = {
        f"src/{LOOP}": RELEASES["1.1"][0],
        "src/lightning/pytorch/other.py": "",
        "src/lightning/pytorch/CHANGELOG.md": "## next\n\n### Added\n\n-\n\n---\n\n## old\n\n### Added\n\n- Old\n",
        "src/lightning/fabric/CHANGELOG.md": "## next\n\n### Added\n\n-\n\n---\n",
        "docs/source-pytorch/common/index.rst": ".. toctree::\n   :hidden:\n\n   first\n\nText\n",
    }
    write_tree({path: text.encode() for path, text in files.items()}, directory)
    run_git(directory, "init", "--quiet")
    run_git(directory, "add", ".")
    run_git(directory, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--quiet", "-m", "Release")
    return directory
