import struct

import ml_dtypes
import numpy as np
import pytest
from data.tensorflow_files import VALUE, described, graph, node, slice_key, table, write_checkpoint, write_saved_model
from data.wire import checksum, field, mutations, varint

from stageline import Error
from stageline.data.tensorflow import read_tensors
from stageline.data.tensorflow.table import _decompress

RNG = np.random.default_rng(0)
NUMBERS = {
    "dense/kernel": RNG.normal(size=(200, 3)).astype(np.float32),
    "dense/bias": RNG.normal(size=3),
    "half": RNG.normal(size=(2, 3, 4)).astype(np.float16),
    "brain": RNG.normal(size=(5, 4)).astype(ml_dtypes.bfloat16),
    "global_step": np.array(7),
    "flags": np.array([True, False, True]),
    "nothing": np.zeros((0, 3), np.float32),
}
TENSORS = NUMBERS | {"words": np.array([b"one", b"", b"x" * 300], object)}


def plain(tensors):
    return {name: (array.dtype, array.shape, array.tolist()) for name, array in tensors.items()}


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("shards", [1, 3])
def test_checkpoint_layouts(tmp_path, shards, sliced, compressed):
    prefix = write_checkpoint(tmp_path / "model", TENSORS, shards=shards, sliced=sliced, compressed=compressed)
    assert plain(read_tensors(prefix)) == plain(TENSORS)


def test_a_big_endian_checkpoint(tmp_path):
    values = np.float32([1.5, -2])
    write_checkpoint(tmp_path / "m", {"w": values.byteswap()}, edit=lambda rows: rows.update({b"": b"\x08\1\x10\1"}))
    assert read_tensors(tmp_path)["w"].tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (b"\x09\x04ab\x0d\x02", b"ababababa"),  # a one-byte distance, running into its own output
        (b"\x05\x08abc\x07\x03\0\0\0", b"abcab"),  # a four-byte distance
        (b"\x64\xf0\x63" + b"z" * 100, b"z" * 100),  # a literal with its length after the tag
        (b"\xb0\x02\xf4\x2b\x01" + b"abcd".ljust(300) + b"\x21\x2c", b"abcd".ljust(300) + b"abcd"),  # distance 300
    ],
    ids=range(4),
)
def test_snappy_elements(stream, expected):
    assert _decompress(stream) == expected


@pytest.mark.parametrize(("stream", "message"), [(b"\xff\xff\xff\xff\x0f\0a", "claims"), (b"\x09\x04ab", "corrupt")])
def test_snappy_that_holds_less_than_it_claims(stream, message):
    with pytest.raises(ValueError, match=message):
        _decompress(stream)


@pytest.mark.parametrize(
    "name", ["", "my model.v1-5", "my model.v1-5.index", "my model.v1-5.meta", "my model.v1-5.data-00001-of-00002"]
)
def test_any_file_stands_for_its_checkpoint(tmp_path, name):
    write_checkpoint(tmp_path / "my model.v1-5", TENSORS, shards=2)
    (tmp_path / "my model.v1-5.meta").write_bytes(b"a graph")
    (tmp_path / "._my model.v1-5.index").write_bytes(b"a resource fork")
    assert plain(read_tensors(str(tmp_path / name))) == plain(TENSORS)


@pytest.mark.parametrize(
    ("stated", "step"),
    [
        (None, 100),
        ("é.ckpt-20", 20),
        (r"/gone/\303\251.ckpt-20", 20),
        (r"C:\\runs\\é.ckpt-9", 9),
        ("gs://bucket/é.ckpt-9", 9),
        ("é.ckpt-500", 100),
    ],
)
def test_a_folder_gives_its_stated_or_newest_checkpoint(tmp_path, stated, step):
    for each in (9, 20, 100):
        write_checkpoint(tmp_path / f"é.ckpt-{each}", {"step": np.array(each)})
    if stated:
        text = f'model_checkpoint_path: "{stated}"\r\nall_model_checkpoint_paths: "é.ckpt-100"\r\n'
        (tmp_path / "checkpoint").write_bytes(text.encode())
        assert read_tensors(tmp_path / "checkpoint")["step"] == step
    assert read_tensors(tmp_path)["step"] == step


