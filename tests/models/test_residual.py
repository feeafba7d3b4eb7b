"""The residual network, and the faster convolution that it trains with."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from trialyard.models import build
from trialyard.models.winograd import WinogradConv2d

SIDES, FEW = st.integers(1, 16), st.integers(1, 4)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(count=FEW, outputs=FEW, height=SIDES, width=SIDES, channels_last=st.booleans())
def test_winograd_gives_the_values_and_gradients_of_a_convolution(
    count, outputs, height, width, channels_last
):
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    layer = WinogradConv2d(32, outputs).to(memory_format=layout)
    images = torch.randn(count, 32, height, width).to(memory_format=layout).requires_grad_()
    found, expected = layer(images), functional.conv2d(images, layer.weight, padding=1)
    assert found.grad_fn.name() != expected.grad_fn.name()
    weights = torch.randn_like(expected)
    results = [
        (one, *torch.autograd.grad(one, (images, layer.weight), weights))
        for one in (found, expected)
    ]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 5e-4 * theirs.norm()
    assert torch.equal(layer.eval()(images), expected)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 5, 128), (3, 64, 64), (3, 130, 97)])
@pytest.mark.parametrize("side", [32, 128])
def test_any_size_trains_and_predicts(shape, side):
    options = {"width": 4, "side": side, "members": 2, "mirror": True, "shifts": True}
    network = build("residual_convnet", in_shape=shape, outputs=3, **options)
    images = torch.rand(4, *shape)
    assert network.train()(images).shape == network.eval()(images).shape == (4, 3)


@torch.no_grad()
def test_a_prediction_is_the_mean_over_members_and_views():
    options = {"width": 4, "members": 2, "mirror": True, "shifts": True}
    network = build("residual_convnet", in_shape=(1, 4, 4), outputs=3, **options).eval()
    images = torch.rand(2, 1, 4, 4)
    down, up = [0, 0, 1, 2], [1, 2, 3, 3]
    mirrored = images.flip(3)
    views = [images, mirrored, images[:, :, down][..., down], mirrored[:, :, up][..., up]]
    expected = sum(member(view) for member in network.members for view in views) / 8
    assert torch.allclose(network(images), expected, atol=1e-6)
