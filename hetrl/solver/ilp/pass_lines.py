"""The least time of a small replica that scores or trains, under every choice that it could make."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product

import numpy as np

from hetrl.cost.gradients import outward_rate
from hetrl.cost.passes import update_seconds
from hetrl.cost.shape import Channel, Seat, Shape, seat
from hetrl.cost.topology import Floats, Ints
from hetrl.cost.work import Work
from hetrl.solver.degrees import legal_widths
from hetrl.solver.ilp.kinds import Crew, Kinds
from hetrl.solver.ilp.pipelines import Lines, Pipeline, Stages, Variant, gpu_counts
from hetrl.solver.ilp.stages import Footprint, footprint, pass_times

_GROUPS = (1, 2, 3, 4, 5, 7, 9, 17, 33)


def micro_batch_ranges(work: Work) -> tuple[Floats, Floats]:
    """Each is given the memory of its smallest and the efficiency of its largest."""
    most, highs = math.ceil(work.sequences / work.updates), [1]
    while (size := highs[-1]) < most:
        highs.append(min(most, size + (1 if size < 8 else size // 4 if size < 32 else size)))
    return np.array([0.0, *highs[:-1]]) + 1, np.array(highs, dtype=float)


class PassLines:
    def __init__(self, work: Work, kinds: Kinds, limit: float, largest: int) -> None:
        """For replicas of up to `largest` GPUs, which may each be `limit` full."""
        self.work, self.kinds, self.limit = work, kinds, limit
        self.variants = list(_variants(work, kinds, largest))
        self._low, self._high = micro_batch_ranges(work)
        self._groups = np.array([variant.group for variant in self.variants])
        self._splits = np.array([variant.choices.sequence_parallel for variant in self.variants])
        self._far = np.array([variant.far for variant in self.variants])
        self._near = np.array([v.choices.sharding == "full" and not v.far for v in self.variants])
        in_regions = np.bincount(kinds.topology.region_of[kinds.topology.node_of])
        self._neighbours = np.array([in_regions[list(kind.regions)].sum() for kind in kinds.all])
        self._times, self._most = cache(self._stage_times), cache(self._most_layers)
        self._footprint, self._updating = cache(self._stage_footprint), cache(self._update_rates)
        self._probe = cache(pass_times)

    def is_local(self, pipeline: Pipeline, variant: Variant) -> bool:
        """Whether some region surely has a whole copy of the model."""
        return not variant.far and not self.kinds.may_span(sum(pipeline, ()))

    def lines(self, pipeline: Pipeline) -> Lines:
        work, depth, layers = self.work, len(pipeline), self.work.model.layers
        stages, variants = self._stages(pipeline)
        columns = stages.fit(layers)
        row, size = np.divmod(columns, len(self._low))
        stages, variant = stages.columns(columns), variants[row]
        low, high = self._low[size], self._high[size]

        period, (whole, give) = stages.least_period(layers), stages.trip(layers)
        updating, travelling = np.zeros((2, len(columns)))
        for hop in map(self.kinds.hop, pipeline[:-1], pipeline[1:]):
            sending = high * work.tokens * work.model.hidden * work.value_bytes / hop.rate
            period = np.maximum(period, sending)
            travelling += (1 + (work.kind == "train")) * (sending + hop.latency)
        whole += travelling
        if work.kind == "train":
            # The period is at least a stage's share of the round trip. A longer one allows a shorter trip.
            enough = np.maximum(period, (stages.least_trip(layers, period) + travelling) / depth)
            period = np.maximum(period, (stages.least_trip(layers, enough) + travelling) / depth)
            period = np.maximum(period, whole / (depth + give))
            rates = np.sum(list(map(self._updating, pipeline)), axis=0)
            updating = work.stage_parameters(layers, True, True) / rates[variant]
            updating += self._tied_seconds(pipeline) * ~self._far[variant]
        # The fill shrinks as the period grows, so the least time is at the least period or with no fill.
        fill = low / high * np.maximum(0, whole - (give + 1) * period)
        unbalanced = np.maximum(period, whole / (give + 1))
        twice = np.repeat(np.arange(len(columns)), 2)
        return Lines(
            variant[twice],
            work.updates * low[twice],
            work.updates * np.column_stack([updating + fill, updating]).ravel(),
            np.column_stack([period / high, unbalanced / high]).ravel(),
            stages.columns(twice),
        )

    def _stages(self, pipeline: Pipeline) -> tuple[Stages, Ints]:
        """A column for each micro-batch of each of some variants. A far one crosses in each stage in turn."""
        depth, possible = len(pipeline), self._possible(pipeline)
        variants = np.repeat(possible, np.where(self._far[possible], depth, 1))
        turn = np.arange(len(variants)) - np.searchsorted(variants, variants)
        times = [
            self._times(crew)[(turn == place).astype(int), :, variants] for place, crew in enumerate(pipeline)
        ]
        layer, fixed, head = np.moveaxis(np.array(times), 2, 0).reshape(3, depth, -1)
        fixed[-1] += head[-1]
        most = [
            self._most(crew, place == 0, depth - place)[variants].ravel()
            for place, crew in enumerate(pipeline)
        ]
        return Stages(layer, fixed, np.array(most)), variants

    def _tied_seconds(self, pipeline: Pipeline) -> float:
        """Tied embeddings are in the first stage and the last, which sync them if their regions differ.

        With a third region, that could go on beside a sync that is charged elsewhere.
        """
        kinds, ends = self.kinds, (pipeline[0], pipeline[-1])
        first, last = ({region for kind in crew for region in kinds.all[kind].regions} for crew in ends)
        if not self.work.tied or len(kinds.topology.regions) != 2 or first & last:
            return 0.0
        size = self.work.gradient_bytes * self.work.model.embedding_parameters
        return size / min(outward_rate(kinds.topology, region) for region in first | last)

    def _possible(self, pipeline: Pipeline) -> Ints:
        counts = np.array(gpu_counts(pipeline, len(self.kinds.all)))
        in_one_region = (self._neighbours // np.maximum(counts, 1))[counts > 0].min()
        return np.flatnonzero(
            (self._groups * counts.sum() <= sum(self.kinds.sizes))
            & (math.gcd(*map(len, pipeline)) % self._splits == 0)
            & ~(self._near & (self._groups > in_one_region))
        )

    def _seat(self, crew: Crew, shard: Channel, host_factor: float = 1.0) -> Seat:
        devices = (self.kinds.all[kind].device(self.work) for kind in set(crew))
        faster = sorted(device._replace(host_rate=host_factor * device.host_rate) for device in devices)
        return seat(tuple(faster), self.kinds.ring(crew), shard, shard)

    def _stage_times(self, crew: Crew) -> Floats:
        """By whether a far variant crosses in this stage, field of `Times`, variant and micro-batch."""
        near = Channel(min(map(self.kinds.bus_rate, crew)), 0.0)
        far = Channel(min(near.rate, self.kinds.far.rate), 2 * self.kinds.far.latency)
        tables, sizes = [], tuple(self._high.tolist())
        for choices, group, is_far in self.variants:
            # The smallest group gathers least, and the largest reads least from the host.
            gathers = choices.sharding == "full"
            host_factor = choices.shard_size / group if gathers and choices.weights_on_cpu else 1.0
            timed = choices._replace(
                shard_size=group if gathers else 1,
                sequence_parallel=math.gcd(choices.sequence_parallel, len(crew)),
                optimizer_on_cpu=False,
            )
            seats = (self._seat(crew, shard, host_factor) for shard in (near, far if is_far else near))
            tables.append([self._probe(self.work, timed, stage, len(crew), sizes) for stage in seats])
        return np.moveaxis(np.array(tables), 0, 2)

    def _stage_footprint(self, width: int) -> Footprint:
        tables = [
            footprint(
                self.work,
                choices._replace(sequence_parallel=math.gcd(choices.sequence_parallel, width)),
                width,
                self._low,
            )
            for choices, _, _ in self.variants
        ]
        return Footprint(*np.swapaxes(tables, 0, 1))

    def _most_layers(self, crew: Crew, first: bool, to_go: int) -> Floats:
        room = min(self.kinds.all[kind].room(self.limit) for kind in crew)
        return self._footprint(len(crew)).most_layers(room, first, to_go)

    def _update_rates(self, crew: Crew) -> Floats:
        """Parameters a second that a stage of each variant updates, with the rest of its shard group."""
        stage = self._seat(crew, self.kinds.far)
        shapes = (variant.choices for variant in self.variants)
        return np.array([len(crew) * s.shard_size / update_seconds(self.work, s, stage) for s in shapes])


def _variants(work: Work, kinds: Kinds, largest: int) -> Iterator[Variant]:
    trains, most = work.kind == "train", min(sum(kinds.sizes), work.sequences)
    groups = [(low, high - 1) for low, high in pairwise([*(n for n in _GROUPS if n <= most), most + 1])]
    hosts = [(False, False), (True, False), (True, True)] if trains else [(False, False), (False, True)]
    splits = {n for width in legal_widths(work, largest) for n in range(1, width + 1) if width % n == 0}
    for split, recompute, (optimizer, weights) in product(sorted(splits), (False, True)[: 1 + trains], hosts):
        base = Shape((), (), 1, recompute, "none", 1, split, optimizer, weights)
        if trains:  # sharding the optimizer costs nothing
            yield from (Variant(base._replace(sharding="optimizer", shard_size=b), a) for a, b in groups)
        else:
            yield Variant(base)
        yield from (
            Variant(base._replace(sharding="full", shard_size=b), a) for a, b in groups if a * split > 1
        )
        if len(kinds.topology.regions) > 1 and most > 1:
            yield Variant(base._replace(sharding="full", shard_size=most), 2, far=True)
