// A *mark* is a short run of tokens. Cutting before every occurrence of one divides the sequence
// into pieces. For a mark that occurs once in each layer of a model, those are the layers, of
// however many kinds and in whatever order. So this tries every mark, cuts at the one that saves
// the most, and goes on with the distinct parts that are left: a layer may hold a loop, and an
// optimiser's updates follow the layers.
#include "blocks/repeats.h"

#include <bit>
#include <map>
#include <ranges>

namespace tpu::blocks {
namespace {

constexpr int32_t kMarkLength = 4;
constexpr int kMostRounds = 64;
// In the units of Costs::size: a launch, over all the times that a program will run; and the least
// that a round must save.
constexpr double kLaunchCost = 6, kLeastGain = 24;
// XLA may keep all the values of independent pieces alive at once. So apart from compiling, it is
// worth an item to keep this many bytes out of a program.
constexpr double kBytesPerGain = 4 << 20;

// A stretch of tokens, and where it occurs. The first place stands for all.
struct Part {
  int32_t length;
  std::vector<int32_t> starts;

  int32_t end() const { return starts[0] + length; }
};

// In the first place of a part.
struct Piece {
  uint64_t hash;
  int32_t part, first, length;

  int32_t end() const { return first + length; }
};

struct Proposal {
  double gain = 0;
  std::vector<Piece> pieces;

  // Ties go by place and not by hash, since the ranks of a job must split alike, and their tokens
  // may name different groups.
  bool beats(const Proposal& other) const {
    if (gain != other.gain || gain == 0) return gain > other.gain;
    const auto place = [](const Piece& piece) { return std::pair(piece.first, piece.length); };
    return std::ranges::lexicographical_compare(pieces, other.pieces, {}, place, place);
  }
};

class Search {
 public:
  Search(const Sequence& sequence, const Costs& costs)
      : sequence_(sequence), costs_(costs), stretches_(sequence), parts_{{sequence.size(), {0}}} {
    std::vector<Piece> alone;
    for (int32_t item = 0; item < sequence.size(); ++item) {
      if (!sequence.stands_alone(item)) continue;
      int32_t end = item + 1;
      while (!costs.may_cut_before(end)) ++end;
      alone.push_back({0, 0, item, end - item});
    }
    if (!alone.empty()) cut(alone);
  }

  std::vector<Range> run(bool few_launches) {
    for (int round = 0; round < kMostRounds; ++round) {
      const Proposal best = best_proposal();
      if (best.gain < kLeastGain) break;
      cut(best.pieces);
    }
    cut(pieces_of_large_parts());
    return few_launches ? bundled_evenly() : bundled();
  }

 private:
  uint64_t hash(int32_t first, int32_t length) const { return stretches_.hash(first, length); }

  Proposal best_proposal() const {
    std::vector<Piece> marks;
    for (int32_t part = 0; part < std::ssize(parts_); ++part) {
      for (int32_t at = parts_[part].starts[0]; at + kMarkLength <= parts_[part].end(); ++at) {
        if (costs_.may_cut_before(at))
          marks.push_back({hash(at, kMarkLength), part, at, parts_[part].end() - at});
      }
    }
    std::ranges::sort(marks, {},
                      [](const Piece& mark) { return std::pair(mark.hash, mark.first); });
    Proposal best;
    for (auto first = marks.begin(), end = first; first != marks.end(); first = end) {
      end = std::find_if(first, marks.end(),
                         [&](const Piece& mark) { return mark.hash != first->hash; });
      if (end - first < 2) continue;
      std::vector<Piece> gaps(first, end);
      for (size_t i = 0; i + 1 < gaps.size(); ++i)
        gaps[i].length = std::min(gaps[i].length, gaps[i + 1].first - gaps[i].first);
      for (Proposal proposal : {judge(whole_gaps(gaps)), judge(common_beginnings(gaps))}) {
        if (proposal.beats(best)) best = std::move(proposal);
      }
    }
    return best;
  }

  // The last layer runs on into whatever follows it, so a gap that is like no other is shortened
  // if it begins with an earlier one.
  std::vector<Piece> whole_gaps(std::vector<Piece> gaps) const {
    std::unordered_map<uint64_t, int> counts;
    for (Piece& gap : gaps) ++counts[gap.hash = hash(gap.first, gap.length)];
    constexpr size_t kMostKinds = 8;
    for (size_t i = 1; i < gaps.size(); ++i) {
      Piece& gap = gaps[i];
      for (size_t back = 1; back <= std::min(i, kMostKinds) && counts[gap.hash] == 1; ++back) {
        const Piece& earlier = gaps[i - back];
        if (earlier.length >= gap.length || hash(gap.first, earlier.length) != earlier.hash)
          continue;
        gap.length = earlier.length;
        ++counts[gap.hash = earlier.hash];
      }
    }
    return gaps;
  }

