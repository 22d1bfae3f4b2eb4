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
"""The private names of Hugging Face's ``datasets``, which is never imported here."""

import sys
import zlib
from collections.abc import Iterator
from typing import Any


def _is_hugging_face_stream(dataset: Any) -> bool:
    """Returns whether ``dataset`` is a ``datasets.IterableDataset``."""
    stream_class = getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ())
    return isinstance(dataset, stream_class)


def _has_shuffle_buffer(stream: Any) -> bool:
    """Returns whether ``stream`` has a shuffle buffer, whose examples its ``state_dict`` leaves out."""
    return any(type(stage).__name__ == "BufferShuffledExamplesIterable" for stage in _iterate_stages(stream))


def _compute_seed_checksum(stream: Any) -> int:
    """Returns a checksum of the generators with which ``stream`` shuffles or interleaves."""
    generators: list[Any] = [getattr(stage, "generator", None) for stage in _iterate_stages(stream)]
    states = [generator.bit_generator.state for generator in generators if hasattr(generator, "bit_generator")]
    return zlib.crc32(repr(states).encode())


def _iterate_stages(stream: Any) -> Iterator[Any]:
    """Yields the example iterables of which ``stream`` is composed."""
    stages = [stream._ex_iterable]
    while stages:
        stage = stages.pop()
        yield stage
        stages += getattr(stage, "ex_iterables", [])
        if hasattr(stage, "ex_iterable"):
            stages.append(stage.ex_iterable)
