"""Published models, through the libraries' own entry points, against the CPU."""

import numpy
import PIL.Image
import pytest
import torch
import transformers as hf
from support import counting
from torch.testing import assert_close

# Each downloads a model. Other tests compile these architectures for a TPU.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unverified")]

GPT2 = "openai-community/gpt2"


def picture():
    y, x = numpy.mgrid[:224, :224]
    return PIL.Image.fromarray(numpy.stack([x, y, (x * y) % 256], -1).astype("uint8"))


def sound():
    seconds = numpy.arange(32000) / 16000
    return numpy.sin(2 * numpy.pi * 220 * seconds * (1 + seconds)).astype("float32")


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert actual == (pytest.approx(expected, 1e-3) if type(expected) is float else expected)


PIPELINES = {
    "text-generation": (GPT2, lambda run: run("The sea is", max_new_tokens=12, do_sample=False)),
    "text-classification": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        lambda run: run(["A fine film.", "It was long, and I left before the end."], top_k=2),
    ),
    "image-classification": ("google/vit-base-patch16-224", lambda run: run(picture())),
    "automatic-speech-recognition": (
        "openai/whisper-tiny",
        lambda run: run(sound(), generate_kwargs={"max_new_tokens": 8, "num_beams": 1}),
    ),
}


@pytest.mark.parametrize("task", PIPELINES)
def test_pipelines(task):
    name, use = PIPELINES[task]
    with counting() as grown:
        actual = use(hf.pipeline(task, name, device="tpu"))
    assert grown["executions"] > 0
    assert_same(actual, use(hf.pipeline(task, name, device="cpu")))


def test_question_answering():
    """Transformers no longer has a pipeline for it."""
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("Where is the key?", "Ann left the key in the shed.", return_tensors="pt")
    model = hf.AutoModelForQuestionAnswering.from_pretrained(name)
    expected = model(**inputs).start_logits
    actual = model.to("tpu")(**inputs.to("tpu"))
    assert_close(actual.start_logits.cpu(), expected, rtol=1e-4, atol=1e-4)
    span = inputs.input_ids[0, actual.start_logits.argmax() : actual.end_logits.argmax() + 1]
    assert "shed" in tokenizer.decode(span)


@pytest.mark.parametrize("device_map", ["tpu", "auto"])
def test_t5_translates(device_map):
    name = "google-t5/t5-small"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    expected = hf.AutoModelForSeq2SeqLM.from_pretrained(name).generate(**inputs)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name, device_map=device_map)
    assert model.device.type == "tpu"
    assert torch.equal(model.generate(**inputs.to("tpu")).cpu(), expected)


def test_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat.", "Two dogs run in a field."]
    actual = SentenceTransformer(name, device="tpu").encode(texts, convert_to_tensor=True)
    expected = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    assert actual.device.type == "tpu"
    assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-5)


def test_a_diffusion_pipeline_draws_the_cpus_picture():
    import diffusers

    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")

    def draw():
        noise = torch.Generator().manual_seed(0)
        return pipe(generator=noise, num_inference_steps=10, output_type="np").images

    expected = draw()
    pipe.to("tpu")
    assert abs(draw() - expected).max() < 1 / 255
