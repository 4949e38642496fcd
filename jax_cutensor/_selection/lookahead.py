"""Remembers the pairs that were traced last, as they are likely to be lowered next.

Lowering sees one pair at a time, and would wait for each one's kernels to compile.
Knowing those to come lets it compile them meanwhile. No decision depends on this.
"""

import collections
from collections.abc import Iterator

from jax_cutensor._options import Options
from jax_cutensor._pair import Pair

_traced: collections.deque[tuple[Pair, Options]] = collections.deque(maxlen=1024)


def note(pair: Pair, options: Options) -> None:
    _traced.append((pair, options))


def take() -> Iterator[tuple[Pair, Options]]:
    """Canonical pairs, from the latest. Each is forgotten once it is yielded."""
    while True:
        try:
            pair, options = _traced.pop()
        except IndexError:
            return
        if pair.is_static and not pair.is_empty:
            yield pair.canonical(), options
