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
"""`DivergenceRollback` with optimizers whose learning rate cannot be lowered, and without an optimizer."""

import math
from functools import partial

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning.pytorch.callbacks import DivergenceRollback
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, compute_reference, fit_schedule
from tests_pytorch.helpers.ranks import assert_all_raise


def create_relative_step_optimizer(parameters):
    return torch.optim.SGD([{"params": parameters, "relative_step": True}], lr=0.1)


@pytest.mark.parametrize(
    ("create_optimizer", "phrase"),
    [
        (torch.optim.Rprop, "`Rprop`, which uses `lr` only for its initial"),
        (torch.optim.Adafactor, "`Adafactor`, which uses `lr` only as an upper bound"),
        (partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"), "`LBFGS` with `line_search_fn`"),
        (create_relative_step_optimizer, "`relative_step=True`"),
    ],
)
def test_lr_factor_is_refused_where_it_has_no_effect(create_optimizer, phrase):
    with pytest.raises(MisconfigurationException, match=f"`lr_factor=0.5` and .*{phrase}.* Set `lr_factor=1`"):
        fit_schedule(FaultSchedule(world_size=1, optimizer=create_optimizer), callbacks=[DivergenceRollback()])


def test_lr_factor_is_refused_for_a_wrapped_optimizer():
    schedule = FaultSchedule(
        optimizer=lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.Rprop, lr=0.01)
    )
    assert_all_raise(
        2, lambda: fit_schedule(schedule, callbacks=[DivergenceRollback()]), "MisconfigurationException", "`Rprop`"
    )


def test_lr_factor_of_one_is_accepted():
    schedule = FaultSchedule(world_size=1, optimizer=torch.optim.Rprop)
    result = fit_schedule(schedule, callbacks=[DivergenceRollback(2, lr_factor=1)])
    torch.testing.assert_close(result.weights, compute_reference(schedule).weights)


class DamagedInEveryEpoch(FaultyModel):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == self.schedule.batch_count - 1:
            self.net.head.bias.data.fill_(math.nan)


def test_warning_claims_no_lower_rate_for_a_replaced_optimizer():
    class Model(DamagedInEveryEpoch):
        def configure_optimizers(self):
            return self.schedule.optimizer(self.parameters())

        def on_train_start(self):
            self.trainer.optimizers = [torch.optim.Rprop(self.parameters())]

    callback = DivergenceRollback(every_n_steps=2)
    with pytest.warns(UserWarning, match="The learning rate cannot be lowered for `Rprop`"):
        fit_schedule(FaultSchedule(world_size=1, batch_count=2, epoch_count=2), Model, callbacks=[callback])
    assert callback.lr_scale == 1


@pytest.mark.filterwarnings("ignore:`LightningModule.configure_optimizers` returned `None`")
@pytest.mark.parametrize("optimizers", [None, []])
def test_program_without_an_optimizer_is_unchanged(optimizers):
    class Model(FaultyModel):
        def __init__(self, schedule):
            super().__init__(schedule)
            self.automatic_optimization = False

        def configure_optimizers(self):
            return optimizers

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.net(batch))
            for parameter in self.parameters():
                parameter.data -= 0.05 * parameter.grad

    def train(callbacks):
        schedule = FaultSchedule(world_size=1, epoch_count=2)
        model = Model(schedule)
        schedule.create_trainer(callbacks=callbacks).fit(model)
        return model.state_dict()

    torch.testing.assert_close(train([DivergenceRollback(2)]), train([]), rtol=0, atol=0)
