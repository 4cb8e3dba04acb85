"""The chat sample."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from support import assert_close, run_python
from support.language_models import Reference, built_smol

pytest.importorskip("jinja2")
pytest.importorskip("tokenizers", minversion="1")

from samples import chat  # noqa: E402

GREEDY = chat.Sampling(temperature=0)


@pytest.fixture(scope="module")
def model(tiny_model):
    return chat.LanguageModel(tiny_model)


def say(conversation, text, most_tokens=5):
    return "".join(conversation.reply(text, GREEDY, most_tokens))


def assert_last_reply_follows_the_history(folder, model, conversation):
    *earlier, reply = conversation.messages
    Reference(folder).assert_greedy(model.prompt(earlier), model.tokenizer.encode(reply["content"]).ids)


def test_the_cache_runs_only_what_it_lacks(tiny_model, model, monkeypatch):
    monkeypatch.setattr(chat, "PROMPT_CHUNK", 8)
    cache, tokens = chat.Cache(model, 32), list(range(20))
    for prompt, runs in [(tokens, 4), (tokens, 1), ([*tokens, 5, 6, 7], 2), ([*tokens[:9], 1], 1)]:
        before = kiln.statistics(model.session)[0]["runs"]
        assert_close(cache.logits_after(prompt, threading.Event()), Reference(tiny_model).logits(prompt)[-1], 1e-2)
        assert kiln.statistics(model.session)[0]["runs"] - before == runs


def test_two_conversations_share_the_weights_and_nothing_else(tiny_model, model):
    weight_bytes = kiln.statistics(model.session)[0]["weight_bytes"]
    conversations = [chat.Conversation(model, 64) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for texts in [["Hello there", "Hi"], ["Go on", "Why not?"]]:
            first, second = pool.map(say, conversations, texts)
            assert first != second
            for conversation in conversations:
                assert_last_reply_follows_the_history(tiny_model, model, conversation)
    assert kiln.statistics(model.session)[0]["weight_bytes"] == weight_bytes


def test_a_cancelled_reply_stays_in_the_history_and_the_next_follows_it(tiny_model, model):
    conversation, pieces = chat.Conversation(model, 64), []
    for piece in conversation.reply("Hello there", GREEDY, 20):
        pieces.append(piece)
        if len(pieces) == 2:
            conversation.cancel()
    assert len(pieces) == 2 and conversation.messages[-1]["content"] == "".join(pieces)
    say(conversation, "Go on")
    assert_last_reply_follows_the_history(tiny_model, model, conversation)


def test_a_long_prompt_can_be_cancelled(model):
    cancelled, cache = threading.Event(), chat.Cache(model, 32)
    cancelled.set()
    assert cache.logits_after([1, 2, 3], cancelled) is None and not cache.tokens


def test_a_full_conversation_forgets_its_oldest_turns_and_refuses_what_cannot_fit(tiny_model, model):
    conversation = chat.Conversation(model, 40)
    for text in ("First", "Second", "Third"):
        say(conversation, text)
    assert [message["content"] for message in conversation.messages[::2]] == ["Second", "Third"]
    with pytest.raises(ValueError, match="takes 45 tokens, and only 35 fit"):
        say(conversation, "x" * 40)
    assert_last_reply_follows_the_history(tiny_model, model, conversation)
    say(conversation, "Go on and on", most_tokens=1000)
    assert len(conversation.cache.tokens) <= 40


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (chat.Sampling(1, 0, 1), [0.1, 0.4, 0.2, 0.3]),
        (chat.Sampling(0.5, 9, 1), np.array([1, 16, 4, 9]) / 30),
        (chat.Sampling(1, 2, 1), [0, 4 / 7, 0, 3 / 7]),
        (chat.Sampling(1, 0, 0.8), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_sampling(sampling, expected):
    random, logits = np.random.default_rng(0), np.log([0.1, 0.4, 0.2, 0.3])
    shares = np.bincount([sampling.choose(logits, random) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert (shares > 0).tolist() == [share > 0 for share in expected]


def run_command(arguments, typed):
    code = f"""
        import io, sys
        from samples import chat
        sys.argv, sys.stdin = ["chat.py", *{list(map(str, arguments))!r}], io.StringIO({typed!r})
        chat.main()
    """
    return run_python(code).stdout


def test_the_command_switches_between_conversations(tiny_model, model):
    output = run_command(
        [tiny_model, "--temperature", "0", "--max-tokens", "5"], "Hi\n\n/switch other one\nHi\n/quit\nHi"
    )
    reply = say(chat.Conversation(model, 2048), "Hi")
    assert output == f"main> {reply}\nmain> main> other one> {reply}\nother one> "


def test_the_command_names_a_folder_without_a_model(tmp_path):
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, chat.__file__, tmp_path], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 2 and f"{tmp_path} has no genai_config.json" in done.stderr


@pytest.mark.full
def test_a_real_model_answers(tmp_path_factory):
    folder = built_smol("cuda-int4", tmp_path_factory)
    options = ["--system", "Be brief.", "--temperature", "0", "--max-tokens", "8", "--context", "64"]
    assert "Paris" in run_command([folder, *options], "Capital of France?")
