"""Ways of mixing tokens that a trial on made-up rows might not set off, read from a model's graph.

The graph's first input is the token ids. Its width must be one that no other size shares.
"""

import mlx.core as mx

from ...proof.graph import Graph, Node, Op, names

COMPARISONS = {"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"}
CHOOSING = {"ArgReduce", "ArgPartition", "ArgSort", *COMPARISONS}
RUNNING_TOTALS = {"Scan", "CumSum"}


def relates_ids(graph: Graph) -> bool:
    """Whether ids meet those at other positions, as in a mask between packed documents."""
    ids, *arrays = graph.inputs
    from_ids = {ids.name}
    from_weights = {node.name for node in arrays if mx.issubdtype(node.dtype, mx.floating)}
    for op in graph.ops:
        inputs = set(names(op.inputs))
        is_pairwise = any(node.shape.count(ids.shape[1]) > 1 for node in op.outputs)
        if inputs & from_ids and (is_pairwise or op.name in RUNNING_TOTALS):
            return True
        if inputs & from_weights:
            from_weights.update(names(op.outputs))
        elif inputs & from_ids:
            from_ids.update(names(op.outputs))
    return False


def has_capacity(graph: Graph) -> bool:
    """Whether tokens' choices, such as of an expert, are counted and the count is compared."""
    ids = graph.inputs[0]
    from_tokens, choices, counts = {ids.name}, set[str](), set[str]()
    for op in graph.ops:
        inputs, outputs = from_tokens.intersection(names(op.inputs)), names(op.outputs)
        if not inputs:
            continue
        if inputs & counts and (op.name in COMPARISONS or op.name == "Minimum"):
            return True
        from_tokens.update(outputs)
        if inputs <= choices and (inputs & counts or _counts_tokens(op, ids.shape[1])):
            counts.update(outputs)
        if inputs <= choices or (op.name in CHOOSING and _reads_floats(op)):
            choices.update(outputs)
    return False


def _counts_tokens(op: Op, width: int) -> bool:
    def token_axes(node: Node) -> int:
        return sum(size % width == 0 for size in node.shape)

    if op.name in ("Reduce", "Sum"):
        return token_axes(op.outputs[0]) < token_axes(op.inputs[0])
    return op.name in {*RUNNING_TOTALS, "ArgSort", "Matmul"}


def _reads_floats(op: Op) -> bool:
    return mx.issubdtype(op.inputs[0].dtype, mx.floating)
