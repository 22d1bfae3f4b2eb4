import pytest

from tools.assemble import assemble_distribution, get_editable_directory, write_editable
from tools.check import check_patch_rules
from tools.common import ForkError, run_git
from tools.patches import read_series, write_series
from tools.upgrade import upgrade_fork
from tools.workspace import open_workspace, save_workspace

LOOP = "lightning/pytorch/loop.py"


def read_files(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file() and "build" not in file.parts}


def replace_in_workspace(workspace, old, new):
    (workspace / LOOP).write_text((workspace / LOOP).read_text().replace(old, new))


def test_edit_then_save_changes_nothing(fork):
    before = read_files(fork / "patches")
    assert run_git(open_workspace(fork), "log", "--format=%s", "upstream..").splitlines() == [
        "Add import-ours",
        "Add ten",
    ]
    save_workspace(fork)
    assert read_files(fork / "patches") == before


def test_new_commit_becomes_a_patch_and_reaches_the_editable_install(fork):
    write_editable(fork, "lightning", "1.0+invalidloss.3")
    workspace = open_workspace(fork)
    replace_in_workspace(workspace, "return 2", "return 20")
    run_git(workspace, "commit", "-am", "Return twenty\n\nBecause.")
    save_workspace(fork)
    assert (fork / "patches" / "0003-return-twenty.patch").is_file()
    assert "return 20" in (get_editable_directory(fork, "lightning") / LOOP).read_text()
    assert check_patch_rules(fork) == 6


@pytest.mark.parametrize("work", ["uncommitted", "committed", "stashed", "untracked", "unlinked"])
def test_unsaved_work_is_never_discarded(fork, work):
    workspace = open_workspace(fork)
    if work == "untracked":
        (workspace / "notes.txt").touch()
    elif work == "unlinked":
        (workspace / "lightning/pytorch/ours.py").unlink()
        (workspace / "lightning/pytorch/ours.py").write_text("edited = True\n")
    else:
        replace_in_workspace(workspace, "return 2", "return 20")
        run_git(
            workspace, *{"uncommitted": ["status"], "committed": ["commit", "-am", "Work"], "stashed": ["stash"]}[work]
        )
    for command in (open_workspace, check_patch_rules, lambda root: upgrade_fork(root, "1.1")):
        with pytest.raises(ForkError, match="unsaved work"):
            command(fork)


def test_save_rejects_invalid_workspace(fork):
    with pytest.raises(ForkError, match="no workspace"):
        save_workspace(fork)
    workspace = open_workspace(fork)
    (workspace / "new.py").touch()
    with pytest.raises(ForkError, match="uncommitted"):
        save_workspace(fork)
    run_git(workspace, "add", ".")
    run_git(workspace, "commit", "-m", "New file")
    with pytest.raises(ForkError, match="belong under `src/`"):
        save_workspace(fork)
    (fork / "patches" / "0002-import-ours.patch").unlink()
    with pytest.raises(ForkError, match="changed after the workspace was opened"):
        save_workspace(fork)


@pytest.mark.slow
def test_upgrade_round_trip(fork):
    before = read_files(fork)
    report = upgrade_fork(fork, "1.1")
    assert {"lightning: removed tqdm>=1", "pytorch-lightning: added tqdm>=2"} <= set(report)
    assert 'version = "1.1+invalidloss.3"' in (fork / "pyproject.toml").read_text()
    source = assemble_distribution(fork, "lightning", "1.1+invalidloss.3")[LOOP]
    assert all(part in source for part in (b"a new first line", b"return 10", b"import lightning.pytorch.ours"))
    upgrade_fork(fork, "1.0")
    assert read_files(fork / "patches").items() <= before.items()
    assert read_files(fork / "requirements").items() <= before.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "message"), [("2.0", f"`ten` conflicts in {LOOP}, line 7"), ("9", "Could not get")]
)
def test_failed_upgrade_changes_nothing(fork, version, message):
    before = read_files(fork)
    with pytest.raises(ForkError, match=message):
        upgrade_fork(fork, version)
    assert read_files(fork) == before


def mark_as_replaced(fork, references):
    series = read_series(fork)
    series[0].message += f"\n\nReplaced-by: {references}"
    write_series(fork, series)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "references"),
    [("1.1", "#20"), ("1.1", "#20, #22 (listed as #21)"), ("2.0", "#20")],
    ids=["clean merge", "several", "conflict"],
)
def test_upgrade_drops_replaced_patch(fork, version, references):
    mark_as_replaced(fork, references)
    assert f"Dropped `ten`: the release contains {references}." in upgrade_fork(fork, version)
    assert [file.name for file in (fork / "patches").iterdir()] == ["0001-import-ours.patch"]
    source = assemble_distribution(fork, "lightning", f"{version}+invalidloss.3")[LOOP]
    assert b"return 10" not in source
    assert b"import lightning.pytorch.ours" in source


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["#2", "#10"], ids=["unreleased", "listed by the pinned release"])
def test_upgrade_reports_and_keeps_patch_that_is_not_replaced_yet(fork, reference):
    mark_as_replaced(fork, reference)
    assert f"`ten` is replaced by {reference}, which the release's changelog does not list." in upgrade_fork(
        fork, "1.1"
    )
    assert b"return 10" in assemble_distribution(fork, "lightning", "1.1+invalidloss.3")[LOOP]


@pytest.mark.slow
def test_upgrade_raises_for_partly_replaced_patch(fork):
    mark_as_replaced(fork, "#20, #30")
    before = read_files(fork)
    with pytest.raises(ForkError, match="`ten` is replaced by #20, #30, but the release lists only #20"):
        upgrade_fork(fork, "1.1")
    assert read_files(fork) == before


@pytest.mark.parametrize("references", ["20", "#20 #21", ""])
def test_malformed_replacement_raises(fork, references):
    mark_as_replaced(fork, references)
    with pytest.raises(ForkError, match="Write `#12345`"):
        check_patch_rules(fork)
