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
"""The gates, which connect the guard to a strategy's gradient reduction, and the public names for writing one."""

from lightning.fabric.invalid_loss.gates.base import DataParallelGate, GradientGate
from lightning.fabric.invalid_loss.rank_group import DistributedRankGroup, RankGroup
from lightning.fabric.invalid_loss.status import Slot

__all__ = ["DataParallelGate", "DistributedRankGroup", "GradientGate", "RankGroup", "Slot"]
