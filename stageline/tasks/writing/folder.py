"""The tuned folder, laid out so that Optimum, transformers.js and sentence-transformers load it."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stageline.ir.errors import Error
from stageline.ir.files import atomic, check_destination
from stageline.runtime.distributed.world import world
from stageline.tasks.kinds.embed import Embed
from stageline.tasks.kinds.task import Task
from stageline.tasks.reading import published
from stageline.tasks.reading.inputs import Images
from stageline.train.session import Session

MODEL, REPORT = "model.onnx", "report.html"

_POOLING_MODES = {"first": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "last": "lasttoken"}


def check_folder(folder: Path, inputs: Iterable[Path], run: str | None) -> None:
    """An earlier tuned folder is replaced, if it holds nothing else. No other is."""
    if folder.exists() and not folder.is_dir():
        raise Error(f"{folder} is a file, and a task writes a folder. Choose another name.")
    check_destination(folder / MODEL, [])
    own, needed = folder.resolve(), [Path.cwd(), *inputs, *map(Path, filter(None, [run]))]
    if any(path.resolve().is_relative_to(own) for path in needed):
        raise Error(f"{folder} holds the model, the data, the checkpoints or the present folder. Choose another.")
    if folder.exists() and (others := _names_in(folder) - _written_in(folder)):
        raise Error(f"{folder} already holds {min(others)!r}, which would be lost. Choose another folder.")


def _names_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}


def _written_in(folder: Path) -> set[str]:
    try:
        return {published.RECORD, *json.loads((folder / published.RECORD).read_bytes())["files"]}
    except (OSError, ValueError, LookupError, TypeError):
        return set()


def write_folder(folder: Path, task: Task, session: Session, report: str) -> None:
    def describe(draft: Path) -> None:
        for name, content in (files_beside(task) | {REPORT: report.encode()}).items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)

    assemble(folder, lambda path: session.export(path, model_outputs(task)), describe)


def assemble(folder: Path, export: Callable[[Path], None], describe: Callable[[Path], None]) -> None:
    """All ranks `export` the model to a path. One then calls `describe`, which puts the other files into a folder."""
    folder = folder.resolve()
    draft = folder.with_name(f".{folder.name}.new")
    world().alone(lambda: shutil.rmtree(draft, ignore_errors=True))
    try:
        export(draft / MODEL)
        world().alone(lambda: _finish(folder, draft, describe))
    finally:
        if not world().rank:
            shutil.rmtree(draft, ignore_errors=True)


def model_outputs(task: Task) -> list[str]:
    kept = [name for name in task.source.outputs if _stays(name, task)]
    return [task.result, *kept] if task.result == "logits" else [*kept, task.result]


def _stays(output: str, task: Task) -> bool:
    """A decoder keeps its cache, and an encoder its tokens' embeddings, which other libraries pool themselves."""
    if isinstance(task, Embed):
        return output in ("last_hidden_state", "token_embeddings")
    return task.s.task == "lm" and output.startswith("present")


def _finish(folder: Path, draft: Path, describe: Callable[[Path], None]) -> None:
    with atomic(draft.with_name(f".{folder.name}.whole")) as scratch:
        draft.rename(scratch)
        graphs = list(scratch.iterdir())
        (scratch / "onnx").mkdir()
        for file in graphs:  # transformers.js looks only there
            try:
                os.link(file, scratch / "onnx" / file.name)
            except OSError:
                shutil.copy(file, scratch / "onnx")
        describe(scratch)
        record, names = scratch / published.RECORD, sorted(_names_in(scratch) - {published.RECORD})
        record.write_bytes(_json(json.loads(record.read_bytes()) | {"files": names}))
    _replace(folder, draft.with_name(f".{folder.name}.whole"))


def _replace(folder: Path, new: Path) -> None:
    """What was put into the earlier folder during the run moves over."""
    old = new.with_suffix(".old")
    try:
        shutil.rmtree(old, ignore_errors=True)
        if folder.exists():
            for name in _names_in(folder) - _written_in(folder):
                os.renames(folder / name, new / name)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    except OSError as error:
        raise Error(f"Cannot write {folder}: {error.strerror}. The tuned model is in {new}.") from None
    shutil.rmtree(old, ignore_errors=True)


def files_beside(task: Task) -> dict[str, bytes]:
    """All but the model and the report, by name."""
    model, is_images = task.model, isinstance(task.inputs, Images)
    files: dict[str, Any] = {published.PREPROCESSOR: task.inputs.settings} if is_images else dict(task.inputs.files)
    config = {key: x for key, x in model.config.items() if key not in ("id2label", "label2id", "problem_type")}
    config = {key: x for key, x in config.items() if key not in ("num_labels", "_num_labels")} | task.config()
    if task.s.task != "lm" and (old := next(iter(config.get("architectures") or ()), None)):
        family = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", old)
        config["architectures"] = [family + ("ForImageClassification" if is_images else task.suffix)]
    files[published.CONFIG] = config
    for name in (published.GENERATION, published.GENAI) if task.s.task == "lm" else ():
        if settings := model.settings(name):
            settings.get("model", {}).get("decoder", {})["filename"] = MODEL
            files[name] = settings
    files |= _for_sentence_transformers(task) if isinstance(task, Embed) else {}
    longest = getattr(task.inputs, "longest", None)
    files[published.RECORD] = {
        "version": published.RECORD_VERSION,
        "task": task.s.task,
        **task.record,
        "max_length": longest,
    }
    return {name: content if isinstance(content, bytes) else _json(content) for name, content in files.items()}


def _for_sentence_transformers(task: Task) -> dict[str, Any]:
    steps = (("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize"))
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(steps)
    ]
    modes = {f"pooling_mode_{mode}": name == task.record["pooling"] for name, mode in _POOLING_MODES.items()}
    return {
        published.MODULES: modules,
        published.POOLING: {"word_embedding_dimension": task.record["width"], **modes},
        published.SENTENCE: {"max_seq_length": task.inputs.longest, "do_lower_case": False},
    }


def _json(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
