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
r"""
Invalid Batch Recorder
======================

Saves the batches whose loss was invalid, and finds the sample and the layer that caused it.

"""

import logging
import pickle
import posixpath
import sys
from typing import TYPE_CHECKING, Any, Optional

from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.data_errors import _UNREADABLE_REASON
from lightning.fabric.invalid_loss.status import _UNRECORDED_REASONS
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.callbacks.invalid_batches.lost_data_log import _LostDataLog
from lightning.pytorch.callbacks.invalid_batches.record_io import (
    _FORMAT_VERSION,
    _decode_record,
    _read_record,
    _serialize_record,
    _write_record,
)
from lightning.pytorch.callbacks.invalid_batches.summary import LostDataSummary, _summarize_log
from lightning.pytorch.callbacks.invalid_batches.window import _BufferedBatch, _WindowBuffer
from lightning.pytorch.utilities import InvalidLossEvent
from lightning.pytorch.utilities.batch_tracking import _BatchLocation, _get_training_location, _has_custom_collate
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.pickle_aliases import _DiscardedState
from lightning.pytorch.utilities.rng_state import _get_global_rng_state
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning.pytorch.utilities.types import STEP_OUTPUT

if TYPE_CHECKING:
    from lightning.pytorch.callbacks.invalid_batches.explain import Explanation

log = logging.getLogger(__name__)

_RECORDED_TRAINER_ATTRIBUTES = (
    "accumulate_grad_batches",
    "estimated_stepping_batches",
    "is_last_batch",
    "local_rank",
    "max_epochs",
    "max_steps",
    "num_training_batches",
)
# The attributes that a pickle does not carry over. The last four exist only in pickles of earlier releases.
_TRANSIENT_ATTRIBUTES = ("_window", "_lost_data_log", "_window_id", "_dropped", "_list", "_places")
_Slot = _DiscardedState  # for pickles of earlier releases


