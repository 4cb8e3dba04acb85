"""Speculative decoding."""

import json
import shutil

import numpy as np
import pytest

from onnxruntime_ep_kiln.native import KilnError, ReplyState, Speculation
from support import engines, random
from support.generation import (
    Counting,
    assert_drawn_from,
    assert_follows_the_model,
    chances_of,
    finish,
    only,
    open_generator,
    prompt,
    reference_of,
    say,
    scores_of,
    transitions,
)
from support.language_models import built_smol, write_markov_model

FEW = [10, 20, 30]  # with so few tokens allowed, any draft is often right and often wrong


def speculating(model, **settings):
    return open_generator(model, Speculation.AUTO, **{"always_speculate": True, "draft_tokens": 3, **settings})


def assert_some_guesses_were_right_and_some_wrong(generator):
    counts = generator.statistics()
    assert 0 < counts["guesses_accepted"] < counts["guesses"]


@pytest.mark.parametrize("source", ["ngrams", "draft", "head"])
def test_a_batch_that_speculates_follows_the_model(folder_of, family, source):
    folder = folder_of(family, with_head=True) if source == "head" else folder_of(family)
    generator = speculating(folder, conversations=3, draft=folder_of(family, seed=5) if source == "draft" else None)
    assert generator.speculation == (Speculation.NGRAMS if source == "ngrams" else Speculation.DRAFT)
    for number, conversation in enumerate(generator):
        conversation.tokens = prompt(2 + number, number) + FEW * 2
        conversation.reply(3 if number == 1 else 14, allowed_tokens=FEW, temperature=1.5, seed=number, end_tokens=[])
    finish(generator)
    say(generator[1], 3, allowed_tokens=FEW, temperature=1.5, seed=1)
    for number, conversation in enumerate(generator):
        assert_follows_the_model(folder, conversation, 6 if number == 1 else 14, FEW, temperature=1.5)
    assert_some_guesses_were_right_and_some_wrong(generator)


def rounds_of(generator, count, **settings):
    """How many tokens each round gives."""
    generator[0].reply(count, end_tokens=[], **settings)
    lengths = [generator[0].length]
    while generator[0].state == ReplyState.UNDER_WAY:
        generator.advance()
        lengths.append(generator[0].length)
    return np.diff(lengths).tolist()


def expected_rounds(tokens, length, guess):
    """`guess` gives the next three tokens after so many."""
    rounds = []
    while length < len(tokens):
        right = [a == b for a, b in zip(guess(length), tokens[length:-1])]
        rounds.append([*right, False].index(False) + 1)
        length += rounds[-1]
    return rounds


@pytest.mark.parametrize("draft_family", ["attention", "hybrid"])
def test_a_draft_guesses_what_it_would_say_itself(folder_of, tiny_model, draft_family):
    draft = folder_of(draft_family, seed=5)
    generator = speculating(tiny_model, draft=draft, prompt_chunk=16)
    generator[0].tokens = prompt(20)
    say(generator[0], 1)
    rounds, tokens = rounds_of(generator, 24, allowed_tokens=FEW[:2]), generator[0].tokens
    guesses = only(FEW[:2], reference_of(draft).logits(tokens)).argmax(1)  # as far as they are right
    assert rounds == expected_rounds(tokens, 21, lambda length: guesses[length - 1 :][:3]) and len(set(rounds)) > 2
    assert_follows_the_model(tiny_model, generator[0], 24, FEW[:2])


