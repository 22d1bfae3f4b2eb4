"""Real training tasks. A batch depends only on its rank and index, so any rank can rebuild another rank's batch."""

import math
import random
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, multi_margin_loss, softplus


class Task(ABC):
    name: str
    quality: str
    ranks: int
    accumulate: int
    batches: int
    rates: tuple[float, ...]
    seeds: int
    gradient_check_interval: int  # the interval, in optimizer steps, of comparisons with the exact gradient
    warmup_batches = 32  # these first batches are clean, because spike detection has no baseline yet

    @abstractmethod
    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]: ...

    @abstractmethod
    def create_batch(self, rng: random.Random, is_faulty: bool) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        """Returns the mean loss, and the number of samples or tokens in it."""

    @abstractmethod
    def evaluate(self, net: Any) -> float: ...


class Digits(Task):
    """A fault is one NaN pixel."""

    name = "digits"
    quality = "test accuracy (%)"
    ranks = 4
    accumulate = 2
    batches = 200
    seeds = 5
    gradient_check_interval = 4
    rates: tuple[float, ...] = (0, 0.05, 0.1, 0.2, 0.3)

    def __init__(self) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
        self.images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)[order]
        self.labels = torch.tensor(digits.target)[order]

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        layers: list[nn.Module] = []
        for inputs, outputs, stride in [(1, 16, 1), (16, 32, 2)]:
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
        return net, torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)

    def create_batch(self, rng: random.Random, is_faulty: bool) -> tuple[Tensor, Tensor]:
        rows = rng.sample(range(450, len(self.labels)), 8)
        images = self.images[rows]
        if is_faulty:
            images[0, 0, 4, 4] = torch.nan
        return images, self.labels[rows]

    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        return cross_entropy(net(batch[0]), batch[1]), len(batch[1])

    def evaluate(self, net: Any) -> float:
        return 100 * (net(self.images[:450]).argmax(1) == self.labels[:450]).float().mean().item()


class Text(Task):
    """Fine-tunes distilgpt2's blocks on the language reference that ships with Python. A fault masks every label."""

    name = "distilgpt2"
    quality = "test loss per token"
    ranks = 2
    accumulate = 2
    batches = 40
    rates = (0.2,)
    seeds = 3
    gradient_check_interval = 7
    _MODEL = "distilbert/distilgpt2"

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self._MODEL)
        paragraphs = sorted({" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")})
        prose = [text for text in paragraphs if text.endswith(".") and len(text) > 40]
        random.Random(0).shuffle(prose)
        self.texts = [torch.tensor([tokenizer(text[:1000]).input_ids[:96]]) for text in prose]

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        from transformers import AutoModelForCausalLM

        # without dropout, so that the exact gradient can be computed again
        net = AutoModelForCausalLM.from_pretrained(self._MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()
        net.get_input_embeddings().requires_grad_(False)
        return net, torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=1e-4, fused=True)

    def create_batch(self, rng: random.Random, is_faulty: bool) -> tuple[Tensor, Tensor]:
        tokens = rng.choice(self.texts[40:])
        return tokens, torch.full_like(tokens, -100) if is_faulty else tokens

    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        tokens, labels = batch
        targets = labels[0, 1:]
        return cross_entropy(net(tokens, use_cache=False).logits[0, :-1], targets), int((targets >= 0).sum())

    def evaluate(self, net: Any) -> float:
        losses = [self.compute_loss(net, (tokens, tokens)) for tokens in self.texts[:40]]
        return sum(loss.item() * count for loss, count in losses) / sum(count for _, count in losses)


