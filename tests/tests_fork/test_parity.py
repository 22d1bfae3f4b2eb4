"""Runs the same program on the installed fork and on the unpatched release."""

import inspect
import math
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning.pytorch as fork
from tests_fork.upstream_modules import import_upstream, switch_to_upstream
from tests_pytorch.helpers.ranks import QUIET_OPTIONS, TIMEOUT, run_on_ranks
from tools.project import get_fork_version

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def upstream():
    """Returns the function with which a forked rank swaps the fork for the release."""
    import_upstream()
    return switch_to_upstream


def fit_and_record(
    pl, world_size, strategy=None, manual=False, bad_batch=None, epoch_count=2, resume=None, save=None, **options
):
    calls = []
    rows = []

    class RowLogger(pl.loggers.Logger):
        name = "rows"
        version = 0
        log_hyperparams = lambda *_: None

        def log_metrics(self, metrics, step):
            rows.append({**metrics, "step": step})

    class Model(pl.LightningModule):
        automatic_optimization = not manual

        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
            self.invalid_loss_strategy = strategy

        def train_dataloader(self):
            batches = torch.randn(7, 6, 4, generator=torch.Generator().manual_seed(self.global_rank))
            return DataLoader(list(batches), batch_size=None)

        def val_dataloader(self):
            return DataLoader([torch.ones(2, 4)], batch_size=None)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2), "interval": "step"}]

        def training_step(self, batch, batch_idx):
            loss = self.net(batch).square().mean() * (math.nan if batch_idx == bad_batch else 1)
            for name in ("mean", "sum", "max", "min"):
                self.log(name, loss, reduce_fx=name, on_epoch=True, sync_dist=True)
                self.log(f"own {name}", loss, reduce_fx=name, on_epoch=True, prog_bar=True)
            if batch_idx % 3 == 1:
                self.log("sometimes", batch_idx, sync_dist=True)
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("end", outputs["loss"], on_epoch=True, sync_dist=True)
            calls.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

        def validation_step(self, batch):
            self.log("validation", self.net(batch).mean(), sync_dist=True)

    hooks = inspect.signature(pl.callbacks.LambdaCallback).parameters
    callback = pl.callbacks.LambdaCallback(**{name: lambda *_, name=name, **__: calls.append(name) for name in hooks})
    options = {
        **QUIET_OPTIONS,
        "logger": RowLogger(),
        "log_every_n_steps": 1,
        "use_distributed_sampler": False,
        **options,
    }
    ddp = pl.strategies.DDPStrategy(timeout=TIMEOUT) if world_size > 1 else "auto"
    trainer = pl.Trainer(
        accelerator="cpu", devices=world_size, strategy=ddp, max_epochs=epoch_count, callbacks=callback, **options
    )
    model = Model()
    trainer.fit(model, ckpt_path=resume, weights_only=True)
    if save:
        trainer.save_checkpoint(save)
    return dict(model.state_dict()), trainer.global_step, calls, rows


@pytest.mark.parametrize(
    ("world_size", "options"),
    [
        (1, {"accumulate_grad_batches": 2}),
        pytest.param(2, {}, marks=pytest.mark.slow),
        pytest.param(
            2,
            {"strategy": "never_skip", "accumulate_grad_batches": 3, "gradient_clip_val": 0.1},
            marks=pytest.mark.slow,
        ),
        (2, {"strategy": "skip_if_any", "manual": True}),
        pytest.param(3, {"precision": "bf16-mixed"}, marks=pytest.mark.slow),
    ],
)
def test_clean_run_is_identical(upstream, world_size, options):
    actual = run_on_ranks(world_size, lambda: fit_and_record(fork, world_size, **options))
    upstream_result = run_on_ranks(world_size, lambda: fit_and_record(upstream(), world_size, **options))
    for (weights, steps, calls, rows), (*expected, upstream_calls, upstream_rows) in zip(actual, upstream_result):
        torch.testing.assert_close([weights, steps], expected, rtol=0, atol=0)
        assert len(calls + rows) == len(upstream_calls + upstream_rows)
        for record, upstream_record in zip(calls + rows, upstream_calls + upstream_rows):
            # a sum of three or more numbers depends on their order in its last bit
            assert record == (
                pytest.approx(upstream_record, rel=1e-6)
                if world_size > 2 and isinstance(record, dict)
                else upstream_record
            )


@pytest.mark.parametrize("direction", ["from upstream", "to upstream"])
def test_checkpoints_load_in_both_directions(upstream, direction, tmp_path):
    path = tmp_path / "run.ckpt"
    bad_batch = 2 if direction == "to upstream" else None
    writer, reader = (upstream, lambda: fork) if direction == "from upstream" else (lambda: fork, upstream)
    run_on_ranks(2, lambda: fit_and_record(writer(), 2, bad_batch=bad_batch, epoch_count=1, save=path))
    cross_loaded, same_package = (
        run_on_ranks(2, lambda: fit_and_record(load(), 2, resume=path))[0] for load in (reader, writer)
    )
    torch.testing.assert_close(cross_loaded[0], same_package[0], rtol=0, atol=0)
    assert cross_loaded[1] == same_package[1] == (14 if bad_batch is None else 13)


def test_standalone_package_import_name():
    def job():
        import pytorch_lightning

        return pytorch_lightning.__version__, fit_and_record(pytorch_lightning, 2, bad_batch=2)[1]

    assert run_on_ranks(2, job) == [(get_fork_version(ROOT), 12)] * 2
    assert fork.__version__ == get_fork_version(ROOT)


def test_reasons_do_not_depend_on_what_a_rank_has_imported():
    def job():
        import lightning_fabric

        if os.environ["LOCAL_RANK"] == "0":
            import pytorch_lightning.loggers  # noqa: F401

        events = []
        callback = SimpleNamespace(on_invalid_loss=lambda event: events.append(event.reasons))
        options = {"strategy": "ddp", "callbacks": [callback], "invalid_loss_strategy": "never_skip"}
        fabric = lightning_fabric.Fabric(accelerator="cpu", devices=2, **options)
        fabric.launch()
        net = torch.nn.Linear(1, 1)
        model, _ = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
        fabric.backward(None if fabric.global_rank else model(torch.ones(1)).sum())
        return events

    assert run_on_ranks(2, job) == [[{1: "none"}]] * 2
