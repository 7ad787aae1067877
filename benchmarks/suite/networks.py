"""Three public convolutional VAEs as PyTorch modules, written from their descriptions."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn


class Network(nn.Module):
    """`encoder` gives mu and logvar side by side, or with `alternating` by turns."""

    def __init__(self, encoder: list[Any], decoder: list[Any], alternating: bool = False) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(*encoder), nn.Sequential(*decoder)
        self.alternating = alternating

    def encode(self, x: Any) -> Any:
        both = self.encoder(x)
        return (both[:, ::2], both[:, 1::2]) if self.alternating else both.chunk(2, 1)

    def forward(self, x: Any) -> Any:
        mu, logvar = self.encode(x)
        return self.decoder(mu + (logvar / 2).exp() * torch.randn_like(mu))


def _between(layers: list[Any]) -> list[Any]:
    return [part for layer in layers for part in (layer, nn.ReLU())][:-1]


def disentangling(state: dict[str, Any] | None = None) -> Network:
    """That of the disentangling-vae repository, for 32 x 32 images, with any state dict of it."""
    down = [nn.Conv2d(channels, 32, 4, 2, 1) for channels in (1, 32, 32)]
    heads = [nn.Linear(*shape) for shape in pairwise((512, 256, 256, 20))]
    dense = [nn.Linear(*shape) for shape in pairwise((10, 256, 256, 512))]
    up = [nn.ConvTranspose2d(32, channels, 4, 2, 1) for channels in (32, 32, 1)]
    names = [f"encoder.{n}" for n in ("conv1", "conv2", "conv3", "lin1", "lin2", "mu_logvar_gen")]
    names += [f"decoder.{kind}{number}" for kind in ("lin", "convT") for number in (1, 2, 3)]
    for name, layer in zip(names, down + heads + dense + up, strict=True) if state else ():
        layer.load_state_dict(
            {key: torch.tensor(state[f"{name}.{key}"]) for key in ("weight", "bias")}
        )
    encoder = [*_between(down), nn.ReLU(), nn.Flatten(), *_between(heads)]
    decoder = [*_between(dense), nn.ReLU(), nn.Unflatten(1, (32, 4, 4)), *_between(up)]
    return Network(encoder, decoder, alternating=True)


def celeba() -> Network:
    """That of the PyTorch-VAE repository, for 3 x 64 x 64 images."""

    def stack(kind: Any, widths: tuple[int, ...], *options: int) -> list[Any]:
        layers = [
            (kind(a, b, 3, 2, 1, *options), nn.BatchNorm2d(b), nn.LeakyReLU())
            for a, b in pairwise(widths)
        ]
        return [part for layer in layers for part in layer]

    encoder = [*stack(nn.Conv2d, (3, 32, 64, 128, 256, 512)), nn.Flatten(), nn.Linear(2048, 256)]
    up = stack(nn.ConvTranspose2d, (512, 256, 128, 64, 32, 32), 1)
    last = [nn.Conv2d(32, 3, 3, 1, 1), nn.Tanh()]
    return Network(encoder, [nn.Linear(128, 2048), nn.Unflatten(1, (512, 2, 2)), *up, *last])


def keras_example() -> Network:
    """That of Keras's example, for 28 x 28 images. Its "same" pads and crops one side."""
    pad, crop = nn.ZeroPad2d((0, 1, 0, 1)), nn.ZeroPad2d((0, -1, 0, -1))
    encoder = [pad, nn.Conv2d(1, 32, 3, 2), nn.ReLU(), pad, nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
    encoder += [nn.Flatten(), nn.Linear(3136, 16), nn.ReLU(), nn.Linear(16, 4)]
    decoder = [nn.Linear(2, 3136), nn.ReLU(), nn.Unflatten(1, (64, 7, 7))]
    for channels in 64, 32:
        decoder += [nn.ConvTranspose2d(64, channels, 3, 2), crop, nn.ReLU()]
    return Network(encoder, [*decoder, nn.ConvTranspose2d(32, 1, 3, 1, 1)])


def trained(network: Network, digits: Any, steps: int) -> Network:
    """After half a minute of Adam on 28 x 28 pixels, so that it fits its rows."""
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    images = torch.tensor(digits).reshape(-1, 1, 28, 28) / 255
    for rows in torch.randint(len(images), (steps, 32)):
        x = images[rows]
        mu, logvar = network.encode(x)
        logits = network.decoder(mu + (logvar / 2).exp() * torch.randn_like(mu))
        misfit = nn.functional.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        optimizer.zero_grad()
        (misfit + (mu**2 + logvar.exp() - logvar).sum() / 2).backward()
        optimizer.step()
    return network
