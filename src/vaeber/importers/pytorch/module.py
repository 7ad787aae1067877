"""A model from a live PyTorch module, read off its forward pass and checked against it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from vaeber.data import checks
from vaeber.data.arrays import is_instance
from vaeber.data.covariates import covariate_table
from vaeber.data.tables import as_table
from vaeber.importers.assembly import Model, narrowed, with_scale
from vaeber.importers.pytorch.checking import require_same_numbers
from vaeber.importers.pytorch.outputs import NoDrawError
from vaeber.importers.pytorch.reading import Reading
from vaeber.importers.pytorch.returned import returned_values
from vaeber.importers.pytorch.running import one_pass, prepared, probes
from vaeber.importers.pytorch.soundness import require_inputs_followed
from vaeber.importers.pytorch.trace import Trace
from vaeber.importers.weights import refuse_unused
from vaeber.model.families import ScaleFamily
from vaeber.model.frozen import require_type
from vaeber.model.graph import Graph
from vaeber.model.layers import Scaler
from vaeber.model.likelihood import groups_of
from vaeber.model.plain import with_inputs
from vaeber.model.prior import STANDARD, Prior


class _ForwardError(ValueError):
    """The module's own code raised."""


def from_torch(
    cls: type[Model],
    module: Any,
    probe: Any = None,
    *,
    likelihood: Any = None,
    scale: Any = None,
    covariates: Any = None,
    forward: Callable[..., Any] | None = None,
    latent_dim: int | None = None,
    prior: Prior | None = None,
    scaler: Scaler | None = None,
    feature_names: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
) -> Model:
    """A model that computes what a `torch.nn.Module` does in eval mode. Its weights are unchanged.

    The layers, and the meaning of the scale head, are read from the operators that a forward pass
    runs. The model is then checked against a second pass, on other rows. If z is drawn only in
    training mode, the draw is read there, and the model must also give the eval mode's output.

    Args:
        module: Holds the weights. The model is float64 if they are, or if it must centre rows that
            lie far from zero, and else float32.
        probe: A few rows as the forward pass takes them. By default, random flat rows. A
            frame's labels are the default `feature_names`.
        likelihood: What a returned tensor means: a family or its name, or a list of (number of
            columns, either). A last sigmoid marks probabilities, and a last exp, softplus or
            softmax a count's mean. Leave it out if the pass returns distributions.
        scale: A fixed scale, such as a Gaussian's standard deviation, or one for each feature.
        covariates: Those of the probe's rows, which the pass gets as its second argument.
        forward: By default the module itself. It takes x, draws z = mu + sigma * noise, and
            returns the decoder's output, alone or among other values: a tensor, a torch
            distribution, or a list of those over consecutive columns.
        latent_dim: Imports a decoder alone: `forward` then takes z of this width.
        prior: As in `VAE`, like `feature_names`.
        scaler: As in `VAE`: the decoder's output models (x - shift) / scale, whether that step is
            done outside the module or by it. A module that scales its input, and does not undo
            that in its output, needs one; `Scaler()` says that the output models raw x.
        ignore: Parameters or prefixes that are no part of the model. Other unused ones are refused.
    """
    if not is_instance(module, "torch.nn", "Module"):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    torch = sys.modules["torch"]
    module = getattr(module, "_orig_mod", module)
    module = module.module if isinstance(module, torch.nn.DataParallel) else module
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise ValueError("module has lazy layers that were never run, and so no weights")
    weights = {name: p for name, p in module.named_parameters() if p.is_floating_point()}
    if not weights or isinstance(module, torch.jit.ScriptModule):
        raise ValueError("module is scripted or has no parameters: use VAE.from_state_dict")
    require_type(prior, "prior", Prior, type(None))
    require_type(scaler, "scaler", Scaler, type(None))
    width = None if latent_dim is None else checks.count(latent_dim, "latent_dim")
    if likelihood is None and scale is not None:
        raise ValueError("`scale` needs `likelihood`, such as 'gaussian'")
    groups = None if likelihood is None else with_scale(groups_of(likelihood), scale)
    source, weight = "x" if width is None else "z", next(iter(weights.values()))
    dtype = np.float64 if weight.dtype == torch.float64 else np.float32

    def run(inputs: dict[str, Any], training: bool) -> tuple[Trace, Any]:
        trace = Trace(module, len(inputs[source]), training)

        def call(*tensors: Any) -> Any:
            return returned_values(trace, (forward or module)(*tensors))

        try:
            with one_pass(torch, module, training):
                return trace, trace.run(call, {k: tensor.clone() for k, tensor in inputs.items()})
        except Exception as error:
            where = f" in {trace.failed_call}" if trace.failed_call else ""
            raise _ForwardError(
                f"the forward pass failed{where} on rows of shape {tuple(inputs[source].shape)}: "
                f"{error}. `probe` sets the rows, and `forward` how the module is called"
            ) from error

    def passes(inputs: dict[str, Any], training: bool) -> tuple[Reading, Reading]:
        """The second is on other rows, which expose whatever only looked constant."""
        rolled = {key: tensor.roll(1, 0) for key, tensor in inputs.items()}
        others = rolled | {source: inputs[source] / 2}
        try:
            first = Reading(*run(others, training), others, groups)
        except _ForwardError:  # it may insist on whole numbers
            first = Reading(*run(rolled, training), rolled, groups)
        second = Reading(*run(inputs, training), inputs, groups)
        if second.z.operands and not second.z.tensors["sigma"].any():
            raise NoDrawError("sigma is zero on every row of the probe, so the pass draws no z")
        if second.z.operands and not training and shrinks_noise(inputs, second.z.tensors):
            raise NoDrawError("the pass draws z otherwise in training")
        return first, second

    def shrinks_noise(inputs: dict[str, Any], drawn: Any) -> bool:
        """Whether training draws around the same mu as eval mode did, but with another sigma."""
        with suppress(ValueError):
            zs = [value.tensors for value in run(inputs, True)[0].sheet.values if value.op == "z"]
            alike = [z["sigma"] for z in zs if np.array_equal(z["mu"], drawn["mu"])]
            return bool(alike) and not any(np.allclose(s, drawn["sigma"], atol=0) for s in alike)
        return False

    failures, in_eval = list[Exception](), None
    bounded = not (groups and issubclass(groups[0].family, ScaleFamily)) and width is None
    with prepared(torch, module):
        for arrays in probes(torch, module, probe, covariates, width, bounded):
            tensors = [torch.tensor(a.astype(dtype) if a.dtype.kind == "f" else a) for a in arrays]
            inputs = {
                k: t.to(weight.device)
                for k, t in zip((source, "covariates"), tensors, strict=False)
            }
            try:
                with suppress(NoDrawError):
                    first, second = passes(inputs, False)
                    break
                first, second = passes(inputs, True)
                in_eval = run(inputs, False)[1]
                break
            except _ForwardError as error:
                failures.append(error)
        else:
            raise failures[0]
    prior = prior or STANDARD
    nodes = first.nodes(prior)
    require_inputs_followed(first.sheet, Graph(with_inputs(nodes, None, scaler)))
    require_same_numbers(second, Graph(nodes), dtype, in_eval)
    if inverse := first.scaling(scaler):
        nodes = first.nodes(prior, inverse)
    refuse_unused((name for name in weights if name not in first.used), ignore)
    others = covariate_table(covariates).names if hasattr(covariates, "columns") else None
    if feature_names is None and width is None and hasattr(probe, "columns"):
        labels = as_table(probe, "probe").names
        feature_names = labels if labels and len({*labels}) == len(labels) else None
    return cls.of(with_inputs(narrowed(nodes, dtype), None, scaler), feature_names, None, others)
