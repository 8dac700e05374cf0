"""The ResNet-18 of lip reading on LRW. Its attributes have the names of the published weights."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTHS = (64, 128, 256, 512)


class FrameConvolution(nn.Conv3d):
    """Five frames to one image: (batch, frame, height, width) to (batch * frame, channel, ...).

    It runs in two dimensions, with the neighbouring frames as channels, which is faster.
    """

    def __init__(self) -> None:
        super().__init__(1, WIDTHS[0], (5, 7, 7), bias=False)

    def forward(self, input: Tensor) -> Tensor:
        neighbors = F.pad(input, (0, 0, 0, 0, 2, 2)).unfold(1, 5, 1).flatten(0, 1)
        images = neighbors.permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)
        return F.conv2d(images, self.weight[:, 0], stride=2, padding=3)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1, self.relu1 = nn.BatchNorm2d(outputs), nn.PReLU(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2, self.relu2 = nn.BatchNorm2d(outputs), nn.PReLU(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, images: Tensor) -> Tensor:
        inner = self.relu1(self.bn1(self.conv1(images)))
        return self.relu2(self.bn2(self.conv2(inner)) + self.downsample(images))


class LipResNet(nn.Module):
    """Normalised frames (batch, frame, 88, 88) to (batch, frame, 512)."""

    features = WIDTHS[-1]

    def __init__(self) -> None:
        super().__init__()
        self.frontend3D = nn.Sequential(
            FrameConvolution(),
            nn.BatchNorm2d(WIDTHS[0]),
            nn.PReLU(WIDTHS[0]),
            nn.MaxPool2d(3, stride=2, padding=1),
        )
        stages: OrderedDict[str, nn.Module] = OrderedDict()
        for index, width in enumerate(WIDTHS):
            first = BasicBlock(WIDTHS[max(0, index - 1)], width)
            stages[f"layer{index + 1}"] = nn.Sequential(first, BasicBlock(width, width))
        self.trunk = nn.Sequential(stages)

    def forward(self, frames: Tensor) -> Tensor:
        return self.trunk(self.frontend3D(frames)).mean((2, 3)).unflatten(0, frames.shape[:2])
