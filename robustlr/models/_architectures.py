"""Reads the configuration of a text model, and refuses what we would compute wrongly."""

import dataclasses
from typing import Any

from robustlr.models._attention import ACTIVATIONS, Architecture
from robustlr.models._hub import read_json
from robustlr.models._settings import HARMLESS, check_settings, file_of, number_in, refuse, size_in, well_formed, words
from robustlr.models._size import MOST_TEXT_PARAMETERS, check_depth, check_parameters

FAMILIES = {"bert": "bert", "roberta": "roberta", "xlm-roberta": "roberta", "llama": "llama"}

# As in transformers, a family passes over the sizes that belong to another.
_COMPUTED = words("""
    model_type architecture architectures id2label vocab_size hidden_size intermediate_size num_hidden_layers
    num_attention_heads num_key_value_heads head_dim max_position_embeddings type_vocab_size rms_norm_eps layer_norm_eps
    hidden_dropout_prob attention_dropout attention_probs_dropout_prob classifier_dropout rope_theta rope_scaling
    rope_parameters attention_bias mlp_bias tie_word_embeddings
""")
# Left by the programs that trained well-known checkpoints.
_UNUSED = words("""
    directionality pooler_fc_size pooler_num_* pooler_size_per_head pooler_type pretraining_tp is_llama_config
    max_sequence_length sbert_ce_default_activation_function sentence_transformers
""")
_SWITCHED_OFF = words("add_cross_attention is_encoder_decoder tie_encoder_decoder rope_interleaved use_sliding_window")
_PLAIN_ROTATION = {"rope_type": ("default",), "type": ("default",), "partial_rotary_factor": (1,)}


def read_architecture(source: str) -> Architecture:
    """The family and the sizes. `checked_architecture` completes it."""
    return _sized(source, read_json(source, "config.json"))


def checked_architecture(source: str, config: dict[str, Any], reading: int) -> Architecture:
    """The architecture of a config.json in which every setting is accounted for."""
    a, where = _sized(source, config), file_of(source, "config.json")
    if reading == 1:
        return dataclasses.replace(a, head_dropout=a.dropout)
    decoder = a.family == "llama"
    only = dict.fromkeys(_SWITCHED_OFF, (False,)) | {
        "hidden_act": tuple(ACTIVATIONS),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False, decoder),
        "is_causal": (decoder,),
        "partial_rotary_factor": (1,),
        "layer_types": (["full_attention"] * a.depth,),
    }
    check_settings(where, config, HARMLESS + _COMPUTED + _UNUSED, only)
    if a.heads % a.shared_heads or (a.head_width % 2 if decoder else a.width % a.heads):
        refuse(where, "num_attention_heads", a.heads)
    with well_formed(where):
        name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rotation = config.get(name) or {}
        check_settings(f"{where}, in {name},", rotation, ["rope_theta"], _PLAIN_ROTATION)
        base = number_in(rotation, "rope_theta", number_in(config, "rope_theta", 10_000))
        if not base:
            refuse(where, "rope_theta", base)
        padded = config.get("pad_token_id") is not None and a.padding_id >= 0
        if a.padding_id >= a.vocabulary or a.most_tokens < 1 or not (a.padding_id >= 0 or decoder):
            refuse(where, "pad_token_id", a.padding_id)
    return dataclasses.replace(a, rope_base=base, padding_id=max(a.padding_id, 0), skips_padding_id=padded)


def _sized(source: str, config: dict[str, Any]) -> Architecture:
    kind = config.get("model_type") or config.get("architecture")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ValueError(
            f"model {source!r} has the architecture {kind!r:.80}; text models load for {', '.join(FAMILIES)}. "
            "Try sentence-transformers/all-MiniLM-L6-v2 or HuggingFaceTB/SmolLM2-135M."
        )
    with well_formed(file_of(source, "config.json")):
        a = parse_architecture(FAMILIES[kind], config)
    check_depth(source, a.depth)
    check_parameters(source, _kernel_entries(a), most=MOST_TEXT_PARAMETERS)
    return a


def _kernel_entries(a: Architecture) -> int:
    if a.family == "llama":
        layer = 2 * (a.heads + a.shared_heads) * a.head_width + 3 * a.hidden
        return a.width * (a.depth * layer + a.vocabulary)
    return a.width * (a.depth * (4 * a.width + 2 * a.hidden) + a.vocabulary + a.positions + a.types)


def parse_architecture(family: str, config: dict[str, Any]) -> Architecture:
    def get(name: str, default: Any) -> Any:
        if config.get(name) is not None and type(config[name]) is not type(default):
            raise TypeError(f"{name} must be of the type {type(default).__name__}")
        return default if config.get(name) is None else config[name]

    def rate(name: str, default: float) -> float:
        return number_in(config, name, default, below=1)

    llama, width, heads = family == "llama", size_in(config, "hidden_size"), size_in(config, "num_attention_heads")
    dropout = 0.0 if llama else rate("hidden_dropout_prob", 0.1)
    return Architecture(
        family=family,
        vocabulary=size_in(config, "vocab_size"),
        width=width,
        hidden=size_in(config, "intermediate_size"),
        depth=size_in(config, "num_hidden_layers"),
        heads=heads,
        shared_heads=size_in(config, "num_key_value_heads", heads),
        head_width=size_in(config, "head_dim", width // heads),
        positions=size_in(config, "max_position_embeddings"),
        types=1 if llama else size_in(config, "type_vocab_size", 2),
        padding_id=get("pad_token_id", int(family == "roberta")),
        activation=get("hidden_act", "silu" if llama else "gelu"),
        norm_epsilon=rate("rms_norm_eps", 1e-6) if llama else rate("layer_norm_eps", 1e-12),
        dropout=dropout,
        attention_dropout=rate("attention_dropout", 0.0) if llama else rate("attention_probs_dropout_prob", 0.1),
        head_dropout=rate("classifier_dropout", dropout),
        rope_base=number_in(get("rope_parameters", {}), "rope_theta", number_in(config, "rope_theta", 10_000)),
        attention_bias=get("attention_bias", False),
        mlp_bias=get("mlp_bias", False),
        tied=get("tie_word_embeddings", False),
    )
