"""Loads a BERT from any source, and checks it against its config."""

import re
from dataclasses import dataclass
from pathlib import Path

from stageline.data import tokenizer
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, as_path
from stageline.models.bert.config import Config, Relative, Shape, heads_among, present_shapes
from stageline.models.bert.config_file import read_config
from stageline.models.bert.data.tokenizer_options import CONFIG, FILES, TOKENIZER, TOKENS, read_switches
from stageline.models.bert.data.vocabulary import own_vocabulary
from stageline.models.bert.weights.huggingface import CONVERTER
from stageline.models.bert.weights.matching import Candidate, match, read_weight
from stageline.models.bert.weights.names import WORD_EMBEDDINGS, is_training_state
from stageline.models.weights import sources
from stageline.models.weights.config_json import read_settings

Found = dict[str, list[Candidate]]

_FIRST_LAYER = "bert/encoder/layer_0"
# Config fields that one axis of one weight tells.
_SIZES = {
    "vocab_size": (WORD_EMBEDDINGS, 0),
    "hidden_size": (WORD_EMBEDDINGS, -1),
    "max_positions": ("bert/embeddings/position_embeddings", 0),
    "type_vocab_size": ("bert/embeddings/token_type_embeddings", 0),
    "intermediate_size": (f"{_FIRST_LAYER}/intermediate/dense/bias", 0),
}
# These have BERT's names and shapes under their own prefix, but number their positions differently.
_LOOKALIKE = re.compile(r"(roberta|camembert|mpnet)[./]")


@dataclass(frozen=True)
class Pretrained(sources.Pretrained[Config]):
    """A BERT as it was read. Its weights are named and shaped as in `weight_shapes`."""

    heads: frozenset[str]
    vocabulary: Path | None
    lower_case: bool | None
    tokenizer_config: Path | None = None


def load(source: PathLike, config: Config | PathLike | None = None) -> Pretrained:
    """Reads TensorFlow, safetensors or Stageline weights from a file, a folder or a Hugging Face hub name.

    `config`, a Config or a JSON file, takes the place of the one in or beside the weights.
    """
    origin = sources.open_source(source, Config, CONVERTER.model_types, [*FILES, *tokenizer.FILES])
    relative = _relative(origin, config)
    read = CONVERTER.read(origin, relative) if relative else _read_bert(origin, config)
    vocabulary, tokenizer_config = origin.beside(TOKENS, TOKENIZER, "vocab.json"), origin.beside(CONFIG)
    return Pretrained(
        config=read.config,
        weights=read.weights,
        unused=read.unused,
        heads=heads_among(read.weights),
        vocabulary=vocabulary and own_vocabulary(vocabulary),
        lower_case=read_switches(tokenizer_config).get("lowercase") if tokenizer_config else None,
        tokenizer_config=tokenizer_config,
    )


def _relative(origin: sources.StoredWeights[Config], given: Config | PathLike | None) -> Config | None:
    """The config, if it is that of one of BERT's relatives."""
    config = given if isinstance(given, Config) else origin.config if given is None else None
    if not config and (path := origin.beside("config.json") if given is None else as_path(given)):
        model_type = read_settings(path).get("model_type")
        if model_type != "bert" and model_type in CONVERTER.model_types:
            config = CONVERTER.read_config(path)
    return config if isinstance(config, Relative) else None


def _read_bert(origin: sources.StoredWeights[Config], config: Config | PathLike | None) -> sources.Pretrained[Config]:
    """BERT itself comes from many libraries, so its tensors are recognised by how their names end."""
    tensors = origin.tensors
    found = match(tensors)
    if not found:
        raise Error(f"{tensors.path} holds none of BERT's weights. Its tensors are {listed(tensors, 4) or 'none'}.")
    config = config if isinstance(config, Config) else _config(origin, found, config)
    for candidate in found.get(WORD_EMBEDDINGS, []):
        if family := _LOOKALIKE.match(candidate.key):
            raise Error(f"{tensors.path} holds a {family[1]} model, but has a BERT's config.")
    try:
        shapes = present_shapes(config, found.keys())
        for name, shape in shapes.items():
            for candidate in found[name]:
                _check_shape(name, candidate, shape, config.heads)
    except Error as error:
        raise Error(f"{tensors.path}: {error}") from None
    sources.check_size(tensors.path, shapes.values())
    used = {candidate.key for name in shapes for candidate in found[name]}
    spare = [key for key, tensor in tensors.stored.items() if tensor.is_weight and key not in used]
    weights = {name: read_weight(name, found[name]).reshape(shape) for name, shape in shapes.items()}
    return sources.Pretrained(config, weights, tuple(sorted(key for key in spare if not is_training_state(key))))


def _config(origin: sources.StoredWeights[Config], found: Found, path: PathLike | None) -> Config:
    if path is None and origin.config:
        return origin.config
    names = [candidate.name for group in found.values() for candidate in group]
    from_transformers = any(re.search(r"layer(\.|_\._)\d", name) for name in names)
    files = ["bert_config.json", "config.json", "*bert_config*.json"]
    if from_transformers:
        files.insert(0, "config.json")
    sizes = _sizes(found)
    if path := origin.beside(*files) if path is None else as_path(path):
        return read_config(path, from_transformers=from_transformers, sizes=sizes)
    if "heads" not in sizes:
        raise Error(
            f"There is no bert_config.json or config.json beside {origin.tensors.path}, and the shapes of the weights "
            "do not tell the number of attention heads. Put the file there, or pass a config."
        )
    try:
        return Config(**sizes, activation="gelu_tanh")
    except Error as error:
        raise Error(f"{origin.tensors.path}: {error}") from None


def _sizes(found: Found) -> dict[str, int]:
    """What the shapes tell of the config."""
    shapes = {name: group[0].stored_shape for name, group in found.items()}
    sizes = {size: shapes[name][axis] for size, (name, axis) in _SIZES.items() if shapes.get(name)}
    if layers := [int(number[1]) for name in found if (number := re.search(r"/layer_(\d+)/", name))]:
        sizes["layers"] = max(layers) + 1
    if len(query := shapes.get(f"{_FIRST_LAYER}/attention/self/query/kernel", ())) == 3:
        sizes["heads"] = query[1]
    return sizes


def _check_shape(name: str, candidate: Candidate, shape: Shape, heads: int) -> None:
    allowed = [shape[::-1] if candidate.transposed else shape]
    # Keras keeps an axis for the attention heads.
    if "/attention/self/" in name and not candidate.transposed:
        allowed.append((*shape[:-1], heads, shape[-1] // heads))
    if name.endswith("/attention/output/dense/kernel") and not candidate.transposed:
        allowed.append((heads, shape[0] // heads, shape[1]))
    if candidate.stored_shape not in allowed:
        expected = allowed[-1] if len(allowed[-1]) == len(candidate.stored_shape) else allowed[0]
        label = name if candidate.key == name else f"{name} (stored as {candidate.key!r})"
        raise Error(f"{label} has the shape {list(candidate.stored_shape)}, but the config calls for {list(expected)}.")
