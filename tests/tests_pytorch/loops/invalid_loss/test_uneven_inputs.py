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
import math
import warnings
from dataclasses import replace

import pytest
import torch
from torchmetrics import MeanMetric

from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.utilities import InvalidLossPolicy
from tests_pytorch.helpers.fault_injection import FaultInjectionModel, assert_policy_matches_reference
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    assert_results_match,
    compute_reference,
    create_sgd,
    fit_schedule,
    flatten_parameters,
    get_training_result,
)
from tests_pytorch.helpers.ranks import assert_all_raise, run_on_ranks

PAD_POLICY = InvalidLossPolicy(uneven_inputs="pad")
parametrize_loader_type = pytest.mark.parametrize("is_stream", [False, True], ids=["sized", "stream"])


def create_uneven_schedule(*lengths, **options):
    absent = {(rank, index): "absent" for rank, length in enumerate(lengths) for index in range(length, max(lengths))}
    return FaultSchedule("skip_if_any", absent, world_size=len(lengths), batch_count=max(lengths), **options)


def create_model_class(model_cls, is_stream):
    return type("Model", (model_cls,), {"is_stream": is_stream})


@parametrize_loader_type
def test_empty_rank_gets_monitored_values_and_metrics(is_stream, tmp_path):
    class Model(FaultInjectionModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.mean = MeanMetric()

        def training_step(self, batch, batch_idx):
            self.mean.update(float(batch_idx))
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            self.log("local", -float(self.current_epoch), on_step=False, on_epoch=True)
            self.log("synced", float(self.global_rank), on_epoch=True, sync_dist=True)
            return super().training_step(batch, batch_idx)

        def on_invalid_loss(self, *_):
            raise AssertionError("a padded microbatch is not invalid")

    callbacks = [EarlyStopping("local", patience=1), ModelCheckpoint(tmp_path, monitor="local")]
    trainer = {"callbacks": callbacks, "enable_checkpointing": True}
    schedule = create_uneven_schedule(0, 5, 3, window_size=2, epoch_count=3)
    for result in assert_policy_matches_reference(
        schedule, create_model_class(Model, is_stream), trainer, uneven_inputs="pad"
    ):
        assert (result.metrics["mean"], result.metrics["local"], result.metrics["synced_epoch"]) == (13 / 8, -2, 11 / 8)


@parametrize_loader_type
def test_progress_counters_follow_the_longest_rank(is_stream):
    class Model(FaultInjectionModel):
        def configure_optimizers(self):
            self.observations.append(self.trainer.estimated_stepping_batches)
            return super().configure_optimizers()

        def val_dataloader(self):
            return [0]

        def validation_step(self, batch):
            self.observations.append((self.trainer.fit_loop.total_batch_idx, self.trainer.num_training_batches))

    options = {"val_check_interval": 3, "num_sanity_val_steps": 0, "max_steps": 11, "invalid_loss_strategy": PAD_POLICY}
    length = math.inf if is_stream else 7
    for result in run_on_ranks(
        2,
        lambda: fit_schedule(
            create_uneven_schedule(2, 7, epoch_count=5), create_model_class(Model, is_stream), **options
        ),
    ):
        assert (result.steps, result.observations) == (11, [11, (2, length), (5, length), (9, length)])


@pytest.mark.parametrize(("limit", "batches"), [(100, 5), (4, 4)])
def test_streams_with_limit_train_batches(limit, batches):
    schedule = create_uneven_schedule(3, 5, window_size=2)
    options = {"limit_train_batches": limit, "invalid_loss_strategy": PAD_POLICY}
    results = run_on_ranks(2, lambda: fit_schedule(schedule, create_model_class(FaultInjectionModel, True), **options))
    assert_results_match(results, compute_reference(replace(schedule, batch_count=batches)))


@pytest.mark.parametrize("save_batch_idx", [1, 3, 5])
def test_resumed_run_matches_the_reference(save_batch_idx):
    class Model(FaultInjectionModel):
        def training_step(self, batch, batch_idx):  # a resumed dataloader starts at its first batch again
            return super().training_step(
                self.schedule.get_batch(self.global_rank, batch_idx).to(self.device), batch_idx
            )

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (0, save_batch_idx):
                self.trainer.save_checkpoint("run.ckpt")

    schedule = create_uneven_schedule(3, 6, window_size=2, epoch_count=2)

    def run_rank():
        fit_schedule(schedule, Model, invalid_loss_strategy=PAD_POLICY)
        trainer = schedule.create_trainer(invalid_loss_strategy=PAD_POLICY)
        model = Model(schedule)
        trainer.fit(model, ckpt_path="run.ckpt", weights_only=True)
        return get_training_result(trainer, model)

    assert_results_match(run_on_ranks(2, run_rank), compute_reference(schedule))


@parametrize_loader_type
@pytest.mark.parametrize("window_size", [1, 2])
def test_without_padding_a_warning_names_the_short_rank_before_the_hang(is_stream, window_size):
    def exit_on_warning(message, *_, **__):
        if "uneven_inputs" in str(message):
            raise SystemExit(str(message))

    def run_rank():
        warnings.simplefilter("always")
        warnings.showwarning = exit_on_warning
        fit_schedule(
            create_uneven_schedule(6, 3, window_size=window_size), create_model_class(FaultInjectionModel, is_stream)
        )

    assert_all_raise(2, run_rank, "SystemExit", "rank 1 runs out", "uneven_inputs='pad'")


@parametrize_loader_type
def test_even_data_gives_no_warning(is_stream):
    def run_rank():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit_schedule(
                create_uneven_schedule(3, 3, window_size=2, epoch_count=2),
                create_model_class(FaultInjectionModel, is_stream),
            )
        return [warning for warning in caught if "uneven_inputs" in str(warning.message)]

    assert run_on_ranks(2, run_rank) == [[], []]


@pytest.mark.parametrize("feature", ["dataloader_iter", "SyncBatchNorm", "manual optimization"])
def test_unsupported_features_are_rejected(feature):
    class Model(FaultInjectionModel):
        automatic_optimization = feature != "manual optimization"

        def on_fit_start(self):
            if feature == "SyncBatchNorm":
                self.norm = torch.nn.SyncBatchNorm(2, affine=False, track_running_stats=False)

    if feature == "dataloader_iter":
        Model.training_step = lambda self, dataloader_iter: None
    run_rank = lambda: fit_schedule(create_uneven_schedule(2, 3), Model, invalid_loss_strategy=PAD_POLICY)
    assert_all_raise(2, run_rank, "MisconfigurationException", "uneven_inputs", feature)


class StatefulStream:
    def __init__(self, model):
        self.model = model
        self.position = 0

    def __iter__(self):
        while self.position < 9:
            self.position += 1
            yield self.model.schedule.get_batch(self.model.global_rank, self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("limit", [None, 7])
def test_padding_does_not_change_the_saved_loader_state(limit, tmp_path):
    class Model(FaultInjectionModel):
        def train_dataloader(self):
            return StatefulStream(self)

        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint(path := tmp_path / "run.ckpt")
            self.observations += torch.load(path)["loops"]["resume"]["ranks"][self.global_rank]["data"]["states"]

    def run_rank():
        return [
            fit_schedule(FaultSchedule(), Model, limit_train_batches=limit, invalid_loss_strategy=s).observations
            for s in (PAD_POLICY, "off")
        ]

    for padded, plain in run_on_ranks(2, run_rank):
        assert padded == plain == [{"position": index + 1} for index in range(limit or 9)]


@pytest.mark.parametrize(("fault", "strategy"), [("absent", PAD_POLICY), ("none_batch", "never_skip")])
def test_rank_without_a_batch_gets_the_learning_rate_set_in_a_hook(fault, strategy):
    class Model(FaultInjectionModel):
        calls = 0  # lower on a rank that has skipped the hook

        def configure_optimizers(self):
            return create_sgd(self.parameters())

        def on_train_batch_start(self, batch, batch_idx):
            self.calls += 1
            self.trainer.optimizers[0].param_groups[0].update(lr=0.01 * self.calls, momentum=1 / (1 + self.calls))

    schedule = FaultSchedule(None, {(0, 2): fault, (0, 3): fault}, batch_count=4, epoch_count=2)
    results = run_on_ranks(2, lambda: fit_schedule(schedule, Model, invalid_loss_strategy=strategy))
    net = schedule.build()
    optimizer = create_sgd(net.parameters())
    for calls, index in enumerate([0, 1, 2, 3] * 2, 1):
        optimizer.param_groups[0].update(lr=0.01 * calls, momentum=1 / (1 + calls))
        optimizer.zero_grad()
        torch.stack([net(schedule.get_batch(rank, index)) for rank in (0, 1) if rank or index < 2]).mean().backward()
        optimizer.step()
    for result in results:
        torch.testing.assert_close(result.weights, flatten_parameters(net), rtol=0, atol=1e-10)


@parametrize_loader_type
def test_learning_rate_finder(is_stream):
    schedule = create_uneven_schedule(2, 5, epoch_count=3)
    finder = LearningRateFinder(num_training_steps=4, update_attr=False)

    def run_rank():
        result = fit_schedule(
            schedule,
            create_model_class(FaultInjectionModel, is_stream),
            invalid_loss_strategy=PAD_POLICY,
            callbacks=finder,
        )
        return result, len(finder.optimal_lr.results["loss"])

    (first, trials), (second, _) = run_on_ranks(2, run_rank)
    assert (trials, first.steps, second.steps) == (4, 15, 15)
    assert torch.equal(first.weights, second.weights)


def test_learning_rate_finder_refuses_an_empty_rank():
    finder = LearningRateFinder(update_attr=False)
    run_rank = lambda: fit_schedule(
        create_uneven_schedule(0, 2), FaultInjectionModel, invalid_loss_strategy=PAD_POLICY, callbacks=finder
    )
    assert_all_raise(2, run_rank, "MisconfigurationException", "needs a batch on every rank")


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("window_size", [1, 2])
def test_loader_shorter_than_its_length_still_steps_and_validates(world_size, window_size):
    class OverstatedLengthList(list):
        def __len__(self):
            return 20

    class Model(FaultInjectionModel):
        def train_dataloader(self):
            return OverstatedLengthList(self.schedule.get_batch(self.global_rank, index) for index in range(4))

        def val_dataloader(self):
            return [0]

        def validation_step(self, batch):
            self.observations.append((self.current_epoch, self.global_step))

    schedule = FaultSchedule(world_size=world_size, batch_count=4, window_size=window_size, epoch_count=2)

    steps = 4 // window_size
    results = run_on_ranks(
        world_size, lambda: fit_schedule(schedule, Model, num_sanity_val_steps=0, invalid_loss_strategy=PAD_POLICY)
    )
    for result in assert_results_match(results, compute_reference(schedule)):
        assert result.observations == [(0, steps), (1, 2 * steps)]