class InvalidBatchRecorder(Callback):
    """Saves each batch whose loss was invalid, with the weights and the RNG state of its step.

    The rank with the invalid loss writes one record, which :meth:`explain` replays. A non-finite gradient or a gradient
    spike has no known rank or batch, so then each rank writes all valid batches of the accumulation window. A failed
    write is logged as a warning, and training continues.

    Each rank also appends a line to ``lost-v1-rank=N.jsonl`` for each invalid batch and each unreadable sample, in
    training and evaluation, with the samples' indices, and their IDs if the dataset has a method
    ``get_sample_id(index)``. :meth:`summarize` reads those files.

    Args:
        dirpath: A local directory or an fsspec URL. By default, ``invalid_batches`` in ``trainer.default_root_dir``.
        max_records: The maximum number of records, over all ranks. It does not limit the JSON Lines files.
        max_bytes: The maximum size of a record. To fit, a record omits the frozen parameters, then the buffers, then
            the trainable parameters, and then the oldest batches. It also limits the copies of the accumulation
            window's batches, which stay on their device.

    Raises:
        MisconfigurationException: If ``max_records`` or ``max_bytes`` is not a positive integer.

    Example::

        trainer = Trainer(callbacks=[InvalidBatchRecorder("invalid_batches")])
        trainer.fit(model)
        print(InvalidBatchRecorder.explain("invalid_batches/epoch=0-step=3-batch=3-rank=1.pt", model))

    """

    def __init__(self, dirpath: _PATH | None = None, max_records: int = 10, max_bytes: int = 256 * 2**20) -> None:
        for name, value in (("max_records", max_records), ("max_bytes", max_bytes)):
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise MisconfigurationException(f"`InvalidBatchRecorder({name}={value!r})` must be a positive integer.")
        self.dirpath = dirpath
        self.max_records = max_records
        self.max_bytes = max_bytes
        self._record_count = 0
        self._window = _WindowBuffer()
        self._lost_data_log = _LostDataLog()

    @staticmethod
    def load(path: _PATH, weights_only: bool = True) -> dict[str, Any]:
        """Returns a record as a dictionary, with its tensors on the CPU.

        Args:
            path: A local path or an fsspec URL.
            weights_only: Whether to accept only tensors, built-in containers and the classes that are allowed by
                ``torch.serialization.safe_globals``. Pass ``False`` only for a file that you trust.

        Raises:
            pickle.UnpicklingError: If the batch holds a class that is not allowed. The message lists those classes.
            ValueError: If the file is damaged, or is no record that this version can read.

        """
        return _read_record(path, weights_only)

    @staticmethod
    def explain(path: _PATH, module: "pl.LightningModule", weights_only: bool = True) -> Optional["Explanation"]:
        """Replays a record in this process, to find the samples, the layer and the operation that fail.

        The replay uses the weights, RNG state, precision and device type of the record. Afterwards, ``module`` and the
        global RNGs are unchanged.

        Args:
            path: A local path or an fsspec URL.
            module: An instance of the module that was trained. It provides the weights that the record omits.
            weights_only: As in :meth:`load`.

        Returns:
            An object that prints as a short report, or ``None`` if nothing in the record fails.

        Raises:
            pickle.UnpicklingError: If the batch holds a class that is not allowed. The message lists those classes.
            ValueError: If the file is not a readable record, lacks its batch, or does not fit ``module``.
            TypeError: If ``module`` is not a ``LightningModule``.
            RuntimeError: If the step raises an exception that it did not raise in training.

        """
        # local import to avoid a circular import
        from lightning.pytorch.callbacks.invalid_batches.explain import _explain_record

        return _explain_record(_read_record(path, weights_only), module)

    @staticmethod
    def summarize(dirpath: _PATH) -> LostDataSummary:
        """Counts the invalid batches and unreadable samples of all ranks, and infers which samples are bad.

        Args:
            dirpath: The recorder's local directory or fsspec URL. If it does not exist, as after a run without a fault,
                the summary is empty.

        Returns:
            An object that prints as a short table, and has the ``suspect_indices`` of the training dataset.

        Raises:
            NotADirectoryError: If ``dirpath`` is a file.

        """
        return _summarize_log(str(dirpath))

    @override
    def on_train_epoch_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if pl_module.automatic_optimization:
            self._window.clear()

    @override
    def on_train_batch_start(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", batch: Any, batch_idx: int
    ) -> None:
        if _takes_dataloader_iter(pl_module):  # the arguments are those of the previous batch
            batch = None
            batch_idx = trainer.fit_loop.epoch_loop.batch_idx
        window = self._window
        window.enter_window(_get_window_id(trainer, batch_idx))
        location = _get_training_location(trainer, batch_idx)
        window.locations.append(location)
        if self._record_count >= self.max_records:
            window.batches.clear()
            return
        window.batches.append(_BufferedBatch(batch_idx, _get_global_rng_state(pl_module.device), location.indices))
        window.store_copy(batch, self.max_bytes)

    @override
    def on_train_batch_end(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        batches = self._window.batches
        if batches and batches[-1].batch_idx == batch_idx and _takes_dataloader_iter(pl_module):
            self._window.store_copy(batch, self.max_bytes)

    @override
    def on_invalid_loss(
        self,
        trainer: "pl.Trainer",
        pl_module: "pl.LightningModule",
        batch: Any,
        batch_idx: int,
        event: InvalidLossEvent,
    ) -> None:
        if trainer.evaluating or trainer.sanity_checking:
            return
        if pl_module.automatic_optimization:
            self._window.enter_window(_get_window_id(trainer, batch_idx))  # no hook has run if the batch is `None`
        # Events name data-parallel ranks, and the first process of a tensor-parallel group writes for it.
        assert trainer._training_guard.guard is not None
        group = trainer._training_guard.guard.ranks
        dp_rank = group.dp_rank
        current = self._pop_current_batch(pl_module, batch, batch_idx)

        if group.is_replica_leader:
            self._log_event(trainer, batch_idx, event, dp_rank)
        recording_ranks = self._reserve_records(event, group.dp_world_size)
        if dp_rank in recording_ranks and group.is_replica_leader:
            self._save_record(trainer, event, dp_rank, current, batch, batch_idx)

        if _get_gradient_reason(event) is not None:
            self._window.clear()
        elif dp_rank not in event.reasons and current.rng_state["rng_states"]:
            # Only a valid batch contributes to the gradient, so only it can be the cause of a bad one later.
            self._window.batches.append(current)

    @override
    def teardown(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        if stage == "fit":
            self._window.clear()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"records": self._record_count} if self._record_count else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._record_count = state_dict["records"]

    def __getstate__(self) -> dict[str, Any]:
        return _drop_transient_attributes(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _drop_transient_attributes(state)
        if "_records" in state:  # its name in earlier releases
            state["_record_count"] = state.pop("_records")
        vars(self).update(state)
        self._window = _WindowBuffer()
        self._lost_data_log = _LostDataLog()

    def _get_directory(self, trainer: "pl.Trainer") -> str:
        return str(self.dirpath or posixpath.join(trainer.default_root_dir, "invalid_batches"))

    def _pop_current_batch(self, pl_module: "pl.LightningModule", batch: Any, batch_idx: int) -> _BufferedBatch:
        """Removes and returns the buffer's entry for the batch in progress. Returns an empty one if there is none."""
        batches = self._window.batches
        takes_dataloader_iter = _takes_dataloader_iter(pl_module)
        if not batches or not (batches[-1].batch_idx == batch_idx or takes_dataloader_iter):
            return _BufferedBatch(batch_idx)
        current = batches.pop()
        if batch is None and not takes_dataloader_iter:
            current.batch = None  # a sharded model has run on a dummy batch
        return current

    def _log_event(self, trainer: "pl.Trainer", batch_idx: int, event: InvalidLossEvent, dp_rank: int) -> None:
        """Logs the batch of ``dp_rank`` if it is invalid, and the window's valid batches if the gradient is bad."""
        locations = self._window.locations
        if (reason := event.reasons.get(dp_rank)) is not None:
            if locations and (locations[-1].epoch, locations[-1].batch_idx) == (trainer.current_epoch, batch_idx):
                locations.pop()
            if reason != _UNREADABLE_REASON:  # each of its samples already has a line
                location = _get_training_location(trainer, batch_idx)
                self._log_lost_data(trainer, location, reason, event.exceptions.get(dp_rank))
        if (gradient_reason := _get_gradient_reason(event)) is not None:
            for location in locations:
                self._log_lost_data(trainer, location, gradient_reason, None)

    def _log_lost_data(self, trainer: "pl.Trainer", location: _BatchLocation, reason: str, error: str | None) -> None:
        """Appends a line for the batch or sample at ``location`` to this rank's JSON Lines file."""
        dp_rank, is_replica_leader = _get_data_parallel_rank(trainer)
        if not is_replica_leader:
            return
        current_stage = "test" if trainer.testing else "validate" if trainer.validating else "train"
        stage = location.stage or current_stage
        directory = self._get_directory(trainer)
        self._lost_data_log.append(directory, location, stage, trainer.global_step, dp_rank, reason, error)

    def _reserve_records(self, event: InvalidLossEvent, dp_world_size: int) -> list[int]:
        """Returns the data-parallel ranks that write a record for ``event``, and counts them towards ``max_records``.

        Every rank receives every event, so all ranks compute the same result without communicating.

        """
        if _get_gradient_reason(event) is None:
            ranks = sorted(rank for rank, reason in event.reasons.items() if reason not in _UNRECORDED_REASONS)
        else:
            ranks = list(range(dp_world_size))
        ranks = ranks[: max(0, self.max_records - self._record_count)]
        self._record_count += len(ranks)
        return ranks

    def _save_record(
        self,
        trainer: "pl.Trainer",
        event: InvalidLossEvent,
        dp_rank: int,
        current: _BufferedBatch,
        batch: Any,
        batch_idx: int,
    ) -> None:
        """Writes this rank's record for ``event``, and logs its path or the error. It raises no ``Exception``.

        ``batch`` is saved only if ``current`` has no copy from before the step.

        """
        name = f"epoch={trainer.current_epoch}-step={trainer.global_step}-batch={batch_idx}-rank={dp_rank}.pt"
        path = posixpath.join(self._get_directory(trainer), name)
        gradient_reason = _get_gradient_reason(event)
        # The messages use the logger: this need not be rank 0, and a filter could turn a warning into an error.
        try:
            record = {
                **_get_run_metadata(trainer),
                **current.get_record_fields(),
                "rank": dp_rank,
                "batch_idx": batch_idx,
                "batch": batch if current.batch is None else current.batch,
                "window": [],
                "reason": event.reasons.get(dp_rank, gradient_reason),
                "gradient": gradient_reason,
                "exception": event.exceptions.get(dp_rank),
                "state_dict": None,
                "partial_state_dict": None,
                "omitted": {},
            }
            if gradient_reason is not None:
                record["window"] = [entry.get_record_fields() for entry in self._window.batches]
                if self._window.evicted_count:
                    record["omitted"]["window"] = f"its oldest batches exceed `max_bytes={self.max_bytes}`"
            if _is_model_sharded(trainer):
                record["omitted"]["state_dict"] = "the model is sharded"
            else:
                record["state_dict"] = trainer.lightning_module.state_dict()
            content = _serialize_record(record, trainer.lightning_module, self.max_bytes)
            _write_record(path, content)
            log.warning(_format_saved_message(path, record, content))
        except Exception as error:
            log.warning(f"`InvalidBatchRecorder` could not write {path}: {error!r}. Training continues without it.")


def _drop_transient_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in _TRANSIENT_ATTRIBUTES}


def _takes_dataloader_iter(pl_module: "pl.LightningModule") -> bool:
    """Returns whether ``training_step`` fetches its own batches."""
    return is_param_in_hook_signature(pl_module.training_step, "dataloader_iter", explicit=True)


def _get_window_id(trainer: "pl.Trainer", batch_idx: int) -> tuple[int, int]:
    """Returns a value that is equal for all batches of one accumulation window.

    In manual optimization, a window has all batches since any optimizer last stepped, and can span epochs.

    """
    if trainer.lightning_module.automatic_optimization:
        return trainer.current_epoch, batch_idx // trainer.accumulate_grad_batches
    return -1, trainer.global_step


def _get_gradient_reason(event: InvalidLossEvent) -> str | None:
    """Returns the reason for which the gradient was rejected, or ``None`` if ``event`` is only about losses."""
    if event.nonfinite_gradient:
        return "nonfinite_gradient"
    return "gradient_spike" if event.gradient_spike else None


def _get_data_parallel_rank(trainer: "pl.Trainer") -> tuple[int, bool]:
    """Returns this process's data-parallel rank, and whether it is the first process of its tensor-parallel group."""
    strategy = trainer.strategy
    if isinstance(strategy, pl.strategies.ModelParallelStrategy):
        # from the strategy, because samples are also read while no guard exists
        gate = strategy.invalid_loss_gate(trainer.lightning_module)
        if gate is not None:
            return gate.ranks.dp_rank, gate.ranks.is_replica_leader
    return trainer.global_rank, True


def _is_model_sharded(trainer: "pl.Trainer") -> bool:
    """Returns whether ``state_dict()`` may be a collective, or incomplete on one rank."""
    if isinstance(trainer.strategy, (pl.strategies.FSDPStrategy, pl.strategies.DeepSpeedStrategy)):
        return True
    module = trainer.lightning_module
    # Between forward and backward, the parameters of an FSDP2 unit are plain tensors, so check the layers too.
    return any(hasattr(type(layer), "reshard") for layer in module.modules()) or any(
        hasattr(parameter, attribute)
        for parameter in module.parameters()
        for attribute in ("to_local", "_is_flat_param", "_fsdp_flattened", "ds_id")
    )


def _get_run_metadata(trainer: "pl.Trainer") -> dict[str, Any]:
    """Returns the keys of a record that do not depend on its batches."""
    module = trainer.lightning_module
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return {
        "format_version": _FORMAT_VERSION,
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "global_rank": trainer.global_rank,
        "world_size": trainer.world_size,
        "precision": str(trainer.precision),
        "device": str(module.device),
        "inductor": "torch._inductor.compile_fx" in sys.modules,  # imported only when Inductor compiles
        "loss_scale": 1.0 if scaler is None else float(scaler.get_scale()),
        "eval_modules": [name for name, layer in module.named_modules() if not layer.training],
        "frozen_parameters": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
        "has_custom_collate": _has_custom_collate(trainer),
        "trainer": {name: getattr(trainer, name) for name in _RECORDED_TRAINER_ATTRIBUTES},
    }


def _format_saved_message(path: str, record: dict[str, Any], content: bytes) -> str:
    """Returns the message for a saved record, which ends with the call that opens it."""
    batches = f"batches {record['window'][0]['batch_idx']} to" if record["window"] else "batch"
    message = (
        f"`InvalidBatchRecorder` saved {batches} {record['batch_idx']} of rank {record['rank']} ({record['reason']})."
    )
    message += "".join(f" `{key}` is missing or incomplete: {reason}." for key, reason in record["omitted"].items())
    if record["partial_state_dict"]:
        message += " The trainable parameters are in `partial_state_dict`."
    if "batch" in record["omitted"]:
        return f"{message} To read the rest: InvalidBatchRecorder.load({path!r})"
    try:
        _decode_record(content, path, weights_only=True)
        options = ""
    except pickle.UnpicklingError:
        options = ", weights_only=False"
    return f"{message} To find the cause: print(InvalidBatchRecorder.explain({path!r}, model{options}))"
