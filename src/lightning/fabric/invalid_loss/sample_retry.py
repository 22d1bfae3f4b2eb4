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
"""Retries a sample whose read has failed, and distinguishes a bad sample from a storage outage."""

import logging
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from lightning.fabric.invalid_loss.data_errors import _format_error, _normalize_index
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states

log = logging.getLogger(__name__)

_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 10.0
_SEARCH_SAMPLE_COUNT = 256
_SEARCH_TIMEOUT_SECONDS = 10.0
_OUTAGE_SAMPLE_COUNT = 64
_OUTAGE_FAILURE_RATE = 0.25
_PROBES_PER_BATCH = 4


class _BadSampleError(Exception):
    """A sample fails while other samples can be read. The message is the sample's error."""


class _UnreadableDatasetError(Exception):
    """Other samples fail too, and retrying has timed out or cannot help."""


class _RetryingReader:
    """Reads single samples. After a failure, it probes other samples to find out whether the storage is available.

    Args:
        read_fn: Returns the sample at an index.
        readable_indices: The indices of recent batches that were read without an error. The reader updates it.
        search_indices: The indices among which to search for a readable sample while none is known.
        dataset_indices: The indices of the whole dataset. Empty if they are unknown.
        outage_seconds: How long to retry during an outage.

    """

    def __init__(
        self,
        read_fn: Callable[[Any], Any],
        readable_indices: deque[list[Any]],
        search_indices: Sequence[Any],
        dataset_indices: Sequence[Any],
        outage_seconds: float,
    ) -> None:
        self._read_fn = read_fn
        self._readable_indices = readable_indices
        self._search_indices = search_indices
        self._dataset_indices = dataset_indices
        self._outage_seconds = outage_seconds
        self._searched_count = 0
        self._search_generator: random.Random | None = None

    def read_sample(self, index: Any, batch_indices: Sequence[Any]) -> Any:
        """Returns the sample at ``index``, which belongs to the batch with ``batch_indices``.

        Raises:
            _BadSampleError: If the sample fails both before and after a successful probe of other samples.
            _UnreadableDatasetError: If the probes fail for ``outage_seconds``, or if no sample has ever been readable
                and the error is not an ``OSError``.

        """
        deadline = time.monotonic() + self._outage_seconds
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        is_first_failure = True
        was_storage_available = False
        while True:
            try:
                sample = self._read_fn(index)
            except Exception as error:
                cause = _format_error(error)
                may_be_transient = isinstance(error, OSError)
            else:
                self._readable_indices.append([index])
                return sample

            if is_first_failure:  # Most failures are transient, so retry once before probing other samples.
                is_first_failure = False
                continue

            probes = self._select_probes(index)
            if self._is_storage_available(probes) if probes else self._search_readable_sample(index, batch_indices):
                if was_storage_available:
                    raise _BadSampleError(cause)
                was_storage_available = True  # An outage may have ended after the read, so retry once more.
                continue

            was_storage_available = False
            is_outage_start = backoff_seconds == _INITIAL_BACKOFF_SECONDS
            others = "samples that were readable before" if probes else f"all {self._searched_count} others tried"
            details = f"Sample {_normalize_index(index)!r} fails with `{cause}`, and so do {others}."
            if is_outage_start and not (probes or may_be_transient):
                raise _UnreadableDatasetError(
                    f"no sample of the dataset can be read. {details} Fix the dataset's code or files."
                )
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise _UnreadableDatasetError(
                    f"the dataset could not be read for `outage_seconds={self._outage_seconds}`. {details} Check the"
                    " storage and the dataset's paths, or increase `outage_seconds`."
                )
            if is_outage_start:
                log.warning(
                    f"{details} This looks like a storage outage. Retrying for up to"
                    f" `outage_seconds={self._outage_seconds}`."
                )
            time.sleep(min(backoff_seconds, remaining_seconds))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def get_known_indices(self) -> list[Any]:
        """Returns the first few indices of each recent readable batch, without duplicates and the oldest first."""
        indices = (index for batch in self._readable_indices for index in batch[:_PROBES_PER_BATCH])
        return list({_normalize_index(index): index for index in indices}.values())

    def _select_probes(self, index: Any) -> list[Any]:
        """Returns up to four indices that were readable: the two nearest to ``index``, and two old ones.

        Nearby indices tend to be on the same storage, and old ones are no longer in a cache.

        """
        failed_key = _normalize_index(index)
        indices_by_key = {_normalize_index(other): other for other in self.get_known_indices()}
        indices_by_key.pop(failed_key, None)
        nearest_keys = []
        if isinstance(failed_key, int):
            integer_keys = [key for key in indices_by_key if isinstance(key, int)]
            nearest_keys = sorted(integer_keys, key=lambda key: abs(key - failed_key))[:2]
        other_keys = [key for key in indices_by_key if key not in nearest_keys]
        middle = max(1, len(other_keys) // 2)
        old_keys = other_keys[:1] + other_keys[middle : middle + 1]
        return [indices_by_key[key] for key in (*nearest_keys, *old_keys)]

    def _is_storage_available(self, probes: list[Any]) -> bool:
        """Reads ``probes``. It is no outage if one of them has become corrupt, or a shard with several of them."""
        failed_keys = {_normalize_index(index) for index in probes if not self._is_readable(index)}
        if len(failed_keys) < min(2, len(probes)):
            return True
        if self._is_failure_rate_high():
            return False
        # Forget the failed probes, or each further sample of their shard would measure the failure rate again.
        kept = [batch for batch in self._readable_indices if failed_keys.isdisjoint(map(_normalize_index, batch))]
        self._readable_indices.clear()
        self._readable_indices.extend(kept)
        return True

    def _is_failure_rate_high(self) -> bool:
        """Reads random samples of the whole dataset, and returns whether ``_OUTAGE_FAILURE_RATE`` of them fail."""
        indices = _draw_indices(self._dataset_indices or self.get_known_indices(), _OUTAGE_SAMPLE_COUNT)
        deadline = time.monotonic() + _SEARCH_TIMEOUT_SECONDS
        failure_count = 0
        for read_count, index in enumerate(indices, start=1):
            failure_count += not self._is_readable(index)
            if failure_count >= _OUTAGE_FAILURE_RATE * len(indices) or time.monotonic() > deadline:
                return failure_count >= _OUTAGE_FAILURE_RATE * read_count
        return False

    def _search_readable_sample(self, index: Any, batch_indices: Sequence[Any]) -> bool:
        """Returns whether another sample is readable. It searches beyond the batch, which may be corrupt as a whole."""
        deadline = time.monotonic() + _SEARCH_TIMEOUT_SECONDS
        random_indices = _draw_indices(self._search_indices, _SEARCH_SAMPLE_COUNT)
        candidates = {_normalize_index(other): other for other in (*batch_indices, *random_indices)}
        candidates.pop(_normalize_index(index), None)
        ordered_candidates = list(candidates.values())
        if self._search_generator is not None:
            self._search_generator.shuffle(ordered_candidates)
        self._searched_count = 0
        for candidate in ordered_candidates:
            self._searched_count += 1
            if self._is_readable(candidate):
                self._readable_indices.append([candidate])
                return True
            if time.monotonic() > deadline:
                # Each failure may take as long as a timeout, so the next search must start with other samples.
                self._search_generator = self._search_generator or random.Random(0)
                break
        return False

    def _is_readable(self, index: Any) -> bool:
        """Probes ``index`` and restores the RNG state, because which samples are probed changes with a resume."""
        rng_states = _collect_rng_states(include_cuda=False)
        try:
            self._read_fn(index)
        except Exception:
            return False
        finally:
            _set_rng_states(rng_states)
        return True


def _draw_indices(indices: Sequence[Any], count: int) -> list[Any]:
    """Returns up to ``count`` random elements of ``indices``. It uses a fixed seed, and not the global RNG."""
    positions = random.Random(0).sample(range(len(indices)), min(len(indices), count))
    return [indices[position] for position in positions]
