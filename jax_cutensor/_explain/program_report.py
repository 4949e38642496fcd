"""What `explain` returns for a function, and its tables."""

import dataclasses
import html

from jax_cutensor._explain import tables

_MOST_ROWS = 10
_NOISE = 1.1  # The estimates cannot tell a smaller gain or loss from none.
_PAIR_HEADING = "pair", "operands", "runs", "XLA ms", "our ms", "route"
_SOLVER_HEADING = "factorisation", "matrices", "runs", "JAX ms", "our ms", "solver"

# A group's name, operands, route and notes, its runs, and their time in JAX and here.
_Line = tuple[str, str, str, str, float, float, float]


@dataclasses.dataclass(frozen=True)
class PairGroup:
    """A program's contractions of two tensors that are the same but for their labels.

    Attributes:
      subscripts: the contraction in einsum notation.
      operands: each operand's dtype and shape.
      runs: how often they run in all, with each trip of a loop counted.
      route: what would run them: `"cutensor"`, `"kernel"` or `"xla"`. It is
        `"undecided"` for the cheapest ones of a very long program.
      reason: why that route would be chosen.
      ms: the estimated time of one run on that route.
      xla_ms: the estimated time of one run on XLA.
      merged: how many of the original program's contractions each one replaces.
      adds: whether each also adds its result to another tensor, in the same operation.
    """

    subscripts: str
    operands: tuple[str, ...]
    runs: float
    route: str
    reason: str
    ms: float
    xla_ms: float
    merged: int
    adds: bool


@dataclasses.dataclass(frozen=True)
class FactorisationGroup:
    """A program's factorisations of one kind, shape and dtype.

    Attributes:
      kind: `"SVD"`, `"QR"` or `"eigh"`.
      matrices: their dtype, and the shape of one batch.
      runs: how often they run in all, with each trip of a loop counted.
      solver: what would run them: `"kernel"`, `"products"`, `"Cholesky"` or
        `"cuSOLVER"`. An SVD of oblong matrices names that of its QR first.
      reason: why that solver would be chosen.
      ms: the estimated time of one run on that solver.
      jax_ms: the estimated time of one run in plain JAX.
    """

    kind: str
    matrices: str
    runs: float
    solver: str
    reason: str
    ms: float
    jax_ms: float


@dataclasses.dataclass(frozen=True)
class Part:
    """The time that a program spends on one kind of work.

    Attributes:
      kind: the work, such as contractions or one factorisation.
      runs: how often the accelerated program does it.
      plain_ms: its estimated time in all, as plain JAX.
      accelerated_ms: its estimated time in all, under `accelerate`.
    """

    kind: str
    runs: float
    plain_ms: float
    accelerated_ms: float


@dataclasses.dataclass(frozen=True, repr=False)
class ProgramExplanation:
    """What a function should gain from `accelerate`. Every time is an estimate.

    Attributes:
      device: the GPU that the estimates are for.
      pairs: the accelerated program's contractions of two tensors, the costliest first.
      factorisations: its SVDs, QRs and calls of `eigh`, the costliest first.
      parts: its kinds of work, the costliest first.
      caveats: a sentence on each thing that was guessed or left out.
      bound: a sentence on what takes most of the accelerated time.
    """

    device: str
    pairs: tuple[PairGroup, ...]
    factorisations: tuple[FactorisationGroup, ...]
    parts: tuple[Part, ...]
    caveats: tuple[str, ...]
    bound: str

    @property
    def plain_ms(self) -> float:
        """The time of one call as plain JAX under `jit`, in milliseconds."""
        return sum(part.plain_ms for part in self.parts)

    @property
    def accelerated_ms(self) -> float:
        """The time of one call under `accelerate` and `jit`, in milliseconds."""
        return sum(part.accelerated_ms for part in self.parts)

    @property
    def speedup(self) -> float:
        """`plain_ms` divided by `accelerated_ms`."""
        return self.plain_ms / self.accelerated_ms if self.accelerated_ms else 1.0

    @property
    def verdict(self) -> str:
        """The two times, the gain and what limits it, in two sentences."""
        gain = "no clear gain"
        if not 1 / _NOISE < self.speedup < _NOISE:
            gain = f"{self.speedup:.1f} times the speed"
        return (
            f"On {self.device}, expect about {_figure(self.plain_ms, 2)} ms as plain "
            f"JAX and {_figure(self.accelerated_ms, 2)} ms accelerated: {gain}.\n"
            f"{self.bound}"
        )

    def __repr__(self) -> str:
        texts = [*map(tables.as_text, self._tables()), "\n".join(self._remarks())]
        return "\n\n".join(texts)

    def _repr_html_(self) -> str:
        remarks = (f"<p>{html.escape(remark)}</p>" for remark in self._remarks())
        return "".join([*map(tables.as_html, self._tables()), *remarks])

    def _tables(self) -> list[list[tables.Row]]:
        pairs: list[_Line] = []
        for x in self.pairs:
            notes = f", {x.merged} merged" * (x.merged > 1) + ", with a sum" * x.adds
            names = x.subscripts, " ".join(x.operands), x.route, notes
            pairs.append((*names, x.runs, x.runs * x.xla_ms, x.runs * x.ms))
        solved = [
            (x.kind, x.matrices, x.solver, "", x.runs, x.runs * x.jax_ms, x.runs * x.ms)
            for x in self.factorisations
        ]
        parts = [
            (x.kind, *_figures(x.runs, x.plain_ms, x.accelerated_ms))
            for x in self.parts
        ]
        every: list[list[tables.Row]] = [
            [_PAIR_HEADING, *_shortened(pairs)],
            [_SOLVER_HEADING, *_shortened(solved)],
            [("work", "runs", "plain ms", "accelerated ms"), *parts],
        ]
        return [rows for rows in every if rows[1:]]

    def _remarks(self) -> list[str]:
        remarks = []
        if merged := [group for group in self.pairs if group.merged > 1]:
            before = _count(sum(group.runs * group.merged for group in merged))
            after = _count(sum(group.runs for group in merged))
            remarks.append(f"Merging turns {before} runs of pairs into {after}.")
        if sums := sum(group.runs for group in self.pairs if group.adds):
            remarks.append(f"Sums fused into pairs: {_count(sums)}.")
        return [*remarks, *self.caveats, *self.verdict.splitlines()]


def _shortened(lines: list[_Line]) -> list[tables.Row]:
    """A row for each of the first lines, and one for all the rest."""
    rows = [
        (name, operands, *_figures(*numbers), route + notes)
        for name, operands, route, notes, *numbers in lines[:_MOST_ROWS]
    ]
    if rest := lines[_MOST_ROWS:]:
        _, _, routes, _, *columns = zip(*rest, strict=True)
        figures = _figures(*map(sum, columns))
        rows.append((f"{len(rest)} more", "", *figures, ", ".join(sorted({*routes}))))
    return rows


def _figures(runs: float, *times: float) -> tables.Row:
    return _count(runs), *map(_figure, times)


def _count(runs: float) -> str:
    return f"{runs:.2f}".rstrip("0").rstrip(".")


def _figure(ms: float, digits: int = 3) -> str:
    """So many significant digits, with no exponent for any likely time."""
    return f"{float(f'{ms:.{digits}g}'):.12g}"
