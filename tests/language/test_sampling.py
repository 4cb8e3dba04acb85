"""The sampler's kernels, through models whose logits are the rows of a table."""

import re

import ml_dtypes
import numpy as np
import pytest

from onnxruntime_ep_kiln.native import KilnError, ReplyState
from support import random, run_python
from support.engines import run_program
from support.generation import assert_drawn_from, chances_of, log_softmax, open_generator, say, scores_of, transitions
from support.language_models import write_markov_model


def split_mix(key, counts):
    bits = np.uint64(key) + np.atleast_1d(counts).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


def noise(seed, position, vocabulary):
    """A seed's text is the same in every release only as long as this is."""
    key = split_mix(split_mix(seed, 1)[0], position)[0]
    return -np.log(-np.log1p(-(split_mix(key, np.arange(vocabulary)) / 2.0**64)))


def assert_as_numpy_draws(generator, table, count, **settings):
    conversation = generator[0]
    conversation.tokens = start = [int(token) for token in np.argsort(table[0])[[-1, -1, -2, 0, -1]]]
    say(conversation, count, seed=7, **settings)
    tokens = conversation.tokens
    assert len(tokens) == len(start) + count
    for position in range(len(start), len(tokens)):
        scores = scores_of(table[tokens[position - 1] % len(table)], tokens[:position], **settings)
        noisy = scores + noise(7, position, scores.size) if settings["temperature"] else scores
        assert tokens[position] == np.where(chances_of(scores, **settings) > 0, noisy, -np.inf).argmax()
        assert conversation.log_probabilities[position] == pytest.approx(
            log_softmax(scores)[tokens[position]], abs=1e-3
        )


