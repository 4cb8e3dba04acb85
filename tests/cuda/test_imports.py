"""A renderer's buffers, textures and semaphores, through the engine API."""

import gc
import itertools
import sys
from ctypes import c_int64, c_uint64, c_void_p

import numpy as np
import pytest

from onnxruntime_ep_kiln import native as trt
from onnxruntime_ep_kiln.native import _c
from support import Graph, assert_close, cuda, empty_on_device, from_device, graphics, random, to_device
from support.engines import build, context_of
from support.examples import affine, affine_model

pytestmark = [pytest.mark.simulator, pytest.mark.skipif(sys.platform != "linux", reason="shares file descriptors")]
WIDTH, HEIGHT = 37, 11
SCALE, BIAS = np.float32([2, 0.5, 1, 0.75]), np.float32([-1, 0.25, 0, 0.125])


@pytest.fixture
def joined():
    handle = graphics.join("vulkan", required=True)
    yield handle
    handle._finalizer()
    gc.collect()


def texture(form, seed=0):
    shape = [HEIGHT, WIDTH, 4]
    if form == "rgba16f":
        return random(shape, np.float16, low=-0.25, high=1.5, seed=seed)
    return random(shape, np.uint8, low=0, high=256, seed=seed)


def assert_bytes(actual, exact):
    """Either neighbour will do for a value halfway between two."""
    assert np.abs(actual - np.clip(np.nan_to_num(exact), 0, 255)).max() <= 0.501


@pytest.mark.parametrize("form", graphics.FORMATS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint8])
def test_a_texture_becomes_a_tensor_and_back(joined, form, dtype):
    stream, unit = graphics.create_stream(joined), 1 if form == "rgba16f" else 255
    element_unit = 255 if dtype == np.uint8 else 1
    for channels, last, blue in itertools.product([3, 4], [False, True], [False, True]):
        pixels = texture(form)
        shared = graphics.Shared(64 + pixels.nbytes)
        texels = shared.bytes[64:].view(pixels.dtype).reshape(pixels.shape)
        texels[:] = pixels
        layout = {"channels": channels, "last": last, "blue": blue, "scale": SCALE, "bias": BIAS, "offset": 64}
        image = graphics.import_image(shared.as_memory(joined), WIDTH, HEIGHT, form, dtype, **layout)
        order = ([2, 1, 0, 3] if blue != (form == "bgra8") else [0, 1, 2, 3])[:channels]
        axes, (width, height) = (0, 1, 2) if last else (2, 0, 1), (WIDTH - 2, HEIGHT - 1) if blue else (WIDTH, HEIGHT)
        scale, bias = SCALE[:channels].astype(np.float64), BIAS[:channels]

        expected = ((pixels[:height, :width, order].astype(np.float64) / unit * scale + bias) * element_unit).transpose(
            axes
        )
        tensor, size = empty_on_device(expected.shape, dtype), expected.size * np.dtype(dtype).itemsize
        graphics.convert("to", image, tensor.data_ptr(), size, width, height, stream)
        cuda.synchronize(stream.value)
        (assert_bytes if dtype == np.uint8 else assert_close)(from_device(tensor), expected)

        values = random(expected.shape, dtype, low=0 if dtype == np.uint8 else -2, high=256 if dtype == np.uint8 else 2)
        values.flat[0] = 0 if dtype == np.uint8 else np.nan
        to_device(values, tensor)
        graphics.convert("from", image, tensor.data_ptr(), size, width, height, stream)
        del image  # This must wait for the kernel.
        written = pixels.astype(np.float64)
        written[:height, :width, 3] = unit
        written[:height, :width, order] = (
            (values.transpose(np.argsort(axes)) / np.float64(element_unit) - bias) / scale * unit
        )
        (assert_close if form == "rgba16f" else assert_bytes)(texels, written)


@pytest.mark.parametrize(
    ("memory_kind", "fence_kind"), [("resource", "fence"), ("heap", "fence"), ("win32",) * 2, ("fd",) * 2]
)
def test_frames_rotate_and_resize_with_no_host_wait_and_leave_nothing(joined, memory_kind, fence_kind):
    g = Graph()
    inverted = g.Sub(np.float16(1), g.input("x", np.float16, [1, 3, "h", "w"]), outputs=["y"])
    context, stream = context_of(build(g.model(inverted))), graphics.create_stream(joined, True)
    room = 2 * 3 * HEIGHT * WIDTH
    x, y = (_c.result_of(c_void_p, "context_allocate", context._handle, c_int64(room)).value for _ in "xy")
    assert context.set_tensor_address("x", x) and context.set_tensor_address("y", y)
    for height in (2, HEIGHT):
        assert context.set_input_shape("x", [1, 3, height, WIDTH]) and context.prepare(stream.value)
    fence = graphics.Shared(8)
    semaphore, counter, frame, live = fence.as_semaphore(joined, fence_kind), fence.bytes.view(np.uint64), 0, []
    for height in (HEIGHT, 5, 2):
        slots = [graphics.Shared(4 * height * WIDTH) for _ in range(2)]
        images = [
            graphics.import_image(s.as_memory(joined, memory_kind), WIDTH, height, "rgba8", np.float16) for s in slots
        ]
        assert context.set_input_shape("x", [1, 3, height, WIDTH])
        for slot in (0, 1, 0):
            cuda.reset_counts()
            _c.call("semaphore_wait", semaphore, c_uint64(frame + 1), stream)
            graphics.convert("to", images[slot], x, room, WIDTH, height, stream)
            assert context.execute_async_v3(stream.value)
            graphics.convert("from", images[slot], y, room, WIDTH, height, stream)
            _c.call("semaphore_signal", semaphore, c_uint64(frame + 2), stream)
            assert not any(cuda.calls(f"cu{what}Synchronize") for what in ("Stream", "Event", "Ctx"))

            drawn = texture("rgba8", frame)[:height]
            slots[slot].bytes[:], counter[0] = drawn.ravel(), frame + 1
            cuda.synchronize(stream.value)
            assert counter[0] == (frame := frame + 2)
            np.testing.assert_array_equal(slots[slot].bytes.reshape(drawn.shape), 255 - drawn * np.uint8([1, 1, 1, 0]))
        del images
        live.append(cuda.live_objects())
    assert live[0] == live[1] == live[2]


def test_a_buffer_is_a_tensor_for_as_long_as_it_is_bound_and_large_enough(joined):
    context, shared, x = context_of(build(affine_model())), graphics.Shared(256 + 96), random([3, 8])
    memory = shared.as_memory(joined)
    for name, offset in [("x", 0), ("y", 256)]:
        _c.call("context_set_tensor_memory", context._handle, name, memory, c_uint64(offset))
    with pytest.raises(trt.KilnError, match="it has 352 bytes, and the tensor needs 100 from offset 256"):
        _c.result_of(c_void_p, "memory_address", memory, c_uint64(256), c_uint64(100))
    with pytest.raises(trt.KilnError, match="too small"):
        _c.call("context_set_tensor_memory", context._handle, "y", memory, c_uint64(353))
    del memory
    assert context.set_input_shape("x", [4, 8]) and not context.execute_async_v3(0)
    assert "'y' of shape [4, 8] takes 128 bytes, but its memory has 96" in context.logger.errors[-1]
    shared.bytes[:96] = x.view(np.uint8).ravel()
    assert context.set_input_shape("x", [3, 8]) and context.execute_async_v3(0) and context.synchronize(0)
    assert_close(shared.bytes[256:].view(np.float32).reshape(3, 8), affine(x))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"height": 9}, "it has 256 bytes, and the image needs 288"),
        ({"form": "rgba16f"}, "too small"),
        ({"offset": 2**64 - 1}, "too small"),
        ({"width": 0}, "0 by 8 pixels"),
        ({"channels": 2}, "3 or 4 channels"),
        ({"dtype": np.int32}, "must be of type"),
        ({"scale": 0}, "scale other than 0"),
    ],
)
def test_a_bad_image_is_named(joined, changes, complaint):
    description = {"width": 8, "height": 8, "form": "rgba8", "dtype": np.float16} | changes
    with pytest.raises(trt.KilnError, match=complaint):
        graphics.import_image(graphics.Shared(256).as_memory(joined), **description)


def test_a_bad_tensor_or_handle_is_named(joined):
    image = graphics.import_image(graphics.Shared(256).as_memory(None), 8, 8, "rgba8", np.float16)
    tensor, host = empty_on_device([3, 8, 8], np.float16), np.empty([3, 8, 8], np.float16)
    for arguments, complaint in [
        ((tensor.data_ptr(), 383, 8, 8), "takes 384 bytes, but its memory has 383"),
        ((tensor.data_ptr(), 999, 9, 8), "does not suit an image of 8 by 8"),
        ((0, 384, 8, 8), "not on the GPU"),
        ((host.ctypes.data, 384, 8, 8), "not on the GPU"),
        ((tensor.data_ptr() + 1, 384, 4, 4), "not aligned"),
    ]:
        with pytest.raises(trt.KilnError, match=complaint):
            graphics.convert("to", image, *arguments, None)
    for kind, handle, size, complaint in [
        (9, 5, 8, "no kind of memory handle"),
        (0, 0, 8, "is null"),
        (3, -1, 8, "not valid"),
        (3, 987654, 8, "did not import the memory"),
        (3, 987654, 0, "size of 0"),
    ]:
        with pytest.raises(trt.KilnError, match=complaint):
            _c.Handle("memory", "memory_import", joined, kind, c_int64(handle), c_uint64(size), 0)
