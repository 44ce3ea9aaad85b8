"""Choose what a run trains, and its optimizer, as mlx-lm does."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_flatten
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.utils import build_schedule, linear_to_lora_layers

from .stock import one_line_errors, refuse

_OPTIMIZERS = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "muon": optim.Muon,
    "sgd": optim.SGD,
    "adafactor": optim.Adafactor,
}


def make_trainable(model: nn.Module, options: Any) -> None:
    """Freeze the model, and then add adapters to its last blocks, or unfreeze those."""
    mx.random.seed(options.seed)
    model.freeze()
    blocks, wanted, kind = len(model.layers), options.num_layers, options.fine_tune_type
    if wanted == 0 or wanted > blocks:
        refuse(f"expected num_layers from 1 to {blocks}, or -1 for all, received {wanted}")
    if kind == "full":
        for block in model.layers[-max(wanted, 0) :]:
            if is_quantized(block):
                refuse("quantized weights cannot be tuned in full. Use LoRA, or dequantize them")
            block.unfreeze()
    elif kind in ("lora", "dora"):
        _add_adapters(model, options)
    else:
        refuse(f"expected fine_tune_type to be lora, dora or full, received {kind!r}")
    if not tree_flatten(model.trainable_parameters()):
        refuse(f"the last {wanted} blocks have none of the modules in lora_parameters' keys")
    if options.resume_adapter_file and not options.resume:
        _load_weights(model, options.resume_adapter_file)


def is_quantized(model: nn.Module) -> bool:
    return any("scales" in module for module in model.modules())


def build_optimizer(options: Any) -> Any:
    name = options.optimizer.lower()
    with one_line_errors(f"build the optimizer {name!r}"):
        rate = build_schedule(options.lr_schedule) if options.lr_schedule else options.learning_rate
        return _OPTIMIZERS[name](learning_rate=rate, **options.optimizer_config.get(name) or {})


def _add_adapters(model: nn.Module, options: Any) -> None:
    names = {name for owner in (model, *model.layers) for name, _ in owner.named_modules()}
    if unmatched := [key for key in options.lora_parameters.get("keys") or () if key not in names]:
        example = max(name for name, _ in model.layers[-1].named_modules())
        refuse(f"the keys {unmatched} match no module. Expected names such as {example!r}")
    use_dora = options.fine_tune_type == "dora"
    linear_to_lora_layers(model, options.num_layers, options.lora_parameters, use_dora)
    for module in model.modules():
        if isinstance(module, DoRALinear) and 32 % getattr(module.linear, "bits", 32):
            refuse(
                f"mlx-lm cannot load DoRA adapters for {module.linear.bits}-bit weights. "
                "Use LoRA, or a model in 4 or 8 bits"
            )


def _load_weights(model: nn.Module, path: str) -> None:
    with one_line_errors(f"read {path}"):
        weights: Any = mx.load(path)
        mx.eval(weights)  # the file may be moved later
    trained: Any = tree_flatten(model.trainable_parameters())
    shapes = {name: array.shape for name, array in trained}
    if strays := sorted(name for name, array in weights.items() if shapes.get(name) != array.shape):
        refuse(
            f"{path} has {len(strays)} arrays that this run does not train, or not in that shape, "
            f"such as {strays[0]}. Give the fine_tune_type, num_layers and rank that made it"
        )
    model.load_weights(list(weights.items()), strict=False)
