"""Reading and resizing the grid of a Pallas kernel, on JAX 0.4.26 and on recent releases."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax

from paxclip.optimizers._base import versions
from paxclip.optimizers._base.versions import ClosedJaxpr, JaxprEqn

_RESTATED = ("array_aval", "cost_estimate", "in_shapes", "origin", "out_avals", "out_shapes")
"""The fields that only repeat the arrays' types, or that change no value."""


class Grid(NamedTuple):
    """The steps of a `pallas_call`."""

    sizes: Sequence[object]
    """A dynamic one is no `int`, and is among the first operands."""
    numbered: list[int]
    """The axes as `program_id` numbers them, which leaves out those that `vmap` has added."""
    index_maps: "list[ClosedJaxpr | None]"
    """One for each operand and each result, or `None` if every step sees all of it."""
    blocks: list[dict[int, int]]
    """The size of a step's part of each, along the dimensions whose index counts whole blocks."""

    @classmethod
    def of(cls, equation: JaxprEqn) -> "Grid | None":
        """Reads an equation's grid, unless that has a form which is not known here."""
        params, grid = equation.params, equation.params["grid_mapping"]
        is_remapped = params.get("mesh") or getattr(grid, "get_grid_indices", None)
        if is_remapped or any(hasattr(x, "array_shape_dtype") for x in grid.block_mappings):
            return None
        vmapped = grid.vmapped_dims if hasattr(grid, "vmapped_dims") else grid.mapped_dims
        numbered = [axis for axis in range(len(grid.grid)) if axis not in vmapped]
        prefetched = len(equation.invars) + len(equation.outvars) - len(grid.block_mappings)
        mappings = [*[None] * prefetched, *grid.block_mappings]
        index_maps = [x and x.index_map_jaxpr for x in mappings]
        return cls(grid.grid, numbered, index_maps, [_sizes(x) if x else {} for x in mappings])


def _sizes(mapping: Any) -> dict[int, int]:
    kinds = [type(x).__name__ for x in mapping.block_shape]
    is_unblocked = type(getattr(mapping, "indexing_mode", None)).__name__ == "Unblocked"
    if is_unblocked or not {"Blocked", "Element", "Mapped", "Squeezed", "int"}.issuperset(kinds):
        return {}
    sizes = [x if isinstance(x, int) else getattr(x, "block_size", 1) for x in mapping.block_shape]
    return {dim: size for dim, size in enumerate(sizes) if kinds[dim] != "Element"}


def parameters(equation: JaxprEqn, sizes: Sequence[object]) -> dict[str, object]:
    """A kernel's parameters in plain containers, less its arrays' types, for a grid of `sizes`."""

    def kept(fields: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in fields.items() if name not in _RESTATED}

    grid = equation.params["grid_mapping"]
    blocks = [x and kept(vars(x)) for x in grid.block_mappings]
    fields = vars(grid) | {"grid": sizes, "block_mappings": blocks}
    return kept(equation.params) | {"grid_mapping": fields}


def shrunk(
    equation: JaxprEqn, axis: int, count: Fraction, shapes: Sequence[tuple[int, ...]]
) -> dict[str, object]:
    """The parameters for one in `count` steps along `axis`, on operands and results of `shapes`."""
    params, grid, first = equation.params, equation.params["grid_mapping"], len(equation.invars)
    sizes = tuple(n // count if at == axis else n for at, n in enumerate(grid.grid))
    if "out_shapes" in params:
        types = {
            name: tuple(map(jax.ShapeDtypeStruct, part, [x.dtype for x in params[name]]))
            for name, part in (
                ("in_shapes", shapes[first - len(params["in_shapes"]) : first]),
                ("out_shapes", shapes[first:]),
            )
        }
        return {"grid_mapping": grid.replace(grid=sizes), **types}
    blocks = tuple(
        x.replace(array_aval=versions.reshaped_type(x.array_aval, shape))
        for x, shape in zip(grid.block_mappings, shapes[-len(grid.block_mappings) :], strict=True)
    )
    cost = params["cost_estimate"]
    return {
        "grid_mapping": grid.replace(grid=sizes, block_mappings=blocks),
        "out_avals": tuple(map(versions.reshaped_type, params["out_avals"], shapes[first:])),
        "cost_estimate": cost
        and dataclasses.replace(cost, **{name: n // count for name, n in vars(cost).items()}),
    }
