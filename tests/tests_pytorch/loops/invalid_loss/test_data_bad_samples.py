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
import logging
import math
import pickle
from dataclasses import replace

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader

from lightning.pytorch import Callback
from lightning.pytorch.utilities import CombinedLoader, InvalidLossPolicy
from lightning.pytorch.utilities.exceptions import InvalidLossError, MisconfigurationException
from tests_pytorch.helpers.faults import (
    FaultyModel,
    ManualFaultyModel,
    assert_matches_reference,
    assert_results_match,
    compute_reference,
    fit_schedule,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import ListLogger, assert_all_raise, run_on_ranks
from tests_pytorch.helpers.sharding import Case, ShardedModel, assert_cases_match_reference, needs_cpu_fsdp2
from tests_pytorch.helpers.unreadable_samples import UnreadableSampleModel, UnreadableSampleSchedule

ALL_ROWS = {0, 1, 2}
DROP_SCHEDULE = UnreadableSampleSchedule(
    "never_skip",
    {(1, 0): "none_batch", (0, 2): "nan_input", (0, 3): "none_batch"},
    window_size=2,
    unreadable={(1, 0): ALL_ROWS, (0, 1): {1}, (0, 3): ALL_ROWS, (1, 5): {0, 2}},
    outages={(1, 4): 3},
)
REPLACE_SCHEDULE = UnreadableSampleSchedule(
    "never_skip", {(0, 2): "nan_input"}, mode="replace", unreadable={(0, 0): {0, 1}, (1, 4): {0, 2}}
)
SINGLE_RANK_SCHEDULE = UnreadableSampleSchedule(
    "never_skip", {(0, 2): "none_batch"}, world_size=1, batch_count=4, unreadable={(0, 1): {1}, (0, 2): ALL_ROWS}
)


class ManualModel(ManualFaultyModel, UnreadableSampleModel):
    pass


class ShardedDamagedModel(UnreadableSampleModel, ShardedModel):
    pass


class EvaluatingModel(UnreadableSampleModel):
    val_dataloader = test_dataloader = UnreadableSampleModel.train_dataloader

    def validation_step(self, batch):
        self.log("mean", batch.mean(), sync_dist=True)
        self.net(batch)

    test_step = validation_step


class ShardedEvaluatingModel(EvaluatingModel, ShardedModel):
    pass


def compute_mean(schedule):
    return torch.cat([
        schedule.get_batch(rank, index) for rank in range(schedule.world_size) for index in range(schedule.batch_count)
    ]).mean()


@pytest.mark.parametrize(
    ("schedule", "model_cls"),
    [
        (DROP_SCHEDULE, type("Model", (UnreadableSampleModel,), {"worker_count": 1})),
        (replace(DROP_SCHEDULE, strategy="skip_if_any", window_size=1), UnreadableSampleModel),
        (REPLACE_SCHEDULE, ManualModel),
    ],
)
def test_optimizer_steps_use_only_the_readable_samples(schedule, model_cls):
    assert_matches_reference(schedule, model_cls, invalid_loss_strategy=schedule.create_policy())


@needs_cpu_fsdp2
def test_sharded_model_matches_the_reference():
    schedules = {"drop": DROP_SCHEDULE, "replace": REPLACE_SCHEDULE}
    assert_cases_match_reference({
        name: Case(
            schedule,
            model_cls=ShardedDamagedModel,
            options=lambda schedule=schedule: {"invalid_loss_strategy": schedule.create_policy()},
        )
        for name, schedule in schedules.items()
    })


def test_loss_weight_overrides_the_sample_count():
    class EqualWeightModel(UnreadableSampleModel):
        def training_step(self, batch, batch_idx):
            return {"loss": self.net(batch), "loss_weight": 1}

    schedule = replace(SINGLE_RANK_SCHEDULE, faults={}, unreadable={(0, 1): {0, 1}}, window_size=2)
    assert_results_match(
        [fit_schedule(schedule, EqualWeightModel, invalid_loss_strategy=schedule.create_policy())],
        fit_schedule(schedule),
    )


def test_clean_run_has_identical_weights_and_collective_count():
    schedule = UnreadableSampleSchedule("never_skip")

    class CollectiveCountingModel(UnreadableSampleModel):
        def on_train_batch_end(self, *_):
            self.observations.append(torch.distributed.group.WORLD._get_sequence_number_for_group())

    def run_rank():
        results = [
            fit_schedule(schedule, CollectiveCountingModel, invalid_loss_strategy=setting)
            for setting in ("never_skip", schedule.create_policy())
        ]
        return [(result.weights.tolist(), result.observations[-1] - result.observations[0]) for result in results]

    for without, with_option in run_on_ranks(2, run_rank):
        assert with_option == without


def test_dropped_samples_are_logged_summarized_and_checkpointed(caplog, monkeypatch, tmp_path):
    for name in ("lightning.fabric", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])
    schedule = replace(SINGLE_RANK_SCHEDULE, epoch_count=2)
    logger = ListLogger()
    trainer = schedule.create_trainer(invalid_loss_strategy=schedule.create_policy(), logger=logger)
    trainer.fit(UnreadableSampleModel(schedule))
    assert "Rank 0 cannot read sample 9 of `train_dataloader`, and drops it: `JSONDecodeError: " in caplog.text
    assert caplog.messages[-1].startswith(
        "Unreadable samples were dropped or replaced 8 times. Their indices: 9, 16, 17, 18 of `train_dataloader` (such"
    )
    assert list(logger.get_column("invalid_loss/dropped_samples").values())[-1] == 8
    assert trainer.invalid_loss_stats.by_reason == {"unreadable": 2}

    trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = replace(schedule, epoch_count=3)
    trainer = resumed.create_trainer(invalid_loss_strategy=schedule.create_policy())
    trainer.fit(UnreadableSampleModel(resumed), ckpt_path=tmp_path / "last.ckpt")
    assert trainer.invalid_loss_stats.dropped_samples == 12


