#include "runtime/launch/host_copies.hpp"

#include <algorithm>

namespace kiln {
namespace {

// A cut costs a launch and a few events. It pays if both the copy and the kernels beside it take longer than those.
constexpr size_t kLeastBytes = size_t{256} << 10;
constexpr double kLeastMicroseconds = 20;

double microseconds_of(const Program& program, int first_call, int end_call, std::span<const int64_t> symbols) {
  double total = 0;
  for (const Program::Call& call : std::span(program.calls).subspan(first_call, end_call - first_call)) {
    const Step& step = *call.step;
    total += call.share * step.estimate.microseconds * step.growth(symbols) / static_cast<double>(step.launches.size());
  }
  return total;
}

}  // namespace

void HostCopies::clear() {
  uploads_.clear();
  downloads_.clear();
  awaited_.clear();
  side_ = nullptr;
}

std::span<const int> HostCopies::choose_cuts(const Program& program, int stage, std::span<const int64_t> symbols) {
  const Program::Section& section = program.sections[stage];
  const auto lasts = [&](int first, int end) {
    return microseconds_of(program, first, end, symbols) >= kLeastMicroseconds;
  };
  const auto is_large_and_inside = [&](const Transfer& transfer) {
    return transfer.copy.bytes >= kLeastBytes && transfer.call > section.first_call && transfer.call < section.end_call;
  };
  cuts_.clear();
  for (const Transfer& upload : uploads_) {
    if (is_large_and_inside(upload)) cuts_.push_back(upload.call);
  }
  int latest = section.end_call;  // that enough kernels follow
  const auto cut_if_early = [&](const Transfer& output) {
    if (!is_large_and_inside(output)) return;
    while (latest > section.first_call && !lasts(latest, section.end_call)) --latest;
    if (output.call <= latest) cuts_.push_back(output.call);
  };
  std::ranges::for_each(downloads_, cut_if_early);
  std::ranges::for_each(awaited_, cut_if_early);
  std::ranges::sort(cuts_);
  size_t kept = 0;
  for (const int cut : cuts_) {
    if (lasts(kept == 0 ? section.first_call : cuts_[kept - 1], cut)) cuts_[kept++] = cut;
  }
  cuts_.resize(kept);
  return cuts_;
}

void HostCopies::submit_overlapped(Submitter& submitter, const Program::Section& section, CUstream stream,
                                   CUstream side, OutputAllocator& outputs) {
  side_ = side;
  // An earlier run may still be reading the memory that the inputs go to.
  KILN_CUDA(cuStreamWaitEvent, side, mark(0, stream), 0);
  for (size_t slice = 0; slice <= cuts_.size(); ++slice) {
    const bool is_last = slice == cuts_.size();
    const int due = is_last ? kAfterAllCalls : cuts_[slice];
    if (slice == 0) {
      upload_before(due, stream);
    } else {
      mark(slice, stream);
      on_side_stream(side, [&] {
        if (upload_before(due, side)) KILN_CUDA(cuStreamWaitEvent, stream, mark(cuts_.size() + 1, side), 0);
      });
    }
    const int first = slice == 0 ? section.first_call : cuts_[slice - 1];
    submitter.submit(first, is_last ? section.end_call : due, stream);
    for (const Transfer& awaited : awaited_) {
      if (!is_last && awaited.call > first && awaited.call <= due) outputs.note_early(awaited.output);
    }
  }
}

void HostCopies::upload_all(CUstream stream) {
  side_ = nullptr;
  upload_before(kAfterAllCalls, stream);
}

void HostCopies::download_all(CUstream stream) {
  for (size_t cut = 0; side_ && cut < cuts_.size(); ++cut) {
    if (std::ranges::none_of(downloads_, [&](const Transfer& each) { return each.call <= cuts_[cut]; })) continue;
    KILN_CUDA(cuStreamWaitEvent, side_, marks_[cut + 1].get(), 0);
    on_side_stream(side_, [&] { download_until(cuts_[cut], side_); });
  }
  download_until(kAfterAllCalls, stream);
}

bool HostCopies::upload_before(int call, CUstream stream) {
  const auto is_due = [&](const Transfer& upload) { return upload.call < call; };
  for (const Transfer& upload : uploads_) {
    if (is_due(upload)) staging_.upload(upload.copy, stream);
  }
  return std::erase_if(uploads_, is_due) > 0;
}

void HostCopies::download_until(int call, CUstream stream) {
  const auto is_ready = [&](const Transfer& download) { return download.call <= call; };
  batch_.clear();
  for (const Transfer& download : downloads_) {
    if (is_ready(download)) batch_.push_back(download.copy);
  }
  std::erase_if(downloads_, is_ready);
  staging_.download(batch_, stream);
}

CUevent HostCopies::mark(size_t number, CUstream stream) {
  while (marks_.size() <= number) marks_.push_back(make_event());
  KILN_CUDA(cuEventRecord, marks_[number].get(), stream);
  return marks_[number].get();
}

}  // namespace kiln
