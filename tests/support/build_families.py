"""Builds a tiny model of each family with GenAI's builder, in both layouts: `python build_families.py FOLDER`.

It needs PyTorch, transformers, onnx-ir and onnxruntime-genai, and nothing of Kiln's. Beside each family's models, it
leaves PyTorch's logits for some tokens, and how far the rounding of fp16 can move each token's.
"""

import copy
import importlib.util
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

sys.path.insert(0, str(Path(importlib.util.find_spec("onnxruntime_genai").origin).with_name("models")))
import builder

LAYOUTS = {"cuda": "cuda", "rtx": "NvTensorRtRtx"}
# The builder takes any layer with as many outputs as the vocabulary for the last.
SIZES = {"vocab_size": 176, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.08}
PLAIN = SIZES | {"tie_word_embeddings": False}
HEADS = PLAIN | {"head_dim": 32}
WINDOWED = HEADS | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
WIDE_HEADS = {"global_head_dim": 64, "num_global_key_value_heads": 1}
GEMMA4 = WINDOWED | WIDE_HEADS | {"tie_word_embeddings": True, "attention_k_eq_v": True}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 128}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
INTERLEAVED = ROTARY | {"mrope_interleaved": True}
QWEN35 = HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": INTERLEAVED | {"partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]},
}
FAMILIES = {
    "qwen3": ("Qwen3ForCausalLM", HEADS),
    "qwen35": ("Qwen3_5ForConditionalGeneration", {"text_config": QWEN35, "vision_config": VISION}),
    "qwen35_experts": (
        "Qwen3_5MoeForConditionalGeneration",
        {
            "text_config": QWEN35 | EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 128},
            "vision_config": VISION,
        },
    ),
    "qwen25_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": PLAIN | {"rope_parameters": ROTARY}, "vision_config": VISION},
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        {
            "text_config": HEADS | {"rope_parameters": INTERLEAVED},
            "vision_config": VISION | {"deepstack_visual_indexes": []},
        },
    ),
    "gemma3": ("Gemma3ForCausalLM", WINDOWED | {"query_pre_attn_scalar": 32}),
    "gemma4": ("Gemma4UnifiedForConditionalGeneration", {"text_config": GEMMA4}),
    "gemma4_experts": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": GEMMA4
            | EXPERTS
            | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
        },
    ),
    "lfm2": ("Lfm2ForCausalLM", PLAIN | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "gpt_oss": ("GptOssForCausalLM", WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "mistral": ("MistralForCausalLM", HEADS | {"sliding_window": 8}),
}


def round_to_int4(model):
    """Each block has the lowest code, so the builder finds these very codes and scales."""
    for name, weights in model.named_parameters():
        if weights.ndim >= 2 and "conv" not in name.split(".")[-2] and "visual" not in name and "bias" not in name:
            codes = (weights * 40).round().clamp(-7, 7)
            codes[..., ::16] = -8
            weights.copy_(codes / 128)


def draw_mxfp4_experts(model):
    """Gives the further tensors that gpt-oss's published checkpoint has."""
    magnitudes, tensors = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}
    for name, weights in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, depth, lines = weights.shape
            codes = torch.randint(6, [experts, lines, depth // 32, 32]) + 8 * torch.randint(
                2, [experts, lines, depth // 32, 32]
            )
            codes[..., 0] = 14
            values = torch.cat([magnitudes, -magnitudes])[codes] / 32
            weights.copy_(values.reshape(experts, lines, depth).transpose(1, 2))
            tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
            tensors[f"{name}_scales"] = torch.full([experts, lines, depth // 32], 127 - 5, dtype=torch.uint8)
    return tensors


def write_reference(model, path):
    """A norm of a nearly cancelled sum, or a near tie between experts, makes some tokens far more sensitive."""
    ids = torch.randint(3, 100, [1, 32])
    logits = model(input_ids=ids).logits[0]
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, y: y * (1 + (torch.rand_like(y) - 0.5) * 2**-10))
    moved = torch.stack([(model(input_ids=ids).logits[0] - logits).abs().amax(-1) for _ in range(30)])
    np.savez(path, ids=ids.numpy(), logits=logits.numpy(), spread=moved.amax(0).numpy())


def workaround(family):
    """Builder 0.18 reads the Gemmas' configs as transformers 4 had them, and drops Mistral's window."""
    make_gemma3, load_config = builder.Gemma3Model.__init__, tf.AutoConfig.from_pretrained

    def with_flat_rotary_fields(self, config, *rest):
        config = copy.deepcopy(config)
        config.rope_parameters, config.rope_local_base_freq = {"rope_type": "default", "rope_theta": 1e6}, 1e4
        make_gemma3(self, config, *rest)

    def with_flat_heads(*arguments, **keywords):
        config = load_config(*arguments, **keywords)
        if sys._getframe(1).f_code.co_filename.endswith("builder.py"):
            fields = vars(config.text_config)
            fields.pop("per_layer_config", None)
            fields |= WIDE_HEADS | {"allow_global_per_layer_attribute_access": True, "_heterogeneity_spec": None}
        return config

    if family.startswith("gemma4"):
        return mock.patch.object(tf.AutoConfig, "from_pretrained", with_flat_heads)
    if family == "gemma3":
        return mock.patch.object(builder.Gemma3Model, "__init__", with_flat_rotary_fields)
    return (
        mock.patch.object(builder.MistralModel, "is_local", lambda *_: True, create=True)
        if family == "mistral"
        else nullcontext()
    )


@torch.no_grad()
def build(family, checkpoint, folder):
    torch.manual_seed(0)
    kind = getattr(tf, FAMILIES[family][0])
    model = kind(kind.config_class(**copy.deepcopy(FAMILIES[family][1]))).eval()
    round_to_int4(model)
    further = draw_mxfp4_experts(model) if family == "gpt_oss" else {}
    model.save_pretrained(checkpoint)
    file = checkpoint / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | further, file, {"format": "pt"})
    letters = Tokenizer(models.BPE({chr(0x100 + number): number for number in range(128)}, []))
    tf.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=chr(0x102)).save_pretrained(checkpoint)
    write_reference(model, folder / f"{family}.npz")
    for layout, provider in LAYOUTS.items():
        # The builder cannot tie INT4 embeddings in the layout for TensorRT RTX.
        untied = ["shared_embeddings=false"] * (layout == "rtx" and family.startswith("gemma4"))
        arguments = (
            None,
            str(checkpoint),
            str(folder / f"{family}-{layout}"),
            "int4",
            provider,
            str(checkpoint / "cache"),
        )
        with workaround(family):
            builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false", *untied]))


if __name__ == "__main__":
    (output := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            build(name, Path(scratch), output)
