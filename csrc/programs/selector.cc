#include "programs/selector.h"

#include "host/settings.h"
#include "pjrt/compile_options.h"
#include "shapes/close.h"
#include "shapes/pad.h"

namespace tpu::runtime {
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
         ShapeHistory& history, Explainer& explainer, PaddingMode mode)
      : trace_(trace),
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
    if (ProgramPtr program = cache_.from_memory(key)) return {std::move(program)};
    const bool may_pad = mode_ != PaddingMode::Off && !history_.earns_exact_program(key);
    if (may_pad) {
      if (Selection choice = find_padded(/*on_disk=*/false); choice.program) return choice;
    }

    history_.widen_pattern(trace_.numbers());
    Selection choice{cache_.from_disk(recipe(key, nullptr))};
    if (!choice.program && may_pad) {
      history_.load(trace_, cache_.disk());
      choice = find_padded(/*on_disk=*/true);
      if (!choice.program) choice = compile_padded();
    }
    if (!choice.program)
      choice = {cache_.compile(recipe(key, nullptr), explainer_.explain(trace_))};
    explainer_.remember(trace_);
    return choice;
  }

 private:
  Recipe recipe(const Hash& key, const shapes::Padding* padding) const {
    return {key,
            [this, padding] {
              return shapes::close(trace_, padding,
                                   padding != nullptr && mode_ == PaddingMode::Poisoned);
            },
            donatable_, flags_};
  }

  Hash padded_key(const Hash& padding) const {
    return Hash(structure_).add(padding).add(static_cast<uint64_t>(mode_));
  }

  Selection find_padded(bool on_disk) {
    for (const auto& [padding, hash] : history_.padded()) {
      auto values = padding.cover(trace_.numbers());
      if (!values) continue;
      ProgramPtr program = cache_.from_memory(padded_key(hash));
      if (!program && on_disk) program = cache_.from_disk(recipe(padded_key(hash), &padding));
      if (program) return {std::move(program), std::move(*values)};
    }
    return {};
  }

  Selection compile_padded() {
    auto padding = shapes::choose_padding(trace_, history_.pattern(), history_.previous());
    if (!padding) return {};
    Selection choice{.symbol_values = padding->cover(trace_.numbers()).value_or(ir::Numbers())};
    try {
      choice.program =
          cache_.compile(recipe(padded_key(padding->hash()), &*padding),
                         explainer_.explain(trace_) + describe(*padding, choice.symbol_values));
    } catch (const shapes::CannotPad&) {
      return {};
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::OutOfMemory) throw;
      return {};  // It may still fit without the padding.
    }
    history_.add(std::move(*padding));
    history_.save(trace_, cache_.disk());
    return choice;
  }

  ProgramCache& cache_ = ProgramCache::get();
  const shapes::Trace& trace_;
  const pjrt::Options& flags_;
  ShapeHistory& history_;
  Explainer& explainer_;
  PaddingMode mode_;
  const std::vector<bool>& donatable_;
  Hash structure_;
};

}  // namespace

ProgramSelector& ProgramSelector::get() {
  static auto& selector = *new ProgramSelector;
  return selector;
}

ProgramSelector::ProgramSelector()
    : histories_(kMostHistories), mode_(settings::padding() ? PaddingMode::On : PaddingMode::Off) {}

Selection ProgramSelector::choose(const shapes::Trace& trace, const std::vector<bool>& donatable,
                                  const pjrt::Options& flags) {
  return Search(trace, donatable, flags, histories_[trace.structure()], explainer_, mode_).run();
}

void ProgramSelector::clear() {
  histories_.clear();
  explainer_ = {};
  ProgramCache::get().clear_memory();
}

}  // namespace tpu::runtime
