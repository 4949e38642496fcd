"""The heat capacity of the Ising torus, by differentiating a contraction twice.

    python examples/ising.py --plot heat_capacity.png    # The plot needs matplotlib.
    python examples/ising.py --size 12                   # For a GPU.

The contraction is exact, so its tensors have 4 ** (size + 1) entries.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cutensor import contract

CRITICAL_TEMPERATURE = 2 / np.log(1 + np.sqrt(2))


def site_tensor(coupling: Array) -> Array:
    """Weighs a spin's bonds to the left and up, and passes it right and down."""
    left, up, right, down = np.meshgrid(*[[1, -1]] * 4, indexing="ij")
    weights: Array = jnp.exp(coupling * (left + up) * down) * (right == down)
    return weights


def log_partition_function(coupling: Array, size: int) -> Array:
    """ln Z per site, at K = J / T."""
    site = site_tensor(coupling)
    states = 2**size

    def add_site(strip: Array, _: None) -> tuple[Array, None]:
        # The site takes the first spin of the open row, u, and puts its own at the
        # end, d. So the shape never changes, and after a row the order is restored.
        # s is the row's seam, o its other spins, and t the top row.
        grown = contract("sluot,lurd->srodt", strip, site)
        return grown.reshape(strip.shape), None

    def add_row(rows: Array, _: None) -> tuple[Array, Array]:
        strip = jnp.eye(2)[:, :, None, None, None] * rows.reshape(2, -1, states)
        strip, _ = lax.scan(add_site, strip, length=size)
        rows = jnp.trace(strip).reshape(states, states)
        scale = lax.stop_gradient(rows.max())  # It cancels, and keeps Z in range.
        return rows / scale, jnp.log(scale)

    rows, log_scales = lax.scan(add_row, jnp.eye(states), length=size)
    return (jnp.log(jnp.trace(rows)) + log_scales.sum()) / size**2


@functools.partial(jax.jit, static_argnames="size")
def thermodynamics(coupling: Array, size: int = 8) -> tuple[Array, Array]:
    """ln Z and C = K² d²(ln Z)/dK², per site. Needs `jax_enable_x64`."""

    # With one parameter, forward mode costs no more, and stores no intermediates.
    def value_and_slope(k: Array) -> tuple[Array, Array]:
        log_z, slope = jax.jvp(lambda k: log_partition_function(k, size), (k,), (1.0,))
        return log_z, slope

    (log_z, _), (_, curvature) = jax.jvp(value_and_slope, (coupling,), (1.0,))
    return log_z, coupling**2 * curvature


def plot_heat_capacity(size: int, path: str, points: int = 26) -> None:
    from matplotlib.figure import Figure

    temperatures = np.linspace(1.5, 3.5, points)
    capacities = [thermodynamics(1 / t, size)[1] for t in temperatures]
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(temperatures, capacities, "o-", label=f"{size} x {size} torus")
    axes.axvline(CRITICAL_TEMPERATURE, color="grey", ls="--", label="Onsager's $T_c$")
    axes.set(xlabel="temperature $T / J$", ylabel="heat capacity per site")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="The Ising model on a square torus.")
    parser.add_argument("--size", type=int, default=8, help="sites along a side")
    parser.add_argument("--coupling", type=float, default=0.44, help="K = J / T")
    parser.add_argument("--plot", metavar="FILE", help="plot C against temperature")
    args = parser.parse_args()
    if args.size < 2:
        parser.error("needs a size of at least 2")

    jax.config.update("jax_enable_x64", True)
    log_z, capacity = thermodynamics(np.float64(args.coupling), args.size)
    print(f"per site: ln Z = {log_z:.13f}, C = {capacity:.13f}")
    if args.plot:
        plot_heat_capacity(args.size, args.plot)


if __name__ == "__main__":
    main()
