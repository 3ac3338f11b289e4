"""Text models, adapters and private gradients beside transformers, PEFT and Opacus."""

import functools

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import robustlr
from robustlr import models, privacy
from tests.helpers import KEY, normal
from tests.text import checkpoint

pytestmark = pytest.mark.slow

TEXTS, PAIRS = ["a very good film", "bad", "the plot is very very bad"], ["the plot", "is good", "a film"]


@pytest.fixture(autouse=True)
def _peers():
    global opacus, peft, torch, transformers
    opacus, peft, torch, transformers = map(pytest.importorskip, ("opacus", "peft", "torch", "transformers"))


def assert_relative(actual, expected):
    expected = expected.detach().numpy()
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def for_torch(tokens, family):
    names = {"input_ids": "ids", "attention_mask": "mask"} | ({"token_type_ids": "types"} if family == "bert" else {})
    return {theirs: torch.tensor(tokens[ours]).long() for theirs, ours in names.items()}


def trained(model, **options):
    adapt = functools.partial(robustlr.adapt, KEY, model.apply, rank=2, alpha=5, where="query|value|down", **options)
    params = jax.jit(adapt)(model.params, model.tokenize(TEXTS))
    leaves = robustlr.trainable(params, also=None if model.head == "language-model" else "^head/")
    return robustlr.combine(
        params, {path: np.asarray(a) + np.asarray(normal(*a.shape)) / 5 for path, a in leaves.items()}
    )


def their_model(folder, head):
    if head == "stock":
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    return (transformers.AutoModel if head == "mean" else transformers.AutoModelForCausalLM).from_pretrained(folder)


