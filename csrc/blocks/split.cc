#include "blocks/split.h"

#include <map>
#include <numeric>
#include <unordered_set>

#include "blocks/kinds.h"
#include "blocks/turns.h"
#include "ir/build/builder.h"
#include "ir/donation.h"

namespace tpu::blocks {
namespace {

using namespace ir;

// A whole program is better fused and launched once, so splitting must save this many items.
constexpr double kLeastSaving = 96;
// Or keep this many bytes out of it.
constexpr double kLeastSavedBytes = 128 << 20;
// To store or copy this much in vain at each launch is cheaper than compiling another block.
constexpr int64_t kNegligibleBytes = 256 << 10;

// Joining the results of a long loop would otherwise be one item that grows with the loop.
Value concat_in_groups(const Node& node, const Values& operands) {
  constexpr int64_t kGroup = 16, kLeastParts = 4 * kGroup;
  const auto differs = [&](const Value& part) { return part.shape() != operands[0].shape(); };
  if (node.op != Op::Concat || operands.size() <= kLeastParts ||
      std::ranges::any_of(operands, differs))
    return {};
  const int64_t axis = node.as<attr::Concat>().axis;
  Value whole = zeros(node.shape, node.dtype);
  Dims start(node.shape.size(), 0);
  for (int64_t first = 0; first < operands.size(); first += kGroup) {
    start[axis] = first * operands[0].size(axis);
    whole = update(whole,
                   concat(operands.slice(first, std::min(first + kGroup, operands.size())), axis),
                   start);
  }
  return whole;
}

// Each output and each flag becomes a result that is a node of its own, since it needs a buffer.
Graph prepared(Graph graph, Signature signature) {
  if (signature.checks > 1) {
    const Value flags = std::move(graph.results.back());
    graph.results.pop_back();
    graph.results.insert(graph.results.end(), flags->operands.begin(), flags->operands.end());
  }
  const auto is_wide = [](const Node* node) {
    return node->op == Op::Concat && concat_in_groups(*node, node->operands);
  };
  if (std::ranges::any_of(topological_order(graph), is_wide))
    graph = rewrite(graph, concat_in_groups, Order::Recorded);
  std::unordered_set<const Node*> seen;
  for (Value& result : graph.results) {
    if (result->op == Op::Parameter || !seen.insert(result.node()).second)
      result = make(Op::Reshape, result.dtype(), result.shape(), {result});
  }
  return graph;
}

class Splitter {
 public:
  Splitter(const Graph& graph, Signature signature, const std::vector<bool>& donatable,
           Splitting splitting)
      : by_turns_(splitting == Splitting::ByTurns),
        few_launches_(splitting == Splitting::FewLaunches),
        graph_(graph),
        donatable_(donatable),
        inputs_(static_cast<int32_t>(graph.parameters.size()) - (signature.words > 0)),
        outputs_(static_cast<int32_t>(std::ssize(graph.results) - signature.checks)),
        sequence_(graph, outputs_, signature.words > 0 ? graph.parameters.back().node() : nullptr),
        trace_(sequence_.trace()),
        costs_(sequence_) {}

  std::optional<Split> run() {
    find_instances();
    if (!is_worth_it()) return std::nullopt;
    assign_registers();
    split_.schedule.steps.resize(instances_.size());
    for (const std::vector<int32_t>& kind : kinds()) {
      for (const auto& [outputs, steps] : by_outputs(kind)) add_blocks(outputs, steps);
    }
    for (Schedule::Step& step : split_.schedule.steps) {
      for (int32_t& word : step.words)
        word = word < 0 ? ~word : word + static_cast<int32_t>(split_.schedule.constants.size());
    }
    split_.schedule.runs_to_earn_whole = by_turns_ ? 0 : runs_to_earn_whole();
    return std::move(split_);
  }

 private:
  using Steps = std::vector<int32_t>;

