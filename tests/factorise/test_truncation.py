"""`max_discarded` and `multiplet_tolerance`, for dense and for symmetric tensors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from jax_cutensor import eigh, sparse, svd
from jax_cutensor.sparse import Leg
from tests.helpers import assert_close, random
from tests.sparse.symmetric import dense, of_blocks

pytestmark = pytest.mark.any_jax

# Their squares sum to 100. The two 4s, and the three 1s, are in different sectors.
SECTORS = [8.0, 4, 1 + 1e-9, 1], [4.0 - 1e-9, 1 - 1e-9, 1e-12, 0], [1e-3, 1e-3 / 2]


def hermitian(values):
    basis = np.linalg.qr(random((len(values),) * 2))[0]
    return basis * values @ basis.T


def tensor():
    return of_blocks(*map(hermitian, SECTORS))


def on_dense(rank, **keywords):
    return svd("ab->ax,xb", dense(tensor()), rank, return_discarded=True, **keywords)


def eagerly(rank, **keywords):
    results = sparse.svd("ab->ax,xb", tensor(), rank, return_discarded=True, **keywords)
    assert dense(results[1]).all()
    return list(map(dense, results))


@functools.partial(jax.jit, static_argnums=1)
def _staged(x, bond, keywords):
    return sparse.svd("ab->ax,xb", x, bond, return_discarded=True, **keywords)


def staged(rank, **keywords):
    bond = sparse.svd("ab->ax,xb", tensor(), rank)[0].legs[1]
    results = _staged(tensor(), bond, keywords)
    assert results[0].legs[1] == bond
    return list(map(dense, results))


@pytest.mark.parametrize("way", [on_dense, eagerly, staged])
@pytest.mark.parametrize(
    ("rank", "keywords", "count"),
    [
        (None, {"max_discarded": 1e-20}, 8),
        (None, {"max_discarded": 0.025}, 4),
        (None, {"max_discarded": 1.0}, 1),
        (5, {"max_discarded": 0.015}, 5),
        (5, {"max_discarded": 0.025}, 4),
        (5, {"multiplet_tolerance": 1e-6}, 3),
        (5, {"multiplet_tolerance": 1e-12}, 5),
        (6, {"multiplet_tolerance": 1e-6}, 6),
        (7, {"multiplet_tolerance": 0.01}, 7),
        (2, {"multiplet_tolerance": 1e-6}, 1),
        (2, {"multiplet_tolerance": 1.0}, 2),
        (None, {"max_discarded": 0.025, "multiplet_tolerance": 1e-6}, 6),
        (None, {"max_discarded": 0.031, "multiplet_tolerance": 1e-6}, 3),
        (5, {"max_discarded": 0.025, "multiplet_tolerance": 1e-6}, 3),
    ],
    ids=str,
)
def test_what_is_kept(way, rank, keywords, count):
    u, s, vh, lost = way(rank, **keywords)
    values = np.sort(np.concatenate(SECTORS))[::-1]
    assert_close(np.sort(s[s != 0])[::-1], values[:count])
    assert np.count_nonzero(u.any(0)) == np.count_nonzero(vh.any(1)) == count
    assert_close(lost, (values[count:] ** 2).sum() / (values**2).sum())
    rest = dense(tensor()) - u * s @ vh
    assert np.linalg.norm(rest) == pytest.approx(
        np.linalg.norm(values[count:]), abs=1e-13
    )


@pytest.mark.parametrize("way", ["dense", "eager", "staged"])
def test_opposite_eigenvalues_are_one_multiplet(way):
    x = of_blocks(hermitian([-5.0, 2, 3, 0.1]), hermitian([-2.0, 4]))
    if way == "dense":
        w, v = eigh("ab->ax", dense(x), 4, multiplet_tolerance=1e-9)
    else:
        function = functools.partial(
            sparse.eigh, "ab->ax", rank=Leg([0, 1], [3, 1]), multiplet_tolerance=1e-9
        )
        w, v = map(dense, (jax.jit(function) if way == "staged" else function)(x))
    assert_close(w, np.array([-5.0, 3, 4] if way == "eager" else [-5.0, 0, 3, 4]))
    assert_close(dense(x) @ v, v * w)
    assert (v.any(0) == (w != 0)).all()


def test_the_weight_beyond_an_iteration_counts():
    matrix = hermitian(np.r_[np.geomspace(1, 1e-2, 8), np.full(192, 1e-3)])
    squares = scipy.linalg.svdvals(matrix) ** 2
    bound = 1.001 * squares[6:].sum() / squares.sum()
    assert np.count_nonzero(svd("ab->ax,xb", matrix, 8, max_discarded=bound)[1]) == 6
    assert (
        np.count_nonzero(svd("ab->ax,xb", matrix, 8, max_discarded=0.99 * bound)[1])
        == 7
    )


@pytest.mark.parametrize("name", ["max_discarded", "multiplet_tolerance"])
def test_gradients_are_those_of_what_is_kept(name):
    keywords, weights = (
        {name: {"max_discarded": 0.031}.get(name, 1e-6)},
        random((10, 10)),
    )

    def loss(factorise, rank, x, **keywords):
        u, _, vh = factorise("ab->ax,xb", x, rank, absorb="both", **keywords)
        return jnp.sum(
            u @ vh * weights
            if factorise is svd
            else u.todense() @ vh.todense() * weights
        )

    expected = jax.jit(jax.grad(lambda x: loss(svd, 3, x.todense())))(tensor())
    for gradient in (
        jax.jit(jax.grad(lambda x: loss(svd, 5, x.todense(), **keywords))),
        jax.jit(
            jax.grad(lambda x: loss(sparse.svd, Leg([0, 1], [4, 1]), x, **keywords))
        ),
        jax.grad(lambda x: loss(sparse.svd, 5, x, **keywords)),
    ):
        assert_close(gradient(tensor()), expected, 1e-10)


@pytest.mark.parametrize("name", ["cutoff", "max_discarded", "multiplet_tolerance"])
def test_a_keyword_out_of_range(name):
    for factorise, x, rank in (
        (svd, np.eye(2), 1),
        (sparse.svd, tensor(), Leg([0], [1])),
    ):
        truncated = functools.partial(factorise, "ab->ax,xb", x, rank)
        with pytest.raises(ValueError, match=f"{name} is relative.*from 0 to 1"):
            truncated(**{name: 2})
        with pytest.raises(TypeError, match=f"{name} must be a real number"):
            truncated(**{name: "1e-3"})
        assert np.isnan(dense(jax.jit(truncated)(**{name: -1.0})[1])).all()
    with pytest.raises(TypeError, match="pass a Leg as rank"):
        jax.jit(lambda x: sparse.svd("ab->ax,xb", x, **{name: 0.1}))(tensor())
