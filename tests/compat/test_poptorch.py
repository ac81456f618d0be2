"""PopTorch programs give what plain PyTorch gives."""

import collections
import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import stageline as sl
from stageline.compat import poptorch
from stageline.compat.poptorch import OutputMode

pytestmark = pytest.mark.timeout(240)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x, y=None):
        out = self.second(self.first(x).tanh())
        return out if y is None else (out, functional.mse_loss(out, y))


class Formula(Net):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, *args):
        return self.formula(self, *args)


def twins(kind=Net, *args):
    model = kind(*args)
    return model, copy.deepcopy(model)


def batch(rows=4):
    return torch.randn(rows, 3), torch.randn(rows, 2)


def step(model, optimizer, *args, clip=None):
    optimizer.zero_grad()
    result = model(*args)
    result[1].backward()
    if clip:
        nn.utils.clip_grad_norm_([x for group in optimizer.param_groups for x in group["params"]], clip)
    optimizer.step()
    return result


@pytest.mark.slow
def test_the_example_runs_unchanged():
    example = Path(__file__).parents[2] / "examples" / "poptorch_blocks.py"
    run = subprocess.run([sys.executable, "-m", "stageline.compat", example], capture_output=True, text=True)
    assert "The weights are PyTorch's" in run.stdout, run.stderr


@pytest.mark.slow
def test_weights_are_copied_implicitly_in_both_directions():
    (model, plain), (x, y) = twins(), batch()
    start, held = copy.deepcopy(model.state_dict()), model.first.weight
    training, inference = poptorch.trainingModel(model), poptorch.inferenceModel(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.01)

    def reloaded(item):
        torch.save(item, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    for read in (
        lambda: inference(x),
        lambda: inference(x=x),
        lambda: model(x),
        lambda: copy.deepcopy(model)(x),
        lambda: reloaded(model)(x),
        lambda: torch.func.functional_call(plain, training.state_dict(), x),
    ):
        for _ in range(2):
            assert_same(training(x, y), step(plain, optimizer, x, y))
        assert_same(read(), plain(x))
    assert held is training.first.weight and type(held) is nn.Parameter
    training(x, y)
    for each in (model, plain):
        each.load_state_dict(start)
    assert_same(training(x, y), step(plain, optimizer, x, y))
    for each in (model, plain):
        each.second.bias.data.fill_(3)
    training.copyWeightsToDevice()
    assert_same(training(x, y), step(plain, optimizer, x, y))
    training.destroy()
    assert not training.isCompiled()
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "common", "own"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}, {"loss_scaling": 64, "velocity_scaling": 2}),
        ("Adam", {"weight_decay": 0.1}, {"max_grad_norm": 0.1}),
        ("AdamW", {"amsgrad": True}, {"accum_type": torch.half}),
        ("RMSprop", {"momentum": 0.5, "centered": True}, {}),
        ("LAMB", {"max_weight_norm": 0.5, "bias_correction": False}, {}),
    ],
)
def test_optimizers_with_groups_schedules_and_saved_state(name, common, own):
    def make(kind, model, **more):
        groups = [{"params": model.first.parameters()}, {"params": [model.second.weight], "lr": 0.003}]
        return kind(groups, lr=0.02, **common, **more)

    (model, plain), ours = twins(), getattr(poptorch.optim, name)
    optimizer, reference = make(ours, model, **own), make(getattr(torch.optim, name, ours), plain)
    training = poptorch.trainingModel(model, optimizer=optimizer)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (optimizer, reference)]
    saved = None
    for number in range(6):
        x, y = batch()
        assert_same(training(x, y), step(plain, reference, x, y, clip=own.get("max_grad_norm")))
        for scheduler in schedulers:
            scheduler.step()
        training.setOptimizer(optimizer)
        if number == 1:
            saved = copy.deepcopy([each.state_dict() for each in (optimizer, reference)])
        if number == 3:
            optimizer.load_state_dict(saved[0])
            reference.load_state_dict(saved[1])
    assert training.session.report().compiles == 1
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_adamw_corrects_its_bias_whatever_it_is_told():
    (model, plain), (x, y) = twins(), batch()
    optimizer = poptorch.optim.AdamW(model.parameters(), 0.1, bias_correction=False)
    with pytest.warns(UserWarning, match="bias_correction=False is ignored"):
        training = poptorch.trainingModel(model, optimizer=optimizer)
    reference = torch.optim.AdamW(plain.parameters(), 0.1)
    for _ in range(3):
        assert_same(training(x, y), step(plain, reference, x, y))


