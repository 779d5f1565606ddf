"""The model for which version 0.1.0 wrote `recipe.toml` and `report.json`. Do not edit it."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 16, 3, padding=1)
        self.bn = nn.BatchNorm1d(16)
        self.norm = nn.LayerNorm(16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.head = nn.Linear(16, 6)

    def forward(self, x):
        h = nn.functional.silu(self.bn(self.conv(x))).transpose(1, 2)
        q = self.norm(h)
        h = h + self.attention(q, q, q, need_weights=False)[0]
        return self.head(h.mean(1)).cumsum(1)


def create_model_and_data():
    torch.manual_seed(0)
    return Block().eval(), torch.randn(64, 4, 8)