@pytest.mark.parametrize("from_engines", [False, True])
def test_a_head_guesses_from_the_models_hidden_states_and_then_from_its_own(folder_of, from_engines):
    folder = folder_of("attention", with_head=True)
    if from_engines:
        model, draft = (engines.build(folder / name, kiln_precision="auto") for name in ("model.onnx", "mtp.onnx"))
        generator = speculating(engines.load(model), draft=engines.load(draft))
    else:
        generator = speculating(folder, prompt_chunk=16)
    generator[0].tokens = prompt(20)
    say(generator[0], 1)
    rounds, tokens = rounds_of(generator, 24, allowed_tokens=FEW[:2]), generator[0].tokens
    true_states, head = reference_of(folder).output("hidden_states", tokens), reference_of(folder, "mtp.onnx")

    def guess(length):
        ids, states = tokens[1:length], true_states[: length - 1]
        for _ in range(3):
            logits, own = (
                head.output(name, ids, hidden_states=states[None]) for name in ("logits", "hidden_states_out")
            )
            ids, states = [*ids, only(FEW[:2], logits[-1]).argmax()], np.vstack([states, own[-1]])
        return ids[-3:]

    assert rounds == expected_rounds(tokens, 21, guess) and len(set(rounds)) > 2


def test_a_seed_gives_the_same_text_with_any_speculation(tmp_path):
    """Penalties count the guesses before a token, and the reply may end among them."""
    table = random([5, 5])
    model, draft = write_markov_model(tmp_path / "model", table), write_markov_model(tmp_path / "draft", table * 0.5)
    replies = []
    for generator in (open_generator(model), speculating(model), speculating(model, draft=draft, draft_tokens=15)):
        generator[0].tokens = [0]
        replies.append(say(generator[0], 50, temperature=1, top_p=0.9, frequency_penalty=0.5, penalty_window=3, seed=3))
        replies[-1] += generator[0].stream(temperature=1, seed=3, end_tokens=[4])
        replies[-1] += say(generator[0], None)  # up to the capacity
    assert replies[0] == replies[1] == replies[2]
    assert_some_guesses_were_right_and_some_wrong(generator)


@pytest.mark.parametrize("with_draft", [False, True])
def test_speculation_leaves_the_distribution_as_it_is(tmp_path, with_draft):
    table, settings = random([4, 4], scale=0.6), {"temperature": 1, "top_k": 3}
    draft = write_markov_model(tmp_path / "draft", random([4, 4], seed=1, scale=2.0)) if with_draft else None
    generator = speculating(write_markov_model(tmp_path / "model", table), draft=draft, conversations=8, capacity=201)
    chances = np.array([chances_of(row.astype(np.float64), **settings) for row in table])
    assert_drawn_from(transitions(generator, 4, 200, **settings), chances)
    assert generator.statistics()["guesses_accepted"] > 300
    assert_some_guesses_were_right_and_some_wrong(generator)


def test_it_stops_guessing_where_guesses_fail_and_starts_again_where_they_hold(tmp_path):
    """The draft knows only the cycle of the tokens from 8 on. With `kiln_deterministic`, no time is measured."""
    successors = [*range(1, 8), 0, *range(9, 16), 8]
    table = np.eye(16, dtype=np.float32)[successors]
    model = write_markov_model(tmp_path / "model", np.vstack([table] * 64))
    draft = write_markov_model(tmp_path / "draft", np.vstack([table[8:]] * 2))
    generator = open_generator(model, Speculation.AUTO, draft=draft, capacity=600, options={"kiln_deterministic": True})
    generator[0].tokens = [0]
    say(generator[0], 60)
    counts = Counting(generator)
    say(generator[0], 120)
    assert 0 < counts["draft_runs"] < 0.12 * 120 and counts["guesses_accepted"] == 0
    generator[0].append([8])
    say(generator[0], 40)
    counts = Counting(generator)
    assert say(generator[0], 64) == [*range(9, 16), 8] * 8 and counts["rounds"] < 20


def test_ngrams_guess_only_what_has_occurred(tmp_path):
    model = write_markov_model(tmp_path, np.roll(np.eye(30, dtype=np.float32), 1, axis=1))
    generator = open_generator(model, Speculation.NGRAMS, options={"kiln_deterministic": True})
    generator[0].tokens = [0]
    assert say(generator[0], 30) == [*range(1, 30), 0] and generator.statistics()["guesses"] == 0
    counts = Counting(generator)
    assert say(generator[0], 30) == [*range(1, 30), 0] and counts["rounds"] < 8


