"""The base training run, with the extension points that variants use."""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tests_fork.fuzzer.program_spec import VARIANTS, ProgramSpec
from tests_fork.fuzzer.trace import Trace, to_builtin
from tests_pytorch.helpers.ranks import QUIET_OPTIONS, TIMEOUT


def create_subclass(base: type, mixins: list[type]) -> type:
    """Returns a subclass of `base` with `mixins`.

    Without mixins it returns `base`, because the fork detects subclasses.

    """
    return type(base.__name__, (*reversed(mixins), base), {}) if mixins else base


class Program:
    """A training program that variants configure through its attributes.

    Variants access Lightning only through `pl`, which is either the fork's or upstream's `lightning.pytorch`.

    """

    def __init__(self, spec: ProgramSpec, pl: ModuleType) -> None:
        self.pl = pl
        self.seed = spec.seed
        self.world_size = spec.world_size
        self.trace = Trace()
        self.is_fork = "+" in pl.__version__
        self.variants = spec.variants
        self.has_explicit_strategy = any("setting" in VARIANTS[name].claims for name in spec.variants)  # on the fork
        self.batch_count = random.Random(f"{self.seed} batches").randint(3, 5)
        self.get_batch_size: Callable[[int, int], int] = lambda rank, index: 4
        self.options: dict[str, Any] = {"max_epochs": 2, "log_every_n_steps": 1, "num_sanity_val_steps": 0}
        self.create_middle_layer: Callable[[], nn.Module] = nn.Tanh
        self.optimizer: Callable = lambda parameters: torch.optim.SGD(parameters, 0.05, 0.8, weight_decay=0.01)
        self.scheduler: Callable | None = None
        self.precision: Callable | None = None
        self.strategy: Callable | None = None
        self.ddp: dict[str, Any] = {}
        # A later mixin precedes an earlier one in the MRO, and each calls `super()`.
        self.module_mixins: list[type] = []
        self.strategy_mixins: list[type] = []
        # Callback factories, and functions that are called with each new trainer.
        self.callbacks: list[Callable] = []
        self.trainer_setup_hooks: list[Callable] = []
        self.script: Callable[[], None] = lambda: self.fit(self.create_trainer(), self.create_module())
        self._actions: dict[str, list[Callable]] = defaultdict(list)
        for name in spec.variants:
            VARIANTS[name].apply(self, random.Random(f"{self.seed} {name}"))

    def add_module_mixin(self, mixin: type) -> type:
        """Adds `mixin` to the bases of the `LightningModule`, and returns it for use as a decorator."""
        self.module_mixins.append(mixin)
        return mixin

    def add_hook(self, hook_name: str, action: Callable) -> None:
        """Calls `action(module, *arguments)` in a hook of the module. For "step", it gets the loss and the index."""
        self._actions[hook_name].append(action)

    def enable_validation(self) -> None:
        """Adds a validation loop, which logs "val"."""
        if _ValidationMixin not in self.module_mixins:
            self.module_mixins.insert(0, _ValidationMixin)

    def create_batches(self, rank: int, count: int, rows: Callable[[int, int], int]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(10 * self.seed + rank)
        return [torch.randn(rows(rank, index), 4, generator=generator) for index in range(count)]

    def create_module(self) -> Any:
        def create_hook(name: str) -> Callable:
            def method(module: Any, *args: Any, **kwargs: Any) -> Any:
                for action in self._actions[name]:
                    action(module, *args, *kwargs.values())
                return getattr(super(hooks, module), name)(*args, **kwargs)

            return method

        hooks = type("Hooks", (), {name: create_hook(name) for name in self._actions if name != "step"})
        cls = create_subclass(self.pl.LightningModule, [_BaseModuleMixin, *self.module_mixins, hooks])
        cls.program = self
        torch.manual_seed(self.seed)
        return cls()

    def create_trainer(self, **overrides: Any) -> Any:
        pl = self.pl
        trace = self.trace

        class Logger(pl.loggers.Logger):
            name = "trace"
            version = 0

            def log_hyperparams(self, params: Any) -> None:
                trace.add("hyperparameters", params)

            def log_metrics(self, metrics: dict, step: int) -> None:
                trace.add("metrics for the logger", {**metrics, "step": step})

        if self.strategy:
            strategy = self.strategy()
        elif self.world_size > 1:
            strategy = create_subclass(pl.strategies.DDPStrategy, self.strategy_mixins)(timeout=TIMEOUT, **self.ddp)
        else:
            strategy = create_subclass(pl.strategies.SingleDeviceStrategy, self.strategy_mixins)()
        callbacks = [create_callback() for create_callback in self.callbacks]
        options = {
            **QUIET_OPTIONS,
            "logger": Logger(),
            "callbacks": callbacks,
            "enable_checkpointing": any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks),
            "plugins": self.precision() if self.precision else None,
            "use_distributed_sampler": False,
            **self.options,
            **overrides,
        }
        trainer = pl.Trainer(accelerator="cpu", devices=self.world_size, strategy=strategy, **options)
        for prepare in self.trainer_setup_hooks:
            prepare(trainer)
        return trainer

    def fit(self, trainer: Any, module: Any, **options: Any) -> None:
        trainer.fit(module, weights_only=False, **options)
        self.trace.is_finite &= all(math.isfinite(sum(to_builtin(weight)["values"])) for weight in module.parameters())
        self.trace.add("weights", module.state_dict())
        self.trace.add("optimizers", [optimizer.state_dict() for optimizer in trainer.optimizers])
        progress = trainer.fit_loop.state_dict()
        _remove_early_reads(progress)
        self.trace.add("progress", progress)
        for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics"):
            self.trace.add(f"metrics in {name}", getattr(trainer, name))

    def run(self, is_first_rank: bool) -> Trace:
        with self.trace.catch_warnings():
            self.script()
        self.trace.add("next random number", torch.rand(()))
        for path in sorted(Path().rglob("*.ckpt")) if is_first_rank else ():
            if path.is_file():
                checkpoint = torch.load(path, weights_only=False)
                del checkpoint["pytorch-lightning_version"]
                checkpoint.get("loops", {}).pop("resume", None)
                _remove_early_reads(checkpoint.get("loops", {}).get("fit_loop", {}))
                checkpoint.get("callbacks", {}).pop("DivergenceRollback", None)
                if checkpoint.pop("is_average_applied", False):  # upstream overwrites the unaveraged weights
                    checkpoint["current_model_state"] = {
                        name: checkpoint["state_dict"][name].to(tensor.dtype)  # the average may have another dtype
                        for name, tensor in checkpoint["current_model_state"].items()
                    }
                self.trace.add(f"checkpoint {path}", checkpoint)
        return self.trace


