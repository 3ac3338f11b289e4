import jax
import numpy as np

from robustlr import data


def texts(lengths):
    return np.where(np.arange(max(lengths)) < np.c_[lengths], np.c_[np.arange(len(lengths))], data.PADDING).astype("i4")


LENGTHS = np.clip(np.random.default_rng(0).lognormal(2.7, 0.7, 1003), 1, 128).astype(int)


def test_unpacking_gives_back_ids_padding_and_types_under_jit():
    tokens = {"ids": [[0, 7, 250_000, 1]], "mask": [[1, 1, 1, 0]], "types": [[0, 1, 1, 0]]}
    x = data.pack({name: np.array(rows) for name, rows in tokens.items()})
    assert x.dtype == np.int32 and data.text_lengths(x).tolist() == [3]
    assert {name: rows.tolist() for name, rows in jax.jit(lambda x: data.unpack(x, 1))(x).items()} == tokens


def test_a_pass_over_texts_has_few_widths_cuts_no_token_and_repeats_no_row():
    x = texts(LENGTHS)
    batches = list(map(data.training_batches(x, 10, seed=3), range(200)))
    first = batches[:100]
    assert len({row for batch in first for row in batch.rows}) == 1000
    assert len({batch.width for batch in batches}) <= 3
    assert all(LENGTHS[batch.rows].max() <= batch.width for batch in batches)
    assert sum(10 * batch.width for batch in first) < 2 * LENGTHS.sum() < x.size / 2
    assert [batch.width for batch in first] != sorted(batch.width for batch in first)
    assert (data.training_batches(x, 10, seed=3)(150).rows == batches[150].rows).all()
    assert (batches[50].rows != batches[150].rows).any()


def test_other_inputs_keep_the_order_that_stored_runs_resume_in():
    batch = data.training_batches(np.zeros((23, 2), np.float32), 5, seed=3)(6)
    assert batch.width is None and (batch.rows == np.random.default_rng([3, 1]).permutation(23)[10:15]).all()


def test_scores_come_back_in_the_order_of_the_texts():
    batches = data.scoring_batches(x := texts(LENGTHS), 16)
    assert {len(batch.rows) for batch in batches} == {16}
    assert (data.in_order(batches, (data.text_lengths(b.cut(x[b.rows])) for b in batches)) == LENGTHS).all()
