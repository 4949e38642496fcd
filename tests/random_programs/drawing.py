"""Random programs in plain JAX, on a state that is large enough to be worth merging."""

import functools
import math
import string
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutensor import contract

_LEAST_ENTRIES = 1 << 15


def _made_of_angles(operator, width):
    """Angles, and a function that gives its columns those phases.

    A real one stays constant. So does a narrow one, which each device would round anew.
    """
    angles = operator.real[*(0 for _ in operator.shape[1:]), ...]
    if operator.dtype.kind == "c" and angles.dtype == width:
        return angles, lambda x: operator * jnp.exp(1j * x)
    return angles, lambda _: jnp.asarray(operator)


class Program:
    """`run(psi, operators)` returns arrays. Each statement maps a state to a state.

    Its operators are of one `kind`: generic, unitary, or made in it from angles.
    """

    def __init__(self, seed, contract=contract):
        self._contract = contract
        self.random = rng = np.random.default_rng(seed)
        self.kind = ("angles", "unitary", "angles", "generic")[seed % 4]
        extents = [(2,), (2, 2, 4), (2, 3), (2, 3, 5, 1)][rng.integers(4)]
        self.shape = ()
        while math.prod(self.shape) < _LEAST_ENTRIES:
            self.shape += (int(rng.choice(extents)),)
        self.width = rng.choice(["float32", "float64"], p=[0.3, 0.7]).item()
        self.is_complex = rng.random() < 0.75
        self.operators, self._makers, self._apart = [], [], lambda x: x
        self.psi = self._array(self.shape, self.is_complex and rng.random() < 0.8)
        self._body = self._block(depth=0)
        self._observables = [
            self._pick(self._observable, self._measurement)()
            for _ in range(rng.integers(7))
        ]
        self._is_batched = rng.random() < 0.3
        self._axes = [rng.choice([None, 0, -1]) for _ in (self.psi, *self.operators)]
        self._axes[rng.integers(len(self._axes))] = 0

    def arguments(self):
        arrays = [self.psi, *self.operators]
        if self._is_batched:
            arrays = [
                x if axis is None else np.stack([x, np.flip(x)], axis)
                for x, axis in zip(arrays, self._axes, strict=True)
            ]
        return arrays

    def run(self, *arrays):
        def one(psi, *given):
            operators = [make(x) for make, x in zip(self._makers, given, strict=True)]
            phi = self._body(psi, operators)
            return phi, [observe(phi, psi, operators) for observe in self._observables]

        return (jax.vmap(one, self._axes) if self._is_batched else one)(*arrays)

    def run_apart(self, *arrays):
        """The reference. JAX 0.11 on a CPU miscompiles updates without the barrier."""
        with mock.patch.object(self, "_apart", lax.optimization_barrier):
            return self.run(*arrays)

    def _array(self, shape, is_complex, scale=1.0):
        real, imaginary = scale * self.random.standard_normal((2, *shape))
        dtype = jnp.result_type(self.width, "complex64") if is_complex else self.width
        return np.asarray(
            (real + 1j * imaginary) / 2**0.5 if is_complex else real, dtype
        )

    def _operator(self, shape, terms):
        """The number of a new argument. Some are real, and some narrower."""
        is_complex = self.is_complex and self.random.random() < 0.7
        x = self._array(shape, is_complex, terms**-0.5)
        if self.kind != "generic" and x.size == terms**2:
            x = np.linalg.qr(x.reshape(terms, terms))[0].reshape(shape)
        elif self.kind != "generic" and terms == 1:
            x = np.asarray(x / abs(x))
        if self.random.random() < 0.1:
            x = x.astype("complex64" if is_complex else "float32")
        given, make = (
            _made_of_angles(x, self.width)
            if self.kind == "angles"
            else (x, jnp.asarray)
        )
        self.operators.append(given)
        self._makers.append(make)
        return len(self.operators) - 1

    def _pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def _sites(self):
        count = self._pick(1, 1, 2, 2, 3)
        return self.random.choice(len(self.shape), count, replace=False).tolist()

    def _block(self, depth):
        plain = [self._gate] * 4 + [self._matmul, self._mpo, self._diagonal, self._view]
        plain += [self._by_slices, self._mixed, self._mixed]
        plain += [self._broadcast, self._not_linear, self._layer, self._layer]
        nested = [self._sum, self._shared, self._scan, self._wrapped, self._feedback]
        statements = [
            self._pick(*nested)(depth + 1)
            if depth < 2 and self.random.random() < 0.25 / (1 + depth)
            else self._pick(*plain)()
            for _ in range(self.random.integers(*[(5, 12), (2, 7), (1, 3)][depth]))
        ]
        return lambda psi, ops: functools.reduce(
            lambda x, f: f(x, ops), statements, psi
        )

    def _gate(self, sites=None):
        sites, wires = sites or self._sites(), string.ascii_lowercase[: len(self.shape)]
        extents = [self.shape[site] for site in sites]
        number = self._operator(2 * extents, math.prod(extents))
        old, new = "".join(wires[site] for site in sites), "ABC"[: len(sites)]
        result = wires.translate(str.maketrans(old, new))

        def by_einsum(einsum, psi, ops):
            return einsum(f"{new}{old},{wires}->{result}", ops[number], psi)

        def by_tensordot(psi, ops):
            axes = range(len(sites))
            moved = jnp.tensordot(psi, ops[number].conj(), (sites, list(axes)))
            return jnp.moveaxis(moved, [axis - len(sites) for axis in axes], sites)

        return self._pick(
            functools.partial(by_einsum, jnp.einsum),
            functools.partial(by_einsum, self._contract),
            by_tensordot,
            jax.jit(by_tensordot),
        )

    def _layer(self):
        """Steps on a few axes, which are likely to merge."""
        sites = self.random.choice(len(self.shape), 3, replace=False).tolist()
        steps = [self._gate([site]) for site in sites]
        steps += [self._by_slices(sites[:2]), self._gate(sites[1:])]
        return lambda psi, ops: functools.reduce(lambda x, f: f(x, ops), steps, psi)

    def _matmul(self):
        """Two neighbouring axes are joined, brought to the front and multiplied."""
        site = self.random.integers(len(self.shape) - 1)
        before, side = (
            math.prod(self.shape[:site]),
            math.prod(self.shape[site : site + 2]),
        )
        number = self._operator((side, side), side)

        def apply(psi, ops):
            x = psi.reshape(before, side, -1).transpose(1, 0, 2).reshape(side, -1)
            x = (ops[number] @ x).reshape(side, before, -1)
            return x.transpose(1, 0, 2).reshape(self.shape)

        return apply

    def _mpo(self):
        """A bond opens at one site and closes at another."""
        first, second = self.random.choice(len(self.shape), 2, replace=False).tolist()
        bond, m, n = self._pick(1, 2, 3), self.shape[first], self.shape[second]
        left = self._operator((m, m, bond), m)
        right = self._operator((n, bond, n), n * bond)

        def apply(psi, ops):
            x = jnp.moveaxis(jnp.tensordot(psi, ops[left], (first, 0)), -2, first)
            x = jnp.tensordot(x, ops[right], ((second, x.ndim - 1), (0, 1)))
            return jnp.moveaxis(x, -1, second)

        return apply

    def _diagonal(self):
        sites, axes = self._sites(), list(range(len(self.shape)))
        number = self._operator([self.shape[site] for site in sites], 1)
        return lambda psi, ops: jnp.einsum(ops[number], sites, psi, axes, axes)

    def _mixed(self):
        """A map without a dot merges only where dots act on the same axes."""
        sites = self.random.choice(len(self.shape), 2, replace=False).tolist()
        steps = [self._by_slices(sites), self._gate(sites)]
        first, second = steps[:: self._pick(1, -1)]
        return lambda psi, ops: second(first(psi, ops), ops)

    def _by_slices(self, sites=None):
        """A map on one or two axes that is written without a dot, or round one."""
        a, b = sites or self.random.choice(len(self.shape), 2, replace=False).tolist()
        m, n = self.shape[a], self.shape[b]
        factor, matrix = self._operator((), 1), self._operator((n, n), n)
        order, shift = self.random.permutation(m), int(self.random.integers(1, 4))
        index, last = int(self.random.integers(m)), (slice(None),) * a

        def controlled(change, psi, ops):
            parts = list(jnp.unstack(psi, axis=a))
            parts[index] = change(parts[index], ops)
            return jnp.stack(parts, a)

        def updated(change, psi, ops):
            new = self._apart(change(psi[*last, index], ops))
            return psi.astype(new.dtype).at[*last, index].set(new)

        def traced(ops):
            return (abs(ops[factor]) * 8).astype(int) % m

        target = b - (b > a)
        change = self._pick(
            lambda x, _: jnp.roll(x, shift, target),
            lambda x, _: -jnp.flip(x, target),
            lambda x, ops: x * ops[factor],
            lambda x, ops: 0.6 * x + ops[factor] * jnp.flip(x, target),
            lambda x, ops: jnp.moveaxis(
                jnp.tensordot(ops[matrix], x, (1, target)), 0, target
            ),
        )
        mask = (np.arange(m) == index).reshape(m, *[1] * (len(self.shape) - a - 1))
        return self._pick(
            *[functools.partial(form, change) for form in (controlled, updated)] * 3,
            lambda psi, _: jnp.take(psi, order, a),
            lambda psi, _: psi.at[*last, index].multiply(-0.5),
            lambda psi, _: psi.at[*last, index].add(0.5 * psi[*last, 0]),
            lambda psi, _: jnp.where(mask, jnp.flip(psi, b), psi),
            lambda psi, _: jnp.concatenate(jnp.split(psi, [index], a)[::-1], a),
            lambda psi, ops: jnp.roll(psi, traced(ops), a),
            lambda psi, ops: psi.at[*last, traced(ops)].set(-psi[*last, traced(ops)]),
        )

    def _broadcast(self):
        sites = self._sites()
        shape = [n if site in sites else 1 for site, n in enumerate(self.shape)]
        number = self._operator(shape, 1)
        return self._pick(
            lambda psi, ops: psi * ops[number],
            lambda psi, ops: psi / (1 + abs(ops[number] * np.ones((), self.width))),
        )

    def _not_linear(self):
        """These look like gates."""
        site, number = int(self.random.integers(len(self.shape))), self._operator((), 1)
        first = (*[slice(None)] * site, 0)
        return self._pick(
            lambda psi, ops: jnp.flip(psi, site) + ops[number],
            lambda psi, _: psi.at[first].set(1),
            lambda psi, _: psi.at[first].set(psi[first].conj()),
            lambda psi, _: psi.at[first].multiply(1 / (1 + abs(psi[first]) ** 2)),
            lambda psi, _: jnp.flip(psi, site) * jnp.tanh(psi.ravel()[3].real),
            lambda psi, _: jnp.where(jnp.arange(psi.shape[-1]) > 0, psi, 0.5),
        )

    def _view(self):
        """After a transpose, the shape need not have a part in common with the old."""
        order = self.random.permutation(len(self.shape))
        return self._pick(
            lambda psi, _: psi.conj(),
            lambda psi, _: psi.transpose(order).reshape(self.shape),
            lambda psi, _: psi[None].reshape(self.shape[0], -1).T.reshape(self.shape),
        )

    def _sum(self, depth):
        left, right, factor = self._block(depth), self._gate(), self._operator((), 1)
        return self._pick(
            lambda psi, ops: left(psi, ops) + right(psi, ops),
            lambda psi, ops: left(psi, ops) - 0.5 * right(psi, ops),
            lambda psi, ops: ops[factor] * right(psi, ops) + left(psi, ops),
        )

    def _shared(self, depth):
        first, second = self._block(depth), self._block(depth)
        return lambda psi, ops: second(x := first(psi, ops), ops) - x

    def _scan(self, depth):
        body = self._block(depth)

        def apply(psi, ops):
            psi = psi.astype(jnp.result_type(psi, *ops))
            return lax.scan(lambda x, _: (body(x, ops), None), psi, length=2)[0]

        return apply

    def _wrapped(self, depth):
        return self._pick(jax.checkpoint, jax.jit)(self._block(depth))

    def _feedback(self, _):
        """An observable of the state scales the operator of the next one."""
        first, second, gate = self._observable(), self._observable(), self._gate()

        def apply(psi, ops):
            weight = 1 + jnp.mean(abs(first(psi, psi, ops)) ** 2)
            weight = 1 + jnp.mean(abs(second(psi, psi, [x / weight for x in ops])) ** 2)
            return gate(psi, [x / weight for x in ops])

        return apply

    def _observable(self):
        gates = [
            self._pick(self._gate, self._diagonal, self._by_slices, self._broadcast)()
            for _ in range(self._pick(0, 1, 1, 2))
        ]
        kept, diagonal = self._pick([], [], self._sites()), self._pick(False, True)
        is_overlap, size = self.random.random() < 0.2, math.prod(self.shape)
        rows = list(range(len(self.shape)))
        columns = [a + len(rows) * (a in kept and not diagonal) for a in rows]
        out = [*dict.fromkeys([*kept, *(columns[a] for a in kept)])]

        def observe(phi, psi, ops):
            moved = functools.reduce(lambda x, gate: gate(x, ops), gates, phi)
            bra = psi if is_overlap else phi
            if not kept:
                return jnp.vdot(bra, moved) / size
            return jnp.einsum(moved, rows, bra.conj(), columns, out) / size

        return observe

    def _measurement(self):
        """Some axes' probabilities, perhaps after a unitary, or a mean over them."""
        sites, size = sorted(self._sites()), math.prod(self.shape)
        others = tuple(a for a in range(len(self.shape)) if a not in sites)
        extents = [self.shape[site] for site in sites]
        unitary = np.linalg.qr(self._array(2 * extents[:1], self.is_complex))[0]
        signs = self.random.choice([-1, 1], math.prod(extents)).astype(self.width)
        is_rotated, is_averaged = self.random.random(2) < 0.6
        squared = self._pick(
            lambda x: abs(x) ** 2,
            lambda x: x.real**2 + x.imag**2,
            lambda x: (x * x.conj()).real,
        )

        def observe(phi, *_):
            if is_rotated:
                phi = jnp.tensordot(unitary, phi, (1, sites[0]))
                phi = jnp.moveaxis(phi, 0, sites[0])
            p = squared(phi).sum(others)
            # A mean may cancel, so the offset keeps its tolerance that of its terms.
            return p.ravel() @ signs / size + 2 if is_averaged else p / size

        return observe
