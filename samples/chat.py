"""Chats with a language model from ONNX Runtime GenAI's model builder, using only ONNX Runtime, Kiln and the driver.

Ctrl-C stops a reply. "/switch NAME" goes to another conversation, and "/quit" or Ctrl-D leaves.
"""

import argparse
import json
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from tokenizers import Tokenizer

import onnxruntime_ep_kiln as kiln

NVIDIA = 0x10DE
PROMPT_CHUNK = 256  # Tokens in one run. This bounds the logits' memory, and how long cancelling takes.
FLOAT_TYPES = {"tensor(float16)": np.float16, "tensor(float)": np.float32}


def on_gpu(array: NDArray[Any]) -> onnxruntime.OrtValue:
    return onnxruntime.OrtValue.ortvalue_from_numpy(array, "gpu", 0, vendor_id=NVIDIA)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7  # 0 always takes the likeliest token.
    top_k: int = 40  # 0 sets no limit.
    top_p: float = 0.9

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise ValueError("the temperature and top-k must not be negative, and top-p must be above 0 and at most 1")

    def choose(self, logits: NDArray[Any], random: np.random.Generator) -> int:
        logits = logits.astype(np.float32)
        if self.temperature == 0:
            return int(logits.argmax())
        count = min(self.top_k or logits.size, logits.size)
        tokens = np.argpartition(-logits, count - 1)[:count]
        tokens = tokens[np.argsort(-logits[tokens])]
        chances = np.exp((logits[tokens] - logits[tokens[0]]).astype(np.float64) / self.temperature)
        chances = chances[: np.searchsorted(chances.cumsum(), self.top_p * chances.sum()) + 1]
        return int(random.choice(tokens[: chances.size], p=chances / chances.sum()))


