"""Two whole jobs, beside what one would otherwise use.

    python tools/benchmark_tasks.py classify train.csv test.csv
    python tools/benchmark_tasks.py generate distilgpt2-onnx/ --also distilbert/distilgpt2

`classify` times `stageline train --task classify` on MiniLM as a command, from its start to its end, and scores the
file in ONNX Runtime. PyTorch is timed on the same updates alone. The tables have the columns text and category.
`generate` takes a folder that Optimum or onnxruntime-genai wrote, and runs it in a plain loop over ONNX Runtime.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers

import stageline as sl
from stageline.ir.machine import cores

EPOCHS, ROWS, RATE = 3, 32, 2e-4
PROMPT = "Translate to German: The river rose all night, and by morning the old bridge was under water. Farmers drove "
PROMPT += "their cattle up to the church, where the school had already opened a kitchen."


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def runtime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = cores(), 3
    return onnxruntime.InferenceSession(path, options)


def classify(training, test, peer):
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = Path(scratch, "tuned"), time.perf_counter()
        command = ["train", "Xenova/all-MiniLM-L6-v2", training, "--task", "classify", "--validation", test]
        subprocess.run([sys.executable, "-m", "stageline", *command, "-o", folder], check=True)
        seconds = time.perf_counter() - start
        print(f"Stageline: {seconds:.0f} s in all, and {accuracy(folder, *read(test)):.2%} in ONNX Runtime")
    if peer:
        theirs = in_pytorch(*read(training))
        print(f"PyTorch: {theirs:.0f} s for the updates. Ours takes {seconds / theirs:.2f} of that")


def accuracy(folder, texts, labels):
    session, tokenizer = runtime(folder / "model.onnx"), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    names, right = json.loads((folder / "config.json").read_text())["id2label"], 0
    tokenizer.no_padding()
    for encoding, label in zip(tokenizer.encode_batch(texts), labels, strict=True):
        feeds = {"input_ids": encoding.ids, "attention_mask": encoding.attention_mask}
        (logits,) = session.run(
            ["logits"], {x.name: [feeds.get(x.name, encoding.type_ids)] for x in session.get_inputs()}
        )
        right += names[str(logits.argmax())] == label
    return right / len(labels)


def in_pytorch(texts, labels):
    """With no dropout, as the published ONNX file has none. Each batch is padded to its longest."""
    import torch
    import transformers

    torch.set_num_threads(cores())
    name, (classes, numbers) = "sentence-transformers/all-MiniLM-L6-v2", np.unique(labels, return_inverse=True)
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    head = torch.nn.Linear(model.config.hidden_size, len(classes))
    optimizer = torch.optim.AdamW(weights := [*model.parameters(), *head.parameters()], RATE, fused=True)
    start = time.perf_counter()
    for rows in (rows for _ in range(EPOCHS) for rows in torch.randperm(len(texts)).split(ROWS)):
        batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        logits = head((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
        torch.nn.functional.cross_entropy(logits, torch.tensor(numbers)[rows]).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start


class PlainLoop:
    def __init__(self, folder):
        merged = folder / "decoder_model_merged.onnx"
        self.session = runtime(merged if merged.exists() else folder / "model.onnx")
        self.encoder = runtime(folder / "encoder_model.onnx") if (folder / "encoder_model.onnx").exists() else None
        self.prompt = np.array([tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT).ids])
        genai = folder / "genai_config.json"
        self.head_size = genai.exists() and json.loads(genai.read_text())["model"]["decoder"]["head_size"]

    def tokens(self, count):
        inputs, outputs = self.session.get_inputs(), [x.name for x in self.session.get_outputs()]
        caches = (x for x in inputs if x.name.startswith("past"))
        feeds = {x.name: np.zeros((1, x.shape[1], 0, self.head_size or x.shape[3]), "f") for x in caches}
        ids, past = self.prompt, 0
        if self.encoder:
            feeds["encoder_attention_mask"] = mask = np.ones_like(ids)
            (feeds["encoder_hidden_states"],) = self.encoder.run(None, {"input_ids": ids, "attention_mask": mask})
            ids = np.array([[0]])
        for _ in range(count):
            total = past + ids.shape[1]
            feeds |= {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
            feeds |= {"position_ids": np.arange(past, total)[None], "use_cache_branch": np.array([past > 0])}
            results = dict(zip(outputs, self.session.run(None, {x.name: feeds[x.name] for x in inputs}), strict=True))
            kept = (name for name in outputs[1:] if not (past and ".encoder." in name))
            feeds |= {name.replace("present", "past_key_values"): results[name] for name in kept}
            ids, past = results["logits"][:, -1:].argmax(2), total
            yield int(ids[0, 0])


def generate(folder, others, count, devices, rounds=5):
    """The rate is that of the tokens after the first, once both sides have run before."""

    def ours(generator):
        return lambda count: (token for _, token in generator.tokens([PROMPT], max_new_tokens=count))

    def timed(side, count):
        time.sleep(0.2)  # until the other side's threads stop spinning
        times, tokens = zip(*((time.perf_counter(), token) for token in side(count)), strict=True)
        return (len(times) - 1) / (times[-1] - times[0]), tokens

    sides = {name: ours(sl.Generator(name, devices=devices)) for name in (folder, *others)}
    count = len(timed(sides[folder], count)[1])  # the text may end sooner
    sides = {"ONNX Runtime": PlainLoop(Path(folder)).tokens, **sides}
    tokens = {name: timed(side, count)[1] for name, side in sides.items()}
    rates = np.array([[timed(side, count)[0] for side in sides.values()] for _ in range(rounds)])
    for name, own in zip(sides, rates.T, strict=True):
        same = "the same" if tokens[name] == tokens["ONNX Runtime"] else "OTHER"
        print(f"{name}: {np.median(own):.1f} tokens/s, {np.median(own / rates[:, 0]):.2f}x, {same} {count} tokens")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["classify", "generate"])
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--also", nargs="+", default=[], help="the same model in other forms, such as its hub name")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--devices", type=int)
    parser.add_argument("--no-peer", action="store_true")
    given = parser.parse_args()
    if given.job == "classify":
        classify(*given.paths, not given.no_peer)
    else:
        generate(given.paths[0], given.also, given.tokens, given.devices)


if __name__ == "__main__":
    main()
