"""`open_workspace` opens the patches as commits in `workspace/`, and `save_workspace` writes those commits back."""

import hashlib
import re
import shutil
from pathlib import Path

from tools.assemble import read_source_modules
from tools.common import ForkError, run_git, write_tree
from tools.patches import Patch, read_series, write_series
from tools.project import refresh_editable_installs
from tools.pull_requests import read_pull_requests
from tools.upstream import PIN, load_pinned_wheel

_TOPIC = re.compile(r"^Topic: (\S+)$", re.MULTILINE)
_IDENTITY = ("-c", "user.name=fork", "-c", "user.email=fork@localhost", "-c", "commit.gpgsign=false")


def open_workspace(root: Path, pull_request: str | None = None) -> Path:
    """Opens the fork's patches, or those of `pull_request`, as commits. Returns the workspace's directory."""
    directory = root / "workspace"
    check_workspace_saved(root)
    patch_root = root if pull_request is None else _find_patch_root(root, pull_request)
    tree = load_pinned_wheel(root, "lightning").files
    is_new_pull_request = pull_request is not None and not (patch_root / "patches").exists()
    series = [] if is_new_pull_request else read_series(patch_root)
    modules = read_source_modules(patch_root, tree)
    commits = [("Upstream's release", tree)]
    for patch in series:
        tree = patch.apply(tree)
        commits.append((f"{patch.message}\n\nTopic: {patch.topic}", {c.path: tree[c.path] for c in patch.changes}))

    if directory.exists():
        shutil.rmtree(directory)
    directory.mkdir()
    run_git(directory, "init", "--quiet", "--initial-branch=patches")
    run_git(directory, "config", "core.autocrlf", "false")
    run_git(directory, "config", "fork.patch-root", patch_root.relative_to(root).as_posix())
    for message, files in commits:
        write_tree(files, directory)
        run_git(directory, "add", "--all", "--force")
        run_git(directory, *_IDENTITY, "commit", "--quiet", "--no-verify", "--message", message)
    run_git(directory, "tag", "--no-sign", "upstream", f"HEAD~{len(series)}")
    # Links, so that an edit to one of our modules in the workspace is an edit under `src/`.
    for path in modules:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).symlink_to(patch_root.resolve() / "src" / path)
    write_tree(
        {".git/info/exclude": "\n".join(["__pycache__/", *(f"/{path}" for path in modules)]).encode()}, directory
    )
    _mark_saved(root)
    return directory


def save_workspace(root: Path) -> None:
    directory = root / "workspace"
    if not (directory / ".git").is_dir():
        raise ForkError("There is no workspace to save. Open one with `make edit`.")
    if run_git(directory, "status", "--porcelain") or not run_git(directory, "branch", "--show-current"):
        raise ForkError(f"{directory} has uncommitted changes or an unfinished rebase. Commit or finish, then save.")
    if run_git(directory, "config", "fork.patches").strip() != _compute_fingerprint(root):
        raise ForkError(
            "The patches or the pin changed after the workspace was opened, and saving would undo that. Move"
            f" {directory} aside, run `make edit`, and cherry-pick your commits."
        )
    tree = load_pinned_wheel(root, "lightning").files
    series = []
    for commit in run_git(directory, "rev-list", "--reverse", "upstream..HEAD").split():
        message = run_git(directory, "log", "-1", "--format=%B", commit)
        subject = message.splitlines()[0]
        if subject.startswith(("fixup!", "squash!", "amend!")):
            raise ForkError(f"Fold `{subject}` into its commit first: `git rebase -i --autosquash upstream`.")
        files = {}
        for entry in run_git(directory, "diff", "--name-status", "--no-renames", f"{commit}^", commit).splitlines():
            status, path = entry.split("\t")
            if status != "M":
                raise ForkError(f"`{subject}` creates or deletes {path}. New files belong under `src/`.")
            files[path] = run_git(directory, "cat-file", "blob", f"{commit}:{path}").encode()
        topic_match = _TOPIC.search(message)
        topic = topic_match[1] if topic_match else "-".join(re.findall(r"[a-z0-9]+", subject.lower()))
        if files:
            series.append(Patch.from_trees(topic, _TOPIC.sub("", message), tree, files))
        tree = {**tree, **files}
    if not series:
        raise ForkError(f"{directory} has no commit after the tag `upstream`, and the fork is never built unpatched.")
    write_series(_get_patch_root(root), series)
    _mark_saved(root)
    refresh_editable_installs(root)


def check_workspace_saved(root: Path) -> None:
    """Raises if the workspace holds anything that the patches lack."""
    directory = root / "workspace"
    if not directory.exists():
        return
    if not (directory / ".git").is_dir():
        raise ForkError(f"{directory} was not made by `make edit`. Move it aside.")
    saved = run_git(directory, "config", "--default=", "fork.saved").strip()
    # A branch or a stash that the saved commit does not contain is work too.
    has_unsaved_commits = not saved or run_git(directory, "rev-list", "HEAD", "--all", f"^{saved}")
    # An editor that saves by renaming replaces a link to `src/` with a file.
    ignored = run_git(directory, "ls-files", "--others", "--ignored", "--exclude-standard", "*.py").splitlines()
    unlinked = any(not (directory / path).is_symlink() for path in ignored)
    if has_unsaved_commits or unlinked or run_git(directory, "status", "--porcelain"):
        raise ForkError(
            f"{directory} holds unsaved work. Run `make save`, or delete that directory to discard the work."
        )


def _find_patch_root(root: Path, name: str) -> Path:
    (pull_request,) = read_pull_requests(root, only=name)
    return root if pull_request.uses_fork_patch else pull_request.directory


def _get_patch_root(root: Path) -> Path:
    """Returns the directory whose `patches/` the workspace was opened for."""
    return root / run_git(root / "workspace", "config", "--default=.", "fork.patch-root").strip()


def _compute_fingerprint(root: Path) -> str:
    files = [root / PIN, *sorted((_get_patch_root(root) / "patches").glob("*.patch"))]
    return hashlib.sha256(b"".join(file.name.encode() + file.read_bytes() for file in files)).hexdigest()


def _mark_saved(root: Path) -> None:
    directory = root / "workspace"
    run_git(directory, "config", "fork.saved", run_git(directory, "rev-parse", "HEAD").strip())
    run_git(directory, "config", "fork.patches", _compute_fingerprint(root))
