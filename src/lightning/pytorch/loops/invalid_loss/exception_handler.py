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
"""Turns the exceptions that ``InvalidLossPolicy.catch`` lists into invalid microbatches."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.invalid_loss.backward import _BackwardPass
from lightning.fabric.invalid_loss.data_errors import _CapturedException, _should_catch
from lightning.fabric.invalid_loss.exceptions import InvalidLossError
from lightning.fabric.invalid_loss.hooks import _GuardContext
from lightning.fabric.invalid_loss.status import _BatchResult
from lightning.pytorch.loops.invalid_loss.base import _TrainerHook
from lightning.pytorch.utilities.batch_tracking import _FailedBatch, _MissingBatch

_MAX_NAMES_IN_MESSAGE = 8
_UNUSED_PARAMETERS_KEY = "unused"


class _ExceptionHandler(_TrainerHook):
    """Catches the exceptions of a batch's transfer, forward pass and backward pass.

    With it, the status all-reduce follows backward, because only then is the status final.

    Attributes:
        caught: The exception of the current batch, if it had one.
        is_from_backward: Whether backward raised it, so that a part of the gradient may have been added.

    """

    def __init__(self, trainer: "pl.Trainer", context: _GuardContext) -> None:
        super().__init__(trainer, context)
        self.caught: _CapturedException | None = None
        self.is_from_backward = False
        self._catch_types = context.policy.catch
        self._unused_names: list[str] | None = None
        self._logged_exceptions: set[str] = set()

    def transfer_batch(self, transfer: Callable[[Any], Any], batch: Any) -> Any:
        """Returns the result of ``transfer``, or a missing batch if an exception was caught."""
        moved_batch, caught = self._try_call(transfer, batch, is_in_model=False)
        return moved_batch if caught is None else _FailedBatch(caught, self._catch_types)

    def start_batch(self, missing: _MissingBatch | None) -> None:
        """Discards the previous batch's exception, and records the one that has made this batch ``missing``."""
        self.caught = None
        self.is_from_backward = False
        if isinstance(missing, _FailedBatch):
            self._record_exception(missing.exception)

    def run_forward(self, forward: Callable[[OrderedDict], Any], kwargs: OrderedDict) -> Any:
        """Returns the output of ``forward``, or makes its remaining collectives and returns ``None`` if it raised."""
        output, caught = self._try_call(forward, kwargs, is_in_model=True)
        if caught is not None:
            self._record_exception(caught)
            self.context.get_gates()[0].skip_forward(started=True)
            self.trainer.strategy.post_training_step()
        return output

    def try_backward(self, backward: Callable[[Tensor], None], loss: Tensor, can_catch: Callable[[], bool]) -> bool:
        """Runs ``backward``, and returns ``False`` if an exception was caught.

        Args:
            backward: The loop's backward function, which includes the user's hooks.
            loss: Its argument.
            can_catch: Returns whether the microbatch's status can still change. If not, the exception propagates.

        """
        _, caught = self._try_call(backward, loss, is_in_model=True, can_catch=can_catch)
        if caught is None:
            return True
        self._record_exception(caught)
        self.is_from_backward = True
        return False

    def detect_unused_parameters(self, backward: _BackwardPass) -> bool:
        """Returns whether DDP still waits for gradients of a valid microbatch, and if so tells the other ranks.

        They cannot leave backward and reach the status all-reduce until DDP has every gradient. DDP's own error would
        come in the next forward pass, which is too late. So the caller invalidates the microbatch, which completes the
        reduction, and all ranks raise.

        """
        names = backward.gates[0]._find_unused_parameters()
        if names is None or not backward.slot.is_valid():
            return False
        self._unused_names = [f"`{name}`" for name in names]
        return True

    @override
    def get_messages(self) -> Mapping[str, Any]:
        return {} if self._unused_names is None else {_UNUSED_PARAMETERS_KEY: self._unused_names}

    @override
    def on_batch_result(self, result: _BatchResult) -> None:
        if not result.reasons:
            return
        if result.global_window.has_partial_gradients:
            self.context.get_gates()[0]._reset_failed_reduction()
        for rank, names in result.select_messages(_UNUSED_PARAMETERS_KEY).items():
            listing = ", ".join(names[:_MAX_NAMES_IN_MESSAGE]) + ", ..." * (len(names) > _MAX_NAMES_IN_MESSAGE)
            raise InvalidLossError(
                f"on rank {rank}, the module has parameters that were not used in producing the loss, and DDP waits for"
                f" their gradients: {listing or 'those of its first pass'}. If that is intended, pass"
                " `strategy=DDPStrategy(find_unused_parameters=True)` to the `Trainer`."
            )

    def _try_call(
        self, function: Callable, argument: Any, is_in_model: bool, can_catch: Callable[[], bool] | None = None
    ) -> tuple[Any, _CapturedException | None]:
        """Returns the output of ``function`` and ``None``, or ``None`` and the exception that was caught.

        Raises:
            InvalidLossError: If the exception interrupted a model whose collectives the other ranks wait for.

        """
        module = self.trainer.lightning_module
        hook_name = module._current_fx_name
        try:
            return function(argument), None
        except Exception as error:
            if not _should_catch(error, self._catch_types) or (can_catch is not None and not can_catch()):
                raise
            if is_in_model and (layer := self.context.get_gates()[0].needs_graph()):
                raise InvalidLossError(
                    f"Invalid loss in {self.context.format_location()}: rank {self.context.ranks.rank} raised"
                    f" `{type(error).__name__}` inside the model, but {layer} needs forward and backward to finish on"
                    " every rank, with their collectives. With such a model, `catch` covers only the loading of"
                    " batches. Fix the exception's cause, or detect the invalid data in the dataset."
                ) from error
            module._current_fx_name = hook_name
            return None, _CapturedException(error, self._catch_types)

    def _record_exception(self, caught: _CapturedException) -> None:
        self.caught = caught
        caught.log_once(self._logged_exceptions, self.context.ranks.rank, self.context.format_location())
