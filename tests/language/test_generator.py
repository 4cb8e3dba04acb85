"""Conversations: their caches and states, batches, slices and cancelling."""

import ctypes
import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import onnxruntime_ep_kiln as kiln
from onnxruntime_ep_kiln.native import Generator, KilnError, ReplyState, Speculation
from support import cuda, engines
from support.generation import (
    CAPACITY,
    GENERIC,
    Counting,
    assert_follows_the_model,
    finish,
    open_generator,
    prompt,
    say,
)
from support.language_models import CONTEXT, edited, shorten_rotary_tables, write_tiny_model


def test_a_reply_follows_a_prompt_that_is_read_in_chunks(folder_of, family):
    generator = open_generator(folder_of(family), prompt_chunk=16)
    conversation = generator[0]
    conversation.tokens = prompt(37)
    reply = say(conversation, 20)
    assert conversation.tokens == prompt(37) + reply and conversation.state == ReplyState.AT_LIMIT
    assert np.isnan(conversation.log_probabilities[:37]).all()
    assert_follows_the_model(folder_of(family), conversation, 20)
    assert generator.statistics()["tokens_read"] == 37 + 19


@pytest.mark.simulator
def test_a_plain_token_adds_three_launches_to_the_models_graph(tmp_path):
    generator = open_generator(write_tiny_model(tmp_path))
    conversation = generator[0]
    conversation.tokens = prompt(5)
    conversation.reply(20, end_tokens=[])
    while conversation.length < 15:
        generator.advance()
    cuda.reset_counts()
    finish(generator)
    assert cuda.calls("cuGraphLaunch") == 9  # the tenth was queued ahead
    assert cuda.calls("cuLaunchKernelEx") == 3 * 9
    assert_follows_the_model(tmp_path, conversation, 20)


def test_a_new_turn_reads_only_what_is_new(folder_of, family):
    generator = open_generator(folder_of(family))
    conversation = generator[0]
    conversation.tokens = prompt(24)
    say(conversation, 3)
    counts = Counting(generator)
    conversation.tokens += prompt(5, seed=1)
    say(conversation, 3)
    assert counts["tokens_read"] == 1 + 5 + 2
    assert_follows_the_model(folder_of(family), conversation, 3)


def test_rewinding_goes_back_to_a_row_of_the_cache_or_to_a_checkpoint(folder_of, family):
    generator = open_generator(folder_of(family))
    conversation = generator[0]
    for seed in (0, 1):
        conversation.append(prompt(24, seed))
        reply = say(conversation, 3)
    # The turns have 24 and 51 tokens, and their checkpoints 16 fewer.
    for length, checkpoint in [(51, 35), (30, 8), (5, 0)]:
        counts = Counting(generator)
        conversation.rewind(length)
        assert say(conversation, 3) == reply or length != 51
        assert_follows_the_model(folder_of(family), conversation, 3)
        assert counts["tokens_read"] == 2 + (1 if family == "attention" else length - checkpoint)


def test_a_window_gets_a_short_cache_only_where_that_saves_memory(folder_of):
    def saved_bytes(capacity):
        whole, window = (open_generator(folder_of(name), capacity=capacity) for name in ("attention", "window"))
        return whole.statistics()["memory_bytes"] - window.statistics()["memory_bytes"]

    assert saved_bytes(64) == 0 and saved_bytes(512) == 128 * (512 - 4 * 22)


def test_conversations_share_runs_and_idle_ones_between_them_are_unharmed(folder_of, family):
    generator = open_generator(folder_of(family), conversations=4)
    for number, conversation in enumerate(generator):
        conversation.tokens = prompt(3 + 4 * number, number)
        conversation.reply(6 if number in (0, 3) else 1 + number, end_tokens=[])
    finish(generator)
    assert generator.statistics()["model_runs"] == 4 + 5
    for number in (1, 2):
        say(generator[number], 5 - number)
    for conversation in generator:
        assert_follows_the_model(folder_of(family), conversation, 6)


def test_a_conversation_takes_over_the_prefix_that_another_has_read(folder_of, family):
    generator = open_generator(folder_of(family), conversations=2)
    first, second = generator
    first.tokens = system = prompt(40)
    assert say(first, 0) == [] and first.state == ReplyState.AT_LIMIT
    for seed, conversation in enumerate([second, first]):
        counts = Counting(generator)
        conversation.tokens = system + prompt(4, seed + 1)
        say(conversation, 3)
        assert counts["tokens_read"] == 1 + 4 + 2
        assert_follows_the_model(folder_of(family), conversation, 3)


