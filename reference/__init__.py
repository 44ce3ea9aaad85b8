"""The gated MLP in NumPy and in PyTorch. Neither imports MLX or swiglu_mlx.

``numpy_mlp.SwiGLU`` and ``torch_mlp.SwiGLU`` are built as the MLX layer is, and load its
``state_dict()``. Their forward and backward passes share no code.

Each module's ``GatedMLP`` also covers adapters, experts and the gradients of quantized weights.
It takes a flat dict of parameters, named as in MLX, for ``gate_proj``, ``up_proj``, ``down_proj``:

    <projection>.weight           (outputs, inputs), or uint32 words of packed codes
    <projection>.bias             (outputs,)                        optional
    <projection>.scales, .biases  (outputs, groups)                 if the weight is packed
    <projection>.lora_a, .lora_b  (inputs, rank), (rank, outputs)   optional
    <projection>.m                (outputs,), DoRA's magnitudes     optional, with the factors
    <projection>.mask             (tokens, inputs)                  optional, with the factors

``mask`` is the adapter's dropout: 0 where an input is dropped, and 1 / (1 - p) elsewhere.
For experts each has a leading expert axis, and the LoRA factors are transposed, as in mlx-lm.
Experts take neither ``m`` nor ``mask``.
"""
