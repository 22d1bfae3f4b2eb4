"""Loads the shared build hooks, which lie two folders up in a checkout and beside this file in an sdist."""

import runpy
from pathlib import Path

_here = Path(__file__).resolve().parent
_root = _here if (_here / "tools").is_dir() else _here.parents[1]
_hooks = runpy.run_path(str(_root / "tools" / "hatch_build.py"))
get_build_hook = _hooks["get_build_hook"]
get_metadata_hook = _hooks["get_metadata_hook"]
