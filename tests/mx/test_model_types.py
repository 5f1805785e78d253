"""Each MoE type of the installed Transformers agrees with its own block there, or is refused by name."""

import re
from importlib.util import find_spec

import numpy as np
import pytest
from harness import NEEDS_TORCH, TOP

from tests.fixtures import moe

if find_spec("torch"):
    import their_blocks

pytestmark = [pytest.mark.plain_build, NEEDS_TORCH]

# The manual's list is the promise.
SUPPORTED = re.findall(
    r"`(\w+)`",
    re.search(r"## Model types\n\n.*?\n\n(.*?)\n\n", (TOP / "docs/mx.md").read_text(), re.DOTALL)[1],
)
ALIASES = {"kimi_k2": "deepseek_v3"}
ALL_TYPES = their_blocks.moe_types() if find_spec("torch") else ["every other type"]

ROUTING_KEY = re.compile(r"expert|moe_|rout|top_?k|n_group|scor|swiglu|hidden_act")
# Each type also gets the keys that steer other types.
COMMON = {
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "hidden_act": "silu",
    "swiglu_limit": 0.0,
}
WORDS = {
    "act": ["gelu", "relu2", "sigmoid", "softmax"],
    "topk_method": ["greedy", "group_limited_greedy", "noaux_tc"],
    "strategy": ["sum", "average"],
    "": ["sigmoid", "softmax"],
}
ABSENT = object()


def other_values(key, value):
    if isinstance(value, bool):
        return [True, False]
    if isinstance(value, str):
        return next(words for part, words in WORDS.items() if part in key)
    if isinstance(value, list):
        return [[0.5] * len(value)]
    return [0.5] if isinstance(value, float) else [2, 0.5] if value is None else [0, 1, 2, 16]


def variations(settings):
    """Yields the keys that were touched, and the settings."""
    for key, value in (COMMON | settings).items():
        if ROUTING_KEY.search(key) and not their_blocks.WIDTHS.fullmatch(key):
            for other in ABSENT, None, *other_values(key, value):
                yield key, {k: v for k, v in (settings | {key: other}).items() if v is not ABSENT}
    for normalises in True, False:
        yield (
            "n_group|topk_group|norm_topk_prob",
            settings | {"n_group": 4, "topk_group": 2, "norm_topk_prob": normalises},
        )


@pytest.fixture
def states():
    return np.random.default_rng(0).standard_normal((40, their_blocks.HIDDEN), np.float32)


@pytest.fixture
def compute(package, scratch, states):
    def ours(block, settings):
        """Returns the output, or the refusal's text."""
        try:
            with package.Checkpoint(block.write(scratch / "generated", settings)) as checkpoint:
                return checkpoint.run(block.layer, states)
        except package.Error as error:
            return str(error)

    return ours


@pytest.mark.parametrize("kind", SUPPORTED)
def test_a_type_agrees_or_names_the_key_that_it_cannot_follow(compute, states, kind):
    defaults = their_blocks.tiny_settings(ALIASES.get(kind, kind))
    usual = their_blocks.Block(defaults)
    expected_usually = usual.run(states)
    got = compute(usual, defaults | {"model_type": kind})
    assert not isinstance(got, str), got
    moe.assert_agrees(got, expected_usually)

    n_followed = n_refused = 0
    for key, settings in variations(defaults):
        try:
            block = their_blocks.Block(settings)
            expected = block.run(states)
        except Exception:  # Transformers has no answer then, so the key must be refused or change nothing.
            block, expected = usual, None
        got = compute(block, settings | {"model_type": kind})
        about = f"{key} = {settings.get(key, 'absent')}"
        if isinstance(got, str):
            assert re.search(rf"{key}|expert|{kind}|n_group", got), about
            n_refused += 1
        elif expected is not None:
            assert moe.agrees(got, expected), about
            n_followed += 1
    print(f"{kind}: {n_followed} followed, {n_refused} refused")
    assert n_followed > 10


@pytest.mark.parametrize("kind", sorted(set(ALL_TYPES) - set(SUPPORTED)))
def test_every_other_type_is_refused_by_name(compute, kind):
    """It gets the tensors of a type that runs, so that nothing else can be what stops it."""
    block = their_blocks.Block(their_blocks.tiny_settings("qwen3_moe"))
    assert f'model_type is "{kind}"' in compute(block, their_blocks.tiny_settings(kind))


def test_so_is_every_type_that_does_not_look_like_a_mixture(compute):
    """Some keep their count of experts in a part of their configuration."""
    settings = their_blocks.tiny_settings("qwen3_moe")
    block = their_blocks.Block(settings)
    for kind in set(their_blocks.CONFIG_MAPPING_NAMES) - set(SUPPORTED) - set(ALL_TYPES):
        assert f'model_type is "{kind}"' in compute(block, settings | {"model_type": kind})