def test_threads_stream_at_once(tiny_model):
    generator = open_generator(tiny_model, conversations=2)
    for number, conversation in enumerate(generator):
        conversation.tokens = prompt(5, number)
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda conversation: say(conversation, 6), generator))
    for conversation, reply in zip(generator, replies):
        assert conversation.tokens[5:] == reply
        assert_follows_the_model(tiny_model, conversation, 6)


def test_a_reply_ends_at_an_end_token_or_at_the_capacity(tiny_model):
    conversation = open_generator(tiny_model, capacity=10)[0]
    conversation.tokens = prompt(5)
    whole = say(conversation, None)
    assert len(whole) == 5 and conversation.state == ReplyState.FULL
    conversation.rewind(5)
    assert list(conversation.stream(end_tokens=[whole[2]])) == whole[: whole.index(whole[2]) + 1]
    assert conversation.state == ReplyState.ENDED
    end_of_text = conversation._generator.vocabulary - 1
    assert list(conversation.stream(allowed_tokens=[end_of_text])) == [end_of_text]


def test_an_engine_serves_as_well_as_its_folder(folder_of):
    folder = folder_of("hybrid")
    conversation = open_generator(engines.load(engines.build(folder / "model.onnx", kiln_precision="auto")))[0]
    conversation.tokens = prompt(7)
    say(conversation, 4)
    assert_follows_the_model(folder, conversation, 4)


def test_a_model_that_keeps_a_window_of_states_runs_with_one(folder_of, tmp_path):
    def keep_four(graph):
        for node in graph.node:
            if node.op_type in ("CausalConvWithState", "LinearAttention"):
                node.attribute.append(onnx.helper.make_attribute("state_window", 4))
        for value in [*graph.input, *graph.output]:
            if value.name.endswith(("conv", "recurrent")):
                value.type.tensor_type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension(dim_value=4))

    conversation = open_generator(edited(folder_of("hybrid"), tmp_path / "four", keep_four))[0]
    conversation.tokens = prompt(7)
    say(conversation, 4)
    assert_follows_the_model(folder_of("hybrid"), conversation, 4)


def test_a_model_with_logits_for_its_last_token_alone_does_not_speculate(tiny_model, tmp_path):
    def prune(graph):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
        graph.node.insert(-1, onnx.helper.make_node("Gather", ["last_norm", "last"], ["last_row"], axis=1))
        graph.node[-1].input[0], graph.output[0].type.tensor_type.shape.dim[1].dim_value = "last_row", 1

    folder = edited(tiny_model, tmp_path / "pruned", prune)
    generator = open_generator(folder, Speculation.AUTO)
    generator[0].tokens = prompt(7)
    say(generator[0], 3)
    assert generator.speculation == Speculation.OFF
    assert_follows_the_model(tiny_model, generator[0], 3)
    with pytest.raises(KilnError, match="without prune_lm_head"):
        open_generator(folder, Speculation.NGRAMS)


# ---- Slices, cancelling and failures


def step_until(generator, condition, milliseconds=0):
    steps = 0
    while not condition():
        generator.step(milliseconds)
        generator.synchronize()
        steps += 1
    return steps


def test_prepared_steps_fit_48_kib_and_compile_nothing(folder_of):
    folder, tag = folder_of("hybrid"), "sliced generator"
    options = {"nv_max_shared_mem_size": "48K", "kiln_tag": tag}
    guessing = {"speculation": Speculation.NGRAMS, "draft_tokens": 1, "always_speculate": True}
    generator = open_generator(folder, conversations=2, prompt_chunk=16, options=options, **guessing)
    with pytest.raises(KilnError, match="steps need prepare first"):
        generator.step(1)
    generator.prepare()
    (before,) = kiln.statistics(tag)
    for number, conversation in enumerate(generator):
        conversation.tokens = prompt(19 + number, number)
        conversation.reply(8, allowed_tokens=[1, 2], end_tokens=[])
    steps = step_until(generator, lambda: generator[0].length > 20)
    assert steps > 10 * generator.statistics()["rounds"]
    counts = Counting(generator)
    assert step_until(generator, generator.synchronize, 1e6) == counts["rounds"] and counts["guesses"] > 0
    for conversation in generator:
        assert_follows_the_model(folder, conversation, 8, allowed=[1, 2])
    (after,) = kiln.statistics(tag)
    assert after["largest_shared_bytes"] <= 48 << 10
    assert all(after[name] == before[name] for name in ("plans_compiled", "kernels_compiled", "scratch_bytes"))


