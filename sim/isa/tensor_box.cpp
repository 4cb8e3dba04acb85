#include "sim/isa/tensor_box.hpp"

#include <algorithm>

namespace kiln::sim {
namespace {

Box empty_box(const TensorMap& map, s64 first) {
  if (first * map.element_bytes % 16 != 0) {
    fail(Error::Misaligned, {"misaligned: the innermost coordinate ", first, " is not at a multiple of 16 bytes"});
  }
  const s64 begin = std::clamp<s64>(-first, 0, map.box[0]);
  const s64 end = std::clamp<s64>(static_cast<s64>(map.sizes[0]) - first, begin, map.box[0]);
  const auto in_bytes = [&](s64 elements) { return static_cast<u32>(elements * map.element_bytes); };
  return {in_bytes(map.box[0]), in_bytes(begin), in_bytes(end - begin)};
}

void add_row(Box& box, const TensorMap& map, const Coordinates& position) {
  u64 address = map.address + static_cast<u64>(std::max<s64>(position[0], 0)) * map.element_bytes;
  bool inside = box.byte_count > 0;
  for (u32 axis = 1; axis < map.rank; ++axis) {
    inside &= static_cast<u64>(position[axis]) < map.sizes[axis];
    address += static_cast<u64>(position[axis]) * map.strides[axis - 1];
  }
  box.rows.push_back(inside ? address : Box::outside);
}

}  // namespace

Box tiled_box(const TensorMap& map, const Coordinates& start) {
  constexpr u64 beyond_any_shared_memory = 1 << 18;
  Box box = empty_box(map, start[0]);
  Coordinates position = start;
  for (u32 axis = 0; axis < map.rank && box.bytes() < beyond_any_shared_memory;) {
    add_row(box, map, position);
    for (axis = 1; axis < map.rank && (position[axis] += map.steps[axis]) >= start[axis] + map.box[axis]; ++axis) {
      position[axis] = start[axis];
    }
  }
  return box;
}

// The filter's base walks through the bounding box, row by row and image by image; the offsets pick a tap.
Box im2col_box(const TensorMap& map, const Coordinates& start, const Coordinates& offsets) {
  const u32 image_axis = map.rank - 1U;
  const auto end_of = [&](u32 axis) { return static_cast<s64>(map.sizes[axis]) + map.upper_corner[axis - 1]; };
  for (u32 axis = 1; axis < image_axis; ++axis) {
    if (start[axis] < map.lower_corner[axis - 1] || start[axis] >= end_of(axis)) {
      fail(Error::IllegalInstruction,
           {"coordinate ", axis, " is ", start[axis], ", which is outside the im2col bounding box"});
    }
    if (offsets[axis - 1] >> 16 / (map.rank - 2))
      fail(Error::IllegalInstruction, {"the im2col offset ", offsets[axis - 1], " is too large"});
  }
  Box box = empty_box(map, start[0]);
  Coordinates base = start;
  for (u32 pixel = 0; pixel < map.box[1]; ++pixel) {
    Coordinates position = base;
    for (u32 axis = 1; axis < image_axis; ++axis) position[axis] += offsets[axis - 1];
    add_row(box, map, position);
    u32 axis = 1;
    for (; axis < image_axis && (base[axis] += map.steps[axis]) >= end_of(axis); ++axis)
      base[axis] = map.lower_corner[axis - 1];
    if (axis == image_axis) base[axis] += map.steps[axis];
  }
  return box;
}

}  // namespace kiln::sim
