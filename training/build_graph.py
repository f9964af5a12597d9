"""Writes the default models' forward passes as ONNX graphs that hold no weights.

pip install onnx
python -m training.build_graph

A graph takes several texts end to end. Each token's position in its own text tells them apart.
"""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from semcache_core.matching.models.encoders import Deberta, EarlyExit, MiniLM, Weights
from semcache_core.matching.models.files import DEBERTA, MINILM, VERIFIER_TUNING

_OF_THE_RUNTIME = ("DynamicQuantizeMatMul", "FusedMatMul", "Gelu")
_STATES = helper.make_tensor_value_info("states", TensorProto.FLOAT, ["n", 384])
_POSITIONS = helper.make_tensor_value_info("positions", TensorProto.INT64, ["n"])


class Encoder:
    """What both models share. Calling it adds a node, and returns the name of its output."""

    def __init__(self, heads: int, epsilon: float, by_token: Collection[str] = ()) -> None:
        self._heads, self._epsilon, self._by_token = heads, epsilon, by_token
        self._nodes: list[onnx.NodeProto] = []
        self._names = (f"t{n}" for n in itertools.count())

    def __call__(self, op: str, *inputs: str | list[int] | float, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = next(self._names)
        domain = "com.microsoft" if op in _OF_THE_RUNTIME else ""
        self._nodes.append(
            helper.make_node(op, names, [output], output, domain=domain, **attributes)
        )
        return output

    def _constant(self, value: list[int] | float) -> str:
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        return self("Constant", value=numpy_helper.from_array(array))

    def places(self) -> str:
        """Of the tokens, among those of all the texts."""
        return self("Range", 0, self("Size", "positions"), 1)

    def mask(self) -> str:
        """Added to the scores, it keeps each token's attention within its own text."""
        starts = self("Sub", self.places(), "positions")
        return self("Where", self("Equal", self("Unsqueeze", starts, [1]), starts), 0.0, -1e9)

    def plain(self, name: str, x: str) -> str:
        return self("Gemm", x, f"{name}.weight", f"{name}.bias", transB=1)

    def dense(self, name: str, x: str) -> str:
        return self(
            "DynamicQuantizeMatMul", x, f"{name}.bytes", f"{name}.scale", "", f"{name}.bias"
        )

    def dense_by_token(self, name: str, x: str) -> str:
        """Scales each token first, so that one with large values does not blur the others."""
        sizes = self("ReduceMax", self("Abs", x), axes=[-1])
        scaled = self("Div", x, sizes)
        product = self("DynamicQuantizeMatMul", scaled, f"{name}.bytes", f"{name}.scale")
        return self("Add", self("Mul", product, sizes), f"{name}.bias")

    def norm(self, name: str, x: str) -> str:
        parts = (f"{name}.LayerNorm.{part}" for part in ("weight", "bias"))
        return self("LayerNormalization", x, *parts, epsilon=self._epsilon)

    def heads(self, name: str, x: str) -> str:
        """Query, key and value, for each head and token."""
        split = self("Reshape", self.dense(name, x), [0, 3, self._heads, -1])
        return self("Transpose", split, perm=[1, 2, 0, 3])

    def attended(self, heads: str, *biases: str) -> str:
        query, key, value = (self("Slice", heads, [part], [part + 1]) for part in range(3))
        scores = self("FusedMatMul", query, key, transB=1)
        for bias in biases:
            scores = self("Add", scores, bias)
        mixed = self("MatMul", self("Softmax", scores), value)
        return self("Reshape", self("Transpose", mixed, perm=[2, 0, 1, 3]), [0, -1])

    def after_attention(self, name: str, x: str, attended: str) -> str:
        def dense(part: str, y: str) -> str:
            way = self.dense_by_token if part in self._by_token else self.dense
            return way(f"{name}.{part}.dense", y)

        x = self.norm(
            f"{name}.attention.output", self("Add", dense("attention.output", attended), x)
        )
        inner = self("Gelu", dense("intermediate", x))
        return self.norm(f"{name}.output", self("Add", dense("output", inner), x))

    def saved(self, output: str, name: str, weights: Weights, *inputs: Any) -> bytes:
        self._nodes.append(helper.make_node("Identity", [output], [name]))
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)]
        given = [placeholder(*item) for item in sorted(weights.items())]
        model = helper.make_model(
            helper.make_graph(self._nodes, "forward", [_STATES, *inputs], outputs, given),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
            ir_version=9,
        )
        return bytes(model.SerializeToString())


