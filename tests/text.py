"""Tiny checkpoints in the format of transformers, and text that they can learn."""

import json
import re

import numpy as np
import safetensors.numpy
import tokenizers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "a", "film", "plot", "very", "the", "is"]
WIDTH, HIDDEN, POSITIONS = 16, 24, 20
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"
_OWN_SIZES = {
    "distilbert": ("dim", "hidden_dim", "n_layers", "n_heads"),
    "gpt2": ("n_embd", "n_inner", "n_layer", "n_head", "n_positions"),
}


def _with_biases(modules, outputs=0):
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": (shape[outputs],) for name, shape in modules.items()}


def _shapes(family):
    if family == "gpt2":
        layer = {"attn.c_attn": (16, 48), "attn.c_proj": (16, 16), "mlp.c_fc": (16, HIDDEN), "mlp.c_proj": (HIDDEN, 16)}
        modules = {f"h.0.{name}": shape for name, shape in (layer | {"ln_1": (16,), "ln_2": (16,)}).items()}
        tables = {"wte.weight": (len(WORDS), 16), "wpe.weight": (POSITIONS, 16)}
        return _with_biases(modules | {"ln_f": (16,)}, outputs=-1) | tables
    if family == "distilbert":
        layer = {f"attention.{name}_lin": (16, 16) for name in ("q", "k", "v", "out")}
        layer |= {
            "ffn.lin1": (HIDDEN, 16),
            "ffn.lin2": (16, HIDDEN),
            "sa_layer_norm": (16,),
            "output_layer_norm": (16,),
        }
        modules = {f"transformer.layer.0.{name}": shape for name, shape in layer.items()}
        tables = {"word": len(WORDS), "position": POSITIONS}
        shapes = {f"embeddings.{name}_embeddings.weight": (rows, 16) for name, rows in tables.items()}
        return _with_biases(modules | {"embeddings.LayerNorm": (16,)}) | shapes
    if family == "llama":
        sizes = {"self_attn.q": (16, 16), "self_attn.k": (8, 16), "self_attn.v": (8, 16), "self_attn.o": (16, 16)}
        sizes |= {"mlp.gate": (HIDDEN, 16), "mlp.up": (HIDDEN, 16), "mlp.down": (16, HIDDEN)}
        norms = "norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"
        weights = {f"layers.0.{name}_proj": shape for name, shape in sizes.items()} | dict.fromkeys(norms, (16,))
        return {f"model.{name}.weight": s for name, s in (weights | {"embed_tokens": (len(WORDS), 16)}).items()}
    layer = dict.fromkeys([f"attention.self.{name}" for name in ("query", "key", "value")], (16, 16))
    layer |= {"attention.output.dense": (16, 16), "intermediate.dense": (HIDDEN, 16), "output.dense": (16, HIDDEN)}
    layer |= {"attention.output.LayerNorm": (16,), "output.LayerNorm": (16,)}
    modules = {f"encoder.layer.0.{name}": shape for name, shape in layer.items()}
    modules |= {"embeddings.LayerNorm": (16,)} | ({"pooler.dense": (16, 16)} if family == "bert" else {})
    shapes = {
        f"{name}.{kind}": s if kind == "weight" else s[:1] for name, s in modules.items() for kind in ("weight", "bias")
    }
    tables = {"word": len(WORDS), "position": POSITIONS, "token_type": 2 if family == "bert" else 1}
    shapes |= {f"embeddings.{name}_embeddings.weight": (rows, 16) for name, rows in tables.items()}
    return {f"{family}.{name}": shape for name, shape in shapes.items()}


def checkpoint(folder, family="bert", **changes):
    folder.mkdir(parents=True)
    config = {"model_type": family, "vocab_size": len(WORDS), "hidden_size": WIDTH, "intermediate_size": HIDDEN}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": POSITIONS}
    config |= {"pad_token_id": 0, "type_vocab_size": 2 if family == "bert" else 1}
    config |= {"num_key_value_heads": 2, "tie_word_embeddings": True} if family == "llama" else {}
    config |= changes
    for usual, own in zip(_SIZES, _OWN_SIZES.get(family, ()), strict=False):
        config.setdefault(own, config.pop(usual))
    (folder / "config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)
    tensors = {
        name: np.float32(rng.normal(size=shape) / 4 + bool(re.search(r"(norm|ln_.)\.weight", name.lower())))
        for name, shape in _shapes(family).items()
    }
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if family not in ("llama", "gpt2"):
        tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reviews(count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"text": " ".join([*rng.choice(WORDS[6:], rng.integers(4)), *2 * [word]]), "label": word}
        for word in np.resize(["good", "bad"], count).tolist()
    ]


def write_rows(folder, **parts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_json(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def add_tensors(folder, shapes):
    """Random ones, which it also returns."""
    rng, file = np.random.default_rng(1), folder / "model.safetensors"
    tensors = {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
    file.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(file) | tensors, {"format": "pt"}))
    return tensors


def piece_tokenizer(folder):
    """Gives the checkpoint a tokenizer like Llama 2's, which marks the start of each word, the first included."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "好", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    model = tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer, steps = tokenizers.Tokenizer(model), tokenizers.normalizers
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer
