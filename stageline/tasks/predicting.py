"""A tuned model's predictions for each row of a table, or each image in a folder."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.tasks import heads
from stageline.tasks.generating.generator import Generator
from stageline.tasks.kinds import TASKS
from stageline.tasks.kinds.classes import own_labels
from stageline.tasks.kinds.lm import Lm
from stageline.tasks.kinds.task import Examples
from stageline.tasks.reading.published import Published
from stageline.tasks.reading.table import Table
from stageline.tasks.settings import TaskSettings
from stageline.train.session import Session

_AT_ONCE = 256  # examples whose results are held


def predict(model: PathLike, data: Any, **settings: Any) -> dict[str, list[Any]]:
    """The data's own columns, and then the predictions. A row that cannot be read has None in those."""
    return predict_rows(Published(model), Table(data), TaskSettings.read(settings))


def predict_rows(model: Published, table: Table, values: Mapping[str, Any]) -> dict[str, list[Any]]:
    record = model.record or _record_of(model)
    s = TaskSettings(**{"max_length": record.get("max_length"), **values, "task": record["task"]})
    _, source = model.graphs(masked_words=s.task == "mlm")
    task = TASKS[record["task"]](model, source, s, record)
    if isinstance(task, Lm):
        rows, found = _completions(task, table, source)
    else:
        examples = sorted(task.examples(table, labelled=False), key=lambda x: len(getattr(x.input, "ids", ())))
        table.report()
        rows, found = [example.row for example in examples], {}
        output = task.result if task.result in source.outputs else heads.main_output(source)
        with Session(task.fed(source), outputs=[output], **s.session_arguments()) as session:
            step = s.batch_size if s.task == "mlm" else max(_AT_ONCE, s.batch_size)
            for part in (examples[start : start + step] for start in range(0, len(examples), step)):
                results = session.predict(Examples(task, part), batch_size=s.batch_size, outputs=[output])[output]
                for name, column in task.predictions(results, part).items():
                    found.setdefault(name, []).extend(column)
    if not rows:
        raise Error(f"No row of {table.name} can be used.")
    columns = {name: [row.get(name) for row in table.rows] for name in table.columns}
    for name, column in found.items():
        cells = np.full(len(table), None)
        cells[rows] = np.fromiter(column, object)
        while name in columns:
            name = f"new {name}"
        columns[name] = cells.tolist()
    return columns


def _completions(task: Lm, table: Table, source: Source) -> tuple[list[int], dict[str, list[Any]]]:
    prompts = {at: prompt for at, prompt in enumerate(task.prompts(table)) if prompt}
    table.report()
    unanswered = [x[:-1] if isinstance(x, list) and x[-1]["role"] == "assistant" else x for x in prompts.values()]
    with Generator.of(task.model, None, source, task.s.tokenizer, task.s.session_arguments()) as generator:
        return list(prompts), {"prediction": generator.texts(unanswered)}


def _record_of(model: Published) -> dict[str, Any]:
    """For a model that was tuned elsewhere, from its config.json."""
    config, labels = model.config, own_labels(model.config)
    architecture, problem = str(config.get("architectures")), str(config.get("problem_type"))
    if "CausalLM" in architecture or "LMHead" in architecture:
        return {"task": "lm"}
    if "MaskedLM" in architecture:
        return {"task": "mlm"}
    if "Classification" not in architecture or not model.file:
        raise Error(f"{model.name} has no head in an ONNX file to predict with. Tune it with `stageline train --task`.")
    labels = labels or ["LABEL_0", "LABEL_1"]  # transformers does not write its default
    if "ForToken" in architecture:
        return {"task": "tag", "labels": labels}
    if problem == "regression" or len(labels) == 1:
        return {"task": "regress", "targets": labels}
    return {"task": "classify", "labels": labels, "multi_label": problem.startswith("multi")}
