"""Patches without context: `git diff -U0` hunks in which a removed line is a bare `-`.

Nothing of the patched file is stored, so a hunk cannot verify its position. The `index` line does that instead: it
holds the git hashes of the whole file before and after, and both must match.
"""

import difflib
import hashlib
import re
import subprocess
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tools.common import ForkError, Tree, write_tree

_FILE = re.compile(r"diff --git a/(\S+) b/\1\nindex (\w+)\.\.(\w+)\n--- a/\1\n\+\+\+ b/\1\n(.*)", re.DOTALL)
_HUNK = re.compile(r"@@ -(\d+),(\d+) \+\d+,(\d+) @@\n((?:-\n)*)((?:\+.*\n)*)")
_TWO_INSERTIONS = re.compile(
    r"^<{7} upstream\n((?:(?!\|{7} ).*\n)*)\|{7} base\n={7}\n((?:(?!>{7} ).*\n)*)>{7} fork\n", re.MULTILINE
)
_REMEDY = "Restore it, then change patches with `make edit` and `make save`, and the pin with `make upgrade`."


@dataclass
class Hunk:
    start: int  # the index of the first removed line, or of the line that follows an insertion
    removed: int
    added: list[str]


@dataclass
class Change:
    path: str
    before: str
    after: str
    hunks: list[Hunk]


@dataclass
class _TrackedLine:
    text: str
    is_in_full_series: bool = True
    is_in_reduced_series: bool = True


@dataclass
class Patch:
    topic: str
    message: str
    changes: list[Change]

    @classmethod
    def from_trees(cls, topic: str, message: str, before: Tree, after: Tree) -> "Patch":
        """Records how the files of `after` differ from those of `before`."""
        changes = []
        for path in sorted(path for path in after if after[path] != before[path]):
            old = _split_lines(before[path])
            new = _split_lines(after[path])
            opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
            hunks = [Hunk(i, end - i, new[j:stop]) for tag, i, end, j, stop in opcodes if tag != "equal"]
            if any(not line.endswith("\n") for hunk in hunks for line in hunk.added):
                raise ForkError(f"{path} must end with a newline.")
            changes.append(Change(path, _compute_blob_hash(before[path]), _compute_blob_hash(after[path]), hunks))
        return cls(topic, message.strip(), changes)

    @classmethod
    def read(cls, file: Path) -> "Patch":
        message, *sections = re.split(r"^(?=diff --git )", file.read_text("utf-8"), flags=re.MULTILINE)
        changes = []
        for section in sections:
            if "\n--- /dev/null\n" in section:
                raise ForkError(f"{file.name} creates a file. New files belong under `src/`.")
            match = _FILE.fullmatch(section)
            if match is None or _HUNK.sub("", match[4]):
                raise ForkError(f"{file.name} is malformed, or quotes upstream as context or removed text. {_REMEDY}")
            hunks = [
                Hunk(int(start) - bool(int(removed)), int(removed), [line[1:] for line in _split_lines(added.encode())])
                for start, removed, _, _, added in _HUNK.findall(match[4])
            ]
            changes.append(Change(match[1], match[2], match[3], hunks))
        if not changes:
            raise ForkError(f"{file.name} changes nothing. {_REMEDY}")
        return cls(file.stem.partition("-")[2], message.removeprefix("Subject: ").strip(), changes)

    def serialize(self) -> str:
        parts = [f"Subject: {self.message}\n\n"]
        for change in self.changes:
            old = f"a/{change.path}"
            new = f"b/{change.path}"
            shift = 0
            parts.append(f"diff --git {old} {new}\nindex {change.before}..{change.after}\n--- {old}\n+++ {new}\n")
            for hunk in change.hunks:
                # An empty range is numbered by the line before it.
                source = f"{hunk.start + bool(hunk.removed)},{hunk.removed}"
                target = f"{hunk.start + shift + bool(hunk.added)},{len(hunk.added)}"
                parts += [f"@@ -{source} +{target} @@\n", "-\n" * hunk.removed, *(f"+{line}" for line in hunk.added)]
                shift += len(hunk.added) - hunk.removed
        return "".join(parts)

    def apply(self, tree: Tree) -> Tree:
        tree = dict(tree)
        for change in self.changes:
            failure = f"The patch `{self.topic}` does not apply to {change.path}"
            if change.path not in tree or _compute_blob_hash(tree[change.path]) != change.before:
                raise ForkError(f"{failure}: it was saved for another version of that file. {_REMEDY}")
            lines = _split_lines(tree[change.path])
            for hunk in reversed(change.hunks):
                lines[hunk.start : hunk.start + hunk.removed] = hunk.added
            tree[change.path] = "".join(lines).encode()
            if _compute_blob_hash(tree[change.path]) != change.after:
                raise ForkError(f"{failure}: its hunks were changed after it was saved. {_REMEDY}")
        return tree


