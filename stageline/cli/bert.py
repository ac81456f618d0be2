"""`stageline bert ...`"""

import argparse
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from stageline.cli import family, options
from stageline.data.tokenizer import LEARNT_TOKENS
from stageline.data.values import truth
from stageline.models import bert
from stageline.models.bert.answering import Answering
from stageline.models.bert.data import prepare as prepare_text
from stageline.models.bert.data import read_texts
from stageline.models.bert.data.preparation import check_unused
from stageline.models.bert.filling import DEFAULT_WEIGHTS
from stageline.models.bert.graphcore import HARDWARE_KEYS, HARDWARE_SWITCHES
from stageline.models.bert.job import BertJob
from stageline.models.bert.pretraining import Pretraining
from stageline.models.bert.vocabularies import learnt_vocabulary, stored_vocabulary
from stageline.train.display import say

Parser = argparse.ArgumentParser


def prepare(parser: Parser, arguments: Sequence[str]) -> None:
    options.add_texts(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="a new folder for the shards")
    parser.add_argument("--vocab-file", "--vocab", metavar="FILE", help="vocab.txt (default: learnt from the text)")
    parser.add_argument(
        "--vocab-length", "--vocab-size", type=int, default=LEARNT_TOKENS, metavar="N", help="tokens to learn"
    )
    parser.add_argument("--do-lower-case", nargs="?", const=True, metavar="BOOL", help="lower-case the text")
    given = options.parse(parser, arguments)
    if given.do_lower_case is not None:
        given.do_lower_case = truth("do_lower_case", given.do_lower_case)
    check_unused(given.output)  # before the time that learning a vocabulary takes
    vocabulary = stored_vocabulary(given.vocab_file, given.do_lower_case, None, needed=False)
    texts = read_texts(given.inputs, given.text_field)
    vocabulary = vocabulary or learnt_vocabulary(texts, given.vocab_length, given.do_lower_case)
    summary = prepare_text(given.inputs, given.output, vocabulary, field=given.text_field)
    counts = f"{summary.documents:,} documents, {summary.sentences:,} sentences and {summary.tokens:,} tokens"
    say(f"Wrote {counts} to {given.output}. {summary.unknown:,} are not among the vocabulary's {len(vocabulary):,}.")


def train(job: type[BertJob], parser: Parser, arguments: Sequence[str]) -> None:
    for key in HARDWARE_KEYS:
        arity = options.arity(key in HARDWARE_SWITCHES, key in ("available_memory_proportion", "custom_ops"))
        parser.add_argument(options.spelt(key), help=argparse.SUPPRESS, **arity)
    given = family.parse_run(job, parser, arguments)
    if ignored := [options.spelt(key) for key in HARDWARE_KEYS if getattr(given, key) is not None]:
        say(f"These flags are for the IPU, and have no effect here: {', '.join(ignored)}.")
    family.run(job, given)


def export(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_argument("--config", metavar="FILE", help="bert_config.json or config.json, if not beside the weights")
    result = bert.export(**family.export_options(parser, arguments, "TensorFlow, safetensors or Stageline weights"))
    family.say_names("Not used", result.unused)
    family.say_names("Freshly initialised", result.fresh)
    config, heads = result.config, ", ".join(sorted(result.heads)) or "none"
    layers = f"{config.layers} layer{'s' * (config.layers > 1)}"
    say(f"Wrote {result.path}: {layers}, width {config.hidden_size}, {config.activation}; heads: {heads}.")


def fill_mask(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_argument("text", metavar="TEXT", help='such as "The capital of France is [MASK]."')
    parser.add_argument("--weights", default=DEFAULT_WEIGHTS, help=f"a path or a hub name (default: {DEFAULT_WEIGHTS})")
    parser.add_argument("--vocab-file", "--vocab", metavar="FILE", help="vocab.txt, if not beside the weights")
    parser.add_argument("--top", type=int, default=5, metavar="N", help="how many tokens to show for each mask")
    given = options.parse(parser, arguments)
    masks = bert.fill_mask(given.text, given.weights, top=given.top, vocab_file=given.vocab_file)
    say("\n\n".join("\n".join(f"{chance:6.1%}  {token}" for token, chance in guesses) for guesses in masks))


def warmup(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_argument("--steps", type=int, default=500, metavar="N", help="steps of each kind (default: 500)")
    parser.add_argument("--backend", default="native", help="native, onnxruntime or torch")
    given = options.parse(parser, arguments)
    say("One layer, hidden 768, length 128, vocabulary 9,728, batch 1, SGD")
    say("Compiling")

    def progress(done: int) -> None:
        if done == 1 or done % math.ceil(given.steps / 20) == 0:
            say(f"{done}/{given.steps} pairs of steps")

    result = bert.warmup(given.steps, backend=given.backend, progress=progress)
    say(f"compile {result.compile:.2f} s, first step {result.first_step * 1e3:.1f} ms")
    say(f"recompiles {result.compiles - 1}\n")
    say(f"{'ms':22}{'mean':>9}{'p50':>9}{'p99':>9}")
    rows = {"fixed rate": result.fixed, "new rate every step": result.changing, "  installing it": result.installing}
    for label, times in rows.items():
        say(f"{label:22}" + "".join(f"{x * 1e3:9.3f}" for x in (times.mean(), *np.percentile(times, [50, 99]))))
    low, high = result.overhead_interval
    method = f"median of {given.steps} interleaved pairs; 95% interval {low:+.2%} to {high:+.2%}"
    say(f"\noverhead {result.overhead:+.2%} ({method})")


_COMMANDS: family.Commands = {
    "prepare": (prepare, "tokenise text into shards that any later run can map"),
    "pretrain": (
        partial(train, Pretraining),
        "pretrain on text, prepared shards, TFRecords or Graphcore's binary files",
    ),
    "squad": (partial(train, Answering), "fine-tune on SQuAD, predict, and score exact match and F1"),
    "export": (export, "write weights as an ONNX file, or as a folder for transformers"),
    "fill-mask": (fill_mask, "show the likeliest tokens for each [MASK] in a text"),
    "warmup": (warmup, "time steps with and without a new learning rate at each"),
}


def main(arguments: Sequence[str]) -> None:
    family.dispatch("bert", _COMMANDS, arguments)
