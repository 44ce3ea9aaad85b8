"""The gated MLP in NumPy and in PyTorch. They share no code with each other or with MLX.

Both take a flat dict of parameters, named as in MLX. For ``gate_proj``, ``up_proj``, ``down_proj``:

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
