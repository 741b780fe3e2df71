"""Small models that between them use most operators."""

import torch
from torch import nn
from torch.nn import functional

NAMES = ("images", "attention", "signals", "clicks")
# The older exporter does not tell a buffer from a parameter.
ROLES = {
    "images": ["--freeze=mean"],
    "attention": ["--train=position"],
    "signals": ["--train=temperature"],
}
ROWS = 23


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(3, 1, 1))
        self.stem = nn.Conv2d(3, 8, (3, 2), padding="same", bias=False)
        self.bn = nn.BatchNorm2d(8, momentum=0.3)
        self.grouped = nn.Conv2d(8, 8, 3, 2, 2, dilation=2, groups=4)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.gate = nn.Conv2d(16, 16, 1)
        self.fc = nn.Linear(16 * 2 * 2, 5)

    def forward(self, x):
        x = functional.gelu(self.bn(self.stem(x - self.mean)))
        y = functional.leaky_relu(self.bn(self.grouped(x)), 0.2)
        x = torch.cat([y, functional.max_pool2d(self.depthwise(x), 2, ceil_mode=True)], 1)
        x = x * self.gate(functional.adaptive_avg_pool2d(x, 1)).sigmoid()
        x = functional.avg_pool2d(functional.pad(x, (0, 1, 1, 0)), 3, 3, 1)
        return functional.log_softmax(self.fc(x.view(x.size(0), -1)), 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8)
        self.position = nn.Parameter(torch.randn(6, 8))
        self.before, self.after = nn.LayerNorm(8), nn.LayerNorm(8)
        self.qkv, self.mix = nn.Linear(8, 24), nn.Linear(8, 8)
        nn.init.zeros_(self.mix.bias)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight

    def forward(self, words):
        x = self.table(words) + self.position
        parts = self.qkv(self.before(x)).chunk(3, -1)
        q, k, v = (part.reshape(-1, 6, 2, 4).transpose(1, 2) for part in parts)
        y = ((q @ k.transpose(-1, -2) / 2).softmax(-1) @ v).transpose(1, 2).flatten(2)
        y = functional.gelu(self.mix(self.after(x + y).mean(1)), approximate="tanh")
        return self.head(y + self.table(words[:, -1]) / 4)


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 6, 3, stride=2, padding=1)
        self.fc1, self.bn = nn.Linear(12, 7), nn.BatchNorm1d(7)
        self.fc2 = nn.Linear(7, 3)
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        x = functional.max_pool1d(self.conv(x.permute(0, 2, 1)).tanh(), 2)
        x = functional.avg_pool1d(x, 2, 1)[:, :, ::2] - x.sum(2).unsqueeze(2)
        x = self.bn(self.fc1(x.flatten(1))).clamp(-1, 1)
        return self.fc2(x / (x.pow(2).sum(1, keepdim=True) + 1).sqrt()) / self.temperature


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(5, 4), nn.Embedding(20, 4)
        self.tower = nn.Sequential(nn.Linear(12, 8), nn.ELU(), nn.Linear(8, 1))

    def forward(self, dense, ids):
        user, items = self.users(ids[:, 0]), self.items(ids[:, 1:] + 10)
        x = torch.cat([dense, user, items.mean(1), ids[:, :1].float()], -1)
        return self.tower(x).squeeze(1) + (user.unsqueeze(1) * items).sum((1, 2))


def make(name):
    """Returns a model, its inputs, the labels and the loss."""
    torch.manual_seed(0)
    randn, randint = torch.randn, torch.randint
    if name == "images":
        # The mean drifts along the rows, so each trainer's own statistics would be far off.
        x = randn(ROWS, 3, 7, 7) + torch.linspace(-2, 2, ROWS).view(-1, 1, 1, 1)
        return Images(), {"x": x}, randint(5, (ROWS,)), "cross_entropy"
    if name == "attention":
        return Attention(), {"words": randint(11, (ROWS, 6))}, randint(11, (ROWS,)), "cross_entropy"
    if name == "signals":
        return Signals(), {"x": randn(ROWS, 16, 2)}, randn(ROWS, 3), "mse"
    inputs = {"dense": randn(ROWS, 3), "ids": randint(5, (ROWS, 4))}
    return Clicks(), inputs, randint(2, (ROWS,)).float(), "bce_with_logits"
