#include "collectives/agreement.h"

#include "collectives/intent.h"
#include "pjrt/compile_options.h"
#include "shapes/close.h"
#include "shapes/pad.h"

namespace tpu::collectives {
namespace {

using ir::Collective;
using ir::Numbers;
using Variant = SharedHistory::Variant;

constexpr size_t kMostRemembered = 512;
// Each collective of a group that takes offers costs a post, whose time grows with the group.
constexpr int64_t kLargestOffered = 32;

int64_t to_number(const Hash& hash) { return static_cast<int64_t>(hash.word()); }

// It does not matter when the inputs were made.
int64_t order_of(const shapes::Trace& trace) {
  Hash hash;
  for (const int32_t at : trace.recording_order()) {
    if (trace[at].op != ir::Op::Data) hash.add(at);
  }
  return to_number(hash);
}

Numbers groups_of(const shapes::Trace& trace, const std::vector<int32_t>& collectives) {
  Numbers groups;
  for (const int32_t at : collectives) {
    const int64_t group = trace[at].as<Collective>().group;
    if (std::ranges::count(groups, group) == 0) groups.push_back(group);
  }
  return groups;
}

void require_same_alone(Group& group, const Intent& intent) {
  const auto is_offer = [](const Intent& each) { return each.kind == Intent::Kind::Offer; };
  std::vector<Intent> all = intent.share(group);
  while (std::ranges::any_of(all, is_offer)) all = intent.share(group);
  require_matching(group, all);
}

}  // namespace

// The talk about one trace.
class Agreement::Negotiation {
 public:
  Negotiation(Agreement& agreement, const Query& query, programs::ProgramCache& cache)
      : agreement_(agreement),
        query_(query),
        trace_(query.trace),
        cache_(cache),
        world_(agreement.groups_.world()),
        order_(order_of(trace_)) {
    // Ranks with other groups refer to them by their places in `ids_`.
    std::vector<int32_t> collectives = trace_.collectives();
    if (!query.is_promised)
      std::ranges::sort(collectives, {}, [&](int32_t at) { return trace_[at].serial; });
    ids_ = groups_of(trace_, collectives);
    for (const int64_t id : ids_) groups_.push_back(agreement.groups_.find(id));
  }

  std::optional<programs::Selection> run() {
    if (!find_team()) return std::nullopt;
    hash_outline();
    const auto history = remembered(agreement_.histories_, Hash(outline_).add_all(team_->ranks),
                                    [] { return std::make_shared<SharedHistory>(); });
    own_ = Hash().add_all(query_.donatable).add(order_).add_all(ids_);
    const auto vote = take_vote(history->vote(trace_.numbers(), own_));
    if (!vote) return std::nullopt;
    if (const auto variant = history->choose(*vote)) return selected(*variant);
    return select_anew(*history, *vote);
  }

 private:
  template <class Item, class Make>
  Item remembered(RecentMap<Hash, Item>& all, const Hash& key, const Make& make) {
    Item evicted;
    const std::scoped_lock lock(agreement_.mutex_);
    Item& item = all.find_or_add(key, evicted);
    return item ? item : item = make();
  }

  bool find_team() {
    if (query_.is_promised) {
      team_ = std::make_shared<const Team>(Team{world_->ranks()});
      rounds_ = {world_};
      return true;
    }
    std::vector<Numbers> members;
    for (const auto& group : groups_) {
      if (group->size() > kLargestOffered) return false;
      members.push_back(group->ranks());
    }
    team_ = remembered(agreement_.teams_, Hash().add_all(ids_).add(world_->size()), [&] {
      return std::make_shared<const Team>(Team::of_mesh(members, world_->size()).value_or(Team()));
    });
    rounds_ = groups_;
    return !team_->ranks.empty();
  }

  int64_t place_of(int64_t id) const { return std::ranges::find(ids_, id) - ids_.begin(); }