def _remove_early_reads(fit_loop_state):
    """Removes the names of the synced values that the step has read, if the fork has stored nothing else."""
    epoch_loop_state = fit_loop_state.get("epoch_loop.state_dict", {})
    details = epoch_loop_state.get("invalid_loss_details", {})
    if details.get("memory", {}).pop("logged_keys_read_early", None) and not any(details.values()):
        del epoch_loop_state["invalid_loss_details"]


class _BaseModuleMixin:
    program: Program

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(4, 5)
        self.middle = self.program.create_middle_layer()
        self.last = nn.Linear(5, 1)

    def get_train_batches(self) -> list[Tensor]:
        return self.program.create_batches(self.global_rank, self.program.batch_count, self.program.get_batch_size)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.get_train_batches(), batch_size=None)

    def configure_optimizers(self) -> Any:
        optimizer = self.program.optimizer(list(self.parameters()))
        scheduler = self.program.scheduler
        return {"optimizer": optimizer, "lr_scheduler": scheduler(optimizer)} if scheduler else optimizer

    def compute_features(self, batch: Tensor) -> Tensor:
        return self.middle(self.first(batch))

    def forward(self, batch: Tensor) -> Tensor:
        return self.last(self.compute_features(batch)).squeeze(1)

    def compute_loss(self, batch: Tensor, index: int) -> Tensor:
        return (self(batch) - batch[:, 0].sin()).square().mean()

    def run_manual_step(self, loss: Tensor, index: int) -> None:
        """Runs backward and the optimizer step in manual optimization."""
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def create_output(self, loss: Tensor, batch: Tensor) -> Any:
        return loss

    def training_step(self, batch: Tensor, batch_idx: int) -> Any:
        loss = self.compute_loss(batch, batch_idx)
        self.program.trace.is_finite &= bool(loss.isfinite().all())
        self.program.trace.add("loss", loss)
        for action in self.program._actions.get("step", ()):
            action(self, loss, batch_idx)
        if not self.automatic_optimization:
            self.run_manual_step(loss, batch_idx)
        return self.create_output(loss, batch)


class _ValidationMixin:
    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.program.create_batches(self.global_rank + 5, 2, lambda *_: 3), batch_size=None)

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log("val", self(batch).square().mean(), sync_dist=True)
