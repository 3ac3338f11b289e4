import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from robustlr.weights._layout import Layout, View


@settings(max_examples=200)
@given(st.data())
def test_a_layout_arranges_entries_as_the_transposes_and_reshapes_did(data):
    def shape():
        primes = data.draw(st.permutations([1, 2, 2, 2, 3]))
        cuts = sorted(data.draw(st.sets(st.integers(1, 4), min_size=1, max_size=3)))
        return tuple(int(part.prod()) for part in np.split(np.array(primes), cuts))

    source = array = np.arange(24).reshape(shape())
    view = View.whole(source.shape)
    for _ in range(3):
        order, target = data.draw(st.permutations(range(array.ndim))), shape()
        array, view = array.transpose(order), view.transpose(order)
        if reshaped := view.reshape(target):
            array, view = array.reshape(target), reshaped

    layout = Layout.of(view, window=[], inputs=[0], outputs=range(1, array.ndim))
    np.testing.assert_array_equal(layout.to_standard(source), array.reshape(len(array), -1))
    np.testing.assert_array_equal(layout.from_standard(layout.to_standard(source)), source)
