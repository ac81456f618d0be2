"""Recognises each of BERT's weights under the names that other libraries give it."""

import re
from typing import NamedTuple


class Meaning(NamedTuple):
    """The weight that a tensor is, and whether it is stored transposed."""

    name: str
    transposed: bool = False


WORD_EMBEDDINGS = "bert/embeddings/word_embeddings"

_LAYER = r"(?:encoder|transformer)/layer[_/](?P<layer>\d{1,6})"
_OUR_LAYER = "bert/encoder/layer_{layer}"
_MASKED_LM = "(?:predictions|masked_lm)"

# Our name, and how it ends elsewhere: in Google's BERT, in transformers and in TensorFlow's Model Garden.
_TABLES = {
    WORD_EMBEDDINGS: "word_embeddings|predictions/decoder(?=/weight)",
    "bert/embeddings/position_embeddings": "position_embeddings?",
    "bert/embeddings/token_type_embeddings": "(?:token_)?type_embeddings",
}
_DENSE = {
    **{
        f"{_OUR_LAYER}/attention/self/{part}": f"{_LAYER}/(?:attention/self|self_attention)/{part}"
        for part in ("query", "key", "value")
    },
    f"{_OUR_LAYER}/attention/output/dense": f"{_LAYER}/(?:attention/output/dense|self_attention(?:/attention)?_output)",
    f"{_OUR_LAYER}/intermediate/dense": f"{_LAYER}/intermediate(?:/dense)?",
    f"{_OUR_LAYER}/output/dense": f"{_LAYER}/output(?:/dense)?",
    "bert/pooler/dense": "pooler/dense|pooler_transform|next_sentence/pooler_dense",
    "cls/predictions/transform/dense": f"{_MASKED_LM}/transform/dense",
}
_NORMS = {
    "bert/embeddings": "embeddings/LayerNorm|(?:embeddings|embedding_postprocessor)/layer_norm",
    f"{_OUR_LAYER}/attention/output": f"{_LAYER}/(?:attention/output/LayerNorm|self_attention_layer_norm)",
    f"{_OUR_LAYER}/output": f"{_LAYER}/(?:output/LayerNorm|output_layer_norm)",
    "cls/predictions/transform": f"{_MASKED_LM}/transform/LayerNorm",
}
_TWO_WAY = {
    "cls/seq_relationship": "seq_relationship|next_sentence/logits",
    "cls/squad": "cls/squad|qa_outputs",
}

# Freezing a Keras model names each variable after the operator that read it.
_FROZEN_KERAS = {
    r"(word_embeddings|position_embedding|type_embeddings)(?:/Gather|/MatMul)?": r"\1/embeddings",
    r"/(?:einsum/Einsum|MatMul|Tensordot)": "/kernel",
    r"/(?:add|BiasAdd)": "/bias",
    r"/batchnorm/mul": "/gamma",
    r"/batchnorm": "/beta",
}

_TRAINING_STATE = re.compile(
    r"""
    (^|/)(
        (adam|lamb)_[mv] | (Adam\w*|LAMB|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|ExponentialMovingAverage|accum)(_\d+)?
        | global_step | step | save_counter | beta[12]_power(_\d+)? | (current_)?loss_scale | good_steps | bad_steps
        | _CHECKPOINTABLE_OBJECT_GRAPH | OBJECT_CONFIG_JSON
    )(/\.ATTRIBUTES/VARIABLE_VALUE)?$
    | (^|/)(_?optimizer|\.OPTIMIZER_SLOT|keras_api)/
    | embeddings\.(position|token_type)_ids$
    """,
    re.VERBOSE,
)


def _rules() -> list[tuple[re.Pattern[str], Meaning]]:
    rules = [(f"(?:{theirs})(?:/embeddings|/weight)?", Meaning(ours)) for ours, theirs in _TABLES.items()]
    # A "kernel" is [in, out] everywhere. A "weight", like Google's "output_weights", is [out, in].
    for ours, theirs in _DENSE.items():
        rules += [
            (f"(?:{theirs})/kernel", Meaning(f"{ours}/kernel")),
            (f"(?:{theirs})/weight", Meaning(f"{ours}/kernel", transposed=True)),
            (f"(?:{theirs})/bias", Meaning(f"{ours}/bias")),
        ]
    for ours, theirs in _NORMS.items():
        rules += [
            (f"(?:{theirs})/(?:gamma|weight)", Meaning(f"{ours}/LayerNorm/gamma")),
            (f"(?:{theirs})/(?:beta|bias)", Meaning(f"{ours}/LayerNorm/beta")),
        ]
    for ours, theirs in _TWO_WAY.items():
        rules += [
            (f"(?:{theirs})/(?:output_weights|weight)", Meaning(f"{ours}/output_weights")),
            (f"(?:{theirs})/kernel", Meaning(f"{ours}/output_weights", transposed=True)),
            (f"(?:{theirs})/(?:output_)?bias", Meaning(f"{ours}/output_bias")),
        ]
    rules.append((f"{_MASKED_LM}/(?:output_bias(?:/bias)?|(?:decoder/)?bias)", Meaning("cls/predictions/output_bias")))
    return [(re.compile(f"(?:^|/){pattern}$"), meaning) for pattern, meaning in rules]


_RULES = _rules()


def recognise(name: str) -> Meaning | None:
    """What a tensor of this name is, whatever scopes wrap it."""
    name = name.removesuffix(":0").replace("_._", "_").replace(".", "/")
    if name.endswith("/resource"):
        name = name.removesuffix("/resource").removesuffix("/ReadVariableOp")
        for reader, variable in _FROZEN_KERAS.items():
            name = re.sub(f"{reader}$", variable, name)
    for pattern, meaning in _RULES:
        if match := pattern.search(name):
            return Meaning(meaning.name.format(**match.groupdict()), meaning.transposed)
    return None


def is_training_state(name: str) -> bool:
    """Whether this is an optimizer slot, a counter or other bookkeeping, which nobody would miss."""
    return bool(_TRAINING_STATE.search(name))
