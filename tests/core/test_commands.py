"""`inspect`, `train`, `run` and `split` on any ONNX file, against stock ONNX Runtime."""

import errno
import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from oracles import assert_all_close, assert_close, exported_mlp, mlp, normal, parsed, stock_onnxruntime

import stageline as sl
from stageline.cli import main, train

X = normal(50, 4)
LABELS = X[:, :3].argmax(1)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(exported_mlp(11), "model.onnx")
    onnx.save(exported_mlp(7, batch=4), "fixed.onnx")
    np.savez("data.npz", x=X, labels=LABELS)
    np.save("x.npy", X)
    np.save("classes.npy", LABELS)
    np.save("pickled.npy", np.array([{}], object))


@pytest.fixture
def refusal(capsys):
    """The one message of a command that fails, and leaves all files as they were."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def run(command):
        before = contents()
        assert main(command.split()) == 1
        assert contents() == before
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run


def changed(before, after):
    pairs = zip(onnx.load(before).graph.initializer, onnx.load(after).graph.initializer, strict=True)
    return {old.name for old, new in pairs if old != new}


def chained(folder, feeds):
    manifest, tensors = json.loads(Path(folder, "manifest.json").read_text()), dict(feeds)
    for stage in manifest["stages"]:
        tensors |= stock_onnxruntime(Path(folder, stage["file"]), {name: tensors[name] for name in stage["inputs"]})
    return {name: tensors[name] for name in manifest["outputs"]}


def test_train_learns(capsys):
    watch = ["--metric", "accuracy", "--validation", "data.npz"]
    assert main(["train", "model.onnx", "data.npz", "--lr", "0.1", "--epochs", "40", "--devices", "2", *watch]) == 0
    text = capsys.readouterr().out
    assert "samples/s" in text and "validation_accuracy" in text
    assert (stock_onnxruntime("model.tuned.onnx", {"x": X})["y"].argmax(1) == LABELS).mean() > 0.9


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--freeze /body/*", {"head.weight", "head.bias"}),
        ("--trainable head.* --freeze *bias", {"head.weight"}),
        ("--lora /body/* --trainable *bias", {"onnx::MatMul_1", "head.bias"}),
    ],
)
def test_train_changes_only_the_chosen_weights(flags, expected):
    assert main(f"train fixed.onnx x.npy labels=classes.npy -o out.onnx {flags}".split()) == 0
    assert changed("fixed.onnx", "out.onnx") == expected


@pytest.mark.parametrize("command", ["model.onnx data.npz", "fixed.onnx x.npy", "model.onnx z=x.npy --batch-size 8"])
def test_run_gives_a_row_for_each_example(command):
    assert main(f"run {command} -o out.npz".split()) == 0
    assert_close(np.load("out.npz")["y"], stock_onnxruntime("model.onnx", {"x": X})["y"])


def test_inspect(capsys):
    assert main(["inspect", "model.onnx"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("x: f32[batch,4]", "Parameters: 38", "body.weight", "Nothing blocks"))
    b = sl.Builder()
    onnx.save(b.model({"y": b.op.Relu(b.input("x", "float32", [2]))}), "bare.onnx")
    assert main(["inspect", "bare.onnx"]) == 0
    assert "Training is blocked" in capsys.readouterr().out


def test_inspect_checks_gradients_and_finds_a_wrong_one(capsys):
    assert main(["inspect", "model.onnx", "--check-gradients", "data.npz"]) == 0
    assert capsys.readouterr().out.count("  ok ") == 3
    b = sl.Builder()
    h = b.input("x", "float32", [2, 4]) @ b.weight("hidden", normal(4, 4))
    onnx.save(b.model({"y": (h + b.detach(h)) @ b.weight("last", normal(4, 4))}), "detached.onnx")
    assert main(["inspect", "detached.onnx", "--check-gradients"]) == 1
    assert "The gradients of 'hidden' differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train model.onnx data.npz -o ./model.onnx", "would replace one of the inputs"),
        ("run model.onnx data.npz -o data.npz", "would replace one of the inputs"),
        ("train model.onnx x.npy", "The data lacks labels"),
        ("train model.onnx data.npz --loss mes", "Did you mean 'mse'"),
        ("train model.onnx data.npz --freeze *", "Every weight is frozen"),
        ("train model.onnx data.npz --accumulation 5", "cannot be divided"),
        ("train model.onnx data.npz --loss mse", "Only its first axis may differ"),
        ("run model.onnx pickled.npy", "Pickled objects are not read"),
        ("run model.onnx absent.npy", "Cannot read absent.npy"),
        ("split model.onnx -o . --devices 2", "not an empty folder"),
        ("split model.onnx -o out --devices 50", "at most"),
        ("inspect model.onnx --shape z=1", "no input named 'z'"),
        ("inspect model.onnx --check-gradients classes.npy z=x.npy", "but the model's inputs are 'x'"),
        ("run model.onnx x=data.npz", "has 2 arrays, so it cannot be named 'x'"),
        ("run model.onnx data.npz -o out.npy", "need an .npz file"),
        ("run model.onnx data.npz --output=", "Expected a path"),
        ("run model.onnx data.npz -o results/", "not the name of an ordinary file"),
        ("run absent.onnx data.npz -o new/folder/out.npz", "Cannot read absent.onnx"),
        ("split absent.onnx -o new/folder", "Cannot read absent.onnx"),
        ("train model.onnx data.npz --steps 2 --epochs 2", "contradict each other"),
        ("train model.onnx data.npz --lora-rank 4", "need --lora"),
        ("train model.onnx data.npz --lora * --lora-rank 99999999999", "rank may be at most 256"),
        ("train model.onnx data.npz --devices 9999", "at most"),
        ("train model.onnx data.npz --class-axis 0", "counts examples"),
        ("train model.onnx data.npz --loss y --labels classes", "are for built-in losses"),
        ("plan model.onnx --profile --replicas auto", "needs a number of replicas"),
        ("verify model.onnx x.npy --shape x=", "cannot have shape []"),
        ("verify model.onnx x.npy --shape x=0,4", "can take no examples"),
        ("verify model.onnx X=x.npy classes.npy", "no input named 'X'"),
    ],
)
def test_mistakes_are_named_and_write_nothing(command, message, refusal):
    assert message in refusal(command)


def header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


BAD_DATA = {
    "is empty": b"",
    "not an .npz or .npy file": b"1,2,3,4\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "[50, 4], but has 790 bytes": saved(X)[:-10],
    "[-1, 4]": header((-1, 4)) + bytes(64),
    f"[{10**30}, 4], but has 0 bytes": header((10**30, 4)),
    f"[{10**12}, 4], but has 0 bytes": zipped("x.npy", header((10**12, 4))),
    "corrupt: File is not a zip": zipped("x.npy", saved(X))[:500],
    "corrupt: Bad CRC": zipped("x.npy", saved(X)).replace(X[9].tobytes(), bytes(16)),
    "truncated or corrupt": saved(X).replace(b"}", b"("),
    "no NumPy arrays": zipped("archive/data.pkl", b"."),
    "'x' in bad.npz holds Python objects": zipped("x.npy", saved(np.array([{}]))),
    "plain numbers": saved(np.zeros((50, 4), "V2")),
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_is_named(message, refusal):
    Path("bad.npz").write_bytes(BAD_DATA[message])
    assert message in refusal("run model.onnx bad.npz")


def test_an_archive_beyond_memory_is_refused_unread(refusal, monkeypatch):
    monkeypatch.setattr("stageline.ir.limits.machine_memory", lambda: 1000)
    monkeypatch.setattr(np.lib.format, "read_array", None)
    assert "1.2 KB, beyond this machine's memory" in refusal("run model.onnx data.npz")


def test_paths_may_have_spaces_accents_and_equal_signs():
    shutil.copy("model.onnx", "mö del.onnx")
    np.savez_compressed("a=b é.npz", anything=X.astype(">f8"))
    assert main(["run", "mö del.onnx", "x=a=b é.npz", "-o", "ré s/out.npz"]) == 0
    assert os.listdir("ré s") == ["out.npz"]
    assert_close(np.load("ré s/out.npz")["y"], stock_onnxruntime("model.onnx", {"x": X})["y"])


@pytest.mark.parametrize("flags", [[], ["--batch-size", "8"]])
def test_run_writes_maps_and_narrow_floats_as_plain_arrays(flags):
    b = sl.Builder()
    model = b.model({"narrow": b.input("x", "float32", ["batch", 4]).astype("bfloat16")})
    helper, keys = onnx.helper, {"classlabels_strings": list("abcd")}
    model.graph.node.append(helper.make_node("ZipMap", ["x"], ["maps"], domain="ai.onnx.ml", **keys))
    each = helper.make_map_type_proto(onnx.TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    model.graph.output.append(helper.make_value_info("maps", helper.make_sequence_type_proto(each)))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    onnx.save(model, "model.onnx")
    assert main(["run", "model.onnx", "x.npy", "-o", "out.npz", *flags]) == 0
    assert_close(np.load("out.npz")["maps/c"], X[:, 2])
    assert_close(np.load("out.npz")["narrow"], X, 1e-2)
    assert main(["verify", "model.onnx", "data.npz"]) == 0


def test_run_and_verify_take_a_sequence_of_unlike_tensors():
    text = "g (float[n,4] x) => (seq(float) parts) { t = Transpose(x)  parts = SequenceConstruct(x, t) }"
    onnx.save(parsed(13, text), "model.onnx")
    assert main(["run", "model.onnx", "x.npy", "-o", "out.npz"]) == 0
    assert_all_close(dict(np.load("out.npz")), {"parts/0": X, "parts/1": X.T})
    assert main(["verify", "model.onnx"]) == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train model.onnx nan.npz", "No update had a finite gradient"),
        ("train model.onnx nan.npz --steps 1000000", "The loss has been nan for 50 updates"),
        ("train model.onnx data.npz --weight-decay 1e30 --steps 3", "The tuned model's loss is not finite"),
        ("inspect model.onnx --check-gradients nan.npz", "The loss is nan on these feeds"),
    ],
)
def test_nan_is_not_taken_for_a_result(command, message, refusal):
    np.savez("nan.npz", x=X * np.nan, labels=LABELS)
    assert message in refusal(command)


def test_a_metric_may_be_the_models_own_beside_a_built_in_loss(capsys):
    b = sl.Builder()
    y = b.input("x", "float32", ["batch", 4]) @ b.weight("w", normal(4, 3))
    onnx.save(b.model({"y": y, "level": y.mean()}), "model.onnx")
    assert main(["train", "model.onnx", "data.npz", "--scores=y", "--metric=level", "--metric=accuracy"]) == 0
    text = capsys.readouterr().out
    assert "  level " in text and "  accuracy " in text


def test_one_bad_example_does_not_spoil_a_run(capsys):
    np.savez("nan.npz", x=np.concatenate([X[:1] * np.nan, X[1:]]), labels=LABELS)
    assert main(["train", "model.onnx", "nan.npz"]) == 0
    text = capsys.readouterr().out
    assert "3 of 6 updates were skipped" in text and "nan" not in text.splitlines()[-1]
    assert np.isfinite(stock_onnxruntime("model.tuned.onnx", {"x": X})["y"]).all()


def test_a_mistake_in_held_out_data_shows_before_training(refusal, monkeypatch):
    np.savez("held.npz", x=X, labels=LABELS + 1)
    monkeypatch.setattr(sl.Session, "fit", None)
    assert "The index 3 from 'labels'" in refusal("train model.onnx data.npz --validation held.npz")


WRITERS = [
    "train model.onnx data.npz -o out",
    "run model.onnx data.npz -o out",
    "plan model.onnx --target h100 --report out",
    "export --popart model.onnx -o out",
]


@pytest.mark.parametrize("command", [*WRITERS, "split model.onnx -o stages"])
def test_a_full_disk_leaves_what_was_there(command, refusal, monkeypatch):
    def fsync(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(os.getcwd()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("out").write_text("an earlier result")
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in refusal(command)


def test_train_does_not_start_without_room_for_its_result(refusal, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "its disk has 100 B free" in refusal("train model.onnx data.npz")


@pytest.mark.parametrize("command", WRITERS)
def test_two_runs_cannot_have_one_output(command, refusal, monkeypatch):
    def meanwhile(*arguments):
        messages.append(refusal(command))
        return fine_tune(*arguments)

    fine_tune, messages = train.fine_tune, []
    monkeypatch.setattr(train, "fine_tune", meanwhile)
    assert main(WRITERS[0].split()) == 0
    assert "Another run is going to write" in messages[0]
    assert changed("model.onnx", "out") and not list(Path().glob(".*"))


@pytest.mark.parametrize("command", WRITERS)
def test_an_output_replaces_neither_external_data_nor_a_special_file(command, refusal):
    onnx.save(exported_mlp(11), "model.onnx", save_as_external_data=True, location="out", size_threshold=0)
    assert "would replace one of the inputs" in refusal(command)
    os.mkfifo("out.pipe")
    assert "not the name of an ordinary file" in refusal(f"{command}.pipe")


def test_split_follows_a_link_and_does_not_replace_the_present_folder(monkeypatch):
    Path("empty").mkdir()
    with monkeypatch.context() as patch, pytest.raises(sl.Error, match="present folder"):
        patch.chdir("empty")
        sl.split(exported_mlp(11), ".")
    Path("link").symlink_to("empty")
    sl.split("model.onnx", "link")
    assert sorted(os.listdir("empty")) == ["manifest.json", "stage0.onnx"]


def test_names_stay_text(capsys):
    name, b = "../a\x1b[2J[red]\nforged/", sl.Builder()
    h = b.op.Tanh(b.input(f"{name}x", "float32", ["batch", 4]) @ b.weight(f"{name}w", normal(4, 4)))
    onnx.save(b.model({name: h @ b.weight("v", normal(4, 3))}), "model.onnx")
    for command in ("inspect --check-gradients", "run x.npy", "plan --target h100", "split --devices 2 -o stages"):
        word, *rest = command.split()
        assert main([word, "model.onnx", *rest]) == 0
        text = capsys.readouterr().out
        assert r"\x1b[2J[red]\nforged" in text and "\x1b" not in text and "\nforged" not in text
    assert sorted(os.listdir("stages")) == ["manifest.json", "stage0.onnx", "stage1.onnx"]
    assert "\x1b" not in str(sl.plan("model.onnx", target="h100"))


@pytest.mark.parametrize("opset", [7, 23])
def test_stages_are_the_users_nodes_and_keep_dynamic_axes(opset):
    model = exported_mlp(opset)
    onnx.save(model, "model.onnx")
    assert main(["split", "model.onnx", "--devices", "2", "-o", "stages"]) == 0
    assert [node for i in range(2) for node in onnx.load(f"stages/stage{i}.onnx").graph.node] == list(model.graph.node)
    assert_all_close(chained("stages", {"x": X}), stock_onnxruntime(model, {"x": X}))


def test_split_follows_annotations_and_copies_a_tied_weight():
    model, feeds = mlp([(0, 0), (1, 1), (2, 0)]), {"x": normal(4, 8), "y": np.arange(4)}
    assert [stage["device"] for stage in sl.split(model, "stages")["stages"]] == [0, 1, 0]
    assert_all_close(chained("stages", feeds), stock_onnxruntime(model, feeds))


def test_a_captured_tensor_crosses_and_one_read_for_its_shape_does_not():
    b = sl.Builder()
    x, flag = b.input("x", "float32", ["batch", 4]), b.input("flag", "bool", [])
    with b.place(stage=0):
        wide, captured = b.op.Tanh(x, name="wide"), b.op.Exp(x, name="captured")
        narrow = wide.sum(1, keepdims=True)
    with b.place(stage=1):
        branches = {"then_branch": b.subgraph(lambda: captured * 2), "else_branch": b.subgraph(lambda: -captured)}
        y = b.op.Expand(narrow, b.op.Shape(wide)) + b.op.If(flag, **branches)
    model = b.model({"y": y})
    inputs = sl.split(model, "stages")["stages"][1]["inputs"]
    assert "captured" in inputs and "wide" not in inputs
    feeds = {"x": X, "flag": np.array(True)}
    assert_all_close(chained("stages", feeds), stock_onnxruntime(model, feeds))
