"""Builds the real distributions."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

from tools.project import get_fork_version
from tools.upstream import PROJECTS, load_pinned_wheel, normalize_requirement

ROOT = Path(__file__).parents[2]


def run_build_hook(project, hook, directory):
    code = f"import hatchling.build as backend; print(backend.{hook}({str(directory)!r}))"
    result = subprocess.run([sys.executable, "-c", code], cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return directory / result.stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize("name", PROJECTS)
def test_wheel_from_sdist(name, tmp_path):
    upstream = load_pinned_wheel(ROOT, name)
    with tarfile.open(run_build_hook((ROOT / PROJECTS[name]).parent, "build_sdist", tmp_path)) as archive:
        archive.extractall(tmp_path / "sdist")  # noqa: S202
    (project,) = (tmp_path / "sdist").iterdir()
    assert not (project / "build").exists()
    shutil.copytree(ROOT / "build" / "wheels", project / "build" / "wheels")
    with zipfile.ZipFile(run_build_hook(project, "build_wheel", tmp_path)) as archive:
        archive.extractall(tmp_path / "site")  # noqa: S202
    (info,) = (tmp_path / "site").glob("*.dist-info")
    distribution = PathDistribution(info)

    assert distribution.version == get_fork_version(ROOT)
    dependencies = sorted(normalize_requirement(line) for line in distribution.requires if "extra ==" not in line)
    assert dependencies == [line.replace(">=2.1.0", ">=2.6.0") for line in upstream.dependencies]
    assert set(distribution.metadata.get_all("Provides-Extra")) == set(upstream.extras)
    assert [script.name for script in distribution.entry_points] == (["fabric"] if name == "lightning" else [])
    assert (info / "extra_metadata" / "LICENSE").read_bytes() == upstream.licence
    changed = {path for path, text in upstream.files.items() if (tmp_path / "site" / path).read_bytes() != text}
    listed = (info / "extra_metadata" / "NOTICE").read_text().splitlines()[2:]
    assert {path for path in changed if path.endswith(".py")} == set(listed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "package"), [("lightning", "lightning.pytorch"), ("pytorch-lightning", "pytorch_lightning")]
)
def test_editable_install_shows_a_new_module_at_once(name, package, tmp_path):
    root = tmp_path / "checkout"
    for part in ("src", "tools", "patches", "packages", "requirements"):
        shutil.copytree(ROOT / part, root / part)
    for part in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / part, root)
    with zipfile.ZipFile(run_build_hook((root / PROJECTS[name]).parent, "build_editable", tmp_path)) as archive:
        archive.extractall(tmp_path / "site")  # noqa: S202
    (root / "src/lightning/pytorch/utilities/new.py").write_text("from lightning.pytorch import Trainer\n")
    code = f"""
import site, sys
known = len(sys.path)
site.addsitedir({str(tmp_path / "site")!r})
sys.path[:] = sys.path[known:] + sys.path[:known]
from {package}.utilities import new
print(new.Trainer.__module__, sys.modules[new.Trainer.__module__].__file__)
"""
    module, file = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert module == f"{package}.trainer.trainer"
    assert Path(file).is_relative_to(root)
