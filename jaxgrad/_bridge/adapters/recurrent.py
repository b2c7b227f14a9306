"""The adapter of torch's LSTM and GRU, and of their cells.

torch keeps the gates as rows of one matrix, and has a bias beside each of its two matrices. Other libraries
keep the sum of the two biases wherever nothing comes between them.
"""

import re
from typing import Any

from jaxgrad._bridge.adapters.base import Adapter, Convention, JaxSite, Target, equal_parts, single
from jaxgrad._bridge.layouts import SAME, TRANSPOSE
from jaxgrad._bridge.names import join

_NAME = re.compile(r"(?P<tensor>(?:weight|bias)_[ih]h)(?:_(?P<cell>l(?P<depth>\d+)(?P<reverse>_reverse)?))?")
_NO_BIAS = (
    "nnx.GRUCell has no bias inside its reset gate, where torch has one. Use jaxgrad.nn.GRU, or "
    "give the cell one: cell.dense_h = nnx.Linear(hidden, 3 * hidden, rngs=rngs)"
)


def _summed(name: str) -> Convention:
    return Convention((Target(name, is_added=True),), SAME)


class Recurrent(Adapter):
    is_isolated = False  # A cell takes (carry, x), and a layer may or may not return its carry.

    def __init__(self, *spellings: list[str]) -> None:
        self.spellings = spellings
        """Flax's letters for the gates, in torch's order."""

    def alias(self, name: str) -> tuple[str, str] | None:
        found = _NAME.fullmatch(name)
        if not found or not found["cell"]:
            return None
        return found["cell"], found["tensor"]

    def is_matrix(self, layer: Any, name: str) -> bool:
        return name.startswith("weight")

    def conventions(self, layer: Any, name: str, site: JaxSite) -> list[Convention]:
        if not (found := _NAME.fullmatch(name)):
            return [single(name)]
        options = []
        for cell in self._cells(layer, found):
            for option in self._in_cell(layer.hidden_size, found["tensor"]):
                options.append(option.under(cell))
        return [single(name), *options]

    def _cells(self, layer: Any, found: re.Match[str]) -> list[str]:
        """Where the cell may be in the JAX layer."""
        if not found["cell"]:
            return ["", "cell"]
        levels = [found["depth"], f"cells.{found['depth']}"]
        if layer.num_layers == 1:
            levels.append("")
        direction = ""
        if layer.bidirectional:
            direction = "backward_rnn" if found["reverse"] else "forward_rnn"
        return [join(level, direction, last) for level in levels for last in ("", "cell")]

    def _in_cell(self, width: int, tensor: str) -> list[Convention]:
        source = tensor[-2]  # "i" for the input, "h" for the hidden state.
        if tensor.startswith("weight"):
            options = [single(f"dense_{source}.kernel", TRANSPOSE), single(tensor)]
            for gates in self.spellings:
                # NNX writes "if_", since "if" is a keyword, and yet "hf".
                names = [f"{source}{gate}.kernel".replace("hf_", "hf") for gate in gates]
                options.append(equal_parts(names, len(gates) * width, TRANSPOSE))
            return options
        return [single(f"dense_{source}.bias"), single(tensor), *self._biases(width, source == "h")]

    def _biases(self, width: int, is_hidden: bool) -> list[Convention]:
        raise NotImplementedError


class LSTM(Recurrent):
    def _biases(self, width: int, is_hidden: bool) -> list[Convention]:
        by_gate = equal_parts([f"h{gate}.bias" for gate in "ifgo"], 4 * width, SAME)
        if is_hidden:
            return [by_gate, single("bias")]
        added = tuple(target._replace(is_added=True) for target in by_gate.targets)
        return [by_gate._replace(targets=added), _summed("dense_h.bias"), _summed("bias")]


class GRU(Recurrent):
    def _biases(self, width: int, is_hidden: bool) -> list[Convention]:
        if not is_hidden:
            return [equal_parts(["ir.bias", "iz.bias", "in.bias"], 3 * width, SAME), single("bias")]
        reset, update, new = equal_parts(["ir.bias", "iz.bias", "hn.bias"], 3 * width, SAME).targets
        both = (range(2 * width),)
        return [
            Convention((reset._replace(is_added=True), update._replace(is_added=True), new), SAME),
            Convention((Target("bias", both, both, is_added=True), new._replace(name="bias_n")), SAME),
            _summed("dense_i.bias")._replace(refusal=_NO_BIAS),
        ]


_LSTM = LSTM(["i", "f", "g", "o"], ["i", "f_", "g", "o"])
_GRU = GRU(["r", "z", "n"])
ADAPTERS: dict[tuple[str, str], Adapter] = {
    ("torch", "LSTM"): _LSTM,
    ("torch", "LSTMCell"): _LSTM,
    ("torch", "GRU"): _GRU,
    ("torch", "GRUCell"): _GRU,
}