def read_series(root: Path) -> list[Patch]:
    files = sorted((root / "patches").glob("*.patch"))
    if not files:
        raise ForkError(f"There is no patch in {root / 'patches'}, and the fork is never built unpatched.")
    return [Patch.read(file) for file in files]


def serialize_series(series: list[Patch]) -> Tree:
    return {f"{number:04}-{patch.topic}.patch": patch.serialize().encode() for number, patch in enumerate(series, 1)}


def write_series(root: Path, series: list[Patch]) -> None:
    files = serialize_series(series)
    write_tree(files, root / "patches")
    for file in (root / "patches").glob("*.patch"):
        if file.name not in files:
            file.unlink()


def apply_series(series: list[Patch], tree: Tree) -> Tree:
    for patch in series:
        tree = patch.apply(tree)
    return tree


def drop_patches(series: list[Patch], tree: Tree, topics: Collection[str]) -> list[Patch]:
    """Returns `series`, which applies to `tree`, without the patches of `topics`.

    It tracks each line through the hunks, because a three-way merge would report adjacent changes as a conflict.

    Raises:
        ForkError: If a remaining patch changes a line that a dropped one has added.
    """
    apply_series(series, tree)  # verifies the hashes
    files: dict[str, list[_TrackedLine]] = {}
    reduced_series = []
    for patch in series:
        is_kept = patch.topic not in topics
        contents = {}
        for change in patch.changes:
            if change.path not in files:
                files[change.path] = [_TrackedLine(text) for text in _split_lines(tree[change.path])]
            lines = files[change.path]
            indices = [index for index, line in enumerate(lines) if line.is_in_full_series]
            for hunk in reversed(change.hunks):
                end = hunk.start + hunk.removed
                for index in indices[hunk.start : end]:
                    if is_kept and not lines[index].is_in_reduced_series:
                        raise ForkError(
                            f"The patch `{patch.topic}` changes a line in {change.path} that a dropped patch has"
                            " added. Make it independent with `make edit`."
                        )
                    lines[index].is_in_full_series = False
                    lines[index].is_in_reduced_series &= not is_kept
                position = indices[end - 1] + 1 if end else 0
                lines[position:position] = [_TrackedLine(text, is_in_reduced_series=is_kept) for text in hunk.added]
            contents[change.path] = "".join(line.text for line in lines if line.is_in_reduced_series).encode()
        if is_kept:
            reduced_series.append(Patch.from_trees(patch.topic, patch.message, tree, contents))
            tree = {**tree, **contents}
    return reduced_series


def rebase_series(series: list[Patch], old: Tree, new: Tree) -> list[Patch]:
    """Rebases `series` from the tree `old` onto the tree `new`, by three-way merges.

    The result omits the patches whose changes `new` already contains.

    """
    rebased = []
    for patch in series:
        patched = patch.apply(old)
        merged = {}
        for change in patch.changes:
            location = f"The patch `{patch.topic}` conflicts in {change.path}"
            if change.path not in new:
                raise ForkError(f"{location}: upstream no longer has that file.")
            merged[change.path] = _merge_file(location, new[change.path], old[change.path], patched[change.path])
        rebased.append(Patch.from_trees(patch.topic, patch.message, new, merged))
        old = patched
        new = {**new, **merged}
    return [patch for patch in rebased if patch.changes]


def _merge_file(location: str, upstream: bytes, base: bytes, fork: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        sides = {"upstream": upstream, "base": base, "fork": fork}
        write_tree(sides, Path(directory))
        command = ["git", "merge-file", "--stdout", "--diff3", *sides]
        result = subprocess.run(command, cwd=directory, capture_output=True)
    if result.returncode and not result.stdout:
        raise ForkError(f"{location}: {result.stderr.decode()}")
    text = _TWO_INSERTIONS.sub(_merge_parameter_insertions, result.stdout.decode())
    if conflict := re.search(r"^<{7} .*?^>{7} fork", text, re.MULTILINE | re.DOTALL):
        line = text.count("\n", 0, conflict.start()) + 1
        raise ForkError(
            f"{location}, line {line}:\n{conflict[0]}\nMove that change out of upstream's way: `make edit`."
        )
    return text.encode()


def _merge_parameter_insertions(conflict: re.Match) -> str:
    """Resolves a conflict in which both sides append a parameter or its docstring entry. Upstream's goes first."""
    upstream_names, fork_names = (set(re.findall(r"^ +(\w+): ", side, re.MULTILINE)) for side in conflict.groups())
    are_entries = all(re.match(r"\s+\w+: ", side) for side in conflict.groups())
    return conflict[1] + conflict[2] if are_entries and not upstream_names & fork_names else conflict[0]


def _split_lines(content: bytes) -> list[str]:
    return [line.decode() for line in content.splitlines(keepends=True)]


def _compute_blob_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()[:12]
