"""Tiny mlx-lm models, in memory and as a folder that needs no download."""

import importlib
import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

VOCABULARY = 96
CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}


def build(model_type="llama", **changes):
    family = importlib.import_module(f"mlx_lm.models.{model_type}")
    config = {**CONFIG, "model_type": model_type, **changes}
    return family.Model(family.ModelArgs.from_dict(config))


def adapted(model, dropout=0.0, blocks=None, **options):
    """``model``, frozen, with LoRA adapters that all have a gradient."""
    model.freeze()
    settings = {"rank": 4, "scale": 2.0, "dropout": dropout, **options}
    linear_to_lora_layers(model, blocks or len(model.layers), settings)
    for module in model.modules():
        if "lora_b" in module:
            module.lora_b = 0.1 * mx.random.normal(module.lora_b.shape)
    return model


def batch(size=3, length=11, vocabulary=VOCABULARY):
    """Token ids, and lengths that leave out some prompts and some padding."""
    lengths = mx.array([[row, length - 2 * row] for row in range(size)])
    return mx.random.randint(0, vocabulary, (size, length + 1)), lengths


def uneven_batch():
    """Rows to trim, to leave out and to keep whole, with real token ids in their padding."""
    lengths = mx.array([[3, 20], [40, 96], [50, 49], [1, 7], [30, 61]])
    return mx.random.randint(0, VOCABULARY, (5, 97)), lengths


def save(folder):
    """Write a model with its tokenizer, and a data set, under ``folder``."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    mx.random.seed(0)
    model, data = folder / "model", folder / "data"
    model.mkdir()
    data.mkdir()
    weights = dict(tree_flatten(build().parameters()))
    mx.save_safetensors(str(model / "model.safetensors"), weights)
    (model / "config.json").write_text(json.dumps({**CONFIG, "model_type": "llama"}))

    characters = ["<end>", *map(chr, range(32, 31 + VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({c: i for i, c in enumerate(characters)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.save(str(model / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))

    lines = [json.dumps({"text": f"{n} and {n} make {2 * n}."}) for n in range(8)]
    for split in ("train", "valid", "test"):
        (data / f"{split}.jsonl").write_text("\n".join(lines))
    return model, data
