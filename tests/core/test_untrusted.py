"""A model may claim anything. It runs, or is refused before it can take the machine's memory or time."""

import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from gradient_cases import CASES
from mutations import from_gradient_case, mutated, outcome, pick
from onnx import TensorProto, helper, numpy_helper
from oracles import BACKENDS, assert_close, mlp, normal, parsed, training

import stageline as sl
from stageline.compiler.graph import rewriting
from stageline.compiler.importing import unrolling
from stageline.ir import limits

pytestmark = pytest.mark.timeout(120)

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 16\n"


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(limits, "machine_memory", lambda: 2**27)


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled
def test_a_spoilt_model_runs_or_is_refused(seed):
    random = np.random.default_rng(seed)
    models = (mutated(from_gradient_case(pick(random, CASES)), random) for _ in range(25))
    assert {outcome(model, random, training=number % 2) for number, model in enumerate(models)} == {True, False}


def external(location, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[4], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def holding(tensor, where):
    """A model whose output is the tensor."""
    model = parsed(23, "g () => (float[4] y) { y = Identity(w) }")
    sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(4)), [4])
    if where == "initializer":
        model.graph.initializer.append(tensor)
    elif where == "sparse initializer":
        model.graph.sparse_initializer.append(sparse)
    elif where == "attribute":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    elif where == "branch":
        body = holding(tensor, "initializer").graph
        body.node[0].output[0] = body.output[0].name = "inner"
        model.graph.initializer.append(numpy_helper.from_array(np.array(True), "c"))
        model.graph.node.insert(0, helper.make_node("If", ["c"], ["chosen"], then_branch=body, else_branch=body))
        model.graph.node[1].input[0] = "chosen"
    else:
        nodes = [helper.make_node("Constant", [], ["w"], value=tensor)]
        model.functions.append(helper.make_function("own", "F", [], ["w"], nodes, model.opset_import))
        model.opset_import.add(domain="own", version=1)
        model.graph.node.insert(0, helper.make_node("F", [], ["w"], domain="own"))
    return model


@pytest.mark.parametrize("where", ["initializer", "sparse initializer", "attribute", "branch", "function"])
def test_external_data_comes_only_from_the_models_folder(where, tmp_path, monkeypatch):
    folder, numbers = tmp_path / "the model", np.arange(4, dtype=np.float32)
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    for path in (folder / "inside", tmp_path / "outside"):
        numbers.tofile(path)
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "pointer").write_text(POINTER)

    def run(location, **entries):
        (folder / "m.onnx").write_bytes(holding(external(location, **entries), where).SerializeToString())
        return sl.Session(folder / "m.onnx").run({})["y"]

    assert run("inside").tolist() == numbers.tolist()
    with pytest.raises(sl.Error, match="no such file"):
        run("outside")
    for location in ("../outside", tmp_path / "outside", "link"):
        with pytest.raises(sl.Error, match="outside the model's folder"):
            run(location)
    with pytest.raises(sl.Error, match="length"):
        run("inside", length=2**50)
    np.arange(99, dtype=np.float32).tofile(folder / "longer")
    assert run("longer", offset=8).tolist() == [2, 3, 4, 5]
    with pytest.raises(sl.Error, match="pointer is a Git LFS pointer"):
        run("pointer", length=16)
    with pytest.raises(sl.Error, match="Pass the model's path"):
        sl.Session(holding(external("outside"), where))


def test_a_pointer_in_place_of_a_model_or_checkpoint_is_named(tmp_path):
    (tmp_path / "checkpoint.safetensors").write_text(POINTER)
    shutil.copy(tmp_path / "checkpoint.safetensors", tmp_path / "m.onnx")
    with pytest.raises(sl.Error, match="m.onnx is a Git LFS pointer"):
        sl.Session(tmp_path / "m.onnx")
    with pytest.raises(sl.Error, match="checkpoint.safetensors is a Git LFS pointer"):
        training(mlp()).restore(tmp_path)


@pytest.mark.parametrize("where", ["initializer", "attribute", "branch", "function"])
@pytest.mark.parametrize(
    ("dims", "message"),
    [([2**30, 2**30], "beyond this machine's memory"), ([-1], "impossible"), ([1] * 33, "impossible")],
)
def test_a_stored_tensor_cannot_claim_any_size(where, dims, message):
    with pytest.raises(sl.Error, match=f"'w'.*{message}"):
        sl.Session(holding(TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims), where))


