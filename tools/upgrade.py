"""Moves the fork to another upstream release."""

from pathlib import Path

import tomlkit

from tools.assemble import read_source_modules, verify_mirror
from tools.common import ForkError, Tree, write_tree
from tools.patches import Patch, drop_patches, read_series, rebase_series, write_series
from tools.project import read_toml, refresh_editable_installs
from tools.pull_requests import MANIFEST, read_pull_requests
from tools.replacements import find_released_numbers, get_replacements, is_replaced
from tools.upstream import (
    PIN,
    PROJECTS,
    download_released_wheel,
    get_fork_dependencies,
    load_pinned_wheel,
    normalize_requirement,
    update_pin,
)
from tools.workspace import check_workspace_saved


def upgrade_fork(root: Path, version: str) -> list[str]:
    """Rebases the patches, and rewrites the pin, the versions and the dependencies. Returns a report.

    A patch is dropped if the release's changelog lists the pull requests in its line `Replaced-by:`.
    Nothing is written before everything that can fail has succeeded.
    """
    check_workspace_saved(root)
    wheels = {name: download_released_wheel(name, version) for name in PROJECTS}
    upstream = wheels["lightning"].files
    read_source_modules(root, upstream)
    pinned = load_pinned_wheel(root, "lightning").files
    series, patch_report = _rebase_patches(root, pinned, upstream)
    pull_request_patches = _rebase_pull_requests(root, pinned, upstream, series)
    verify_mirror(wheels["pytorch-lightning"], {c.path: upstream[c.path] for patch in series for c in patch.changes})

    report = [f"Rebased {len(series)} patches onto {version}.", *patch_report]
    files = {PIN: update_pin((root / PIN).read_text(), wheels).encode()}
    for name, path in PROJECTS.items():
        document = read_toml(root / path)
        project = document["project"]
        new_dependencies = get_fork_dependencies(wheels[name])
        project["version"] = f"{version}+{project['version'].partition('+')[2]}"
        current_dependencies = sorted(map(normalize_requirement, project["dependencies"]))
        if current_dependencies == new_dependencies:
            report.append(f"{name}: the dependencies match upstream's.")
        else:
            report += [
                f"{name}: removed {requirement}"
                for requirement in current_dependencies
                if requirement not in new_dependencies
            ]
            report += [
                f"{name}: added {requirement}"
                for requirement in new_dependencies
                if requirement not in current_dependencies
            ]
            project["dependencies"] = tomlkit.item(new_dependencies).multiline(True)
        files[path] = tomlkit.dumps(document).encode()

    write_series(root, series)
    for directory, patches in pull_request_patches.items():
        write_series(directory, patches)
    write_tree(files, root)
    refresh_editable_installs(root)
    return report


def _rebase_patches(patch_root: Path, pinned: Tree, release: Tree) -> tuple[list[Patch], list[str]]:
    """Returns the patches that `release` still needs, and a report on those that are dropped or name a replacement."""
    series = read_series(patch_root)
    released_numbers = find_released_numbers(pinned, release)
    replaced_topics = {patch.topic for patch in series if is_replaced(patch, released_numbers)}
    replacements = {patch.topic: ", ".join(get_replacements(patch)) for patch in series}
    report = []
    for topic, references in replacements.items():
        if topic in replaced_topics:
            report.append(f"Dropped `{topic}`: the release contains {references}.")
        elif references:
            report.append(f"`{topic}` is replaced by {references}, which the release's changelog does not list.")
    try:
        rebased = rebase_series(drop_patches(series, pinned, replaced_topics), pinned, release)
    except ForkError as error:
        raise ForkError("\n".join([str(error), *(f"Once that is resolved: {line}" for line in report)])) from None
    remaining_topics = replaced_topics.union(patch.topic for patch in rebased)
    report += [f"Dropped `{topic}`: upstream contains it." for topic in replacements if topic not in remaining_topics]
    return rebased, report


def _rebase_pull_requests(root: Path, pinned: Tree, release: Tree, fork_series: list[Patch]) -> dict[Path, list[Patch]]:
    """Returns the pull requests' own patches for `release`, by directory. Raises if it contains a pull request."""
    patches_by_directory = {}
    for pull_request in read_pull_requests(root):
        series = fork_series
        if not pull_request.uses_fork_patch:
            series, _ = _rebase_patches(pull_request.directory, pinned, release)
            patches_by_directory[pull_request.directory] = series
        if all(patch.topic != pull_request.name for patch in series):
            raise ForkError(
                f"The release contains the pull request `{pull_request.name}`. Delete {pull_request.directory} and its"
                f" table in {MANIFEST}."
            )
    return patches_by_directory
