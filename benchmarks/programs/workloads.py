"""Five whole physics programs, each written against an `einsum` that it is given.

Each returns a function and its arguments, at one of six `SIZES`. They need x64. `wrap`
is applied to the function before any gradient is taken, as `accelerate` should be.
"""

import string
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Einsum: TypeAlias = Callable[..., Array]
Program: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]
Wrap: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

# "tiny" is for tests, "mid" is an everyday run, and "gpu" is a large one.
SIZES = ("tiny", "small", "modest", "mid", "big", "gpu")

# For each program, what its first parameter is called, and its parameters at each size.
PARAMETERS: dict[str, tuple[str, list[tuple[int, ...]]]] = {
    "dmrg": ("bond", [(12, 5), (64, 24), (160, 24), (384, 24), (896, 12), (2048, 6)]),
    "ctmrg": (
        "environment's bond",
        [(5, 2, 2), (16, 2, 8), (32, 3, 8), (48, 4, 8), (75, 5, 4), (108, 6, 3)],
    ),
    "circuit": ("qubits", [(6, 2), (13, 6), (17, 6), (20, 6), (22, 4), (24, 3)]),
    "ccsd": (
        "virtual orbitals",
        [(7, 3), (19, 5), (36, 8), (60, 12), (88, 20), (120, 30)],
    ),
    "vmap_mixed": (
        "states",
        [
            (4, 5, 4),
            (16, 10, 24),
            (48, 16, 24),
            (128, 24, 24),
            (384, 32, 12),
            (1024, 48, 8),
        ],
    ),
}


def parameters(name: str, size: str) -> tuple[int, ...]:
    return PARAMETERS[name][1][SIZES.index(size)]


def unchanged(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def _rand(
    rng: np.random.Generator,
    shape: Sequence[int],
    dtype: Any = np.float64,
    scale: float = 1.0,
) -> Array:
    """Zero-mean entries of deviation `scale`. They repeat, to be quick to make."""
    count = min(int(np.prod(shape)), 1_000_003)
    x: Any = rng.standard_normal(count)
    if np.dtype(dtype).kind == "c":
        x = (x + 1j * rng.standard_normal(count)) * 0.5**0.5
    return jnp.asarray(np.resize((scale * x).astype(dtype), shape))


def _unit(x: Array) -> Array:
    return x / jnp.sqrt(jnp.sum((x * x.conj()).real))


def _heisenberg_mpo() -> Any:
    """Spin-1/2 Heisenberg MPO, W[left, right, out, in]."""
    up, z = np.array([[0.0, 1.0], [0.0, 0.0]]), np.diag([0.5, -0.5])
    W = np.zeros((5, 5, 2, 2))
    W[0, 0] = W[4, 4] = np.eye(2)
    W[0, 1], W[0, 2], W[0, 3] = up / 2, up.T / 2, z
    W[1, 4], W[2, 4], W[3, 4] = up.T, up, z
    return W


def dmrg_lanczos(einsum: Einsum, size: str, wrap: Wrap = unchanged) -> Program:
    """Lanczos on the two-site effective Hamiltonian (float64, lax.scan).
    Returns the diagonal and off-diagonal of the tridiagonal matrix."""
    chi, steps = parameters("dmrg", size)
    rng = np.random.default_rng(1)

    def environment() -> Array:
        # The S+ and S- channels are transposes, so H is symmetric.
        e = _rand(rng, (chi, 5, chi), scale=chi**-0.5)
        return e + e[:, np.array([0, 2, 1, 3, 4])].transpose(2, 1, 0)

    def fn(L: Array, W: Array, R: Array, psi: Array) -> Any:
        def matvec(v: Array) -> Array:
            t = einsum("awb,bstc->awstc", L, v)
            t = einsum("awstc,wxus->auxtc", t, W)
            t = einsum("auxtc,xyvt->auvyc", t, W)
            return einsum("auvyc,dyc->auvd", t, R)

        def step(carry: Any, _: None) -> Any:
            v, previous, beta = carry
            r = matvec(v)
            alpha = einsum("astc,astc->", v, r)
            r = r - alpha * v - beta * previous
            beta = jnp.sqrt(einsum("astc,astc->", r, r))
            return (r / beta, v, beta), (alpha, beta)

        start = (_unit(psi), jnp.zeros_like(psi), jnp.zeros((), psi.dtype))
        return lax.scan(step, start, length=steps)[1]

    return wrap(fn), (
        environment(),
        jnp.asarray(_heisenberg_mpo()),
        environment(),
        _rand(rng, (chi, 2, 2, chi)),
    )


def ctmrg_grad(einsum: Einsum, size: str, wrap: Wrap = unchanged) -> Program:
    """value_and_grad, in the iPEPS tensor, through checkpointed CTMRG moves and a
    one-site density matrix (complex128). A fixed random projector replaces the
    SVD, so the cost is realistic and the value has no physical meaning."""
    chi, D, moves = parameters("ctmrg", size)
    rng = np.random.default_rng(2)

    def loss(A: Array, C: Array, T: Array, P: Array) -> Array:
        def absorb(t: Array) -> Array:  # the double layer is never formed
            t = einsum("auUlLb,puldr->aULbpdr", t, A)
            return einsum("aULbpdr,pULDR->adDbrR", t, A.conj())

        @jax.checkpoint
        def move(env: Any, _: None) -> Any:
            C, T = env
            corner = absorb(einsum("xy,alLx,yuUb->auUlLb", C, T, T))
            C = einsum("adDbrR,adDx,brRy->xy", corner, P, P.conj())
            edge = absorb(einsum("xlLa,xuUb->auUlLb", T, P))
            T = einsum("adDbrR,adDy->brRy", edge, P.conj())
            return (_unit(C), _unit(T)), None

        (C, T), _ = lax.scan(move, (C, T), length=moves)
        side = einsum("xa,alLb,by->xlLy", C, T, C)
        top = einsum("xlLa,xuUb->auUlLb", side, T)
        top = einsum("auUlLb,puldr->aULbpdr", top, A)
        bottom = einsum("brRw,adDw->adDbrR", side, T)
        hole = einsum("aULbpdr,adDbrR->pULDR", top, bottom)
        rho = einsum("pULDR,qULDR->pq", hole, A.conj())
        rho = einsum("pq,sq->ps", rho, rho.conj())  # positive whatever P is
        return (rho[0, 0].real + 0.5 * rho[0, 1].real) / einsum("pp->", rho).real

    shapes = [(2, D, D, D, D), (chi, chi), (chi, D, D, chi), (chi, D, D, chi)]
    args = tuple(_rand(rng, s, np.complex128, np.prod(s) ** -0.5) for s in shapes)
    return jax.value_and_grad(wrap(loss)), args


_X, _Y = np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]])
_Z, _ONE = np.diag([1, -1]), np.eye(2)
# Each of the circuit's gates is a rotation about these three in turn.
GENERATORS = np.array(
    [np.kron(_Y, _ONE), np.kron(_ONE, _X), np.kron(_Z, _Z)], np.complex64
)
BOND = -np.array(np.kron(_Z, _Z) + np.kron(_X, _ONE), np.complex64)


