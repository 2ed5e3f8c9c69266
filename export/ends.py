from typing import Any

from modeling_tinyllm import as_list


def declared_by_module(network: Any) -> list[int]:
    configs = [getattr(network, name, None) for name in ("config", "generation_config")]
    return [i for config in configs for i in as_list(getattr(config, "eos_token_id", None))]
