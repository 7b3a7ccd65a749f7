"""That pruning loses nothing: against pricing every strategy, and by properties at real sizes with tight memory."""

import functools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ffcli
from ffcli.costs.machine import preset_machine
from ffcli.search.candidates import NEAR_TIE
from ffcli.step.choices import Pins
from tests.search.cases import perceptron, search

MODELS = {
    "llama": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "gpt2": {"n_layer": 18, "n_embd": 1536, "n_head": 24, "n_positions": 8192},
    "mixtral": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12},
}
GIB = 1 << 30


@functools.cache
def load(name, batch, seq):
    return ffcli.load(name, settings=MODELS[name], dims={"batch": batch, "seq": seq})


def machine(devices, gib, links=1.0):
    """H100s in nodes of four, with this much memory and their links so many times as fast."""
    preset = preset_machine(f"h100:{devices}")
    changes = {"devices_per_node": 4, "link_domain": None, "memory_bytes": int(gib * GIB)}
    for name in ("intra_node", "inter_node"):
        link = getattr(preset, name)
        changes[name] = link.model_copy(update={"bandwidth": link.bandwidth * links})
    return preset.model_copy(update=changes)


def every_candidate(searching):
    space = searching.space(Pins())
    for family in space.families():
        for mesh in space.meshes(family):
            for size in space.microbatches(mesh):
                for recompute in space.recomputations():
                    choices = mesh._replace(microbatch=size, recompute=recompute)
                    choices = searching.evaluator.as_laid_out(choices, space.pins)
                    for stored in space.storages(choices) if choices else ():
                        for interleave in space.interleaves(stored):
                            yield searching.evaluator.price(stored._replace(interleave=interleave), math.inf, math.inf)


def assert_finds_the_optimum(searching):
    fitting = [candidate for candidate in every_candidate(searching) if candidate and candidate.fits]
    if searching.needs_launchable:
        fitting = [candidate for candidate in fitting if candidate.refusal is None] or fitting
    best = searching.run(Pins()).best
    assert best.fits == bool(fitting)
    assert not fitting or best.seconds <= 1.025 * min(candidate.seconds for candidate in fitting)


@pytest.mark.parametrize(("batch", "width"), [(4, 16384), (24, 2048)])
def test_the_search_finds_what_pricing_every_strategy_finds(batch, width):
    assert_finds_the_optimum(search(perceptron(3, batch=batch, width=width), machine(4, 80)))


@st.composite
def problems(draw):
    model = load(
        draw(st.sampled_from(list(MODELS))), draw(st.sampled_from([8, 24, 64])), draw(st.sampled_from([1024, 8192]))
    )
    devices, gib = draw(st.sampled_from([8, 12, 16])), draw(st.sampled_from([6, 8, 12, 20]))
    return model, devices, gib, draw(st.sampled_from([0.05, 0.3, 1.0])), draw(st.sampled_from(["pytorch", "megatron"]))


def fewer_examples(divisor):
    return settings(max_examples=settings.default.max_examples // divisor)


@pytest.mark.slow
@fewer_examples(12)
@given(problems())
def test_with_tight_memory_the_search_finds_what_pricing_every_strategy_finds(problem):
    model, devices, gib, links, stack = problem
    assert_finds_the_optimum(search(model, machine(devices, gib, links), stack=stack))


@pytest.mark.slow
@fewer_examples(4)
@given(problems(), st.sampled_from([(1.2, 1), (2, 1), (1, 1.5), (1, 6)]))
def test_more_memory_or_faster_links_never_give_a_slower_plan(problem, factors):
    model, devices, gib, links, stack = problem
    worse = search(model, machine(devices, gib, links), stack=stack).fitting(Pins())
    better = search(model, machine(devices, gib * factors[0], links * factors[1]), stack=stack).fitting(Pins())
    if worse and worse.refusal is None:
        assert better.seconds <= NEAR_TIE * worse.seconds


SWITCHES = [
    "sequence_parallel",
    "loss_parallel",
    "shard_optimizer",
    "shard_weights",
    "flash_attention",
    "tensor_overlap",
]
PIN_VALUES = {
    **dict.fromkeys(["data", "context", "tensor", "pipeline", "expert", "shard_group", "microbatch"], (1, 2, 4)),
    **dict.fromkeys(SWITCHES, (False, True)),
    "interleave": (1, 2, 3, 5, 9),
    "recompute": ("none", "selective", "full"),
    "context_style": ("ring", "ulysses"),
}
PINS = [{key: value} for key, values in PIN_VALUES.items() for value in values]


@pytest.mark.slow
@fewer_examples(8)
@given(problems())
def test_no_pin_that_the_stack_takes_is_3_percent_faster_than_the_free_search(problem):
    model, devices, gib, links, stack = problem
    searching = search(model, machine(devices, gib, links), stack=stack)
    free = searching.fitting(Pins())
    for pins in PINS:
        try:
            pinned = searching.fitting(Pins(**pins))
        except ffcli.Error:  # it does not divide the devices or the batch
            continue
        if pinned and pinned.refusal is None:
            assert free.seconds <= 1.03 * pinned.seconds, pins