def test_every_shape_that_a_generator_uses_fits_what_it_has_prepared(tmp_path):
    """With a long cache, attention is split among blocks, whose counters grow from one prepared plan to the next."""
    folder = write_tiny_model(tmp_path, ["attention"])
    change(folder / "genai_config.json", "model.context_length", 4096)
    generator = Generator(folder, conversations=5, always_speculate=True, draft_tokens=3, prompt_chunk=2048)
    generator.prepare()
    for batch, length in [*itertools.product(range(1, 6), [1, 3]), *itertools.product([1], range(4, 70))]:
        counts = Counting(generator)
        for conversation in list(generator)[:batch]:
            conversation.tokens = [1] * length
            conversation.reply(4)
        for _ in range(3):  # the third begins the model's run
            generator.step(0)
        for conversation in generator:
            conversation.cancel()
        assert generator.synchronize() and counts["model_runs"] > 0


def test_a_run_that_is_cancelled_at_any_kernel_leaves_the_conversation_as_it_was(folder_of, family):
    generator = open_generator(folder_of(family), prompt_chunk=16)
    generator.prepare()
    conversation = generator[0]
    conversation.tokens = prompt(20)
    say(conversation, 2)  # the window has then begun to slide
    conversation.reply(1, end_tokens=[])
    kernels = step_until(generator, lambda: conversation.state != ReplyState.UNDER_WAY)
    for steps in [*range(1, kernels, 4), kernels]:
        tokens = conversation.tokens
        conversation.reply(1, end_tokens=[])
        for _ in range(steps):
            generator.step(0)
        conversation.cancel()
        assert generator.synchronize() and conversation.tokens == tokens and conversation.state == ReplyState.CANCELLED
        say(conversation, 1)
        assert_follows_the_model(folder_of(family), conversation, 1)


def test_changing_one_conversation_of_a_running_batch_spares_the_other(folder_of):
    generator = open_generator(folder := folder_of("hybrid"), conversations=2, prompt_chunk=16)
    generator.prepare()
    for number, conversation in enumerate(generator):
        conversation.tokens = prompt(6, number)
        conversation.reply(5, end_tokens=[])
    generator.advance()
    for _ in range(8):
        generator.step(0)
    generator[0].tokens = prompt(4) + prompt(5, 2)
    say(generator[0], 5)
    for conversation in generator:
        assert_follows_the_model(folder, conversation, 5)


def test_another_thread_cancels(tiny_model):
    conversation = open_generator(tiny_model)[0]
    conversation.tokens, reply = prompt(3), []
    canceller = threading.Thread(target=conversation.cancel)
    for token in conversation.stream(CAPACITY - 3, end_tokens=[]):
        reply.append(token)
        if len(reply) == 2:
            canceller.start()
    canceller.join()
    assert conversation.state == ReplyState.CANCELLED and conversation.tokens[3:] == reply and len(reply) < CAPACITY - 3
    say(conversation, 2)
    assert_follows_the_model(tiny_model, conversation, len(reply) + 2)


def test_a_run_that_fails_on_the_gpu_leaves_the_conversation_as_it_was(folder_of, tmp_path):
    conversation = open_generator(edited(folder_of("hybrid"), tmp_path / "short", shorten_rotary_tables))[0]
    conversation.tokens = prompt(6)
    say(conversation, 2)
    conversation.append(prompt(12, 1))
    with pytest.raises(KilnError, match="beyond the cache, the rotary tables"):
        say(conversation, 2)
    assert conversation.length == 20 and conversation.state == ReplyState.FAILED
    conversation.rewind(10)
    say(conversation, 3)
    assert_follows_the_model(folder_of("hybrid"), conversation, 3)


# ---- Bad input


