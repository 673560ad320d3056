#pragma once

#include <map>
#include <mutex>

#include "comm/device_exchange.h"
#include "comm/host_exchange.h"
#include "comm/mailbox.h"
#include "comm/terms.h"
#include "comm/turns.h"

namespace restride {

/// An exchange, with what the ranks must agree on before it runs.
struct PreparedCall {
  Terms terms{};
  Stamp stamp{};
  bool uses_fabric = false;
  ExchangeProgram program{};
  // For collectives.
  std::optional<Dims> new_result{};
  bool needs_copy_of_input = false;
  bool is_native = false;

  int64_t size_bytes() const {
    return static_cast<int64_t>(sizeof(PreparedCall)) + terms.size_bytes() + program.size_bytes;
  }
};

/// One rank's end of a group. What exchanges data is called in the caller's turn.
class Communicator {
 public:
  Communicator(std::string_view op, Roster roster, FunctionRef<void(int rank)> check_coming);
  ~Communicator();

  Peers& peers() { return peers_; }
  Turns& turns() { return turns_; }
  Mailbox& mailbox() { return mailbox_; }
  LruCache<PreparedCall>& cache() { return cache_; }
  const HostExchange& host() const { return host_; }
  std::string transports();
  /// The stream on which calls in the background work on that tensor's device.
  Stream side_stream(const Tensor& tensor);

  /// Whether these tensors are on one GPU and the ranks can use NCCL. The first time, that is a
  /// collective. Tensors that are not must be in host memory for the functions below.
  bool reaches_by_fabric(std::string_view op, std::span<const Tensor> inputs,
                         std::span<const Tensor> outputs);

  PreparedCall prepare(Terms terms, const Exchange& exchange, int num_tensors, bool uses_fabric);
  /// Throws MismatchError if the ranks disagree.
  void run(std::string_view op, const PreparedCall& call, std::span<const Tensor* const> tensors);
  void run_native(const Collective& call, const PreparedCall& prepared, const Tensor* out);
  /// In a catch block, for an error in this rank's arguments. The others hear of it, so that they
  /// do not wait. Throws the error again, or MismatchError if it comes of a disagreement.
  [[noreturn]] void refuse(std::string_view op, Terms terms, bool uses_fabric);

  /// Every rank's text. `line` is what they must agree on.
  std::vector<std::string> share(std::string_view op, const std::string& line,
                                 const std::string& text);

 private:
  void agree(std::string_view op, const PreparedCall& call);
  void meet_after_fabric(std::string_view op);
  std::vector<Terms> all_terms(std::string_view op, const Terms& own);
  [[noreturn]] void explain_mismatch(std::string_view op, const Terms& own);
  void connect_fabric(std::string_view op, Device device);

  Peers peers_;
  HostExchange host_;
  Turns turns_;
  Mailbox mailbox_;
  LruCache<PreparedCall> cache_;
  ForkDetector fork_;
  bool has_tried_fabric_ = false;
  std::unique_ptr<DeviceExchange> device_;
  std::mutex mutex_;  // for what other threads ask
  std::string fabric_note_;
  std::map<std::pair<uint64_t, int>, Stream> side_streams_;
};

/// The caller's turn, in a group that is usable.
inline Turns::Turn take_turn(std::string_view op, Communicator& communicator) {
  communicator.peers().check_usable(op);
  return Turns::Turn(communicator.turns());
}

}  // namespace restride
