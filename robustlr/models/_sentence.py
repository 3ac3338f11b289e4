"""Reads how a checkpoint of sentence-transformers turns a text into one vector."""

import dataclasses

import jax
import jax.numpy as jnp

from robustlr.models._hub import has_file, optional_json, read_json
from robustlr.models._settings import check_settings, file_of, refuse, size_in, well_formed

# The flags of older files, in the order in which their vectors are joined.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PLAIN_TRANSFORMER = {
    "transformer_task": ("feature-extraction",),
    "modality_config": ({"text": {"method": "forward", "method_output_name": "last_hidden_state"}},),
    "module_output_name": ("token_embeddings",),
}
_ON_THE_SENTENCE = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))


@dataclasses.dataclass(frozen=True)
class Embedding:
    """The steps around the backbone. By default, just the mean of its states.

    Attributes:
        prompt, lowercase, most_tokens: What is put before a text, and what is then done to it.
        modes: The poolings, whose vectors are joined.
        normalized: Whether the vector is scaled to length 1.
        width: How many of its entries are then kept.
    """

    prompt: str = ""
    lowercase: bool = False
    most_tokens: int | None = None
    modes: tuple[str, ...] = ("mean",)
    normalized: bool = False
    width: int | None = None

    def __call__(self, states: jax.Array, mask: jax.Array) -> jax.Array:
        vectors = jnp.concatenate([pooled(mode, states, mask) for mode in self.modes], -1)
        if self.normalized:
            vectors *= jax.lax.rsqrt(jnp.maximum(jnp.sum(vectors**2, -1, keepdims=True), 1e-24))
        return vectors[:, : self.width]


def pooled(mode: str, states: jax.Array, mask: jax.Array) -> jax.Array:
    """`[texts, width]` from `[texts, tokens, width]`. The mask is false on the padding, which is on the right."""
    lengths, real = jnp.maximum(mask.sum(1, keepdims=True), 1), jnp.where(mask[..., None], states, 0)
    if mode == "cls":
        return real[:, 0]
    if mode == "lasttoken":
        return jnp.take_along_axis(real, lengths[..., None] - 1, 1)[:, 0]
    if mode == "max":
        return jnp.where(mask[..., None], states, real[:, :1]).max(1)
    if mode == "weightedmean":
        return (real * jnp.arange(1, mask.shape[1] + 1)[:, None]).sum(1) / (lengths * (lengths + 1) / 2)
    return real.sum(1) / (lengths if mode == "mean" else jnp.sqrt(lengths))


def read_embedding(source: str) -> Embedding:
    if not has_file(source, "modules.json"):
        return Embedding()
    where, modules = file_of(source, "modules.json"), read_json(source, "modules.json", list)
    with well_formed(where):
        ours = all(module["type"].startswith("sentence_transformers.") for module in modules)
        kinds = [module["type"].rpartition(".")[2] if ours else module["type"] for module in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or modules[0]["path"]:
            raise ValueError(
                f"{where} has the modules {', '.join(kinds):.200}; only a Transformer at the top of the folder, "
                "Pooling and Normalize are supported. The head 'mean' uses the backbone alone."
            )
        pooling_file, *others = (f"{module['path']}/config.json" for module in modules[1:])
    for file in others:
        check_settings(file_of(source, file), optional_json(source, file), [], _ON_THE_SENTENCE)
    prompt, width = _prompt_and_width(source)
    lowercase, most_tokens = _case_and_length(source)
    return Embedding(prompt, lowercase, most_tokens, _modes(source, pooling_file, prompt), bool(others), width)


def _prompt_and_width(source: str) -> tuple[str, int | None]:
    file = "config_sentence_transformers.json"
    config, where = optional_json(source, file), file_of(source, file)
    known = "__version__", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"
    check_settings(where, config, known, {"model_type": ("SentenceTransformer",)})
    with well_formed(where):
        prompt = config["prompts"][name] if (name := config.get("default_prompt_name")) else ""
        return str(prompt or ""), size_in(config, "truncate_dim") if config.get("truncate_dim") else None


def _case_and_length(source: str) -> tuple[bool, int | None]:
    files = (f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta"))
    if not (file := next((file for file in files if has_file(source, file)), None)):
        return False, None
    config, where = read_json(source, file), file_of(source, file)
    check_settings(where, config, ("max_seq_length", "do_lower_case", "unpad_inputs"), _PLAIN_TRANSFORMER)
    with well_formed(where):
        length = size_in(config, "max_seq_length") if config.get("max_seq_length") else None
    return bool(config.get("do_lower_case")), length


def _modes(source: str, file: str, prompt: str) -> tuple[str, ...]:
    config, where = read_json(source, file), file_of(source, file)
    known = *_MODES, "pooling_mode", "embedding_dimension", "word_embedding_dimension"
    check_settings(where, config, known, {"include_prompt": (True, bool(prompt))})
    modes = config.get("pooling_mode") or [mode for flag, mode in _MODES.items() if config.get(flag)] or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if len(modes) > len(_MODES) or any(mode not in _MODES.values() for mode in modes):
        refuse(where, "pooling_mode", modes)
    return tuple(modes)
