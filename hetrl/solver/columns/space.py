"""The space of an engine that places each task by itself, and whose replicas may all differ."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from hetrl.cost.constraints import DEFAULT_MAX_STAGES
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.residency import offload_seconds
from hetrl.solver.budget import Budget
from hetrl.solver.columns.layouts import LayoutBuilder, ScoredLayout
from hetrl.solver.columns.pipelines import PipelineBuilder, TuningTarget
from hetrl.solver.space import BuiltColumn, Column, Placement, Space, Style, Unit
from hetrl.spec.workload import KINDS, Task

_LOW_MEMORY_SHARES = (0.6, 0.25)
_HOST_SHARES = (0.25, 0.12)
_FEWER_STAGES = (4, 2, 1)
_MOST_GAIN = 0.25  # of a variant over the first, so that a proof need not build those of a slow one
_RUNNERS_UP = 3  # of the even layouts, since a slower one may spare an offload or a weight sync


class Variant(NamedTuple):
    style: Style
    local_search: bool = False  # more ways to divide the footprint are tried
    memory_share: float = 1.0  # of the limit. Less lets other models stay on the GPU or the host.
    host_share: float | None = None  # of the hosts' memory
    max_stages: int | None = None
    uses_host: bool | None = None  # for the optimizer, or for a frozen model's weights. None is the faster.
    rank: int = 0  # among the even layouts
    trainer: Placement | None = None  # that it is laid out like


class PerTaskSpace(Space):
    def __init__(
        self,
        evaluator: Evaluator,
        budget: Budget,
        max_stages: int,
        last_resorts: bool = False,
        memory_limit: float | None = None,
        base: "PerTaskSpace | None" = None,
    ) -> None:
        """The `last_resorts` are sequence parallelism and training with the weights on the host."""
        super().__init__(evaluator, budget, max_stages, base.inventory if base else None)
        self._last_resorts, self._memory_limit = last_resorts, memory_limit or evaluator.memory_limit
        crosses = evaluator.constraints.replicas_cross_regions
        builder = base._builder if base else LayoutBuilder(PipelineBuilder(self.inventory, budget), crosses)
        self._builder: LayoutBuilder = builder
        self._even = lru_cache(evaluator.topology.cache_size // 4)(self._builder.best_even)
        self._free = lru_cache(4 * evaluator.topology.cache_size)(self._builder.best_free)
        self._regular = lru_cache(evaluator.topology.cache_size)(self._builder.best_regular)

    @classmethod
    def widening(cls, evaluator: Evaluator, budget: Budget) -> Iterator["PerTaskSpace"]:
        """Each is wider than the one before, and has plans that people would like less."""
        given = evaluator.constraints.max_pipeline_stages
        most = given or max(cost.model.layers for cost in evaluator.costs.values())
        yield (first := cls(evaluator, budget, given or DEFAULT_MAX_STAGES))
        yield cls(evaluator, budget, first.max_stages, last_resorts=True, base=first)
        if most > first.max_stages:
            yield cls(evaluator, budget, most, last_resorts=True, base=first)
        if evaluator.hard_memory_limit > evaluator.memory_limit:
            yield cls(evaluator, budget, first.max_stages, True, evaluator.hard_memory_limit, first)

    @property
    def groupings(self) -> list[tuple[Unit, ...]]:
        return [tuple((task,) for task in self.evaluator.costs)]

    def variants(self, unit: Unit, style: Style) -> Sequence[Variant]:
        return _variants(unit[0], style)

    def low_memory_variants(self, unit: Unit, style: Style) -> Sequence[Variant]:
        """For the hosts; so that every model stays on its GPUs; and for a trainer, with the hosts' help."""
        first, plain = Variant(style), Variant(style, uses_host=False)
        if KINDS[unit[0]] == "train":
            lean = plain._replace(memory_share=_LOW_MEMORY_SHARES[0])
            return [first, plain, plain, lean, first._replace(uses_host=True)]
        on_hosts = [first._replace(host_share=share) for share in _HOST_SHARES]
        return [
            *on_hosts,
            *(plain._replace(memory_share=share) for share in _LOW_MEMORY_SHARES),
            on_hosts[-1],
        ]

    def variant_after_move(self, placement: Placement, style: Style) -> Variant:
        variant = _variant(placement)
        is_special = variant.trainer or variant.local_search or (variant.max_stages or 1) > 1
        return Variant(style) if is_special or variant.style != style else variant

    def with_local_search(self, placement: Placement) -> Placement:
        trains = KINDS[placement.unit[0]] == "train" and placement.variant == Variant("free")
        return placement._replace(variant=Variant("free", local_search=True)) if trains else placement

    def shortened(self, placement: Placement, stages: int) -> Placement | None:
        shorter = (
            placement._replace(variant=Variant("free", max_stages=n)) for n in _FEWER_STAGES if n < stages
        )
        return next(shorter, None) if _variant(placement).style == "free" else None

    def aligned(self, receiver: Unit, trainer: Placement) -> Placement | None:
        footprint, variant = trainer.footprint, Variant(_variant(trainer).style, trainer=trainer)
        return None if footprint & ~self.usable(receiver) else Placement(receiver, footprint, variant)

    def placements(self, unit: Unit) -> Iterator[Placement]:
        """With those that are laid out like a trainer."""
        placements = super().placements(unit)
        yield from (own for own in placements if not (self.is_coarse and _variant(own).local_search))
        for trainer, users in self.evaluator.weight_users.items():
            if unit[0] in users:
                yield from filter(None, (self.aligned(unit, own) for own in self.placements((trainer,))))

    def styles(self, unit: Unit, footprint: int) -> Sequence[Style]:
        """On many kinds of GPU the baselines' layouts are costly to build, and no match for the others."""
        kinds, is_fine = len(self.inventory.pools(footprint)), not self.is_coarse
        has: dict[Style, bool] = {"free": True, "regular": is_fine and kinds <= 2}
        has["even"] = is_fine and (kinds == 1 or footprint == self.usable(unit))
        return [style for style in has if has[style]]

    def is_aligned(self, placement: Placement) -> bool:
        return bool(_variant(placement).trainer)

    def step_lower_bound(self, placement: Placement) -> float:
        least, source = super().step_lower_bound(placement), _variant(placement).trainer or placement
        first = source._replace(variant=Variant(_variant(source).style))
        if placement == first or not (column := self.column(first)) or column.violation:
            return least
        task, _, seconds, _ = column.tasks[0]
        # A variant may leave GPUs idle, so only its time is certain.
        return max(least, self._step_lower_bound(0, (task, (1 - _MOST_GAIN) * seconds)))

    def build(self, placement: Placement) -> BuiltColumn | None:
        (task,), footprint, variant = placement.unit, placement.footprint, _variant(placement)
        plain = placement._replace(variant=(first := Variant(variant.style)))
        if variant != first and self._is_satisfied_by(variant, plain):
            return Column(placement, self.layouts(plain), 0.0), self.layouts(plain)
        best = None
        for target in self._targets(task, footprint, variant):
            if best and not self._may_help(target, placement, best):
                continue
            found = self._layout(target, footprint, variant)
            best = min(filter(None, (best, found)), key=lambda own: _rank(task, own), default=None)
        if not best:
            return None
        layouts = {task: best[2]}
        known = None if variant == first or variant.trainer else self.column(plain)
        if known and not known.violation and best[2].seconds < (1 - _MOST_GAIN) * known.tasks[0].seconds:
            return None
        is_over = best[0] or self._memory_limit > self.evaluator.memory_limit
        return Column(
            placement, layouts, self.evaluator.violation(best[2].utilization) if is_over else 0.0
        ), layouts

    def _is_satisfied_by(self, variant: Variant, plain: Placement) -> bool:
        """Whether the footprint's first column already keeps to what a variant asks."""
        if variant.local_search or variant.trainer or variant.rank or variant.uses_host:
            return False
        if not (column := self.column(plain)) or column.violation:
            return False
        (layout,) = self.layouts(plain).values()
        return (
            layout.pp_size <= (variant.max_stages or layout.pp_size)
            and layout.utilization <= variant.memory_share * self._memory_limit
            and not any(group.config.uses_host and variant.uses_host is False for group in layout.groups)
            and not (variant.host_share and any(own.host_share > variant.host_share for own in layout.groups))
        )

    def _layout(self, target: TuningTarget, footprint: int, variant: Variant) -> ScoredLayout | None:
        pools = self.inventory.pools(footprint)
        if trainer := variant.trainer:
            source = self.layouts(trainer)[trainer.unit[0]] if self.column(trainer) else None
            if source and target.cost.takes_whole_tensors and source.has_unequal_stages:
                return None
            return self._builder.aligned(target, source, variant.style == "even") if source else None
        if variant.style == "even":
            return next(iter(self._even(target, pools)[variant.rank :]), None)
        if variant.style == "regular":
            return self._regular(target, pools)
        return self._free(target, pools, variant.local_search)

    def _targets(self, task: Task, footprint: int, variant: Variant) -> Iterator[TuningTarget]:
        """From the likeliest to the last resorts."""
        cost, stages = self.evaluator.costs[task], min(self.max_stages, variant.max_stages or self.max_stages)
        # Footprints of about one speed share what is tuned. Only rollout is sensitive to its share.
        least, ratio = self.task_lower_bound(task, self.inventory.usable), 2 if cost.kind == "rollout" else 8
        steps = int(math.log(self.task_lower_bound(task, footprint) / least, ratio) + 1e-9)
        memory_limit, trains = variant.memory_share * self._memory_limit, cost.kind == "train"
        plain = TuningTarget(cost, least * ratio ** (steps + 1 / 3), memory_limit, stages, variant.host_share)
        options, may_use_host = [plain], cost.kind != "rollout" and not variant.trainer
        if may_use_host and variant.uses_host is not False:
            on_host = plain._replace(optimizer_on_cpu=trains, weights_on_cpu=not trains)
            options = [on_host] if variant.uses_host else [plain, on_host] if trains else [on_host, plain]
            if trains and self._last_resorts:
                options.append(on_host._replace(weights_on_cpu=True))
        yield from options
        if may_use_host and self._last_resorts:
            sizes = cost.tp_sizes(max(pool.gpus.shape[1] for pool in self.inventory.pools(footprint)))
            yield from (option._replace(sequence_parallel=size) for size in sizes[1:] for option in options)

    def _may_help(self, target: TuningTarget, placement: Placement, best: ScoredLayout) -> bool:
        """Saving memory costs time, so it helps only where memory is short."""
        violation, seconds, layout = best
        if violation or target.sequence_parallel > 1 or target.weights_on_cpu:
            return bool(violation)
        if target.cost.kind == "forward":  # streamed weights spare an offload, if they arrive in time
            return seconds > 1.1 * self.task_lower_bound(placement.unit[0], layout.mask)
        configs = [group.config for group in layout.groups]
        is_full = layout.utilization > 0.97 * target.memory_limit
        has_idle_gpus = layout.mask != placement.footprint
        waits_for_gradients = seconds > 1.3 * layout.compute_seconds  # which longer chains would spare
        is_cramped = any(config.recompute or (is_full and config.micro_batch == 1) for config in configs)
        return has_idle_gpus or waits_for_gradients or is_cramped


