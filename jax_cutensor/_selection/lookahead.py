"""Remembers the pairs that were traced last, as they are likely to be lowered next.

Lowering sees one pair at a time, and would wait for each one's kernels to compile.
Knowing those to come lets it compile them meanwhile. No decision depends on this.
"""

import collections
import functools
from collections.abc import Iterator

from jax_cutensor._options import Options
from jax_cutensor._pair import Pair

_MOST_PAIRS = 1024

_traced: collections.deque[tuple[Pair, Options]] = collections.deque(maxlen=_MOST_PAIRS)


def note(pair: Pair, options: Options) -> None:
    _traced.append((pair, options))


def after(pair: Pair, options: Options) -> Iterator[Pair]:
    """The canonical pairs that were traced, with these options, since `pair` was."""
    found = False
    for traced, its_options in _traced.copy():
        if its_options == options and traced.is_static and not traced.is_empty:
            if found:
                yield _canonical(traced)
            found = found or _canonical(traced) == pair


_canonical = functools.lru_cache(_MOST_PAIRS)(Pair.canonical)