def test_dropped_samples_count_towards_max_invalid_fraction():
    schedule = UnreadableSampleSchedule("never_skip", unreadable={(1, index): {0} for index in range(6)})
    policy = schedule.create_policy(max_invalid_fraction=0.015)
    assert_all_raise(
        2,
        lambda: fit_schedule(schedule, UnreadableSampleModel, invalid_loss_strategy=policy),
        "InvalidLossError",
        "batch 4: rank 1 had 1.66667 invalid batches among its last 100, counting unreadable samples",
    )


def test_max_invalid_fraction_loads_the_old_string_format():
    trainer = SINGLE_RANK_SCHEDULE.create_trainer(
        invalid_loss_strategy=SINGLE_RANK_SCHEDULE.create_policy(max_invalid_fraction=0.02)
    )
    trainer._invalid_loss_connector.history.load_state_dict({
        "invalid_loss_details": {"memory": {"invalid_slots": {0: "x.x."}}}
    })
    with pytest.raises(InvalidLossError, match="batch 1: rank 0 had 2.33333 invalid batches"):
        trainer.fit(UnreadableSampleModel(SINGLE_RANK_SCHEDULE))


def test_outage_timeout_on_one_rank_raises_on_all_ranks():
    def run_rank():
        messages = []
        for model_cls, stage in ((UnreadableSampleModel, "fit"), (ManualModel, "fit"), (EvaluatingModel, "validate")):
            for index in (0, 3):
                schedule = replace(REPLACE_SCHEDULE, faults={}, unreadable={}, outages={(1, index): math.inf})
                with pytest.raises(InvalidLossError) as raised:
                    getattr(
                        schedule.create_trainer(invalid_loss_strategy=schedule.create_policy(outage_seconds=0)), stage
                    )(model_cls(schedule))
                messages.append(str(raised.value))
        return messages

    first, second = run_on_ranks(2, run_rank)
    assert first == second
    assert all("on rank 1, in `" in message and "`OSError: stale file handle`" in message for message in first)


@needs_cpu_fsdp2
def test_sharded_evaluation_drops_samples_and_outage_raises():
    def run_rank():
        trainer, model = Case(DROP_SCHEDULE, model_cls=ShardedEvaluatingModel).build(
            invalid_loss_strategy=DROP_SCHEDULE.create_policy()
        )
        mean = trainer.validate(model, verbose=False)[0]["mean"]
        schedule = replace(DROP_SCHEDULE, outages={(0, 0): math.inf, (1, 0): math.inf})
        with pytest.raises(InvalidLossError, match="stale file handle"):
            Case(schedule, model_cls=ShardedDamagedModel).fit(
                invalid_loss_strategy=schedule.create_policy(outage_seconds=0)
            )
        return mean

    assert run_on_ranks(2, run_rank) == [pytest.approx(compute_mean(DROP_SCHEDULE).item())] * 2


