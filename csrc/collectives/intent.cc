#include "collectives/intent.h"

#include <bit>

#include "support/error.h"

namespace tpu::collectives {
namespace {

using ir::Collective;
using ir::Numbers;
using Words = std::array<int64_t, sizeof(Intent) / sizeof(int64_t)>;

Numbers to_numbers(const Intent& intent) {
  const auto words = std::bit_cast<Words>(intent);
  return {words.begin(), words.end()};
}

std::string describe(const Intent& intent) {
  const auto [kind, combiner, dtype, count] = intent.subject;
  if (intent.kind == Intent::Kind::Offer) return "a compiled graph outside spmd_safe";
  if (intent.kind == Intent::Kind::Promise)
    return str("a program with ", kind, " fused collective(s)");
  if (intent.kind == Intent::Kind::Counts) return "an all-to-all of uneven parts";
  constexpr std::array kNames = {"an all-reduce", "an all-gather", "a reduce-scatter",
                                 "an all-to-all"};
  const Collective collective{static_cast<Collective::Kind>(kind), static_cast<ir::Op>(combiner)};
  return str(kNames.at(kind),
             collective.reduces() ? str(" (", info(collective.combiner).name, ')') : "", " of ",
             count, " elements of ", info(static_cast<ir::DType>(dtype)).name);
}

}  // namespace

Intent Intent::alone(Kind kind, const Collective& collective, const ir::Value& x) {
  return {kind,
          {static_cast<int64_t>(collective.kind), static_cast<int64_t>(collective.combiner),
           static_cast<int64_t>(x.dtype()), x.numel()}};
}

void Intent::post(Group& group) const { group.post(to_numbers(*this)); }

std::vector<Intent> Intent::share(Group& group) const {
  std::vector<Intent> intents;
  for (const Numbers& numbers : group.share(to_numbers(*this))) {
    Words words;
    std::ranges::copy(numbers, words.begin());
    intents.push_back(std::bit_cast<Intent>(words));
  }
  return intents;
}

void require_matching(const Group& group, const std::vector<Intent>& intents) {
  for (int64_t rank = 1; rank < group.size(); ++rank) {
    if (intents[0].matches(intents[rank])) continue;
    const std::string first = describe(intents[0]), other = describe(intents[rank]);
    fail("the ranks disagree: rank ", group.ranks()[0], " is at ", first, ", and rank ",
         group.ranks()[rank], " at ", first == other ? "a different one" : other,
         intents[0].kind == Intent::Kind::Promise || intents[rank].kind == Intent::Kind::Promise
             ? ". Under spmd_safe all ranks must run the same ops, and read and keep the same "
               "tensors"
             : "");
  }
}

}  // namespace tpu::collectives
