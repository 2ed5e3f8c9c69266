"""TinyLM for transformers 5: the network of modeling_tinyllm.py, with transformers' cache.

AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

End tokens and the like are read from the model's own files at each load, so saving another model here outdates nothing.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from functools import cache as cache_results
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from tokenizers.processors import TemplateProcessing
from torch import Tensor, nn
from transformers import (
    Cache,
    DynamicCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import cached_file

from modeling_tinyllm import (
    BYTE_OF,
    HARNESS_CHAT,
    Backend,
    Config,
    Network,
    Tokenizer,
    TorchBackend,
    attend,
    make_rotation,
    split_heads,
)

FIELDS = [field for field in dataclasses.fields(Config) if field.name != "eos_token_id"]
SWITCHES = {field.name: field.default for field in FIELDS if field.default is not dataclasses.MISSING}
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"  # renamed during 5.x
OUTPUTS = ("attentions", "hidden_states")
HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")

# transformers encodes the rendered string as a whole, so a special token in a message cannot be kept as plain text.
REFUSE_CONTROL_TOKENS = """\
{%- for message in messages -%}
  {%- for token in ['<|endoftext|>', '<|user|>', '<|assistant|>', '<|eot|>'] if token in message.content -%}
    {{- raise_exception('a message holds the control token ' ~ token ~ ': remove it, or use TinyLM.chat') -}}
  {%- endfor -%}
  {%- if message.content is not string -%}{{- raise_exception('content must be a string') -}}{%- endif -%}
{%- endfor -%}"""


def read_file(folder: Any, name: str, options: dict[str, Any]) -> bytes | None:
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    path = folder and cached_file(folder, name, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(path).read_bytes() if path else None


def read_own_tokenizer(folder: Any, options: dict[str, Any]) -> Tokenizer | None:
    files = {name: read_file(folder, name, options) for name in ("tokenizer.json", "tokenizer_config.json")}
    source = files.pop("tokenizer.json")
    return Tokenizer(source, {name: data for name, data in files.items() if data}) if source else None


def list_end_ids(tokenizer: Tokenizer | None, *stated: int | list[int] | None) -> list[int]:
    ids = [i for value in stated for i in (value if isinstance(value, list) else [value]) if i is not None]
    return list(dict.fromkeys(ids + (tokenizer.end_ids if tokenizer else [])))


class TinyLMTokenizer(PreTrainedTokenizerFast):
    """Encodes a prompt as TinyLM does: whole, with no BPE dropout, and no end marker after it."""

    model_input_names = ["input_ids", "attention_mask"]
    padding_side = "left"

    @classmethod
    def from_pretrained(cls, folder: Any, *args: Any, **options: Any) -> Any:
        self = super().from_pretrained(folder, *args, **options)
        ours = read_own_tokenizer(folder, options)
        assert ours
        config = json.loads(read_file(folder, "config.json", options) or "{}")
        if hasattr(pairs := self.backend_tokenizer.model, "dropout"):
            pairs.dropout = None
            if not pairs.unk_token and not ours.vocab.keys() >= BYTE_OF.keys():
                pairs.unk_token = "(a character of the text)"  # it has no id, so what would be skipped is an error
        if ours.encode("") != (start := ours.encode_prompt("")):
            tokens = self.convert_ids_to_tokens(start)
            special = list(zip(tokens, start, strict=True))
            self.backend_tokenizer.post_processor = TemplateProcessing([*tokens, "$A"], special_tokens=special)
        if ends := list_end_ids(ours, config.get("eos_token_id")):
            self.eos_token = self.eos_token or self.convert_ids_to_tokens(ends[0])
            self.pad_token = self.pad_token or self.eos_token
        if "block_size" in config and "model_max_length" not in options:
            self.model_max_length = config["block_size"]
        if not self.chat_template and {"<|user|>", "<|assistant|>", "<|eot|>"} <= ours.vocab.keys():
            self.chat_template = REFUSE_CONTROL_TOKENS + HARNESS_CHAT
        return self


class TinyLMConfig(PreTrainedConfig):
    model_type = "tinyllm"
    keys_to_ignore_at_inference = [CACHE]
    attribute_map = {
        "hidden_size": "d_model",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
        "max_position_embeddings": "block_size",
    }

    def __init__(self, **settings: Any) -> None:
        switches = {name: settings.pop(name, default) for name, default in SWITCHES.items()}
        super().__init__(**settings)  # which would take rope_theta for a setting of its own
        for name, value in switches.items():
            setattr(self, name, value)
        self.use_cache = settings.get("use_cache", True)


class InProjection(nn.Linear):
    """The queries, keys and values as a Linear, where peft can find them. The tensors keep torch's names."""

    def __init__(self, owner: nn.MultiheadAttention) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = owner.in_proj_weight.shape
        self.owner = [owner]  # in a list, so that it does not become a submodule

    weight = property(lambda self: self.owner[0].in_proj_weight)  # type: ignore[assignment]
    bias = property(lambda self: self.owner[0].in_proj_bias)  # type: ignore[assignment]


