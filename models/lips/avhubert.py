"""AV-HuBERT Base (Shi et al.) on video alone. Its attributes have the published weights' names."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .resnet import LipResNet

WIDTH, HEADS, LAYERS = 768, 12, 12


class PositionConvolution(nn.Module):
    """A grouped convolution over frames, with weight norm, on (batch, frame, feature)."""

    KERNEL, GROUPS = 128, 16

    def __init__(self) -> None:
        super().__init__()
        self.weight_g = nn.Parameter(torch.empty(1, 1, self.KERNEL))
        self.weight_v = nn.Parameter(torch.empty(WIDTH, WIDTH // self.GROUPS, self.KERNEL))
        self.bias = nn.Parameter(torch.empty(WIDTH))

    def forward(self, sequence: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(self.weight_v, dim=(0, 1), keepdim=True)
        weight = self.weight_v * (self.weight_g / norms)
        convolved = F.conv1d(sequence.mT, weight, self.bias, 1, self.KERNEL // 2, 1, self.GROUPS)
        return convolved.mT[:, :-1]


class SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(self, sequence: Tensor) -> Tensor:
        query, key, value = (
            project(sequence).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(WIDTH), SelfAttention()
        self.final_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, sequence: Tensor) -> Tensor:
        sequence = sequence + self.self_attn(self.self_attn_layer_norm(sequence))
        return sequence + self.fc2(F.gelu(self.fc1(self.final_layer_norm(sequence))))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pos_conv = nn.Sequential(PositionConvolution(), nn.GELU())
        self.layers = nn.Sequential(*(EncoderLayer() for _ in range(LAYERS)))
        self.layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, sequence: Tensor) -> Tensor:
        return self.layer_norm(self.layers(sequence + self.pos_conv(sequence)))


class AVHubert(nn.Module):
    """Normalised frames (batch, frame, 88, 88) to (batch, frame, 768)."""

    features = WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.feature_extractor_video = nn.Sequential(
            OrderedDict(resnet=LipResNet(), proj=nn.Linear(LipResNet.features, WIDTH))
        )
        self.layer_norm = nn.LayerNorm(2 * WIDTH)
        self.post_extract_proj = nn.Linear(2 * WIDTH, WIDTH)
        self.encoder = Encoder()

    def forward(self, frames: Tensor) -> Tensor:
        # Zeros replace the audio features, as in its pretraining without audio.
        concatenated = F.pad(self.feature_extractor_video(frames), (WIDTH, 0))
        return self.encoder(self.post_extract_proj(self.layer_norm(concatenated)))
