"""The state that every stage keeps, and reading metrics from it.

A stage is a clipper, a guard or an accumulator. Its record is the dictionary of its arrays.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from paxclip.optimizers._base import checks, trees

R = TypeVar("R", bound="TypedRecord")
Record: TypeAlias = dict[str, Any]
"""One stage's arrays by name. Names that start with `_` are memory; the rest are metrics."""
_LAST_COUNT = 2**31 - 1


class StageState(NamedTuple):
    """Records by stage name.

    The names are dictionary keys, so they survive `jit` and any checkpoint library. Pax's
    checkpoints record the names of this class and its field, so neither may change.
    """

    stages: dict[str, Record]


def counted(count: jax.Array, flag: ArrayLike = True) -> jax.Array:
    """Adds 1 where `flag` holds. A count stays at the largest int32, and never turns negative."""
    return count + jnp.logical_and(flag, count < _LAST_COUNT)


def next_place(count: jax.Array, length: int) -> jax.Array:
    """Adds 1 to a count whose remainder is a place in a ring. At the end it goes back one turn."""
    return count + jnp.where(count < _LAST_COUNT, 1, 1 - length)


def named_records(state: optax.OptState) -> list[tuple[str, Record]]:
    """Every stage's own name and its record, in a state of any nesting."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, StageState))
    return [item for node in nodes if isinstance(node, StageState) for item in node.stages.items()]


def records(state: optax.OptState) -> dict[str, Record]:
    """Every stage's record under a name that no other has."""
    named = named_records(state)
    # Optax's clips need no names, and one optimizer often has several. So clippers get numbers.
    names = [name for name, _ in named]
    for index, (name, record) in enumerate(named):
        if "clipped_steps" in record and (earlier := [n for n, _ in named[:index]].count(name)):
            names[index] = f"{name}_{earlier + 1}"
    checks.distinct("stages", names)
    return {name: record for name, (_, record) in zip(names, named, strict=True)}


class TypedRecord:
    """A base for dataclasses that give a record's keys names and types.

    The state holds the plain dictionary, so that checkpoints do not depend on these classes.
    """

    MEMORY: ClassVar[tuple[str, ...]] = ()
    """The fields that are no metrics. Their keys start with `_`."""

    @classmethod
    def stored_keys(cls) -> dict[str, str]:
        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        return {name: f"_{name}" if name in cls.MEMORY else name for name in names}

    @classmethod
    def describes(cls, record: object) -> bool:
        """Whether `record` is a stored record of this type."""
        return isinstance(record, dict) and record.keys() == set(cls.stored_keys().values())

    @classmethod
    def load(cls: type[R], record: Record) -> R:
        return cls(**{name: record[key] for name, key in cls.stored_keys().items()})

    def stored(self) -> Record:
        return {key: getattr(self, name) for name, key in self.stored_keys().items()}

    def replace(self: R, **fields: object) -> R:
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    @classmethod
    def find(cls: type[R], state: optax.OptState) -> dict[str, R]:
        """The records of this type by stage name, in a state of any nesting."""
        pairs = records(state).items()
        return {name: cls.load(_unboxed(record)) for name, record in pairs if cls.describes(record)}


def _unboxed(record: Record) -> Record:
    """Flax NNX puts each array of an optimizer's state in a box."""
    return {
        key: _unboxed(value) if isinstance(value, dict) else jax.tree.leaves(value)[0]
        for key, value in record.items()
    }


def metrics(state: optax.OptState) -> dict[str, jax.Array]:
    """The entries of all records that are no memory, as `"<stage name>/<key>"`."""
    return {
        f"{name}/{key}": value
        for name, record in records(state).items()
        for key, value in trees.by_name(record).items()
        if not key.startswith("_")
    }
