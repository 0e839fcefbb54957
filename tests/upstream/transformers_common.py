"""Gives Transformers' ModelTesterMixin small models to test.

Transformers' own testers, one for each model, are in no package. These stand in for them, with
the sizes and inputs that `torch-tpu compat models` finds.
"""

import copy
import functools
import os
import sys
import types
import unittest

import torch
import transformers as hf
from transformers.testing_utils import torch_device

from torch_tpu._cli.compat.models import transformers_models

ARCHITECTURES = {
    "decoders": "LlamaForCausalLM MistralForCausalLM Qwen3ForCausalLM Gemma2ForCausalLM "
    "Gemma3ForCausalLM Phi3ForCausalLM GPT2LMHeadModel GPTNeoXForCausalLM OPTForCausalLM "
    "BloomForCausalLM",
    "experts": "MixtralForCausalLM Qwen3MoeForCausalLM DeepseekV3ForCausalLM GptOssForCausalLM",
    "recurrent": "MambaForCausalLM Lfm2ForCausalLM",
    "encoders": "BertForMaskedLM RobertaForSequenceClassification DistilBertForQuestionAnswering "
    "DebertaV2ForTokenClassification ModernBertForMaskedLM",
    "encoders with decoders": "T5ForConditionalGeneration BartForConditionalGeneration "
    "M2M100ForConditionalGeneration",
    "pictures": "ViTForImageClassification Dinov2ForImageClassification SwinForImageClassification "
    "ConvNextForImageClassification MobileNetV2ForImageClassification "
    "SegformerForSemanticSegmentation YolosForObjectDetection",
    "video": "VideoMAEForVideoClassification TimesformerForVideoClassification",
    "sound": "WhisperForConditionalGeneration Wav2Vec2ForCTC HubertForSequenceClassification "
    "ASTForAudioClassification MoonshineForConditionalGeneration",
    "several kinds": "CLIPModel SiglipModel LlavaForConditionalGeneration "
    "PaliGemmaForConditionalGeneration",
    "time series": "PatchTSTModel",
}
# What the sweep leaves large, since it runs each model once, and this suite a thousand times.
SMALLER = {
    "conv_dim": (32,) * 7,
    "decoder_hidden_size": 32,
    "num_conv_pos_embeddings": 16,
    "num_detection_tokens": 10,
    "num_frames": 2,
    "max_source_positions": 30,
    "max_length": 64,
    "num_mel_bins": 32,
    "depth_multiplier": 0.25,
    "head_dim": 32,
    "d_kv": 32,
}
SETTINGS = {
    "convnext": {"hidden_sizes": [8, 16, 24, 32], "image_size": 32},
    "deepseek_v3": {"head_dim": 64, "num_key_value_heads": 2},
    "distilbert": {"hidden_dim": 64},
    "mixtral": {"intermediate_size": 32},
    "mobilenet_v2": {"image_size": 32},
    "qwen3_moe": {"num_local_experts": 8},
    "segformer": {"hidden_sizes": [8, 16, 20, 32]},
    "swin": {
        **{"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2]},
        **{"image_size": 32, "window_size": 4, "out_features": None, "out_indices": None},
    },
    "yolos": {"image_size": [32, 48]},
}

# The mixin inherits the tests of exporters, and names those of generation. Neither is packaged.
for module, name in (
    ("exporters.test_export", "ExportTesterMixin"),
    ("generation.test_utils", "GenerationTesterMixin"),
):
    sys.modules[f"tests.{module}"] = types.SimpleNamespace(**{name: type(name, (), {})})
sys.modules["tests"] = types.ModuleType("tests")
sys.modules["tests"].__path__ = [os.getcwd()]

from tests import test_modeling_common  # noqa: E402


def small_config(model_class):
    name = model_class.config_class.model_type
    config = transformers_models.small_config(name)
    settings = {key: x for key, x in SMALLER.items() if config.__dict__.get(key)}
    return type(config).from_dict(config.to_dict() | settings | SETTINGS.get(name, {}))


def with_tokens_for_the_picture(model, inputs):
    token = getattr(model.config, "image_token_id", None)
    if token is None or not {"input_ids", "pixel_values"} <= inputs.keys():
        return inputs
    count = model.get_image_features(inputs["pixel_values"]).pooler_output[0].size(-2)
    ids = torch.nn.functional.pad(inputs["input_ids"], (count, 0), value=token)
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class Tester:
    """What the mixin asks of a model's tester."""

    __test__ = False
    is_training = True

    def __init__(self, model_class):
        self.config = small_config(model_class)
        torch.manual_seed(0)
        model = model_class(copy.deepcopy(self.config)).eval()
        for inputs in transformers_models.ways_to_call(model):
            try:
                self.inputs = with_tokens_for_the_picture(model, inputs)
                output = model(**self.inputs, output_hidden_states=True)
                break
            except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):
                continue
        else:
            raise ValueError(f"{model_class.__name__} takes none of the usual inputs")
        text = self.config.get_text_config()
        for name in ("num_hidden_layers", "num_attention_heads", "image_size", "patch_size"):
            if hasattr(text, name):
                setattr(self, name, getattr(text, name))
        self.batch_size, self.pad_token_id = 2, getattr(text, "pad_token_id", None)
        states = output.get("encoder_hidden_states") or output.get("hidden_states")
        if states:
            self.seq_length, self.hidden_size = states[0].shape[-2:]
            self.expected_num_hidden_layers = len(states)
        if "decoder_input_ids" in self.inputs:
            # The mixin makes labels of seq_length.
            self.encoder_seq_length = self.seq_length
            self.seq_length = self.decoder_seq_length = self.inputs["decoder_input_ids"].size(1)

    def get_config(self):
        return copy.deepcopy(self.config)

    def prepare_config_and_inputs_for_common(self):
        return self.get_config(), {k: x.to(torch_device, copy=True) for k, x in self.inputs.items()}


tester = functools.cache(Tester)


def suite(model_class):
    class Suite(test_modeling_common.ModelTesterMixin, unittest.TestCase):
        all_model_classes = (model_class,)

        def setUp(self):
            self.model_tester = tester(model_class)
            config = self.model_tester.config
            self.is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
            self.has_attentions = any(hasattr(x, "num_attention_heads") for x in parts(config))
            self._is_composite = "vision_config" in config.sub_configs
            hf.set_seed(0)

    return Suite


def parts(config):
    return [config, *(getattr(config, name) for name in config.sub_configs)]


for name in " ".join(ARCHITECTURES.values()).split():
    globals()[name] = suite(getattr(hf, name))
