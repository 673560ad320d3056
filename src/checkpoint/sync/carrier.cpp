#include "checkpoint/sync/carrier.h"

#include <algorithm>

#include "checkpoint/sync/holdings.h"
#include "distributed/transport/nccl/nccl.h"
#include "distributed/transport/peers.h"
#include "distributed/transport/shm/shared_pages.h"

namespace restride::checkpoint::weight_sync {
namespace {

struct Kind {
  std::string_view name;
  bool is_local;
  bool is_for_gpus;
  int64_t num_slots;
  int64_t most_slot_bytes;
};

/// The faster first. Processes that share a GPU take turns on it, so its slots are large.
constexpr std::array kKinds = {
    Kind{"a buffer in CUDA IPC", true, true, 2, 128 * kMiB},
    Kind{"shared memory", true, false, 4, 16 * kMiB},
    Kind{"NCCL", false, true, 1, 64 * kMiB},
    Kind{"Gloo", false, false, 1, 16 * kMiB},
};
constexpr int64_t kLeastSlotBytes = 2 * kMiB;

/// Both ends run it. The sender makes an offer, both connect, and both say whether that worked.
struct Negotiation {
  std::optional<Carrier> run() {
    std::optional<Carrier> carrier;
    try {
      carrier = kind.is_local ? (kind.is_for_gpus ? share_gpu_memory() : share_host_memory())
                              : (kind.is_for_gpus ? connect_nccl() : connect_transport());
    } catch (const DeviceError& error) {
      failure = error.what();
    } catch (const MemoryError& error) {
      failure = error.what();
    }
    talk.say("verdict", {{"failure", failure}});
    while (!verdict) hear();
    if (failure.empty()) failure = escape(*verdict);
    return failure.empty() ? std::move(carrier) : std::nullopt;
  }

  /// Nothing if it is the other end's verdict.
  std::optional<Message> hear() {
    Message message = talk.next();
    if (!message.is("verdict")) return message;
    verdict = message.text("failure");
    return std::nullopt;
  }

  void say(const std::string& bytes, const Descriptor& file = {}) {
    talk.say("bytes", {{"bytes", bytes_json(bytes)}}, file);
  }

  runtime::MemoryHandle await_bytes() {
    std::optional<Message> message = verdict ? std::nullopt : hear();
    if (!message) throw DeviceError(escape(*verdict));
    return {message->bytes("bytes"), std::move(message->file)};
  }

  int64_t total_bytes() const { return kind.num_slots * slot_bytes; }
  Carrier make(std::shared_ptr<runtime::Storage> memory) const {
    return {std::string(kind.name),
            {std::move(memory), Layout::contiguous({total_bytes()}), DType::kUInt8},
            kind.num_slots};
  }

  Carrier share_host_memory() {
    const Descriptor file =
        is_sender ? distributed::create_shared_pages(total_bytes()) : await_bytes().file;
    if (is_sender) say("", file);
    return make(distributed::map_shared_pages(file, total_bytes()));
  }

  Carrier share_gpu_memory() {
    const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
    runtime::Interprocess& ipc = *interprocess_of(device);
    const int64_t size_bytes = total_bytes();
    const std::shared_ptr<runtime::Storage> memory =
        is_sender
            ? runtime->backend().allocate(device.index, size_bytes)
            : ipc.import_memory(device.index, {&size_bytes, 1}, [&] { return await_bytes(); });
    memory->runtime_id = runtime->id();
    if (is_sender) say(ipc.export_memory(device.index, {.data = memory->data}).bytes);
    return make(memory);
  }

  Carrier connect_nccl() {
    Carrier carrier{std::string(kind.name), streams.allocate(total_bytes(), device)};
    // Each end shows first that it has NCCL, so that neither waits in it for one that has not.
    std::string id = is_sender ? distributed::make_nccl_id() : distributed::describe_nccl();
    say(id);
    if (std::string theirs = await_bytes().bytes; !is_sender) id = std::move(theirs);
    const auto connecting = std::make_shared<Negotiation*>(this);
    const auto wait = [&talk = talk,
                       weak = std::weak_ptr(connecting)](FunctionRef<bool()> is_done) {
      talk.wait_until([&] {
        if (const auto own = weak.lock()) (*own)->give_up_with_peer();
        return is_done();
      });
    };
    const auto nccl = distributed::connect_nccl({runtime::Runtime::of(device), device.index, id,
                                                 is_sender ? 0 : 1, 2, /*is_pair=*/true, wait});
    carrier.move = [nccl, wait, sends = is_sender,
                    &queue = streams.queue_on(device)](const Tensor& bytes) {
      const runtime::DeviceTransport::Buffer buffer{0, bytes};
      try {
        nccl->transfer("weight sync", {&buffer, sends ? 1U : 0U}, {&buffer, sends ? 0U : 1U},
                       queue);
        const std::shared_ptr<runtime::NativeEvent> end = queue.record(/*timed=*/false);
        wait([&] {
          nccl->check();
          return end->query();
        });
        nccl->check();
      } catch (...) {
        nccl->abort();
        throw;
      }
    };
    return carrier;
  }

