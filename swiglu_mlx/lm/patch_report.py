"""What ``patch`` did, and how that prints."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """What ``patch`` did, by module path. The root module's path is the empty string.

    Attributes:
        patched: The gated MLPs that have the lean backward pass.
        skipped: Each module that resembles a gated MLP, and why it was left alone.
        projections: The adapted projections outside those MLPs that have the lean backward pass.
        smaller_gain: Each projection of unknown class that runs its own code, and why.
    """

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    projections: list[str] = field(default_factory=list)
    smaller_gain: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        sections = {
            "patched": dict.fromkeys(self.patched, ""),
            "projections": dict.fromkeys(self.projections, ""),
            "smaller gain": self.smaller_gain,
            "skipped": self.skipped,
        }
        groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for verdict, reasons in sections.items():
            for path, reason in reasons.items():
                groups[verdict, _pattern(path), reason].append(path)
        rows = [
            (verdict, len(paths), pattern if len(paths) > 1 else paths[0] or "(root)", reason)
            for (verdict, pattern, reason), paths in groups.items()
        ]
        if not rows:
            return "no gated MLP found"
        verdict_width, path_width = (max(len(str(row[i])) for row in rows) for i in (0, 2))
        return "\n".join(
            f"{verdict:<{verdict_width}} {count:>4}  {path:<{path_width}}  {reason}".rstrip()
            for verdict, count, path, reason in rows
        )


def _pattern(path: str) -> str:
    return ".".join("*" if step.isdigit() else step for step in path.split("."))
