"""Match a checkpoint's keys to a layout, and say what would fit when they do not."""

from collections.abc import Collection, Iterable

from .layouts import LAYOUTS, Layout

# "biases" are the offsets of affine quantization, and "bias" is the projection's own.
FIELDS = ("weight", "bias", "scales", "biases")


def layer_keys(keys: Collection[str], layout: Layout, prefix: str) -> list[str]:
    """The keys of the layer's arrays. A missing one, or any other under ``prefix``, fails."""
    present = {key for key in keys if key.startswith(prefix)}
    projections = [prefix + name for name in layout.names.values()]
    found = present & {f"{name}.{field}" for name in projections for field in FIELDS}
    required = {f"{name}.weight" for name in projections}
    required |= {f"{name}.scales" for name in projections if f"{name}.biases" in found}
    branch_biases = {f"{prefix}{name}.bias" for name in (layout.gate, layout.up)}
    if branch_biases & found:  # both or neither
        required |= branch_biases
    missing = required - found
    unexpected = {key for key in present - found if not layout.ignores(key.removeprefix(prefix))}
    if not missing and not unexpected:
        return sorted(found)

    lines = [f"The keys under prefix={prefix!r} do not fit {layout}."]
    if missing:
        lines.append(f"Missing: {abridged(missing)}.")
    if unexpected:
        lines.append(f"Unexpected: {abridged(unexpected)}.")
    if missing:
        lines += _what_would_fit(set(keys), layout, prefix)
    else:
        lines.append(
            "The layer has no place for an inner norm, adapters or another library's "
            "quantization. If the keys belong to other layers, pass a Layout with ignore=."
        )
    raise ValueError("\n".join(lines))


def abridged(names: Iterable[str], limit: int = 6) -> str:
    """The first few of ``names``, with "layers.2" before "layers.10"."""
    ordered = sorted(names, key=lambda name: (len(name), name))
    more = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + more


def _what_would_fit(keys: set[str], layout: Layout, prefix: str) -> list[str]:
    """The least change of ``layout`` or ``prefix`` that finds all the weights."""
    own = _fitting_prefixes(keys, layout)
    if prefix in own:
        return []
    fits = {name: _fitting_prefixes(keys, other) for name, other in LAYOUTS.items()}
    if names := [repr(name) for name in fits if prefix in fits[name]]:
        return [f"The names fit layout={' or '.join(names)}. Check which branch is activated."]
    if own:
        return [f"This layout fits the prefixes {abridged(map(repr, own))}."]
    return [
        f"layout={name!r} fits the prefixes {abridged(map(repr, prefixes))}."
        for name, prefixes in fits.items()
        if prefixes
    ] or [f"No named layout fits any prefix. The keys are: {abridged(keys) or 'none'}."]


def _fitting_prefixes(keys: set[str], layout: Layout) -> set[str]:
    ending = f"{layout.down}.weight"
    candidates = (key.removesuffix(ending) for key in keys if f".{key}".endswith(f".{ending}"))
    names = layout.gate, layout.up
    return {prefix for prefix in candidates if all(f"{prefix}{n}.weight" in keys for n in names)}
