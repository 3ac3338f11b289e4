"""Reads the configuration of a text model, and refuses what we would compute wrongly."""

import dataclasses
from typing import Any

from robustlr.models._attention import ACTIVATIONS, Architecture
from robustlr.models._hub import has_file, read_json
from robustlr.models._settings import HARMLESS, check_settings, file_of, number_in, refuse, size_in, well_formed, words
from robustlr.models._size import MOST_TEXT_PARAMETERS, check_depth, check_parameters
from robustlr.models._zoo import is_zoo_name

FAMILIES = {kind: kind.removeprefix("xlm-") for kind in words("bert roberta xlm-roberta distilbert llama gpt2")}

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
# Two families have their own names for settings, and pass over the usual ones.
_OWN_NAMES = {
    "distilbert": {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "seq_classif_dropout",
    },
    "gpt2": {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
        "hidden_dropout_prob": "resid_pdrop",
        "attention_probs_dropout_prob": "attn_pdrop",
        "layer_norm_eps": "layer_norm_epsilon",
    },
}
# Sinusoidal positions are stored like learned ones, and the upcast is to float32, in which we compute.
_ALSO_KNOWN = {
    "distilbert": words("sinusoidal_pos_embds qa_dropout tie_weights_"),
    "gpt2": words("embd_pdrop n_ctx n_special predict_special_tokens summary_* reorder_and_upcast_attn"),
}
_PLAIN_ROTATION = {"rope_type": ("default",), "type": ("default",), "partial_rotary_factor": (1,)}


def is_text_model(name: str) -> bool:
    """Whether `name` is the folder or Hugging Face id of a text model that we read. Only config.json is fetched."""
    if is_zoo_name(name) or not has_file(name, "config.json"):
        return False
    return _family(read_json(name, "config.json")) is not None


def read_architecture(source: str) -> Architecture:
    """The family and the sizes. `checked_architecture` completes it."""
    return _sized(source, read_json(source, "config.json"))


def checked_architecture(source: str, config: dict[str, Any], reading: int) -> Architecture:
    """The architecture of a config.json in which every setting is accounted for."""
    a, where = _sized(source, config), file_of(source, "config.json")
    if reading == 1:
        return dataclasses.replace(a, head_dropout=a.dropout)
    decoder, own = a.is_decoder, _OWN_NAMES.get(a.family, {})
    only = dict.fromkeys(_SWITCHED_OFF, (False,)) | {
        own.get("hidden_act", "hidden_act"): tuple(ACTIVATIONS),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False, decoder),
        "is_causal": (decoder,),
        "partial_rotary_factor": (1,),
        "layer_types": (["full_attention"] * a.depth,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }
    if own:  # transformers takes these as other names for the family's own.
        sizes = {"hidden_size": a.width, "num_hidden_layers": a.depth, "num_attention_heads": a.heads}
        only |= {name: (size,) for name, size in (sizes | {"max_position_embeddings": a.positions}).items()}
    known = *HARMLESS, *_COMPUTED, *_UNUSED, *own.values(), *_ALSO_KNOWN.get(a.family, ())
    check_settings(where, config, (*known, "hidden_act"), only)
    if a.heads % a.shared_heads or (a.head_width % 2 if a.family == "llama" else a.width % a.heads):
        refuse(where, own.get("num_attention_heads", "num_attention_heads"), a.heads)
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


def _kind(config: dict[str, Any]) -> Any:
    return config.get("model_type") or config.get("architecture")


def _family(config: dict[str, Any]) -> str | None:
    return FAMILIES.get(str(_kind(config)))


def _sized(source: str, config: dict[str, Any]) -> Architecture:
    if (family := _family(config)) is None:
        raise ValueError(
            f"model {source!r} has the architecture {_kind(config)!r:.80}; text models load for {', '.join(FAMILIES)}. "
            "Try sentence-transformers/all-MiniLM-L6-v2 or HuggingFaceTB/SmolLM2-135M."
        )
    with well_formed(file_of(source, "config.json")):
        a = parse_architecture(family, config)
    check_depth(source, a.depth)
    check_parameters(source, _kernel_entries(a), most=MOST_TEXT_PARAMETERS)
    return a


def _kernel_entries(a: Architecture) -> int:
    if a.family == "llama":
        layer = 2 * (a.heads + a.shared_heads) * a.head_width + 3 * a.hidden
        return a.width * (a.depth * layer + a.vocabulary)
    return a.width * (a.depth * (4 * a.width + 2 * a.hidden) + a.vocabulary + a.positions + a.types)


def parse_architecture(family: str, config: dict[str, Any]) -> Architecture:
    own = _OWN_NAMES.get(family, {})

    def get(name: str, default: Any) -> Any:
        name = own.get(name, name)
        if config.get(name) is not None and type(config[name]) is not type(default):
            raise TypeError(f"{name} must be of the type {type(default).__name__}")
        return default if config.get(name) is None else config[name]

    def size(name: str, default: int | None = None) -> int:
        return size_in(config, own.get(name, name), default)

    def rate(name: str, default: float) -> float:
        return number_in(config, own.get(name, name), default, below=1)

    llama, gpt2, distilled = (family == name for name in ("llama", "gpt2", "distilbert"))
    width, heads = size("hidden_size"), size("num_attention_heads")
    dropout = 0.0 if llama else rate("hidden_dropout_prob", 0.1)
    epsilon = rate("rms_norm_eps", 1e-6) if llama else rate("layer_norm_eps", 1e-5 if gpt2 else 1e-12)
    return Architecture(
        family=family,
        vocabulary=size("vocab_size"),
        width=width,
        hidden=size("intermediate_size", 4 * width if gpt2 else None),
        depth=size("num_hidden_layers"),
        heads=heads,
        shared_heads=heads if own else size("num_key_value_heads", heads),
        head_width=width // heads if own else size("head_dim", width // heads),
        positions=size("max_position_embeddings"),
        types=0 if own or llama else size("type_vocab_size", 2),
        padding_id=get("pad_token_id", int(family == "roberta")),
        activation=get("hidden_act", "silu" if llama else "gelu_new" if gpt2 else "gelu"),
        norm_epsilon=1e-12 if distilled else epsilon,
        dropout=dropout,
        attention_dropout=rate("attention_dropout", 0.0) if llama else rate("attention_probs_dropout_prob", 0.1),
        head_dropout=rate("classifier_dropout", 0.2 if distilled else dropout),
        rope_base=number_in(get("rope_parameters", {}), "rope_theta", number_in(config, "rope_theta", 10_000)),
        attention_bias=get("attention_bias", False),
        mlp_bias=get("mlp_bias", False),
        tied=get("tie_word_embeddings", gpt2),
        embedding_dropout=rate("embd_pdrop", 0.1) if gpt2 else 0.0,
    )
