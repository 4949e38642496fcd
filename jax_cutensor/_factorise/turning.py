"""The stages of a derivative that divide by values, or by the gaps between them.

Each returns the block and the vectors as they are, and has a rule for how they change.
`quotients.py` decides which of the rule's terms can be trusted.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jax_cutensor._algorithms.solvers.batches import adjoint, times
from jax_cutensor._factorise import linear, quotients, rule
from jax_cutensor._factorise.control import varying_like
from jax_cutensor._factorise.numerics import hermitian_part, reciprocal
from jax_cutensor._factorise.quotients import Cut, Purpose
from jax_cutensor._primitive.multiplying import outside, overlaps, product

_Sides: TypeAlias = tuple[Array, ...]
_Stage: TypeAlias = tuple[Array, _Sides]
# It gives the rate of turning, from the block before and after it turns, the sides, a
# setting and the changes.
_Rate: TypeAlias = Callable[..., list[Any]]


def together(block: Array, sides: _Sides, cut: Cut, purpose: Purpose) -> _Stage:
    """Turns all the sides alike, so that the block's Hermitian part stays diagonal."""
    rate = functools.partial(_careful_rate, 1, purpose)
    return _turn(rate, 1, (1,) * len(sides), hermitian_part(block), sides, cut)


def oppositely(block: Array, sides: _Sides, cut: Cut, purpose: Purpose) -> _Stage:
    """Turns two sides against each other, so that the block stays Hermitian."""
    rate = functools.partial(_careful_rate, -1, purpose)
    return _turn(rate, -1, (1, -1), block, sides, cut)


def plainly(block: Array, sides: _Sides, may_turn: Array) -> _Stage:
    """Turns one side as `together` does, or two as `oppositely`, where `may_turn`."""
    signs = (1, -1)[: len(sides)]

    def rate(blocks: _Sides, _: Any, may_turn: Array, changes: Any) -> list[Any]:
        return [_solve(signs[-1], blocks[1], may_turn, changes[0]), *changes[1:]]

    return _turn(rate, signs[-1], signs, block, sides, may_turn)


def _turn(
    rate: _Rate,
    sign: int,
    signs: Sequence[int],
    block: Array,
    sides: _Sides,
    setting: Any,
) -> _Stage:
    """The block's rows turn at some rate, and its columns at `sign` times that.

    Each of the sides turns with the rows if its own sign is 1, and else with the
    columns.
    """

    def changes(operand: _Stage, change: Any, setting: Any) -> Any:
        # The rotations so far are the identity, but higher orders need their changes.
        identity = varying_like(
            operand[0], jnp.eye(len(operand[0]), dtype=operand[0].dtype)
        )
        more = (*operand[1], identity, identity)
        turned, (*sides, rows, columns) = _turn(
            rate, sign, (*signs, 1, sign), operand[0], more, setting
        )
        pushed = jnp.zeros_like(turned) if change[0] is None else change[0]
        pushed = overlaps(rows, product(pushed, columns))
        moved = [
            jnp.zeros_like(x) if dx is None else product(dx, rows if s > 0 else columns)
            for x, dx, s in zip(sides, change[1], signs, strict=True)
        ]
        sources = (pushed + sign * adjoint(pushed)) / 2
        blocks = operand[0], turned
        turn, pushed, *moved = rate(blocks, sides, setting, [sources, pushed, *moved])
        pushed += sign * product(turned, turn) - product(turn, turned)
        each = zip(sides, moved, signs, strict=True)
        return (turned, tuple(sides)), (
            pushed,
            [dx + s * product(x, turn) for x, dx, s in each],
        )

    same: _Stage = rule.call(lambda x, _: x, changes, (block, sides), setting)
    return same


