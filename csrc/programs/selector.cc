#include "programs/selector.h"

#include "host/settings.h"
#include "pjrt/compile_options.h"
#include "shapes/close.h"
#include "shapes/pad.h"

namespace tpu::programs {
namespace {

constexpr size_t kMostHistories = 512;

std::string describe(const shapes::Padding& padding, const ir::Numbers& values) {
  std::vector<std::string> symbols;
  for (size_t i = 0; i < values.size(); ++i) {
    if (padding.capacities[i] > 0) symbols.push_back(str(values[i], " to ", padding.capacities[i]));
  }
  return symbols.empty() ? "; offsets are now run-time inputs" : str("; padding ", join(symbols));
}

// The search for one trace's program.
class Search {
 public:
  Search(const shapes::Trace& trace, const std::vector<bool>& donatable, const pjrt::Options& flags,
         ProgramCache& cache, ShapeHistory& history, Explainer& explainer, PaddingMode mode)
      : cache_(cache),
        trace_(trace),
        flags_(flags),
        history_(history),
        explainer_(explainer),
        mode_(mode),
        donatable_(history.observe(trace, donatable)),
        structure_(Hash(trace.structure()).add_all(donatable_)) {
    if (!flags.empty()) structure_.add(pjrt::compile_options(flags));
  }

  Selection run() {
    const Hash key = Hash(structure_).add_all(trace_.numbers());
    if (ProgramPtr program = cache_.from_memory(key))
      return {promoted(std::move(program), key, nullptr)};
    using enum ShapeHistory::Verdict;
    const auto verdict =
        mode_ == PaddingMode::Off ? Exact : history_.judge_miss(key, is_slow_to_compile());
    const bool may_pad = verdict != Exact;
    if (may_pad) {
      if (Selection selection = find_padded(/*on_disk=*/false); selection.program) {
        if (verdict == PadAndPrepare) prepare(recipe(key, nullptr));
        return selection;
      }
    }

    history_.widen_pattern(trace_.numbers());
    Selection selection{cache_.from_disk(recipe(key, nullptr))};
    if (!selection.program && may_pad) {
      if (const auto entry = cache_.disk().read(history_key())) history_.adopt(*entry, trace_);
      selection = find_padded(/*on_disk=*/true);
      if (!selection.program) selection = compile_padded();
    }
    if (!selection.program)
      selection = {cache_.compile(recipe(key, nullptr), explainer_.explain(trace_))};
    explainer_.remember(trace_);
    return selection;
  }

 private:
  Recipe recipe(const Hash& key, const shapes::Padding* padding) const {
    return {
        key,
        [this, padding] {
          return shapes::close(trace_, padding,
                               padding != nullptr && mode_ == PaddingMode::Poisoned);
        },
        {shapes::count_words(trace_) + (padding != nullptr ? std::ssize(padding->capacities) : 0),
         std::ssize(trace_.checks())},
        donatable_,
        flags_};
  }

  bool is_slow_to_compile() const {
    constexpr int32_t kLargestQuickTrace = 256;
    return trace_.size() > kLargestQuickTrace;
  }

  // If it cannot be made, that is reported when it is really needed.
  void prepare(const Recipe& recipe) {
    try {
      cache_.prepare(recipe);
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  // Counts a run of a program. Blocks that have run often enough are compiled as one program in the
  // background, which replaces them after as many runs again, unless it takes much more memory.
  ProgramPtr promoted(ProgramPtr program, const Hash& key, const shapes::Padding* padding) {
    const int64_t bar = program->schedule.runs_to_earn_whole;
    const int64_t runs = bar > 0 ? ++program->runs : -1;
    if (runs != bar && runs < 2 * bar) return program;
    Recipe whole = recipe(Hash(key).add("whole"), padding);
    whole.may_split = false;
    if (runs == bar) {
      prepare(whole);
      return program;
    }
    try {
      constexpr int64_t kNegligibleBytes = 16 << 20;
      ProgramPtr faster = cache_.compile(whole, str("its blocks have run ", runs, " times"));
      if (faster->peak_bytes <= program->peak_bytes + program->peak_bytes / 8 + kNegligibleBytes) {
        cache_.replace(key, faster);
        return faster;
      }
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the blocks still work.
    }
    program->runs = INT64_MIN;
    return program;
  }

  Hash history_key() const { return Hash(trace_.structure()).add("paddings"); }

  Hash padded_key(const Hash& padding) const {
    return Hash(structure_).add(padding).add(static_cast<uint64_t>(mode_));
  }

  Selection find_padded(bool on_disk) {
    for (const auto& each : history_.paddings()) {
      const auto& [padding, hash] = *each;
      auto values = padding.cover(trace_.numbers());
      if (!values) continue;
      ProgramPtr program = cache_.from_memory(padded_key(hash));
      if (!program && on_disk) program = cache_.from_disk(recipe(padded_key(hash), &padding));
      if (!program) continue;
      if (const auto next =
              is_slow_to_compile() ? history_.foresee(trace_, *each, *values) : std::nullopt)
        prepare(recipe(padded_key(next->hash()), &*next));
      return {promoted(std::move(program), padded_key(hash), &padding), std::move(*values)};
    }
    return {};
  }

  Selection compile_padded() {
    auto padding = history_.choose_padding(trace_);
    if (!padding) return {};
    Selection selection{.symbol_values = padding->cover(trace_.numbers()).value_or(ir::Numbers())};
    try {
      selection.program =
          cache_.compile(recipe(padded_key(padding->hash()), &*padding),
                         explainer_.explain(trace_) + describe(*padding, selection.symbol_values));
    } catch (const shapes::CannotPad&) {
      return {};
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::OutOfMemory) throw;
      return {};  // It may still fit without the padding.
    }
    history_.add(std::move(*padding));
    cache_.disk().write(history_key(), history_.serialize());
    return selection;
  }

  ProgramCache& cache_;
  const shapes::Trace& trace_;
  const pjrt::Options& flags_;
  ShapeHistory& history_;
  Explainer& explainer_;
  PaddingMode mode_;
  std::vector<bool> donatable_;
  Hash structure_;
};

}  // namespace

ProgramSelector::ProgramSelector(ProgramCache& cache)
    : cache_(cache),
      mode_(settings::padding() ? PaddingMode::On : PaddingMode::Off),
      histories_(kMostHistories) {}

std::shared_ptr<ShapeHistory> ProgramSelector::history_of(const Hash& structure) {
  std::shared_ptr<ShapeHistory> evicted;
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<ShapeHistory>& history = histories_.find_or_add(structure, evicted);
  return history ? history : history = std::make_shared<ShapeHistory>();
}

Selection ProgramSelector::select(const shapes::Trace& trace, const std::vector<bool>& donatable,
                                  const pjrt::Options& flags) {
  const std::shared_ptr<ShapeHistory> history = history_of(trace.structure());
  return Search(trace, donatable, flags, cache_, *history, explainer_, mode_).run();
}

void ProgramSelector::clear() {
  explainer_.clear();
  cache_.clear_memory();
  const std::scoped_lock lock(mutex_);
  histories_ = decltype(histories_)(kMostHistories);
}

}  // namespace tpu::programs
