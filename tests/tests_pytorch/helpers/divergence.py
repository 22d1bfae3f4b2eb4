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
"""Models with spikes in the learning rate, and a plain PyTorch reference for a run in which those are rolled back."""

from functools import partial
from itertools import count

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Checkpoint, DivergenceRollback
from tests_pytorch.helpers.faults import FaultSchedule, flatten_parameters
from tests_pytorch.helpers.ranks import create_test_trainer

SPIKE_FACTOR = 1e4
create_adam = partial(torch.optim.Adam, lr=0.02, eps=1e-3)
create_schedule = partial(FaultSchedule, batch_count=24, optimizer=create_adam)
create_callback = partial(DivergenceRollback, every_n_steps=4)

# With a check after every 4 updates, the one after update 16 finds the first spike, and rolls back to update 8. The
# second spike causes another rollback to it, which halves the learning rate.
SPIKE_STEPS = (13, 17)
SURVIVING_STEPS = {**dict.fromkeys(range(8), 1.0), **dict.fromkeys(range(20, 24), 0.5)}


class LearningRateSpikeMixin:
    """Multiplies the learning rate by `spike_value` in the updates of `spike_steps`."""

    spike_steps = SPIKE_STEPS
    spike_value = SPIKE_FACTOR

    def on_train_batch_start(self, batch, batch_idx):
        update, window_index = divmod(batch_idx, self.schedule.window_size)
        for group in self.trainer.optimizers[0].param_groups if window_index == 0 else ():
            group["lr"] *= self.spike_value ** ((update in self.spike_steps) - (update - 1 in self.spike_steps))


def compute_weight_history(schedule, surviving_steps=SURVIVING_STEPS):
    """Returns the weights after each update. `surviving_steps` maps those not undone to their rate's factor."""
    net = schedule.build()
    optimizer = schedule.optimizer(net.parameters())
    history = []
    for update, factor in surviving_steps.items():
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * 0.95**update * factor
        indices = range(update * schedule.window_size, (update + 1) * schedule.window_size)
        optimizer.zero_grad()
        torch.stack([
            net(schedule.get_batch(rank, i)) for rank in range(schedule.world_size) for i in indices
        ]).mean().backward()
        optimizer.step()
        history.append(flatten_parameters(net))
    return history


def assert_weights_match(weights, schedule, surviving_steps=SURVIVING_STEPS, tolerance=1e-10):
    for rank_weights in weights:
        torch.testing.assert_close(
            rank_weights, compute_weight_history(schedule, surviving_steps)[-1], rtol=0, atol=tolerance
        )
        assert torch.equal(rank_weights, weights[0])


def create_samples(size, seed):
    inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs[:, :3] + inputs[:, 3:6]).argmax(1)


class Classifier(LightningModule):
    """Learns three classes in epochs of 20 batches. In `spike_steps`, the learning rate is `spike_value`."""

    spike_steps = ()
    spike_value = 20.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.net = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 3))
        self.step_calls = count()  # A rerun cannot restore an iterator, so this counts reruns too.

    @property
    def total_batch_index(self):
        return self.trainer.fit_loop.total_batch_idx

    def train_dataloader(self):
        return DataLoader([create_samples(48, 100 * self.global_rank + index) for index in range(20)], batch_size=None)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def on_train_batch_start(self, batch, batch_idx):
        if self.spike_steps:
            self.trainer.optimizers[0].param_groups[0]["lr"] = (
                self.spike_value if self.total_batch_index in self.spike_steps else 0.01
            )

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        next(self.step_calls)
        return self.loss(batch)

    def compute_test_loss(self):
        """Returns the loss on new data. It starts at 1.1, and is under 0.5 after two epochs."""
        return self.cpu().loss(create_samples(256, 999)).item()


class ManualClassifier(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def optimizer(self):
        return self.optimizers()

    def training_step(self, batch, batch_idx):
        self.optimizer().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizer().step()


class WeightedLossClassifier(Classifier):
    """The weight of its loss is a buffer, which jumps in the fifth epoch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.ones(()))

    def on_train_epoch_start(self):
        self.weight.fill_(1 if self.current_epoch < 4 else 20)

    def loss(self, batch):
        return self.weight * super().loss(batch)


def create_classifier_callback():
    return DivergenceRollback(every_n_steps=30)


def fit_classifier(module_cls, epoch_count, *callbacks, world_size=1, attributes=(), **options):
    module = type(module_cls.__name__, (module_cls,), dict(attributes))()
    has_checkpoint_callback = any(isinstance(callback, Checkpoint) for callback in callbacks)
    create_test_trainer(
        world_size,
        max_epochs=epoch_count,
        callbacks=list(callbacks),
        enable_checkpointing=has_checkpoint_callback,
        **options,
    ).fit(module)
    return module


def get_rollback_count(module):
    return module.trainer.invalid_loss_stats.rollbacks
