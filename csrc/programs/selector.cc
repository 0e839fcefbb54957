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
  for (size_t i = 0; i < padding.capacities.size(); ++i) {
    if (padding.capacities[i] > 0) symbols.push_back(str(values[i], " to ", padding.capacities[i]));
  }
  constexpr size_t kMostShown = 6;
  if (symbols.size() > kMostShown) {
    symbols[kMostShown] = str("and ", symbols.size() - kMostShown, " more");
    symbols.resize(kMostShown + 1);
  }
  return symbols.empty() ? "; offsets are now run-time inputs" : str("; padding ", join(symbols));
}

}  // namespace

// The search for one trace's program.
class ProgramSelector::Search {
 public:
  Search(ProgramSelector& selector, const Query& query)
      : selector_(selector),
        cache_(selector.cache_),
        query_(query),
        trace_(query.trace),
        mode_(query.is_replay ? PaddingMode::Off : selector.mode_.load()),
        history_(selector.history_of(trace_.structure())),
        donatable_(history_->observe(trace_, query.donatable)),
        structure_(Hash(trace_.structure()).add(trace_.functions()).add_all(donatable_)) {
    if (query.is_replay) structure_.add("replay");
    if (!query.flags.empty()) structure_.add(pjrt::compile_options(query.flags));
  }

  Selection run() {
    const Hash key = Hash(structure_).add_all(trace_.numbers());
    using enum ShapeHistory::Verdict;
    if (ProgramPtr exact = cache_.from_memory(key)) {
      // Its sizes may have come again by chance, from a program that has padded them.
      if (mode_ != PaddingMode::Off && history_->has_paddings()) inputs_ = query_.inputs();
      Selection padded = inputs_.are_padded && judge_miss(key) != Exact
                             ? find_padded(/*on_disk=*/false)
                             : Selection();
      return padded.program ? padded : Selection{promoted(std::move(exact), key, nullptr)};
    }
    const auto verdict = mode_ == PaddingMode::Off ? Exact : judge_miss(key);
    const bool may_pad = verdict != Exact;
    if (may_pad) {
      inputs_ = query_.inputs();
      if (Selection selection = find_padded(/*on_disk=*/false); selection.program) {
        if (verdict == PadAndPrepare) prepare(recipe(key, nullptr));
        return selection;
      }
    }

    if (!member_ && !query_.is_replay) history_->widen_pattern(trace_.numbers());
    Selection selection{cache_.from_disk(recipe(key, nullptr))};
    if (!selection.program && may_pad) {
      if (const auto entry = cache_.disk().read(history_key())) history_->adopt(*entry, trace_);
      selection = find_padded(/*on_disk=*/true);
      if (!selection.program) selection = compile_padded();
    }
    if (!selection.program)
      selection = {cache_.compile(recipe(key, nullptr), selector_.explainer_.explain(trace_))};
    selector_.explainer_.remember(trace_);
    return selection;
  }

 private:
  using PaddedPtr = ShapeHistory::Paddings::value_type;

  // A padding that suits the trace.
  struct Candidate {
    PaddedPtr padded;
    ir::Numbers values;
    shapes::Padding::Work work;
  };

  // From here on, a member of a family of loops goes by the history of that.
  ShapeHistory::Verdict judge_miss(const Hash& key) {
    member_ = selector_.families_.find(trace_);
    // Where only offsets vary nothing is wasted, so an exact program would gain nothing.
    const auto is_free = [&](const PaddedPtr& each) {
      return std::ranges::max(each->padding.capacities) == 0 &&
             each->padding.cover(trace_.numbers());
    };
    if (!member_ && std::ranges::any_of(history_->paddings(), is_free))
      return ShapeHistory::Verdict::Pad;
    if (!member_) return history_->judge_miss(key, trace_.numbers(), is_slow_to_compile());
    history_ = selector_.history_of(member_->history);
    member_values_ = shapes::match(member_->pattern, trace_.numbers()).value_or(ir::Numbers());
    return history_->judge_miss(
        key, {member_values_.begin(), member_values_.begin() + member_->size_count},
        is_slow_to_compile());
  }

