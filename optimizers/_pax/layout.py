"""Where paxclip keeps its state in Pax's optimizer state, and under which keys.

Pax walks its optimizer state by shape, to find the EMA's weights among other things. So paxclip's
state is one more entry beside the base optimizer's entries, and does not wrap them.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.stages import Record, StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._guards import noise
from paxclip.optimizers._window.ledger import OPEN_WINDOW, Ledger

KEY, BUFFER_KEY, WHOLE_KEY = "paxclip", "buffer", "whole_windows"
WEIGHT_NORM = "last/weight_norm"
ACCUMULATOR = "accumulate"
"""The name of the accumulator's stage in the entry."""
FORMAT, WHOLE_FORMAT = 1, 3
"""The version of the entry's layout, which every checkpoint records.

Whole windows add a key. In version 2 they also had a buffer.
"""


class LastWindow(NamedTuple):
    """The norms of the last window that made a step. Summaries repeat them until the next."""

    raw_norm: jax.Array
    clipped_norm: jax.Array
    applied_norm: jax.Array
    weight_norm: jax.Array
    variable_norms: jax.Array


class Tokens(NamedTuple):
    """The total weight of the windows that made a step. One float32 would stop growing."""

    millions: jax.Array
    rest: jax.Array

    def plus(self, weight: jax.Array) -> "Tokens":
        """Adds a window's weight."""
        millions, rest = jnp.divmod(self.rest + weight.astype(self.rest.dtype), 1e6)
        return Tokens(self.millions + millions.astype(jnp.int32), rest)


class Entry(NamedTuple):
    """A typed view of paxclip's entry."""

    state: StageState
    """The ledger and the guards' records."""
    buffer: Tree
    """The open window's mean. `()` unless the window spans several of Pax's steps."""
    clip: Tree
    """The clipper's state."""
    last: LastWindow
    summaries: jax.Array
    """The base optimizer's own summaries of the last step, as one vector."""
    tokens: Tokens | None = None
    """Only a run of whole windows has this, so it also tells what Pax's step counts."""

    @classmethod
    def load(cls, record: Record) -> "Entry":
        """Reads a stored entry."""
        buffer, last = record.get(BUFFER_KEY, ()), LastWindow(**record["last"])
        tokens = Tokens(**record[WHOLE_KEY]) if WHOLE_KEY in record else None
        return cls(record["ledger"], buffer, record["clip"], last, record["summaries"], tokens)

    def stored(self) -> Record:
        """Returns the entry to store."""
        optional = {BUFFER_KEY: self.buffer, WHOLE_KEY: self.tokens and self.tokens._asdict()}
        return {
            "format": jnp.int32(WHOLE_FORMAT if self.tokens else FORMAT),
            "ledger": self.state,
            "clip": self.clip,
            "last": self.last._asdict(),
            "summaries": self.summaries,
        } | {key: value for key, value in optional.items() if jax.tree.leaves(value)}

    @property
    def ledger(self) -> Ledger:
        """The accumulator's scalars."""
        return Ledger.of(self.state, ACCUMULATOR)


def attach(base: Tree, record: Record) -> Tree:
    """Returns the base optimizer's state with a stored entry beside its own."""
    if type(base) is tuple:
        return (*base, {KEY: record})
    if isinstance(base, dict):
        return type(base)({**base, KEY: record})
    raise TypeError(
        f"The optimizer's state is a {type(base).__name__}: return a chain from "
        "get_grad_transformation, as Praxis's optimizers do."
    )


def detach(state: Tree) -> tuple[Tree, Record | None]:
    """Undoes `attach`. A state of stock Pax has no entry."""
    if isinstance(state, dict) and KEY in state:
        return type(state)({k: v for k, v in state.items() if k != KEY}), state[KEY]
    if type(state) is tuple and state and isinstance(state[-1], dict) and KEY in state[-1]:
        return state[:-1], state[-1][KEY]
    return state, None


def entry_of(opt_states: Sequence[Tree]) -> Record | None:
    """The stored entry among a train state's optimizer states, if there is one."""
    return detach(opt_states[0])[1] if opt_states else None


def load(state: Tree) -> tuple[Tree, Entry]:
    """Returns the base optimizer's state and the entry, which must be there."""
    base, record = detach(state)
    if record is None:
        raise ValueError(
            "The optimizer state was made without accumulation, guard or clipper: make it with "
            "this config's init, or fit its checkpoint with `paxclip migrate`."
        )
    return base, Entry.load(record)


def with_ledger(record: Record, ledger: Ledger) -> Record:
    """Returns a stored entry with another ledger. All its other arrays stay where they live."""
    return record | {"ledger": ledger.into(record["ledger"], ACCUMULATOR)}


def ledger_path(field: str) -> str:
    """The name of a field of the ledger among the stored entry's arrays."""
    return f"ledger/stages/{ACCUMULATOR}/{Ledger.stored_keys()[field]}"


def stage_of(path: str) -> str | None:
    """The guard or clipper that holds this array of the stored entry, if one does."""
    stage = path.partition("stages/")[2].split("/")[0]
    return stage if stage not in ("", ACCUMULATOR) else None


def of_open_window(paths: Collection[str]) -> set[str]:
    """Those among the stored entry's arrays that describe the open window."""
    chosen = set(map(ledger_path, OPEN_WINDOW))
    for record in {path.rpartition("/")[0] for path in paths}:
        if all(f"{record}/{key}" in paths for key in noise.KEYS):
            chosen |= {f"{record}/{key}" for key in noise.OPEN_WINDOW}
    return chosen


def count_steps(base: Tree, default: jax.Array) -> jax.Array:
    """The base optimizer's count of steps, which its schedule goes by. Praxis's chains have one."""
    counts = (x for name, x in trees.by_name(base).items() if name.split("/")[-1] == "count")
    return jnp.ravel(next(counts, default))[0]
