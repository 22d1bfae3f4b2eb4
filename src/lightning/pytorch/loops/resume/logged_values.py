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
"""Saves and restores ``trainer.callback_metrics``, and what ``self.log`` has accumulated in the training epoch.

Saving computes no value, because that could start a collective.

"""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

import lightning.pytorch as pl
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.resumable_writer import _ResumableExperimentWriter
from lightning.pytorch.trainer.connectors.logger_connector.finite import _get_epoch_size
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.utilities import torchmetrics_internals

_MAX_METRIC_BYTES = 2**20
_METADATA_FIELDS = (
    "fx",
    "name",
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
    "dataloader_idx",
    "metric_attribute",
    "filter_infinite",
)
_SCALAR_ATTRIBUTES = ("value", "cumulated_batch_size", "_forward_cache", "_computed")
_BUILTIN_REDUCTIONS = {"min": min, "max": max, "sum": sum}


def _get_callback_metrics_state(trainer: "pl.Trainer") -> dict[str, Any]:
    """Returns the scalars in ``trainer.callback_metrics`` and their dtypes."""
    values = {}
    dtypes = {}
    for name, value in trainer._logger_connector._callback_metrics.items():
        if (scalar := _serialize_scalar(value)) is not None:
            values[name] = float(scalar["value"])
            dtypes[name] = scalar["dtype"]
    return {"monitored": values, "monitored_dtypes": dtypes}


def _restore_callback_metrics(trainer: "pl.Trainer", state: dict[str, Any]) -> None:
    for name, value in state["monitored"].items():
        scalar = {"value": value, "dtype": state.get("monitored_dtypes", {}).get(name, "float64")}
        trainer._logger_connector._callback_metrics[name] = _deserialize_scalar(scalar, trainer.strategy.root_device)


def _get_results_state(trainer: "pl.Trainer") -> dict[str, dict[str, Any]]:
    """Returns the arguments and the accumulated values of each name that is logged in training."""
    entries = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        sync = result.meta.sync
        if sync.group is not None and sync.group is not torch.distributed.group.WORLD:
            continue  # a process group cannot be saved
        scalars = {name: _serialize_scalar(getattr(result, name, None)) for name in _SCALAR_ATTRIBUTES}
        entries[key] = {
            "metadata": {name: getattr(result.meta, name) for name in _METADATA_FIELDS},
            "reduction": result.meta.reduce_fx.__name__,
            "is_builtin_reduction": result.meta.reduce_fx in _BUILTIN_REDUCTIONS.values(),
            "sync_dist": sync.should,
            "has_sync_group": sync.group is not None,
            "rank_zero_only": sync.rank_zero_only,
            "is_tensor": result.is_tensor,
            "has_reset": result.has_reset or (result.is_tensor and scalars["value"] is None),
            "had_value": result.had_value,
            "scalars": {name: scalar for name, scalar in scalars.items() if scalar is not None},
            "metric_states": _get_metric_states(result),
        }
    return entries


def _check_results_state(entries: dict[str, dict[str, Any]]) -> list[str]:
    """Returns a reason for an inexact resume for each ``Metric`` whose state is too large to be in ``entries``."""
    return [
        f"the `Metric` that is logged as {entry['metadata']['name']!r} has more than {_MAX_METRIC_BYTES >> 20} MiB of"
        " state, which is not saved, so it covers only the rest of the epoch"
        for entry in entries.values()
        if entry["metric_states"] is None
    ]


def _align_results_states(
    local_entries: dict[str, dict[str, Any]], entries_by_rank: Iterable[dict[str, dict[str, Any]]]
) -> dict[str, dict[str, Any]]:
    """Returns ``local_entries``, changed so that all ranks compute the same synced values in the same order."""
    aligned_entries: dict[str, dict[str, Any]] = {}
    for entries in entries_by_rank:
        for key, entry in entries.items():
            if key in local_entries:
                aligned_entries.setdefault(key, local_entries[key])
            elif entry["sync_dist"] and not entry["rank_zero_only"] and "_computed" not in entry["scalars"]:
                aligned_entries.setdefault(key, {**entry, "scalars": {}, "metric_states": {}})
            if key in aligned_entries and entry["metric_states"] is None:
                aligned_entries[key] = {**aligned_entries[key], "metric_states": None}
    return aligned_entries


