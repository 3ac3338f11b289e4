"""Reads PEFT's adapter_config.json, and refuses what we would compute wrongly."""

import math
import re
from typing import Any

from robustlr.models._hub import read_json
from robustlr.models._peft_export import CONFIG
from robustlr.models._settings import check_settings, number_in, refuse, size_in, words

_HEADS = {"SEQ_CLS": "stock", "CAUSAL_LM": "language-model", "FEATURE_EXTRACTION": "none"}
_CLASSES = {
    "ForSequenceClassification": "stock",
    "ForCausalLM": "language-model",
    "LMHeadModel": "language-model",
    "Model": "none",
}
_COMPUTED = words("""
    r lora_alpha use_rslora rank_pattern alpha_pattern use_dora target_modules exclude_modules layers_to_transform
    layers_pattern modules_to_save auto_mapping base_model_name_or_path
""")
# PEFT corrects fan_in_fan_out to suit each layer.
_HARMLESS = words("""
    lora_dropout inference_mode peft_version megatron_core qalora_group_size eva_config runtime_config fan_in_fan_out
""")
_ONLY: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": tuple(_HEADS),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "orthogonal", "eva"),  # Other starts change the base model.
}


class AdapterConfig:
    """Call its methods under `well_formed(config.where)`. They take modules' names as transformers has them."""

    def __init__(self, adapter: str) -> None:
        self.where, self.settings = f"The {CONFIG} of {adapter!r}", read_json(adapter, CONFIG)
        # PEFT writes out every variant that it knows, so one that we do not is harmless while it is off.
        switched_on = {name: value for name, value in self.settings.items() if value is not False}
        check_settings(self.where, switched_on, _COMPUTED + _HARMLESS, _ONLY)
        for name in ("peft_type", "r", "lora_alpha", "target_modules"):
            if not self.settings.get(name):
                raise ValueError(f"{self.where} lacks {name}.")

    def head(self, *, bare: bool) -> str:
        """That of the model which PEFT wrapped. `bare` says whether the tensors are named as in one without a head."""
        if task := self.settings.get("task_type"):
            return _HEADS[task]
        if mapping := self.settings.get("auto_mapping"):
            kind = re.fullmatch(
                rf"(?:Bert|Roberta|XLMRoberta|DistilBert|Llama|GPT2)({'|'.join(_CLASSES)})", mapping["base_model_class"]
            )
            if not kind or not mapping.get("parent_library", "transformers.").startswith("transformers."):
                refuse(self.where, "auto_mapping", mapping)
            return _CLASSES[kind[1]]
        if not bare:
            raise ValueError(f"{self.where} does not say which head it is for. Set task_type to {' or '.join(_HEADS)}.")
        return "none"

    def targets(self, name: str) -> bool:
        settings = self.settings
        saved = any(self._matches(rf"(.*\.)?{module}(\..*)?", name) for module in settings.get("modules_to_save") or ())
        if saved or self._among(settings.get("exclude_modules") or [], name):
            return False
        modules, layers = settings["target_modules"], settings.get("layers_to_transform")
        if isinstance(modules, str) or name in modules or layers in (None, []):
            return self._among(modules, name)
        lists = settings.get("layers_pattern") or r"[^.]+"
        lists = lists if isinstance(lists, str) else "|".join(lists)
        numbers = "|".join(str(number) for number in (layers if isinstance(layers, list) else [layers]))
        return self._among(modules, name) and self._matches(rf"(.*\.)?({lists})\.({numbers})\..*", name)

    def rank(self, name: str) -> int:
        return size_in({"r": self._own("rank_pattern", "r", name)}, "r")

    def scale(self, name: str) -> float:
        alpha = number_in({"lora_alpha": self._own("alpha_pattern", "lora_alpha", name)}, "lora_alpha", 0)
        return alpha / (math.sqrt(self.rank(name)) if self.settings.get("use_rslora") else self.rank(name))

    def _own(self, patterns: str, otherwise: str, name: str) -> Any:
        values = (self.settings.get(patterns) or {}).items()
        return next((v for ending, v in values if self._matches(rf"(.*\.)?({ending})", name)), self.settings[otherwise])

    def _among(self, modules: str | list[str], name: str) -> bool:
        """PEFT's rule: a string is a regular expression for the whole name, and a list holds its endings."""
        if isinstance(modules, str):
            return self._matches(modules, name)
        return any(name == ending or name.endswith(f".{ending}") for ending in modules)

    def _matches(self, pattern: str, name: str) -> bool:
        try:
            return re.fullmatch(pattern, name) is not None
        except re.error as error:
            raise ValueError(f"{self.where} has the damaged regular expression {pattern!r:.80}: {error}.") from None
