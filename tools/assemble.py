"""Applies the patches to an upstream wheel, and adds the files of `src/`."""

import shutil
from pathlib import Path

from tools.common import ForkError, Tree, write_tree
from tools.editable import to_standalone
from tools.patches import apply_series, read_series
from tools.upstream import PROJECTS, Wheel, load_pinned_wheel

NOTICE = b"# Changed by the invalid-loss fork of Lightning. This is not the file that upstream released.\n"


def read_source_modules(root: Path, upstream: Tree) -> Tree:
    """Returns the files under `src/`. Raises `ForkError` if one shadows a module of `upstream`."""
    modules = {file.relative_to(root / "src").as_posix(): file.read_bytes() for file in (root / "src").rglob("*.py")}
    upstream_module_names = {get_module_name(path) for path in upstream}
    if shadowing_paths := sorted(path for path in modules if get_module_name(path) in upstream_module_names):
        raise ForkError(
            f"src/{shadowing_paths[0]} hides a module of upstream. Rename it, or make the change in a patch."
        )
    return modules


def get_patched_files(root: Path, name: str) -> Tree:
    """Returns upstream's files that the patches change, each with a notice that says so."""
    upstream = load_pinned_wheel(root, "lightning").files
    patched = apply_series(read_series(root), upstream)
    changed_files = {path: NOTICE + content for path, content in patched.items() if content != upstream[path]}
    if name == "lightning":
        return changed_files
    verify_mirror(load_pinned_wheel(root, name), {path: upstream[path] for path in changed_files})
    return _convert_tree_to_standalone(changed_files)


def verify_mirror(standalone: Wheel, originals: Tree) -> None:
    """Raises `ForkError` unless `standalone` differs from `originals` only in its import names.

    One series of patches can serve both distributions only under this condition.

    """
    for path, content in _convert_tree_to_standalone(originals).items():
        if standalone.files.get(path) != content:
            raise ForkError(
                f"{path} is not a renamed copy of the same file in `lightning`, so one patch cannot serve both."
            )


def assemble_distribution(root: Path, name: str, version: str, with_src: bool = True) -> Tree:
    """Returns every file of the forked distribution `name`."""
    wheel = load_pinned_wheel(root, name)
    if not version.startswith(f"{wheel.version}+"):
        raise ForkError(f"{PROJECTS[name]} builds {version}, but the pin is {wheel.version}. Use `make upgrade`.")
    tree = {**wheel.files, **get_patched_files(root, name)}
    tree.update({path: f"{version}\n".encode() for path in tree if path.endswith("version.info")})
    modules = read_source_modules(root, load_pinned_wheel(root, "lightning").files)
    if with_src:
        tree.update(modules if name == "lightning" else _convert_tree_to_standalone(modules))
    return tree


def get_editable_directory(root: Path, name: str) -> Path:
    return root / "build" / "editable" / name


def write_editable(root: Path, name: str, version: str) -> None:
    """Writes the patched upstream files that an editable install imports."""
    tree = assemble_distribution(root, name, version, with_src=False)
    shutil.rmtree(get_editable_directory(root, name), ignore_errors=True)
    write_tree(tree, get_editable_directory(root, name))


def get_module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _convert_tree_to_standalone(tree: Tree) -> Tree:
    return {_get_standalone_path(path): to_standalone(content) for path, content in tree.items()}


def _get_standalone_path(path: str) -> str:
    return path.replace("lightning/pytorch/", "pytorch_lightning/").replace("lightning/fabric/", "lightning_fabric/")
