"""`svd`, `qr`, `eigh` and `funm` of a tensor, in einsum notation."""

import functools
from collections.abc import Callable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_cutensor import _dtypes, _meshes
from jax_cutensor._algorithms.solvers.batches import times
from jax_cutensor._api import arguments
from jax_cutensor._factorise import bipartition, keywords, matrices
from jax_cutensor._factorise.bipartition import Bipartition
from jax_cutensor._factorise.leading import WHOLE, Part, Powers
from jax_cutensor._factorise.numerics import hermitian_part, nan_if
from jax_cutensor._factorise.truncation import Truncation


@overload
def svd(
    subscripts: str,
    tensor: ArrayLike,
    /,
    rank: int | None = None,
    cutoff: ArrayLike | None = None,
    *,
    absorb: str | tuple[float, float] | None = None,
    max_discarded: ArrayLike | None = None,
    multiplet_tolerance: ArrayLike | None = None,
    return_discarded: Literal[False] = False,
) -> tuple[Array, Array, Array]: ...


@overload
def svd(
    subscripts: str,
    tensor: ArrayLike,
    /,
    rank: int | None = None,
    cutoff: ArrayLike | None = None,
    *,
    absorb: str | tuple[float, float] | None = None,
    max_discarded: ArrayLike | None = None,
    multiplet_tolerance: ArrayLike | None = None,
    return_discarded: Literal[True],
) -> tuple[Array, Array, Array, Array]: ...


def svd(
    subscripts: str,
    tensor: ArrayLike,
    /,
    rank: int | None = None,
    cutoff: ArrayLike | None = None,
    *,
    absorb: str | tuple[float, float] | None = None,
    max_discarded: ArrayLike | None = None,
    multiplet_tolerance: ArrayLike | None = None,
    return_discarded: bool = False,
) -> tuple[Array, ...]:
    """The singular value decomposition of a tensor, which may be truncated.

    With a small `rank`, it computes little more than the values that it keeps. Its
    derivatives are those of the truncated factors. To multiply a factor by the values,
    use `absorb`, whose first derivatives are exact even at equal or zero values, unless
    the cut passes through those.

    Args:
      subscripts: the tensor's labels and those of the two factors, as in
        `"asb->asx,xb"`. The one new label, here `x`, is the bond between the factors.
        Each other label goes to one factor, whose axes come in the order written.
      tensor: a real or complex array.
      rank: the most singular values to keep. It sets the bond dimension, so under `jit`
        it must be static.
      cutoff: a number from 0 to 1. Values below this fraction of the largest become
        zero, and so do their vectors. The shapes do not change. If it is traced and out
        of range, the results are NaN.
      absorb: two powers `(p, q)`, for the factors `u * s**p` and `s**q * vh`. `"left"`
        is `(1, 0)`, `"right"` is `(0, 1)` and `"both"` is `(0.5, 0.5)`. A value of zero
        stays zero under a negative power.
      max_discarded: a number from 0 to 1. The least values become zero, as under
        `cutoff`, for as long as the discarded weight stays within it.
      multiplet_tolerance: a number from 0 to 1. Neighbouring values that differ by at
        most this fraction are a multiplet. If the truncation would split one, all its
        values become zero, unless that would leave none.
      return_discarded: whether to return the discarded weight too.

    Returns:
      `(u, s, vh)`, with the singular values `s` in descending order. The phases are
      fixed: in each vector of `u`, the first entry within 1% of the largest is real and
      positive. With `return_discarded`, a fourth result is the discarded weight: the
      sum of the dropped values' squares, divided by the sum of all the squares.

    Raises:
      ValueError: if the subscripts do not fit the tensor, or a keyword is out of
        range.
      TypeError: if an argument has the wrong type, or `rank` or `absorb` is traced.

    Example:
      >>> t = jnp.diag(jnp.array([1.0, 4.0, 2.0, 2.0])).reshape(2, 2, 4)
      >>> u, s, vh, lost = svd("asb->asx,xb", t, rank=3, return_discarded=True)
      >>> u.shape, vh.shape
      ((2, 2, 3), (3, 4))
      >>> s.round().tolist(), round(float(lost), 3)
      ([4.0, 2.0, 2.0], 0.04)
    """
    tensor, parts = _read(subscripts, tensor, 2)
    results: tuple[Array, ...] = _svd(
        parts,
        keywords.read_rank(rank),
        keywords.read_absorb(absorb),
        keywords.read_flag(return_discarded),
        tensor,
        keywords.read_truncation(cutoff, max_discarded, multiplet_tolerance),
    )
    return results


