"""One MoE block of any of Transformers' model types, tiny and random, and its checkpoint in FP8."""

import contextlib
import copy
import json
import re

import numpy as np
import torch
import transformers
from expertd.convert import EXPERT, quantise, unstack
from safetensors.numpy import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

HIDDEN, N_EXPERTS, N_LAYERS = 128, 32, 4
COUNTS = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")
WIDTHS = re.compile(r"\w*intermediate_size\w*|\w*ffn_hidden_size|\w*_ffn_dim|ffn_dim|share_expert_dim")

# Transformers cannot build these types from their defaults alone, or not at this size.
REPAIRS = {
    "deepseek_ocr2_text": {"mlp_layer_types": ["sparse"] * N_LAYERS},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "layer_types": ["indexed_attention"] * N_LAYERS},
    "granitemoehybrid": {"time_step_limit": [0.0, 1.0], "mamba_n_heads": 2, "mamba_d_head": "auto"},
    "mistral_large4_text": {"kv_source_layers": list(range(N_LAYERS))},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": HIDDEN},
    "qwen4_exp_text": {"layer_types": ["linear_attention"] * N_LAYERS},
    "step3p5": {"pad_token_id": 0},
    "unlimited_ocr_text": {"num_attention_heads": 2, "num_key_value_heads": 2},
}


def moe_types():
    """Those whose own configuration counts experts. A model that also sees has one of them inside."""
    kinds = []
    for kind in CONFIG_MAPPING_NAMES:
        with contextlib.suppress(ImportError):
            config = transformers.CONFIG_MAPPING[kind]
            if any(map(COUNTS.fullmatch, [*config.__dataclass_fields__, *config.attribute_map])):
                kinds.append(kind)
    return kinds


def tiny_settings(kind):
    """The type's defaults as config.json has them, with every size of its MoE blocks made small."""
    settings = json.loads(transformers.CONFIG_MAPPING[kind]().to_json_string(use_diff=False))
    n_layers = settings.get("num_hidden_layers")
    for key, value in settings.items():
        if key == "num_hidden_layers":
            settings[key] = N_LAYERS
        elif isinstance(value, list) and len(value) == n_layers:
            value = settings[key] = value[-N_LAYERS:]
        if COUNTS.fullmatch(key):
            settings[key] = N_EXPERTS
        elif WIDTHS.fullmatch(key) and value:
            settings[key] = [HIDDEN] * len(value) if isinstance(value, list) else HIDDEN
        elif key in ("num_experts_per_tok", "moe_k", "moe_topk") and value is None:
            settings[key] = 4
    return settings | {"hidden_size": HIDDEN, "vocab_size": 128, "pad_token_id": None} | REPAIRS.get(kind, {})


def bare_model(config):
    """It has no memory, so its other sizes need not be small."""
    if config.model_type in MODEL_MAPPING_NAMES:
        with torch.device("meta"):
            return transformers.AutoModel.from_config(config, experts_implementation="eager")
    module = type(config).__module__.replace("configuration_", "modeling_")
    classes = [
        each
        for name, each in vars(__import__(module, fromlist=["_"])).items()
        if name.endswith("Model") and "PreTrained" not in name
        if getattr(each, "config_class", None) is type(config)
    ]
    with torch.device("meta"):
        return classes[-1](config)


class Block:
    """The last MoE block of a model with these settings. It raises whatever Transformers does."""

    def __init__(self, settings):
        self.settings = settings
        self.model = bare_model(
            transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
        )
        *_, (self.name, self.module) = (
            (name, module)
            for name, module in self.model.named_modules()
            if hasattr(module, "experts") and re.search(r"layers\.\d+\.\w+$", name)
        )
        self.layer = int(self.name.split(".")[-2])
        self.module.to_empty(device="cpu").float().eval().requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for name, tensor in self.module.state_dict().items():
            values = torch.randn(tensor.shape, generator=generator)
            # These are exact in FP8 under any scale, since each is as large as the largest, or half of that.
            is_expert = "expert" in name and "expert_gate" not in name and tensor.ndim > 1
            tensor.copy_((values.sign() * (1 + (values.abs() > 1)) / 16) if is_expert else values / 8)

    def run(self, states):
        result = self.module(torch.tensor(states)[None])
        return (result[0] if isinstance(result, tuple) else result).reshape(states.shape).numpy()

    def write(self, folder, settings):
        """Tensors are named as Transformers saves them, unless expertd knows only the names that it holds."""
        as_saved = self.settings["model_type"] != "mistral_large4_text"
        held = {
            f"{self.name}.{name}": tensor
            for name, tensor in self.module.state_dict().items()
            if tensor.numel()
        }
        tensors = {}
        for stored, tensor in (revert_weight_conversion(self.model, held) if as_saved else held).items():
            for name, matrix in unstack(stored, np.ascontiguousarray(tensor.numpy()), HIDDEN):
                tensors |= quantise(name, matrix) if EXPERT.fullmatch(name) else {name: matrix}
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(settings))
        return folder