  // All that must be equal: everything but sizes, offsets, donation and the ids of groups.
  void hash_outline() {
    outline_ = Hash(trace_.functions())
                   .add(pjrt::compile_options(query_.flags))
                   .add(static_cast<uint64_t>(query_.padding))
                   .add_all(team_->outline)
                   .add_all(trace_.output_positions());
    for (int32_t at = 0; at < trace_.size(); ++at) {
      if (trace_[at].op != ir::Op::Collective) {
        trace_.hash_structure(at, outline_);
        continue;
      }
      const auto& collective = trace_[at].as<Collective>();
      outline_.add(static_cast<uint64_t>(collective.kind))
          .add(static_cast<uint64_t>(collective.combiner))
          .add(collective.size)
          .add(place_of(collective.group))
          .add(trace_.operands(at)[0]);
    }
  }

  std::optional<SharedHistory::Vote> take_vote(const SharedHistory::Vote& vote) const {
    Intent intent{query_.is_promised ? Intent::Kind::Promise : Intent::Kind::Offer,
                  {std::ssize(trace_.collectives()), to_number(outline_)},
                  vote};
    for (const int32_t at : trace_.collectives()) {
      if (const size_t i = place_of(trace_[at].as<Collective>().group); i < intent.exchanged.size())
        intent.exchanged[i] = to_number(Hash().add(intent.exchanged[i]).add_all(trace_[at].shape));
    }
    for (const auto& group : rounds_) {
      const std::vector<Intent> all = intent.share(*group);
      const auto is_there = [&](Intent::Kind kind) {
        return std::ranges::count(all, kind, &Intent::kind) > 0;
      };
      if (is_there(Intent::Kind::Promise)) require_matching(*group, all);
      if (!std::ranges::all_of(all, [&](const Intent& each) { return each.matches(intent); })) {
        group->has_posted = is_there(Intent::Kind::Alone);
        return std::nullopt;
      }
      require_same_sizes(*group, all);
      for (const Intent& other : all) intent.vote.merge(other.vote);
    }
    return intent.vote;
  }

  void require_same_sizes(const Group& round, const std::vector<Intent>& all) const {
    const Intent& own = all[round.rank()];
    for (size_t i = 0; i < std::min(groups_.size(), own.exchanged.size()); ++i) {
      if (!query_.is_promised && groups_[i].get() != &round) continue;
      for (int64_t member = 0; member < groups_[i]->size(); ++member) {
        const int64_t rank = groups_[i]->ranks()[member];
        TPU_REQUIRE(all[query_.is_promised ? rank : member].exchanged[i] == own.exchanged[i],
                    "the ranks disagree: rank ", round.ranks()[round.rank()], " and rank ", rank,
                    " call the same collectives, but with different sizes");
      }
    }
  }

  // What each rank of the team gave, in their order. All give equally many numbers.
  std::vector<Numbers> gather(const Numbers& own) const {
    Numbers rows = own;
    rows.push_back(world_->rank());
    const auto is_whole = [&](const auto& group) {
      return group->size() == std::ssize(team_->ranks);
    };
    const auto whole = std::ranges::find_if(rounds_, is_whole);
    for (const auto& group : whole == rounds_.end() ? std::span(rounds_) : std::span(whole, 1)) {
      for (const Numbers& other : group->share(std::exchange(rows, {})))
        rows.insert(rows.end(), other.begin(), other.end());
    }
    std::vector<Numbers> all(team_->ranks.size());
    for (auto row = rows.begin(); row != rows.end(); row += std::ssize(own) + 1) {
      const auto end = row + std::ssize(own);
      all[std::ranges::lower_bound(team_->ranks, *end) - team_->ranks.begin()].assign(row, end);
    }
    return all;
  }

  bool is_unanimous(int64_t number) const {
    return std::ranges::count(gather({number}), Numbers{number}) == std::ssize(team_->ranks);
  }