  // Ranges with the same tokens may yet be wired differently. Neighbours that turn out to be the
  // only ones of their kinds are joined again.
  void find_instances() {
    if (by_turns_) {
      for (const Range range : find_turns(sequence_, costs_))
        instances_.emplace_back(sequence_, range);
      return;
    }
    std::vector<Instance> found;
    std::unordered_map<Hash, int> counts;
    for (const Range range : find_repeats(sequence_, costs_, few_launches_))
      ++counts[found.emplace_back(sequence_, range).kind];
    const auto may_join = [&](const Instance& instance) {
      return counts[instance.kind] == 1 && !sequence_.stands_alone(instance.range.first);
    };
    for (size_t i = 0, next = 0; i < found.size(); i = next) {
      const int32_t first = found[i].range.first;
      for (next = i + 1; next < found.size() && may_join(found[i]) && may_join(found[next]) &&
                         costs_.size(first, found[next].range.end) <= kLargestBlock;) {
        ++next;
      }
      instances_.push_back(next == i + 1 ? std::move(found[i])
                                         : Instance(sequence_, {first, found[next - 1].range.end}));
    }
  }

  std::vector<Steps> kinds() const {
    std::vector<Steps> all;
    std::unordered_map<Hash, size_t> known;
    for (int32_t step = 0; step < std::ssize(instances_); ++step) {
      const auto [entry, added] = known.try_emplace(instances_[step].kind, all.size());
      (added ? all.emplace_back() : all[entry->second]).push_back(step);
    }
    return all;
  }

  bool is_worth_it() const {
    // Other programs will have most of these blocks too.
    const auto stands_alone = [&](const Instance& each) {
      return sequence_.stands_alone(each.range.first);
    };
    if (instances_.size() > 1 && (by_turns_ || std::ranges::any_of(instances_, stands_alone)))
      return true;
    double saved = 0, saved_bytes = 0;
    for (const Steps& kind : kinds()) {
      const auto [first, end] = instances_[kind[0]].range;
      saved += static_cast<double>(kind.size() - 1) * costs_.size(first, end) - kBlockCost;
      // Pieces that hand on large values run in turn, and share their memory in any case.
      const double bytes = costs_.bytes(first, end);
      if (64 * costs_.crossing(end) < bytes)
        saved_bytes += static_cast<double>(kind.size() - 1) * bytes;
    }
    return instances_.size() > 1 && (saved >= kLeastSaving || saved_bytes >= kLeastSavedBytes ||
                                     costs_.size(0, sequence_.size()) > kLargestBlock);
  }

  // The whole program is not worth compiling before its blocks have run for as long as that takes.
  int64_t runs_to_earn_whole() const {
    constexpr double kLargestWhole = 4 * kLargestBlock, kBearableLoss = 0.03, kLeastRuns = 64;
    const double size = costs_.size(0, sequence_.size()), work = costs_.work(0, sequence_.size());
    double loss = kWorkOfALaunch * static_cast<double>(instances_.size() - 1);
    for (int32_t at = 0; at < trace_.size(); ++at) {
      if (registers_[at] >= inputs_ + outputs_)
        loss += static_cast<double>(bytes_of(trace_[at])) / kBytesPerWork;
    }
    if (size > kLargestWhole || loss < kBearableLoss * work) return 0;
    return static_cast<int64_t>(std::max(size * kWorkOfCompiling / work, kLeastRuns));
  }

  void assign_registers() {
    std::unordered_map<const Node*, int32_t> parameters;
    for (int32_t i = 0; i < inputs_; ++i) parameters[graph_.parameters[i].node()] = i;
    registers_.assign(trace_.size(), -1);
    last_step_.assign(trace_.size(), -1);
    for (int32_t i = 0; i < outputs_; ++i) registers_[trace_.output_positions()[i]] = inputs_ + i;
    int32_t& count = split_.schedule.register_count = inputs_ + outputs_;
    for (int32_t step = 0; step < std::ssize(instances_); ++step) {
      for (const auto [kind, at, is_of_update] : instances_[step].uses) {
        if (kind != Use::Kind::Outside) continue;
        if (registers_[at] < 0)
          registers_[at] = trace_[at].op == Op::Parameter ? parameters.at(&trace_[at]) : count++;
        last_step_[at] = step;
      }
    }
  }