  // For what repeats with other things in between, as the blocks of a U-Net do.
  std::vector<Piece> common_beginnings(std::vector<Piece> gaps) const {
    std::vector<int32_t> shared;
    for (size_t i = 1; i < gaps.size(); ++i) {
      const Piece &a = gaps[i - 1], &b = gaps[i];
      const auto lengths = std::views::iota(1, std::min(a.length, b.length) + 1);
      const auto is_shared = [&](int32_t length) {
        return hash(a.first, length) == hash(b.first, length);
      };
      auto length =
          static_cast<int32_t>(std::ranges::partition_point(lengths, is_shared) - lengths.begin());
      while (!costs_.may_cut_before(a.first + length) || !costs_.may_cut_before(b.first + length))
        --length;
      shared.push_back(length);
    }
    std::ranges::sort(shared, std::greater());
    int32_t length = 0;
    for (int64_t i = 0, most = 0; i < std::ssize(shared); ++i) {
      if ((i + 1) * shared[i] > most) most = (i + 1) * (length = shared[i]);
    }
    std::erase_if(gaps, [&](const Piece& gap) { return length == 0 || gap.length < length; });
    for (Piece& gap : gaps) gap = {hash(gap.first, length), gap.part, gap.first, length};
    return gaps;
  }

  // Keeps the kinds of piece that are worth cutting out.
  Proposal judge(std::vector<Piece> pieces) const {
    std::erase_if(pieces, [&](const Piece& piece) { return !costs_.may_cut_before(piece.end()); });
    std::unordered_map<uint64_t, double> gains;
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Piece& piece = pieces[i];
      const double size = costs_.size(piece.first, piece.end()),
                   bytes = costs_.bytes(piece.first, piece.end());
      const double work = costs_.work(piece.first, piece.end()) / kWorkOfALaunch;
      const auto [entry, is_first] = gains.try_emplace(piece.hash, 0);
      double& gain = entry->second;
      // A tenth more traffic through memory weighs as much as a fifth more to compile.
      if (is_first)
        gain -=
            kBlockCost +
            size * std::min((costs_.crossing(piece.first) + costs_.crossing(piece.end())) / bytes,
                            1.0);
      if (!is_first) gain += size + bytes / kBytesPerGain;

      const Piece* next =
          i + 1 < pieces.size() && pieces[i + 1].first == piece.end() ? &pieces[i + 1] : nullptr;
      const double launch =
          kLaunchCost * static_cast<double>(parts_[piece.part].starts.size()) / std::max(work, 1.0);
      gain -= next != nullptr && next->hash == piece.hash ? launch * std::min(work, 1.0) : launch;
      if (next == nullptr && piece.end() < parts_[piece.part].end()) gain -= kBlockCost + launch;
    }
    Proposal proposal;
    std::erase_if(pieces, [&](const Piece& piece) { return gains[piece.hash] <= 0; });
    for (const Piece& piece : pieces) proposal.gain += std::exchange(gains[piece.hash], 0);
    proposal.pieces = std::move(pieces);
    return proposal;
  }

  std::vector<Piece> pieces_of_large_parts() const {
    std::vector<Piece> pieces;
    for (int32_t part = 0; part < std::ssize(parts_); ++part) {
      for (const auto [first, end] :
           divide_if_large({parts_[part].starts[0], parts_[part].end()}, costs_))
        pieces.push_back({0, part, first, end - first});
    }
    return pieces;
  }

  void cut(const std::vector<Piece>& pieces) {
    std::vector<std::vector<int32_t>> cuts(parts_.size());
    for (const Piece& piece : pieces)
      cuts[piece.part].insert(cuts[piece.part].end(), {piece.first, piece.end()});
    std::vector<Part> parts;
    std::map<std::pair<uint64_t, int32_t>, size_t> known;
    for (size_t i = 0; i < parts_.size(); ++i) {
      const std::vector<int32_t>& starts = parts_[i].starts;
      cuts[i].push_back(parts_[i].end());
      for (int32_t first = starts[0]; const int32_t end : cuts[i]) {
        if (end == first) continue;
        const auto [entry, added] =
            known.try_emplace({hash(first, end - first), end - first}, parts.size());
        if (added) parts.push_back({end - first});
        for (const int32_t start : starts)
          parts[entry->second].starts.push_back(start + first - starts[0]);
        first = end;
      }
    }
    parts_ = std::move(parts);
  }

  // Each place of each part, in order.
  std::vector<std::pair<int32_t, const Part*>> places() const {
    std::vector<std::pair<int32_t, const Part*>> line;
    for (const Part& part : parts_) {
      for (const int32_t start : part.starts) line.emplace_back(start, &part);
    }
    std::ranges::sort(line);
    return line;
  }

