#pragma once

#include <concepts>
#include <string_view>
#include <type_traits>

#include "graph/graph.hpp"

// Each primitive's name and fields, from which hashing, printing and substitution follow. A field that is added to a
// primitive does not compile until it is listed here. Sizes come before the expressions whose axes they bound.
namespace kiln {

template <typename Self, typename P>
concept MaybeConst = std::same_as<std::remove_const_t<Self>, P>;

std::string_view for_each_field(MaybeConst<Map> auto& map, auto&& visit) {
  auto& [body] = map;
  visit("body", body);
  return "map";
}

std::string_view for_each_field(MaybeConst<Reduce> auto& reduce, auto&& visit) {
  auto& [op, extents, body] = reduce;
  visit("op", op), visit("extents", extents), visit("body", body);
  return "reduce";
}

std::string_view for_each_field(MaybeConst<MatMul> auto& matmul, auto&& visit) {
  auto& [a, b, depth, operand_type, is_exact, allows_int8] = matmul;
  visit("depth", depth), visit("type", operand_type), visit("exact", is_exact), visit("int8", allows_int8);
  visit("a", a), visit("b", b);
  return "matmul";
}

std::string_view for_each_field(MaybeConst<ScaledMatMul> auto& matmul, auto&& visit) {
  auto& [block] = matmul;
  visit("block", block);
  return "scaled_matmul";
}

std::string_view for_each_field(MaybeConst<Conv> auto& conv, auto&& visit) {
  auto& [strides, dilations, pads, groups, is_exact, last_column_channels] = conv;
  visit("strides", strides), visit("dilations", dilations), visit("pads", pads), visit("groups", groups);
  visit("exact", is_exact), visit("last_column", last_column_channels);
  return "conv";
}

std::string_view for_each_field(MaybeConst<Attention> auto& attention, auto&& visit) {
  auto& [query, key, value, score, keys, head_size, operand_type, zero_rows, first_key, end_key, sink, cache, is_exact,
         unmasked, clear] = attention;
  visit("keys", keys), visit("head", head_size), visit("type", operand_type), visit("zero_rows", zero_rows);
  visit("query", query), visit("key", key), visit("value", value), visit("score", score);
  visit("first_key", first_key), visit("end_key", end_key), visit("sink", sink), visit("exact", is_exact);
  if (unmasked) {
    auto& [first, end] = *unmasked;
    visit("first_unmasked", first), visit("end_unmasked", end);
  }
  if (clear) {
    auto& [bounds, clear_score] = *clear;
    visit("first_clear", bounds.first), visit("end_clear", bounds.end), visit("clear_score", clear_score);
  }
  if (cache) {
    auto& [start, members, most_keys, stored_type, extends, slides, evicted, query_term, key_term] = *cache;
    visit("start", start), visit("members", members), visit("most_keys", most_keys), visit("stored", stored_type);
    visit("extends", extends), visit("slides", slides), visit("evicted", evicted);
    visit("query_term", query_term), visit("key_term", key_term);
  }
  return "attention";
}

std::string_view for_each_field(MaybeConst<LinearAttention> auto& attention, auto&& visit) {
  auto& [query, key, value, decay, rate, key_size, members, operand_type, corrects, slots, is_transposed] = attention;
  visit("key_size", key_size), visit("members", members), visit("type", operand_type), visit("corrects", corrects);
  visit("slots", slots), visit("transposed", is_transposed);
  visit("query", query), visit("key", key), visit("value", value), visit("decay", decay), visit("rate", rate);
  return "linear_attention";
}

std::string_view for_each_field(MaybeConst<CausalConv> auto& conv, auto&& visit) {
  auto& [input, weight, taps, dilation, slots, is_transposed] = conv;
  visit("taps", taps), visit("dilation", dilation), visit("slots", slots), visit("transposed", is_transposed);
  visit("input", input), visit("weight", weight);
  return "causal_conv";
}

std::string_view for_each_field(MaybeConst<RoutedMatMul> auto& matmul, auto&& visit) {
  auto& [expert, body, repeats, parts, block, zero, allows_int8] = matmul;
  visit("repeats", repeats), visit("parts", parts), visit("block", block), visit("zero", zero);
  visit("int8", allows_int8), visit("expert", expert), visit("body", body);
  return "routed_matmul";
}

std::string_view for_each_field(MaybeConst<ReadBack> auto& read, auto&& visit) {
  auto& [first_symbol] = read;
  visit("first_symbol", first_symbol);
  return "read_back";
}

std::string_view for_each_field(MaybeConst<Scan> auto& scan, auto&& visit) {
  auto& [axis, op, exclusive, reverse] = scan;
  visit("axis", axis), visit("op", op), visit("exclusive", exclusive), visit("reverse", reverse);
  return "scan";
}

std::string_view for_each_field(MaybeConst<Sort> auto& sort, auto&& visit) {
  auto& [descending] = sort;
  visit("descending", descending);
  return "sort";
}

std::string_view for_each_field(MaybeConst<Scatter> auto& scatter, auto&& visit) {
  auto& [op] = scatter;
  visit("op", op);
  return "scatter";
}

static_assert(std::is_empty_v<Compact> && std::is_empty_v<Suppress>);
std::string_view for_each_field(MaybeConst<Compact> auto&, auto&&) { return "compact"; }
std::string_view for_each_field(MaybeConst<Suppress> auto&, auto&&) { return "suppress"; }

std::string_view for_each_field(MaybeConst<QuantizeRows> auto& quantize, auto&& visit) {
  auto& [block] = quantize;
  visit("block", block);
  return "quantize_rows";
}

std::string_view for_each_field(MaybeConst<Recurrence> auto& recurrence, auto&& visit) {
  auto& [inputs, phases, backward, is_exact] = recurrence;
  visit("states", inputs.states), visit("gates", inputs.gates), visit("backward", backward), visit("exact", is_exact);
  visit("phases", phases);
  return "recurrence";
}

std::string_view for_each_field(MaybeConst<CustomCall> auto& call, auto&& visit) {
  auto& [name, launcher] = call;
  visit("name", name), visit("launcher", launcher);
  return "call";
}

// Calls `visit(name, field)` for each field, and gives the primitive's name.
std::string_view for_each_field(MaybeConst<Primitive> auto& primitive, auto&& visit) {
  return std::visit([&](auto& alternative) { return for_each_field(alternative, visit); }, primitive);
}

}  // namespace kiln
