#include "checkpoint/sync/holdings.h"

#include <algorithm>
#include <map>

#include "core/hash.h"
#include "core/system/process_wide.h"
#include "distributed/bootstrap/connect.h"
#include "runtime/interop/framework.h"

namespace restride::checkpoint::weight_sync {
namespace {

using Allocations = std::map<const std::byte*, std::pair<Device, runtime::Allocation>>;

std::span<const std::byte> bytes_of(const Tensor& tensor) {
  const std::byte* const data = tensor.storage()->data;
  const int64_t size = itemsize(tensor.dtype());
  return {data + tensor.layout().min_offset() * size,
          data + (tensor.layout().max_offset() + 1) * size};
}

/// Whether all of the part can be shared.
bool find_allocations(const Tensor& part, Allocations& found) {
  runtime::Interprocess* const ipc =
      part.numel() > 0 && part.device() != Device() ? interprocess_of(part.device()) : nullptr;
  if (ipc == nullptr) return false;
  const std::span<const std::byte> bytes = bytes_of(part);
  for (const std::byte* at = bytes.data(); at < bytes.data() + bytes.size();) {
    const auto next = found.upper_bound(at);
    std::optional<runtime::Allocation> around;
    if (next != found.begin()) around = std::prev(next)->second.second;
    if (!around || at >= around->data + around->size_bytes)
      around = ipc->find_allocation(part.device().index, at);
    if (!around || at < around->data || at >= around->data + around->size_bytes) return false;
    found.try_emplace(around->data, part.device(), *around);
    at = around->data + around->size_bytes;
  }
  return true;
}

struct OpenOffers {
  ForkSafeMutex mutex;
  std::map<std::string, std::weak_ptr<Offer>> by_name;
};

OpenOffers& open_offers() {
  return process_wide([] { return OpenOffers(); });
}

}  // namespace

runtime::Interprocess* interprocess_of(Device device) {
  return runtime::Runtime::of(device)->backend().interprocess();
}

bool is_known_idle(const Stream& stream) {
  runtime::Interprocess* const ipc = interprocess_of(stream.device());
  return ipc != nullptr && ipc->is_idle(stream.device().index, stream.state()->queue);
}

LocalParts::LocalParts(std::vector<Tensor> given) : tensors(std::move(given)) {
  for (const Tensor& tensor : tensors) {
    const runtime::Storage& storage = *tensor.storage();
    const auto is_alike = [&](const Tensor& known) {
      return known.device() == storage.device && known.storage()->framework == storage.framework;
    };
    if (storage.device != Device() && std::ranges::none_of(stream_owners_, is_alike))
      stream_owners_.push_back(tensor);
  }
}

bool LocalParts::are_at(std::span<const Tensor> others) const {
  return std::ranges::equal(tensors, others, [](const Tensor& a, const Tensor& b) {
    return a.data_ptr() == b.data_ptr() && a.shape() == b.shape() && a.strides() == b.strides() &&
           a.dtype() == b.dtype() && a.device() == b.device();
  });
}

std::vector<Stream> LocalParts::current_streams() const {
  std::vector<Stream> streams;
  for (const Tensor& owner : stream_owners_) {
    runtime::StreamState& stream = *streams.emplace_back(runtime::working_stream(owner)).state();
    stream.runtime.check_owns("weight sync", *owner.storage());
    RESTRIDE_CHECK(!stream.queue.is_capturing(),
                   "a CUDA graph cannot capture a weight sync; call it between replays");
  }
  return streams;
}

Holdings::Holdings(LocalParts given, int64_t number) : parts(std::move(given)), generation(number) {
  Allocations found;
  std::vector<bool> is_shared;
  is_shared.reserve(parts.tensors.size());
  for (const Tensor& part : parts.tensors) is_shared.push_back(find_allocations(part, found));
  std::map<const std::byte*, int64_t> run_at;
  for (const auto& [data, entry] : found) {
    const auto& [device, allocation] = entry;
    const runtime::Allocation* const last =
        runs.empty() ? nullptr : &runs.back().allocations.back();
    if (last == nullptr || !last->is_page || !allocation.is_page ||
        last->data + last->size_bytes != data || runs.back().device != device) {
      run_at[data] = std::ssize(runs);
      runs.push_back({device, {}});
    }
    runs.back().allocations.push_back(allocation);
  }
  for (size_t i = 0; i < is_shared.size(); ++i) {
    run_of_.push_back(is_shared[i]
                          ? std::prev(run_at.upper_bound(bytes_of(parts.tensors[i]).data()))->second
                          : -1);
  }
}

bool Holdings::are_allocated() const {
  runtime::Interprocess* const ipc = runs.empty() ? nullptr : interprocess_of(runs[0].device);
  return std::ranges::all_of(runs,
                             [&](const Run& run) { return ipc->are_allocated(run.allocations); });
}

Json Holdings::describe(bool is_local) const {
  Json body = {{"generation", generation}, {"strides", Json::object()}};
  for (const char* key : {"types", "indices", "addresses", "run_of", "runs"})
    body[key] = Json::array();
  Json &types = body["types"], &indices = body["indices"], &addresses = body["addresses"],
       &run_of = body["run_of"];
  for (size_t i = 0; i < run_of_.size(); ++i) {
    const Tensor& part = parts.tensors[i];
    types.push_back(static_cast<int>(part.device().type));
    indices.push_back(part.device().index);
    // An address of 0 cannot be read. The checker sees only what this process does.
    const bool is_open =
        is_local &&
        std::ranges::none_of(part.strides(), [](int64_t stride) { return stride < 0; }) &&
        (part.device() == Device() ? !runtime::find_observer() : run_of_[i] >= 0);
    addresses.push_back(is_open ? reinterpret_cast<uintptr_t>(part.data_ptr()) : 0);
    run_of.push_back(std::max<int64_t>(run_of_[i], 0));
    if (is_open && !part.is_contiguous())
      body["strides"][std::to_string(i)] = to_json(part.strides());
  }
  for (const Run& run : is_local ? std::span(runs) : std::span<const Run>()) {
    Json sizes = Json::array();
    uint64_t identity = 0;
    for (const runtime::Allocation& allocation : run.allocations) {
      sizes.push_back(allocation.size_bytes);
      identity = hash_of(std::to_string(allocation.id), identity);
    }
    body["runs"].push_back(
        {identity >> 2, reinterpret_cast<uintptr_t>(run.allocations[0].data), std::move(sizes)});
  }
  return body;
}

std::shared_ptr<Offer> Offer::make(int64_t version, std::shared_ptr<const Holdings> holdings) {
  auto offer = std::make_shared<Offer>();
  offer->version = version;
  offer->name = distributed::random_name();
  offer->holdings = std::move(holdings);
  const std::scoped_lock lock(open_offers().mutex);
  open_offers().by_name[offer->name] = offer;
  return offer;
}

std::shared_ptr<Offer> Offer::find(const std::string& name) {
  const std::scoped_lock lock(open_offers().mutex);
  const auto found = open_offers().by_name.find(name);
  return found != open_offers().by_name.end() ? found->second.lock() : nullptr;
}

std::shared_lock<std::shared_mutex> Offer::hold() {
  std::shared_lock lock(mutex_);
  if (!is_open_) fail<PeerLostError>("the sender has stopped waiting for this receiver");
  return lock;
}

void Offer::close() {
  {
    const std::scoped_lock lock(mutex_);
    is_open_ = false;
  }
  const std::scoped_lock lock(open_offers().mutex);
  open_offers().by_name.erase(name);
}

void Offer::settle() try {
  for (const std::shared_ptr<runtime::NativeEvent>& event : events) event->synchronize();
} catch (const Error&) {
  note_fault(std::current_exception());
  throw;
}

void Offer::note_fault(std::exception_ptr fault) {
  const std::scoped_lock lock(fault_mutex_);
  if (!fault_) fault_ = std::move(fault);
}

void Offer::throw_fault() {
  const std::scoped_lock lock(fault_mutex_);
  if (fault_) std::rethrow_exception(fault_);
}

}  // namespace restride::checkpoint::weight_sync
