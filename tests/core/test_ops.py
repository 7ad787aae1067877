"""Each op against PyTorch, at odd sizes and around each tile, on each instruction set."""

import math
from functools import cache

import numpy as np
import pytest

from vaeber import VAE, backends

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class Decoder(nn.Module):
    """Its z is an image, and its steps are layers or functions."""

    def __init__(self, shape, *steps):
        super().__init__()
        self.shape, self.steps, self.first = shape, steps, nn.Linear(1, 1)
        self.layers = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))

    def forward(self, z):
        u = (z + 0 * self.first(z[:, :1])).view(-1, *self.shape)
        for step in self.steps:
            u = step(u)
        return u


def residual(layer):
    block = nn.Sequential(layer)
    block.forward = lambda u: u + layer(u.relu())
    return block


# Channels lie below, at and above a vector and a panel, and one to three take another route.
DIFFERENTIABLE = {
    "conv": ((3, 7, 6), lambda: [nn.Conv2d(3, 17, 3, 1, 1), nn.ReLU()]),
    "strided": ((8, 9, 8), lambda: [nn.Conv2d(8, 16, 4, 2, 1)]),
    "uneven": ((5, 8, 9), lambda: [nn.Conv2d(5, 9, (2, 3), (3, 2), (0, 2), (2, 1), bias=False)]),
    "wide": ((33, 3, 2), lambda: [nn.Conv2d(33, 67, 2, padding=3), nn.Tanh()]),
    "many chunks": ((2, 21, 19), lambda: [nn.Conv2d(2, 15, 1), nn.SiLU()]),
    "same": ((4, 5, 6), lambda: [nn.Conv2d(4, 8, 4, padding="same")]),
    "reflected": ((4, 5, 6), lambda: [nn.Conv2d(4, 7, 3, padding=2, padding_mode="reflect")]),
    "circular": ((2, 5, 4), lambda: [nn.Conv2d(2, 7, 3, padding=1, padding_mode="circular")]),
    "groups": ((6, 4, 5), lambda: [nn.Conv2d(6, 9, 3, groups=3)]),
    "depthwise": ((35, 6, 5), lambda: [residual(nn.Conv2d(35, 35, 3, 1, 1, groups=35)), nn.ELU()]),
    "depthwise, wide": ((67, 2, 7), lambda: [nn.Conv2d(67, 67, (1, 3), 2, 0, 2, groups=67)]),
    "depthwise, transposed": ((3, 4, 3), lambda: [nn.ConvTranspose2d(3, 3, 4, 2, 1, groups=3)]),
    "to one": ((32, 6, 5), lambda: [nn.Conv2d(32, 1, 3, 1, 1), nn.Sigmoid()]),
    "to three": ((31, 5, 7), lambda: [nn.Conv2d(31, 3, 3, 1, 1)]),
    "transposed": ((9, 3, 4), lambda: [nn.ConvTranspose2d(9, 16, 3, 2, 1, 1), nn.LeakyReLU()]),
    "transposed 4": ((16, 4, 3), lambda: [nn.ConvTranspose2d(16, 33, 4, 2, 1)]),
    "with gaps": ((3, 3, 2), lambda: [nn.ConvTranspose2d(3, 7, 2, (3, 4), 0, (2, 1))]),
    "dilated": ((4, 3, 3), lambda: [nn.ConvTranspose2d(4, 10, 3, 2, 2, 1, 2, dilation=2)]),
    "transposed to two": ((32, 4, 5), lambda: [nn.ConvTranspose2d(32, 2, 4, 2, 1)]),
    "1-D": ((5, 23), lambda: [nn.Conv1d(5, 12, 5, 2, 3, 2), nn.ELU()]),
    "1-D transposed": ((24, 7), lambda: [nn.ConvTranspose1d(24, 1, 5, 3, 1, 2)]),
    "cropped": ((3, 4, 4), lambda: [nn.ConvTranspose2d(3, 8, 3, 2), lambda u: u[..., 1:, :-2]]),
    "cropped conv": ((3, 9, 9), lambda: [nn.Conv2d(3, 8, 3, 2), lambda u: u[..., 1:, 2:]]),
    "padded": ((3, 4, 5), lambda: [nn.ZeroPad2d((1, 2, 0, 3)), nn.Conv2d(3, 8, 3, 2)]),
    "pad and crop": ((2, 4, 5), lambda: [nn.ConstantPad2d((2, -1, -1, 3), 0.5)]),
    "permute": ((3, 4, 5), lambda: [lambda u: u.permute(0, 3, 1, 2).flip(2)[:, ::2]]),
    "concatenate": ((3, 11), lambda: [lambda u: torch.cat([u.tanh(), u[:, 1:], u.exp(), u], 1)]),
    "upsample": ((9, 3, 2), lambda: [nn.Conv2d(9, 9, 1), nn.Upsample(scale_factor=(2, 3))]),
    "upsample unevenly": ((2, 5), lambda: [nn.Upsample(13)]),
    "shuffle": ((8, 3, 2), lambda: [nn.PixelShuffle(2)]),
    "residual": ((9, 4, 3), lambda: [residual(nn.Conv2d(9, 9, 3, 1, 1)) for _ in range(3)]),
    "products": ((4, 9), lambda: [lambda u: u * u.roll(1, 2) / (2 + u[:, :1] ** 2) - u]),
    "batch norm": (
        (5, 3, 3),
        lambda: [nn.BatchNorm2d(5), nn.Conv2d(5, 9, 3, 1, 1), nn.BatchNorm2d(9)],
    ),
    "prelu": ((7, 3, 2), lambda: [nn.PReLU(7), nn.Flatten(), nn.PReLU()]),
    "linear on parts": ((5, 7), lambda: [nn.Linear(7, 19), lambda u: u.mT, nn.Linear(5, 3)]),
    "softmax": ((263,), lambda: [nn.Softmax(1)]),
    "softmax of channels": ((5, 3, 4), lambda: [nn.LogSoftmax(1)]),
    "softmax of pixels": ((70, 3), lambda: [nn.Softmax(1)]),
    "functions": (
        (19,),
        lambda: [lambda u: (u.exp().log1p() + u.abs().sqrt()).log().clamp(-1, 0.5)],
    ),
    "activations": (
        (19,),
        lambda: [nn.SELU(), nn.Mish(), nn.CELU(2), nn.Hardswish(), nn.Softsign()],
    ),
    "more activations": (
        (18,),
        lambda: [nn.Softplus(2), nn.GLU(), nn.LogSigmoid(), nn.LeakyReLU(-1)],
    ),
}
FORWARD_ONLY = {
    "max pool": ((9, 7, 6), lambda: [nn.MaxPool2d(3, 2, 1)]),
    "max pool, dilated": ((17, 8, 7), lambda: [nn.MaxPool2d((2, 3), 2, 0, 2, ceil_mode=True)]),
    "max pool 1-D": ((1, 21), lambda: [nn.MaxPool1d(2)]),
    "average": ((8, 7, 6), lambda: [nn.AvgPool2d(3, 2, 1)]),
    "average inside": ((3, 7, 6), lambda: [nn.AvgPool2d(3, 2, 1, True, False)]),
    "average 1-D": ((5, 13), lambda: [nn.AvgPool1d(3, 1)]),
    "adaptive": ((3, 6, 8), lambda: [nn.AdaptiveAvgPool2d((3, 2)), nn.AdaptiveAvgPool2d(1)]),
    "layer norm": ((3, 37), lambda: [nn.LayerNorm(37), nn.LayerNorm([3, 37], eps=0.1)]),
    "group norm": ((2, 9, 8), lambda: [nn.Conv2d(2, 12, 1), nn.GroupNorm(4, 12), nn.SiLU()]),
    "instance norm": ((2, 5, 3), lambda: [nn.Conv2d(2, 9, 1), nn.InstanceNorm2d(9, affine=True)]),
    "instance norm 1-D": ((3, 17), lambda: [nn.InstanceNorm1d(3)]),
    "sums": (
        (3, 5, 7),
        lambda: [lambda u: u.sum((1, 3)) + u.mean(3)[:, 0] + u.logsumexp(1)[..., 0]],
    ),
    "norms": (
        (41,),
        lambda: [functional.normalize, lambda u: u / u.norm(1, 1, True) / u.std(1, keepdim=True)],
    ),
}
CASES = DIFFERENTIABLE | FORWARD_ONLY


