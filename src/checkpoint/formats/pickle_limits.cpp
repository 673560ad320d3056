#include "checkpoint/formats/pickle_limits.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/text.h"

namespace restride::checkpoint {
namespace {

constexpr int64_t kMaxPickleMemory = int64_t{4} << 30;
constexpr int kMaxTupleDepth = 256;
/// Keys with over 8 bytes of numbers can be made to share one hash, and then take quadratic time.
constexpr int64_t kMaxWideKeys = 1 << 13;

enum class Argument : uint8_t { kNone, kFixed, kCounted, kLines };

enum class Action : uint8_t {
  kUnknown,
  kNothing,
  kValue,  // pops its operands, and pushes something that is quick to hash
  kText,
  kNumber,
  kTuple,
  kCall,     // copies its arguments
  kUpdate,   // pops its operands into the container below them
  kSetKeys,  // the same, and hashes every other one
  kAddKeys,  // the same, and hashes them all
  kDict,
  kFrozenSet,
  kMark,
  kPop,
  kDuplicate,
  kGet,
  kPut,
  kFrame,
  kStop,
};

constexpr int kToMark = -1;

struct Opcode {
  Action action = Action::kUnknown;
  Argument argument = Argument::kNone;
  /// The bytes of the argument or of its length, or its number of lines.
  int width = 0;
  int operands = 0;
  /// About how many bytes the result takes.
  int memory = 0;
};

/// Python's pickletools documents them. Those for registered extensions are left out, because they
/// pass `find_class` by.
constexpr std::array<Opcode, 256> kOpcodes = [] {
  using enum Action;
  using enum Argument;
  std::array<Opcode, 256> table{};
  const auto set = [&](std::string_view codes, Opcode opcode) {
    for (const char code : codes) table[static_cast<uint8_t>(code)] = opcode;
  };
  set("\x80", {kNothing, kFixed, 1});
  set("\x95", {kFrame, kFixed, 8});
  set(".", {kStop});
  set("(", {kMark});
  set("2", {kDuplicate});
  set("0", {kPop});
  set("ab", {kUpdate, kNone, 0, 1});
  set("1e", {kUpdate, kNone, 0, kToMark});
  set("s", {kSetKeys, kNone, 0, 2});
  set("u", {kSetKeys, kNone, 0, kToMark});
  set("\x90", {kAddKeys, kNone, 0, kToMark});
  set("N\x88\x89", {kNumber});
  set("K", {kNumber, kFixed, 1});
  set("M", {kNumber, kFixed, 2, 0, 32});
  set("J", {kNumber, kFixed, 4, 0, 32});
  set("G", {kNumber, kFixed, 8, 0, 24});
  set("\x8a", {kNumber, kCounted, 1, 0, 32});
  set("\x8b", {kNumber, kCounted, 4, 0, 32});
  set("ILF", {kNumber, kLines, 1, 0, 32});
  set("SVP", {kText, kLines, 1, 0, 64});
  set("UC\x8c", {kText, kCounted, 1, 0, 64});
  set("TBX", {kText, kCounted, 4, 0, 64});
  set("\x8d\x8e\x96", {kText, kCounted, 8, 0, 64});
  set(")", {kTuple});
  set("\x85", {kTuple, kNone, 0, 1, 48});
  set("\x86", {kTuple, kNone, 0, 2, 48});
  set("\x87", {kTuple, kNone, 0, 3, 48});
  set("t", {kTuple, kNone, 0, kToMark, 48});
  set("]}", {kValue, kNone, 0, 0, 64});
  set("\x8f", {kValue, kNone, 0, 0, 224});
  set("lo", {kValue, kNone, 0, kToMark, 128});
  set("i", {kValue, kLines, 2, kToMark, 128});
  set("c", {kValue, kLines, 2});
  set("\x93", {kValue, kNone, 0, 2});
  set("Q", {kValue, kNone, 0, 1, 128});
  set("d", {kDict, kNone, 0, kToMark, 64});
  set("\x91", {kFrozenSet, kNone, 0, kToMark, 224});
  set("R\x81", {kCall, kNone, 0, 2, 128});
  set("\x92", {kCall, kNone, 0, 3, 128});
  set("h", {kGet, kFixed, 1});
  set("j", {kGet, kFixed, 4});
  set("g", {kGet, kLines, 1});
  set("\x94", {kPut});
  set("q", {kPut, kFixed, 1});
  set("r", {kPut, kFixed, 4});
  set("p", {kPut, kLines, 1});
  return table;
}();

/// What matters of an object on the Unpickler's stack.
struct Cost {
  /// The steps that hashing or comparing it takes. A tuple's hash is not cached.
  int32_t weight = 1;
  /// Of a tuple.
  int32_t length = 0;
  int16_t depth = 0;
  /// Of the numbers in it, up to 255.
  uint8_t number_bytes = 0;
  /// It may be used again at no cost in bytes.
  bool is_shared = false;
};

int32_t saturated(int64_t value) {
  return static_cast<int32_t>(std::min<int64_t>(value, INT32_MAX));
}

class PickleWalk {
 public:
  explicit PickleWalk(std::string_view bytes) : bytes_(bytes) {}

