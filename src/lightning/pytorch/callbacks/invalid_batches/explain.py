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
"""Replays a record, and reports the samples, the layer and the operation that fail.

A *microbatch* here is the record itself or an entry of its ``window``: a batch with its index and RNG state.

"""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import lightning.pytorch as pl
from lightning.pytorch.callbacks.invalid_batches.replay import _Replay, _ReplayResult
from lightning.pytorch.callbacks.invalid_batches.sample_search import (
    _BatchSamples,
    _find_failing_samples,
    _find_outlier_samples,
)
from lightning.pytorch.callbacks.invalid_batches.tracer import _NonFiniteOrigin, _NonFiniteTracer

log = logging.getLogger(__name__)

_MIN_SPIKE_RATIO = 3


@dataclass(frozen=True, repr=False)
class Explanation:
    """The result of replaying a record. It prints as a short report.

    Attributes:
        batch_idx: The index of the first batch that fails.
        samples: The positions in that batch of the samples that fail. Empty if no individual sample is the cause.
        phase: ``"input"``, ``"forward"`` or ``"backward"``.
        layer: The qualified name of the innermost module, which is ``""`` for the ``LightningModule``'s own code.
            ``None`` for ``"input"`` and for a spike of the loss.
        operation: The operation, with its source line. ``None`` for ``"input"`` and for spikes.
        summary: The failure, in one sentence.
        notes: Further findings, and how the replay differed from the run.
        indices: The dataset indices of ``samples``. Empty if the record does not have them.

    """

    batch_idx: int
    samples: list[int]
    phase: Literal["input", "forward", "backward"]
    layer: str | None
    operation: str | None
    summary: str
    notes: tuple[str, ...] = ()
    indices: list[int | str] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state)  # type: ignore[misc]  # An older pickle lacks `indices`.

    def __repr__(self) -> str:
        rows = [
            ("samples", ", ".join(map(str, self.samples)) or "no individual sample was identified"),
            ("indices", f"{', '.join(map(repr, self.indices))} of the dataset" if self.indices else None),
            ("phase", self.phase),
            ("layer", "the LightningModule's own code" if self.layer == "" else self.layer),
            ("operation", self.operation),
            *(("note", note) for note in self.notes),
        ]
        lines = [f"  {name + ':':<11}{text}" for name, text in rows if text is not None]
        return "\n".join([f"Batch {self.batch_idx}: {self.summary}", *lines])


def _explain_record(record: dict[str, Any], module: "pl.LightningModule") -> Explanation | None:
    """Implements :meth:`InvalidBatchRecorder.explain` for a loaded ``record``, with the same result and errors."""
    module = getattr(module, "_orig_mod", module)  # unwraps `torch.compile`
    if not isinstance(module, pl.LightningModule):
        raise TypeError(f"`explain` needs an instance of the `LightningModule` that was trained, but got {module!r}.")
    if "batch" in record["omitted"]:
        raise ValueError(
            f"The record cannot be replayed, because its batch was omitted: {record['omitted']['batch']}. Record it"
            " again with a picklable batch that fits into `max_bytes`."
        )
    if record["batch"] is None and record.get("exception"):
        return Explanation(record["batch_idx"], [], "input", None, None, f"loading it raised {record['exception']}")

    replay = _Replay(record, module)
    if "window" in record["omitted"]:
        replay.notes.append(f"The record lacks batches of the accumulation window: {record['omitted']['window']}.")
    microbatches = [entry for entry in (*record.get("window", ()), record) if entry["batch"] is not None]
    with replay.load_recorded_state():
        explanation = _find_first_failure(replay, microbatches)
    if explanation is None:
        message = f"Nothing fails in the replay. The recorded reason is {record['reason']!r}."
        log.info(" ".join([message, *replay.notes]))
        return None
    microbatch = next(entry for entry in reversed(microbatches) if entry["batch_idx"] == explanation.batch_idx)
    indices = _get_dataset_indices(replay, microbatch, explanation.samples)
    return replace(explanation, notes=(*explanation.notes, *replay.notes), indices=indices)


