"""One schema gives flags, config files and keywords, and one trainer takes any data set and any callback."""

import json
from unittest import mock

import numpy as np
import onnx
import pytest
from oracles import assert_all_close

import stageline as sl
from stageline.cli import main
from stageline.models import bert, gpt
from stageline.models.bert.settings import Settings
from stageline.train.options.layout import LayoutSettings

TINY = {"generated_data": True, "hidden_size": 16, "heads": 2, "layers": 1, "vocab_size": 200, "sequence_length": 16}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b, random = sl.Builder(), np.random.default_rng(0)
    onnx.save(b.model({"y": sl.layers.dense(b.input("x", "float32", ["batch", 4]), 3, name="only")}), "model.onnx")
    np.savez("data.npz", x=random.standard_normal((24, 4), np.float32), labels=random.integers(3, size=24))


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("steps", "1e3", 1000),
        ("steps", np.int32(7), 7),
        ("seed", str(2**64 - 1), 2**64 - 1),
        ("lr", 1, 1.0),
        ("lr", np.float32(0.5), 0.5),
        ("shuffle", " No", False),
        ("shuffle", "1.0", True),
        ("optimizer", "LAMB ", "lamb"),
        ("loss_scaling", "Dynamic", "dynamic"),
        ("memory", "2GB", 2_000_000_000),
        ("memory", "2GB,1GB", (2_000_000_000, 1_000_000_000)),
        ("mesh", "data=2, model=4", {"data": 2, "model": 4}),
        ("sharding", ["heads=model", "*/kernel=data:1"], {"heads": "model", "*/kernel": {"data": 1}}),
        ("layers_per_ipu", "3", (3,)),
        ("lr_schedule_by_step", "0:1e-3 5:0", {0.0: 0.001, 5.0: 0.0}),
    ],
)
def test_a_value_is_read_as_it_was_meant(key, given, expected):
    (value,) = Settings.read({key: given}).values()
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("key", "given"),
    [
        *[("steps", x) for x in (True, 0, 2.5, "many", [1], 10**400, np.ones(2))],
        *[("lr", x) for x in (True, -1, "nan", "inf", 10**400)],
        *[("checkpoint_dir", x) for x in ("", "a\0", b"a", 3)],
        *[("memory", x) for x in ("lots", 0, "1GB,")],
        *[("lr_schedule_by_step", x) for x in ("0", 3, ["0:1:2"], {"a": 1})],
        ("shuffle", "maybe"),
        ("mesh", "data"),
        ("sharding", [3]),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(key, given):
    with pytest.raises(sl.Error, match=f"^{key} must be"):
        Settings.read({key: given})


def test_a_name_need_not_be_unicode():
    assert Settings.read({"input_files": "caf\udce9.txt"}) == {"input_files": ("caf\udce9.txt",)}


@pytest.mark.parametrize("command", ["train", "plan", "verify", "bert pretrain", "gpt pretrain", "t5 finetune"])
def test_every_command_has_every_option_of_the_layout(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    words = capsys.readouterr().out.split()
    assert [name for name in LayoutSettings.options() if "--" + name.replace("_", "-") not in words] == []


def weights_of(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def test_a_config_file_is_the_flags_and_a_flag_overrides_it(tmp_path):
    settings = {"epochs": 9, "lr": 0.1, "beta2": 0.5, "batch_size": 8, "freeze": "*/bias"}
    (tmp_path / "run.json").write_text(json.dumps(settings))
    command = ["train", "model.onnx", "data.npz", "--steps", "4"]
    assert main([*command, "--config", "run.json", "-o", "a.onnx"]) == 0
    assert main([*command, *"--lr 0.1 --beta2 0.5 --batch-size 8 --freeze */bias -o b.onnx".split()]) == 0  # noqa: SIM905
    assert_all_close(weights_of("a.onnx"), weights_of("b.onnx"), 0)
    assert (weights_of("a.onnx")["only/kernel"] != weights_of("model.onnx")["only/kernel"]).all()


@pytest.mark.parametrize(
    "words",
    [
        "train model.onnx data.npz --steps 1 --lora *kernel",
        "run model.onnx data.npz",
        "inspect model.onnx --check-gradients",
        "plan model.onnx --loss cross_entropy --batch-size 2 --target h100",
        "verify model.onnx --loss cross_entropy --steps 1",
    ],
)
def test_a_command_reads_its_model_once(words):
    with mock.patch.object(onnx, "load", wraps=onnx.load) as load:
        assert main(words.split()) == 0
    assert load.call_count == 1


def test_fit_takes_a_familys_data_set(tmp_path):
    with sl.data.write_tokens("tokens", 50) as writer:
        writer.add(np.random.default_rng(0).integers(50, size=49))
    rows = sl.data.TokenRows([sl.data.TokenFile("tokens")], 8)
    model = gpt.training_model(gpt.Config(vocab_size=50, hidden_size=16, layers=1, heads=2, max_positions=8))
    options = {"loss": "loss", "outputs": "loss"}
    with sl.Session(model, optimizer=sl.optim.SGD(0.1), **options) as fitted:
        assert len(fitted.fit(rows, epochs=2, batch_size=3, progress=False)) == 2
        with sl.Session(model, optimizer=sl.optim.SGD(0.1), **options) as stepped:
            for start in range(0, 12, 3):
                stepped.run(rows.rows(start, 3))
            assert_all_close(fitted.weights(), stepped.weights())
        assert fitted.evaluate(rows, batch_size=3) == pytest.approx(fitted.evaluate(rows.rows(0, 6), batch_size=3))


def test_a_callback_stops_a_familys_run_and_a_mesh_lays_it_out():
    class Stop(sl.Callback):
        def on_update(self, session, logs):
            self.shards = session.report().splits
            return session.step == 2

    result = bert.pretrain(steps=9, listener=(stop := Stop()), mesh="model=2", output="run", **TINY)
    assert list(result.updates) == [1, 2] and result.model.exists() and stop.shards
