"""The tasks, one to a file."""

from stageline.tasks.kinds.classify import Classify
from stageline.tasks.kinds.embed import Embed
from stageline.tasks.kinds.lm import Lm
from stageline.tasks.kinds.mlm import Mlm
from stageline.tasks.kinds.regress import Regress
from stageline.tasks.kinds.tag import Tag
from stageline.tasks.kinds.task import Task

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "regress": Regress,
    "tag": Tag,
    "embed": Embed,
    "mlm": Mlm,
    "lm": Lm,
}
