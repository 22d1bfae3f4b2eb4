"""A minimal Horovod strategy that supports invalid-loss handling, and a run with a NaN batch on one rank.

horovodrun -np 2 python examples/horovod_strategy.py
"""

import math
from collections.abc import Callable
from typing import Any

import horovod.torch as hvd
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader

from lightning.fabric.invalid_loss.gates import DataParallelGate, RankGroup
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only


class HorovodRanks(RankGroup):
    def all_gather_object(self, value: Any) -> list[Any]:
        return hvd.allgather_object(value)

    def all_reduce(self, tensor: Tensor, maximum: bool = False) -> Callable[[], Any]:
        handle = hvd.allreduce_async_(tensor, op=hvd.Max if maximum else hvd.Sum)
        return lambda: hvd.synchronize(handle)


class HorovodGate(DataParallelGate):
    def __init__(self, model: Module, strategy: "HorovodStrategy") -> None:
        super().__init__(model, HorovodRanks(strategy.root_device, hvd.rank(), hvd.size()))
        self.strategy = strategy

    def synchronize(self) -> None:
        self.strategy.synchronize()


class HorovodStrategy(ParallelStrategy):
    """Supports automatic optimization. Invalid losses need only the two classes above and `invalid_loss_gate`."""

    def __init__(self) -> None:
        hvd.init()
        rank_zero_only.rank = hvd.rank()
        super().__init__()
        self._is_synchronized = True

    def invalid_loss_gate(self, model: Module) -> HorovodGate:
        return HorovodGate(model, self)

    @property
    def global_rank(self) -> int:
        return hvd.rank()

    @property
    def local_rank(self) -> int:
        return hvd.local_rank()

    @property
    def world_size(self) -> int:
        return hvd.size()

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        assert self.model is not None
        hvd.broadcast_parameters(self.model.state_dict(), root_rank=0)
        (optimizer,) = self.optimizers
        backward_pass_count = trainer.accumulate_grad_batches
        self.optimizers = [
            hvd.DistributedOptimizer(
                optimizer, self.model.named_parameters(), backward_passes_per_step=backward_pass_count
            )
        ]
        for config in self.lr_scheduler_configs:
            config.scheduler.optimizer = self.optimizers[0]

    def pre_backward(self, closure_loss: Tensor) -> None:
        self._is_synchronized = False

    def synchronize(self) -> None:
        """Waits for the all-reduces that Horovod's hooks have started. A second call would repeat them."""
        if not self._is_synchronized:
            self._is_synchronized = True
            optimizer: Any = self.optimizers[0]
            optimizer.synchronize()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def synchronized_closure() -> Any:
            loss = closure()
            self.synchronize()
            return loss

        with optimizer.skip_synchronize():  # Horovod would do that before the closure
            return super().optimizer_step(optimizer, synchronized_closure, model, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return hvd.allreduce(tensor, op=hvd.Average if reduce_op in ("mean", "avg") else hvd.Sum)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return hvd.allgather((tensor if sync_grads else tensor.detach()).unsqueeze(0))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return hvd.broadcast_object(obj, src)

    def barrier(self, name: str | None = None) -> None:
        hvd.barrier()


class Regression(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def train_dataloader(self) -> DataLoader:
        batches: Any = torch.randn(40, 8, 3)
        if self.global_rank == 0:
            batches[5] = math.nan
        return DataLoader(batches, batch_size=None)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return (self.layer(batch).squeeze(1) - batch.sum(1)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    model = Regression()
    strategy = HorovodStrategy()
    trainer = Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=hvd.local_size(),
        invalid_loss_strategy="never_skip",
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model)
    trainer.print(trainer.invalid_loss_stats, model.layer.weight)
