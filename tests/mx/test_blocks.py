"""Whole MoE blocks from generated FP8 checkpoints, through expertd-mlp."""

import json
import re

import numpy as np
import pytest
from harness import BUILD, HOST, one_line, run

from tests.fixtures import moe, mx

TOOL = BUILD / "client/mx/expertd-mlp"
ONE_MATRIX = "256K"


def compute(daemon, folder, layer, states, *flags, status=0):
    source, target = folder.parent / "states", folder.parent / "result"
    mx.write_safetensors(source, {"hidden_states": states})
    result = run(
        TOOL,
        folder,
        "--layer",
        layer,
        "--input",
        source,
        "--output",
        target,
        *flags,
        env=daemon.env,
        status=status,
    )
    return result if status else mx.read_safetensors(target)["output"]


@pytest.mark.parametrize("n_tokens", [1, 7, 90])
@pytest.mark.parametrize("kind", moe.CONFIGS)
def test_a_block_equals_the_reference_whatever_the_arena(daemons, scratch, path, kind, n_tokens):
    model, daemon = moe.Model(kind), daemons().start(ONE_MATRIX)
    folder, states = model.write(scratch / "generated"), model.states(n_tokens)
    for layer in 0, 2:
        got = compute(daemon, folder, layer, states, "--path", path)
        moe.assert_agrees(got, model.reference(layer, states))
    assert got.tobytes() == compute(daemons(), folder, 2, states, "--path", path, "--threads", 3).tobytes()
    stats = daemon.stats()
    assert (stats["private_reads"], stats["evictions"] > 0) == (0, True)


