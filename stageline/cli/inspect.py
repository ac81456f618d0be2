"""`stageline inspect`"""

from collections.abc import Iterable, Mapping, Sequence

from stageline.checks.gradients import TOLERANCE, Check, check_gradients
from stageline.checks.inspection import inspect
from stageline.cli import options
from stageline.cli.arguments import add_shapes, model_parser
from stageline.data.formats.arrays import read_arrays
from stageline.frontend.source import Source
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Value
from stageline.runtime.reports.text import one_line
from stageline.train.display import say

_UNDECIDED = "Whether it trains is not known, since it runs at none of the sizes guessed. Give real ones with --shape"


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("inspect", "Shows what an ONNX file takes, gives and holds, and whether it can be trained.")
    add_shapes(parser)
    about = "compare each weight's gradient with finite differences, on one batch from these files or on sample feeds"
    parser.add_argument("--check-gradients", nargs="*", metavar="DATA", help=about)
    given = options.parse(parser, arguments)
    arrays = read_arrays(given.check_gradients or [])
    source = Source(given.model)
    found = inspect(source, dict(given.shape), arrays)
    say(one_line("Opsets: " + ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())))
    say(one_line("Operators: " + ", ".join(f"{count} {op}" for op, count in found.operators.items())))
    _section("Inputs", found.inputs)
    _section("Outputs", found.outputs)
    _section(f"Parameters: {sum(weight.size for weight in found.weights):,}", _rows(found.weights, found.aliases))
    if found.fixed:
        _section("Fixed, unless --trainable names them", _rows(found.fixed, found.aliases))
    for remark in found.remarks:
        say(f"\n{one_line(remark)}")
    if found.padding:
        say(f"\nIn inference, padding is {one_line(found.padding)}.")
    if found.obstacle:
        tried = " ".join(f"--shape {name}={','.join(map(str, shape))}" for name, shape in found.shapes.items())
        verdict = _UNDECIDED if found.undecided else "Training is blocked"
        say(f"\n{verdict} (tried with {one_line(tried)}):\n{found.obstacle}")
    else:
        say("\nNothing blocks training.")
    if given.check_gradients is not None:
        if found.obstacle:
            cause = "the inputs' sizes are not known" if found.undecided else "training is blocked"
            raise Error(f"The gradients cannot be checked, since {cause}.")
        _show_checks(check_gradients(source, found.shapes, arrays))


def _show_checks(checks: Iterable[Check]) -> None:
    say("\nThe loss's slope along one direction in each weight, by its gradient and by finite differences")
    failed = []
    for check in checks:
        verdict = "ok" if check.error <= TOLERANCE else "negligible" if check.passed else "DIFFERS"
        say(f"  {verdict:10} {check.slope:11.5g} {check.measured:11.5g}  {one_line(check.weight)}")
        failed += [] if check.passed else [check.weight]
    if failed:
        cause = "A detached tensor, a registered gradient or a kink at these feeds would do that."
        raise Error(f"The gradients of {listed(failed)} differ by more than {TOLERANCE:.0%}. {cause}")
    say("Every gradient agrees.")


def _rows(weights: Sequence[Value], aliases: Mapping[str, list[str]]) -> list[str]:
    width = max((len(repr(weight)) for weight in weights), default=0)
    return [f"{weight!r:{width}}  {''.join(aliases.get(weight.name, [])[:1])}".rstrip() for weight in weights]


def _section(title: str, rows: Iterable[object]) -> None:
    say("\n".join(["", title, *(f"  {one_line(str(row))}" for row in rows)]))
