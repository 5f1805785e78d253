"""The MXFP8 MLP: golden vectors, a plain reference, whole layers from the arena, and bad files."""

import itertools
import json
import struct

import numpy as np
import pytest
from harness import BUILD, MIB, finish, one_line, run, shared_file, start

from bench.mx.mx_library import Kernel
from tests.fixtures import mx

TOOL, MIXER = BUILD / "client/mx/expertd-mlp", BUILD / "tests/mixer"
FP8 = mx.STORED_TYPES["F8_E4M3"]
GOLDEN = ["t4_h512_i512_native_silu", "t7_h2560_i512_compact_silu_routed"]
GOLDEN += ["t16_h1024_i1024_native_gelu_routed", "t32_h512_i1024_compact_gelu_tanh_f32"]


def compute(file, scratch, *flags):
    run(TOOL, *flags, file, scratch / "out.safetensors")
    return mx.read_safetensors(scratch / "out.safetensors")["output"]


def on_every_schedule(file, scratch, path):
    settings = itertools.product(["hoisted", "streamed"], [1, 2, 5])
    first, *others = (
        compute(file, scratch, "--path", path, "--schedule", s, "--threads", n) for s, n in settings
    )
    assert all(other.tobytes() == first.tobytes() for other in others)
    return first


def case_tensors(elements, scales, mlp):
    tensors = {"hidden": mx.pack_input(elements, scales)[None].view(FP8)}
    for name, matrix in zip(mx.PROJECTIONS, mlp, strict=True):
        weight, tensors[f"{name}_scale"] = matrix.for_neuron(name == "down")
        tensors[f"{name}_weight"] = weight.view(FP8)
    return tensors


def assert_close(got, expected, tolerance):
    """A tie that rounds the other way in the middle shifts its whole token, so a few may be further."""
    got, expected = (array.astype(np.float64).reshape(-1, array.shape[-1]) for array in (got, expected))
    errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.quantile(errors, 0.75, method="lower") <= tolerance
    assert errors.max() <= 0.04


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_vectors(scratch, path, name):
    file = shared_file(f"mx/{name}.safetensors")
    got, expected = on_every_schedule(file, scratch, path), mx.read_safetensors(file)["expected"]
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    in_norm, at_most = (2e-4, 2e-4) if expected.dtype == np.float32 else (1e-3, 1e-2)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    assert np.linalg.norm(got - expected) <= in_norm * np.linalg.norm(expected)
    assert np.abs(got - expected).max() <= at_most * np.abs(expected).max()


