"""Blocks beside Transformers' own modules, on generated weights. scripts/test-torch runs these."""

import json
import runpy
from importlib.util import find_spec

import numpy as np
import pytest
from expertd.convert import convert
from harness import NEEDS_TORCH, TOP

from tests.fixtures import moe

if find_spec("torch"):
    import torch
    import transformers

pytestmark = [pytest.mark.plain_build, NEEDS_TORCH]


def their_block(model, layer):
    """Transformers' module, with the dequantised weights."""
    family = transformers.models
    make = {
        "deepseek_v3": family.deepseek_v3.modeling_deepseek_v3.DeepseekV3MoE,
        "qwen3_moe": family.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock,
        "qwen3_5_moe_text": family.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeSparseMoeBlock,
    }[model.kind]
    block = model.blocks[layer]
    weights = block.plain | {
        "experts.gate_up_proj": np.stack(
            [np.concatenate([gate.values(), up.values()]) for gate, up, _ in block.routed]
        ),
        "experts.down_proj": np.stack([down.values() for *_, down in block.routed]),
    }
    for name, matrix in zip(("gate", "up", "down"), block.shared or (), strict=False):
        weights[f"{moe.SHARED_NAMES[model.kind]}.{name}_proj.weight"] = matrix.values()
    module = make(
        transformers.AutoConfig.for_model(**model.config, shared_expert_intermediate_size=model.intermediate)
    )
    module.load_state_dict({name: torch.tensor(array.astype(np.float32)) for name, array in weights.items()})
    return module.requires_grad_(False)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in moe.CONFIGS),
        *((kind, {"norm_topk_prob": False}) for kind in ("deepseek_v3", "qwen3_moe")),
    ],
)
def test_the_same_experts_and_the_same_output(package, daemon, scratch, kind, settings):
    daemon.start("2M")
    model = moe.Model(kind, hidden=1024, intermediate=768, settings=settings)
    checkpoint, theirs = package.Checkpoint(model.write(scratch / "generated")), their_block(model, 1)
    states = torch.tensor(model.states(1, 1000))

    experts, weights = checkpoint.route(1, states[0])
    _, their_weights, their_experts = (tensor.numpy() for tensor in theirs.gate(states))
    np.testing.assert_array_equal(np.sort(experts), np.sort(their_experts))
    np.testing.assert_allclose(np.sort(weights), np.sort(their_weights), rtol=1e-5)

    got, expected = checkpoint.run(1, states), theirs(states)
    error = ((got - expected).norm() / expected.norm()).item()
    print(f"{kind} {settings}: {error:.1e}")
    moe.assert_agrees(got.numpy(), expected.numpy())
    assert checkpoint.counters()["private_reads"] == 0


def test_a_tensor_keeps_its_type(package, scratch):
    model = moe.Model()
    checkpoint = package.Checkpoint(model.write(scratch / "generated"))
    states = torch.tensor(model.states(3), dtype=torch.bfloat16, requires_grad=True)
    got = checkpoint.run(1, states)
    assert got.equal(torch.tensor(checkpoint.run(1, states.detach().float().numpy())).bfloat16())
    with pytest.raises(TypeError, match="int64"):
        checkpoint.run(1, states.long())


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_moe"])
def test_the_example_swaps_the_blocks_of_a_model(package, daemon, scratch, kind):
    daemon.start("2M")
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"first_k_dense_replace": 1, "intermediate_size": 128}
    stock = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**moe.Model(kind).config, **sizes)
    )
    stock.save_pretrained(scratch / "source")
    convert(scratch / "source", scratch / "fp8")
    # Published checkpoints have this, and it sends Transformers down another path.
    config = json.loads((scratch / "fp8/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (scratch / "fp8/config.json").write_text(json.dumps(config))
    paged = runpy.run_path(TOP / "examples/transformers_moe.py")["load_paged"](scratch / "fp8")

    assert not any("experts" in name for name, _ in paged.named_parameters())
    tokens = torch.randint(100, (1, 40))
    got, expected = (model(tokens).logits for model in (paged, stock))
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < moe.CONVERSION_TOLERANCE
    assert daemon.stats()["misses"] > 0
    # Each call is one of several layers, and so says nothing of the time of a token.
    paged.generate(tokens, max_new_tokens=8, min_new_tokens=8)
    [client] = daemon.json("clients")
    assert (client["generation_speed"], client["prompt_speed"]) == (0, 0)
