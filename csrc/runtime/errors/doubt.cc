#include "runtime/errors/doubt.h"

#include <unordered_set>

#include "host/interrupt.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"

namespace tpu::runtime {
namespace {

using Kind = Doubt::Kind;

// Guards what changes in any doubt.
SpinLock graph_lock;
std::atomic<uint64_t> serials{0};

// Of the faults that have been reported, one that spoils and the latest say as much as all do.
void add(Findings& findings, const Finding& added) {
  const uint64_t reported_at = added.fault->reported_at;
  for (Finding& known : findings) {
    const uint64_t other = known.fault->reported_at;
    if (known.fault == added.fault) {
      known.spoils = known.spoils || added.spoils;
      return;
    }
    if (reported_at == 0 || other == 0 || known.spoils != added.spoils) continue;
    if (!added.spoils && reported_at > other) known = added;
    return;
  }
  findings.push_back(added);
}

}  // namespace

bool Finding::stops(uint64_t reports) const {
  const uint64_t reported_at = fault->reported_at;
  return fault->state() != Trial::State::Dismissed &&
         (spoils || reported_at == 0 || reported_at > reports);
}

ir::Value Verdict::of(LaunchPtr launch, size_t first, size_t count) {
  return ir::make_data(ir::DType::Bool, {},
                       std::make_shared<Verdict>(std::move(launch), first, count));
}

std::optional<Error> Site::outcome() {
  // Then its program failed, which is an error of its own.
  if (slot.failure()) return std::nullopt;
  const ir::Value launched = ready_value(slot);
  const auto& verdict = static_cast<const Verdict&>(data_of(launched.node()));
  if (!verdict.launch) return std::nullopt;
  verdict.launch->await();
  return verdict.launch->violation(verdict.first, verdict.count);
}

Doubt::Doubt(Kind kind, Links links, Expiry expiry)
    : kind(kind),
      serial(++serials),
      reports(Runtime::get().errors.reports()),
      expiry_(std::move(expiry)),
      links_(std::move(links)) {
  for (const DoubtPtr* link : {&links_.first, &links_.second}) {
    if (*link) depth_ = std::max(depth_, (*link)->depth_ + 1);
  }
  if (expiry_ && links_.first) base_ = links_.first->expiry_ ? links_.first->base_ : links_.first;
}

// A long history is destroyed without recursion.
Doubt::~Doubt() {
  thread_local constinit std::vector<DoubtPtr>* dying = nullptr;
  std::vector<DoubtPtr> own;
  const bool is_outermost = dying == nullptr;
  if (is_outermost) dying = &own;
  for (DoubtPtr* link : {&links_.first, &links_.second, &base_}) {
    if (*link) dying->push_back(std::move(*link));
  }
  while (!own.empty()) {
    const DoubtPtr next = std::move(own.back());
    own.pop_back();
  }
  if (is_outermost) dying = nullptr;
}

Doubt::Links Doubt::links() const {
  const std::scoped_lock lock(graph_lock);
  return links_;
}

std::shared_ptr<Summary> Doubt::summary() const {
  const std::scoped_lock lock(graph_lock);
  return summary_;
}

void Doubt::set_summary(std::shared_ptr<Summary> summary) const {
  const std::scoped_lock lock(graph_lock);
  std::swap(summary_, summary);
}

// Resolves a doubt and its history, earliest first.
class Resolver {
 public:
  explicit Resolver(bool may_cut) : may_cut_(may_cut) {}

  // Gives nothing if that would have taken a cut.
  std::optional<Findings> run(const DoubtPtr& root) {
    if (auto known = findings_of(root)) return known;
    std::vector<std::pair<DoubtPtr, bool>> path{{root, false}};
    while (!path.empty()) {
      const DoubtPtr doubt = path.back().first;
      const Doubt::Links links = doubt->links();
      if (std::exchange(path.back().second, true) || unlaunched_.contains(doubt)) {
        path.pop_back();
        if (!conclude(*doubt, links)) unlaunched_.insert(doubt);
        continue;
      }
      for (const DoubtPtr& link : {links.second, links.first}) {
        if (!findings_of(link)) path.emplace_back(link, false);
      }
    }
    return findings_of(root);
  }

 private:
  static std::optional<Findings> findings_of(const DoubtPtr& doubt) {
    if (!doubt) return Findings();
    const std::scoped_lock lock(graph_lock);
    return doubt->findings_;
  }

