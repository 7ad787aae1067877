"""A module can be copied exactly and still be scored wrongly, if its output is misread."""

import numpy as np
import pytest

from vaeber import VAE, Gaussian

torch = pytest.importorskip("torch")
nn, functional, distributions = torch.nn, torch.nn.functional, torch.distributions

ONE_HOT = np.eye(3, dtype=np.float32)[np.random.default_rng(0).integers(3, size=(8, 2))]
X = ONE_HOT.reshape(8, 6)


class Net(nn.Module):
    def __init__(self, after=lambda y: y, before=lambda x: x, between=None, noise=None, d=6):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Linear(d, 8)
        self.decoder = nn.Sequential(nn.Linear(4, 4), between or nn.Tanh(), nn.Linear(4, 6))
        self.after, self.before, self.noise = after, before, noise or (lambda net: 1)

    def encode(self, x):
        return self.encoder(self.before(x)).chunk(2, dim=1)

    def forward(self, x):
        mu, logvar = self.encode(x)
        z = mu + (logvar / 2).exp() * torch.randn_like(mu) * self.noise(self)
        return self.after(self.decoder(z)), mu, logvar


def assert_same_posterior(model, net, x):
    with torch.no_grad():
        for ours, theirs in zip(model.encode(x), net.encode(torch.tensor(x)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    "function", [torch.softmax, torch.log_softmax, lambda y, at: y - y.logsumexp(at, True)]
)
def test_each_span_of_a_softmax_must_be_listed(function):
    net = Net(lambda y: function(y.view(-1, 2, 3), -1).flatten(1))
    with pytest.raises(ValueError, match="List each span"):
        VAE.from_torch(net, X, likelihood="multinomial")
    model, z = VAE.from_torch(net, X, likelihood=[(3, "multinomial")] * 2), torch.randn(8, 4)
    with torch.no_grad():
        expected = (net.decoder(z).view(-1, 2, 3).log_softmax(-1).numpy() * ONE_HOT).sum((1, 2))
    found = model.elbo(X, mu=z.numpy(), logvar=np.full((8, 4), -40.0)).recon_per_point
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_one_softmax_is_not_cut_into_spans():
    with pytest.raises(ValueError, match="softmax spans others"):
        VAE.from_torch(Net(lambda y: y.softmax(1)), X, likelihood=[(3, "multinomial")] * 2)


def test_a_softmax_over_another_axis_than_the_classes_is_refused():
    net = Net(lambda y: y[:, :4].view(-1, 2, 2).log_softmax(1), d=2)
    with pytest.raises(ValueError, match="move the classes last"):
        VAE.from_torch(net, X[:, :2], likelihood="categorical")


def test_one_hot_rows_under_a_categorical_are_sent_to_the_multinomial():
    with pytest.raises(ValueError, match=r"holds one label.*'multinomial'"):
        VAE.from_torch(Net(lambda y: y.view(-1, 2, 3)), X, likelihood="categorical")


@pytest.mark.parametrize(
    ("after", "likelihood", "end"),
    [
        (lambda y: (functional.hardtanh(y) + 1) / 2, "bernoulli", "clamp"),
        (lambda y: 0.5 - y.clamp(-0.49, 0.49), "bernoulli", "clamp"),
        (lambda y: 5 - functional.softplus(2 - y), "poisson", "negative values"),
        (lambda y: y.exp() - functional.softplus(y), "poisson", "negative values"),
        (lambda y: y * y + 0.1, "poisson", "a product"),
        (lambda y: (y + 9) * y.flip(1).exp(), "poisson", "a product"),
        (lambda y: y.log_softmax(1), "bernoulli", "softmax"),
        (lambda y: 10 * y.sigmoid() - 5, "bernoulli", "negative values"),
    ],
)
def test_steps_that_change_the_range_leave_the_meaning_open(after, likelihood, end):
    with pytest.raises(ValueError, match=f"{end}.*may or may not hold"):
        VAE.from_torch(Net(after), X, likelihood=likelihood)


@pytest.mark.parametrize(
    ("after", "mean"),
    [
        (lambda y: -y.sigmoid() + 1, lambda y: y),
        (lambda y: 2 * y.clamp(-0.1, 0.1), torch.sigmoid),
        (lambda y: y.clamp(max=0.1) + 3, torch.sigmoid),
    ],
)
def test_steps_that_keep_the_range_keep_the_meaning(after, mean):
    net, z = Net(after), torch.randn(8, 4)
    with torch.no_grad():
        expected = mean(after(net.decoder(z)))
    model = VAE.from_torch(net, X, likelihood="bernoulli")
    np.testing.assert_allclose(model.decode(z), expected, atol=1e-6)


@pytest.mark.parametrize("other", [distributions.Gamma, distributions.LogNormal])
def test_a_decoded_distribution_that_is_not_read_is_named(other):
    net = Net(lambda y: [distributions.Normal(y[:, :4], 1), other(y[:, 4:].exp(), 1)])
    with pytest.raises(ValueError, match=f"returns a {other.__name__}"):
        VAE.from_torch(net.decoder, forward=lambda z: net.after(net.decoder(z)), latent_dim=4)


def test_a_distribution_beside_a_whole_output_does_no_harm():
    net = Net(lambda y: [distributions.Bernoulli(logits=y), distributions.Gamma(y.exp(), 1)])
    assert (
        VAE.from_torch(net, X).elbo(X).elbo
        == VAE.from_torch(Net(), X, likelihood="bernoulli").elbo(X).elbo
    )


def test_a_scale_for_groups_has_a_number_for_every_feature():
    groups = [(1, "bernoulli"), (2, "gaussian"), (3, "bernoulli")]
    with pytest.raises(ValueError, match="each of all 6 features, got 2"):
        VAE.from_torch(Net(), X, likelihood=groups, scale=[0.1, 5])
    whole = VAE.from_torch(Net(), X, likelihood=groups, scale=[1, 0.1, 5, 1, 1, 1])
    own = VAE.from_torch(Net(), X, likelihood=[groups[0], (2, Gaussian([0.1, 5])), groups[2]])
    assert whole.elbo(X).elbo == own.elbo(X).elbo


def test_the_labels_of_a_probe_name_the_features():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcdef"))
    model = VAE.from_torch(Net(), frame, likelihood="bernoulli")
    assert model.elbo(frame.iloc[:, ::-1]).elbo == model.elbo(X).elbo
    twice = frame.set_axis(list("aacdef"), axis=1)
    assert VAE.from_torch(Net(), twice, likelihood="bernoulli").feature_names is None


def test_noise_that_is_smaller_in_eval_mode_is_refused():
    with pytest.raises(ValueError, match="output in eval mode"):
        VAE.from_torch(Net(noise=lambda net: net.training or 0.1), X, likelihood="bernoulli")


@pytest.mark.parametrize("left", [0, 1e-8])
def test_noise_that_is_zero_in_eval_mode_is_read_in_training(left):
    net = Net(noise=lambda net: net.training + left)
    assert_same_posterior(VAE.from_torch(net, X, likelihood="bernoulli"), net, X)


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.GroupNorm(2, 4)])
def test_a_norm_as_wide_as_z_is_no_flow(norm):
    net, z = Net(between=norm), torch.randn(8, 4)
    with torch.no_grad():
        expected = net.decoder(z).sigmoid()
    model = VAE.from_torch(net, X, likelihood="bernoulli")
    np.testing.assert_allclose(model.decode(z), expected, atol=1e-4)


@pytest.mark.parametrize(("offset", "dtype"), [(20, np.float32), (2**20, np.float64)])
def test_an_encoder_that_centres_far_rows_keeps_its_digits(offset, dtype):
    net = Net(lambda y: distributions.Normal(10 * y + offset, 1), lambda x: (x - offset) / 10)
    x = offset + 10 * X
    model = VAE.from_torch(net, x)
    assert model.dtype == dtype
    assert_same_posterior(model, net, x)


def test_named_weights_that_centre_far_rows_keep_their_digits():
    norm = nn.BatchNorm1d(6, eps=0).eval()
    norm.running_mean.fill_(2**20)
    net, x = Net(before=norm), 2**20 + X
    model = VAE.from_state_dict(
        net.state_dict(),
        encoder=[("batch_norm", "before", 0)],
        mean="encoder[:4]",
        logvar="encoder[4:]",
        decoder=["decoder.0", "tanh", "decoder.2"],
        likelihood="gaussian",
        scale=1,
    )
    with torch.no_grad():
        expected = net.encoder(torch.tensor(X))[:, :4]
    np.testing.assert_allclose(model.encode(x)[0], expected, atol=1e-6)


def test_a_decoder_that_centres_a_far_covariate_keeps_its_digits():
    net, days = Net(), 2**21 + X[:, :1]

    def forward(x, c):
        mu, logvar = net.encode(x)
        z = mu + (logvar / 2).exp() * torch.randn_like(mu)
        return net.decoder(torch.cat([z[:, :3], (c - 2**21) / 3], 1))

    model = VAE.from_torch(net, X, covariates=days, forward=forward, likelihood="bernoulli")
    with torch.no_grad():
        expected = net.decoder(torch.tensor(np.c_[X[:, :3], X[:, :1] / 3])).sigmoid()
    np.testing.assert_allclose(model.decode(X[:, :4], covariates=days), expected, atol=1e-5)


def test_weights_that_a_training_pass_edits_are_put_back():
    def edit(net):
        net.encoder.bias.data.add_(net.training)
        return 1

    net = Net(noise=edit)
    model = VAE.from_torch(net, X, likelihood="bernoulli")
    assert net.encoder.bias.equal(Net().encoder.bias)
    assert_same_posterior(model, net, X)
