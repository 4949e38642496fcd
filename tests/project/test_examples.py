import itertools
import re
import sys

import jax
import numpy as np
import pytest
import scipy.linalg

from examples import ctmrg, dmrg, fermions, hubbard, ipeps, ising, qaoa, tebd
from jax_cutensor import sparse
from tests.helpers import optimised, primitives

pytestmark = pytest.mark.any_jax

# The stand-in for cuTENSOR is too slow for the full sizes.
FULL_SIZE = pytest.mark.parametrize(
    "route", ["auto", pytest.param("cutensor", marks=pytest.mark.gpu)], indirect=True
)


@FULL_SIZE
def test_dmrg_finds_the_ground_energy(route):
    assert float(dmrg.ground_energy(16)) == pytest.approx(
        -20.016387900485142, abs=1e-10, rel=0
    )


def test_dmrg_knows_the_exact_energy():
    assert dmrg.exact_energy(16) == pytest.approx(-20.016387900485142, rel=1e-14)
    assert dmrg.exact_energy(2) == pytest.approx(-(5**0.5), rel=1e-14)


@FULL_SIZE
def test_ising_torus(route):
    np.testing.assert_allclose(
        ising.thermodynamics(np.float64(0.44), 8),
        [0.9386923051127407, 1.1489505134950881],
        rtol=0,
        atol=1e-11,
    )


def test_a_small_ising_torus_on_the_stand_in(imitation, cutensor):
    spins = np.reshape(list(itertools.product([1, -1], repeat=9)), (-1, 3, 3))
    bonds = (spins * (np.roll(spins, 1, 1) + np.roll(spins, 1, 2))).sum((1, 2))
    weights = np.exp(0.3 * bonds)
    variance = np.cov(bonds, aweights=weights, ddof=0)
    np.testing.assert_allclose(
        ising.thermodynamics(np.float64(0.3), 3),
        [np.log(weights.sum()) / 9, 0.3**2 * variance / 9],
        rtol=1e-11,
    )


def test_ctmrg_finds_onsager_s_solution(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [ctmrg.__file__])
    ctmrg.main()
    printed = re.findall(r"= ([\d.]+)", capsys.readouterr().out)
    exact = [1.025792812694918, 1.7455645753125535, 0.911319377877496]
    np.testing.assert_allclose(list(map(float, printed)), exact, rtol=0, atol=1e-10)


def test_ctmrg_s_gradient_survives_multiplets_that_truncation_splits():
    log_z = jax.jit(lambda k: ctmrg.log_partition_function(k, chi=40, moves=100)[0])
    gradient = optimised(lambda k: ctmrg.thermodynamics(k, chi=40)[1])
    for coupling in (0.3, 0.5, 0.55, 0.7):
        slope = gradient(coupling)
        above, below = (log_z(coupling + step) for step in (1e-5, -1e-5))
        assert abs(slope - (above - below) / 2e-5) < 1e-7


def test_the_ipeps_reaches_its_best_energy(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [ipeps.__file__])
    ipeps.main()
    assert -0.6603 < float(capsys.readouterr().out.split()[-1]) < -0.6602


def test_tebd_follows_the_exact_gates():
    chain, state = tebd.Chain(8, 16), np.eye(2**8)[0b01010101].reshape((2,) * 8)
    gate = scipy.linalg.expm(-1j * tebd.TIME_STEP * (np.eye(4)[[0, 2, 1, 3]] / 2))
    for i in [*range(7), *reversed(range(7))] * 5:
        state = (gate @ state.reshape(2**i, 4, -1)).reshape(state.shape)
    for _ in range(10):
        chain.step()
    assert chain.mps[4].shape[0] > 10
    assert chain.end_spin() == pytest.approx((abs(state[0]) ** 2).sum() - 0.5, abs=1e-9)


def test_the_fermionic_ipeps_and_its_gradient():
    site, environment = fermions.guess(2, 8)
    (_, found), gradient = fermions.with_gradient(site, environment)
    change = sparse.random(jax.random.key(1), site.legs)
    above, below = (
        fermions.with_gradient(site + h * change, found)[0][0] for h in (1e-5, -1e-5)
    )
    slope = float(sparse.vdot(gradient, change))
    assert float(above - below) / 2e-5 == pytest.approx(slope, rel=1e-6)
    energy = fermions.lowest_energy(site, found, steps=25)
    assert 0.99 < energy / fermions.exact_energy() < 1


def test_the_hubbard_chain_of_six_sites(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [hubbard.__file__])
    hubbard.main()
    energy = float(capsys.readouterr().out.split()[-1])
    assert energy == pytest.approx(-3.092565319505391, abs=1e-8, rel=0)


def test_ising_plot(tmp_path):
    pytest.importorskip("matplotlib")
    ising.plot_heat_capacity(8, str(tmp_path / "heat.png"), points=3)
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


def test_qaoa_cut_fraction_and_gradient(route):
    angles = np.random.default_rng(0).uniform(0, np.pi, (6, 2)).astype("float32")
    values, gradients = qaoa.landscape(angles, 10)
    x, y = 4 * angles[:, 0].astype(float), 2 * angles[:, 1].astype(float)
    assert values.dtype == gradients.dtype == np.float32
    np.testing.assert_allclose(
        values, 1 / 2 + np.sin(x) * np.sin(y) / 4, rtol=0, atol=1e-5
    )
    np.testing.assert_allclose(
        gradients.T,
        [np.cos(x) * np.sin(y), np.sin(x) * np.cos(y) / 2],
        rtol=0,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    "computation",
    [
        lambda: dmrg.ground_energy(16),
        lambda: ising.thermodynamics(np.float64(0.44), 8),
        lambda: qaoa.landscape(np.zeros((6, 2), "float32"), 10),
    ],
    ids=["dmrg", "ising", "qaoa"],
)
def test_the_examples_reach_the_primitive(computation):
    assert "cutensor_contract" in primitives(computation)


@pytest.mark.parametrize(
    ("example", "arguments", "expected"),
    [
        (dmrg, "--sites 2 --bond 2 --sweeps 1", r"DMRG +E = -2\.23606797"),
        (ising, "--size 8", r"ln Z = 0\.93869230.*C = 1\.14895051"),
        (qaoa, "--qubits 5 --grid 4", r"best cut fraction 0\.75000"),
    ],
    ids=["dmrg", "ising", "qaoa"],
)
def test_the_command_line(example, arguments, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example.__file__, *arguments.split()])
    example.main()
    assert re.search(expected, capsys.readouterr().out)
