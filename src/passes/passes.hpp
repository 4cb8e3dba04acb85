#pragma once

#include <functional>
#include <vector>

#include "graph/group.hpp"
#include "shape/loops.hpp"
#include "target/precision.hpp"
#include "target/target.hpp"

// One function a pass. plan/compile.cpp gives their order.
namespace kiln {

void remove_dead_code(Graph& graph);

// Keeps one of several nodes that compute the same thing.
void merge_duplicates(Graph& graph);

// Makes each output a computed value of its own, so that a kernel writes it.
void separate_outputs(Graph& graph);

// Runs fp32 products and convolutions in fp16, and stores in fp16 the values around them that can bear it.
void narrow_floats(Graph& graph);
// In a graph that it has changed, makes a finite value that is too large for fp16 a fault.
void check_narrowed_stores(const Graph& graph, std::vector<Group>& groups);

// Finds matmul, softmax, matmul with any arithmetic on the scores, however the exporter spelt it.
void match_attention(Graph& graph, const Target& target, Precision precision);

// Where both operands of a MatMul or a Conv are dequantised codes that the tensor cores take, multiplies the codes, and
// applies zero points and scales to the sums.
void match_quantized_products(Graph& graph, const Target& target, Precision precision);

// Marks the fp32 products that TF32 would spoil: short ones, and those that feed an index, a coordinate or an integer.
void mark_exact_products(Graph& graph);

// Multiplies large products with weights in 8 bits, after a rotation along the depth that spreads their outliers.
void quantize_products(Graph& graph, const Target& target);

// Spells an Attention with a cache out in maps and reductions, `always` or where its kernel cannot run.
void expand_cached_attention(Graph& graph, const Target& target, Precision precision, bool always);

// Makes reductions of each RoutedMatMul whose kernel cannot run. They too read only the chosen experts.
void expand_routed_matmuls(Graph& graph, const Target& target);

// Convolves an image before it is doubled rather than after, where the products that this saves outweigh three
// launches.
void fold_upsampling(Graph& graph, const Target& target, const TypicalSizes& typical);

// Leaves only convolutions that suit the implicit matrix product, with channels in whole chunks and last in memory.
// The others become a MatMul or a Reduce.
void lower_convolutions(Graph& graph);

// Where the GPU cannot multiply 8-bit codes, or a Conv has them for its weights alone, multiplies them as F16 and
// scales the sums. Such weights stay packed up to the registers.
void multiply_codes_in_half(Graph& graph, const Target& target);

// Gives each MatMul the axes batch, row and column, or makes it a Reduce if tensor cores lack its type.
void normalize_matmuls(Graph& graph);

// Joins products of one input with several weights, such as query, key and value, into one.
void merge_matmuls(Graph& graph);

// Multiplies an image by pointwise weights before it is enlarged rather than after, where that pays.
void multiply_before_resampling(Graph& graph, const Target& target, const TypicalSizes& typical);

// Cuts a product or a reduction in two where one half of its result gates the other.
void split_gates(Graph& graph);

// Products with very few rows or columns are bound by memory, and run better as reductions unless they are streamed.
void reduce_thin_matmuls(Graph& graph, const Target& target);

// Keeps quantised weights as codes, which the product's kernel expands.
void pack_quantized_weights(Graph& graph);

// Copies each operand of a MatMul, Conv or Attention whose rows are not aligned runs of memory.
enum class Operands : uint8_t { Constant, All };
void pack_operands(Graph& graph, Operands which);

// Substitutes maps into their readers, where that repeats little work. What remains is stored, unless fusion avoids it.
enum class Inlining : uint8_t { Views, All };
void inline_maps(Graph& graph, Inlining what, const TypicalSizes& typical);

// Spares the wait for the size of a NonZero or a Compress that no output's shape depends on. Tensors of that size get
// room for the most, and their kernels read the count.
void keep_counts_on_gpu(Graph& graph, const TypicalSizes& typical);

// An F32 map that all its readers round to 16 bits is stored so.
void store_as_read(Graph& graph);

// Rows of an odd length are stored an element at a time. Where nothing shows it, a shallow product repeats its last
// column until they are whole vectors.
void widen_odd_products(Graph& graph);

// Marks the maxima and minima of whole tensors that are best taken in passing, as dynamic quantisation's are.
void mark_extremes(Graph& graph, const TypicalSizes& typical);

// Moves all that depends on constants alone into a graph of its own, and turns the results into weights.
struct Recipes {
  Graph graph;
  std::vector<Tensor> sources;
};
Recipes hoist_constants(Graph& graph);

void substitute_symbols(Graph& graph, std::span<const std::optional<Dim>> symbols);

// Computes a very large image in bands, so that the activations fit the workspace. With none given (0), it does so only
// where that takes much less memory and little more time.
void split_into_bands(Graph& graph, const Target& target, int64_t workspace_bytes);

// Gives strides to each value that lacks them: what its readers need, or else the order of what it is made from.
void assign_layouts(Graph& graph, const TypicalSizes& typical);

// Where an attention is large and has a mask, finds the keys that the mask leaves, so that its kernel can skip the
// rest. The rules force or prevent that by the word `skipping`.
struct TacticRules;
void skip_masked_keys(Graph& graph, const Target& target, const TacticRules& rules);

// Cuts a reduction with too few rows to fill the GPU into two stages. Where a large tensor's producer would take a
// first stage over whole channels, which `joins_producer` says of a Rows group, that stage is not cut into pieces.
using JoinsProducer = std::function<bool(const Group&)>;
void split_reductions(Graph& graph, const Target& target, const TypicalSizes& typical,
                      const JoinsProducer& joins_producer);

}  // namespace kiln
