"""`sparse.svd`, `qr`, `eigh` and `funm`, which work sector by sector."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jax_cutensor._factorise import keywords
from jax_cutensor.sparse._factorisations import truncation
from jax_cutensor.sparse._factorisations.decomposition import Decomposition
from jax_cutensor.sparse._symmetries.legs import Leg
from jax_cutensor.sparse._tensors.tensor import BlockSparse


def svd(
    subscripts: str,
    tensor: BlockSparse,
    /,
    rank: int | Leg | None = None,
    cutoff: ArrayLike | None = None,
    *,
    absorb: str | tuple[float, float] | None = None,
    max_discarded: ArrayLike | None = None,
    multiplet_tolerance: ArrayLike | None = None,
    return_discarded: bool = False,
) -> tuple[Any, ...]:
    """The singular value decomposition of a symmetric tensor, which may be truncated.

    As a matrix, the tensor is block diagonal. Each diagonal block is called a sector,
    has one charge, and is factorised on its own.

    Args:
      subscripts: such as `"asb->asx,xb"`, as for `jax_cutensor.svd`. The one new label
        is the bond between the factors.
      tensor: a `BlockSparse` with legs.
      rank: an integer keeps that many of the largest values over all sectors. The data
        then decide the bond's shape, so this cannot run under `jit`. There, give a
        `Leg`, such as an earlier call's bond, to say how many to keep of each charge.
      cutoff: a number from 0 to 1. Values below this fraction of the largest are
        dropped, and the bond shrinks. Under `jit` it needs a `Leg` as `rank`, whose
        sections then stay, with zeros for the dropped values and their vectors.
      absorb: `"left"`, `"right"`, `"both"` or two powers of the singular values, for
        the factors to take, as for `jax_cutensor.svd`.
      max_discarded: the least values over all sectors are dropped, as by `cutoff`,
        while the discarded weight stays within this.
      multiplet_tolerance: values over all sectors that differ by at most this fraction
        are kept or dropped together, as for `jax_cutensor.svd`.
      return_discarded: whether to return the discarded weight too.

    Returns:
      `(u, s, vh)`, each a `BlockSparse`. `u` has total charge zero, and `vh` has the
      tensor's. `s` has one axis, with the bond's sections and no leg, and descends
      within each section. With `return_discarded`, a fourth result is the discarded
      weight, as for `jax_cutensor.svd`.

    Raises:
      ValueError: if the tensor has no legs, the subscripts do not fit it, a
        keyword is out of range, or `rank` is a leg whose charges are not
        the bond's.
      TypeError: if an argument has the wrong type, or it truncates under `jit`, `vmap`
        or `scan` without a `Leg` as `rank`.

    Example:
      >>> leg = sparse.Leg([0, 1], [2, 2])
      >>> diagonal = jnp.diag(jnp.array([1.0, 2.0, 4.0, 8.0]))
      >>> t = sparse.symmetric(diagonal, [leg, leg.dual()])
      >>> u, s, vh = sparse.svd("ab->ax,xb", t, rank=3)
      >>> u.legs[-1]  # The bond keeps one state of charge 0, and two of charge 1.
      Leg([0, 1], [1, 2], sign=-1)
      >>> s.data.round().tolist()
      [2.0, 8.0, 4.0]
    """
    whole = Decomposition(subscripts, tensor, 2)
    has_weight = keywords.read_flag(return_discarded)
    whole.solve(
        "svd",
        truncation.read_rank(rank, whole.symmetry, whole.sectors.sizes),
        keywords.read_truncation(cutoff, max_discarded, multiplet_tolerance),
        powers=keywords.read_absorb(absorb),
    )
    results = whole.left(), whole.values(), whole.right()
    return (*results, whole.discarded()) if has_weight else results


def qr(subscripts: str, tensor: BlockSparse, /) -> tuple[BlockSparse, BlockSparse]:
    """The thin QR decomposition of a symmetric tensor, one charge sector at a time.

    Args:
      subscripts: such as `"asb->asx,xb"`, as for `jax_cutensor.qr`.
      tensor: a `BlockSparse` with legs.

    Returns:
      `(q, r)`, each a `BlockSparse`. `q` is an isometry of total charge zero, and `r`
      has the tensor's total charge. Each sector of `r` is upper triangular, with a
      diagonal that is real and not negative.

    Raises:
      ValueError: if the tensor has no legs, or the subscripts do not fit it.
      TypeError: if `subscripts` is not a string, or `tensor` is not a `BlockSparse`.

    Example:
      >>> legs = sparse.Leg([0, 1], [4, 1]), sparse.Leg([0, 1], [1, 1], sign=-1)
      >>> t = sparse.symmetric(jnp.ones((5, 2)), legs, project=True)
      >>> q, r = sparse.qr("ab->ax,xb", t)
      >>> q.shape, r.data.round().tolist()
      ((5, 2), [2.0, 1.0])
    """
    whole = Decomposition(subscripts, tensor, 2)
    whole.solve("qr")
    return whole.left(), whole.right()


def eigh(
    subscripts: str,
    tensor: BlockSparse,
    /,
    rank: int | Leg | None = None,
    *,
    multiplet_tolerance: ArrayLike | None = None,
    return_discarded: bool = False,
) -> tuple[Any, ...]:
    """The eigenvalues and eigenvectors of a Hermitian tensor with a symmetry.

    Args:
      subscripts: such as `"abcd->abx"`, as for `jax_cutensor.eigh`.
      tensor: a `BlockSparse` of total charge zero. Each leg of its columns must be the
        dual of the matching leg of its rows. Only its Hermitian part is read. For
        fermions, that is of the map that contracting its columns with a state applies.
      rank: an integer or a `Leg`, as for `sparse.svd`. The eigenvalues of largest
        magnitude are kept.
      multiplet_tolerance: as for `sparse.svd`. It compares the eigenvalues' magnitudes.
      return_discarded: whether to return the discarded weight too.

    Returns:
      `(w, v)`, each a `BlockSparse`. The eigenvalues `w` have one axis, with a section
      for each charge and no leg, and ascend within each section. `v` is an isometry of
      total charge zero. With `return_discarded`, a third result is the discarded
      weight, as for `jax_cutensor.svd`.

    Raises:
      ValueError: if the tensor's legs or total charge are not as described, the
        subscripts do not fit it, or `rank` is less than 1 or has other charges than the
        bond.
      TypeError: if an argument has the wrong type, or it truncates under `jit`, `vmap`
        or `scan` without a `Leg` as `rank`.

    Example:
      >>> leg = sparse.Leg([0, 1], [2, 2])
      >>> diagonal = jnp.diag(jnp.array([2.0, -4.0, 1.0, 8.0]))
      >>> t = sparse.symmetric(diagonal, [leg, leg.dual()])
      >>> w, v = sparse.eigh("ab->ax", t, rank=3)
      >>> v.legs[-1], w.data.round().tolist()
      (Leg([0, 1], [2, 1], sign=-1), [-4.0, 2.0, 8.0])
    """
    whole = Decomposition(subscripts, tensor, 1)
    _require_square("eigh", subscripts, whole)
    has_weight = keywords.read_flag(return_discarded)
    whole.solve(
        "eigh",
        truncation.read_rank(rank, whole.symmetry, whole.sectors.sizes),
        keywords.read_truncation(None, None, multiplet_tolerance),
    )
    results = whole.values(), whole.left()
    return (*results, whole.discarded()) if has_weight else results


def funm(
    subscripts: str, tensor: BlockSparse, function: Callable[[Array], ArrayLike], /
) -> BlockSparse:
    """A function of a Hermitian tensor with a symmetry, such as its exponential.

    Its first and second derivatives are exact even where eigenvalues are equal.

    Args:
      subscripts: such as `"abcd->ab"`, as for `jax_cutensor.funm`.
      tensor: a `BlockSparse` as for `sparse.eigh`. Only its Hermitian part is read.
      function: it maps one real number to a real or complex one, and may use traced
        values.

    Returns:
      A `BlockSparse` with the tensor's legs. It is complex if the tensor or the
      function is.

    Raises:
      ValueError: if the tensor's legs or total charge are not as `sparse.eigh` needs,
        the subscripts do not fit it, or `function` does not return one number.
      TypeError: if an argument has the wrong type.

    Example:
      >>> leg = sparse.Leg([0, 1], [1, 2])
      >>> t = sparse.symmetric(jnp.diag(jnp.array([1.0, 4.0, 9.0])), [leg, leg.dual()])
      >>> jnp.diag(sparse.funm("ab->a", t, jnp.sqrt).todense()).round().tolist()
      [1.0, 2.0, 3.0]
    """
    whole = Decomposition(subscripts, tensor, 0)
    _require_square("funm", subscripts, whole)
    whole.solve("funm", function=keywords.read_function(function))
    return whole.whole()


def _require_square(name: str, subscripts: str, whole: Decomposition) -> None:
    legs, total = whole.symmetry.legs, whole.symmetry.total
    rows, columns = whole.parts.rows.axes, whole.parts.columns.axes
    if len(rows) != len(columns):
        raise ValueError(
            f"{name} needs a leg of the columns for each leg of the rows, but "
            f"{subscripts!r} gives {len(columns)} and {len(rows)}."
        )
    for row, column in zip(rows, columns, strict=True):
        if legs[row].dual() != legs[column]:
            raise ValueError(
                f"{name} needs each leg of the columns to be the dual of that of the "
                f"rows, but {subscripts!r} pairs {legs[row]} on axis {row} with "
                f"{legs[column]} on axis {column}."
            )
    if total != whole.symmetry.group.neutral:
        raise ValueError(
            f"{name} needs a Hermitian tensor, whose total charge is zero, but this "
            f"one has the total charge {total}."
        )
