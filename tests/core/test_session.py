import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from oracles import BACKENDS, assert_all_close, assert_close, mlp, mlp_feeds, normal, stock_onnxruntime

import stageline as sl
from stageline.compiler.passes import BUILDING, READING

PIPELINE = [(0, 0), (1, 1), (2, 2)]


def training(model=None, **options):
    return sl.Session(model or mlp(PIPELINE, dropout=0.2), loss="loss", optimizer=sl.optim.AdamW(0.05), **options)


def first(feeds):
    return {name: array[0] for name, array in feeds.items()}


@pytest.mark.parametrize("backend", BACKENDS)
def test_pipelined_inference_matches_onnx_runtime_with_dropout_off(backend):
    feeds = mlp_feeds(5)
    with sl.Session(mlp(PIPELINE, dropout=0.5), batches_per_step=5, backend=backend) as session:
        out = session.run(feeds)
    for i in range(5):
        expected = stock_onnxruntime(mlp(), {name: array[i] for name, array in feeds.items()})
        assert_all_close({name: array[i] for name, array in out.items()}, expected)


def test_one_run_of_many_batches_is_many_runs_of_one():
    feeds = mlp_feeds(6)
    with training(accumulation=2, batches_per_step=3) as long, training(accumulation=2) as short:
        losses = [short.run({name: x[i : i + 2] for name, x in feeds.items()})["loss"] for i in (0, 2, 4)]
        assert long.run(feeds)["loss"].tolist() == np.concatenate(losses).tolist()
        assert_all_close(long.weights(), short.weights(), 0)


def test_the_seed_decides_the_masks():
    losses = [float(training(seed=seed).run(first(mlp_feeds(1)))["loss"]) for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2]


def test_output_modes():
    options, feeds = {"accumulation": 2, "batches_per_step": 3}, mlp_feeds(6)
    everything = training(outputs=["loss", "logits", "first", "tied", "y"], **options).run(feeds)
    modes = {"loss": "sum", "logits": "final", "first": 3, "tied": 2, "y": "all"}
    expected = {
        "loss": everything["loss"].sum(),
        "logits": everything["logits"][-1],
        "first": everything["first"][[2, 5]],
        "tied": everything["tied"][[1, 3, 5]],
        "y": feeds["y"],
    }
    assert_all_close(training(outputs=modes, **options).run(feeds), expected, 1e-6)


def test_the_first_axis_is_optional_for_one_micro_batch():
    with sl.Session(mlp()) as session:
        assert session.run(mlp_feeds(1))["logits"].shape == (1, 4, 8)
        assert [array.shape for array in session.run(first(mlp_feeds(1))).values()] == [(), (4, 8)]


def test_only_the_feeds_that_the_outputs_need_are_required():
    with sl.Session(mlp(), outputs=["logits"]) as session:
        assert_all_close(session.run({"x": mlp_feeds(1)["x"]}), session.run(mlp_feeds(1)), 0)


def test_feeds_come_in_any_form_that_loses_nothing():
    x, y = first(mlp_feeds(1)).values()
    with sl.Session(mlp()) as session:
        expected = session.run({"x": x, "y": y})
        for feeds in (
            {"x": x.tolist(), "y": y.tolist()},
            {"x": np.asfortranarray(x.astype(">f8")), "y": y.astype(np.uint8)},
            {"x": torch.tensor(x, requires_grad=True), "y": torch.tensor(y)},
        ):
            assert_all_close(session.run(feeds), expected, 0)


def test_results_and_weights_are_the_callers_own():
    with training() as session:
        out, weights = session.run(mlp_feeds(1)), session.weights()
        kept = {name: array.copy() for name, array in (out | weights).items()}
        session.run(mlp_feeds(1, seed=1))
        assert_all_close(out | weights, kept, 0)


