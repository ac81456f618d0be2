"""Fuzzes one of the readers of binary files. Needs atheris, and what the tests need.

    python tools/fuzz.py checkpoint --seconds 60
    python tools/fuzz.py checkpoint --replay crash-0123abcd

Any exception but stageline.Error is a finding, and so is an input that takes 10 seconds or 2 GB. The input is then
written to the current folder, and the exit status is not 0. The targets are in tests/data/parsers.py.
"""

import argparse
import gc
import inspect
import os
import sys
import tempfile
import traceback
import zlib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

READERS = ("stageline.data", "stageline.models.bert.data", "stageline.data.formats.onnx_file")
LIMITS = ("-timeout=10", "-rss_limit_mb=2048", "-max_len=8192", "-print_final_stats=1")


def fuzz(target: Any, scratch: Path, seconds: int, seed: int) -> None:
    import atheris

    import stageline

    files, corpus = scratch / "files", scratch / "corpus"
    files.mkdir()
    corpus.mkdir()
    for number, content in enumerate(target.seeds(files)):
        (corpus / f"seed-{number}").write_bytes(content)
    for function in reader_functions():
        atheris.instrument_func(function)

    def one(content: bytes) -> None:
        try:
            target.run(files, content)
        except stageline.Error:
            pass
        except BaseException:
            found = Path(f"crash-{zlib.crc32(content):08x}")
            found.write_bytes(content)
            print(f"The input is in {found}.", file=sys.stderr)
            raise

    atheris.Setup([sys.argv[0], str(corpus), f"-max_total_time={seconds}", f"-seed={seed}", *LIMITS], one)
    atheris.Fuzz()


def reader_functions() -> list[Any]:
    """Only these guide the search, so that it spends no time on the coverage of NumPy or of the compiler."""
    return [x for x in gc.get_objects() if inspect.isfunction(x) and str(x.__module__).startswith(READERS)]


def main() -> int:
    from data.parsers import TARGETS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=60, help="how long to search (default: 60)")
    parser.add_argument("--seed", type=int, default=0, help="of the search (default: a random one)")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one input, and show what it raises")
    given = parser.parse_args()
    target = TARGETS[given.target]
    with tempfile.TemporaryDirectory() as scratch:
        if given.replay:
            target.seeds(Path(scratch))  # which also writes the files that no input changes
            target.run(Path(scratch), given.replay.read_bytes())
            return 0
        # libFuzzer ends its process without unwinding, so another one has to remove the files.
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            fuzz(target, Path(scratch), max(given.seconds, 1), given.seed)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)


if __name__ == "__main__":
    sys.exit(main())