@pytest.mark.usefixtures("small_machine")
def test_tensors_that_each_fit_must_also_fit_together():
    model = mlp()
    model.graph.initializer.extend(TensorProto(name=f"w{n}", data_type=1, dims=[2**23]) for n in range(5))
    with pytest.raises(sl.Error, match="The model's tensors would take 167.8 MB"):
        sl.Session(model)


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("shape", "last", "message"),
    [
        ("40000, 1000", "Neg", "The plan would take .* beyond this machine's memory of 134.2 MB"),
        ("4000000, 1000000", "ReduceSum", "would take .* beyond this machine's memory"),
        ("4000000000, 4000000000", "ReduceSum", "may have 32 axes and 2.48 elements"),
    ],
)
def test_a_computed_tensor_cannot_have_any_size(shape, last, message, backend):
    text = f"g (float[1] x) => (float[?,?] y) <int64[2] s = {{{shape}}}> {{ e = Expand(x, s) y = {last}(e) }}"
    with pytest.raises(sl.Error, match=message):
        sl.Session(parsed(23, text), backend=backend)


def calling(levels, times, last="Neg"):
    """Each function calls the next so many times."""
    model = parsed(23, "g (float[1] x) => (float[1] y) { y = own.F0(x) }")
    model.opset_import.add(domain="own", version=1)
    for level in range(levels):
        op, domain = (f"F{level + 1}", "own") if level < levels - 1 else (last, "own" * last.startswith("F"))
        nodes = [helper.make_node(op, [f"v{n}"], [f"v{n + 1}"], domain=domain) for n in range(times)]
        model.functions.append(
            helper.make_function("own", f"F{level}", ["v0"], [f"v{times}"], nodes, model.opset_import)
        )
    return model


def test_functions_cannot_multiply_or_nest_without_end():
    assert sl.Session(calling(60, 1)).run({"x": [2]})["y"] == -2
    for model, message in [
        (calling(40, 2), "more than 1,000,000 nodes"),
        (calling(70, 1), "nest more than 64 deep"),
        (calling(2, 1, last="F0"), "call themselves"),
    ]:
        with pytest.raises(sl.Error, match=message):
            sl.Session(model)


def test_subgraphs_cannot_nest_without_end():
    def nested(depth):
        text = "y0 = Neg(x)"
        for n in range(depth):
            branches = f"then_branch = t () => (float[1] y{n}) {{ {text} }}"
            text = f"y{n + 1} = If(c) <{branches}, else_branch = e () => (float[1] e{n}) {{ e{n} = Abs(x) }}>"
        return parsed(23, f"g (float[1] x, bool c) => (float[1] y{depth}) {{ {text} }}")

    assert sl.Session(nested(16)).run({"x": [2], "c": True})["y16"] == -2
    with pytest.raises(sl.Error, match="nested more than 16 deep"):
        sl.Session(nested(17))


def counting(trips):
    body = "b (int64 i, bool c, float[1] a) => (bool d, float[1] z) { d = Identity(c) z = Add(a, one) }"
    stored = f"int64 n = {{{trips}}}, bool t = {{1}}, float[1] one = {{1}}, float[1] zero = {{0}}"
    return parsed(23, f"g () => (float[1] y) <{stored}> {{ y = Loop(n, t, zero) <body = {body}> }}")


@pytest.mark.parametrize(("trips", "fallbacks"), [(10, False), (11, True)])
def test_a_loop_beyond_the_limit_is_not_unrolled_and_still_runs(monkeypatch, trips, fallbacks):
    monkeypatch.setattr(unrolling, "MOST_UNROLLED", 20)
    with sl.Session(counting(trips)) as session:
        assert session.run({})["y"] == trips and bool(session.report().fallbacks) == fallbacks


@pytest.mark.timeout(60, method="thread")
@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("backend", BACKENDS)
def test_ctrl_c_stops_a_loop_that_never_ends(backend):
    body = "b (int64 i, bool c, float[1] a) => (bool d, float[1] z) { d = Identity(c) z = Neg(a) }"
    loop = f'y = Loop("", go, x) <body = {body}>'
    text = f"g (bool[k] t, float[1] x) => (float[1] y) {{ go = ReduceMax<keepdims=0>(t) {loop} }}"
    with sl.Session(parsed(23, text), backend=backend) as session:
        ends, endless = ({"t": [going] * 20, "x": [1]} for going in (False, True))
        session.run(ends)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            session.run(endless)
        assert session.run(ends)["y"] == 1


