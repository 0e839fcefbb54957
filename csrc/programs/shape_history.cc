#include "programs/shape_history.h"

namespace tpu::runtime {
namespace {

constexpr size_t kMostVariants = 32;

Hash paddings_key(const shapes::Trace& trace) { return Hash(trace.structure()).add("paddings"); }

}  // namespace

const std::vector<bool>& ShapeHistory::observe(const shapes::Trace& trace,
                                               const std::vector<bool>& donatable) {
  previous_.swap(latest_);
  latest_ = trace.numbers();

  // A donation that is missed, or refused at launch, costs one copy of the buffer.
  constexpr int64_t kNegligibleBytes = 256 << 10;
  for (const std::vector<bool>& earlier : donations_) {
    int64_t bytes = 0;
    for (size_t i = 0; i < earlier.size(); ++i) {
      const ir::Node& input = trace[trace.inputs()[i]];
      if (earlier[i] != donatable[i]) bytes += ir::product(input.shape) * width(input.dtype);
    }
    if (bytes <= kNegligibleBytes) return earlier;
  }
  if (donations_.size() == kMostVariants) donations_.pop_back();
  return donations_.emplace_back(donatable);
}

// The bar rises as programs are earned, since data sorted by length repeats each size for a
// while and never returns to it.
bool ShapeHistory::earns_exact_program(const Hash& key) {
  constexpr int kRemembered = 64;
  recent_misses_.push_back(key);
  if (recent_misses_.size() > kRemembered) recent_misses_.pop_front();
  const int bar = 8 << std::min(exact_programs_earned_ / 4, 3);
  if (std::ranges::count(recent_misses_, key) < bar) return false;
  std::erase(recent_misses_, key);
  ++exact_programs_earned_;
  return true;
}

void ShapeHistory::widen_pattern(const shapes::Pattern& other) {
  pattern_ = pattern_ ? shapes::generalise(*pattern_, other) : other;
}

void ShapeHistory::add(shapes::Padding padding) {
  const Hash hash = padding.hash();
  if (std::ranges::count(padded_, hash, &Padded::hash) > 0) return;
  if (padded_.size() == kMostVariants) padded_.erase(padded_.begin());
  const auto volume = [](const Padded& each) {
    return each.padding.volume(each.padding.capacities);
  };
  Padded added{std::move(padding), hash};
  const auto place = std::ranges::upper_bound(padded_, volume(added), {}, volume);
  padded_.insert(place, std::move(added));
}

void ShapeHistory::load(const shapes::Trace& trace, const DiskCache& disk) {
  const auto entry = disk.read(paddings_key(trace));
  if (!entry) return;
  for (EntryReader reader(*entry); !reader.rest().empty();) {
    shapes::Padding padding{reader.list(), reader.list(), reader.list()};
    // Another process's history is only adopted if the same sizes vary in it.
    if (shapes::match(padding.pattern, trace.numbers())) widen_pattern(padding.pattern);
    add(std::move(padding));
  }
}

void ShapeHistory::save(const shapes::Trace& trace, DiskCache& disk) const {
  EntryWriter entry;
  for (const Padded& each : padded_) {
    entry.list(each.padding.pattern);
    entry.list(each.padding.capacities);
    entry.list(each.padding.largest);
  }
  disk.write(paddings_key(trace), entry.finish());
}

}  // namespace tpu::runtime
