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
"""Runs fault schedules on a sharded model. Starting ranks dominates the time, so one launch runs many cases."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning.pytorch.strategies import ModelParallelStrategy
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    FaultyModel,
    ManualFaultyModel,
    Net,
    TrainingResult,
    assert_results_match,
    compute_reference,
    flatten_parameters,
)
from tests_pytorch.helpers.ranks import TIMEOUT, create_test_trainer, run_on_ranks

needs_cpu_sharding = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP needs PyTorch 2.7 to run on the CPU")
# On 2.7, gloo's reduce-scatter sums where FSDP2 asks for the mean, and HSDP fails an assertion on the CPU.
needs_cpu_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 has gaps on the CPU in older versions")

if torch.__version__ >= "2.7":  # once, and not on every rank
    import torch.distributed.checkpoint.state_dict
    from torch.distributed.tensor import parallel

# The first microbatch of rank 0, one of rank 1, one batch of both ranks, and one in the last batch.
FAULT_POSITIONS = [(0, 0), (1, 2), (0, 3), (1, 3), (1, 5)]
NAN_FAULTS = dict.fromkeys(FAULT_POSITIONS, "nan_input")
MIXED_FAULTS = {(0, 0): "inf", (1, 1): "none_batch", (0, 2): "zero_weight", (0, 4): "none_batch", (1, 5): "nan_input"}
WEIGHTED_SCHEDULE = FaultSchedule("never_skip", MIXED_FAULTS, window_size=2, is_weighted=True)


class EvenNet(Net):
    """A network whose layer widths are divisible by two."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(3, 6)
        self.body = nn.Linear(6, 6)
        self.head = nn.Linear(6, 1)


class CheckpointedNet(Net):
    reentrant = False

    def apply_body(self, hidden):
        return checkpoint(self.body, hidden, use_reentrant=self.reentrant)


class ReentrantCheckpointNet(CheckpointedNet):
    reentrant = True


class PartlyFrozenNet(Net):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)


class TiedWeightsNet(Net):
    def __init__(self):
        super().__init__()
        self.tied_layer = nn.Linear(5, 5)
        self.tied_layer.weight = self.body.weight

    def apply_body(self, hidden):
        return self.tied_layer(self.body(hidden).tanh())


class RepeatedLayerNet(Net):
    def apply_body(self, hidden):
        return self.body(self.body(hidden).tanh())


@dataclass
class FSDP2:
    """The sharding layout of a model. The ranks of one tensor-parallel group get the same batches."""

    data: int = 2
    tensor: int = 1
    hybrid: bool = False
    root_only: bool = False
    options: dict = field(default_factory=dict)

    @property
    def world_size(self):
        return self.data * self.tensor

    @property
    def group_size(self):
        return 1 if self.hybrid else self.tensor

    def create_strategy(self):
        return ModelParallelStrategy(self.data, self.tensor, timeout=TIMEOUT)

    def shard(self, net, mesh):
        if self.group_size > 1:
            styles = {"stem": parallel.ColwiseParallel(), "body": parallel.RowwiseParallel()}
            parallel.parallelize_module(net, mesh["tensor_parallel"], styles)
        if self.data == 1 and self.tensor > 1:
            return net
        for part in (net,) if self.root_only else (net.body, net):
            fsdp.fully_shard(part, mesh=mesh if self.hybrid else mesh["data_parallel"], **self.options)
        return net

    def gather_weights(self, model, net):
        for module in net.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
        return flatten_parameters(net)


class ShardedModel(FaultyModel):
    """`faulty_rank` is the one rank of each tensor-parallel group that has the schedule's faults, or `None` for all."""

    def __init__(self, schedule, layout, faulty_rank=None):
        super().__init__(schedule)
        self.layout = layout
        self.faulty_rank = faulty_rank
        self.is_sharded = False

    @property
    def dp_rank(self):
        return self.global_rank // self.layout.group_size

    def configure_model(self):
        if not self.is_sharded:
            self.layout.shard(self.net, self.device_mesh)
        self.is_sharded = True

    def configure_optimizers(self):
        optimizer = self.schedule.optimizer(self.trainer.model.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"}]

    def get_fault(self, index):
        is_fault_free = self.faulty_rank not in (None, self.global_rank % self.layout.group_size)
        return None if is_fault_free else self.schedule.faults.get((self.dp_rank, index))

    def compute_loss(self, batch, index):
        return self.net(batch) if self.get_fault(index) == "none_batch" else super().compute_loss(batch, index)

    def get_batches(self):
        indices = range(self.schedule.batch_count)
        return [
            None if self.get_fault(i) == "none_batch" else self.schedule.get_batch(self.dp_rank, i) for i in indices
        ]

    def train_dataloader(self):
        return DataLoader(self.get_batches(), batch_size=None)


class ManualModel(ManualFaultyModel, ShardedModel):
    pass


@dataclass
class Case:
    schedule: FaultSchedule
    layout: object = field(default_factory=FSDP2)
    model_cls: type = ShardedModel
    faulty_rank: int | None = None
    tolerance: float = 1e-10
    reference: Callable | None = None
    options: Callable[[], dict] = dict

    def build(self, **options):
        schedule = self.schedule
        local_values = {
            "max_epochs": schedule.epoch_count,
            "accumulate_grad_batches": schedule.window_size,
            "gradient_clip_val": schedule.clip_threshold,
        }
        options = {
            **local_values,
            "accelerator": "cpu",
            "strategy": self.layout.create_strategy(),
            **self.options(),
            **options,
        }
        trainer = create_test_trainer(self.layout.world_size, **{"devices": self.layout.world_size, **options})
        return trainer, self.model_cls(schedule, self.layout, self.faulty_rank)

    def fit(self, ckpt_path=None, **options):
        trainer, model = self.build(**options)
        trainer.fit(model, ckpt_path=ckpt_path)
        lr = trainer.optimizers[0].param_groups[0]["lr"]
        stats = astuple(trainer.invalid_loss_stats)
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        weights = self.layout.gather_weights(trainer.model, model.net)
        return TrainingResult(weights, trainer.global_step, lr, stats, model.observations, metrics)

    def compute_reference(self):
        return (self.reference or compute_reference)(self.schedule)

    def with_schedule(self, **changes):
        return replace(self, schedule=replace(self.schedule, **changes))


def assert_cases_match_reference(cases):
    """Fits the named cases one after the other, compares each with its reference, and returns the ranks' results."""

    def job():
        results = {}
        for name, case in cases.items():
            try:
                results[name] = case.fit()
            except Exception as error:
                raise RuntimeError(f"in the case {name!r}") from error
        return results

    by_rank = run_on_ranks(next(iter(cases.values())).layout.world_size, job)
    (references,) = run_on_ranks(1, lambda: {name: case.compute_reference() for name, case in cases.items()})
    results = {name: [local_values[name] for local_values in by_rank] for name in cases}
    for name, case in cases.items():
        try:
            assert_results_match(results[name], references[name], case.tolerance)
        except AssertionError as error:
            raise AssertionError(f"in the case {name!r}: {results[name]} and not {references[name]}") from error
    return results
