"""Counting the bytes that a compiled step sends between devices, from its HLO text."""

import math
import re

import numpy as np

_COMPUTATION = re.compile(r"^(ENTRY )?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?([\w.-]+) = (.+?) ([a-z-]+)\(([^)]*)\)(.*)", re.M)
_CALLEES = re.compile(r"(?:calls|to_apply|computations?)=(\{.*?\}|[\w.-]+)")
# What a device sends round a ring of n, as a multiple of its operands.
_RINGS = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: min(n - 1, 1),
}


def sent(text, slice_size=1):
    """The bytes that one device sends in one call.

    With `slice_size`, so many adjacent devices make a slice, and only bytes between slices count.
    A loop of unknown length counts as one turn, and a branch as its dearest side.
    """
    text = re.sub(r'%|/\*.*?\*/|metadata=\{(?:"[^"]*"|[^}])*\}', "", text)
    bodies = {entry.strip() or name: body for entry, name, body in _COMPUTATION.findall(text)}
    counts = re.findall(r"(?:num_partitions|replica_count)=(\d+)", text.partition("\n")[0])
    devices = math.prod(map(int, counts))

    def of_computation(name):
        total, sizes = 0, {}
        for result, shape, kind, operands, settings in _INSTRUCTION.findall(bodies[name]):
            sizes[result] = size(shape)
            if ring := _RINGS.get(kind.removesuffix("-start")):
                groups = _groups(settings, devices)
                slices = max(len({at // slice_size for at in group}) for group in groups)
                read = sum(sizes.get(word, 0) for word in re.findall(r"[\w.-]+", operands))
                total += ring(slices) * read
            elif kind == "while":
                test, turn = re.search(r"condition=([\w.-]+), body=([\w.-]+)", settings).groups()
                total += _turns(settings, bodies[test]) * of_computation(turn)
            elif kind in ("call", "conditional", "fusion", "async-start"):
                callees = re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(settings)))
                total += max(map(of_computation, callees))
        return total

    return round(of_computation("ENTRY"))


def size(shape):
    """The bytes of the arrays in an HLO shape."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    bits = sum(int(width or 8) * math.prod(_numbers(sides)) for width, sides in arrays)
    return math.ceil(bits / 8)


def _numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def _turns(settings, test):
    """Old compilers do not state a scan's length, which its test compares the counter with."""
    if stated := re.search(r"known_trip_count\D+(\d+)", settings):
        return int(stated[1])
    bounds = re.findall(r"s(?:32|64)\[\] constant\((\d+)\)", test)
    return int(bounds[0]) if len(bounds) == 1 and "direction=LT" in test else 1


def _groups(settings, devices):
    """The devices that exchange with each other, from any of XLA's ways to write them."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", settings):
        return list(map(_numbers, listed[1].split("},")))
    if iota := re.search(r"groups=\[\d+,(\d+)\]<=(\S+)", settings):
        return _in_order(iota[2]).reshape(-1, int(iota[1]))
    if mesh := re.search(r"groups=mesh\[(.*?)\](?:, device_ids=(\S+))? \{(.*?)\}", settings):
        sides = {name: int(side) for name, side in re.findall(r"'(.*?)'=(\d+)", mesh[1])}
        places = np.indices(list(sides.values())).reshape(len(sides), -1)
        for name, before, part in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", mesh[3]):
            place, length = places[list(sides).index(name)], int(part or sides[name])
            stride = sides[name] // int(before or 1) // length
            place -= place // stride % length * stride
        order = _in_order(mesh[2]) if mesh[2] else np.arange(devices)
        _, group = np.unique(places, axis=1, return_inverse=True)
        return [order[group.ravel() == each] for each in range(group.max() + 1)]
    assert "replica_groups={}" in settings, settings
    return [range(devices)]


def _in_order(text):
    """Reads a list of devices, or one such as `[2,4]T(1,0)`, which is a transposed range."""
    sides, _, order = (_numbers(part) for part in text.partition("T"))
    if "[" not in text:
        return np.array(sides)
    return np.arange(math.prod(sides)).reshape(sides).transpose(order or range(len(sides))).ravel()
