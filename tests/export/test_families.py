"""Each family's exported step follows its session, with dropout on and at changing sizes."""

import pytest
import torch
from core.test_families import FAMILIES, Scored
from export.stock import follow

import stageline as sl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240), pytest.mark.filterwarnings("ignore")]


class Dropping(Scored):
    """Some families have no dropout of their own."""

    def forward(self, *inputs):
        hidden = self.model(**dict(zip(self.names, inputs, strict=True)))[0]
        return (torch.nn.functional.dropout(hidden, 0.2) + 1).sin().mean()


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("family", FAMILIES)
def test_ten_updates(tmp_path, family, dynamo):
    torch.manual_seed(0)
    make, inputs = FAMILIES[family]
    module, path, is_text = Dropping(make(), list(inputs)).train(), tmp_path / "model.onnx", "input_ids" in inputs
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    axes = range(2 if is_text or (family == "recurrent" and not dynamo) else 1)  # dynamo fixes an LSTM's length
    how = {"input_names": list(inputs), "output_names": ["loss"], "verbose": False}
    if dynamo:
        how["dynamic_shapes"] = ((dict.fromkeys(axes, torch.export.Dim.AUTO),) * len(inputs),)
    else:
        labels = {name: ["batch", "target" if "decoder" in name else "length"] for name in inputs}
        how["dynamic_axes"] = {name: dict(zip(axes, labels[name], strict=False)) for name in inputs}
        how |= {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(module, tuple(inputs.values()), path, dynamo=dynamo, **how)

    def batch(step):
        rows = torch.arange([2, 3, 1, 5][step % 4]).add(step) % 2
        return {
            name: x[rows][:, : x.shape[1] - step % 3] if len(axes) > 1 else x[rows] + step / 9
            for name, x in inputs.items()
        }

    with sl.Session(path, loss="loss", optimizer=sl.optim.SGD(0.1, momentum=0.5, max_grad_norm=0.5), seed=3) as session:
        stock = follow(session, tmp_path / "step", map(batch, range(10)), 5e-5)
    assert "seed" in stock.manifest["hyperparameters"]
