"""The rules for imports between the modules in `src/`."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from tools.assemble import get_module_name
from tools.common import ForkError


def check_imports(root: Path) -> None:
    """Raises `ForkError` if a Fabric module imports `lightning.pytorch`, or if the modules in `src/` form a cycle.

    Imports in functions and under `TYPE_CHECKING` count too.
    """
    source_directory = root / "src"
    imports = {
        get_module_name(file.relative_to(source_directory).as_posix()): _read_imports(file)
        for file in sorted(source_directory.rglob("*.py"))
    }
    for module, names in imports.items():
        if module.startswith("lightning.fabric") and any(name.startswith("lightning.pytorch") for name in names):
            raise ForkError(f"`{module}` imports `lightning.pytorch`, but Fabric must work without the `Trainer`.")

    # In `from package import name`, the name is either a module or an attribute of the package.
    graph = {
        module: {name if name in imports else name.rpartition(".")[0] for name in names}
        for module, names in imports.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = " imports ".join(f"`{module}`" for module in reversed(error.args[1]))
        raise ForkError(f"These imports form a cycle: {cycle}. Move what they share to another module.") from None


def _read_imports(file: Path) -> set[str]:
    """Returns the qualified names that `file` imports."""
    names: set[str] = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names