  void give_up_with_peer() {
    if (!verdict && talk.link.check()) hear();
    if (verdict && !verdict->empty()) throw DeviceError(escape(*verdict));
  }

  Carrier connect_transport() {
    if (!venue.connect) throw DeviceError("there is no transport between hosts");
    Carrier carrier{std::string(kind.name), streams.allocate(total_bytes(), Device())};
    const Venue::Wire wire{[this](const std::string& bytes) { say(bytes); },
                           [this] { return await_bytes().bytes; }};
    const std::shared_ptr<Transport> transport =
        venue.connect(is_sender ? 0 : 1, own_end_of(talk.link.socket()).host, wire);
    carrier.move = [transport, &talk = talk, sends = is_sender](const Tensor& bytes) {
      std::vector<std::unique_ptr<Transport::Request>> requests;
      for (int64_t at = 0; at < bytes.numel(); at += distributed::kMaxMessageBytes) {
        const Tensor piece = bytes.slice(0, at, at + distributed::kMaxMessageBytes);
        requests.push_back(sends ? transport->send(piece, 1, 0) : transport->recv(piece, 0, 0));
      }
      for (const std::unique_ptr<Transport::Request>& request : requests) {
        while (!request->wait(distributed::kPollPeriod)) talk.check();
      }
    };
    return carrier;
  }

  Conversation& talk;
  const Venue& venue;
  OwnStreams& streams;
  const Kind& kind;
  int64_t slot_bytes;
  Device device;
  bool is_sender;
  std::string failure{};
  /// The other end's failure, which is empty if it had none.
  std::optional<std::string> verdict{};
};

}  // namespace

Carrier open_carrier(Conversation& talk, const Venue& venue, const CarrierWish& wish,
                     OwnStreams& streams) {
  const bool is_on_gpus = wish.from.type == DeviceType::kCuda && wish.to.type == DeviceType::kCuda;
  std::string failure;
  for (const Kind& kind : kKinds) {
    if (kind.is_local != talk.is_local || (kind.is_for_gpus && !is_on_gpus)) continue;
    const bool is_for_cache = kind.is_local && wish.from == Device() && wish.to == Device();
    const int64_t slot_bytes = round_up(std::clamp(wish.total_bytes / (is_for_cache ? 2048 : 8),
                                                   kLeastSlotBytes, kind.most_slot_bytes),
                                        64 * kKiB);
    talk.say(
        "carrier",
        {{"kind", &kind - kKinds.data()}, {"slot_bytes", slot_bytes}, {"device", wish.from.index}});
    Negotiation negotiation{talk, venue, streams, kind, slot_bytes, wish.to, /*is_sender=*/false};
    if (std::optional<Carrier> carrier = negotiation.run()) return std::move(*carrier);
    failure = negotiation.failure;
  }
  fail<Error>("the weights of {} cannot be carried here: {}", talk.link.peer(), failure);
}

std::optional<Carrier> grant_carrier(Conversation& talk, const Venue& venue, const Message& request,
                                     std::span<const Tensor> parts, OwnStreams& streams) {
  const Kind& kind = kKinds.at(request.to_count(member(request.body, "kind"), kKinds.size()));
  const int64_t slot_bytes = request.count("slot_bytes");
  const Device device = kind.is_for_gpus
                            ? Device{DeviceType::kCuda, static_cast<int>(request.count("device"))}
                            : Device();
  if (kind.is_local != talk.is_local || slot_bytes < kLeastSlotBytes ||
      slot_bytes > kind.most_slot_bytes || slot_bytes % kChunkAlignment != 0 ||
      (kind.is_for_gpus && std::ranges::find(parts, device, &Tensor::device) == parts.end())) {
    request.refuse(request.body);
  }
  return Negotiation{talk, venue, streams, kind, slot_bytes, device, /*is_sender=*/true}.run();
}

Tensor SlotAccess::on(Device device, const Tensor& slot, const Carrier& carrier,
                      OwnStreams& streams) {
  if (slot.device() == device) return slot;
  const std::pair key(device.type, device.index);
  if (!buffers_.contains(key))
    buffers_.emplace(key, streams.allocate(carrier.slot_bytes(), device));
  return buffers_.at(key).slice(0, 0, slot.numel());
}

}  // namespace restride::checkpoint::weight_sync
