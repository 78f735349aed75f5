"""Hugging Face's `facebook/detr-resnet-50` as an MMDetection checkpoint: python -m benchmarks.detr OUTPUT."""

import re
import sys

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

RENAMES = (
    (r"^model\.backbone\.conv_encoder\.model", "backbone"),
    (r"^model\.input_projection", "neck.convs.0.conv"),
    (r"^model\.query_position_embeddings", "query_embedding"),
    (r"^model\.decoder\.layernorm", "decoder.post_norm"),
    (r"^model\.", ""),
    (r"^class_labels_classifier", "bbox_head.fc_cls"),
    (r"^bbox_predictor\.layers\.0", "bbox_head.reg_ffn.layers.0.0"),
    (r"^bbox_predictor\.layers\.1", "bbox_head.reg_ffn.layers.1"),
    (r"^bbox_predictor\.layers\.2", "bbox_head.fc_reg"),
    (r"self_attn_layer_norm", "norms.0"),
    (r"encoder_attn_layer_norm", "norms.1"),
    (r"^(encoder.*)final_layer_norm", r"\1norms.1"),
    (r"final_layer_norm", "norms.2"),
    (r"self_attn", "self_attn.attn"),
    (r"encoder_attn", "cross_attn.attn"),
    (r"fc1", "ffn.layers.0.0"),
    (r"fc2", "ffn.layers.1"),
)
# DETR has a logit for every id up to COCO's largest, followed by the background logit.
UNUSED_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def convert_weights() -> dict[str, torch.Tensor]:
    path = hf_hub_download("facebook/detr-resnet-50", "model.safetensors")
    weights = {}
    for name, tensor in safetensors.torch.load_file(path).items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor[[i for i in range(92) if i not in UNUSED_IDS]] if "fc_cls" in name else tensor
    for name in [name for name in weights if "q_proj" in name]:
        parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    return weights


if __name__ == "__main__":
    torch.save({"state_dict": convert_weights()}, sys.argv[1])