def test_the_state_of_half_weights_is_loaded_unrounded():
    weight = nn.Parameter(torch.ones(2).half())
    saved, loaded = (poptorch.optim.AdamW([weight]) for _ in range(2))
    saved.state[weight] = {"step": torch.tensor(3.0), "exp_avg": torch.ones(2), "exp_avg_sq": torch.full((2,), 1e-10)}
    loaded.load_state_dict(saved.state_dict())
    torch.testing.assert_close(loaded.state[weight], saved.state[weight], rtol=0, atol=0)
    with pytest.warns(UserWarning, match="saved on an IPU"):
        loaded.load_state_dict(saved.state_dict() | {"state": {}, "ipu_state": {"Accl1___weight": torch.ones(2)}})


@pytest.mark.slow
def test_rmsprop_as_in_tensorflow():
    (model, plain), (x, y) = twins(), batch()
    optimizer = poptorch.optim.RMSprop(model.parameters(), 0.1, 0.9, 0.01, momentum=0.5, use_tf_variant=True)
    training, state = poptorch.trainingModel(model, optimizer=optimizer), dict.fromkeys(plain.parameters(), (1, 0))
    for _ in range(3):
        training(x, y)
        for w, g in zip(state, torch.autograd.grad(plain(x, y)[1], list(state)), strict=True):
            square = 0.9 * state[w][0] + 0.1 * g * g
            state[w] = square, 0.5 * state[w][1] + 0.1 * g / (square + 0.01).sqrt()
            w.data -= state[w][1]
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_training_resumes_after_destroy_and_with_other_weights():
    (model, plain), (x, y) = twins(), batch()
    optimizer, reference = (torch.optim.Adam(each.first.parameters(), 0.05) for each in (model, plain))
    training = poptorch.trainingModel(model, optimizer=optimizer)
    for _ in range(2):
        for _ in range(2):
            assert_same(training(x, y), step(plain, reference, x, y))
        training.destroy()
    training(x, y)
    step(plain, reference, x, y)
    with pytest.raises(sl.Error, match="cannot change from Adam to SGD"):
        training.setOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    training.setOptimizer(torch.optim.Adam(model.second.parameters(), 0.05))
    training(x, y)
    step(plain, torch.optim.Adam(plain.second.parameters(), 0.05), x, y)
    assert_same(model.state_dict(), plain.state_dict())


def test_batching_output_modes_and_anchors():
    (model, plain), (x, y) = twins(), batch(2 * 3 * 2 * 2)
    options = poptorch.Options().deviceIterations(2).replicationFactor(2).outputMode(OutputMode.All)
    options.Training.gradientAccumulation(3).accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    modes = {"final": (OutputMode.Final,), "sum": (OutputMode.Sum,), "some": (OutputMode.EveryN, 3)}
    for name, mode in modes.items():
        options.anchorTensor(name, "Gradient___second.bias", *mode)
    options.anchorTensor("new", "UpdatedVar___model.second.bias", OutputMode.Final)
    training, optimizer = poptorch.trainingModel(model, options), torch.optim.SGD(plain.parameters(), 0.01)
    outs, losses, gradients = [], [], []
    for number, micro in enumerate(zip(x.split(2), y.split(2), strict=True)):
        out, loss = plain(*micro)
        outs.append(out)
        losses.append(loss)
        gradients += torch.autograd.grad(loss, plain.second.bias, retain_graph=True)
        loss.backward()
        if number % 6 == 5:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(training(x, y), (torch.cat(outs), torch.stack(losses)))
    rows = torch.stack(gradients).reshape(6, 4)
    expected = {"final": rows[-1], "sum": rows.sum(0), "some": rows[2::3].flatten(), "new": plain.second.bias}
    assert_same({name: training.getAnchoredTensor(name) for name in expected}, expected)
    assert "Gradient___first.weight" in training.getTensorNames()
    with pytest.raises(sl.Error, match="Invalid batch dimension"):
        training(x[:5], y[:5])
    with pytest.raises(sl.Error, match="Shape mismatch for x"):
        training(x[:12], y[:12])


