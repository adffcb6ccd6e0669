"""Clipping groups of variables, each by its own norm."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._base.stages import Record
from paxclip.optimizers._clip.clipper import Clipper, Limit, new_record, tally, unpacked
from paxclip.optimizers._norms import measuring

_RESERVED = {*"norm clipped_norm scale steps clipped_steps clip_rate variables".split()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClipGroup:
    """Variables that are clipped together.

    Attributes:
        name: The group's name. Its metrics are `<stage name>/<name>/<metric>`.
        patterns: Regular expressions, searched anywhere in each variable's `/`-joined path.
        max_norm: The threshold. `None` only measures.
        norm_type: As in `global_norm`.

    Raises:
        ValueError: The name, a pattern, the threshold or the norm type is not valid.
    """

    name: str
    patterns: Sequence[str] = ()
    max_norm: float | None = None
    norm_type: float = 2

    def __post_init__(self) -> None:
        checks.name(self.name)
        checks.threshold(f"ClipGroup {self.name!r}: max_norm", self.max_norm)
        checks.norm_type(self.norm_type)
        patterns = checks.patterns(f"ClipGroup {self.name!r}: patterns", self.patterns)
        object.__setattr__(self, "patterns", patterns)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class GroupClipper(Clipper):
    """A limit for each group."""

    assign: Callable[[tuple[str, ...]], Sequence[str]]
    """Maps the variables' names to their groups' names."""

    def __post_init__(self) -> None:
        for name in _RESERVED.intersection(self.groups):
            raise ValueError(f"{name!r} is the name of a metric: give the group another name.")

    def members(self, names: tuple[str, ...]) -> dict[str, list[int]]:
        owners = self.assign(names)
        return {key: [i for i, owner in enumerate(owners) if owner == key] for key in self.groups}

    def pack(self, records: dict[str, Record], last: Record | None, dtype: DTypeLike) -> Record:
        norm_type, *others = {limit.norm_type for limit in self.groups.values()}
        whole = new_record(dtype)
        if last is not None:
            norms, clipped, scales = (
                jnp.stack([record[key] for record in records.values()])
                for key in ("norm", "clipped_norm", "scale")
            )
            p = norm_type or 1  # The groups' counts add up.
            whole = tally(
                last, measuring.combine(norms, p), measuring.combine(clipped, p), scales.min()
            )
        if others:  # Norms of different types have no total.
            del whole["norm"], whole["clipped_norm"]
        return whole | records

    def unpack(self, record: Record) -> dict[str, Record]:
        return {key: record[key] for key in self.groups}


def clip_by_group(
    groups: Sequence[ClipGroup],
    *,
    rest: str | ClipGroup | None = None,
    name: str = "groups",
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Clips each group of variables by its own norm and threshold.

    >>> head = ClipGroup(name="head", patterns=["^head/"], max_norm=1.0)
    >>> tx = clip_by_group([head], rest="body")
    >>> grads = {"head": {"w": jnp.array(2.0)}, "w": jnp.array(3.0)}
    >>> clipped, _ = tx.update(grads, tx.init(grads))
    >>> float(clipped["head"]["w"]), float(clipped["w"])
    (1.0, 3.0)

    Its metrics for all groups together have the smallest `scale`, and have `norm` and
    `clipped_norm` only if the groups share one `norm_type`.

    Args:
        groups: The groups.
        rest: The group for variables that no pattern matches: a `ClipGroup`, the name of one in
            `groups`, or a new name for a group that is only measured.
        name: The prefix of this stage's metrics.
        **options: `per_variable`, `error_if_nonfinite` and `sharded_over`, as in
            `clip_by_global_norm`.

    Returns:
        An optax transformation.

    Raises:
        ValueError: Two groups have one name. The transformation's `init` also raises it, and
            lists the names, where a variable is in no group or in two, or where a group matches
            nothing.
        TypeError: `groups` is no list of `ClipGroup`.
    """
    if not isinstance(groups, Sequence) or not all(isinstance(g, ClipGroup) for g in groups):
        raise TypeError(f"groups={groups!r} is not valid: give a list of ClipGroup.")
    if isinstance(rest, ClipGroup):
        groups, rest = [*groups, rest], rest.name
    elif rest is not None and rest not in [group.name for group in groups]:
        groups = [*groups, ClipGroup(name=rest)]
    if not groups:
        raise ValueError("groups is empty: give a ClipGroup, or use clip_by_global_norm.")
    checks.distinct("clip groups", [group.name for group in groups])
    patterns = {group.name: group.patterns for group in groups}
    return GroupClipper(
        groups={g.name: Limit(max_norm=g.max_norm, norm_type=g.norm_type) for g in groups},
        # Cached, so that names resolve once and also in a process that restores without `init`.
        assign=functools.cache(functools.partial(_resolve, patterns, rest)),
        name=name,
        **unpacked(options),
    ).transformation()


def _resolve(
    patterns: dict[str, Sequence[str]], rest: str | None, names: tuple[str, ...]
) -> list[str]:
    matches = {
        name: [key for key in patterns if any(re.search(p, name) for p in patterns[key])]
        for name in names
    }
    problems = []
    if shared := [f"{name} ({' and '.join(m)})" for name, m in matches.items() if len(m) > 1]:
        problems.append(
            f"Variables in more than one clip group: {trees.listing(shared)}. Narrow the patterns."
        )
    if rest is None and (uncovered := [name for name, m in matches.items() if not m]):
        problems.append(
            f"Variables in no clip group: {trees.listing(uncovered)}. Add a pattern, or name a "
            "group for them with rest=."
        )
    used = {key for keys in matches.values() for key in keys}
    if names and (empty := [key for key in patterns if key not in used and key != rest]):
        problems.append(
            f"Clip groups that match nothing: {trees.listing(empty)}. Patterns are searched in "
            f"these names: {trees.listing(names)}."
        )
    if problems:
        raise ValueError(" ".join(problems))
    return [(matches[name] or [str(rest)])[0] for name in names]
