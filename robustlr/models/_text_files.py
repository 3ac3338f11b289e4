"""All that a text model needs besides its weights, as a few files that can be stored with a run."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from robustlr.models._attention import Architecture
from robustlr.models._hub import parse_json
from robustlr.models._sentence import Embedding
from robustlr.models._settings import file_of, well_formed
from robustlr.models._tokenizer import Tokenizer
from robustlr.models._tokenizer_files import DEFINITION, SETTINGS

_CONFIG, _EMBEDDING = "config.json", "embedding.json"


@dataclasses.dataclass(frozen=True)
class TextFiles:
    """The contents of config.json and of the tokenizer's two files, and the steps of sentence-transformers."""

    config: dict[str, Any]
    definition: str
    settings: dict[str, Any]
    embedding: Embedding

    def tokenizer(self, source: str, a: Architecture, reading: int) -> Tokenizer:
        return Tokenizer(source, self.definition, self.settings, a, self.config, self.embedding, reading)

    def encode(self, a: Architecture) -> dict[str, bytes]:
        """Whether a decoder's embeddings are tied is settled by its tensors, so `a` overrules the configuration."""
        config = self.config | ({"tie_word_embeddings": a.tied} if a.is_decoder else {})
        contents = {_CONFIG: config, SETTINGS: self.settings, _EMBEDDING: dataclasses.asdict(self.embedding)}
        files = {name: json.dumps(content, indent=2) + "\n" for name, content in contents.items()}
        return {name: text.encode() for name, text in (files | {DEFINITION: self.definition}).items()}

    @staticmethod
    def decode(source: str, files: Mapping[str, bytes]) -> "TextFiles":
        if missing := [name for name in (_CONFIG, DEFINITION, SETTINGS, _EMBEDDING) if name not in files]:
            raise ValueError(f"{file_of(source, missing[0])} is missing. Pass all that TextModel.files gave.")
        config, settings, steps = (parse_json(file_of(source, n), files[n]) for n in (_CONFIG, SETTINGS, _EMBEDDING))
        with well_formed(file_of(source, _EMBEDDING)):
            embedding = Embedding(**steps | {"modes": tuple(steps["modes"])})
        return TextFiles(config, files[DEFINITION].decode(errors="replace"), settings, embedding)
