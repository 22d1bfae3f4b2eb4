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
"""Lightning's built-in callbacks resume exactly, or the resume warning names them."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelPruning,
    StochasticWeightAveraging,
)
from tests_pytorch.helpers.resuming import (
    Job,
    RowDataset,
    StochasticModel,
    ValidatingModel,
    assert_resumes_exactly,
    create_shuffled_loader,
    create_sigterm_callback,
)


class NormLayerModel(StochasticModel):
    """Its events include the norm layer's statistics."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    def forward(self, rows):
        self.events.append(("statistics", self.backbone[1].running_mean.tolist()))
        return super().forward(self.backbone(rows))

    def configure_optimizers(self):
        return torch.optim.SGD([one for one in self.parameters() if one.requires_grad], lr=0.05, momentum=0.9)


def create_averaging_job(directory):
    return Job(
        directory,
        module=ValidatingModel,
        options={"val_check_interval": 2},
        callbacks=lambda: [EMAWeightAveraging(decay=0.8)],
    )


def test_sigterm_in_a_validation_with_the_averaged_weights(tmp_path):
    create_averaging_job(tmp_path).assert_resumes_after_sigterm(create_sigterm_callback("on_validation_batch_start", 4))


def test_checkpoint_during_averaged_validation_stores_both_models_correctly(tmp_path):
    files = []
    for hook in ("on_validation_start", "on_validation_batch_end", "on_validation_end"):
        create_averaging_job(tmp_path).fit(save_in=hook)
        checkpoint = torch.load(tmp_path / "_1.ckpt", weights_only=True)
        files.append([checkpoint[key]["weight"].tolist() for key in ("state_dict", "current_model_state")])
    assert files[0] == files[1] == files[2] != files[0][::-1]


@pytest.mark.parametrize("module", [StochasticModel, NormLayerModel])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_stochastic_weight_averaging(tmp_path, hook, module):
    job = Job(tmp_path, module=module, callbacks=lambda: [StochasticWeightAveraging(0.01, 2, annealing_epochs=2)])
    job.weights_only = False  # an older torch keeps a function in the state of this scheduler
    uninterrupted = job.fit(save_in=hook)
    for number in [2, 6, 10] if hook == "on_train_batch_end" else [1, 2]:
        path = tmp_path / f"_{number}.ckpt"
        assert_resumes_exactly(job.fit(path), uninterrupted, [uninterrupted[0].saved_after[path]])


@pytest.mark.parametrize("train_bn", [True, False])
@pytest.mark.parametrize(
    ("hook", "checkpoint_numbers"), [("on_train_batch_end", [2, 6, 10]), ("on_train_epoch_end", [1, 2])]
)
def test_unfrozen_backbone_continues_training(tmp_path, hook, checkpoint_numbers, train_bn):
    data = lambda _: create_shuffled_loader(dataset=RowDataset(nan=[4]))
    job = Job(tmp_path, data, NormLayerModel, callbacks=lambda: [BackboneFinetuning(1, train_bn=train_bn)])
    job.assert_resumes(hook, checkpoint_numbers)


def test_parameters_frozen_before_resume_stay_frozen(tmp_path):
    class Frozen(NormLayerModel):
        def setup(self, stage):
            self.backbone.requires_grad_(False)

        configure_optimizers = StochasticModel.configure_optimizers

    Job(tmp_path, module=NormLayerModel).fit(save_in="on_train_epoch_end")
    [result] = Job(tmp_path, module=Frozen).fit(tmp_path / "_1.ckpt")
    saved = torch.load(tmp_path / "_1.ckpt", weights_only=True)["state_dict"]
    assert result.state["weights"][1] == saved["backbone.0.weight"].flatten().tolist()


def test_pruning_masks_warn(tmp_path):
    pruning = lambda: [ModelPruning("l1_unstructured", amount=0.3, use_lottery_ticket_hypothesis=False)]
    job = Job(tmp_path, module=NormLayerModel, callbacks=pruning)
    job.fit(save_in="on_train_batch_end")
    assert "`ModelPruning`" in job.fit(tmp_path / "_6.ckpt")[0].inexact_resume_warnings[0]


class WeightSwappingModel(ValidatingModel):
    def on_validation_start(self):
        self.trained = self.weight.data.clone()
        self.weight.data.mul_(0.5)

    def on_validation_end(self):
        self.weight.data.copy_(self.trained)


def test_save_with_swapped_weights_warns(tmp_path):
    job = Job(tmp_path, module=WeightSwappingModel)
    job.fit(save_in="on_validation_batch_end")
    assert "had swapped the weights" in job.fit(tmp_path / "_1.ckpt")[0].inexact_resume_warnings[0]


@pytest.mark.parametrize("has_centre", [False, True])
def test_under_ddp_an_average_is_exact_unless_training_reads_each_ranks_buffers(tmp_path, has_centre):
    class Model(ValidatingModel, NormLayerModel):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, rows):
            self.centre += has_centre * rows.mean(0)
            return self.backbone(rows - self.centre) @ self.weight

    job = Job(tmp_path, module=Model, world_size=2, callbacks=lambda: [EMAWeightAveraging(decay=0.8)])
    uninterrupted = job.fit(save_in="on_train_epoch_end")
    resumed = job.fit(tmp_path / "_1.ckpt")
    assert (resumed[0].state == uninterrupted[0].state) == (not has_centre)
    assert ["the buffers differed" in warning_message for warning_message in resumed[0].inexact_resume_warnings] == [
        True
    ] * has_centre


@pytest.mark.parametrize(
    "finder",
    [lambda: LearningRateFinder(1e-3, 0.05, 25), lambda: BatchSizeFinder(steps_per_trial=1, max_trials=1)],
    ids=["learning rate", "batch size"],
)
def test_finder_does_not_reset_resumed_progress(tmp_path, finder):
    class Tuned(StochasticModel):
        lr = 0.05
        batch_size = 2

        def setup(self, stage):
            self.train_dataloader = lambda: DataLoader(RowDataset(24), self.batch_size, shuffle=True)

        def on_fit_start(self):
            self.events.clear()  # those of the finder

    job = Job(tmp_path, module=Tuned, callbacks=lambda: [finder()], options={"default_root_dir": tmp_path})
    job.assert_resumes_after_sigterm(create_sigterm_callback("on_train_epoch_start", 2))
    job.assert_resumes(numbers=[-4])
