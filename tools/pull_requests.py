"""The pull requests for upstream, as `upstream/series.toml` lists them."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tools.common import ForkError, Tree, write_tree
from tools.patches import Patch, drop_patches, read_series, rebase_series
from tools.project import read_toml
from tools.upstream import load_pinned_wheel

MANIFEST = "upstream/series.toml"


@dataclass
class PullRequest:
    """One commit for upstream. The head of the manifest explains the fields after `name`."""

    root: Path
    name: str
    uses_fork_patch: bool = False
    shared_files: list[str] = field(default_factory=list)
    changelog: dict[str, str] = field(default_factory=dict)
    fabric_changelog: dict[str, str] = field(default_factory=dict)
    insert: list[dict[str, str]] = field(default_factory=list)

    @property
    def directory(self) -> Path:
        return (self.root / MANIFEST).parent / self.name

    def read_files(self) -> Tree:
        """Returns the files that the commit creates, by their path in upstream's repository.

        Raises:
            ForkError: If a shared file does not exist.
        """
        files = {}
        for path in self.shared_files:
            if not (self.root / path).is_file():
                raise ForkError(f"{MANIFEST}: `{self.name}` lists {path}, which does not exist. Update that list.")
            files[path] = (self.root / path).read_bytes()
        for pattern in ("src/**/*.py", "tests/**/*.py", "docs/**/*.rst"):
            for file in sorted(self.directory.glob(pattern)):
                files[file.relative_to(self.directory).as_posix()] = file.read_bytes()
        return files

    def read_patch(self) -> Patch:
        """Returns the commit's patch, relative to the pinned release.

        Raises:
            ForkError: If there is no patch with the pull request's name, or if it depends on an earlier patch.
        """
        patch_root = self.root if self.uses_fork_patch else self.directory
        series = read_series(patch_root)
        pinned = load_pinned_wheel(self.root, "lightning").files
        other_topics = {patch.topic for patch in series} - {self.name}
        patches = drop_patches(series, pinned, other_topics)
        if not patches:
            raise ForkError(f"{patch_root / 'patches'} has no patch `{self.name}`. Update {MANIFEST}.")
        return patches[0]

    def apply(self, checkout: Path) -> list[str]:
        """Merges the patch and writes the new files into `checkout`. Returns the paths that the commit consists of.

        Raises:
            ForkError: If the patch conflicts or changes nothing, or if a new file exists with another content.
        """
        patch = self.read_patch()
        patched_files = {change.path: checkout / "src" / change.path for change in patch.changes}
        tree = {path: file.read_bytes() for path, file in patched_files.items() if file.is_file()}
        rebased = rebase_series([patch], load_pinned_wheel(self.root, "lightning").files, tree)
        if not rebased:
            raise ForkError(f"Upstream already contains `{self.name}`. Remove it from {MANIFEST}.")
        files = {f"src/{path}": content for path, content in rebased[0].apply(tree).items()}
        for path, content in self.read_files().items():
            if (checkout / path).exists() and (checkout / path).read_bytes() != content:
                raise ForkError(f"Upstream already has {path}. Rename that file of `{self.name}`.")
            files[path] = content
            for directory in PurePosixPath(path).parents:
                # Upstream's test directories are packages.
                if directory.parent.is_relative_to("tests") and not (checkout / directory).exists():
                    files[f"{directory}/__init__.py"] = b""
        write_tree(files, checkout)
        return sorted(files)


def read_pull_requests(root: Path, only: str | None = None) -> list[PullRequest]:
    """Returns the pull requests in the manifest's order, or just the one named `only`.

    Raises:
        ForkError: If the manifest has an unknown key, or no table named `only`.
    """
    tables = read_toml(root / MANIFEST).unwrap()
    if only is not None and only not in tables:
        raise ForkError(f"{MANIFEST} has no pull request `{only}`. Choose one of: {', '.join(tables)}.")
    pull_requests = []
    for name in tables if only is None else [only]:
        try:
            pull_requests.append(PullRequest(root, name, **tables[name]))
        except TypeError as error:
            raise ForkError(f"{MANIFEST}: `{name}` has a key that the file's head does not list: {error}") from None
    return pull_requests
