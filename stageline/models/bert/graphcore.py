"""Reading the JSON configs of Graphcore's BERT application."""

from dataclasses import dataclass
from typing import Any

from stageline.data.text import read_json_object
from stageline.data.values import TRUTHS
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, as_path
from stageline.models.bert.settings import Settings

TASKS = {"PRETRAINING": "pretrain", "SQUAD": "squad"}

# They tune an IPU's memory, arithmetic or host traffic, or the application's own bookkeeping.
HARDWARE_SWITCHES = """
    disable_fully_connected_pass enable_half_partials execution_profile floating_point_exceptions graph_report
    group_host_syncs low_latency_inference minimum_latency_inference no_drop_remainder no_outlining
    optimizer_state_offchip overwrite_cache pipeline profile realtime_scheduler recompute_checkpoint_every_layer
    replicated_tensor_sharding report_hw_cycle_count split_linear_layers split_qkv split_transformer
    squad_single_output squad_wrap_final_layer squeeze_model stochastic_rounding
    use_default_available_memory_proportion use_half_optimizer_state use_ipu_model variable_weights_inference
""".split()  # noqa: SIM905
HARDWARE_VALUES = """
    aggregate_metrics_over_steps available_memory_proportion batches_per_step custom_ops device_connection_timeout
    device_connection_type device_id device_iterations device_version dtype embedding_serialization_vocab_steps
    engine_cache epochs_inference epochs_to_cache execution_mode host_embedding log_dir log_level
    max_copy_merge_size popart_dtype profile_dir projection_serialization_steps squad_evaluate_script
    velocity_scaling
""".split()  # noqa: SIM905
HARDWARE_KEYS = HARDWARE_SWITCHES + HARDWARE_VALUES

# They would change the result, and we have no such variant.
_REFUSED = ("no_mask", "no_cls_layer", "continue_training_from_epoch")

# What their application assumes where a config is silent, if we assume something else.
_THEIR_DEFAULTS = {
    "micro_batch_size": 1,
    "gradient_accumulation_factor": 1,
    "gradient_reduction_type": "sum",
    "sequence_length": 128,
    "mask_tokens": 20,
    "use_packed_sequence_format": False,
    "optimizer": "sgd",
    "learning_rate": 0.0008,
    "learning_rate_function": "scheduled",
    "lr_warmup_steps": 0,
    "momentum": 0.984375,
    "dampening": None,  # as the momentum
    "weight_decay": 0.0,
    "loss_scaling": 4.0,
    "max_grad_norm": 0.0,
    "seed": 1984,
}
_THEIR_MODEL = {
    "num_layers": 2,
    "hidden_size": 768,
    "attention_heads": 12,
    "vocab_length": 30400,
    "layer_norm_eps": 0.001,
    "activation_type": "gelu_tanh",
    "attention_bias": False,
    "projection_bias": False,
}


@dataclass(frozen=True)
class ConfigFile:
    values: dict[str, Any]
    task: str | None
    ignored: list[str]

    def defaults(self, has_model: bool, resized: bool) -> dict[str, Any]:
        """`has_model` says that a preset or weights decide the architecture, and `resized` that a flag widens it."""
        model = {} if has_model else _THEIR_MODEL
        return _THEIR_DEFAULTS | {
            key: value for key, value in model.items() if not (resized and key == "attention_heads")
        }


def read_config_file(path: PathLike) -> ConfigFile:
    content = read_json_object(as_path(path))
    try:
        return _read(content)
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _read(content: dict[str, Any]) -> ConfigFile:
    task, nested = content.pop("task", None), content.pop("validation_config", None) or {}
    if task is not None and str(task).strip().upper() not in TASKS:
        raise Error(f"task must be one of {', '.join(TASKS)}, not {task!r}.")
    if not isinstance(nested, dict):
        raise Error(f"validation_config must be an object, not {nested!r}.")
    for key in _REFUSED:
        if (value := content.pop(key, None)) and TRUTHS.get(str(value).strip().lower(), True):
            raise Error(f"{key} is not supported." + (" Use --resume." if key.startswith("continue") else ""))
    ignored = [key for key in content if key in HARDWARE_KEYS]
    known = [*HARDWARE_KEYS, *_REFUSED, "task", "validation_config"]
    values = Settings.read({key: value for key, value in content.items() if key not in ignored}, known)
    if values.get("activation_type") == "gelu":  # theirs is the tanh form
        values["activation_type"] = "gelu_tanh"
    if nested:
        validation = _read(nested)
        taken = {"input_files": "validation_files", "squad_results_dir": "squad_results_dir"}
        values |= {taken[key]: value for key, value in validation.values.items() if key in taken}
        ignored += validation.ignored + [f"validation_config.{key}" for key in validation.values if key not in taken]
    return ConfigFile(values, task and TASKS[task.strip().upper()], sorted(set(ignored)))
