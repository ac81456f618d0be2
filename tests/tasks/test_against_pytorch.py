"""Each task follows PyTorch's loss for 10 updates, and what it writes computes what PyTorch's model then does."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from language.relatives import saved
from oracles import assert_close
from PIL import Image
from tasks import small_models as small

import stageline as sl
from stageline.tasks.kinds.mlm import Mlm

pytestmark = [pytest.mark.timeout(200), pytest.mark.sampled]
on_devices = pytest.mark.parametrize("devices", [1, 2])

STEPS, SIZE = 10, 4
ROWS = STEPS * SIZE
TEXTS, OTHERS = small.sentences(ROWS), small.sentences(ROWS, seed=1)
HOW = {"steps": STEPS, "batch_size": SIZE, "shuffle": False, "held_out": 0, "lr": 1e-3, "epsilon": 1e-5}
HOW |= {"learning_rate_function": "constant", "warmup_steps": 0}


def new_layer(inputs, outputs):
    layer = torch.nn.Linear(inputs, outputs)
    layer.weight.data = torch.tensor(np.random.default_rng(0).normal(0, 0.02, (inputs, outputs)).T).float()
    torch.nn.init.zeros_(layer.bias)
    return layer


def follows(tuned, modules, loss_of):
    weights = [weight for module in modules for weight in module.parameters()]
    optimizer, losses = torch.optim.AdamW(weights, 1e-3, eps=1e-5, weight_decay=0), []
    for step in range(STEPS):
        (loss := loss_of(slice(step * SIZE, (step + 1) * SIZE))).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    np.testing.assert_allclose(tuned.losses, losses, rtol=1e-3, atol=1e-5)


def encoded(tokenizer, *texts, **how):
    return tokenizer(*texts, padding=True, return_tensors="pt", **how)


def mean_of(model, batch):
    mask = batch["attention_mask"][..., None]
    return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


@on_devices
@pytest.mark.parametrize("form", ["texts", "pairs", "several labels", "weights alone"])
def test_classify(form, devices, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("stageline.compiler.rows.packing._WORTHWHILE", 0)  # so that this small model skips padding
    model, tokenizer = small.bert(tmp_path / "m", exported=form != "weights alone")
    head, numbers = new_layer(32, 3), torch.arange(ROWS) % 3
    inputs = {"premise": TEXTS, "hypothesis": OTHERS} if form == "pairs" else {"text": TEXTS}
    ticks = F.one_hot(numbers, 3) | F.one_hot(torch.arange(ROWS) // 2 % 3, 3)
    labels = ["abc"[n] for n in numbers]
    labels = ["|".join(np.array(list("abc"))[x.numpy() > 0]) for x in ticks] if form == "several labels" else labels
    data = small.write_csv(tmp_path / "d.csv", inputs | {"label": labels})
    tuned = sl.fine_tune(tmp_path / "m", data, task="classify", output=tmp_path / "t", devices=devices, **HOW)

    def loss_of(rows):
        logits = head(mean_of(model, encoded(tokenizer, *(x[rows] for x in inputs.values()))))
        if form == "several labels":
            return F.binary_cross_entropy_with_logits(logits, ticks[rows].float())
        return F.cross_entropy(logits, numbers[rows])

    follows(tuned, [model, head], loss_of)
    assert "Padding is skipped" in capsys.readouterr().out
    batch = encoded(tokenizer, *inputs.values())
    logits = head(mean_of(model, batch))
    assert_close(small.in_onnxruntime(tuned.folder, batch), logits, 2e-3)
    assert tuned.after["loss"] == pytest.approx(loss_of(slice(None)).item(), rel=1e-3)
    if form != "several labels":
        assert tuned.after["accuracy"] == pytest.approx((logits.argmax(1) == numbers).float().mean().item())
        assert sl.predict(tuned.folder, inputs)["prediction"] == ["abc"[n] for n in logits.argmax(1)]


@on_devices
@pytest.mark.parametrize("labels", [("no", "yes"), ("a", "b", "c")])
def test_a_head_stays_for_its_own_labels_and_is_replaced_for_others(labels, devices, tmp_path):
    model, tokenizer = small.bert(tmp_path / "m", "BertForSequenceClassification", id2label={0: "yes", 1: "no"})
    data = {"text": TEXTS, "label": [labels[n % len(labels)] for n in range(ROWS)]}
    tuned = sl.fine_tune(tmp_path / "m", data, task="classify", output=tmp_path / "t", devices=devices, **HOW)
    order = ["yes", "no"] if len(labels) == 2 else list(labels)
    model.classifier = model.classifier if len(labels) == 2 else new_layer(32, 3)
    numbers = torch.tensor([order.index(label) for label in data["label"]])
    follows(
        tuned, [model], lambda rows: F.cross_entropy(model(**encoded(tokenizer, TEXTS[rows])).logits, numbers[rows])
    )
    assert list(small.read_json(tuned.folder / "config.json")["id2label"].values()) == order
    batch = encoded(tokenizer, OTHERS)
    assert_close(small.in_onnxruntime(tuned.folder, batch), model(**batch).logits, 2e-3)


@on_devices
def test_regress(devices, tmp_path):
    (model, tokenizer), head = small.bert(tmp_path / "m"), new_layer(32, 1)
    prices = torch.tensor([1000.0 * len(text) for text in TEXTS])
    data = {"text": TEXTS, "price": prices.tolist()}
    tuned = sl.fine_tune(tmp_path / "m", data, task="regress", output=tmp_path / "t", devices=devices, **HOW)
    mean, deviation = prices.mean(), prices.std(correction=0)

    def standard(rows):
        return head(mean_of(model, encoded(tokenizer, TEXTS[rows])))[:, 0]

    follows(tuned, [model, head], lambda rows: F.mse_loss(standard(rows), (prices[rows] - mean) / deviation))
    expected = (standard(slice(None)) * deviation + mean).detach()
    np.testing.assert_allclose(sl.predict(tuned.folder, {"text": TEXTS})["prediction"], expected, rtol=1e-3)
    assert tuned.after["mae"] == pytest.approx((expected - prices).abs().mean().item(), rel=1e-3)


@on_devices
def test_tag(devices, tmp_path):
    (model, tokenizer), head = small.bert(tmp_path / "m"), new_layer(32, 3)
    words, order = [text.split() for text in TEXTS], ["B-X", "I-X", "O"]
    tags = [[order[len(word) % 3] for word in row] for row in words]
    data = {"tokens": words, "ner_tags": tags}
    tuned = sl.fine_tune(tmp_path / "m", data, task="tag", output=tmp_path / "t", devices=devices, **HOW)

    def loss_of(rows):
        batch = encoded(tokenizer, words[rows], is_split_into_words=True)
        labels = torch.full_like(batch["input_ids"], -100)
        for row, own in enumerate(tags[rows]):
            owners = batch.word_ids(row)
            for at, word in ((at, word) for at, word in enumerate(owners) if word is not None):
                labels[row, at] = order.index(own[word].replace("B-", "I-") if owners[at - 1] == word else own[word])
        return F.cross_entropy(head(model(**batch).last_hidden_state).flatten(0, 1), labels.flatten())

    follows(tuned, [model, head], loss_of)
    batch = encoded(tokenizer, words, is_split_into_words=True)
    best = head(model(**batch).last_hidden_state).argmax(2)
    expected = [
        [order[best[row, batch.word_to_tokens(row, n).start]] for n in range(len(x))] for row, x in enumerate(words)
    ]
    assert sl.predict(tuned.folder, {"text": TEXTS})["prediction"] == expected


@pytest.mark.parametrize(
    "layout", [{}, {"devices": 2}, {"accumulation": 2}, {"replicas": 2, "accumulation": 2}], ids=str
)
@pytest.mark.parametrize("negatives", [False, True])
@pytest.mark.filterwarnings("error:.*micro-batch")
def test_embed_scores_against_the_whole_batch(negatives, layout, tmp_path):
    model, tokenizer = small.bert(tmp_path / "m")
    positives = [OTHERS[n - (n % 4 == 1)] for n in range(ROWS)]  # each batch has one twice
    data = {"anchor": TEXTS, "positive": positives} | ({"negative": small.sentences(ROWS, 2)} if negatives else {})
    tuned = sl.fine_tune(tmp_path / "m", data, task="embed", output=tmp_path / "t", **layout, **HOW)

    def embedded(texts):
        return F.normalize(mean_of(model, encoded(tokenizer, texts)))

    def loss_of(rows):
        anchors, *others = (embedded(column[rows]) for column in data.values())
        logits = 20 * anchors @ torch.cat(others).T
        logits[[0, 1], [1, 0]] = -torch.inf
        return F.cross_entropy(logits, torch.arange(SIZE))

    follows(tuned, [model], loss_of)
    assert_close(np.float32(sl.predict(tuned.folder, {"text": OTHERS})["embedding"]), embedded(OTHERS), 2e-3)


@on_devices
@pytest.mark.parametrize("exported", [True, False])
def test_mlm(exported, devices, tmp_path, monkeypatch):
    (model, tokenizer), batches, make = small.bert(tmp_path / "m", "BertForMaskedLM", exported), [], Mlm.batch

    def watched(task, examples, randoms, training):
        batches.extend([batch := make(task, examples, randoms, training)] * training)
        return batch

    monkeypatch.setattr(Mlm, "batch", watched)
    tuned = sl.fine_tune(tmp_path / "m", {"text": TEXTS}, task="mlm", output=tmp_path / "t", devices=devices, **HOW)

    def loss_of(rows):
        batch = {name: torch.tensor(x) for name, x in batches[rows.start // SIZE].items()}
        clean, chosen = encoded(tokenizer, TEXTS[rows])["input_ids"], batch["labels"] >= 0
        assert torch.equal(torch.where(chosen, batch["labels"], batch["input_ids"]), clean)
        assert chosen.any(1).all() and (clean[chosen] > tokenizer.mask_token_id).all()
        return model(**batch).loss

    follows(tuned, [model], loss_of)
    shown = np.concatenate([batch["input_ids"][batch["labels"] >= 0] for batch in batches])
    assert 0.65 < (shown == tokenizer.mask_token_id).mean() < 0.95
    best = model(**encoded(tokenizer, ["the [MASK] sat"])).logits[0, 2].argmax()
    assert sl.predict(tuned.folder, {"text": ["the [MASK] sat"]})["prediction"] == [[tokenizer.decode(best)]]


@on_devices
@pytest.mark.parametrize("form", ["text", "answers", "messages"])
def test_lm_learns_the_next_token(form, devices, tmp_path):
    _, model = saved("llama", tmp_path / "m")
    tokenizer = small.add_byte_pairs(tmp_path / "m", small.CHAT)
    prompts = [" ".join(text.split()[:2]) for text in TEXTS]
    answers = [" ".join(text.split()[:3]) for text in OTHERS]
    turns = [
        [{"role": "user", "content": x}, {"role": "assistant", "content": y}]
        for x, y in zip(prompts, answers, strict=True)
    ]
    data = {"text": {"text": TEXTS}, "answers": {"Prompt": prompts, "Answer": answers}, "messages": {"messages": turns}}
    tuned = sl.fine_tune(tmp_path / "m", data[form], task="lm", output=tmp_path / "t", devices=devices, **HOW)

    def loss_of(rows):
        texts = (
            [f"{x}<end>" for x in TEXTS[rows]]
            if form == "text"
            else tokenizer.apply_chat_template(turns[rows], tokenize=False)
        )
        batch = encoded(tokenizer, texts)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for row, messages in enumerate(turns[rows] if form != "text" else ()):
            opened = tokenizer.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=True)
            labels[row, : len(tokenizer(opened)["input_ids"])] = -100
        return model(batch["input_ids"], batch["attention_mask"], labels=labels).loss  # which it shifts itself

    follows(tuned, [model], loss_of)
    prompt = "the cat" if form == "text" else "<user>\nthe cat<end>\n<assistant>\n"
    ids = encoded(tokenizer, [prompt])["input_ids"]
    expected = model.generate(ids, max_new_tokens=5, do_sample=False, eos_token_id=[0, 2])[0, ids.shape[1] :]
    with sl.Generator(tuned.folder) as generator:
        assert [token for _, token in generator.tokens(["the cat"], max_new_tokens=5)] == expected.tolist()


@on_devices
def test_images(devices, tmp_path):
    torch.manual_seed(0)
    convolutions = [torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh(), torch.nn.Conv2d(4, 6, 3), torch.nn.Tanh()]
    ending = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(6, 5), torch.nn.Softmax(1)]
    model, axes = torch.nn.Sequential(*convolutions, *ending), {"x": {0: "n"}, "y": {0: "n"}}
    small.export(model, {"x": torch.zeros(2, 3, 8, 8)}, tmp_path / "m.onnx", "y", axes)
    pixels, numbers = (
        np.random.default_rng(0).integers(256, size=(ROWS, 8, 8, 3), dtype=np.uint8),
        torch.arange(ROWS) // 14,
    )
    for at, image in enumerate(pixels):
        (tmp_path / f"d/{numbers[at]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"d/{numbers[at]}/{at:02}.png")
    how = HOW | {"devices": devices, "augment": "none"}
    tuned = sl.fine_tune(tmp_path / "m.onnx", tmp_path / "d", task="classify", output=tmp_path / "t", **how)
    x = torch.tensor((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(0, 3, 1, 2)
    model = torch.nn.Sequential(*model[:-2], new_layer(6, 3))
    follows(tuned, [model], lambda rows: F.cross_entropy(model(x[rows]), numbers[rows]))
    assert_close(small.in_onnxruntime(tuned.folder, {"x": x}), model(x), 1e-4)
    assert sl.predict(tuned.folder, tmp_path / "d")["prediction"] == [str(n.item()) for n in model(x).argmax(1)]