@pytest.mark.parametrize(("seed", "n_tokens"), list(enumerate([1, 2, 3, 5, 16, 17, 33, 49, 100, 600])))
def test_random_shapes_against_the_reference(scratch, path, seed, n_tokens):
    rng = np.random.default_rng(seed)
    hidden, intermediate = 512 * rng.integers(1, 6 if n_tokens < 100 else 2), 512 * rng.integers(1, 4)
    activation, kind = mx.ACTIVATIONS[seed % 5], list(mx.TYPES)[seed % 3]
    mlp = mx.random_mlp(rng, hidden, intermediate, ["native", "compact"][seed % 2])
    elements, scales = mx.quantise(rng.standard_normal((n_tokens, hidden)))
    tensors = case_tensors(elements, scales, mlp)
    expected = mx.reference(mx.dequantise(elements, scales), mlp, activation).astype(mx.TYPES[kind])
    if seed % 4 > 1:
        routed = rng.standard_normal((1, n_tokens, hidden)).astype(list(mx.TYPES.values())[seed // 2 % 3])
        tensors["routed_output"] = routed
        expected = (expected.astype(np.float32) + routed.astype(np.float32)).astype(mx.TYPES[kind])
    file = mx.write_safetensors(scratch / "in", tensors, {"activation": activation, "output_dtype": kind})
    assert_close(on_every_schedule(file, scratch, path), expected, 1e-5 if kind == "F32" else 5e-4)


@pytest.mark.plain_build
@pytest.mark.parametrize("n_tokens", [1, 2, 21, 70])
def test_the_checkpoints_layout_with_scales_that_are_not_powers_of_two(path, n_tokens):
    rng = np.random.default_rng(n_tokens)
    mlp = mx.random_mlp(rng, 1536, 1024, "free")
    elements, scales = mx.quantise(rng.standard_normal((n_tokens, 1536)))
    for schedule in "hoisted", "streamed":
        got = Kernel(mlp, "row-major", mx.pack_input(elements, scales), 3, path, schedule)()
        assert_close(got, mx.reference(mx.dequantise(elements, scales), mlp), 1e-5)


@pytest.mark.parametrize(("n_tokens", "scale_type"), [(1, "F32"), (3, "BF16"), (40, "F8_E8M0")])
def test_a_case_with_row_major_weights_and_a_plain_list_of_tokens(scratch, path, n_tokens, scale_type):
    rng = np.random.default_rng(n_tokens)
    mlp = mx.random_mlp(rng, 640, 384, "compact")
    elements, scales = mx.quantise(rng.standard_normal((n_tokens, 640)))
    tensors = {"hidden": mx.pack_input(elements, scales).view(FP8)}
    for name, matrix in zip(mx.PROJECTIONS, mlp, strict=True):
        tensors[f"{name}_weight"] = matrix.elements.view(FP8)
        tensors[f"{name}_scale"] = matrix.scales.astype(mx.STORED_TYPES[scale_type])
    got = on_every_schedule(
        mx.write_safetensors(scratch / "in", tensors, {"output_dtype": "F32"}), scratch, path
    )
    assert got.shape == (n_tokens, 640)
    assert_close(got, mx.reference(mx.dequantise(elements, scales), mlp), 1e-5)


def pass_through(n_tokens):
    """An MLP whose middle is 1, 0, 0..., so that each token's output is the first column of down."""
    ones = mx.quantise(np.eye(1, 512).repeat(n_tokens, axis=0))
    mlp = [mx.Matrix(np.zeros((512, 512), np.uint8), np.full((512, 16), 127, np.uint8)) for _ in range(3)]
    mlp[0].elements[0, 0] = mlp[1].elements[0, 0] = 0x38
    return ones, mlp


def run_case(scratch, path, tensors, kind="F32"):
    file = mx.write_safetensors(scratch / "in", tensors, {"activation": "ReLU", "output_dtype": kind})
    return compute(file, scratch, "--path", path)[0]


@pytest.mark.parametrize("n_tokens", [1, 20])
def test_every_element_and_every_scale_as_a_weight(scratch, path, n_tokens):
    ones, mlp = pass_through(n_tokens)
    mlp[2].elements[:, 0] = [*range(256), *[0x38] * 256]
    mlp[2].scales[256:, 0] = range(256)
    expected = np.concatenate([mx.ELEMENTS, mx.SCALES])
    assert np.isnan(expected).sum() == 3
    for row in run_case(scratch, path, case_tensors(*ones, mlp)):
        np.testing.assert_array_equal(row, expected)


def test_every_element_and_the_extreme_scales_as_an_input(scratch, path):
    (elements, scales), mlp = pass_through(258)
    mlp[1].elements[0, 0], mlp[1].elements[0, 32], mlp[2].elements[0, 0] = 0, 0x38, 0x38
    elements[:, 32], scales[:, 1] = [*range(256), 0x70, 0x38], [*[127] * 256, 0, 255]
    got = run_case(scratch, path, case_tensors(elements, scales, mlp))[:, 0]
    np.testing.assert_array_equal(got, [*mx.ELEMENTS, 2.0**-120, np.nan])


@pytest.mark.parametrize("kind", ["BF16", "F16"])
def test_outputs_round_to_nearest_even(scratch, path, kind):
    ones, mlp = pass_through(768)
    numbers = np.arange(1 << 16, dtype=np.uint16).view(mx.TYPES[kind]).astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        ties = ((numbers.astype(np.float64) + np.roll(numbers, -1)) / 2).astype(np.float32)
        values = [
            numbers,
            ties,
            np.nextafter(ties, 0),
            np.nextafter(ties, np.inf),
            numbers * 1.0625,
            numbers / 3,
        ]
        routed = np.concatenate(values).reshape(1, 768, 512)
        expected = routed[0].astype(mx.TYPES[kind])
    tensors = case_tensors(*ones, mlp)
    got = run_case(scratch, path, tensors | {"routed_output": routed}, kind)
    np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))
    widened = run_case(scratch, path, tensors | {"routed_output": expected[None]})
    np.testing.assert_array_equal(widened, expected.astype(np.float32))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("up_weight", None, "has no tensor"),
        ("up_weight", lambda t: t.view(np.uint8), "type U8"),
        ("down_weight", lambda t: t[:64], "shape [64, 1, 512, 4]"),
        ("gate_weight", lambda t: t.reshape(512, 512), "shape [512, 512]"),
        ("down_scale", lambda t: t.astype(np.float32), "type F32"),
        ("up_scale", lambda t: t[:4, 0, 0, :, 0], "shape [4, 4]"),
        ("hidden", lambda t: t[..., :512], "not [B, S, 640]"),
        ("routed_output", lambda _: np.zeros((1, 3, 512), np.float32), "not [1, 2, 512]"),
    ],
)
def test_a_wrong_tensor_is_named(scratch, name, change, cause):
    ones, mlp = pass_through(2)
    tensors = case_tensors(*ones, mlp)
    old = tensors.pop(name, None)
    file = mx.write_safetensors(scratch / "in", tensors | ({name: change(old)} if change else {}))
    one_line(run(TOOL, file, scratch / "out", status=1), name, cause)
    assert not (scratch / "out").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated: down_weight"),
        (lambda data: data[:100], "runs past the end"),
        (lambda data: b"<html>not found</html>", "not a safetensors file"),
        (lambda data: data.replace(b"{", b"[", 1), "not a JSON object"),
        (lambda data: data.replace(b"[1, 2, 640]", b"[1, 3, 640]"), "hidden has 1280 bytes"),
        (lambda data: data.replace(b"[0, 1280]", b"[9, 1289]"), "hidden overlaps"),
        (lambda data: data.replace(b"SiLU", b"ReLX"), "activation is 'ReLX'"),
    ],
)
def test_a_damaged_file_is_refused(scratch, damage, cause):
    ones, mlp = pass_through(2)
    file = mx.write_safetensors(scratch / "in", case_tensors(*ones, mlp), {"activation": "SiLU"})
    file.write_bytes(damage(file.read_bytes()))
    one_line(run(TOOL, file, scratch / "out", status=1), cause)


