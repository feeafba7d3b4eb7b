"""One suite for every registered network."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional

from trialyard.core.errors import InputError
from trialyard.data import load
from trialyard.models import build, register, registry

DEEP = ("se_resnext101", "se_resnext152")  # se_resnext50 with more of the same blocks
BUILT_IN = [
    pytest.param(name, marks=[pytest.mark.slow] if name in DEEP else [])
    for name in sorted(registry.NETWORKS)
]


@pytest.fixture(scope="module")
def batch():
    return next(load("fashion-mnist", size=32).train.batches(6))


@pytest.fixture(scope="module", params=BUILT_IN)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    torch.manual_seed(0)
    model = build(name, in_shape=(1, 32, 32), outputs=10)
    if name == "pretrained":  # until its weights arrive, timm has each residual branch scaled to 0
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()
    return model


@pytest.mark.parametrize(("in_shape", "outputs"), [((1, 28, 28), 10), ((3, 37, 50), 3)])
def test_shapes_come_from_the_data(name, in_shape, outputs):
    with torch.device("meta"):
        network = build(name, in_shape=in_shape, outputs=outputs).eval()
        assert network(torch.empty(2, *in_shape)).shape == (2, outputs)


def test_every_parameter_gets_a_gradient(model, batch):
    loss = functional.cross_entropy(model.train()(batch[0]), batch[1])
    for gradient in torch.autograd.grad(loss, list(model.parameters())):
        assert gradient.isfinite().all()
        assert gradient.any()


def test_it_fits_one_batch(name, model, batch):
    inputs, targets = batch
    lr = 1e-4 if name.startswith("se_resnext") else 3e-3
    optimizer = torch.optim.Adam(model.train().parameters(), lr, fused=True)
    for _ in range(60):
        optimizer.zero_grad()
        outputs = model(inputs)
        if torch.equal(outputs.argmax(1), targets):
            return
        functional.cross_entropy(outputs, targets).backward()
        optimizer.step()
    pytest.fail(f"it predicts {outputs.argmax(1)} for {targets}")


@torch.no_grad()
def test_saved_weights_give_the_same_outputs(name, model, batch):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    with torch.device("meta"):
        copy = build(name, in_shape=(1, 32, 32), outputs=10)
    copy.load_state_dict(torch.load(file, weights_only=True), assign=True)
    assert torch.equal(copy.eval()(batch[0]), model.eval()(batch[0]))


@pytest.mark.parametrize(
    ("network", "in_shape", "outputs", "count"),
    [
        ("mlp", (1, 28, 28), 10, 669_706),
        ({"_name": "mlp", "layers": 1, "features": 128.0}, (1, 28, 28), 10, 101_770),
        ({"_name": "mlp", "layers": "1", "features": 5}, (10,), 1, 61),
        ("cnn", (1, 28, 28), 10, 9_098),
        ("small_cnn", (1, 32, 32), 10, 133_578),
        ("se_resnext50", (3, 224, 224), 102, 25_719_894),
        ("se_resnext101", (3, 224, 224), 102, 47_115_414),
        ("se_resnext152", (3, 224, 224), 102, 63_018_198),
    ],
)
def test_parameter_counts(network, in_shape, outputs, count):
    with torch.device("meta"):
        built = build(network, in_shape=in_shape, outputs=outputs)
    assert sum(parameter.numel() for parameter in built.parameters()) == count


@pytest.mark.parametrize("depth", [50, pytest.param(101, marks=pytest.mark.slow)])
@torch.no_grad()
def test_se_resnext_matches_timm(depth):
    import timm

    torch.manual_seed(0)
    ours = build(f"se_resnext{depth}", in_shape=(3, 64, 64), outputs=7)
    images = torch.rand(4, 3, 64, 64)
    for module in ours.modules():
        if isinstance(module, nn.BatchNorm2d):  # so that no norm is an identity
            module.weight.uniform_(0.2, 0.6)
            module.bias.normal_(0, 0.1)
            module.momentum = 1
    ours(images)
    with torch.device("meta"):
        theirs = timm.create_model(f"seresnext{depth}_32x4d", num_classes=7)
    pairs = zip(theirs.state_dict().items(), ours.state_dict().values(), strict=True)
    theirs.load_state_dict(
        {key: value.view(slot.shape) for (key, slot), value in pairs}, assign=True
    )
    expected = theirs.eval()(images)
    assert expected.std(0).min() > 0.005  # the outputs depend on the images
    torch.testing.assert_close(ours.eval()(images), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        ("resnet", {}, "unknown network 'resnet'; use one of .*mlp"),
        ({"features": 3}, {}, "unknown network ''"),
        ("mlp", {"feature": 3}, "no option 'feature'; did you mean 'features'"),
        ({"_name": "mlp", "outputs": 3}, {}, "no option 'outputs'"),
        ("mlp", {"features": 0}, "features must be a whole number, above 0, got 0"),
        ("small_cnn", {}, "at least 16x16 pixels, got inputs of 1x8x8"),
    ],
)
def test_a_wrong_request_is_explained(network, options, message):
    with pytest.raises(InputError, match=message):
        build(network, in_shape=(1, 8, 8), outputs=10, **options)


def test_a_user_registers_a_function_or_a_class(monkeypatch):
    monkeypatch.setattr(registry, "NETWORKS", dict(registry.NETWORKS))

    @register
    def linear(in_shape, outputs, bias: bool = True):
        return nn.Linear(in_shape[0], outputs, bias)

    @register("wide")
    class Wide(nn.Linear):
        def __init__(self, in_shape, outputs, factor: int):
            super().__init__(in_shape[0], outputs * factor)

    assert build("linear", in_shape=[4], outputs=2, bias="false").bias is None
    assert build("wide", in_shape=[4], outputs=2, factor=3.0).out_features == 6
    with pytest.raises(InputError, match="factor"):
        build("wide", in_shape=[4], outputs=2)
    with pytest.raises(InputError, match="already registered"):
        register("mlp")(linear)
    with pytest.raises(InputError, match="must take in_shape and outputs"):
        register(nn.ReLU)
