#include "report.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <iomanip>

double Timing::quantile(double share) const {
  std::vector<double> sorted = milliseconds;
  std::ranges::sort(sorted);
  return sorted[static_cast<size_t>(std::ceil(share * static_cast<double>(sorted.size()))) - 1];
}

void write_picture(const std::string& path, const Pixels& pixels, Size size) {
  std::ofstream file(path, std::ios::binary);
  file << "P6 " << size.width << ' ' << size.height << " 255\n";
  for (size_t pixel = 0; pixel < size.pixels(); ++pixel)
    file.write(reinterpret_cast<const char*>(&pixels[4 * pixel]), 3);
  must(file.flush().good(), ("write " + path).c_str());
}

void write_plot(const std::string& path, const std::vector<Timing>& timings) {
  constexpr double kLeft = 50;
  constexpr double kWidth = 730;
  constexpr double kBottom = 300;
  constexpr double kHeight = 250;
  constexpr std::array kColours{"#555", "#1d4ed8", "#c2410c", "#15803d"};
  double top = 0;
  for (const Timing& timing : timings) top = std::max(top, std::ceil(1.2 * timing.quantile(0.99)));
  const auto y_of = [&](double milliseconds) { return kBottom - kHeight * std::min(milliseconds / top, 1.0); };

  std::ofstream file(path);
  file << std::fixed << std::setprecision(1)
       << R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 320" style="font: 12px sans-serif">)"
       << R"(<rect width="800" height="320" fill="white"/><text x="50" y="18">Milliseconds of each frame</text>)"
       << '\n';
  for (const double share : {0.0, 0.25, 0.5, 0.75, 1.0}) {
    file << R"(<path stroke="#ddd" d="M)" << kLeft << ' ' << y_of(share * top) << 'h' << kWidth << R"("/>)"
         << R"(<text text-anchor="end" x="45" y=")" << y_of(share * top) + 4 << R"(">)" << share * top << "</text>\n";
  }
  for (size_t number = 0; number < timings.size(); ++number) {
    const auto& [name, milliseconds] = timings[number];
    const char* const colour = kColours[number % kColours.size()];
    file << R"(<text y="38" x=")" << 50 + 180 * number << R"(" fill=")" << colour << R"(">)" << name << "</text>"
         << R"(<polyline fill="none" stroke=")" << colour << R"(" points=")";
    for (size_t frame = 0; frame < milliseconds.size(); ++frame) {
      file << kLeft + kWidth * static_cast<double>(frame) / static_cast<double>(milliseconds.size()) << ','
           << y_of(milliseconds[frame]) << ' ';
    }
    file << "\"/>\n";
  }
  must((file << "</svg>\n").flush().good(), ("write " + path).c_str());
}