def _solve(sign: int, block: Array, may_turn: Array, sources: Array) -> Array:
    """The rate of turning that cancels `sources` in the entries `may_turn`.

    This is a division by the gaps. It is stated as an equation for the sake of higher
    orders, in which the block's other entries do not stay zero.
    """
    block, values = hermitian_part(block), jnp.diagonal(lax.stop_gradient(block)).real
    gaps = jnp.where(may_turn, values - sign * values[:, None], 1).astype(block.dtype)

    def equation(x: Array) -> Array:
        turn = jnp.where(may_turn, x, 0)
        image = product(turn, block) - sign * product(block, turn)
        return jnp.where(may_turn, image, x)

    def solve(_: Any, x: Array) -> Array:
        return x / gaps

    turn: Array = lax.custom_linear_solve(
        equation, jnp.where(may_turn, sources, 0), solve, solve
    )
    return turn


def _careful_rate(
    sign: int, purpose: Purpose, blocks: _Sides, sides: _Sides, cut: Cut, changes: Any
) -> list[Any]:
    """The other changes pass through, so that a term can be weighed against them."""

    def forward(constants: Any, changes: Any) -> Any:
        ((given, block), _, cut), (sources, pushed, *moved) = constants, changes
        if sources is None:
            return changes
        pairs = quotients.Pairs(block, cut, sign, purpose)
        block_change = sources if pushed is None else pushed
        may_turn = pairs.forward(sources, block_change)
        zeros = pairs.forward_guard(given, may_turn, sources, block_change)
        moved = [None if x is None else x + zeros[None] for x in moved]
        return [_solve(sign, block, may_turn, sources), pushed, *moved]

    def backward(constants: Any, cotangents: Any) -> Any:
        ((given, block), sides, cut), (torque, *others) = constants, cotangents
        if torque is None:
            return cotangents
        torque = (torque - adjoint(torque)) / 2
        pairs = quotients.Pairs(block, cut, sign, purpose)
        evidence = quotients.Evidence(block, sides, cut, others)
        verdict = pairs.backward(torque, evidence)
        sources = _solve(sign, block.T, verdict.turns, verdict.numerators)
        zeros = pairs.backward_guard(given, others[0], evidence.reads_vectors, verdict)
        return [times(sources, verdict.taint) + zeros, *others]

    return linear.call(forward, backward, (blocks, sides, cut), changes)


def leave_span(matrix: Array, block: Array, sides: _Sides, cut: Cut) -> _Stage:
    """Lets the vectors of zero values leave the span of a thin SVD's longer side.

    They do so at a rate of one over their value, which the first stage leaves out.
    """

    def changes(operand: Any, change: Any, cut: Cut) -> Any:
        _, (u, v) = results = leave_span(operand[0], operand[1], operand[2], cut)
        u, v = times(u, cut.is_kept), times(v, cut.is_kept)
        is_free = cut.is_zero & cut.is_whole
        sources = (
            outside(u, product(change[0], times(v, is_free))),
            outside(v, overlaps(change[0], times(u, is_free))),
        )
        vectors = [jnp.concatenate(sources), change[1], *change[2]]
        rates, pushed, du, dv = linear.call(forward, backward, (*results, cut), vectors)
        return results, (pushed, (du + rates[: len(u)], dv + rates[len(u) :]))

    def divided(x: Array, block: Array, where: Array) -> Array:
        return times(x, reciprocal(jnp.diagonal(block).real, where))

    def forward(constants: Any, changes: Any) -> Any:
        (block, _, cut), (sources, pushed, *_) = constants, changes
        if sources is None:
            return changes
        columns = quotients.Columns(block, cut)
        is_trusted = columns.forward(sources, sources if pushed is None else pushed)
        return [divided(sources, block, is_trusted), *changes[1:]]

    def backward(constants: Any, cotangents: Any) -> Any:
        (block, sides, cut), (forces, *others) = constants, cotangents
        if forces is None:
            return cotangents
        columns = quotients.Columns(block, cut)
        is_trusted, taint = columns.backward(
            forces, quotients.Evidence(block, sides, cut, others)
        )
        # A quotient of two rounding errors has a value, but no derivative.
        zeros = rule.unknown(1, block[0], is_trusted)
        return [times(divided(forces, block, is_trusted), taint) + zeros, *others]

    same: _Stage = rule.call(lambda x, _: x[1:], changes, (matrix, block, sides), cut)
    return same
