# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
import io
import logging
import re

import pytest

from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.demos.boring_classes import BoringModel
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks

pytest.importorskip("rich")

MESSAGE = "Saved " + "/directory" * 12
COLUMNS = 80


class AppendingTerminal(io.TextIOWrapper):
    """A file that several ranks append to, and that claims to be a terminal."""

    def __init__(self, path):
        super().__init__(path.open("ab", buffering=0), encoding="utf-8", write_through=True)

    def isatty(self):
        return True


def render_screen(path):
    """Returns the lines that a terminal shows after carriage returns, cursor-up and erase-line sequences."""
    lines = [""]
    row = 0
    for chunk in re.findall(r"\x1b\[[\d;?]*[a-zA-Z]|[\r\n]|[^\x1b\r\n]+", path.read_bytes().decode()):
        if chunk == "\n":
            row += 1
            lines += [""] * (row + 1 - len(lines))
        elif chunk == "\x1b[1A":
            row -= 1
        elif chunk in ("\r", "\x1b[2K"):  # both bars overwrite the whole line after a carriage return
            lines[row] = ""
        elif not chunk.startswith("\x1b"):
            lines[row] += chunk
    return lines


class WarningModel(BoringModel):
    """Logs enough metrics to wrap the progress bar, and `MESSAGE` on its last rank."""

    def training_step(self, batch, batch_idx):
        self.log_dict({f"training_metric_{index}": 1.0 for index in range(4)}, prog_bar=True)
        bar = self.trainer.progress_bar_callback
        if isinstance(bar, RichProgressBar):
            bar.refresh(hard=True)
        self.trainer.strategy.barrier()
        if batch_idx == 2 and self.global_rank == self.trainer.world_size - 1:
            logging.getLogger("lightning.fabric.invalid_loss").warning(MESSAGE)
        self.trainer.strategy.barrier()
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("bar_name", ["rich", "tqdm"])
def test_message_stays_on_screen_on_its_own_line(bar_name, world_size, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(COLUMNS))
    monkeypatch.setenv("TERM", "xterm")
    path = tmp_path / "terminal"

    def fit_rank():
        terminal = AppendingTerminal(path)
        handler = logging.StreamHandler(terminal)
        monkeypatch.setattr("sys.stdout", terminal)
        monkeypatch.setattr(logging.getLogger("lightning.fabric"), "handlers", [handler])
        monkeypatch.setattr(logging.getLogger("lightning.fabric"), "propagate", False)
        bar = RichProgressBar(console_kwargs={"width": COLUMNS}) if bar_name == "rich" else TQDMProgressBar()
        options = {"enable_progress_bar": True, "limit_train_batches": 4, "limit_val_batches": 0}
        create_test_trainer(world_size, callbacks=bar, **options).fit(WarningModel())
        assert handler.filters == []

    run_on_ranks(world_size, fit_rank)
    assert render_screen(path).count(MESSAGE) == 1


def test_handler_that_writes_to_a_file_is_unchanged(monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(logging.getLogger("lightning.fabric"), "handlers", [logging.StreamHandler(stream)])
    options = {"enable_progress_bar": True, "limit_train_batches": 4, "limit_val_batches": 0}
    create_test_trainer(1, callbacks=RichProgressBar(), **options).fit(WarningModel())
    assert stream.getvalue() == f"{MESSAGE}\n"
