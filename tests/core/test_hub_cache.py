"""Models whose external data lies in Hugging Face's cache, as huggingface_hub itself lays that out."""

import hashlib

import numpy as np
import onnx
import pytest
from oracles import assert_close, normal

import stageline as sl
from stageline.compat import popart

shared_blobs = pytest.importorskip("huggingface_hub.utils._shared_blobs")

X, KERNEL = normal(2, 32), normal(32, 32)


def cached(cache, shared, folder="snapshots/main"):
    """A snapshot of links to the repository's blobs. Those of the `shared` files link on, to the store of all."""
    b = popart.Builder()
    x, kernel = b.addInputTensor(popart.TensorInfo("FLOAT", [2, 32]), "x"), b.addInitializedInputTensor(KERNEL)
    b.addOutputTensor(b.aiOnnx.matmul([x, kernel]))
    model = onnx.load_from_string(b.getModelProto())
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(KERNEL, kernel))
    snapshot, blobs = cache / "models--a--b" / folder, cache / "models--a--b" / "blobs"
    snapshot.mkdir(parents=True), blobs.mkdir()
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="data")
    for file in list(snapshot.iterdir()):
        digest, size = hashlib.sha256(file.read_bytes()).hexdigest(), file.stat().st_size
        file.symlink_to(file.rename(blobs / digest))
        if file.name in shared:
            assert shared_blobs.publish_blob_to_shared_store(
                blob_path=str(blobs / digest),
                xet_hash=digest,
                cache_dir=str(cache),
                expected_size=size,
                replace_existing=False,
            )
    return snapshot / "model.onnx"


@pytest.mark.parametrize("folder", ["snapshots/main", "snapshots/main/onnx"])
@pytest.mark.parametrize("shared", [[], ["data"], ["model.onnx"], ["model.onnx", "data"]], ids=str)
def test_either_file_may_be_in_the_shared_store(tmp_path, shared, folder):
    path = cached(tmp_path, shared, folder)
    with sl.Session(path) as session:
        assert_close(*session.run({"x": X}).values(), X @ KERNEL)
    assert popart.Builder(str(path)).getTensorShape("x") == [2, 32]


def test_a_link_out_of_the_cache_is_still_refused(tmp_path):
    path, elsewhere = cached(tmp_path / "one", ["data"]), cached(tmp_path / "other", ["data"])
    np.zeros(32 * 32, np.float32).tofile(tmp_path / "one" / "token")
    for target in (elsewhere.with_name("data"), tmp_path / "one" / "token"):
        path.with_name("data").unlink()
        path.with_name("data").symlink_to(target)
        with pytest.raises(sl.Error, match="outside the model's folder"):
            sl.Session(path)
        with pytest.raises(popart.popart_exception, match="outside its folder"):
            popart.Builder(str(path))
