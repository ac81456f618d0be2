"""Runs ONNX's own node tests through our onnx.backend adapter and through ONNX Runtime, and counts.

python tools/node_tests.py [--backend onnxruntime] [--only NAME]
"""

import argparse
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import stageline as sl
from stageline.compat import onnx_backend


def plain(items):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]


def stock(model, inputs):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    feeds = {
        value.name: np.asarray(x) if np.isscalar(x) else x for value, x in zip(model.graph.input, inputs, strict=False)
    }
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def check(case, run):
    for inputs, expected in case.data_sets:
        Runner.assert_similar_outputs(plain(expected), run(case.model, plain(inputs)), case.rtol, case.atol)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--only", default="", metavar="NAME", help="the tests whose names hold this")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    outcomes = {"passed": 0, "refused": 0, "wrong": 0, "crashed": 0}
    for case in (case for case in load_model_tests(kind="node") if arguments.only in case.name):
        try:
            check(case, stock)
        except Exception:
            continue
        try:
            check(case, lambda model, inputs: onnx_backend.run_model(model, inputs, backend=arguments.backend))
            outcomes["passed"] += 1
        except Exception as error:
            outcome = (
                "refused"
                if isinstance(error, sl.Error)
                else "wrong"
                if isinstance(error, AssertionError)
                else "crashed"
            )
            outcomes[outcome] += 1
            print(f"{outcome} {case.name}: {' '.join(str(error).split())[:150]}")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    print(f"Of the {sum(outcomes.values())} that ONNX Runtime passes: {counts}")


if __name__ == "__main__":
    main()
