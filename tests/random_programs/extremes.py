"""Programs in 32 bits whose operators are not unitary, and results are tiny or huge.

The reference is the same program in 64 bits, without `accelerate`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import accelerate
from tests.helpers import checking_for_free, merged_away, widen

_QUBITS = 18
_MOST_BITS = 40  # Every state of the program is within this many bits of 1.
_MOST_RATIO = 16  # Of `accelerate`'s error to plain JAX's.
_EPS = float(np.finfo("float32").eps)


def _gate(matrix, psi, qubit):
    x = psi.reshape(2**qubit, len(matrix), -1)
    return jnp.einsum("st,atb->asb", matrix, x).ravel()


class Program:
    """A chain, a sum, and observables. Its state is followed as it is drawn."""

    def __init__(self, seed):
        self._random = rng = np.random.default_rng(seed)
        self._dtype = np.dtype(rng.choice(["float32", "complex64"]))
        self._qubits = rng.choice(_QUBITS - 1, rng.integers(2, 12), replace=False)
        self._state = self._scaled(self._normal(2**_QUBITS), self._bits())
        self.arguments, self._chain = [self._state], []
        for _ in range(rng.integers(8, 20)):
            qubit, matrix = self._draw()
            self._chain.append((qubit, self._add(self._apply(matrix, qubit))))
            if np.linalg.cond(matrix) < 1e3 and rng.random() < 0.3:
                inverse = np.linalg.inv(matrix)
                self._chain.append((qubit, self._add(self._apply(inverse, qubit))))
        qubit, matrix = self._draw()
        matrix = self._scaled(matrix, self._bits())
        factor = np.float32(1 / np.linalg.norm(widen(matrix)))
        self._sum = qubit, self._add(matrix), self._add(factor)
        is_unitary = rng.random() < 0.5
        self._observables = [
            (qubit, self._add(np.linalg.qr(x)[0] if is_unitary else x))
            for qubit, x in (self._draw(self._qubits[:2]) for _ in range(4))
        ]

    def run(self, *arrays):
        psi = arrays[0]
        for qubit, number in self._chain:
            psi = _gate(arrays[number], psi, qubit)
        qubit, number, factor = self._sum
        total = psi + arrays[factor] * _gate(arrays[number], psi, qubit)

        def moved(qubit, number):
            return _gate(arrays[number], total, qubit)

        # Each is read beside a norm, since any order of a sum rounds it by that much.
        norms = [jnp.vdot(moved(*x), moved(*x)).real for x in self._observables[:1]]
        terms = [jnp.vdot(total, moved(*x)) for x in self._observables]
        return total, norms, jnp.stack([*terms, jnp.vdot(total, total)])

    def _add(self, x):
        self.arguments.append(x if x.ndim == 0 else x.astype(self._dtype))
        return len(self.arguments) - 1

    def _bits(self):
        return self._random.uniform(-_MOST_BITS, _MOST_BITS)

    def _normal(self, *shape):
        real, imaginary = self._random.standard_normal((2, *shape))
        return real + 1j * imaginary if self._dtype.kind == "c" else real

    def _scaled(self, x, bits):
        return (x * (2**bits / np.linalg.norm(x))).astype(self._dtype)

    def _draw(self, qubits=None):
        """A qubit, and an operator with a full, a graded or a deficient spectrum."""
        rng = self._random
        side = rng.choice([2, 2, 4])
        u, values, vh = np.linalg.svd(self._normal(side, side))
        graded, deficient = np.geomspace(1, 0.03, side), np.arange(side) < side // 2
        values = (values, values, graded, deficient)[rng.integers(4)]
        matrix = np.diag(values) if rng.random() < 0.15 else (u * values) @ vh
        return int(rng.choice(self._qubits if qubits is None else qubits)), matrix

    def _apply(self, matrix, qubit):
        """Scales the operator, so that the next state has a new random size."""
        state = (matrix @ widen(self._state).reshape(2**qubit, len(matrix), -1)).ravel()
        if np.linalg.norm(state) < 1e-2 * np.linalg.norm(widen(self._state)):
            return np.eye(len(matrix))  # Little but rounding would be left.
        factor = 2 ** self._bits() / np.linalg.norm(state)
        self._state = factor * state
        return factor * matrix


@checking_for_free()
def check(seed):
    """Compares errors in values and gradients, and returns the pairs merged away.

    Every third seed is also accelerated after it is differentiated.
    """
    program = Program(seed)
    narrow = program.arguments
    wide = list(map(widen, narrow))
    # Each result is weighted by its size, so that the gradients are in range too.
    weights = jax.tree.map(
        lambda x: np.conj(x) / np.linalg.norm(x) ** 2, jax.jit(program.run)(*wide)
    )

    def with_gradients(function):
        def run(*arrays):
            results, pullback = jax.vjp(function, *arrays)
            like = jax.tree.map(lambda x, y: x.astype(y.dtype), weights, results)
            return results, pullback(like)

        return run

    plain = with_gradients(program.run)
    exact = jax.tree.leaves(jax.jit(plain)(*wide))

    def errors(function):
        found = jax.tree.leaves(jax.jit(function)(*narrow))
        return np.array(
            [
                np.linalg.norm(widen(x) - y) / np.linalg.norm(y)
                for x, y in zip(found, exact, strict=True)
            ]
        )

    allowed = _MOST_RATIO * np.maximum(errors(plain), 4 * _EPS)
    assert np.all(np.isfinite(allowed))
    inside = with_gradients(accelerate(program.run))
    for function in (inside, accelerate(plain))[: 1 + (seed % 3 == 0)]:
        np.testing.assert_array_less(errors(function), allowed)
    return merged_away(accelerate(program.run), *narrow)
