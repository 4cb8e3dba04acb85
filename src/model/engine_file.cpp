#include "model/engine_file.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/parallel.hpp"
#include "base/platform.hpp"
#include "model/limits.hpp"
#include "model/onnx_file.hpp"
#include "model/traversal.hpp"
#include "model/wire.hpp"

namespace kiln {
namespace {

using wire::Field;
using wire::fields_of;

// As in PNG, a transfer in text mode changes it.
constexpr std::string_view kMagic = "\x89KILN\r\n\x1a";
constexpr size_t kCheckedHeaderBytes = kMagic.size() + sizeof(EngineHeader);
static_assert(kCheckedHeaderBytes + sizeof(uint64_t) == kEngineHeaderBytes);
static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kAlignment = 256;
constexpr int64_t kLargestInlineBytes = 64;
constexpr std::string_view kStripped = "stripped";

enum : uint8_t { kModel = 1, kSetting = 2, kProfile = 3, kBlob = 4, kCache = 5 };  // the description's fields

uint64_t aligned(uint64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }
uint64_t checksum_of(std::string_view bytes) { return Fingerprint::of(bytes).low; }

[[noreturn]] void refuse_damaged(std::string_view what) {
  fail(ErrorKind::InvalidArgument, "the engine is damaged: {}; copy or build it again", what);
}

[[noreturn]] void refuse_foreign(std::string_view start) {
  if (start.starts_with("ftrt") || start.starts_with("ptrt")) {
    fail(ErrorKind::InvalidArgument,
         "this is an engine of NVIDIA's TensorRT, which only that can run; build one for Kiln from the ONNX model");
  }
  if (start.starts_with(kMagic.substr(0, 5))) refuse_damaged("its first bytes have changed, as by a transfer as text");
  if (start.starts_with('\x08'))
    fail(ErrorKind::InvalidArgument, "this looks like an ONNX model, not an engine; build an engine from it first");
  fail(ErrorKind::InvalidArgument,
       "this is not a Kiln engine (one of NVIDIA's cannot be used); build one from the ONNX model");
}

std::string profile_message(const Profile& profile) {
  std::string message;
  for (const auto& [name, shapes] : profile) {
    std::string range;
    protozero::pbf_writer out(range);
    out.add_string(1, name);
    for (uint32_t which = 0; which < shapes.size(); ++which)
      out.add_packed_int64(2 + which, shapes[which].begin(), shapes[which].end());
    protozero::pbf_writer(message).add_message(1, range);
  }
  return message;
}

Profile read_profile(std::string_view message) {
  Profile profile;
  for (const Field& range : fields_of(message)) {
    if (range.number != 1) continue;
    std::string name;
    Profile::mapped_type shapes;
    for (const Field& field : fields_of(range.bytes())) {
      if (field.number == 1) name = field.text();
      if (field.number >= 2 && field.number - 2 < shapes.size()) field.add_integers(shapes[field.number - 2]);
    }
    for (const std::vector<int64_t>& shape : shapes) check_shape(name, shape);
    profile[name] = shapes;
  }
  return profile;
}

std::vector<Bytes> read_blobs(const Bytes& data, const std::vector<Field>& description) {
  std::vector<Bytes> blobs;
  std::map<std::pair<uint64_t, uint64_t>, uint64_t> checksums;  // by offset and size
  for (const Field& field : description) {
    if (field.number != kBlob) continue;
    std::vector<int64_t> numbers;
    field.add_integers(numbers);
    if (numbers.size() != 3) refuse_damaged("its table of weights is malformed");
    const auto offset = static_cast<uint64_t>(numbers[0]);
    const auto bytes = static_cast<uint64_t>(numbers[1]);
    if (offset > data.size || bytes > data.size - offset) refuse_damaged("a weight lies outside the file");
    blobs.push_back(data.part(data.view().substr(offset, bytes)));
    checksums[{offset, bytes}] = static_cast<uint64_t>(numbers[2]);
  }
  uint64_t end = 0;
  for (const auto& [place, checksum] : checksums) {
    if (place.first < std::exchange(end, place.first + place.second)) refuse_damaged("its weights overlap");
  }
  const std::vector<std::pair<std::pair<uint64_t, uint64_t>, uint64_t>> jobs(checksums.begin(), checksums.end());
  parallel_for(jobs.size(), usable_cores(), [&](size_t job) {
    const auto& [place, checksum] = jobs[job];
    if (checksum_of(data.view().substr(place.first, place.second)) != checksum)
      refuse_damaged("the checksum of its weights or kernels is wrong");
  });
  return blobs;
}

EngineFile read_description(const std::vector<Field>& description, const Bytes& file, const std::vector<Bytes>& blobs) {
  const auto blob = [&](uint64_t number) {
    if (number >= blobs.size()) refuse_damaged("it refers to data that it lacks");
    return blobs[number];
  };
  const auto source = [&](const std::string& location) -> std::optional<Bytes> {
    if (location == kStripped) return std::nullopt;
    uint64_t number = blobs.size();
    std::from_chars(location.data(), location.data() + location.size(), number);
    return blob(number);
  };
  EngineFile contents;
  for (const Field& field : description) {
    if (field.number == kSetting) contents.settings.push_back(wire::read_entry(field.bytes()));
    if (field.number == kProfile) contents.profiles.push_back(read_profile(field.bytes()));
    if (field.number == kCache) contents.cache = blob(static_cast<uint64_t>(field.integer()));
    if (field.number != kModel) continue;
    std::string name;
    std::string_view model;
    for (const Field& part : fields_of(field.bytes())) {
      if (part.number == 1) name = part.text();
      if (part.number == 2) model = part.bytes();
    }
    contents.models[name] = read_onnx(file.part(model), source).model;
  }
  return contents;
}

// Only initializers can be refitted, so nothing else may lack its data.
void check_attributes(const Model& model) {
  for (const ModelNode& node : model.nodes) {
    for (const auto& [name, attribute] : node.attributes) {
      const auto* tensor = std::get_if<Tensor>(&attribute);
      if (tensor && is_stripped(*tensor)) refuse_damaged("an attribute has no data");
    }
    for (const Model* body : bodies_of(node)) check_attributes(*body);
  }
}

}  // namespace

void strip_weights(Model& model) {
  for_each_weight(model, [](const std::string&, Tensor& weight) {
    const bool may_be_sizes = weight.type == DType::I64 || weight.type == DType::I32 || weight.type == DType::Bool;
    if (weight.element_count() > (may_be_sizes ? 64 : 8)) weight.data = nullptr;
  });
}

EngineHeader read_engine_header(std::string_view start) {
  if (!start.starts_with(kMagic.substr(0, start.size()))) refuse_foreign(start);
  if (start.size() < kEngineHeaderBytes) {
    fail(ErrorKind::InvalidArgument, "the engine is truncated: it has {} bytes, less than a header; copy it again",
         start.size());
  }
  EngineHeader header;
  uint64_t checksum = 0;
  std::memcpy(&header, start.data() + kMagic.size(), sizeof header);
  std::memcpy(&checksum, start.data() + kCheckedHeaderBytes, sizeof checksum);
  if (checksum != checksum_of(start.substr(0, kCheckedHeaderBytes)) || header.format == 0)
    refuse_damaged("the checksum of its header is wrong");
  if (header.format > kEngineFormat) {
    fail(
        ErrorKind::Unsupported,
        "the engine has format {}, and this release of Kiln reads up to {}; update Kiln, or build the engine with this "
        "release",
        header.format, kEngineFormat);
  }
  return header;
}

EngineFile read_engine(const Bytes& file) {
  const EngineHeader header = read_engine_header(file.view());
  if (header.file_bytes > file.size) {
    fail(ErrorKind::InvalidArgument, "the engine is truncated: it has {} of its {} bytes; copy it again", file.size,
         header.file_bytes);
  }
  // What follows the engine is not its own: an archive may have padded it.
  const std::string_view own = file.view().substr(0, std::max<uint64_t>(header.file_bytes, kEngineHeaderBytes));
  const std::string_view description = own.substr(kEngineHeaderBytes, header.description_bytes);
  if (description.size() != header.description_bytes || checksum_of(description) != header.description_checksum)
    refuse_damaged("the checksum of its description is wrong");
  const Bytes data =
      file.part(own.substr(std::min<size_t>(aligned(kEngineHeaderBytes + description.size()), own.size())));
  try {
    const std::vector<Field> fields = fields_of(description);
    EngineFile contents = read_description(fields, file, read_blobs(data, fields));
    for (const auto& [name, model] : contents.models) check_attributes(model);
    return contents;
  } catch (const protozero::exception&) {
    refuse_damaged("its description is malformed");
  }
}

EngineImage::EngineImage(const EngineFile& contents) {
  EngineHeader header;
  std::string description;
  protozero::pbf_writer out(description);
  std::vector<Bytes> listed;
  for (const auto& [name, model] : contents.models) {
    uint64_t weight_bytes = 0;
    const std::string onnx = write_onnx(model, [&](const Tensor& tensor) -> std::optional<std::string> {
      weight_bytes += tensor.byte_count();
      if (is_stripped(tensor)) return std::string(kStripped);
      if (tensor.byte_count() <= kLargestInlineBytes) return std::nullopt;
      listed.push_back({tensor.data, static_cast<size_t>(tensor.byte_count())});
      return std::to_string(listed.size() - 1);
    });
    out.add_message(kModel, wire::entry(name, onnx));
    header.weight_bytes = std::max(header.weight_bytes, weight_bytes);
  }
  for (const auto& [key, value] : contents.settings) out.add_message(kSetting, wire::entry(key, value));
  for (const Profile& profile : contents.profiles) out.add_message(kProfile, profile_message(profile));
  if (contents.cache.size > 0) {
    out.add_uint64(kCache, listed.size());
    listed.push_back(contents.cache);
  }

  std::vector<Fingerprint> fingerprints(listed.size());
  parallel_for(listed.size(), usable_cores(),
               [&](size_t number) { fingerprints[number] = Fingerprint::of(listed[number].view()); });
  std::map<Fingerprint, uint64_t> offsets;
  for (size_t number = 0; number < listed.size(); ++number) {
    const auto [stored, is_new] = offsets.try_emplace(fingerprints[number], size_);
    if (is_new) size_ += aligned(blobs_.emplace_back(listed[number]).size);
    const std::array<uint64_t, 3> entry{stored->second, listed[number].size, fingerprints[number].low};
    out.add_packed_uint64(kBlob, entry.begin(), entry.end());
  }

  header.description_bytes = description.size();
  header.description_checksum = checksum_of(description);
  header.file_bytes = size_ += aligned(kEngineHeaderBytes + description.size());
  front_.assign(kMagic).append(reinterpret_cast<const char*>(&header), sizeof header);
  const uint64_t checksum = checksum_of(front_);
  front_.append(reinterpret_cast<const char*>(&checksum), sizeof checksum).append(description);
  front_.resize(aligned(front_.size()));
}

void EngineImage::pour(const ByteSink& sink) const {
  sink(front_);
  for (const Bytes& blob : blobs_) {
    blob.pour(sink);
    sink(std::string(aligned(blob.size) - blob.size, '\0'));
  }
}

std::string EngineImage::to_string() const {
  std::string bytes;
  bytes.reserve(size_);
  pour([&](std::string_view piece) { bytes += piece; });
  return bytes;
}

void EngineImage::save(const std::string& path) const {
  save_file(path, [this](const ByteSink& sink) { pour(sink); });
}

}  // namespace kiln
