from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from avsweep.models.baselines.avconvtasnet import AVConvTasNet, AVConvTasNetSettings
from avsweep.models.baselines.avtfgridnet import AVTFGridNet, AVTFGridNetSettings
from avsweep.models.baselines.layers import DepthwiseConv
from avsweep.models.compilation import set_activation_checkpointing

NETWORKS = {
    "avconvtasnet": (AVConvTasNet, AVConvTasNetSettings),
    "avtfgridnet": (AVTFGridNet, AVTFGridNetSettings),
}


def load_reference(name):
    """Return our network with the weights that benchmarks/baselines.py gave the released one."""
    with np.load(Path(__file__).with_name("reference") / f"{name}_small.npz") as file:
        arrays = {key: torch.from_numpy(file[key]) for key in file}

    def select_prefix(prefix):
        return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

    network_class, settings_class = NETWORKS[name]
    sizes = {key: int(value) for key, value in select_prefix("sizes/").items()}
    network = network_class(settings_class(**sizes), arrays["lips"].shape[-1])
    network.load_state_dict(select_prefix("weights/"))
    return network.eval(), arrays


@pytest.mark.parametrize("name", NETWORKS)
def test_output_matches_the_released_network(name):
    network, arrays = load_reference(name)
    error = network(arrays["mixture"], arrays["lips"]) - arrays["estimate"]
    assert error.abs().max() < 1e-4 * arrays["estimate"].abs().max()


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("length", [640, 1001])
def test_output_has_the_length_of_the_mixture(name, length):
    network, _ = load_reference(name)
    assert network(torch.randn(2, length), torch.randn(2, 1, 5)).shape == (2, length)


@pytest.mark.parametrize("name", NETWORKS)
def test_checkpointing_keeps_the_gradients_of_every_parameter(name):
    network, arrays = load_reference(name)
    gradients = []
    for recompute in (False, True):
        set_activation_checkpointing(network.train(), recompute)
        loss = network(arrays["mixture"], arrays["lips"]).square().mean()
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("dilation", "length"), [(1, 7), (4, 16), (4, 13), (128, 5)])
def test_depthwise_convolution_matches_torch(dilation, length):
    layer, sequence = DepthwiseConv(3, dilation), torch.randn(2, length, 3)
    expected = F.conv1d(sequence.mT, layer.weight, layer.bias, 1, dilation, dilation, 3).mT
    torch.testing.assert_close(layer(sequence), expected)
