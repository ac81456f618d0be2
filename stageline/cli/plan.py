"""`stageline plan`"""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from stageline import optim
from stageline.cli import options
from stageline.cli.destinations import reserved
from stageline.cli.layout import Subject, layout_parser, subject
from stageline.compiler.plan import AUTO
from stageline.compiler.samples import sample_batches, sample_shapes
from stageline.ir.errors import Error
from stageline.runtime.calibration import calibrate
from stageline.runtime.dry_run import plan
from stageline.runtime.reports.report import Report
from stageline.train.display import say
from stageline.train.session import Session

_OPTIMIZERS = {name.lower(): kind for name in optim.__all__ if isinstance(kind := getattr(optim, name), type)}


def main(arguments: Sequence[str]) -> None:
    parser = layout_parser("plan", "Fits a model to devices, and predicts its memory and its step time.")
    parser.add_argument("--optimizer", choices=_OPTIMIZERS, default="adamw", type=str.lower)
    parser.add_argument("--calibrate", action="store_true", help="measure this machine again")
    add = parser.add_argument_group("the result").add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("-o", "--output", metavar="FILE", help="write the model, annotated with the plan's stages and devices")
    add("--report", metavar="FILE", help="write a page with the timeline, memory over time and each layer's cost")
    add("--profile", action="store_true", help="run the plan on made-up feeds, and show what was measured as well")
    add("--trace", metavar="FILE", help="write a trace for Perfetto (with --profile, by default beside the report)")
    given = options.parse(parser, arguments)
    if given.trace is None and given.profile and given.report:
        given.trace = f"{given.report.removesuffix('.html')}.trace.json"
    written = [path for path in (given.output, given.report, given.trace) if path is not None]
    if len(set(map(os.path.realpath, written))) < len(written):
        raise Error("The model, the report and the trace each need a file of their own.")
    with ExitStack() as stack:
        for path in written:
            stack.enter_context(reserved(path, given.model, [given.target or "cpu"]))
        report = _planned(given)
        if given.report:
            report.write_html(given.report)
        if given.trace:
            report.write_trace(given.trace)
    if given.json:
        sys.stdout.write(report.to_json() + "\n")
        return
    say(str(report))
    if report.micro_batches < len(report.devices):
        say("A pipeline needs several micro-batches for each device to stay busy. Raise --accumulation.")
    if written:
        say(f"Wrote {', '.join(written)}.")


def _planned(given: argparse.Namespace) -> Report:
    chosen = subject(given, hollow=not given.output and not given.profile)
    chosen.options["optimizer"] = _OPTIMIZERS[given.optimizer]() if chosen.options["loss"] else None
    if given.profile and chosen.options["replicas"] == AUTO:
        raise Error("A profile needs a number of replicas. Plan without --profile first, to see how many are best.")
    if given.calibrate:
        calibrate()
    report = plan(chosen.source, shapes=chosen.shapes, annotated=given.output, **chosen.options)
    return _profiled(chosen, given.accumulation * chosen.options["replicas"]) if given.profile else report


def _profiled(chosen: Subject, micro_batches: int) -> Report:
    source = chosen.source
    feeds = sample_batches(source, sample_shapes(source, chosen.shapes), micro_batches)
    with Session(source, **chosen.options) as session:
        session.run(feeds)  # which touches every page
        return session.profile(feeds)
