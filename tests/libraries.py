"""Libraries that are built on Lightning train their own models through bad batches. `make libraries` runs this.

Their code is not changed: the setting and a callback go in as arguments for the `Trainer`.
"""

import math

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning
import torch
from chemprop import data, models, nn
from darts import TimeSeries
from darts.models import NBEATSModel
from neuralforecast import NeuralForecast
from neuralforecast.models import MLP
from pytorch_forecasting import NBeats, TimeSeriesDataSet
from torchmetrics import MeanAbsoluteError

import lightning.pytorch as pl
from tests_fabric.helpers.ranks import assert_all_raise, run_on_ranks

BATCH_COUNT = 12
FAULTY_BATCH_INDICES = (2, 6, 7)
WAVE = np.sin(np.arange(400, dtype=np.float32) / 5)


def chemprop(options):
    points = [data.MoleculeDatapoint.from_smi("C" * (1 + i % 8) + "O", np.array([i % 8 / 8])) for i in range(128)]
    model = models.MPNN(nn.BondMessagePassing(d_h=8), nn.MeanAggregation(), nn.RegressionFFN(input_dim=8), True)
    pl.Trainer(max_epochs=1, **options).fit(model, data.build_dataloader(data.MoleculeDataset(points), batch_size=4))


def darts(options):
    sizes = {"num_stacks": 1, "layer_widths": 8, "batch_size": 8}
    model = NBEATSModel(8, 2, n_epochs=1, torch_metrics=MeanAbsoluteError(), pl_trainer_kwargs=options, **sizes)
    model.fit(TimeSeries.from_values(WAVE))


def neuralforecast(options):
    # Without `num_lr_decays`, the library gives `StepLR` a float `step_size`, which torch 2.16 rejects.
    model = MLP(h=2, input_size=8, hidden_size=8, batch_size=1, max_steps=BATCH_COUNT, num_lr_decays=1, **options)
    # An epoch has one batch for each series, and the library would go on until `max_steps` updates were made.
    frame = pd.DataFrame({"unique_id": np.arange(960) // 40, "ds": np.arange(960) % 40, "y": np.resize(WAVE, 960)})
    NeuralForecast([model], freq=1).fit(frame)


def pytorch_forecasting(options):
    frame = pd.DataFrame({"series": 0, "time": range(len(WAVE)), "y": WAVE})
    lengths = {"max_encoder_length": 8, "max_prediction_length": 2}
    dataset = TimeSeriesDataSet(frame, "time", "y", ["series"], time_varying_unknown_reals=["y"], **lengths)
    model = NBeats.from_dataset(dataset, widths=[8, 8], log_interval=-1)
    pl.Trainer(max_epochs=1, **options).fit(model, dataset.to_dataloader(batch_size=8))


PACKAGES = {chemprop: pl, darts: pytorch_lightning, neuralforecast: pytorch_lightning, pytorch_forecasting: pl}


def train_with_faults(library, world_size, fault, strategy=None, **policy):
    """Puts NaN into the linear layers' outputs, or into their gradients, in the bad batches of the last rank."""
    package = PACKAGES[library]
    result = {}

    class FaultInjector(package.Callback):
        is_faulty = False

        def inject_nan(self, layer, inputs, output):
            if self.is_faulty and fault == "gradient":
                output.register_hook(lambda gradient: gradient * math.nan)
            return output * math.nan if self.is_faulty and fault == "output" else output

        def on_train_start(self, trainer, module):
            result["start"] = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
            for layer in module.modules():
                if isinstance(layer, torch.nn.Linear):
                    layer.register_forward_hook(self.inject_nan)

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.is_faulty = batch_idx in FAULTY_BATCH_INDICES and trainer.global_rank == world_size - 1

        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = True

        def on_train_end(self, trainer, module):
            result["end"] = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
            result["is_finite"] = all(tensor.isfinite().all() for tensor in module.state_dict().values())
            result["stats"] = trainer.invalid_loss_stats
            result["updates"] = trainer.global_step

    options = {
        "accelerator": "cpu",
        "devices": world_size,
        "limit_train_batches": BATCH_COUNT,
        "callbacks": [FaultInjector()],
    }
    options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    if world_size > 1:
        options["strategy"] = "ddp_find_unused_parameters_true"
    if strategy is not None:
        options["invalid_loss_strategy"] = package.utilities.InvalidLossPolicy(strategy, **policy)
    package.seed_everything(0)
    library(options)
    return result


def assert_run_succeeds(results, invalid, skipped):
    for result in results:
        assert result["is_finite"]
        assert not torch.equal(result["end"], result["start"])
        assert torch.equal(result["end"], results[0]["end"])
        assert result["updates"] == BATCH_COUNT - skipped
        stats = result["stats"]
        assert (stats.invalid_batches, stats.skipped_updates) == (invalid, skipped)
        assert stats.reweighted_updates == len(FAULTY_BATCH_INDICES) - skipped


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("strategy", [None, "never_skip"])
@pytest.mark.parametrize("library", PACKAGES)
def test_nan_gradients(library, strategy, world_size):
    assert_run_succeeds(
        run_on_ranks(world_size, lambda: train_with_faults(library, world_size, "gradient", strategy)),
        invalid=0,
        skipped=len(FAULTY_BATCH_INDICES),
    )


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("library", PACKAGES)
def test_nan_outputs_under_never_skip(library, world_size):
    policy = {"catch": (Exception,)} if library is neuralforecast else {}  # it raises one for a NaN loss
    results = run_on_ranks(world_size, lambda: train_with_faults(library, world_size, "output", "never_skip", **policy))
    assert_run_succeeds(
        results, invalid=len(FAULTY_BATCH_INDICES), skipped=len(FAULTY_BATCH_INDICES) if world_size == 1 else 0
    )


@pytest.mark.parametrize(
    ("library", "world_size"), [(chemprop, 1), (chemprop, 2), (darts, 1), (darts, 2), (pytorch_forecasting, 2)]
)
def test_nan_outputs_with_nothing_set(library, world_size):
    assert_run_succeeds(
        run_on_ranks(world_size, lambda: train_with_faults(library, world_size, "output")),
        invalid=len(FAULTY_BATCH_INDICES),
        skipped=len(FAULTY_BATCH_INDICES),
    )


@pytest.mark.parametrize(
    ("library", "error", "message"),
    [(neuralforecast, "Exception", "Loss is NaN"), (pytorch_forecasting, "RuntimeError", "does not require grad")],
)
def test_with_nothing_set_a_librarys_own_handling_of_nan_fails_as_on_upstream(library, error, message):
    """One raises, and the other returns a constant as its loss."""
    assert_all_raise(1, lambda: train_with_faults(library, 1, "output"), error, message)