  std::optional<int64_t> run() {
    while (at_ < bytes_.size()) {
      const size_t start = at_;
      const Opcode& opcode = kOpcodes[static_cast<uint8_t>(bytes_[at_++])];
      RESTRIDE_CHECK(opcode.action != Action::kUnknown, "byte {} is no opcode that is read", start);
      const std::optional<std::string_view> argument = take_argument(opcode);
      if (!argument) break;
      // The Unpickler would skip bytes there, and so see another program than this does.
      RESTRIDE_CHECK(start >= frame_end_ || (at_ <= frame_end_ && opcode.action != Action::kFrame),
                     "the opcode at byte {} crosses the end of a frame", start);
      if (opcode.action == Action::kStop) return at_;
      if (opcode.action == Action::kFrame) {
        if (number_in(*argument) > bytes_.size() - at_) break;
        frame_end_ = at_ + number_in(*argument);
      }
      apply(opcode, *argument);
      const auto size = static_cast<int64_t>(at_);
      RESTRIDE_CHECK(memory_ <= std::min(kMaxPickleMemory, 64 * kMiB + 48 * size),
                     "its first {} bytes would take over {} bytes of memory, which is the limit",
                     size, memory_);
      RESTRIDE_CHECK(steps_ <= 16 * kMiB + 16 * size && wide_keys_ <= kMaxWideKeys,
                     "its keys and calls would take more time than the limit for {} bytes", size);
    }
    return std::nullopt;
  }

 private:
  static uint64_t number_in(std::string_view bytes) {
    uint64_t number = 0;
    for (size_t i = 0; i < bytes.size(); ++i)
      number |= uint64_t{static_cast<uint8_t>(bytes[i])} << 8 * i;
    return number;
  }

  std::optional<std::string_view> take(uint64_t count) {
    if (count > bytes_.size() - at_) return std::nullopt;
    return bytes_.substr(std::exchange(at_, at_ + count), count);
  }

  std::optional<std::string_view> take_argument(const Opcode& opcode) {
    if (opcode.argument != Argument::kLines) {
      const std::optional<std::string_view> fixed = take(opcode.width);
      return fixed && opcode.argument == Argument::kCounted ? take(number_in(*fixed)) : fixed;
    }
    size_t end = at_;
    for (int line = 0; line < opcode.width; ++line) {
      end = bytes_.find('\n', end);
      if (end++ == std::string_view::npos) return std::nullopt;
    }
    return take(end - at_);
  }

  size_t memo_index(const Opcode& opcode, std::string_view argument) const {
    if (opcode.argument == Argument::kNone) return memo_count_;
    const uint64_t index = opcode.argument == Argument::kFixed
                               ? number_in(argument)
                               : static_cast<uint64_t>(parse_int(trim(argument)).value_or(-1));
    // The Unpickler's memo is an array.
    RESTRIDE_CHECK(index <= memo_count_ + 256, "it uses memo entry {} of {}", index, memo_count_);
    return index;
  }

  void require_operands(size_t count) const {
    RESTRIDE_CHECK(stack_.size() >= count + (marks_.empty() ? 0 : marks_.back()),
                   "the opcode before byte {} lacks its operands", at_);
  }