  std::optional<programs::Selection> select_anew(SharedHistory& history,
                                                 const SharedHistory::Vote& vote) const {
    // The blocks follow the order of recording, so ranks that recorded in other orders run it
    // whole.
    Variant variant{.donatable = query_.donatable,
                    .replicas = team_->replicas,
                    .may_split = is_unanimous(order_),
                    .own = own_};
    for (const Numbers& other : gather({query_.donatable.begin(), query_.donatable.end()})) {
      for (size_t i = 0; i < other.size(); ++i)
        variant.donatable[i] = variant.donatable[i] && other[i] != 0;
    }
    for (size_t i = variant.replicas.size(); i < groups_.size(); ++i)
      variant.replicas.push_back(Team::replicas_of(gather(groups_[i]->ranks())));
    Hash common = Hash(outline_).add_all(variant.donatable).add(variant.may_split ? order_ : 0);
    for (const Numbers& replicas : variant.replicas) common.add_all(replicas);

    std::string obstacle = "there is no padding for them";
    const bool may_pad = query_.padding != programs::PaddingMode::Off;
    for (auto& [padding, is_exact] :
         history.propose(trace_, gather(trace_.numbers()), vote, may_pad)) {
      variant.padding = std::move(padding);
      variant.is_exact = is_exact;
      variant.hash = Hash(common).add(variant.padding.hash());
      TPU_REQUIRE(is_unanimous(to_number(variant.hash)), "the ranks chose different programs");
      try {
        programs::Selection selection = selected(variant);
        history.add(std::make_shared<const Variant>(variant));
        return selection;
      } catch (const shapes::CannotPad& error) {
        obstacle = error.what();
      }
    }
    TPU_REQUIRE(!query_.is_promised, "the ranks disagree: under spmd_safe their sizes differ, and ",
                obstacle);
    return std::nullopt;
  }

  programs::Selection selected(const Variant& variant) const {
    Numbers devices;
    for (const int64_t rank : team_->ranks) {
      if (query_.has_interconnect) devices.push_back(world_->device_id(static_cast<int>(rank)));
    }
    // Where the hosts carry collectives, the program names the groups.
    const Hash key =
        Hash(variant.hash).add_all(team_->ranks).add_all(query_.has_interconnect ? devices : ids_);
    const auto graph = [&] {
      const bool poisons = query_.padding == programs::PaddingMode::Poisoned;
      return ir::with_replicas(shapes::close(trace_, &variant.padding, poisons),
                               [&](int64_t id) { return variant.replicas[place_of(id)]; });
    };
    const blocks::Signature signature{
        shapes::count_words(trace_) + std::ssize(variant.padding.capacities),
        std::ssize(trace_.checks())};
    return {
        cache_.find_or_compile(
            {key, graph, signature, variant.donatable, query_.flags, team_->ranks, devices,
             variant.may_split ? programs::Splitting::ByRepeats : programs::Splitting::None},
            str("a program with ", trace_.collectives().size(),
                " fused collective(s), whose sizes are ", variant.is_exact ? "exact" : "padded")),
        shapes::match(variant.padding.pattern, trace_.numbers()).value_or(Numbers()),
        world_->next_launch_id(devices)};
  }

  Agreement& agreement_;
  const Query& query_;
  const shapes::Trace& trace_;
  programs::ProgramCache& cache_;
  std::shared_ptr<Group> world_;
  int64_t order_;
  Numbers ids_;
  // Those that the trace uses, and those that this rank talks to in turn.
  std::vector<std::shared_ptr<Group>> groups_, rounds_;
  std::shared_ptr<const Team> team_;
  Hash outline_, own_;
};

Agreement::Agreement(Groups& groups)
    : groups_(groups), teams_(kMostRemembered), histories_(kMostRemembered) {}

std::optional<programs::Selection> Agreement::select(const Query& query,
                                                     programs::ProgramCache& cache) {
  if (!query.is_promised && !groups_.has_world()) return std::nullopt;
  return Negotiation(*this, query, cache).run();
}

void Agreement::announce(Group& group, const Collective& collective, const ir::Value& x) {
  if (!group.is_local() && group.size() <= kLargestOffered && !group.has_posted.exchange(false))
    Intent::alone(Intent::Kind::Alone, collective, x).post(group);
}

void Agreement::require_same(Group& group, const Collective& collective, const ir::Value& x) {
  require_same_alone(group, Intent::alone(Intent::Kind::AloneAndWaiting, collective, x));
}

std::vector<Numbers> Agreement::share_counts(Group& group, const Numbers& counts) {
  require_same_alone(group, {Intent::Kind::Counts});
  return group.share(counts);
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

}  // namespace tpu::collectives
