"""Runs the opening examples of the manual's look-up pages, and compares their tables with the code."""

import json
import re
from dataclasses import fields

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.fabric.utilities import InvalidLossPolicy, InvalidLossStats
from lightning.pytorch.callbacks import InvalidBatchRecorder
from tests_fork.test_docs import (
    EMPTY_BATCH,
    ROOT,
    create_batch_with_nan_sample,
    create_valid_batch,
    execute_snippets,
    fit_on_two_ranks,
    read_guide_example,
    read_snippet,
)
from tests_pytorch.helpers.ranks import QUIET_OPTIONS, create_test_trainer, run_on_ranks
from tests_pytorch.helpers.sharding import needs_cpu_fsdp2


def read_table_keys(page, heading):
    """Returns the names in the first column of the first table after `heading`."""
    section = (ROOT / page).read_text("utf-8").partition(f"{heading}\n")[2]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE).group()
    return {name for row in table.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])}


def test_reference_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = execute_snippets(read_snippet("docs/reference.md", "def on_invalid_loss"))
    assert namespace["trainer"].global_step == 2
    assert "1 {0: 'nan'}" in capsys.readouterr().out


def test_logging_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = execute_snippets(read_snippet("docs/logging.md", "evaluation=True"))
    assert namespace["results"] == [{"val_loss": 2.0}]


def test_dummy_batch_reaches_the_collective():
    def job():
        namespace = execute_snippets(read_guide_example(), read_snippet("docs/limits.md", "self.all_gather"))
        model = type("Gathering", (namespace["Model"],), {"training_step": namespace["training_step"]})()
        return fit_on_two_ranks(model, create_valid_batch(), EMPTY_BATCH, invalid_loss_strategy="never_skip")

    assert run_on_ranks(2, job) == [(1, 0, 1)] * 2


@needs_cpu_fsdp2
def test_sharding_example():
    def job():
        train = execute_snippets(read_snippet("docs/sharding.md", "class ShardedModel"))["train"]
        masked_batch = (torch.randn(4, 4), torch.full((4,), -100))
        # The distributed sampler gives the masked batch to one of the two ranks.
        loader = DataLoader([create_valid_batch()] * 3 + [masked_batch], batch_size=None)
        stats = train(loader, accelerator="cpu", max_epochs=1, **QUIET_OPTIONS)
        return dict(stats.by_reason), stats.skipped_updates, stats.reweighted_updates

    assert run_on_ranks(2, job) == [({"zero_weight": 1}, 0, 1)] * 2


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("## The setting", {field.name for field in fields(InvalidLossPolicy)}),
        ("## Counts", set(vars(InvalidLossStats()))),
    ],
)
def test_reference_table_lists_every_attribute(heading, names):
    assert read_table_keys("docs/reference.md", heading) == names


def test_diagnosis_tables_list_the_stored_keys(tmp_path):
    model = execute_snippets(read_guide_example())["Model"]()
    trainer = create_test_trainer(1, callbacks=[InvalidBatchRecorder(tmp_path)])
    trainer.fit(model, DataLoader([create_valid_batch(), create_batch_with_nan_sample()], batch_size=None))

    (record_path,) = tmp_path.glob("*.pt")
    assert read_table_keys("docs/diagnosis.md", "## Record format") == InvalidBatchRecorder.load(record_path).keys()
    line = json.loads((tmp_path / "lost-v1-rank=0.jsonl").read_text("utf-8"))
    assert read_table_keys("docs/diagnosis.md", "## The list of what was lost") == {*line, "dataloader_idx"}
