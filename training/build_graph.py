"""Writes DeBERTa-v3-xsmall's forward pass as an ONNX graph that holds no weights.

pip install onnx
python -m training.build_graph
"""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from semcache_core.models.deberta import GRAPH, HEAD_SIZE, HEADS, LAYERS, MAX_OFFSET, prepared
from semcache_core.models.files import DEBERTA

_OF_THE_RUNTIME = ("DynamicQuantizeMatMul", "Gelu")


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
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
        self.nodes.append(
            helper.make_node(op, names, [output], output, domain=domain, **attributes)
        )
        return output

    def dense(self, name: str, x: str) -> str:
        return self(
            "DynamicQuantizeMatMul", x, f"{name}.bytes", f"{name}.scale", "", f"{name}.bias"
        )

    def norm(self, name: str, x: str) -> str:
        parts = (f"{name}.LayerNorm.{part}" for part in ("weight", "bias"))
        return self("LayerNormalization", x, *parts, epsilon=1e-7)

    def attend(self, name: str, x: str, reach: tuple[str, str]) -> str:
        split = self("Reshape", self.dense(name, x), [0, 0, 3, HEADS, HEAD_SIZE])
        heads = self("Transpose", split, perm=[2, 0, 3, 1, 4])
        query, key, value = (self("Gather", heads, part) for part in range(3))

        def by_offset(content: str, table: str, offsets: str) -> str:
            products = self("MatMul", content, self("Slice", f"{name}.{table}", *reach, [2]))
            return self("GatherElements", products, offsets, axis=3)

        def flipped(matrices: str) -> str:
            return self("Transpose", matrices, perm=[0, 1, 3, 2])

        scores = self(
            "Sum",
            self("MatMul", query, flipped(key)),
            by_offset(query, "key_offsets", "offsets"),
            flipped(by_offset(key, "query_offsets", "flipped_offsets")),
        )
        mixed = self("MatMul", self("Softmax", scores), value)
        return self("Reshape", self("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def forward(self) -> str:
        length = self("Min", self("Shape", "words", start=1, end=2), [MAX_OFFSET])
        reach = self("Sub", [MAX_OFFSET], length), self("Add", [MAX_OFFSET], length)
        x = self.norm("deberta.embeddings", "words")
        for layer in range(LAYERS):
            name = f"deberta.encoder.layer.{layer}"
            attended = self.attend(f"{name}.attention.self", x, reach)
            if layer == LAYERS - 1:  # only the first token is read from here on
                x, attended = (self("Gather", t, 0, axis=1) for t in (x, attended))
            attended = self.dense(f"{name}.attention.output.dense", attended)
            x = self.norm(f"{name}.attention.output", self("Add", attended, x))
            inner = self("Gelu", self.dense(f"{name}.intermediate.dense", x))
            inner = self.dense(f"{name}.output.dense", inner)
            x = self.norm(f"{name}.output", self("Add", inner, x))
        pooled = self("Gelu", self("Gemm", x, "pooler.dense.weight", "pooler.dense.bias", transB=1))
        return self("Gemm", pooled, "classifier.weight", "classifier.bias", transB=1)


def placeholder(name: str, weight: np.ndarray) -> TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
    tensor = TensorProto(name=name, dims=weight.shape, data_type=kind)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="given at load")
    return tensor


def main() -> None:
    graph = Graph()
    logits = helper.make_tensor_value_info(graph.forward(), TensorProto.FLOAT, None)
    inputs = [
        helper.make_tensor_value_info(
            "words", TensorProto.FLOAT, ["orders", "n", HEADS * HEAD_SIZE]
        ),
        *(
            helper.make_tensor_value_info(name, TensorProto.INT64, ["orders", HEADS, "n", "n"])
            for name in ("offsets", "flipped_offsets")
        ),
    ]
    weights = [placeholder(*item) for item in sorted(prepared(DEBERTA.locate(), {}).items())]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "deberta", inputs, [logits], weights),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
        ir_version=9,
    )
    GRAPH.write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main()