Pair = collections.namedtuple("Pair", ["low", "high"])


def test_structures_keywords_and_helpers(capsys):
    class Nested(nn.Module):
        def forward(self, pair, scale=2, *, more=None, shift=torch.ones(2, 1)):  # noqa: B008
            x = poptorch.ipu_print_tensor(poptorch.nop(pair[0]), "seen")
            looped = poptorch.for_loop(3, lambda x: x * scale, [x])
            chosen = poptorch.cond(x.sum() > 0, torch.neg, [x], torch.abs, [pair[1][0]])
            part = poptorch.dynamic_slice(x, 1, more["at"][0], 2)
            return {"pair": Pair(x, [x + shift, None]), "rest": (looped, chosen, part, x > 0)}

    pair, more = (torch.randn(2, 3), [torch.randn(2, 3)]), {"at": torch.tensor([1])}
    inference = poptorch.inferenceModel(Nested())
    assert_same(result := inference(pair, more=more), Nested()(pair, more=more))
    assert isinstance(result["pair"], Pair) and capsys.readouterr().out.count("seen: ") == 1
    assert_same(inference(more=more, scale=2, pair=pair), result)
    with pytest.raises(sl.Error, match="mismatch for scale"):
        inference(pair, 3, more=more)


def test_a_model_without_inputs_knows_where_it_runs():
    model = Formula(lambda m: m.second.bias + poptorch.isRunningOnIpu())
    assert_same(poptorch.inferenceModel(model)(), model() + 1)


@pytest.mark.slow
def test_narrow_labels_and_inputs_that_change_in_place():
    model, (x, _) = Formula(lambda m, x, labels: functional.cross_entropy(x.mul_(2), labels, reduction="none")), batch()
    ours, labels = x.clone(), torch.tensor([0, 2, 1, 1])
    inference = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    assert_same((inference(ours, labels.int()), ours), (model(x, labels), x))


@pytest.mark.slow
def test_blocks_become_stages_that_may_return_to_an_ipu():
    def formula(m, x, y):
        poptorch.Block.useAutoId()
        with poptorch.Block():
            h = poptorch.recomputationCheckpoint(poptorch.set_available_memory(m.first(x), 0.2).tanh()).sin()
        out = poptorch.BlockFunction("middle", ipu_id=5)(m.second)(h)
        with poptorch.Block():
            back = poptorch.serializedMatMul(h, m.first.weight, poptorch.MatMulSerializationMode.OutputChannels, 3)
            return out, poptorch.identity_loss(functional.l1_loss(out, y) + 3 * (back - x) ** 2, "mean")

    (model, plain), (x, y) = twins(Formula, formula), batch(8)
    strategy = poptorch.PipelinedExecution("0", poptorch.Stage("middle").ipu(1), "1")
    strategy.stage("1").ipu(0)
    options = poptorch.Options().setExecutionStrategy(strategy)
    options.Training.gradientAccumulation(4)
    training, optimizer = poptorch.trainingModel(model, options), torch.optim.SGD(plain.parameters(), 0.01)
    for _ in range(2):
        assert_same(training(x, y)[0], step(plain, optimizer, x, y)[0][-2:])
    assert_same(model.state_dict(), plain.state_dict())
    assert [stage.device for stage in training.session.report().stages] == [0, 1, 0]


