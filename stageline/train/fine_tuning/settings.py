"""What `stageline train` can be told, beyond the options of all training, and the batches that follow from it."""

import json
import math
from dataclasses import dataclass
from typing import Annotated, Any

from stageline.frontend.attaching.losses import KINDS, LABELS
from stageline.ir.errors import Error
from stageline.train.options.schema import in_batch, in_model
from stageline.train.options.training import TrainingSettings
from stageline.train.options.types import Accepts, Count, Flag, Globs, Names, Number, Positive, Text

_ALWAYS_DECIDING = ("precision", "padding")  # though they are options of the layout
_JUDGING = ("patience", "keep_best", "monitor", "steps_per_validation")
_shared = TrainingSettings.revised

Axis = Annotated[int, Accepts("a whole number", "N", strict=True)]


@dataclass(frozen=True)
class FineTuningSettings(TrainingSettings):
    loss: Text | None = in_model(None, f"{', '.join(KINDS)}, or a tensor (default: the model's 'loss', or {KINDS[0]})")
    metric: Names = in_model((), "accuracy, mse, rmse, mae, or a scalar tensor", words="repeated")
    scores: Text | None = in_model(None, "what is compared with the labels (default: the only float output)")
    labels: Text = in_model(LABELS, "the array of labels")
    class_axis: Axis = in_model(-1, "the axis of the scores that counts classes")
    probabilities: Flag = in_model(False, "the scores are probabilities, though the graph does not show it")
    trainable: Globs = in_model((), "train only these weights, or with --lora these as well", words="repeated")
    freeze: Globs = in_model((), "leave these weights alone", words="repeated")
    lora: Globs = in_model((), "train low-rank adapters on these matrices, and merge them in", words="repeated")
    lora_rank: Count = in_model(8, "the adapters' rank")
    lora_alpha: Positive | None = in_model(None, "adapters are scaled by this over the rank (default: the rank)")

    devices: Count | None = _shared("devices", about="devices in the pipeline (default: as annotated, or 1)")

    batch_size: Count = in_batch(32, "examples in an update")
    gradient_accumulation_factor: Count | None = _shared(
        "gradient_accumulation_factor", about="micro-batches in an update (default: 1, or up to 4 for each device)"
    )
    epochs: Count = _shared("epochs", default=3, about="passes over the data")

    learning_rate: Positive = _shared("learning_rate", default=1e-4, about="peak rate")
    lr_warmup_start: Number = _shared("lr_warmup_start", default=0.0)
    weight_decay: Number = _shared("weight_decay", default=0.0, about="of all trained weights")
    epsilon: Number | None = _shared("epsilon", default=None, about="default: the optimizer's own")

    checkpoint_dir: Text | None = _shared(
        "checkpoint_dir", about="the run's folder (default: OUTPUT.run, until the output is written)"
    )
    resume: Flag = _shared("resume", about="go on from the newest checkpoint, even with other settings")

    def deciding(self) -> dict[str, Any]:
        """The settings on which the result depends, as JSON data."""
        names = [name for name, option in self.options().items() if option.group not in ("layout", "run")]
        return json.loads(json.dumps({name: getattr(self, name) for name in (*names, *_ALWAYS_DECIDING, *_JUDGING)}))


def batch_layout(examples: int, fixed: int | None, s: FineTuningSettings) -> tuple[int, int]:
    """The examples in an update, and the micro-batches that each replica cuts its share into."""
    asked, size = s.gradient_accumulation_factor, min(s.batch_size, examples)
    if fixed:
        count = math.ceil(size / (fixed * s.replicas))
        if asked not in (None, count):
            raise Error(f"The model takes {fixed} examples at a time, so an update has {count} micro-batches.")
        return count * fixed * s.replicas, count
    if asked:
        return s.batch_size, asked
    share = math.ceil(size / s.replicas)
    most = 4 * s.devices if s.devices and s.devices > 1 else 1  # a pipeline needs several to keep its devices busy
    count = max(count for count in range(1, min(most, share) + 1) if share % count == 0)
    return min(s.batch_size, share * s.replicas), count
