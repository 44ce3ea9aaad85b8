"""Where each family of checkpoints keeps the gate, up and down projections."""

from dataclasses import KW_ONLY, dataclass, fields
from fnmatch import fnmatchcase

from ..settings import Settings, check_flag

ROLES = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, repr=False)
class Layout:
    """How a checkpoint stores a layer. A projection's keys are ``name.weight`` and ``name.bias``.

    Args:
        gate: The name of the projection whose output is activated.
        up: The name of the other branch. The same name as ``gate`` means that they are fused.
        down: The name of the output projection.
        up_first: In a fused projection, up comes before gate.
        interleaved: In a fused projection, the two alternate instead of taking a half each.
        transposed: Weights are (in, out), and biases (1, out). Biases of (out,) are read too.
        activation: The activation that the weights were trained with, if the layout implies one.
        ignore: Glob patterns for keys under the prefix that belong to other layers, and the exact
            names of config entries that do not bear on this one.
    """

    gate: str
    up: str
    down: str
    _: KW_ONLY
    up_first: bool = False
    interleaved: bool = False
    transposed: bool = False
    activation: str | None = None
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names = self.gate, self.up, self.down
        if not all(isinstance(name, str) and name for name in names) or self.down in names[:2]:
            raise ValueError(
                f"Expected names for gate and up, and another for down, received {names}."
            )
        for flag in ("up_first", "interleaved", "transposed"):
            check_flag(flag, getattr(self, flag))
        if (self.up_first or self.interleaved) and not self.fused:
            raise ValueError(
                "Expected one name for gate and up, as up_first and interleaved describe a fused "
                f"projection, received {self.gate!r} and {self.up!r}."
            )
        if self.activation is not None:
            Settings(self.activation)
        if not (isinstance(self.ignore, tuple) and all(isinstance(p, str) for p in self.ignore)):
            raise ValueError(f"Expected ignore to be a tuple of strings, received {self.ignore!r}.")

    @property
    def fused(self) -> bool:
        return self.gate == self.up

    @property
    def names(self) -> dict[str, str]:
        """The checkpoint's name for each of the layer's projections."""
        return dict(zip(ROLES, (self.gate, self.up, self.down), strict=True))

    def fused_rows(self, hidden: int) -> dict[str, slice]:
        """The rows of a fused projection that the gate and up projections take."""
        if self.interleaved:
            first, second = slice(0, None, 2), slice(1, None, 2)
        else:
            first, second = slice(hidden), slice(hidden, None)
        gate, up = (second, first) if self.up_first else (first, second)
        return {"gate_proj": gate, "up_proj": up}

    def ignores(self, key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self.ignore)

    def __repr__(self) -> str:
        # Errors offer layouts to paste, so this leaves out the defaults.
        options = [(f.name, getattr(self, f.name)) for f in fields(self) if f.kw_only]
        changed = "".join(f", {name}={value!r}" for name, value in options if value)
        return f"Layout({self.gate!r}, {self.up!r}, {self.down!r}{changed})"


LAYOUTS = {
    "hf": Layout("gate_proj", "up_proj", "down_proj"),
    "meta": Layout("w1", "w3", "w2"),
    "phi3": Layout("gate_up_proj", "gate_up_proj", "down_proj"),
    "xformers": Layout("w12", "w12", "w3"),
    "xformers_unpacked": Layout("w1", "w2", "w3"),
    "dinov2": Layout("weights_in", "weights_in", "weights_out"),
    "timm": Layout("fc1_g", "fc1_x", "fc2"),
    "timm_packed": Layout("fc1", "fc1", "fc2"),
    "t5": Layout("wi_0", "wi_1", "wo", activation="gelu_tanh"),
    "modernbert": Layout("Wi", "Wi", "Wo", activation="gelu"),
    # GGUF's MLP shares "blk.N." with the rest of the block, whose other names start with no "f".
    "gguf": Layout("ffn_gate", "ffn_up", "ffn_down", ignore=("[!f]*", "ffn_norm.*")),
    "megatron": Layout("linear_fc1", "linear_fc1", "linear_fc2", ignore=("*._extra_state",)),
    "qwen1": Layout("w2", "w1", "c_proj"),
    "ignis": Layout("gate", "up", "down"),
}


def as_layout(layout: str | Layout) -> Layout:
    if isinstance(layout, Layout):
        return layout
    if isinstance(layout, str) and layout in LAYOUTS:
        return LAYOUTS[layout]
    raise ValueError(
        f"Expected layout to be a Layout or one of {', '.join(LAYOUTS)}, received {layout!r}."
    )


def as_prefix(prefix: str) -> str:
    """``prefix`` with its trailing dot, so that "layers.1" does not match "layers.10"."""
    if not isinstance(prefix, str):
        raise TypeError(f"Expected prefix to be a string, received {prefix!r}.")
    return prefix.removesuffix(".") + "." if prefix else ""