class TinyLMAttention(nn.MultiheadAttention):
    """Both projections run inside this module's call, so an adapter on any of the three takes part."""

    in_proj: InProjection

    def forward(self, x: Tensor, run: Callable[..., Tensor]) -> tuple[Tensor, None]:  # type: ignore[override]
        return run(self, x), None

    def list_parts(self) -> SimpleNamespace:
        norms = {name: getattr(self, name, None) for name in ("q_norm", "k_norm")}
        return SimpleNamespace(qkv=self.in_proj, out=self.out_proj, **norms)


class TinyLMLayer(GradientCheckpointingLayer):
    """A layer runs inside this module's call, where checkpointing and a device map take hold of it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        for name in ("self_attn", "linear1", "linear2", "norm1", "norm2"):
            setattr(self, name, getattr(layer, name))
        self.self_attn.__class__ = TinyLMAttention
        self.self_attn.in_proj = InProjection(self.self_attn)

    def forward(self, x: Tensor, run: Callable[..., Tensor]) -> Tensor:
        return run(self, x)

    def list_parts(self) -> SimpleNamespace:
        return SimpleNamespace(
            attention=self.self_attn, norm1=self.norm1, norm2=self.norm2, up=self.linear1, down=self.linear2
        )


class ModuleBackend(TorchBackend):
    """Its parts are the modules themselves, so that hooks and adapters take part. Its tensors are (B, T, width)."""

    def __init__(self, model: Any, positions: Tensor, cache: Any, mask: Tensor, kept: Any, wants: list[str]) -> None:
        outer = {"tok": model.tok, "pos": model.pos, "norm": model.blocks.norm, "head": model.head}
        parts: Any = SimpleNamespace(config=model.tinyllm_config, blocks=model.blocks.layers, **outer)
        super().__init__(parts, positions)
        self.their_cache = cache
        self.mask = mask
        self.kept = kept  # the positions whose logits are wanted
        self.outputs: dict[str, list[Tensor]] = {name: [] for name in wants}
        if self.config.positions == "rope":  # a device map may put the layers on several devices
            theta = self.config.rope_theta
            rotation_on = cache_results(lambda device, size: make_rotation(positions.to(device), size, theta))
            self.rotate = lambda x: rotation_on(x.device, x.size(3))(x)

    embed = Backend.embed

    def lookup(self, table: nn.Module, ids: Tensor) -> Tensor:
        return ids if ids.is_floating_point() else table(ids)  # inputs_embeds have been looked up

    # A layer and its attention each run inside their module's call, and so take their parts from past any wrapper.

    def run_block(self, layer: int, block: Any, x: Tensor) -> Tensor:
        self.outputs.get("hidden_states", []).append(x)
        run = super().run_block
        return block(x, lambda own, x: run(layer, own.list_parts(), x))

    def run_attention(self, layer: int, block: Any, x: Tensor) -> Tensor:
        run = super().run_attention
        return block.attention(x, lambda own, x: run(layer, own.list_parts(), x))[0]

    def linear(self, module: nn.Module, x: Tensor) -> Tensor:
        if module is self.parts.head:
            self.outputs.get("hidden_states", []).append(x)
            x = x[:, self.kept]
        return super().linear(module, x)

    def split_heads(self, qkv: Tensor) -> Sequence[Tensor]:
        B, T, _ = qkv.shape  # position_ids may have one row for all
        return split_heads(qkv, B, T, self.config.head_counts)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.their_cache is not None:
            k, v = self.their_cache.update(k, v, layer)
        mask = self.mask.to(q)
        if "attentions" in self.outputs:
            keys = k.repeat_interleave(q.size(1) // k.size(1), 1)
            self.outputs["attentions"].append((q @ keys.mT / math.sqrt(q.size(3)) + mask).softmax(3))
        return attend(q, k, v, mask).view(q.size(0), q.size(2), -1)

    def add(self, x: Tensor, branch: Tensor) -> Tensor:
        return x + branch.to(x.device)


class TinyLMForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TinyLMConfig
    supports_gradient_checkpointing = True
    _tied_weights_keys = {"head.weight": "tok.weight"}
    _input_embed_layer = "tok"
    _no_split_modules = ["TinyLMLayer"]
    _supports_sdpa = True

    def __init__(self, config: TinyLMConfig) -> None:
        super().__init__(config)
        network = Network(**{field.name: getattr(config, field.name) for field in FIELDS})
        config.format_version = max(getattr(config, "format_version", 1), network.config.format_version)
        self.tinyllm_config = network.config
        self.tok = network.tok
        self.pos = network.pos
        self.blocks: Any = network.blocks
        self.blocks.layers = nn.ModuleList(map(TinyLMLayer, network.blocks.layers))
        self.head = network.head
        self.post_init()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **options)
        self = loaded[0] if isinstance(loaded, tuple) else loaded
        tokenizer = read_own_tokenizer(pretrained_model_name_or_path, options)
        generation = self.generation_config
        if ends := list_end_ids(tokenizer, getattr(self.config, "eos_token_id", None), generation.eos_token_id):
            generation.eos_token_id = ends
            if generation.pad_token_id is None:
                generation.pad_token_id = ends[0]
        if tokenizer and (lacking := tokenizer.list_unused_rows(self.config.vocab_size)):
            generation.suppress_tokens = sorted({*lacking, *(generation.suppress_tokens or ())})
        generation._from_model_config = False  # or generate would make it anew from the config
        return loaded

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.head = head

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        x: Any = input_ids if inputs_embeds is None else inputs_embeds
        cache = kwargs.pop("past_key_values", cache)
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if self.is_gradient_checkpointing and self.training:
            cache = None  # a layer runs twice, and would add to it twice
        elif cache is None and use_cache:
            cache = DynamicCache(config=self.config)
        past = 0 if cache is None else int(cache.get_seq_length())
        positions, mask = self.make_positions_and_mask(x, past, attention_mask, position_ids)
        kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-logits_to_keep, None)
        wants = [name for name in OUTPUTS if kwargs.get(f"output_{name}") or getattr(self.config, f"output_{name}")]
        backend = ModuleBackend(self, positions, cache, mask, kept, wants)
        logits = backend.run(x)
        output = CausalLMOutputWithPast(
            loss=None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs),
            logits=logits,
            **{name: tuple(tensors) for name, tensors in backend.outputs.items()},
            **{CACHE: cache},
        )
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def make_positions_and_mask(
        self, x: Tensor, past: int, attention_mask: Tensor | None, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        B, T = x.shape[:2]
        real = x.new_ones(B, past + T, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if real.shape != (B, past + T):
            raise ValueError(f"attention_mask must be {(B, past + T)}, not {tuple(real.shape)}: use the default cache")
        if positions is None:
            positions = (real.cumsum(1) - 1).clamp(min=0)[:, past:]
        if positions.max() >= self.config.block_size:
            raise ValueError(f"{int(positions.max()) + 1} tokens do not fit block_size {self.config.block_size}")
        places = torch.arange(past + T, device=real.device)
        asking = places[past:, None]
        visible = (places <= asking) & real[:, None, None] | (places == asking)  # padding sees itself, to avoid NaN
        return positions, torch.where(visible, 0.0, -math.inf)

    def prepare_inputs_for_generation(
        self, input_ids: Any, *args: Any, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Past the window, read the last block_size tokens afresh: every position in it has changed."""
        window = self.config.block_size
        if input_ids.size(1) <= window:
            return super().prepare_inputs_for_generation(input_ids, *args, inputs_embeds=inputs_embeds, **kwargs)
        mask = kwargs.get("attention_mask")
        mask = None if mask is None else mask[:, -window:]
        return {"input_ids": input_ids[:, -window:], "attention_mask": mask, "use_cache": False, "logits_to_keep": 1}
