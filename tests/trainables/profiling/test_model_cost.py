import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from avsweep.trainables.profiling.model_cost import count_macs_per_second


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(160, 8, batch_first=True, bidirectional=True)

    def forward(self, mixture, lips):
        states = self.lstm(mixture.view(1, 100, 160))[0][:, None]
        return scaled_dot_product_attention(states, states, states)


def test_lstms_and_attention_are_counted():
    lstm = 100 * 2 * 4 * 8 * (160 + 8)
    attention = 2 * 100 * 100 * 16
    assert count_macs_per_second(Recurrent(), speakers=1) == lstm + attention


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(160, 2, 32, batch_first=True)

    def forward(self, mixture, lips):
        return self.layer(mixture.view(1, 100, 160))


def test_torchs_own_transformer_is_counted():
    per_step = 4 * 160 * 160 + 2 * 100 * 160 + 2 * 160 * 32
    assert count_macs_per_second(Transformer(), speakers=1) == 100 * per_step


class Frozen(nn.Linear):
    @torch.inference_mode()
    def forward(self, mixture, lips):
        return super().forward(mixture.view(1, 100, 160))


def test_part_in_inference_mode_is_counted():
    assert count_macs_per_second(Frozen(160, 7), speakers=1) == 100 * 160 * 7
