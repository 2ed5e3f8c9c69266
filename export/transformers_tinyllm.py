"""TinyLM for transformers 5: the layers and the block of modeling_tinyllm.py, with transformers' cache.

AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from modeling_tinyllm import SIZES, Block, Network

SWITCHES = {"activation": "gelu", "final_norm": "rmsnorm", "tie_word_embeddings": True, "head_bias": False}
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"  # renamed during 5.x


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
        super().__init__(**SWITCHES | settings)
        self.use_cache = settings.get("use_cache", True)


class TinyLMForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TinyLMConfig
    _tied_weights_keys = {"head.weight": "tok.weight"}
    _input_embed_layer = "tok"
    _no_split_modules = ["Layer"]
    _supports_sdpa = True

    def __init__(self, config: TinyLMConfig) -> None:
        super().__init__(config)
        network = Network(**{name: getattr(config, name) for name in (*SIZES, *SWITCHES)})
        self.tok, self.pos, self.blocks, self.head = network.tok, network.pos, network.blocks, network.head
        self.post_init()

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
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        if unsupported := [name for name in ("output_attentions", "output_hidden_states") if kwargs.get(name)]:
            raise ValueError(f"this model does not support {unsupported[0]}")
        x = self.tok(input_ids) if inputs_embeds is None else inputs_embeds
        B, T, _ = x.shape
        cache = kwargs.pop("past_key_values", cache)
        if cache is None and (self.config.use_cache and not self.training if use_cache is None else use_cache):
            cache = DynamicCache(config=self.config)
        past = 0 if cache is None else int(cache.get_seq_length())
        real = x.new_ones(B, past + T, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if real.shape != (B, past + T):
            raise ValueError(f"attention_mask must be {(B, past + T)}, not {tuple(real.shape)}: use the default cache")
        positions = (real.cumsum(1) - 1).clamp(min=0)[:, past:] if position_ids is None else position_ids
        if positions.max() >= self.config.block_size:
            raise ValueError(f"{int(positions.max()) + 1} tokens do not fit block_size {self.config.block_size}")
        places = torch.arange(past + T, device=x.device)
        asking = places[past:, None]
        visible = (places <= asking) & real[:, None, None] | (places == asking)  # padding sees itself, to avoid NaN

        def attend(layer: int, qkv: Tensor) -> Tensor:
            queries, keys, values = qkv.view(B, T, 3, self.config.n_head, -1).permute(2, 0, 3, 1, 4).unbind()
            if cache is not None:
                keys, values = cache.update(keys, values, layer)
            return F.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2).flatten(2)

        x = x + self.pos(positions)
        for n, layer in enumerate(self.blocks.layers):
            attention = layer.self_attn
            qkv = partial(F.linear, weight=attention.in_proj_weight, bias=attention.in_proj_bias)
            feed_forward = (layer.norm2, layer.linear1, layer.activation, layer.linear2)
            x = Block(layer.norm1, qkv, attention.out_proj, *feed_forward).run(x, partial(attend, n))
        logits = self.head(self.blocks.norm(x[:, -logits_to_keep:]))  # type: ignore[misc]
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE: cache})
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def prepare_inputs_for_generation(self, input_ids: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Past the window, read the last block_size tokens afresh: learned positions rule out shifting a cache."""
        window, mask = self.config.block_size, kwargs.get("attention_mask")
        if input_ids.size(1) <= window:
            return super().prepare_inputs_for_generation(input_ids, *args, **kwargs)
        mask = None if mask is None else mask[:, -window:]
        return {"input_ids": input_ids[:, -window:], "attention_mask": mask, "use_cache": False, "logits_to_keep": 1}
