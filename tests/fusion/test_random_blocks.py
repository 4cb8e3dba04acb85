"""Random stacks of the layers that fuse across products, with each kind of merge forced in turn."""

import numpy as np
import pytest
from layers import exact, feeds_for, model_of

from support import assert_outputs_close, kiln_session

# Each layer rounds its result to fp16, and a stack has up to six.
TOLERANCE = 6 * 2e-3
FILTERS = ["chain", "chain loops=1", "chain loops=0", "totals", "prologue", "paired", "statistics", ""]
FILTERS += ["overlapped", "wavefront", "wavefront lines"]


class Stack:
    def __init__(self, g, seed):
        self.g, self.random = g, np.random.default_rng(seed)
        self.batch, self.height, self.width = self.pick([(1, 7, 9), (2, 16, 16), (1, 1, 70), (3, 4, 6), (1, 52, 17)])
        self.channels = self.pick_channels()
        shape = [self.pick([self.batch, self.batch, "batch"]), self.height, self.width, self.channels]
        self.x = g.Transpose(g.tensor("x", *shape), perm=[0, 3, 1, 2])
        self.earlier, self.outputs = [], []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def pick_channels(self):
        return self.pick([16, 32, 32, 48, 64, 20, 27])

    def convolve(self, size):
        filters = self.pick_channels()
        self.x, self.channels = self.g.conv(self.x, self.channels, filters, size), filters

    def pointwise(self):
        self.convolve(1)

    def spatial(self):
        self.convolve(3)

    def depthwise(self):
        self.x = self.g.conv(self.x, self.channels, self.channels, 3, group=self.channels)

    def gate(self):
        group = self.pick([1, self.channels])
        both = self.g.conv(self.x, self.channels, 2 * self.channels, 1 if group == 1 else 3, group=group)
        value, gate = self.g.halves(both, 1)
        self.x = self.g.Mul(value, self.g.Sigmoid(gate))

    def channel_norm(self):
        self.x = self.g.channel_norm(self.x, self.channels)

    def instance_norm(self):
        scale, bias = self.g.weights(self.channels, low=0.5, high=1.5), self.g.weights(self.channels, scale=0.2)
        self.x = self.g.InstanceNormalization(self.x, scale, bias, epsilon=0.1)

    def excite(self):
        pooled = self.g.node(self.pick(["ReduceMean", "ReduceMax"]), self.x, [2, 3])
        self.x = self.g.Mul(self.x, self.g.Sigmoid(pooled))

    def residual(self):
        alike = [x for x, channels in self.earlier if channels == self.channels]
        self.x = self.g.Add(self.x, self.pick(alike))

    def grow(self):
        more = self.g.Tanh(self.g.conv(self.x, self.channels, 16, self.pick([1, 3])))
        self.x, self.channels = self.g.Concat(self.x, more, axis=1), self.channels + 16

    def flip(self):
        axis = self.pick([1, 3])
        self.x = self.g.Slice(self.x, [-1], [-1000], [axis], [-1])

    def split(self):
        first, whole = self.pick([4, 16]) % self.channels, self.x
        part = self.g.Slice(whole, [first], [self.channels], [1])
        self.x = self.g.Concat(
            whole, self.g.Tanh(self.g.conv(part, self.channels - first, 16, self.pick([1, 3]))), axis=1
        )
        self.channels += 16

    def reorder(self):
        """Pixels trade places, or half of them come twice."""
        pixels = self.height * self.width
        rows = self.g.Reshape(self.x, [0, self.channels, pixels])
        turned = self.g.Transpose(self.x, perm=[0, 1, 3, 2])
        ends = self.pick([(3, pixels, 0, 3), (0, pixels // 2, 0, pixels - pixels // 2)])
        joined = self.g.Concat(*(self.g.Slice(rows, [a], [b], [2]) for a, b in (ends[:2], ends[2:])), axis=2)
        self.x = self.g.Reshape(self.pick([turned, joined]), [0, self.channels, self.height, self.width])

    def build(self):
        layers = [self.pointwise] * 4 + [self.residual, self.grow, self.spatial] * 2
        layers += [self.depthwise, self.gate, self.channel_norm, self.instance_norm, self.excite, self.flip]
        layers += [self.split, self.reorder]
        for _ in range(self.random.integers(3, 7)):
            self.earlier.append((self.x, self.channels))
            self.pick(layers)()
            self.x = self.pick([self.g.Tanh, self.g.silu, self.g.Identity, self.g.Identity])(self.x)
            if self.random.random() < 0.15:
                self.outputs.append(self.g.Neg(self.x))
        return (*self.outputs, self.g.Transpose(self.x, perm=[0, 2, 3, 1]))


@pytest.mark.parametrize(
    "seed", [*range(66), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(66, 2000))]
)
def test_a_random_stack_matches_the_cpu_provider(seed):
    def block(g):
        return Stack(g, seed).build()

    model = model_of(block)
    feeds = feeds_for(model, free=2)
    card = {"kiln_card": "rtx2060"} if seed % 3 == 0 else {}
    options = {"kiln_tactic_filter": FILTERS[seed % len(FILTERS)], "kiln_specialize": "eager", "kiln_tuning": 0}
    session = kiln_session(model, **options, **card)
    assert_outputs_close(session.run(None, feeds), exact(block)(**feeds), TOLERANCE)
