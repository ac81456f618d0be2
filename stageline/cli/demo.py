"""`stageline demo`"""

import argparse
import shlex
from collections.abc import Sequence

from stageline.cli import options
from stageline.cli.family import SHOWN
from stageline.models.bert.demo import demo
from stageline.train.display import Display, say


def main(arguments: Sequence[str]) -> None:
    about = "Pretrains a small packed BERT on a two-device pipeline, on the English text that ships with Python."
    parser = argparse.ArgumentParser(prog="stageline demo", description=about)
    parser.add_argument("--seconds", type=float, default=60, help="about how long to train (default: 60)")
    parser.add_argument("--steps", type=int, help="updates to make, instead of a time")
    parser.add_argument("-o", "--output", metavar="FOLDER", help="the run's folder (default: a new one in runs/)")
    given = options.parse(parser, arguments)
    with Display(SHOWN) as display:
        result = demo(given.output, seconds=given.seconds, steps=given.steps, listener=display)
    before, after = (result.validations[pick(result.validations)]["loss"] for pick in (min, max))
    say(f"\nThe held-out loss went from {before:.3f} to {after:.3f}. Try the model:")
    say(
        f'  stageline bert fill-mask "The return [MASK] leaves a function." --weights {shlex.quote(str(result.folder))}'
    )
