"""The line `Replaced-by:` of a patch's message, which names the upstream pull requests that make it unnecessary."""

import re

from tools.common import ForkError, Tree
from tools.patches import Patch

_TRAILER = re.compile(r"^Replaced-by:(.*)$", re.MULTILINE | re.IGNORECASE)
_REFERENCE = re.compile(r"#\d+( \(listed as #\d+\))?")
_NUMBER = re.compile(r"#\d+")


def get_replacements(patch: Patch) -> list[str]:
    """Returns the references in the line, such as `#12345` or `#12345 (listed as #12000)`.

    Raises:
        ForkError: If a reference has another form.
    """
    references = [reference.strip() for line in _TRAILER.findall(patch.message) for reference in line.split(",")]
    for reference in references:
        if not _REFERENCE.fullmatch(reference):
            raise ForkError(
                f"The patch `{patch.topic}` has {reference!r} in its line `Replaced-by:`. Write `#12345`, or"
                " `#12345 (listed as #12000)`, and separate several with commas."
            )
    return references


def find_released_numbers(old_release: Tree, new_release: Tree) -> set[str]:
    """Returns the numbers, such as `#12345`, in the changelog lines that `new_release` has and `old_release` lacks."""
    new_lines = _read_changelog_lines(new_release) - _read_changelog_lines(old_release)
    return {number for line in new_lines for number in _NUMBER.findall(line)}


def is_replaced(patch: Patch, released_numbers: set[str]) -> bool:
    """Returns whether `patch` names replacements, and all of them are among `released_numbers`.

    Raises:
        ForkError: If only some are, because keeping the patch would apply those fixes twice.
    """
    references = get_replacements(patch)
    released = [reference for reference in references if released_numbers.intersection(_NUMBER.findall(reference))]
    if released and released != references:
        raise ForkError(
            f"The patch `{patch.topic}` is replaced by {', '.join(references)}, but the release lists only"
            f" {', '.join(released)}. Remove that part of the patch and of its line `Replaced-by:` with `make edit`."
        )
    return bool(released)


def _read_changelog_lines(release: Tree) -> set[str]:
    changelogs = [content for path, content in release.items() if path.endswith("CHANGELOG.md")]
    return {line for changelog in changelogs for line in changelog.decode().splitlines()}