  // One block serves instances that need other items of it, if it stores little in vain for each.
  std::vector<std::pair<std::vector<int32_t>, Steps>> by_outputs(const Steps& kind) const {
    std::map<std::vector<int32_t>, Steps> exact;
    const auto [first, end] = instances_[kind[0]].range;
    for (const int32_t step : kind) {
      std::vector<int32_t> outputs;
      for (int32_t i = 0; i < end - first; ++i) {
        if (registers_[sequence_.position(instances_[step].range.first + i)] >= 0)
          outputs.push_back(i);
      }
      exact[outputs].push_back(step);
    }
    const auto bytes = [&](const std::vector<int32_t>& outputs) {
      int64_t total = 0;
      for (const int32_t i : outputs)
        total += bytes_of(trace_[sequence_.position(instances_[kind[0]].range.first + i)]);
      return total;
    };
    std::vector<std::pair<std::vector<int32_t>, Steps>> groups;
    for (const auto& [outputs, steps] : most_common_first(exact)) {
      std::vector<int32_t> both;
      const auto suits = [&](const auto& group) {
        both.clear();
        std::ranges::set_union(group.first, outputs, std::back_inserter(both));
        // A rare instance may store more in vain, since it does so only once.
        const int64_t wasted = (bytes(both) - bytes(group.first)) * std::ssize(group.second) +
                               (bytes(both) - bytes(outputs)) * std::ssize(steps);
        return !by_turns_ &&
               wasted <= (kNegligibleBytes + bytes(group.first) / 4) * std::ssize(kind);
      };
      const auto group = std::ranges::find_if(groups, suits);
      if (group == groups.end()) {
        groups.emplace_back(outputs, steps);
        continue;
      }
      group->first = both;
      group->second.insert(group->second.end(), steps.begin(), steps.end());
    }
    return groups;
  }

  template <class Key>
  static std::vector<std::pair<Key, Steps>> most_common_first(const std::map<Key, Steps>& groups) {
    std::vector<std::pair<Key, Steps>> sorted(groups.begin(), groups.end());
    std::ranges::stable_sort(sorted, std::greater(),
                             [](const auto& group) { return group.second.size(); });
    return sorted;
  }

  void add_blocks(const std::vector<int32_t>& outputs, const Steps& steps) {
    std::vector<const Instance*> instances;
    for (const int32_t step : steps) instances.push_back(&instances_[step]);
    const Template common(sequence_, instances, outputs, /*moves_updates=*/by_turns_);
    std::map<std::vector<bool>, Steps> by_donatable;
    for (const int32_t step : steps) by_donatable[fill_step(step, common, outputs)].push_back(step);

    // As with whole programs, a launch may donate other buffers than its block expects, at the cost
    // of copying them.
    const auto first_block = static_cast<int32_t>(split_.blocks.size());
    for (const auto& [donatable, users] : most_common_first(by_donatable)) {
      std::vector<bool> paired;
      for (const int64_t result : pair_donations(common.graph, donatable))
        paired.push_back(result >= 0);
      const auto suits = [&](const Split::Block& block) {
        int64_t copied = 0;
        for (size_t i = 0; i < paired.size(); ++i)
          copied += paired[i] != block.donatable[i] ? common.graph.parameters[i].bytes() : 0;
        return copied <= (by_turns_ ? 0 : kNegligibleBytes);
      };
      const auto block =
          std::find_if(split_.blocks.begin() + first_block, split_.blocks.end(), suits) -
          split_.blocks.begin();
      if (block == std::ssize(split_.blocks)) split_.blocks.push_back({common.graph, paired});
      for (const int32_t step : users)
        split_.schedule.steps[step].block = static_cast<int32_t>(block);
    }
  }

