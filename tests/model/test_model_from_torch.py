import copy

import numpy as np
import pytest

from vaeber import VAE, Scaler

torch = pytest.importorskip("torch")
nn, functional, Normal = torch.nn, torch.nn.functional, torch.distributions.Normal
Bernoulli = torch.distributions.Bernoulli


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
        (lambda m, s: torch.addcmul(m, torch.randn_like(m), s.exp()), lambda s: 2 * s),
        (lambda m, s: m.clone().addcmul_(s.exp(), torch.randn_like(m)), lambda s: 2 * s),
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
        after=lambda y: (3 * y + centre).view(-1, 2, 3),
    )
    model = imported(net, np.ones((1, 2, 3)), likelihood="gaussian", scale=0.5)
    assert_same(model, net)
    assert model.likelihood.scale == 0.5


@pytest.mark.parametrize("draw", [halved, lambda m, s: m + 0.1 * torch.randn_like(m)])
@pytest.mark.parametrize(
    ("before", "scaler", "seen", "options"),
    [
        (lambda x: x / 255, Scaler(0, 255), lambda u: u, {}),
        (lambda x: x / 255 * 2 - 1, Scaler(0, 255), lambda u: 2 * u - 1, {}),
        (lambda x: 2 * x - 1, Scaler(), lambda u: 2 * u - 1, {}),
        (
            lambda x: (x - 100) / torch.arange(1.0, 7),
            Scaler(100, np.arange(1, 7)),
            lambda u: u,
            {"likelihood": "gaussian", "scale": 1},
        ),
    ],
)
def test_a_module_that_scales_its_input_needs_a_scaler(before, scaler, seen, options, draw):
    net = Net(nn.Tanh(), before=before, draw=draw).double()
    with pytest.raises(ValueError, match=r"scales its own input.*scaler=Scaler\(\)"):
        imported(net, **options)
    model, u = imported(net, scaler=scaler, **options), np.eye(6)
    x = scaler.invert(u)
    with torch.no_grad():
        mu, logvar = net.encoder(torch.tensor(seen(u))).chunk(2, dim=-1)
    np.testing.assert_allclose(model.encode(x)[0], mu, atol=1e-12)
    logvar = logvar if draw is halved else np.full((6, 2), np.log(0.01))
    plain = imported(Net(nn.Tanh()).double(), **options)
    expected = plain.elbo(u, 1024, mu=mu, logvar=logvar).elbo
    jacobian = np.log(np.broadcast_to(scaler.scale, 6)).sum() if options else 0
    assert model.elbo(x, 1024).elbo == pytest.approx(expected - jacobian, abs=0.01)


@pytest.mark.parametrize("before", [lambda x: x, nn.BatchNorm1d(6, eps=3.0), lambda x: 2 * x - 1])
def test_a_scaler_outside_the_module_is_applied_once(before):
    net, options = Net(nn.Tanh(), before=before).eval(), {"scaler": Scaler(0, 255)}
    if before(torch.zeros(1, 6)).any():
        with pytest.raises(ValueError, match="raw or scaled rows"):
            imported(net, **options)
        options["forward"] = lambda x: net(x / 255)
    mu, _ = imported(net, **options).encode(255 * np.eye(6))
    np.testing.assert_allclose(mu, net.encode(torch.eye(6))[0].detach(), atol=1e-6)


def test_an_output_in_raw_units_takes_no_scaler():
    net = Net(before=lambda x: (x - 100) / 10, after=lambda y: y * 10 + 100)
    with pytest.raises(ValueError, match="leave out `scaler`"):
        imported(net, likelihood="gaussian", scale=1, scaler=Scaler(100, 10))


class DrawsInTraining(Net):
    def __init__(self, gain=1.0):
        super().__init__(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
        self.register_buffer("steps", torch.zeros(()))
        self.gain = gain

    def forward(self, x):
        mu, logvar = self.encode(functional.dropout(x, 0.5, self.training))
        self.steps += self.training
        z = halved(mu, logvar) if self.training else self.gain * mu
        return self.after(self.decoder(z)), mu, logvar


def test_a_module_that_draws_only_in_training_mode():
    net = DrawsInTraining()
    state = copy.deepcopy(net.state_dict())
    model = imported(net)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert all(part.training for part in net.modules())
    assert_same(model, net)
    with pytest.raises(ValueError, match="differs from the module's"):
        imported(DrawsInTraining(gain=3.0))


def test_a_returned_bernoulli_is_no_gaussian():
    with pytest.raises(ValueError, match="returns a Bernoulli"):
        imported(Net(after=lambda y: Bernoulli(logits=y)), likelihood="gaussian", scale=1)


def test_logits_probabilities_and_distributions_are_one_model():
    expected = imported(Net()).flatten()
    for after in (lambda y: y, lambda y: Bernoulli(logits=y), lambda y: Bernoulli(y.sigmoid())):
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


def shrunk(noise):
    noise.data.mul_(0.1)
    return noise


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
        (Net(draw=lambda m, s: m), "nothing decoded from z.*randn_like"),
        (Net(draw=lambda m, s: m + s.exp() * shrunk(torch.randn_like(m))), "was changed"),
        (Net(draw=lambda m, s: m + shrunk(s.exp() * torch.randn_like(m))), "was changed"),
        (Net(draw=lambda m, s: m.addcmul(s.exp(), torch.randn_like(m), value=2)), "addcmul"),
        (Net(after=lambda y: Bernoulli(logits=y.sigmoid())), "logits=.* ends in sigmoid"),
        (Net(after=lambda y: Bernoulli(y / 100 + 0.5)), "probs=.* ends in add"),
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
