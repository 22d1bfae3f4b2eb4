"""Tasks that were not used to tune the constants of `DivergenceRollback`. All train on scikit-learn's digits."""

import random
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, normalize

from benchmarks.tasks import Digits


def _create_mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, outputs))


class _Unsupervised(Digits):
    quality = "test loss"
    ranks = 1
    accumulate = 1
    batches = 1000
    rates = ()
    batch_size = 16

    def create_batch(self, rng: random.Random, is_faulty: bool) -> tuple[Tensor, Tensor]:
        rows = rng.sample(range(450, len(self.labels)), self.batch_size)
        return self.images[rows].flatten(1), self.labels[rows]

    def evaluate(self, net: Any) -> float:
        return self.compute_loss(net, (self.images[:450].flatten(1), self.labels[:450]))[0].item()


class Diffusion(_Unsupervised):
    """Predicts the noise. One noise level for the whole batch makes the loss vary tenfold between batches."""

    name = "diffusion"

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        net = _create_mlp(65, 64)
        return net, torch.optim.Adam(net.parameters(), lr=3e-3)

    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        images = batch[0]
        noise_level = torch.rand(()).expand(len(images), 1)
        noise = torch.randn_like(images)
        noisy = (1 - noise_level).sqrt() * images + noise_level.sqrt() * noise
        return mse_loss(net(torch.cat([noisy, noise_level], 1)), noise), len(images)


class AnnealedVAE(_Unsupervised):
    """The weight of the KL term is a buffer that increases from 0 to 1 in every 300 steps, and raises the loss."""

    name = "annealed-vae"

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        net = nn.ModuleList([_create_mlp(64, 16), _create_mlp(8, 64)])
        net.register_buffer("steps", torch.zeros(()))
        return net, torch.optim.Adam(net.parameters(), lr=2e-3)

    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        images = batch[0]
        net.steps += 1
        mean, log_variance = net[0](images).chunk(2, 1)
        logits = net[1](mean + (log_variance / 2).exp() * torch.randn_like(mean))
        reconstruction_loss = binary_cross_entropy_with_logits(logits, images, reduction="sum")
        kl_divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (reconstruction_loss + net.steps % 300 / 300 * kl_divergence) / len(images), len(images)


class MoCo(_Unsupervised):
    """Contrasts two noisy views of an image with a queue of earlier keys, which starts as noise."""

    name = "moco"

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        query = _create_mlp(64, 32)
        net = nn.ModuleList([query, deepcopy(query).requires_grad_(False)])
        net.register_buffer("queue", normalize(torch.randn(2048, 32)))
        return net, torch.optim.SGD(query.parameters(), lr=0.02, momentum=0.9)

    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        for key_parameter, query_parameter in zip(net[1].parameters(), net[0].parameters()):
            key_parameter.lerp_(query_parameter.detach(), 0.01)
        query, key = (normalize(encoder(batch[0] + 0.2 * torch.randn_like(batch[0]))) for encoder in net)
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ net.queue.T], 1) / 0.1
        net.queue = torch.cat([key, net.queue])[: len(net.queue)]
        return cross_entropy(logits, torch.zeros(len(query), dtype=torch.long)), len(query)


class Collapsing(_Unsupervised):
    """MoCo without a momentum encoder. Its features drift away from the queue and collapse, so the run is unhealthy."""

    name = "queue-without-momentum"
    quality = "test accuracy of the nearest neighbour (%)"

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        net = _create_mlp(64, 32)
        net.register_buffer("queue", normalize(torch.randn(2048, 32)))
        return net, torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)

    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        query, key = (normalize(net(batch[0] + 0.2 * torch.randn_like(batch[0]))) for _ in range(2))
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ net.queue.T], 1) / 0.1
        net.queue = torch.cat([key.detach(), net.queue])[: len(net.queue)]
        return cross_entropy(logits, torch.zeros(len(query), dtype=torch.long)), len(query)

    def evaluate(self, net: Any) -> float:
        features = normalize(net(self.images.flatten(1)))
        nearest = (features[:450] @ features[450:].T).argmax(1)
        return 100 * (self.labels[450:][nearest] == self.labels[:450]).float().mean().item()
