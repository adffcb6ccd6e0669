"""A Learner with auxiliary optimizers, each for its own variables."""

import re

import jax
import optax
from paxml import learners
from praxis.optimizers import BaseOptimizer as Optimizer

from paxclip.learners._learner import settings, summaries
from paxclip.learners._learner.learner import Learner
from paxclip.optimizers._base import checks, trees
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._clip.groups import GroupClipper
from paxclip.optimizers._pax import fields, roles
from paxclip.optimizers._pax.fields import warn
from paxclip.optimizers._pax.static_accumulator import ShardedStaticAccumulator

MAIN = "main"


class MultiOptimizerLearner(Learner, learners.MultiOptimizerLearner):
    """Pax's MultiOptimizerLearner, with `Learner`'s fields and promises.

    All optimizers share one window, and one verdict on each sub-batch. An auxiliary optimizer
    may be plain, or an accumulator of the main one's length. `apply_separate_scaling` gives each
    its own norm and threshold; otherwise the main optimizer's threshold clips all together.

    Raises:
        ValueError: As for `Learner`. It is also raised where an auxiliary accumulator has another
            length, or where two of `auxiliary_regex` match one variable.
    """

    def __post_init__(self) -> None:
        lists = ("auxiliary_optimizers", "auxiliary_regex", "auxiliary_names")
        for field in lists[1:]:
            if isinstance(value := getattr(self, field), str):
                raise ValueError(f"{field}={value!r} is one string: give a list, [{value!r}].")
        if len({len(getattr(self, field)) for field in lists}) > 1:
            lengths = ", ".join(f"{field} has {len(getattr(self, field))}" for field in lists)
            raise ValueError(f"{lengths}: give each auxiliary optimizer one pattern and one name.")
        checks.patterns("auxiliary_regex", self.auxiliary_regex)
        super().__post_init__()
        self._grad_tx_fn = self._get_grad_tx
        self._auxiliary_grad_tx_fn = [
            settings.unwrapped(optimizer).get_grad_transformation
            for optimizer in self._auxiliary_optimizer_insts
        ]
        self._checked_patterns: set[str] = set()
        self._check_auxiliary_optimizers()

    def get_masks(self, var_weight_hparams: Tree) -> tuple[list[Tree], Tree]:
        """The auxiliary optimizers' masks, and the main one's."""
        owners = self._owners(var_weight_hparams)
        masks = [
            trees.like_structure([owner == name for owner in owners], var_weight_hparams)
            for name in range(-1, len(self.auxiliary_names))
        ]
        return masks[1:], masks[0]

    def scale_gradients_by_optimizer(
        self, raw_grads: Tree, var_weight_hparams: Tree
    ) -> tuple[Tree, jax.Array]:
        """`scale_gradients` on each optimizer's own variables, with its own threshold."""
        auxiliary, main = self.get_masks(var_weight_hparams)
        names, optimizers = [MAIN, *self.auxiliary_names], self._optimizers().values()
        grads, all_valid = raw_grads, jax.numpy.array(True)
        for name, mask, optimizer in zip(names, [main, *auxiliary], optimizers, strict=True):
            masked = roles.mask(raw_grads, jax.tree.map(lambda member: not member, mask))
            thresholds = {field: getattr(optimizer, field) for field in fields.CLIP_FIELDS}
            clipped, valid = self.scale_gradients(masked, optimizer_name=name, **thresholds)
            grads, all_valid = trees.merge(clipped, grads), all_valid & valid
        return grads, all_valid

    def _owners(self, hparams: Tree) -> list[int]:
        """Each variable's auxiliary optimizer, or -1. As in Pax, patterns match from the start."""
        names = summaries.pax_names(hparams)
        patterns = list(enumerate(self.auxiliary_regex))
        matches = [[i for i, pattern in patterns if re.match(pattern, name)] for name in names]
        for name, matched in zip(names, matches, strict=True):
            if len(matched) > 1:
                both = " and ".join(repr(self.auxiliary_regex[i]) for i in matched)
                raise ValueError(
                    f"auxiliary_regex {both} match the same variable, {name}: narrow them so "
                    "that no variable has two optimizers."
                )
        for index, pattern in patterns:
            if pattern not in self._checked_patterns and [index] not in matches:
                warn(
                    f"auxiliary_regex {pattern!r} matches no trained variable. It must match from "
                    f"the start of a name such as: {trees.listing(names, 6)}."
                )
            self._checked_patterns.add(pattern)
        return [matched[0] if matched else -1 for matched in matches]

    def _groups(self, trained_hparams: Tree) -> dict[str, str] | None:
        if not self.apply_separate_scaling:
            return None
        names = [*self.auxiliary_names, MAIN]
        pairs = zip(trees.all_names(trained_hparams), self._owners(trained_hparams), strict=True)
        return {variable: names[owner] for variable, owner in pairs}

    def _optimizers(self) -> dict[str, Optimizer]:
        auxiliary = enumerate(self._auxiliary_optimizer_insts)
        return super()._optimizers() | {f"auxiliary_optimizers[{i}]": o for i, o in auxiliary}

    def _check_auxiliary_optimizers(self) -> None:
        if self.apply_separate_scaling:
            checks.distinct("optimizers", [MAIN, *self.auxiliary_names])
            for name in self.auxiliary_names:
                checks.name(name, "auxiliary_names")
        (_, main), *auxiliary = self._optimizers().items()
        shared = settings.mode_of(main)
        for where, optimizer in auxiliary:
            mode = settings.mode_of(optimizer, where)
            is_accumulator = isinstance(optimizer, ShardedStaticAccumulator)
            if is_accumulator and (shared.draws_batches or mode.draws_batches):
                raise ValueError(
                    f"{where} is an accumulator, and whole windows are the main optimizer's alone: "
                    "make it a plain optimizer, which shares them."
                )
            if is_accumulator and mode != shared:
                raise ValueError(
                    f"{where} has num_sub_batches={mode.length} and the main optimizer "
                    f"{shared.length}, but all share one window: set it to {shared.length}, or "
                    "make it a plain optimizer."
                )
            if optimizer.ema_decay and optimizer.ema_decay != main.ema_decay:
                warn(f"{where}.ema_decay has no effect: the main optimizer's covers all variables.")
        if self.clipper is None and not self.apply_separate_scaling:
            settings.warn_of_thresholds(dict(auxiliary), "apply_separate_scaling is False")

    def _default_clipper(self, trained_hparams: Tree) -> optax.GradientTransformation:
        if (owners := self._groups(trained_hparams)) is None:
            return super()._default_clipper(trained_hparams)
        limits = map(fields.limit_of, self._optimizers().values())
        names, suffix = [MAIN, *self.auxiliary_names], summaries.OPTIMIZER_SUFFIX
        return GroupClipper(
            name="clip",
            groups={name + suffix: limit for name, limit in zip(names, limits, strict=True)},
            assign=lambda variables: [owners[variable] + suffix for variable in variables],
        ).transformation()
