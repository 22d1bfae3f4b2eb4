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
"""`FSDPStrategy` on CPU ranks. Lightning passes FSDP the index of a device, and the CPU has none."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning.pytorch.strategies import FSDPStrategy
from tests_pytorch.helpers.faults import flatten_parameters
from tests_pytorch.helpers.ranks import TIMEOUT


def wrap_with_fsdp(strategy, model, options):
    strategy_options = {"device_id": strategy.root_device, "sharding_strategy": strategy.sharding_strategy}
    strategy_options["cpu_offload"] = strategy.cpu_offload
    return FullyShardedDataParallel(model, mixed_precision=strategy.mixed_precision, **strategy_options, **options)


@contextmanager
def simulate_cpu_offload():
    """Makes FSDP compute on `cpu:0`, which it treats as another device than the `cpu` to which it offloads."""
    from torch.distributed.fsdp import _flat_param, _init_utils, fully_sharded_data_parallel

    with (
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch.object(torch.cpu.Stream, "synchronize", create=True),
        mock.patch.object(_init_utils, "_get_compute_device", return_value=torch.device("cpu", 0)),
        mock.patch.object(_flat_param.FlatParamHandle, "_check_on_compute_device"),
        mock.patch.object(fully_sharded_data_parallel, "_p_assert"),
    ):
        yield


class CpuFSDPStrategy(FSDPStrategy):
    def setup_environment(self):
        mesh = self.kwargs.pop("device_mesh", None)
        super().setup_environment()
        if mesh is not None:
            self.kwargs["device_mesh"] = torch.distributed.init_device_mesh("cpu", mesh, mesh_dim_names=("a", "b"))

    def _setup_model(self, model):
        is_wrapped = any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
        return super()._setup_model(model if is_wrapped else wrap_with_fsdp(self, model, self.kwargs))


@dataclass
class FSDP:
    """The counterpart of `sharding.FSDP2`."""

    options: dict = field(default_factory=dict)
    world_size: int = 2
    group_size = 1

    def create_strategy(self, cls=CpuFSDPStrategy):
        return cls(**{"auto_wrap_policy": {nn.Linear}, "state_dict_type": "sharded", **self.options}, timeout=TIMEOUT)

    def shard(self, net, mesh):
        return net

    def gather_weights(self, model, net):
        with FullyShardedDataParallel.summon_full_params(model):
            return flatten_parameters(net)
