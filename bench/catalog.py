"""The names of the benchmark models, for processes that must not wait for PyTorch to load."""

# The twelve's. Each lies above fp16's rounding error and below the effect of zeroing any one layer.
TOLERANCES = {
    "resnet50": 0.15,
    "resnet50-b32": 0.15,
    "efficientnet-b0": 0.035,
    "vit-base": 0.05,
    "minilm": 0.07,
    "bert-base": 0.07,
    "bert-base-b8": 0.07,
    "whisper-encoder": 0.05,
    "upscaler": 0.08,
    "latent-decoder": 0.08,
    "llm-fp16": 0.05,
    "llm-int4": 0.05,
}
APP_MODELS = [
    *("sd15-unet", "flux-blocks", "sd-vae", "esrgan", "span", "swinir", "nafnet", "rife", "yolo", "rt-detr"),
    *("depth-anything", "sam-encoder", "segformer", "convnext", "efficientnetv2", "conformer", "hifigan"),
    *("modernbert", "bert-padded", "qwen3-prompt"),
]
FP32_FILES = ["upscaler-fp32", "bert-padded-fp32", "sam-encoder-fp32"]
NAMES = [*TOLERANCES, *APP_MODELS, *FP32_FILES]
GROUPS = {"twelve": list(TOLERANCES), "apps": [*APP_MODELS, "upscaler"], "fp32": FP32_FILES}
