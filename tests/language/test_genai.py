"""ONNX Runtime GenAI as Kiln's client."""

import importlib.metadata
import json

import onnxruntime as ort
import pytest
from packaging.requirements import Requirement

from support import assert_close, run_python
from support.language_models import Reference, built_smol

PROMPT = [39, 68, 75, 75, 78, 11, 94, 42]
ROUTES = {"host": ("KilnExecutionProvider",) * 2, "device": ("NvTensorRTRTXExecutionProvider", "NvTensorRtRtx")}
# GenAI registers providers with ONNX Runtime once in a process.
CLIENT = """
    import json
    import onnxruntime_genai as og
    import onnxruntime_ep_kiln as kiln

    og.register_execution_provider_library({registered!r}, kiln.get_library_path())
    config = og.Config({folder!r})
    config.clear_providers()
    config.append_provider({configured!r})
    model = og.Model(config)
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, **{search!r})
    generator = og.Generator(model, parameters)

    def generate(count):
        for _ in range(count):
            if not generator.is_done():
                generator.generate_next_token()
        # Asking for the logits also runs the last token, which GenAI would skip if more were appended.
        logits = [] if generator.is_done() else generator.get_logits().ravel().tolist()
        return generator.get_sequence(0).tolist(), logits
"""


def require_genai(packages):
    installed = [found for package in packages for found in importlib.metadata.distributions(name=package)]
    if not installed:
        pytest.skip(f"needs {packages[-1]}")
    for requirement in map(Requirement, installed[0].requires):
        if requirement.name.startswith("onnxruntime") and ort.__version__ not in requirement.specifier:
            pytest.skip(f"GenAI needs {requirement}")


def run_client(route, folder, code, **search):
    """`code` leaves its findings in `result`. Gives them, and the statistics of Kiln's one partition."""
    require_genai(["onnxruntime-genai-cuda"] + ["onnxruntime-genai"] * (route == "host"))
    registered, configured = ROUTES[route]
    start = CLIENT.format(registered=registered, configured=configured, folder=str(folder), search=search)
    output = run_python(f"{start}{code}\n    print(json.dumps([result, kiln.statistics()]))").stdout
    result, (counts,) = json.loads(output.splitlines()[-1])
    return result, counts


both_routes = pytest.mark.parametrize("route", ["host", pytest.param("device", marks=pytest.mark.gpu)])


@both_routes
@pytest.mark.parametrize("shares_buffer", [True, False])
def test_it_generates_continues_and_rewinds(tiny_model, route, shares_buffer):
    code = f"""
    generator.append_tokens({PROMPT})
    result = [generate(6)]
    generator.append_tokens({PROMPT[:3]})
    result.append(generate(4))
    generator.rewind_to(5)
    generator.append_tokens({PROMPT[:2]})
    result.append(generate(4))
    """
    sequences, counts = run_client(route, tiny_model, code, max_length=48, past_present_share_buffer=shares_buffer)
    assert [len(sequence) for sequence, _ in sequences] == [14, 21, 11] and counts["runs"] == 17
    reference = Reference(tiny_model)
    for (sequence, logits), generated in zip(sequences, [6, 4, 4]):
        reference.assert_greedy(sequence[:-generated], sequence[-generated:])
        assert_close(logits, reference.logits(sequence)[-1], 1e-2)


@pytest.mark.full
@both_routes
@pytest.mark.parametrize("build", ["cuda-int4", "rtx-int4"])
def test_a_real_model_answers_a_question(tmp_path_factory, route, build):
    folder = built_smol(build, tmp_path_factory)
    code = """
    tokenizer = og.Tokenizer(model)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Capital of France?"}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True))
    generator.append_tokens(prompt)
    answer = generate(8)[0][len(prompt):]
    result = prompt.tolist(), answer, tokenizer.decode(answer)
    """
    (prompt, answer, text), counts = run_client(route, folder, code, max_length=64)
    print(f"\n{route} route, {build}: {text!r} in {counts['runs']} runs and {counts['graph_launches']} graph launches")
    Reference(folder).assert_greedy(prompt, answer, margin=0.2)
    assert "Paris" in text