def doubling(times):
    b = sl.Builder()
    x = b.constant(np.ones(4096, np.float32))
    for _ in range(times):
        x = b.op.Concat(x, x, axis=0)
    return b.model({"y": x.sum()})


@pytest.mark.usefixtures("small_machine")
def test_what_is_beyond_the_limit_on_folding_is_left_to_run(monkeypatch):
    assert "Concat" not in sl.Session(doubling(8)).passes()["import_model"]
    monkeypatch.setattr(rewriting, "MOST_FOLDED", 2**20)
    with sl.Session(doubling(8)) as session:
        assert "Concat" in session.passes()["import_model"] and session.run({})["y"] == 2**20
    with pytest.raises(sl.Error, match="beyond this machine's memory"):
        sl.Session(doubling(30))


@pytest.mark.parametrize("name", ["accumulation", "batches_per_step", "devices", "replicas", "shards"])
def test_a_count_cannot_be_any_size(name):
    with pytest.raises(sl.Error, match=f"{name}.* may be at most"):
        training(mlp(), **{name: 10**12})


@pytest.mark.parametrize(
    ("inputs", "attrs", "message"),
    [
        ([], {"heads": -2}, "heads must be"),
        ([], {"heads": 0}, "heads must be"),
        ([], {"heads": 2, "ratio": float("nan")}, "dropout ratio"),
        ([], {"heads": 2, "causal": "yes"}, "causal must be"),
        ([], {"heads": 2, "saves": 1}, "in a file it takes"),
        (["", "", "x", "x"], {"heads": 2}, "in a file it takes"),
    ],
)
def test_a_file_cannot_hand_the_attention_kernel_what_the_builder_would_not(inputs, attrs, message):
    b = sl.Builder()
    x = b.input("x", "float32", [1, 3, 4])
    model = b.model([b.attention(x, x, x, heads=2, name="y")])
    model.graph.node[0].CopyFrom(helper.make_node("Attention", ["x"] * 3 + inputs, ["y"], domain="stageline", **attrs))
    with pytest.raises(sl.Error, match=message):
        sl.Session(model)


@pytest.mark.parametrize("backend", BACKENDS)
def test_names_stay_text(backend, tmp_path):
    names = [f"{n}'); import os; os.mkdir('{tmp_path}/ran') #\n\x1b[2J" for n in range(3)]
    b = sl.Builder()
    y = b.op.Gather(b.weight(names[0], normal(3, 2)), b.input(names[1], "int64", [1]), name=names[2])
    with sl.Session(b.model([y]), backend=backend) as session:
        assert session.run({names[1]: [2]})[names[2]].tolist() == normal(3, 2)[2:].tolist()
        with pytest.raises(sl.Error, match="index 9|idx=9") as refusal:
            session.run({names[1]: [9]})
        assert "\x1b" not in f"{refusal.value}{session.report()}" and not list(tmp_path.iterdir())


def test_a_name_that_is_not_text_is_refused():
    with pytest.raises(sl.Error, match="is not UTF-8"):
        sl.Session(onnx.ModelProto.FromString(mlp().SerializeToString().replace(b"middle", b"midd\xff\xfe")))


def test_nothing_is_ever_unpickled():
    sources = {path: path.read_text() for path in Path(sl.__file__).parent.rglob("*.py")}
    calls = ("import pickle", "allow_pickle=True", "torch.load(", "import marshal")
    assert len(sources) > 100 and not [path for path, text in sources.items() if any(x in text for x in calls)]


def test_one_process_cannot_run_any_number_of_devices():
    with pytest.raises(sl.Error, match="1,024 devices at most, and the plan has 2,000"):
        training(mlp(), replicas=2000)


@pytest.mark.parametrize("opset", [13, 23])
def test_an_operator_that_does_not_exist_is_named(opset):
    with pytest.raises(sl.Error, match="opset does not have: 'Negate'"):
        sl.Session(parsed(opset, "g (float[1] x) => (float[1] y) { y = Negate(x) }"))


def test_an_attribute_cannot_make_the_compiler_loop_without_end():
    x = normal(1, 3, 2)
    with sl.Session(
        parsed(23, f"g (float[1,3,2] x) => (float[1,3,2] y) {{ y = LRN<size={2**40}, alpha=1e12>(x) }}")
    ) as session:
        assert_close(session.run({"x": x})["y"], x / (1 + 1e12 / 2**40 * (x**2).sum(1, keepdims=True)) ** 0.75)
    b = sl.Builder()
    y = b.op.RNN(b.input("x", "float32", [10**6, 1, 1]), *(b.weight(x, normal(1, 1, 1)) for x in "wr"), hidden_size=1)
    with pytest.raises(sl.Error, match="unrolled over 1,000,000 steps"):
        training(b.model({"loss": y.sum()}))


