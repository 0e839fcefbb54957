#include "runtime/chooser.h"

#include "ir/close.h"
#include "ir/pad.h"
#include "runtime/settings.h"

namespace tpu::runtime {
namespace {

constexpr size_t kMostFamilies = 512;
constexpr size_t kMostPaddedPerFamily = 32;

Hash paddings_key(const ir::Trace& trace) { return Hash(trace.structure()).add("paddings"); }

std::string describe(const ir::Padding& padding, const ir::Numbers& values) {
  std::vector<std::string> symbols;
  for (size_t i = 0; i < values.size(); ++i) {
    if (padding.capacities[i] > 0) symbols.push_back(str(values[i], " to ", padding.capacities[i]));
  }
  return symbols.empty() ? "; offsets are now run-time inputs" : str("; padding ", join(symbols));
}

}  // namespace

Chooser& Chooser::get() {
  static auto& chooser = *new Chooser;
  return chooser;
}

Chooser::Chooser()
    : families_(kMostFamilies), mode_(settings::padding() ? PaddingMode::On : PaddingMode::Off) {}

void Chooser::clear() {
  families_.clear();
  explainer_ = {};
  ProgramCache::get().clear_memory();
}

// The bar rises as programs are earned, since data sorted by length repeats each size for a
// while and never returns to it.
bool Chooser::Family::earns_exact_program(const Hash& key) {
  constexpr int kWindow = 64;
  recent_misses.push_back(key);
  if (recent_misses.size() > kWindow) recent_misses.pop_front();
  const int bar = 8 << std::min(exact_programs_earned / 4, 3);
  if (std::ranges::count(recent_misses, key) < bar) return false;
  std::erase(recent_misses, key);
  ++exact_programs_earned;
  return true;
}

void Chooser::Family::widen_pattern(const ir::Pattern& other) {
  pattern = std::exchange(seen, true) ? ir::generalise(pattern, other) : other;
}

Choice Chooser::choose(const ir::Trace& trace) {
  Family& family = families_[trace.structure()];
  return choose(trace, family, std::exchange(family.latest, trace.numbers()));
}

Choice Chooser::choose(const ir::Trace& trace, Family& family, const ir::Numbers& previous) {
  ProgramCache& cache = ProgramCache::get();
  const Hash key = Hash(trace.structure()).add_all(trace.numbers());
  if (ProgramPtr program = cache.from_memory(key)) return {std::move(program)};
  const bool may_pad = mode_ != PaddingMode::Off && !family.earns_exact_program(key);
  if (may_pad) {
    if (Choice choice = find_padded(trace, family, false); choice.program) return choice;
  }

  family.widen_pattern(trace.numbers());
  const Recipe exact = recipe(trace, key, nullptr);
  Choice choice{cache.from_disk(exact)};
  if (!choice.program && may_pad) {
    load_paddings(trace, family);
    choice = find_padded(trace, family, true);
    if (!choice.program) choice = compile_padded(trace, family, previous);
  }
  if (!choice.program) choice = {cache.compile(exact, explainer_.explain(trace))};
  explainer_.remember(trace);
  return choice;
}

Choice Chooser::find_padded(const ir::Trace& trace, const Family& family, bool on_disk) {
  ProgramCache& cache = ProgramCache::get();
  // The list is kept smallest first.
  for (const auto& [padding, key] : family.padded) {
    auto values = padding.cover(trace.numbers());
    if (!values) continue;
    ProgramPtr program =
        on_disk ? cache.from_disk(recipe(trace, key, &padding)) : cache.from_memory(key);
    if (program) return {std::move(program), std::move(*values)};
    if (!on_disk) break;  // A better fit may be on disk.
  }
  return {};
}

Choice Chooser::compile_padded(const ir::Trace& trace, Family& family,
                               const ir::Numbers& previous) {
  auto padding = ir::choose_padding(trace, family.pattern, previous);
  if (!padding) return {};
  const Padded added = keyed(trace, std::move(*padding));
  Choice choice{.symbol_values = added.padding.cover(trace.numbers()).value_or(ir::Numbers())};
  try {
    choice.program = ProgramCache::get().compile(
        recipe(trace, added.key, &added.padding),
        explainer_.explain(trace) + describe(added.padding, choice.symbol_values));
  } catch (const ir::CannotPad&) {
    return {};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::OutOfMemory) throw;
    return {};  // It may still fit without the padding.
  }
  family.add(added);
  save_paddings(trace, family);
  return choice;
}

void Chooser::Family::add(const Padded& program) {
  if (std::ranges::count(padded, program.key, &Padded::key) > 0) return;
  if (padded.size() == kMostPaddedPerFamily) padded.erase(padded.begin());
  const auto volume = [](const Padded& each) {
    return each.padding.volume(each.padding.capacities);
  };
  padded.insert(std::ranges::upper_bound(padded, volume(program), {}, volume), program);
}

Recipe Chooser::recipe(const ir::Trace& trace, const Hash& key, const ir::Padding* padding) const {
  const bool poison = mode_ == PaddingMode::Poisoned;
  return {key, [&trace, padding, poison] { return ir::close(trace, padding, poison); },
          trace.donatable()};
}

Chooser::Padded Chooser::keyed(const ir::Trace& trace, ir::Padding padding) const {
  const Hash key = Hash(trace.structure()).add(padding.hash()).add(static_cast<uint64_t>(mode_));
  return {std::move(padding), key};
}

void Chooser::load_paddings(const ir::Trace& trace, Family& family) const {
  const auto entry = ProgramCache::get().disk().read(paddings_key(trace));
  if (!entry) return;
  for (EntryReader reader(*entry); !reader.rest().empty();) {
    ir::Padding padding{reader.list(), reader.list(), reader.list()};
    // Another program's history is only adopted if it has the same sizes varying.
    if (ir::match(padding.pattern, trace.numbers())) family.widen_pattern(padding.pattern);
    family.add(keyed(trace, std::move(padding)));
  }
}

void Chooser::save_paddings(const ir::Trace& trace, const Family& family) {
  EntryWriter entry;
  for (const Padded& each : family.padded) {
    entry.list(each.padding.pattern);
    entry.list(each.padding.capacities);
    entry.list(each.padding.largest);
  }
  ProgramCache::get().disk().write(paddings_key(trace), entry.finish());
}

}  // namespace tpu::runtime
