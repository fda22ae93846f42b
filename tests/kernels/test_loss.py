import numpy as np
import pytest
from scipy.special import log_softmax

from bert_parity.kernels import ops
from bert_parity.kernels.core.indices import Labels


@pytest.mark.parametrize(("rows", "columns", "classes"), [(1, 8, 2), (300, 37, 37), (9, 30528, 30522)])
def test_the_loss_its_accuracy_and_its_gradient(rig, dtype, rows, columns, classes):
    logits, exact = rig.normal(dtype, rows, columns, scale=4)
    answers = rig.random.integers(0, classes, rows)
    answers[1::3], answers[2::3] = -1, exact[2::3, :classes].argmax(axis=1)
    asked = answers >= 0
    labels = Labels(rig.put(answers, "int32"), int(asked.sum()), classes)
    found = ops.cross_entropy(rig.ctx, logits, labels, earlier=rig.put(2.0, "float32"))

    logs = log_softmax(exact[:, :classes], axis=1)
    assert rig.get(found.loss) == pytest.approx(2 - logs[asked, answers[asked]].mean(), rel=2e-6)
    assert rig.get(found.accuracy) == pytest.approx((logs.argmax(axis=1) == answers)[asked].mean())
    expected = np.zeros_like(exact)
    expected[asked, :classes] = (
        (np.exp(logs) - (np.arange(classes) == answers[:, None]))[asked] * 512 / asked.sum()
    )
    d_loss = rig.put(512.0, "float32")
    d_logits = ops.cross_entropy_gradient(rig.ctx, d_loss, logits, labels, found.row_figures)
    # A right answer's probability cancels against 1, so a row of mean size bounds the error from below.
    rig.assert_close(d_logits, expected, 2, floor=512 / asked.sum() / classes**0.5)


@pytest.mark.parametrize("rows", [0, 3])
def test_no_label_gives_no_loss(rig, rows):
    labels = Labels(rig.put(np.full(rows, -1), "int32"), 0, 8)
    found = ops.cross_entropy(rig.ctx, rig.normal("float32", rows, 8)[0], labels)
    assert rig.get(found.loss) == rig.get(found.accuracy) == 0


@pytest.mark.parametrize(("logit", "label"), [(np.nan, 0), (np.inf, 0), (0, 4)])
def test_a_bad_logit_or_label_shows_in_the_loss(rig, logit, label):
    logits = rig.put([[1, 2, logit, 3, 0, 0, 0, 0]], "float16")
    assert np.isnan(rig.get(ops.cross_entropy(rig.ctx, logits, Labels(rig.put([label], "int32"), 1, 4)).loss))
