"""Which rows of a table `--quick` runs."""

import itertools
import zlib


def shuffled(rows, name=repr):
    """In an order that depends on nothing but their names."""
    return sorted(rows, key=lambda row: zlib.crc32(name(row).encode()))


def covering(rows, features, limit=None):
    """Rows that between them have every feature, or as many as `limit` rows can have."""
    left, seen, chosen = list(rows), set(), []
    while left and len(chosen) != limit:
        best = max(left, key=lambda row: len(features(row) - seen))
        if limit is None and features(best) <= seen:
            break
        chosen.append(best)
        seen |= features(best)
        left.remove(best)
    return chosen


def pairwise(configurations):
    """Some of these dicts of options, in which any two values still meet."""

    def pairs(options):
        values = sorted(map(repr, options.items()))
        return {*values, *itertools.combinations(values, 2)}

    return covering(configurations, pairs)


def sample_of(items, count):
    """So many rows of one test, with as many different values of each of its arguments as they can have."""

    def values(item):
        return {(name, repr(value)) for name, value in item.callspec.params.items()}

    return covering(shuffled(items, lambda item: item.name), values, count)
