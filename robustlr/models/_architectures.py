"""Reads the configuration of a text model, and refuses what we would compute wrongly."""

from typing import Any

from robustlr.models._attention import ACTIVATIONS, Architecture
from robustlr.models._hub import read_json

FAMILIES = {"bert": "bert", "roberta": "roberta", "xlm-roberta": "roberta", "llama": "llama"}


def read_architecture(source: str) -> Architecture:
    config = read_json(source, "config.json")
    kind = config.get("model_type") or config.get("architecture")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ValueError(
            f"model {source!r} has the architecture {kind!r}; text models load for {', '.join(FAMILIES)}. "
            "Try sentence-transformers/all-MiniLM-L6-v2 or HuggingFaceTB/SmolLM2-135M."
        )
    try:
        architecture = _architecture(FAMILIES[kind], config)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"The config.json of model {source!r} lacks a size, or is damaged: {error!r}.") from None
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    unsupported = {
        "hidden_act": architecture.activation not in ACTIVATIONS,
        "position_embedding_type": config.get("position_embedding_type", "absolute") != "absolute",
        "is_decoder": architecture.family != "llama" and config.get("is_decoder"),
        "rope_scaling" if config.get("rope_scaling") else "rope_parameters": (
            rope.get("rope_type", rope.get("type", "default")) != "default"
        ),
        "rope_interleaved": config.get("rope_interleaved"),
        "quantization_config": config.get("quantization_config"),
    }
    for name, refused in unsupported.items():
        if refused:
            raise ValueError(f"model {source!r} has {name} = {config[name]!r}, which is not supported. Try another.")
    return architecture


def _architecture(family: str, config: dict[str, Any]) -> Architecture:
    def get(name: str, default: Any) -> Any:
        return default if config.get(name) is None else config[name]

    llama, width, heads = family == "llama", int(config["hidden_size"]), int(config["num_attention_heads"])
    return Architecture(
        family=family,
        vocabulary=int(config["vocab_size"]),
        width=width,
        hidden=int(config["intermediate_size"]),
        depth=int(config["num_hidden_layers"]),
        heads=heads,
        shared_heads=get("num_key_value_heads", heads),
        head_width=get("head_dim", width // heads),
        positions=int(config["max_position_embeddings"]),
        types=get("type_vocab_size", 2),
        padding_id=get("pad_token_id", int(family == "roberta")),
        activation=get("hidden_act", "silu" if llama else "gelu"),
        norm_epsilon=get("rms_norm_eps", 1e-6) if llama else get("layer_norm_eps", 1e-12),
        dropout=0.0 if llama else get("hidden_dropout_prob", 0.1),
        attention_dropout=get("attention_dropout", 0.0) if llama else get("attention_probs_dropout_prob", 0.1),
        rope_base=float(get("rope_parameters", {}).get("rope_theta", get("rope_theta", 10_000))),
        attention_bias=get("attention_bias", False),
        mlp_bias=get("mlp_bias", False),
        tied=get("tie_word_embeddings", False),
    )
