"""A tokenizer, in each form that transformers saves, gives its ids here and in all that we write."""

import json
import shutil

import numpy as np
import onnx
import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers

import stageline as sl
from stageline.cli import main
from stageline.models import bert
from stageline.models.bert import squad_data
from stageline.models.bert.data import Vocabulary, open_dataset, prepare
from stageline.models.bert.vocabularies import check_fit, stored_vocabulary

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = "schon schön Schon Schön 東京 東 京 new york co ##vid @@vid - . it ' s it's fi ﬁ [ ] e1 [unused0]"
TOKENS = [*SPECIAL, *WORDS.split()]
TEXT = "Schön 東京 schön new york covid COVID it's ﬁ [E1] [unused0] co\u200bvid."
CONFIG = bert.Config(vocab_size=40, hidden_size=8, layers=1, heads=2, max_positions=64)


def numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


def write(folder, name, content):
    (folder / name).write_text(json.dumps(content))


def listed(tokens=TOKENS, **config):
    """A vocab.txt and its config, as older releases of transformers saved them."""

    def save(folder):
        (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens))
        write(folder, "tokenizer_config.json", {"do_lower_case": True} | config)

    return save


def saved(**options):
    return lambda folder: transformers.BertTokenizer(vocab=numbered(TOKENS), **options).save_pretrained(folder)


def with_added_tokens(folder):
    tokenizer = transformers.BertTokenizer(vocab=numbered(TOKENS))
    tokenizer.add_tokens(["covid", "new york"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["[E1]", "[unused0]"]})
    tokenizer.save_pretrained(folder)


def with_a_mask_that_was_added(folder):
    tokenizer = transformers.BertTokenizer(vocab=numbered(TOKENS), mask_token="<mask>")
    tokenizer.add_tokens(["covid"])
    tokenizer.save_pretrained(folder)


def with_older_added_tokens(folder):
    listed()(folder)
    write(folder, "added_tokens.json", {"[E1]": len(TOKENS) + 1, "covid": len(TOKENS)})
    write(folder, "special_tokens_map.json", {"additional_special_tokens": ["[E1]", "[unused0]"]})