def brick_wall(qubits: int) -> list[int]:
    """The first qubit of each gate in a layer, in the order of the gates."""
    return [*range(0, qubits - 1, 2), *range(1, qubits - 1, 2)]


def measured_bonds(qubits: int) -> list[int]:
    return [0, qubits // 2 - 1, qubits - 2]


def circuit_grad(einsum: Einsum, size: str, wrap: Wrap = unchanged) -> Program:
    """value_and_grad of a brick-wall circuit on a rank-n state vector (complex64,
    float32 angles): scan over checkpointed layers, Ising energy on three bonds."""
    n, layers = parameters("circuit", size)
    wires = string.ascii_lowercase[:n]
    paulis, bond = GENERATORS, BOND.reshape(2, 2, 2, 2)

    def energy(theta: Array) -> Array:
        half = theta[..., None, None] / 2
        r = jnp.cos(half) * np.eye(4, dtype=np.float32) - 1j * jnp.sin(half) * paulis
        gates = einsum("lgab,lgbc,lgcd->lgad", r[:, :, 2], r[:, :, 1], r[:, :, 0])

        @jax.checkpoint
        def layer(psi: Array, g: Array) -> Any:
            for q in brick_wall(n):
                pair = wires[q : q + 2]
                psi = einsum(
                    f"AB{pair},{wires}->{wires.replace(pair, 'AB')}", g[q], psi
                )
            return psi, None

        psi = jnp.zeros(2**n, jnp.complex64).at[0].set(1).reshape((2,) * n)
        psi, _ = lax.scan(layer, psi, gates.reshape(layers, n - 1, 2, 2, 2, 2))
        total: Any = 0.0
        for q in measured_bonds(n):
            pair = wires[q : q + 2]
            rho = einsum(
                f"{wires},{wires.replace(pair, 'AB')}->{pair}AB", psi, psi.conj()
            )
            total += einsum("abAB,ABab->", rho, jnp.asarray(bond)).real
        return jnp.asarray(total)

    theta = _rand(np.random.default_rng(3), (layers, n - 1, 3), np.float32, 0.6)
    return jax.value_and_grad(wrap(energy)), (theta,)


def ccsd_residual(einsum: Einsum, size: str, wrap: Wrap = unchanged) -> Program:
    """The ladder, ring and singles terms that dominate a closed-shell CCSD
    iteration (float64, random integrals). Returns (energy, r1, r2)."""
    v, o = parameters("ccsd", size)
    rng = np.random.default_rng(4)

    def fn(*arrays: Array) -> Any:
        t1, t2, oooo, ovov, oovv, ovvv, vvvv = arrays
        tau = t2 + einsum("ia,jb->ijab", t1, t1)
        u = 2 * t2 - t2.transpose(0, 1, 3, 2)
        g = 2 * ovov - ovov.transpose(0, 3, 2, 1)
        Fvv = -einsum("kcld,klad->ac", g, tau)
        Foo = einsum("kcld,ilcd->ki", g, tau)
        r1 = einsum("kdac,ikcd->ia", ovvv, u) + einsum("kcld,ld,ikac->ia", g, t1, u)
        r1 += einsum("ac,ic->ia", Fvv, t1) - einsum("ki,ka->ia", Foo, t1)
        Woooo = einsum("kilj->klij", oooo) + einsum("kcld,ijcd->klij", ovov, tau)
        direct = einsum("kcia->akic", ovov) + einsum("kcad,id->akic", ovvv, t1)
        direct += 0.5 * einsum("ldkc,ilad->akic", ovov, u)
        exchange = einsum("kiac->akci", oovv) - 0.5 * einsum(
            "lckd,ilda->akci", ovov, t2
        )
        half = einsum("akic,kjcb->ijab", direct, u)
        half -= einsum("akci,kjcb->ijab", exchange, t2)
        half -= einsum("bkci,kjac->ijab", exchange, t2)
        half -= einsum("kdac,ijcd,kb->ijab", ovvv, tau, t1)
        half += einsum("ac,ijcb->ijab", Fvv, t2) - einsum("ki,kjab->ijab", Foo, t2)
        r2 = half + half.transpose(1, 0, 3, 2) + einsum("iajb->ijab", ovov)
        r2 += einsum("klij,klab->ijab", Woooo, tau) + einsum(
            "ijcd,acbd->ijab", tau, vvvv
        )
        return einsum("iajb,ijab->", g, tau), r1, r2

    blocks = ["ov", "oovv", "oooo", "ovov", "oovv", "ovvv", "vvvv"]
    return wrap(fn), tuple(
        _rand(rng, [{"o": o, "v": v}[c] for c in b], scale=0.02) for b in blocks
    )


def vmap_mixed(einsum: Einsum, size: str, wrap: Wrap = unchanged) -> Program:
    """<psi|H|psi>/<psi|psi> for a vmapped ensemble of complex128 MPS with float64
    operators: one MPO shared by all samples, one per-sample filter. The MPS batch
    axis is not the leading one. Returns one complex number per sample."""
    batch, chi, sites = parameters("vmap_mixed", size)
    rng = np.random.default_rng(5)

    def sample(mps: Array, filters: Array, W: Array) -> Array:
        def site(env: Any, xs: Any) -> Any:
            (E, N), (A, F) = env, xs
            A = einsum("st,atb->asb", F, A)  # batched real x batched complex
            t = einsum("awb,bsd->awsd", E, A)
            t = einsum("awsd,wxus->auxd", t, W)  # batched complex x shared real
            E = einsum("auc,auxd->cxd", A.conj(), t)
            return (E, einsum("ab,asc,bsd->cd", N, A.conj(), A)), None

        N = jnp.eye(chi, dtype=mps.dtype)
        E = jnp.zeros((chi, 5, chi), mps.dtype).at[:, 0].set(N)
        (E, N), _ = lax.scan(site, (E, N), (mps, filters + jnp.eye(2)))
        return einsum("aa->", E[:, 4]) / einsum("aa->", N)

    args = (
        _rand(rng, (sites, batch, chi, 2, chi), np.complex128, (2 * chi) ** -0.5),
        _rand(rng, (batch, sites, 2, 2), scale=0.3),
        jnp.asarray(_heisenberg_mpo()),
    )
    return wrap(jax.vmap(sample, in_axes=(1, 0, None))), args


PROGRAMS: dict[str, Callable[..., Program]] = {
    "dmrg": dmrg_lanczos,
    "ctmrg": ctmrg_grad,
    "circuit": circuit_grad,
    "ccsd": ccsd_residual,
    "vmap_mixed": vmap_mixed,
}
