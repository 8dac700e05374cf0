"""Least-squares GAN losses and feature matching, summed over the discriminators as in HiFi-GAN."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ...models.discriminators import DiscriminatorOutput


class AdversarialLosses(NamedTuple):
    """One value per signal.

    `discriminator` trains only the discriminators, and the rest only the generator.
    """

    adversarial: Tensor
    feature_matching: Tensor
    discriminator: Tensor


def compute_adversarial_losses(
    discriminators: nn.Module, estimate: Tensor, target: Tensor
) -> AdversarialLosses:
    """Return all losses of (batch, time) signals, for one joint backward pass."""
    count = len(target)
    trainable_outputs: list[DiscriminatorOutput] = discriminators(
        torch.cat([target, estimate.detach()])
    )
    constants = {name: weight.detach() for name, weight in discriminators.named_parameters()}
    frozen_outputs: list[DiscriminatorOutput] = functional_call(
        discriminators, constants, (estimate,)
    )
    return AdversarialLosses(
        adversarial=_sum_means((1 - output.scores.float()).square() for output in frozen_outputs),
        feature_matching=_sum_means(
            (fake.float() - real[:count].detach()).abs()
            for fake_output, output in zip(frozen_outputs, trainable_outputs, strict=True)
            for fake, real in zip(fake_output.features, output.features, strict=True)
        ),
        discriminator=_sum_means(
            (1 - output.scores[:count].float()).square() + output.scores[count:].float().square()
            for output in trainable_outputs
        ),
    )


def _sum_means(maps: Iterable[Tensor]) -> Tensor:
    return torch.stack([errors.mean(dim=tuple(range(1, errors.ndim))) for errors in maps]).sum(0)
