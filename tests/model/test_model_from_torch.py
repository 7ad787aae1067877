import copy

import numpy as np
import pytest

from vaeber import VAE

torch = pytest.importorskip("torch")
nn, functional, Normal = torch.nn, torch.nn.functional, torch.distributions.Normal


def halved(mu, logvar):
    return mu + torch.randn_like(mu) * torch.exp(0.5 * logvar)


class Net(nn.Module):
    def __init__(self, *between, draw=halved, before=lambda x: x, after=torch.sigmoid):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(6, 4), *between, nn.Linear(4, 4))
        self.decoder = nn.Sequential(nn.Linear(2, 4), *copy.deepcopy(between), nn.Linear(4, 6))
        self.draw, self.before, self.after = draw, before, after

    def encode(self, x):
        return self.encoder(self.before(x)).chunk(2, dim=-1)

    def forward(self, x):
        mu, head = self.encode(x.view(-1, 6))
        z = self.draw(mu, head)
        return self.after(self.decoder(z)), mu, head, z


def assert_same(model, net, to_logvar=lambda head: head, tolerance=1e-5):
    dtype = next(net.parameters()).dtype
    x, z = 3 * torch.randn(20, 6, dtype=dtype), 3 * torch.randn(20, 2, dtype=dtype)
    with torch.no_grad():
        mu, head = net.eval().encode(x)
        expected = [mu, to_logvar(head), net.after(net.decoder(z)).flatten(1)]
    for ours, theirs in zip([*model.encode(x), model.decode(z)], expected, strict=True):
        np.testing.assert_allclose(ours, theirs.double(), rtol=tolerance, atol=tolerance)


def imported(net, *args, **options):
    return VAE.from_torch(net, *args, **{"likelihood": "bernoulli"} | options)


@pytest.mark.parametrize(
    "between",
    [
        [],
        [nn.Tanh()],
        [nn.ReLU(inplace=True), nn.Dropout(0.5)],
        [nn.LeakyReLU(0.2), nn.Identity()],
        [nn.ELU(0.5, inplace=True)],
        [nn.Softplus()],
        [nn.Sigmoid()],
        [nn.GELU()],
        [nn.GELU("tanh")],
        [nn.SiLU(), nn.Linear(4, 4, bias=False)],
        [nn.BatchNorm1d(4, eps=0.1), nn.ReLU()],
        [nn.ReLU(), nn.BatchNorm1d(4, affine=False), nn.Dropout(0.1)],
        [nn.Tanh(), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))],
    ],
)
def test_layers(between):
    net = Net(*between).double()
    net(3 * torch.randn(9, 6).double())  # moves the running statistics
    assert_same(imported(net), net, tolerance=1e-8)


@pytest.mark.parametrize(
    ("draw", "to_logvar"),
    [
        (lambda m, s: torch.randn_like(s).mul(s.mul(0.5).exp_()).add_(m), lambda s: s),
        (lambda m, s: m + s.exp().sqrt() * torch.randn(m.shape).to(m.device), lambda s: s),
        (lambda m, s: m + s.exp() ** 0.5 * s.data.new(s.size()).normal_(), lambda s: s),
        (lambda m, s: Normal(m, (s / 2).exp()).rsample(), lambda s: s),
        (lambda m, s: Normal(m, s.exp()).sample(), lambda s: 2 * s),
        (lambda m, s: torch.normal(m, (1 - s).exp()), lambda s: 2 - 2 * s),
        (
            lambda m, s: torch.normal(m, functional.softplus(s)),
            lambda s: 2 * functional.softplus(s).log(),
        ),
        (lambda m, s: halved(m, s.clamp(-0.2, 0.1)), lambda s: s.clamp(-0.2, 0.1)),
        (
            lambda m, s: halved(m, -2 * functional.hardtanh(s, 0, 0.1)),
            lambda s: -2 * s.clamp(0, 0.1),
        ),
        (lambda m, s: halved(m, s[:, :1]), lambda s: s[:, :1].expand(-1, 2)),
        (lambda m, s: m + 0.1 * torch.randn_like(m), lambda s: 0 * s + np.log(0.01)),
    ],
)
def test_the_meaning_of_the_scale_head_is_read_from_the_draw(draw, to_logvar):
    net = Net(nn.Tanh(), draw=draw)
    assert_same(imported(net), net, to_logvar)


def test_scaling_and_image_shapes_inside_the_module():
    centre = torch.arange(6.0)
    net = Net(
        nn.ReLU(),
        before=lambda x: (x - centre) / 3,
        after=lambda y: (2 * y + centre).view(-1, 2, 3),
    )
    model = imported(net, np.ones((1, 2, 3)), likelihood="gaussian", scale=0.5)
    assert_same(model, net)
    assert model.likelihood.scale == 0.5