  bool conclude(const Doubt& doubt, const Doubt::Links& links) const {
    const std::optional<Findings> first = findings_of(links.first),
                                  second = findings_of(links.second);
    if (!first || !second || (links.site && !may_cut_ && !links.site->slot.peek().ready))
      return false;
    const auto stops = [&](const Finding& finding) { return finding.stops(doubt.reports); };
    Findings findings;
    if (doubt.kind != Kind::Replaced || std::ranges::any_of(*second, stops)) findings = *first;
    for (const Finding& finding : *second) {
      if (doubt.kind == Kind::Either) {
        add(findings, finding);
      } else if (stops(finding)) {
        add(findings, {finding.fault, false});
      }
    }
    std::shared_ptr<Fault> fresh;
    if (std::optional<Error> error = links.site ? links.site->outcome() : std::nullopt) {
      // After an earlier failure the CPU would not have run this op, so it has no error of its own.
      if (const auto earlier = std::ranges::find_if(findings, stops); earlier != findings.end()) {
        earlier->spoils = true;
      } else {
        fresh.reset(
            new Fault{*error, doubt.serial, links.site->recorder.load(), links.site->trial});
        findings.push_back({fresh, true});
      }
    }
    // Before any thread can see that the doubt is resolved, and so stop watching its check.
    if (fresh) findings.back().fault = Runtime::get().errors.add(std::move(fresh));

    Doubt::Links history;
    const std::scoped_lock lock(graph_lock);
    if (!doubt.findings_) doubt.findings_ = std::move(findings);
    std::swap(doubt.links_, history);
    doubt.is_launched = true;
    return true;
  }

  bool may_cut_;
  std::unordered_set<DoubtPtr> unlaunched_;
};

DoubtPtr make_doubt(Kind kind, Doubt::Links links, Expiry expiry) {
  // A sum that nobody reads would otherwise keep the history of all its terms.
  constexpr uint32_t kLongestHistory = 1024;
  auto doubt = std::make_shared<const Doubt>(kind, std::move(links), std::move(expiry));
  if (doubt->depth_ % kLongestHistory == 0) {
    const Doubt::Links history = doubt->links();
    for (const DoubtPtr& link : {history.first, history.second}) Resolver(false).run(link);
  }
  return doubt;
}

bool covers(const DoubtPtr& whole, const DoubtPtr& part) {
  if (whole == part || !part) return true;
  if (!whole) return false;
  constexpr int64_t kFurthest = 16;
  InlineVector<const Doubt*, kFurthest + 2> seen{whole.get()};
  const std::scoped_lock lock(graph_lock);
  for (int64_t i = 0; i < seen.size() && seen.size() <= kFurthest; ++i) {
    const Doubt& doubt = *seen[i];
    const auto leads_there = [&](const DoubtPtr& link) {
      if (link && link->serial > part->serial) seen.push_back(link.get());
      return link == part;
    };
    if (doubt.kind != Kind::Replaced && leads_there(doubt.links_.first)) return true;
    if (doubt.kind == Kind::Either && leads_there(doubt.links_.second)) return true;
  }
  return false;
}

DoubtPtr either(const DoubtPtr& a, const DoubtPtr& b) {
  if (!a || !b || a == b) return a ? a : b;
  const DoubtPtr &earlier = a->serial < b->serial ? a : b, &later = a->serial < b->serial ? b : a;
  if (covers(later, earlier)) return later;
  DoubtPtr both = make_doubt(Kind::Either, {later, earlier});
  // The doubts of one backward pass all have the same flag.
  if (auto summary = later->summary(); summary && summary == earlier->summary())
    both->set_summary(std::move(summary));
  return both;
}

DoubtPtr after_update(const DoubtPtr& old, const DoubtPtr& cause, bool reads_old) {
  // The gradients of a model all get the same.
  thread_local std::weak_ptr<const Doubt> latest;
  const bool was_sound = old && old->kind == Kind::Updated && !old->base_;
  const Doubt::Links links{!reads_old && was_sound ? nullptr : old, cause};
  const Kind kind = reads_old || !links.first ? Kind::Updated : Kind::Replaced;
  if (DoubtPtr known = unexpired(latest.lock()); known && known->kind == kind) {
    const Doubt::Links same = known->links();
    if (same.second == cause && (same.first == links.first || known == old)) return known;
  }
  DoubtPtr doubt = make_doubt(
      kind, links,
      kind == Kind::Updated ? Runtime::get().errors.expiry(current_recorder()) : nullptr);
  latest = doubt;
  return doubt;
}

DoubtPtr unexpired(DoubtPtr doubt) {
  if (doubt && doubt->expiry_ && *doubt->expiry_) return doubt->base_;
  return doubt;
}

Findings resolve(const DoubtPtr& doubt) {
  std::optional<Findings> findings;
  if (doubt) host::interruptibly([&] { findings = Resolver(true).run(doubt); });
  return findings.value_or(Findings());
}

bool stops(const DoubtPtr& doubt, uint64_t reports) {
  return std::ranges::any_of(resolve(doubt),
                             [&](const Finding& finding) { return finding.stops(reports); });
}

}  // namespace tpu::runtime
