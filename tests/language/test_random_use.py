"""Random calls on a generator, after which every token that it has made must still be the model's."""

import numpy as np
import pytest

from onnxruntime_ep_kiln.native import ReplyState, Speculation
from support.generation import finish, log_softmax, only, open_generator, reference_of

ALLOWED, TEMPERATURE, CAPACITY = [10, 20, 30], 1.5, 96


def change(generator, conversation, random):
    tokens = conversation.tokens
    match random.integers(5):
        case 0:
            conversation.cancel()
        case 1:
            conversation.rewind(max(len(tokens) - int(random.geometric(0.1)), 0))
        case 2:
            shared = generator[random.integers(len(generator))].tokens
            conversation.tokens = shared[: random.integers(len(shared) // 2, len(shared) + 1)]
        case _:
            conversation.append(random.choice([*ALLOWED, 1], random.geometric(0.1))[: CAPACITY - len(tokens)])


def assert_made_tokens_are_the_models(folder, conversation):
    tokens, found = np.array(conversation.tokens), np.array(conversation.log_probabilities)
    if (made := np.flatnonzero(~np.isnan(found))).size:
        expected = log_softmax(only(ALLOWED, reference_of(folder).logits(tokens)) / TEMPERATURE)
        np.testing.assert_allclose(found[made], expected[made - 1, tokens[made]], atol=0.03)


@pytest.mark.parametrize("calls", [60, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("is_forced", [True, False], ids=["always-guessing", "by-the-policy"])
@pytest.mark.parametrize(
    ("family", "source"), [("attention", "head"), ("window", "ngrams"), ("hybrid", "head"), ("hybrid", "draft")]
)
def test_random_calls(folder_of, family, source, is_forced, calls):
    folder, random = folder_of(family, with_head=source == "head"), np.random.default_rng(calls)
    draft = folder_of(family, seed=5) if source == "draft" else None
    sizes = {"conversations": 3, "capacity": CAPACITY, "prompt_chunk": 16, "draft_tokens": 3}
    generator = open_generator(folder, Speculation.AUTO, draft=draft, always_speculate=is_forced, **sizes)
    generator.prepare()
    for _ in range(calls):
        conversation = generator[random.integers(len(generator))]
        if random.random() < 0.4:
            assert_made_tokens_are_the_models(folder, conversation)
            change(generator, conversation, random)
        if conversation.state != ReplyState.UNDER_WAY and 0 < conversation.length < CAPACITY and random.random() < 0.7:
            count = min(random.integers(12), CAPACITY - conversation.length)
            ends = [] if is_forced or count % 2 else ALLOWED[:1]
            conversation.reply(count, allowed_tokens=ALLOWED, temperature=TEMPERATURE, end_tokens=ends, seed=int(count))
        if random.random() < 0.5:
            generator.advance()
        for _ in range(random.integers(12 if is_forced else 2)):
            generator.step(0)
    finish(generator)
    for conversation in generator:
        assert_made_tokens_are_the_models(folder, conversation)
    assert generator.statistics()["guesses_accepted" if is_forced else "tokens_generated"] > 0
