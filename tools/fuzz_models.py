"""Spoils the shapes, indices and attributes of ONNX's node tests and of our gradient cases, and runs each result.

python tools/fuzz_models.py [--seconds 60] [--first 0] [--keep FOLDER]

Anything but a result or an sl.Error is a finding: another exception, a crash or a hang. A trial follows from its
number alone, so `--first N --trials 1` repeats one.
"""

import argparse
import collections
import faulthandler
import multiprocessing
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from stageline.ir import limits

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from mutations import from_gradient_case, mutated, outcome, pick

MEMORY = 2**28  # what the machine is said to have, so that a trial that is merely large is refused


def corpus():
    """The node tests' small inputs become constants, as they are in real models."""
    from gradient_cases import CASES

    models = [(case.name, from_gradient_case(case)) for case in CASES] * 4
    for case in (case for case in load_model_tests(kind="node") if "expanded" not in case.name):
        for value, content in list(zip(case.model.graph.input, case.data_sets[0][0], strict=False))[1:]:
            if isinstance(content, np.ndarray | np.generic) and (content.size <= 8 or content.dtype.kind == "i"):
                case.model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(content), value.name))
        models.append((case.name, case.model))
    return models


def trial(models, number):
    random = np.random.default_rng(number)
    name, model = pick(random, models)
    return name, mutated(model, random), random


def work(models, numbers, backend, patience, pipe):
    limits.machine_memory = lambda: MEMORY
    faulthandler.enable()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for number in numbers:
        _, model, random = trial(models, number)
        loops = any(node.op_type == "Loop" for node in model.graph.node)  # it may run for ever, if Ctrl-C stops it
        signal.setitimer(signal.ITIMER_REAL, patience / 2 * loops)
        try:
            pipe.send("ran" if outcome(model, random, number % 2, backend) else "refused")
        except KeyboardInterrupt:
            pipe.send("ran")
        except Exception as error:
            last = [frame for frame in traceback.extract_tb(error.__traceback__) if "stageline" in frame.filename][-2:]
            pipe.send(f"{error!r:.150} in {', '.join(f'{Path(x.filename).name}:{x.lineno}' for x in last)}")


def outcomes(models, numbers, backend, patience):
    """A process takes trial after trial, until one ends it."""
    context, left = multiprocessing.get_context("fork"), numbers
    while left:
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=work, args=(models, left, backend, patience, theirs))
        process.start()
        theirs.close()
        try:
            for number in left:
                left = left[1:]
                try:
                    result = ours.recv() if ours.poll(patience) else "hung"
                except EOFError:
                    result = "crashed"
                yield number, result
                if result in ("hung", "crashed"):
                    break
        finally:
            process.kill()
            process.join()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--trials", type=int, default=10**9)
    parser.add_argument("--patience", type=float, default=30, help="seconds after which a trial has hung")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the models of the findings")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    models, counts = corpus(), collections.Counter()
    deadline = time.monotonic() + options.seconds
    numbers = range(options.first, options.first + options.trials)
    for number, result in outcomes(models, numbers, options.backend, options.patience):
        counts[result if result in ("ran", "refused") else "findings"] += 1
        if result not in ("ran", "refused"):
            name, model, _ = trial(models, number)
            print(f"trial {number}, {name}: {result}", flush=True)
            if options.keep:
                options.keep.mkdir(parents=True, exist_ok=True)
                onnx.save(model, options.keep / f"{number}.onnx")
        if time.monotonic() > deadline:
            break
    print(f"{counts.total():,} trials: {', '.join(f'{counts[x]:,} {x}' for x in ('ran', 'refused', 'findings'))}")
    return int(counts["findings"] > 0)


if __name__ == "__main__":
    sys.exit(main())
