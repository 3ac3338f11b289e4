import dataclasses

import jax
import numpy as np
import pytest

import robustlr
from robustlr import models
from tests.helpers import KEY
from tests.text import POSITIONS, WORDS, add_tensors, checkpoint

PROMPTS = ["a very good film", "bad", "the plot is " * 9]


def decoder(folder, family, **changes):
    add_tensors(checkpoint(folder, family, **changes), {"lm_head.weight": (len(WORDS), 16)})
    return models.load_text_model(KEY, folder, head="language-model")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_greedy_text_is_the_likeliest_token_each_time_also_with_factors(tmp_path, family):
    model = decoder(tmp_path / "model", family)
    factorize = jax.jit(
        lambda params: robustlr.factorize(model.apply, params, model.tokenize(["a"]), rank=3, where="up")
    )
    model = dataclasses.replace(model, params=factorize(model.params))
    written = [text.split() for text in model.generate(PROMPTS, tokens=6)]
    texts = [prompt.split()[6 - POSITIONS :] + words for prompt, words in zip(PROMPTS, written, strict=True)]
    ids = np.int32([[WORDS.index(word) for word in text] + [0] * (POSITIONS - len(text)) for text in texts])
    likeliest = np.asarray(jax.jit(model.apply)(model.params, {"ids": ids, "mask": np.ones_like(ids)})).argmax(-1)
    assert written == [[WORDS[n] for n in row[: len(text)][-7:-1]] for row, text in zip(likeliest, texts, strict=True)]


def test_drawn_text_follows_the_key_and_stops_at_the_end_token(tmp_path):
    endless, prompts = decoder(tmp_path / "endless", "gpt2"), ["a film"] * 18
    options = {"tokens": 8, "key": KEY, "temperature": 9.0}
    whole = endless.generate(prompts, **options)
    assert len(set(whole)) == 18 and any(" plot" in text for text in whole)
    ending = decoder(tmp_path / "ending", "gpt2", eos_token_id=WORDS.index("plot"))
    assert ending.generate(prompts, **options) == [text.partition(" plot")[0] for text in whole]
    assert len(set(endless.generate(prompts, **options | {"temperature": 1e-4}))) == 1
    assert len(ending.generate([""] * 18, **options)) == 18
    for model, prompts, changes, message in [
        (endless, [""], {}, "must not be empty"),
        (endless, ["a"], {"tokens": POSITIONS}, "below the model's 20 positions"),
        (endless, ["a"], {"temperature": 0}, "temperature must be above 0"),
        (dataclasses.replace(endless, head="mean"), ["a"], {}, "needs a decoder"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.generate(prompts, **options | changes)
