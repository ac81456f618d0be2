"""What a task can be told, beyond the options of `stageline train`."""

from dataclasses import dataclass
from typing import Annotated

from stageline.train.fine_tuning.settings import FineTuningSettings
from stageline.train.options.schema import in_data, in_model
from stageline.train.options.types import Accepts, Count, Flag, Names, Positive, Text, as_tuple, one_of

NAMES = ("classify", "regress", "tag", "embed", "mlm", "lm")
POOLINGS = ("mean", "first", "last", "max")
BY_TASK = ("learning_rate", "batch_size", "epochs")  # their defaults follow from the task, the model and the data
_revised = FineTuningSettings.revised
_AUGMENTATION = one_of("crop", "flip", "none")

TaskName = Annotated[str, one_of(*NAMES)]
Pooling = Annotated[str, one_of(*POOLINGS)]
Augmentations = Annotated[tuple[Annotated[str, _AUGMENTATION], ...], Accepts(_AUGMENTATION.wanted, "NAME", as_tuple)]
Share = Annotated[float, Accepts("a number, at least 0 and below 1", strict=True, ge=0, lt=1)]


@dataclass(frozen=True)
class TaskSettings(FineTuningSettings):
    task: TaskName | None = in_model(None, f"{', '.join(NAMES)}, on tables or images (default: train on arrays)")
    pooling: Pooling | None = in_model(
        None, f"of a text's tokens: {', '.join(POOLINGS)} (default: the model's, or mean)"
    )

    text_column: Names = in_data(
        (), "the column of texts, words or images; again for a pair", "image_column", words="repeated"
    )
    label_column: Names = in_data((), "the column of labels, numbers, tags or answers", words="repeated")
    multi_label: Flag | None = in_data(None, "an example may have several labels (default: as the data shows)")
    held_out: Share | None = in_data(None, "share to score on, with no --validation (default: a tenth, to 1,000 rows)")
    tokenizer: Text | None = in_data(None, "a file, folder or hub name (default: the one beside the model)")
    max_length: Count | None = in_data(None, "tokens of a text (default: the model's, to 512, or for lm 1,024)")
    masking_rate: Share = in_data(0.15, "of mlm")
    preprocessor: Text | None = in_data(None, "a preprocessor_config.json (default: the one beside the model)")
    image_size: Count | None = in_data(None, "pixels on a side (default: the model's, or 224)")
    augment: Augmentations = in_data(("crop",), "training images: crop, flip or none", words="repeated")

    batch_size: Count = _revised("batch_size", about="examples in an update, which a task may choose")
    epochs: Count = _revised("epochs", about="passes over the data, which a task may choose")
    learning_rate: Positive = _revised("learning_rate", about="peak rate, which a task may choose")


OF_TASKS = [name for name in TaskSettings.options() if name not in FineTuningSettings.options()]
OF_ARRAYS = ("loss", "metric", "scores", "labels", "class_axis", "probabilities")
