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
"""Real DeepSpeed on CPU ranks."""

import gc
import math
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from tests_pytorch.helpers.faults import FaultyModel
from tests_pytorch.helpers.ranks import TIMEOUT

HAS_DEEPSPEED = find_spec("deepspeed") is not None


@mock.patch.dict(os.environ, DS_ACCELERATOR="cpu")
def import_deepspeed():
    """Imports DeepSpeed for the CPU, or skips the test. Call it before forking, because it takes seconds."""
    if not HAS_DEEPSPEED:
        pytest.skip("needs DeepSpeed")
    deepspeed = pytest.importorskip("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # its shared-memory collectives need a compiler
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU
    return deepspeed


def create_cpu_strategy(base, stage, config=None, mixins=(), **options):
    """Returns a `DeepSpeedStrategy` of Fabric or the `Trainer`, as `base` selects, that does not require a GPU."""
    import_deepspeed()
    gc.freeze()  # DeepSpeed collects several times as it starts, which would take longer than the training

    class CpuDeepSpeedStrategy(*reversed(mixins), base):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            super(base, self).setup_environment()

        def setup_distributed(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

        def _setup_distributed(self):
            self._set_world_ranks()
            self._init_deepspeed_distributed()
            self._format_config()
            self._config_initialized = True

    # the buckets are smaller than the tests' models, so the reduction begins inside backward
    sizes = {"reduce_bucket_size": 32, "allgather_bucket_size": 1000, "logging_batch_size_per_gpu": 1}
    strategy = CpuDeepSpeedStrategy(stage=stage, process_group_backend="gloo", timeout=TIMEOUT, **sizes, **options)
    # With the default threshold, ZeRO 3 would keep every parameter of the tests' small models gathered.
    strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 4
    strategy.config.update(zero_force_ds_cpu_optimizer=False, **(config or {}))
    return strategy


def gather_full_weights(module):
    """Returns the master weights, or the model's weights where there are none. Must be called on every rank."""
    get_master_weight = import_deepspeed().utils.safe_get_full_fp32_param
    parts = [p if (master := get_master_weight(p)) is None else master for p in module.parameters()]
    return torch.cat([part.detach().flatten() for part in parts]).double()


class DeepSpeedModel(FaultyModel):
    def compute_loss(self, batch, index):
        """Every fault has the whole graph, and only the layers touch their parameters, as ZeRO 3 needs."""
        fault = self.get_fault(index)
        # both Lightning and DeepSpeed divide by the accumulation
        loss = self.net(batch * math.nan if fault == "nan_input" else batch) * self.schedule.window_size
        if fault == "nan_gradient":
            return loss + (loss * 0).sqrt()
        if fault == "none":
            return None
        return loss * math.inf if fault in ("inf", "zero_weight") else loss