def test_a_batch_reads_each_expert_once(daemon, scratch):
    model = moe.Model()
    folder, states = model.write(scratch / "generated"), model.states(200)
    compute(daemon.start("1M"), folder, 1, states)
    n_slices, stats = 6 * (len(np.unique(model.route(1, states)[0])) + 1), daemon.stats()
    assert stats["hits"] + stats["misses"] == n_slices
    # Each slice is read in whole pages.
    assert stats["bytes_read"] <= n_slices * (256 * 384 // 2 + 8192)


@pytest.mark.parametrize(
    "variant",
    [
        {"scale_type": "BF16", "kind": "qwen3_moe", "intermediate": 768},
        {"scale_type": "F8_E8M0", "hidden": 640, "intermediate": 128},
        {"scale_type": "F16", "prefix": ""},
        {"prefix": "model.language_model.", "kind": "qwen3_5_moe_text"},
        {"prefix": "language_model.model."},
        {"kind": "qwen3_moe", "settings": {"norm_topk_prob": False}},
        {"settings": {"scoring_func": None, "topk_method": None, "n_group": 1, "topk_group": 1}},
    ],
    ids=str,
)
def test_variants_of_checkpoints(daemon, scratch, variant):
    model = moe.Model(**variant)
    other = mx.random_mlp(np.random.default_rng(1), 128, 128, "free")
    model.tensors |= mx.checkpoint_tensors("mtp.layers.2.mlp.experts.0", other)
    model.tensors |= mx.checkpoint_tensors("vision_tower.layers.9.mlp", other)
    states = model.states(2, 5).astype(mx.TYPES["BF16"])
    got = compute(daemon.start("2M"), model.write(scratch / "generated"), 1, states)
    assert got.shape == states.shape
    moe.assert_agrees(got, model.reference(1, states.astype(np.float32).reshape(10, -1)))


@pytest.mark.parametrize(
    "spellings",
    [
        {"model.": "", "mlp": "ffn", "weight_scale_inv": "scale", "e_score_correction_bias": "bias"},
        {"mlp": "block_sparse_moe", "gate.e_score": "e_score"},
        {"_inv": ""},
    ],
    ids=["converted", "minimax", "compressed-tensors"],
)
def test_other_names(daemon, scratch, spellings):
    model = moe.Model()
    for old, new in (spellings | {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}).items():
        model.tensors = {name.replace(old, new): tensor for name, tensor in model.tensors.items()}
    states = model.states(3)
    got = compute(daemon.start("2M"), model.write(scratch / "generated"), 1, states)
    moe.assert_agrees(got, model.reference(1, states))


def test_a_folder_alone_is_timed_and_run_reports_it(daemon, scratch):
    folder = moe.Model().write(scratch / "generated")
    result = daemon.run(TOOL, folder, flags=["--strict", "--arena", "1M"])
    assert (
        len(re.findall(r"^Layer 1, 1 token: [\d.]+ ms, [\d.]+ \w+ read$", result.stdout, re.MULTILINE)) == 5
    )
    one_line(result, "% hits")
    lines = run(TOOL, folder, "--layer", 2, "--tokens", 9, "--repeats", 2, "--json", env=daemon.env).stdout
    assert [(t["layer"], t["tokens"], t["bytes_read"] > 0) for t in map(json.loads, lines.splitlines())] == [
        (2, 9, True)
    ] * 2


def test_plan_and_trace_tell_the_truth_about_a_checkpoint(daemon, scratch):
    folder = moe.Model(top_k=2).write(scratch / "generated")
    assert (
        "KV cache depends on the engine, and is not counted"
        in daemon.ctl("plan", folder, "--context", 4096).stdout
    )
    assert daemon.json("plan", folder, "--context", 4096)["kv_cache_known"] is False
    for n_tokens in 1, 6:
        command = [TOOL, folder, "--layer", 2, "--tokens", n_tokens]
        assert (
            f"recorded {5 * n_tokens} tokens"
            in daemon.ctl("trace", "-o", scratch / "trace", "--", *command, env=HOST).stderr
        )
        _, header, *lines = (scratch / "trace").read_text().splitlines()
        assert header == "# model=generated layers=2 experts=16 top_k=2"
        assert [line.split()[:2] for line in lines if line[0] != "#"] == [
            [str(i * n_tokens), "2"] for i in range(5)
        ]


def test_a_checkpoint_is_pinned_by_name_and_restored_without_its_engine(daemon, scratch):
    run(TOOL, moe.Model().write(scratch / "generated"), env=daemon.start("4M").env)
    pinned = daemon.json("pin", "generated", "--layers", 2, "--experts", "3-4")["bytes"]
    daemon.stop()
    daemon.start("4M").ctl("restore")
    assert daemon.stats()["pinned_bytes"] == pinned == 2 * 3 * (256 * 384 + 6 * 4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_experts_per_tok": None}, "num_experts_per_tok is null"),
        ({"num_experts_per_tok": "8"}, 'num_experts_per_tok is "8", not a whole number'),
        ({"num_experts_per_tok": 9}, "only 8 to choose from"),
        ({"n_routed_experts": 17}, "says 17 experts, but layer 1 has 16"),
        ({"n_group": 5}, "does not divide 16"),
        ({"n_group": 0}, "n_group is 0"),
        ({"topk_group": 5}, "topk_group is 5"),
        ({"scoring_func": "sqrtsoftplus"}, "not sigmoid"),
        ({"topk_method": "group_limited_greedy"}, "topk_method"),
        ({"norm_topk_prob": "yes"}, "not true or false"),
        ({"routed_scaling_factor": [2]}, "not a number"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"swiglu_limit": 10}, "swiglu_limit is 10"),
        ({"model_type": "phimoe"}, 'model_type is "phimoe", not a type whose router expertd knows'),
        ({"model_type": None}, "model_type is null"),
        ({"model_type": "qwen3_moe"}, "n_group is 4"),
        ({"routed_scaling_factor": None}, "routed_scaling_factor is null"),
        ({"moe_router_logit_softcapping": 30}, "moe_router_logit_softcapping is 30"),
    ],
)
def test_a_wrong_configuration_is_named(daemon, scratch, settings, cause):
    folder = moe.Model(settings=settings).write(scratch / "generated")
    one_line(run(TOOL, folder, env=daemon.env, status=1), folder / "config.json", cause)
    assert daemon.json("plan", folder)["experts"] == 35


