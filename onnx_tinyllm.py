# /// script
# requires-python = ">=3.14"
# dependencies = ["torch>=2.10", "safetensors[torch]>=0.8", "onnx>=1.24", "onnxruntime>=1.32"]
# ///
"""TinyLM, generating and scoring through ONNX Runtime. Keep it beside modeling_tinyllm.py.

    from onnx_tinyllm import TinyLM  # the only line that changes

From a shell: python onnx_tinyllm.py "Once upon a time".

The graph is made from the model in memory, by running the model file's network on symbols. The sampler and the token
loop are the model file's too. In shapes, B counts rows and T tokens.
"""

import copy
import ctypes
import dataclasses
import functools
import math
import os
import platform
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import modeling_tinyllm
from modeling_tinyllm import (
    WORTH_SHARING,
    Backend,
    CachedReader,
    Completion,
    Config,
    Memory,
    Parts,
    Pass,
    PromptCache,
    Reader,
    Row,
    Sampler,
    Score,
    Tokenizer,
    TorchBackend,
    Window,
    bind_kernel,
    check_range,
    get_weight_and_bias,
    is_customised,
    main,
    make_rotation,
)

try:
    import numpy as np
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    advice = f"onnx_tinyllm needs {error.name}: pip install onnx onnxruntime"
    raise (SystemExit if __name__ == "__main__" else ImportError)(advice) from None

__all__ = ["Completion", "Config", "PromptCache", "Score", "TinyLM", "Tokenizer"]

Array = np.ndarray
CPU = torch.device("cpu")
GUESSES = 7  # tokens that a draft runs ahead
SMALL = 4_000_000  # weights: with fewer, int8 gains little in a step
LARGE = 8_000_000  # with more, a step is bound by reading them

# ==== 1. The network as a graph ====


class Value(NamedTuple):
    """A tensor in a graph."""

    graph: "Graph"
    name: str

    def __add__(self, other: Any) -> "Value":  # type: ignore[override]
        return self.graph.op("Add", self, other)

    def __mul__(self, other: Any) -> "Value":  # type: ignore[override]
        return self.graph.op("Mul", self, other)


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": lambda x: x.graph.op("Gelu", x, approximate="none"),
    "gelu_tanh": lambda x: x.graph.op("Gelu", x, approximate="tanh"),
    "relu": lambda x: x.graph.op("Relu", x),
    "relu2": lambda x: x * x.graph.op("Relu", x),
    "silu": lambda x: x * x.graph.op("Sigmoid", x),
}


def check_support(config: Config) -> None:
    if config.activation not in ACTIVATIONS:
        raise ValueError(f"the ONNX add-on has no activation {config.activation!r}: use modeling_tinyllm alone")


