"""onnx/model.onnx: standard operators only, with the inputs and outputs of Hugging Face's ONNX text models."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from modeling_tinyllm import TinyLM
from onnx_tinyllm import Graph, Value


class PortableGraph(Graph):
    def __init__(self, model: TinyLM) -> None:
        super().__init__(model)
        ids = self.input("input_ids", np.int64, "batch_size", "sequence_length")
        real = self.input("attention_mask", np.int64, "batch_size", "total_sequence_length")
        positions = self.input("position_ids", np.int64, "batch_size", "sequence_length")
        self.output("logits", "batch_size", "sequence_length", model.vocab_size)
        self.mask = self.causal_mask(ids, real)
        self.turns = []
        if model.pos is None:
            cos, sin = self.rotary_tables()
            for table in (np.hstack([cos, cos]), np.hstack([-sin, sin])):
                self.turns.append(self.op("Unsqueeze", self.op("Gather", table, positions), [1]))
        self.logits(ids, positions, self.attend)
        self.nodes[-1].output[0] = "logits"

    def causal_mask(self, ids: Value, real: Value) -> Value:
        """(batch, 1, new tokens, all tokens): 0 where a token may look."""
        total = self.op("Gather", self.op("Shape", real), 1)
        past = self.op("Sub", total, self.op("Gather", self.op("Shape", ids), 1))
        asking = self.op("Unsqueeze", self.op("Range", past, total, 1), [1])
        is_earlier = self.op("LessOrEqual", self.op("Range", 0, total, 1), asking)
        is_real = self.op("Unsqueeze", self.op("Greater", real, 0), [1, 2])
        return self.op("Where", self.op("And", is_earlier, is_real), 0.0, -1e30)

    def attend(self, layer: int, qkv: Value) -> Value:
        heads = self.config.n_head
        qkv = self.op("Transpose", self.op("Reshape", qkv, [0, 0, 3, heads, self.head_size]), perm=[2, 0, 3, 1, 4])
        parts = [self.op("Gather", qkv, n) for n in range(3)]
        for n in (0, 1) if self.turns else ():
            partners = self.op("Gather", parts[n], np.roll(np.arange(self.head_size), self.head_size // 2), axis=3)
            parts[n] = self.op("Mul", parts[n], self.turns[0]) + self.op("Mul", partners, self.turns[1])
        for n, kind in ((1, "key"), (2, "value")):
            shape = ("batch_size", heads, "past_sequence_length", self.head_size)
            past = self.input(f"past_key_values.{layer}.{kind}", np.float32, *shape)
            name = self.output(f"present.{layer}.{kind}", "batch_size", heads, "total_sequence_length", self.head_size)
            parts[n] = self.op("Concat", past, parts[n], axis=2, names=(name,))
        queries = self.op("Mul", parts[0], self.head_size**-0.5)
        scores = self.op("MatMul", queries, self.op("Transpose", parts[1], perm=[0, 1, 3, 2])) + self.mask
        mixed = self.op("MatMul", self.op("Softmax", scores), parts[2])
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, self.config.d_model])


def write_graph(path: Path, model: TinyLM) -> float:
    """Write the graph, and return how far its logits are from the model's."""
    graph = PortableGraph(model)
    if sum(value.nbytes for value in graph.constants.values()) > 2e9:
        raise ValueError("this model is too large for one ONNX file, which holds 2 GB: leave onnx=True out")
    path.write_bytes(graph.proto({}).SerializeToString())
    del graph
    onnx.checker.check_model(path)

    T = min(12, model.block_size)
    ids = torch.randint(model.vocab_size, (2, T), generator=torch.Generator().manual_seed(0))
    real = np.ones((2, T), np.int64)
    real[1, : T // 3] = 0
    expected = [model(ids[:1])[0], model(ids[1:, T // 3 :])[0]]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()[3:]]
    cache = [np.zeros((2, model.config.n_head, 0, model.config.d_model // model.config.n_head), np.float32)] * len(
        names
    )
    steps = []
    for start, end in ((0, T - 1), (T - 1, T)) if T > 1 else ((0, 1),):
        positions = (real.cumsum(1) - 1).clip(0)[:, start:end]
        inputs = {"input_ids": ids[:, start:end].numpy(), "attention_mask": real[:, :end], "position_ids": positions}
        logits, *cache = session.run(None, inputs | dict(zip(names, cache, strict=True)))
        steps.append(torch.from_numpy(logits))
    rows = torch.cat(steps, 1)
    error = max(float((row[-len(own) :] - own).abs().max()) for row, own in zip(rows, expected, strict=True))
    if not error <= 1e-4 * max(1, float(expected[0].abs().max())):
        raise ValueError(f"onnx/model.onnx differs from the model by {error:.2g}; nothing was written")
    return error
