#include "api/boundary.hpp"

#include <algorithm>
#include <new>

#include "runtime/report.hpp"
#include "shape/dim.hpp"

struct kiln_buffer {
  std::string content;
};

namespace kiln {
namespace {

thread_local char last_error[2048];  // of fixed size, so that reporting a lack of memory needs none

kiln_status code_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::InvalidArgument: return KILN_INVALID_ARGUMENT;
    case ErrorKind::Unsupported: return KILN_UNSUPPORTED;
    case ErrorKind::OutOfMemory: return KILN_OUT_OF_MEMORY;
    case ErrorKind::Driver: return KILN_DRIVER_ERROR;
    default: return KILN_INTERNAL_ERROR;
  }
}

// Of the well-formed UTF-8 sequence at the start, or 0.
size_t letter_length(std::string_view text) {
  const auto byte = [&](size_t at) { return at < text.size() ? static_cast<unsigned char>(text[at]) : 0; };
  const int first = byte(0);
  const size_t length = first < 0x80   ? 1
                        : first < 0xC2 ? 0
                        : first < 0xE0 ? 2
                        : first < 0xF0 ? 3
                        : first < 0xF5 ? 4
                                       : 0;
  for (size_t at = 1; at < length; ++at) {
    const int low = at == 1 && first == 0xE0 ? 0xA0 : at == 1 && first == 0xF0 ? 0x90 : 0x80;
    const int high = at == 1 && first == 0xED ? 0x9F : at == 1 && first == 0xF4 ? 0x8F : 0xBF;
    if (byte(at) < low || byte(at) > high) return 0;
  }
  return length;
}

}  // namespace

void set_last_error(std::string_view message) noexcept {
  last_error[message.copy(last_error, sizeof last_error - 1)] = '\0';
}

kiln_status note_current_exception() noexcept {
  kiln_status status = KILN_INTERNAL_ERROR;
  try {
    throw;
  } catch (const Error& error) {
    set_last_error(error.what());
    status = code_of(error.kind());
  } catch (const std::bad_alloc&) {
    set_last_error("out of memory on the host");
    status = KILN_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    set_last_error(error.what());
  } catch (...) {
    set_last_error("unknown error");
  }
  report_error(last_error);
  return status;
}

void throw_null_argument(const char* name) { fail(ErrorKind::InvalidArgument, "the argument '{}' is null", name); }

DType checked_type(kiln_data_type type) {
  if (kiln_data_type_bits(type) == 0) fail(ErrorKind::InvalidArgument, "{} is not one of Kiln's data types", type);
  return static_cast<DType>(type);
}

std::optional<std::vector<int64_t>> declared_shape(const kiln_dims* dims) {
  const int rank = KILN_ARGUMENT(dims).rank;
  if (rank == -1) return std::nullopt;
  if (rank < 0 || rank > KILN_MAX_RANK)
    fail(ErrorKind::InvalidArgument, "a shape has rank {}, and the limit is {}", rank, KILN_MAX_RANK);
  std::vector<int64_t> shape(dims->sizes, dims->sizes + rank);
  double elements = 1;
  for (const int64_t size : shape) {
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
    if (size < -1 || elements > kSizeRange.max)
      fail(ErrorKind::InvalidArgument, "the shape [{}] is impossible", join(shape));
  }
  return shape;
}

std::vector<int64_t> fixed_shape(const kiln_dims* dims) {
  const auto shape = declared_shape(dims);
  if (!shape || std::ranges::count(*shape, -1) > 0)
    fail(ErrorKind::InvalidArgument, "the shape [{}] must have no free size here",
         shape ? join(*shape) : "of any rank");
  return *shape;
}

kiln_dims dims_of(std::span<const int64_t> shape) {
  if (shape.size() > KILN_MAX_RANK)
    fail(ErrorKind::Unsupported, "a tensor has rank {}, and the limit is {}", shape.size(), KILN_MAX_RANK);
  kiln_dims dims{static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, dims.sizes);
  return dims;
}

kiln_dims dims_of(const std::optional<std::vector<int64_t>>& shape) {
  return shape ? dims_of(std::span(*shape)) : kiln_dims{-1};
}

void give_buffer(kiln_buffer** result, std::string content) {
  kiln_buffer*& place = KILN_ARGUMENT(result);
  place = new kiln_buffer{std::move(content)};
}

// A model's names may be any bytes, and JSON must be UTF-8.
std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  while (!text.empty()) {
    const auto first = static_cast<unsigned char>(text[0]);
    const size_t length = first == '"' || first == '\\' || first < ' ' ? 0 : letter_length(text);
    quoted += length > 0 ? std::string(text.substr(0, length)) : format("\\u{:04x}", static_cast<int>(first));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return quoted + '"';
}

}  // namespace kiln

const char* kiln_last_error(void) { return kiln::last_error; }

int32_t kiln_data_type_bits(kiln_data_type type) {
  const auto own = static_cast<kiln::DType>(type);
  return static_cast<kiln_data_type>(own) == type && kiln::is_known(own) ? kiln::bits_of(own) : 0;
}

const void* kiln_buffer_data(const kiln_buffer* buffer) { return buffer ? buffer->content.c_str() : nullptr; }
size_t kiln_buffer_size(const kiln_buffer* buffer) { return buffer ? buffer->content.size() : 0; }
void kiln_buffer_destroy(kiln_buffer* buffer) { delete buffer; }
