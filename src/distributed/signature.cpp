#include "distributed/signature.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/function_ref.h"
#include "core/hash.h"
#include "core/text.h"

namespace restride::distributed {
namespace {

// Outside text has been quoted, so it has neither of these.
constexpr char kFieldEnd = '\x1e';
constexpr char kItemEnd = '\x1f';

/// FNV's low bits depend on few of the input's, and such hashes could cancel in a sum.
uint64_t mixed(uint64_t hash) {
  hash = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15;
  return (hash ^ hash >> 29) * 0xBF58476D1CE4E5B9;
}

uint64_t hash_of_pair(uint64_t from, uint64_t to, const std::string& shapes) {
  return shapes.empty() ? 0 : mixed(hash_of(shapes, mixed(from << 32 | to)));
}

std::string encode_list(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += item + kItemEnd;
  return text + kFieldEnd;
}

std::vector<std::string> decode_list(std::string_view text) {
  const std::vector<std::string_view> items = split(text, kItemEnd);
  return {items.begin(), items.end() - 1};
}

std::string_view item_or(const std::vector<std::string>& items, size_t i, std::string_view none) {
  return i < items.size() && !items[i].empty() ? items[i] : none;
}

/// The first few things that ranks say, each with those who say it.
std::vector<std::pair<std::string_view, std::vector<int>>> camps_of(
    std::span<const Signature> ranks, FunctionRef<std::string_view(const Signature&)> says) {
  constexpr size_t kMostCamps = 8;
  std::vector<std::pair<std::string_view, std::vector<int>>> camps;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const std::string_view said = says(ranks[rank]);
    auto camp = std::ranges::find(camps, said, [](const auto& entry) { return entry.first; });
    if (camp == camps.end()) camp = camps.insert(camp, {said, {}});
    camp->second.push_back(rank);
  }
  camps.resize(std::min(camps.size(), kMostCamps));
  return camps;
}

std::string find_cause(std::span<const Signature> ranks) {
  if (std::string difference = find_difference(ranks); !difference.empty()) return difference;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].refusal.empty()) continue;
    return fmt::format("rank {} refused the call: {}", rank, ranks[rank].refusal);
  }
  for (size_t from = 0; from < ranks.size(); ++from) {
    for (size_t to = 0; to < ranks.size(); ++to) {
      const std::string_view sent = item_or(ranks[from].sends, to, "nothing");
      const std::string_view expected = item_or(ranks[to].expects, from, "nothing");
      if (sent == expected) continue;
      return fmt::format("the ranks disagree: rank {} sends {} to rank {}, which expects {}", from,
                         sent, to, expected);
    }
  }
  return "the ranks disagree";
}

}  // namespace

void Signature::add_shapes(const plan::Exchange& exchange, int size) {
  sends.resize(size);
  expects.resize(size);
  for (const plan::Phase& phase : exchange) {
    for (const auto& [peer, part, dtype] : phase.sends) {
      for (const int reader : phase.is_shared ? phase.peers : std::vector{peer}) {
        if (product(part.shape) > 0) sends[reader] += to_string(part.shape);
      }
    }
    for (const plan::Move& move : phase.moves) {
      for (const plan::Operand& source : move.sources) {
        if (!plan::is_remote(source.buffer) || product(move.shape) == 0) continue;
        expects[plan::sender_of(source.buffer)] += to_string(move.shape);
      }
    }
  }
}

Digest Signature::digest(int rank) const {
  Digest result{.signature = hash_of(encode_list(lines)),
                .flags = refusal.empty() ? Digest::kNone : Digest::kRefuses};
  for (size_t peer = 0; peer < sends.size(); ++peer) {
    result.balance +=
        hash_of_pair(rank, peer, sends[peer]) - hash_of_pair(peer, rank, expects[peer]);
  }
  return result;
}

int64_t Signature::size_bytes() const {
  size_t bytes = 0;
  for (const auto* items : {&lines, &sends, &expects}) {
    for (const std::string& item : *items) bytes += sizeof(std::string) + item.size();
  }
  return static_cast<int64_t>(bytes);
}

std::string Signature::encode() const {
  return encode_list(lines) + encode_list(sends) + encode_list(expects) + refusal + kFieldEnd +
         (is_enqueued ? "1" : "") + kFieldEnd + line_of_call;
}

Signature Signature::decode(std::string_view text) {
  const std::vector<std::string_view> fields = split(text, kFieldEnd);
  return {decode_list(fields.at(0)), decode_list(fields.at(1)), decode_list(fields.at(2)),
          std::string(fields.at(3)), !fields.at(4).empty(),     std::string(fields.at(5))};
}

std::string find_difference(std::span<const Signature> ranks) {
  if (std::ranges::any_of(ranks,
                          [](const Signature& signature) { return signature.lines.empty(); }))
    return {};
  const std::vector<std::string>& first = ranks[0].lines;
  size_t line = SIZE_MAX;
  for (const Signature& other : ranks) {
    if (other.lines == first) continue;
    line = std::min<size_t>(line, std::ranges::mismatch(first, other.lines).in1 - first.begin());
  }
  if (line == SIZE_MAX) return {};
  std::vector<std::string> parts;
  for (const auto& [said, members] : camps_of(ranks, [&](const Signature& signature) {
         return item_or(signature.lines, line, "nothing more");
       })) {
    parts.push_back(
        fmt::format("{} {} {}", name_ranks(members), members.size() == 1 ? "has" : "have", said));
  }
  return fmt::format("the ranks disagree: {}", fmt::join(parts, "; "));
}

std::string explain_disagreement(std::span<const Signature> ranks) {
  std::string text = find_cause(ranks);
  for (const auto& [line, members] : camps_of(
           ranks,
           [](const Signature& signature) -> std::string_view { return signature.line_of_call; })) {
    if (!line.empty()) text += fmt::format("\n  {} at {}", name_ranks(members), line);
  }
  return text;
}

}  // namespace restride::distributed