def _get_dataset_indices(replay: _Replay, microbatch: dict[str, Any], positions: list[int]) -> list[int | str]:
    """Returns the dataset indices of the samples at ``positions``, or ``[]``. Adds a note if they are uncertain."""
    indices = microbatch.get("indices")
    if not (indices and positions):
        return []
    if len(indices) != _BatchSamples(microbatch["batch"]).size:
        replay.notes.append(f"The batch's rows are not the dataset's samples. It was made from the indices {indices}.")
        return []
    if replay.record["has_custom_collate"]:
        replay.notes.append("The indices are right if the loader's `collate_fn` keeps the samples in order.")
    return [indices[position] for position in positions]


def _find_first_failure(replay: _Replay, microbatches: list[dict[str, Any]]) -> Explanation | None:
    """Replays all ``microbatches``, and explains the first that fails, or else the recorded spike or missing loss.

    Raises:
        RuntimeError: If the step raises another type of exception than the recorded one.

    """
    if not microbatches:
        return None
    record = replay.record
    results = [replay.run_step(microbatch) for microbatch in microbatches]
    recorded_error_name = (record.get("exception") or "").partition(":")[0].rpartition(".")[2]
    for result in results:
        if result.error is not None and type(result.error).__name__ != recorded_error_name:
            raise RuntimeError(
                f"The replay raised {result.error!r}, which the recorded step did not. Give the module whatever its"
                " step needs besides the weights, such as attributes that hooks set."
            ) from result.error
    failing = [microbatch for microbatch, result in zip(microbatches, results) if result.has_failed]
    if failing:
        replay.notes += [f"Batch {microbatch['batch_idx']} fails too." for microbatch in failing[1:]]
        return _trace_failure(replay, failing[0])
    if record["reason"] == "spike":
        return _explain_loss_spike(replay, record, results[-1])
    if record.get("gradient") == "gradient_spike":
        return _explain_gradient_spike(replay, microbatches, results)
    return None if results[-1].losses else _trace_failure(replay, microbatches[-1])


def _trace_failure(replay: _Replay, microbatch: dict[str, Any]) -> Explanation | None:
    """Explains an exception, a non-finite value or a missing loss. Returns ``None`` if the tracer finds no origin."""
    tracer = _NonFiniteTracer(replay.module, replay.device)
    result = replay.run_step(microbatch, tracer=tracer)
    samples = _BatchSamples(microbatch["batch"])
    batch_idx = microbatch["batch_idx"]
    phase: Literal["forward", "backward"] = "backward" if result.failed_in_backward else "forward"

    def is_failing(batch: Any) -> bool:
        trial = replay.run_step({**microbatch, "batch": batch}, check_gradients=result.failed_in_backward)
        return trial.has_failed or not trial.losses

    if result.error is not None:
        site = tracer.find_error_site(result.error)
        summary = f"the step raised {type(result.error).__name__}: {result.error}"
        failing_positions = _find_failing_samples(samples, is_failing, suspects=[]) or []
        return Explanation(batch_idx, failing_positions, phase, site.layer or "", str(site), summary)

    origin = tracer.find_origin(result.nonfinite_tensors if result.losses else tracer.get_checked_tensors())
    if origin is None:
        return None
    suspects = _get_suspect_positions(samples, origin)
    positions = _find_failing_samples(samples, is_failing, suspects)
    if positions is None:  # for example, the failure depends on the dropout mask, and so on the position
        are_suspects_valid = suspects and (origin.is_in_batch or _has_row_per_sample(replay, microbatch, origin))
        positions = suspects if are_suspects_valid else []
    summary = _format_origin(origin, result)
    if origin.is_in_batch:
        return Explanation(batch_idx, positions, "input", None, None, summary)
    if result.failed_in_backward and (loss_scale := replay.record.get("loss_scale", 1.0)) != 1:
        replay.notes.append(f"Backward ran with the loss scale of the run, {loss_scale:g}.")
    if origin.is_derivative:
        phase = "backward"
    return Explanation(batch_idx, positions, phase, origin.site.layer or "", str(origin.site), summary)


def _get_suspect_positions(samples: _BatchSamples, origin: _NonFiniteOrigin) -> list[int]:
    """Returns the positions that the non-finite rows of ``origin`` correspond to, if its rows can be samples."""
    positions = samples.map_rows_to_positions(origin.row_mask)
    if origin.is_in_batch:
        return positions
    is_parameter_or_buffer = origin.source_name is not None
    affects_whole_batch = 1 < samples.size == len(positions)
    return [] if is_parameter_or_buffer or affects_whole_batch else positions


