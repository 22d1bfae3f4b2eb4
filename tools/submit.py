"""Puts the pull requests on a branch of a Lightning checkout, as one tested commit each."""

import re
import tempfile
import textwrap
from pathlib import Path

from tools.common import ForkError, run_git
from tools.pull_requests import MANIFEST, PullRequest, read_pull_requests
from tools.series import verify_commit
from tools.workspace import check_workspace_saved

_CHANGELOG = "src/lightning/pytorch/CHANGELOG.md"
_FABRIC_CHANGELOG = "src/lightning/fabric/CHANGELOG.md"


def submit_pull_requests(root: Path, checkout: Path, branch: str, only: str | None = None) -> list[str]:
    """Switches `checkout` to a new `branch` with the pull requests. Returns a summary of each commit's tests.

    The commits are made and tested in a temporary worktree of `checkout`, so a failure leaves it as it was.

    Raises:
        ForkError: If the checkout is unsuitable, or if a commit conflicts, does not import or fails its tests.
    """
    if not (checkout / _CHANGELOG).is_file() or not (checkout / ".git").exists():
        raise ForkError(f"{checkout} is not the root of a git checkout of Lightning: it lacks .git or {_CHANGELOG}.")
    if run_git(checkout, "status", "--porcelain"):
        raise ForkError(f"{checkout} has uncommitted changes. Commit or stash them first.")
    run_git(checkout, "check-ref-format", "--branch", branch)
    if run_git(checkout, "branch", "--list", branch):
        raise ForkError(f"{checkout} already has a branch `{branch}`. Delete it, or pass another with `--branch`.")
    run_git(checkout, "var", "GIT_COMMITTER_IDENT")  # fails with git's own advice if there is no identity
    check_workspace_saved(root)
    pull_requests = read_pull_requests(root, only)

    with tempfile.TemporaryDirectory() as directory:
        worktree = Path(directory, "lightning")
        run_git(checkout, "worktree", "add", "--quiet", "--detach", str(worktree))
        try:
            # All commits come first, so that a conflict shows before the tests have taken their time.
            commits = [_commit_pull_request(pull_request, worktree) for pull_request in pull_requests]
            summaries = []
            for pull_request, (revision, paths) in zip(pull_requests, commits):
                run_git(worktree, "checkout", "--quiet", "--force", revision)
                summaries.append(verify_commit(pull_request.name, worktree, paths))
        finally:
            run_git(checkout, "worktree", "remove", "--force", str(worktree))
    run_git(checkout, "switch", "--quiet", "--create", branch, revision)
    return summaries


def _commit_pull_request(pull_request: PullRequest, worktree: Path) -> tuple[str, list[str]]:
    """Commits `pull_request`. Returns the commit's hash, and the paths of its patched and new files."""
    paths = pull_request.apply(worktree)
    for section, entry in pull_request.changelog.items():
        _add_changelog_entry(worktree, _CHANGELOG, section, entry)
    for section, entry in pull_request.fabric_changelog.items():
        _add_changelog_entry(worktree, _FABRIC_CHANGELOG, section, entry)
    for insertion in pull_request.insert:
        _insert_lines(worktree, insertion)
    run_git(worktree, "add", "--force", "--", *paths)
    run_git(worktree, "commit", "--quiet", "--all", "--no-verify", "--message", pull_request.read_patch().message)
    return run_git(worktree, "rev-parse", "HEAD").strip(), paths


def _add_changelog_entry(worktree: Path, path: str, section: str, entry: str) -> None:
    """Appends `entry` to the first, unreleased, section of that name, and replaces its empty bullet if it has one."""
    text = (worktree / path).read_text("utf-8")
    match = re.search(rf"^### {section}\n\n(?:-\n\n)?((?:(?!#|---).*\n)*)", text, re.MULTILINE)
    if match is None:
        raise ForkError(f"{path} has no section `{section}`. Update {MANIFEST}.")
    new_section = f"### {section}\n\n{match[1]}- {entry}\n\n"
    (worktree / path).write_text(text[: match.start()] + new_section + text[match.end() :], "utf-8")


def _insert_lines(worktree: Path, insertion: dict[str, str]) -> None:
    """Adds our lines to a page of upstream's, after the first line that matches a pattern and with its indentation.

    The pages are not in the pinned wheel, so a patch with line numbers cannot change them.
    """
    file = worktree / insertion["file"]
    text = file.read_text("utf-8") if file.is_file() else ""
    match = re.search(rf"^(?=.*{insertion['after']})( *).*\n", text, re.MULTILINE)
    if match is None:
        raise ForkError(f"{insertion['file']} has no line like `{insertion['after']}`. Update {MANIFEST}.")
    lines = textwrap.indent(f"{insertion['lines']}\n", match[1])
    file.write_text(text[: match.end()] + lines + text[match.end() :], "utf-8")
