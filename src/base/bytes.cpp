#include "base/bytes.hpp"

#include "base/error.hpp"
#include "base/platform.hpp"

namespace kiln {
namespace {

struct Unmapper {
  std::string_view mapping;
  void operator()(const std::byte*) const { unmap_file(mapping); }
};

}  // namespace

Bytes Bytes::from(std::string content) {
  const auto owner = std::make_shared<const std::string>(std::move(content));
  return {{owner, reinterpret_cast<const std::byte*>(owner->data())}, owner->size()};
}

Bytes Bytes::of_file(const std::string& path) {
  std::string reason;
  const std::string_view mapping = map_file(path, reason);
  if (!reason.empty()) fail(ErrorKind::InvalidArgument, "cannot read {}: {}", path, reason);
  if (mapping.empty()) return from({});
  return {{reinterpret_cast<const std::byte*>(mapping.data()), Unmapper{mapping}}, mapping.size()};
}

void Bytes::pour(const std::function<void(std::string_view)>& sink) const {
  constexpr size_t kPieceBytes = size_t{16} << 20;
  for (size_t start = 0; start < size; start += kPieceBytes) {
    const std::string_view piece = view().substr(start, kPieceBytes);
    sink(piece);
    if (std::get_deleter<Unmapper>(data)) drop_mapped_pages(piece);
  }
}

}  // namespace kiln
