#pragma once

#include <limits>
#include <span>
#include <vector>

#include "runtime/device/staging.hpp"
#include "runtime/launch/submitter.hpp"
#include "runtime/run_arguments.hpp"

namespace kiln {

// Whoever recovers from an error knows only of the main stream.
template <typename Work>
void on_side_stream(CUstream side, const Work& work) {
  try {
    work();
  } catch (...) {
    driver().cuStreamSynchronize(side);
    throw;
  }
}

// A run's copies from and to pageable memory. An input that is read late, or an output that is ready early, travels on
// a side stream while kernels run. The stage is then submitted in slices, which the copies lie between.
class HostCopies {
 public:
  static constexpr int kAfterAllCalls = std::numeric_limits<int>::max();

  explicit HostCopies(Staging& staging) : staging_(staging) {}

  void clear();
  void add_upload(const Copy& copy, int first_reader) { uploads_.push_back({copy, first_reader}); }
  // The calls from `end_of_use` on leave the output alone.
  void add_download(const Copy& copy, int end_of_use) { downloads_.push_back({copy, end_of_use}); }
  // For an output that the front end downloads.
  void add_awaited(int output, size_t bytes, int end_of_use) {
    awaited_.push_back({{.bytes = bytes}, end_of_use, output});
  }

  // The calls in front of which the stage is worth cutting.
  std::span<const int> choose_cuts(const Program& program, int stage, std::span<const int64_t> symbols);
  // Submits the stage with those cuts, and all uploads.
  void submit_overlapped(Submitter& submitter, const Program::Section& section, CUstream stream, CUstream side,
                         OutputAllocator& outputs);
  void upload_all(CUstream stream);
  bool has_downloads() const { return !downloads_.empty(); }
  void download_all(CUstream stream);  // and waits for the stream

 private:
  struct Transfer {
    Copy copy;
    int call;
    int output = -1;
  };

  bool upload_before(int call, CUstream stream);
  void download_until(int call, CUstream stream);
  CUevent mark(size_t number, CUstream stream);

  Staging& staging_;
  std::vector<Transfer> uploads_, downloads_;  // those still to be made
  std::vector<Transfer> awaited_;
  std::vector<int> cuts_;
  CUstream side_ = nullptr;   // if the latest stage was cut
  std::vector<Event> marks_;  // the start of each slice, and then the end of an upload
  std::vector<Copy> batch_;
};

}  // namespace kiln
