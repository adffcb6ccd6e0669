"""Compiling for an NVIDIA H100 where there is none, and counting what the program would do."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

# The model of time: so many bytes a second, and so many seconds for each kernel and host wait.
BANDWIDTH, LAUNCH, ROUND_TRIP = 3e12, 2.5e-6, 15e-6

_CHIP = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_NO_KERNEL = re.compile(
    "parameter|constant|bitcast|(get-)?tuple(-element)?|opt-barrier|after-all|add-dependency"
    "|(partition|replica)-id|.*-done"
)


@functools.cache
def devices(count: int = 1) -> list[Any]:
    """Devices to compile for. Nothing can run on them."""
    chip = " ".join(f"{key}: {value}" for key, value in _CHIP.items())
    target = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 10 } "
        f"gpu_device_info {{ {chip} }}"
    )
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=target, topology=f"1x1x{count}"
    )
    return list(found.devices)


def compiled(step: Callable[..., Any], state: Any, inputs: Any, sharding: Any = None) -> Any:
    """Compiles `state = step(state, inputs)` with the state donated. Shapes will do for arrays."""
    sharding = sharding or (lambda _: jax.sharding.SingleDeviceSharding(devices()[0]))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(x)), (state, inputs)
    )
    return jax.jit(step, donate_argnums=0).lower(*shapes).compile()


class Work(NamedTuple):
    """What a program does. A wait is the host reading a flag back, to choose what runs next."""

    kernels: int = 0
    traffic: int = 0
    """The bytes of all kernels' operands and results."""
    waits: int = 0

    @property
    def seconds(self) -> float:
        """The modelled time, which is no measurement."""
        return self.kernels * LAUNCH + self.traffic / BANDWIDTH + self.waits * ROUND_TRIP


def total(*works: Work) -> Work:
    """The work of doing each in turn."""
    return Work(*map(sum, zip(*works, strict=True)))


def work(program: Any, *, busy: bool = True) -> Work:
    """Counts one call.

    A `busy` call takes the dearest side of each branch, and one turn of each loop whose length is
    not known. An idle call takes the cheapest side, and no turn.
    """
    bodies = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", program.as_text(), re.M | re.S)
    listings = {entry.strip() or name: text for entry, name, text in bodies}

    def steps(name: str) -> Iterator[Work]:
        text, sizes = re.sub(r"/\*.*?\*/|metadata=\{.*?\}", "", listings[name]), {}
        for result, shape, kind, operands, settings in re.findall(
            r"%(\S+) = (.+?) ([\w-]+)\(([^)]*)\)(.*)", text
        ):
            sizes[result] = _bytes(shape)
            callees = [each for each in re.findall(r"%([\w.-]+)", settings) if each in listings]
            if kind == "conditional":
                sides = sorted((total(*steps(each)) for each in callees), key=lambda w: w.seconds)
                yield from (Work(waits=1), sides[-1 if busy else 0])
            elif kind == "while":
                test, turn = (total(*steps(each)) for each in callees)
                if length := re.search(r"known_trip_count\D+(\d+)", settings):
                    yield from [turn] * int(length[1])
                else:
                    yield from [test, Work(waits=1)] * (1 + busy) + [turn] * busy
            elif kind == "call":
                yield from steps(callees[0])
            elif kind.endswith("-start"):  # Its result repeats its operands.
                yield Work(1, sizes[result])
            elif not _NO_KERNEL.fullmatch(kind):
                read = {*re.findall(r"%([\w.-]+)", operands)}
                yield Work(1, sizes[result] + sum(sizes[each] for each in read))

    return total(*steps("ENTRY"))


def _bytes(shape: str) -> int:
    sizes = [
        np.prod([int(n) for n in sides.split(",") if n], dtype=int) * int(bits or 8) / 8
        for bits, sides in re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    ]
    return math.ceil(sum(sizes))
