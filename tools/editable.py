"""Serves the fork's own modules from `src/` in an editable install, new files and both import names included.

The editable wheel ships a copy of this file, so it imports nothing from `tools`.
"""

import re
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

_STANDALONE = {b"pytorch": b"pytorch_lightning", b"fabric": b"lightning_fabric"}


def to_standalone(source: bytes) -> bytes:
    """Rewrites source from the import names of `lightning` to those of `pytorch-lightning`."""
    return re.sub(rb"(?<![_/@])lightning\.(pytorch|fabric)(?![\w/])", lambda match: _STANDALONE[match[1]], source)


class _StandaloneLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Bypasses the bytecode cache, which holds this file under its other import name.
        return compile(to_standalone(self.get_data(self.path)), self.path, "exec", dont_inherit=True)


class _SourceFinder:
    def __init__(self, package: str, directory: Path) -> None:
        self.package = package
        self.directory = directory

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not fullname.startswith(f"{self.package}."):
            return None
        stem = self.directory.joinpath(*fullname.removeprefix(f"{self.package}.").split("."))
        loader = SourceFileLoader if self.package.startswith("lightning.") else _StandaloneLoader
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                # typeshed's protocol for loaders still requires `load_module`, which Python 3.15 has removed.
                return spec_from_file_location(fullname, file, loader=loader(fullname, str(file)))  # type: ignore[arg-type]
        return None


def install(package: str, directory: str) -> None:
    sys.meta_path.insert(0, _SourceFinder(package, Path(directory)))