SETTINGS = {
    "greedy": {"temperature": 0},
    "greedy with a mask": {"temperature": 0, "allowed_tokens": [0, 31, 32, 1500, 2498]},
    "greedy with penalties": {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    "encouraged": {"temperature": 0, "presence_penalty": -3, "frequency_penalty": 1, "penalty_window": 4},
    "temperature": {"temperature": 1.7},
    "top-k": {"temperature": 5, "top_k": 40},
    "top-k of a few": {"temperature": 9, "top_k": 5},
    "top-1": {"temperature": 1, "top_k": 1},
    "top-k beyond the mask": {"temperature": 9, "top_k": 40, "allowed_tokens": [3, 700, 2498]},
    "top-k of nearly all": {"temperature": 9, "top_k": 2400},
    "top-p": {"temperature": 2, "top_p": 0.3},
    "least top-p": {"temperature": 2, "top_p": 1e-30},
    "min-p": {"temperature": 3, "min_p": 0.4},
    "all": {"temperature": 2, "top_k": 60, "top_p": 0.7, "min_p": 0.2, "repetition_penalty": 1.2}
    | {"presence_penalty": 0.5, "allowed_tokens": list(range(0, 2499, 2))},
}


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    table = np.round(random([3, 2499], scale=2.0) * 16).astype(np.float16) / 16  # so that many are equal
    table[:, 5] = -np.inf
    return open_generator(write_markov_model(tmp_path_factory.mktemp("table"), table)), table


@pytest.mark.parametrize("name", SETTINGS)
def test_each_token_is_the_one_that_numpy_draws(sampler, name):
    assert_as_numpy_draws(*sampler, 10, **SETTINGS[name])


@pytest.mark.parametrize(("vocabulary", "dtype"), [(1, np.float32), (129, ml_dtypes.bfloat16), (151_936, np.float32)])
def test_other_vocabularies_and_types(tmp_path, vocabulary, dtype):
    table = random([1, vocabulary], scale=2.0).astype(dtype)
    generator = open_generator(write_markov_model(tmp_path, table))
    if vocabulary == 1:
        generator[0].tokens = [0]
        assert say(generator[0], 2, temperature=1, top_k=3, top_p=0.5) == [0, 0]
        return
    table = table.astype(np.float32)
    assert_as_numpy_draws(generator, table, 2, temperature=3, top_k=20, top_p=0.8, presence_penalty=1)
    assert_as_numpy_draws(generator, table, 1, temperature=0, allowed_tokens=[vocabulary - 1])


@pytest.mark.parametrize("likely", [30, 100, 600])
@pytest.mark.parametrize("top_k", [2, 9])
def test_top_k_of_likely_tokens_that_share_few_tiles(tmp_path, likely, top_k):
    """Trained models give them low numbers. The more there are, the less the tiles' largest scores say."""
    table = random([1, 4000])
    table[0, :likely] += 8
    generator = open_generator(write_markov_model(tmp_path, table))
    assert_as_numpy_draws(generator, table, 12, temperature=50, top_k=top_k)


@pytest.mark.parametrize("settings", [{}, {"top_k": 5, "top_p": 0.8}])
def test_the_draws_have_the_right_distribution(tmp_path, settings):
    table = random([2, 7], scale=0.5)
    generator = open_generator(write_markov_model(tmp_path, table), conversations=16)
    chances = np.array([chances_of(row / np.float64(0.8), **settings) for row in table])
    assert_drawn_from(transitions(generator, 2, 100, temperature=0.8, **settings), chances)


@pytest.mark.parametrize("top_k", [1, 7, 24])
def test_top_k_keeps_exactly_the_largest(tmp_path, top_k):
    """At this temperature they are equally likely, so the draws show each of them."""
    table = random([1, 9000])
    generator = open_generator(write_markov_model(tmp_path, table), conversations=16)
    counts = transitions(generator, 1, 1 + top_k * 2 // 3, temperature=1e4, top_k=top_k)[0]
    assert set(np.flatnonzero(counts)) == set(np.argsort(-table[0])[:top_k])


def test_only_a_seed_repeats_a_reply(sampler):
    conversation, replies = sampler[0][0], []
    for seed in (1, 1, 2, None, None):
        conversation.tokens = [1]
        replies.append(tuple(say(conversation, 4, temperature=9, seed=seed)))
    assert replies[0] == replies[1] and len(set(replies)) == 4


def test_a_grammar_changes_the_mask_for_each_token_and_nothing_is_read_twice(sampler):
    generator, table = sampler
    generator[0].tokens, before = [2, 0], generator.statistics()["tokens_read"]
    for word in (0, 77, 3):
        mask = np.zeros(79, np.int32)
        mask[word] = -1
        last = generator[0].tokens[-1]
        assert say(generator[0], 1, allowed_mask=mask) == [32 * word + table[last % 3, 32 * word :][:32].argmax()]
    assert generator.statistics()["tokens_read"] - before == 2 + 2


@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
def test_logits_that_give_no_token_fail_only_their_own_reply(tmp_path, logits):
    table = np.array([[0, 5, 0], logits, [0, 0, 5]], np.float32)
    failing, other = generator = open_generator(write_markov_model(tmp_path, table), conversations=2)
    failing.tokens, other.tokens = [0], [2]
    other.reply(4)
    with pytest.raises(KilnError, match="in conversation 0, the logits of the allowed tokens have a NaN or infinity"):
        say(failing, 4, temperature=0.1, top_k=2, top_p=0.5)
    assert failing.tokens == [0, 1] and failing.state == ReplyState.FAILED
    assert not generator.advance() and generator.advance() and other.tokens == [2] * 5


@pytest.mark.simulator
@pytest.mark.parametrize("sm", [75, 120])
def test_the_generators_kernels_assemble_and_do_not_spill(tmp_path, sm):
    """The simulated driver's binaries are PTX, and so the cache has it."""
    folder = write_markov_model(tmp_path / "model", np.zeros([1, 262_144], np.float16))
    code = f"from onnxruntime_ep_kiln import native; native.Generator({str(folder)!r})"
    run_python(code, KILN_SIMULATE=f"sm_{sm}", KILN_CACHE_DIR=str(tmp_path / "cache"))
    cached = b"".join(file.read_bytes() for file in (tmp_path / "cache").rglob("*.kiln"))
    kernels = re.findall(rb"\.version [^(]*\.entry kiln_(?:copy|feed|score|choose).*?\n}", cached, re.DOTALL)
    assert len(kernels) == 4
    for text in kernels:
        (tmp_path / "kernel.ptx").write_bytes(text)
        report = run_program("ptxas", "-c", "-v", f"-arch=sm_{sm}", "kernel.ptx", "-o", "kernel.cubin", cwd=tmp_path)
        assert " 0 bytes spill stores" in report.stderr
