"""A text checkpoint's settings, tensors and side files are computed or refused."""

import dataclasses
import json
import warnings

import jax
import numpy as np
import pytest
import safetensors.numpy

from robustlr import models, training
from robustlr.simulation._learner import facts_of
from robustlr.simulation._rows import read_rows
from robustlr.simulation._text_learner import TextLearner
from tests.helpers import KEY, assert_close
from tests.text import WIDTH, WORDS, add_tensors, checkpoint, piece_tokenizer, write_json, write_rows

TEXTS = ["a very good film", "bad"]
MOODS = {"0": "pos", "1": "neg", "2": "neutral"}


def load(folder, **options):
    return models.load_text_model(KEY, folder, **options)


def states(model):
    return np.asarray(jax.jit(model.hidden_states)(model.params, model.tokenize(TEXTS[:1])))[0]


def head_kernel(model):
    return np.asarray(model.params["head"]["output"]["kernel"].get_value())


def modules(*kinds):
    paths = ["", *kinds[1:]]
    return [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in zip(kinds, paths, strict=True)]


def peft_adapter(folder, base, prefix="model.", **changes):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"], "task_type": None}
    write_json(folder, {"adapter_config.json": config | {"base_model_name_or_path": str(base)} | changes})
    name = f"base_model.model.{prefix}layers.0.self_attn.q_proj.lora_"
    tensors = {f"{name}A.weight": np.ones((2, WIDTH), "f4"), f"{name}B.weight": np.zeros((WIDTH, 2), "f4")}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = checkpoint(tmp_path_factory.mktemp("classifier") / "model", "llama", id2label=MOODS)
    return folder, add_tensors(folder, {"score.weight": (3, WIDTH)})["score.weight"].T


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = checkpoint(tmp_path_factory.mktemp("decoder") / "model", "llama", eos_token_id=2)
    return folder, piece_tokenizer(folder)


@pytest.mark.parametrize(
    ("classes", "names", "rows"),
    [
        (None, ("pos", "neg", "neutral"), [0, 1, 2]),
        (3, ("pos", "neg", "neutral"), [0, 1, 2]),
        (["neg", "neutral", "pos"], ("neg", "neutral", "pos"), [1, 2, 0]),
        (["NEG", "Pos"], ("NEG", "Pos"), [1, 0]),
    ],
)
def test_a_trained_head_is_the_default_and_follows_its_names(classifier, classes, names, rows):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = load(classifier[0], classes=classes)
    assert (model.head, model.classes) == ("stock", names)
    assert np.array_equal(head_kernel(model), classifier[1][:, rows])


