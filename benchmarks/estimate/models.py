"""mlx-lm's models at the sizes of public checkpoints, with weights that take no memory."""

import importlib
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers

ADAPTED_BLOCKS = 16  # as mlx-lm has by default, like the rank and scale below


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


def lazy_model(architecture: Architecture) -> nn.Module:
    """A float32 model whose random weights are not evaluated yet."""
    module = importlib.import_module(f"mlx_lm.models.{architecture.model_type}")
    return module.Model(module.ModelArgs.from_dict(architecture.config()))


def add_adapters(model: nn.Module, dropout: float = 0.0, blocks: int = ADAPTED_BLOCKS) -> None:
    linear_to_lora_layers(model.freeze(), blocks, {"rank": 8, "scale": 20.0, "dropout": dropout})


def drop_weights(model: nn.Module) -> None:
    """Replace each parameter by a view of a single zero."""
    model.update(
        tree_map(lambda p: mx.broadcast_to(mx.array(0, p.dtype), p.shape), model.parameters())
    )
    mx.eval(model.parameters())
