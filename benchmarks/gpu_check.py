"""Compiles for an H100, and fails where a count misses its limit. Nothing runs on a GPU.

The first argument is the folder that `export_learner.py` has filled. Others name the sections.
"""

import dataclasses
import pathlib
import pickle
import sys
from typing import Any

import h100
import harness
import jax
import models
import numpy as np
import optax
import replicas
import steps
import tiles
from h100 import Work
from harness import K, show
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import Step, optimizing, ours

from paxclip import optimizers

# Scalars and the totals of rows also count as traffic. This is their allowance, in passes.
SCALARS = 0.1


def compiled(step: Step, params: Any, inputs: Any = None, sharding: Any = None) -> Any:
    """The step's program. The default input is a gradient."""
    state = jax.eval_shape(step.init, params)
    return h100.compiled(step.function, state, params if inputs is None else inputs, sharding)


def of_window(program: Any, calls: int) -> Work:
    """The work of so many calls, of which the last makes a step."""
    return h100.total(*[h100.work(program, busy=False)] * (calls - 1), h100.work(program))


def table(title: str, shapes: models.Shapes, rows: dict[str, list[Step]]) -> dict[str, Work]:
    """Prints each row's work beside the first's. The returned traffic is in passes."""
    params, found = models.weights(shapes), {}
    print(f"\n{title}\n| | Passes | Kernels | Host waits | Modelled time |")
    for name, parts in rows.items():
        work = h100.total(*(of_window(compiled(step, params), step.calls) for step in parts))
        found[name] = work
        print_row(name, work, harness.size(params), next(iter(found.values())))
    return found


def print_row(name: str, work: Work, size: int, first: Work) -> None:
    """`size` is the weights' bytes."""
    passes, time = work.traffic / size, work.seconds / first.seconds
    print(f"| {name} | {passes:.1f} | {work.kernels:,} | {work.waits} | {time:.2f} |", flush=True)


def require(name: str, work: Work, *, passes: int, waits: int) -> None:
    """Holds work on GPT-2's variables to its limits."""
    show(f"{name}: passes", work.traffic / (4 * models.GPT2.weights), most=passes + SCALARS)
    show(f"{name}: host waits", work.waits, most=waits)


def window() -> None:
    """The optimizer alone, on GPT-2's variables."""
    guards = [optimizers.skip_spikes(), optimizers.stop_after(100), optimizers.name_culprit()]
    found = table(
        f"One window: K={K}, Adam, {models.GPT2.weights / 1e6:.0f}M weights",
        models.GPT2.shapes,
        {
            "floor": steps.floor(),
            "apply_gradients": [optimizing(ours())],
            "skip_window": [optimizing(ours(on_anomaly="skip_window"))],
            "three guards": [optimizing(ours(guard=guards))],
            "noise_scale": [optimizing(ours(guard=optimizers.noise_scale()))],
            "update": [optimizing(ours(), by_update=True)],
            "MultiSteps": [optimizing(steps.multi_steps())],
        },
    )
    limits = {"apply_gradients": 40, "skip_window": 32, "three guards": 40, "noise_scale": 47}
    for name, passes in (limits | {"update": 63}).items():
        require(name, found[name], passes=passes, waits=K)
    for name, most in (("apply_gradients", 1.55), ("skip_window", 1.25), ("three guards", 1.55)):
        show(f"{name} / floor, modelled", found[name].seconds / found["floor"].seconds, most=most)


def small_models() -> None:
    """At 21M weights, the kernels' launches weigh more."""
    for title, shapes in (
        ("20 matrices", models.matrices(20, 1024)),
        ("a transformer", models.transformer(512, 6, 4096, 128).shapes),
    ):
        rows = {"paxclip": [optimizing(ours())], "MultiSteps": [optimizing(steps.multi_steps())]}
        own, peer = table(f"One window: 21M weights in {title}", shapes, rows).values()
        show("MultiSteps / paxclip, modelled", peer.seconds / own.seconds, least=1.4)


def no_accumulation() -> None:
    """One optimizer step."""
    found = table(
        "No accumulation",
        models.GPT2.shapes,
        {
            "optax's clip": [optimizing(steps.adam(optax.clip_by_global_norm), 1)],
            "our clip": [optimizing(steps.adam(optimizers.clip_by_global_norm), 1)],
            "with the check": [optimizing(ours(1), 1)],
            "the same by update": [optimizing(ours(1), 1, by_update=True)],
        },
    )
    passes = round(found["optax's clip"].traffic / (4 * models.GPT2.weights))
    require("our clip", found["our clip"], passes=passes, waits=0)
    require("with the check", found["with the check"], passes=passes, waits=1)


