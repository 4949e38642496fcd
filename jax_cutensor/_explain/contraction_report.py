"""What `explain` returns for a contraction, and its table."""

import dataclasses

from jax_cutensor._explain import tables
from jax_cutensor._units import in_bytes, rounded


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a contraction: a pair of tensors, or a sum or diagonal of one.

    Attributes:
      subscripts: the step in einsum notation.
      operands: each operand's dtype and shape.
      flops: the number of real operations. One complex multiply-add counts as eight.
      bytes: the size of the operands and the result together.
      result_bytes: the size of the result.
      workspace_bytes: the scratch memory that it needs. For XLA, this is the least that
        it must copy.
      arithmetic: the least accurate type in which products may be taken and summed.
      route: what runs it: `"cutensor"`, `"kernel"` or `"xla"`.
      reason: why that route was chosen.
      timings_ms: the time of each candidate that was measured, if any was.
    """

    subscripts: str
    operands: tuple[str, ...]
    flops: int
    bytes: int
    result_bytes: int
    workspace_bytes: int
    arithmetic: str
    route: str
    reason: str
    timings_ms: dict[str, float] = dataclasses.field(hash=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """How a contraction runs.

    Attributes:
      flops: the number of real operations, over all steps and all slices.
      largest_intermediate_bytes: the size of the largest result of any step but the
        last.
      slices: how many times the steps are run, to meet `max_intermediate_bytes`. A step
        that is the same in every slice may run only once, and its `reason` says so.
      steps: the steps of one slice, in order.
      unsliced_flops: the operations that the same path would take without slicing.
    """

    flops: int
    largest_intermediate_bytes: int
    slices: int
    steps: tuple[Step, ...]
    unsliced_flops: int

    def __repr__(self) -> str:
        return f"{tables.as_text(self._rows())}\n{self._totals()}"

    def _repr_html_(self) -> str:
        return tables.as_html(self._rows(), caption=self._totals())

    def _totals(self) -> str:
        flops, largest = rounded(self.flops), in_bytes(self.largest_intermediate_bytes)
        text = f"{flops} FLOPs in all; the largest intermediate is {largest}"
        if self.slices > 1:
            cost = rounded(self.flops, max(self.unsliced_flops, 1))
            text += f"; {self.slices} slices, at {cost} times the FLOPs of no slicing"
        return text

    def _rows(self) -> list[tables.Row]:
        heading = "step operands FLOPs bytes result workspace arithmetic route ms why"
        return [tuple(heading.split())] + [
            (
                step.subscripts,
                " ".join(step.operands),
                rounded(step.flops),
                *map(in_bytes, (step.bytes, step.result_bytes, step.workspace_bytes)),
                step.arithmetic,
                step.route,
                _best_times(step.timings_ms),
                step.reason,
            )
            for step in self.steps
        ]


def _best_times(timings_ms: dict[str, float]) -> str:
    """The best time of each algorithm's plans, whose names differ only in brackets."""
    best: dict[str, float] = {}
    for plan, ms in timings_ms.items():
        name = plan.partition("(")[0]
        best[name] = min(ms, best.get(name, ms))
    return ", ".join(f"{name} {ms:.3g}" for name, ms in best.items()) or "-"