  // Gives which of its arguments the launch expects to donate.
  std::vector<bool> fill_step(int32_t index, const Template& common,
                              const std::vector<int32_t>& outputs) {
    const Instance& instance = instances_[index];
    Schedule::Step& step = split_.schedule.steps[index];
    std::unordered_map<int32_t, int> counts;
    for (const int32_t use : common.parameters) ++counts[instance.uses[use].value];
    std::vector<bool> donatable;
    for (const int32_t use : common.parameters) {
      const int32_t at = instance.uses[use].value, source = registers_[at];
      const bool is_last_use = last_step_[at] == index && sequence_.result_index(at) < 0;
      step.arguments.push_back({source, is_last_use, is_last_use && counts[at] == 1});
      donatable.push_back(step.arguments.back().may_donate &&
                          (source >= inputs_ || donatable_[source]));
    }
    std::vector<uint32_t>& constants = split_.schedule.constants;
    for (const int32_t use : common.words) {
      const auto [kind, value, is_of_update] = instance.uses[use];
      // Until all constants are known, they count from -1 downwards.
      step.words.push_back(kind == Use::Kind::Word ? value
                                                   : ~static_cast<int32_t>(constants.size()));
      if (kind == Use::Kind::Offset) constants.push_back(value);
    }
    for (const int32_t i : outputs)
      step.results.push_back(registers_[sequence_.position(instance.range.first + i)]);
    for (const int32_t i : common.flags)
      step.checks.push_back(sequence_.result_index(sequence_.position(instance.range.first + i)) -
                            outputs_);
    return donatable;
  }

  // Then no choice may depend on how often anything occurs.
  bool by_turns_;
  bool few_launches_;
  const Graph& graph_;
  const std::vector<bool>& donatable_;
  int32_t inputs_, outputs_;
  Sequence sequence_;
  const shapes::Trace& trace_;
  Costs costs_;
  std::vector<Instance> instances_;
  // By position in the trace: the register, if a value leaves its block; and the last step to read
  // it.
  std::vector<int32_t> registers_, last_step_;
  Split split_;
};

Split one_for_each_result(const Graph& graph) {
  const auto count = static_cast<int32_t>(graph.results.size());
  Split split{.schedule = {.register_count = 2 * count}};
  for (int32_t i = 0; i < count; ++i) {
    split.blocks.push_back({{{graph.parameters[i]}, {graph.results[i]}}, {false}});
    split.schedule.steps.push_back(
        {.block = i, .arguments = {{i, true, false}}, .results = {count + i}});
  }
  return split;
}

}  // namespace

std::optional<Split> split(const Graph& graph, Signature signature,
                           const std::vector<bool>& donatable, Splitting splitting) {
  if (splitting == Splitting::None) return std::nullopt;
  if (splitting == Splitting::ByResults) return one_for_each_result(graph);
  return Splitter(prepared(graph, signature), signature, donatable, splitting).run();
}

Schedule whole_schedule(int64_t parameters, int64_t results, Signature signature) {
  const auto inputs = static_cast<int32_t>(parameters - (signature.words > 0));
  const auto outputs = static_cast<int32_t>(results - (signature.checks > 0));
  const auto counting = [](int64_t count, int32_t first) {
    std::vector<int32_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), first);
    return numbers;
  };
  Schedule::Step step{.block = 0,
                      .words = counting(signature.words, 0),
                      .results = counting(outputs, inputs),
                      .checks = counting(signature.checks, 0)};
  for (int32_t input = 0; input < inputs; ++input) step.arguments.push_back({input, true, true});
  return {.steps = {std::move(step)}, .register_count = inputs + outputs};
}

}  // namespace tpu::blocks
