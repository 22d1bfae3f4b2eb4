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
"""Generates a fault schedule with faults at random positions."""

from tests_pytorch.helpers.faults import REASONS, FaultSchedule

DDP_OPTIONS = [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}, {"bucket_cap_mb": 1e-5}]


def draw_schedule(rng, world_size, extra_fault_kinds=(), clean_batch_count=0):
    """Returns a random schedule for `world_size` ranks, with no fault in the first `clean_batch_count` batches."""
    batches = clean_batch_count + rng.randint(1, 9)
    fault_kinds = [*REASONS, "nan_gradient", *extra_fault_kinds, *extra_fault_kinds]
    positions = [
        (rng.randrange(world_size), rng.randrange(clean_batch_count, batches)) for _ in range(rng.randint(1, 7))
    ]
    return FaultSchedule(
        strategy=rng.choice(["never_skip", "skip_if_any"]),
        faults={position: rng.choice(fault_kinds) for position in positions},
        world_size=world_size,
        batch_count=batches,
        window_size=rng.randint(1, 4),
        epoch_count=rng.randint(1, 2),
        clip_threshold=rng.choice([None, 0.4]),
        is_weighted=rng.random() < 0.5,
        ddp=rng.choice(DDP_OPTIONS) if world_size > 1 else None,
    )
