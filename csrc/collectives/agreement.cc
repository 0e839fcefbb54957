#include "collectives/agreement.h"

#include <set>

#include "pjrt/compile_options.h"
#include "shapes/close.h"

namespace tpu::collectives {
namespace {

using ir::Collective;
using ir::Node;
using ir::Numbers;

// What a rank is about to do: a collective's kind, combiner, dtype and count of elements; or
// kProgram, the count of its collectives, and the hashes of its outline and of its details.
constexpr int64_t kProgram = -1, kCounts = -2;

std::string describe(const Numbers& intent) {
  if (intent[0] == kProgram) return str("a program with ", intent[1], " fused collective(s)");
  if (intent[0] == kCounts) return "an all-to-all of uneven parts";
  constexpr std::array kNames = {"an all-reduce", "an all-gather", "a reduce-scatter",
                                 "an all-to-all"};
  const Collective collective{static_cast<Collective::Kind>(intent[0]),
                              static_cast<ir::Op>(intent[1])};
  return str(kNames.at(intent[0]),
             collective.reduces() ? str(" (", info(collective.combiner).name, ')') : "", " of ",
             intent[3], " elements of ", info(static_cast<ir::DType>(intent[2])).name);
}

// In the order of their first use, which is how ranks with other groups refer to them.
Numbers groups_of(const shapes::Trace& trace) {
  Numbers groups;
  for (const int32_t at : trace.collectives()) {
    const int64_t group = trace[at].as<Collective>().group;
    if (std::ranges::count(groups, group) == 0) groups.push_back(group);
  }
  return groups;
}

// All that must be equal: everything but offsets, donation and the ids of groups.
Hash outline(const shapes::Trace& trace, const Numbers& groups) {
  Hash hash = trace.functions();
  for (int32_t at = 0; at < trace.size(); ++at) {
    const Node* node = &trace[at];
    hash.add_all(node->shape).add(trace.output_index(node));
    if (node->op != ir::Op::Collective) {
      trace.hash_structure(at, hash);
      continue;
    }
    const Collective collective = node->as<Collective>();
    hash.add(static_cast<uint64_t>(collective.kind))
        .add(static_cast<uint64_t>(collective.combiner))
        .add(collective.size)
        .add(std::ranges::find(groups, collective.group) - groups.begin())
        .add(trace.operands(at)[0]);
  }
  return hash;
}

// The groups that the ranks use in place of `group`, one after another.
Numbers partition(Group& world, const Group& group) {
  const std::vector<Numbers> all = world.share(group.ranks());
  Numbers replicas;
  for (const Numbers& ranks : std::set(all.begin(), all.end()))
    replicas.insert(replicas.end(), ranks.begin(), ranks.end());
  TPU_REQUIRE(std::ssize(replicas) == world.size(),
              "under spmd_safe, the groups that the ranks use for a collective "
              "must divide the ranks among them, but they are ",
              all);
  return replicas;
}

}  // namespace

std::vector<Numbers> Agreement::require_same(Group& group, const Numbers& intent) {
  wait_for_hosts();
  std::vector<Numbers> all = group.share(intent);
  const int64_t compared = all[0][0] == kProgram ? 3 : 4;
  for (int64_t rank = 1; rank < group.size(); ++rank) {
    if (std::equal(all[0].begin(), all[0].begin() + compared, all[rank].begin())) continue;
    const std::string first = describe(all[0]), other = describe(all[rank]);
    fail("the ranks disagree: rank ", group.ranks()[0], " is at ", first, ", and rank ",
         group.ranks()[rank], " at ", first == other ? "a different one" : other,
         all[0][0] == kProgram || all[rank][0] == kProgram
             ? ". Under spmd_safe all ranks must run the same ops on the same sizes, and read and "
               "keep the same tensors"
             : "");
  }
  return all;
}

programs::Selection Agreement::select(const shapes::Trace& trace, std::vector<bool> donatable,
                                      const pjrt::Options& flags, bool has_interconnect,
                                      programs::ProgramCache& cache) {
  const std::shared_ptr<Group> world = groups_.world();
  const Numbers groups = groups_of(trace);
  Hash shared = outline(trace, groups).add(pjrt::compile_options(flags));
  // The blocks follow the order of recording, so ranks that recorded in other orders run it whole.
  const auto order = static_cast<int64_t>(Hash().add_all(trace.recording_order()).word());
  bool may_split = true;
  const Hash details = Hash().add_all(trace.numbers()).add_all(donatable).add(order);
  const std::vector<Numbers> intents = require_same(
      *world, {kProgram, std::ssize(trace.collectives()), static_cast<int64_t>(shared.word()),
               static_cast<int64_t>(details.word())});

  shapes::Padding padding{.pattern = trace.numbers()};
  if (std::ranges::count(intents, intents[0]) != world->size()) {
    const std::vector<Numbers> numbers = world->share(trace.numbers());
    may_split = std::ranges::count(world->share({order}), Numbers{order}) == world->size();
    padding.pattern = numbers[0];
    for (const Numbers& other : numbers)
      padding.pattern = shapes::generalise(padding.pattern, other);
    for (const Numbers& other : world->share({donatable.begin(), donatable.end()})) {
      for (size_t i = 0; i < other.size(); ++i) donatable[i] = donatable[i] && other[i] != 0;
    }
  }
  programs::Selection selection{
      .symbol_values = shapes::match(padding.pattern, trace.numbers()).value_or(Numbers())};
  padding.capacities.resize(selection.symbol_values.size());

  std::map<int64_t, Numbers> replicas;
  for (const int64_t id : groups) {
    const std::shared_ptr<Group> group = groups_.find(id);
    replicas[id] = partition(*world, *group);
    shared.add_all(replicas[id]);
    // Where the hosts carry collectives, the program names the group.
    if (!has_interconnect) shared.add(id);
  }
  Numbers devices;
  for (int rank = 0; has_interconnect && rank < world->size(); ++rank)
    devices.push_back(world->device_id(rank));

  const auto graph = [&] {
    return ir::with_replicas(shapes::close(trace, &padding),
                             [&](int64_t id) { return replicas.at(id); });
  };
  const Hash key =
      shared.add(padding.hash()).add_all(donatable).add_all(devices).add(may_split ? order : 0);
  const blocks::Signature signature{shapes::count_words(trace) + std::ssize(padding.capacities),
                                    std::ssize(trace.checks())};
  selection.program = cache.find_or_compile(
      {key, graph, signature, donatable, flags, world->ranks(), devices,
       may_split ? programs::Splitting::ByRepeats : programs::Splitting::None},
      str("a program with ", trace.collectives().size(),
          " fused collective(s), whose sizes are exact"));
  selection.launch_id = world->next_launch_id(devices);
  return selection;
}

void Agreement::yield_to(std::function<void()> wait) {
  const std::scoped_lock lock(mutex_);
  wait_ = std::move(wait);
}

void Agreement::wait_for_hosts() {
  std::unique_lock lock(mutex_);
  const std::function<void()> wait = wait_;
  lock.unlock();
  if (wait) wait();
}

std::vector<Numbers> Agreement::share_counts(Group& group, const Numbers& counts) {
  require_same(group, {kCounts, 0, 0, 0});
  return group.share(counts);
}

void Agreement::require_same(Group& group, const Collective& collective, const ir::Value& x) {
  require_same(group,
               {static_cast<int64_t>(collective.kind), static_cast<int64_t>(collective.combiner),
                static_cast<int64_t>(x.dtype()), x.numel()});
}

}  // namespace tpu::collectives