class LanguageModel:
    """The weights, on the GPU once however many conversations use them, with their tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "genai_config.json").read_text("utf-8"))["model"]
        self.decoder = config["decoder"]
        self.context_length: int = config["context_length"]
        self.vocabulary_size: int = config["vocab_size"]
        self.end_tokens = set(np.ravel(config["eos_token_id"]).tolist())
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()

        settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
        template_file = folder / "chat_template.jinja"
        template = template_file.read_text("utf-8") if template_file.exists() else settings.get("chat_template")
        if not template:
            raise ValueError(f"{folder} has no chat template; build an instruction-tuned model")
        names: dict[str, Any] = {key: value for key, value in settings.items() if key.endswith("_token")}
        names["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        # A template is a program that came with the model, hence the sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._template = environment.from_string(template, globals=names)

        self.session = kiln.create_session(folder / self.decoder["filename"], {"device_id": 0})
        self.types = {value.name: value.type for value in self.session.get_inputs() + self.session.get_outputs()}

    def prompt(self, messages: list[dict[str, str]]) -> list[int]:
        text = self._template.render(messages=messages, add_generation_prompt=True)
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def float_type(self, name: str) -> type:
        if self.types[name] not in FLOAT_TYPES:
            raise ValueError(f"{name} is a {self.types[name]}, but this sample takes only fp16 and fp32")
        return FLOAT_TYPES[self.types[name]]


class Cache:
    """The keys and values of up to `capacity` tokens. They never leave the GPU.

    Past and present are one buffer and the mask keeps its length, so that every token's run has the same shapes and
    addresses, and replays one CUDA graph.
    """

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self.tokens: list[int] = []
        self.capacity = capacity
        self._model = model
        self._inputs, self._outputs = model.decoder["inputs"], model.decoder["outputs"]
        self._binding = model.session.io_binding()
        self._tensors: dict[str, onnxruntime.OrtValue] = {}  # A binding does not keep them alive.
        shape = [1, model.decoder["num_key_value_heads"], capacity, model.decoder["head_size"]]
        for layer in range(model.decoder["num_hidden_layers"]):
            for kind in ("key", "value"):
                past = self._inputs[f"past_{kind}_names"] % layer
                self._set_input(past, np.zeros(shape, model.float_type(past)))
                self._binding.bind_ortvalue_output(self._outputs[f"present_{kind}_names"] % layer, self._tensors[past])

    def logits_after(self, tokens: list[int], cancelled: threading.Event) -> NDArray[Any] | None:
        """Runs only what follows the part of `tokens` that is held already. None if that was cancelled."""
        held = 0
        while held < min(len(self.tokens), len(tokens) - 1) and self.tokens[held] == tokens[held]:
            held += 1
        del self.tokens[held:]
        # The last token runs alone, so that only its logits are copied to the host.
        for start in range(held, len(tokens) - 1, PROMPT_CHUNK):
            if cancelled.is_set():
                return None
            self._run(tokens[start : min(start + PROMPT_CHUNK, len(tokens) - 1)])
        return self.append(tokens[-1])

    def append(self, token: int) -> NDArray[Any]:
        return self._run([token]).numpy()[0, 0]

    def _run(self, tokens: list[int]) -> onnxruntime.OrtValue:
        start, end = len(self.tokens), len(self.tokens) + len(tokens)
        self._set_input(self._inputs["input_ids"], np.array([tokens], np.int64))
        self._set_input(self._inputs["attention_mask"], (np.arange(self.capacity)[None] < end).astype(np.int64))
        if self._inputs.get("position_ids") in self._model.types:
            self._set_input(self._inputs["position_ids"], np.arange(start, end, dtype=np.int64)[None])
        name, shape = self._outputs["logits"], [1, len(tokens), self._model.vocabulary_size]
        if not self._has(name, shape):
            self._tensors[name] = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
                shape, self._model.float_type(name), "gpu", 0, NVIDIA
            )
            self._binding.bind_ortvalue_output(name, self._tensors[name])
        self._model.session.run_with_iobinding(self._binding)
        self.tokens += tokens
        return self._tensors[name]

    def _has(self, name: str, shape: list[int]) -> bool:
        return name in self._tensors and self._tensors[name].shape() == shape

    def _set_input(self, name: str, array: NDArray[Any]) -> None:
        if self._has(name, list(array.shape)):
            self._tensors[name].update_inplace(array)
        else:
            self._tensors[name] = on_gpu(array)
            self._binding.bind_ortvalue_input(name, self._tensors[name])


class Conversation:
    """One history and its cache. Different conversations may reply on different threads at once."""

    def __init__(self, model: LanguageModel, capacity: int, system: str | None = None, seed: int | None = None) -> None:
        self.messages: list[dict[str, str]] = []
        self.cache = Cache(model, min(capacity, model.context_length))
        self._model = model
        self._system = [{"role": "system", "content": system}] if system else []
        self._random = np.random.default_rng(seed)
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        """Ends the reply that is under way, from any thread. What it has said stays in the history."""
        self._cancelled.set()

    def reply(self, text: str, sampling: Sampling, most_tokens: int) -> Iterator[str]:
        """The reply, piece by piece as it is made."""
        self._cancelled.clear()
        prompt = self._add_question(text, room=min(most_tokens, self.cache.capacity // 2))
        answer = {"role": "assistant", "content": ""}
        self.messages.append(answer)
        decoder = self._model.tokenizer.decode_stream()
        logits = self.cache.logits_after(prompt, self._cancelled)
        for count in range(1, most_tokens + 1):
            if logits is None or (token := sampling.choose(logits, self._random)) in self._model.end_tokens:
                return
            if piece := decoder.step(token):
                answer["content"] += piece
                yield piece
            if self._cancelled.is_set() or count == most_tokens or len(self.cache.tokens) == self.cache.capacity:
                return
            logits = self.cache.append(token)

    def _add_question(self, text: str, room: int) -> list[int]:
        """Gives the prompt, after forgetting as many of the oldest turns as it takes to leave room for the reply."""
        messages = [*self.messages, {"role": "user", "content": text}]
        while len(prompt := self._model.prompt(self._system + messages)) + room > self.cache.capacity:
            if len(messages) == 1:
                raise ValueError(f"this takes {len(prompt)} tokens, and only {self.cache.capacity - room} fit")
            del messages[:2]
        self.messages = messages
        return prompt


def print_reply(conversation: Conversation, text: str, sampling: Sampling, most_tokens: int) -> None:
    previous_handler = signal.signal(signal.SIGINT, lambda *_: conversation.cancel())
    try:
        for piece in conversation.reply(text, sampling, most_tokens):
            print(piece, end="", flush=True)
        print()
    except ValueError as error:
        print(f"Not sent: {error}.", file=sys.stderr)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path, help="the model builder's output, with genai_config.json")
    parser.add_argument("--system", help="the system message")
    parser.add_argument("--context", type=positive, default=2048, help="tokens that a conversation holds")
    parser.add_argument("--max-tokens", type=positive, default=256, help="of one reply")
    parser.add_argument("--temperature", type=float, default=Sampling.temperature, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=Sampling.top_k, help="choose among this many; 0 for all")
    parser.add_argument("--top-p", type=float, default=Sampling.top_p, help="and among those that make up this share")
    parser.add_argument("--seed", type=int, help="for replies that repeat")
    arguments = parser.parse_args()
    if not (arguments.folder / "genai_config.json").is_file():
        parser.error(f"{arguments.folder} has no genai_config.json; docs/language-models.md shows how to build a model")
    try:
        sampling = Sampling(arguments.temperature, arguments.top_k, arguments.top_p)
        model = LanguageModel(arguments.folder)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")

    conversations: dict[str, Conversation] = {}
    name = "main"
    while True:
        try:
            line = input(f"{name}> ").strip()
        except (EOFError, KeyboardInterrupt):
            return
        match line.split(maxsplit=1):
            case ["/quit"]:
                return
            case ["/switch", other]:
                name = other
            case ["/switch"]:
                print(f"Say which: /switch NAME. So far there are: {', '.join(conversations) or 'none'}.")
            case [_, *_]:
                if name not in conversations:
                    conversations[name] = Conversation(model, arguments.context, arguments.system, arguments.seed)
                print_reply(conversations[name], line, sampling, arguments.max_tokens)


if __name__ == "__main__":
    main()
