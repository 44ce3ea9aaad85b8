"""A tiny version of each architecture in the installed mlx-lm."""

import importlib
import os
from pathlib import Path

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_map

from tests.support.tiny_models import VOCABULARY

BLOCKS, WIDTH, HIDDEN, HEADS, HEAD = 4, 32, 64, 2, 16
# Shorter than the tests' widest rows and longer than their narrowest, so both cases run.
WINDOW = 40


def _all(value, names):
    return dict.fromkeys(names.split(), value)


# Config fields under all their spellings. Each architecture takes those that it knows.
FIELDS = {
    **_all(VOCABULARY, "vocab_size num_vocab vocab_size_per_layer_input"),
    **_all(BLOCKS, "num_hidden_layers num_layers n_layer n_layers num_transformer_layers"),
    **_all(WIDTH, "hidden_size n_embd d_model model_dim block_dim dim_model_base"),
    **_all(HIDDEN, "intermediate_size intermediate_size_mlp dense_intermediate_size n_inner"),
    **_all(HIDDEN, "ffn_hidden_size ff_intermediate_size hidden_dim block_ff_dim"),
    **_all(HEADS, "num_attention_heads num_heads n_head n_heads num_attention_groups"),
    **_all(HEADS, "num_key_value_heads num_kv_heads n_kv_heads"),
    **_all(HEAD, "head_dim global_head_dim hidden_size_per_head kv_channels v_head_dim"),
    **_all(512, "max_position_embeddings n_positions n_ctx block_size model_max_length"),
    **_all(WINDOW, "sliding_window sliding_window_size attention_window_size loop_window_size"),
    **_all(WINDOW, "attention_chunk_size window_size"),
    **_all(1e-5, "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon"),
    **_all(1e4, "rope_theta rotary_emb_base rope_local_base_freq swa_rope_theta"),
    **_all(1.0, "attention_multiplier embedding_multiplier residual_multiplier logits_scaling"),
    **_all(1.0, "scale_depth scale_emb routed_scaling_factor"),
    **_all(0.5, "partial_rotary_factor rotary_pct"),
    **_all(False, "attention_bias mlp_bias use_bias conv_bias tie_word_embeddings"),
    **_all(True, "use_qk_norm use_conv_bias use_qkv_bias norm_topk_prob"),
    **_all(None, "rope_scaling"),
    # Experts
    **_all(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_all(2, "num_experts_per_tok num_experts_per_token moe_topk moe_k"),
    **_all(1, "n_shared_experts num_shared_experts num_shared_expert n_group topk_group"),
    **_all(1, "first_k_dense_replace num_dense_layers decoder_sparse_step moe_layer_freq"),
    **_all(WIDTH, "moe_intermediate_size expert_ffn_hidden_size moe_hidden_size share_expert_dim"),
    **_all(WIDTH, "shared_expert_intermediate_size shared_intermediate_size"),
    "moe_shared_expert_intermediate_size": WIDTH,
    "mlp_only_layers": [],
    # Latent and sparse attention
    **_all(16, "kv_lora_rank q_lora_rank o_lora_rank index_head_dim"),
    **_all(8, "qk_nope_head_dim qk_rope_head_dim rotary_dim"),
    "index_n_heads": HEADS,
    # Recurrences and convolutions
    **_all(4, "conv_kernel conv_L_cache conv1d_width mamba_d_conv linear_conv_kernel_dim"),
    **_all(8, "state_size ssm_state_size mamba_d_state time_step_rank"),
    **_all(HEADS, "linear_num_key_heads linear_num_value_heads"),
    **_all(32, "linear_key_head_dim linear_value_head_dim"),
    **_all(4, "mamba_num_heads mamba_n_heads"),
    **_all(16, "mamba_head_dim mamba_d_head"),
    **_all(1, "n_groups mamba_n_groups"),
    **_all(False, "mamba_proj_bias"),
    "mamba_expand": 2,
    "mamba_d_ssm": HIDDEN,
}

ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "llama_4_scaling_beta": 0.1,
    "original_max_position_embeddings": WINDOW,
}
ROPE_BY_LAYER_TYPE = {
    **ALTERNATING,
    "rope_parameters": dict.fromkeys(ALTERNATING["layer_types"], ROPE),
}
BAILING = {"layer_group_size": 2, "group_norm_size": 2}
GEMMA3 = {"sliding_window_pattern": 2}
GEMMA4 = {**ALTERNATING, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
KIMI = {
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "num_heads": HEADS,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    }
}
LFM2 = {
    "block_multiple_of": 8,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": False,
    "full_attn_idxs": [1, 3],
}
LONGCAT = {
    **_all(True, "mla_scale_q_lora mla_scale_kv_lora"),
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "zero_expert_num": 1,
}
SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}