@pytest.mark.slow
def test_begin_block_keeps_names_and_can_be_removed():
    model = Net()
    names = list(model.state_dict())
    assert poptorch.BeginBlock(model.second, ipu_id=1) is model.second and list(model.state_dict()) == names
    with pytest.raises(sl.Error, match="already been assigned"):
        poptorch.BeginBlock(model.second)
    copied, (x, _) = copy.deepcopy(model), batch()
    poptorch.removeBlocks(model)
    for module, devices in ((copied, 2), (model, 1)):
        inference = poptorch.inferenceModel(module, poptorch.Options().deviceIterations(2))
        assert_same(inference(x), module(x))
        assert len(inference.session.report().devices) == devices


@pytest.mark.slow
def test_buffers_follow():
    def formula(m, x, y):
        m.seen += x.mean()
        m.last = m.last * 0.5 + y.mean()
        out = m.second(m.norm(m.first(x[:, m.order]))) + m.seen + m.last
        return out, functional.mse_loss(out, y)

    model, (x, y) = Formula(formula), batch()
    model.norm = nn.BatchNorm1d(4)
    for name, start in {"order": torch.tensor([0, 1, 2]), "seen": torch.zeros(1), "last": torch.ones(())}.items():
        model.register_buffer(name, start)
    plain, training, inference = copy.deepcopy(model), poptorch.trainingModel(model), poptorch.inferenceModel(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.01)
    for _ in range(2):
        assert_same(training.train() and training(x, y), step(plain.train(), optimizer, x, y))
        assert_same(inference.eval() and inference(x, y), plain.eval()(x, y))
    model.order = plain.order = torch.tensor([2, 0, 1])
    assert_same(inference(x, y), plain(x, y))
    assert_same(model.state_dict(), plain.state_dict())


def remembering():
    """Its buffers depend on the input, on a weight and on their own past, and the loss on them."""

    def formula(m, x, y):
        hidden = m.norm(m.first(x))
        m.count.add_(1)
        m.mean = 0.5 * m.mean + hidden.detach()[0]
        m.latest = x[0]
        out = m.second(hidden - m.mean) / m.count
        return out, functional.mse_loss(out, y)

    model = Formula(formula)
    model.norm = nn.BatchNorm1d(4, track_running_stats=False)
    for name, start in {"count": torch.tensor(0), "mean": torch.zeros(4), "latest": torch.zeros(3)}.items():
        model.register_buffer(name, start)
    poptorch.BeginBlock(model.second, ipu_id=1)
    return model, copy.deepcopy(model)


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 3])
def test_buffers_pass_from_one_micro_batch_to_the_next(accumulation):
    (model, plain), (x, y) = remembering(), batch(2 * accumulation * 4)
    options = poptorch.Options().deviceIterations(2).outputMode(OutputMode.All)
    options.Training.gradientAccumulation(accumulation)
    training = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.5))
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for _ in range(2):
        losses = []
        for micro in zip(x.split(4), y.split(4), strict=True):
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
                losses.append(plain(*micro)[1])
            (losses[-1] / accumulation).backward()
            if len(losses) % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
        assert_same(training(x, y)[1], torch.stack(losses))
        assert_same(model.state_dict(), plain.state_dict())
        for each in (model, plain):
            each.mean.fill_(1)


@pytest.mark.slow
def test_each_replica_may_keep_its_own_buffers():
    model, x = Formula(lambda m, x: m.total.add_(x) + 0), torch.randn(3, 2, 1)
    model.register_buffer("total", torch.zeros(1))
    options = poptorch.Options().deviceIterations(3).replicationFactor(2)
    with pytest.raises(poptorch.Error, match="broadcastBuffers"):
        poptorch.inferenceModel(model, options)(x.flatten())
    inference = poptorch.inferenceModel(model, options.broadcastBuffers(False))
    assert_same(torch.cat([inference(x.flatten()) for _ in range(2)]), torch.cat([x, x]).cumsum(0).flatten())
    assert_same(model.total, 2 * x[:, 0].sum(0))


