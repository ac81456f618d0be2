"""BERT, GPT-2 and T5 with dropout, at sizes that no number of shards divides well."""

import numpy as np

import stageline as sl
from stageline.models import bert, gpt, t5

FAMILIES = ("bert", "gpt", "t5")
_SIZES = {"vocab_size": 101, "hidden_size": 32, "heads": 4, "intermediate_size": 70}


def small(family, layers=2):
    """The model, and the shapes of its feeds."""
    if family == "bert":
        model = bert.pretraining_model(bert.Config(layers=layers, max_positions=12, **_SIZES))
    elif family == "gpt":
        model = gpt.training_model(gpt.Config(layers=layers, max_positions=12, **_SIZES))
    else:
        model = t5.training_model(t5.Config(layers=layers, decoder_layers=layers, head_size=8, **_SIZES))
    lengths = {"length": 10, "target_length": 7, "predictions": 3, "sequences": 2}
    return model, {x.name: (3, lengths[x.type.tensor_type.shape.dim[1].dim_param]) for x in model.graph.input}


def trained(family, replicas=1, layers=2, **layout):
    """The losses and weights of five LAMB steps with clipping."""
    (model, shapes), random, feeds = small(family, layers), np.random.default_rng(0), {}
    for name, shape in shapes.items():
        most = 2 if any(x in name for x in ("type", "nsp_labels", "sequence")) else 10 if "position" in name else 101
        feeds[name] = random.integers(most, size=(20, *shape))
    feeds["mlm_labels" if family == "bert" else "labels"][::3, :, 0] = -100
    trainable = {"freeze": "*key/bias"} if family != "t5" else {}  # whose gradient is nothing but rounding
    options = {"replicas": replicas, "accumulation": 4 // replicas, "batches_per_step": 5, **trainable, **layout}
    with sl.Session(model, loss="loss", optimizer=sl.optim.Lamb(0.01, max_grad_norm=0.5), **options) as session:
        return session.run(feeds) | session.weights() | {"norm": session.gradient_norm}
