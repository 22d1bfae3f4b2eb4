"""`make series` and `make submit`, on the fake upstream of `conftest.py`, and the real pull requests' texts."""

from pathlib import Path

import pytest

from tools.check import check_patch_rules
from tools.common import ForkError, run_git, write_tree
from tools.patches import Patch, read_series, write_series
from tools.pull_requests import MANIFEST, read_pull_requests
from tools.series import run_series_tests
from tools.submit import submit_pull_requests
from tools.upgrade import upgrade_fork
from tools.upstream import load_pinned_wheel
from tools.workspace import open_workspace, save_workspace

ROOT = Path(__file__).parents[2]
LOOP = "lightning/pytorch/loop.py"
SHARED_MODULE = "src/lightning/pytorch/ours.py"
OWN_MODULE = "upstream/short-start/src/lightning/pytorch/start.py"
OWN_TEST = "upstream/short-start/tests/tests_pytorch/test_start.py"
SHARED_TEST = "tests/tests_pytorch/test_ours.py"
PACKAGE = "src/lightning/__init__.py"
SERIES = f"""
[short-start]
shared_files = ["{PACKAGE}"]
changelog.Added = "Added a short start"
fabric_changelog.Added = "Added a layer"
insert = [{{ file = "docs/source-pytorch/common/index.rst", after = "first", lines = "start" }}]

[import-ours]
uses_fork_patch = true
shared_files = ["{PACKAGE}", "{SHARED_MODULE}", "{SHARED_TEST}"]
changelog.Added = "Added ours"
"""


def create_test(assertion):
    return f"from lightning.pytorch import loop\n\ndef test_loop():\n    assert {assertion}\n".encode()


def get_state(checkout):
    commands = (["status", "--short", "--branch", "--ignored"], ["show-ref", "--head"], ["worktree", "list"])
    return [run_git(checkout, *command) for command in commands]