@pytest.mark.slow
@pytest.mark.parametrize("halved", ["weights", "inputs"])
def test_half_and_float_mix_and_the_activations_decide(halved):
    (model, plain), (x, y) = twins(), batch()
    model, x = (model.half(), x) if halved == "weights" else (model, x.half())
    plain.load_state_dict(model.state_dict())
    out, loss = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1.0))(x, y)
    expected = step(plain, torch.optim.SGD(plain.parameters(), 1.0), x.float(), y)
    assert (out.dtype, loss.dtype) == (x.dtype, torch.float32)
    ours, theirs = (out, loss, model.state_dict()), (*expected, plain.state_dict())
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3, check_dtype=False)  # one rounding of a half


@pytest.mark.slow
def test_half_layers_take_float_activations():
    model = Formula(lambda m, x: m.attention(h := m.layers(x), h, h)[0])
    model.layers = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.GroupNorm(1, 2), nn.LayerNorm(4))
    model.attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    model.half().eval()
    model.layers[1].running_mean, model.layers[1].running_var = torch.zeros(2), torch.ones(2)
    assert_same(poptorch.inferenceModel(model)(x), model.float()(x))


@pytest.mark.slow
def test_ctc_loss_trains():
    def formula(m, x, labels, lengths):
        scores = m.first(x).log_softmax(2).transpose(0, 1)
        return scores, nn.CTCLoss()(scores, labels, torch.tensor([6, 5]), lengths)

    model, plain = twins(Formula, formula)
    given = torch.randn(2, 6, 3), torch.tensor([[1, 1, 3], [2, 3, 0]]), torch.tensor([3, 2])
    training, optimizer = poptorch.trainingModel(model), torch.optim.SGD(plain.parameters(), 0.01)
    for _ in range(2):
        assert_same(training(*given), step(plain, optimizer, *given))
    assert_same(model.state_dict(), plain.state_dict())


class Box:
    def __init__(self, content):
        self.content, self.rows = content, len(content)


class BoxParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        yield struct.content

    def reconstruct(self, original_structure, tensor_iterator):
        return Box(next(tensor_iterator))


@pytest.mark.slow
def test_own_types_go_in_and_out_and_keys_may_come_in_any_order(request):
    poptorch.registerCustomArgParser(Box, BoxParser())
    request.addfinalizer(lambda: poptorch.registerCustomArgParser(Box, None))
    model = Formula(lambda m, box, more: Box(m.first(box.content) * more["a"] / more["b"] + box.rows))
    inference = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    for keys in ("ab", "ba"):
        x, more = batch()[0], {key: torch.randn(4, 1) for key in keys}
        assert_same(inference(Box(x), more).content, model.first(x) * more["a"] / more["b"] + 2)
    with pytest.raises(poptorch.Error, match="Missing arguments: b"):
        inference(Box(x), {"a": more["a"]})


@pytest.mark.slow
def test_synthetic_data_takes_the_place_of_the_inputs():
    model, x = Formula(lambda m, x, ids: (x.mul_(1), ids + 1)), torch.full((1000,), 9.0)
    drawn, ids = poptorch.inferenceModel(model, poptorch.Options().enableSyntheticData(True))(x, torch.tensor([5]))
    assert abs(drawn.mean()) < 0.2 and 0.8 < drawn.std() < 1.2 and ids == 1 and (x == 9).all()


