"""Text from tables that pyarrow and the csv module wrote, and sources blended by weight."""

import csv
import io

import numpy as np
import pyarrow
import pytest
from pyarrow import ipc, parquet
from xopen import xopen

import stageline as sl
from stageline.data.blending import Blend
from stageline.data.tables import find_corpus_files, read_documents

TEXTS = ["One, two; three.", 'She said "no".\nThen she left.', "Él llegó.", *(f"Row {n}." for n in range(700))]
TABLE = pyarrow.table({"id": range(len(TEXTS) + 1), "body": [*TEXTS, None]})


@pytest.mark.parametrize("form", ["parquet", "zstd parquet", "arrow file", "arrow stream"])
def test_columnar_files_are_known_by_their_content(form, tmp_path):
    path = tmp_path / "table"
    if "parquet" in form:
        parquet.write_table(TABLE, path, row_group_size=300, compression="zstd" if "zstd" in form else "snappy")
    else:
        with (ipc.new_file if form == "arrow file" else ipc.new_stream)(path, TABLE.schema) as writer:
            writer.write_table(TABLE, 300)
    assert list(read_documents(path, "body")) == TEXTS
    with pytest.raises(sl.Error, match="no column 'text' among .*id.*body"):
        list(read_documents(path, "text"))
    with pytest.raises(sl.Error, match="row 1: expected text"):
        list(read_documents(path, "id"))


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv.zst", ";"), ("a.tsv", "\t"), ("a.txt", ",")])
def test_separated_values(name, delimiter, tmp_path):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "Body"), *enumerate(TEXTS)])
    with xopen(tmp_path / name, "wb") as file:
        file.write(text.getvalue().encode("utf-8-sig"))
    assert list(read_documents(tmp_path / name, "body")) == TEXTS
    with pytest.raises(sl.Error, match="no column 'text'"):
        list(read_documents(tmp_path / name, "text"))


def test_prose_with_commas_is_no_table(tmp_path):
    (tmp_path / "a.txt").write_text("Well, then\nYes, sir\nNo, madam\nSo, what\nAh, well\n")
    assert read_documents(tmp_path / "a.txt", "text") is None


def test_damage_is_reported_with_the_file_and_row(tmp_path):
    path = tmp_path / "a.parquet"
    parquet.write_table(TABLE, path, row_group_size=300)
    whole, start = path.read_bytes(), parquet.read_metadata(path).row_group(1).column(1).data_page_offset
    for content, row in [(whole[:-50], 1), (whole[:start] + b"\xff" * 40 + whole[start + 40 :], 301)]:
        path.write_bytes(content)
        with pytest.raises(sl.Error, match=f"a.parquet, row {row}: the Parquet file is truncated or corrupt"):
            list(read_documents(path, "body"))
    for content, message in [('id,text\n1,a\n2,"b\n3,c\n', "quotes"), ("id,text\n1,a\n2,b, c\n", "expected 2 col")]:
        (tmp_path / "a.csv").write_text(content)
        with pytest.raises(sl.Error, match=f"a.csv, line 3: .*{message}"):
            list(read_documents(tmp_path / "a.csv", "text"))


def test_the_notes_beside_published_tables_are_not_text(tmp_path):
    parquet.write_table(TABLE, tmp_path / "a.parquet")
    (tmp_path / "README.md").write_text("A data set.")
    assert find_corpus_files(tmp_path) == [tmp_path / "a.parquet"]


class Counting:
    def __init__(self, first, size):
        self.first, self.rows_per_epoch = first, size

    def rows(self, start, count):
        return {"x": self.first + np.arange(start, start + count)[:, None]}


def test_each_source_gives_its_share_in_order_wherever_the_reading_starts():
    blend = Blend([Counting(0, 5), Counting(1000, 500)], [3, 1])
    x = blend.rows(0, 400)["x"][:, 0]
    assert x[x < 1000].tolist() == list(range(300)) and x[x >= 1000].tolist() == list(range(1000, 1100))
    assert blend.rows(123, 7)["x"][:, 0].tolist() == x[123:130].tolist()
    with pytest.raises(sl.Error, match="Each of the 2 sources needs a weight"):
        Blend(blend.sources, [1])
