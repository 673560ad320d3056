#include "checkpoint/sync/receiving/source.h"

#include <sys/uio.h>

#include <algorithm>
#include <bit>

#include "core/system/settings.h"
#include "distributed/transport/nccl/nccl.h"
#include "distributed/transport/shm/local_socket.h"

namespace restride::checkpoint::weight_sync {
namespace {

/// The kernel pins pages for each run, which costs more than a second copy of shorter ones.
constexpr int64_t kLeastRunBytes = 2 * kKiB;

/// The bytes that are consecutive in both, and how many dimensions are outside those.
std::pair<int, int64_t> shared_run(const Tensor& a, const Tensor& b) {
  int64_t elements = 1;
  int d = a.ndim();
  for (; d > 0 && (a.shape()[d - 1] == 1 ||
                   (a.strides()[d - 1] == elements && b.strides()[d - 1] == elements));
       --d) {
    elements *= a.shape()[d - 1];
  }
  return {d, elements * itemsize(a.dtype())};
}

}  // namespace

Source::Source(std::shared_ptr<Conversation> conversation, const Message& catalog)
    : talk(std::move(conversation)) {
  if (!talk->is_local || !settings().single_copy) return;
  const int pid = distributed::credentials_of_peer(talk->link.socket()).value_or(ucred{}).pid;
  std::string found(catalog.text("probe").size(), '\0');
  const iovec to{found.data(), found.size()};
  const iovec from{std::bit_cast<void*>(catalog.count("probe_at")), found.size()};
  if (pid > 0 && process_vm_readv(pid, &to, 1, &from, 1, 0) > 0 && found == catalog.text("probe"))
    pid_ = pid;
}

bool Source::take_offer(Message offer) {
  offer_ = std::move(offer);
  version = offer_.count("version");
  own_offer = talk->is_local ? Offer::find(offer_.text("name")) : nullptr;
  const int64_t before = std::exchange(generation_, offer_.count("generation"));
  return before != generation_;
}

void Source::locate_parts(int64_t count) {
  talk->say("where");
  const Message message = talk->expect("places");
  runs_.clear();
  std::set<int64_t> identities;
  for (const Json& entry : message.list("runs")) {
    const Json::array_t& fields = message.to_list(entry, 3);
    Run& run =
        runs_.emplace_back(Run{message.to_count(fields[0]), message.to_count(fields[1]), {}});
    for (const Json& size : message.to_list(fields[2]))
      run.sizes_bytes.push_back(message.to_count(size, 1024 * kGiB));
    if (run.sizes_bytes.empty()) message.refuse(entry);
    identities.insert(run.identity);
  }
  std::erase_if(mappings_,
                [&](const auto& entry) { return !identities.contains(entry.first.first); });
  events_.reset();
  const auto column = [&](const char* key) -> const Json::array_t& {
    return message.to_list(member(message.body, key), count);
  };
  const Json::array_t &types = column("types"), &indices = column("indices"),
                      &addresses = column("addresses"), &run_of = column("run_of");
  places_.clear();
  for (int64_t i = 0; i < count; ++i) {
    const Device device{
        static_cast<DeviceType>(message.to_count(types[i], std::ssize(runtime::backend_table()))),
        static_cast<int>(message.to_count(indices[i], INT32_MAX))};
    const int64_t address = message.to_count(addresses[i]);
    places_.push_back(
        {device, address,
         address != 0 && device != Device() ? message.to_count(run_of[i], std::ssize(runs_)) : 0});
  }
  strides_.clear();
  for (const auto& [part, strides] : member(message.body, "strides").items()) {
    strides_[parse_int(part).value_or(-1)] = message.to_dims(strides);
  }
}

bool Source::is_mappable(const Task& task) const {
  const Place& place = places_[task.read.part];
  return can_map_ && !own_offer && place.address != 0 && place.device.type == DeviceType::kCuda &&
         task.to.device().type == DeviceType::kCuda;
}

void Source::map_parts(std::span<const Task* const> tasks) {
  std::map<MappingKey, int64_t> missing;
  for (const Task* task : tasks) {
    if (!is_mappable(*task)) continue;
    const int64_t run = places_[task->read.part].run;
    const MappingKey key(runs_[run].identity, task->to.device().index);
    if (!mappings_.contains(key)) missing.emplace(key, run);
  }
  if (missing.empty()) return;
  Json numbers = Json::array();
  int64_t to_come = 0;
  for (const auto& [key, run] : missing) {
    numbers.push_back(run);
    to_come += std::ssize(runs_[run].sizes_bytes);
  }
  talk->say("map", {{"runs", std::move(numbers)}});
  const auto next = [&] {
    --to_come;
    Message handle = talk->expect("handle");
    if (!handle.text("failure").empty()) throw DeviceError(handle.text("failure"));
    return runtime::MemoryHandle{handle.bytes("bytes"), std::move(handle.file)};
  };
  can_map_ = distributed::device_failure_of([&] {
               for (const auto& [key, run] : missing) {
                 mappings_[key] = interprocess_of({DeviceType::kCuda, key.second})
                                      ->import_memory(key.second, runs_[run].sizes_bytes, next);
               }
             }).empty();
  for (; to_come > 0; --to_come) talk->expect("handle");
  if (!can_map_) mappings_.clear();
}

Layout Source::layout_of(const Task& task, const Dims& part_shape) const {
  const auto strides = strides_.find(task.read.part);
  return task.read.within(strides != strides_.end() ? Layout(part_shape, strides->second)
                                                    : Layout::contiguous(part_shape));
}

std::optional<Tensor> Source::mapped(const Task& task, const Dims& part_shape) const {
  if (own_offer) {
    const Tensor& part = own_offer->holdings->parts.tensors.at(task.read.part);
    return part.device() == task.to.device()
               ? std::optional(with_layout(part, task.read.within(part.layout())))
               : std::nullopt;
  }
  if (!is_mappable(task)) return std::nullopt;
  const Place& place = places_[task.read.part];
  const Run& run = runs_[place.run];
  const std::shared_ptr<runtime::Storage>& memory =
      mappings_.at({run.identity, task.to.device().index});
  const int64_t size = itemsize(task.part_dtype);
  const int64_t first_byte = place.address - run.address;
  if (first_byte % size != 0) return std::nullopt;
  const Layout view = layout_of(task, part_shape);
  RESTRIDE_CHECK(0 <= first_byte && first_byte <= memory->size_bytes &&
                     view.max_offset() < (memory->size_bytes - first_byte) / size,
                 "{} has a tensor that leaves its allocation", talk->link.peer());
  return Tensor(memory, {view.shape(), view.strides(), view.offset() + first_byte / size},
                task.part_dtype);
}

std::optional<Tensor> Source::readable(const Task& task, const Dims& part_shape) const {
  const Place& place = places_[task.read.part];
  if (pid_ == 0 || place.address == 0 || place.device != Device() || task.to.device() != Device() ||
      task.read.form != Read::Form::kValues || task.part_dtype != task.to.dtype() ||
      runtime::find_observer()) {
    return std::nullopt;
  }
  const auto theirs = std::make_shared<runtime::Storage>(
      runtime::Storage{.data = std::bit_cast<std::byte*>(place.address)});
  const Tensor from(theirs, layout_of(task, part_shape), task.part_dtype);
  const int64_t run_bytes = shared_run(task.to, from).second;
  return run_bytes >= std::min(kLeastRunBytes, from.nbytes()) ? std::optional(from) : std::nullopt;
}

void Source::read_memory(const Tensor& to, const Tensor& from) const {
  const auto [outer_dims, run_bytes] = shared_run(to, from);
  const Dims outer(std::span(to.shape().begin(), outer_dims));
  std::vector<iovec> local;
  std::vector<iovec> remote;
  Dims index = Dims::filled(outer_dims, 0);
  for (bool has_more = true; has_more;) {
    for (const auto& [list, tensor] : {std::pair(&local, &to), std::pair(&remote, &from)}) {
      std::byte* const first = static_cast<std::byte*>(tensor->data_ptr()) +
                               dot(index, tensor->strides()) * itemsize(to.dtype());
      if (!list->empty() &&
          static_cast<std::byte*>(list->back().iov_base) + list->back().iov_len == first) {
        list->back().iov_len += run_bytes;
      } else {
        list->push_back({first, static_cast<size_t>(run_bytes)});
      }
    }
    has_more = next_index(index, outer);
  }
  if (process_vm_readv(pid_, local.data(), local.size(), remote.data(), remote.size(), 0) !=
      to.nbytes()) {
    fail<PeerLostError>("the memory of {} has gone", talk->link.peer());
  }
}

void Source::settle() {
  if (offer_.has("events") && offer_.list("events").empty()) return;
  if (!events_) {
    events_.emplace();
    const Device device{DeviceType::kCuda, mappings_.empty() ? 0 : mappings_.begin()->first.second};
    const bool has_all = !mappings_.empty() && offer_.has("events") &&
                         distributed::device_failure_of([&] {
                           for (const Json& event : offer_.list("events")) {
                             events_->push_back(interprocess_of(device)->open_event(
                                 device.index, Message{event, {}, offer_.peer}.bytes("bytes")));
                           }
                         }).empty();
    if (!has_all) events_->clear();
  }
  if (events_->empty() || !offer_.has("events")) {
    talk->say("settle");
    talk->expect("settled");
    return;
  }
  // The host waits: a stream would wait for ever if the trainer died first.
  for (const auto& event : *events_) talk->wait_until([&] { return event->query(); });
}

}  // namespace restride::checkpoint::weight_sync
