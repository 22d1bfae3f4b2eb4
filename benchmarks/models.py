"""The networks that are timed. Each function returns one, which maps a batch to its loss, and that batch."""

from typing import Any

import torch
from torch import Tensor, nn


class Regressor(nn.Sequential):
    def forward(self, batch: Tensor) -> Tensor:
        return super().forward(batch).square().mean()


def build_mlp(layers: int, width: int = 128) -> tuple[nn.Module, Tensor]:
    blocks = [module for _ in range(layers) for module in (nn.Linear(width, width), nn.Tanh())]
    return Regressor(*blocks), torch.randn(64, width)


def build_small_model() -> tuple[nn.Module, Tensor]:
    return Regressor(*(nn.Linear(6, 6) for _ in range(3))), torch.randn(4, 6)


def build_cnn() -> tuple[nn.Module, Tensor]:
    blocks: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 64, 1), (64, 128, 2), (128, 256, 2), (256, 384, 2), (384, 512, 1)]:
        blocks += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return Regressor(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)), torch.randn(16, 3, 32, 32)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def forward(self, batch: Tensor) -> Tensor:
        return self.model(batch, labels=batch, use_cache=False).loss


def build_distilgpt2() -> tuple[nn.Module, Tensor]:
    return LanguageModel(), torch.randint(50257, (2, 64))


class GPT(nn.Module):
    VOCABULARY = 50304
    LENGTH = 1024

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(self.VOCABULARY, width)
        self.positions = nn.Embedding(self.LENGTH, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        options: dict[str, Any] = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, batch: Tensor) -> Tensor:
        hidden = self.tokens(batch) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(self.LENGTH, batch.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = nn.functional.linear(self.norm(hidden), self.tokens.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch.roll(-1, 1).flatten())


def build_gpt(width: int, depth: int, rows: int) -> tuple[nn.Module, Tensor]:
    with torch.device("cuda"):  # the CPU would take long to draw the weights
        return GPT(width, depth), torch.randint(GPT.VOCABULARY, (rows, GPT.LENGTH))


def _build_conv_block(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _build_conv_block(inputs, width, 1),
            nn.ReLU(inplace=True),
            _build_conv_block(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _build_conv_block(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else _build_conv_block(inputs, 4 * width, 1, stride)

    def forward(self, batch: Tensor) -> Tensor:
        return (self.branch(batch) + self.shortcut(batch)).relu_()


def build_resnet50() -> tuple[nn.Module, Tensor]:
    layers = [_build_conv_block(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for index in range(blocks):
            layers.append(Bottleneck(inputs, width, stride=2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    net = Regressor(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    layout: dict[str, Any] = {"memory_format": torch.channels_last}
    return net.to(**layout), torch.randn(128, 3, 224, 224).to(**layout)