class HugePixels(Digits):
    """A fault is a batch of 16-bit noise, where the other pixels lie between 0 and 1."""

    name = "huge-pixels"
    ranks = 2
    accumulate = 2
    batches = 400
    rates = (0.05,)
    seeds = 3

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        net = nn.Sequential(*(layer for layer in super().build()[0].children() if type(layer) is not nn.BatchNorm2d))
        return net, torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)

    def create_batch(self, rng: random.Random, is_faulty: bool) -> tuple[Tensor, Tensor]:
        images, labels = super().create_batch(rng, is_faulty=False)
        if is_faulty:
            images.uniform_(0, 65535, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
        return images, labels


class HugePixelsBatchNorm(HugePixels):
    """BatchNorm scales the noise down, so the loss is only that of a wrong guess. Its statistics take the damage."""

    name = "huge-pixels-batchnorm"
    build = Digits.build


class SmallBatches(Digits):
    """Only clean data. One device with eight images per update gives the loss its longest tail."""

    name = "small-batches"
    ranks = 1
    accumulate = 1
    batches = 600
    rates = ()
    seeds = 2


class MostlyZero(SmallBatches):
    """Only clean data. A hinge loss is exactly zero for a batch that the model has learnt."""

    name = "mostly-zero"

    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        return multi_margin_loss(net(batch[0]), batch[1]), len(batch[1])


class Forecast(Task):
    """Only clean data: seasonal series with long-tailed noise. An LSTM predicts a distribution for the next value.

    Its loss crosses zero, and its gradient grows tenfold as the predictions get sharper.

    """

    name = "forecast"
    quality = "test negative log-likelihood"
    ranks = 1
    accumulate = 1
    batches = 300
    rates = ()
    seeds = 4

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        phase, size, roughness = torch.randn(3, 200, 1, generator=generator)
        normal = torch.randn(4, 200, 400, generator=generator)
        noise = normal[0] / normal[1:].square().mean(0).sqrt()
        season = (torch.arange(400) * math.tau / 12 + 3 * phase).sin()
        self.series = (1.5 * size).exp() * (1.5 + season + 0.05 * roughness.exp() * noise)

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        net = nn.ModuleList([nn.LSTM(1, 24, batch_first=True), nn.Linear(24, 3)])
        return net, torch.optim.Adam(net.parameters(), lr=0.01)

    def create_batch(self, rng: random.Random, is_faulty: bool) -> tuple[Tensor, Tensor]:
        positions = [(rng.randrange(20, 200), rng.randrange(375)) for _ in range(16)]
        pieces = torch.stack([self.series[row, start : start + 25] for row, start in positions])
        return pieces[:, :-1], pieces[:, 1:]

    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        values, targets = batch
        size = values[:, :12].abs().mean(1, keepdim=True)
        degrees_of_freedom, center, scale = net[1](net[0]((values / size).unsqueeze(2))[0]).unbind(2)
        forecast = torch.distributions.StudentT(2 + softplus(degrees_of_freedom), center * size, softplus(scale) * size)
        return -forecast.log_prob(targets).mean(), len(targets)

    def evaluate(self, net: Any) -> float:
        pieces = self.series[:20].reshape(-1, 25)
        return self.compute_loss(net, (pieces[:, :-1], pieces[:, 1:]))[0].item()


class ScrambledText(Text):
    """Fine-tunes the last two blocks on pieces of equal length. A fault shuffles a piece's tokens."""

    name = "scrambled-text"
    ranks = 1
    accumulate = 2
    batches = 48
    rates = (0.3,)
    seeds = 1
    warmup_batches = 24

    def __init__(self) -> None:
        super().__init__()
        self.texts = [tokens[:, :32] for tokens in self.texts if tokens.shape[1] >= 32]

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        net: Any = super().build()[0].requires_grad_(False)
        return net, torch.optim.AdamW(net.transformer.h[-2:].requires_grad_().parameters(), lr=1e-4, fused=True)

    def create_batch(self, rng: random.Random, is_faulty: bool) -> tuple[Tensor, Tensor]:
        tokens, _ = super().create_batch(rng, is_faulty=False)
        if is_faulty:
            tokens = tokens[:, rng.sample(range(tokens.shape[1]), tokens.shape[1])]
        return tokens, tokens


class _Transformer(nn.Module):
    def __init__(self, width: int = 64, length: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(128, width)
        self.positions = nn.Embedding(length, width)
        options: dict[str, Any] = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(hidden)


class Characters(Task):
    """A small transformer learns the language reference that ships with Python, character by character.

    Its other kind of batch is the same text backwards and in capitals, which is a new task and no fault.

    """

    name = "characters"
    quality = "test loss per character"
    ranks = 1
    accumulate = 1
    batches = 1600
    rates = ()
    seeds = 3

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        paragraphs = sorted({" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")})
        random.Random(0).shuffle(paragraphs)
        text = " ".join(paragraphs).encode("ascii", "ignore")
        self.text = torch.tensor(list(text))
        self.other = torch.tensor(list(text.upper()[::-1]))
        self.held_out = 33 * 400

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        net = _Transformer()
        return net, torch.optim.AdamW(net.parameters(), lr=5e-3, fused=True)

    def create_batch(self, rng: random.Random, is_faulty: bool) -> tuple[Tensor, Tensor]:
        text = self.other if is_faulty else self.text
        starts = [rng.randrange(self.held_out, len(text) - 33) for _ in range(12)]
        pieces = torch.stack([text[start : start + 33] for start in starts])
        return pieces[:, :-1], pieces[:, 1:]

    def compute_loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        return cross_entropy(net(batch[0]).flatten(0, 1), batch[1].flatten()), batch[1].numel()

    def evaluate(self, net: Any) -> float:
        pieces = self.text[: self.held_out].view(-1, 33)
        return self.compute_loss(net, (pieces[:, :-1], pieces[:, 1:]))[0].item()
