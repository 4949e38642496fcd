"""Thins out the products of parameters that only a GPU runs quickly.

Without a GPU, a test that is marked `covering` runs a subset of its cases, in which
each value of each parametrisation appears. `covering(route=["auto"])` runs every case
on that route besides. A GPU runs all the cases, and so does `--all-cases`.
"""

import collections
import itertools


def _axes(item):
    """The names of each parametrisation, whether by a marker or by a fixture."""
    marked = [mark.args[0] for mark in item.iter_markers("parametrize")]
    axes = [(names,) if isinstance(names, str) else tuple(names) for names in marked]
    return axes + [(n,) for n in item.callspec.params if not any(n in a for a in axes)]


def _values(item):
    """Parameters need not be hashable, but cases share the very objects."""
    params = item.callspec.params
    return [(axis, *(id(params[name]) for name in axis)) for axis in _axes(item)]


def _cover(items):
    """Takes the case with the most new values, and then with the least used ones."""
    values, uses = {item: _values(item) for item in items}, collections.Counter()

    def merit(item):
        own = values[item]
        repeats = sum(uses[x] for x in (*own, *itertools.combinations(own, 2)))
        return sum(not uses[x] for x in own), -repeats

    while items and merit(best := max(items, key=merit))[0]:
        uses.update([*values[best], *itertools.combinations(values[best], 2)])
        yield best


def spared(items):
    """Those of the collected cases that need not run."""
    optional = collections.defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("covering")
        if mark and hasattr(item, "callspec"):
            params = item.callspec.params
            if not any(params.get(name) in kept for name, kept in mark.kwargs.items()):
                optional[item.function].append(item)
    return {item for cases in optional.values() for item in {*cases} - {*_cover(cases)}}