@pytest.mark.parametrize(
    ("kind", "defaults"),
    [
        (
            "deepseek_v3",
            {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_group": 8, "topk_group": 4},
        ),
        ("kimi_k2", {"routed_scaling_factor": 2.5}),
        ("glm4_moe", {"routed_scaling_factor": 1, "n_group": 1, "topk_group": 1}),
    ],
)
def test_an_absent_key_has_its_types_default(daemon, scratch, kind, defaults):
    model = moe.Model(settings={"model_type": kind} | defaults)
    folder, states = model.write(scratch / "generated"), model.states(20)
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in model.config.items() if k not in defaults})
    )
    moe.assert_agrees(compute(daemon.start("2M"), folder, 1, states), model.reference(1, states))


def test_a_configuration_that_is_damaged_or_absent(daemon, scratch):
    config = moe.Model().write(scratch / "generated") / "config.json"
    config.write_bytes(config.read_text().encode("utf-16"))
    run(TOOL, config.parent, env=daemon.env)
    config.write_text('{"num_experts_per_tok": 4')
    one_line(run(TOOL, config.parent, env=daemon.env, status=1), config, "not a JSON object")
    config.unlink()
    one_line(run(TOOL, config.parent, env=daemon.env, status=1), config, "No such file")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gate.weight", None, "no router in layer 1"),
        ("gate.weight", lambda t: t[:8], "shape [8, 256], not [16, 256]"),
        ("gate.weight", lambda t: t.astype(mx.STORED_TYPES["F8_E4M3"]), "type F8_E4M3"),
        ("gate.weight", lambda t: t * np.nan, "not finite"),
        ("gate.e_score_correction_bias", None, "asks for a correction bias"),
        ("gate.e_score_correction_bias", lambda t: t[None], "shape [1, 16]"),
        ("experts.3.up_proj.weight_scale_inv", lambda t: t.astype(np.float16), "type F16, not F32"),
        ("experts.0.up_proj.weight_scale_inv", lambda t: np.ones((384, 1), np.float32), "not [3, 2]"),
        ("experts.0.up_proj.bias", lambda _: np.ones(384, np.float32), "does not know what"),
    ],
)
def test_a_wrong_tensor_is_named(daemon, scratch, name, change, cause):
    model, whole = moe.Model(), f"model.layers.1.mlp.{name}"
    old = model.tensors.pop(whole, None)
    model.tensors |= {whole: change(old)} if change else {}
    one_line(run(TOOL, model.write(scratch / "generated"), env=daemon.start("1M").env, status=1), name, cause)


def test_an_unquantised_mlp_is_never_left_out_in_silence(daemon, scratch):
    model = moe.Model()
    for name in [name for name in model.tensors if "layers.1.mlp.shared" in name]:
        tensor = model.tensors.pop(name)
        model.tensors |= {} if "scale" in name else {name: tensor.astype(mx.TYPES["BF16"])}
    folder = model.write(scratch / "generated")
    one_line(run(TOOL, folder, env=daemon.env, status=1), "layers.1.mlp.shared_experts", "BF16")
    run(TOOL, folder, "--layer", 2, env=daemon.env)


def test_wrong_states_and_arguments(daemon, scratch):
    model = moe.Model()
    folder, states = model.write(scratch / "generated"), model.states(3)
    states[2, 5] = np.inf
    for wrong, cause in (
        (states, "token 2"),
        (states.T, "not [..., 256]"),
        (np.zeros((1, 256), np.uint8), "type U8"),
    ):
        one_line(compute(daemon, folder, 1, wrong, status=1), scratch / "states", "hidden_states", cause)
    one_line(compute(daemon, folder, 3, states[:1], status=1), "no layer 3")
    assert not (scratch / "result").exists()
    for victim in folder / "model-00001.safetensors", folder / "config.json", scratch / "states":
        one_line(run(TOOL, folder, victim, env=daemon.env, status=1), "will not overwrite", victim)
    for words in [], [folder, "--input", "x"], [folder, "--tokens", 0], [folder, "a", "--output", "b"]:
        one_line(run(TOOL, *words, status=2))
