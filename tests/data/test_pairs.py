import pytest

import stageline as sl
from stageline.data.pairs import read_pairs

PAIRS = [('Say "hi"', "hi"), ("café", "coffee")]


def read(tmp_path, text, *fields):
    (tmp_path / "pairs").write_text(text)
    return read_pairs(tmp_path / "pairs", *fields)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ('Say "hi"\thi\ncafé\tcoffee', ()),
        ('\ufeffSay "hi" \thi\t\t\r\n\t\r\ncafé\tcoffee\t\t\r\n', ()),
        ('Input\tTarget\nSay "hi"\thi\nInput\tTarget\ncafé\tcoffee\n', ()),
        ('id\tanswer\tquestion\n1\thi\t"Say ""hi"""\n2\tcoffee\tcafé\n', ()),
        ('"en"\t"fr"\n"hi"\t"Say ""hi"""\n"coffee"\t"café"\n', ("fr", "en")),
        ('{"input": "Say \\"hi\\"", "target": "hi"}\n\n{"source": "café", "output": "coffee", "id": 2}', ()),
        ('{"a": "Say \\"hi\\"", "b": "hi"}\n{"a": "café", "b": "coffee"}', ("a", "b")),
    ],
)
def test_forms(tmp_path, text, fields):
    assert read(tmp_path, text, *fields) == PAIRS


def test_quotes_are_text_unless_a_spreadsheet_needed_them(tmp_path):
    assert read(tmp_path, '"Go"\t"Va"\nNo\tNon\n') == [('"Go"', '"Va"'), ("No", "Non")]
    assert read(tmp_path, '"Go\tVa\nNo"\tNon\n"a\tb\n')[0] == ('"Go', "Va")
    assert read(tmp_path, '"two\nlines"\tb\n') == [("two\nlines", "b")]


@pytest.mark.parametrize(
    ("text", "fields", "message"),
    [
        ("a,b\n", (), "line 1: expected an input and a target with a tab"),
        ("a\tb\nc\n", (), "line 2: expected 2 columns between tabs, not 1"),
        ("a\tb\nc\td\te\n", (), "line 2: expected 2 columns between tabs, not 3"),
        ("a\tb\tc\n", (), "line 1: there is no field with a usual name for the input.*--input-field"),
        ("a\tb\n\tc\n", (), "line 2: the input is empty"),
        ("a\tb\n", ("a", "c"), "no field 'c' among 'a', 'b'"),
        ('{"input": "a", "question": "b", "target": "c"}', (), "more than one field"),
        (
            '{"input": "a", "target": "b"}\n{"input": "a", "target": 1}',
            (),
            "line 2: expected text in the field 'target'",
        ),
        ('{"input": "a", "target": "b"}\n[]', (), "line 2: expected an object"),
    ],
)
def test_mistakes(tmp_path, text, fields, message):
    with pytest.raises(sl.Error, match=message):
        read(tmp_path, text, *fields)
