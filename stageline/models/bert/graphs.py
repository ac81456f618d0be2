"""BERT as whole ONNX models: for pretraining, for question answering and for inference. Their sizes are symbolic."""

from collections.abc import Collection

import onnx

from stageline.builder.builder import Builder, Hollow
from stageline.data.packing import IGNORED
from stageline.ir.errors import Error, unknown
from stageline.models.bert.config import HEADS, Config
from stageline.models.bert.network import Bert
from stageline.models.graphs import Devices, Weights, finish, scores, token_inputs
from stageline.ops.tensor import Tensor

MLM_LOSSES = ("token", "sequence")
_PREDICTED_SHARE = 0.15


def pretraining_model(
    config: Config,
    weights: Weights | None = None,
    *,
    packed: bool = True,
    devices: Devices = 1,
    mlm_loss: str = "token",
    seed: int = 0,
    next_sentence: bool | None = None,
) -> onnx.ModelProto:
    """Masked-word and next-sentence prediction. docs/bert.md lists the inputs and outputs.

    `mlm_loss` is the mean over predicted tokens, or with "sequence" the mean over sequences of each one's own mean.
    Next sentences are predicted if the family has that head, unless `next_sentence` is False.
    """
    if mlm_loss not in MLM_LOSSES:
        raise unknown("masked-word loss", mlm_loss, MLM_LOSSES)
    next_sentence = predicts_next_sentence(config, next_sentence)
    b = Builder(weights=weights if isinstance(weights, Hollow) else None)
    op, bert = b.op, Bert(b, config, weights, devices, _PREDICTED_SHARE, seed)
    ids, types = token_inputs(b, "input_ids", "token_type_ids")
    if packed:
        positions, sequences = token_inputs(b, "position_ids", "sequence_ids")
        hidden = bert.encode(ids, types, positions=positions, sequences=sequences)
        starts = b.input("nsp_positions", "int64", ["batch", "sequences"])
    else:
        hidden = bert.encode(ids, types, mask=token_inputs(b, "attention_mask")[0])
    nsp_labels = b.input("nsp_labels", "int64", ["batch", "sequences"] if packed else ["batch"])
    slots, labels = (b.input(name, "int64", ["batch", "predictions"]) for name in ("mlm_positions", "mlm_labels"))

    def at(x: Tensor, columns: Tensor, name: str) -> Tensor:
        return op.GatherND(x, columns[..., None], batch_dims=1, name=name)

    with bert.stages.heads():
        hidden = op.Identity(hidden, name="last_hidden_state")
        predicted = at(hidden, slots, "predicted_tokens").reshape(-1, config.hidden_size)
        if next_sentence:
            firsts = at(hidden, starts, "first_tokens").reshape(-1, config.hidden_size) if packed else hidden[:, 0]
        words = op.Identity(bert.predict_words(predicted), name="mlm_logits")
        if next_sentence:
            order = op.Identity(bert.classify(bert.pool(firsts), "cls/seq_relationship"), name="nsp_logits")
        outputs = _scores(b, "mlm", words, labels) | (_scores(b, "nsp", order, nsp_labels) if next_sentence else {})
        if mlm_loss == "sequence":
            owners = at(sequences, slots, "owners") if packed else slots * 0
            peers = (owners[:, :, None] == owners[:, None, :]) & (labels != IGNORED)[:, None, :]
            shares = 1 / op.Max(peers.astype("float32").sum(-1), 1)
            losses = op.SoftmaxCrossEntropyLoss(words, labels.reshape(-1), ignore_index=IGNORED, reduction="none")
            if not next_sentence:  # each sequence still has a label, by which it is counted
                outputs["nsp_count"] = (nsp_labels != IGNORED).astype("float32").sum()
            outputs["mlm_loss"] = (losses * shares.reshape(-1)).sum() / op.Max(outputs["nsp_count"], 1)
        loss = outputs["mlm_loss"] + outputs["nsp_loss"] if next_sentence else op.Identity(outputs["mlm_loss"])
        return finish(b, config, {"loss": loss, **outputs})


def predicts_next_sentence(config: Config, asked: bool | None) -> bool:
    if asked and "nsp" not in config.offered_heads:
        raise Error(f"A {config.model_type} has no head for next sentences.")
    return "nsp" in config.offered_heads if asked is None else asked


def _scores(b: Builder, task: str, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    with b.scope(task):
        return {f"{task}_{name}": score for name, score in scores(logits, labels).items()}


def squad_model(
    config: Config, weights: Weights | None = None, *, devices: Devices = 1, seed: int = 0
) -> onnx.ModelProto:
    """Finding an answer's span. The loss is the mean of the cross-entropies of its start and its end."""
    b = Builder()
    bert = Bert(b, config, weights, devices, 0, seed)
    ids, mask, types = token_inputs(b, "input_ids", "attention_mask", "token_type_ids")
    hidden = bert.encode(ids, types, mask=mask, spare_padding=True)
    with bert.stages.heads():
        logits = _span_logits(bert, hidden)
        start, end = (
            b.op.SoftmaxCrossEntropyLoss(
                logits[f"{edge}_logits"], b.input(f"{edge}_labels", "int64", ["batch"]), ignore_index=IGNORED
            )
            for edge in ("start", "end")
        )
        return finish(b, config, {"loss": (start + end) / 2, **logits})


def inference_model(
    config: Config, weights: Weights | None = None, *, heads: Collection[str] = ("pooler",), devices: Devices = 1
) -> onnx.ModelProto:
    """The encoder and some of the heads "pooler", "mlm", "nsp" and "squad", with transformers' input names.

    A family that has no pooler goes without.
    """
    for head in set(heads) - HEADS.keys():
        raise unknown("head", head, HEADS)
    predicts_next_sentence(config, "nsp" in heads)
    heads, b = set(heads) & set(config.offered_heads), Builder()
    bert = Bert(b, config.without_dropout(), weights, devices, "mlm" in heads)
    ids, mask = token_inputs(b, "input_ids", "attention_mask")
    types = token_inputs(b, "token_type_ids")[0] if config.takes_types else None
    hidden = bert.encode(ids, types, mask=mask)
    outputs = {"last_hidden_state": hidden}
    with bert.stages.heads():
        if "pooler" in heads or "nsp" in heads:
            outputs["pooler_output"] = bert.pool(hidden[:, 0])
        if "mlm" in heads:
            outputs["mlm_logits"] = bert.predict_words(hidden)
        if "nsp" in heads:
            outputs["nsp_logits"] = bert.classify(outputs["pooler_output"], "cls/seq_relationship")
        if "squad" in heads:
            outputs |= _span_logits(bert, hidden)
    return finish(b, config, outputs)


def _span_logits(bert: Bert, hidden: Tensor) -> dict[str, Tensor]:
    both = bert.classify(hidden, "cls/squad")
    return {"start_logits": both[..., 0], "end_logits": both[..., 1]}
