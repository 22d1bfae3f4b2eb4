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
"""Resumes a Hugging Face ``IterableDataset`` in a plain ``DataLoader``, by reading it up to the saved position.

Such a stream yields the same examples in every pass of one epoch. Nothing is ever discarded from another stream, which
may be a queue.

"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops.resume import samplers
from lightning.pytorch.utilities import datasets_internals
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_only

_PROGRESS_BAR_DELAY_SECONDS = 5


def _is_replayable_stream(loader: Any) -> bool:
    """Returns whether ``loader`` is a ``DataLoader`` without a state over a Hugging Face ``IterableDataset``."""
    if not isinstance(loader, DataLoader) or isinstance(loader, _Stateful) or not samplers._is_standard(loader):
        return False
    return datasets_internals._is_hugging_face_stream(loader.dataset)


def _describe_stream(loader: Any) -> dict[str, Any] | None:
    """Returns what determines the batches of the pass that ``loader`` starts now, if it is a replayable stream."""
    if not _is_replayable_stream(loader):
        return None
    return {
        "epoch": int(loader.dataset.epoch),
        "batch_size": loader.batch_size,
        "num_workers": max(loader.num_workers, 1),  # one worker reads the shards in the main process's order
        "seed_checksum": datasets_internals._compute_seed_checksum(loader.dataset),
    }


def _find_stream_change(saved: dict[str, Any], loader: DataLoader) -> str | None:
    """Returns why ``loader`` does not yield the batches of the pass that ``saved`` describes, if it does not."""
    current = _describe_stream(loader)
    assert current is not None
    for name in ("batch_size", "num_workers"):
        if current[name] != saved[name]:
            return (
                f"the stream starts from its beginning, because its loader has `{name}={current[name]}` and was saved"
                f" with `{name}={saved[name]}`"
            )
    if current["seed_checksum"] != saved["seed_checksum"]:
        return (
            "the stream is shuffled with another seed, so its new order repeats some samples and leaves out others."
            " Pass a constant `seed` to `shuffle` and `interleave_datasets`"
        )
    return None


def _discard_batches(iterator: Iterator, batch_count: int) -> bool:
    """Reads and discards ``batch_count`` batches. Returns ``False`` if ``iterator`` has fewer."""
    rank_zero_info(f"Reading and discarding {batch_count} batches of the stream, to reach the checkpoint's position.")
    progress_bar = tqdm(
        islice(iterator, batch_count),
        desc="Resuming the stream",
        total=batch_count,
        leave=False,
        delay=_PROGRESS_BAR_DELAY_SECONDS,
        disable=rank_zero_only.rank != 0,
    )
    return sum(1 for _ in progress_bar) == batch_count
