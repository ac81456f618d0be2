"""Runs a PopART or PopTorch program as it is.

python -m stageline.compat script.py [ARGUMENT ...]
python -m stageline.compat -m module [ARGUMENT ...]
"""

import importlib.util
import os
import runpy
import sys

from stageline.compat import install


def main(words: list[str]) -> int:
    if words[:1] in (["-h"], ["--help"]) or words in ([], ["-m"]):
        print(__doc__)
        return 0 if words[:1] in (["-h"], ["--help"]) else 2
    install()
    as_module = words[0] == "-m"
    sys.argv = words[as_module:]
    if not (importlib.util.find_spec(words[1].partition(".")[0]) if as_module else os.path.exists(words[0])):
        print(f"error: there is no {'module' if as_module else 'file'} {sys.argv[0]!r}.", file=sys.stderr)
        return 2
    if as_module:
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))
        runpy.run_path(words[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
