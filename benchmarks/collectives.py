"""Counts what a whole train step exchanges between four CPU devices. Nothing runs."""

import functools
import re
import sys
from typing import Any

import harness
import jax
import jax.numpy as jnp
import models
import optax
import steps
from harness import K, show
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

DEVICES = 4


def counts(program: Any) -> tuple[int, int]:
    """The collectives in the program, and those of them that run for each sub-batch."""
    bodies = re.findall(r"^(?:ENTRY )?%\S+ [^\n]*\{\n.*?^\}", program.as_text(), re.M | re.S)
    once = sum(len(harness.COLLECTIVE.findall(each)) for each in bodies if each.startswith("ENTRY"))
    total = len(harness.collectives(program))
    return total, total - once


def compare(title: str, kind: AxisType, is_sharded: bool, depth: int) -> dict[str, tuple[int, int]]:
    """Compiles each way, with the rows sharded, and perhaps all variables too."""
    mesh = jax.make_mesh((DEVICES,), ("data",), axis_types=(kind,))
    model, found = models.transformer(128, depth, 256, 32), {}

    def placed(spec: P, leaf: Any) -> Any:
        sharding = NamedSharding(mesh, spec if leaf.ndim else P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    params = {
        name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in model.shapes.items()
    }
    batch = placed(P("data"), jax.ShapeDtypeStruct((K * DEVICES, *model.row.shape), jnp.int32))
    print(f"\n{title}, {len(params)} variables")
    for name, step in steps.inside_one_step(model.loss, optax.sgd(1.0)).items():
        if name == "optax.microbatch":
            continue
        state = jax.eval_shape(step.init, params)
        state = jax.tree.map(functools.partial(placed, P("data") if is_sharded else P()), state)
        with jax.set_mesh(mesh):
            program = harness.compiled(step.function, state, batch)
        found[name] = counts(program)
        large = [line for line in program.as_text().splitlines() if _is_gradient_in_loop(line)]
        print(f"  {name}: {found[name][0]} collectives, {found[name][1]} of them in a loop", end="")
        print(f", and {len(large)} of those all-reduce a gradient")
    return found


def _is_gradient_in_loop(line: str) -> bool:
    match = harness.COLLECTIVE.search(line)
    return bool(match and match[2] == "all-reduce" and "128,512" in match[1] and "while" in line)


def _limited(found: dict[str, tuple[int, int]]) -> None:
    for name, most in (("sub_batched", 0), ("accumulate_value_and_grad", 2)):
        show(f"{name}: more for each sub-batch", found[name][1] - found["bare scan"][1], most=most)


def data_parallel() -> None:
    """The weights are replicated."""
    _limited(compare("Data-parallel", AxisType.Auto, False, 2))


def fsdp() -> None:
    """The weights are sharded over the rows' axis."""
    for depth in (2, 6):
        _limited(compare("FSDP", AxisType.Auto, True, depth))


def explicit() -> None:
    """The batch's type names the rows' axis."""
    _limited(compare("Data-parallel on an explicit mesh", AxisType.Explicit, False, 2))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    harness.main([data_parallel, fsdp, explicit], sys.argv[1:])