def qr(subscripts: str, tensor: ArrayLike, /) -> tuple[Array, Array]:
    """The thin QR decomposition of a tensor.

    It can be differentiated whatever the matrix's shape, even if it is rank-deficient.

    Args:
      subscripts: the tensor's labels and those of the two factors, as in
        `"asb->asx,xb"`. The one new label is the bond, as in `svd`.
      tensor: a real or complex array.

    Returns:
      `(q, r)`, where `q` is an isometry. As a matrix, `r` is upper triangular, and its
      diagonal is real and not negative.

    Raises:
      ValueError: if the subscripts do not fit the tensor.
      TypeError: if `subscripts` is not a string, or `tensor` is not an array.

    Example:
      >>> q, r = qr("asb->asx,xb", jnp.ones((2, 2, 1)))
      >>> q.shape, r.round().tolist()
      ((2, 2, 1), [[2.0]])
    """
    tensor, parts = _read(subscripts, tensor, 2)
    results: tuple[Array, Array] = _qr(parts, tensor)
    return results


@overload
def eigh(
    subscripts: str,
    tensor: ArrayLike,
    /,
    rank: int | None = None,
    *,
    multiplet_tolerance: ArrayLike | None = None,
    return_discarded: Literal[False] = False,
) -> tuple[Array, Array]: ...


@overload
def eigh(
    subscripts: str,
    tensor: ArrayLike,
    /,
    rank: int | None = None,
    *,
    multiplet_tolerance: ArrayLike | None = None,
    return_discarded: Literal[True],
) -> tuple[Array, Array, Array]: ...


def eigh(
    subscripts: str,
    tensor: ArrayLike,
    /,
    rank: int | None = None,
    *,
    multiplet_tolerance: ArrayLike | None = None,
    return_discarded: bool = False,
) -> tuple[Array, ...]:
    """The eigenvalues and eigenvectors of a Hermitian tensor, which may be truncated.

    For a function of the matrix, use `funm`, whose derivatives are exact even where
    eigenvalues are equal.

    Args:
      subscripts: the tensor's labels and those of the eigenvectors, as in
        `"abcd->abx"`. The one new label, here `x`, numbers the eigenvectors. The other
        labels after `->`, as written there, are the matrix's rows. The tensor's
        remaining labels, in order, are its columns.
      tensor: a real or complex array. Only its Hermitian part is read.
      rank: the most eigenvalues to keep, which are those of largest magnitude. Under
        `jit` it must be static.
      multiplet_tolerance: as in `svd`. It compares the eigenvalues' magnitudes.
      return_discarded: whether to return the discarded weight too.

    Returns:
      `(w, v)`, with the eigenvalues `w` in ascending order. The phases of the
      eigenvectors `v` are fixed as in `svd`. With `return_discarded`, a third result is
      the discarded weight, as in `svd`.

    Raises:
      ValueError: if the subscripts do not fit the tensor or do not make it a square
        matrix, or `rank` is less than 1.
      TypeError: if an argument has the wrong type, or `rank` is traced.

    Example:
      >>> t = jnp.diag(jnp.array([1.0, -4.0, 2.0, 0.5])).reshape(2, 2, 2, 2)
      >>> w, v = eigh("abcd->abx", t, rank=2)
      >>> w.round().tolist(), v.shape
      ([-4.0, 2.0], (2, 2, 2))
    """
    tensor, parts = _read(subscripts, tensor, 1)
    _require_square("eigh", subscripts, parts)
    results: tuple[Array, ...] = _eigh(
        parts,
        keywords.read_rank(rank),
        keywords.read_flag(return_discarded),
        tensor,
        keywords.read_truncation(None, None, multiplet_tolerance),
    )
    return results


def funm(
    subscripts: str, tensor: ArrayLike, function: Callable[[Array], ArrayLike], /
) -> Array:
    """A function of a Hermitian tensor, such as its exponential or its square root.

    It is `(v * function(w)) @ v.conj().T` for the eigenvalues `w` and eigenvectors `v`,
    but its first and second derivatives are exact even where eigenvalues are equal.

    Args:
      subscripts: the tensor's labels and those of the matrix's rows, as in
        `"abcd->ab"`. The tensor's remaining labels, in order, are the columns.
      tensor: a real or complex array. Only its Hermitian part is read.
      function: it maps one real number to a real or complex one. It may use traced
        values, such as a time step, and can be differentiated in those too.

    Returns:
      An array with the tensor's axes. It is complex if the tensor or the function is.

    Raises:
      ValueError: if the subscripts do not fit the tensor or do not make it a square
        matrix, or `function` does not return one number.
      TypeError: if an argument has the wrong type.

    Example:
      >>> flip = jnp.array([[0.0, 1.0], [1.0, 0.0]])
      >>> gate = funm("ab->a", flip, lambda w: jnp.exp(-0.5j * jnp.pi * w))
      >>> abs(gate).round().tolist()
      [[0.0, 1.0], [1.0, 0.0]]
    """
    tensor, parts = _read(subscripts, tensor, 0)
    _require_square("funm", subscripts, parts)
    function, tensor = keywords.read_function(function), jnp.asarray(tensor)
    # Under a `jit` of its own, every new lambda would be compiled again.
    with _meshes.on_their_mesh(tensor), jax.numpy_rank_promotion("allow"):
        result = parts.tensor(matrices.funm(_matrix(parts, tensor), function))
        return result if jnp.iscomplexobj(result) else _narrowed([result], tensor)[0]


