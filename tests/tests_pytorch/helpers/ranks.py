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
"""Trainers for forked ranks.

`PL_TEST_ACCELERATOR=cuda` moves them to that accelerator, and to its own backend.
"""

import multiprocessing
import os

from tests_fabric.helpers.ranks import (
    TIMEOUT,
    RankError,
    assert_all_raise,
    collect_rank_results,
    find_free_port,
    run_on_ranks,
)

from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

__all__ = [
    "TIMEOUT",
    "RankError",
    "assert_all_raise",
    "find_free_port",
    "collect_rank_results",
    "run_on_ranks",
]  # shared with Fabric's tests

QUIET_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class ListLogger(Logger):
    name = "list"
    version = 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def get_column(self, name):
        return {row["step"]: row[name] for row in self.rows if name in row}


def set_unique_nccl_host():
    """Gives this rank a unique NCCL host ID, because NCCL lets ranks share a GPU only across hosts."""
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def get_accelerator_name():
    """Returns the accelerator under test in a forked rank, and "cpu" in the test process.

    A test must fork its ranks before it trains in its own process, or they could not initialize CUDA.

    """
    return os.environ.get("PL_TEST_ACCELERATOR", "cpu") if multiprocessing.parent_process() else "cpu"


def _get_device_options(world_size, ddp):
    name = get_accelerator_name()
    is_distributed = world_size > 1 or ddp is not None
    ddp = {"timeout": TIMEOUT, **(ddp or {})}
    if name == "cpu":
        return {
            "accelerator": name,
            "devices": world_size,
            "strategy": DDPStrategy(**ddp) if is_distributed else "auto",
        }
    accelerator = AcceleratorRegistry.get(name)
    device_count = accelerator.auto_device_count()
    assert device_count, f"this machine has no {name} device"
    devices = accelerator.get_parallel_devices(accelerator.parse_devices(min(world_size, device_count)))
    if world_size > device_count:
        ddp["parallel_devices"] = [devices[rank % device_count] for rank in range(world_size)]
        set_unique_nccl_host()
    strategy = DDPStrategy(**ddp) if is_distributed else SingleDeviceStrategy(devices[0])
    return {"accelerator": name, "devices": len(devices), "strategy": strategy}


def create_test_trainer(world_size, ddp=None, **options):
    defaults = {"max_epochs": 1, "use_distributed_sampler": False, "log_every_n_steps": 1}
    return Trainer(**{**QUIET_OPTIONS, **_get_device_options(world_size, ddp), **defaults, **options})