def _variant(placement: Placement) -> Variant:
    assert isinstance(placement.variant, Variant)
    return placement.variant


def _rank(task: Task, ranked: ScoredLayout) -> tuple[float, float]:
    violation, seconds, layout = ranked
    return violation, seconds + offload_seconds(task, layout)


@cache
def _variants(task: Task, style: Style) -> list[Variant]:
    first, kind = Variant(style), KINDS[task]
    variants = [first]
    if style == "free" and kind == "train":
        variants.append(first._replace(local_search=True))
    if style == "even":
        others = product(
            range(1, 1 + _RUNNERS_UP), (1.0, _LOW_MEMORY_SHARES[0]) if kind == "train" else (1.0,)
        )
        variants += [first._replace(rank=rank, memory_share=share, uses_host=False) for rank, share in others]
    if kind != "rollout":
        variants.append(first._replace(uses_host=False))
    if kind == "train":
        variants.append(first._replace(uses_host=True))
    shares = _LOW_MEMORY_SHARES[:1] if kind == "train" else _LOW_MEMORY_SHARES
    variants += [first._replace(memory_share=share, uses_host=False) for share in shares]
    if kind != "train":
        variants += [first._replace(host_share=share) for share in _HOST_SHARES]
    if style == "free":
        variants += [first._replace(max_stages=stages) for stages in _FEWER_STAGES]
    return variants
