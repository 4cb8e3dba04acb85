#include "kernels/sources/patches.hpp"

namespace kiln {

Product in_a_plane(Product product) {
  if (!product.window) return product;
  const Window all = *product.window;
  Window& window = *product.window;
  window = {{all.pixels[0]},  {all.input[0]},
            {all.strides[0]}, {},
            all.channels,     {.last_column_channels = all.conv.last_column_channels}};
  const auto add = [&](const Dim& pixels, const Dim& input, const Dim& stride, const Dim& size, int64_t step,
                       int64_t dilation, const Dim& pad) {
    window.pixels.push_back(pixels);
    window.input.push_back(input);
    window.strides.push_back(stride);
    window.size.push_back(size);
    window.conv.strides.push_back(step);
    window.conv.dilations.push_back(dilation);
    window.conv.pads.push_back(pad);
  };
  for (size_t axis = 0; axis < all.size.size(); ++axis) {
    if (all.pixels[axis + 1] == 1 && all.input[axis + 1] == 1 && all.size[axis] == 1 && all.conv.pads[axis] == 0)
      continue;
    add(all.pixels[axis + 1], all.input[axis + 1], all.strides[axis + 1], all.size[axis], all.conv.strides[axis],
        all.conv.dilations[axis], all.conv.pads[axis]);
  }
  if (window.size.size() == 1) add(1, 1, 0, 1, 1, 1, 0);
  return product;
}

bool is_strip(const Window& window) { return window.strides.back() == 0; }

bool suits_patches(const Product& product) {
  constexpr int64_t kMostTaps = 25;
  constexpr int64_t kWidestHalo = 16;
  constexpr int64_t kLongestHalo = 4096;
  if (!product.window || product.batch != 1 || !product.depth.is_constant() || product.depth == 0) return false;
  const Window& window = *product.window;
  if (window.size.size() != 2 || window.conv.last_column_channels != 0) return false;
  for (size_t axis = 0; axis < 2; ++axis) {
    if (window.conv.strides[axis] != 1 || (window.size[axis].constant() - 1) * window.conv.dilations[axis] >
                                              (is_strip(window) ? kLongestHalo : kWidestHalo))
      return false;
  }
  const int64_t taps = kiln::product(window.size).constant();
  return taps > 1 && taps <= kMostTaps;
}

int halo_of(const Window& window, size_t axis) {
  return static_cast<int>((window.size[axis].constant() - 1) * window.conv.dilations[axis]);
}

Shape patch_grid(const Product& product, int height, int width, int filters) {
  const Shape& pixels = product.window->pixels;
  return {pixels[0], ceil_div(pixels[1], height), ceil_div(pixels[2], width), ceil_div(product.columns, filters)};
}

Epilogue::Slot slot_in_patch(KernelWriter& kernel, const Shape& grid, const ptx::Value& tile, const ptx::Value& warp,
                             int warps) {
  return {kernel.divide(tile, grid.back()) * warps + warp, product(std::span(grid).first(3)) * warps};
}

Epilogue::Row row_of_pixel(KernelWriter& kernel, const Window& window, const ptx::Value& image, ptx::Value y,
                           ptx::Value x, int height, int width) {
  ptx::Value exists = true;
  const auto hold = [&](ptx::Value& place, const Dim& size, int patch) {
    if (size.is_multiple_of(patch)) return;
    exists = exists & (place < kernel.size(size));
    place = ptx::min(place, kernel.size(size) - 1);
  };
  hold(y, window.pixels[1], height);
  hold(x, window.pixels[2], width);
  return {((image * kernel.size(window.pixels[1]) + y) * kernel.size(window.pixels[2]) + x).assume_natural(), exists};
}

}  // namespace kiln