def test_a_folder_with_no_model_or_several(tmp_path):
    with pytest.raises(Error, match="no TensorFlow checkpoint"):
        read_tensors(tmp_path)
    write_checkpoint(tmp_path / "one", TENSORS)
    write_checkpoint(tmp_path / "two", TENSORS)
    with pytest.raises(Error, match="several models: 'one.index', 'two.index'"):
        read_tensors(tmp_path)
    (tmp_path / "one.index").unlink()
    with pytest.raises(Error, match="one.index: No such file"):
        read_tensors(tmp_path / "one")


def test_an_index_alone_can_be_listed(tmp_path):
    write_checkpoint(tmp_path / "model", TENSORS, sliced=True, names={})
    (tmp_path / "model.data-00000-of-00001").unlink()
    tensors = read_tensors(tmp_path)
    assert "half" in tensors
    assert {name: tensors.stored[name].shape for name in TENSORS} == {n: t.shape for n, t in TENSORS.items()}
    with pytest.raises(Error, match="model.data-00000-of-00001: No such file"):
        tensors["half"]


def test_the_object_graph_names_variables(tmp_path):
    write_checkpoint(tmp_path / "ckpt-1", {f"a/b{VALUE}": np.float32([1])}, names={f"a/b{VALUE}": "dense/bias"})
    assert read_tensors(tmp_path).stored[f"a/b{VALUE}"].variable_name == "dense/bias"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (described("float32", [2**28]) + field(5, 2**30), "data-00000-of-00001, offset 0: 'w' takes 1073741824 bytes"),
        (described("float32", [2**40, 2**40]), "beyond this machine's memory"),
        (described("float32", [-1]), "impossible shape"),
        (described("float32", [2]) + field(5, 4), r"index, offset 0: 'w' has 4 bytes, which is not float32\[2\]"),
        (described("float32", [1]) + field(4, -4) + field(5, 4), "offset -4"),
        (described("float32", [1]) + field(5, 4), "data-00000-of-00001, offset 0: 'w' fails its checksum"),
        (field(1, 21), "type 21, which is not supported"),
        (described("float32", [6]) + field(7, field(1, field(2, 5))), r"lacks its slice \[\(0, 5\)\]"),
        (described("float32", [6]) + field(7, field(1, field(2, 2))), "do not add up"),
    ],
    ids=range(9),
)
def test_a_bad_entry_is_named(tmp_path, entry, message):
    write_checkpoint(tmp_path / "m", {"w": np.ones(6, "f")}, sliced=True, edit=lambda rows: rows.update({b"w": entry}))
    with pytest.raises(Error, match=message):
        read_tensors(tmp_path)["w"]


def test_overlapping_slices_are_refused(tmp_path):
    def overlap(rows):
        rows[slice_key("w", [(1, 4)])] = rows[slice_key("w", [(2, 4)])]
        rows[b"w"] = rows[b"w"].replace(field(1, 2) + field(2, 4), field(1, 1) + field(2, 4))

    write_checkpoint(tmp_path / "m", {"w": np.ones(6, "f")}, sliced=True, edit=overlap)
    with pytest.raises(Error, match="overlaps"):
        read_tensors(tmp_path)["w"]


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_damage_to_a_checkpoint_is_caught_or_harmless(tmp_path, suffix):
    tensors = TENSORS | {"dense/kernel": np.ones((2, 3), "f")}
    write_checkpoint(tmp_path / "m", tensors, sliced=True, compressed=True)
    path = tmp_path / f"m.{suffix}"
    for content in mutations(path.read_bytes(), 300):
        path.write_bytes(content)
        try:
            assert plain(read_tensors(tmp_path / "m")) == plain(tensors)
        except Error as error:
            assert f"{path}, offset" in str(error)