@cache
def case(name):
    shape, steps = CASES[name]
    torch.manual_seed(0)
    module = Decoder(shape, *steps()).double().eval()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.ndim == 1:
            tensor.data.uniform_(0.3, 1.5)
    z = torch.randn(14, math.prod(shape), dtype=torch.float64)
    model = VAE.from_torch(module, latent_dim=z.shape[1], likelihood="gaussian", scale=1)
    return model, module, z


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_values_and_their_bits_in_any_batch(native, name):
    model, module, z = case(name)
    expected = module(z).detach().flatten(1).numpy()
    for dtype, tolerance in (np.float64, 1e-12), (np.float32, 2e-5):
        engine, rows = native.engine(model.astype(dtype)), z.numpy().astype(dtype)
        (whole,) = engine.decode(rows, 1)
        np.testing.assert_allclose(whole, expected, rtol=tolerance, atol=tolerance)
        for count in range(1, 8):
            part = engine.decode(rows[count : 2 * count], 2)[0]
            np.testing.assert_array_equal(part, whole[count : 2 * count])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_in_z(native, name):
    model, module, z = case(name)
    z = z[:7].clone().requires_grad_()
    x = torch.randn(7, model.n_features, dtype=torch.float64)
    (expected,) = torch.autograd.grad((module(z).flatten(1) - x).square().sum() / -2, z)
    for backend in native, backends.select("python"):
        learner = backend.learner(model, "latents")
        _, gradient = learner.latent_gradient(x.numpy(), z.detach().numpy()[:, None], 1)
        np.testing.assert_allclose(gradient[:, 0], expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", FORWARD_ONLY)
def test_what_has_no_backward_pass_says_so(backend, name):
    with pytest.raises(ValueError, match=r"'(\w+_pool|normalize|sum)' has no backward pass"):
        backends.select(backend).learner(case(name)[0], "latents")


@pytest.mark.parametrize("name", ["max pool", "softmax", "layer norm", "to three"])
def test_an_overflow_is_never_hidden(native, name):
    model, _, z = case(name)
    rows = z.numpy()[:3].copy()
    rows[1, 0] = np.nan
    (got,) = native.engine(model).decode(rows, 1)
    assert np.isnan(got).any(axis=1).tolist() == [False, True, False]
