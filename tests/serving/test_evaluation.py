import pytest
import small
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM


def test_lm_eval_runs_on_the_device(tmp_path):
    small.save("llama", tmp_path)
    requests = [Instance("loglikelihood", {}, ("One and one", " make two"), 0)]
    scores = {}
    for device in ("cpu", "tpu"):
        model = HFLM(str(tmp_path), device=device)
        assert model.device.type == model.model.device.type == device
        [(scores[device], _)] = model.loglikelihood(requests)
    assert scores["tpu"] == pytest.approx(scores["cpu"], abs=1e-3)
