#include "provider/arena.hpp"

#include <gmock/gmock.h>

#include <random>
#include <vector>

#include "base/error.hpp"
#include "cuda/handles.hpp"

namespace kiln::provider {
namespace {

constexpr int64_t kUnit = Arena::kAlignment;
constexpr uintptr_t kBase = uintptr_t{1} << 32;

// Hands out addresses with no memory behind them. Regions touch, so that joining across two of them would show.
struct FakeMemory {
  int64_t capacity = int64_t{1} << 40;
  int64_t held = 0;
  uintptr_t next = kBase;
  std::map<uintptr_t, int64_t> regions;

  Arena::RegionSource source() {
    return [this](int64_t bytes) {
      if (bytes > capacity - held) fail(ErrorKind::OutOfMemory, "out of memory");
      held += bytes;
      regions[next] = bytes;
      return std::shared_ptr<void>(as_pointer(std::exchange(next, next + bytes)), [this, bytes](void* start) {
        held -= bytes;
        regions.erase(device_address(start));
      });
    };
  }
};

void* allocate(Arena& arena, int64_t bytes, const Timeline* stream = nullptr) {
  void* const block = arena.reuse(bytes, stream);
  return block != nullptr ? block : arena.grow(bytes);
}

TEST(Arena, TakesTheSmallestHoleThatFitsAndJoinsNeighbours) {
  FakeMemory memory;
  Arena arena(memory.source(), {});
  std::vector<void*> blocks;
  for (const int units : {4, 1, 2, 1, 3, 1}) blocks.push_back(allocate(arena, units * kUnit));
  for (const int i : {0, 2, 4}) arena.free(blocks[i]);
  EXPECT_EQ(allocate(arena, 2 * kUnit + 1), blocks[4]);
  arena.free(blocks[1]);
  EXPECT_EQ(allocate(arena, 7 * kUnit), blocks[0]);
  EXPECT_EQ(arena.statistics().extensions, 1);
}

TEST(Arena, KeepsABlockFromOtherStreamsUntilItsWorkHasFinished) {
  FakeMemory memory;
  Arena arena(memory.source(), {.grow_by_powers_of_two = false});
  const auto stream = std::make_shared<Timeline>();
  const Timeline other;
  void* const block = arena.grow(kUnit);
  ASSERT_TRUE(arena.note_use(static_cast<char*>(block) + 5, {stream, stream->advance()}));
  arena.free(block);
  EXPECT_EQ(arena.reuse(kUnit, &other), nullptr);
  EXPECT_EQ(arena.shrink(), 0);
  EXPECT_EQ(arena.reuse(kUnit, stream.get()), block);
  arena.free(block);
  EXPECT_EQ(arena.reuse(kUnit, nullptr), nullptr);
  stream->finish_up_to(stream->queued());
  EXPECT_EQ(arena.reuse(kUnit, nullptr), block);
}

TEST(Arena, StaysWithinASmallMultipleOfASlowlyGrowingDemand) {
  FakeMemory memory;
  Arena arena(memory.source(), {});
  constexpr int64_t largest = int64_t{100} << 20;
  for (int64_t bytes = 1000; bytes <= largest; bytes += 99'991) arena.free(allocate(arena, bytes));
  EXPECT_LE(memory.held, 3 * largest);
  const int64_t held = memory.held;
  EXPECT_EQ(arena.shrink(), held);
  EXPECT_EQ(memory.held, 0);
}

TEST(Arena, HonoursItsLimitAndSettlesForAnExactRegion) {
  FakeMemory memory;
  Arena limited(memory.source(), {.limit_bytes = 10 * kUnit});
  allocate(limited, 6 * kUnit);
  EXPECT_EQ(memory.held, 10 * kUnit);
  EXPECT_THAT([&] { allocate(limited, 5 * kUnit); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("arena.max_mem")));

  memory.capacity = memory.held + 3 * kUnit;
  Arena squeezed(memory.source(), {});
  allocate(squeezed, 3 * kUnit);
  EXPECT_THROW(allocate(squeezed, std::numeric_limits<int64_t>::max()), Error);
  EXPECT_EQ(squeezed.statistics().in_use, 3 * kUnit);
}

// The model keeps one cell for each unit of memory.
class ArenaModel {
 public:
  struct Cell {
    bool is_live = false;
    Work last_use;
  };

  Cell& at(uintptr_t address) { return cells_[address]; }

  // The smallest run of free cells in one region that holds `bytes`, or 0.
  int64_t best_fit(const FakeMemory& memory, int64_t bytes) {
    int64_t best = 0;
    for (const auto& [start, size] : memory.regions) {
      int64_t run = 0;
      for (int64_t offset = 0; offset <= size; offset += kUnit) {
        if (offset < size && !at(start + offset).is_live) {
          run += kUnit;
          continue;
        }
        if (run >= bytes && (best == 0 || run < best)) best = run;
        run = 0;
      }
    }
    return best;
  }

  int64_t free_run_from(const FakeMemory& memory, uintptr_t address) {
    const auto& [start, size] = *std::prev(memory.regions.upper_bound(address));
    uintptr_t end = address;
    while (end < start + size && !at(end).is_live) end += kUnit;
    return static_cast<int64_t>(end - address);
  }

 private:
  std::map<uintptr_t, Cell> cells_;
};

TEST(Arena, AgreesWithASimpleModel) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    FakeMemory memory;
    Arena arena(memory.source(), {seed % 3 != 0, 8 * kUnit, 16 * kUnit, 64 * kUnit});
    ArenaModel model;
    const std::shared_ptr<Timeline> streams[] = {nullptr, std::make_shared<Timeline>(), std::make_shared<Timeline>()};
    std::vector<std::pair<uintptr_t, int64_t>> live;
    int64_t in_use = 0;

    for (int step = 0; step < 1500; ++step) {
      const auto& stream = streams[random() % 3];
      const auto action = random() % 20;
      if (action < 8 && live.size() < 24) {
        const auto wanted = static_cast<int64_t>(1 + random() % (20 * kUnit));
        const int64_t bytes = (wanted + kUnit - 1) / kUnit * kUnit;
        const bool all_idle = streams[1]->is_idle() && streams[2]->is_idle();
        const int64_t best = model.best_fit(memory, bytes);
        void* const reused = arena.reuse(wanted, stream.get());
        if (all_idle) {
          ASSERT_EQ(reused != nullptr ? model.free_run_from(memory, device_address(reused)) : 0, best);
        }
        const uintptr_t block = device_address(reused != nullptr ? reused : arena.grow(wanted));
        ASSERT_GE(model.free_run_from(memory, block), bytes);
        const Work work = stream ? Work{stream, stream->advance()} : Work{};
        for (int64_t offset = 0; offset < bytes; offset += kUnit) {
          ArenaModel::Cell& cell = model.at(block + offset);
          ASSERT_TRUE(!cell.last_use.is_pending() || cell.last_use.timeline == stream);
          cell = {true, work};
        }
        ASSERT_TRUE(!stream || arena.note_use(as_pointer(block), work));
        live.emplace_back(block, bytes);
        in_use += bytes;
      } else if (action < 16 && !live.empty()) {
        std::swap(live[random() % live.size()], live.back());
        const auto [block, bytes] = live.back();
        live.pop_back();
        ASSERT_TRUE(arena.free(as_pointer(block)));
        ASSERT_FALSE(arena.free(as_pointer(block)));
        for (int64_t offset = 0; offset < bytes; offset += kUnit) model.at(block + offset).is_live = false;
        in_use -= bytes;
      } else if (stream) {
        stream->finish_up_to(stream->queued() - std::min<uint64_t>(stream->queued(), action % 2));
        if (seed % 2 == 0) streams[1]->finish_up_to(streams[1]->queued());
      } else if (action == 19) {
        const auto before = memory.regions;
        arena.shrink();
        for (const auto& [start, size] : before) {
          bool is_needed = false;
          for (int64_t offset = 0; offset < size; offset += kUnit) {
            is_needed = is_needed || model.at(start + offset).is_live || model.at(start + offset).last_use.is_pending();
          }
          ASSERT_TRUE(!is_needed || memory.regions.contains(start));
        }
      }
      ASSERT_EQ(arena.statistics().in_use, in_use);
      ASSERT_EQ(arena.statistics().held, memory.held);
    }

    for (const auto& [block, bytes] : live) arena.free(as_pointer(block));
    for (const auto& stream : {streams[1], streams[2]}) stream->finish_up_to(stream->queued());
    arena.shrink();
    EXPECT_EQ(memory.held, 0);
  }
}

}  // namespace
}  // namespace kiln::provider