def outcome(path):
    try:
        return type(dict(read_tensors(path)))
    except Error:
        return Error


def test_damage_under_a_valid_checksum_is_never_a_crash(tmp_path):
    rows, outcomes = {}, set()
    write_checkpoint(tmp_path / "m", TENSORS, sliced=True, names={"half": "h"}, edit=rows.update)
    for key, value in rows.items():
        for content in mutations(value, 20):
            (tmp_path / "m.index").write_bytes(table(rows | {key: content}))
            outcomes.add(outcome(tmp_path / "m"))
    for compressed in (False, True):
        whole = table(rows, compressed, rows_per_block=100)
        size = next(end for end in range(5, len(whole)) if checksum(whole[:end]) == whole[end : end + 4])
        for block in mutations(whole[:size], 200):
            block = block.ljust(size, b"\0")
            (tmp_path / "m.index").write_bytes(block + checksum(block) + whole[size + 4 :])
            outcomes.add(outcome(tmp_path / "m"))
    assert outcomes == {dict, Error}


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("float32", field(5, struct.pack("<4f", 1, 2, 3, 4)), [1, 2, 3, 4]),
        ("float32", field(5, 1.5) + field(5, 2.5), [1.5, 2.5, 2.5, 2.5]),
        ("float32", b"", [0, 0, 0, 0]),
        ("float64", field(6, struct.pack("<d", 0.1)), [0.1] * 4),
        ("float16", field(13, varint(0x3C00) + varint(0xC000)), [1, -2, -2, -2]),
        ("bfloat16", field(13, 0xBF80), [-1] * 4),
        ("int32", field(7, -3), [-3] * 4),
        ("int64", field(10, 2**40), [2**40] * 4),
        ("bool", field(11, 0) + field(11, 1), [False, True, True, True]),
        ("object", field(8, b"a") + field(8, b"b\0"), [b"a", b"b\0", b"b\0", b"b\0"]),
    ],
    ids=range(10),
)
def test_constants_that_list_their_values(tmp_path, dtype, values, expected):
    (tmp_path / "g.pb").write_bytes(node("c", "Const", tensor=described(dtype, [2, 2]) + values))
    assert plain(read_tensors(tmp_path)) == plain({"c": np.array(expected, dtype).reshape(2, 2)})


def test_a_partitioned_variable_is_joined_in_a_frozen_graph(tmp_path):
    whole = np.arange(10, dtype="f").reshape(2, 5)
    parts = graph({"w/part_0": whole[:, :3], "w/part_1": whole[:, 3:], "axis": np.array(1, np.int32)})
    (tmp_path / "g.pb").write_bytes(parts + node("w", "ConcatV2", "w/part_0/read", "w/part_1/read", "axis"))
    tensors = read_tensors(tmp_path)
    assert set(tensors) == {"w", "axis"}
    assert tensors["w"].tolist() == whole.tolist()


def test_constants_inside_functions(tmp_path):
    constant = node("c", "Const", tensor=described("float32", []) + field(5, 2.0))
    (tmp_path / "g.pb").write_bytes(node("call", "PartitionedCall") + field(2, field(1, b"\x1a" + constant[1:])))
    assert read_tensors(tmp_path)["c"] == 2


@pytest.mark.parametrize("name", ["", "17", "17/saved_model.pb"])
@pytest.mark.parametrize("kind", ["constants", "variables"])
def test_saved_models(tmp_path, kind, name):
    write_saved_model(tmp_path / "3")
    write_saved_model(tmp_path / "17", **{kind: NUMBERS})
    assert plain(read_tensors(tmp_path / name)) == plain(NUMBERS)