def placeholder(name: str, weight: np.ndarray) -> TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
    tensor = TensorProto(name=name, dims=weight.shape, data_type=kind)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="given at load")
    return tensor


def minilm_graph() -> bytes:
    add = Encoder(MiniLM.HEADS, epsilon=1e-12, by_token=["intermediate", "output"])
    x = add.norm("embeddings", add("Add", "states", add("Gather", "by_position", "positions")))
    mask = add.mask()
    for name in (f"encoder.layer.{layer}" for layer in range(MiniLM.LAYERS)):
        attended = add.attended(add.heads(f"{name}.attention.self", x), mask)
        x = add.after_attention(name, x, attended)
    return add.saved(x, "new_states", MiniLM.prepared(MINILM.locate()), _POSITIONS)


def deberta_graph(layers: range, weights: Weights) -> bytes:
    add = Encoder(Deberta.HEADS, epsilon=1e-7, by_token=["attention.output", "output"])
    middle = [Deberta.MAX_OFFSET]
    longest = add("Min", add("Add", add("ReduceMax", "positions"), 1), middle)
    reach = add("Sub", middle, longest), add("Add", middle, longest)
    mask, cells = add.mask(), _offset_cells(add, longest)
    square = add("Concat", [2, Deberta.HEADS], add("Shape", mask), axis=0)

    x = "states" if layers.start else add.norm("deberta.embeddings", "states")
    for layer in layers:
        name = f"deberta.encoder.layer.{layer}"
        heads = add.heads(attention := f"{name}.attention.self", x)
        table = add("Cast", add("Slice", f"{attention}.offsets", *reach), to=TensorProto.FLOAT)
        products = add("FusedMatMul", add("Slice", heads, [0], [2]), table, transB=1, transBatchB=1)
        by_offset = add("GatherElements", add("Reshape", products, [0, 0, -1]), cells, axis=2)
        attended = add.attended(
            heads, add("ReduceSum", add("Reshape", by_offset, square), [0]), mask
        )
        if layer == Deberta.LAYERS - 1:  # only each text's first token is read from here on
            first = add("Equal", "positions", 0)
            x, attended = (add("Compress", t, first, axis=0) for t in (x, attended))
        x = add.after_attention(name, x, attended)
    if layers.stop < Deberta.LAYERS:
        return add.saved(x, "new_states", weights, _POSITIONS)
    logits = add.plain("classifier", add("Gelu", add.plain("pooler.dense", x)))
    return add.saved(logits, "logits", weights, _POSITIONS)


def _offset_cells(add: Encoder, longest: str) -> str:
    """For each two tokens, where the query's product with their offset lies, and the key's."""
    key = add.places()
    query, width = add("Unsqueeze", key, [1]), add("Mul", longest, 2)
    offset = add(
        "Max", add("Min", add("Add", add("Sub", query, key), longest), add("Sub", width, 1)), 0
    )
    cells = [add("Add", add("Mul", token, width), offset) for token in (query, key)]
    return add(
        "Tile", add("Reshape", add("Concat", *cells, axis=0), [2, 1, -1]), [1, Deberta.HEADS, 1]
    )


def exit_graph() -> bytes:
    add = Encoder(heads=0, epsilon=0)
    x = add("Gelu", add.plain("exit.token", "states"))
    views = add("Slice", x, [0], [1]), add("ReduceMean", x, axes=[0]), add("ReduceMax", x, axes=[0])
    pooled = add("Gelu", add.plain("exit.pair", add("Concat", *views, axis=1)))
    weights = EarlyExit.prepared(load_file(VERIFIER_TUNING))
    return add.saved(add.plain("exit.odds", pooled), "log_odds", weights)


if __name__ == "__main__":
    MiniLM.GRAPH.write_bytes(minilm_graph())
    lower, upper = Deberta.prepared(DEBERTA.locate(), {})
    Deberta.GRAPHS[0].write_bytes(deberta_graph(range(Deberta.LOWER_LAYERS), lower))
    Deberta.GRAPHS[1].write_bytes(deberta_graph(range(Deberta.LOWER_LAYERS, Deberta.LAYERS), upper))
    EarlyExit.GRAPH.write_bytes(exit_graph())