class Graph(Backend):
    """A graph under construction, and all operations but attention's, in standard operators."""

    def __init__(self, model: Any) -> None:
        check_support(model.config)
        super().__init__(Parts(model, lambda module: module), positions=None)  # a subclass names its own inputs
        self.block_size = model.block_size
        self.head_size = self.config.d_head
        self.n_kv_head = self.config.head_counts[1]
        self.nodes: list[Any] = []
        self.constants: dict[str, Array] = {}
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []

    def make_value(self, name: str) -> Value:
        return Value(weakref.proxy(self), name)  # so that the constants go when the graph does

    def input(self, name: str, dtype: Any, *shape: int | str) -> Value:
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return self.make_value(name)

    def output(self, name: str, *shape: int | str) -> str:
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def name_of(self, value: Any) -> str:
        if value is None or isinstance(value, Value):
            return value.name if value else ""
        if isinstance(value, Tensor):
            value = to_array(value)
        name = f"constant{len(self.constants)}"
        value = np.asarray(value, np.float32 if type(value) is float else None, order="C")
        self.constants[name] = value.astype(np.int64) if value.dtype == np.int32 else value  # NumPy's int may be that
        return name

    def op(self, kind: str, *inputs: Any, names: tuple[str, ...] = (), **attributes: Any) -> Value:
        domain, _, kind = kind.rpartition(".")
        names = names or (f"{kind}{len(self.nodes)}",)
        self.nodes.append(helper.make_node(kind, map(self.name_of, inputs), names, domain=domain, **attributes))
        return self.make_value(names[0])

    def lookup(self, table: nn.Embedding, ids: Value) -> Value:
        return self.op("Gather", table.weight, ids)

    def norm(self, module: Any, x: Value) -> Value:
        if isinstance(module, nn.LayerNorm):
            return self.op("LayerNormalization", x, module.weight, module.bias, epsilon=float(module.eps))
        return self.rms_norm(x, to_array(module.weight), float(module.eps))

    def rms_norm(self, x: Value, gain: Array, epsilon: float) -> Value:
        mean_square = self.op("ReduceMean", self.op("Pow", x, 2.0), [-1])
        return self.op("Div", x, self.op("Sqrt", mean_square + epsilon)) * gain

    def linear(self, module: nn.Module, x: Value) -> Value:
        weight, bias = map(to_array, get_weight_and_bias(module))
        y = self.op("MatMul", x, weight.T)
        return y + bias if bias.any() else y

    def halve(self, x: Value) -> list[Value]:
        return self.split(x, [self.config.d_ff] * 2, axis=-1)

    def split(self, x: Value, sizes: list[int], axis: int) -> list[Value]:
        names = tuple(f"part{len(self.nodes)}_{n}" for n in range(len(sizes)))
        self.op("Split", x, sizes, names=names, axis=axis)
        return [self.make_value(name) for name in names]

    def activate(self, x: Value) -> Value:
        return ACTIVATIONS[self.config.activation](x)

    def add(self, x: Value, branch: Value) -> Value:
        return x + branch

    def cap(self, logits: Value, cap: float) -> Value:
        return self.op("Tanh", self.op("Div", logits, float(cap))) * float(cap)

    def make_rotary_tables(self) -> tuple[Array, Array]:
        """The cosines and the sines, (position, head size / 2): what a rotation makes of 1 paired with 0."""
        ones = (torch.arange(self.head_size) < self.head_size // 2).float()
        rotate = make_rotation(torch.arange(self.block_size), self.head_size, self.config.rope_theta)
        cos, sin = rotate(ones)[0].chunk(2, 1)
        return to_array(cos), to_array(sin)

    def make_proto(self, outside: dict[str, Array]) -> Any:
        """The ONNX model. The constants in `outside` are left out, for the runtime to be handed."""
        tensors = []
        for name, value in self.constants.items():
            if name in outside:
                kind = helper.np_dtype_to_tensor_dtype(value.dtype)
                tensors.append(TensorProto(name=name, data_type=kind, dims=value.shape, data_location="EXTERNAL"))
                tensors[-1].external_data.add(key="location", value="memory")
            else:
                tensors.append(numpy_helper.from_array(value, name))
        graph = helper.make_graph(self.nodes, "TinyLM", self.inputs, self.outputs, tensors)
        domains = {node.domain for node in self.nodes}
        versions = [helper.make_opsetid(domain, 1 if domain else 20) for domain in domains]
        return helper.make_model(graph, opset_imports=versions, ir_version=9)


def to_array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().float().numpy()


# ==== 2. The graph for ONNX Runtime's own kernels ====


class FastGraph(Graph):
    """Tokens (B, T) and a cache, which is updated in place, to the logits at `keep`, and their scores if asked."""

    def __init__(self, model: Any, precision: str) -> None:
        super().__init__(model)
        self.precision = precision
        self.inputs_seen = {} if precision == "float32" else measure_inputs(model)
        self.uneven = find_uneven(self.inputs_seen)
        self.is_rotary = self.config.positions == "rope"
        self.padded_size = round_up(self.head_size, 16 if self.is_rotary else 8)  # what the attention kernel takes
        ids = self.input("ids", np.int64, "B", "T")
        self.positions = self.input("positions", np.int64, "B", "T")
        self.keep = self.input("keep", np.int64, 1, "kept", 2)
        self.ends = self.input("ends", np.int32, "B")  # each row's last position
        self.length = self.input("length", np.int32, 1)  # the furthest of those, plus one
        targets = self.input("targets", np.int64, 1, "scored", 1)
        self.has_just_kept = False
        self.rotary: list[Any] = [None, None]
        if self.is_rotary:
            padding = ((0, 0), (0, (self.padded_size - self.head_size) // 2))
            self.rotary = [self.make_value(self.name_of(np.pad(table, padding))) for table in self.make_rotary_tables()]

        # A sink that takes no attention changes no result, but selects the kernel that is faster at reading a text.
        sink = None if precision == "int8 by block" else np.full(self.config.n_head, -1e30, np.float32)
        self.sink = self.make_value(self.name_of(sink))

        self.run(ids)
        self.nodes[-1].output[0] = self.output("logits", 1, "kept", self.config.vocab_size)
        branches = {
            "then_branch": make_branch(
                helper.make_node("LogSoftmax", ["logits"], ["logprobs"], axis=2),
                helper.make_node("GatherElements", ["logprobs", targets.name], ["picked"], axis=2),
            ),
            "else_branch": make_branch(helper.make_node("Cast", [targets.name], ["none"], to=TensorProto.FLOAT)),
        }
        self.op("If", self.input("scoring", np.bool_, 1), names=(self.output("scores", 1, "scored", 1),), **branches)

    def split_heads(self, qkv: Value) -> list[Any]:
        """The attention kernel splits the heads itself, and takes all three as one unless a norm comes between."""
        if not self.config.qk_norm:
            return [qkv, None, None]
        return self.split(qkv, [count * self.padded_size for count in self.config.head_counts], axis=-1)

    def norm(self, module: Any, x: Value) -> Value:
        if not (self.config.qk_norm and any(module in (block.q_norm, block.k_norm) for block in self.parts.blocks)):
            return super().norm(module, x)
        share = self.head_size / self.padded_size  # the zeros thin the mean
        gain = self.pad_heads(to_array(module.weight)) * share**0.5
        heads = self.op("Reshape", x, [0, 0, -1, self.padded_size])
        return self.op("Reshape", self.rms_norm(heads, gain, module.eps * share), [0, 0, -1])

    def rotate(self, x: Any) -> Any:
        return x  # the attention kernel does

    def attend(self, layer: int, q: Value, k: Any, v: Any) -> Value:
        shape = ("B", self.n_kv_head, "room", self.padded_size)
        past = [self.input(f"past{2 * layer + n}", np.float32, *shape) for n in range(2)]
        present = [self.output(f"present{2 * layer + n}", *shape) for n in range(2)]
        mixed = self.op(
            "com.microsoft.GroupQueryAttention",
            *(q, k, v, *past, self.ends, self.length, *self.rotary, None, None, self.sink),
            names=(f"mixed{layer}", *present),
            num_heads=self.config.n_head,
            kv_num_heads=self.n_kv_head,
            scale=self.head_size**-0.5,
            do_rotary=self.is_rotary,
        )
        self.has_just_kept = layer == len(self.parts.blocks) - 1
        return self.op("GatherND", mixed, self.keep) if self.has_just_kept else mixed

    def add(self, x: Value, branch: Value) -> Value:
        if self.has_just_kept:
            x = self.op("GatherND", x, self.keep)
            self.has_just_kept = False
        return x + branch

    def linear(self, module: nn.Module, x: Value) -> Value:
        weight, bias = map(to_array, get_weight_and_bias(module))
        if any(module is block.qkv for block in self.parts.blocks):
            weight, bias = self.pad_heads(weight), self.pad_heads(bias)
        elif any(module is block.out for block in self.parts.blocks):
            weight = self.pad_heads(weight.T).T

        is_down = any(module is block.down for block in self.parts.blocks)  # its huge inputs differ from token to token
        if self.precision == "float32" or (self.precision == "int8 by row" and is_down and module in self.uneven):
            y = self.op("com.microsoft.FusedMatMul", x, weight, transB=1)
        elif module in self.uneven:
            y = self.int8_with_care(weight, x, self.inputs_seen[module], module is self.parts.head)
        elif self.precision == "int8 by row":
            y = self.int8_by_row(weight, x)
        else:
            y = self.int8_by_block(weight, x, max(64, math.gcd(weight.shape[1], 256)))
        return y + bias if bias.any() else y

    def pad_heads(self, rows: Array) -> Array:
        """Each head is filled up with zeros, half by half, so that rotary pairs stay half a head apart."""
        if self.padded_size == self.head_size:
            return rows
        places = np.arange(self.head_size)
        places[self.head_size // 2 :] += (self.padded_size - self.head_size) // 2
        heads = rows.reshape(-1, self.head_size, *rows.shape[1:])
        padded = np.zeros((len(heads), self.padded_size, *rows.shape[1:]), np.float32)
        padded[:, places] = heads
        return padded.reshape(-1, *rows.shape[1:])

    def int8_by_row(self, weight: Array, x: Value) -> Value:
        """A scale for each token and one for each output. For many tokens it is the faster of the two."""
        values, scales = quantize(weight, 63)  # 7 bits: without VNNI, sums of 8 saturate
        largest = self.op("ReduceMax", self.op("Abs", x), [-1])
        x = self.op("QuantizeLinear", self.op("Div", x, largest), 1 / 127, np.uint8(128))
        return self.op("com.microsoft.MatMulIntegerToFloat", x, values.T, largest, scales / 127, np.uint8(128))

    def int8_by_block(self, weight: Array, x: Value, size: int) -> Value:
        """A scale for each run of so many inputs."""
        outputs, inputs = weight.shape
        if inputs % size:
            weight = np.pad(weight, ((0, 0), (0, -inputs % size)))
        values, scales = quantize(weight.reshape(outputs, -1, size), 127)
        values = values.view(np.uint8)
        values += 128
        sizes = {"K": inputs, "N": outputs, "block_size": size}
        return self.op("com.microsoft.MatMulNBits", x, values, scales, bits=8, accuracy_level=4, **sizes)

    def int8_with_care(self, weight: Array, x: Value, sizes: Array, is_head: bool) -> Value:
        """For inputs of which a few dwarf the rest. Half of that goes into the weights; the largest may stay float."""
        usual = np.sqrt(np.square(sizes / (sizes.mean(1, keepdims=True) + 1e-30)).mean(0))
        shift = np.sqrt(usual.clip(max(np.median(usual), 0.1)) / np.linalg.norm(weight, axis=0).clip(1e-6))
        is_by_row = self.precision == "int8 by row"
        largest = np.argsort(-usual)[: 16 if is_head or is_by_row else 0]
        is_rest = ~np.isin(np.arange(len(usual)), largest)
        rest = (weight * (shift * is_rest), self.op("Mul", x, is_rest / shift))
        y = self.int8_by_row(*rest) if is_by_row else self.int8_by_block(*rest, 64)
        return y + self.op("MatMul", self.op("Gather", x, largest, axis=2), weight[:, largest].T) if len(largest) else y


def find_uneven(inputs_seen: dict[nn.Module, Array]) -> set[nn.Module]:
    """The layers whose inputs are far from noise, which gives 4 here. If most are, the model bears little in any."""
    found = {layer for layer, own in inputs_seen.items() if np.median(own.max(1) / (own.mean(1) + 1e-30)) >= 10}
    return set(inputs_seen) if 2 * len(found) > len(inputs_seen) else found


def measure_inputs(model: Any) -> dict[nn.Module, Array]:
    """How large each input of each linear layer is, (tokens, inputs), on a fixed run of tokens."""
    sizes = {}

    def watch(module: Any) -> Callable[[Tensor], Tensor]:
        kernel = bind_kernel(module, torch.float32)

        def run(x: Tensor) -> Tensor:
            sizes[module] = x.abs().numpy()
            return x if module is model.head else kernel(x)

        return run if isinstance(module, nn.Linear | nn.MultiheadAttention) else kernel

    positions = torch.arange(min(16, model.block_size))[None]
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        TorchBackend(Parts(model, watch), positions).run((positions * 37 + 262) % model.vocab_size)
    return sizes


def make_branch(*nodes: Any) -> Any:
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    return helper.make_graph(nodes, result.name, [], [result])


def round_up(number: int, step: int) -> int:
    return number + -number % step


def quantize(weight: Array, top: int) -> tuple[Array, Array]:
    """Integers up to `top`, and a scale for each run of the last axis. In slices, to need little memory."""
    values = np.empty(weight.shape, np.int8)
    scales = np.empty(weight.shape[:-1], np.float32)
    for start in range(0, len(weight), 64):
        part = slice(start, start + 64)
        scales[part] = np.abs(weight[part]).max(-1, initial=1e-30) / top
        values[part] = np.rint(weight[part] / scales[part][..., None])
    return values, scales


def count_weights(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def choose_stepper(model: Any, B: int) -> str:
    """The fastest precision for one token a row, where int8 is allowed. Scoring has no rows."""
    if B and count_weights(model) < SMALL:
        return "float32"
    return "int8 by block" if B in (1, 2) else "int8 by row"


class Process:
    """What a fork, such as a DataLoader's worker, cannot take over: it has none of its parent's other threads."""

    building = threading.Lock()
    runtimes: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def start_anew(cls) -> None:
        cls.building = threading.Lock()
        for runtime in cls.runtimes:  # to free one would wait for its threads for ever, so it is never freed
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Process.start_anew)


class Session:
    """A graph, ready to run. Threads may share it."""

    def __init__(self, model: Any, precision: str) -> None:
        for name, parameter in model.named_parameters() if model._int8 is not None else ():
            check_range(name, parameter, torch.float32)  # int8 would turn NaN into a number
        with torch.device("cpu"):  # whatever the default is
            graph = FastGraph(model, precision)
        self.store_shape = (len(model.blocks.layers), 2, graph.n_kv_head, graph.padded_size)
        self.vocab_size = model.config.vocab_size
        large = {name: value for name, value in graph.constants.items() if value.size > 1024}
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(value) for name, value in large.items()}
        settings = onnxruntime.SessionOptions()
        settings.add_external_initializers(list(values), list(values.values()))  # it copies or packs these
        self.table = values.get(graph.nodes[0].input[0])  # but can read the embedding where it lies
        if self.table:
            settings.add_initializer(graph.nodes[0].input[0], self.table)
        settings.intra_op_num_threads = torch.get_num_threads()
        settings.log_severity_level = 3
        settings.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        # A thread that waits for work spins, against those of other sessions. A small model has no time to wake one.
        spin = "100" if count_weights(model) > LARGE else "1000"
        settings.add_session_config_entry("session.intra_op.spin_duration_us", spin)
        source = graph.make_proto(large).SerializeToString()
        self.runtime = onnxruntime.InferenceSession(source, settings, ["CPUExecutionProvider"])
        Process.runtimes.add(self.runtime)


class Run:
    """A session bound to arrays: write into the inputs, call it, and read the outputs."""

    def __init__(self, session: Session, store: Array, B: int, T: int, keep: Array, targets: Any = ()) -> None:
        self.session = session
        self.store = store
        self.ids = np.zeros((B, T), np.int64)
        self.positions = np.zeros((B, T), np.int64)
        self.ends = np.zeros(B, np.int32)
        self.length = np.zeros(1, np.int32)
        self.keep = np.stack(np.divmod(keep, T), 1)[None].astype(np.int64)
        self.targets = np.array(targets, np.int64).reshape(1, -1, 1)
        self.scoring = np.array([len(targets) > 0])
        self.scores = np.empty(self.targets.shape, np.float32)
        self.logits = np.empty((1, len(keep), session.vocab_size), np.float32)
        self.result = torch.from_numpy(self.logits[0])

        self.binding = session.runtime.io_binding()
        names = ("ids", "positions", "ends", "length", "keep", "targets", "scoring")
        inputs = {name: getattr(self, name) for name in names}
        outputs = {"logits": self.logits, "scores": self.scores}
        for n, part in enumerate(part for layer in store for part in layer):
            inputs[f"past{n}"] = outputs[f"present{n}"] = part[:B]
        for attach, arrays in ((self.binding.bind_input, inputs), (self.binding.bind_output, outputs)):
            for name, value in arrays.items():
                attach(name, "cpu", 0, value.dtype.type, value.shape, value.ctypes.data)

    def __call__(self, ids: Any, starts: list[int]) -> Tensor:
        """The logits after these ids, of which each row's first stands at its `start`."""
        T = self.ids.shape[1]
        self.ids[:] = ids
        self.ends[:] = starts
        if T > 1:
            self.positions[:] = self.ends[:, None] + np.arange(T)
            self.ends += T - 1
        else:
            self.positions[:, 0] = self.ends
        self.length[0] = max(starts) + T
        self.session.runtime.run_with_iobinding(self.binding)
        return self.result


# ==== 3. Readers and a sampler for the model file's token loop ====


class OnnxReader(CachedReader):
    def __init__(self, model: Any, sessions: list[Session], memory: Memory, rows: list[Row]) -> None:
        super().__init__(model, None, memory, rows)
        self.session = sessions[0]  # for whole windows
        self.stepper = sessions[-1]  # for one token a row
        self.runs: dict[Any, Run] = {}

    def allocate(self, B: int, length: int) -> Array:
        layers, two, heads, size = self.session.store_shape
        return np.zeros((layers, two, B, heads, length, size), np.float32)

    def plan_family(self, family: list[Window], start: int, budget: int) -> Iterator[Pass]:
        """The attention kernel takes a batch only from position 0."""
        if start < WORTH_SHARING:
            return super().plan_family(family, 0, budget)
        return (one for window in family for one in self.plan_alone(window, budget))

    def plan_alone(self, window: Window, budget: int) -> Iterator[Pass]:
        """The attention kernel holds all heads' scores at once: here up to 128 MB."""
        return super().plan_alone(window, min(budget, 2**25 // (self.model.config.n_head * len(window.ids)) + 1))

    def read(self, one: Pass, targets: Any = ()) -> Run:
        ids, keep = map(Tensor.numpy, one.make_inputs(self.device))
        B, T = ids.shape
        run = Run(self.session, one.store, B, T, keep, targets)
        run(ids, [one.start] * B)
        return run

    def run(self, one: Pass) -> Tensor:
        return self.read(one).result

    def score(self, one: Pass, targets: list[int]) -> list[float]:
        return self.read(one, targets).scores.ravel().tolist()

    def advance(self, rows: list[Row]) -> Tensor:
        run = self.bind_run(self.stepper, len(rows), 1)
        return run([row.window[-1:] for row in rows], [len(row.window) - 1 for row in rows])

    def bind_run(self, session: Session, B: int, T: int) -> Run:
        run = self.runs.get((session, T))
        if run is None or run.store is not self.batch.store or len(run.ids) != B:
            run = self.runs[session, T] = Run(session, self.batch.store, B, T, np.arange(B * T))
        return run


class DraftedReader(OnnxReader):
    """For one row. The int8 graph guesses the next tokens, with a copy of the random generator, and one float32 run
    checks them all for little more than the cost of one. The loop sees only float32 logits, so no token changes."""

    def __init__(self, model: Any, sessions: list[Session], memory: Memory, row: Row, sampler: Sampler) -> None:
        super().__init__(model, sessions, memory, [row])
        self.generator = sampler.generator or torch.default_generator
        self.guesser: Any = dataclasses.replace(sampler, generator=torch.Generator(), details=False)
        self.ahead: list[tuple[int, int, Tensor]] = []  # a window's length, its last token, and the logits after it

    def run(self, one: Pass) -> Tensor:
        self.ahead = []
        return super().run(one)

    def advance(self, rows: list[Row]) -> Tensor:
        (row,) = rows
        length = len(row.window)
        if not self.ahead or self.ahead[0][:2] != (length, row.window[-1]):
            tokens = self.guess(row, length)
            logits = self.bind_run(self.session, 1, len(tokens))([tokens], [length - 1])
            self.ahead = [(length + n, token, logits[n : n + 1]) for n, token in enumerate(tokens)]
        return self.ahead.pop(0)[2]

    def guess(self, row: Row, length: int) -> list[int]:
        """The row's newest token, and those that are likely to follow."""
        count = min(GUESSES, self.batch.store.shape[4] - length, row.limits.max_new_tokens - len(row.ids) - 1)
        self.guesser.generator.set_state(self.generator.get_state())
        twin = copy.copy(row)
        twin.seen = set(row.seen)
        tokens = row.window[-1:]
        while len(tokens) <= count and tokens[-1] not in row.limits.ends:
            logits = self.bind_run(self.stepper, 1, 1)([tokens[-1:]], [length + len(tokens) - 2])
            tokens += self.guesser.draw(logits, [twin], alone=True)
            twin.seen.add(tokens[-1])
        return tokens


class NumpySampler(Sampler):
    """NumPy's calls cost less. And torch's would wake its threads, which would then spin against the runtime's."""

    library: Any = np
    context: Any = staticmethod(functools.partial(np.errstate, all="ignore"))
    take: Any = staticmethod(Tensor.numpy)

    @staticmethod
    def gather(values: Array, columns: Array) -> Array:
        return values.take(columns + np.arange(0, values.size, values.shape[1])[:, None])

    def find_top(self, values: Array, k: int) -> tuple[Array, Array]:
        B, size = values.shape
        depth = math.isqrt(size // k)
        if B * size < 2**14 or depth < 10:
            tokens = values.argpartition(-k, 1)[:, -k:]
        else:  # folded into columns, the k best lie in the k columns with the best maxima, or in what is left over
            width = size // depth
            columns = values[:, : depth * width].reshape(B, depth, width).max(1).argpartition(-k, 1)[:, -k:]
            tokens = (columns[:, None] + width * np.arange(depth)[:, None]).reshape(B, -1)
            tokens = np.hstack([tokens, np.arange(depth * width, size)[None].repeat(B, 0)])
            tokens = self.gather(tokens, self.gather(values, tokens).argpartition(-k, 1)[:, -k:])
        top = self.gather(values, tokens)
        order = top.argsort(1)[:, ::-1]
        return self.gather(top, order), self.gather(tokens, order)

    def choose(self, logits: Array, device: torch.device, alone: bool) -> list[int]:
        """For one prompt and a short top-k alone, Python runs the race in less time than NumPy's calls take."""
        k = self.top_k or 0
        is_plain = alone and 0 < k < min(100, logits.size) and self.top_p is None and not self.min_p
        is_uniform = getattr(self.generator, "device", CPU) == CPU
        if not (is_plain and is_uniform and self.temperature > 1e-6):
            return super().choose(logits, device, alone)
        row = logits[0]
        top = np.partition(row, -k)[-k:].tolist()
        if not math.isfinite(sum(top)):
            return super().choose(logits, device, alone)
        tokens = (row >= top[0]).nonzero()[0]
        uniform = torch.rand(len(row), dtype=torch.float64, device=CPU, generator=self.generator).numpy()
        best = max(top)
        pairs = zip(row[tokens].tolist(), uniform[tokens].tolist(), strict=True)
        scores = [math.exp((logit - best) / self.temperature) / (1e-300 - math.log1p(-u)) for logit, u in pairs]
        return [int(tokens[scores.index(max(scores))])]


# ==== 4. TinyLM ====


def take_fingerprint(model: "TinyLM") -> list[Any]:
    """What the sessions were made from, in one pass over the weights. Summing in rows of a prime length makes the
    sums depend on where each number stands."""
    marks: list[Any] = [model.config, model.block_size, model.tok.weight.data_ptr(), torch.get_num_threads()]
    marks.append(os.getpid())
    for parameter in model.parameters():
        data = parameter.detach().reshape(-1).view(torch.uint8).numpy()
        whole = len(data) - len(data) % (8 * 1021)
        if whole:
            marks.append(data[:whole].view(np.uint64).reshape(-1, 1021).sum(0).tobytes())
        marks.append(data[whole:].tobytes())
    return marks


def release_memory() -> None:
    """glibc would keep what building a session has freed, half as much again as the weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class TinyLM(modeling_tinyllm.TinyLM):
    """A changed module, float64 and other devices than the CPU take the model file's own paths."""

    _sessions: tuple[list[Any], dict[str, Session]] = ([], {})

    def _suits_runtime(self) -> bool:
        return self.tok.weight.is_cpu and self.tok.weight.dtype != torch.float64 and not is_customised(self)

    def _prepare_sessions(self, memory: Memory, *precisions: str) -> list[Session]:
        """A session for each precision, made anew if a weight has changed."""
        marks = memory.fingerprint[0] if memory.fingerprint else take_fingerprint(self)
        with Process.building:
            if marks != self._sessions[0]:
                self._sessions = (marks, {})
            sessions = self._sessions[1]
            for precision in precisions:
                if precision not in sessions:
                    sessions[precision] = Session(self, precision)
                    release_memory()
            return [sessions[precision] for precision in precisions]

    def _run(self, rows: list[Row], sampler: Sampler, cache: PromptCache | None = None) -> Iterator[tuple[Row, int]]:
        return super()._run(rows, NumpySampler(**vars(sampler)) if self.tok.weight.is_cpu else sampler, cache)

    def _choose_reader(self, memory: Memory, rows: list[Row], sampler: Sampler | None) -> Reader:
        if not self._suits_runtime():
            return super()._choose_reader(memory, rows, sampler)
        if self._int8 is not None:
            sessions = self._prepare_sessions(memory, "int8 by row", choose_stepper(self, len(rows)))
            return OnnxReader(self, sessions, memory, rows)
        repays_a_draft = len(rows) == 1 and rows[0].limits.max_new_tokens >= 16 and count_weights(self) > LARGE
        if sampler and repays_a_draft and getattr(sampler.generator, "device", CPU) == CPU:
            return DraftedReader(
                self, self._prepare_sessions(memory, "float32", "int8 by block"), memory, rows[0], sampler
            )
        return OnnxReader(self, self._prepare_sessions(memory, "float32"), memory, rows)

    def _take_fingerprint(self) -> Any:
        return (take_fingerprint(self), self._int8 is None) if self._suits_runtime() else super()._take_fingerprint()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_sessions"}


if __name__ == "__main__":
    sys.exit(main(cls=TinyLM))
