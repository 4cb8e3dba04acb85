#pragma once

#include <cstdint>
#include <variant>

// How to compute a problem: one plain struct for each family of kernels. A tactic's name is printed from it.
namespace kiln {

// How the products of fp16 operands add up on mma.sync. For promoted sums, fp32 operands are scaled and narrowed.
enum class Sums : uint8_t {
  Wide,      // in fp32
  Half,      // in fp16, unchecked
  Promoted,  // in fp16 over a slice of the depth, and then in fp32. A tile that leaves fp16's range is done again wide.
};

struct PointwiseConfig {
  int lanes;
  int threads;
  int vectors;  // of each thread; more than one only where blocks are whole
  // If not 0, a thread's lanes are a tile, which it loads in vectors of up to so many elements and stores across them.
  int transposed = 0;
  int lines = 1;  // of an image that is resampled, which neighbouring warps take below each other
};

// Rows that one thread reduces together.
struct Strip {
  int rows = 1;
  int64_t spacing = 1;
  int lines = 1;       // of such rows, along a second axis
  int64_t across = 1;  // strips in a line, for one channel
  int64_t down = 1;    // likewise, along the second axis
  int lag = 0;         // the taps after which a window reads what the one in the next line starts with
  // Unless 0, the strips are numbered patch by patch. One has so many of the channels, and is so many strips high.
  int channels = 0;
  int height = 1;

  int members() const { return rows * lines; }
  int64_t per_patch() const { return across * height * channels; }
  // So many strips have rows without a gap.
  int64_t period() const { return lines > 1 || channels > 0 ? across * height * spacing : spacing; }
};

struct RowConfig {
  int lanes;  // along the row if it is contiguous, and across rows otherwise
  int threads_per_row;
  int threads;
  Strip strip;
};

// A product on mma.sync, which every supported GPU runs.
struct MmaConfig {
  int rows;     // of a block's tile
  int columns;  // of each product
  int warps_along_rows;
  int warps_along_columns;
  int warps_along_depth;
  int chunks = 8;  // the depth of a stage
  int stages = 2;
  int splits = 1;      // blocks along the depth (split-K)
  bool plain = false;  // without tensor cores
  Sums sums = Sums::Wide;
  int products = 1;         // that share the left operand
  bool whole_rows = false;  // for statistics
  bool quantizes = false;   // its left operand
  bool computes = false;    // its left operand, of floats
  bool prescales = false;   // if it narrows: a kernel before it does so to the left operand, as well as to the right
};

struct PatchConfig {
  int lines;  // of a warp
  int warps_down;
  int columns;  // of a warp
  int warps_across;
  int chunks = 4;   // of a pixel
  int patches = 1;  // with one, another block must fill the wait for the next
  Sums sums = Sums::Wide;
  bool is_winograd = false;  // F(2, 3) down the window: four products for two lines, rather than six
  bool computes_input = false;
  int given_chunks = 0;  // unless 0, the patch is already in shared memory, with so many for each pixel
};

struct ChainConfig {
  int row_tiles;  // of a warp
  int warps;
  unsigned streamed;  // a bit for each stage that goes through its columns in a loop
  int turn_columns;
  Sums sums = Sums::Wide;

  int rows() const { return 16 * row_tiles * warps; }
};

struct OverlappedConfig {
  using Part = std::variant<PatchConfig, ChainConfig>;

  Part producer;  // both have the same lines, threads and sums
  Part consumer;
  Sums sums;
};

struct ScaledConfig {
  int rows;
  int columns;
  int warps_along_rows;
  int warps_along_columns;
  int warps_along_depth;
  int stages = 2;
  bool is_block_scaled = false;  // rather than expanded
};

struct Int8Config {
  int rows;
  int columns;  // of each product
  int warps_along_rows;
  int warps_along_columns;
  int steps = 0;  // of a stage
  bool is_paired = false;
};

struct StreamConfig {
  int warps;
  int slices;  // warps that share a tile's depth
  int ahead;   // steps that a warp has on their way
  int rounds;
  bool prefetches;         // the later rounds, into L2
  bool is_halved = false;  // tiles of 8 columns, for twice the blocks
};

struct FlashConfig {
  int row_tiles;  // of a warp
  int warps_along_rows;
  int warps_along_keys;
  int warp_keys = 0;
  int stages = 0;
  Sums sums = Sums::Wide;  // of the weighted values
  bool skips = false;      // tiles of keys that a mask removes
  bool prescales = false;  // if it narrows: a kernel before it does so to the keys and values
};

struct CacheConfig {
  bool decodes;  // one block has all the queries of a key head, and adds the tokens to the cache
  int warps;
  int warp_keys;
  int stages;
  int column_parts = 1;  // warps that have the same scores, and each a part of a wide head's result
  int row_tiles = 1;     // the other warps share out the keys
  int most_tokens = 0;   // when decoding
  Sums sums = Sums::Wide;
};

struct LinearAttentionConfig {
  int warps;
  bool has_chunks;  // of tokens, on tensor cores
};

struct CausalConvConfig {
  int lanes;
  int tokens;  // of a thread
};

struct ThinConfig {
  int row_tiles;   // of a block, at most
  int line_tiles;  // of a warp
  int slices;      // warps that share the depth
  int ahead;       // steps that a warp has on their way
  int warps = 4;
  int stages = 0;  // of rows in shared memory; with none they come through L1
  int splits = 1;  // blocks along the depth
  bool is_paired = false;
  Sums sums = Sums::Wide;
};

// A block of warpgroups that multiply and one warp that copies for them. The block may work through many tiles.
struct WarpRoles {
  int consumers = 1;
  // The consumers have tiles of their own, so that one's epilogue runs beside the other's products.
  bool take_turns = false;
  bool expands = false;  // a whole warpgroup produces, since weights pass through its registers

  int sharers() const { return take_turns ? 1 : consumers; }  // warpgroups that read a stage
  int warps() const { return 4 * consumers + (expands ? 4 : 1); }
  int threads() const { return 32 * warps(); }
};

struct WgmmaConfig {
  int row_tiles;  // of a warpgroup
  int columns;
  WarpRoles roles;
  int stages = 4;
  int splits = 1;  // blocks of a cluster, along the depth
};

struct HaloConfig {
  int squares_down;  // of a warpgroup; those that share a patch are below each other
  int squares_across;
  int columns;
  WarpRoles roles;
  int patch_stages = 2;
  int weight_stages = 0;
  bool holds_weights = false;  // all of them, for the block's whole life
};

struct WgmmaFlashConfig {
  WarpRoles roles;
  int keys;
  int stages;
  bool overlaps;  // computes a softmax while the products of the keys before it run
  bool skips = false;
};

struct DenseConfig {};

using Config = std::variant<PointwiseConfig, RowConfig, MmaConfig, PatchConfig, ScaledConfig, StreamConfig, FlashConfig,
                            CacheConfig, WgmmaConfig, HaloConfig, WgmmaFlashConfig, DenseConfig, LinearAttentionConfig,
                            CausalConvConfig, ThinConfig, ChainConfig, Int8Config, OverlappedConfig>;

inline bool has_promoted_sums(const Config& config) {
  return std::visit(
      [](const auto& each) {
        if constexpr (requires { each.sums; }) return each.sums == Sums::Promoted;
        return false;
      },
      config);
}

}  // namespace kiln