  /// Where the opcode's operands start on the stack.
  size_t first_operand(const Opcode& opcode) {
    int count = opcode.operands;
    if (opcode.action == Action::kPop) {
      count = !marks_.empty() && marks_.back() == stack_.size() ? kToMark : 1;
    }
    if (count != kToMark) {
      require_operands(count);
      return stack_.size() - count;
    }
    RESTRIDE_CHECK(!marks_.empty(), "the opcode before byte {} lacks its mark", at_);
    const size_t first = marks_.back();
    marks_.pop_back();
    return first;
  }

  void hash(std::span<const Cost> operands, size_t step) {
    for (size_t i = 0; i < operands.size(); i += step) {
      steps_ += operands[i].weight;
      wide_keys_ += operands[i].number_bytes > 8 ? 1 : 0;
      memory_ += 48;
    }
  }

  static Cost tuple_of(std::span<const Cost> operands) {
    Cost tuple{.length = saturated(std::ssize(operands)), .depth = 1};
    for (const Cost& operand : operands) {
      tuple.weight = saturated(int64_t{tuple.weight} + operand.weight);
      tuple.depth = std::max(tuple.depth, static_cast<int16_t>(operand.depth + 1));
      tuple.number_bytes = std::min(tuple.number_bytes + operand.number_bytes, UINT8_MAX);
    }
    RESTRIDE_CHECK(tuple.depth <= kMaxTupleDepth, "its tuples nest deeper than the limit of {}",
                   kMaxTupleDepth);
    return tuple;
  }

  void remember(size_t index) {
    require_operands(1);
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_count_ += memo_[index] ? 0 : 1;
    memo_[index] = stack_.back();
  }

  void apply(const Opcode& opcode, std::string_view argument) {
    const size_t first = first_operand(opcode);
    const std::span<const Cost> operands = std::span(stack_).subspan(first);
    const Cost by_size{.weight = saturated(1 + std::ssize(argument) / 64)};
    memory_ += 8 + opcode.memory + std::ssize(argument);
    std::optional<Cost> result;
    switch (opcode.action) {
      case Action::kCall:
        RESTRIDE_CHECK(operands.size() < 3 || !operands[2].is_shared,
                       "it shares the keywords of a call, which no pickler does");
        steps_ += operands[1].length;
        memory_ += 8 * int64_t{operands[1].length};
        [[fallthrough]];
      case Action::kValue:
        // A class is looked up by its names.
        for (const Cost& operand : operands) steps_ += operand.length == 0 ? operand.weight : 0;
        result.emplace();
        break;
      case Action::kText:
        result = by_size;
        break;
      case Action::kNumber:
        result = by_size;
        result->number_bytes = std::clamp<size_t>(argument.size(), 1, UINT8_MAX);
        break;
      case Action::kFrozenSet:
        hash(operands, 1);
        [[fallthrough]];
      case Action::kTuple:
        result = tuple_of(operands);
        break;
      case Action::kDict:
        result.emplace();
        [[fallthrough]];
      case Action::kSetKeys:
        hash(operands, 2);
        break;
      case Action::kAddKeys:
        hash(operands, 1);
        break;
      case Action::kMark:
        marks_.push_back(stack_.size());
        break;
      case Action::kDuplicate:
        require_operands(1);
        stack_.back().is_shared = true;
        result = stack_.back();
        break;
      case Action::kGet: {
        const size_t index = memo_index(opcode, argument);
        RESTRIDE_CHECK(index < memo_.size() && memo_[index], "it lacks memo entry {}", index);
        result = memo_[index];
        result->is_shared = true;
        break;
      }
      case Action::kPut:
        remember(memo_index(opcode, argument));
        break;
      default:
        break;
    }
    stack_.resize(first);
    if (result) stack_.push_back(*result);
  }

  std::string_view bytes_;
  size_t at_ = 0;
  size_t frame_end_ = 0;
  std::vector<Cost> stack_;
  std::vector<size_t> marks_;
  std::vector<std::optional<Cost>> memo_;
  size_t memo_count_ = 0;
  int64_t memory_ = 0;
  int64_t steps_ = 0;
  int64_t wide_keys_ = 0;
};

}  // namespace

std::optional<int64_t> check_pickle(std::string_view bytes) { return PickleWalk(bytes).run(); }

}  // namespace restride::checkpoint
