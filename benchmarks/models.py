"""mlx-lm's models at the sizes of public checkpoints, with random weights."""

import importlib
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner.utils import linear_to_lora_layers

ADAPTED_BLOCKS, RANK, SCALE = 16, 8, 20.0  # mlx-lm's defaults


class Architecture(NamedTuple):
    """The entries of a model's config.json."""

    model_type: str
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool = False
    num_experts: int = 0
    num_experts_per_tok: int = 0

    def config(self) -> dict[str, Any]:
        return self._asdict() | {
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "moe_intermediate_size": self.intermediate_size,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "norm_topk_prob": self.model_type == "qwen3_moe",
        }


MODELS = {
    "SmolLM2-135M": Architecture("llama", 30, 576, 1536, 49152, 9, 3, 64, True),
    "Qwen3-0.6B": Architecture("qwen3", 28, 1024, 3072, 151936, 16, 8, 128, True),
    "Llama-3.2-1B": Architecture("llama", 16, 2048, 8192, 128256, 32, 8, 64, True),
    "Qwen2.5-1.5B": Architecture("qwen2", 28, 1536, 8960, 151936, 12, 2, 128, True),
    "Llama-3.2-3B": Architecture("llama", 28, 3072, 8192, 128256, 24, 8, 128, True),
    "Phi-3-mini": Architecture("phi3", 32, 3072, 8192, 32064, 32, 32, 96),
    "Mistral-7B": Architecture("llama", 32, 4096, 14336, 32768, 32, 8, 128),
    "Llama-3-8B": Architecture("llama", 32, 4096, 14336, 128256, 32, 8, 128),
    "Qwen3-32B": Architecture("qwen3", 64, 5120, 25600, 151936, 64, 8, 128),
    "OLMoE-1B-7B": Architecture("olmoe", 16, 2048, 1024, 50304, 16, 16, 128, False, 64, 8),
    "Qwen3-30B-A3B": Architecture("qwen3_moe", 48, 2048, 768, 151936, 32, 4, 128, False, 128, 8),
}


def lazy_model(architecture: Architecture, dtype: str, bits: int | None = None) -> nn.Module:
    """A model whose weights are not evaluated yet."""
    module = importlib.import_module(f"mlx_lm.models.{architecture.model_type}")
    model = module.Model(module.ModelArgs.from_dict(architecture.config()))
    model.set_dtype(getattr(mx, dtype))
    if bits:
        nn.quantize(model, group_size=64, bits=bits)
    return model


def add_adapters(model: nn.Module, blocks: int = ADAPTED_BLOCKS, dropout: float = 0.0) -> None:
    """Freeze the model, and put LoRA on every projection of its last ``blocks``."""
    options = {"rank": RANK, "scale": SCALE, "dropout": dropout}
    linear_to_lora_layers(model.freeze(), blocks, options)
