"""The Python package, with NumPy. test_transformers.py has what needs PyTorch."""

import json
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from expertd.convert import convert

from tests.fixtures import moe, mx

# The interpreter does not have the sanitizers' runtime.
pytestmark = pytest.mark.plain_build


@pytest.fixture
def generated():
    return moe.Model()


@pytest.fixture
def checkpoint(package, daemon, generated, scratch):
    daemon.start("1M")
    with package.Checkpoint(generated.write(scratch / "generated")) as opened:
        yield opened


def test_a_layer_is_called_on_an_array(checkpoint, generated):
    assert (checkpoint.hidden_size, checkpoint.top_k, checkpoint.layers) == (256, 4, {0: 0, 1: 16, 2: 16})
    states = generated.states(40)
    expected = generated.reference(1, states)
    moe.assert_agrees(checkpoint.run(1, states), expected)
    counters = checkpoint.counters()
    assert (counters["misses"] > 0, counters["private_reads"]) == (True, 0)

    for given in states[0], states.reshape(4, 10, -1), np.asfortranarray(states), states.astype(float):
        got = checkpoint.run(1, given)
        assert (got.shape, got.dtype) == (given.shape, given.dtype)
        moe.assert_agrees(got, expected[: given.size // 256])
    assert checkpoint.run(1, states[:0]).shape == (0, 256)
    assert checkpoint.run(1, states.astype(mx.TYPES["BF16"])).dtype == mx.TYPES["BF16"]


@pytest.mark.parametrize("kind", moe.CONFIGS)
def test_the_router_chooses_as_the_reference_does(package, scratch, kind):
    model = moe.Model(kind)
    states = model.states(500)
    experts, weights = package.Checkpoint(model.write(scratch / "generated")).route(2, states)
    np.testing.assert_array_equal(experts, model.route(2, states)[0])
    np.testing.assert_allclose(weights, model.route(2, states)[1], rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_children_get_the_same_result(checkpoint, generated):
    states = generated.states(5)
    expected = checkpoint.run(1, states).tobytes()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: checkpoint.run(1, states).tobytes(), range(20))) == {expected}
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(checkpoint.run(1, states).tobytes() != expected)
    )
    child.start()
    child.join()
    assert child.exitcode == 0


def test_mistakes_are_named(package, checkpoint, generated, scratch):
    states = generated.states(2)
    with pytest.raises(ValueError, match=r"hidden_states has the shape \[256, 2\], not \[..., 256\]"):
        checkpoint.run(1, states.T)
    with pytest.raises(TypeError, match="hidden_states has the type int64"):
        checkpoint.run(1, states.astype(np.int64))
    with pytest.raises(package.Error, match="token 0 of the input is not finite"):
        checkpoint.run(1, states * np.nan)
    with pytest.raises(IndexError, match="layer -1"):
        checkpoint.run(-1, states)
    with pytest.raises(package.Error, match="is dense"):
        checkpoint.route(0, states)
    with pytest.raises(package.Error, match="absent.*No such file"):
        package.Checkpoint(scratch / "absent")
    for shard in (scratch / "generated").glob("*.safetensors"):
        os.truncate(shard, 0)
    with pytest.raises(package.Error, match="model-00001.safetensors"):
        checkpoint.run(1, states)
    checkpoint.close()
    with pytest.raises(ValueError, match="closed"):
        checkpoint.run(1, states)


@pytest.mark.parametrize("layout", ["separate", "stacked", "granite"])
def test_a_converted_model_is_close_to_its_source(package, scratch, layout):
    model = moe.Model("qwen3_moe")
    convert(model.write_unquantised(scratch / "source", layout), scratch / "fp8")
    states = model.states(30)
    got, expected = package.Checkpoint(scratch / "fp8").run(1, states), model.reference(1, states)
    assert np.linalg.norm(got - expected) < moe.CONVERSION_TOLERANCE * np.linalg.norm(expected)
    assert json.loads((scratch / "fp8/config.json").read_text())["num_experts"] == 16
    with pytest.raises(ValueError, match="in FP8 already"):
        convert(scratch / "fp8", scratch / "twice")


def test_a_failed_conversion_leaves_nothing(scratch):
    source = moe.Model("qwen3_moe").write_unquantised(scratch / "source", "separate")
    with pytest.raises(ValueError, match="exists already"):
        convert(source, source)
    [shard] = source.glob("*.safetensors")
    name = "model.layers.2.mlp.experts.5.up_proj.weight"
    mx.write_safetensors(shard, mx.read_safetensors(shard) | {name: np.ones((100, 256), np.float32)})
    with pytest.raises(ValueError, match=f"{name} has the shape"):
        convert(source, scratch / "fp8")
    os.truncate(shard, 50)
    with pytest.raises(ValueError, match=shard.name):
        convert(source, scratch / "fp8")
    assert os.listdir(scratch) == ["source"]


def test_a_layer_is_not_taken_for_a_token(checkpoint, generated, daemon):
    """What lies between two layers is the engine's, and is not seen here."""
    for layer in (1, 2) * 20:
        checkpoint.run(layer, generated.states(1))
    [client] = daemon.json("clients")
    assert client["hits"] + client["misses"] > 0
    assert (client["generation_speed"], client["prompt_speed"], client["verdict"]) == (0, 0, None)
