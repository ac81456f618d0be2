"""Evaluating and predicting over a whole data set."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageline.compiler.plan import Formula, Plan
from stageline.compiler.training.totals import worked_out
from stageline.data.datasets import Arrays, rows_of
from stageline.ir.errors import Error, listed
from stageline.runtime.outputs import presented
from stageline.runtime.runner import Runner
from stageline.runtime.session import BareSession
from stageline.train.batches import Data, fixed_size, size_of
from stageline.train.loader import updates


class Totals:
    """The model's scalars, as if all the examples so far had been one batch."""

    def __init__(self, earlier: Mapping[str, float] | None = None, examples: int = 0) -> None:
        """`earlier` are the results on so many `examples` from before a checkpoint."""
        self._earlier, self._earlier_examples = earlier or {}, examples
        # By the plan's formulas, which a shape can change: the terms added up, and the same weighted by examples.
        # The last term is 1, so it counts those.
        self._kept: dict[tuple[tuple[str, Formula], ...], tuple[list[np.ndarray], list[np.ndarray]]] = {}

    def add(self, plan: Plan, outputs: Arrays, examples: int | np.ndarray, shares: np.ndarray) -> "Totals":
        """Each micro-batch has so many `examples`, and counts as often as its share says."""
        terms = [*plan.terms, (1.0, 1)]
        sums, weighted = self._kept.setdefault(
            tuple(plan.formulas.items()), ([np.zeros(())] * len(terms), [np.zeros(())] * len(terms))
        )
        with np.errstate(all="ignore"):
            for number, (term, power) in enumerate(terms):
                given = outputs[term] if isinstance(term, str) else np.full(len(shares), term)
                rows = np.moveaxis(given.astype(np.float64) ** power, 0, -1)
                sums[number] = sums[number] + rows @ shares
                weighted[number] = weighted[number] + rows @ (shares * examples)
        return self

    def results(self) -> dict[str, float]:
        everything = self._earlier_examples + sum(weighted[-1] for _, weighted in self._kept.values())
        results = {name: x * float(self._earlier_examples / everything) for name, x in self._earlier.items()}
        for formulas, (sums, weighted) in self._kept.items():
            means = [term / weighted[-1] for term in weighted]
            for name, formula in formulas:
                own = worked_out(formula, sums, means)
                results[name] = results.get(name, 0) + own * float(weighted[-1] / everything)
        return results


@dataclass(frozen=True)
class _Part:
    """A micro-batch. Only its first `real` rows are the data's, and it counts `share` times."""

    feeds: Arrays
    real: int
    share: float = 1.0


def _parts(batches: Iterator[Arrays], fixed: int | None, cancel: bool) -> Iterator[_Part]:
    """A model of fixed size gets its last batch filled up with one example. With `cancel`, that is taken off again."""
    for batch in batches:
        count = size_of(batch)
        for start in range(0, count, step := fixed or count):
            real = min(step, count - start)
            yield _Part(rows_of(batch, np.minimum(np.arange(start, start + step), count - 1)), real)
            if cancel and real < step:
                yield _Part(rows_of(batch, np.full(step, count - 1)), 0, (real - step) / step)


def _runs(
    session: BareSession, runner: Runner, data: Data, size: int, cancel: bool
) -> Iterator[tuple[list[_Part], Plan, Arrays]]:
    """Micro-batches of one shape go together, enough of them to keep a pipeline busy."""
    fixed = fixed_size(runner.feeds)
    parts = _parts(data.batches(runner.feeds, fixed or size), fixed, cancel)
    request, layout = runner.request, runner.shared.layout
    asked = request.devices if isinstance(request.devices, int) else len(set(request.source.places.values()))
    stages = len(layout.devices) if layout else asked
    most = (1 if stages <= 1 else 4 * stages) * (layout or request.target).replicas

    def groups() -> Iterator[Any]:
        for _, alike in itertools.groupby(parts, lambda part: [array.shape for array in part.feeds.values()]):
            while group := list(itertools.islice(alike, most)):
                yield group

    def run(group: Any) -> Any:
        feeds = {name: np.stack([part.feeds[name] for part in group]) for name in runner.feeds}
        feeds = {name: x.reshape(-1, *runner.feeds[name].shape) if x.ndim == 1 else x for name, x in feeds.items()}
        with session._in_use():  # only for so long, as a generator of batches may call the session
            return group, *runner.run(feeds, 1, len(group))

    empty = True
    with updates(run, groups()) as made:
        for update in made:
            empty = False
            yield update.outputs
    if empty:
        raise Error("The data has no batches. An iterator can be read only once.")


def evaluate(session: BareSession, runner: Runner, data: Data, size: int) -> dict[str, float]:
    totals, parts = Totals(), 0
    for group, plan, outputs in _runs(session, runner, data, size, cancel=True):
        totals.add(plan, outputs, size_of(group[0].feeds), np.array([part.share for part in group]))
        parts += len(group)
        for message in plan.mixing.values() if parts > 1 else ():
            runner.warn_once(message)
    return totals.results()


def predict(session: BareSession, runner: Runner, data: Data, size: int, chosen: bool) -> dict[str, Any]:
    """Outputs with no row for each example are left out, unless they were `chosen`."""
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in runner.request.outputs}
    for group, _, outputs in _runs(session, runner, data, size, cancel=False):
        for name in list(pieces):
            for part, result in zip(group, presented(runner.request.source, name, outputs[name]), strict=True):
                if (len(result) if isinstance(result, list) or np.ndim(result) else None) == size_of(part.feeds):
                    pieces[name].append(result[: part.real])
                elif chosen or len(pieces) == 1:
                    others = f"Choose other outputs than {listed(runner.request.outputs)}."
                    raise Error(f"{name!r} has no row for each example, so its batches cannot be joined. {others}")
                else:
                    del pieces[name]
                    break
    return {name: _joined(each) for name, each in pieces.items()}


def _joined(pieces: list[np.ndarray]) -> Any:
    """One array, or a list of rows if their shapes differ."""
    alike = all(isinstance(piece, np.ndarray) and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces)
    return np.concatenate(pieces) if alike else [row for piece in pieces for row in piece]
