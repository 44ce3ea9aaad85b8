"""Match a checkpoint's keys to a layout, and say what would fit when they do not."""

from collections.abc import Collection, Iterable

from .layouts import LAYOUTS, Layout

# "biases" are the offsets of affine quantization, and "bias" is the projection's own.
FIELDS = ("weight", "bias", "scales", "biases")


def select(keys: Collection[str], layout: Layout, prefix: str) -> dict[str, dict[str, str]]:
    """The key of each field of each stored projection. Any other key under ``prefix`` fails."""
    under = {key for key in keys if key.startswith(prefix)}
    found = {
        name: {field: key for field in FIELDS if (key := f"{prefix}{name}.{field}") in under}
        for name in layout.names.values()
    }
    required = {f"{prefix}{name}.weight" for name in found}
    required |= {f"{prefix}{name}.scales" for name in found if "biases" in found[name]}
    if "bias" in found[layout.gate] or "bias" in found[layout.up]:
        required |= {f"{prefix}{name}.bias" for name in (layout.gate, layout.up)}
    missing = required - under
    unused = under - {key for fields in found.values() for key in fields.values()}
    unexpected = {key for key in unused if not layout.ignores(key.removeprefix(prefix))}
    if not missing and not unexpected:
        return found

    lines = [f"The keys under prefix={prefix!r} do not fit {layout}."]
    if missing:
        lines.append(f"Missing: {some(missing)}.")
    if unexpected:
        lines.append(f"Unexpected: {some(unexpected)}.")
    if missing:
        lines += _alternatives(set(keys), layout, prefix)
    else:
        lines.append(
            "The layer has no place for an inner norm, adapters or another library's "
            "quantization. If the keys belong to other layers, pass a Layout with ignore=."
        )
    raise ValueError("\n".join(lines))


def some(names: Iterable[str], limit: int = 6) -> str:
    """The first few of ``names``, with "layers.2" before "layers.10"."""
    ordered = sorted(names, key=lambda name: (len(name), name))
    more = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + more


def _alternatives(keys: set[str], layout: Layout, prefix: str) -> list[str]:
    """The least change of ``layout`` or ``prefix`` that finds all the weights."""
    own = _prefixes(keys, layout)
    if prefix in own:
        return []
    fits = {name: _prefixes(keys, other) for name, other in LAYOUTS.items()}
    if names := [repr(name) for name in fits if prefix in fits[name]]:
        return [f"The names fit layout={' or '.join(names)}. Check which branch is activated."]
    if own:
        return [f"This layout fits the prefixes {some(map(repr, own))}."]
    return [
        f"layout={name!r} fits the prefixes {some(map(repr, prefixes))}."
        for name, prefixes in fits.items()
        if prefixes
    ] or [f"No named layout fits any prefix. The keys are: {some(keys) or 'none'}."]


def _prefixes(keys: set[str], layout: Layout) -> set[str]:
    ending = f"{layout.down}.weight"
    candidates = (key.removesuffix(ending) for key in keys if f".{key}".endswith(f".{ending}"))
    return {p for p in candidates if {f"{p}{layout.gate}.weight", f"{p}{layout.up}.weight"} <= keys}