@pytest.mark.slow
def test_hints_hooks_host_functions_windows_and_counters():
    def formula(m, x, start):
        with poptorch.Attribute(__outline={"layer": "first"}):
            hidden = poptorch.BeginBlock(torch.tanh, ipu_id=1)(m.first(x))
        looped = poptorch.for_loop(2, lambda x: x.add_(1), [x])[0]
        ones = torch.ones(1, device="ipu" if poptorch.isRunningOnIpu() else "cpu")
        return poptorch.CPU(torch.sin, "sine")(hidden) + ones, poptorch.dynamic_slice(looped, 1, start, 2), x

    model, x, calls = Formula(formula), batch()[0], []
    inference = poptorch.inferenceModel(model)
    with (
        poptorch.registerPostCompileHook(lambda: calls.append("after")),
        poptorch.registerPreCompileHook(lambda: calls.append("before")),
        pytest.warns(UserWarning, match="'sine' is compiled with the model"),
    ):
        assert_same(inference(x.clone(), torch.tensor([2]))[1:], (x[:, [2, 0]] + 2, x))
    assert_same(inference(x, torch.tensor([1])), model(x, torch.tensor([1])))
    assert calls == ["before", "after"] and inference.compilationTime().total_seconds() > 0
    assert inference.getLatency() >= inference.getComputeLatency() > (0, 0, 0)
    assert [len(x) for x in inference.getPerfCounters().values()] == [2, 2, 3, 3]


@pytest.mark.slow
def test_a_loss_that_trains_nothing_is_warned_of():
    model, (x, _) = Formula(lambda m, x: poptorch.identity_loss(x, "sum")), batch()
    with pytest.warns(UserWarning, match="does not depend on any weight"):
        assert_same(poptorch.trainingModel(model)(x), x.sum())


def test_the_text_of_a_module_shows_its_blocks():
    model = nn.Sequential(Net())
    assert poptorch.module_repr(model) == repr(model)
    poptorch.BeginBlock(model[0].second, "last", ipu_id=1)
    expected = repr(model).replace("(second): ", "(second): BeginBlock(user_id=last, ipu_id=1) ")
    assert poptorch.module_repr(model) == repr(poptorch.inferenceModel(model)) == expected


@pytest.mark.slow
def test_a_transformers_model_keeps_its_output_class():
    import transformers as tf

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = tf.BertConfig(vocab_size=11, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    model, plain = twins(tf.BertForMaskedLM, config)
    poptorch.BeginBlock(model.bert.encoder.layer[0], ipu_id=1)
    poptorch.BeginBlock(model.cls, ipu_id=0)
    ids, training = torch.randint(11, (2, 5)), poptorch.trainingModel(model)
    result, expected = training(input_ids=ids, labels=ids), plain(input_ids=ids, labels=ids)
    expected.loss.backward()
    torch.optim.SGD(plain.parameters(), 0.01).step()
    assert type(result) is type(expected) and training.config is model.config
    assert_same((result.loss, result["logits"]), expected[:2])
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_an_exported_model_goes_on_training(tmp_path):
    (model, plain), (x, y) = twins(), batch()
    training = poptorch.trainingModel(model, optimizer=poptorch.optim.AdamW(model.parameters(), 0.1, loss_scaling=8))
    optimizer = torch.optim.AdamW(plain.parameters(), 0.1)
    assert_same(training(x, y), step(plain, optimizer, x, y))
    training.compileAndExport(tmp_path / "model.poptorch", x, y)
    with pytest.raises(poptorch.Error, match="unpickle"):
        poptorch.load(tmp_path / "model.poptorch")
    training.loadExecutable(tmp_path / "model.poptorch")
    for _ in range(2):
        assert_same(training(x, y), step(plain, optimizer, x, y))


def test_the_environment_may_set_options(monkeypatch):
    expected = poptorch.Options().outputMode(OutputMode.EveryN, 2)
    expected.Training.gradientAccumulation(4)
    text = '{"outputMode": ["OutputMode.EveryN", 2], "Training.gradientAccumulation": 4}'
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", text)
    assert repr(poptorch.Options()) == repr(expected)


def test_a_file_of_options_may_come_from_any_editor(tmp_path):
    lines = [
        "  # a comment",
        'modelName("a#b").outputMode(poptorch.OutputMode.EveryN, output_return_period=2)',
        'setExecutionStrategy(poptorch.SerialPhasedExecution([poptorch.Stage("a").ipu(3)]))',
        '_Popart.set("autoRecomputation", int(3))',
    ]
    (tmp_path / "options").write_bytes("\r\n".join(lines).encode("utf-16"))
    options = poptorch.Options().loadFromFile(tmp_path / "options")
    assert (options.model_name, options.output_return_period) == ("a#b", 2)
    assert (options.execution_strategy.stage("a").device, options._Popart.options) == (3, {"autoRecomputation": 3})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("deviceIterations = 3", "not a setter's call"),
        ("deviceIterations(0)", "must be a whole number"),
        ("deviceIteration(2)", "Did you mean"),
        ("modelName(print(1))", "print is not a literal"),
        ("modelName(torch.load('weights.pt'))", "torch.load is not a literal"),
        ("modelName(options.__class__)", "__class__ is not a literal"),
    ],
)
def test_a_file_of_options_can_only_set_them(line, message, tmp_path):
    (tmp_path / "options").write_text(f"\n{line}")
    with pytest.raises(poptorch.Error, match=f"line 2: .*{message}"):
        poptorch.Options().loadFromFile(tmp_path / "options")


