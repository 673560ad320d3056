#pragma once

// The messages between one sending and one receiving process. Each is a JSON object whose "is" says
// its kind. docs/design.md has their order.

#include "checkpoint/formats/json.h"
#include "core/function_ref.h"
#include "distributed/transport/link.h"

namespace restride::checkpoint::weight_sync {

/// Neither side trusts it: these refuse a member that is absent or of another kind.
struct Message {
  bool is(std::string_view kind) const { return text("is") == kind; }
  bool has(std::string_view key) const { return !member(body, key).is_null(); }
  const std::string& text(std::string_view key) const { return to_text(member(body, key)); }
  int64_t count(std::string_view key) const { return to_count(member(body, key)); }
  const Json::array_t& list(std::string_view key) const { return to_list(member(body, key)); }
  /// What `bytes_json` made.
  std::string bytes(std::string_view key) const;

  const std::string& to_text(const Json& value) const;
  /// From 0 on, and below `limit`.
  int64_t to_count(const Json& value, int64_t limit = INT64_MAX) const;
  /// Of this length, if there is one.
  const Json::array_t& to_list(const Json& value,
                               std::optional<size_t> length = std::nullopt) const;
  Dims to_dims(const Json& value) const;
  DType to_dtype(const Json& value) const;
  [[noreturn]] void refuse(const Json& value) const;

  Json body;
  Descriptor file;
  std::string peer;
};

Json bytes_json(std::string_view bytes);
std::string encode_message(std::string_view kind, Json body);

/// In a catch block: throws the same again, with `op` before its message.
[[noreturn]] void rethrow_within(std::string_view op);

/// How long a thread spins for the other side to come, and for a GPU to finish its reads.
inline constexpr Seconds kSpinForPeer{1e-3};
inline constexpr Seconds kSpinForGpu{5e-3};

/// A timeout is for the other side to come. The transfer then has as long again, and this at least.
inline constexpr Seconds kLeastTransferTime{60};
/// How long a peer may be silent in a call with this timeout.
Seconds patience_within(std::optional<Seconds> timeout);

class Conversation {
 public:
  /// With `is_interruptible`, the user's thread reads it, and Ctrl-C ends a wait.
  Conversation(Descriptor socket, std::string peer, bool is_interruptible);

  void say(std::string_view kind, Json body = Json::object(), const Descriptor& file = {}) {
    link.send(encode_message(kind, std::move(body)), file);
  }
  /// Nothing if none has come in that time. The peer's own failure is thrown as an Error.
  std::optional<Message> listen(Seconds most);
  /// Passes up to that time without sleeping, or less if a message comes. A wake-up takes 100 us.
  void spin(Seconds most);
  Message next();
  Message expect(std::string_view kind);
  /// Polls, for as long as the peer lives.
  void wait_until(FunctionRef<bool()> is_done);
  void check();

  distributed::Link link;
  /// It is a Unix socket, so the peer is on this host and descriptors can pass.
  const bool is_local;

 private:
  bool is_interruptible_;
};

}  // namespace restride::checkpoint::weight_sync
