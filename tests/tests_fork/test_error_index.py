"""Checks that the fragments in docs/errors.md occur in the messages of the source and the patches."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_fragments():
    """Returns the code spans in the first column of the page's tables."""
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE)
    return [fragment for cell in first_cells for fragment in re.findall(r"`(.+?)`", cell)]


def read_string_literals(path):
    """Returns the string literals of a module and the constant parts of its f-strings, without the docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [constant for constant in constants if isinstance(constant, str)]


def test_every_fragment_occurs_in_a_message():
    texts = [literal for path in (ROOT / "src").rglob("*.py") for literal in read_string_literals(path)]
    for path in (ROOT / "patches").glob("*.patch"):
        texts += re.findall(r'^\+\s+f?"(.+)"$', path.read_text(), re.MULTILINE)
    messages = "\n".join(texts)
    fragments = read_fragments()
    assert fragments
    assert [fragment for fragment in fragments if fragment not in messages] == []
