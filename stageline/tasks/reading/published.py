"""A model as it is published: an ONNX file or a family's weights, with the files that say how to use it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from stageline.data import hub, tokenizer
from stageline.data.text import read_json_object
from stageline.frontend.source import Source
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike
from stageline.models import bert, gpt, t5
from stageline.models.bert.weights.huggingface import CONVERTER as BERT
from stageline.models.gpt.network import cached_model
from stageline.models.t5.network import cached_models

CONFIG, PREPROCESSOR, GENERATION = "config.json", "preprocessor_config.json", "generation_config.json"
MODULES, POOLING, SENTENCE = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"
RECORD, RECORD_VERSION = "stageline_task.json", 1

GENAI, _ENCODER = "genai_config.json", "encoder_model.onnx"
_GRAPHS = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")  # the first that is there is used
_BESIDE = (CONFIG, PREPROCESSOR, GENERATION, MODULES, POOLING, SENTENCE, RECORD, GENAI, "vocab.txt", *tokenizer.FILES)


class Published:
    """From a file, a folder or a name on the hub. Nothing large is read until a graph is asked for."""

    def __init__(self, given: PathLike) -> None:
        self.name = hub.as_name(given)
        path = Path(self.name)
        if not os.path.lexists(path):
            if not hub.could_name_a_model(self.name):
                raise Error(f"There is no file or folder {self.name}.")
            path = _download(self.name)
        self.file = _graph_in(path) if path.is_dir() else path if path.suffix.lower() == ".onnx" else None
        self.folder = path if path.is_dir() else path.absolute().parent
        if self.folder.name == "onnx" and not (self.folder / CONFIG).exists():
            self.folder = self.folder.parent
        self.tokenizer_folder = self.folder
        self.config, self.record = self.settings(CONFIG) or _genai_config(self.settings(GENAI)), self.settings(RECORD)
        if (version := self.record.get("version", RECORD_VERSION)) != RECORD_VERSION:
            raise Error(f"{self.folder / RECORD} is in format {version}, and this release reads 1. Upgrade.")
        self.files: list[Path] = []  # that hold the weights, once those are read

    def settings(self, name: str) -> dict[str, Any]:
        """Of one of the JSON files beside the model, or none."""
        return read_json_object(self.folder / name) if (self.folder / name).is_file() else {}

    def graphs(self, masked_words: bool = False) -> tuple[Source | None, Source]:
        """The encoder, if it is a file of its own, and the model. A family's may have the head for `masked_words`."""
        if self.file:
            source, encoder = Source(self.file), self.file.with_name(_ENCODER)
            self.files = source.files
            return Source(encoder) if self.file.name.startswith("decoder") and encoder.exists() else None, source
        family, loaded = self._load()
        self.files = sorted(self.folder.glob("*.safetensors"))
        self.config = self.config or family.family(loaded.config.model_type).write_config(loaded.config)
        graphs: list[Any]
        if family is BERT:
            self.tokenizer_folder = loaded.vocabulary.parent if loaded.vocabulary else self.folder
            graphs = [None, bert.inference_model(loaded.config, loaded.weights, heads=["mlm"] * masked_words)]
        else:
            self.tokenizer_folder = loaded.tokenizer or self.folder
            is_t5, arguments = family is t5.CONVERTER, (loaded.config, loaded.weights)
            graphs = [*cached_models(*arguments)] if is_t5 else [None, cached_model(*arguments)]
        loaded.weights.clear()
        return graphs[0] and Source(graphs[0]), Source(graphs[1])

    def _load(self) -> tuple[Any, Any]:
        kind = self.config.get("model_type") or self.config.get("architecture")
        for family in (gpt.CONVERTER, t5.CONVERTER):
            if kind in family.model_types:
                return family, family.load(self.name)
            if kind is None:  # a run's folder has its config in the checkpoint
                with suppress(Error):
                    return family, family.load(self.name)
        if kind not in (None, *BERT.model_types):
            known = listed([*BERT.model_types, *gpt.CONVERTER.model_types, *t5.CONVERTER.model_types], most=20)
            raise Error(
                f"{self.name} is a {kind} with no ONNX file. Export one, as `optimum-cli export onnx` does. "
                f"Weights alone are enough for {known}."
            )
        return BERT, bert.load(self.name)


def _download(name: str) -> Path:
    """Only the one graph that will be used. A family's weights are fetched as they are loaded."""
    for number, graph in enumerate(_GRAPHS):
        wanted = [graph, _ENCODER] if number else [graph]
        patterns = [f"{place}{file}*" for place in ("", "onnx/") for file in wanted]  # with any external data
        folder = hub.download(name, [*_BESIDE, *patterns])
        if any((folder / place / graph).exists() for place in ("", "onnx")):
            break
    return folder


def _graph_in(folder: Path) -> Path | None:
    places = (folder, folder / "onnx")
    if usual := next((place / name for name in _GRAPHS for place in places if (place / name).is_file()), None):
        return usual
    found = sorted(file for place in places for file in place.glob("[!.]*.onnx"))
    if len(found) > 1:
        raise Error(f"{folder} holds several models: {listed(file.name for file in found)}. Name one of them.")
    return found[0] if found else None


def _genai_config(settings: dict[str, Any]) -> dict[str, Any]:
    """onnxruntime-genai's builder writes no config.json. This is what its own file says of one."""
    model = settings.get("model", {})
    decoder = model.get("decoder", {})
    shared = ("hidden_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")
    config = {name: decoder.get(name) for name in shared} | {"head_dim": decoder.get("head_size")}
    config |= {name: model.get(name) for name in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")}
    config |= {"model_type": model.get("type"), "max_position_embeddings": model.get("context_length")}
    return {name: value for name, value in config.items() if value is not None}
