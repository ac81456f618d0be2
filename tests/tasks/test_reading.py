"""Tables and images as people have them. Nothing here needs transformers."""

import io
import json

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers

import stageline as sl
from stageline.data.chat import ChatTemplate
from stageline.data.images import open_image
from stageline.tasks.kinds import TASKS
from stageline.tasks.reading.cells import as_numbers
from stageline.tasks.reading.published import Published
from stageline.tasks.reading.table import Table
from stageline.tasks.settings import TaskSettings

WORDS = ["?", "a", "good", "bad", "film", "book", "very", "so"]
TEXTS, LABELS = ["a good film", "a bad film", "so very good", "a bad book", "a good book"], ["up", "down"] * 2 + ["up"]
CLEAN = [(text, label) for text, label in zip(TEXTS, LABELS, strict=True)]


@pytest.fixture
def task(tmp_path):
    """Makes one for a model of words, or of images, that has read this data."""

    def make(data, name="classify", images=False, **settings):
        b, folder = sl.Builder(), tmp_path / "model"
        x = b.input("x", "float32", ["n", 3, 4, 4]) if images else b.input("input_ids", "int64", ["n", "length"])
        folder.mkdir(exist_ok=True)
        (folder / "model.onnx").write_bytes(b.model({"features": x.astype("float32") * 2}).SerializeToString())
        backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        backend.save(str(folder / "tokenizer.json"))
        model, table = Published(folder), Table(data)
        made = TASKS[name](model, model.graphs()[1], TaskSettings(**TaskSettings.read(settings), task=name), {})
        made.learn(table)
        return made, table

    return make


def read(task, table):
    examples = task.examples(table)
    return [(" ".join(WORDS[n] for n in x.input.ids), task.labels[x.target]) for x in examples]


def lines(header, form, end="\n"):
    return header + "".join(form.format(text=text, label=label, n=n) + end for n, (text, label) in enumerate(CLEAN))


FILES = {
    "plain.csv": lines("text,label\n", "{text},{label}").encode(),
    "excel.csv": lines("Review;Sentiment;\r\n", '"{text}"; {label} ;', "\r\n").encode("utf-8-sig") + b";;\r\n",
    "unicode.txt": lines("LABEL\tText\n", "{label}\t{text}").encode("utf-16"),
    "pandas.csv": lines(",what was said,verdict\n", "{n},{text},{label}").encode(),
    "headless.tsv": lines("", "{label}\t{text}").encode(),
    "titled.csv": lines("Reviews of May,\n,\ntext,label\n", "{text},{label}").encode(),
    "more.csv": lines("id,author,text,date,category\n", "{n},N{n},{text},2024-01-0{n},{label}").encode(),
    "rows.jsonl": lines("", '{{"sentence": "{text}", "class": "{label}"}}').encode(),
    "list.json": json.dumps([{"text": text, "label": label} for text, label in CLEAN], indent=2).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_it_is_saved_gives_the_clean_rows(name, task, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(*task(tmp_path / name)) == CLEAN


def test_parquet_has_its_classes_by_name_and_python_has_three_forms(task, tmp_path):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["up", "down"]}}}}
    table = pyarrow.table({"text": TEXTS, "label": [0, 1, 0, 1, 0]}, metadata={"huggingface": json.dumps(features)})
    parquet.write_table(table, tmp_path / "t.parquet")
    columns = {"text": TEXTS, "label": np.array(LABELS)}
    for data in (tmp_path / "t.parquet", columns, pyarrow.table(columns), json.loads(FILES["list.json"])):
        assert read(*task(data)) == CLEAN


def test_columns_in_doubt_are_asked_for(task):
    data = {"first": TEXTS, "second": TEXTS[::-1], "kind": LABELS, "mood": LABELS[::-1]}
    with pytest.raises(sl.Error, match="is the text\\? Say so with --text-column"):
        task(data)
    with pytest.raises(sl.Error, match="is the label\\? Say so with --label-column"):
        task(data, text_column="first")
    with pytest.raises(sl.Error, match="no column 'third'. Its columns are 'first'"):
        task(data, text_column="third")
    assert read(*task(data, text_column="First", label_column="KIND")) == CLEAN


def test_faults_are_counted_with_their_rows_as_a_spreadsheet_shows_them(task, tmp_path):
    (tmp_path / "d.csv").write_text(
        'text,label\n"a\ngood",up\n\n,up\na film,\nso bad,odd\na very very good film,up\n ,up\n'
    )
    made, table = task({"text": TEXTS, "label": LABELS}, max_length=4)[0], Table(tmp_path / "d.csv")
    assert read(made, table) == [("a good", "up"), ("a very very good", "up")]
    with pytest.warns(UserWarning):
        assert [line.partition(": ")[2] for line in table.report()] == [
            "2 of 6 have an empty 'text', and are left out: row 4, row 8.",
            "1 of 6 has more than 4 tokens, and is cut short: row 7.",
            "1 of 6 has no label, and is left out: row 5.",
            "1 of 6 has a label that the training data lacks, and is left out: row 6 ('odd').",
        ]