@pytest.mark.parametrize("schedule", [SINGLE_RANK_SCHEDULE, DROP_SCHEDULE])
def test_evaluation_drops_under_either_option(schedule):
    def run_rank():
        trainer = schedule.create_trainer(invalid_loss_strategy=InvalidLossPolicy(bad_samples="replace"))
        return trainer.test(EvaluatingModel(schedule), verbose=False)[0][
            "mean"
        ], trainer.invalid_loss_stats.dropped_samples

    assert (
        run_on_ranks(schedule.world_size, run_rank)
        == [(pytest.approx(compute_mean(schedule).item()), schedule.count_dropped_samples())] * schedule.world_size
    )


def test_validation_in_fit_warns_and_the_sanity_check_is_not_counted():
    class Model(EvaluatingModel):
        on_train_end = FaultyModel.on_train_end

    trainer = SINGLE_RANK_SCHEDULE.create_trainer(
        invalid_loss_strategy=SINGLE_RANK_SCHEDULE.create_policy(), num_sanity_val_steps=3
    )
    with pytest.warns(UserWarning, match="exclude 4 samples that cannot be read: 9, 16, 17, 18 of `val_dataloader`"):
        trainer.fit(Model(SINGLE_RANK_SCHEDULE))
    assert trainer.invalid_loss_stats.dropped_samples == 8
    assert trainer.invalid_loss_stats.invalid_evaluation_batches == 1


def test_combined_loader_with_catch():
    class Model(FaultyModel):
        def training_step(self, batch):
            self.observations.append({name: None if part is None else len(part) for name, part in batch.items()})
            return self.net(batch["long"])

    def collate_samples(samples):
        if len(samples) == 1:
            raise OverflowError
        return torch.stack(samples)

    short = replace(SINGLE_RANK_SCHEDULE, batch_count=4, unreadable={(0, 0): {2}, (0, 3): {0, 1}}).create_loader(0)
    short.collate_fn = collate_samples
    loaders = {"long": replace(SINGLE_RANK_SCHEDULE, batch_count=5).create_loader(0), "short": short}
    trainer = SINGLE_RANK_SCHEDULE.create_trainer(
        invalid_loss_strategy=SINGLE_RANK_SCHEDULE.create_policy(catch=(OverflowError,))
    )
    model = Model(SINGLE_RANK_SCHEDULE)
    trainer.fit(model, combined := CombinedLoader(loaders, "max_size"))
    assert model.observations == [{"long": 3, "short": 2}, {"long": 2, "short": 3}, {"long": 3, "short": None}]
    assert trainer.invalid_loss_stats.by_reason == {"unreadable": 1, "exception": 1}
    assert trainer.train_dataloader == loaders
    with pytest.raises(ValueError, match="Expecting property name"):
        next(iter(combined))