@pytest.mark.parametrize(
    ("options", "kept", "message"),
    [
        ({"classes": ["mixed", "neg", "pos"]}, [False, True, True], "starts anew for 'mixed'"),
        ({"classes": ["x", "y", "z"]}, [False] * 3, "starts anew for 'x', 'y', 'z'"),
        ({"classes": 2}, [False] * 2, "starts anew"),
        ({"classes": ["0", "1", "2"]}, [True] * 3, "in this order"),
        ({"head": "mean"}, [False] * 2, "'stock' keeps it"),
    ],
)
def test_no_trained_class_is_dropped_or_renamed_without_a_word(classifier, options, kept, message):
    with pytest.warns(UserWarning, match=message):
        model = load(classifier[0], **{"head": "stock"} | options)
    assert np.isin(head_kernel(model), classifier[1]).all(0).tolist() == kept


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"is_causal": False}}, "is_causal = False"),
        ({"config.json": {"sliding_window": 4}}, "sliding_window = 4"),
        ({"config.json": {"a_future_switch": False}}, "a_future_switch"),
        ({"config.json": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
        ({"config.json": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"config.json": {"rope_parameters": {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ({"config.json": {"pad_token_id": 99}}, "pad_token_id"),
        ({"config.json": {"rms_norm_eps": "small"}}, "rms_norm_eps"),
        ({"config.json": {"num_hidden_layers": 10**6}}, "limit is 1,000"),
        ({"config.json": {"vocab_size": 10**11}}, "parameters; the limit"),
        ({"tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}}, "tokenizer_class"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"3": {"content": "new"}}}}, "added token 3"),
        ({"adapter_config.json": {}}, "load_adapter"),
        ({"modules.json": modules("Transformer", "Pooling", "Dense")}, "Pooling, Dense"),
        ({"modules.json": modules("Transformer", "Pooling"), "Pooling/config.json": {"pooling_mode": "x"}}, "_mode"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, files, message):
    folder = checkpoint(tmp_path / "model", "llama", **files.get("config.json", {}))
    write_json(folder, {name: content for name, content in files.items() if name != "config.json"})
    with pytest.raises(ValueError, match=message):
        load(folder, head="none")


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.bias", "lm_head.bias"])
def test_a_tensor_without_a_place_is_refused(tmp_path, name):
    add_tensors(folder := checkpoint(tmp_path / "model", "llama"), {name: (WIDTH,)})
    with pytest.raises(ValueError, match=f"{name}, for which"):
        load(folder, head="language-model")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.json", "[" * 200_000, "nested"),
        ("tokenizer_config.json", '{"a":' * 101 + "1" + "}" * 101, "nested"),
        ("config.json", " " * 16_000_001, "limit is 16 MB"),
        ("config.json", '[["model_type", "bert"]]', "holds a list"),
        ("tokenizer.json", '{"model":' + "[" * 200_000, "tokenizer.json.*damaged"),
    ],
    ids=range(5),
)
def test_absurd_json_is_named(tmp_path, file, text, message):
    ((folder := checkpoint(tmp_path / "model")) / file).write_text(text)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_stored_unembedding_and_a_nested_rope_base_are_used(tmp_path):
    folder = checkpoint(tmp_path / "nested", "llama", rope_scaling={"rope_type": "default", "rope_theta": 5})
    unembedding = add_tensors(folder, {"lm_head.weight": (len(WORDS), WIDTH)})["lm_head.weight"]
    plain = load(checkpoint(tmp_path / "plain", "llama", rope_theta=5))
    assert_close(load(folder, head="language-model")(TEXTS[:1])[0], states(plain) @ unembedding.T)


def test_an_embedding_is_pooled_as_its_checkpoint_says(tmp_path):
    files = {
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        "Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 6, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"query": "a very "}, "default_prompt_name": "query"},
    }
    folder = write_json(checkpoint(tmp_path / "model"), files)
    h = states(load(folder))
    vector = np.concatenate([h[0], h.max(0)])
    assert_close(load(folder, head="none")(["GOOD film is cut"])[0], vector / np.linalg.norm(vector))


def test_an_adapter_without_a_task_keeps_the_head_of_the_class_that_it_wrapped(classifier, tmp_path):
    def wrapped(kind):
        mapping = {"base_model_class": kind, "parent_library": "transformers.models.llama"} if kind else None
        return models.load_adapter(peft_adapter(tmp_path / str(kind), classifier[0], auto_mapping=mapping))

    assert wrapped("LlamaForCausalLM").head == "language-model"
    model = wrapped("LlamaForSequenceClassification")
    assert model.classes == tuple(MOODS.values()) and np.array_equal(head_kernel(model), classifier[1])
    for kind, message in [("LlamaForQuestionAnswering", "auto_mapping"), (None, "Set task_type")]:
        with pytest.raises(ValueError, match=message):
            wrapped(kind)


def test_a_prompt_and_its_completion_are_one_text(decoder):
    model, whole = load(decoder[0], head="language-model", max_tokens=6), decoder[1]
    for prompt, completion, text, predicted in [
        ("a", "b", "a b", 1),
        ("a ", "b a", "a b a", 2),
        ("好", "好", "好好", 1),
        ("", "a", "a", 1),
    ]:
        tokens, ids = model.tokenize([prompt], [completion]), whole.encode(text).ids
        assert tokens["ids"][0].tolist() == ids
        assert tokens["types"][0].tolist() == [0] * (len(ids) - predicted) + [1] * predicted
    tokens = model.tokenize(["a " * 20 + "b", "a", "a"], ["a", "b " * 20, "b</s>"], end=True)
    assert tokens["ids"].tolist() == [[1, 7, 7, 8, 7, 2], [1, 7, 8, 8, 8, 8], [1, 7, 8, 2, 0, 0]]
    assert tokens["types"][0].tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("row", "task", "reading", "learnt"),
    [
        ({"prompt": "a", "completion": "b"}, "language-model", 2, [8, 2]),
        ({"text": "b"}, "language-model", 2, [1, 8, 2]),
        ({"ctx": "a", "endings": ["b", "a"], "label": 0}, None, 2, [8]),
        ({"prompt": "a", "completion": "b"}, "language-model", 1, [3, 8]),
    ],
)
def test_only_the_next_token_has_an_end_to_learn_and_a_stored_run_keeps_its_tokens(
    decoder, tmp_path, row, task, reading, learnt
):
    data = write_rows(tmp_path, train=[row], dev=[row])
    config = training.FederateConfig(data=data, model=decoder[0], task=task, no_privacy=True, max_tokens=8)
    rows = read_rows(config)
    text_task = TextLearner(KEY, config, facts_of(rows.test, rows.classes), generates=True, reading=reading)
    tokens = text_task.encode(rows.train, training=True)
    assert tokens["ids"][tokens["types"] > 0].tolist() == learnt
    assert text_task.description["reading"] == reading


def test_an_adapter_of_the_first_format_keeps_the_model_that_it_was_trained_on(tmp_path):
    base = checkpoint(tmp_path / "model", "llama", is_causal=False)
    add_tensors(base, {"lm_head.weight": (len(WORDS), WIDTH)})
    own = {"format_version": 1, "head": "language-model", "classes": [], "max_tokens": 8}
    model = models.load_adapter(write_json(peft_adapter(tmp_path / "old", base), {"robustlr.json": own}))
    plain = dataclasses.replace(load(checkpoint(tmp_path / "plain", "llama"), head="language-model"), max_tokens=8)
    assert_close(model(TEXTS), plain(TEXTS))
    models.save_adapter(tmp_path / "again", model, model.params)
    assert json.loads((tmp_path / "again/robustlr.json").read_text()) == own
