"""Small random models of real architectures."""

import torch
import transformers as hf

VOCABULARY = 211


def llama():
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
    )
    return hf.LlamaForCausalLM(config)


def gpt2(dropout=0.0):
    config = hf.GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=64,
        n_layer=2,
        n_head=4,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
    )
    return hf.GPT2LMHeadModel(config)


def bert(dropout=0.0):
    config = hf.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return hf.BertForSequenceClassification(config)


def t5():
    config = hf.T5Config(
        vocab_size=VOCABULARY,
        d_model=64,
        d_kv=16,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    return hf.T5ForConditionalGeneration(config)


def qwen3_moe(**changes):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_local_experts": 8} | changes
    config = hf.Qwen3MoeConfig(
        vocab_size=VOCABULARY + 1,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts_per_tok=2,
        initializer_range=0.2,
        pad_token_id=0,
        **sizes,
    )
    return hf.Qwen3MoeForCausalLM(config)


def qwen3_5_config():
    return hf.Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        initializer_range=0.2,
        pad_token_id=0,
    )


def qwen3_5():
    return hf.Qwen3_5ForCausalLM(qwen3_5_config())


def gemma4(**changes):
    config = hf.Gemma4TextConfig(
        vocab_size=VOCABULARY,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size=64,
        hidden_size_per_layer_input=8,
        intermediate_size=96,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        global_head_dim=32,
        initializer_range=0.2,
        **changes,
    )
    return hf.Gemma4ForCausalLM(config)


def gemma4_moe():
    return gemma4(enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=32)


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape)


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    return hf.ResNetForImageClassification(config)


def unet():
    import diffusers

    return diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def diffusion_transformer():
    import diffusers

    return diffusers.DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        out_channels=8,
        num_layers=2,
        sample_size=8,
    )