def test_hints_chain_and_unknown_options_are_attribute_errors(tmp_path):
    (tmp_path / "options").write_text("deviceIterations(3)  # a comment\nPrecision.setPartialsType(torch.half)\n")
    options = poptorch.Options().useIpuModel(True).setAvailableMemoryProportion({"IPU0": 0.2})
    options.enableExecutableCaching("cache").loadFromFile(tmp_path / "options")._Popart.set("outlineThreshold", 10.0)
    options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
    assert (options.clone().device_iterations, options.Precision.partials_type) == (3, torch.half)
    with pytest.raises(AttributeError, match="Did you mean 'deviceIterations'"):
        options.deviceIteration(2)
    with pytest.raises(AttributeError, match="PopART option named 'speed'"):
        options._Popart.set("speed", 1)


def train(formula):
    model = Formula(formula)
    model.register_buffer("count", torch.zeros(1, dtype=torch.int64))
    return poptorch.trainingModel(model)(*batch())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: train(lambda m, x, y: m.first(x)), "Couldn't find a loss"),
        (lambda: train(lambda m, x, y: [poptorch.identity_loss(m.first(x), r) for r in ("sum", "none")]), "Multiple"),
        (lambda: train(lambda m, x, y: setattr(m, "count", x)), "Buffer count is reassigned"),
        (lambda: poptorch.registerCustomArgParser(Box, Box), "must inherit from ICustomArgParser"),
        (lambda: poptorch.registerPreCompileHook(2), "must be callable"),
        (lambda: poptorch.Options().from_json('{"clone.__globals__.clear": []}'), "is not a literal"),
        (lambda: train(lambda m, x, y: poptorch.custom_op([x], "Cube", "com.acme", 1, [x])), "custom_op"),
        (lambda: poptorch.trainingModel(Net())(), "missing a required argument"),
        (lambda: poptorch.trainingModel(n := Net(), None, torch.optim.Rprop(n.parameters())), "optimizer type Rprop"),
        (lambda: poptorch.inferenceModel(Net()).setOptimizer(None), "trainingModel"),
        (lambda: poptorch.Options().inputReplicaGrouping(2, None), "inputReplicaGrouping"),
        (lambda: poptorch.Options().outputMode(OutputMode.EveryN), "output_return_period"),
        (lambda: poptorch.Options().deviceIterations(0), "at least 1"),
        (lambda: poptorch.DataLoader(poptorch.Options(), range(3), 4), "fewer than the combined batch size"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(poptorch.Error, match=message):
        mistake()