def test_bad_calls_are_named_and_change_nothing(folder_of):
    generator = open_generator(folder := folder_of("hybrid"), capacity=20, conversations=2)
    conversation = generator[0]
    conversation.tokens = prompt(5)
    conversation.reply(4, end_tokens=[])
    generator.advance()
    tokens = conversation.tokens
    generator[1].tokens = [1] * 19
    beyond = np.array([0, 0, 0, 0xFFFF_FFFE], np.uint32)
    for call, cause in [
        (lambda: conversation.append([1] * 15), "would have 21 tokens, which outgrows its capacity of 20"),
        (lambda: setattr(conversation, "tokens", [1] * 21), "would have 21 tokens"),
        (lambda: conversation.append([1, 97]), "token 1 is 97, which is outside the vocabulary of 97"),
        (lambda: setattr(conversation, "tokens", [-1]), "token 0 is -1"),
        (lambda: conversation.append([2**32 + 1]), "does not fit 32 bits"),
        (lambda: conversation.rewind(7), "has 6 tokens, so it cannot keep 7"),
        (lambda: conversation.rewind(-1), "cannot keep -1"),
        (lambda: conversation.reply(1), "still replying"),
        (lambda: generator[1].reply(2), "has 19 tokens, and a reply of 2 outgrows its capacity of 20"),
        (lambda: generator[1].reply(-2), "max_tokens is -2"),
        (lambda: generator[1].reply(allowed_tokens=[]), "the mask allows no token"),
        (lambda: generator[1].reply(allowed_mask=beyond), "the mask allows no token"),
        (lambda: generator[1].reply(allowed_mask=b""), "allows no token"),
        (lambda: generator[1].reply(allowed_mask=beyond[1:]), "has 3 words of 32 bits, and a vocabulary of 97 needs 4"),
        (lambda: generator[1].reply(allowed_tokens=[97]), "allowed token 97 is outside"),
        (lambda: generator[1].reply(end_tokens=[97]), "end token 0 is 97"),
        (lambda: generator[1].reply(temperature=-1), "temperature is -1"),
        (lambda: generator[1].reply(temperature=np.nan), "temperature is nan"),
        (lambda: generator[1].reply(top_p=0), "top_p is 0"),
        (lambda: generator[1].reply(top_k=-1), "top_k is -1"),
        (lambda: generator[1].reply(min_p=2), "min_p is 2"),
        (lambda: generator[1].reply(repetition_penalty=0), "repetition_penalty is 0"),
        (lambda: generator.step(-1), "a time budget must be 0 or more"),
    ]:
        with pytest.raises(KilnError, match=cause):
            call()
        assert conversation.tokens == tokens and generator[1].state == ReplyState.IDLE
    with pytest.raises(TypeError, match="token ids, not text"):
        conversation.append("Hello")
    with pytest.raises(TypeError, match="no setting 'temprature'"):
        generator[1].reply(temprature=1)
    with pytest.raises(IndexError, match="no conversation 2"):
        generator[2]
    generator[1].tokens = []
    with pytest.raises(KilnError, match="the conversation is empty"):
        generator[1].reply()
    finish(generator)
    assert_follows_the_model(folder, conversation, 4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"capacity": CONTEXT + 1}, "the capacity is 513, but the model takes at most 512 tokens"),
        ({"capacity": -5}, "the capacity is -5"),
        ({"conversations": 0}, "conversations is 0"),
        ({"conversations": 1000}, "the number of conversations is 1000"),
        ({"prompt_chunk": 3}, "prompt_chunk is 3, and must be from 16"),
        ({"draft_tokens": 16}, "draft_tokens is 16, and must be from 1 to 15"),
        ({"speculation": Speculation.DRAFT}, "needs a draft model"),
        ({"options": {"kiln_memory_budget": "200000", **GENERIC}, "conversations": 64}, "out of memory"),
    ],
)
def test_bad_settings_are_named(tiny_model, settings, cause):
    with pytest.raises(KilnError, match=cause):
        Generator(tiny_model, **settings)


def test_a_model_that_is_no_such_decoder_is_refused(tiny_model, tmp_path):
    with pytest.raises(KilnError, match="the model has no input 'input_ids'"):
        Generator(engines.load(engines.build(engines.small_net())), speculation=Speculation.OFF)
    one_at_a_time = edited(
        tiny_model,
        tmp_path / "one",
        lambda graph: setattr(graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 1),
    )
    with pytest.raises(KilnError, match="'input_ids' has a fixed batch of 1, and 2 conversations need a free one"):
        Generator(one_at_a_time, conversations=2)
    images = onnx.helper.make_tensor_value_info("image_features", onnx.TensorProto.FLOAT16, [None, 64])
    with pytest.raises(KilnError, match="cannot feed the input 'image_features'"):
        Generator(edited(tiny_model, tmp_path / "images", lambda graph: graph.input.append(images)))


