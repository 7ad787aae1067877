import copy
from types import SimpleNamespace

import numpy as np
import pytest

from vaeber import VAE, Categorical, Gaussian, NegativeBinomial, Scaler

torch = pytest.importorskip("torch")
nn, functional, Normal = torch.nn, torch.nn.functional, torch.distributions.Normal
Bernoulli = torch.distributions.Bernoulli


Variable, distributions = torch.autograd.Variable, torch.distributions


def shrunk(noise):
    noise.data.mul_(0.1)
    return noise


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
        (lambda m, s: m + torch.randn_like(m), lambda s: 0 * s),
        (lambda m, s: m + s.exp() * Variable(s.data.new(s.size()).normal_()), lambda s: 2 * s),
        (lambda m, s: m + s * torch.randn_like(m), lambda s: s.square().log()),
        (lambda m, s: m + s.exp() * shrunk(torch.randn_like(m)), lambda s: 2 * s + np.log(0.01)),
        (
            lambda m, s: m.addcmul(s.exp(), torch.randn_like(m), value=2),
            lambda s: 2 * s + np.log(4),
        ),
        (lambda m, s: torch.normal(m, (s.exp() + 0.1).sqrt()), lambda s: (s.exp() + 0.1).log()),
        (
            lambda m, s: Normal(m, functional.softplus(s) + 0.1).rsample(),
            lambda s: 2 * (functional.softplus(s) + 0.1).log(),
        ),
        (
            lambda m, s: torch.normal(m, s.sigmoid().clamp(0.4, 0.6)),
            lambda s: 2 * s.sigmoid().clamp(0.4, 0.6).log(),
        ),
        (lambda m, s: halved(m.repeat(3, 1, 1), s.repeat(3, 1, 1)), lambda s: s),
        (lambda m, s: halved(m.repeat_interleave(3, 0), s.repeat_interleave(3, 0)), lambda s: s),
        (lambda m, s: Normal(m, s.exp()).rsample((4,)), lambda s: 2 * s),
        (lambda m, s: (halved(m, s), m[:, None] * s[None])[0], lambda s: s),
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
        (lambda x: x.clamp(0, 255) / 255, Scaler(0, 255), lambda u: u, {}),
        (
            lambda x: torch.cat([x[:, :3] / 255, 1 - x[:, 3:] / 255], 1),
            Scaler(0, 255),
            lambda u: abs(u - [0, 0, 0, 1, 1, 1]),
            {},
        ),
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
        mu, logvar = self.encode(functional.alpha_dropout(x, 0.5, self.training))
        self.steps += 1
        z = halved(mu, logvar) if self.training else self.gain * mu
        return self.after(self.decoder(z)), mu, logvar


def test_a_module_that_draws_only_in_training_mode():
    net = DrawsInTraining()
    state = copy.deepcopy(net.state_dict())
    model = imported(net)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert all(part.training for part in net.modules())
    assert_same(model, net)
    with pytest.raises(ValueError, match="in eval mode differs from the module's"):
        imported(DrawsInTraining(gain=3.0))


def test_a_loss_with_its_own_noise_does_not_hide_a_draw_in_training():
    class Matching(Net):
        steps = 0

        def forward(self, x):
            self.steps += self.training
            mu, logvar = self.encode(x)
            z = halved(mu, logvar) if self.training else mu
            gaps = torch.randn_like(z)[:, None] - z
            return self.after(self.decoder(z)), gaps.square().sum(2).neg().exp().mean()

    net = Matching(nn.Tanh())
    model = imported(net)
    assert net.steps == 0
    assert_same(model, net)


def test_a_module_that_adds_sigma_itself_in_eval_mode():
    net = Net(nn.Tanh())
    net.draw = lambda m, s: m + s.exp() * (torch.randn_like(m) if net.training else 1)
    assert_same(imported(net), net, lambda s: 2 * s)


