"""What Graphcore's BERT applications need of the adapter beyond PopART's own operators."""

import math
import warnings

import numpy as np
import pytest
import torch
from oracles import assert_close, normal
from popart_programs import GRADIENT, assert_as_in_pytorch, fed, opened, run
from torch.nn import functional as F

from stageline.compat import popart
from stageline.compat.popart.bert import Bert, BertConfig


def custom(op, arrays, outputs=1, **attributes):
    b = popart.Builder()
    feeds = fed(b, *arrays)
    return b, b.customOp(op, 1, "ai.graphcore", list(feeds), attributes, outputs)[0], feeds


def test_the_mask_hides_other_sequences():
    numbers = np.uint32([[1, 1, 2, 3], [1, 2, 2, 0]])
    b, y, feeds = custom("AttentionMask", [numbers, normal(2, 3, 4, 4)], dataType="FLOAT")
    found, same = run(opened(b, [y]), feeds)[y], numbers[:, None, :, None] == numbers[:, None, None]
    assert found.shape == same.shape and not found[same].any() and (found[~same] < -1000).all()


@pytest.mark.parametrize(
    ("op", "arrays", "attributes", "oracle"),
    [
        ("PreventConstFolding", [normal(2, 3)], {}, lambda x: x),
        ("Detach", [normal(2, 3)], {"pass_through_creation": 1}, lambda x: x.detach() + 0 * x),
        ("EmbeddingGather", [normal(3, 5), np.uint32([4, 0, 4])], {}, lambda table, ids: F.embedding(ids, table.T)),
    ],
)
@pytest.mark.sampled
def test_the_small_custom_operators(op, arrays, attributes, oracle):
    assert_as_in_pytorch(*custom(op, arrays, **attributes), oracle)


@pytest.mark.slow
def test_the_attention_of_2019():
    def oracle(joined, mask):
        parts = (x.reshape(2, 4, 3, 2).transpose(1, 2) for x in joined.chunk(3, 1))
        return F.scaled_dot_product_attention(*parts, mask).transpose(1, 2).reshape(8, 6)

    arrays = [normal(8, 18), normal(2, 1, 1, 4)]
    assert_as_in_pytorch(*custom("Attention", arrays, 6, heads=3, sequence_length=4, dropout_modifier=-1), oracle)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [action() for _ in range(2)]
    return results[0], [str(each.message) for each in caught]


@pytest.mark.slow
def test_a_label_beyond_the_classes_teaches_nothing_and_is_warned_of_once():
    b, logits = popart.Builder(), normal(3, 2)
    x, labels = feeds = fed(b, logits, np.uint32([1, 2, 0]))
    each = b.aiGraphcore.nllloss([b.aiOnnx.softmax([x]), labels], popart.ReductionType.NoReduction)
    session = opened(b, [each, GRADIENT + x], b.aiGraphcore.identityloss([each], popart.ReductionType.Sum))
    found, (message,) = warnings_of(lambda: run(session, feeds))
    scores = torch.tensor(logits, requires_grad=True)
    (expected := F.cross_entropy(scores, torch.tensor([1, -100, 0]), reduction="none")).sum().backward()
    assert "has the label 2, and its loss has 2 classes" in message
    assert_close(found[each], expected.detach().numpy() - [0, math.log(1e-7), 0])
    assert_close(found[GRADIENT + x], scores.grad)


def test_an_output_callback_may_give_the_start_of_a_row():
    b, rows = popart.Builder(), np.zeros((2, 4), np.float32)
    session = opened(b, [b.aiOnnx.neg(list(fed(b, normal(4))))])

    def io(buffer):
        return popart.PyStepIOCallback(lambda id, prefetch: normal(4), id, lambda id: buffer, id)

    start = io(rows[1, :1])
    _, (message,) = warnings_of(lambda: session.run(start))
    assert "a view of 1 elements" in message and rows.tolist() == [[0] * 4, (-normal(4)).tolist()]
    for short in (rows[1, 1:], np.zeros(3, np.float32)):
        with pytest.raises(popart.popart_exception, match="gave 3 elements"):
            session.run(io(short))


def test_the_config_and_the_losses_of_2019():
    config = BertConfig(vocab_length=20, num_layers=3, batch_size=1, hidden_size=24, sequence_length=8)
    model = Bert(config, builder=popart.Builder(opsets={"ai.onnx": 9}))
    assert math.ceil(config.num_layers / config.layers_per_ipu) + model.layer_offset == model.total_ipus == 4
    assert isinstance(popart.L1Loss("y", "l1", 0.1), popart.Loss)
