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
"""Reruns a recorded step with the weights, precision and RNG state of its record."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

import lightning.pytorch as pl
from lightning.fabric.plugins.precision.utils import _DtypeContextManager
from lightning.pytorch.callbacks.invalid_batches.tracer import (
    _find_nonfinite_elements,
    _NonFiniteTracer,
    _unwrap_sparse,
)
from lightning.pytorch.callbacks.invalid_batches.trainer_stub import _TrainerStub
from lightning.pytorch.utilities.module_isolation import (
    _disable_side_effects,
    _get_step_arguments,
    _get_step_loss,
    _isolate_rerun,
    _preserve_module_state,
    _StopRerun,
)
from lightning.pytorch.utilities.nested_arrays import _copy_nested, _find_arrays
from lightning.pytorch.utilities.rng_state import _has_torch_rng_advanced, _set_rng_state
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

_DTYPES_BY_PRECISION = {"64": torch.float64, "16": torch.float16, "bf16": torch.bfloat16}
_INDUCTOR_NOTE = (
    "The run used `torch.compile`. Inductor draws other random numbers than this eager replay, so dropout masks in"
    " compiled code differ."
)
_CUDNN_NOTE = "On CUDA, cuDNN keeps its own RNG state for dropout in a recurrent layer, so the masks there differ."


@dataclass
class _ReplayResult:
    """The result of one rerun of the step, up to its first failure.

    Attributes:
        losses: The step's loss. In manual optimization, one for each call of ``manual_backward``.
        gradient_norms: The gradient norm of each parameter by its name. It is filled only for a gradient spike.
        nonfinite_tensors: The loss or the gradients that are not finite.
        error: The exception that the step raised.
        failed_in_backward: Whether the failure occurred during or after a backward pass from a finite loss.

    """

    losses: list[Tensor] = field(default_factory=list)
    gradient_norms: dict[str, float] = field(default_factory=dict)
    nonfinite_tensors: list[Tensor] = field(default_factory=list)
    error: Exception | None = None
    failed_in_backward: bool = False

    @property
    def has_failed(self) -> bool:
        """Whether the step raised, or produced a non-finite loss or gradient."""
        return self.error is not None or bool(self.nonfinite_tensors)


class _Replay:
    """Reruns the batches of ``record`` on ``module``. Call :meth:`run_step` inside :meth:`load_recorded_state`.

    Attributes:
        notes: Sentences for the report, such as how the replay differs from the recorded run.
        device: A device of the recorded type, or the CPU if none is available.

    """

    def __init__(self, record: dict[str, Any], module: "pl.LightningModule") -> None:
        self.record = record
        self.module = module
        self.notes: list[str] = []
        device_type = torch.device(record.get("device", "cuda" if "cuda" in record["rng_states"] else "cpu")).type
        self._was_recorded_on_cuda = device_type == "cuda"
        if device_type != "cpu" and not getattr(getattr(torch, device_type, None), "is_available", bool)():
            self.notes.append(f"The run was on `{device_type}` and this replay on the CPU, with other random numbers.")
            device_type = "cpu"
        self.device = module.device if module.device.type == device_type else torch.empty(0, device=device_type).device
        precision_name, _, precision_mode = record["precision"].partition("-")
        self._dtype = _DTYPES_BY_PRECISION.get(precision_name)
        self._precision_mode = precision_mode
        self._result = _ReplayResult()
        self._should_check_gradients = True

    @contextmanager
    def load_recorded_state(self) -> Iterator[None]:
        """Puts the module into the recorded state, and restores the module and the global RNGs on exit.

        Raises:
            ValueError: If the recorded weights do not fit the module.

        """
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(_isolate_rerun(self.device, enable_grad=True))
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.enter_context(_preserve_module_state(self.module, copy_parameters=True))
            trainer = _TrainerStub(self.record, self.module, self.device)
            stack.enter_context(_disable_side_effects(self.module, self._run_backward, _trainer=trainer))
            self._load_weights()
            self._load_training_flags()
            if self._was_recorded_on_cuda and any(map(_is_recurrent_with_dropout, self.module.modules())):
                self.notes.append(_CUDNN_NOTE)
            yield

    def run_step(
        self, microbatch: dict[str, Any], check_gradients: bool = True, tracer: _NonFiniteTracer | None = None
    ) -> _ReplayResult:
        """Runs the step on a copy of a batch, up to its first failure, and returns the result.

        Args:
            microbatch: The record, or an entry of its ``window``. It provides the batch, its index and the RNG state.
            check_gradients: If ``False``, gradients are ignored, and automatic optimization runs no backward pass.
            tracer: Traces the operations of the step.

        """
        self._result = _ReplayResult()
        self._should_check_gradients = check_gradients
        device_copies = {
            id(array): array.detach().to(self.device, copy=True).requires_grad_(array.requires_grad)
            for array in _find_arrays(microbatch["batch"]).values()
            if isinstance(array, Tensor)
        }
        batch = _copy_nested(microbatch["batch"], device_copies)
        with _preserve_module_state(self.module, copy_parameters=False):
            _set_rng_state(microbatch, self.device)
            try:
                with suppress(_StopRerun), nullcontext() if tracer is None else tracer.trace(batch):
                    self._call_training_step(batch, microbatch["batch_idx"])
            except Exception as error:
                self._result.error = error
        if (
            self.record.get("inductor")
            and _INDUCTOR_NOTE not in self.notes
            and _has_torch_rng_advanced(microbatch, self.device)
        ):
            self.notes.append(_INDUCTOR_NOTE)
        return self._result

    def _load_weights(self) -> None:
        """Builds missing layers, moves the module to the replay's device, and loads the recorded weights, if any."""
        module = self.module
        partial_weights = self.record.get("partial_state_dict")
        weights = partial_weights or self.record["state_dict"]
        if not _has_layers_for(module, weights):
            module.setup("fit")
        if not _has_layers_for(module, weights):
            module.configure_model()
        module.to(self.device, self._dtype if self._precision_mode == "true" else None)
        reason = self.record["omitted"].get("state_dict")
        if weights is None:
            self.notes.append(f"The module's own weights were used, because {reason}.")
            return
        module_state = module.state_dict(keep_vars=True)
        if partial_weights:
            self.notes.append(
                f"The module's own values were used for the weights that are not trained, because {reason}."
            )
        for name, tensor in module_state.items():
            if isinstance(tensor, Tensor) and isinstance(weights.get(name), Tensor) and not is_lazy(tensor):
                tensor.data = tensor.data.to(weights[name].dtype)
        try:
            if not partial_weights:
                module.load_state_dict(weights)
            elif unexpected_keys := sorted(partial_weights.keys() - module_state.keys()):
                raise RuntimeError(f"Unexpected keys: {unexpected_keys}")
            else:
                module.load_state_dict(partial_weights, strict=False)
        except RuntimeError as error:
            raise ValueError(
                f"The record's weights do not fit this `{type(module).__name__}`. Pass a module with the architecture"
                f" that was trained. {error}"
            ) from error

    def _load_training_flags(self) -> None:
        """Sets ``training`` of each layer and ``requires_grad`` of each parameter as they were recorded."""
        if "eval_modules" not in self.record:  # format 1
            if not self.module.training:
                self.module.train()
            return
        for name, layer in self.module.named_modules():
            layer.training = name not in self.record["eval_modules"]
        for name, parameter in self.module.named_parameters():
            is_differentiable = parameter.is_floating_point() or parameter.is_complex()
            parameter.requires_grad = is_differentiable and name not in self.record["frozen_parameters"]

    def _call_training_step(self, batch: Any, batch_idx: int) -> None:
        """Runs ``on_train_batch_start``, ``training_step`` and, in automatic optimization, the backward pass."""
        training_step = self.module.training_step
        if is_param_in_hook_signature(training_step, "dataloader_iter", explicit=True):
            arguments: tuple = (iter([(batch, batch_idx, 0)]),)
        else:
            if self.record["format_version"] > 1:  # format 1 stores the batch after this hook
                self.module.on_train_batch_start(batch, batch_idx)
            arguments = _get_step_arguments(training_step, batch, batch_idx)
        with self._create_precision_context():
            output = training_step(*arguments)
        if self.module.automatic_optimization:
            self._run_backward(_get_step_loss(output))

    def _create_precision_context(self) -> AbstractContextManager:
        """Returns the context that the recorded precision setting applies to the forward pass."""
        if self._dtype is None:
            return nullcontext()
        if self._precision_mode == "mixed":
            return torch.autocast(self.device.type, dtype=self._dtype, cache_enabled=False)
        return _DtypeContextManager(self._dtype)

    def _run_backward(self, loss: Tensor | None, *args: Any, **kwargs: Any) -> None:
        """Adds ``loss`` to the result and backpropagates it. Raises ``_StopRerun`` at a non-finite value."""
        if loss is None:
            return
        result = self._result
        result.losses.append(loss.detach())
        if not loss.isfinite().all():
            result.nonfinite_tensors = [loss]
            raise _StopRerun
        if not loss.requires_grad or (self.module.automatic_optimization and not self._should_check_gradients):
            return
        window_size = self.record.get("trainer", {}).get("accumulate_grad_batches", 1)
        loss_scale = self.record.get("loss_scale", 1.0) / window_size
        result.failed_in_backward = True  # stays set if anything below raises
        self.module.backward(loss * loss_scale, *args, **kwargs)
        if self._should_check_gradients:
            self._check_gradients(loss_scale)
        result.failed_in_backward = False

    def _check_gradients(self, loss_scale: float) -> None:
        """Adds the non-finite gradients and the unscaled norms to the result. Raises ``_StopRerun`` for the former."""
        result = self._result
        for name, parameter in self.module.named_parameters():
            gradient = _unwrap_sparse(parameter.grad)
            if gradient is None:
                continue
            if _find_nonfinite_elements(gradient) is not None:
                result.nonfinite_tensors.append(gradient)
            elif self.record.get("gradient") == "gradient_spike":
                result.gradient_norms[name] = gradient.abs().cpu().double().norm().item() / loss_scale
        if result.nonfinite_tensors:
            raise _StopRerun


def _has_layers_for(module: torch.nn.Module, weights: dict[str, Any] | None) -> bool:
    """Returns whether ``module`` has every key of ``weights``, or has any parameter if ``weights`` is ``None``."""
    if weights is None:
        return bool(list(module.parameters()))
    return weights.keys() <= module.state_dict().keys()


def _is_recurrent_with_dropout(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.RNNBase) and layer.training and layer.dropout > 0 and layer.num_layers > 1
