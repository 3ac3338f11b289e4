import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from robustlr import privacy
from robustlr.privacy._chacha import blocks, key_from_bytes

ENTROPY = bytes(range(32))


def test_a_block_is_that_of_rfc_8439():
    key, nonce = jnp.asarray(np.frombuffer(ENTROPY, "<u4")), (0x09000000, 0x4A000000, 0)
    block = np.asarray(blocks(key, jnp.arange(3, dtype=jnp.uint32), nonce))[:, 1]
    assert block.astype("<u4").tobytes().hex() == (  # Section 2.3.2.
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
    )


def test_a_secret_key_has_256_bits():
    first, second = (np.asarray(jax.random.key_data(privacy.secret_key())) for _ in range(2))
    assert first.nbytes == 32 and (first != second).sum() >= 7


def test_splitting_folding_and_drawing_share_no_numbers():
    key = key_from_bytes(ENTROPY)
    derived = [jax.random.split(key, 4), jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(4))]
    words = np.concatenate([*(jax.random.key_data(keys).ravel() for keys in derived), jax.random.bits(key, (64,))])
    assert len(set(words.tolist())) == 128


def test_every_word_of_the_key_changes_all_the_noise():
    @jax.jit
    def noise(key):
        terms = {"sample_rate": 1.0, "clip": 1.0, "noise_multiplier": 1.0}
        return privacy.gradient(key, lambda p, x, key: 0 * p[0], jnp.zeros(5000), jnp.zeros(1), **terms)[0]

    keys = [ENTROPY, *(ENTROPY[:byte] + b"\xff" + ENTROPY[byte + 1 :] for byte in range(0, 32, 4))]
    draws = np.array([noise(key_from_bytes(entropy)) for entropy in keys])
    np.testing.assert_allclose(np.cov(draws), np.eye(9), atol=0.07)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
