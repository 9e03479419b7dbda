"""Copies of the weights follow the trainer's to the bit, by deltas where they can."""

from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ray.exceptions import GetTimeoutError

from hetrl.backends.torch.engine import weight_copy
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.backends.torch.engine.weight_copy import MISSING, WeightCopy
from hetrl.backends.torch.engine.weight_pieces import WeightRoutes
from hetrl.errors import RunError
from hetrl.launcher import weight_mirror
from hetrl.launcher.training_inputs import prepare_inputs
from hetrl.spec.load import load_training
from tests.cases import cluster, link, task
from tests.on_ray.plans import workload
from tests.tiny_runs import replica, typed_plan

SIZE = 200_000


class Trainer:
    """Adam's steps at a rate of 1e-6, on fp32 weights that are rounded to bf16."""

    def __init__(self, as_delta=True, rate=1e-6):
        self.generator, self.version, self.as_delta, self.rate = (
            torch.Generator().manual_seed(0),
            -1,
            as_delta,
            rate,
        )
        self.masters, self.copy = 0.05 * torch.randn(SIZE, generator=self.generator), WeightCopy({0: SIZE}, 2)
        self.step()

    def step(self):
        self.masters += self.rate * torch.randn(SIZE, generator=self.generator).sign()
        self.bits, self.version = self.masters.bfloat16().view(torch.uint16).numpy(), self.version + 1
        return self.copy.put(0, self.bits, self.version, self.as_delta)


def follow(copy, source, version):
    (update,) = source.updates({0: copy.version_of(0)}, version).values()
    copy.apply(0, update)
    return update


def values(copy):
    return copy.shared.open()[0]


def test_a_delta_is_small_and_passes_from_copy_to_copy_without_loss():
    trainer, near, far = Trainer(), WeightCopy({0: SIZE}, 2), WeightCopy({0: SIZE}, 2)
    assert follow(near, trainer.copy, 0).whole
    assert follow(far, near, 0).whole
    for version in (1, 2, 3):
        size = trainer.step()
        assert follow(near, trainer.copy, version).size == follow(far, near, version).size == size
        assert 1000 < size < 2 * SIZE / 50
        assert np.array_equal(values(far), trainer.bits)


def test_a_copy_that_has_missed_versions_gets_the_deltas_that_are_kept_or_else_everything():
    trainer, copy = Trainer(), WeightCopy({0: SIZE}, 2)
    follow(copy, trainer.copy, 0)
    for missed, deltas in ((3, 3), (60, 0)):
        for _ in range(missed):
            trainer.step()
        assert len(follow(copy, trainer.copy, trainer.version).deltas) == deltas
        assert np.array_equal(values(copy), trainer.bits)


@pytest.mark.parametrize("trainer", [{"as_delta": False}, {"rate": 1e-2}])
def test_whole_values_are_sent_where_they_are_asked_for_or_most_have_changed(trainer):
    trainer, copy = Trainer(**trainer), WeightCopy({0: SIZE}, 2)
    follow(copy, trainer.copy, 0)
    assert trainer.step() > 2 * SIZE
    assert follow(copy, trainer.copy, 1).whole == trainer.bits.tobytes()


def test_one_wrong_bit_fails_the_hash_and_is_mended():
    trainer, copy = Trainer(), WeightCopy({0: SIZE}, 2)
    follow(copy, trainer.copy, 0)
    values(copy)[7] ^= 1
    trainer.step()
    follow(copy, trainer.copy, 1)
    assert copy.version_of(0) == MISSING
    update = follow(copy, trainer.copy, 1)
    assert np.array_equal(values(copy), trainer.bits)
    with pytest.raises(RunError, match="differ from the trainer's"):
        copy.apply(0, update._replace(whole=bytes(2 * SIZE)))


def test_a_new_node_catches_up_though_the_whole_weights_take_longer_than_deltas_are_kept(monkeypatch):
    monkeypatch.setattr(weight_copy, "_MOST_KEPT", 3)
    monkeypatch.setattr(weight_copy, "_MESSAGE_BYTES", 1900)  # one whole piece, after any deltas
    sizes, values = dict.fromkeys(range(12), 1000), np.zeros(1000, np.uint16)
    source, copy, wholes = WeightCopy(sizes, 2), WeightCopy(sizes, 2), 0
    for version in range(len(sizes)):  # a step passes with each message
        values[version] = 1
        for piece in sizes:
            source.put(piece, values, version, as_delta=True)
        for piece, update in source.updates(copy.wanted(sizes, 0), 0).items():
            copy.apply(piece, update)
            wholes += bool(update.whole)
    assert wholes == len(sizes)
    assert set(map(copy.version_of, sizes)) == {version}


def test_a_node_that_no_weights_reach_says_so(monkeypatch):
    def unreachable(*_, **__):
        raise GetTimeoutError

    clock = count(1, 4)
    monkeypatch.setattr(weight_mirror, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(weight_mirror.ray, "get", unreachable)
    mirror = weight_mirror.WeightMirror({0: 10}, 2, stall_seconds=6)
    sources = [(SimpleNamespace(updates=SimpleNamespace(remote=lambda *_: None)), [0])]
    assert not mirror.follow(sources, 0)
    with pytest.raises(RunError, match="no weights have reached it for 6 s"):
        mirror.follow(sources, 0)


def test_each_piece_crosses_each_link_once_and_reaches_only_its_stages(tmp_path):
    regions = {"t": "home", "far1": "far", "far2": "far", "mid": "mid", "far3": "far"}
    nodes = cluster(
        *((name, 2, {"region": region}) for name, region in regions.items()),
        links=[link("home", "mid", 1), link("mid", "far", 1)],
    )
    rollout = task(replica(5, "far1:0"), replica(5, "far2:0=1 | far3:0=3"), replica(5, "mid:0"))
    job = workload(tmp_path, "llama", "grpo")
    plan = typed_plan(job, nodes, rollout=rollout, others=task(replica(15, "t:0 t:1")))
    setup = prepare_inputs(plan.workload, load_training(plan.workload), [Path()], print).setup
    routes = WeightRoutes(TrainingJob(setup, plan, "fp32", decoupled=True))
    order = routes.nearest_first
    sources = {node: routes.sources(node, tuple(order[:place])) for place, node in enumerate(order)}
    assert {node: set(own) for node, own in sources.items()} == {
        "mid": {"t:0", "t:1"},
        "far1": {"mid"},
        "far2": {"far1"},
        "far3": {"far1"},
    }
    sizes = {node: sum(routes.pieces[index].size for index in routes.held[node]) for node in order}
    whole = sum(np.prod(weight.shape) for weight in setup.definitions["actor"].weights)
    assert sizes["mid"] == sizes["far2"] + sizes["far3"] == whole