@pytest.fixture(autouse=True)
def pull_requests(fork, monkeypatch):
    """Adds one pull request with a patch of its own, and one that takes the fork's second patch."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    files = {
        MANIFEST: SERIES.encode(),
        PACKAGE: b"",  # a namespace package would rank below the installed `lightning`
        OWN_MODULE: b"",
        OWN_TEST: create_test("loop.start() == 'short'"),
        SHARED_TEST: create_test("loop.step() == 1"),
        "upstream/short-start/docs/source-pytorch/common/start.rst": b"Start\n",
    }
    write_tree(files, fork)
    upstream = load_pinned_wheel(fork, "lightning").files
    source = upstream[LOOP].replace(b"a line that is long enough to count as a quotation", b"short")
    patch = Patch.from_trees("short-start", "Shorten the start\n\nBecause.", upstream, {LOOP: source})
    write_series(fork / "upstream/short-start", [patch])


def test_submit_commits_each_pull_request(fork, checkout):
    summaries = submit_pull_requests(fork, checkout, "ours")
    assert [summary.partition(" in ")[0] for summary in summaries] == ["short-start: 1 passed", "import-ours: 1 passed"]
    assert run_git(checkout, "status", "--short", "--branch", "--ignored") == "## ours\n"
    assert run_git(checkout, "log", "--format=%s").splitlines() == ["Add import-ours", "Shorten the start", "Release"]
    assert run_git(checkout, "show", "--format=", "--name-only", "HEAD~").split() == [
        "docs/source-pytorch/common/index.rst",
        "docs/source-pytorch/common/start.rst",
        PACKAGE,
        "src/lightning/fabric/CHANGELOG.md",
        "src/lightning/pytorch/CHANGELOG.md",
        f"src/{LOOP}",
        "src/lightning/pytorch/start.py",
        "tests/tests_pytorch/__init__.py",
        "tests/tests_pytorch/test_start.py",
    ]
    assert (checkout / SHARED_MODULE).read_bytes() == (fork / SHARED_MODULE).read_bytes()
    changelog = (checkout / "src/lightning/pytorch/CHANGELOG.md").read_text()
    assert "### Added\n\n- Added a short start\n\n- Added ours\n\n---\n" in changelog
    assert "- Added a layer\n" in (checkout / "src/lightning/fabric/CHANGELOG.md").read_text()
    assert (checkout / "docs/source-pytorch/common/index.rst").read_text().endswith("   first\n   start\n\nText\n")


def test_submit_one_pull_request(fork, checkout):
    with pytest.raises(ForkError, match="Choose one of: short-start, import-ours"):
        submit_pull_requests(fork, checkout, "ours", only="ten")
    submit_pull_requests(fork, checkout, "ours", only="import-ours")
    assert run_git(checkout, "log", "--format=%s").splitlines() == ["Add import-ours", "Release"]
    assert "import lightning.pytorch.ours" in (checkout / "src" / LOOP).read_text()


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        (OWN_MODULE, b"from lightning.pytorch.other import REMOVED_FLAG", "(?s)`short-start` does not import.*FLAG"),
        (SHARED_TEST, create_test("loop.step() == 10"), "tests of the commit `import-ours` fail"),
        (OWN_TEST, None, "`short-start` has no test"),
        (SHARED_MODULE, None, "which does not exist"),
        ("upstream/short-start/src/lightning/pytorch/other.py", b"OURS = 1", "Upstream already has"),
        (MANIFEST, SERIES.replace('"first"', '"missing"').encode(), "no line like `missing`"),
        (MANIFEST, SERIES.replace("uses_fork_patch", "typo").encode(), "typo"),
    ],
    ids=["import", "test", "no test", "shared file", "existing file", "insertion", "key"],
)
def test_failed_submit_leaves_checkout_unchanged(fork, checkout, path, content, message):
    if content is None:
        (fork / path).unlink()
    else:
        (fork / path).write_bytes(content)
    state = get_state(checkout)
    with pytest.raises(ForkError, match=message):
        submit_pull_requests(fork, checkout, "ours")
    assert get_state(checkout) == state


def test_submit_raises_for_existing_branch_and_uncommitted_changes(fork, checkout):
    run_git(checkout, "branch", "ours")
    with pytest.raises(ForkError, match="already has a branch"):
        submit_pull_requests(fork, checkout, "ours")
    (checkout / "notes.txt").touch()
    with pytest.raises(ForkError, match="uncommitted"):
        submit_pull_requests(fork, checkout, "other")


def test_series_tests_each_pull_request_alone(fork):
    (fork / SHARED_TEST).write_bytes(create_test("loop.step() == 1 and loop.start() != 'short'"))
    assert all("1 passed" in summary for summary in run_series_tests(fork))
    (fork / OWN_MODULE).write_text("import lightning.pytorch.ours")
    with pytest.raises(ForkError, match="No module named 'lightning.pytorch.ours'"):
        run_series_tests(fork, only="short-start")


def test_edit_and_save_the_patch_of_a_pull_request(fork):
    fork_series = read_series(fork)
    workspace = open_workspace(fork, "short-start")
    assert (workspace / "lightning/pytorch/start.py").resolve() == fork / OWN_MODULE
    (workspace / LOOP).write_text((workspace / LOOP).read_text().replace("short", "shorter"))
    run_git(workspace, "commit", "--all", "--amend", "--no-edit")
    save_workspace(fork)
    assert '+    return "shorter"' in (fork / "upstream/short-start/patches/0001-short-start.patch").read_text()
    assert read_series(fork) == fork_series


def test_patch_of_a_pull_request_may_not_quote_upstream(fork):
    (fork / PACKAGE).unlink()
    upstream = load_pinned_wheel(fork, "lightning").files
    source = upstream[LOOP] + b'return "a line that is long enough to count as a quotation"\n'
    patch = Patch.from_trees("short-start", "Quote\n\nBecause.", upstream, {LOOP: source})
    write_series(fork / "upstream/short-start", [patch])
    with pytest.raises(ForkError, match="`short-start` quotes a line"):
        check_patch_rules(fork)


@pytest.mark.slow
def test_upgrade_rebases_the_pull_requests(fork):
    upgrade_fork(fork, "1.1")
    assert all("1 passed" in summary for summary in run_series_tests(fork))


@pytest.mark.slow
def test_upgrade_raises_for_merged_pull_request(fork):
    (patch,) = read_series(fork / "upstream/short-start")
    patch.message += "\n\nReplaced-by: #20"
    write_series(fork / "upstream/short-start", [patch])
    with pytest.raises(ForkError, match="contains the pull request `short-start`"):
        upgrade_fork(fork, "1.1")


def test_each_pull_request_has_a_description_and_a_row_in_the_proposal():
    proposal = (ROOT / "upstream/proposal.md").read_text("utf-8")
    for pull_request in read_pull_requests(ROOT):
        assert (pull_request.directory / "description.md").is_file()
        assert f"({pull_request.name}/description.md)" in proposal