def test_set_weights_reaches_every_copy_of_a_tied_weight():
    with sl.Session(mlp(PIPELINE)) as split, sl.Session(mlp()) as whole:
        split.run(mlp_feeds(1))
        for session in (split, whole):
            session.set_weights({"tied": normal(8, 8, seed=3)})
        assert_all_close(split.run(mlp_feeds(1)), whole.run(mlp_feeds(1)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_float_types_keep_their_type_at_the_edges(dtype):
    b = sl.Builder()
    y = b.input("x", dtype, [2]) * b.weight("w", np.ones(2, dtype))
    with sl.Session(b.model({"y": y, "loss": y.sum()}), loss="loss", optimizer=sl.optim.SGD(2**-14)) as session:
        # Each step is too small for a half float to register, so they add up only in a wider copy.
        outputs = [session.run({"x": np.ones(2, dtype)}) for _ in range(256)]
        assert outputs[0]["y"].dtype == session.weights()["w"].dtype == dtype
        assert session.weights()["w"].tolist() == [1 - 2**-6] * 2


def test_an_empty_batch():
    with sl.Session(mlp(batch="n"), outputs=["logits"]) as session:
        assert session.run({"x": np.zeros((0, 8))})["logits"].shape == (0, 8)


def test_every_pass_prints():
    dumps = training().passes()
    assert list(dumps) == [step.__name__ for step in (*READING, *BUILDING)]
    assert "first: f32[4,8] = Tanh(MatMul)  @stage0" in dumps["place"]
    assert "Gelu(" in dumps["differentiate"] and "Gelu(" not in dumps["lower"]
    assert "send first #0 to device 2" in dumps["schedule"]
    assert dumps == training().passes()


@pytest.mark.parametrize("external_data", [False, True])
def test_export_is_the_same_graph_with_new_weights_and_no_dropout(tmp_path, external_data):
    b = sl.Builder()
    hidden = b.op.Dropout(b.input("x", "float32", ["n", 8]) @ b.weight("w", normal(8, 64)), 0.5, True, name="hidden")
    loss = b.op.SoftmaxCrossEntropyLoss(hidden, b.input("y", "int64", ["n"]))
    feeds, path = first(mlp_feeds(1)), tmp_path / "new folder" / "tuned.onnx"
    with training(b.model({"loss": loss})) as session:
        session.run(feeds)
        session.export(path, external_data=external_data)
        logits = torch.tensor(feeds["x"] @ session.weights()["w"])
        expected = {"loss": torch.nn.functional.cross_entropy(logits, torch.tensor(feeds["y"]))}
        assert_all_close(stock_onnxruntime(path, feeds), expected)
        session.export(path, outputs=["hidden"], external_data=external_data)
    assert_close(stock_onnxruntime(path, {"x": feeds["x"]})["hidden"], logits)
    assert onnx.load(path).graph.output[0].type.tensor_type.shape.dim[0].dim_param == "n"
    assert len(list(path.parent.iterdir())) == 1 + external_data
    assert_all_close(sl.Session(path).weights(), session.weights(), 0)


def test_a_checkpoint_resumes_exactly_and_on_another_layout(tmp_path):
    with training() as session:
        session.save(tmp_path / "saved")
        session.run(mlp_feeds(1))
        session.save(tmp_path / "saved", {"position": 5})
        session.run(mlp_feeds(1, seed=1))
    for options, tolerance in [({}, 0), ({"devices": 1, "backend": "onnxruntime", "seed": 9}, 1e-5)]:
        with training(**options) as resumed:
            resumed.run(mlp_feeds(1, seed=2))
            assert resumed.restore(tmp_path / "saved") == {"position": 5}
            resumed.run(mlp_feeds(1, seed=1))
            assert resumed.step == 2
            assert_all_close(resumed.weights(), session.weights(), tolerance)


def test_a_damaged_checkpoint_is_refused_whole(tmp_path):
    with training() as session:
        session.save(tmp_path)
        session.run(mlp_feeds(1))
        before, file = session.weights(), tmp_path / "checkpoint.safetensors"
        content = file.read_bytes()
        flips = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in (len(content) - 3, 2)]
        for damaged in [*flips, content[:-1], b"", content.replace(b'step\\": 0', b'step\\": 1')]:
            file.write_bytes(damaged)
            with pytest.raises(sl.Error, match=r"checkpoint\.safetensors is .* offset \d+"):
                session.restore(tmp_path)
        file.write_bytes(content.replace(b'format\\": 1', b'format\\": 2'))
        with pytest.raises(sl.Error, match="format 2"):
            session.restore(tmp_path)
        assert_all_close(session.weights(), before, 0)


def test_sums_do_not_overflow():
    b = sl.Builder()
    model = b.model([b.input("small", "uint8", []), b.input("half", "float16", [])])
    out = sl.Session(model, outputs={"small": "sum", "half": "sum"}, batches_per_step=4).run(
        {"small": [100] * 4, "half": [6e4] * 4}
    )
    assert (out["small"], out["half"]) == (400, 240_000)


def test_the_optimizers_state_and_the_seed_can_be_carried_over():
    first, second = (
        sl.Session(mlp(dropout=0.5), loss="loss", optimizer=sl.optim.SGD(0.1, 0.9), seed=seed) for seed in (1, 2)
    )
    assert not first.state()["bias"]["velocity"].any()
    for session in (first, second):
        session.run(mlp_feeds(1))
    second.seed = first.seed
    second.set_weights(first.weights())
    second.set_state(first.state())
    for session in (first, second):
        session.run(mlp_feeds(1))
    assert_all_close(second.weights(), first.weights(), 0)
    with pytest.raises(sl.Error, match="keeps no 'mean' for 'bias'"):
        second.set_state({"bias": {"mean": 0}})
    with pytest.raises(sl.Error, match=r"must have shape \[8\]"):
        second.set_state({"bias": {"velocity": 0}})


@pytest.mark.parametrize("layout", [{}, {"devices": 2, "replicas": 2, "shard_optimizer": True}], ids=str)
@pytest.mark.slow
def test_warming_up_changes_no_result(layout):
    def trained(warm):
        with sl.Session(mlp(dropout=0.3), loss="loss", optimizer=sl.optim.Lamb(0.05), **layout) as session:
            for _ in range(2):
                if warm:
                    session.warm_up()
                session.run(mlp_feeds(layout.get("replicas", 1)))
            return session.weights()

    assert_all_close(trained(True), trained(False), 0)
