"""`generate` against transformers' own."""

import numpy as np
import pytest
import torch
import transformers
from language.relatives import saved
from tasks import small_models as small

import stageline as sl
from stageline.cli import main
from stageline.models import gpt
from stageline.runtime.feeds import Resident
from stageline.tasks.generating.decoding import Decoder
from stageline.tasks.generating.sampling import Sampling

pytestmark = pytest.mark.timeout(200)

PROMPTS = ["the cat sat on the mat and then", "a", "big red fish", "blue birds flew over", "sky"]


def theirs(model, tokenizer, prompt, count, **how):
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **how)[0]
    return made[1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


def ours(generator, prompts, count, **how):
    made = [[] for _ in prompts]
    for number, token in generator.tokens(prompts, max_new_tokens=count, **how):
        made[number].append(token)
    return made


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved("llama 3", folder)[1], small.add_byte_pairs(folder, small.CHAT)


@pytest.mark.parametrize("layout", [{}, {"devices": 2}], ids=str)
@pytest.mark.parametrize("form", ["gpt", "gpt untied", "llama 3", "qwen2", "t5 with its own head", "t5 1.1"])
@pytest.mark.sampled
def test_greedy_tokens_are_those_of_transformers(form, layout, tmp_path):
    (_, model), tokenizer = saved(form, tmp_path), small.add_byte_pairs(tmp_path)
    with sl.Generator(tmp_path, **layout) as generator:
        assert ours(generator, PROMPTS, 14) == [theirs(model, tokenizer, prompt, 14) for prompt in PROMPTS]


@pytest.mark.parametrize("layout", [{"backend": "torch"}, {"backend": "onnxruntime"}, {"shards": 2}], ids=str)
@pytest.mark.slow
def test_on_other_backends_and_in_shards(layout, llama):
    folder, model, tokenizer = llama
    with sl.Generator(folder, **layout) as generator:
        assert ours(generator, PROMPTS[:1], 4) == [theirs(model, tokenizer, PROMPTS[0], 4)]


def test_the_cache_stays_on_its_device_and_one_plan_serves_every_later_token(llama, monkeypatch):
    kept, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda *arguments: kept.append(arguments[1][0].kept) or step(*arguments))
    with sl.Generator(llama[0]) as generator:
        assert len(ours(generator, ["the cat"], 40)[0]) == 40
        assert generator._decoder._session._shared.compiles == 2
    assert len(kept[-1]) == 4 and all(isinstance(x, Resident) for x in kept[-1].values())


def test_the_command_prints_each_text_in_turn(llama, capsys):
    folder, model, tokenizer = llama
    assert (
        main(["generate", str(folder), *PROMPTS[:3], "--max-new-tokens", "6", "--chat", "--repetition-penalty", "1.5"])
        == 0
    )
    turns = ([{"role": "user", "content": prompt}] for prompt in PROMPTS[:3])
    opened = (tokenizer.apply_chat_template(x, tokenize=False, add_generation_prompt=True) for x in turns)
    texts = [
        tokenizer.decode(theirs(model, tokenizer, x, 6, repetition_penalty=1.5), skip_special_tokens=True)
        for x in opened
    ]
    shown = ("".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text) for text in texts)
    assert capsys.readouterr().out == "\n\n".join(shown) + "\n"


@pytest.mark.slow
def test_a_file_with_no_cache_and_the_end_of_the_positions(llama, tmp_path):
    folder, model, tokenizer = llama
    gpt.export(folder, folder / "plain.onnx")
    (folder / "plain.onnx").rename(tmp_path / "plain.onnx")
    with (
        pytest.warns(UserWarning, match="no key/value cache"),
        sl.Generator(tmp_path / "plain.onnx", tokenizer=str(folder)) as generator,
    ):
        assert ours(generator, PROMPTS[:2], 5) == [
            theirs(model, tokenizer, prompt, 5, eos_token_id=0) for prompt in PROMPTS[:2]
        ]
    with sl.Generator(folder) as generator:
        with pytest.warns(UserWarning, match="room for 4 more"):
            assert ours(generator, ["?" * 60], 9) == [theirs(model, tokenizer, "?" * 60, 4)]
        with pytest.raises(sl.Error, match="64 tokens, and the model has 64 positions"):
            generator.texts(["?" * 64])
        assert generator.texts(PROMPTS[:1], temperature=1, max_new_tokens=9) != generator.texts(
            PROMPTS[:1], temperature=1, max_new_tokens=9, seed=1
        )


@pytest.mark.parametrize("how", [{"temperature": 0.7}, {"top_k": 3}, {"top_p": 0.6, "temperature": 1.5}], ids=str)
def test_sampling_draws_from_the_distribution_of_transformers(how):
    logits, random = np.float32([1, 3, 0, 2.5, 2, -1]), np.random.default_rng(0)
    scores = transformers.TemperatureLogitsWarper(how.get("temperature", 1.0))(None, torch.tensor(logits[None]))
    scores = transformers.TopKLogitsWarper(how.get("top_k", 6))(None, scores)
    expected = transformers.TopPLogitsWarper(how.get("top_p", 1.0))(None, scores).softmax(1)[0].numpy()
    shares = np.bincount([Sampling(**how).choose(logits, [], random) for _ in range(4000)], minlength=6) / 4000
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[expected == 0].any()


def test_an_encoder_is_refused(encoder):
    with pytest.raises(sl.Error, match="is an encoder"):
        sl.generate(encoder, "the cat")


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
)
def test_published_models(name, hub):
    folder = hub(name, ["*config.json", "model.safetensors", "tokenizer.json"])
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model, tokenizer = (
        kind.from_pretrained(folder, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    prompts = ["Translate to German: The house is small, and the garden is large.", "Write a story about a dog."]
    with sl.Generator(folder) as generator:
        assert ours(generator, prompts, 20) == [theirs(model, tokenizer, prompt, 20) for prompt in prompts]
