"""Times a resume in mid-epoch, from the call of `fit` to the first batch: `python -m benchmarks.resume_depth`."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lightning.pytorch as pl
from benchmarks.common import Hardware, print_table

DEPTHS = (100, 10_000_000)  # in samples
SAVED_BATCH_SIZE = 50
OTHER_BATCH_SIZE = 32


class _Module(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.first_batch_time: float | None = None

    def training_step(self, batch: Tensor) -> Tensor:
        if self.first_batch_time is None:
            self.first_batch_time = time.process_time()
        return self.layer(torch.ones(1)).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class _ProgressSetter(pl.Callback):
    """Advances the progress to `batch_count` in the first batch, in place of training on that many batches."""

    def __init__(self, batch_count: int) -> None:
        self._batch_count = batch_count

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        trainer.fit_loop.epoch_loop.batch_progress.increment_by(self._batch_count - 1)


def _time_resumes(hardware: Hardware, depth: int) -> list[str]:
    """Returns a row with the CPU time of a resume after `depth` samples, with the saved and with another batch size."""
    dataset = range(depth + depth // 10 + 1000)
    create_loader = partial(torch.utils.data.DataLoader, dataset, shuffle=True)  # type: ignore[arg-type]
    create_trainer = partial(hardware.create_trainer, pl, use_distributed_sampler=True)
    row = [f"{depth:,}", str(hardware.ranks)]
    with tempfile.TemporaryDirectory() as directory:
        trainer = create_trainer(max_steps=1, callbacks=_ProgressSetter(depth // (SAVED_BATCH_SIZE * hardware.ranks)))
        trainer.fit(_Module(), create_loader(SAVED_BATCH_SIZE))
        path = trainer.strategy.broadcast(Path(directory) / "model.ckpt")
        trainer.save_checkpoint(path)
        for batch_size in (SAVED_BATCH_SIZE, OTHER_BATCH_SIZE):
            module = _Module()
            trainer = create_trainer(max_steps=2)
            start_time = time.process_time()
            trainer.fit(module, create_loader(batch_size), ckpt_path=path)
            resumed_depth = trainer.fit_loop.epoch_loop.batch_progress.current.ready * batch_size * hardware.ranks
            assert depth < resumed_depth <= depth + batch_size * hardware.ranks, resumed_depth
            assert module.first_batch_time is not None
            row.append(f"{module.first_batch_time - start_time:.2f} s")
    return row


def main() -> None:
    layouts = [Hardware().with_parallelism("none"), Hardware(ranks=2)]
    rows = [hardware.run(partial(_time_resumes, hardware, depth)) for depth in DEPTHS for hardware in layouts]
    print_table("CPU time of rank 0", ["samples", "ranks", "same layout", "another batch size"], rows)


if __name__ == "__main__":
    main()
