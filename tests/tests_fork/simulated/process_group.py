"""A process group with NCCL's rules, which raises where NCCL would hang or corrupt memory. Gloo moves the data."""

from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tests_fork.simulated.device import DEVICE, NAME

BACKEND = "strict"
_SIGNATURE_BYTES = 96


class _Work(dist.Work):
    """`wait` orders the current stream after the collective, and does not block the host."""

    def __init__(self, future: torch.futures.Future) -> None:
        super().__init__()
        self._future = future

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._future.wait()
        return True

    def get_future(self) -> torch.futures.Future:
        return self._future


class StrictProcessGroup(dist.ProcessGroup):
    """Takes only dense device tensors, runs on a stream of its own, and compares each call between the ranks."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._stream = torch.sim.Stream(DEVICE)

    # Tells collectives on objects where to put their tensors.
    _device_types = property(lambda self: [torch.device(NAME)])

    def _get_backend(self, device: torch.device) -> SimpleNamespace:
        return SimpleNamespace(supports_splitting=False)

    def getBackendName(self) -> str:
        return BACKEND

    def _check_same_collective(self, call: str) -> None:
        local_signature = torch.tensor(
            list(call.encode().ljust(_SIGNATURE_BYTES)[:_SIGNATURE_BYTES]), dtype=torch.uint8
        )
        all_signatures = [torch.empty_like(local_signature) for _ in range(self.size())]
        self._gloo.allgather([all_signatures], [local_signature]).wait()
        if not all(torch.equal(local_signature, other) for other in all_signatures):
            calls = [bytes(other.tolist()).decode().strip() for other in all_signatures]
            raise RuntimeError(f"NCCL would hang, because the ranks make different collectives: {calls}")

    def _run_collective(
        self, call: str, inputs: list[Tensor], outputs: list[Tensor], transfer: Callable[..., Any]
    ) -> _Work:
        for tensor in inputs + outputs:
            if tensor.device.type != NAME:
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
        self._check_same_collective(f"{call} of {[(tensor.numel(), tensor.dtype) for tensor in inputs]}")
        self._stream.wait_stream(torch.accelerator.current_stream())
        with self._stream, torch.no_grad():
            expose = lambda tensors, writes: [torch.ops.simulated.expose(tensor.detach(), writes) for tensor in tensors]
            transfer(expose(inputs, False), expose(outputs, True))
            future = torch.futures.Future(devices=[DEVICE])
            future.set_result(outputs)
        return _Work(future)

    def allreduce(self, tensors: list[Tensor], opts: dist.AllreduceOptions | None = None) -> _Work:
        operation = (opts or dist.AllreduceOptions()).reduceOp.op
        if operation in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR):
            raise ValueError(f"Cannot use ReduceOp.{operation.name} with NCCL")

        def transfer(inputs: list[Tensor], outputs: list[Tensor]) -> None:
            is_average = operation == dist.ReduceOp.AVG
            self._gloo.allreduce(outputs, dist.ReduceOp.SUM if is_average else operation).wait()
            if is_average:
                outputs[0].copy_(outputs[0] / self.size())

        return self._run_collective(f"all_reduce {operation.name}", tensors, tensors, transfer)

    def broadcast(self, tensors: list[Tensor], opts: dist.BroadcastOptions) -> _Work:
        transfer = lambda _, outputs: self._gloo.broadcast(outputs, opts).wait()
        return self._run_collective(f"broadcast from {opts.rootRank}", tensors, tensors, transfer)

    def allgather(self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], opts: Any = None) -> _Work:
        transfer = lambda inputs, outputs: self._gloo.allgather([outputs], inputs).wait()
        return self._run_collective("all_gather", input_tensors, output_tensors[0], transfer)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Work:
        return self.allgather([list(output.view(self.size(), -1))], [input.view(-1)])

    _allgather_base = all_gather_single  # its name in older versions of torch

    def alltoall(self, output_tensors: list[Tensor], input_tensors: list[Tensor], opts: Any = None) -> _Work:
        def transfer(inputs: list[Tensor], outputs: list[Tensor]) -> None:
            sent = [torch.stack(inputs) for _ in outputs]
            self._gloo.allgather([sent], [torch.stack(inputs)]).wait()
            for output, parts in zip(outputs, sent):
                output.copy_(parts[self.rank()])

        return self._run_collective("all_to_all", input_tensors, output_tensors, transfer)

    def barrier(self, opts: Any = None) -> _Work:
        work = self._run_collective("barrier", [], [], lambda *_: None)
        torch.accelerator.current_stream().synchronize()
        return work
