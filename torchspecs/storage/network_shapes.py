"""Reads from one of our default networks the options that build it again."""

from typing import Any, TypedDict

from torch import nn

from torchspecs._compat.module_state import children
from torchspecs.spec.batch import Key

_PER_AGENT = ("PerAgentNetwork", "PerAgentModule")
_DEFAULT = ("DefaultNetwork", "RecurrentNetwork", *_PER_AGENT)


class NetworkShape(TypedDict):
    """A default network, without its weights.

    Attributes:
        options: `hidden`, `recurrent` and `share_params`, as `train` takes them.
        kind: "mlp", "grid" or "candidates".
        layout: That of a `GridNet` or a `CandidateNet`.
    """

    options: dict[str, Any]
    kind: str
    layout: Any
    in_keys: list[Key]


def network_shape(net: nn.Module) -> NetworkShape | None:
    """None for a user's net and for our public ones.

    It goes by the names in the state dict, so it also reads the networks of an old pickle.
    """
    kind = type(net)
    if not (kind.__module__.startswith("torchspecs.") and kind.__name__ in _DEFAULT):
        return None
    per_agent = kind.__name__ in _PER_AGENT
    one: Any = net.get_submodule("copies.0") if per_agent else net
    parts = dict(children(one))
    options: dict[str, Any] = {"share_params": not per_agent, "recurrent": None}
    if "cell" in parts:
        cells = dict(children(parts["cell"]))
        options["recurrent"] = "lstm" if "lstm" in cells else "gru"
        size = cells[options["recurrent"]].hidden_size
        options["hidden"] = (*_widths(parts["body"])[:-1], size, size)
    elif hasattr(one, "layout"):
        options["hidden"] = one.hidden
    else:
        # Where all inputs are categories, the first layer is a table in the encoder.
        table = dict(parts["encoder"].named_parameters(recurse=False)).get("weight")
        first = [] if table is None else [table.shape[1]]
        options["hidden"] = (*first, *_widths(parts["head"]))[:-1]
    return NetworkShape(
        options=options,
        kind=one.kind if hasattr(one, "layout") else "mlp",
        layout=getattr(one, "layout", None),
        in_keys=list(one.in_keys),
    )


def _widths(layers: nn.Module) -> list[int]:
    """Less those of layers that the user has replaced, which a pickle holds whole."""
    return [layer.out_features for layer in layers.children() if isinstance(layer, nn.Linear)]
