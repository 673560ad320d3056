#include "restride/checkpoint/weight_sync.h"

#include "checkpoint/sync/receiving/receiver.h"
#include "checkpoint/sync/sending/sender.h"

namespace restride {
namespace {

checkpoint::LiveState live_state_of(std::string_view op, const ModelState& state) {
  checkpoint::LiveState live(op);
  for (const auto& [name, value] : state) {
    const auto* const plain = std::get_if<Tensor>(&value);
    plain != nullptr ? live.add_plain(name, *plain) : live.add(name, std::get<DistTensor>(value));
  }
  return live;
}

std::optional<Group> group_of(const ModelState& state) {
  std::optional<Group> largest;
  for (const auto& [name, value] : state) {
    const auto* const tensor = std::get_if<DistTensor>(&value);
    const std::optional<Group> own = tensor != nullptr ? tensor->mesh().group() : std::nullopt;
    if (own && (!largest || own->size() > largest->size())) largest = own;
  }
  return largest;
}

std::optional<checkpoint::LiveState> unchanged() { return std::nullopt; }

}  // namespace

WeightSender::WeightSender(const ModelState& state, const Path& address,
                           const SenderOptions& options)
    : sender_(std::make_shared<checkpoint::weight_sync::Sender>(
          [&] { return live_state_of("WeightSender", state); },
          checkpoint::weight_sync::Venue{address}, options.receivers, "",
          options.group ? options.group : group_of(state))) {}

Delivery WeightSender::send(Seconds timeout) const {
  return sender_->send(timeout, [] { return unchanged(); });
}

void WeightSender::close() const { sender_->close(); }

WeightReceiver::WeightReceiver(const ModelState& state, const Path& address,
                               const ReceiverOptions& options)
    : receiver_(checkpoint::weight_sync::Receiver::open(
          live_state_of("WeightReceiver", state), {address},
          {options.layout, options.rank, options.rules, options.invert, options.format,
           options.quantize},
          {options.select, options.config})) {}

int64_t WeightReceiver::receive(std::optional<Seconds> timeout) const {
  return receiver_->receive(timeout, [] { return unchanged(); });
}

std::string WeightReceiver::transports() const { return receiver_->transports(); }

void WeightReceiver::close() const { receiver_->close(); }

}  // namespace restride