class Checkpoint:
    """Generated: a dense layer 0, and a layer 3 with routed experts and a shared one."""

    def __init__(self, hidden, intermediate, n_experts):
        rng = np.random.default_rng(0)
        self.hidden, self.dense = hidden, mx.random_mlp(rng, hidden, 1024, "free")
        *self.routed, self.shared = (
            mx.random_mlp(rng, hidden, intermediate, "free") for _ in range(n_experts + 1)
        )
        self.tensors = {"model.layers.3.mlp.gate.weight": np.zeros((n_experts, hidden), np.float16)}
        named = {"0.mlp": self.dense, "3.mlp.shared_experts": self.shared}
        for name, mlp in (named | {f"3.mlp.experts.{e}": mlp for e, mlp in enumerate(self.routed)}).items():
            self.tensors |= mx.checkpoint_tensors(f"model.layers.{name}", mlp)

    def write(self, folder):
        """Each expert's tensors are spread over all shards."""
        items = list(self.tensors.items())
        return mx.write_checkpoint(
            folder / "generated", [dict(items[i::4]) for i in range(4)], {"num_experts_per_tok": 4}
        )

    def job(self, file, n_tokens, top_k, seed=0):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((n_tokens, self.hidden), np.float32)
        experts = np.argsort(rng.random((n_tokens, len(self.routed))))[:, :top_k].astype(np.uint32)
        weights = rng.random((n_tokens, top_k), np.float32)
        file.write_bytes(struct.pack("<I", n_tokens) + x.tobytes() + experts.tobytes() + weights.tobytes())
        return mx.dequantise(*mx.quantise(x)), experts, weights

    def expected(self, x, experts, weights):
        total = mx.reference(x, self.shared if experts.size else self.dense)
        for expert in np.unique(experts):
            tokens, slots = np.nonzero(experts == expert)
            total[tokens] += weights[tokens, slots, None] * mx.reference(x[tokens], self.routed[expert])
        return total


def start_mixer(folder, job, layer, top_k, daemon=None, repeats=1, way="arena"):
    output = job.with_suffix(".arena" if daemon else ".memory")
    with job.open("rb") as source, output.open("wb") as sink:
        where, env = (way, daemon.env) if daemon else ("memory", None)
        process = start(MIXER, folder, layer, top_k, where, repeats, stdin=source, stdout=sink, env=env)
    process.result = lambda: finish(process) and np.fromfile(output, np.float32)
    return process


@pytest.fixture(scope="module")
def small():
    return Checkpoint(1024, 512, 8)


