"""The recipes of docs/recipes.md, on briefly trained weights, against each source's own loss.

A recipe's first block builds a model, and its second imports it. The extra `libraries` installs
the sources that are on PyPI.
"""

import math
import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import vaeber

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
LOG_2PI = math.log(2 * math.pi)


def needs(library):
    return pytest.mark.skipif(not find_spec(library), reason=f"needs {library}")


class Recipe(dict):
    """The names that its first block has defined."""

    __getattr__ = dict.__getitem__

    def __init__(self, title):
        def blocks(text):
            return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)

        torch.manual_seed(0)
        super().__init__(torch=torch, nn=nn)
        first, self.second, *_ = blocks(PAGE.split(f"\n## {title}\n")[1])
        exec(blocks(PAGE)[0] + first, self)

    def imported(self):
        exec(self.second, self)
        return self.model


def train(module, loss, steps=15):
    optimizer = torch.optim.Adam(module.train().parameters(), 1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    module.eval()


def kl(mu, logvar):
    return (mu**2 + logvar.exp() - 1 - logvar).flatten(1).sum(1).mean() / 2


@torch.no_grad()
def assert_estimates(bound, draw, runs=200):
    """`draw()` is a one-draw estimate of the mean. It must also be steady enough to tell."""
    values = np.array([float(draw()) for _ in range(runs)])
    error = values.std() / runs**0.5
    allowed = 4 * error + bound.mc_error + 2e-6 * abs(bound.elbo)
    print(f"{bound.elbo:.3f} ± {bound.mc_error:.3f} | {values.mean():.3f} ± {error:.3f}")
    assert abs(bound.elbo - values.mean()) <= allowed <= 0.01 * abs(bound.elbo)


def test_disentangling_vae():
    r = Recipe("disentangling-vae")

    def loss():
        chances, posterior, _ = r.module.train()(r.images)
        return functional.binary_cross_entropy(chances, r.images, reduction="sum") / 8 + kl(
            *posterior
        )

    train(r.module, loss)
    assert_estimates(r.imported().elbo(r.images, check=True), lambda: -loss(), 30)


def test_pytorch_vae():
    r = Recipe("PyTorch-VAE")

    def loss():
        means, x, *posterior = r.module(r.images)
        return functional.mse_loss(means, x) + r.kld_weight * kl(*posterior)

    train(r.module, loss)
    bound, constant = (
        r.imported().elbo(r.images, 256),
        768 * math.log(768 * r.kld_weight * math.pi) / 2,
    )
    assert_estimates(bound, lambda: -loss() / r.kld_weight - constant)


def test_pytorch_vaes_conditional_form():
    module, images = (r := Recipe("PyTorch-VAE")).module, r.images
    module.plane, module.data = nn.Linear(5, 256), nn.Conv2d(3, 3, 1)
    module.encoder[0][0], module.decoder[0] = nn.Conv2d(4, 16, 3, 2, 1), nn.Linear(17, 512)
    labels = torch.eye(5)[torch.arange(8) % 5]

    def forward(x, c):
        joined = torch.cat([module.data(x), module.plane(c.float()).view(-1, 1, 16, 16)], 1)
        mu, logvar = module.encoder(joined).chunk(2, 1)
        z = mu + (logvar / 2).exp() * torch.randn_like(mu)
        return module.decoder(torch.cat([z, c], 1)), mu, logvar

    def loss():
        means, *posterior = forward(images, labels)
        return (means - images).square().sum() / 16 + kl(*posterior)

    train(module, loss)
    options = {"likelihood": "gaussian", "scale": 1, "covariates": labels, "forward": forward}
    bound = vaeber.VAE.from_torch(module, images, **options).elbo(images, covariates=labels)
    assert_estimates(bound, lambda: -loss() - 384 * LOG_2PI, 30)


def test_mult_vae():
    r = Recipe("Mult-VAE")

    def loss():
        r.module.training = True  # it draws z, and its dropout stays off
        logits, *posterior = r.module(r.clicks)
        return kl(*posterior) - (logits.log_softmax(1) * r.clicks).sum(1).mean()

    train(r.module, loss)
    orders = torch.lgamma(r.clicks.sum(1) + 1).mean()
    assert_estimates(r.imported().elbo(r.clicks, check=True), lambda: orders - loss())


def test_a_conditional_vae():
    x = torch.tensor((r := Recipe("A conditional VAE")).pixels)

    def loss():
        chances, mu, logvar, _ = r.module(x, r.labels)
        return functional.binary_cross_entropy(chances, x, reduction="sum") / 8 + kl(mu, logvar)

    train(r.module, loss, 60)
    model = r.imported()
    assert_estimates(model.elbo(x, covariates=r.labels), lambda: -loss())
    assert (
        model.elbo(x, covariates=r.labels.roll(1)).elbo
        < model.elbo(x, covariates=r.labels).elbo - 1
    )
    with pytest.raises(ValueError, match=r"covariates holds 10.* row 7, column 0.*\[0, 9\]"):
        model.elbo(x, covariates=r.labels + 3)


def test_donut():
    r = Recipe("Donut")

    def normal(u, first, second, mean, sigma):
        u = np.maximum(
            np.maximum(u @ r.weights[first]["kernel"], 0) @ r.weights[second]["kernel"], 0
        )
        spread = np.logaddexp(0, u @ r.weights[sigma]["kernel"]) + 1e-4
        return stats.norm(u @ r.weights[mean]["kernel"], spread)

    r.weights["x_std"]["kernel"][:, 0] = -100  # so that the floor is all that is left
    r.windows[:, 0] = r.weights["x_mean"]["kernel"][:, 0] = 0
    q = normal(r.windows, "e1", "e2", "z_mean", "z_std")

    def draw():
        z = q.rvs(random_state=r.random)
        recon = normal(z, "d1", "d2", "x_mean", "x_std").logpdf(r.windows).sum()
        return (recon + stats.norm.logpdf(z).sum() - q.logpdf(z).sum()) / 8

    assert_estimates(r.imported().elbo(r.windows, 1000), draw)


@needs("pythae")
@pytest.mark.parametrize(
    ("kind", "networks"), [("VAMP", "ResNet"), ("VAE", "Conv"), ("IWAE", "ResNet")]
)
def test_pythae(kind, networks):
    r = Recipe("pythae")
    config = getattr(r.models, f"{kind}Config")(input_dim=(1, 28, 28), latent_dim=8)
    parts = (
        getattr(r.mnist, name)(config)
        for name in (f"Encoder_{networks}_VAE_MNIST", f"Decoder_{networks}_AE_MNIST")
    )
    r["vae"], data = getattr(r.models, kind)(config, *parts), {"data": torch.tensor(r.images)}
    train(r.vae, lambda: r.vae(data, epoch=1000).loss)
    model = r.imported()
    bound = model.elbo(r.images)

    def draw():
        output = r.vae(data, epoch=1000)
        return -output.recon_loss - output.reg_loss - 392 * LOG_2PI

    assert_estimates(bound, draw, 40)
    with torch.no_grad():
        theirs = r.vae.get_nll(data["data"][:2], n_samples=200, batch_size=200)
    assert model.log_likelihood(
        r.images[:2], 200, proposal="encoder"
    ).log_likelihood == pytest.approx(theirs, abs=0.5)


@needs("keras")
def test_keras():
    x = torch.tensor((r := Recipe("Keras")).images)

    def loss():
        recon = r.keras.losses.binary_crossentropy(x, r.forward(x)).sum((1, 2)).mean()
        return recon + kl(*r.encoder(x).chunk(2, 1))

    train(nn.ModuleList([r.encoder, r.decoder]), loss)
    model = r.imported()
    assert "select" not in {node.op for node in model.nodes}  # pads and crops cost nothing
    assert_estimates(model.elbo(r.images, 256), lambda: -loss())


@needs("scvi")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "unused"),
    [
        ({}, []),
        (
            {"gene_likelihood": "nb", "dispersion": "gene-batch", "n_layers": 2},
            ["decoder.px_dropout_decoder"],
        ),
        ({"gene_likelihood": "poisson"}, ["decoder.px_dropout_decoder", "px_r"]),
        ({"use_layer_norm": "both", "use_batch_norm": "none", "encode_covariates": True}, []),
    ],
)
def test_scvi(options, unused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    r = Recipe("scvi-tools")
    r["trained"] = r.scvi.model.SCVI(r.cells, **options)
    r.trained.train(10, enable_progress_bar=False)
    r.second = r.second.replace("unused = [", f"unused = {unused} + [")
    model = r.imported()
    assert_estimates(model.elbo(r.cells.X, covariates=r.batch, check=True), r.trained.get_elbo, 40)
    run = partial(model.log_likelihood, r.cells.X[:8], covariates=r.batch[:8])
    theirs = r.trained.get_marginal_ll(
        indices=np.arange(8), n_mc_samples=5000, n_mc_samples_per_pass=500
    )
    assert run(proposal="encoder").log_likelihood == pytest.approx(theirs, abs=1.5)
    assert run().log_likelihood > theirs - 0.2


@needs("ctgan")
def test_tvae():
    r = Recipe("CTGAN's TVAE")
    model, x = r.imported(), torch.tensor(r.rows, dtype=torch.float32)
    layout = r.synthesizer.transformer.output_info_list

    def draw():
        mu, sigma, logvar = r.module[0](x)
        output, sigmas = r.module[1](mu + sigma * torch.randn_like(mu))
        return -sum(r.tvae._loss_function(output, x, sigmas, mu, logvar, layout, 1)) - LOG_2PI / 2

    assert_estimates(model.elbo(r.rows), draw, 2000)


@needs("diffusers")
def test_diffusers():
    x = torch.tensor((r := Recipe("diffusers")).images)

    def loss():
        q = r.vae.encode(x).latent_dist
        return (r.vae.decode(q.sample()).sample - x).square().sum() / 2 + q.kl().mean()

    train(r.vae, loss)
    assert_estimates(
        r.imported().elbo(r.images, 512), lambda: -loss() - 96 * math.log(math.pi / 2), 400
    )
    forward = partial(r.vae, sample_posterior=True)
    with pytest.raises(ValueError, match=r"(?s)attention.*from_functions"):
        vaeber.VAE.from_torch(r.vae, x, likelihood="gaussian", scale=1, forward=forward)
