"""The rule for a checkpoint's settings: each is computed, is known to leave the outputs alone, or is refused."""

import contextlib
import fnmatch
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

# The version of the way in which checkpoints are read. Runs and adapters record it, since their weights fit only the
# function that they were trained on. Version 1 reads little but sizes, and tokenises the texts of a pair apart.
READER_VERSION = 2


def words(text: str) -> list[str]:
    """A long list of names, written compactly."""
    return text.split()


# In any config.json of transformers: bookkeeping, the start of training, caches and the decoding of generated text.
HARMLESS = words("""
    _* *_version *_token_id *_token_ids name_or_path dtype torch_dtype initializer_range gradient_checkpointing
    num_labels label2id problem_type finetuning_task task_specific_params custom_pipelines transformers.js_config
    tokenizer_class use_cache cache_implementation attn_implementation chunk_size_feed_forward return_dict output_*
    torchscript use_bfloat16 tf_legacy_loss unsloth_fixed prefix max_length min_length do_sample early_stopping
    num_beams num_beam_groups temperature top_k top_p typical_p *_penalty *no_repeat_ngram_size bad_words_ids
    num_return_sequences return_dict_in_generate remove_invalid_values *suppress_tokens
""")


def check_settings(
    where: str, settings: Mapping[str, Any], known: Iterable[str], only: Mapping[str, tuple[Any, ...]]
) -> None:
    """Refuses any setting that is neither empty nor listed.

    Args:
        where: The file, in words.
        settings: Its contents.
        known: Names that may have any value. `*` stands for any text.
        only: Names that may have just these values.
    """
    for name, value in settings.items():
        if value in (None, {}, [], ""):
            continue
        if value not in only[name] if name in only else not is_listed(name, known):
            refuse(where, name, value)


def is_listed(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def refuse(where: str, name: str, value: Any) -> NoReturn:
    raise ValueError(
        f"{where} has {name:.80} = {reprlib.repr(value)}, which could change the outputs and is not supported. Use "
        "another checkpoint or, if the setting has no effect, a copy without it."
    )


def file_of(source: str, filename: str) -> str:
    return f"The {filename} of model {source!r}"


@contextlib.contextmanager
def well_formed(where: str) -> Iterator[None]:
    """Names the file in which a setting is missing or has the wrong type."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{where} lacks a setting, or is damaged: {error!r:.200}.") from None


def size_in(settings: Mapping[str, Any], name: str, default: int | None = None) -> int:
    """A whole number above 0. Call it under `well_formed`."""
    value = default if settings.get(name) is None else settings[name]
    if type(value) is not int or value < 1:
        raise TypeError(f"{name} must be a whole number above 0, got {reprlib.repr(value)}")
    return value


def number_in(settings: Mapping[str, Any], name: str, default: float, below: float = float("inf")) -> float:
    """A number from 0 up. Call it under `well_formed`."""
    value = default if settings.get(name) is None else settings[name]
    if type(value) not in (int, float) or not 0 <= value < below:
        raise TypeError(f"{name} must be a number from 0 to below {below}, got {reprlib.repr(value)}")
    return float(value)