  // The counts of turns never change, so each loop gets the one size of bundle that leaves the
  // fewest launches.
  std::vector<Range> bundled_evenly() const {
    constexpr double kWorkOfABundle = 32 * kWorkOfALaunch, kLargestBundle = kLargestBlock / 2;
    const auto line = places();
    std::vector<Range> ranges;
    for (auto run = line.begin(); run != line.end();) {
      auto [first, part] = *run;
      const auto end = std::find_if(run, line.end(),
                                    [&](const auto& each) { return each.second != run->second; });
      const auto turns = static_cast<int32_t>(end - std::exchange(run, end));
      const double most = std::min(kWorkOfABundle / costs_.work(first, first + part->length),
                                   kLargestBundle / costs_.size(first, first + part->length));
      int32_t count = 1;
      for (int32_t more = 2; more <= turns && more <= most; ++more) {
        if (turns / more + turns % more < turns / count + turns % count) count = more;
      }
      for (int32_t left = turns; left > 0;) {
        const int32_t taken = left >= count ? count : 1;
        ranges.push_back({first, first + taken * part->length});
        first = ranges.back().end;
        left -= taken;
      }
    }
    return ranges;
  }

  bool is_elementwise(int32_t first, int32_t end) const {
    return std::ranges::all_of(std::views::iota(first, end), [&](int32_t item) {
      const ir::Op op = sequence_.trace()[sequence_.position(item)].op;
      return ir::is_elementwise(op) || op == ir::Op::Reshape;
    });
  }

  // A loop that reads nothing is cut while Python still holds temporaries of its last two turns, so
  // those have more results than the two before. In a bundle they would make all store theirs.
  bool ends_with_temporaries(int32_t turn) const {
    const auto results = [&](int32_t first, int32_t end) {
      return std::ranges::count_if(std::views::iota(first, end), [&](int32_t item) {
        return sequence_.result_index(sequence_.position(item)) >= 0;
      });
    };
    const int32_t end = sequence_.size();
    return end >= 4 * turn &&
           results(end - 2 * turn, end) > results(end - 4 * turn, end - 2 * turn) + 1;
  }

  // The turns of a small loop are launched many at a time, and those that are left over a few at
  // a time and then singly. So it takes the same few blocks, whatever its length. Short turns of
  // much elementwise work, as in an optimiser, go in pairs. A device can overlap those, and they
  // have no temporaries to hold together.
  std::vector<Range> bundled() const {
    constexpr double kLargestPaired = 20, kMostPairedWork = 32 * kWorkOfALaunch;
    constexpr size_t kFewestPaired = 16;
    const auto line = places();
    const size_t spared =
        line.size() > 2 && ends_with_temporaries(line.back().second->length) ? 2 : 0;
    std::vector<Range> ranges;
    for (size_t i = 0, count = 0; i < line.size(); i += count) {
      const auto [first, part] = line[i];
      const double work = costs_.work(first, first + part->length);
      const bool pairs = part->starts.size() >= kFewestPaired && work <= kMostPairedWork &&
                         costs_.size(first, first + part->length) <= kLargestPaired &&
                         is_elementwise(first, first + part->length);
      count = std::bit_floor(static_cast<size_t>(std::max(kWorkOfALaunch / work, pairs ? 2. : 1.)));
      const auto is_other = [&](const auto& entry) { return entry.second != line[i].second; };
      while (count > 1 && (i + count + spared > line.size() ||
                           std::ranges::any_of(std::span(line).subspan(i, count), is_other)))
        count = count >= 32 ? count / 8 : 1;
      const int32_t end = first + static_cast<int32_t>(count) * part->length;
      ranges.push_back({first, end});
    }
    return ranges;
  }

  const Sequence& sequence_;
  const Costs& costs_;
  Stretches stretches_;
  std::vector<Part> parts_;
};

}  // namespace

Stretches::Stretches(const Sequence& sequence) {
  constexpr uint64_t kBase = 0x9e3779b97f4a7c15;
  for (int32_t item = 0; item < sequence.size(); ++item) {
    prefixes_.push_back(prefixes_.back() * kBase + sequence.token(item));
    powers_.push_back(powers_.back() * kBase);
  }
}

std::vector<Range> divide_if_large(Range range, const Costs& costs) {
  std::vector<Range> pieces;
  const int32_t end = range.end;
  for (int32_t first = range.first, best = 0; first < end; first = best) {
    best = end;
    const bool is_large = costs.size(first, end) > kLargestBlock;
    for (int32_t at = first + 1;
         is_large && at < end && (best == end || costs.size(first, at) <= kLargestBlock); ++at) {
      if (!costs.may_cut_before(at) || costs.size(first, at) < kLargestBlock / 2) continue;
      if (best == end || costs.crossing(at) < costs.crossing(best)) best = at;
    }
    pieces.push_back({first, best});
  }
  return pieces;
}

std::vector<Range> find_repeats(const Sequence& sequence, const Costs& costs, bool few_launches) {
  // A larger graph has so many buffers that they cost far more than its launches.
  return Search(sequence, costs)
      .run(few_launches && costs.size(0, sequence.size()) <= 4 * kLargestBlock);
}

}  // namespace tpu::blocks
