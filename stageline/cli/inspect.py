"""`stageline inspect`"""

from collections.abc import Iterable, Sequence

from stageline.cli import options
from stageline.cli.arguments import add_shapes, model_parser
from stageline.cli.display import say
from stageline.tuning.inspection import inspect


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("inspect", "Shows what an ONNX file takes, gives and holds, and whether it can be trained.")
    add_shapes(parser)
    given = options.parse(parser, arguments)
    found = inspect(given.model, dict(given.shape))
    say("Opsets: " + ", ".join(f"{domain} {version}" for domain, version in found.opsets.items()))
    say("Operators: " + ", ".join(f"{count} {op}" for op, count in found.operators.items()))
    _section("Inputs", found.inputs)
    _section("Outputs", found.outputs)
    width = max((len(repr(weight)) for weight in found.weights), default=0)
    _section(
        f"Parameters: {sum(weight.size for weight in found.weights):,}, with a node that reads each weight",
        (f"{weight!r:{width}}  {''.join(found.aliases[weight.name][:1])}".rstrip() for weight in found.weights),
    )
    if found.obstacle:
        tried = " ".join(f"--shape {name}={','.join(map(str, shape))}" for name, shape in found.shapes.items())
        say(f"\nTraining is blocked (tried with {tried}):\n{found.obstacle}")
    else:
        say("\nNothing blocks training.")


def _section(title: str, rows: Iterable[object]) -> None:
    say("\n".join(["", title, *(f"  {row}" for row in rows)]))
