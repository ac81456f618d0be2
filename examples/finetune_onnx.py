"""Fine-tunes a sentence encoder's published ONNX file, in full and with LoRA, to match questions with answers.

python examples/finetune_onnx.py [FOLDER]

The tuned files take the original's place: they have its inputs, outputs and opset, and run in plain ONNX Runtime.
"""

import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import stageline as sl

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

# An invented office, so that the pretrained model cannot know the answers.
PAIRS = [
    ("Who approves my travel?", "Ask Marisol on the third floor."),
    ("My laptop will not start.", "Take it to the blue door."),
    ("Where do I get a new badge?", "Tobias has them at the back."),
    ("How do I book a meeting room?", "Use the Heron page."),
    ("When are we paid?", "Lantern runs on the last Thursday."),
    ("The printer is jammed.", "Ring extension forty."),
    ("Can I bring my dog?", "Only in the east wing."),
    ("I forgot my password.", "Otter will sort it out."),
]


def tokenised():
    """The questions and then the answers, as the model's inputs."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([text for side in zip(*PAIRS, strict=True) for text in side])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(each, field) for each in encoded], np.int64) for name, field in fields.items()}


def contrastive_loss(b, tensors):
    """Each question should be nearer to its own answer than to the others."""
    mask = tensors["attention_mask"].astype("float32")[..., None]
    pooled = (tensors["last_hidden_state"] * mask).sum(1)
    unit = pooled / b.op.Sqrt((pooled * pooled).sum(1, keepdims=True))
    questions, answers = unit[: len(PAIRS)], unit[len(PAIRS) :]
    return b.op.SoftmaxCrossEntropyLoss(20.0 * questions @ answers.T, np.arange(len(PAIRS)))


def tune(model, feeds, path, lr, steps):
    """Writes the tuned file, and returns the loss at each step."""
    with sl.Session(sl.with_loss(model, contrastive_loss), loss="loss", optimizer=sl.optim.AdamW(lr)) as session:
        losses = [float(session.run(feeds)["loss"]) for _ in range(steps)]
        session.export(path)
    return losses


def matched(path, feeds):
    """How many of the questions find their answer, in plain ONNX Runtime."""
    import onnxruntime  # after Stageline, which turns its telemetry off

    (states,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)
    pooled = (states * feeds["attention_mask"][..., None]).sum(1)
    questions, answers = np.split(pooled / np.linalg.norm(pooled, axis=1, keepdims=True), 2)
    return int(((questions @ answers.T).argmax(1) == np.arange(len(PAIRS))).sum())


def main(folder="runs/minilm", steps=12):
    original, feeds = hf_hub_download(REPOSITORY, "onnx/model.onnx"), tokenised()
    adapted = sl.with_lora(original, ["*/query/MatMul", "*/value/MatMul"], rank=8)
    results = {}
    for name, model, lr in (("full", original, 3e-5), ("lora", adapted, 3e-3)):
        path = Path(folder) / f"{name}.onnx"
        losses = tune(model, feeds, path, lr, steps)
        results[name] = losses, matched(path, feeds)
        print(f"{path}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, matches {results[name][1]} of {len(PAIRS)} pairs")
    print(f"The original matches {matched(original, feeds)}. These are the training pairs, not held-out ones.")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:2])
