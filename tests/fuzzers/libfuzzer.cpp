// What libFuzzer calls. KILN_FUZZ_TARGET names the target.
#include <cstdio>
#include <cstdlib>

#include "base/platform.hpp"
#include "target.hpp"

namespace kiln::fuzz {
namespace {

const FuzzTarget& chosen() {
  static const std::string name = environment_variable("KILN_FUZZ_TARGET");
  for (const FuzzTarget* target : all_targets()) {
    if (target->name == name) return *target;
  }
  std::fputs("Set KILN_FUZZ_TARGET to onnx, engine, cache, options or flags.\n", stderr);
  std::exit(2);
}

std::string_view view_of(const uint8_t* data, size_t size) { return {reinterpret_cast<const char*>(data), size}; }

size_t mutate_into(uint8_t* out, size_t room, std::string_view input, std::string_view other, unsigned seed) {
  Random random(seed);
  const bool starts_anew = input.size() < 2 || random.one_in(200);
  const std::string changed = chosen().mutate(starts_anew ? chosen().sample() : std::string(input), other, random);
  return changed.copy(reinterpret_cast<char*>(out), room);
}

}  // namespace
}  // namespace kiln::fuzz

using namespace kiln::fuzz;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    chosen().run(view_of(data, size));
  } catch (const std::exception& finding) {
    std::fprintf(stderr, "FINDING: %s\n", finding.what());
    std::abort();
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  return mutate_into(data, room, view_of(data, size), {}, seed);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* data, size_t size, const uint8_t* other, size_t other_size,
                                            uint8_t* out, size_t room, unsigned seed) {
  return mutate_into(out, room, view_of(data, size), view_of(other, other_size), seed);
}
