"""Tiny random models as transformers saves and exports them, and small tables to tune them on."""

import csv
import json
import warnings

import numpy as np
import onnxruntime
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = ["the", "a", "cat", "dog", "bird", "fish", "red", "blue", "green", "sat", "ran", "flew", "swam", "on", "in"]
WORDS += ["over", "mat", "park", "sky", "sea", "and", "then", "big", "small"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s", "##ish"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
CHAT = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
CHAT += "{% if add_generation_prompt %}<assistant>\n{% endif %}"
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    endings = ["", "", "", "s", "ish"]
    return [
        " ".join(x + random.choice(endings) for x in random.choice(WORDS, random.integers(3, 10))) for _ in range(count)
    ]


def write_csv(path, columns, **how):
    with open(path, "w", newline="", encoding=how.pop("encoding", "utf-8")) as file:
        csv.writer(file, **how).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def animals(count=24):
    """Texts whose label is their first word."""
    labels = [("cat", "dog", "bird")[number % 3] for number in range(count)]
    return {"text": [f"{x} {text}" for x, text in zip(labels, sentences(count), strict=True)], "label": labels}


def bert(folder, kind="BertModel", exported=True, **settings):
    """Returns the model and its tokenizer. The folder has an ONNX file, or else only the weights."""
    torch.manual_seed(0)
    plain = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.2}
    config = transformers.BertConfig(vocab_size=len(PIECES), max_position_embeddings=32, **SIZES, **plain, **settings)
    model = getattr(transformers, kind)(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    tokenizer = transformers.BertTokenizerFast.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if exported:
        (folder / "model.safetensors").unlink()
        batch = tokenizer(sentences(3), padding=True, return_tensors="pt")
        output = "last_hidden_state" if kind == "BertModel" else "logits"
        axes = {name: {0: "batch", 1: "length"} for name in TEXT_INPUTS} | {output: {0: "batch"}}
        axes[output] |= {} if "Sequence" in kind else {1: "length"}
        export(_First(model), {name: batch[name] for name in TEXT_INPUTS}, folder / "model.onnx", output, axes)
    return model, tokenizer


class _First(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(**dict(zip(TEXT_INPUTS, inputs, strict=True)))[0]


def export(module, inputs, path, output, axes):
    names = {"input_names": list(inputs), "output_names": [output], "dynamic_axes": axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), tuple(inputs.values()), path, dynamo=False, opset_version=14, **names)


def add_byte_pairs(folder, template=None):
    """A tokenizer of 300 tokens, of which the first ends a text."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sentences(200), trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def in_onnxruntime(folder, feeds):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, {x.name: np.asarray(feeds[x.name]) for x in session.get_inputs()})[0]


def read_json(path):
    return json.loads(path.read_text())
