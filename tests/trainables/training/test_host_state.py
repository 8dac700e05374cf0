import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from avsweep.trainables.training.host_state import HostState

CALLS = {"count": 0}


class Network(nn.Module):
    instance_calls = 0

    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(2, 2), nn.LayerNorm(2)
        self.step, self.history, self.nested = 0, [], SimpleNamespace(weight=0.0)
        self.generator, self.counter = np.random.default_rng(0), itertools.count()
        self.array, self.count_call = np.zeros(3), create_counter()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, sequence):
        return self.norm(self.lstm(sequence)[0])


def create_counter():
    count = 0

    def count_call():
        nonlocal count
        count += 1

    return count_call


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda network: setattr(network, "step", 1), "Network.step"),
        (lambda network: setattr(network, "added", 1), "Network.added"),
        (lambda network: network.history.append(1), "Network.history"),
        (lambda network: setattr(network.nested, "weight", 0.1), "Network.nested.weight"),
        (lambda network: setattr(network, "total", network.total + 1), "Network.total"),
        (lambda network: network.total.add_(1), "Network.total"),
        (lambda network: network.array.fill(1), "Network.array"),
        (lambda network: network.generator.random(), "Network.generator"),
        (lambda network: next(network.counter), "Network.counter"),
        (lambda network: network.count_call(), "count_call.count"),
        (lambda network: setattr(Network, "instance_calls", id(network)), "instance_calls"),
        (lambda _: CALLS.update(count=CALLS["count"] + 1), "CALLS.count"),
        (lambda _: random.random(), "Python's random generator"),
        (lambda _: np.random.rand(), "NumPy's random generator"),
        (lambda _: torch.rand(1), "torch's CPU random generator"),
    ],
)
def test_change_is_named(change, name):
    network = Network()
    before = HostState(network)
    change(network)
    assert name in before.find_change(HostState(network))


def test_stateless_pass_changes_nothing():
    network = Network()
    before = HostState(network)
    aliases = {name: nn.Parameter(weight.detach()) for name, weight in network.named_parameters()}
    torch.func.functional_call(network, aliases, (torch.ones(3, 2),)).sum().backward()
    assert before.find_change(HostState(network)) is None
