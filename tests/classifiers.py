"""Sequence models as users write them. Each takes up to LONGEST tokens of WIDTH."""

import torch
from torch import nn
from torch.nn import functional

from ffnserve_models import GMLP

WIDTH, LONGEST, CLASSES = 6, 12, 5


def masked_mean(x, mask):
    weights = mask.unsqueeze(-1).to(x.dtype)
    return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


class OnOurGmlp(nn.Module):
    def __init__(self, pool=masked_mean, **options):
        super().__init__()
        self.embed, self.gmlp = nn.Linear(WIDTH, 8), GMLP(8, 16, **{"seq_len": LONGEST, "depth": 2} | options)
        self.head, self.pool = nn.Sequential(nn.LayerNorm(8), nn.Dropout(0.1), nn.Linear(8, CLASSES)), pool

    def forward(self, x, mask):
        return self.head(self.pool(self.gmlp(self.embed(x), mask), mask))

    def alone(self, x):
        return self(x[None], torch.ones(1, len(x), dtype=torch.bool))[0]


class ConvBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 20), nn.Linear(10, 8)
        self.gate_norm, self.spatial = nn.LayerNorm(10), nn.Conv1d(LONGEST, LONGEST, 1)

    def forward(self, x, mix):
        u, v = functional.gelu(self.up(self.norm(x))).chunk(2, dim=-1)
        return x + self.down(u * mix(self.spatial, self.gate_norm(v)))


class FromScratch(nn.Module):
    """It takes a corner of each Conv1d, learns positions, and its mask is true for padding."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions, self.block = nn.Linear(WIDTH, 8), nn.Embedding(LONGEST, 8), ConvBlock()
        self.head = nn.Linear(24, CLASSES)

    def forward(self, x, padding_mask):
        batch, tokens, _ = x.shape
        hidden = padding_mask[..., None]
        x = self.embed(x) + self.positions(torch.arange(tokens))
        x = self.block(
            x,
            lambda conv, v: functional.conv1d(
                v.masked_fill(hidden, 0), conv.weight[:tokens, :tokens], conv.bias[:tokens]
            ),
        )
        last = x[torch.arange(batch), (~padding_mask).sum(1) - 1]
        return self.head(torch.cat([x.masked_fill(hidden, -torch.inf).max(1).values, x[:, 0], last], dim=-1))

    def alone(self, x):
        return self(x[None], torch.zeros(1, len(x), dtype=torch.bool))[0]


class AlwaysPadded(nn.Module):
    """Its Conv1d takes exactly LONGEST tokens, so its user pads every sequence."""

    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Linear(WIDTH, 8), ConvBlock(), nn.Linear(16, CLASSES)

    def forward(self, x, mask):
        x = self.block(self.embed(x), lambda conv, v: conv(v * mask[..., None]))
        return self.head(torch.cat([masked_mean(x, mask), (x * mask[..., None]).amax(1)], dim=-1))

    def alone(self, x):
        padded = functional.pad(x, (0, 0, 0, LONGEST - len(x)), value=7.0)
        return self(padded[None], torch.arange(LONGEST)[None] < len(x))[0]


class Convolving(nn.Module):
    """Padding would reach its answer, and the kernels have no such convolution."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(WIDTH, 8, 3), nn.Linear(8, CLASSES)

    def forward(self, x):
        return self.head(self.conv(x.transpose(1, 2)).relu().mean(2))

    def alone(self, x):
        return self(x[None])[0]
