"""From BERT's settings to the things that they describe. The layout, the batch and the optimizer are any family's."""

from stageline.models.bert.config import PRESETS, Config, weight_shapes
from stageline.models.bert.settings import ACTIVATIONS, Settings
from stageline.models.training import recipe


def model_config(s: Settings, stored: Config | None, vocab_size: int) -> Config:
    positions = s.max_positional_length or (None if stored else max(512, s.sequence_length or 0))
    activation = s.activation_type and ACTIVATIONS[s.activation_type]
    return recipe.model_config(
        s, PRESETS, stored, vocab_size, max_positions=positions, activation=activation, relu_leak=s.relu_leak
    )


def trainable(s: Settings, config: Config) -> list[str]:
    def frozen(name: str) -> bool:
        return (
            (not s.update_embedding_dict and name.endswith("word_embeddings"))
            or (not s.attention_bias and "/attention/" in name and name.endswith("/bias"))
            or (not s.projection_bias and name == "cls/predictions/output_bias")
        )

    return [name for name in weight_shapes(config) if not frozen(name)]