def with_steps_of_its_own(folder):
    model = tokenizers.models.WordPiece(
        numbered(TOKENS), unk_token="[UNK]", continuing_subword_prefix="@@", max_input_chars_per_word=6
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.enable_padding(length=50)
    names = dict(zip(["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"], SPECIAL, strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, do_lower_case=False, **names).save_pretrained(folder)


def both(*savers):
    return lambda folder: [save(folder) for save in savers]


FORMS = {
    "usual": listed(do_basic_tokenize=True, never_split=None, strip_accents=None),
    "accents kept": listed(strip_accents=False),
    "cased without accents": listed(do_lower_case=False, strip_accents=True),
    "chinese words": listed(tokenize_chinese_chars=False),
    "tokenizer.json": saved(do_lower_case=False, strip_accents=True, tokenize_chinese_chars=False),
    "a config that overrules": both(
        saved(strip_accents=False), listed(strip_accents=None, tokenize_chinese_chars=False)
    ),
    "a stale vocab.txt": both(listed(TOKENS[::-1]), saved(strip_accents=False)),
    "other special tokens": listed(["<unk>", "<s>", *TOKENS], unk_token="<unk>", cls_token="<s>"),
    "added tokens": with_added_tokens,
    "added tokens beside a vocab.txt": both(listed(), with_added_tokens),
    "added tokens in the config": listed(added_tokens_decoder={len(TOKENS): {"content": "vid", "single_word": True}}),
    "an added mask": with_a_mask_that_was_added,
    "older added tokens": with_older_added_tokens,
    "steps of its own": with_steps_of_its_own,
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A folder with weights, and as yet no tokenizer."""
    monkeypatch.chdir(tmp_path)
    initial = bert.pretraining_model(CONFIG).graph.initializer
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in initial}
    bert.weights.save_huggingface("model", CONFIG, weights)
    (tmp_path / "text.txt").write_text(f"{TEXT}\n\n" * 8)
    return tmp_path / "model"


def their_ids(folder, **options):
    """Of the text, and of the special tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    text = tokenizer.encode(TEXT, add_special_tokens=False)
    return text, [tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.cls_token_id, tokenizer.mask_token_id]


def our_ids(vocabulary):
    return vocabulary.encode(TEXT), [vocabulary.pad, vocabulary.unk, vocabulary.cls, vocabulary.mask]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_transformers_ids_when_loaded_exported_and_prepared(form, model):
    FORMS[form](model)
    expected, loaded = their_ids(model), bert.load(model)
    vocabulary = Vocabulary.load(loaded.vocabulary, loaded.lower_case)
    assert our_ids(vocabulary) == expected
    assert vocabulary.options.are_usual == (form == "usual")

    bert.export(model, "exported", format="hf")
    assert their_ids("exported") == expected
    pair = transformers.AutoTokenizer.from_pretrained("exported")("new", "york")
    assert (pair["input_ids"][::2], pair["token_type_ids"]) == (
        [vocabulary.cls, *[vocabulary.sep] * 2],
        [0, 0, 0, 1, 1],
    )

    assert main(["bert", "prepare", "text.txt", "-o", "prepared", "--vocab-file", str(model)]) == 0
    assert np.fromfile("prepared/00000.tokens", "<u2").tolist() == expected[0] * 8
    for other in (Vocabulary.load("exported"), open_dataset("prepared", vocabulary=vocabulary).vocabulary):
        assert (other.fingerprint, our_ids(other)) == (vocabulary.fingerprint, expected)


@pytest.mark.slow
def test_a_run_keeps_the_tokenizer_to_resume_and_to_export(model):
    with_steps_of_its_own(model)
    expected, options = their_ids(model), {"sequence_length": 32, "batch_size": 2, "accumulation": 1, "held_out": 0}
    bert.pretrain("text.txt", weights=model, output="run", steps=1, **options)
    shutil.rmtree(model)
    assert list(bert.pretrain(output="run", resume=True, steps=2).updates) == [2]
    bert.export("run", "exported", format="hf")
    assert our_ids(Vocabulary.load("run")) == their_ids("exported") == expected


def test_a_bare_list_of_tokens_takes_the_weights_switches_and_a_flag_overrules_them(model):
    listed(strip_accents=False, tokenize_chinese_chars=False)(model)
    shutil.copy(model / "vocab.txt", "vocab.txt")
    for lower_case in (None, False):
        expected = their_ids(model, **{} if lower_case is None else {"do_lower_case": lower_case})
        assert our_ids(stored_vocabulary("vocab.txt", lower_case, bert.load(model), needed=True)) == expected


def test_lower_casing_can_be_taken_out_of_other_steps_and_put_back(model):
    with_steps_of_its_own(model)
    Vocabulary.load(model, lower_case=False).save_tokenizer("cased")
    assert Vocabulary.load("cased").encode("Schön ﬁ") == [TOKENS.index("Schön"), TOKENS.index("fi")]
    assert Vocabulary.load("cased", lower_case=True).fingerprint == Vocabulary.load(model).fingerprint


def test_an_answer_is_found_among_added_tokens(model):
    with_added_tokens(model)
    context, vocabulary = "[E1] COVID in New York.", Vocabulary.load(model)
    question = {"id": "q", "question": "東京", "answers": [{"text": "New York", "answer_start": 14}]}
    write(model, "squad.json", {"data": [{"paragraphs": [{"context": context, "qas": [question]}]}]})
    arrays = squad_data.features(squad_data.read_examples(model / "squad.json"), vocabulary, 16).arrays
    theirs = transformers.AutoTokenizer.from_pretrained(model)("東京", context, padding="max_length", max_length=16)
    assert arrays["input_ids"].tolist() == [theirs["input_ids"]]
    assert arrays["start_labels"] == arrays["end_labels"] == theirs.char_to_token(14, sequence_index=1)


def test_text_that_was_prepared_with_other_options_is_not_taken_in_silence(model):
    listed(strip_accents=False)(model)
    prepare("text.txt", "usual", Vocabulary(TOKENS, True))
    prepare("text.txt", "accents", Vocabulary.load(model))
    with pytest.raises(sl.Error, match="another vocabulary"):
        open_dataset("accents", vocabulary=Vocabulary(TOKENS, True))
    with pytest.warns(UserWarning, match="prepared without the tokenizer's options"):
        open_dataset("usual", vocabulary=Vocabulary.load(model))
    with pytest.warns(UserWarning, match="other options than the weights' own"):
        check_fit(open_dataset("usual").vocabulary, "usual", bert.load(model))


def test_added_tokens_that_the_weights_have_no_rows_for_are_text(model):
    listed(added_tokens_decoder={len(TOKENS) + n: {"content": f"co{n}"} for n in range(12)})(model)
    with pytest.warns(UserWarning, match="no rows for the added tokens 'co11'"):
        assert len(stored_vocabulary(None, None, bert.load(model), needed=True)) == CONFIG.vocab_size


@pytest.mark.parametrize("config", [{"word_tokenizer_type": "mecab"}, {"do_basic_tokenize": False}], ids=str)
def test_an_option_that_cannot_be_followed_is_named(config, model):
    listed(**config)(model)
    with pytest.warns(UserWarning, match=f"tokenizer_config.json sets {next(iter(config))}"):
        Vocabulary.load(model)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tokenizer_config.json", {"strip_accents": "maybe"}, "strip_accents"),
        ("tokenizer_config.json", {"mask_token": "<absent>"}, "needs the tokens '<absent>'"),
        ("tokenizer_config.json", {"mask_token": 4}, "must be text"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"one": {"content": "a"}}}, "not as transformers writes"),
        ("tokenizer.json", {"normalizer": {"type": "Unheard"}}, "tokenizer.json: .*not a tokenizer"),
        ("tokenizer.json", {"normalizer": 3}, "tokenizer"),
        ("tokenizer.json", {"added_tokens": [3]}, "tokenizer.json is not as"),
    ],
)
def test_a_bad_setting_is_refused(name, change, message, model):
    saved()(model)
    write(model, name, json.loads((model / name).read_text()) | change)
    with pytest.raises(sl.Error, match=message):
        Vocabulary.load(model)


def test_saving_over_another_tokenizer_leaves_none_of_its_options(model):
    saved(strip_accents=False, tokenize_chinese_chars=False)(model)
    vocabulary = Vocabulary(TOKENS, True)
    vocabulary.save_tokenizer(model)
    assert their_ids(model) == our_ids(vocabulary)
    assert Vocabulary.load(model).fingerprint == vocabulary.fingerprint


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "google-bert/bert-base-multilingual-cased"])
def test_a_published_tokenizer_gives_transformers_ids_with_any_switches(name, hub, tmp_path):
    published = hub(name, ["config.json", "vocab.txt", "tokenizer*.json"])
    switches = {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False}
    transformers.AutoTokenizer.from_pretrained(published, **switches).save_pretrained(tmp_path)
    assert their_ids(tmp_path) != their_ids(published)
    for folder in (published, tmp_path):
        assert our_ids(Vocabulary.load(folder)) == their_ids(folder)
