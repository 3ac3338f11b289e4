"""Checkpoints as transformers, sentence-transformers and PEFT save them, beside those libraries' own outputs."""

import json

import jax
import numpy as np
import pytest

from robustlr import models
from tests.helpers import KEY, assert_close
from tests.models.test_pretrained import logits
from tests.text import WORDS, checkpoint, piece_tokenizer, write_json

pytestmark = pytest.mark.slow

TEXTS = ["a very GOOD film", "bad", "the plot is very very bád [PAD]"]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
MOODS = {0: "pos", 1: "neg", 2: "neutral"}


@pytest.fixture(autouse=True)
def _peers():
    global peft, torch, transformers
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def saved(folder, kind, **settings):
    """A random model of that class, and its tokenizer, both saved and read again."""
    kind = getattr(transformers, kind)
    config = kind.config_class(**SIZES | settings, vocab_size=len(WORDS) + 1, pad_token_id=0, initializer_range=0.3)
    kind(config).save_pretrained(folder)
    transformers.BertTokenizer({word: n for n, word in enumerate([*WORDS, "[MASK]"])}).save_pretrained(folder)
    return kind.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def outputs(model, tokenizer):
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    return model(**inputs)[0].numpy(), inputs["attention_mask"].numpy() > 0


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "DistilBert", "Llama", "GPT2"])
def test_a_fine_tuned_classifier_gives_each_name_its_logit(tmp_path, family):
    expected, _ = outputs(*saved(tmp_path, f"{family}ForSequenceClassification", id2label=MOODS))
    ours = models.load_text_model(KEY, tmp_path, classes=sorted(MOODS.values()))
    assert_close(ours(TEXTS), expected[:, [1, 2, 0]])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LlamaForCausalLM", {"layers_to_transform": 0}),
        ("GPT2LMHeadModel", {"fan_in_fan_out": True}),
        ("RobertaForSequenceClassification", {"target_modules": ["dense"], "exclude_modules": ["intermediate.dense"]}),
        ("BertForSequenceClassification", {"modules_to_save": ["classifier"], "layers_to_transform": [1]}),
    ],
)
def test_an_adapter_without_a_task_type(tmp_path, kind, options):
    base, tokenizer = saved(tmp_path / "model", kind, id2label=MOODS)
    theirs = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options)).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    ours, (expected, real) = models.load_adapter(tmp_path / "adapter"), outputs(theirs, tokenizer)
    real = real if expected.ndim == 3 else slice(None)
    assert_close(np.asarray(ours(TEXTS))[real], expected[real])
    assert ours.classes == (() if expected.ndim == 3 else tuple(MOODS.values()))


def test_embeddings_match_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    saved(tmp_path / "backbone", "BertModel")
    pooling = modules.Pooling(16, ("weightedmean", "cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"))
    steps = [modules.Transformer(str(tmp_path / "backbone"), max_seq_length=7), pooling, modules.Normalize()]
    options = {"prompts": {"query": "the "}, "default_prompt_name": "query", "truncate_dim": 90}
    library.SentenceTransformer(modules=steps, **options).save(str(tmp_path / "model"), create_model_card=False)
    for source in (str(tmp_path / "model"), "sentence-transformers/all-MiniLM-L6-v2"):
        texts = [*TEXTS, "a good film " * 99]
        expected = library.SentenceTransformer(source, device="cpu").encode(texts)
        assert_close(models.load_text_model(KEY, source, head="none")(texts), expected)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False, "truncation_side": "left", "model_max_length": 6}),
        ("bert", {"split_special_tokens": True}),
        ("roberta", {"add_prefix_space": True}),
        ("llama", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_eos_token": True}),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
def test_tokens_follow_the_tokenizer_s_settings(tmp_path, family, settings):
    folder, texts = checkpoint(tmp_path / "model", family), ["a b", " a</s>b"]
    if family == "bert":
        transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)
        settings, texts = json.loads((folder / "tokenizer_config.json").read_text()) | settings, TEXTS
    elif family == "roberta":
        pieces = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", "a", "b", "Ġ", "Ġa"]
        transformers.RobertaTokenizer({p: n for n, p in enumerate(pieces)}, [("Ġ", "a")]).save_pretrained(folder)
    else:
        piece_tokenizer(folder)
    write_json(folder, {"tokenizer_config.json": settings})
    tokens = models.load_text_model(KEY, folder).tokenize(texts)
    ours = [ids[mask > 0].tolist() for ids, mask in zip(tokens["ids"], tokens["mask"], strict=True)]
    assert ours == transformers.AutoTokenizer.from_pretrained(folder)(texts, truncation=True)["input_ids"]


@pytest.mark.parametrize(("trained", "shape"), [(16, (8, 28)), ([8, 32], (8, 32))])
def test_a_fine_tuned_vit_matches_with_its_processor_at_any_size(tmp_path, trained, shape):
    config = transformers.ViTConfig(**SIZES, image_size=trained, patch_size=4, id2label=MOODS, initializer_range=0.3)
    theirs = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessorPil(do_resize=False, rescale_factor=0.01, image_mean=[0.1, 0.5, 0.9])
    theirs.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    picture = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    expected = theirs(**processor(picture, return_tensors="pt"), interpolate_pos_encoding=trained == 16).logits
    ours = models.create(KEY, str(tmp_path), picture.shape, 3, classes=sorted(MOODS.values()))
    assert_close(logits(ours, picture[None] / np.float32(255)), expected.numpy()[:, [1, 2, 0]])


def assert_same_on_a_picture(source, theirs, shape, classes):
    """The network is rebuilt from the name of its architecture, as a stored run's is."""
    found, x = models.find_checkpoint(source), np.random.default_rng(0).random((1, *shape, 3), np.float32)
    expected = theirs(torch.from_numpy(np.float32((x - found.mean) / found.std)).permute(0, 3, 1, 2))[0].numpy()
    expected = expected if classes else np.hstack([expected[:, 0], expected[:, 1:].mean(1)])
    assert len(models.image_classes(found)) == classes
    ours, rebuilt = (models.build(KEY, name, x.shape[1:], classes) for name in (source, found.architecture))
    error = np.abs(jax.jit(rebuilt.infer)(ours.params, ours.state, x) - expected).max()
    assert error <= 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ResNet", {"layer_type": "basic", "embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 2]}),
        ("ResNet", {"embedding_size": 6, "hidden_sizes": [8, 18], "depths": [2, 1]}),
        ("Dinov2", {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 42}),
    ],
)
def test_a_fine_tuned_image_classifier_matches(tmp_path, family, settings):
    kind = getattr(transformers, f"{family}ForImageClassification")
    theirs = kind(kind.config_class(**settings, id2label=MOODS)).eval()
    for tensor in filter(torch.is_floating_point, theirs.state_dict().values()):
        tensor += torch.rand_like(tensor) / 5 - 0.1
    theirs.save_pretrained(tmp_path)
    assert_same_on_a_picture(str(tmp_path), theirs, (28, 70), 3)


@pytest.mark.parametrize(("source", "classes"), [("microsoft/resnet-50", 1000), ("facebook/dinov2-small", 0)])
def test_a_real_image_model_matches(source, classes):
    kind = transformers.AutoModelForImageClassification if classes else transformers.AutoModel
    found = models.find_checkpoint(source)
    assert found.size == (224, 224) and found.mean == pytest.approx((0.485, 0.456, 0.406))
    assert_same_on_a_picture(source, kind.from_pretrained(source), found.size, classes)
