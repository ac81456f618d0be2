"""`NumericsReport`: how far two runs' changes to the same weights lie apart."""

import numpy as np

from stageline.compat.popart.building.storage import Stored
from stageline.compat.popart.errors import translating
from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error
from stageline.ir.files import PathLike


@translating
class NumericsReport:
    def __init__(self, A0: PathLike, A1: PathLike, B0: PathLike, B1: PathLike) -> None:
        """The files of one run's model before and after, and then the other's."""
        models = [Stored(path).arrays() for path in (A0, A1, B0, B1)]
        if len({len(arrays) for arrays in models}) > 1:
            raise Error("GraphProtos have different number of initializers")
        if len({frozenset(arrays) for arrays in models}) > 1:
            raise Error("Tensor names do not correspond between TensorProtos")
        self._errors: dict[str, float] = {}
        for name in (name for name, array in models[0].items() if is_float(array.dtype)):
            if len({(arrays[name].dtype, arrays[name].shape) for arrays in models}) > 1:
                raise Error("TensorProto infos differ")
            a0, a1, b0, b1 = (arrays[name].astype(np.float64) for arrays in models)
            sizes = np.linalg.norm(a1 - a0) * np.linalg.norm(b1 - b0)
            self._errors[name] = float(np.square((a1 - a0) - (b1 - b0)).sum() / (sizes + 1e-8))

    def getRelativeErrors(self) -> dict[str, float]:
        return dict(self._errors)

    def report(self, id: str) -> str:
        if id not in self._errors:
            raise Error(f"No report available for {id}")
        return f"|dA - dB|^2 / (|dA||dB| + 1e-8)  = {self._errors[id]:g}"

    def fullReport(self) -> str:
        return "".join(f"\n{name} : \n{self.report(name)}" for name in sorted(self._errors))
