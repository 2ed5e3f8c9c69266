"""The files that --transformers adds to a folder."""

import json
from pathlib import Path
from typing import Any

from modeling_tinyllm import END_OF_TEXT, END_OF_TURN, Config, Tokenizer

from .card import can_chat

ADAPTER = "transformers_tinyllm"
MORE_CONFIG = {
    "architectures": ["TinyLMForCausalLM"],
    "auto_map": {"AutoConfig": f"{ADAPTER}.TinyLMConfig", "AutoModelForCausalLM": f"{ADAPTER}.TinyLMForCausalLM"},
}

# transformers encodes the rendered string as a whole, so a special token in a message cannot be kept as plain text.
CHAT_TEMPLATE = """\
{%- for message in messages -%}
  {%- if message.role not in ['user', 'assistant'] -%}
    {{- raise_exception('a role must be user or assistant, not ' ~ message.role) -}}
  {%- endif -%}
  {%- for token in SPECIAL_TOKENS if token in message.content -%}
    {{- raise_exception('a message holds the control token ' ~ token ~ ': remove it, or use TinyLM.chat') -}}
  {%- endfor -%}
  {{- '<|' ~ message.role ~ '|>' ~ message.content.strip() ~ '<|eot|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}<|assistant|>{%- endif -%}"""


def transformers_files(config: Config, tokenizer: Tokenizer | None) -> dict[str, str]:
    """Each file's text, by name."""
    adapter = (Path(__file__).parent / f"{ADAPTER}.py").read_text("utf-8")
    files = {f"{ADAPTER}.py": adapter.replace("from modeling_tinyllm import", "from .modeling_tinyllm import")}
    tokens = {i: token for token, i in tokenizer.vocab.items()} if tokenizer else {}
    stops = [config.eos_token_id, *(i for i, token in tokens.items() if token in (END_OF_TEXT, END_OF_TURN))]
    ends = [i for i in dict.fromkeys(stops) if i is not None]
    generation: dict[str, Any] = {"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {}
    if tokenizer:
        settings: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": config.block_size,
            "padding_side": "left",
            "clean_up_tokenization_spaces": False,
        }
        if ends and ends[0] in tokens:
            settings["eos_token"] = settings["pad_token"] = tokens[ends[0]]
        if can_chat(tokenizer):
            special = json.dumps([tokens[i] for i in sorted(tokenizer.special_ids)], ensure_ascii=False)
            settings["chat_template"] = CHAT_TEMPLATE.replace("SPECIAL_TOKENS", special)
        if padding := [i for i in range(config.vocab_size) if i not in tokens]:
            generation["suppress_tokens"] = padding
        files["tokenizer_config.json"] = json.dumps(settings, indent=2) + "\n"
    return files | {"generation_config.json": json.dumps(generation) + "\n"}
