"""Records what a release offers and stores, so that tests/test_released.py can hold later ones to it.

PYTHONPATH=RELEASE:tests python tools/pin_release.py tests/released/VERSION

RELEASE is a checkout of the release. A file that is already in the folder is never replaced.
"""

import contextlib
import enum
import inspect
import io
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from bert.corpora import ANIMALS, PLACES, write_corpus, write_squad
from interfaces import find, flags_of, parser_of, signature_of

import stageline as sl
from stageline.cli import main
from stageline.compat import popart
from stageline.models import bert, gpt, t5

MODULES = """
    stageline stageline.data stageline.data.tensorflow stageline.init stageline.layers stageline.losses stageline.optim
    stageline.models.bert stageline.models.bert.data stageline.models.bert.squad_data stageline.models.bert.weights
    stageline.models.gpt stageline.models.t5 stageline.compat stageline.compat.onnx_backend stageline.compat.pytorch
    stageline.compat.popart stageline.compat.popart.bert
    stageline.compat.poptorch stageline.compat.poptorch.optim stageline.compat.poptorch.profiling
"""
# Public too, though no `__all__` leads to them.
OTHERS = [
    "stageline.models.bert.config:weight_shapes",
    *(f"stageline.compat.popart:Builder().{name}" for name in ("aiGraphcore", "aiOnnx", "aiOnnxMl")),
    "stageline.compat.poptorch:Options()",
    *(f"stageline.compat.poptorch:Options().{name}" for name in ("Training", "Precision", "TensorLocations", "Jit")),
    *(f"stageline.compat.poptorch:Options().{name}" for name in ("Distributed", "_Popart")),
]
# Members that serve the package itself. The manual does not offer them.
PRIVATE = """
    at call declare emit numbered builder value  document_starts start_of survey  ordinary_ids
    by_rows coefficients direction groups_of joint_sets measured settings slots structure update
    check_heads depth family gains matrix_weights offsets
    add_node check_output check_replacement defaults equations finished graph_proto read saved_slots write
    clipped_sets values_for
"""


def members(owner):
    """Those that this package defines: not what a class has from PyTorch or from `tuple`."""
    if inspect.isclass(owner) and issubclass(owner, enum.Enum):
        return list(owner.__members__)
    kind = owner if inspect.isclass(owner) else type(owner)
    foreign = [base for base in kind.__mro__ if not base.__module__.startswith("stageline")]
    hints = [*getattr(owner, "_HINTS", ())] * (owner is not kind)
    names = {*dir(owner), *hints} - {name for base in foreign for name in dir(base)} - set(PRIVATE.split())
    return sorted(name for name in names if not name.startswith("_"))


def signatures():
    paths = [f"{module}:{name}" for module in MODULES.split() for name in find(module).__all__] + OTHERS
    for path in list(paths):
        if inspect.isclass(owner := find(path)) or "()" in path:
            paths += [f"{path}.{name}" for name in members(owner)]
        if inspect.isclass(owner) and hasattr(owner, "defaults"):  # PopART's options
            paths += [f"{path}().{name}" for name in owner.defaults]
    return {path: signature_of(find(path)) for path in sorted(paths)}


def commands(command=""):
    flags = flags_of(parser_of(command))
    found = {command: flags}
    if flags.get("1", {}).get("words") == "A...":  # argparse's mark of subcommands
        for name in flags["1"]["choices"]:
            found |= commands(f"{command} {name}".strip())
    return found


def settings():
    """Each run's defaults, as `--dry-run` shows them."""
    found = {}
    for command in ("bert pretrain", "bert squad", "gpt pretrain", "t5 finetune"):
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            main([*command.split(), "--dry-run", "-o", "run"])
        pairs = (line.split(": ", 1) for line in shown.getvalue().splitlines())
        found[command] = {name: json.loads(value) for name, value in pairs}
    return found


def store_data():
    write_corpus(Path("corpus.txt"), 16)
    write_squad(Path("squad.json"), 12)
    pairs = [(f"The {animal} by the {place}?", food) for animal, food in ANIMALS.items() for place in PLACES[:3]]
    Path("pairs.tsv").write_text("".join(f"{question}\t{answer}\n" for question, answer in pairs))
    main(["bert", "prepare", "corpus.txt", "-o", "prepared", "--vocab-size", "60"])
    dataset = bert.data.open_dataset("prepared", sequence_length=24, seed=3)
    return {"prepared": {"fingerprint": dataset.fingerprint, "rows": dataset.rows(dataset.rows_per_epoch - 1, 2)}}


def store_tokens():
    main(["gpt", "prepare", "corpus.txt", "-o", "tokens/corpus", "--tokenizer", "runs/gpt"])
    rows = sl.data.TokenRows([sl.data.TokenFile("tokens/corpus")], 16, seed=3)
    return {"tokens": {"fingerprint": rows.fingerprint, "rows": rows.rows(rows.rows_per_epoch - 1, 2)}}


class StopAtTwo(bert.Listener):
    def updated(self, step, numbers):
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)


