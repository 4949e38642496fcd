"""Thins out the cases that only a GPU runs quickly. `--all-cases` runs them anywhere.

Without a GPU, a test that is marked `covering` runs a subset of its cases, in which
each value of each parametrisation appears.

- `covering(route=["auto"])` runs every case on that route besides.
- `covering(("dtype", "limit"), "shape")` names what to cover instead: here each
  combination of a dtype and a limit, and each shape.

A test that is marked `halved` has random cases, and runs the first half of them.
By default, Hypothesis draws half as many too.
"""

import collections
import itertools


def _values(item):
    """Parameters need not be hashable, but cases share the very objects."""
    params = item.callspec.params
    named = item.get_closest_marker("covering").args
    groups = named or [mark.args[0] for mark in item.iter_markers("parametrize")]
    axes = [(names,) if isinstance(names, str) else tuple(names) for names in groups]
    axes += [(name,) for name in params if not any(name in axis for axis in axes)]
    return [(axis, *(id(params[name]) for name in axis)) for axis in axes]


def _cover(items):
    """Takes the case with the most new values, and then with the least used ones."""
    values, uses = {item: _values(item) for item in items}, collections.Counter()

    def merit(item):
        own = values[item]
        repeats = sum(uses[x] for x in (*own, *itertools.combinations(own, 2)))
        return sum(not uses[x] for x in own), -repeats

    while merit(best := max(items, key=merit))[0]:
        uses.update([*values[best], *itertools.combinations(values[best], 2)])
        yield best


def spared(items):
    """Those of the collected cases that need not run."""
    optional, drawn = collections.defaultdict(list), collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("halved"):
            drawn[item.function].append(item)
        mark = item.get_closest_marker("covering")
        if mark and hasattr(item, "callspec"):
            params = item.callspec.params
            if not any(params.get(name) in kept for name, kept in mark.kwargs.items()):
                optional[item.function].append(item)
    return set().union(
        *({*cases} - {*_cover(cases)} for cases in optional.values()),
        *(cases[(len(cases) + 1) // 2 :] for cases in drawn.values()),
    )
