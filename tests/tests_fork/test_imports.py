import pytest

from tools.common import ForkError, write_tree
from tools.imports import check_imports

MODULES = {
    "src/lightning/fabric/guard/__init__.py": b"from lightning.fabric.guard.status import Status\n",
    "src/lightning/fabric/guard/status.py": b"import torch\n",
    "src/lightning/pytorch/loop.py": b"from lightning.fabric.guard import Status, status\n",
}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import lightning.pytorch as pl", "must work without the `Trainer`"),
        ("from lightning import pytorch", "must work without the `Trainer`"),
        ("from lightning.fabric import guard", "form a cycle"),
        ("if TYPE_CHECKING:\n    from lightning.fabric.guard import Guard", "form a cycle"),
    ],
)
def test_forbidden_import_raises(tmp_path, statement, message):
    write_tree(MODULES, tmp_path)
    check_imports(tmp_path)
    (tmp_path / "src/lightning/fabric/guard/status.py").write_text(statement)
    with pytest.raises(ForkError, match=message):
        check_imports(tmp_path)
