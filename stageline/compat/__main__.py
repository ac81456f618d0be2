"""Runs a PopART or PopTorch program as it is.

python -m stageline.compat [--debug] [--our-bert] script.py [ARGUMENT ...]
python -m stageline.compat [--debug] [--our-bert] -m module [ARGUMENT ...]

What Stageline refuses is one message, or with --debug a traceback.
With --our-bert, a program of Graphcore's BERT application gets popart.bert in place of its bert_model.
"""

import itertools
import os
import runpy
import sys
import sysconfig
import traceback

import stageline
from stageline.compat.launching.aliases import ALIASES
from stageline.compat.launching.child import prepare_launch
from stageline.ir.errors import Error, printable

_MACHINERY = (os.path.dirname(stageline.__file__) + os.sep, "<frozen ", runpy.__file__)
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def main(words: list[str]) -> int:
    flags = list(itertools.takewhile(("--debug", "--our-bert").__contains__, words))
    debug, words = "--debug" in flags, words[len(flags) :]
    if "--our-bert" in flags:
        ALIASES["bert_model"] = "stageline.compat.popart.bert"
    if words[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if words in ([], ["-m"]):
        print(__doc__, file=sys.stderr)
        return 2
    try:
        _run(words)
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_MACHINERY)]
        if debug or (frames and not isinstance(error, Error)):  # a program's own faults are Python's to show
            raise
        if frames:
            own = next((x for x in reversed(frames) if not x.filename.startswith(_LIBRARIES)), frames[-1])
            message = f"{own.filename}, line {own.lineno}: {error}"
        else:
            message = str(error) if isinstance(error, Error) else f"Cannot run {words[words[0] == '-m']!r}: {error}"
        message = "\n".join([message, *getattr(error, "__notes__", ())])
        print(f"error: {printable(message)}", file=sys.stderr)
        return 1 if frames else 2
    return 0


def _run(words: list[str]) -> None:
    prepare_launch()
    as_module = words[0] == "-m"
    sys.argv = words[as_module:]
    if as_module:
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        return
    if not os.path.exists(words[0]):
        raise Error(f"There is no file {words[0]!r}.")
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))
    runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