def test_stateful_loader_resumes(tmp_path):
    loader_cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    class Model(FaultyModel):
        def train_dataloader(self):
            plain = SINGLE_RANK_SCHEDULE.create_loader(0)
            return loader_cls(plain.dataset, batch_sampler=plain.batch_sampler)

    class SaveCallback(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 1:
                trainer.save_checkpoint(tmp_path / "last.ckpt")

    fit_schedule(
        SINGLE_RANK_SCHEDULE,
        Model,
        invalid_loss_strategy=SINGLE_RANK_SCHEDULE.create_policy(),
        callbacks=SaveCallback(),
    )
    trainer = SINGLE_RANK_SCHEDULE.create_trainer(invalid_loss_strategy=SINGLE_RANK_SCHEDULE.create_policy())
    model = Model(SINGLE_RANK_SCHEDULE)
    trainer.fit(model, ckpt_path=tmp_path / "last.ckpt")
    assert trainer.invalid_loss_stats.dropped_samples == 4
    torch.testing.assert_close(flatten_parameters(model.net), compute_reference(SINGLE_RANK_SCHEDULE).weights)


class LatePolicyModel(UnreadableSampleModel):
    def on_fit_start(self):
        assert self.trainer.estimated_stepping_batches == 4
        self.invalid_loss_strategy = SINGLE_RANK_SCHEDULE.create_policy()

    def on_train_batch_start(self, batch, batch_idx):
        pickle.dumps(self.trainer.fit_loop._combined_loader)


def test_policy_set_after_the_loader_is_created():
    assert_results_match([fit_schedule(SINGLE_RANK_SCHEDULE, LatePolicyModel)], compute_reference(SINGLE_RANK_SCHEDULE))


class IteratorStepModel(UnreadableSampleModel):
    def training_step(self, dataloader_iter):
        batch, batch_idx, _ = next(dataloader_iter)
        return self.compute_loss(batch, batch_idx)

    val_dataloader = UnreadableSampleModel.train_dataloader

    def validation_step(self, dataloader_iter):
        batch = next(dataloader_iter)[0]
        self.observations.append(None if batch is None else len(batch))


def test_steps_with_dataloader_iter():
    schedule = replace(REPLACE_SCHEDULE, world_size=1, unreadable={(0, 5): {0, 1}})
    assert_results_match(
        [
            fit_schedule(
                schedule, IteratorStepModel, invalid_loss_strategy=schedule.create_policy(), limit_val_batches=0
            )
        ],
        compute_reference(schedule),
    )
    SINGLE_RANK_SCHEDULE.create_trainer(invalid_loss_strategy=schedule.create_policy()).validate(
        model := IteratorStepModel(SINGLE_RANK_SCHEDULE), verbose=False
    )
    assert model.observations == [3, 2, None, 3]


@pytest.mark.parametrize(
    ("model_cls", "cause"), [(ManualModel, "manual optimization"), (IteratorStepModel, "dataloader_iter")]
)
def test_drop_needs_automatic_optimization(model_cls, cause):
    with pytest.raises(MisconfigurationException, match=f"{cause}.* Use `bad_samples='replace'`"):
        fit_schedule(SINGLE_RANK_SCHEDULE, model_cls, invalid_loss_strategy=SINGLE_RANK_SCHEDULE.create_policy())


def test_iterable_dataset_is_rejected():
    with pytest.raises(MisconfigurationException, match="reads an `IterableDataset`"):
        SINGLE_RANK_SCHEDULE.create_trainer(invalid_loss_strategy=SINGLE_RANK_SCHEDULE.create_policy()).fit(
            FaultyModel(SINGLE_RANK_SCHEDULE), DataLoader(ChainDataset([]))
        )


def test_validation_stream_is_rejected_only_before_training():
    class Model(EvaluatingModel):
        def val_dataloader(self):
            return (
                iter([torch.zeros(2, 3)]) if self.current_epoch >= first_stream_epoch else DataLoader(torch.zeros(2, 3))
            )

    schedule = replace(SINGLE_RANK_SCHEDULE, epoch_count=2)
    first_stream_epoch = 0
    options = {
        "invalid_loss_strategy": schedule.create_policy(),
        "num_sanity_val_steps": 0,
        "reload_dataloaders_every_n_epochs": 1,
    }
    trainer = schedule.create_trainer(**options)
    with pytest.raises(MisconfigurationException, match="does not support this loader"):
        trainer.fit(Model(schedule))
    assert trainer.global_step == 0
    first_stream_epoch = 1
    with pytest.warns(UserWarning, match="`bad_samples` is ignored for `val_dataloader`"):
        result = fit_schedule(schedule, Model, **options)
    assert_results_match([result], compute_reference(schedule))


def test_reloaded_loader_inherits_the_readable_indices(monkeypatch):
    """An error other than `OSError` counts as an outage only if some sample has been readable."""
    monkeypatch.setattr("lightning.fabric.invalid_loss.sample_retry.time.sleep", lambda seconds: None)
    failures = []

    class FlakyDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if failures:
                raise failures.pop()
            return torch.full((3,), float(index))

    class Model(FaultyModel):
        def train_dataloader(self):
            failures[:] = [RuntimeError("storage unavailable")] * 100 * self.current_epoch
            return DataLoader(FlakyDataset(), 2)

    policy = InvalidLossPolicy(bad_samples="drop")
    trainer = SINGLE_RANK_SCHEDULE.create_trainer(
        max_epochs=2, reload_dataloaders_every_n_epochs=1, invalid_loss_strategy=policy
    )
    trainer.fit(Model(replace(SINGLE_RANK_SCHEDULE, faults={})))
    assert (trainer.global_step, trainer.invalid_loss_stats.dropped_samples, failures) == (4, 0, [])
