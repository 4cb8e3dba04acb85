#pragma once

#include "renderer.hpp"

struct Timing {
  std::string name;
  std::vector<double> milliseconds;  // of each frame

  double quantile(double share) const;
};

void write_picture(const std::string& path, const Pixels& pixels, Size size);  // as PPM
void write_plot(const std::string& path, const std::vector<Timing>& timings);  // as SVG
