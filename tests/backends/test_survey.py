"""The survey behind docs/reference/ops.md tells what verifies from what a format lacks."""

import pytest

from tests.backends.survey import survey
from tests.backends.survey_subjects import subjects


@pytest.mark.thorough
def test_only_what_does_not_convert_is_listed():
    names = ["keras.ops.ctc_loss", "keras.ops.qr", "tf.math.log1p"]
    found = survey({name: call for name, call in subjects().items() if name in names})
    assert found == {("keras.ops.qr", format): "lacks `Qr`" for format in ("ONNX", "TFLite")}
