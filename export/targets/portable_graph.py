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
        self.positions = self.input("position_ids", np.int64, "batch_size", "sequence_length")
        self.output("logits", "batch_size", "sequence_length", model.vocab_size)
        self.mask = self.make_causal_mask(ids, real)
        if self.config.positions == "rope":
            cos, sin = self.make_rotary_tables()
            self.cos = self.op("Unsqueeze", self.op("Gather", np.hstack([cos, cos]), self.positions), [1])
            self.sin = self.op("Unsqueeze", self.op("Gather", np.hstack([-sin, sin]), self.positions), [1])
        self.run(ids)
        self.nodes[-1].output[0] = "logits"

    def make_causal_mask(self, ids: Value, real: Value) -> Value:
        """(batch, 1, new tokens, all tokens): 0 where a token may look."""
        total = self.op("Gather", self.op("Shape", real), 1)
        past = self.op("Sub", total, self.op("Gather", self.op("Shape", ids), 1))
        asking = self.op("Unsqueeze", self.op("Range", past, total, 1), [1])
        is_earlier = self.op("LessOrEqual", self.op("Range", 0, total, 1), asking)
        is_real = self.op("Unsqueeze", self.op("Greater", real, 0), [1, 2])
        return self.op("Where", self.op("And", is_earlier, is_real), 0.0, -1e30)

    def split_heads(self, qkv: Value) -> list[Value]:
        heads = self.op("Reshape", qkv, [0, 0, sum(self.config.head_counts), self.head_size])
        return self.split(self.op("Transpose", heads, perm=[0, 2, 1, 3]), self.config.head_counts, axis=1)

    def rotate(self, x: Value) -> Value:
        partners = self.op("Gather", x, np.roll(np.arange(self.head_size), self.head_size // 2), axis=3)
        return x * self.cos + partners * self.sin

    def attend(self, layer: int, q: Value, k: Value, v: Value) -> Value:
        k = self.extend_cache(f"{layer}.key", k)
        v = self.extend_cache(f"{layer}.value", v)
        if self.config.n_kv_head:
            shared = np.arange(self.config.n_head) * self.n_kv_head // self.config.n_head
            k, v = (self.op("Gather", part, shared, axis=1) for part in (k, v))
        scores = self.op("MatMul", q * self.head_size**-0.5, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        mixed = self.op("MatMul", self.op("Softmax", scores + self.mask), v)
        return self.op(
            "Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, self.config.n_head * self.head_size]
        )

    def extend_cache(self, name: str, new: Value) -> Value:
        start = ("batch_size", self.n_kv_head)
        past = self.input(f"past_key_values.{name}", np.float32, *start, "past_sequence_length", self.head_size)
        present = self.output(f"present.{name}", *start, "total_sequence_length", self.head_size)
        return self.op("Concat", past, new, axis=2, names=(present,))


def write_graph(path: Path, model: TinyLM) -> None:
    path.write_bytes(PortableGraph(model).make_proto({}).SerializeToString())


def check_graph(path: Path, model: TinyLM) -> float:
    """How far its logits are from the model's, on a padded batch and a cached step."""
    onnx.checker.check_model(path)
    T = min(12, model.block_size)
    ids = torch.randint(model.vocab_size, (2, T), generator=torch.Generator().manual_seed(0))
    real = np.ones((2, T), np.int64)
    real[1, : T // 3] = 0
    expected = [model(ids[:1])[0], model(ids[1:, T // 3 :])[0]]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    pasts = session.get_inputs()[3:]
    names = [past.name for past in pasts]
    cache = [np.zeros((2, past.shape[1], 0, past.shape[3]), np.float32) for past in pasts]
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
