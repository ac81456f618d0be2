"""The options of every training command. Where Graphcore's BERT application has the same one, the name is theirs."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from stageline.train.options.layout import LayoutSettings
from stageline.train.options.schema import in_batch, in_data, in_optimizer, in_run
from stageline.train.options.types import Accepts, ByStep, Count, Flag, Index, Number, Period, Text, one_of, whole

OPTIMIZERS = ("adamw", "adam", "adam_no_bias", "lamb", "lamb_no_bias", "sgd", "adafactor", "rmsprop", "adagrad", "muon")
RATES = ("linear", "cosine", "constant", "wsd", "scheduled")

Seed = Annotated[int, whole(0, bits=64)]
Device = Annotated[str, one_of("cpu", "cuda")]
OptimizerName = Annotated[str, one_of(*OPTIMIZERS)]
RateName = Annotated[str, one_of(*RATES)]
LossScale = Annotated[Number | Literal["dynamic"], Accepts("a number, at least 0, or dynamic")]


@dataclass(frozen=True)
class TrainingSettings(LayoutSettings):
    shuffle: Flag = in_data(True, "shuffle each epoch")
    seed: Seed = in_data(0, "seed of the weights, the data and dropout")

    devices: Count | None = LayoutSettings.revised("devices", about="devices in the pipeline (default: 1)")
    replicas: Count = LayoutSettings.revised("replicas", about="copies of the pipeline, which share out each batch")
    target: Device = LayoutSettings.revised("target", about="cpu or cuda")

    gradient_accumulation_factor: Count | None = in_batch(None, "micro-batches in an update", "accumulation")
    training_steps: Count | None = in_batch(None, "updates to make", "steps")
    epochs: Number | None = in_batch(None, "passes over the data (default: 3)")

    optimizer: OptimizerName = in_optimizer("adamw", ", ".join(OPTIMIZERS))
    learning_rate: Number | None = in_optimizer(None, "peak rate (default: by the optimizer and the model)", "lr")
    learning_rate_function: RateName = in_optimizer("linear", f"how it goes on after warm-up: {', '.join(RATES)}")
    lr_warmup_steps: Index | None = in_optimizer(None, "updates of warm-up (default: a tenth)", "warmup_steps")
    lr_decay_steps: Index | None = in_optimizer(
        None, "last updates, in which wsd falls (default: a third)", "decay_steps"
    )
    lr_warmup_start: Number = in_optimizer(1e-7, "rate at which warm-up starts")
    lr_steps_per_warmup_update: Count = in_optimizer(1, "updates between changes of the rate in warm-up")
    lr_steps_per_decay_update: Count = in_optimizer(1, "updates between changes of the rate after it")
    lr_schedule_by_step: ByStep | None = in_optimizer(None, "step:rate pairs, each held", words="many")
    lr_schedule_by_epoch: ByStep | None = in_optimizer(None, "epoch:rate pairs", words="many")
    loss_scaling: LossScale | None = in_optimizer(
        None, "factor on the loss in the backward pass, or dynamic (default: that in float16, else 1)"
    )
    ls_schedule_by_step: ByStep | None = in_optimizer(None, "step:scale pairs", words="many")
    ls_schedule_by_epoch: ByStep | None = in_optimizer(None, "epoch:scale pairs", words="many")
    weight_decay: Number = in_optimizer(0.01, "decay of all but biases and norms")
    beta1: Number = in_optimizer(0.9, "of Adam and LAMB")
    beta2: Number = in_optimizer(0.999, "of Adam and LAMB")
    epsilon: Number | None = in_optimizer(1e-6, "of Adam, LAMB, RMSprop and Adagrad")
    max_weight_norm: Number | None = in_optimizer(None, "limit in LAMB's trust ratio")
    momentum: Number = in_optimizer(0.9, "of SGD and Muon")
    dampening: Number | None = in_optimizer(0.0, "of SGD")
    max_grad_norm: Number = in_optimizer(1.0, "clip gradients to this norm; 0 does not clip")

    checkpoint_dir: Text | None = in_run(None, "the run's folder")
    resume: Flag = in_run(False, "continue from the folder's newest checkpoint")
    steps_per_save: Period = in_run(500, "updates between checkpoints; -1 saves only at the end")
    epochs_per_save: Period = in_run(-1, "epochs between checkpoints")
    keep_checkpoints: Count = in_run(3, "how many of the newest checkpoints to keep", "keep")
    steps_per_log: Count = in_run(10, "updates between log entries")
    steps_per_validation: Count | None = in_run(None, "updates between validations")
    patience: Count | None = in_run(None, "stop after so many validations with no better score")
    keep_best: Flag | None = in_run(None, "write the model with the best held-out score, not the last")
    monitor: Text | None = in_run(None, "that score: a name, max:NAME or min:NAME (default: the loss, or SQuAD's F1)")
    tensorboard: Flag = in_run(False, "log to TensorBoard, in the run's folder")
    wandb: Flag = in_run(False, "log to Weights & Biases")
    wandb_project: Text = in_run("stageline", "project in Weights & Biases")

    exclusive: ClassVar[tuple[tuple[str, str], ...]] = (
        ("training_steps", "epochs"),
        ("lr_schedule_by_step", "lr_schedule_by_epoch"),
        ("ls_schedule_by_step", "ls_schedule_by_epoch"),
    )
