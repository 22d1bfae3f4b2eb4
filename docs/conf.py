"""Builds the manual from the Markdown pages and the installed fork's docstrings, without network access."""

import re
from importlib import metadata
from typing import Any

project = "Lightning that survives bad batches"
release = metadata.version("lightning")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
smartquotes = False  # so that a search for the text of a message finds it
myst_heading_anchors = 4  # the anchors that GitHub makes, so that a link works in both places

autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
python_use_unqualified_type_names = True
add_module_names = False

html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]


def _convert_external_links_to_downloads(app: Any, name: str, source: list[str]) -> None:
    source[0] = re.sub(r"\]\((\.\./[^)#]+)[^)]*\)", r"](path:\1)", source[0])


def setup(app: Any) -> None:
    app.connect("source-read", _convert_external_links_to_downloads)