def _has_row_per_sample(replay: _Replay, microbatch: dict[str, Any], origin: _NonFiniteOrigin) -> bool:
    """Returns ``False`` if a batch with one more sample has the same origin with the same number of rows."""
    samples = _BatchSamples(microbatch["batch"])
    tracer = _NonFiniteTracer(replay.module, replay.device)
    result = replay.run_step({**microbatch, "batch": samples.select([*range(samples.size), 0])}, tracer=tracer)
    other = tracer.find_origin(result.nonfinite_tensors)
    return other is None or other.site != origin.site or len(other.row_mask) != len(origin.row_mask)


def _format_origin(origin: _NonFiniteOrigin, result: _ReplayResult) -> str:
    """Returns a sentence on where the non-finite value came from, and how far it propagated."""
    if origin.source_name is not None:
        cause = f"`{origin.source_name}` holds {origin.value}"
    else:
        cause = f"{'the derivative of ' if origin.is_derivative else ''}`{origin.site.operation}` gave {origin.value}"
        if origin.is_from_mask:
            cause += " from the -inf of a mask"
    if not result.losses:
        return f"{cause}, and the step returned no loss."
    if not result.failed_in_backward:
        return f"{cause}, which reached the loss."
    return f"{cause}, which reached the gradients{'' if origin.is_derivative else ' but not the loss'}."


def _sum_finite_losses(result: _ReplayResult) -> float:
    return sum(loss.float().mean().item() for loss in result.losses if loss.isfinite().all())


def _compute_total_norm(result: _ReplayResult) -> float:
    return math.hypot(*result.gradient_norms.values())


def _explain_loss_spike(replay: _Replay, microbatch: dict[str, Any], result: _ReplayResult) -> Explanation:
    """Returns the samples of ``microbatch`` whose loss is an outlier."""

    def compute_loss(batch: Any) -> float:
        return _sum_finite_losses(replay.run_step({**microbatch, "batch": batch}, check_gradients=False))

    samples = _BatchSamples(microbatch["batch"])
    outliers = _find_outlier_samples(samples, compute_loss)
    summary = f"the loss spiked to {_sum_finite_losses(result):.4g}."
    if outliers:
        summary += f" Without these samples, it is {compute_loss(samples.replace_samples(outliers)):.4g}."
    return Explanation(microbatch["batch_idx"], outliers, "forward", None, None, summary)


def _explain_gradient_spike(
    replay: _Replay, microbatches: list[dict[str, Any]], results: list[_ReplayResult]
) -> Explanation | None:
    """Returns the samples, or else the batch, whose gradient norm is ``_MIN_SPIKE_RATIO`` times that of the rest.

    Returns ``None`` if there are none. That is common, because every rank records a spike of the gradient.

    """
    microbatch, result = max(zip(microbatches, results), key=lambda pair: _compute_total_norm(pair[1]))

    def compute_norm(batch: Any) -> float:
        return _compute_total_norm(replay.run_step({**microbatch, "batch": batch}))

    samples = _BatchSamples(microbatch["batch"])
    norm = _compute_total_norm(result)
    outliers = _find_outlier_samples(samples, compute_norm)
    norm_without_outliers = compute_norm(samples.replace_samples(outliers)) if outliers else norm
    norm_of_other_batches = max((_compute_total_norm(other) for other in results if other is not result), default=norm)
    summary = f"the gradient's norm spiked to {norm:.4g}."
    if norm > _MIN_SPIKE_RATIO * norm_without_outliers:
        summary += f" Without these samples, it is {norm_without_outliers:.4g}."
    elif norm > _MIN_SPIKE_RATIO * norm_of_other_batches:
        outliers = []
        summary += f" The other batches of the accumulation window give at most {norm_of_other_batches:.4g}."
    else:
        return None
    parameter_name = max(result.gradient_norms, key=result.gradient_norms.__getitem__)
    layer_name = parameter_name.rpartition(".")[0]
    note = f"`{parameter_name}` has the largest gradient."
    return Explanation(microbatch["batch_idx"], outliers, "backward", layer_name, None, summary, (note,))