def in_step() -> None:
    """Temporaries, under SGD and with few rows, so that nothing else hides the gradient's."""
    for title, model, rows in (
        ("a deep MLP", models.mlp(2048, 12), 32),
        ("a transformer", models.transformer(512, 6, 4096, 64), 1),
    ):
        params, sgd = models.weights(model.shapes), optax.sgd(1.0)
        batch = jax.ShapeDtypeStruct((K * rows, *model.row.shape), model.row.dtype)
        ways = {
            "bare scan": (steps.bare_scan(model.loss, sgd), 1),
            "sub_batched": (steps.split(model.loss, sgd), 1.05),
            "accumulate_value_and_grad": (steps.gated(model.loss, sgd), 1.1),
        }
        print(f"\nInside one step: {title}")
        for platform, compiler in (("H100", h100), ("CPU", harness)):
            found = {}
            for name, (step, most) in ways.items():
                program = compiler.compiled(step.function, jax.eval_shape(step.init, params), batch)
                found[name] = program.memory_analysis().temp_size_in_bytes
                ratio = found[name] / found["bare scan"]
                show(f"{platform}, {name}: temporaries / a bare scan's", ratio, most=most)


def mesh() -> None:
    """Four GPUs, with the matrices sharded. Only scalars may cross between them."""
    devices = Mesh(np.array(h100.devices(4)), ("x",))
    params = models.weights(models.transformer(2048, 2, 32768, 1024).shapes)
    program = compiled(
        optimizing(ours()),
        params,
        sharding=lambda leaf: NamedSharding(devices, P("x") if leaf.ndim == 2 else P()),
    )
    work, sizes = of_window(program, K), harness.collectives(program)
    print("\nOne window on a mesh of 4")
    show("passes over a shard", work.traffic / (harness.size(params) / 4), most=40 + 2 * SCALARS)
    show("host waits", work.waits, most=K)
    show("collectives in the program", len(sizes), most=2)
    show("their largest, in numbers a variable", max(n for _, n in sizes) / len(params), most=3)


def on_replicas() -> None:
    """The bytes between four GPUs, and the copies of the weights on each."""
    replicas.bytes_sent(h100.devices(4))
    replicas.copies(h100.devices(4))


def in_tiles() -> None:
    """The temporaries of long rows. The target is 0.25, and this holds them to what is reached."""
    tiles.memory(h100, 0.36)


def train_step() -> None:
    """GPT-2's whole step. The model of time leaves out the matrix products, so it is not shown."""
    model = models.GPT2
    params, size = models.weights(model.shapes), 4 * model.weights
    print(f"\nWhole train step: K={K}, sub-batches of 1,024 tokens")
    print("| | Passes | Kernels | Host waits | Temporaries and state, in weights |")
    for name, step in steps.whole_steps(model.loss).items():
        batch = jax.ShapeDtypeStruct((K // step.calls, *model.row.shape), model.row.dtype)
        program = compiled(step, params, batch)
        work, state = of_window(program, step.calls), jax.eval_shape(step.init, params)
        memory = (program.memory_analysis().temp_size_in_bytes + harness.size(state)) / size
        passes = work.traffic / size
        print(f"| {name} | {passes:.0f} | {work.kernels:,} | {work.waits} | {memory:.2f} |")


def learner() -> None:
    """The Learner's update with its summaries, as Pax's JAX has lowered it."""
    print("\nThe Learner\n| | Passes | Kernels | Host waits | Modelled time |")
    limits = {"Learner": 45, "Learner, optax's Adam": 43, "Learner, skip_window": 35}
    found = {}
    for name in ("stock", *limits, "stock, K=1", "Learner, K=1"):
        program = h100.compiled(*_loaded(pathlib.Path(sys.argv[1]) / name))
        found[name] = of_window(program, 1 if "K=1" in name else K)
        peer = found["stock, K=1" if "K=1" in name else "stock"]
        print_row(name, found[name], 4 * models.GPT2.weights, peer)
    for name, passes in limits.items():
        require(name, found[name], passes=passes, waits=K)
    require("Learner, K=1", found["Learner, K=1"], passes=15, waits=1)


def _loaded(file: pathlib.Path) -> tuple[Any, Any, Any]:
    """A lowered step, and the shapes of its state and its gradient."""
    kinds, num_state, fields = pickle.loads(file.read_bytes())
    shapes = [jax.ShapeDtypeStruct(*kind) for kind in kinds]
    arguments = (shapes[:num_state], shapes[num_state:])
    blank = jax.export.export(jax.jit(lambda state, _: state), platforms=["cuda"])(*arguments)
    return dataclasses.replace(blank, **fields).call, *arguments


if __name__ == "__main__":
    sections = [
        window,
        small_models,
        no_accumulation,
        in_step,
        mesh,
        on_replicas,
        in_tiles,
        learner,
    ]
    harness.main([*sections, train_step], sys.argv[2:] or [each.__name__ for each in sections])
    if harness.MISSED:
        raise SystemExit("Failed: " + "; ".join(harness.MISSED))
