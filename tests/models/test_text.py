import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import robustlr
from robustlr import models
from tests.helpers import KEY, assert_close, normal
from tests.text import POSITIONS, WORDS, add_tensors, checkpoint, write_json

TEXTS = ["a very good film", "", "bad " * 500]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {family: checkpoint(root / family, family) for family in ("bert", "roberta", "llama", "distilbert", "gpt2")}


def trained(model, **options):
    adapt = functools.partial(robustlr.adapt, KEY, model.apply, rank=2, alpha=5, where="query|value", **options)
    params = jax.jit(adapt)(model.params, model.tokenize(TEXTS))
    leaves = robustlr.trainable(params, also=None if model.head == "language-model" else "^head/")
    return robustlr.combine(
        params, {path: np.asarray(a) + np.asarray(normal(*a.shape)) / 5 for path, a in leaves.items()}
    )


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("bert", "mean", {"start": "pissa"}),
        ("roberta", "stock", {"dora": True}),
        ("llama", "stock", {}),
        ("gpt2", "stock", {"dora": True}),
    ],
)
def test_an_adapter_comes_back_whole_and_padding_changes_nothing(folders, tmp_path, family, head, options):
    model = models.load_text_model(KEY, folders[family], head=head, classes=["x", "y", "z"], max_tokens=9)
    params = trained(model, **options)
    models.save_adapter(tmp_path / "adapter", model, params)
    loaded, expected = models.load_adapter(tmp_path / "adapter"), dataclasses.replace(model, params=params)(TEXTS)
    assert_close(loaded(TEXTS[:1]), expected[:1])
    assert np.isfinite(expected).all() and (loaded.classes, loaded.max_tokens) == (("x", "y", "z"), 9)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == (
        4 if family in ("bert", "gpt2") else 2
    )


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2"])
def test_padding_past_the_last_position_changes_nothing(folders, family):
    model = models.load_text_model(KEY, folders[family])
    padded = {name: np.pad(array, [(0, 0), (0, POSITIONS)]) for name, array in model.tokenize(TEXTS).items()}
    assert_close(jax.jit(model.apply)(model.params, padded), model(TEXTS))


def test_long_text_is_cut_and_a_decoder_keeps_the_continuation(folders):
    bert, roberta, llama = (models.load_text_model(KEY, folders[family]) for family in ("bert", "roberta", "llama"))
    assert bert.tokenize(TEXTS)["mask"].sum(1).tolist() == [6, 2, POSITIONS]
    assert roberta.tokenize(TEXTS)["ids"].shape[1] == POSITIONS - 1
    tokens = dataclasses.replace(llama, max_tokens=4).tokenize(["the the the a film", ""], ["is good", "bad"])
    assert tokens["ids"].tolist() == [[6, 7, 11, 4], [5, 0, 0, 0]] and tokens["types"][0].tolist() == [0, 0, 1, 1]
    with pytest.raises(TypeError, match="list of strings"):
        bert("one text")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {"model_type": "t5"}, "architecture 't5'"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"num_hidden_layers": 2}, "encoder.layer.1.*missing"),
        ("llama", {"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"n_head": 3}, "n_head = 3"),
        ("distilbert", {"activation": "mish"}, "activation = 'mish'"),
    ],
)
def test_an_unsupported_checkpoint_is_refused(tmp_path, family, changes, message):
    with pytest.raises(ValueError, match=message):
        models.load_text_model(KEY, checkpoint(tmp_path / "model", family, **changes))