def test_a_model_and_its_data_may_both_be_links_into_one_folder(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    (tmp_path / "blobs/1").write_bytes(holding(external("data"), "initializer").SerializeToString())
    np.ones(4, np.float32).tofile(tmp_path / "blobs/2")
    (tmp_path / "snapshot/m.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot/data").symlink_to("../blobs/2")
    assert sl.Session(tmp_path / "snapshot/m.onnx").run({})["y"].tolist() == [1] * 4


def test_functions_cannot_multiply_their_attributes_without_end():
    constants = calling(17, 2)
    constants.functions[-1].node.append(helper.make_node("Constant", [], ["c"], value_floats=[1.0] * 2**16))
    with pytest.raises(sl.Error, match="more than 2 GB"):
        sl.Session(constants)

    graphs = calling(9, 1)
    for function in graphs.functions:
        uses = helper.make_node("If", ["v0"], ["z"])
        uses.attribute.extend(onnx.AttributeProto(name=f"b{n}", ref_attr_name="g", type=5) for n in range(10))
        function.node[0].attribute.append(helper.make_attribute("g", helper.make_graph([uses], "b", [], [])))
    with pytest.raises(sl.Error, match="more than 1,000,000 nodes"):
        sl.Session(graphs)


@pytest.mark.parametrize(
    ("call", "slope"), [("own.Inner", 0.5), ("own.Inner<a=2.0>", 2), ("own.Outer", 0.5), ("own.Outer<b=3.0>", 3)]
)
def test_a_functions_defaults_hold(call, slope):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "own": 1]> g (float[1] x) => (float[1] y) {{ y = {call}(x) }}
        <domain: "own", opset_import: ["": 21]> Inner <a: float = 0.5> (x) => (y)
        {{ y = LeakyRelu<alpha: float = @a>(x) }}
        <domain: "own", opset_import: ["own": 1]> Outer <b> (x) => (y) {{ y = own.Inner<a: float = @b>(x) }}
    """)
    assert sl.Session(model).run({"x": [-1]})["y"] == -slope


def test_a_loop_that_might_not_end_is_not_left_to_the_callers_thread():
    b = sl.Builder()
    body = b.subgraph(lambda _, go, ids: (go, ids), [("int64", []), ("bool", []), ("int64", [2])])
    ids = b.op.Loop(b.input("n", "int64", []), True, b.input("ids", "int64", [2]), body=body)
    with sl.Session(b.model({"y": b.weight("w", normal(4, 3))[ids]})) as session:
        assert "prelude:" not in session.passes()["add_prelude"].splitlines()
        assert_close(session.run({"n": 3, "ids": [1, 2]})["y"], normal(4, 3)[1:3])


@pytest.mark.parametrize(("times", "doubles", "factor"), [(600, False, 601), (30, True, 2**30)])
def test_a_loss_may_be_a_long_sum(times, doubles, factor):
    b, x = sl.Builder(), np.float32([[1, 2], [3, 4], [5, 6], [7, 8]])
    fed = b.input("x", "float32", ["batch", 2])
    total = first = (fed * b.weight("w", np.float32([1, 2]))).sum()
    for _ in range(times):
        total = total + (total if doubles else first)
    with training(b.model({"loss": total / fed.sum()}), backend="onnxruntime") as session:
        assert session.evaluate(x, batch_size=3)["loss"] == pytest.approx(factor * 56 / 36, 1e-5)
        session.compile({"x": [4, 2]})
        assert session.report().reduction == "weighted"


def test_patterns_look_only_so_far_back():
    b = sl.Builder()
    x = y = b.input("x", "float32", [1, 1, 2, 2])
    for _ in range(30):
        y = y + y
    for _ in range(1100):
        y = y / 1.001
    with sl.Session(b.model({"y": b.op.Softmax(y + y) @ (y * x)}), backend="onnxruntime") as session:
        assert_close(session.run({"x": np.ones((1, 1, 2, 2))})["y"], np.full((1, 1, 2, 2), 2**30 / 1.001**1100), 1e-3)