def test_logits_probabilities_and_distributions_are_one_model():
    bernoulli = torch.distributions.Bernoulli
    expected = imported(Net()).flatten()
    for after in (lambda y: y, lambda y: bernoulli(logits=y), lambda y: bernoulli(y.sigmoid())):
        np.testing.assert_array_equal(imported(Net(after=after)).flatten(), expected)


@pytest.mark.parametrize("learned", ["vector", "head"])
def test_a_decoder_that_returns_a_normal(learned):
    net = Net(nn.Tanh())
    net.spread = nn.Linear(4, 6) if learned == "head" else nn.Parameter(torch.randn(6))

    def decode(z):
        hidden = net.decoder[:-1](z)
        log_sigma = net.spread(hidden) if learned == "head" else net.spread
        return Normal(net.decoder[-1](hidden).sigmoid(), log_sigma.exp())

    def forward(x):
        return torch.distributions.Independent(decode(halved(*net.encode(x))), 1)

    model = imported(net, likelihood="gaussian", forward=forward)
    x, z = torch.randn(3, 6), torch.randn(3, 2)
    recon = model.elbo(x, 1, mu=z, logvar=np.full((3, 2), -60)).recon_per_point
    np.testing.assert_allclose(recon, decode(z).log_prob(x).sum(1).detach(), rtol=1e-5)


def test_a_decoder_alone():
    net = Net(nn.ReLU())
    model = imported(net.decoder, latent_dim=2)
    assert model.encoder is None
    np.testing.assert_array_equal(model.decode(np.eye(2)), imported(net).decode(np.eye(2)))


def test_the_width_of_x_is_found_when_the_decoder_comes_first():
    net = Net(nn.Tanh())
    assert_same(imported(nn.ModuleList([net.decoder, net.encoder]), forward=net), net)


def test_wrappers_and_half_precision():
    net = Net(nn.Tanh())
    assert_same(imported(nn.DataParallel(net)), net)
    assert_same(imported(net.bfloat16()), net.float(), tolerance=1e-5)


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_and_the_generator_are_left_as_found(fails):
    net = Net(nn.BatchNorm1d(4), nn.Dropout(), nn.Mish() if fails else nn.ReLU())
    net.decoder[2].eval()
    state, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    modes = [part.training for part in net.modules()]
    if fails:
        with pytest.raises(ValueError, match="mish"):
            imported(net)
    else:
        imported(net)
    assert [part.training for part in net.modules()] == modes
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)


def edit_through_a_view(x):
    x = x.clone()
    x[:, :2].mul_(2)
    return x


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (Net(nn.LayerNorm(4)), r"layer_norm \(encoder.1\)"),
        (Net(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 1, 1), nn.Flatten()), r"conv1d \(encoder.2\)"),
        (Net(nn.Mish()), "mish"),
        (Net(nn.Softplus(beta=2)), "softplus with a beta"),
        (Net(nn.BatchNorm1d(4, track_running_stats=False)), "batch's statistics"),
        (Net(after=lambda y: y.softmax(-1)), "softmax"),
        (Net(after=lambda y: y + y.tanh()), "skip connection"),
        (Net(after=lambda y: (y, y.sigmoid())), "2 outputs of the decoder"),
        (Net(after=lambda y: y.sigmoid().clamp(0.1, 0.9)), "clipped"),
        (Net(before=functional.dropout), "stays on in eval mode"),
        (Net(before=lambda x: x.flip(0)), "flip"),
        (Net(before=lambda x: x[torch.arange(len(x)).flip(0)]), "across rows"),
        (Net(before=lambda x: x.view(-1, 7)), "failed in view on rows of shape"),
        (Net(draw=lambda m, s: m), "nothing decoded from z"),
        (Net(draw=lambda m, s: m + s.exp() * torch.rand_like(m)), "rand_like"),
        (Net(draw=lambda m, s: m + s.exp() * torch.randn(len(m), 1)), "latents share"),
        (Net(draw=lambda m, s: torch.normal(m, s.exp() + 0.1)), "sigma must be"),
        (Net(before=lambda x: x / x.max().item()), "differs from the module's"),
        (Net(before=lambda x: x / 2 if x.max() > 0.6 else x), "differs from the module's"),
        (Net(before=edit_through_a_view), "differs from the module's"),
        (Net(after=lambda y: y * y.std().item()), "output differs from the module's"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name(net, message):
    with pytest.raises(ValueError, match=message):
        imported(net)


def test_a_parameter_that_only_the_loss_uses_is_refused():
    net = Net()
    net.prior_mean = nn.Parameter(torch.ones(2))

    def forward(x):
        output, mu, *_ = net(x)
        return {"output": output, "loss": (mu - net.prior_mean).square().sum()}

    with pytest.raises(ValueError, match="not use 'prior_mean'"):
        imported(net, forward=forward)
    assert_same(imported(net, forward=forward, ignore=["prior_mean"]), net)