def test_leaving_a_stream_drops_the_tokens_that_it_has_not_given(tmp_path):
    conversation = speculating(write_markov_model(tmp_path, np.eye(4, dtype=np.float32)))[0]
    conversation.tokens = [1, 1, 1]
    left, forgotten = conversation.stream(9), conversation.stream(9)
    assert next(left) == 1 and conversation.length > 4
    left.close()
    assert conversation.tokens == [1] * 4
    next(forgotten)
    conversation.tokens = [2]
    conversation.reply(9)
    forgotten.close()
    assert conversation.state == ReplyState.UNDER_WAY


def test_cancelling_among_guesses_takes_both_models_back(folder_of):
    folder = folder_of("hybrid")
    generator = speculating(folder, draft=folder, prompt_chunk=16, draft_tokens=2)
    generator.prepare()
    generator[0].tokens = prompt(5)
    for steps in (10, 30, 55):
        say(generator[0], 1)
        tokens = generator[0].tokens
        generator[0].reply(6, end_tokens=[])
        for _ in range(steps):
            generator.step(0)
        generator[0].cancel()
        assert generator.synchronize() and generator[0].tokens == tokens
        counts = Counting(generator)
        say(generator[0], 4)
        assert counts["guesses_accepted"] == counts["guesses"] > 0
        assert_follows_the_model(folder, generator[0], 5)


def test_a_draft_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    with pytest.raises(KilnError, match="the draft has another vocabulary: 50 tokens, and the model has 97"):
        speculating(tiny_model, draft=write_markov_model(tmp_path / "small", random([1, 50])))
    file = shutil.copytree(tiny_model, tmp_path / "swapped") / "tokenizer.json"
    content = json.loads(file.read_text())
    numbers = content["model"]["vocab"]
    numbers["A"], numbers["B"] = numbers["B"], numbers["A"]
    file.write_text(json.dumps(content))
    with pytest.raises(KilnError, match="another vocabulary: .*tokenizer.json does not give 'A' the number 32"):
        speculating(tiny_model, draft=file.parent)
    with pytest.raises(KilnError, match="speculation is set not to use one"):
        open_generator(tiny_model, Speculation.NGRAMS, draft=tiny_model)


@pytest.mark.full
def test_with_real_weights_greedy_speculation_gives_the_greedy_text(tmp_path_factory):
    folder = built_smol("cuda-int4", tmp_path_factory)
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    replies = []
    for generator in (open_generator(folder), speculating(folder)):
        generator[0].tokens = tokenizer.encode("red cat, red dog, red cat,").ids
        replies.append(say(generator[0], 8))
        assert_follows_the_model(folder, generator[0], 8, margin=0.1)
    print(f"\n{tokenizer.decode(replies[1])!r}: {generator.statistics()}")
    assert replies[0] == replies[1] and generator.statistics()["guesses_accepted"] > 0


@pytest.mark.parametrize("weights", ["seeded", pytest.param("real", marks=[pytest.mark.full, pytest.mark.gpu])])
def test_two_tokens_of_one_run_have_the_models_joint_distribution(tiny_model, tmp_path_factory, weights):
    folder = built_smol("cuda-int4", tmp_path_factory) if weights == "real" else tiny_model
    settings, start = {"allowed_tokens": FEW, "temperature": 6}, (FEW * 3)[:-1]
    logits = [reference_of(folder).logits([*start, first])[-2:] for first in FEW]
    chances = np.array([[chances_of(scores_of(row, start, **settings))[FEW] for row in rows] for rows in logits])
    generator, counts = speculating(folder), np.zeros([3, 3])
    for seed in range(4000 if weights == "real" else 150):
        generator[0].tokens = start
        counts[tuple(FEW.index(token) for token in say(generator[0], 2, seed=seed, **settings))] += 1
    assert_drawn_from(counts.reshape(1, -1), (chances[0, 0, :, None] * chances[:, 1]).reshape(1, -1))
    assert_some_guesses_were_right_and_some_wrong(generator)
