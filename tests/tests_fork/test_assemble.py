import re
import shutil

import pytest

from tools.assemble import NOTICE, assemble_distribution
from tools.check import check_patch_rules
from tools.common import ForkError
from tools.patches import Patch, apply_series, drop_patches, read_series, rebase_series, write_series
from tools.upstream import PIN, load_pinned_wheel

LOOP = "lightning/pytorch/loop.py"
VERSION = "1.0+invalidloss.3"


def replace_in_file(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text(), count=1)
    assert count
    file.write_text(text)


def test_both_distributions_are_assembled(fork):
    unified = assemble_distribution(fork, "lightning", VERSION)
    standalone = assemble_distribution(fork, "pytorch-lightning", VERSION)
    names = ("CHANGELOG.md", "loop.py", "other.py", "ours.py", "version.info")
    assert set(unified) == {f"lightning/pytorch/{name}" for name in names}
    assert unified[LOOP].startswith(NOTICE)
    assert unified["lightning/pytorch/other.py"] == b""
    assert standalone["pytorch_lightning/loop.py"] == unified[LOOP].replace(b"lightning.pytorch", b"pytorch_lightning")
    assert b"return 10" in standalone["pytorch_lightning/loop.py"]
    assert standalone["pytorch_lightning/ours.py"] == b"import pytorch_lightning.loop\n"
    assert standalone["pytorch_lightning/version.info"].strip() == VERSION.encode()


def test_removed_line_is_stored_without_its_text(fork):
    assert (fork / "patches" / "0001-ten.patch").read_text().endswith("@@ -7,1 +7,1 @@\n-\n+    return 10\n")
    assert check_patch_rules(fork) == 4


def test_wrong_wheel_hash_raises(fork):
    replace_in_file(fork / PIN, "sha256:.{64}", "sha256:" + "0" * 64)
    with pytest.raises(ForkError, match="SHA-256 is not the one in"):
        assemble_distribution(fork, "lightning", VERSION)


def test_corrupt_cached_wheel_is_rejected_and_missing_wheel_fails_the_build(fork, monkeypatch, tmp_path):
    for file in (fork / "build" / "wheels").iterdir():
        file.write_bytes(b"damaged")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(ForkError, match="reaches a package index"):
        assemble_distribution(fork, "lightning", VERSION)


def test_no_patches_and_a_version_that_is_not_the_pin(fork):
    with pytest.raises(ForkError, match="the pin is 1.0"):
        assemble_distribution(fork, "lightning", "1.1+invalidloss.3")
    shutil.rmtree(fork / "patches")
    with pytest.raises(ForkError, match="never built unpatched"):
        assemble_distribution(fork, "lightning", VERSION)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("@@ -7,1", "@@ -6,1", "does not apply"),
        ("index .", "index x", "does not apply"),
        ("\n-\n", "\n-    return 1\n", "quotes upstream"),
        ("\n-\n", "\n def step():\n-\n", "quotes upstream"),
        ("--- a/.*", "--- /dev/null", "creates a file"),
        (r"\+7,1", "+8,1", "stale"),
        ("\n\nBecause.", "", "why it exists"),
    ],
)
def test_invalid_patch_raises(fork, pattern, replacement, message):
    replace_in_file(fork / "patches" / "0001-ten.patch", pattern, replacement)
    with pytest.raises(ForkError, match=message):
        check_patch_rules(fork)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ('return "a line that is long enough to count as a quotation"\n', "quotes a line"),
        ("pass\n" * 151, "most 150"),
    ],
    ids=["quotation", "size"],
)
def test_invalid_source_file_raises(fork, addition, message):
    upstream = load_pinned_wheel(fork, "lightning").files
    other = "lightning/pytorch/other.py" if "pass" in addition else LOOP
    patch = Patch.from_trees("bad", "Bad\n\nBecause.", upstream, {other: upstream[other] + addition.encode()})
    write_series(fork, [patch, *([] if other == LOOP else read_series(fork))])
    with pytest.raises(ForkError, match=message):
        check_patch_rules(fork)


@pytest.mark.parametrize("name", ["other.py", "other/__init__.py"])
def test_module_that_shadows_upstream_raises(fork, name):
    file = fork / "src" / "lightning" / "pytorch" / name
    file.parent.mkdir(exist_ok=True)
    file.touch()
    with pytest.raises(ForkError, match="hides a module"):
        check_patch_rules(fork)


def test_two_new_last_parameters_conflict_only_if_they_have_the_same_name():
    def tree(*names):
        return {"a.py": "".join(["def run(\n", *(f"    {name} = 0,\n" for name in names), "): ...\n"]).encode()}

    base = tree("old: int")
    series = [Patch.from_trees("ours", "Add ours", base, tree("old: int", "ours: int"))]
    newer = tree("old: int", "theirs: int")
    assert rebase_series(series, base, newer)[0].apply(newer) == tree("old: int", "theirs: int", "ours: int")
    with pytest.raises(ForkError, match="`ours` conflicts in a.py, line 3"):
        rebase_series(series, base, tree("old: int", "ours: float"))


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (["abc", "aXbc", "aXYbc"], "aYbc"),
        (["abc", "aXc", "aYXZc"], "aYbZc"),
        (["abc", "bc", "YbZ"], "YabZ"),
        (["abc", "aXbc", "aYbc"], None),
    ],
    ids=["adjacent insertions", "around a replacement", "after a removal", "dependent"],
)
def test_drop_patch(versions, expected):
    """Each letter is a line. The first patch, from the first version to the second, is dropped."""
    trees = [{"a.py": "".join(f"{letter}\n" for letter in version).encode()} for version in versions]
    series = [Patch.from_trees("dropped", "", *trees[:2]), Patch.from_trees("kept", "", *trees[1:])]
    if expected is None:
        with pytest.raises(ForkError, match="`kept` changes a line in a.py that a dropped patch has added"):
            drop_patches(series, trees[0], {"dropped"})
    else:
        result = apply_series(drop_patches(series, trees[0], {"dropped"}), trees[0])
        assert result["a.py"].decode().replace("\n", "") == expected
