// Tensor maps, with the checks that cuda.h documents.
#include "sim/machine/tensor_map.hpp"

#include <cstring>

#include "sim/driver/state.hpp"

namespace kiln::sim {
namespace {

struct Description {
  CUtensorMapDataType type;
  u32 rank;
  const void* address;
  const cuuint64_t* sizes;
  const cuuint64_t* strides;
  const cuuint32_t* steps;
  CUtensorMapInterleave interleave;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion promotion;
  CUtensorMapFloatOOBfill fill;
};

void set_address(TensorMap& map, const void* address) {
  map.address = reinterpret_cast<u64>(address);
  check_argument(map.address != 0 && map.address % 16 == 0, "globalAddress must be a non-null multiple of 16");
}

TensorMap describe(const Description& given) {
  // In the order of CUtensorMapDataType.
  constexpr std::array types{Type::U8,  Type::U16, Type::U32,  Type::S32, Type::U64,  Type::S64, Type::F16,
                             Type::F32, Type::F64, Type::BF16, Type::F32, Type::TF32, Type::TF32};
  current_context();
  if (driver().settings.gpu.sm < 90) fail(CUDA_ERROR_NOT_SUPPORTED, {"tensor maps need sm_90"});
  if (static_cast<size_t>(given.type) >= types.size() || given.interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      given.swizzle > CU_TENSOR_MAP_SWIZZLE_128B) {
    fail(CUDA_ERROR_NOT_SUPPORTED, {"packed types, interleaving and swizzles of wider atoms are not simulated"});
  }
  const Type type = types[given.type];
  check_argument(given.rank >= 1 && given.rank <= 5, "tensorRank must be from 1 to 5");
  check_argument(given.sizes && given.steps && given.strides, "an array is null");
  check_argument(given.promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, "unknown l2Promotion");
  check_argument(given.fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE || is_float(type),
                 "only floats can be filled with NaN");
  TensorMap map;
  map.rank = static_cast<u8>(given.rank);
  map.element_bytes = static_cast<u8>(width_of(type) / 8);
  map.swizzle_bytes = given.swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : static_cast<u8>(16 << given.swizzle);
  map.fill = given.fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE ? TensorMap::Fill::Zero : TensorMap::Fill::Nan;
  map.rounds_to_tf32 = type == Type::TF32;
  map.type = static_cast<u8>(type);
  set_address(map, given.address);
  for (u32 i = 0; i < given.rank; ++i) {
    check_argument(given.sizes[i] >= 1 && given.sizes[i] <= u64{1} << 32, "globalDim must be from 1 to 2^32");
    check_argument(given.steps[i] >= 1 && given.steps[i] <= 8, "elementStrides must be from 1 to 8");
    map.sizes[i] = given.sizes[i];
    map.steps[i] = i == 0 ? 1 : static_cast<u8>(given.steps[i]);
    if (i == 0) continue;
    map.strides[i - 1] = given.strides[i - 1];
    check_argument(map.strides[i - 1] % 16 == 0 && map.strides[i - 1] < u64{1} << 40,
                   "globalStrides must be multiples of 16 below 2^40");
  }
  return map;
}

void check_place(const CUtensorMap* target) {
  check_argument(target && reinterpret_cast<u64>(target) % 64 == 0, "tensorMap must be aligned to 64 bytes");
}

void store(CUtensorMap* target, const TensorMap& map) {
  check_place(target);
  const u32 row_bytes = u32{map.box[0]} * map.element_bytes;
  check_argument(row_bytes % 16 == 0, "the box's inner dimension must be a multiple of 16 bytes");
  check_argument(map.swizzle_bytes == 0 || row_bytes <= map.swizzle_bytes,
                 "the box's inner dimension exceeds the swizzle's span");
  *target = {};
  std::memcpy(target, &map, sizeof map);
}

}  // namespace
}  // namespace kiln::sim

using namespace kiln::sim;

CUresult cuTensorMapEncodeTiled(CUtensorMap* target, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return call(__func__, [&] {
    TensorMap map = describe({type, rank, address, sizes, strides, steps, interleave, swizzle, promotion, fill});
    for (u32 i = 0; i < rank; ++i) {
      check_argument(box && box[i] >= 1 && box[i] <= 256, "boxDim must be from 1 to 256");
      map.box[i] = static_cast<u16>(box[i]);
    }
    store(target, map);
  });
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* target, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const int* lower, const int* upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return call(__func__, [&] {
    TensorMap map = describe({type, rank, address, sizes, strides, steps, interleave, swizzle, promotion, fill});
    check_argument(rank >= 3 && lower && upper, "im2col needs a tensorRank of 3 to 5, and both corners");
    check_argument(channels >= 1 && channels <= 256, "channelsPerPixel must be from 1 to 256");
    check_argument(pixels >= 1 && pixels <= 1024, "pixelsPerColumn must be from 1 to 1024");
    const int limit = 1 << (16 / (rank - 2) - 1);
    for (u32 i = 0; i < rank - 2; ++i) {
      check_argument(lower[i] >= -limit && lower[i] < limit && upper[i] >= -limit && upper[i] < limit,
                     "a corner is out of range for this tensorRank");
      check_argument(static_cast<s64>(sizes[i + 1]) + upper[i] > lower[i], "the bounding box is empty");
      map.lower_corner[i] = static_cast<s16>(lower[i]);
      map.upper_corner[i] = static_cast<s16>(upper[i]);
    }
    map.im2col = true;
    map.box = {static_cast<u16>(channels), static_cast<u16>(pixels)};
    store(target, map);
  });
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* target, void* address) {
  return call(__func__, [&] {
    check_place(target);
    TensorMap map;
    std::memcpy(static_cast<void*>(&map), target, sizeof map);
    check_argument(map.mark == TensorMap::valid_mark, "this is no tensor map");
    set_address(map, address);
    store(target, map);
  });
}
