"""Load and save a gated MLP's weights under the names and in the order that others use."""

from .layers import build_layer, load_layer, save_layer
from .layouts import LAYOUTS, Layout
from .sources import Weights

__all__ = ["LAYOUTS", "Layout", "Weights", "build_layer", "load_layer", "save_layer"]
