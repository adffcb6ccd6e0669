"""What a checkpoint holds. Pax restores what a config asks for, and ignores the rest."""

import re
from typing import NamedTuple

from etils import epath

from paxclip._run import files
from paxclip.configs._checkpoints import damage
from paxclip.optimizers._pax import layout

_FIELDS = ("step", "mdl_vars", "opt_states", "extra_state")
# Flax's format prints the tree, and a `NestedMap` prints all its keys before its values, which
# parts "paxclip" from "buffer". Unlike a layer of that name, the buffer holds whole collections.
_BUFFER = re.compile(r"\{'buffer': (?=[^*]*'(?:params|non_trainable)')")


class Contents(NamedTuple):
    """A checkpoint's arrays."""

    num_arrays: int
    keys: str
    """The keys of their tree in order, each between slashes."""

    def holds(self, *keys: str) -> bool:
        """Whether these keys stand in a row."""
        return f"/{'/'.join(keys)}/" in self.keys

    @property
    def is_across_steps(self) -> bool:
        """Whether paxclip's accumulator has written it, with a step for each sub-batch."""
        return self.holds(layout.KEY, layout.BUFFER_KEY) and not self.holds(layout.WHOLE_KEY)

    @property
    def is_format_2(self) -> bool:
        """Whether it is of whole windows, and has the buffer that those no longer keep."""
        return self.holds(layout.KEY, layout.BUFFER_KEY) and self.holds(layout.WHOLE_KEY)


def of(step_dir: epath.Path) -> Contents | None:
    """Reads any of the three formats that Pax writes. `None` for any other."""
    state = step_dir / "state"
    if not state.exists():
        return None
    # Newer Orbax writes `_METADATA` beside the folders too, but with positions for keys.
    names = [path.name for path in state.iterdir() if path.name.startswith(_FIELDS)]
    if names:  # A folder for each array
        count = len(names)
    elif (state / "_METADATA").exists():  # OCDBT
        with damage.parsing(state / "_METADATA", step_dir):
            tree = files.read_json(state / "_METADATA")["tree_metadata"]
        names = [k for k, node in tree.items() if not node["value_metadata"]["skip_deserialize"]]
        count = len(names)
    elif (state / "checkpoint").exists():  # Flax
        printed, arrays = damage.read_one_file(step_dir)
        names, count = [_BUFFER.sub("paxclip buffer ", printed)], len(arrays)
    else:
        return None
    return Contents(count, "/" + "/".join(re.findall(r"[\w-]+", " ".join(names))) + "/")
