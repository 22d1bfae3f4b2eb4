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
"""An epoch that continues on another number of ranks, or with another batch size, leaves out no sample."""

import json
import os
import random
import subprocess
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from tests_fabric.helpers.ranks import find_free_port
from torch.utils.data import DataLoader, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks

SAMPLE_COUNT = 120  # divisible by each world size, so that no sampler pads
DATASET = range(SAMPLE_COUNT)
LOADERS = {
    "sequential": lambda batch_size: DataLoader(DATASET, batch_size),
    "shuffled": lambda batch_size: DataLoader(DATASET, batch_size, shuffle=True),
    "generator": lambda batch_size: DataLoader(DATASET, batch_size, shuffle=True, generator=create_generator()),
    "subset": lambda batch_size: DataLoader(DATASET, batch_size, sampler=SubsetRandomSampler(DATASET)),
    "stateful": lambda batch_size: StatefulDataLoader(DATASET, batch_size),
    "worker": lambda batch_size: DataLoader(DATASET, batch_size, shuffle=True, num_workers=1),
    "persistent": lambda batch_size: DataLoader(
        DATASET, batch_size, shuffle=True, num_workers=1, persistent_workers=True, generator=create_generator()
    ),
}


def create_generator():
    return torch.Generator().manual_seed(torch.initial_seed())


class Layout(NamedTuple):
    world_size: int
    batch_size: int
    accumulation: int = 1

    @property
    def window_sample_count(self):
        return self.world_size * self.batch_size * self.accumulation


class RecordingModel(LightningModule):
    """Records the epoch and the index of each sample. It ends the run after `step_count` optimizer steps."""

    def __init__(self, step_count):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.step_count = step_count
        self.samples = []

    def on_train_start(self):
        if self.step_count is not None:
            self.trainer.fit_loop.epoch_loop.max_steps = self.global_step + self.step_count

    def training_step(self, batch):
        self.samples += [(self.current_epoch, index) for index in batch.tolist()]
        return self.layer(batch.float()[:, None]).tanh().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit_segment(
    directory, loader_name, layout, step_count=None, seed=0, seed_offset=0, drop_last=False, **trainer_options
):
    """Resumes from the last checkpoint. Returns the samples of all ranks, and rank 0's warning about the resume."""

    def fit_rank():
        seed_everything(seed + seed_offset * int(os.environ["LOCAL_RANK"]))
        checkpoint = ModelCheckpoint(directory, every_n_train_steps=1, save_top_k=0, save_last=True)
        options = {"callbacks": checkpoint, "enable_checkpointing": True, "use_distributed_sampler": True}
        options.update(trainer_options)
        trainer = create_test_trainer(
            layout.world_size, max_epochs=3, accumulate_grad_batches=layout.accumulation, **options
        )
        model = RecordingModel(step_count)
        loader = LOADERS[loader_name](layout.batch_size)
        loader.batch_sampler.drop_last = drop_last
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(model, loader, ckpt_path="last")
        return model.samples, " ".join(str(item.message) for item in caught if "You're resuming" in str(item.message))

    results = run_on_ranks(layout.world_size, fit_rank)
    return [sample for samples, _ in results for sample in samples], results[0][1]


def assert_covers_all_epochs(samples, max_repeat_count):
    assert set(samples) == {(epoch, index) for epoch in range(3) for index in DATASET}
    assert len(samples) - len(set(samples)) <= max_repeat_count


