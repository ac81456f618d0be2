"""`stageline generate`"""

import sys
from collections import defaultdict
from collections.abc import Sequence

from stageline.cli import options
from stageline.cli.arguments import PUBLISHED, model_parser
from stageline.ir.errors import printable
from stageline.tasks.generating.generator import Generator
from stageline.tasks.generating.sampling import Sampling
from stageline.tasks.settings import TaskSettings
from stageline.train.options.layout import LayoutSettings


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("generate", "Prints the text that a decoder goes on with, as it is made.", PUBLISHED)
    parser.add_argument("prompts", nargs="+", metavar="PROMPT", help="several are run together, and shown in turn")
    options.add_options(parser, Sampling)
    options.add_options(parser, TaskSettings, only=["tokenizer"])
    options.add_options(parser, LayoutSettings, only=["devices", "shards", "target", "backend", "precision"])
    given = options.parse(parser, arguments)
    sampling = Sampling.read(options.given(given, Sampling))
    waiting: dict[int, list[str | None]] = defaultdict(list)
    shown = 0  # the prompt whose text is being printed
    with Generator(given.model, tokenizer=given.tokenizer, **options.given(given, LayoutSettings)) as generator:
        for number, piece in generator.stream(given.prompts, **sampling):
            waiting[number].append(piece)
            while waiting[shown]:
                text = waiting[shown].pop(0)
                shown += text is None
                ending = "\n" if shown == len(given.prompts) else "\n\n"
                sys.stdout.write(ending if text is None else "\t".join(map(printable, text.split("\t"))))
            sys.stdout.flush()