def _restore_results(trainer: "pl.Trainer", entries: dict[str, dict[str, Any]]) -> None:
    """Adds ``entries`` to the results of the training epoch, except for names that this run has logged already."""
    results = trainer.fit_loop.epoch_loop._results
    modules = dict(trainer.lightning_module.named_modules())
    device = trainer.strategy.root_device
    for key, entry in entries.items():
        if key in results and not results[key].has_reset:
            continue
        result = _ResultMetric(_create_metadata(trainer, entry), entry["is_tensor"]).to(device)
        result.is_restored = True  # the first `self.log` of this name replaces it if the arguments have changed
        result.has_reset = entry["has_reset"]
        result.had_value = entry["had_value"]
        if "cumulated_batch_size" in entry["scalars"]:
            _get_epoch_size(result)  # registers it as a state, so that `reset` clears it
        for name, scalar in entry["scalars"].items():
            setattr(result, name, _deserialize_scalar(scalar, device))
        if not result.is_tensor:
            metric = modules.get(result.meta.metric_attribute)
            if not isinstance(metric, Metric) or entry["metric_states"] is None:
                continue
            if not torchmetrics_internals._load_metric_states(metric, entry["metric_states"]):
                continue
            result.value = metric
        torchmetrics_internals._mark_updated(result)
        results[key] = result


def _awaits_epoch_end(trainer: "pl.Trainer", name: str | None) -> bool:
    """Returns whether ``name`` is logged in ``on_train_epoch_end``, and has not been in the current epoch."""
    return any(
        result.has_reset and result.meta.fx == "on_train_epoch_end" and result.meta.name == name
        for result in trainer.fit_loop.epoch_loop._results.values()
    )


def _keep_csv_rows(trainer: "pl.Trainer") -> None:
    """Makes each ``CSVLogger`` append to an existing ``metrics.csv``, which it would otherwise replace."""
    for logger in trainer.loggers:
        if not isinstance(logger, CSVLogger) or not trainer.is_global_zero:
            continue
        if isinstance(writer := logger.experiment, _ResumableExperimentWriter):
            writer.keep_existing_rows()


def _get_metric_states(result: _ResultMetric) -> dict[str, Any] | None:
    """Returns the states that the epoch value of a logged ``Metric`` needs, or ``None`` if they are too large."""
    if result.is_tensor or result.has_reset or not result.meta.on_epoch or result._computed is not None:
        return {}
    return torchmetrics_internals._copy_metric_states(result.value, _MAX_METRIC_BYTES)


def _create_metadata(trainer: "pl.Trainer", entry: dict[str, Any]) -> _Metadata:
    reduction = _BUILTIN_REDUCTIONS[entry["reduction"]] if entry["is_builtin_reduction"] else entry["reduction"]
    metadata = _Metadata(reduce_fx=reduction, **entry["metadata"])  # type: ignore[arg-type]
    metadata.sync = _Sync(
        fn=trainer.strategy.reduce,
        _should=entry["sync_dist"],
        rank_zero_only=entry["rank_zero_only"],
        _group=torch.distributed.group.WORLD if entry["has_sync_group"] else None,
    )
    return metadata


def _serialize_scalar(value: Any) -> dict[str, Any] | None:
    """Returns ``value`` as built-in types, or ``None`` if it is not a real scalar."""
    if isinstance(value, Real):
        return {"value": float(value), "dtype": "float64"}
    if type(value) is not Tensor or value.numel() != 1 or value.is_complex():
        return None
    return {"value": value.item(), "dtype": str(value.dtype).removeprefix("torch.")}


def _deserialize_scalar(scalar: dict[str, Any], device: torch.device) -> Tensor:
    dtype = getattr(torch, scalar["dtype"])
    # Not every accelerator has float64, and a scalar on the CPU can be combined with a tensor on any device.
    return torch.tensor(scalar["value"], dtype=dtype, device="cpu" if dtype == torch.float64 else device)
