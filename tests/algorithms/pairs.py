"""Pairs and tilings for the kernels, and the check of a plan against NumPy."""

import dataclasses
import functools
import math
import string

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutensor import _dtypes, _shim
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.tiled.plan import Plan
from jax_cutensor._algorithms.tiled.tiling import Tiling
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair, Tensor
from tests.helpers import (
    FLOATS,
    operands,
    reference,
    widen,
)


def draw_pair(rng):
    """Up to four modes of each kind, in any order, with 400,000 terms at most."""
    while True:
        modes = iter(string.ascii_letters)
        batch, rows, columns, terms = (
            [next(modes) for _ in range(rng.choice(counts))]
            for counts in ([0, 0, 1, 2], [0, 1, 2, 3, 4], [0, 1, 2, 3], [0, 1, 1, 2, 4])
        )
        sizes = rng.choice(
            [[2, 2, 4, 8, 64], [2, 3, 5, 6, 7, 12, 37, 131], [2, 3, 1009]]
        )
        extents = {m: rng.choice(sizes) for m in batch + rows + columns + terms}
        if 2_000 < math.prod(extents.values()) < 400_000:
            break
    dtypes = [jnp.dtype(rng.choice(FLOATS))] * 2
    if rng.random() < 0.4:
        dtypes[1] = jnp.dtype(rng.choice(FLOATS))
    out = np.dtype(jnp.promote_types(*dtypes))
    dtypes.append(
        rng.choice([out] * 4 + [_dtypes.real_part(out), np.promote_types(out, "f")])
    )

    def tensor(modes, dtype, may_conjugate):
        modes = "".join(rng.sample(modes, len(modes)))
        conjugate = may_conjugate and dtype.kind == "c" and rng.random() < 0.4
        return Tensor(modes, tuple(extents[m] for m in modes), dtype, conjugate)

    return Pair(
        tensor(batch + rows + terms, dtypes[0], True),
        tensor(batch + columns + terms, dtypes[1], True),
        tensor(batch + rows + columns, dtypes[2], False),
        rng.choice(["default", "highest"]),
    ).canonical()


def check(pair, plan):
    # The host build would not notice what only NVIDIA's assembler refuses.
    assert compiler._image(plan.launch(pair).variant, plan.architecture)
    arrays = operands(
        *zip(*((t.shape, t.dtype) for t in pair.tensors[:2]), strict=True)
    )
    result = jax.jit(functools.partial(plan.emit, pair, name="pair"))(*arrays)
    conjugate = pair.lhs.conjugate, pair.rhs.conjugate
    expected = reference(str(pair.subscripts), *arrays, conjugate=conjugate)
    expected = expected if pair.out.is_complex else expected.real
    terms = pair.size(pair.summed_modes)
    rounding = {"tf32": 2e-3, "float32": 2e-6, "float64": 1e-14}[plan.arithmetic(pair)]
    np.testing.assert_allclose(
        widen(result),
        expected,
        rtol=float(jnp.finfo(pair.out.dtype).eps),
        atol=5 * rounding * math.sqrt(terms),
        err_msg=f"{pair} by {plan!r}",
    )


def hardware():
    return Hardware.of(_shim.local_gpu())


def plan_of(tiling, **changes):
    return Plan(dataclasses.replace(tiling, **changes), f"sm_{hardware().capability}")


def pair_of(subscripts, extents, dtype):
    terms = subscripts.replace("->", ",").split(",")
    tensors = (Tensor(t, tuple(map(extents.get, t)), jnp.dtype(dtype)) for t in terms)
    return Pair(*tensors, "default")


def by_hand(tile, workers, **fields):
    flags = dict.fromkeys(
        ["on_tensor_cores", "is_resident", "is_split", "is_staged"], False
    )
    return plan_of(Tiling(tile, workers, threads=128, **flags | fields))
