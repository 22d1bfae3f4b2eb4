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
import json
import random
from pathlib import Path

import fsspec
import pytest

from lightning.pytorch.callbacks import InvalidBatchRecorder

summarize = InvalidBatchRecorder.summarize


def create_line(indices, reason="nan", epoch=0, **fields):
    line = {"stage": "train", "epoch": epoch, "reason": reason, "error": None, "indices": indices}
    return {**line, "base_indices": indices, **fields}


def write_lines(directory, lines, rank=0):
    with fsspec.open(f"{directory}/lost-v1-rank={rank}.jsonl", "wt") as file:
        file.writelines(f"{json.dumps(line)}\n" for line in lines)


def generate_batches(length, batch_size, num_epochs, shuffle=True):
    """Yields `(epoch, indices)` for each batch of a run."""
    rng = random.Random(0)
    order = list(range(length))
    for epoch in range(num_epochs):
        if shuffle:
            rng.shuffle(order)
        yield from ((epoch, order[start : start + batch_size]) for start in range(0, length, batch_size))


def create_run_lines(bad_indices, batches):
    return [create_line(batch, epoch=epoch) for epoch, batch in batches if not set(bad_indices).isdisjoint(batch)]


@pytest.mark.parametrize(
    ("length", "batch_size", "num_epochs", "bad_count"),
    [(96, 4, 4, 6), (96, 4, 3, 1), (20_000, 32, 3, 20), (20_000, 8, 2, 10), (200, 8, 1500, 3)],
)
def test_shuffled_epochs_identify_exactly_the_bad_samples(length, batch_size, num_epochs, bad_count, tmp_path):
    bad_indices = sorted(random.Random(1).sample(range(length), bad_count))
    lines = create_run_lines(bad_indices, generate_batches(length, batch_size, num_epochs))
    write_lines(tmp_path, lines[::2], rank=0)
    write_lines(tmp_path, lines[1::2], rank=10)
    assert summarize(tmp_path).suspect_indices == bad_indices


def test_string_and_very_large_indices(tmp_path):
    keys = [[f"key-{index}", 2**70 + index, index][index % 3] for index in range(96)]
    batches = ((epoch, [keys[index] for index in batch]) for epoch, batch in generate_batches(96, 4, 8))
    write_lines(tmp_path, create_run_lines(keys[:3], batches))
    assert summarize(tmp_path).suspect_indices == [2, 2**70 + 1, "key-0"]


def test_interrupted_last_epoch_and_repeated_batches(tmp_path):
    bad_indices = list(range(50, 2000, 200))
    lines = create_run_lines(bad_indices, generate_batches(2000, 8, 4))[:-6]
    write_lines(tmp_path, lines + lines[:5])
    assert summarize(tmp_path).suspect_indices == bad_indices


@pytest.mark.parametrize(("num_epochs", "shuffle"), [(1, True), (5, False)])
def test_no_suspect_without_evidence(num_epochs, shuffle, tmp_path):
    write_lines(tmp_path, create_run_lines([41], generate_batches(96, 4, num_epochs, shuffle)) * 2)
    assert summarize(tmp_path).suspect_indices == []
    assert "No suspect sample" in str(summarize(tmp_path))


@pytest.mark.parametrize("failure_rate", [0.02, 0.2, 1])
@pytest.mark.parametrize("num_epochs", [2, 10])
def test_failures_that_do_not_depend_on_the_data_give_no_suspect(failure_rate, num_epochs, tmp_path):
    rng = random.Random(1)
    batches = generate_batches(4000, 4, num_epochs)
    write_lines(tmp_path, [create_line(batch, epoch=epoch) for epoch, batch in batches if rng.random() < failure_rate])
    assert summarize(tmp_path).suspect_indices == []


def test_bad_gradient_is_attributed_within_its_whole_window(tmp_path):
    lines = [
        create_line([index], "nonfinite_gradient", epoch, global_step=step)
        for step, (epoch, window) in enumerate(generate_batches(500, 10, 3))
        if 7 in window
        for index in window
    ]
    write_lines(tmp_path, lines)
    assert summarize(tmp_path).suspect_indices == [7]


def test_lines_about_one_sample_are_kept_apart_by_stage_and_loader(tmp_path):
    lines = [
        create_line(["key"], "unreadable"),
        create_line([9], "worker_died"),
        create_line([1], "nan"),
        create_line([2], "zero_weight"),
        create_line([3], "spike"),
        create_line([4, 5], "worker_died"),
        create_line(["first", "second"], "inf"),
        create_line(None),
        create_line([6], "unreadable", dataloader_idx=1),
        create_line([7], "unreadable", stage="validate"),
    ]
    write_lines(tmp_path, lines)
    summary = summarize(tmp_path)
    assert summary.suspect_indices == [1, 9, "key"]
    assert summary.get_suspect_indices("train", dataloader_idx=1) == [6]
    assert summary.get_suspect_indices("validate") == [7]
    assert summary.get_suspect_indices("test") == []
    with pytest.raises(ValueError, match="`stage='val'` is not a stage"):
        summary.get_suspect_indices("val")


def test_table_on_an_fsspec_file_system(tmp_path):
    directory = f"memory://{tmp_path}/layers=[2,4]"
    lines = [create_line([0], "unreadable", stage="test", error="OSError: truncated", sample_ids=["a.png"])]
    lines += [create_line([index], "unreadable", error="OSError: " + "x" * 100) for index in range(12)]
    write_lines(directory, [*lines, create_line([20, 21])])
    assert str(summarize(directory)).splitlines() == [
        "stage  reason      count  first error",
        f"train  unreadable     12  OSError: {'x' * 51}...",
        "train  nan             1",
        "test   unreadable      1  OSError: truncated",
        "Suspect indices (train): 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, and 2 more",
        "Suspect indices (test): 0 (a.png)",
    ]


def test_log_of_an_earlier_release():
    """Its lines have neither `global_step` nor `sample_ids`, and a record lies beside it."""
    summary = summarize(Path(__file__).parent / "format_3")
    assert summary.counts == {("train", "unreadable"): 1, ("train", "nan"): 1}
    assert summary.suspects == {("train", 0): {2: None}}


def test_malformed_lines_are_skipped_and_counted(tmp_path):
    write_lines(tmp_path, [create_line([1], "unreadable"), [], {"stage": "train"}])
    with (tmp_path / "lost-v1-rank=0.jsonl").open("ab") as file:
        file.write(b'\n{"stage": "tr\xff')
    summary = summarize(tmp_path)
    assert summary.suspect_indices == [1]
    assert "Malformed lines that were skipped: 4" in str(summary)


def test_missing_directory_and_file_path(tmp_path):
    summary = summarize(tmp_path / "missing")
    assert (summary.counts, summary.suspect_indices) == ({}, [])
    assert str(summary) == f"No invalid batch or unreadable sample is logged in {tmp_path / 'missing'}."
    write_lines(tmp_path, [])
    with pytest.raises(NotADirectoryError, match="Pass the `dirpath`"):
        summarize(tmp_path / "lost-v1-rank=0.jsonl")
