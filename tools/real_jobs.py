"""The part of tools/benchmark.py that has real batches: a published model, and sentences as a tokenizer pads them."""

import functools
import json
import logging
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download

import stageline as sl
from stageline.ir.machine import cores

FILE, MODULE = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, CLASSES = 384, 4
UNTIMED, TURN = 2, 0.5  # batches at the start, and about the seconds for which a contender then runs at a time


def sentences(path):
    lines = (line for line in Path(path).read_text("utf-8").splitlines() if not line.strip().startswith("="))
    found = [sentence for line in lines for sentence in re.split(r"(?<= \.) ", line.strip()) if sentence]
    return np.random.default_rng(0).permutation(np.array(found, object)).tolist()


def batches(texts, rows, count, by_length):
    """Each is padded to its longest sentence. By length, it holds neighbours in length, and the order is shuffled."""
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(FILE, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    texts = texts[: rows * count]
    if by_length:
        texts.sort(key=lambda text: len(tokenizer.encode(text)))
    tokenizer.enable_padding()
    for number in np.random.default_rng(0).permutation(count):
        encoded = tokenizer.encode_batch(texts[number * rows : (number + 1) * rows])
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        yield {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}


def head():
    return np.random.default_rng(0).normal(0, 0.02, (WIDTH, CLASSES)).astype(np.float32)


def our_training(path, **options):
    def classifier(b, tensors):
        mask = tensors["attention_mask"].astype("float32")[..., None]
        pooled = (tensors["last_hidden_state"] * mask).sum(1) / mask.sum(1)
        return b.op.SoftmaxCrossEntropyLoss(pooled @ b.weight("head", head()), b.input("labels", "int64", ["rows"]))

    session = sl.Session(
        sl.with_loss(path, classifier), loss="loss", outputs="loss", optimizer=sl.optim.AdamW(2e-5), **options
    )
    return session, lambda batch: session.run(batch)["loss"]


def torch_training():
    """The file has no dropout, so neither has this."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(MODULE, add_pooling_layer=False).eval()
    weight = torch.tensor(head(), requires_grad=True)
    optimizer = torch.optim.AdamW([*model.parameters(), weight], 2e-5, fused=True)

    def step(batch):
        inputs = {name: torch.from_numpy(x) for name, x in batch.items()}
        labels, mask = inputs.pop("labels"), inputs["attention_mask"][..., None]
        pooled = (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(pooled @ weight, labels)).backward()
        optimizer.step()
        return loss.item()

    return step


def servers(path):
    import openvino

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    runtime = onnxruntime.InferenceSession(path, options)
    compiled = openvino.compile_model(
        path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": cores()}
    )
    request = compiled.create_infer_request()
    return {"ONNX Runtime": lambda x: runtime.run(None, x)[0], "OpenVINO": lambda x: request.infer(x)[0]}


def race(title, session, ours, others, data, real_part=None):
    """All run the same batches, a few at a time in turns. Our time includes every compile after the second batch."""
    steps = {"Stageline": ours, **others}
    for batch in data[:UNTIMED]:
        first, *rest = (step(batch) for step in steps.values())
        for result in rest if real_part else ():
            np.testing.assert_allclose(real_part(first, batch), real_part(result, batch), atol=1e-3)
    seconds, done, turn = dict.fromkeys(steps, 0.0), UNTIMED, 2
    while done < len(data):
        for name, step in steps.items():
            time.sleep(0.05)  # lets the other side's threads stop spinning
            start = time.perf_counter()
            for batch in data[done : done + turn]:
                step(batch)
            seconds[name] += time.perf_counter() - start
        done += turn
        turn = max(2, round(TURN * (done - UNTIMED) / max(seconds.values())))
    masks = [batch["attention_mask"] for batch in data[UNTIMED:]]
    padding = 1 - sum(map(np.sum, masks)) / sum(map(np.size, masks))
    print(f"{title}: {len(masks)} batches, {padding:.0%} padding, {session.report().compiles} compiles")
    for name, taken in seconds.items():
        print(
            f"  {name:14} {taken / len(masks) * 1e3:8.2f} ms {taken / seconds['Stageline']:5.2f}x as long", flush=True
        )


def real(given):
    if not given.text:
        return print("real: give --text, a file of WikiText")
    path, texts = hf_hub_download(FILE, "onnx/model.onnx"), sentences(given.text)
    jobs = [("Fine-tune", 16, 100), ("Serve", 32, 100), ("Serve", 1, 2000)]
    for (job, rows, count), by_length in ((x, y) for x in jobs for y in (False, True) if x[1] > 1 or not y):
        data = list(batches(texts, rows, count * given.rounds // 5, by_length))
        title = f"{job} {rows} at a time" + ", sorted by length" * by_length
        if job == "Fine-tune":
            data = [batch | {"labels": batch["input_ids"][:, 1] % CLASSES} for batch in data]
            race(title, *our_training(path), {"PyTorch eager": torch_training()}, data, lambda loss, _: loss)
        else:
            session = sl.Session(path, padding="skip")
            ours = functools.partial(lambda session, batch: session.run(batch)["last_hidden_state"], session)
            race(title, session, ours, servers(path), data, lambda y, batch: y[batch["attention_mask"] == 1])
    return None


def stock_step(session):
    """The session's exported step, on ONNX Runtime at its default settings."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = cores(), 3
    with tempfile.TemporaryDirectory() as folder:
        session.export_training(folder)
        manifest = json.loads(Path(folder, "manifest.json").read_text())
        init, update = (onnxruntime.InferenceSession(f"{folder}/{name}.onnx", options) for name in ("init", "step"))
    state = dict(zip(manifest["state"], init.run(list(manifest["state"]), {}), strict=True))
    print(f"The state is {len(state)} arrays, of {sum(x.nbytes for x in state.values()) / 1e6:,.1f} MB.")

    def step(batch):
        loss, *new = update.run([manifest["loss"], *manifest["state"].values()], batch | state)
        state.update(zip(manifest["state"], new, strict=True))
        return loss

    return step


def anywhere(given):
    """Fine-tuning by the exported step, beside the session that it came from."""
    if not given.text:
        return print("anywhere: give --text, a file of WikiText")
    path, texts = hf_hub_download(FILE, "onnx/model.onnx"), sentences(given.text)
    for rows, adapted in ((16, []), (4, []), (16, ["*query.weight", "*value.weight"])):
        data = [x | {"labels": x["input_ids"][:, 1] % CLASSES} for x in batches(texts, rows, 8 * given.rounds, False)]
        session, ours = our_training(sl.with_lora(path, adapted) if adapted else path)
        others = {"Exported step": stock_step(session)} | ({} if adapted else {"PyTorch eager": torch_training()})
        race(
            f"{'LoRA' if adapted else 'Fine-tune'} {rows} at a time", session, ours, others, data, lambda loss, _: loss
        )
    return None


def quantised(given):
    """The published 8-bit file served, and LoRA on it and on a 4-bit one. Each quantisation has its own results."""
    if not given.text:
        return print("quantised: give --text, a file of WikiText")
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)  # importing that has turned it on
    plain, bytewide = (hf_hub_download(FILE, f"onnx/{name}.onnx") for name in ("model", "model_quantized"))
    texts, session = sentences(given.text), sl.Session(bytewide, padding="skip")
    data = list(batches(texts, 32, 20 * given.rounds, False))
    race("Serve 32 at a time, in 8 bits", session, session.run, servers(bytewide), data)

    (quantiser := MatMulNBitsQuantizer(plain, block_size=32, is_symmetric=True)).process()
    models = {"float32": plain, "8 bits": bytewide, "4 bits": quantiser.model.model}
    adapted = (sl.with_lora(model, ["*query.weight", "*value.weight"]) for model in models.values())
    sessions, steps = zip(*(our_training(model, padding="skip") for model in adapted), strict=True)
    data = [x | {"labels": x["input_ids"][:, 1] % CLASSES} for x in batches(texts, 16, 20 * given.rounds, False)]
    race(
        "LoRA, 16 at a time, in float32",
        sessions[0],
        steps[0],
        dict(zip(list(models)[1:], steps[1:], strict=True)),
        data,
    )
    for name, each in zip(models, sessions, strict=True):
        memory = each.report().devices[0].memory
        print(f"  {name:14} {(memory.weights + memory.constants) / 1e6:8.1f} MB of weights")
    return None
