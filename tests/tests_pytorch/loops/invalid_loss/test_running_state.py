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
"""What a step writes beside the weights ends as in plain PyTorch without the bad batches, in every loop."""

import math

import pytest
import torch
from tests_fabric.helpers.fabric_loop import launch_fabric
from torch import nn

from tests_pytorch.helpers.faults import FaultSchedule, FaultyModel, ManualFaultyModel, Net, flatten_parameters
from tests_pytorch.helpers.ranks import run_on_ranks

all_loops = pytest.mark.parametrize("loop", ["automatic", "manual", "fabric"])


class ScaledBatchSchedule(FaultSchedule):
    """A fault is the number that a batch is multiplied by."""

    def get_batch(self, rank, index):
        return super().get_batch(rank, index) * self.faults.get((rank, index), 1)


def get_state(net):
    return {"weights": flatten_parameters(net), **dict(net.named_buffers())}


def train_in_loop(loop, schedule):
    if loop == "fabric":
        fabric = launch_fabric(schedule)
        net = schedule.build()
        model, optimizer = fabric.setup(net, schedule.optimizer(net.parameters()))
        for index in range(schedule.batch_count):
            fabric.backward(model(schedule.get_batch(fabric.global_rank, index)))
            if schedule.clip_threshold:
                fabric.clip_gradients(model, optimizer, max_norm=schedule.clip_threshold)
            optimizer.step()
            optimizer.zero_grad()
        return get_state(net)

    class Model(FaultyModel if loop == "automatic" else ManualFaultyModel):
        def configure_optimizers(self):
            return schedule.optimizer(self.parameters())

        def training_step(self, batch, batch_idx):
            if self.automatic_optimization:
                return self.net(batch)
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(self.net(batch))
            self.clip_gradients(optimizer, schedule.clip_threshold)
            optimizer.step()
            return None

    model = Model(schedule)
    schedule.create_trainer(gradient_clip_val=schedule.clip_threshold if loop == "automatic" else None).fit(model)
    return get_state(model.net)


def remove_bad_batches(schedule):
    net = schedule.build()
    optimizer = schedule.optimizer(net.parameters())
    for index in range(schedule.batch_count):
        if all(index != position[1] for position in schedule.faults):
            optimizer.zero_grad()
            net(torch.cat([schedule.get_batch(rank, index) for rank in range(schedule.world_size)])).backward()
            if schedule.clip_threshold:
                nn.utils.clip_grad_norm_(net.parameters(), schedule.clip_threshold)
            optimizer.step()
    return get_state(net)


def assert_state_matches_reference(loop, schedule):
    results = (
        [train_in_loop(loop, schedule)]
        if schedule.world_size == 1
        else run_on_ranks(schedule.world_size, lambda: train_in_loop(loop, schedule))
    )
    for result in results:
        torch.testing.assert_close(result, remove_bad_batches(schedule))


class BufferWritingNet(Net):
    """Writes buffers in all the ways that libraries do, and sums over the ranks what it writes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("large", torch.zeros(50_000, 3))
        self.register_buffer("queue", torch.zeros(0, 3), persistent=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.register_buffer("is_odd", torch.tensor(False))
        self.register_buffer("uniform", torch.zeros(4096))  # its bits sum to 0 in an integer of its own width
        self.register_buffer("first", None)
        self.register_buffer("ones", torch.ones(1).expand(3))

    def forward(self, x):
        total = torch.cat([x.sum(0), x.new_tensor([len(x)])])
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(total)
        mean = total[:3] / total[3]
        loss = super().forward(x + self.large[0])
        self.large.data.lerp_(mean, 0.1)
        self.queue = torch.cat([self.queue, mean[None]])
        self.uniform.data.add_(1 + 0 * mean[0])
        self.calls += 1
        self.is_odd.data.logical_not_()
        self.first = mean if self.first is None else self.first
        return loss


class BroadcastableBufferNet(BufferWritingNet):
    def __init__(self):
        super().__init__()
        self.ones = self.ones.clone()  # DDP cannot broadcast into the other


@all_loops
def test_all_buffers_are_restored(loop):
    assert_state_matches_reference(
        loop,
        ScaledBatchSchedule("never_skip", {(0, 0): math.nan, (0, 3): math.inf}, world_size=1, net=BufferWritingNet),
    )


@all_loops
def test_buffers_are_restored_on_a_valid_rank_that_a_collective_has_reached(loop):
    assert_state_matches_reference(
        loop,
        ScaledBatchSchedule(
            "skip_if_any",
            {(1, 1): math.nan, (0, 4): math.nan},
            net=BroadcastableBufferNet,
            ddp={"broadcast_buffers": False},
        ),
    )


@all_loops
def test_a_buffer_that_overflows_under_a_finite_loss_is_restored(loop):
    class NormalizingNet(Net):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            self.norm(x)
            return super().forward(x.tanh())

    schedule = ScaledBatchSchedule("never_skip", {(0, 4): 1e25}, world_size=1, net=NormalizingNet, dtype=torch.float32)
    with pytest.warns(UserWarning, match="norm.running_var` stopped being finite on rank 0"):
        result = train_in_loop(loop, schedule)
    reference = remove_bad_batches(schedule)
    del result["weights"], reference["weights"]  # the microbatch is valid
    torch.testing.assert_close(result, reference)


def test_a_mask_that_the_step_builds_stays():
    class MaskBuildingNet(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.zeros(0), persistent=False)

        def forward(self, x):
            self.mask = torch.full((len(self.mask) + 1,), -math.inf)
            return super().forward(x)

    assert (
        len(
            train_in_loop(
                "automatic", ScaledBatchSchedule("never_skip", {(0, 2): math.nan}, world_size=1, net=MaskBuildingNet)
            )["mask"]
        )
        == 6
    )


class RegressionNet(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, x):
        return (super().forward(x) - 1).abs().mean()


def create_overflow_schedule(strategy="never_skip", world_size=1, **options):
    options = {"dtype": torch.float32, "optimizer": torch.optim.Adam, **options}
    return ScaledBatchSchedule(strategy, {(world_size - 1, 2): 1e25}, world_size, net=RegressionNet, **options)


@all_loops
@pytest.mark.parametrize(
    "options", [{}, {"clip_threshold": 0.1}, {"dtype": torch.bfloat16}], ids=["plain", "clipped", "bf16"]
)
def test_a_gradient_whose_square_overflows_is_skipped(loop, options):
    assert_state_matches_reference(loop, create_overflow_schedule(**options))


def test_all_ranks_skip_a_gradient_whose_square_overflows():
    assert_state_matches_reference("automatic", create_overflow_schedule(world_size=2))


@pytest.mark.parametrize("loop", ["automatic", "manual"])
def test_such_a_gradient_is_skipped_with_nothing_set(loop):
    assert torch.equal(
        train_in_loop(loop, create_overflow_schedule(None))["weights"],
        train_in_loop(loop, create_overflow_schedule("skip_if_any"))["weights"],
    )