@pytest.mark.parametrize(("layer", "top_k", "n_tokens"), [(3, 4, 1), (3, 2, 19), (3, 8, 60), (0, 0, 7)])
def test_a_layer_from_an_arena_of_one_matrix(daemon, small, scratch, layer, top_k, n_tokens):
    folder, job = small.write(scratch), scratch / "job"
    expected = small.expected(*small.job(job, n_tokens, top_k))
    got = start_mixer(folder, job, layer, top_k, daemon.start("1100K")).result()
    assert got.tobytes() == start_mixer(folder, job, layer, top_k).result().tobytes()
    assert_close(got.reshape(expected.shape), expected, 1e-5)
    assert daemon.stats()["private_reads"] == 0


def test_a_program_that_closes_all_descriptors(daemon, small, scratch):
    folder, job = small.write(scratch), scratch / "job"
    small.job(job, 3, 2)
    got = start_mixer(folder, job, 3, 2, daemon.start("1100K"), repeats=2, way="closing").result()
    assert got.tobytes() == 2 * start_mixer(folder, job, 3, 2).result().tobytes()
    assert daemon.stats()["private_reads"] == 0


@pytest.mark.plain_build
def test_two_processes_run_a_real_size_layer_through_a_quarter_of_it(daemon, scratch):
    checkpoint = Checkpoint(7168, 2048, 16)
    folder, jobs = checkpoint.write(scratch), [scratch / "one", scratch / "two"]
    few = checkpoint.job(jobs[0], 3, 8, seed=1)
    checkpoint.job(jobs[1], 40, 8, seed=2)
    size = daemon.json("plan", folder)["expert_bytes"]
    assert size > 17 * 42 * MIB

    daemon.start(size // 4)
    results = [
        process.result() for process in [start_mixer(folder, job, 3, 8, daemon, repeats=2) for job in jobs]
    ]
    for job, got in zip(jobs, results, strict=True):
        assert got.tobytes() == 2 * start_mixer(folder, job, 3, 8).result().tobytes()
    assert_close(results[0].reshape(6, -1)[:1], checkpoint.expected(*(array[:1] for array in few)), 5e-3)
    stats = daemon.stats()
    assert (stats["private_reads"], len(stats["models"])) == (0, 1)
    assert stats["evictions"] > 0


def test_pin_plan_and_load_work_on_a_folder(daemon, small, scratch):
    folder = small.write(scratch)
    plan = daemon.json("plan", folder)
    expert = 3 * (1024 * 512 + 8 * 4 * 4)
    assert (plan["expert_bytes"], plan["token_bytes"], plan["dense_bytes"]) == (
        11 * expert,
        7 * expert,
        8 * 1024 * 2,
    )
    assert daemon.start("32M").json("pin", folder, "--layers", 3, "--experts", "1-2")["bytes"] == 2 * expert
    assert daemon.json("load", folder / "model.safetensors.index.json")["bytes"] == 11 * expert
    small.job(scratch / "job", 5, 4)
    start_mixer(folder, scratch / "job", 3, 4, daemon).result()
    stats = daemon.stats()
    assert (stats["misses"], stats["pinned_bytes"]) == (0, 2 * expert)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("experts.5.up_proj.weight_scale_inv", None, "has no tensor"),
        ("experts.7.down_proj.weight", None, "has no tensor"),
        ("experts.2.up_proj.weight", lambda t: t.astype(np.float16), "type F16, not F8_E4M3"),
        ("shared_experts.down_proj.weight_scale_inv", lambda t: t.T, "shape [4, 8], not [8, 4]"),
        ("experts.0.gate_proj.weight", lambda t: t[:500], "multiples of 128"),
    ],
)
def test_a_wrong_tensor_of_a_checkpoint_is_named(daemon, scratch, name, change, cause):
    checkpoint, name = Checkpoint(1024, 512, 8), f"model.layers.3.mlp.{name}"
    old = checkpoint.tensors.pop(name)
    checkpoint.tensors |= {name: change(old)} if change else {}
    one_line(daemon.ctl("plan", checkpoint.write(scratch), status=1), name, cause)


def test_a_missing_shard_and_a_wrong_routing(daemon, small, scratch):
    folder = small.write(scratch)
    small.job(scratch / "job", 2, 2)
    for layer, cause in (1, "no layer 1"), (0, "no routed experts"):
        one_line(finish(start_mixer(folder, scratch / "job", layer, 2), 1), cause)
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    tensor, shard = next((tensor, shard) for tensor, shard in places.items() if "00003" in shard)
    (folder / shard).unlink()
    one_line(daemon.ctl("plan", folder, status=1), tensor, shard, "No such file")
