"""Names the variables of a TensorFlow 2 checkpoint from their keys, for when its object graph does not."""

import re
from collections.abc import Iterable

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"

# The Model Garden's first encoder numbers its parts: three tables, their norm, the layers, and last the pooler.
_NUMBERED = "layer_with_weights-"
_FIRST_LAYER = 4
_IN_LAYER = re.compile(
    rf"(?P<encoder>(.*/)?)({_NUMBERED}(?P<number>\d{{1,6}})|_transformer_layers/(?P<index>\d{{1,6}}))"
    r"/(?P<part>(_attention_layer/)?_\w+)/(?P<leaf>\w+)"
)
_LAYER_PARTS = {
    "_attention_layer/_query_dense": "self_attention/query",
    "_attention_layer/_key_dense": "self_attention/key",
    "_attention_layer/_value_dense": "self_attention/value",
    "_attention_layer/_output_dense": "self_attention_output",
    "_attention_output_dense": "self_attention_output",
    "_attention_layer_norm": "self_attention_layer_norm",
    "_intermediate_dense": "intermediate",
    "_output_dense": "output",
    "_output_layer_norm": "output_layer_norm",
}
# In the order of the first encoder's numbers, by the second encoder's attributes.
_EMBEDDING_PARTS = {
    "_embedding_layer": "word_embeddings",
    "_position_embedding_layer": "position_embedding",
    "_type_embedding_layer": "type_embeddings",
    "_embedding_norm_layer": "embeddings/layer_norm",
}
_MASKED_LM = {
    r"embedding_table$": "word_embeddings/embeddings",
    r"masked_lm/dense/(\w+)$": r"predictions/transform/dense/\1",
    r"masked_lm/layer_norm/(\w+)$": r"predictions/transform/LayerNorm/\1",
    r"masked_lm/(output_bias\.S)?bias$": "predictions/output_bias",
}


def names_by_key(keys: Iterable[str]) -> dict[str, str]:
    """The name that the Model Garden gives each variable that we can place. Wrappers around the encoder are kept."""
    paths = {key: key.removesuffix(_VALUE) for key in keys if key.endswith(_VALUE)}
    names = {}
    depths: dict[str, int] = {}
    for key, path in paths.items():
        if (match := _IN_LAYER.fullmatch(path)) and match["part"] in _LAYER_PARTS:
            encoder, layer = match["encoder"], int(match["index"] or int(match["number"]) - _FIRST_LAYER)
            names[key] = f"{encoder}transformer/layer_{layer}/{_LAYER_PARTS[match['part']]}/{match['leaf']}"
            depths[encoder] = max(depths.get(encoder, 0), layer + 1)
    scopes = {}
    for encoder, depth in depths.items():
        for number, (attribute, scope) in enumerate(_EMBEDDING_PARTS.items()):
            scopes[encoder + attribute] = scopes[f"{encoder}{_NUMBERED}{number}"] = encoder + scope
        for pooler in ("_pooler_layer", f"{_NUMBERED}{_FIRST_LAYER + depth}"):
            scopes[encoder + pooler] = f"{encoder}pooler_transform"
    for key, path in paths.items():
        owner, _, leaf = path.rpartition("/")
        if owner in scopes:
            names[key] = f"{scopes[owner]}/{leaf}"
        for ending, name in _MASKED_LM.items():
            if match := re.search(ending, path):
                names[key] = match.expand(name)
    return names
