"""Published weights beside transformers. `pytest -s` prints the differences."""

import numpy as np
import pytest
import torch
import transformers
from language.relatives import their_logits, their_loss, theirs

import stageline as sl
from stageline.data.tokenizer import FILES, Tokenizer
from stageline.models import gpt, t5

PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("translate English to German: Good morning.", "Guten Morgen."),
    ("summarize: The river rose all night, and by morning the bridge was under water.", "The bridge flooded."),
    ("translate English to French: I like tea.", "J'aime le thé."),
    ("Is the sky green?", "No"),
    ("translate English to German: Where is the station?", "Wo ist der Bahnhof?"),
    ("What do bees collect?", "Nectar and pollen"),
]


@pytest.fixture(autouse=True)
def one_thread():
    """PyTorch's threads spin as they wait for each other, which on a busy machine takes several times as long."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def rows_of(family, tokenizer, folder):
    pairs = [[[*ids, tokenizer.end] for ids in tokenizer.encode(pair)] for pair in PAIRS]
    if family is t5:
        return t5.PairRows(pairs, 28, 16)
    with sl.data.write_tokens(folder / "tokens", tokenizer.size) as writer:
        for source, target in pairs:
            writer.add(source[:-1] + target)
    return sl.data.TokenRows([sl.data.TokenFile(folder / "tokens")], 20)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("family", "name"),
    [
        (t5, "google-t5/t5-small"),
        (t5, "google/flan-t5-small"),
        (gpt, "distilbert/distilgpt2"),
        (gpt, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_logits_and_ten_updates_on_two_devices(hub, family, name, tmp_path):
    folder = hub(name, ["config.json", "model.safetensors", *FILES])
    source, model, tokenizer = family.load(name), theirs(folder), Tokenizer.load(name)
    assert source.unused == () and source.config.tied == ("flan" not in name)

    reference, texts = transformers.AutoTokenizer.from_pretrained(folder), [text for text, _ in PAIRS[:3]]
    assert tokenizer.encode(texts) == reference(texts, add_special_tokens=False)["input_ids"]
    assert tokenizer.end == reference.eos_token_id
    reference.pad_token = reference.pad_token or reference.eos_token
    encoded = reference(texts, padding=True, return_tensors="np")
    feeds = {key: encoded[key] for key in ("input_ids", "attention_mask")}
    feeds |= {"decoder_input_ids": np.pad(feeds["input_ids"][:, :8], [(0, 0), (1, 0)])} if family is t5 else {}
    with sl.Session(family.inference_model(source.config, source.weights, devices=2)) as session:
        logits = abs(session.run(feeds)["logits"] - their_logits(model, feeds)).max()

    data, losses = rows_of(family, tokenizer, tmp_path), []
    graph = family.training_model(source.config.without_dropout(), source.weights, devices=2)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-6, fused=True)
    with sl.Session(graph, loss="loss", optimizer=sl.optim.AdamW(1e-4, eps=1e-6)) as session:
        for step in range(10):
            rows = data.rows(2 * step, 2)
            loss = their_loss(model, rows)
            losses.append((session.run(rows)["loss"].item(), loss.item()))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert "on 2 devices" in str(session.report())
    ours, expected = np.transpose(losses)
    print(f"\n{name}: logits {logits:.1e}, loss {abs(ours - expected).max():.1e}, from {ours[0]:.3f} to {ours[-1]:.3f}")
    assert logits < 1e-3 and abs(ours - expected).max() < 1e-3
    assert ours[-3:].mean() < ours[:3].mean()