def test_the_c_functions_refuse_what_python_never_passes(tiny_model):
    library, handle = ctypes.CDLL(kiln.get_library_path()), open_generator(tiny_model)._handle
    library.kiln_last_error.restype = ctypes.c_char_p
    unsized, made, one = ctypes.create_string_buffer(256), ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1)
    for function, arguments, cause in [
        ("open", (None, None, None, made), "'folder' is null"),
        ("open", (bytes(tiny_model), None, unsized, made), "struct_size of 'settings' is 0"),
        ("describe", (handle, unsized), "struct_size of 'info' is 0"),
        ("reply", (handle, 0, unsized), "struct_size of 'reply' is 0"),
        ("append", (handle, 0, None, one), "'tokens' is null"),
        ("append", (handle, 1, unsized, one), "there is no conversation 1"),
        ("cancel", (handle, -1), "there is no conversation -1"),
        ("read", (handle, 0, one, one, None, None, None), "'status' is null"),
        ("advance", (None, None), "'generator' is null"),
    ]:
        assert getattr(library, f"kiln_generator_{function}")(*arguments) == 1
        assert cause in library.kiln_last_error().decode()


# ---- genai_config.json


@pytest.fixture
def config_file(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "modèle 1") / "genai_config.json"


def change(config_file, place, value):
    content = section = json.loads(config_file.read_text())
    *parents, key = place.split(".")
    for parent in parents:
        section = section.setdefault(parent, {})
    section[key] = value
    config_file.write_text(json.dumps(content))


def test_the_config_gives_the_defaults_however_it_is_saved(tiny_model, config_file):
    search = {"do_sample": True, "temperature": 2, "top_k": 5.0, "top_p": 0, "repetition_penalty": 1.5}
    change(config_file, "search", search)
    change(config_file, "model.eos_token_id", [3, 4])
    change(config_file, "model.context_length", 48)
    text = "// edited\n" + json.dumps(json.loads(config_file.read_text()), indent="\t")
    config_file.write_text(text, "utf-8-sig", newline="\r\n")
    generator, plain = Generator(config_file, options=GENERIC), open_generator(tiny_model)
    generator[0].tokens = plain[0].tokens = prompt(4)
    assert say(generator[0], 6, seed=1) == say(plain[0], 6, seed=1, temperature=2, top_k=5, repetition_penalty=1.5)
    assert list(generator[0].stream(allowed_tokens=[4])) == [4] and generator.capacity == 48


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("model", [], "model is an array, and must be an object"),
        ("model.decoder", None, "lacks model.decoder"),
        ("model.vocab_size", "97", 'model.vocab_size is "97", and must be a whole number'),
        ("model.vocab_size", 98, "vocab_size in genai_config.json is 98, but the model has logits for 97"),
        ("model.context_length", 1e30, "model.context_length is 1e"),
        ("model.eos_token_id", [1, 97], r"model.eos_token_id\[1\] is 97, and must be a whole number from 0 to 96"),
        ("model.decoder.filename", "other.onnx", "cannot read .*other.onnx"),
        ("model.decoder.filename", "../model.onnx", "is outside its folder"),
        ("model.decoder.head_size", 2.5, "head_size is 2.5"),
        ("model.decoder.inputs.input_ids", "ids", "the model has no input 'ids'"),
        ("model.decoder.inputs.past_key_names", "past", "must be a name with %d"),
        ("model.decoder.outputs.present_key_names", "key%d", "the model has no output 'key0'"),
        ("search.temperature", "0,7", 'search.temperature is "0,7", and must be a number'),
        ("search.top_p", 90, "search.top_p is 90, and must be above 0 and at most 1"),
        ("search.do_sample", "true", "must be true or false"),
    ],
)
def test_an_odd_entry_is_named(config_file, place, value, cause):
    change(config_file, place, value)
    with pytest.raises(KilnError, match=cause):
        Generator(config_file.parent)


def test_a_config_that_is_missing_or_no_json_is_named(config_file):
    text = config_file.read_text()
    for content, cause in [
        (b"", "is not JSON in UTF-8"),
        (text.encode("utf-16"), "is not JSON in UTF-8"),
        (b'{\n"model": {},\n}', "line 3, column 1"),
        (b"[" * 100_000 + b"]" * 100_000, "the content is an array"),
    ]:
        config_file.write_bytes(content)
        with pytest.raises(KilnError, match=f"genai_config.json.*{cause}"):
            Generator(config_file.parent)
    config_file.unlink()
    with pytest.raises(KilnError, match="modèle 1 has no genai_config.json"):
        Generator(config_file.parent)
