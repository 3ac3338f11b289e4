import numpy as np
import pytest

from robustlr.training._augment import augment
from tests.helpers import KEY

IMAGE = np.arange(8 * 16, dtype=np.uint8).reshape(8, 16, 1)


@pytest.mark.parametrize("kind", ["none", "shift", "flip", "shift-flip", "crop-flip"])
def test_the_results_are_exactly_the_padded_crops_and_their_mirrors(kind):
    padded = np.pad(IMAGE, [(1, 1), (2, 2), (0, 0)], "constant" if "crop" in kind else "reflect")
    crops = (
        [padded[i : i + 8, j : j + 16] for i in range(3) for j in range(5)] if kind not in ("none", "flip") else [IMAGE]
    )
    expected = crops + [crop[:, ::-1] for crop in crops if "flip" in kind]
    results = np.asarray(augment(KEY, np.stack([IMAGE] * 400), kind))
    assert {image.tobytes() for image in results} == {image.tobytes() for image in expected}
