#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/tensor.hpp"
#include "base/text.hpp"
#include "kiln/kiln.h"

// What every C function needs: no exception may leave it, and none of its arguments is trusted.
namespace kiln {

void set_last_error(std::string_view message) noexcept;
kiln_status note_current_exception() noexcept;

template <typename Function>
kiln_status status_of(Function function) noexcept {
  try {
    function();
    return KILN_OK;
  } catch (...) {
    return note_current_exception();
  }
}

template <typename Result, typename Function>
Result or_on_failure(Result failure, Function function) noexcept {
  status_of([&] { failure = function(); });
  return failure;
}

[[noreturn]] void throw_null_argument(const char* name);

template <typename T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw_null_argument(name);
  return *pointer;
}

template <typename T>
std::span<T> required_list(T* items, size_t count, const char* name) {
  if (items == nullptr && count > 0) throw_null_argument(name);
  return {items, count};
}

inline std::string_view required_bytes(const void* bytes, size_t size) {
  return {required_list(static_cast<const char*>(bytes), size, "bytes").data(), size};
}

DType checked_type(kiln_data_type type);
// Nothing for a rank of -1.
std::optional<std::vector<int64_t>> declared_shape(const kiln_dims* dims);
std::vector<int64_t> fixed_shape(const kiln_dims* dims);
kiln_dims dims_of(std::span<const int64_t> shape);
kiln_dims dims_of(const std::optional<std::vector<int64_t>>& shape);

void give_buffer(kiln_buffer** result, std::string content);

}  // namespace kiln

#define KILN_ARGUMENT(pointer) ::kiln::required(pointer, #pointer)
#define KILN_TEXT(pointer) std::string(&KILN_ARGUMENT(pointer))
