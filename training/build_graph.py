"""Writes the default models' forward passes as ONNX graphs that hold no weights.

pip install onnx
python -m training.build_graph
"""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from semcache_core.matching.models.encoders import Deberta, MiniLM, Weights
from semcache_core.matching.models.files import DEBERTA, MINILM

_OF_THE_RUNTIME = ("DynamicQuantizeMatMul", "Gelu")
_WORDS = helper.make_tensor_value_info("words", TensorProto.FLOAT, ["texts", "n", 384])


class Encoder:
    """What both models share. Calling it adds a node, and returns the name of its output."""

    def __init__(self, heads: int, epsilon: float) -> None:
        self._heads, self._epsilon = heads, epsilon
        self._nodes: list[onnx.NodeProto] = []
        self._names = (f"t{n}" for n in itertools.count())

    def __call__(self, op: str, *inputs: str | list[int] | int, **attributes: Any) -> str:
        names = [
            x
            if isinstance(x, str)
            else self("Constant", value=numpy_helper.from_array(np.array(x)))
            for x in inputs
        ]
        output = next(self._names)
        domain = "com.microsoft" if op in _OF_THE_RUNTIME else ""
        self._nodes.append(
            helper.make_node(op, names, [output], output, domain=domain, **attributes)
        )
        return output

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

    def flipped(self, matrices: str) -> str:
        return self("Transpose", matrices, perm=[0, 1, 3, 2])

    def query_key_value(self, name: str, x: str) -> list[str]:
        split = self("Reshape", self.dense(name, x), [0, 0, 3, self._heads, -1])
        heads = self("Transpose", split, perm=[2, 0, 3, 1, 4])
        return [self("Gather", heads, part) for part in range(3)]

    def mixed(self, scores: str, value: str) -> str:
        mixed = self("MatMul", self("Softmax", scores), value)
        return self("Reshape", self("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def after_attention(self, name: str, x: str, attended: str, *, by_token: bool = False) -> str:
        dense = self.dense_by_token if by_token else self.dense
        attended = self.dense(f"{name}.attention.output.dense", attended)
        x = self.norm(f"{name}.attention.output", self("Add", attended, x))
        inner = self("Gelu", dense(f"{name}.intermediate.dense", x))
        return self.norm(f"{name}.output", self("Add", dense(f"{name}.output.dense", inner), x))

    def saved(self, inputs: list[onnx.ValueInfoProto], output: str, weights: Weights) -> bytes:
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        given = [placeholder(*item) for item in sorted(weights.items())]
        model = helper.make_model(
            helper.make_graph(self._nodes, "forward", inputs, outputs, given),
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
    add = Encoder(MiniLM.HEADS, epsilon=1e-12)
    positions = add("Slice", "positions", [0], add("Shape", "words", start=1, end=2))
    x = add.norm("embeddings", add("Add", "words", positions))
    for name in (f"encoder.layer.{layer}" for layer in range(MiniLM.LAYERS)):
        query, key, value = add.query_key_value(f"{name}.attention.self", x)
        attended = add.mixed(add("MatMul", query, add.flipped(key)), value)
        x = add.after_attention(name, x, attended, by_token=True)
    return add.saved([_WORDS], x, MiniLM.prepared(MINILM.locate()))


def deberta_graph() -> bytes:
    add, middle = Encoder(Deberta.HEADS, epsilon=1e-7), [Deberta.MAX_OFFSET]
    length = add("Min", add("Shape", "words", start=1, end=2), middle)
    reach = add("Sub", middle, length), add("Add", middle, length)

    def by_offset(content: str, table: str, offsets: str) -> str:
        products = add("MatMul", content, add("Slice", table, *reach, [2]))
        return add("GatherElements", products, offsets, axis=3)

    x = add.norm("deberta.embeddings", "words")
    for layer in range(Deberta.LAYERS):
        name = f"deberta.encoder.layer.{layer}"
        query, key, value = add.query_key_value(attention := f"{name}.attention.self", x)
        scores = add(
            "Sum",
            add("MatMul", query, add.flipped(key)),
            by_offset(query, f"{attention}.key_offsets", "offsets"),
            add.flipped(by_offset(key, f"{attention}.query_offsets", "flipped_offsets")),
        )
        attended = add.mixed(scores, value)
        if layer == Deberta.LAYERS - 1:  # only the first token is read from here on
            x, attended = (add("Gather", t, 0, axis=1) for t in (x, attended))
        x = add.after_attention(name, x, attended)
    pooled = add("Gelu", add("Gemm", x, "pooler.dense.weight", "pooler.dense.bias", transB=1))
    logits = add("Gemm", pooled, "classifier.weight", "classifier.bias", transB=1)
    offsets = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["texts", Deberta.HEADS, "n", "n"])
        for name in ("offsets", "flipped_offsets")
    ]
    return add.saved([_WORDS, *offsets], logits, Deberta.prepared(DEBERTA.locate(), {}))


if __name__ == "__main__":
    MiniLM.GRAPH.write_bytes(minilm_graph())
    Deberta.GRAPH.write_bytes(deberta_graph())