FIRST = graph({"first": np.ones(50, "f")})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.pb", b"", "offset 0: not a TensorFlow graph"),
        ("g.pb", b"Just some text.", "offset 0"),
        ("g.pb", FIRST + b"\x0a", f"offset {len(FIRST)}: this is not a whole GraphDef"),
        ("g.pb", b'node {\n  name: "a"\n}', "text graphs"),
        ("g.pb", node("c", "Const", tensor=described("float32", [2**30])), "offset 4: the constant 'c' claims"),
        ("g.pb", node("c", "Const", tensor=described("float32", [2]) + field(4, b"abc")), "'c' has 3 bytes"),
        ("g.pb", node("c", "Const", tensor=described("float32", []) + field(5, 1.0) * 2), "lists 2 values"),
        ("m.h5", b"\x89HDF\r\n", "HDF5"),
        ("m.ckpt", table({b"": b""}), "before TensorFlow 0.12"),
        ("m.index", FIRST, "the footer of a checkpoint index is missing"),
        ("m.index", table({b"key": b"value"}), "no checkpoint header"),
        ("m.index", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("g.pb", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=range(13),
)
def test_a_wrong_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=f"{name}.*{message}"):
        dict(read_tensors(tmp_path / name))


def test_damage_to_a_graph_is_never_a_crash(tmp_path):
    part = np.ones((2, 2), "f")
    content = graph({"w/part_0": part, "w/part_1": part, "axis": np.array(1, np.int32)})
    content += node("w", "ConcatV2", "w/part_0/read", "w/part_1", "axis")
    content += node("listed", "Const", tensor=described("float16", [3]) + field(13, 1))
    outcomes = set()
    for changed in mutations(content, 1000):
        (tmp_path / "g.pb").write_bytes(changed)
        outcomes.add(outcome(tmp_path / "g.pb"))
    assert outcomes == {dict, Error}


@pytest.mark.parametrize("name", ["regression_frozen.pb", "regression_model.index"])
def test_real_regression(shared, name):
    tensors = read_tensors(shared(f"tf_frozen/{name}"))
    assert [tensors["W"].item(), tensors["b"].item()] == pytest.approx([0.21396178, 1.0495254])


@pytest.mark.parametrize(("name", "count"), [("tf_frozen/gru_frozen.pb", 132), ("tf_checkpoint_tiny_bert", 139)])
def test_every_real_tensor_is_read(shared, name, count):
    tensors = read_tensors(shared(name))
    assert len(tensors) == count
    assert all(tensors[key].shape == stored.shape for key, stored in tensors.stored.items())


def test_googles_own_index(shared):
    tensors = read_tensors(shared("tf_index_bert_base"))
    assert len(tensors) == 206
    assert tensors.stored["bert/embeddings/word_embeddings"].shape == (21128, 768)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r"), ("utf-16", "\r\n")])
def test_a_state_file_in_any_form_names_a_checkpoint_in_its_own_folder(tmp_path, encoding, end):
    write_checkpoint(tmp_path / "run" / "best" / "m", {"step": np.array(1)})
    write_checkpoint(tmp_path / "other", {"step": np.array(2)})

    def read(prefix):
        text = f'model_checkpoint_path: "{prefix}"{end}all_model_checkpoint_paths: "x"{end}'
        (tmp_path / "run" / "checkpoint").write_bytes(text.encode(encoding))
        return read_tensors(tmp_path / "run")["step"]

    assert read("best/m") == read(tmp_path / "run" / "best" / "m") == 1
    for prefix in ("../other", tmp_path / "other"):
        with pytest.raises(Error, match="outside its folder"):
            read(prefix)


def test_parts_cannot_claim_more_than_a_graph_holds(tmp_path):
    parts = b"".join(node(f"w/part_{n}", "Const", tensor=described("bool", [2**30])) for n in range(3))
    joined = node("w", "ConcatV2", "w/part_0", "w/part_1", "w/part_2", "axis")
    (tmp_path / "g.pb").write_bytes(parts + graph({"axis": np.array(0, np.int32)}) + joined)
    with pytest.raises(Error, match="more than a graph can hold|beyond this machine's memory"):
        read_tensors(tmp_path)["w"]
