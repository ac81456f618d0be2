"""Tiny models of many families, as PyTorch's two exporters write them by default, train as they do in PyTorch."""

import pytest
import torch
import transformers as tf
from oracles import assert_close
from torch import nn

import stageline as sl

pytestmark = [pytest.mark.timeout(240), pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = {"vocab_size": 40, "use_cache": False}
IDS = torch.arange(12).reshape(2, 6) * 3 + 2
TOKENS = {"input_ids": IDS, "attention_mask": (IDS < 33).long()}
PAIRS = TOKENS | {"decoder_input_ids": IDS[:, :4].contiguous()}


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 5, batch_first=True, bidirectional=True), nn.GRU(10, 3, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.SiLU())
        self.inner = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1), nn.Upsample(scale_factor=2))
        self.last = nn.ConvTranspose2d(8, 2, 2, stride=2)

    def forward(self, x):
        x = self.first(x)
        return (self.last(torch.cat([x, self.inner(x)], 1)),)


def bart():
    sides = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
    }
    return tf.BartModel(tf.BartConfig(d_model=16, max_position_embeddings=8, **sides, **TEXT))


def whisper():
    sizes = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24, "decoder_attention_heads": 2}
    config = tf.WhisperConfig(d_model=16, num_mel_bins=6, max_source_positions=5, **sizes)
    return tf.models.whisper.modeling_whisper.WhisperEncoder(config)


FAMILIES = {
    "roberta": (lambda: tf.RobertaForMaskedLM(tf.RobertaConfig(**SIZES, **TEXT)), TOKENS),
    "albert": (lambda: tf.AlbertModel(tf.AlbertConfig(embedding_size=8, **SIZES, **TEXT)), TOKENS),
    "gpt2": (lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=16, n_layer=1, n_head=2, **TEXT)), TOKENS),
    "llama": (lambda: tf.LlamaForCausalLM(tf.LlamaConfig(num_key_value_heads=1, **SIZES, **TEXT)), TOKENS),
    "t5": (
        lambda: tf.T5Model(
            tf.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, attn_implementation="eager", **TEXT)
        ),
        PAIRS,
    ),
    "bart": (bart, PAIRS),
    "vit": (
        lambda: tf.ViTModel(tf.ViTConfig(image_size=8, patch_size=4, **SIZES)),
        {"pixel_values": noise(2, 3, 8, 8)},
    ),
    "whisper": (whisper, {"input_features": noise(2, 6, 10)}),
    "recurrent": (Recurrent, {"x": noise(2, 5, 4)}),
    "unet": (UNet, {"x": noise(2, 3, 8, 8)}),
}


class Scored(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return (self.model(**dict(zip(self.names, inputs, strict=True)))[0] + 1).sin().mean()


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("family", FAMILIES)
def test_three_steps_follow_pytorch(tmp_path, family, dynamo):
    torch.manual_seed(0)
    make, inputs = FAMILIES[family]
    theirs, path = Scored(make(), list(inputs)).eval(), tmp_path / "model.onnx"
    with torch.no_grad():  # an exporter merges tensors that are equal, as fresh biases are
        for parameter in theirs.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    names = {"input_names": list(inputs), "output_names": ["loss"]}
    if dynamo and family != "recurrent":  # at fixed sizes, it folds expanded and looked-up weights into new tables
        axes = dict.fromkeys(range(2 if "input_ids" in inputs else 1), torch.export.Dim.AUTO)
        names["dynamic_shapes"] = ((axes,) * len(inputs),)
    torch.onnx.export(theirs, tuple(inputs.values()), path, dynamo=dynamo, verbose=False, **names)
    optimizer, expected = torch.optim.SGD(theirs.parameters(), 0.3), []
    for _ in range(3):
        optimizer.zero_grad()
        expected.append(theirs(*inputs.values()))
        expected[-1].backward()
        optimizer.step()
    for devices in (1, 3):
        with sl.Session(path, loss="loss", optimizer=sl.optim.SGD(0.3), devices=devices) as session:
            assert_close([session.run(inputs)["loss"] for _ in range(3)], torch.stack(expected), 2e-5)
