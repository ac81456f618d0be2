"""What reading a file showed about its weights, beyond which of them train."""

from collections.abc import Collection
from dataclasses import dataclass, field

from stageline.ir.errors import listed

_MOST_NAMED = 20


@dataclass
class Findings:
    fixed: list[str] = field(default_factory=list)  # constants that are stored like parameters
    likely: list[str] = field(default_factory=list)  # the file cannot tell whether these are parameters, and they train
    unlikely: list[str] = field(default_factory=list)  # nor these, which do not train
    offered: list[str] = field(default_factory=list)  # biases that the exporter may have dropped, which do not train
    # The weights that a repair made, which a checkpoint may predate.
    # Each maps to the tensor that it was split from, or else to itself.
    added: dict[str, str] = field(default_factory=dict)

    def doubts(self, settled: Collection[str] = ()) -> list[str]:
        """Warnings that name the tensors of which the file cannot tell whether they should train."""
        likely, unlikely, offered = (
            listed((name for name in names if name not in settled), _MOST_NAMED)
            for names in (self.likely, self.unlikely, self.offered)
        )
        advice = "To train them too, give trainable='*'. To confirm that they stay, name them in freeze."
        texts = [
            likely
            and f"The file does not say whether these are parameters or constants, and they train: {likely}. "
            "Name any constant in freeze, or confirm with trainable.",
            unlikely
            and f"The file does not say whether these are parameters or constants, and they stay fixed: {unlikely}. "
            f"{advice}",
            offered
            and "Some layers have no bias, and the tool that wrote the file drops a bias that is all zeros. "
            f"These stand in for them, and stay zeros: {offered}. {advice}",
        ]
        return list(filter(None, texts))