def test_an_adapters_settings_are_honoured_or_refused(folders, tmp_path):
    model, folder = models.load_text_model(KEY, folders["llama"], head="language-model"), tmp_path / "adapter"
    models.save_adapter(folder, model, trained(model))
    config = json.loads((folder / "adapter_config.json").read_text())

    def load(**changes):
        (folder / "adapter_config.json").write_text(json.dumps(config | changes))
        layer = models.load_adapter(folder).params["backbone"]["layers"][0]
        return [layer[name]["kernel"].get_value().scale for name in ("query", "value")]

    assert load(use_rslora=True, alpha_pattern={"v_proj": 1}, new_option=None) == pytest.approx(
        [5 / 2**0.5, 1 / 2**0.5]
    )
    for changes, message in [
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"new_option": True}, "new_option"),
        ({"target_modules": ["q_proj"]}, "v_proj.lora_A.weight, which has no place"),
        ({"target_modules": ".*[qkv]_proj"}, "k_proj.lora_A.weight.*missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(**changes)
    shapes = {name: t.shape for name, t in safetensors.numpy.load_file(folder / "adapter_model.safetensors").items()}
    assert shapes["base_model.model.model.layers.0.self_attn.v_proj.lora_B.weight"] == (8, 2)


@pytest.mark.parametrize(
    ("family", "head"), [("roberta", "stock"), ("distilbert", "stock"), ("llama", "stock"), ("gpt2", "language-model")]
)
def test_a_model_is_traced_for_any_batch_and_length(folders, family, head):
    model, shape = models.load_text_model(KEY, folders[family], head=head), jax.export.symbolic_shape("batch, length")
    tokens = dict.fromkeys(("ids", "mask", "types"), jax.ShapeDtypeStruct(shape, np.int32))
    expected = (*shape, len(WORDS)) if head == "language-model" else (shape[0], 2)
    assert jax.eval_shape(model.apply, model.params, tokens).shape == expected


def test_a_vocabulary_alone_makes_a_tokenizer(tmp_path):
    folder = checkpoint(tmp_path / "model", "distilbert")
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join([*WORDS[:-1], "##s"]) + "\n")
    assert models.load_text_model(KEY, folder).tokenize(["GOOD fílms!"])["ids"].tolist() == [[2, 4, 7, 11, 1, 3]]
    (folder / "vocab.txt").write_text("good\n")
    with pytest.raises(ValueError, match=r"vocab.txt .* lacks the token '\[UNK\]'"):
        models.load_text_model(KEY, folder)


@pytest.mark.parametrize(("family", "head"), [("distilbert", "none"), ("gpt2", "language-model")])
def test_its_files_and_params_are_all_that_a_model_needs(tmp_path, family, head):
    folder = checkpoint(tmp_path / "model", family)
    add_tensors(folder, {"lm_head.weight": (len(WORDS), 16)})  # Not tied, whatever the configuration says.
    steps = [
        {"type": f"sentence_transformers.{kind}", "path": path}
        for kind, path in [("Transformer", ""), ("Pooling", "1")]
    ]
    settings = {"model_max_length": 5, "truncation_side": "left"}
    write_json(
        folder, {"modules.json": steps, "1/config.json": {"pooling_mode": "max"}, "tokenizer_config.json": settings}
    )
    model = models.load_text_model(KEY, folder, head=head)
    assert models.is_text_model(str(folder)) and not models.is_text_model(str(tmp_path))
    shutil.rmtree(folder)
    options = {"head": head, "classes": (), "max_tokens": None, "reading": models.READER_VERSION}
    stored = models.text_model_from_files(model.files(), **options)
    assert stored.graphdef == model.graphdef and stored.files() == model.files()
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(stored.params))
    assert jax.tree.all(jax.tree.map(np.array_equal, stored.tokenize(TEXTS), model.tokenize(TEXTS)))
    with pytest.raises(ValueError, match="config.json .* is missing"):
        models.text_model_from_files({}, **options)


def test_what_is_no_adapter_is_not_saved_as_one(folders, tmp_path):
    model = models.load_text_model(KEY, folders["distilbert"])
    factorize = jax.jit(lambda p: robustlr.factorize(model.apply, p, model.tokenize(TEXTS), rank=2, where="up"))
    for params, message in [
        (
            jax.tree.map(lambda leaf: np.asarray(leaf) + (leaf.shape == (16, 24)), model.params),
            "up/kernel' has changed",
        ),
        (factorize(model.params), "up/kernel' is factorised"),
        (model.params, "must have adapters"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*robustlr.adapt"):
            models.save_adapter(tmp_path / "adapter", model, params)
    assert not list(tmp_path.iterdir())


def test_an_adapter_is_a_difference_from_the_checkpoint_and_not_from_the_model_at_hand(folders, tmp_path):
    model = models.load_text_model(KEY, folders["distilbert"])
    tuned = dataclasses.replace(model, params=jax.tree.map(lambda leaf: np.asarray(leaf) + 0.1, model.params))
    with pytest.raises(ValueError, match="has changed without one"):
        models.save_adapter(tmp_path / "adapter", tuned, trained(tuned))
