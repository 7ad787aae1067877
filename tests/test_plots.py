import io
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from builders import random_model, random_rows
from scipy import stats

from vaeber import Prior, fit, linear_vae, plots

Figure = pytest.importorskip("matplotlib.figure").Figure

MODEL = random_model(d=6, m=2)
ROWS = random_rows(MODEL, 30)


def tiles(figure, shape=(3, 2)):
    """The images of a mosaic, as lines x columns x pixels."""
    picture = figure.axes[0].images[0].get_array().filled(np.nan)
    lines, columns = np.array(picture.shape) // shape
    return picture.reshape(lines, shape[0], columns, -1).swapaxes(1, 2).reshape(lines, columns, -1)


def test_the_manifold_decodes_the_priors_quantiles_with_the_second_latent_upward():
    model = replace(MODEL, prior=Prior([1, -1], [2, 0.5]))
    shown = tiles(plots.manifold(model, 4, shape=(3, 2)))
    for line, column in np.ndindex(4, 4):
        z = stats.norm.ppf([(column + 0.5) / 4, (3.5 - line) / 4], [1, -1], [2, 0.5])
        np.testing.assert_allclose(shown[line, column], model.decode([z])[0])


def test_samples_fill_a_grid_and_leave_the_rest_blank():
    shown = tiles(plots.samples(MODEL, 7, seed=3, shape=(3, 2))).reshape(9, 6)
    np.testing.assert_array_equal(shown[:7], MODEL.sample(7, 3, mean=True))
    assert np.isnan(shown[7:]).all()


def test_rows_stand_above_their_reconstructions():
    chunks = iter([ROWS[:3], ROWS[3:]])
    above, below = tiles(plots.reconstructions(MODEL, chunks, 5, shape=(3, 2)))
    np.testing.assert_array_equal(above, ROWS[:5])
    np.testing.assert_allclose(below, MODEL.reconstruct(ROWS[:5]))


def test_latents_are_sorted_by_kl_and_collapsed_ones_are_counted():
    model = random_model(m=3)
    weight = model.encoder.mean.weight * [1, 0, 3]
    result = model.with_parameters({"encoder.mean.weight": weight}).elbo(random_rows(model, 30))
    (ax,) = plots.kl_per_latent(result).axes
    heights = [bar.get_height() for bar in sorted(ax.patches, key=lambda bar: bar.get_x())]
    latents = [int(label.get_text()) for label in ax.get_xticklabels()]
    assert heights == sorted(result.kl_per_latent)[::-1] == list(result.kl_per_latent[latents])
    assert [text.get_text() for text in ax.get_legend().texts] == ["active (2)", "collapsed (1)"]


def test_convergence_can_be_drawn_where_a_row_overflowed():
    with pytest.warns(RuntimeWarning, match="overflowed"):
        result = linear_vae(2).log_likelihood([[1e200, 0]], 8)
    figure = plots.convergence(result)
    figure.draw_without_rendering()
    assert figure.axes[0].get_xlim() == (0.8, 10)


def test_convergence_draws_on_a_given_axes():
    result, figure = MODEL.log_likelihood(ROWS, 20), Figure()
    ax = figure.subfigures(1, 2)[1].add_subplot()
    assert plots.convergence(result, ax=ax) is figure
    np.testing.assert_array_equal(ax.lines[0].get_data(), [[1, 2, 4, 8, 16, 20], result.curve])


def test_training_curves_show_each_runs_history_under_its_name_as_plain_text():
    runs = {r"$\a$": fit(ROWS, epochs=3, validation=0.2), "b": fit(ROWS, epochs=2)}
    figure = plots.training_curves(runs)
    figure.savefig(io.BytesIO(), dpi=30)
    lines = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert list(lines) == [r"$\a$ train", r"$\a$ validation", "b train"]
    assert lines["b train"] == [[r.rows_seen, r.train_bound] for r in runs["b"].history[-2:]]


def test_a_run_without_a_history_has_no_curve():
    run = fit(ROWS, epochs=1)
    empty = replace(run, history=())
    assert len(plots.training_curves({"a": empty, "b": run}).axes[0].lines) == 1
    with pytest.raises(ValueError, match="before its first record"):
        plots.training_curves(empty)


@pytest.mark.parametrize(
    ("draw", "error", "words"),
    [
        (lambda: plots.manifold(random_model(d=4)), ValueError, "needs 2 latents"),
        (lambda: plots.manifold("model.safetensors"), TypeError, "model must be"),
        (lambda: plots.samples(MODEL), ValueError, "pass shape"),
        (lambda: plots.samples(MODEL, shape=(2, 2)), ValueError, "of 6 pixels"),
        (lambda: plots.samples(MODEL, 10**9), ValueError, "n must be at most"),
        (lambda: plots.convergence(MODEL.elbo(ROWS)), TypeError, "LogLikelihoodResult"),
        (lambda: plots.training_curves([1.0]), TypeError, "must be Run"),
        (
            lambda: plots.kl_per_latent(replace(MODEL, prior=Prior(weights=[1, 1])).elbo(ROWS)),
            ValueError,
            "mixture",
        ),
    ],
)
def test_what_cannot_be_drawn_is_explained(draw, error, words):
    with pytest.raises(error, match=words):
        draw()


def test_drawing_leaves_pyplot_unloaded():
    script = """
import sys, vaeber.plots
from vaeber import VAE, Bernoulli, Dense
vaeber.plots.samples(VAE(None, [Dense([[1.0] * 4])], Bernoulli()))
sys.exit("matplotlib.pyplot" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("shape", [(3, 4, 5), (4, 5, 3)])
def test_colour_images_with_covariates(shape):
    images, c = np.random.default_rng(0).random((6, *shape)), np.arange(6)
    model = fit(images, 2, 4, "bernoulli", 1, covariates=c).model
    picture = plots.reconstructions(model, images, 2, covariates=c, shape=shape).axes[0].images[0]
    first = images[0] if shape[2] == 3 else np.moveaxis(images[0], 0, -1)
    np.testing.assert_allclose(picture.get_array()[:4, :5], first)
    assert plots.manifold(model, 2, covariates=1, shape=shape).axes[0].images
