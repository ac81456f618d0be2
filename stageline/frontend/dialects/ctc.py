"""Connectionist temporal classification (Graves et al., 2006), as a recurrence over the frames."""

import numpy as np

from stageline.ir.limits import check_steps
from stageline.ir.operators import DETACH
from stageline.ops.helpers import expand
from stageline.ops.tensor import Tensor

_NEVER = -1e30  # a logarithm of 0 that keeps gradients finite


def ctc_losses(
    log_chances: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int, impossible: float
) -> Tensor:
    """For [frames, batch, classes] and [batch, labels]: each row's loss, or `impossible` if no alignment exists."""
    op, (count, batch, _), places = log_chances.op, log_chances.shape, np.arange(2 * targets.shape[1] + 1)
    check_steps(count, "frames")
    spread = targets[:, np.maximum(places - 1, 0) // 2]
    labels = op.Where((places % 2 == 1) & (places < 2 * lengths[:, None]), spread, blank)  # with blanks in between
    may_skip = (places >= 2) & (labels != labels[:, np.maximum(places - 2, 0)])
    emitted = op.GatherElements(log_chances, expand(labels, (count, *labels.shape)), axis=2)

    def total(*terms: Tensor) -> Tensor:
        top = terms[0].builder.call(DETACH, op.Max(*terms))
        return top + op.Log(op.Sum(*(op.Exp(term - top) for term in terms)))

    def shifted(x: Tensor, by: int) -> Tensor:
        return op.Where(places >= by, x[:, np.maximum(places - by, 0)], _NEVER)

    paths = expand(log_chances.builder.constant(np.where(places, _NEVER, 0), log_chances.dtype), (batch, len(places)))
    for frame in range(count):
        later = total(paths, shifted(paths, 1), op.Where(may_skip, shifted(paths, 2), _NEVER)) + emitted[frame]
        paths = op.Where(frames[:, None] > frame, op.Max(later, _NEVER), paths)
    ends = (op.Where(places == 2 * lengths[:, None] - back, paths, _NEVER).max(1) for back in (0, 1))
    found = total(*ends)
    return op.Where(found > _NEVER / 2, -found, impossible)