def test_the_calls_of_its_device_route(tiny_model):
    """That route needs the CUDA runtime, which the simulated driver cannot serve. These are the calls that it makes."""
    code = f"""
        import json, numpy as np, onnxruntime as ort, onnxruntime_ep_kiln as kiln
        from support import Graph, cuda, empty_on_device, from_device
        from support.examples import run_options

        name = "NvTensorRTRTXExecutionProvider"
        ort.register_execution_provider_library(name, kiln.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == name][:1]

        def open_session(model, stream):
            options = ort.SessionOptions()
            options.add_session_config_entry("user_compute_stream", str(stream))
            entries = {{"user_compute_stream": str(stream), "enable_cuda_graph": "1"}}
            for kind, tokens, past in [("min", 1, 0), ("opt", 1, 256), ("max", 512, 512)]:
                shapes = [f"input_ids:1x{{tokens}},attention_mask:1x{{max(past, 1)}}"]
                shapes += [f"{{cache}}:1x2x{{past}}x16" for cache in caches]
                entries[f"nv_profile_{{kind}}_shapes"] = ",".join(shapes)
            for key, value in entries.items():
                options.add_session_config_entry(f"ep.{{name.lower()}}.{{key}}", value)
            options.add_provider_for_devices(devices, {{"enable_cuda_graph": "1"}})
            return ort.InferenceSession(model, options, enable_fallback=0)

        def on_gpu(array):
            return ort.OrtValue.ortvalue_from_numpy(array, "gpu", 0, vendor_id=0x10DE)

        caches = [f"past_key_values.{{layer}}.{{kind}}" for layer in (0, 1) for kind in ("key", "value")]
        with cuda.primary_context(), cuda.streams(1) as (stream,):
            g = Graph()
            allocating = open_session(g.model(g.Constant(value_float=1.0)).SerializeToString(), stream)
            session = open_session({str(tiny_model / "model.onnx")!r}, stream)
            binding = session.io_binding()
            held = [on_gpu(np.zeros([1, 2, 32, 16], np.float16)) for _ in caches]
            for cache, value in zip(caches, held):
                binding.bind_ortvalue_input(cache, value)
                binding.bind_ortvalue_output(cache.replace("past_key_values", "present"), value)
            mask = on_gpu(np.zeros([1, 32], np.int64))
            binding.bind_ortvalue_input("attention_mask", mask)
            tokens = new = {PROMPT}
            for step in range(10):
                if step < 2:
                    ids, logits = on_gpu(np.array([new])), empty_on_device([1, len(new), 97], np.float16)
                    binding.bind_ortvalue_input("input_ids", ids)
                    binding.bind_ortvalue_output("logits", logits)
                ids.update_inplace(np.array([new]))
                mask.update_inplace((np.arange(32)[None] < len(tokens)).astype(np.int64))
                kiln.wait_until_settled()
                before = kiln.statistics()[-1]
                entries = {{"gpu_graph_id": "7" if step else "-1", "disable_synchronize_execution_providers": "1"}}
                session.run_with_iobinding(binding, run_options(entries))
                cuda.synchronize(stream)
                new = [int(from_device(logits)[0, -1].argmax())]
                tokens = tokens + new
            after = kiln.statistics()[-1]
            print(json.dumps([tokens, [after[key] - before[key] for key in ("graph_launches", "nodes_patched")]]))
            del binding, session, allocating
    """
    process = run_python(code)
    tokens, last_step = json.loads(process.stdout)
    Reference(tiny_model).assert_greedy(PROMPT, tokens[len(PROMPT) :])
    assert last_step == [1, 0] and "Kiln]" not in process.stderr