class Averaged(Net):
    """It trains one set of weights, and evaluates another."""

    def train(self, mode=True):
        if mode != self.training:
            self.decoder[0].weight.data.mul_(0.5 if mode else 2)
        return super().train(mode)


def test_a_module_that_swaps_its_weights_for_evaluation():
    net = Averaged(nn.Tanh())
    state, model = copy.deepcopy(net.state_dict()), imported(net)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert net.training
    assert_same(model, net)


def checked(x):
    """What `torch.export` cannot capture."""
    assert not x.isnan().any()
    assert x.numpy().max() < 99
    return x.data if x.max() > -99 else -x


@pytest.mark.parametrize("before", [checked, lambda x: edit_through_a_view(x)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_code_that_looks_at_its_values_or_edits_them(before, dtype):
    net = Net(nn.Tanh(), before=lambda x: before(x.tanh())).to(dtype)
    model = imported(net)
    assert next(net.parameters()).dtype == dtype
    assert_same(model, net.float())


def test_a_small_hidden_edit_shows_in_half_precision_too():
    def edited(x):
        x = x.clone()
        x.numpy()[:, 0] *= 1.02
        return x

    with pytest.raises(ValueError, match="mu differs"):
        imported(Net(before=edited).bfloat16())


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


def counts(mean, theta, **zeros):
    """As scvi-tools names them, and the same in torch."""
    plain = distributions.NegativeBinomial(theta, logits=(mean / theta).log())
    chance = zeros["zi_logits"].sigmoid() if zeros else 0

    def log_prob(x):
        return (chance * (x == 0) + (1 - chance) * plain.log_prob(x).exp()).log()

    return SimpleNamespace(mu=mean, theta=theta, log_prob=log_prob, **zeros)


SIGMA = nn.Parameter(torch.linspace(0.5, 2, 6, dtype=torch.float64))


@pytest.mark.parametrize(
    ("after", "family"),
    [
        (lambda y: Normal(y.tanh(), SIGMA), "gaussian"),
        (lambda y: Normal(y, functional.softplus(y.flip(1)) + 0.1), "gaussian"),
        (lambda y: distributions.Laplace(y, 0.3), "laplace"),
        (lambda y: distributions.StudentT(3 + y.exp(), y, SIGMA), "student_t"),
        (lambda y: Bernoulli(y.sigmoid().clamp(0.4, 0.6)), "bernoulli"),
        (lambda y: Bernoulli(y.tanh() / 4 + 0.5), "bernoulli"),
        (lambda y: distributions.ContinuousBernoulli(logits=y + 1), "continuous_bernoulli"),
        (lambda y: distributions.Poisson(functional.softplus(y)), "poisson"),
        (lambda y: distributions.Poisson(5 * y.softmax(1)), "poisson"),
        (lambda y: distributions.NegativeBinomial(SIGMA, logits=y), "negative_binomial"),
        (lambda y: counts(y.exp(), SIGMA), "negative_binomial"),
        (lambda y: counts(y.sigmoid(), y.square() + 1, zi_logits=-y), "zinb"),
        (lambda y: distributions.Multinomial(9, logits=y), "multinomial"),
        (lambda y: distributions.Multinomial(9, y.softmax(1)), "multinomial"),
        (lambda y: distributions.Categorical(logits=torch.stack([y, -y, y**2], -1)), "categorical"),
        (
            lambda y: [
                Normal(y[:, 0], 2),
                distributions.Poisson(y[:, 1:3].exp()),
                distributions.OneHotCategorical(logits=y[:, 3:]),
            ],
            "gaussian and poisson and multinomial",
        ),
    ],
)
def test_returned_distributions(after, family, backend):
    net = Net(nn.Tanh(), after=after).double()
    net.sigma = SIGMA
    model = VAE.from_torch(net, ignore=["sigma"])
    assert model.terms.name == family
    x, z = torch.tensor(model.sample(5)), torch.randn(5, 2).double()
    distributions.Distribution.set_default_validate_args(False)
    returned = after(net.decoder(z))
    distributions.Distribution.set_default_validate_args(True)
    pieces = (
        zip(returned, [x[:, 0], x[:, 1:3], x[:, 3:]], strict=True)
        if "and" in family
        else [(returned, x)]
    )
    expected = sum(each.log_prob(cells).view(5, -1).sum(1) for each, cells in pieces)
    recon = model.elbo(x, 1, mu=z, logvar=np.full((5, 2), -90), backend=backend).recon_per_point
    np.testing.assert_allclose(recon, expected.detach(), rtol=1e-9)


@pytest.mark.parametrize(
    ("likelihood", "forms"),
    [
        ("poisson", [lambda y: y, torch.exp, lambda y: 2 * (y - np.log(2)).exp()]),
        (NegativeBinomial(3.0), [lambda y: y, torch.exp]),
        ("multinomial", [lambda y: y, lambda y: y.softmax(1), lambda y: y.log_softmax(1)]),
        ("continuous_bernoulli", [lambda y: y, torch.sigmoid]),
        (
            "bernoulli",
            [lambda y: y, lambda y: (y.sigmoid() + 1 * y.sigmoid()) / 2, lambda y: y.clamp(-9, 9)],
        ),
        ("poisson", [lambda y: y, lambda y: y.exp() / 4 + 0.75 * y.exp()]),
        (
            [(2, "bernoulli"), (2, Gaussian(2)), (2, "poisson")],
            [lambda y: y, lambda y: torch.cat([y[:, :2].sigmoid(), y[:, 2:4], y[:, 4:].exp()], 1)],
        ),
    ],
)
def test_the_last_function_says_what_a_tensor_holds(likelihood, forms):
    first, *others = (imported(Net(after=after), likelihood=likelihood) for after in forms)
    x = first.sample(4, total=5)
    for other in others:
        assert other.elbo(x).elbo == pytest.approx(first.elbo(x).elbo, rel=1e-6)


def test_a_dense_module_is_a_plain_model():
    model = imported(
        Net(nn.BatchNorm1d(4), nn.Tanh(), draw=lambda m, s: torch.normal(m, s.exp() + 0.1))
    )
    assert (model.encoder.scale.kind, model.encoder.scale.floor) == ("log_sigma", 0.1)
    assert [layer.activation for layer in model.decoder] == ["tanh", "identity"]
    assert "decoder.1.bias" in model.parameters


def test_all_unsupported_calls_are_named_with_the_way_round_them():
    net = Net(nn.RReLU(), before=torch.sin, after=lambda y: y.cumsum(1).erf())
    with pytest.raises(
        ValueError, match=r"(?s)calls sin; rrelu.*; cumsum; erf, .*VAE.from_functions\("
    ):
        imported(net)


def test_a_decoder_may_read_the_total_of_x_but_not_x():
    net = Net(after=lambda y: y.softmax(1))
    model = imported(
        net, likelihood="poisson", forward=lambda x: net(x)[0] * x.sum(1, keepdim=True)
    )
    x = np.array([[0, 1, 5, 0, 2, 9], [0] * 6])
    np.testing.assert_allclose(model.reconstruct(x).sum(axis=1), [17, 0], rtol=1e-6)
    np.testing.assert_allclose(model.decode([0, 0], total=30).sum(), 30, rtol=1e-6)
    assert model.elbo(x, check=True).recon_per_point[1] == 0
    with pytest.raises(ValueError, match="the decoder reads x"):
        imported(
            net, likelihood="poisson", forward=lambda x: net(x)[0] * x[:, :3].sum(1, keepdim=True)
        )


@pytest.mark.parametrize(
    "aside",
    [
        torch.bernoulli,
        lambda p: (p > 0.5).float(),
        lambda p: p + torch.randn_like(p),
        lambda p: torch.sparse.mm(torch.eye(len(p)).to_sparse(), p).sum(),
        lambda p: torch.fft.rfft(p).real.sum() + p.view(torch.int16).sum(),
        lambda p: torch._foreach_add([p], 1)[0].sum(),
    ],
)
def test_samples_and_side_computations_do_no_harm(aside):
    net = Net(nn.Tanh())
    assert_same(imported(net, forward=lambda x: (p := net(x)[0], aside(p))), net)


def test_inference_mode():
    net = Net(nn.BatchNorm1d(4), nn.Tanh())
    assert_same(imported(net, forward=torch.inference_mode()(net)), net)
    with torch.inference_mode():
        model = imported(net)
    assert_same(model, net)


def test_a_flow_is_no_part_of_the_decoder():
    net = Net(nn.Tanh())
    net.flow = nn.Linear(2, 2)
    net.draw = lambda m, s: (z := halved(m, s)) + net.flow(z).tanh()
    for forward in net, lambda x: ((out := net(x))[0], out[3].square().sum())[0]:
        with pytest.raises(ValueError, match="normalising flow"):
            imported(net, forward=forward)
    assert imported(net, forward=lambda x: net(x)[0]).latent_dim == 2
    with pytest.raises(ValueError, match="no output of an encoder"):
        imported(net, forward=lambda x: net.decoder(net.encode(x + torch.randn_like(x))[0]))


class Shifted(Normal):
    def log_prob(self, value):
        return super().log_prob(value - 1)


@pytest.mark.parametrize(
    ("after", "likelihood", "message"),
    [
        (lambda y: Shifted(y, 1), None, "Shifted has the attributes of a Gaussian"),
        (lambda y: SimpleNamespace(mu=y.exp(), theta=y.exp(), pi=y), None, "but also pi"),
        (lambda y: torch.stack([y] * 4, 1), Categorical(4), "along the last axis"),
        (lambda y: y.view(-1, 2, 3).softmax(2), "multinomial", "multinomial is one span"),
        (lambda y: y.clamp(min=1e-4), "poisson", "ends in clamp"),
        (lambda y: y.softmax(1) @ torch.eye(6).softmax(1), "multinomial", "cannot be negative"),
        (lambda y: 9 * (y.relu() @ torch.ones(6, 6)), "poisson", "cannot be negative"),
        (lambda y: y, None, "pass `likelihood`"),
    ],
)
def test_an_output_whose_meaning_is_in_doubt_is_refused(after, likelihood, message):
    with pytest.raises(ValueError, match=message):
        imported(Net(after=after), likelihood=likelihood)


def put(labels):
    code = torch.zeros(len(labels), 6)
    code[torch.arange(len(labels)), labels] = 1
    return code


@pytest.mark.parametrize(
    ("code", "refusal"),
    [
        (put, None),
        (lambda c: functional.one_hot(c, 6), None),
        (lambda c: torch.eye(6)[c], None),
        (lambda c: functional.embedding(c, torch.eye(6)), None),
        (lambda c: c[:, None] == torch.arange(6), None),
        (lambda c: torch.stack([torch.eye(6)[int(label)] for label in c]), "as a Python number"),
        (lambda c: torch.eye(6)[c.numpy()], None),
        (lambda c: torch.eye(6)[c.tolist()], "in each row|between rows|brings the covariates"),
    ],
)
@pytest.mark.parametrize("labels", [[2], [2] * 9 + [3, 4]])
def test_labels_are_followed_or_refused(code, refusal, labels):
    net = Net(nn.Tanh())
    options = {"covariates": labels, "forward": lambda x, c: net(x + code(c))}
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            imported(net, torch.rand(len(labels), 6), **options)
        return
    mu, _ = imported(net, torch.rand(len(labels), 6), **options).encode(
        np.zeros((6, 6)), covariates=range(6)
    )
    np.testing.assert_allclose(mu, net.encode(torch.eye(6))[0].detach(), atol=1e-6)


def test_tokens_reach_the_module_as_whole_numbers():
    net, tokens = Net(nn.Tanh(), after=lambda y: y.view(-1, 2, 3)), torch.tensor([[0, 2], [1, 1]])
    net.table = nn.Embedding(3, 3)
    model = imported(net, tokens, likelihood="categorical", forward=lambda x: net(net.table(x)))
    np.testing.assert_allclose(
        model.encode(tokens)[0], net.encode(net.table(tokens).view(2, 6))[0].detach(), atol=1e-6
    )
    with pytest.raises(ValueError, match="as a whole number, but its likelihood is a density"):
        imported(
            Net(before=lambda x: x.long().float()), 2 * torch.eye(6), likelihood="gaussian", scale=1
        )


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
    net = Net(nn.BatchNorm1d(4), nn.Dropout(), nn.RReLU() if fails else nn.ReLU())
    net.decoder[2].eval()
    state, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    modes = [part.training for part in net.modules()]
    if fails:
        with pytest.raises(ValueError, match="rrelu"):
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
        (Net(nn.Softplus(threshold=2)), "softplus with a threshold"),
        (Net(after=lambda y: (y.sin(), y)), "2 outputs of the decoder"),
        (Net(after=lambda y: (functional.selu(y), y.tanh())), "2 outputs of the decoder"),
        (Net(after=lambda y: (functional.softsign(y), y)), "2 outputs of the decoder"),
        (Net(after=lambda y: y.clamp(0.01, 0.99)), "ends in clamp"),
        (Net(after=functional.hardsigmoid), "ends in clamp"),
        (Net(after=lambda y: y.sigmoid().log()), "ends in log"),
        (Net(after=lambda y: 255 * y.sigmoid()), "values above 1"),
        (Net(after=lambda y: 1.001 * y.sigmoid()), "values above 1"),
        (
            Net(after=lambda y: distributions.LogNormal(y, 1), draw=lambda m, s: m),
            "nothing decoded",
        ),
        (Net(before=lambda x: x.clamp(0, 255) / 255), "scales its own input"),
        (Net(before=lambda x: torch.cat([x[:, :3] / 255, x[:, 3:]], 1)), "scales its own input"),
        (Net(after=lambda y: y - y.mean(0)), "mean across rows"),
        (Net(after=lambda y: y + torch.arange(len(y))[:, None]), "differs between rows"),
        (Net(draw=lambda m, s: halved(halved(m, s), s)), "second layer"),
        (Net(draw=lambda m, s: halved(m, s) + m), "decoder reads x"),
        (Net(nn.BatchNorm1d(4, track_running_stats=False)), "batch's statistics"),
        (Net(after=lambda y: y.softmax(-1)), "ends in exp"),
        (Net(after=lambda y: (y, y.sigmoid())), "2 outputs of the decoder"),
        (Net(after=lambda y: y.tanh() / 2 + 0.5), "ends in tanh"),
        (Net(before=functional.dropout), "stays on in eval mode"),
        (Net(before=lambda x: x.flip(0)), "across rows"),
        (Net(after=lambda y: torch.cat([y[:, :5], y[:1, 5:].expand(len(y), 1)], 1)), "across rows"),
        (Net(before=lambda x: x[torch.arange(len(x)).flip(0)]), "across rows"),
        (Net(before=lambda x: x.view(-1, 7)), "failed in view on rows of shape"),
        (Net(draw=lambda m, s: m), "nothing decoded from z.*randn_like"),
        (Net(after=lambda y: Bernoulli(logits=y.sigmoid())), "logits=.* ends in sigmoid"),
        (Net(draw=lambda m, s: m + s.exp() * torch.rand_like(m)), "rand_like"),
        (Net(draw=lambda m, s: m + s.exp() * torch.randn(len(m), 1)), "latents share"),
        (Net(before=lambda x: x / x.max().item()), "differs from the module's"),
        (Net(before=lambda x: x / 2 if x.max() > 0.6 else x), "differs from the module's"),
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