  const shapes::Pattern& pattern_of(const shapes::Padding& padding) const {
    return member_ ? member_->pattern : padding.pattern;
  }

  Recipe recipe(const Hash& key, const shapes::Padding* padding) const {
    const int64_t symbols =
        padding == nullptr ? 0 : std::ssize(member_ ? member_values_ : padding->capacities);
    const auto graph = [this, padding, symbols] {
      if (padding == nullptr) return shapes::close(trace_, nullptr);
      shapes::Padding own{pattern_of(*padding), padding->capacities};
      own.capacities.resize(symbols);
      return shapes::close(trace_, &own, mode_ == PaddingMode::Poisoned);
    };
    return {.key = key,
            .graph = graph,
            .signature = {shapes::count_words(trace_) + symbols, std::ssize(trace_.checks())},
            .donatable = donatable_,
            .flags = query_.flags,
            .splitting = splitting(padding != nullptr)};
  }

  // A program that appends to an input, and has come again with other sizes, is a step of a loop
  // such as decoding. Like a replay, it will run so often that its launches matter.
  Splitting splitting(bool is_padded) const {
    if (member_ && is_padded) return Splitting::ByTurns;
    const auto appends = [&](int32_t at) {
      return trace_[at].op == ir::Op::Concat && trace_[at].operands[0]->op == ir::Op::Data;
    };
    const bool is_step = is_padded && std::ranges::any_of(trace_.output_positions(), appends);
    return query_.is_replay || is_step ? Splitting::FewLaunches : Splitting::ByRepeats;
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
    whole.splitting = Splitting::None;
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

  Hash history_key() const {
    return Hash(member_ ? member_->history : trace_.structure()).add("paddings");
  }

  Hash padded_key(const Hash& padding) const {
    return Hash(structure_)
        .add(padding)
        .add(member_ ? member_->pattern_hash : Hash())
        .add(static_cast<uint64_t>(mode_));
  }

  // Nothing, unless it has room for the trace and takes the fitted inputs as they are.
  std::optional<Candidate> consider(const PaddedPtr& padded) const {
    const shapes::Padding& padding = padded->padding;
    auto values = !member_                        ? padding.cover(trace_.numbers())
                  : padding.holds(member_values_) ? std::optional(member_values_)
                                                  : std::nullopt;
    if (!values) return std::nullopt;
    const ir::Numbers inherited = shapes::inherited_capacities(pattern_of(padding), inputs_.fitted,
                                                               padding.capacities.size());
    for (size_t i = 0; i < inherited.size(); ++i) {
      if (inherited[i] > 0 && padding.capacities[i] > 0 && inherited[i] != padding.capacities[i])
        return std::nullopt;
    }
    const shapes::Padding::Work work = padding.work_for(*values, inherited);
    return Candidate{padded, std::move(*values), work};
  }

  // Gives what `take` makes of the cheapest padding that suits, and of which it makes something.
  Selection take_first(const std::function<ProgramPtr(const Candidate&)>& take) {
    const ShapeHistory::Paddings paddings = history_->paddings();
    std::vector<Candidate> wasteful;
    for (const PaddedPtr& padded : paddings) {
      std::optional<Candidate> candidate = consider(padded);
      if (!candidate) continue;
      if (candidate->work.padded > candidate->work.allowed) {
        wasteful.push_back(std::move(*candidate));
      } else if (ProgramPtr program = take(*candidate)) {
        return selected(std::move(program), std::move(*candidate));
      }
    }
    for (Candidate& candidate : wasteful) {
      if (ProgramPtr program = history_->can_afford(candidate.work) ? take(candidate) : nullptr)
        return selected(std::move(program), std::move(candidate));
    }
    return {};
  }

  Selection selected(ProgramPtr program, Candidate candidate) {
    history_->account(candidate.work);
    Selection selection{std::move(program), std::move(candidate.values)};
    if (const shapes::Padding& padding = candidate.padded->padding; !padding.fitted.empty()) {
      selection.fitted_inputs =
          shapes::fitted_axes(trace_, pattern_of(padding), padding.fitted, trace_.inputs());
      selection.fitted_outputs = shapes::fitted_axes(trace_, pattern_of(padding), padding.fitted,
                                                     trace_.output_positions());
    }
    return selection;
  }

  Selection find_padded(bool on_disk) {
    return take_first([&](const Candidate& candidate) -> ProgramPtr {
      const auto& [padding, hash] = *candidate.padded;
      ProgramPtr program = cache_.from_memory(padded_key(hash));
      if (!program && on_disk) program = cache_.from_disk(recipe(padded_key(hash), &padding));
      if (!program) return nullptr;
      if (const auto next = is_slow_to_compile() && !member_
                                ? history_->foresee(trace_, *candidate.padded, candidate.values)
                                : std::nullopt)
        prepare(recipe(padded_key(next->hash()), &*next));
      return promoted(std::move(program), padded_key(hash), &padding);
    });
  }

  std::optional<shapes::Padding> choose_padding(const shapes::Pattern& pattern) const {
    shapes::Occurrences seen = history_->occurrences(trace_.numbers());
    seen.given = inputs_.fitted;
    if (!member_) return shapes::choose_padding(trace_, pattern, seen);
    ir::Numbers highest = member_values_;
    std::ranges::copy(seen.highest, highest.begin());
    seen.highest = shapes::substitute(pattern, highest);
    auto padding = shapes::choose_padding(trace_, pattern, seen);
    if (padding) {
      padding->pattern.clear();
      padding->capacities.resize(member_->size_count);
      if (!padding->fitted.empty()) padding->fitted.resize(member_->size_count);
    }
    return padding;
  }

  ProgramPtr compile(const Candidate& candidate) {
    const auto& [padding, hash] = *candidate.padded;
    return cache_.compile(
        recipe(padded_key(hash), &padding),
        selector_.explainer_.explain(trace_) + describe(padding, candidate.values));
  }

  Selection compile_padded() {
    const shapes::Pattern pattern = member_ ? member_->pattern : history_->pattern();
    try {
      // A program with other turns, kernels or donations has most of its blocks in common.
      Selection selection = take_first([&](const Candidate& candidate) {
        return pattern_of(candidate.padded->padding) == pattern ? compile(candidate) : nullptr;
      });
      auto padding = selection.program ? std::nullopt : choose_padding(pattern);
      if (!padding) return selection;
      auto candidate =
          consider(std::make_shared<const ShapeHistory::Padded>(*padding, padding->hash()));
      if (!candidate) return {};
      selection = selected(compile(*candidate), *candidate);
      history_->add(std::move(*padding));
      cache_.disk().write(history_key(), history_->serialize());
      return selection;
    } catch (const shapes::CannotPad&) {
      return {};
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::OutOfMemory) throw;
      return {};  // It may still fit without the padding.
    }
  }

  ProgramSelector& selector_;
  ProgramCache& cache_;
  const Query& query_;
  const shapes::Trace& trace_;
  PaddingMode mode_;
  std::shared_ptr<ShapeHistory> history_;
  std::vector<bool> donatable_;
  Hash structure_;
  Inputs inputs_;
  LoopFamilies::MemberPtr member_;
  ir::Numbers member_values_;
};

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

Selection ProgramSelector::select(const Query& query) { return Search(*this, query).run(); }

void ProgramSelector::clear() {
  explainer_.clear();
  families_.clear();
  cache_.clear_memory();
  const std::scoped_lock lock(mutex_);
  histories_ = decltype(histories_)(kMostHistories);
}

}  // namespace tpu::programs