@pytest.mark.parametrize(
    "source",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_pretrained_outputs_match_transformers(source):
    decoder, texts = "Smol" in source, ["It's a Charming, often affecting journey — naïve?", "Bleak."]
    ours = models.load_text_model(KEY, source, head="language-model" if decoder else "none")
    pairs = None if decoder else ["Who wrote it?", "Nobody knows why it was made."]
    tokens = ours.tokenize(texts, pairs)
    inputs = transformers.AutoTokenizer.from_pretrained(source)(texts, pairs, padding=True, return_tensors="pt")
    assert np.array_equal(tokens["ids"], inputs["input_ids"])
    kind = transformers.AutoModelForCausalLM if decoder else transformers.AutoModel
    expected, real = kind.from_pretrained(source, dtype=torch.float32)(**inputs)[0], tokens["mask"] > 0
    actual = jax.jit(ours.apply if decoder else ours.hidden_states)(ours.params, tokens)
    assert_relative(np.asarray(actual)[real], expected[real])


def test_distilbert_classifies_as_in_transformers():
    source, texts = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["So Charming — naïve? 好", "Bleak."]
    ours, tokenizer = models.load_text_model(KEY, source), transformers.AutoTokenizer.from_pretrained(source)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    assert_relative(np.asarray(ours(texts)), theirs(**tokenizer(texts, padding=True, return_tensors="pt")).logits)
    assert ours.classes == ("NEGATIVE", "POSITIVE")


def test_gpt2_predicts_and_writes_as_in_transformers():
    source, prompts = "distilbert/distilgpt2", ["The meaning of life is", "Once upon a time, in a café by the sea,"]
    ours = models.load_text_model(KEY, source, head="language-model")
    theirs, tokenizer = their_model(source, ours.head), transformers.AutoTokenizer.from_pretrained(source)
    for prompt, logits, text in zip(prompts, np.asarray(ours(prompts)), ours.generate(prompts, tokens=20), strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        assert_relative(logits[: inputs["input_ids"].shape[1]], theirs(**inputs).logits[0])
        assert prompt + text == tokenizer.decode(theirs.generate(**inputs, max_new_tokens=20, do_sample=False)[0])


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("bert", "stock", {}),
        ("bert", "mean", {"start": "pissa"}),
        ("roberta", "stock", {"dora": True}),
        ("distilbert", "stock", {}),
        ("gpt2", "stock", {}),
        ("gpt2", "language-model", {"dora": True, "start": "pissa"}),
        ("llama", "stock", {}),
        ("llama", "mean", {}),
        ("llama", "language-model", {"dora": True, "start": "pissa"}),
    ],
)
def test_peft_computes_the_same_with_our_adapter(tmp_path, family, head, options):
    folder = checkpoint(tmp_path / "model", family)
    model = models.load_text_model(KEY, folder, head=head, classes=3)
    params, tokens = trained(model, **options), model.tokenize(TEXTS, PAIRS)
    models.save_adapter(tmp_path / "adapter", model, params)
    theirs = peft.PeftModel.from_pretrained(their_model(folder, head), tmp_path / "adapter").eval()
    expected, actual = theirs(**for_torch(tokens, family))[0], np.asarray(jax.jit(model.apply)(params, tokens))
    if head == "mean":
        layer, mask = safetensors.numpy.load_file(tmp_path / "adapter/head.safetensors"), torch.tensor(tokens["mask"])
        assert_relative(np.asarray(jax.jit(model.hidden_states)(params, tokens))[mask > 0], expected[mask > 0])
        pooled = (expected * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        expected = pooled @ torch.tensor(layer["weight"]).T + torch.tensor(layer["bias"])
    real = tokens["mask"] > 0 if head == "language-model" else slice(None)
    assert_relative(actual[real], expected[real])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("roberta", {"target_modules": ["query", "value"], "use_rslora": True, "rank_pattern": {"value": 3}}),
        ("llama", {"target_modules": "all-linear", "use_dora": True, "alpha_pattern": {"up_proj": 2}}),
        ("distilbert", {"target_modules": ["q_lin", "lin2"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "fan_in_fan_out": True}),
    ],
)
def test_we_compute_the_same_with_pefts_adapter(tmp_path, family, options):
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_alpha=5, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(their_model(checkpoint(tmp_path / "model", family), "stock"), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    ours = models.load_adapter(tmp_path / "adapter")
    assert_relative(np.asarray(ours(TEXTS)), theirs(**for_torch(ours.tokenize(TEXTS), family)).logits)


def test_clipped_gradients_match_opacus(tmp_path):
    folder = checkpoint(tmp_path / "model", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = models.load_text_model(KEY, folder, head="stock", classes=3)
    params, tokens, labels = trained(model), model.tokenize(TEXTS, PAIRS), np.arange(3)
    models.save_adapter(tmp_path / "adapter", model, params)
    theirs = peft.PeftModel.from_pretrained(their_model(folder, "stock"), tmp_path / "adapter", is_trainable=True)
    named = {name: p for name, p in theirs.named_parameters() if p.requires_grad}
    logits = opacus.GradSampleModule(theirs.train())(**for_torch(tokens, "bert")).logits
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    norms = torch.cat([p.grad_sample.flatten(1) for p in named.values()], 1).norm(dim=1)
    clip, plain = float(norms.sort().values[:2].mean()), torch.optim.SGD(named.values(), 0)
    opacus.optimizers.DPOptimizer(plain, noise_multiplier=0, max_grad_norm=clip, expected_batch_size=3).pre_step()

    def loss(leaves, example, key):
        logits = model.apply(robustlr.combine(params, leaves), jax.tree.map(lambda x: x[None], example[0]))
        return optax.softmax_cross_entropy_with_integer_labels(logits[0], example[1])

    step = functools.partial(privacy.gradient, KEY, loss, sample_rate=1.0, clip=clip, noise_multiplier=0)
    grads, info = jax.jit(step)(robustlr.trainable(params, also="^head/"), (tokens, labels))
    assert info.clipped == 2 and len(grads) == len(named)
    for ours, ending in [
        ("backbone/layers/0/query/kernel/A", "query.lora_A.default.weight"),
        ("backbone/layers/0/value/kernel/B", "value.lora_B.default.weight"),
        ("head/output/bias", "classifier.modules_to_save.default.bias"),
    ]:
        assert_relative(np.asarray(grads[ours]), next(p.grad for name, p in named.items() if name.endswith(ending)))
