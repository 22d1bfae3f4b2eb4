"""A small plain PyTorch network whose layers update their buffers in the forward pass."""

import copy

import torch
from torch import nn

from tests_fork.fault_fuzzer.data import SAMPLE_COUNT

WIDTH = 4
LR_DECAY = 0.95


class InstanceNorm(nn.InstanceNorm1d):
    def forward(self, hidden):
        return super().forward(hidden.T[None])[0].T


class Codebook(nn.Module):
    """Keeps moving averages. A NaN input makes `totals` NaN, and leaves `counts` finite."""

    def __init__(self):
        super().__init__()
        self.register_buffer("totals", torch.randn(3, WIDTH))
        self.register_buffer("counts", torch.ones(3))

    def forward(self, hidden):
        codes = self.totals / self.counts[:, None]
        with torch.no_grad():
            assignments = nn.functional.one_hot((hidden[:, None] - codes).square().sum(2).argmin(1), 3).to(hidden)
            if self.training:
                self.update_from_sums(torch.cat([assignments.T @ hidden, assignments.sum(0)[:, None]], dim=1))
        return hidden + 0.3 * assignments @ codes

    def update_from_sums(self, sums):
        self.update_averages(sums)

    def update_averages(self, sums):
        self.totals.lerp_(sums[:, :-1], 0.2)
        self.counts.lerp_(sums[:, -1], 0.2)


class SharedCodebook(Codebook):
    """All-reduces its sums, which propagates one rank's NaN to all ranks."""

    def update_from_sums(self, sums):
        torch.distributed.all_reduce(sums)
        self.update_averages(sums)


class Queue(nn.Module):
    """A memory bank that checkpoints do not hold."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("bank", torch.zeros(size, WIDTH), persistent=False)
        self.register_buffer("position", torch.tensor(0))

    def forward(self, hidden):
        output = hidden + 0.05 * self.bank.sum(0)
        if self.training:
            self.bank[(self.position + torch.arange(len(hidden))) % len(self.bank)] = hidden.detach()
            self.position += len(hidden)
        return output


_LAYERS = {
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "instance_norm": lambda: InstanceNorm(WIDTH, track_running_stats=True),
    "codebook": Codebook,
    "shared_codebook": SharedCodebook,
    "queue": lambda: Queue(8),
    "large_queue": lambda: Queue(2**15 + 1),  # just over 1 MiB
}


class Net(nn.Module):
    """`sample_markers` adds zero to the loss. Its gradient identifies the samples in an optimizer step."""

    def __init__(self, scenario):
        super().__init__()
        torch.manual_seed(scenario.seed)
        self.stem = nn.Linear(3, WIDTH)
        self.head = nn.Linear(WIDTH, 1)
        self.layers = nn.ModuleDict({name: _LAYERS[name]() for name in scenario.layers})
        self.sample_markers = nn.Parameter(torch.zeros(SAMPLE_COUNT))
        self.double()

    def forward(self, sample_ids, inputs):
        """Returns the loss, the outputs and their targets."""
        hidden = self.stem(inputs)
        targets = inputs.sum(1)
        for layer in self.layers.values():
            hidden = layer(hidden.sin())
        outputs = self.head(hidden.sin()).squeeze(1)
        markers = self.sample_markers[sample_ids]
        return (outputs - targets).square().mean() + 0.01 * (markers - markers.detach()).mean(), outputs, targets

    def get_samples_in_gradient(self):
        return self.sample_markers.grad.nonzero().flatten().tolist()


def build_optimizer(scenario, net):
    if scenario.optimizer == "adam":  # the large `eps` keeps rounding errors small where a gradient is near zero
        return torch.optim.AdamW(net.parameters(), lr=0.02, eps=1e-3)
    return torch.optim.SGD(net.parameters(), lr=0.03, momentum=0.8, weight_decay=0.05)


def clone_tensors(named_tensors):
    return {name: tensor.detach().clone() for name, tensor in named_tensors}


def copy_training_state(net, optimizer):
    return {
        "weights": clone_tensors(net.named_parameters()),
        "buffers": clone_tensors(net.named_buffers()),
        "optimizer": copy.deepcopy(optimizer.state_dict()["state"]),
        "lr": optimizer.param_groups[0]["lr"],
    }
