"""Draws a case, and its arrays, from a seed and an index."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from tests.helpers import FAMILIES, FLOATS

# A kernel takes far longer to compile than a plan or a dot does.
ROUTES = {"auto": 0.35, "cutensor": 0.4, "kernel": 0.1, "xla": 0.15}
INTEGERS = ["bool", "int8", "uint8", "int32", "uint32", "int64"]
MAPPED = "Z"  # The mode that `vmap` adds.

_EXTENTS = [1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33, 64]
_LARGE_BYTES = 100e6  # On an H200, `Target.is_modest` ends just below.


@dataclasses.dataclass(frozen=True)
class Case:
    """A call of `contract`, under `vmap` if it has `in_axes`, and then perhaps `vjp`.

    Its `shapes` include the mapped axes, and its `subscripts` do not. If it names a
    `family` of kernels, the other gets only the pairs that this one does not serve.
    """

    subscripts: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    conjugate: tuple[bool, ...]
    route: str = "auto"
    precision: str | None = None
    preferred: str | None = None
    optimize: str | tuple[tuple[int, ...], ...] = "auto"
    max_intermediate_bytes: int | None = None
    in_axes: tuple[int | None, ...] | None = None
    has_vjp: bool = False
    has_non_finite: bool = False
    is_large: bool = False
    family: str | None = None
    seed: int = 0
    index: int = 0

    @property
    def dtype(self):
        return jnp.dtype(self.preferred or jnp.result_type(*self.dtypes))

    @property
    def terms(self):
        """The modes of each operand and then of the result, with the mapped one."""
        inputs, output = self.subscripts.split("->")
        terms = [*inputs.split(","), output]
        if self.in_axes is None:
            return terms
        return [
            term if axis is None else term[:axis] + MAPPED + term[axis:]
            for term, axis in zip(terms, (*self.in_axes, 0), strict=True)
        ]

    @property
    def extents(self):
        extents = {}
        for term, shape in zip(self.terms[:-1], self.shapes, strict=True):
            for mode, size in zip(term, shape, strict=True):
                if extents.get(mode, 1) == 1:
                    extents[mode] = size
        return extents

    @property
    def differentiated(self):
        """The positions of the operands that get a cotangent."""
        return [i for i, d in enumerate(self.dtypes) if self.has_vjp and d in FLOATS]


def draw(seed, index, *, allow_large=False):
    """Large cases take the place of a few small ones. The others stay the same."""
    rng = np.random.default_rng([seed, index])
    route = str(rng.choice(list(ROUTES), p=list(ROUTES.values())))
    is_large = rng.random() < 0.035 and route == "auto" and allow_large
    case = _large(rng) if is_large else _small(rng, route)
    if is_large or route == "kernel":
        family = _pick(rng, [*FAMILIES, *[None] * is_large])
        case = dataclasses.replace(case, family=family)
    return dataclasses.replace(case, route=route, seed=seed, index=index)


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _shuffled(rng, modes):
    return "".join(rng.permutation(list(modes)))


def _coins(rng, count):
    return tuple((rng.random(count) < 0.5).tolist())


def _small(rng, route):
    counts = [2] * 7 + [3] if route == "kernel" else [1, 2, 2, 2, 2, 2, 3, 3, 3, 4]
    count = _pick(rng, counts)
    dtypes, preferred = _types(rng, count)
    is_inexact = any(dtype in FLOATS for dtype in (*dtypes, preferred))
    is_all_floats = set(dtypes) <= set(FLOATS)
    is_sliced = count > 2 and rng.random() < 0.25

    terms, output = _subscripts(rng, count)
    volume = 2**10 if is_sliced else 2**17 if count == 2 and is_all_floats else 2**13
    extents = _extents(rng, terms, output, volume)
    shapes = _shapes(rng, terms, extents)
    in_axes = None
    if rng.random() < 0.3:
        shapes, in_axes = _mapped(rng, shapes)

    # XLA may turn a product with False, or with an empty sum, into a finite zero.
    is_empty = any(0 in shape for shape in shapes)
    has_non_finite = is_all_floats and not is_empty and rng.random() < 0.15
    precisions = [None, "default", "high", "highest", "highest"]
    if is_inexact:
        precisions.append("F32_F32_F32")
    if is_inexact and route in ("cutensor", "kernel") and not is_empty:
        precisions += ["TF32_TF32_F32", "TF32_TF32_F32_X3"]  # XLA's CPU has neither.
    return Case(
        subscripts=f"{','.join(terms)}->{output}",
        shapes=shapes,
        dtypes=dtypes,
        conjugate=_coins(rng, count),
        precision=_pick(rng, precisions),
        preferred=preferred,
        optimize=_path(rng, count) if has_non_finite or rng.random() < 0.5 else "auto",
        max_intermediate_bytes=_pick(rng, [16, 64, 200]) if is_sliced else None,
        in_axes=in_axes,
        has_vjp=bool(set(dtypes) & set(FLOATS)) and rng.random() < 0.3,
        has_non_finite=has_non_finite,
    )


def _types(rng, count):
    alike = [_pick(rng, FLOATS)]
    pool = _pick(rng, [alike] * 5 + [FLOATS] * 4 + [FLOATS + INTEGERS] * 2 + [INTEGERS])
    dtypes = tuple(_pick(rng, pool) for _ in range(count))
    if rng.random() < 0.75:
        return dtypes, None
    if any("complex" in dtype for dtype in dtypes):
        return dtypes, _pick(rng, ["complex64", "complex128"])
    return dtypes, _pick(rng, [*FLOATS, *["int64"] * 4 * (pool is INTEGERS)])


def _subscripts(rng, count):
    terms, output = [""] * count, ""
    for mode in "abcdefg"[: _pick(rng, [0, 1, 2, 3, 3, 4, 4, 4, 5, 5, 6, 7])]:
        sharers = min(count, _pick(rng, [1, 1, 1, 2, 2, 2, 3]))
        for owner in rng.choice(count, sharers, replace=False):
            terms[owner] += mode * (2 if rng.random() < 0.06 else 1)
        output += mode * (rng.random() < (0.85 if sharers == 1 else 0.25))
    return [_shuffled(rng, term) for term in terms], _shuffled(rng, output)


def _extents(rng, terms, output, volume):
    """Neither the loop over all the modes nor any operand exceeds `volume`."""
    modes = sorted(set("".join(terms)))
    extents = {mode: _pick(rng, _EXTENTS) for mode in modes}
    summed = [mode for mode in modes if mode not in output]
    long = _pick(rng, summed) if summed and rng.random() < 0.15 else None
    if long:
        extents[long] = int(rng.integers(200, 5000))
    while max(math.prod(map(extents.get, t)) for t in (modes, *terms)) > volume:
        mode = max(modes, key=lambda m: extents[m] / (200 if m == long else 1.01) - 1)
        mode = mode if extents[mode] > 1 else long
        extents[mode] = (extents[mode] + 1) // 2
    if modes and rng.random() < 0.04:
        extents[_pick(rng, modes)] = 0
    return extents


def _shapes(rng, terms, extents):
    shapes = []
    for term in terms:
        broadcast = _pick(rng, term) if term and rng.random() < 0.12 else None
        shapes.append(tuple(1 if m == broadcast else extents[m] for m in term))
    return tuple(shapes)


def _mapped(rng, shapes):
    length, surely = _pick(rng, [0, 1, *[2, 3, 4, 5] * 4]), rng.integers(len(shapes))
    in_axes = tuple(
        int(rng.integers(len(shape) + 1)) if i == surely or rng.random() < 0.5 else None
        for i, shape in enumerate(shapes)
    )
    shapes = tuple(
        shape if axis is None else (*shape[:axis], length, *shape[axis:])
        for shape, axis in zip(shapes, in_axes, strict=True)
    )
    return shapes, in_axes


def _path(rng, count):
    steps = (rng.choice(left, 2, replace=False) for left in range(count, 1, -1))
    return tuple(tuple(step.tolist()) for step in steps) or ((0,),)


def _large(rng):
    """A small operand on a large one. Its few modes let XLA compile it quickly."""
    if rng.random() < 0.35:  # Limited by arithmetic, which is for cuTENSOR.
        summed, new, batch, sizes = "st", "no", "", [15, 16, 17]
        dtype = _pick(rng, ["float64", "complex64", "complex128"])
    else:  # Limited by memory, which is for the kernels.
        summed, new = _pick(rng, [("s", "n"), ("st", "n"), ("st", "no")])
        batch, sizes = _pick(rng, ["", "", "", "z"]), [2, 3, 4, 5]
        dtype = _pick(rng, [*FLOATS, "float64", "complex64", "complex128"])
    extents = {mode: _pick(rng, sizes) for mode in summed + new + batch}
    large = _shuffled(rng, "ab" + summed + batch)
    small = _shuffled(rng, summed + new + batch)
    output = large.replace("s", new).replace("t", "")
    if rng.random() < 0.4:
        output = _shuffled(rng, output)

    dtypes = dtype, _pick(rng, [dtype, dtype, "float32"])
    extents |= {"a": _pick(rng, [96, 250, 512, 1001]), "b": 1}
    moved = sum(math.prod(map(extents.get, term)) for term in (large, output))
    extents["b"] = math.ceil(_LARGE_BYTES / (moved * jnp.dtype(dtype).itemsize))
    extents["b"] += -extents["b"] % _pick(rng, [1, 8])

    order = _pick(rng, [1, -1])
    terms = (large, small)[::order]
    return Case(
        subscripts=f"{','.join(terms)}->{output}",
        shapes=tuple(tuple(map(extents.get, term)) for term in terms),
        dtypes=dtypes[::order],
        conjugate=_coins(rng, 2),
        precision=_pick(rng, ["default", "highest"]),
        has_vjp=jnp.dtype(dtype).itemsize >= 8 and rng.random() < 0.3,
        is_large=True,
    )


def arrays(case):
    """The operands, and a cotangent if the case needs one."""
    rng = np.random.default_rng([case.seed, case.index, 1])
    is_exact = case.dtype.name not in FLOATS
    operands = [
        _values(rng, shape, jnp.dtype(dtype), is_exact)
        for shape, dtype in zip(case.shapes, case.dtypes, strict=True)
    ]
    for _ in range(rng.integers(1, 4) * case.has_non_finite):
        operand = _pick(rng, operands)
        part = _pick(rng, [operand.real, operand.imag][: 1 + np.iscomplexobj(operand)])
        part[tuple(map(rng.integers, part.shape))] = _pick(
            rng, [np.inf, -np.inf, np.nan]
        )
    if not case.has_vjp:
        return operands, None
    shape = tuple(map(case.extents.get, case.terms[-1]))
    return operands, _values(rng, shape, case.dtype, is_exact)


def _values(rng, shape, dtype, is_exact):
    """Floats are of either sign and near 1 in size, so that every term matters."""

    def signed():
        values = rng.uniform(-1, 1, shape)
        return values + np.copysign(0.5, values)

    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.3)
    if dtype.kind in "iu":  # Exact results get numbers that no float holds, and wrap.
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        low, high = (low, high) if is_exact else (max(low, -2), 2)
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
    return np.array(signed() + 1j * signed() if dtype.kind == "c" else signed(), dtype)