# What an architecture needs besides.
OWN_FIELDS = {
    "afm7": {"hidden_dim": WIDTH, "num_kv_reuse_layers": 2},
    "afmoe": ALTERNATING,
    "apertus": {"post_norm": False, "qk_norm": True},
    "baichuan_m1": {"sliding_window_layers": [0, 2], "conv_window": 2},
    "bailing_hybrid": BAILING,
    "bailing_moe_linear": BAILING,
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": HIDDEN, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": HEADS, "clip_qkv": 8, "rope_theta": 1e4},
    },
    "deepseek_v2": {"rope_scaling": {"type": "yarn", "factor": 2.0}},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {**ALTERNATING, "is_moe_layer": [False, True] * 2},
    "gear": ALTERNATING,
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gemma3n": {
        **GEMMA4,
        "final_logit_softcapping": 30.0,
        "activation_sparsity_pattern": [0.5, 0.0] * 2,
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 4,
    },
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "glm_moe_dsa": {**SIGMOID_ROUTER, "index_topk": 2048, "rope_parameters": ROPE},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan": {
        "use_mixed_mlp_moe": True,
        "use_cla": True,
        "cla_share_factor": 2,
        "rope_scaling": {"type": "dynamic", "alpha": 2.0, "factor": 1.0},
    },
    "jamba": {
        **_all(1, "attn_layer_offset expert_layer_offset"),
        **_all(2, "attn_layer_period expert_layer_period"),
    },
    "kimi_k3": KIMI,
    "kimi_linear": KIMI,
    "lfm2": LFM2,
    "lfm2-vl": LFM2,
    "lfm2_moe": {**LFM2, "use_expert_bias": True},
    "lille-130m": {"n_embd": 2 * WIDTH},
    "llama4": {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 0] * 2},
    "longcat_flash": LONGCAT,
    "longcat_flash_ngram": {
        **LONGCAT,
        "ngram_vocab_size_ratio": 2,
        "emb_split_num": 2,
        "emb_neighbor_num": 3,
    },
    "mamba2": {"time_step_limit": (0.0, 100.0), "num_heads": 4},
    "mellum": ROPE_BY_LAYER_TYPE,
    "mimo_v2_flash": {
        **SIGMOID_ROUTER,
        **_all([0, 1] * 2, "hybrid_layer_pattern moe_layer_freq"),
        **_all(True, "add_swa_attention_sink_bias add_full_attention_sink_bias"),
        **_all(HEADS, "swa_num_attention_heads swa_num_key_value_heads"),
        **_all(HEAD, "swa_head_dim swa_v_head_dim"),
    },
    "minicpm3": {"rope_scaling": {"long_factor": 1.0}},
    "minimax_m3_vl": {"moe_layer_freq": [0, 1] * 2},
    "ministral3": {"rope_parameters": ROPE},
    "mistral4": {"rope_parameters": ROPE},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 1}, "ffn": {"ffn_mult": 1.0}}] * BLOCKS
    },
    "nemotron_h": {"hybrid_override_pattern": list("M*-E")},
    "olmo_hybrid": {"linear_allow_neg_eigval": True},
    "openelm": {
        **_all([HEADS] * BLOCKS, "num_query_heads num_kv_heads"),
        "ffn_dim_divisor": 8,
        "ffn_multipliers": [2.0] * BLOCKS,
    },
    "phi3small": {"dense_attention_every_n_layers": 1, "gegelu_limit": 20.0},
    "plamo": {"n_shared_head": HEADS},
    "rwkv7": _all(8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    "spark2_5": ROPE_BY_LAYER_TYPE,
    "step3p5": {"moe_top_k": 2},
}


LEFT_OUT = {
    "bitnet": "its kernel needs Metal, and has no gradient",
    "deepseek_v41": "MLX cannot differentiate its router, in mlx-lm either",
    "muse_spark": "its kernel needs Metal",
    "recurrent_gemma": "it skips nn.Module's constructor, so mlx-lm cannot train it",
    "olmo": "it needs the package ai2-olmo",
    "prism_hadamard_qwen35": "it is qwen3_5, built only from a packed checkpoint",
}


def names():
    folder = Path(mlx_lm.__file__).parent / "models"
    files = sorted(folder.glob("*.py"))
    found = [file.stem for file in files if "\nclass Model(" in file.read_text(encoding="utf-8")]
    return [name for name in found if name not in LEFT_OUT]


def swept(*usual):
    """These architectures, or with ALL_ARCHITECTURES=1 in the environment, every one."""
    return names() if os.environ.get("ALL_ARCHITECTURES") else list(usual)


def build(name, **changes):
    family = importlib.import_module(f"mlx_lm.models.{name}")
    config = {**FIELDS, "model_type": name, **OWN_FIELDS.get(name, {}), **changes}
    config.setdefault("text_config", dict(config))
    model = family.Model(family.ModelArgs.from_dict(config))
    if name == "phi3small":  # it would write past the end of so small a vocabulary
        model._dummy_tokenizer_ids = mx.array([VOCABULARY - 1])
    # Weights that start at zero would hide a whole path, or give rwkv7 gradients of NaN.
    return model.update(tree_map(_nudged, model.parameters()))


def _nudged(weight):
    if not mx.issubdtype(weight.dtype, mx.floating):
        return weight
    return weight + 0.02 * mx.random.normal(weight.shape, weight.dtype)
