"""Builds a tokenizer from tokenizer.json or vocab.txt, with the settings that transformers lays over it."""

from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from robustlr.models._hub import has_file, optional_json, read_text
from robustlr.models._settings import check_settings, file_of, refuse, words

MOST_TOKENIZER_MEGABYTES = 64
DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"

_COMPUTED = words("""
    do_lower_case strip_accents tokenize_chinese_chars add_prefix_space legacy split_special_tokens model_max_length
    max_len model_input_names added_tokens_decoder *_special_tokens *_token
""")
# For decoding, padding, chats and the tokenizers written in Python. Beside a tokenizer.json, transformers also passes
# over add_bos_token and add_eos_token.
_HARMLESS = words("""
    _* *_file name_or_path backend is_local local_files_only from_slow use_fast errors clean_up_tokenization_spaces*
    spaces_between_special_tokens trim_offsets padding padding_side pad_to_multiple_of pad_token_type_id max_length
    stride truncation truncation_strategy chat_template response_schema use_default_system_prompt do_basic_tokenize
    never_split sp_model_kwargs vocab_size processor_class
""")
_KINDS = words("Bert DistilBert Electra MPNet Roberta XLMRoberta Camembert Llama GPT2 GPTNeoX PreTrained")
_CLASSES = "TokenizersBackend", *(f"{kind}Tokenizer{ending}" for kind in _KINDS for ending in ("", "Fast"))
_BERT_NAMES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_WORD_PIECES = "Bert", "DistilBert", "Electra", "bert", "distilbert"  # Kinds of tokenizer, and families.


def read_definition(source: str, settings: dict[str, Any], family: str) -> str:
    """The text of tokenizer.json. Older checkpoints of BERT's kind have only the vocabulary, from which it follows."""
    kind = settings.get("tokenizer_class") or family
    if has_file(source, DEFINITION) or not (kind.startswith(_WORD_PIECES) and has_file(source, "vocab.txt")):
        return read_text(source, DEFINITION, MOST_TOKENIZER_MEGABYTES)
    lines = read_text(source, "vocab.txt", MOST_TOKENIZER_MEGABYTES).removesuffix("\n").split("\n")
    numbers = {piece: number for number, piece in enumerate(lines)}
    roles = "unk", "sep", "cls", "pad", "mask"
    special = [token_text(settings.get(f"{role}_token") or f"[{role.upper()}]") for role in roles]
    if missing := [token for token in special[:3] if token not in numbers]:
        raise ValueError(f"{file_of(source, 'vocab.txt')} is damaged: it lacks the token {missing[0]!r:.40}.")
    unknown, closing, opening = special[:3]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(numbers, unk_token=unknown))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing((closing, numbers[closing]), (opening, numbers[opening]))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([token for token in special if token in numbers])
    return tokenizer.to_str()


def parse_tokenizer(source: str, definition: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises plain Exception.
        raise ValueError(f"{file_of(source, DEFINITION)} is damaged: {error!s:.200}.") from None


def read_settings(source: str) -> dict[str, Any]:
    settings = optional_json(source, SETTINGS)
    if "added_tokens_decoder" not in settings:  # Older checkpoints keep their tokens in two more files.
        added = {number: {"content": text} for text, number in _old_added_tokens(source)}
        settings |= optional_json(source, "special_tokens_map.json") | {"added_tokens_decoder": added}
    only = {"tokenizer_class": _CLASSES, "truncation_side": ("left", "right"), "fix_mistral_regex": (False,)}
    check_settings(file_of(source, SETTINGS), settings, _COMPUTED + _HARMLESS, only)
    return settings


def apply_settings(source: str, tokenizer: tokenizers.Tokenizer, settings: dict[str, Any], family: str) -> None:
    """Changes `tokenizer` in place. Call it under `well_formed`."""
    _add_tokens(source, tokenizer, settings)
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        tokenizer.model.dropout = None
    kind, space = settings.get("tokenizer_class") or family, settings.get("add_prefix_space")
    if kind.startswith(("PreTrained", "TokenizersBackend")):  # These take tokenizer.json as it is.
        return
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        for name in _BERT_NAMES.keys() & settings.keys():
            setattr(tokenizer.normalizer, _BERT_NAMES[name], settings[name])
    if kind.startswith("Llama") and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "never" if space is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif space is not None:
        steps: Any = tokenizer.pre_tokenizer
        if isinstance(steps, pre_tokenizers.ByteLevel):
            steps.add_prefix_space = space
        several = isinstance(steps, pre_tokenizers.Sequence)
        for step in steps if several else [steps]:
            if isinstance(step, pre_tokenizers.Metaspace):
                step.prepend_scheme = "always" if space else "never"


def token_text(token: Any) -> Any:
    """A token is written as its text, or as a dictionary with that and its flags."""
    return token["content"] if isinstance(token, dict) else token


def _old_added_tokens(source: str) -> list[tuple[str, str]]:
    return [(text, str(number)) for text, number in optional_json(source, "added_tokens.json").items()]


def _add_tokens(source: str, tokenizer: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}

    def add(token: Any, **flags: bool) -> None:
        if (text := token_text(token)) not in present:
            flags |= {flag: token[flag] for flag in _TOKEN_FLAGS if isinstance(token, dict) and flag in token}
            tokenizer.add_tokens([tokenizers.AddedToken(text, **flags)])
            present.add(text)

    listed = settings["added_tokens_decoder"] or {}
    for number in sorted(listed, key=lambda number: (len(number), number)):
        add(listed[number])
        if str(tokenizer.token_to_id(token_text(listed[number]))) != number:
            refuse(file_of(source, SETTINGS), f"the added token {number}", token_text(listed[number]))
    for name, value in settings.items():
        if name.endswith("_token") and isinstance(value, str | dict):
            add(value, special=True)
        elif name.endswith("_special_tokens") and isinstance(value, list | dict):
            for token in value.values() if isinstance(value, dict) else value:
                add(token, special=True)
