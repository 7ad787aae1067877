"""Seeded random graphs of every op and every family."""

import random

import numpy as np

from vaeber import VAE, Prior
from vaeber.model import plain
from vaeber.model.families import FAMILIES, Categorical
from vaeber.model.graph import frozen_nodes
from vaeber.model.ops import OPS, Node, width_of
from vaeber.model.ops.elementwise import ELEMENTWISE
from vaeber.model.ops.windows import AXES

WIDTHS = (1, 3, 8, 9, 17, 40, 261)
ATTRIBUTES = {"alpha": 0.3, "low": -0.6, "high": 0.8}
POSITIVE = ("log", "log1p", "sqrt", "reciprocal", "sigma_to_logvar")
GROWING = ("exp", "square", "log_sigma_to_logvar")


class Builder:
    """Branches, shared values, long runs of functions, and several terms at odd columns.

    `gradients` says what it must have a gradient in: "parameters", "latents" or None.
    """

    def __init__(self, seed, gradients):
        self.choose, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.widths = [], {}
        self.kinds = [self.dense] * 3 + [
            self.affine,
            self.select,
            self.join,
            self.prelu,
            self.floor,
            self.softmax,
        ]
        self.kinds += [self.convolution] * 3 * (gradients != "parameters")
        self.kinds += [self.pool, self.statistic] * (gradients is None)

    def add(self, op, inputs, attributes=(), **tensors):
        names = {"input": "x", "latent": "z", "covariates": op, "total": op}
        tensors = {key: np.asarray(value, float) for key, value in tensors.items()}
        node = Node(
            names.get(op, f"n{len(self.nodes)}"), op, tuple(inputs), dict(attributes), tensors
        )
        self.nodes.append(node)
        self.widths[node.name] = width_of(node, self.widths)
        return node.name

    def chance(self, share):
        return self.choose.random() < share

    def dense(self, name, width=None):
        inputs, width = self.widths.get(name, 0), width or self.choose.choice(WIDTHS[:6])
        weight = self.numbers.normal(size=(inputs, width)) / max(1, inputs) ** 0.5 / 2
        bias = self.numbers.normal(size=width) / 3
        return self.add("dense", [name] * bool(name), weight=weight, bias=bias)

    def affine(self, name):
        gain, shift = self.numbers.normal(
            0.5, 0.5, (2, self.widths[name])[: self.choose.randint(1, 2)]
        )
        return self.add("affine", [name], gain=gain, shift=shift)

    def prelu(self, name):
        return self.add("prelu", [name], slope=self.numbers.normal(size=self.widths[name]))

    def floor(self, name):
        return self.add("floor", [name], low=self.numbers.normal(size=self.widths[name]) - 0.5)

    def select(self, name, width=None):
        """Runs, repeats and zeros, of one input or two."""
        inputs = [name, *self.choose.choices(self.values, k=self.choose.randint(0, 1))]
        count, width = sum(map(self.widths.get, inputs)), width or self.choose.choice(WIDTHS[:6])
        steps = self.numbers.choice([0, 1, 1, 5], 1 + width // 5).repeat(5)[:width]
        columns = (self.choose.randrange(count) + steps.cumsum()) % (count + self.chance(0.3))
        return self.add("select", inputs, columns=np.where(columns == count, -1, columns))

    def join(self, name):
        other = (
            name
            if self.chance(0.2)
            else self.dense(self.choose.choice(self.values), self.widths[name])
        )
        return self.add(self.choose.choice(["add", "multiply"]), [name, other])

    def grouping(self, name):
        def divisor(count):
            return self.choose.choice([k for k in range(1, count + 1) if count % k == 0])

        groups = divisor(self.widths[name])
        return {"groups": groups, "size": divisor(self.widths[name] // groups)}

    def softmax(self, name):
        return self.add("log_softmax", [name], self.grouping(name))

    def statistic(self, name):
        if self.chance(0.5):
            return self.add("tanh", [self.add("sum", [name], self.grouping(name))])
        return self.add("normalize", [name], self.grouping(name) | {"epsilon": 0.1})

    def window(self, name, channels):
        ranges = {"in": (1, 4), "out": (1, 5), "stride": (1, 3), "dilation": (1, 2), "pad": (-1, 2)}
        shape = {
            f"{k}_{axis}": self.choose.randint(*ends) for k, ends in ranges.items() for axis in AXES
        }
        width = shape["in_height"] * shape["in_width"] * channels
        return (self.select if self.chance(0.4) else self.dense)(name, width), shape

    def convolution(self, name):
        before, after = self.choose.choices([1, 2, 3, 8, 19, 33], k=2)
        name, shape = self.window(name, before)
        kernel = self.choose.choices([1, 2, 3], k=2)
        weight = self.numbers.normal(size=(*kernel, before, after)) / (4 * before) ** 0.5
        op = self.choose.choice(["conv", "conv_transpose"])
        return self.add(op, [name], shape, weight=weight, bias=self.numbers.normal(size=after) / 3)

    def pool(self, name):
        name, shape = self.window(name, self.choose.choice([1, 3, 9]))
        shape |= {f"kernel_{axis}": self.choose.randint(1, 3) for axis in AXES}
        return self.add(
            "tanh", [self.add(self.choose.choice(["max_pool", "sum_pool"]), [name], shape)]
        )

    def functions(self, name):
        for op in self.choose.choices(
            sorted(ELEMENTWISE), k=self.choose.choice([0, 0, 1, 1, 2, 6])
        ):
            if op in POSITIVE + GROWING:
                name = self.add("affine", [self.add("tanh", [name])], gain=0.3, shift=0.7)
            name = self.add(op, [name], {key: ATTRIBUTES[key] for key in OPS[op].attributes})
        return name

    def network(self, source, context, wanted):
        """Each output goes on from any earlier value, or is one."""
        self.values, outputs = [source, *context], []
        for width in wanted:
            name = self.choose.choice([*self.values, None]) if outputs else source
            for _ in range(self.choose.randint(0, 3) * bool(name)):
                self.values.append(name := self.functions(self.choose.choice(self.kinds)(name)))
            if self.widths.get(name) != width or name in (source, *context) or self.chance(0.3):
                name = (
                    self.dense(name, width)
                    if self.chance(0.7) or not name
                    else self.select(self.dense(name), width)
                )
            outputs.append(self.functions(name))
            self.values.append(outputs[-1])
        return outputs


def random_graph(seed, gradients=None, prior=None):
    """A model, and nine rows for it, which end in any covariates."""
    b = Builder(seed, gradients)
    families = b.choose.choices(list(FAMILIES.values()), k=b.choose.randint(1, 3))
    columns, m = b.choose.choices(WIDTHS, k=len(families)), b.choose.choice(WIDTHS[:5])
    x, context = b.add("input", (), {"width": sum(columns)}), []
    covariates = b.numbers.integers(3, size=(9, b.choose.choice([0, 0, 1, 9])))
    if covariates.size:
        context.append(b.add("covariates", (), classes=3 * (np.arange(covariates.shape[1]) % 2)))
    if sum(columns) < 20 and b.chance(0.5):
        context.append(b.add("total", ()))
    posterior = b.network(x, context, [m, m])
    b.add("latent", posterior, {"width": m}, **(prior or Prior(0.1, 0.9))._fields())
    owns, wanted, cells = [], [], []
    for family, count in zip(families, columns, strict=True):
        owns.append(
            {key: b.numbers.uniform(0.2, 0.9, count) for key in family.extras if b.chance(0.4)}
        )
        owns[-1] |= {"classes": 3} if family is Categorical else {}
        heads = sum(key not in owns[-1] for key in family.extras)
        wanted += [count * owns[-1].get("classes", 1)] * (1 + heads)
        values = b.numbers.random((9, count))
        cells.append(np.rint(values * min(2, family.support[1])) if family.discrete else values)
    outputs, terms = iter(b.network("z", context, wanted)), []
    for index, (family, own) in enumerate(zip(families, owns, strict=True)):
        location = next(outputs)
        own |= {key: next(outputs) for key in family.extras if key not in own}
        terms.append(plain.term(b.nodes, str(index), family, location, b.widths[location], own))
    return VAE.of(frozen_nodes(b.nodes + terms)), np.hstack([*cells, covariates])
