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
"""Exact resuming never overrides the state that the program itself restores or edits."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info

from lightning.pytorch import LightningDataModule, LightningModule, seed_everything
from lightning.pytorch.callbacks import BackboneFinetuning, LambdaCallback, ModelCheckpoint
from tests_pytorch.helpers.ranks import create_test_trainer, run_on_ranks

pytestmark = pytest.mark.usefixtures("use_temporary_directory")


@pytest.fixture
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # `seed_everything` sets these
        monkeypatch.setenv(name, "0")
        monkeypatch.delenv(name)


class SampleRecorder(LightningModule):
    def __init__(self, edit_checkpoint=None):
        super().__init__()
        self.backbone = nn.Linear(1, 1)
        self.head = nn.Linear(1, 1)
        self.samples = []
        self.edit_checkpoint = edit_checkpoint

    def training_step(self, batch):
        self.samples += batch.flatten().tolist()
        return self.head(self.backbone(torch.ones(1, device=self.device))).sum()

    def on_load_checkpoint(self, checkpoint):
        if self.edit_checkpoint is not None:
            self.edit_checkpoint(checkpoint)

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.01)


class PositionLoader:
    position = 0

    def __len__(self):
        return 6

    def __iter__(self):
        for index in range(self.position % 6, 6):
            self.position = index + 1
            yield torch.tensor([index])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def fit(data, ckpt_path=None, module=None, save_step=None, callbacks=(), world_size=1, **options):
    """Returns the module after `fit`. With `save_step`, every such step is saved as `step=<n>.ckpt`."""
    module = module or SampleRecorder()
    if save_step is not None:
        callbacks = [*callbacks, ModelCheckpoint(".", "{step}", every_n_train_steps=save_step, save_top_k=-1)]
    has_checkpoints = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = create_test_trainer(
        world_size, callbacks=list(callbacks), enable_checkpointing=has_checkpoints, **options
    )
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return module


def reset_batch_progress(checkpoint):
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    for scope in ("total", "current"):
        progress[scope] = dict.fromkeys(progress[scope], 0)


def remove_loops(checkpoint):
    checkpoint["loops"] = None


def remove_loader_state(checkpoint):
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]


def replace_loader_state(checkpoint):
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [{"position": 1}]


@pytest.mark.parametrize("is_offline", [False, True], ids=["in the hook", "in the file"])
@pytest.mark.parametrize(
    ("edit_checkpoint", "create_loader", "expected"),
    [
        (reset_batch_progress, lambda: DataLoader(range(6)), [0, 1, 2, 3, 4, 5]),
        (remove_loops, lambda: DataLoader(range(6)), [0, 1, 2, 3, 4, 5]),
        (remove_loader_state, PositionLoader, [0, 1]),
        (replace_loader_state, PositionLoader, [1, 2]),
        (lambda checkpoint: checkpoint.pop("hyper_parameters", None), lambda: DataLoader(range(6)), [4, 5]),
    ],
)
def test_edit_of_checkpoint_is_followed(edit_checkpoint, create_loader, expected, is_offline):
    fit(create_loader(), save_step=4)
    if is_offline:
        checkpoint = torch.load("step=4.ckpt", weights_only=True)
        edit_checkpoint(checkpoint)
        torch.save(checkpoint, "step=4.ckpt")
    module = SampleRecorder(None if is_offline else edit_checkpoint)
    assert fit(create_loader(), "step=4.ckpt", module).samples == expected


def test_edit_of_checkpoint_without_checksum_is_followed():
    fit(PositionLoader(), save_step=4)
    checkpoint = torch.load("step=4.ckpt", weights_only=True)
    del checkpoint["loops"]["resume"]["checksum"]
    torch.save(checkpoint, "step=4.ckpt")
    assert fit(PositionLoader(), "step=4.ckpt", SampleRecorder(replace_loader_state)).samples == [1, 2]


def test_edit_on_one_rank_is_followed_on_all_ranks():
    def resume():
        fit(DataLoader(range(6)), save_step=4, world_size=2)
        module = SampleRecorder(reset_batch_progress if torch.distributed.get_rank() == 1 else None)
        return fit(DataLoader(range(6)), "step=4.ckpt", module, world_size=2, max_steps=6).samples

    assert run_on_ranks(2, resume) == [[0, 1], [0, 1]]


class OffsetDataModule(LightningDataModule):
    offset = 0

    def state_dict(self):
        return {"offset": self.trainer.global_step % 6}

    def load_state_dict(self, state):
        self.offset = state["offset"]

    def train_dataloader(self):
        return DataLoader(torch.arange(6).roll(-self.offset))


def test_datamodule_with_state_is_not_fast_forwarded(recwarn):
    fit(OffsetDataModule(), save_step=3, max_epochs=2)
    assert fit(OffsetDataModule(), "step=6.ckpt", max_epochs=2).samples == [0, 1, 2, 3, 4, 5]
    assert not [warning for warning in recwarn if "not exact" in str(warning.message)]
    with pytest.warns(UserWarning, match="`LightningDataModule` has a saved state"):
        assert fit(OffsetDataModule(), "step=3.ckpt").samples == [3, 4, 5]


def test_sampler_that_restores_its_generator_keeps_it():
    class ResumableSampler(Sampler):
        def __init__(self, start):
            self.start = start
            self.generator = torch.Generator().manual_seed(1)

        def __len__(self):
            return 8

        def __iter__(self):
            yield from torch.randperm(8, generator=self.generator).tolist()[self.start :]

    expected = fit(DataLoader(range(8), sampler=ResumableSampler(0)), save_step=3).samples
    assert fit(DataLoader(range(8), sampler=ResumableSampler(3)), "step=3.ckpt").samples == expected[3:]


class ShardDataModule(LightningDataModule):
    """Returns a shard of `2 + index` samples in each call."""

    def __init__(self, has_generator=False):
        super().__init__()
        self.has_generator = has_generator
        self.shard_index = 0
        self.call_count = 0

    def state_dict(self):
        return {"shard_index": self.shard_index}

    def load_state_dict(self, state):
        self.shard_index = state["shard_index"]

    def train_dataloader(self):
        shard = [self.shard_index] * (2 + self.shard_index)
        self.shard_index += 1
        self.call_count += 1
        return DataLoader(shard, generator=torch.Generator() if self.has_generator else None)


class EstimatingModule(SampleRecorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


@pytest.mark.parametrize("has_generator", [False, True])
def test_train_dataloader_is_not_called_for_finished_epoch(has_generator):
    options = {"reload_dataloaders_every_n_epochs": 1, "max_epochs": 4}
    fit(ShardDataModule(has_generator), callbacks=[ModelCheckpoint(".", "{step}", save_top_k=-1)], **options)
    datamodule = ShardDataModule(has_generator)
    assert fit(datamodule, "step=5.ckpt", **options).samples == [2] * 4 + [3] * 5
    assert datamodule.call_count == 2


@pytest.mark.parametrize("module_class", [SampleRecorder, EstimatingModule])
def test_no_shard_is_dropped_after_save_in_last_batch(module_class):
    options = {"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3}
    fit(ShardDataModule(), module=module_class(), save_step=5, **options)
    assert fit(ShardDataModule(), "step=5.ckpt", module_class(), **options).samples == [2] * 4


def create_stop_callback(global_step):
    """Returns a callback that ends the run after `global_step`, as `max_time` does."""

    def request_stop(trainer, *_):
        trainer.should_stop = trainer.global_step == global_step

    return LambdaCallback(on_train_batch_end=request_stop)


def stop_and_resume(create_datamodule, stop_step, is_saved_after_fit, max_epochs):
    """Returns the samples of the resumed run. Both runs reload their loaders in every epoch."""
    options = {"reload_dataloaders_every_n_epochs": 1, "max_epochs": max_epochs}
    callbacks = [create_stop_callback(stop_step), ModelCheckpoint(".", "stopped")]
    module = fit(create_datamodule(), callbacks=callbacks, **options)
    if is_saved_after_fit:
        module.trainer.save_checkpoint("stopped.ckpt")
    return fit(create_datamodule(), "stopped.ckpt", **options).samples


@pytest.mark.parametrize("is_saved_after_fit", [False, True])
@pytest.mark.parametrize("has_generator", [False, True])
def test_shards_stay_whole_after_a_stop_in_mid_epoch(has_generator, is_saved_after_fit):
    with pytest.warns(UserWarning, match="The rest of that epoch is left out"):
        samples = stop_and_resume(lambda: ShardDataModule(has_generator), 3, is_saved_after_fit, max_epochs=4)
    assert samples == [2] * 4 + [3] * 5


def test_no_shard_is_requested_after_a_stop_in_the_last_epoch():
    assert stop_and_resume(ShardDataModule, 3, is_saved_after_fit=True, max_epochs=2) == []


class ConsumedOffsetDataModule(LightningDataModule):
    """Changes its state in `train_dataloader` too, but can continue an epoch."""

    offset = 0

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]

    def train_dataloader(self):
        samples = torch.arange(6).roll(-self.offset)
        self.offset = 0
        return DataLoader(samples)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.offset = batch.item() + 1
        return batch


class EpochDataModule(LightningDataModule):
    """Has no state before the first call of `train_dataloader`, and leaves the position to its loader."""

    def state_dict(self):
        return {"epoch": self.epoch}

    def train_dataloader(self):
        self.epoch = self.trainer.current_epoch
        return PositionLoader()


@pytest.mark.parametrize("datamodule_class", [OffsetDataModule, ConsumedOffsetDataModule, EpochDataModule])
def test_stopped_epoch_continues_if_the_program_saves_its_position(datamodule_class):
    assert stop_and_resume(datamodule_class, 8, is_saved_after_fit=False, max_epochs=2) == [2, 3, 4, 5]


def test_estimated_stepping_batches_adds_no_call_of_train_dataloader():
    class RandomSplitModule(EstimatingModule):
        call_count = 0

        def train_dataloader(self):
            self.call_count += 1
            return DataLoader(torch.randperm(100)[:6], shuffle=True)

    expected = fit(None, module=RandomSplitModule(), save_step=2).samples
    module = fit(None, "step=2.ckpt", RandomSplitModule())
    assert (module.samples, module.call_count) == (expected[2:], 1)


def draw_sample():
    return torch.tensor([torch.rand((), dtype=torch.float64).item(), random.random(), np.random.rand()], dtype=float)


class RandomDataset:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return draw_sample()


class RandomStream(IterableDataset):
    def __iter__(self):
        return (draw_sample() for _ in range(4))


class SeededStream(IterableDataset):
    """Seeds a generator of its own, from the worker's seed or from the global RNG."""

    def __iter__(self):
        generator = random.Random(get_worker_info().seed if get_worker_info() else random.random())
        return (torch.tensor(generator.random(), dtype=float) for _ in range(4))


WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}


@pytest.mark.parametrize(
    ("dataset_class", "loader_options", "step"),
    [
        (RandomDataset, WORKERS, 2),
        (RandomDataset, {**WORKERS, "persistent_workers": True}, 4),
        (RandomStream, WORKERS, 2),
        (SeededStream, WORKERS, 2),
        (RandomStream, {}, 2),
        (SeededStream, {}, 2),
    ],
)
def test_randomly_drawn_samples_are_not_repeated(dataset_class, loader_options, step):
    def get_samples(ckpt_path=None, **options):
        seed_everything(1, workers=True, verbose=False)
        return fit(DataLoader(dataset_class(), **loader_options), ckpt_path, max_epochs=2, **options).samples

    samples = get_samples(save_step=step, max_steps=step) + get_samples(f"step={step}.ckpt")
    assert len(samples) == len(set(samples)) >= 8


@pytest.mark.parametrize("should_fail", [False, True])
def test_program_has_its_own_rng_state_after_fit(should_fail):
    def fail(*_):
        raise InterruptedError

    fit(DataLoader(range(6)), save_step=4)
    module = SampleRecorder()
    seed_everything(5, verbose=False)
    expected = draw_sample()
    seed_everything(5, verbose=False)
    if should_fail:
        with pytest.raises(InterruptedError):
            fit(DataLoader(range(6)), "step=4.ckpt", module, callbacks=[LambdaCallback(on_train_batch_end=fail)])
    else:
        fit(DataLoader(range(6)), "step=4.ckpt", module)
    assert torch.equal(draw_sample(), expected)


@pytest.mark.parametrize("frozen_name", ["head.bias", "backbone.bias"])
def test_parameter_that_program_freezes_stays_frozen_with_finetuning(frozen_name):
    fit(DataLoader(range(2)), callbacks=[BackboneFinetuning(1)], save_step=3, max_epochs=2)
    module = SampleRecorder()
    module.get_parameter(frozen_name).requires_grad_(False)
    fit(DataLoader(range(2)), "step=3.ckpt", module, callbacks=[BackboneFinetuning(1)], max_epochs=3)
    assert [name for name, parameter in module.named_parameters() if not parameter.requires_grad] == [frozen_name]


def test_backbone_that_is_frozen_in_both_runs_is_unfrozen_again():
    def create_module():
        module = SampleRecorder()
        module.backbone.requires_grad_(False)
        return module

    fit(DataLoader(range(2)), module=create_module(), callbacks=[BackboneFinetuning(1)], save_step=3, max_epochs=2)
    module = fit(DataLoader(range(2)), "step=3.ckpt", create_module(), callbacks=[BackboneFinetuning(1)], max_epochs=3)
    assert all(parameter.requires_grad for parameter in module.parameters())
