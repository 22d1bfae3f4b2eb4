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
"""Gets, sets and serializes the state of the random number generators (RNGs)."""

import base64
import hashlib
import inspect
import json
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_CPU = torch.device("cpu")


def _get_global_rng_state(device: torch.device) -> dict[str, Any]:
    """Returns the state of the global RNGs of Python, NumPy, torch and ``device``, without synchronizing with it."""
    torch_states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu" and (get_state := getattr(getattr(torch, device.type, None), "get_rng_state", None)):
        torch_states[device.type] = _call_with_device(get_state, device)
    host_states: dict[str, Any] = {"python": random.getstate()}
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy_state = numpy.random.get_state(legacy=False)
        if numpy_state["bit_generator"] == "MT19937":  # the others hold no array
            numpy_state["state"]["key"] = numpy_state["state"]["key"].tobytes().hex()
        host_states["numpy"] = numpy_state
    return {"rng_states": torch_states, "host_rng_states": host_states}


def _get_rng_state(device: torch.device = _CPU, generators: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    """Returns the state of the global RNGs, and of ``generators``."""
    return {**_get_global_rng_state(device), "generators": [generator.get_state() for generator in generators]}


def _set_rng_state(
    state: dict[str, Any], device: torch.device = _CPU, generators: Sequence[torch.Generator | None] = ()
) -> None:
    """Restores a result of :func:`_get_rng_state` or :func:`_get_global_rng_state`.

    An RNG that ``state`` lacks is left unchanged. ``None`` in ``generators`` skips the state at that index.

    """
    torch_states = state["rng_states"]
    host_states = state.get("host_rng_states", {})
    if "cpu" in torch_states:
        torch.set_rng_state(torch_states["cpu"])
    if device.type != "cpu" and device.type in torch_states:
        _call_with_device(getattr(torch, device.type).set_rng_state, device, torch_states[device.type])
    if "python" in host_states:
        random.setstate(host_states["python"])
    if "numpy" in host_states and (numpy := sys.modules.get("numpy")) is not None:
        numpy_state = host_states["numpy"]
        if numpy_state["bit_generator"] == "MT19937":
            key = numpy.frombuffer(bytes.fromhex(numpy_state["state"]["key"]), dtype=numpy.uint32)
            numpy_state = {**numpy_state, "state": {**numpy_state["state"], "key": key}}
        numpy.random.set_state(numpy_state)
    for generator, generator_state in zip(generators, state.get("generators", ())):
        if generator is not None:
            generator.set_state(generator_state)


@contextmanager
def _preserve_rng_state(device: torch.device = _CPU) -> Iterator[None]:
    """Restores the state of the global RNGs on exit."""
    state = _get_global_rng_state(device)
    try:
        yield
    finally:
        _set_rng_state(state, device)


def _has_torch_rng_advanced(state: dict[str, Any], device: torch.device) -> bool:
    """Returns whether one of torch's global RNGs has left ``state``."""
    current_states = _get_global_rng_state(device)["rng_states"]
    return any(
        not torch.equal(earlier_state, current_states[device_type])
        for device_type, earlier_state in state["rng_states"].items()
        if device_type in current_states
    )


def _call_with_device(function: Callable, device: torch.device, *args: Any) -> Any:
    """Calls ``function`` with ``device`` as its last argument, unless its backend has no such parameter."""
    return function(*args, device) if len(inspect.signature(function).parameters) > len(args) else function(*args)


def _derive_seed(*inputs: int | str) -> int:
    """Returns a 62-bit seed that is a hash of ``inputs``."""
    return int.from_bytes(hashlib.sha256(repr(inputs).encode()).digest()[:8], "big") >> 2


def _seed_host_rngs(seed: int) -> None:
    """Seeds the global RNGs of Python, NumPy and torch, but none of an accelerator."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(_derive_seed(seed) % 2**32)  # the same seed would give it the same stream as torch


def _serialize_rng_state(state: dict[str, Any]) -> str:
    """Returns ``state`` as text, which loads with ``weights_only=True`` and is not affected by ``map_location``."""
    return base64.b64encode(zlib.compress(json.dumps(state, default=_encode_array).encode(), 1)).decode()


def _deserialize_rng_state(text: str) -> dict[str, Any]:
    """Returns the state from which :func:`_serialize_rng_state` has produced ``text``."""
    state = json.loads(zlib.decompress(base64.b64decode(text)), object_hook=_decode_array)
    version, words, next_gaussian = state["host_rng_states"]["python"]
    state["host_rng_states"]["python"] = (version, tuple(words), next_gaussian)
    return state


def _encode_array(value: Any) -> Any:
    return {"bytes": bytes(value.tolist()).hex()} if isinstance(value, torch.Tensor) else value.tolist()


def _decode_array(value: dict[str, Any]) -> Any:
    if "bytes" not in value:
        return value
    return torch.tensor(list(bytes.fromhex(value["bytes"])), dtype=torch.uint8, device=_CPU)
