"""What a checkpoint holds. Pax restores what a config asks for, and ignores the rest."""

import re
from typing import NamedTuple

import jax
import numpy as np
from etils import epath
from paxml.train_states import TrainState
from praxis import py_utils

from paxclip._run import damage, files
from paxclip.configs._checkpoints import verifying
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout

_FIELDS = ("step", "mdl_vars", "opt_states", "extra_state")
# Flax's format prints the tree, and a `NestedMap` prints all its keys before its values, which
# parts "paxclip" from "buffer". Unlike a layer of that name, the buffer holds whole collections.
_BUFFER = re.compile(r"\{'buffer': (?=[^*]*'(?:params|non_trainable)')")
_EMPTY_RECORD = re.compile(r"'[^']*': \{\}")


class Contents(NamedTuple):
    """A checkpoint's arrays."""

    step_dir: epath.Path
    num_arrays: int
    keys: str
    """The keys and brackets of their tree in order, each between slashes."""
    shapes: dict[str, list[int] | None]
    """By the names under which they are stored. Only a checkpoint with digests gives the shapes,
    and in Flax's format only such a one gives the names."""

    def holds(self, *keys: str) -> bool:
        """Whether these keys stand in a row."""
        return f"/{'/'.join(keys)}/" in self.keys

    @property
    def has_buffer(self) -> bool:
        """Whether it holds a window's sum. With whole windows, only format 2 does."""
        return self.holds(layout.KEY, layout.BUFFER_KEY)

    @property
    def is_whole(self) -> bool:
        """Whether it is of a run of whole windows."""
        return self.holds(layout.WHOLE_KEY)

    @property
    def is_across_steps(self) -> bool:
        """Whether paxclip's accumulator has written it, with a step for each sub-batch."""
        return self.has_buffer and not self.is_whole

    def has_part(self, key: str, part: Tree) -> bool:
        """Whether paxclip's entry holds just such arrays under this key."""
        if not self.shapes:
            printed = str(jax.tree.structure({key: part})).removeprefix("PyTreeDef(")[:-1]
            return _keys([printed]) in self.keys
        state = TrainState(np.zeros(()), {}, [{layout.KEY: {key: part}}])
        wanted, saved = _within(key, self._by_name(state)), _within(key, self.shapes)
        return saved.keys() == wanted.keys() and all(
            saved[name] in (None, list(array.shape)) for name, array in wanted.items()
        )

    def has_entry(self, entry: Record) -> bool:
        """Whether it holds an entry of paxclip's like this one."""
        is_alike = self.has_buffer == (layout.BUFFER_KEY in entry)
        is_alike &= self.is_whole == (layout.WHOLE_KEY in entry)
        return is_alike and all(self.has_part(key, entry[key]) for key in ("ledger", "clip"))

    def require_arrays(self, state: TrainState) -> None:
        """Names the arrays of a train state that the checkpoint never had."""
        if self.shapes and (absent := sorted(self._by_name(state).keys() - self.shapes.keys())):
            raise ValueError(
                f"The checkpoint {self.step_dir} holds no {trees.listing(absent, 4)}: give the "
                "config that wrote it, or warm-start with init_from_checkpoint_rules."
            )

    def _by_name(self, state: TrainState) -> dict[str, Tree]:
        return verifying.by_stored_name(state, in_folders=damage.is_in_folders(self.step_dir))

    def placeholders(self, state: TrainState) -> Record | None:
        """Flax's format is read whole and by position, so something must take its entry's place."""
        if not (self.holds(layout.KEY) and damage.is_one_file(self.step_dir)):
            return None
        rest = state.replace(opt_states=[layout.detach(state.opt_states[0])[0]])
        taken = len(jax.tree.leaves(rest, is_leaf=py_utils.is_bprop_masked_node))
        count = len(verifying.read_one_file(self.step_dir)[1]) - taken
        return {"unread": [jax.ShapeDtypeStruct((), np.float32)] * count}


def _within(key: str, by_name: dict[str, Tree]) -> dict[str, Tree]:
    parts = {name.partition(f".{layout.KEY}.")[2]: value for name, value in by_name.items()}
    return {name: value for name, value in parts.items() if name.startswith(key)}


def _keys(names: list[str]) -> str:
    words = re.findall(r"[\w-]+|[()\]]", _EMPTY_RECORD.sub("", " ".join(names)))
    return f"/{'/'.join(words)}/"


def of(step_dir: epath.Path) -> Contents | None:
    """Reads any of the three formats that Pax writes. `None` for any other."""
    state = step_dir / "state"
    if not state.exists():
        return None
    if record := verifying.read(step_dir):
        shapes = {name: array["shape"] for name, array in record.items()}
        return Contents(step_dir, len(shapes), _keys([*shapes]), shapes)
    # Newer Orbax writes `_METADATA` beside the folders too, but with positions for keys.
    names = [path.name for path in state.iterdir() if path.name.startswith(_FIELDS)]
    if not names and (state / "_METADATA").exists():  # OCDBT
        with damage.parsing(state / "_METADATA", step_dir):
            for node in files.read_json(state / "_METADATA")["tree_metadata"].values():
                if not node["value_metadata"]["skip_deserialize"]:
                    names.append(".".join(str(part["key"]) for part in node["key_metadata"]))
    if names:
        return Contents(step_dir, len(names), _keys(names), dict.fromkeys(names))
    if not (state / "checkpoint").exists():
        return None
    printed, places = verifying.read_one_file(step_dir)
    keys = _keys([_BUFFER.sub("paxclip buffer ", printed)])
    return Contents(step_dir, len(jax.tree.leaves(places)), keys, {})
