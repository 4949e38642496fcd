"""A small program for each custom call, to store, and what it must compute.

`stored/programs/` holds exports of these, so none may change its meaning.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg

from jax_cutensor import _shim, accelerate, contract, options, sparse
from tests.helpers import abstract, assert_close, exporter, operands, reference, widen

SECTIONS, BLOCKS = [(1, 3), (1, 3)], [(0, 0), (0, 1), (1, 1)]


def dense(state, gate, weights):
    """Three compute types, both conjugations, and a real view."""
    applied = contract("asb,ts->atb", state, gate, precision="highest")
    overlap = contract(
        "atb,aub->tu", applied, state, conjugate=(True, False), precision="highest"
    )
    wide = contract("tu,uv->vt", overlap, weights, conjugate=(False, True))
    return wide, contract("ts,us->tu", gate, gate, precision="default")


def check_dense(program, rows=5):
    state, weights = operands([(rows, 3, 2), (3, 4)], ["complex64", "complex128"])
    gate = np.arange(9, dtype=np.float32).reshape(3, 3)  # Exact in TF32.
    wide = reference(
        "asb,ts,aub,uv->vt", state, gate, state, weights, conjugate=(1, 0, 0, 1)
    )
    assert_close(program(state, gate, weights), (wide, gate @ gate.T), 1e-5)


def check_symbolic(program):
    for rows in (1, 7):
        check_dense(program, rows)


def dense_types(rows):
    state = abstract((rows, 3, 2), "complex64")
    return state, abstract((3, 3)), abstract((3, 4), "complex128")


def block_sparse(*matrices):
    tensors = (sparse.BlockSparse.from_dense(x, SECTIONS, BLOCKS) for x in matrices)
    return sparse.contract("ij,jk->ki", *tensors).todense()


def check_block_sparse(program):
    a, b = operands([(4, 4)] * 2)
    kept = np.ones((4, 4))
    kept[1:, 0] = 0
    assert_close(program(a, b), ((kept * a) @ (kept * b)).T)


def fermions(*matrices):
    leg = sparse.Leg([0, 1], [1, 3], fermionic=True)
    tensors = (sparse.symmetric(x, [leg, leg.dual()], project=True) for x in matrices)
    return sparse.contract("ij,jk->ki", *tensors).todense()


def check_fermions(program):
    a, b = operands([(4, 4)] * 2)
    expected = scipy.linalg.block_diag(a[0, 0] * b[0, 0], -a[1:, 1:] @ b[1:, 1:])
    assert_close(program(a, b), expected.T)


def kernel(state, gate):
    return contract("asb,ts->atb", state, gate, precision="highest")


def check_kernel(program):
    state, gate = operands([(5, 3, 8), (2, 3)], "float32")
    assert_close(program(state, gate), widen(gate) @ state)


@accelerate
def total(addend, state, gate):
    """Both factors, and one sum that is in place and one that is not."""
    first = contract("asb,ts->atb", state, gate, precision="highest")
    second = contract("asb,ts->atb", state, gate.T, precision="highest")
    return (2j * first - 3 * addend) + second


SUM_SHAPES = [(67, 3, 67), (67, 3, 67), (3, 3)]
SUM_TYPES = tuple(abstract(shape, "complex64") for shape in SUM_SHAPES)


def check_total(program):
    addend, state, gate = operands(SUM_SHAPES, "complex64")
    expected = (2j * widen(gate) + gate.T) @ state - 3 * addend
    assert_close(program(addend, state, gate), expected)


class Program(NamedTuple):
    function: Callable
    types: tuple
    check: Callable
    target: str = _shim.CALL_TARGET
    route: str = "cutensor"
    format: int = _shim.PLAIN_FORMAT


PROGRAMS = {
    "dense": Program(dense, dense_types(5), check_dense),
    "symbolic": Program(
        dense, dense_types(*jax.export.symbolic_shape("rows")), check_symbolic
    ),
    "block_sparse": Program(
        block_sparse,
        (abstract((4, 4), "float64"),) * 2,
        check_block_sparse,
        _shim.SPARSE_CALL_TARGET,
    ),
    "kernel": Program(
        kernel,
        (abstract((5, 3, 8)), abstract((2, 3))),
        check_kernel,
        _shim.KERNEL_CALL_TARGET,
        "kernel",
    ),
    "block_kernel": Program(
        block_sparse,
        (abstract((4, 4), "float64"),) * 2,
        check_block_sparse,
        _shim.TABLE_CALL_TARGET,
        "kernel",
    ),
    "fermion_kernel": Program(
        fermions,
        (abstract((4, 4), "float64"),) * 2,
        check_fermions,
        _shim.TABLE_CALL_TARGET,
        "kernel",
        _shim.SIGNED_FORMAT,
    ),
    "dense_sum": Program(total, SUM_TYPES, check_total, format=_shim.ADDING_FORMAT),
    "kernel_sum": Program(
        total,
        SUM_TYPES,
        check_total,
        _shim.KERNEL_CALL_TARGET,
        "kernel",
        _shim.ADDING_FORMAT,
    ),
}


def export(name, platforms):
    program = PROGRAMS[name]
    with options(route=program.route):
        exported = exporter(program.function, platforms, program.target)(*program.types)
    return exported.serialize()


def read(path):
    """Opens an export, which is named after its program."""
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    assert f"@{PROGRAMS[path.name].target}" in exported.mlir_module()
    assert f"version = {PROGRAMS[path.name].format} " in exported.mlir_module()
    assert "dot_general" not in exported.mlir_module()
    return exported


def run(path):
    PROGRAMS[path.name].check(read(path).call)
