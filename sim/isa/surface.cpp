// suld.b and sust.b on two-dimensional surfaces. The operands of both are the surface, x, y and then the words.
#include "sim/machine/surface.hpp"

#include "sim/isa/access.hpp"

namespace kiln::sim {
namespace {

// Null outside the surface.
u8* locate_texel(Warp& warp, const Instruction& instruction, u32 lane, Access access) {
  warp.lane = lane;
  Surface surface{};
  std::memcpy(&surface,
              locate_global_range(warp, warp.get(instruction.operands[0], lane), sizeof surface, Access::Read),
              sizeof surface);
  const u32 size = 4 * instruction.count;
  if (size != surface.texel_bytes)
    fail(Error::IllegalAddress, {"out of bounds: ", size, " bytes of a texel that has ", surface.texel_bytes});
  const u64 x = static_cast<u32>(warp.get(instruction.operands[1], lane));
  const u64 y = static_cast<u32>(warp.get(instruction.operands[2], lane));
  check_alignment(x, size);
  if (x / size >= surface.width || y >= surface.height) return nullptr;
  return locate_global_range(warp, surface.address + y * surface.width * size + x, size, access);
}

void run_surface_load(Warp& warp, const Instruction& instruction, Mask mask) {
  for_lanes(mask, [&](u32 lane) {
    const u8* texel = locate_texel(warp, instruction, lane, Access::Read);
    for (size_t i = 0; i < instruction.count; ++i) {
      u32 word = 0;
      if (texel) std::memcpy(&word, texel + i * sizeof word, sizeof word);
      warp.lanes<u32>(instruction.operands[3 + i])[lane] = word;
    }
  });
}

void run_surface_store(Warp& warp, const Instruction& instruction, Mask mask) {
  for_lanes(mask, [&](u32 lane) {
    u8* texel = locate_texel(warp, instruction, lane, Access::Write);
    for (size_t i = 0; texel && i < instruction.count; ++i) {
      const auto word = static_cast<u32>(warp.get(instruction.operands[3 + i], lane));
      std::memcpy(texel + i * sizeof word, &word, sizeof word);
    }
  });
  ++warp.block->cluster->progress;
}

}  // namespace

bool decode_surface(Decoder& decoder) {
  const bool loads = decoder.name() == "suld";
  if (!loads && decoder.name() != "sust") return false;
  for (const char* modifier : {"b", "2d", "b32", "zero"}) decoder.expect(modifier);
  Instruction& instruction = decoder.instruction();
  instruction.count = 1U << (decoder.take_one({"v2", "v4"}) + 1);
  const Argument& first = decoder.next();
  const Argument& second = decoder.next();
  const Argument& address = loads ? second : first;
  const Argument& words = loads ? first : second;
  if (address.kind != Argument::Kind::Address || address.count != 3 || words.count != instruction.count)
    decoder.reject({"expected [surface, {x, y}] and a word for every 4 bytes"});
  for (u32 i = 0; i < 3; ++i) decoder.add(decoder.source_of(decoder.term(address, i), i == 0 ? Type::B64 : Type::B32));
  for (u32 i = 0; i < words.count; ++i) {
    const Term& word = decoder.term(words, i);
    decoder.add(loads ? decoder.target_of(word, 32) : decoder.source_of(word, Type::B32));
  }
  instruction.run = loads ? run_surface_load : run_surface_store;
  return true;
}

}  // namespace kiln::sim