def store_runs():
    """Each is stopped after two of its five updates. A copy then goes on, and tells what is to be expected."""
    small = {"layers": 1, "hidden_size": 8, "heads": 2, "ff_size": 8, "batch_size": 2, "accumulation": 2}
    small |= {"steps": 5, "lr": 0.05, "seed": 5, "held_out": 0.2}
    for_bert = {"sequence_length": 24, "max_positional_length": 24, "vocab_size": 60}
    runs = {
        "bert": (bert.pretrain, "corpus.txt", for_bert | {"devices": 2, "layers": 2, "optimizer": "lamb"}),
        "squad": (bert.squad, "squad.json", for_bert | {"sequence_length": 40, "max_positional_length": 40}),
        "gpt": (gpt.pretrain, "corpus.txt", {"sequence_length": 16, "vocab_size": 264, "hidden_size": 4, "heads": 1}),
        "t5": (t5.finetune, "pairs.tsv", {"vocab_size": 264}),
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)
    expected = {}
    for name, (run, data, own) in runs.items():
        with contextlib.suppress(KeyboardInterrupt):
            run(data, output=f"runs/{name}", listener=StopAtTwo(), **small | own)
        result = run(output=shutil.copytree(f"runs/{name}", f"../{name}"), resume=True)
        expected[f"runs/{name}"] = {
            "losses": {step: numbers["loss"] for step, numbers in result.updates.items()},
            "gradient_norms": {step: numbers["gradient_norm"] for step, numbers in result.updates.items()},
            "validation": result.validations[5],
        }
    main(["bert", "export", "runs/bert", "-o", "bert.onnx"])
    return expected | {"bert.onnx": bert.fill_mask("The cat eats [MASK].", "bert.onnx", vocab_file="runs/bert")}


def encoder():
    b = sl.Builder(seed=1)
    hidden = sl.layers.dense(b.input("x", "float32", ["batch", 4]), 6, "tanh", name="first")
    return b.model({"embedding": sl.layers.dense(sl.layers.dropout(hidden, 0.25), 4, name="second")})


def classify(b, tensors):
    scores = tensors["embedding"] @ b.weight("head", np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3))
    return {"loss": sl.losses.cross_entropy(scores, b.input("labels", "int64", ["batch"])), "scores": scores}


def store_models():
    x = np.random.default_rng(0).normal(size=(12, 4)).round(2).astype("float32")
    data = {"x": x, "labels": x[:, :3].argmax(1)}
    expected = {"data": data}
    onnx.save(encoder(), "encoder.onnx")
    onnx.save(sl.with_loss(sl.with_lora("encoder.onnx", "*/kernel", rank=2, alpha=3), classify), "attached.onnx")

    def fit(folder, epochs):
        with sl.Session("attached.onnx", loss="loss", optimizer=sl.optim.AdamW(0.05), seed=9) as session:
            history = session.fit(data, epochs=epochs, batch_size=4, checkpoints=folder, resume=True, progress=False)
            outputs = session.predict(data, outputs=["embedding", "scores"])
            return {"losses": [logs["loss"] for logs in history], "weights": session.weights(), "outputs": outputs}

    fit("fit", 2)
    expected["fit"] = fit(shutil.copytree("fit", "../fit"), 4)
    with sl.Session("encoder.onnx") as session:
        session.export("inference.onnx")  # which has no dropout
    sl.split("inference.onnx", "split", devices=2)

    b = sl.Builder(seed=2, mesh={"data": 2, "model": 2})
    hidden = sl.layers.dense(b.shard(b.input("x", "float32", [12, 4]), data=0), 6, "tanh", name="up")
    outputs = sl.layers.dense(b.shard(hidden, model=1), 4, name="down")
    onnx.save(b.model({"loss": (outputs * outputs).mean()}), "sharded.onnx")
    with sl.Session("sharded.onnx", loss="loss", optimizer=sl.optim.SGD(0.1)) as session:
        session.run({"x": x})
        expected["sharded.onnx"] = {"splits": session.report().splits, "weights": session.weights()}
    Path("report.json").write_text(sl.plan("sharded.onnx", loss="loss", target="h100").to_json() + "\n")
    return expected | {"popart.onnx": store_popart(x)}


def store_popart(x):
    """PopART's checkpoint is the model itself, with the optimizer's state among its initializers."""
    b = popart.Builder()
    weight = b.addInitializedInputTensor(np.linspace(-1, 1, 8, dtype="float32").reshape(4, 2), "weight")
    product = b.aiOnnx.matmul([b.addInputTensor(popart.TensorInfo("FLOAT", [12, 4]), "x"), weight])
    loss = b.aiGraphcore.l1loss([b.aiOnnx.tanh([product])], 1.0)
    device, flow = popart.DeviceManager().createCpuDevice(), popart.DataFlow(1, [loss])
    adam = popart.Adam({"defaultLearningRate": (0.1, True)})
    session = popart.TrainingSession(b.getModelProto(), flow, loss, adam, device)
    session.prepareDevice()
    session.weightsFromHost()
    anchors, losses = session.initAnchorArrays(), []
    for step in range(5):
        if step == 2:
            session.modelToHost("popart.onnx")
        session.run(popart.PyStepIO({"x": x}, anchors))
        losses.append(anchors[loss].item())
    return {"loss": loss, "losses": losses[2:]}


def write(path, content):
    """JSON with a line for each entry of the first two levels."""

    def text(each, depth):
        if depth and isinstance(each, dict):
            return "{\n" + ",\n".join(f"{json.dumps(key)}: {text(x, depth - 1)}" for key, x in each.items()) + "\n}"
        return json.dumps(each, default=np.ndarray.tolist)

    if not path.exists():
        path.write_text(text(content, 2) + "\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(exist_ok=True)
    write(folder / "signatures.json", signatures())
    write(folder / "flags.json", commands())
    write(folder / "settings.json", settings())
    if not (folder / "stored").exists():
        with tempfile.TemporaryDirectory() as scratch:
            (stored := Path(scratch, "stored")).mkdir()
            with contextlib.chdir(stored):
                write(stored / "expected.json", store_data() | store_runs() | store_tokens() | store_models())
            shutil.copytree(stored, folder / "stored")
