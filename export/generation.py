"""The source's generation_config.json, which travels with the folder for transformers and other runtimes."""

from typing import Any

from modeling_tinyllm import TinyLM

from .options import Options
from .report import Facts


def pick_sampling_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    bookkeeping = ("_token_id", "_version", "_config", "use_cache", "output_attentions", "output_hidden_states")
    return {key: value for key, value in settings.items() if value is not None and not key.endswith(bookkeeping)}


def carry_generation(settings: dict[str, Any], model: TinyLM, options: Options) -> dict[str, Any]:
    """An end token that the user names replaces the file's."""
    if settings and options.eos_token is not None:
        return settings | {"eos_token_id": model.config.eos_token_id}
    return settings


def describe_sampling(settings: dict[str, Any] | None) -> Facts:
    if not (defaults := pick_sampling_defaults(settings or {})):
        return {}
    listed = ", ".join(f"{key} {value}" for key, value in defaults.items())
    scope = "transformers applies those; TinyLM's own methods do not, so pass them as options"
    return {"sampling": f"generation_config.json is carried, with {listed}\n{scope}"}