@pytest.mark.parametrize("loader_name", LOADERS)
@pytest.mark.parametrize("first_world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_three_layouts_in_one_epoch(tmp_path, loader_name, first_world_size):
    first = Layout(first_world_size, 10 // first_world_size)
    second = Layout(3 - first_world_size, 3, accumulation=2)
    third = Layout(1, 7)
    samples, _ = fit_segment(tmp_path, loader_name, first, step_count=12 + 5, seed=1)
    repeat_count = 0
    for seed, layout, step_count in [(2, second, 2), (3, third, None)]:
        new_samples, warning = fit_segment(tmp_path, loader_name, layout, step_count, seed)
        repeated = set(samples) & set(new_samples)
        assert len(repeated) < layout.window_sample_count
        assert f"leaves out no sample, and repeats {len(repeated)}." in warning
        repeat_count += len(repeated)
        samples += new_samples
    assert_covers_all_epochs(samples, repeat_count)


@pytest.mark.parametrize("loader_name", ["shuffled", "subset"])
def test_ranks_with_different_seeds_get_no_promise_of_coverage(tmp_path, loader_name):
    samples, _ = fit_segment(tmp_path, loader_name, Layout(2, 10), step_count=3, seed_offset=1)
    for layout, step_count in [(Layout(1, 10), 2), (Layout(1, 20), None)]:
        new_samples, warning = fit_segment(tmp_path, loader_name, layout, step_count)
        assert "had drawn different sample orders" in warning
        assert "leaves out no sample" not in warning
        samples += new_samples
    assert {index for epoch, index in samples if epoch == 0} < set(DATASET)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_random_layouts_and_stops(tmp_path, seed):
    draw = random.Random(seed)
    loader_name = draw.choice(["sequential", "shuffled", "generator", "subset"])
    samples = []
    max_repeat_count = 0
    for step_count in [draw.randint(1, 6), draw.randint(1, 6), draw.randint(1, 6), None]:
        layout = Layout(draw.randint(1, 3), draw.randint(2, 12), draw.randint(1, 3))
        samples += fit_segment(tmp_path, loader_name, layout, step_count, draw.randrange(100))[0]
        max_repeat_count += layout.window_sample_count - 1
    assert_covers_all_epochs(samples, max_repeat_count)


@pytest.mark.parametrize(("saved", "resumed"), [(Layout(2, 20), Layout(1, 8)), (Layout(1, 40), Layout(2, 30))])
@pytest.mark.parametrize("step_count", [1, 3], ids=["first_batch", "last_batch"])
def test_stop_at_either_end_of_an_epoch(tmp_path, saved, resumed, step_count):
    samples, _ = fit_segment(tmp_path, "shuffled", saved, step_count)
    samples += fit_segment(tmp_path, "shuffled", resumed)[0]
    assert_covers_all_epochs(samples, resumed.window_sample_count - 1 if step_count == 1 else 0)


@pytest.mark.parametrize(
    ("options", "step_count", "resumed", "expected_indices"),
    [
        ({"limit_train_batches": 10}, 9, Layout(1, 2, accumulation=2), range(45, 49)),
        ({"drop_last": True}, 23, Layout(1, 50), range(70, 120)),
    ],
    ids=["limit_train_batches", "drop_last"],
)
def test_epoch_that_now_ends_before_the_saved_position(tmp_path, options, step_count, resumed, expected_indices):
    earlier_samples, _ = fit_segment(tmp_path, "sequential", Layout(1, 5), step_count, **options)
    samples, warning = fit_segment(tmp_path, "sequential", resumed, **options)
    assert [index for epoch, index in samples if epoch == 0] == list(expected_indices)
    assert f"repeats {len(set(samples) & set(earlier_samples))}." in warning


def test_stateful_loader_of_equal_length_starts_the_next_epoch_at_its_beginning(tmp_path):
    fit_segment(tmp_path, "stateful", Layout(2, 20), step_count=3)
    samples, _ = fit_segment(tmp_path, "stateful", Layout(1, 40))
    assert samples == [(epoch, index) for epoch in (1, 2) for index in DATASET]


@pytest.mark.parametrize("saved", [Layout(1, 40), Layout(2, 20)])
def test_validation_follows_a_save_in_the_last_batch(tmp_path, saved):
    class ValidatingModel(RecordingModel):
        def validation_step(self, batch):
            self.samples.append((self.current_epoch, "validation"))

    def fit_rank(layout, ckpt_path):
        checkpoint = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        options = {"callbacks": checkpoint, "enable_checkpointing": True, "use_distributed_sampler": True}
        trainer = create_test_trainer(layout.world_size, max_epochs=2, num_sanity_val_steps=0, **options)
        model = ValidatingModel(None)
        trainer.fit(model, DataLoader(DATASET, layout.batch_size), DataLoader([0]), ckpt_path=ckpt_path)
        return model.samples

    run_on_ranks(saved.world_size, lambda: fit_rank(saved, None))
    (samples,) = run_on_ranks(1, lambda: fit_rank(Layout(1, 30), tmp_path / "step=3.ckpt"))
    assert samples == [(0, "validation"), *((1, index) for index in DATASET), (1, "validation")]


def test_second_resume_with_the_same_layout_is_exact(tmp_path):
    def fit_segments(directory, step_counts):
        fit_segment(directory, "shuffled", Layout(1, 10), step_count=2)
        return [fit_segment(directory, "shuffled", Layout(1, 6), step_count) for step_count in step_counts]

    ((expected_samples, _),) = fit_segments(tmp_path / "once", [None])
    (earlier_samples, _), (later_samples, warning) = fit_segments(tmp_path / "twice", [4, None])
    assert earlier_samples + later_samples == expected_samples
    assert warning == ""


TORCHRUN_SCRIPT = """
import json, os, signal, sys
import lightning.pytorch as pl
import torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.batch_count = 0

    def training_step(self, batch):
        with open(f"samples-{self.global_rank}.jsonl", "a") as file:
            print(json.dumps(batch.tolist()), file=file)
        self.batch_count += 1
        if self.batch_count == int(sys.argv[1]) and self.global_rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.layer(batch.float()[:, None]).tanh().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

trainer = pl.Trainer(
    accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), max_epochs=1, logger=False, enable_progress_bar=False,
    callbacks=[pl.callbacks.OnExceptionCheckpoint(".")],
)
trainer.fit(Model(), torch.utils.data.DataLoader(range(120), batch_size=4, shuffle=True), ckpt_path="last")
"""


@pytest.mark.slow
def test_preempted_job_under_torchrun_on_two_three_and_one_ranks(tmp_path):
    (tmp_path / "train.py").write_text(TORCHRUN_SCRIPT)
    for world_size, signalled_batch in [(2, 4), (3, 3), (1, 0)]:
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
        address = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
        result = subprocess.run(
            [*launcher, *address, "train.py", str(signalled_batch)],
            cwd=tmp_path,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (tmp_path / "on_exception.ckpt").exists() == bool(signalled_batch), result.stderr
    lines = [line for path in tmp_path.glob("samples-*.jsonl") for line in path.read_text().splitlines()]
    counts = Counter(index for line in lines for index in json.loads(line))
    assert set(counts) == set(DATASET)
    assert counts.total() - SAMPLE_COUNT == 8  # 32 samples were consumed, and three ranks take 12 per step
