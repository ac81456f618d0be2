import pytest

from stageline.cli import main


@pytest.mark.parametrize(
    ("command", "first", "later"),
    [
        ("train", ["--output", "--lora", "--epochs", "--lr", "--devices"], "--class-axis"),
        ("bert pretrain", ["--output", "--preset", "--steps", "--lr", "--resume"], "--beta1"),
        ("t5 finetune", ["--weights", "--epochs"], "--decoder-layers"),
        ("plan", ["--loss", "--devices", "--memory"], "--shard-optimizer"),
    ],
)
def test_help_opens_with_the_common_flags(capsys, monkeypatch, command, first, later):
    monkeypatch.setenv("COLUMNS", "120")
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    text = capsys.readouterr().out
    usage, _, _, common, *rest = text.split("\n\n")
    assert usage.endswith("[options]") and "\n" not in usage
    assert common.startswith("common options:") and all(f"{flag} " in common for flag in first)
    assert later not in common and later in "".join(rest)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train m.onnx d.npz --epoch 3", "Did you mean '--epochs'?"),
        ("train m.onnx d.npz --batch_size=3", "Did you mean '--batch-size'?"),
        ("bert pretrain a.txt --grad 3", "Did you mean '--gradient-"),
        ("bert pretrain a.txt --zzzzzz", "`stageline bert pretrain --help` lists them."),
        ("inspect a.onnx b.onnx", "no place for the argument 'b.onnx'"),
    ],
)
def test_a_misspelt_flag_gets_one_hint(capsys, line, message):
    assert main(line.split()) == 1
    error = capsys.readouterr().err
    assert message in error and len(error) < 130