@pytest.mark.parametrize(
    ("cells", "labels", "several"),
    [
        ([10, "2", 2.0, "10.0", " 2 "], ["2", "10"], False),
        ([True, "FALSE", "true", False, "True"], ["false", "true"], False),
        (["NA", "none", "NA", "none", "NA"], ["NA", "none"], False),
        (["Art, design", "Law", "Law", "Art, design", "Law"], ["Art, design", "Law"], False),
        (["a, b", "b", "a", "b,c", "c"], ["a", "b", "c"], True),
        (["['a', 'b']", "[]", "['b']", '["a"]', "['a']"], ["a", "b"], True),
    ],
)
def test_labels(cells, labels, several, task):
    made, _ = task({"text": TEXTS, "label": cells})
    assert (made.labels, made.several) == (labels, several)


def test_columns_of_zeros_and_ones_are_several_labels(task):
    made, table = task({"text": TEXTS, "rude": [0, 1, 0, 1, 1], "spam": ["1", "1", "0", "0", "1"]})
    assert made.labels == ["rude", "spam"]
    assert [x.target.tolist() for x in made.examples(table)] == [[0, 1], [1, 1], [0, 0], [1, 0], [1, 1]]


def test_numbers():
    assert as_numbers(["3,5", "1,250", "-2", "n/a", None], "x") == [3.5, 1.25, -2, None, None]
    assert as_numbers(["1,250.5", "2,000", 7], "x") == [1250.5, 2000, 7]
    assert as_numbers(["(3)", "2.5-", "1 200.5", "1'000", "\uff11\uff12", "1 2"], "x") == [
        -3,
        -2.5,
        1200.5,
        1000,
        12,
        None,
    ]
    assert as_numbers(["1.200,5", "1\u00a0200,25", "0,5"], "x") == [1200.5, 1200.25, 0.5]
    with pytest.raises(sl.Error, match="'1,250' may mark decimals or thousands"):
        as_numbers(["1,250", "3"], "x")


def test_names_of_groups_above_the_header(tmp_path):
    (path := tmp_path / "d.csv").write_text("Details,,Values\nid,review,stars\n1,Good,5\n2,Bad,1\n")
    assert Table(path).cells("review") == ["Good", "Bad"]


def test_pairs_that_are_not_all_matches_are_refused_for_embed(task):
    with pytest.raises(sl.Error, match="takes every pair for a match"):
        task({"sentence1": TEXTS, "sentence2": TEXTS, "label": [0, 1, 0, 1, 0]}, "embed")


def test_a_folder_of_images_with_a_broken_one(task, tmp_path):
    for name in ("cats/a.PNG", "cats/deep/b.jpg", "dogs/c.png", "dogs/d.png"):
        (tmp_path / "d/train" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 5), 200).save(tmp_path / "d/train" / name)
    (broken := tmp_path / "d/train/dogs/d.png").write_bytes(broken.read_bytes()[:45])
    (tmp_path / "d/train/dogs/Thumbs.db").write_bytes(b"\0")
    made, table = task(tmp_path / "d/train", images=True)
    assert [(x.input.name, made.labels[x.target]) for x in made.examples(table)] == [
        ("a.PNG", "cats"),
        ("b.jpg", "cats"),
        ("c.png", "dogs"),
    ]
    with pytest.warns(UserWarning, match="1 of 4 has an image that is missing or cannot be read.*dogs/d.png"):
        table.report()
    with pytest.raises(sl.Error, match="holds the parts 'train', and not classes"):
        Table(tmp_path / "d")
    (tmp_path / "d/list.csv").write_text("file,label\ntrain/cats/a.PNG,x\ntrain/dogs/c.png,y\n")
    made, table = task(tmp_path / "d/list.csv", images=True)
    assert made.batch(made.examples(table), [], training=False)["x"].shape == (2, 3, 4, 4)


def test_an_image_is_read_as_a_viewer_shows_it():
    def stored(image, **how):
        image.save(file := io.BytesIO(), "PNG", **how)
        return file.getvalue()

    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    assert open_image(stored(Image.new("RGB", (4, 2)), exif=exif)).size == (2, 4)
    assert open_image(stored(Image.fromarray(np.full((2, 2), 0x8000, np.uint16))), "L").getpixel((0, 0)) == 128


def test_a_chat_template_marks_each_answer_and_stays_in_its_sandbox():
    text = "{% for m in messages %}[{{ m.role }}]{% generation %}{{ m.content }}.{% endgeneration %}{% endfor %}"
    template = ChatTemplate(text + "{{ '[assistant]' if add_generation_prompt }}", {})
    turns = [{"role": role, "content": x} for role, x in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    whole, spans = template.with_answers(turns)
    assert [whole[start:end] for start, end in spans] == ["b.", "d."]
    with pytest.raises(sl.Error, match="unsafe"):
        ChatTemplate("{{ messages.append(1) }}", {}).text(turns)
