"""`advance` queues the next round before it knows this one's tokens. Whatever then happens, the text is right."""

import itertools
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from onnxruntime_ep_kiln.native import KilnError, ReplyState, Speculation
from support import cuda
from support.generation import Counting, assert_follows_the_model, finish, open_generator, prompt, say
from support.language_models import edited, shorten_rotary_tables, write_markov_model

SAMPLING = {"temperature": 1, "seed": 3, "repetition_penalty": 1.3}


def replying_ahead(generator, **settings):
    """The first conversation, with 35 of its reply's 44 tokens and one more queued. States do not run ahead sooner."""
    conversation = generator[0]
    conversation.tokens = prompt(9)
    counts = Counting(generator)
    conversation.reply(44, end_tokens=[], **settings)
    for length in range(10, 45):
        assert not generator.advance() and conversation.length == length
    assert counts["rounds"] == 36
    return conversation


def test_the_text_is_that_of_one_token_at_a_time(folder_of, family):
    generator = open_generator(folder_of(family))
    conversation = replying_ahead(generator, **SAMPLING)
    finish(generator)
    assert generator.statistics()["rounds"] == 44
    single = open_generator(folder_of(family))[0]
    single.tokens = prompt(9)
    for _ in range(44):
        say(single, 1, **SAMPLING)
    assert conversation.tokens == single.tokens


def test_the_run_that_has_read_an_end_token_serves_the_next_turn(folder_of, family):
    generator = open_generator(folder_of(family))
    conversation = generator[0]
    conversation.tokens = prompt(9)
    reply = say(conversation, 44, **SAMPLING)
    last = max(reply.index(token) for token in reply[:-1])
    assert last > 32
    conversation.rewind(9)
    assert list(conversation.stream(44, end_tokens=[reply[last]], **SAMPLING)) == reply[: last + 1]
    assert conversation.state == ReplyState.ENDED
    counts = Counting(generator)
    conversation.append(prompt(5, seed=1))
    conversation.reply(4, end_tokens=[])
    assert not generator.advance() and conversation.length == 9 + last + 1 + 5 + 1
    finish(generator)
    assert counts["tokens_read"] == 5 + 3
    assert_follows_the_model(folder_of(family), conversation, 4)


@pytest.mark.parametrize("kept", [44, 43, 4])
def test_the_queued_token_is_dropped_with_its_reply(folder_of, family, kept):
    generator = open_generator(folder_of(family))
    conversation = replying_ahead(generator)
    conversation.rewind(kept)
    assert generator.advance() and conversation.length == kept
    conversation.append(prompt(2, seed=1))
    say(conversation, 5)
    assert_follows_the_model(folder_of(family), conversation, 5)


def test_a_reply_that_begins_meanwhile_gets_a_token_from_the_next_call(folder_of, family):
    generator = open_generator(folder_of(family), conversations=2)
    first, second = replying_ahead(generator), generator[1]
    second.tokens = prompt(5, seed=1)
    second.reply(6, end_tokens=[])
    generator.advance()
    assert second.length == 6
    finish(generator)
    assert_follows_the_model(folder_of(family), first, 44)
    assert_follows_the_model(folder_of(family), second, 6)


def test_steps_take_over_from_it(tiny_model):
    generator = open_generator(tiny_model)
    conversation = replying_ahead(generator)
    generator.prepare(tune=False)
    while not generator.step(1):
        generator.synchronize()
    assert_follows_the_model(tiny_model, conversation, 44)


def test_guessing_starts_once_the_text_repeats(tmp_path):
    cycle = 30 * np.roll(np.eye(12, dtype=np.float32), 1, axis=1)
    generator = open_generator(
        write_markov_model(tmp_path, cycle), Speculation.NGRAMS, options={"kiln_deterministic": 1}
    )
    generator[0].tokens = [0]
    assert say(generator[0], 60) == [token % 12 for token in range(1, 61)]
    assert generator.statistics()["guesses_accepted"] > 30


def test_logits_that_give_no_token_spare_the_other_reply(tmp_path):
    table = 30 * np.eye(6, dtype=np.float32)[[1, 2, 3, 3, 5, 4]]
    table[3] = np.nan
    failing, other = generator = open_generator(write_markov_model(tmp_path, table), conversations=2)
    failing.tokens, other.tokens = [0], [4]
    other.reply(9)
    with pytest.raises(KilnError, match="in conversation 0, the logits"):
        say(failing, 9)
    assert failing.tokens == [0, 1, 2, 3]
    finish(generator)
    assert other.tokens == [4, 5] * 5


def test_a_run_that_fails_is_not_blamed_on_the_next_reply(folder_of, family, tmp_path):
    generator = open_generator(edited(folder_of(family), tmp_path / "short", partial(shorten_rotary_tables, rows=48)))
    conversation = replying_ahead(generator)
    with pytest.raises(KilnError, match="beyond the cache, the rotary tables"):
        finish(generator)
    assert conversation.length in (48, 49) and conversation.state == ReplyState.FAILED
    assert_follows_the_model(folder_of(family), conversation, 7)
    conversation.rewind(12)
    say(conversation, 3)
    assert_follows_the_model(folder_of(family), conversation, 3)


def test_a_fault_of_a_round_that_nobody_wants_fails_no_reply(tiny_model, tmp_path):
    generator = open_generator(edited(tiny_model, tmp_path / "short", shorten_rotary_tables))
    conversation = generator[0]
    conversation.tokens = prompt(9)
    conversation.reply(20, end_tokens=[])
    # The last of these reads the tables' last row, and the round after it may report its fault early.
    with suppress(KilnError):
        for _ in range(8):
            generator.advance()
    conversation.tokens = prompt(5, seed=1)
    say(conversation, 3)
    assert_follows_the_model(tiny_model, conversation, 3)


def test_a_short_reply_of_a_model_with_states_goes_on_for_nothing(folder_of):
    generator = open_generator(folder_of("hybrid"))
    generator[0].tokens = prompt(9)
    for _ in range(3):
        stream = generator[0].stream(40, end_tokens=[])
        assert len(list(itertools.islice(stream, 4))) == 4
        stream.close()
    assert generator.statistics()["tokens_read"] == 9 + 11


@pytest.mark.simulator
def test_a_lost_round_fails_every_reply(tiny_model):
    first, second = open_generator(tiny_model, conversations=2)
    first.tokens = second.tokens = prompt(5)
    with cuda.failing("cuEventQuery", 719):
        for conversation in (first, second):
            with pytest.raises(KilnError, match="cuEventQuery"):
                say(conversation, 3)
            assert conversation.state == ReplyState.FAILED