def _require_square(name: str, subscripts: str, parts: Bipartition) -> None:
    rows, columns = parts.rows.shape, parts.columns.shape
    # With as many axes on each side, the axes pair up, and so must agree one by one.
    are_mismatched = len(rows) == len(columns) and rows != columns
    if parts.rows.size != parts.columns.size or are_mismatched:
        raise ValueError(
            f"{name} needs a square matrix whose two sides match, but {subscripts!r} "
            f"gives rows of shape {rows} and columns of shape {columns}."
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _svd(
    parts: Bipartition,
    rank: int | None,
    powers: Powers,
    return_discarded: bool,
    tensor: Array,
    truncation: Truncation,
) -> tuple[Array, ...]:
    with _meshes.on_their_mesh(tensor), jax.numpy_rank_promotion("allow"):
        matrix, found, part = _truncated(_matrix(parts, tensor), rank, truncation)
        u, s, vh, span = matrices.svd(matrix, found, part, powers)
        right = vh.T
        if truncation.is_given and matrix.size:
            is_kept = part.keeps_among(matrix, s, span)
            u, s, right, span = (
                jnp.where(is_kept, x, 0)[..., :rank] for x in (u, s, right, span)
            )
        results = [parts.rows.factor(u), s, parts.columns.factor(right)]
        if return_discarded:
            results.append(matrices.discarded_weight(matrix, span))
        return _narrowed(results, tensor)


@functools.partial(jax.jit, static_argnums=0)
def _qr(parts: Bipartition, tensor: Array) -> tuple[Array, ...]:
    with _meshes.on_their_mesh(tensor), jax.numpy_rank_promotion("allow"):
        q, r = matrices.qr(_matrix(parts, tensor))
        return _narrowed([parts.rows.factor(q), parts.columns.factor(r.T)], tensor)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _eigh(
    parts: Bipartition,
    rank: int | None,
    return_discarded: bool,
    tensor: Array,
    truncation: Truncation,
) -> tuple[Array, ...]:
    with _meshes.on_their_mesh(tensor), jax.numpy_rank_promotion("allow"):
        matrix, found, part = _truncated(_matrix(parts, tensor), rank, truncation)
        w, v = matrices.eigh(matrix, found, part)
        if truncation.is_given and matrix.size:
            w, v = (jnp.where(part.keeps(w), x, 0)[..., :rank] for x in (w, v))
        w, v = matrices.ascending(w, v, len(w))
        results = [w, parts.rows.factor(v)]
        if return_discarded:
            results.append(matrices.discarded_weight(hermitian_part(matrix), v))
        return _narrowed(results, tensor)


def _truncated(
    matrix: Array, rank: int | None, truncation: Truncation
) -> tuple[Array, int | None, Part]:
    """The matrix, NaN if a keyword is out of range, and what to find and to keep."""
    if not truncation.is_given:
        return matrix, rank, WHOLE
    matrix = times(matrix, nan_if(~truncation.is_in_range(), matrix))
    part = Part(
        truncation=jax.tree.map(lambda x: x.astype(matrix.real.dtype), truncation)
    )
    if rank is None or truncation.multiplet_tolerance is None:
        return matrix, rank, part
    # Whether a multiplet is split shows in the first value that is dropped.
    return matrix, rank + 1, part._replace(kept=jnp.int32(min(rank, *matrix.shape)))


def _matrix(parts: Bipartition, tensor: Array) -> Array:
    """The tensor as the solvers need it: an unsharded matrix of 32 bits or more."""
    if not jnp.issubdtype(tensor.dtype, jnp.inexact):
        tensor = tensor.astype(float)
    dtype = tensor.dtype if tensor.dtype.itemsize >= 4 else _dtypes.FLOAT32
    return parts.matrix(_meshes.replicated(tensor).astype(dtype))


def _narrowed(results: list[Array], tensor: Array) -> tuple[Array, ...]:
    is_half = tensor.dtype in _dtypes.HALVES
    return tuple(x.astype(tensor.dtype) if is_half else x for x in results)


def _read(subscripts: str, tensor: Any, factors: int) -> tuple[Any, Bipartition]:
    tensor = arguments.as_operand(tensor, 0)
    shape = np.shape(tensor)
    if not all(isinstance(extent, int) for extent in shape):
        raise ValueError(f"A factorisation needs a concrete shape, but got {shape}.")
    return tensor, bipartition.read(subscripts, shape, factors)
