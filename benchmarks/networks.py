"""The benchmark networks that no library defines, and wrappers that return one tensor."""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn


def _create_conv3x3(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


class EdsrBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = _create_conv3x3(width, width), _create_conv3x3(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(self.conv1(x).relu())


class Edsr(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.head = _create_conv3x3(3, width)
        self.body_end = _create_conv3x3(width, width)
        self.tail = _create_conv3x3(width, 12)
        self.blocks = nn.Sequential(*(EdsrBlock(width) for _ in range(5)))

    def forward(self, x: Tensor) -> Tensor:
        h = self.head(x)
        return F.pixel_shuffle(self.tail(h + self.body_end(self.blocks(h))).clamp(0, 255), 2)


def _create_conv_bn_relu(conv: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(64, eps=1e-3), relu=nn.ReLU()))


class DsCnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = _create_conv_bn_relu(nn.Conv2d(1, 64, (10, 4), stride=2))
        self.fc = nn.Linear(64, 12)
        self.blocks = nn.Sequential(*(nn.Sequential() for _ in range(4)))
        for block in self.blocks:
            block.add_module(
                "depthwise", _create_conv_bn_relu(nn.Conv2d(64, 64, 3, padding=1, groups=64))
            )
            block.add_module("pointwise", _create_conv_bn_relu(nn.Conv2d(64, 64, 1)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.stem(F.pad(x, (1, 1, 4, 5))))
        return self.fc(F.avg_pool2d(x, (25, 5)).flatten(1))


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, 2 * width, 3, stride=2)
        self.conv2 = _create_conv3x3(2 * width, 2 * width)
        self.shortcut = nn.Conv2d(width, 2 * width, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.conv2(self.conv1(F.pad(x, (0, 1, 0, 1))).relu())).relu()


class ResNet8(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.fc = _create_conv3x3(3, 16), nn.Linear(64, 10)
        self.blocks = nn.ModuleList([EdsrBlock(16), Downsample(16), Downsample(32)])

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks[0](self.stem(x).relu()).relu()
        return self.fc(F.avg_pool2d(self.blocks[2](self.blocks[1](x)), 8).flatten(1))


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model(ids, attention_mask=mask)[0]


class MaskedMean(FirstOutput):
    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        weights = mask.unsqueeze(-1).float()
        return (super().forward(ids, mask) * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


class Decoder(nn.Module):
    """A causal language model that takes one token and its position, and keeps a cache."""

    def __init__(self, model: nn.Module, length: int) -> None:
        from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

        super().__init__()
        model.generation_config.use_cache = True
        model.generation_config.cache_implementation = "static"
        self.step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=length)

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        return self.step(input_ids=token, cache_position=position)
