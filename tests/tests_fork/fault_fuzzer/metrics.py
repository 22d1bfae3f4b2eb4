"""The metrics that a scenario can use, and their expected values computed without torchmetrics."""

import math

import torch
from torch import nn
from torchmetrics import MeanSquaredError, Metric
from torchmetrics.utilities import dim_zero_cat
from torchmetrics.wrappers import Running

_RUNNING_WINDOW_SIZE = 2


class _Outputs(Metric):
    """A metric with a list state."""

    def __init__(self):
        super().__init__()
        self.add_state("outputs", [], dist_reduce_fx="cat")

    def update(self, outputs, targets):
        self.outputs.append(outputs)

    def compute(self):
        return dim_zero_cat(self.outputs).square().sum() if len(self.outputs) else torch.tensor(0.0)


def build_metrics(scenario):
    factories = {
        "error": MeanSquaredError,
        "outputs": _Outputs,
        "running": lambda: Running(MeanSquaredError(), _RUNNING_WINDOW_SIZE),
    }
    return nn.ModuleDict({name: factories[name]() for name in scenario.metrics})


def compute_mean_squared_error(updates):
    return (
        torch.cat([outputs - targets for outputs, targets in updates]).square().mean().item() if updates else math.nan
    )


def compute_expected_metrics(scenario, updates_by_rank):
    updates = [update for rank_updates in updates_by_rank for update in rank_updates]
    values = {
        "error": compute_mean_squared_error(updates),
        "outputs": float(sum(outputs.square().sum() for outputs, _ in updates)),
        "running": compute_mean_squared_error([
            update for rank_updates in updates_by_rank for update in rank_updates[-_RUNNING_WINDOW_SIZE:]
        ]),
    }
    return {name: values[name] for name in scenario.metrics}
