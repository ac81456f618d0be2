"""The planner against exhaustive search, and what it does with annotations, ties and unequal devices."""

import itertools
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from oracles import assert_close, chain, mlp, normal, stock_onnxruntime

import stageline as sl
from stageline.backends import find_backend
from stageline.builder.builder import Hollow
from stageline.compiler import passes
from stageline.compiler.lowering.simulation import simulate
from stageline.compiler.plan import Layout, Request
from stageline.compiler.planning import cutting
from stageline.compiler.planning.planner import compile_plan
from stageline.compiler.targets import read_target
from stageline.frontend.source import Source
from stageline.models import bert, gpt

pytestmark = pytest.mark.timeout(120)


def target_file(folder, *devices):
    path = folder / "target.json"
    plain = {"arithmetic": 1e11, "bandwidth": 5e10, "link": 1e10, "latency": 1e-6}
    path.write_text(json.dumps({"devices": [plain | each for each in devices or [{}]]}))
    return path


@pytest.mark.parametrize("seed", range(40))
def test_the_dynamic_programme_equals_brute_force(seed):
    random = np.random.default_rng(seed)
    links, stages = random.integers(4, 10), random.integers(2, 5)
    loads, fills = random.random((2, stages, links + 1, links))
    impossible = (random.random(loads.shape) < 0.2) | (cutting.starts(links, links) < 0)
    loads[impossible] = fills[impossible] = np.inf

    def total(borders):
        return cutting.picked(loads, borders).max() + cutting.picked(fills, borders).sum()

    best = min(total((0, *cuts, links)) for cuts in itertools.combinations(range(1, links), stages - 1))
    found = cutting.fastest(list(loads), list(fills))
    assert (total(found) if found else np.inf) == best


def every_plan(request, schedules, recomputing):
    start, count = passes.read(request), request.devices
    names = [node.name for node in start.graph.nodes]
    names = list(dict.fromkeys(names))
    subsets = [frozenset(x) for n in range(count + 1) for x in itertools.combinations(range(count), n)]
    for cuts in itertools.combinations(range(1, len(names)), count - 1):
        stages = dict(zip(names, np.searchsorted(cuts, range(len(names)), "right").tolist(), strict=True))
        for schedule, recomputed in itertools.product(schedules, subsets if recomputing else subsets[:1]):
            yield passes.build(start, request, Layout(stages, tuple(range(count)), schedule, recomputed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_on_small_graphs_the_planner_equals_exhaustive_search(seed, tmp_path):
    random, limited = np.random.default_rng(seed), seed % 2
    source = Source(chain(random.choice([64, 128, 256, 512], 6).tolist(), batch=256))
    target = read_target(target_file(tmp_path, *({"arithmetic": rate} for rate in random.choice([1e11, 2e11], 3))))
    options = {"devices": 2 if limited else 3, "micro_batches": 6, "target": target, "offload": frozenset()}
    training = {"loss": "loss", "optimizer": sl.optim.SGD(), "trainable": list(source.weights)}
    request = Request(source, {"x": source.feeds["x"].shape}, ["loss"], [], find_backend("native").lowering)
    request = replace(request, **options, **training)
    found = [
        (max(device.memory.total for device in plan.devices), simulate(plan).seconds)
        for plan in every_plan(request, ["1f1b"], limited)
    ]
    if limited:  # too little for the fastest
        budget = np.quantile([peak for peak, _ in found if peak <= min(found, key=lambda x: x[1])[0]], 0.5)
        request, found = replace(request, target=target.with_memory(budget)), [x for x in found if x[0] <= budget]
    assert simulate(compile_plan(request)).seconds == pytest.approx(min(seconds for _, seconds in found), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "ipu-mk2"])
@pytest.mark.parametrize(("family", "devices"), [(bert, 2), (bert, 4), (gpt, 2), (gpt, 4)])
def test_it_is_never_worse_than_equal_layers_on_each_device(family, devices, target):
    config = family.Config(vocab_size=8000, hidden_size=256, layers=4, heads=4)
    build = bert.pretraining_model if family is bert else gpt.training_model
    planned, equal = build(config, Hollow()), build(config, Hollow(), devices=[4 // devices] * devices)
    shapes = {"input_ids": [4, 128]} | ({"mlm_labels": [4, 20], "nsp_labels": [4, 3]} if family is bert else {})
    options = {"shapes": shapes, "loss": "loss", "accumulation": 12, "target": target}
    assert sl.plan(planned, devices=devices, **options).step_seconds <= sl.plan(equal, **options).step_seconds


@pytest.mark.parametrize("chip", ["ipu-mk1", "ipu-mk2", "ipu-bow"])
def test_a_neighbouring_ipu_gets_one_of_the_ten_links(chip):
    assert read_target(chip).chips[0].link == 320e9 / 10


def test_a_faster_device_gets_more_work_and_a_smaller_one_less(tmp_path):
    def layers(*devices):
        options = {"target": target_file(tmp_path, *devices), "offload": (), "schedule": "1f1b"}
        report = sl.plan(chain([512] * 9, batch=512), loss="loss", devices=2, accumulation=16, **options)
        return [len(stage.weights) for stage in report.stages]

    assert layers({}, {}) == [4, 4]
    assert layers({}, {"arithmetic": 3e11, "bandwidth": 1.5e11}) == [2, 6]
    assert layers({}, {"memory": "16MB"}) == [6, 2]


def test_partial_annotations_are_kept_and_the_rest_is_balanced():
    def layers(stages, **options):
        report = sl.plan(chain([256] * 10, batch=256, stages=stages), accumulation=9, target="h100", **options)
        return [len(stage.weights) for stage in report.stages]

    assert layers([None] * 8 + [2], devices=3) == [3, 3, 3]
    assert layers([0] + [None] * 8, memory=["1GB"] * 3) == [3, 3, 3]
    assert layers([None] * 4 + [0] + [None] * 4, devices=3) == [5, 2, 2]
    assert layers([0, 1] + [None] * 6 + [2], devices=3) == [1, 4, 4]
    with pytest.raises(sl.Error, match="annotations leave no work for some of 3 devices"):
        layers([None] * 3 + [0, 2] + [None] * 4, devices=3)


@pytest.mark.parametrize(("link", "expected"), [(2e7, [0, 1, 0]), (1e12, [0, 1])])
def test_a_tied_weight_stays_on_one_device_where_that_pays(link, expected, tmp_path):
    """Returning to the first device saves sending the weight's gradient, but the second device is faster."""
    b = sl.Builder(weights=Hollow())
    table = b.parameter("table", [4096, 256], sl.init.normal())
    x = b.op.Gather(table, ids := b.input("ids", "int64", [128]))
    for _ in range(6):
        x = sl.layers.dense(sl.layers.dense(x, 1024, "relu"), 256)
    model = b.model({"loss": b.op.SoftmaxCrossEntropyLoss(x @ table.T, ids)})
    target = target_file(tmp_path, {"link": link}, {"link": link, "arithmetic": 2e12, "bandwidth": 1e12})
    options = {"target": target, "optimizer": sl.optim.SGD(), "accumulation": 8}
    assert [stage.device for stage in sl.plan(model, loss="loss", devices=2, **options).stages] == expected


@pytest.mark.slow
def test_the_number_of_devices_is_chosen(tmp_path):
    def count(**options):
        target = target_file(tmp_path, {"count": 4})
        return len(sl.plan(chain([512] * 9, batch=512), devices="auto", target=target, **options).devices)

    assert count(loss="loss", accumulation=32) == 4
    assert count() == 1  # for one batch, a pipeline would only add transfers
    assert count(memory="10MB") == 2


@pytest.mark.slow
def test_with_a_choice_the_schedule_that_idles_least_is_taken():
    options = {"loss": "loss", "devices": 4, "accumulation": 8, "target": "ipu-mk2"}
    model = chain([512] * 9, batch=2048)
    times = {name: sl.plan(model, schedule=name, **options).step_seconds for name in sl.compiler.schedules.SCHEDULES}
    assert sl.plan(model, **options).step_seconds == min(times.values()) < times["1f1b"]


@pytest.mark.parametrize("options", [{"devices": 3}, {"devices": 2, "schedule": "interleaved"}], ids=str)
def test_the_annotated_file_runs_anywhere_and_keeps_the_plan(options, tmp_path):
    path, feeds = tmp_path / "placed.onnx", {"x": normal(4, 8), "y": np.arange(4)}
    report = sl.plan(mlp([(0, 0)] * 3), loss="loss", accumulation=4, annotated=path, **options)
    assert_close(stock_onnxruntime(onnx.load(path), feeds)["logits"], stock_onnxruntime(mlp(), feeds)["logits"])
    again = sl.plan(path, loss="loss", accumulation=4, schedule=report.schedule)
    assert (again.stages, again.devices) == (report.stages, report.devices)


def test_a_model_is_cut_although_its_feed_has_become_a_constant():
    b = sl.Builder()
    x = b.input("x", "float32", [512, 512])
    h = b.op.GatherND(x, b.op.NonZero(x[:, 0] > 0).T)
    for number in range(4):
        h = b.op.Tanh(h @ b.weight(f"w{number}", normal(512, 512, seed=number)))
    report = sl.plan(b.model({"loss": h.sum(), "h": h}), loss="loss", devices=2, accumulation=4)
    assert [len(stage.weights) for stage in report.stages] == [2, 2]
