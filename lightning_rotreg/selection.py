"""Name a model's modules, and match the user's ``include`` and ``exclude`` patterns against those names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

# torch.compile, FSDP and checkpoint_wrapper add these levels, which users never named.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@dataclass
class Member:
    """One module of a model, listed once however many names it has."""

    name: str
    module: nn.Module
    included: bool
    excluded: bool
    in_metric: bool

    @property
    def left_out(self) -> str | None:
        """Why the patterns leave this module out, if they do."""
        if self.excluded:
            return "excluded"
        if not self.included:
            return "not included"
        return "inside a metric" if self.in_metric else None


def select(model: nn.Module, include: Sequence[str] | None, exclude: Sequence[str] | None) -> list[Member]:
    """List every module. A pattern takes the modules it names and all that is inside them; ``exclude`` wins."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    members: dict[int, Member] = {}
    names, matched = [], set()

    def visit(module: nn.Module, name: str, included: bool, excluded: bool, in_metric: bool) -> None:
        names.append(name)
        hits = {pattern for pattern in (*(include or ()), *(exclude or ())) if fnmatchcase(name, pattern)}
        matched.update(hits)
        included = included or not hits.isdisjoint(include or ())
        excluded = excluded or not hits.isdisjoint(exclude or ())
        in_metric = in_metric or is_metric(module)
        member = members.setdefault(id(module), Member(name, module, included, excluded, in_metric))
        member.included |= included
        member.excluded |= excluded
        # A metric may hold the user's own net as its feature extractor.
        member.in_metric &= in_metric
        path.add(id(module))
        for part, child in _children(module):
            if id(child) not in path:
                inner = name if part in _WRAPPERS else f"{name}.{part}" if name else part
                visit(child, inner, included, excluded, in_metric)
        path.remove(id(module))

    path: set[int] = set()
    visit(model, "", include is None, False, False)
    for option, patterns in (("include", include), ("exclude", exclude)):
        for pattern in patterns or ():
            if pattern not in matched:
                raise ValueError(
                    f"{option}={pattern!r} matches no module of {type(model).__name__}. "
                    f"Nearest names: {near_names(pattern, names)}. Correct the pattern, or pass {option}= without it."
                )
    return list(members.values())


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    # named_children would hide the second name of a module that is held twice.
    return ((name, child) for name, child in module._modules.items() if child is not None)


def is_metric(module: nn.Module) -> bool:
    # By name, because importing torchmetrics would add seconds to every plain PyTorch use.
    return any(base.__module__.startswith("torchmetrics.") for base in type(module).__mro__)


def near_names(wanted: str, names: Sequence[str]) -> str:
    known = [name for name in dict.fromkeys(names) if name]
    # The commonest slip is a missing prefix: "layer1" for "model.layer1".
    near = [name for name in known if fnmatchcase(name, f"*.{wanted}")][:3]
    near += get_close_matches(wanted, known, n=3, cutoff=0.4) or known[:3]
    return ", ".join(map(repr, dict.fromkeys(near))) or "none"


def listing(items: Sequence[str], limit: int = 12) -> str:
    """Join names for a message."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
