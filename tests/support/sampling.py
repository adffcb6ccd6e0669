"""Which of a parametrized test's cases run. Each test runs in any event.

| `--cases` | Runs |
|---|---|
| `all` | Every case |
| `some` | Every case, except of a test that is marked `sample` |
| `one` | The first of those |

`@pytest.mark.sample` runs each value of each parameter, in few combinations. Given texts, it runs
the first case whose name holds each of them.
"""

import itertools

import pytest


def chosen(items, how_many):
    if how_many == "all":
        return items
    kept = set()
    for _, cases in itertools.groupby(items, lambda item: item.nodeid.split("[")[0]):
        kept.update(_sample(list(cases))[: 1 if how_many == "one" else None])
    return [item for item in items if item in kept]


def evenly(cases, count):
    cases = list(cases)
    return [cases[len(cases) * (2 * at + 1) // (2 * count)] for at in range(count)]


def _sample(cases):
    marker = cases[0].get_closest_marker("sample")
    if marker is None or len(cases) == 1:
        return cases
    return [_named(cases, text) for text in marker.args] or _each_value(cases)


def _named(cases, text):
    for case in cases:
        if text in case.callspec.id:
            return case
    raise pytest.UsageError(f"{cases[0].originalname} has no case {text!r} to sample.")


def _each_value(cases):
    unseen = {case: {(k, id(x)) for k, x in case.callspec.params.items()} for case in cases}
    kept = []
    while any(unseen.values()):
        kept.append(max(cases, key=lambda case: len(unseen[case])))
        unseen = {case: own - unseen[kept[-1]] for case, own in unseen.items()}
    return kept
