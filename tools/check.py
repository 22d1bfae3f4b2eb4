"""Checks that the patches apply, stay within their line budgets and quote no upstream text."""

from pathlib import Path

from tools.assemble import assemble_distribution
from tools.common import ForkError, Tree
from tools.patches import Patch, read_series, serialize_series
from tools.project import get_fork_version
from tools.pull_requests import read_pull_requests
from tools.replacements import get_replacements
from tools.upstream import PROJECTS, load_pinned_wheel
from tools.workspace import check_workspace_saved

LINE_BUDGET = 800
PATCH_BUDGET = 150
_QUOTE_LENGTH = 40  # shorter lines, such as `return None`, recur by chance


def check_patch_rules(root: Path) -> int:
    """Raises on the first broken rule. Returns the number of lines that the patches add or remove."""
    check_workspace_saved(root)
    for name in PROJECTS:
        assemble_distribution(root, name, get_fork_version(root, name))
    if len({get_fork_version(root, name) for name in PROJECTS}) != 1:
        raise ForkError(f"{' and '.join(PROJECTS.values())} must have the same version.")

    upstream = load_pinned_wheel(root, "lightning").files
    size = _check_patches(root, upstream)
    if size > LINE_BUDGET:
        raise ForkError(f"The patches change {size} lines, of at most {LINE_BUDGET}. Move logic to `src/`.")
    for pull_request in read_pull_requests(root):
        if not pull_request.uses_fork_patch:
            _check_patches(pull_request.directory, upstream)
    return size


def _check_patches(patch_root: Path, upstream: Tree) -> int:
    """Checks the patches in `patch_root / "patches"`. Returns the number of lines that they add or remove."""
    tree = upstream
    exported = []
    size = 0
    for patch in read_series(patch_root):
        get_replacements(patch)
        if "\n\n" not in patch.message:
            raise ForkError(f"The message of the patch `{patch.topic}` must say, below its subject, why it exists.")
        for change in patch.changes:
            upstream_lines = {line.strip() for line in upstream[change.path].decode().splitlines()}
            for line in (line.strip() for hunk in change.hunks for line in hunk.added):
                if len(line) >= _QUOTE_LENGTH and line in upstream_lines:
                    raise ForkError(f"The patch `{patch.topic}` quotes a line of {change.path}: {line}")
        lines = sum(hunk.removed + len(hunk.added) for change in patch.changes for hunk in change.hunks)
        if lines > PATCH_BUDGET:
            raise ForkError(f"The patch `{patch.topic}` changes {lines} lines, of at most {PATCH_BUDGET}. Split it.")
        size += lines
        patched_tree = patch.apply(tree)
        exported.append(Patch.from_trees(patch.topic, patch.message, tree, patched_tree))
        tree = patched_tree

    if serialize_series(exported) != {
        file.name: file.read_bytes() for file in (patch_root / "patches").glob("*.patch")
    }:
        raise ForkError("The patches are stale: they differ from their export. Run `make edit`, then `make save`.")
    return size
